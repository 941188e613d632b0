"""The `Set` protocol, and the sets that its methods and operators construct.

A set S is represented by its Euclidean projection P(x) = argmin ‖y − x‖ over y in S, the proximal map of its indicator
function. `Set` constructs the other classes in this module and they subclass it, so separate modules would form an
import cycle.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import PyTreeDef
from numpy.typing import ArrayLike

from jaxgd._backend.opaque_call import make_opaque
from jaxgd._backend.precision import with_library_config
from jaxgd._jaxpr.closure import ClosureConverted
from jaxgd._jaxpr.custom_derivatives import replace_derivative
from jaxgd._prox.maps import Composition
from jaxgd._prox.operator import (
    Operator,
    ParameterCheck,
    ParameterMap,
    SliceOperator,
    TreeOperator,
    call_in_working_precision,
    make_finite_check,
)
from jaxgd._utils import tree, validation
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree
from jaxgd.sets._repeated_projection import minimize_linear_by_projection, project_and_verify

LOWER_BOUND_ULPS = 4  # the rounding margin of a linear lower bound, in multiples of eps times its terms
_MEMBERSHIP_ULPS = 128  # the relative distance that `contains` attributes to rounding, in multiples of eps


@functools.singledispatch
def intersect(first: "Set", second: Tree) -> "Set":
    """Returns `first & second`. `_intersection` registers the implementation, because it imports every other set."""
    raise NotImplementedError


class Set(Operator):
    """A closed set. `S(x)` is the Euclidean projection, argmin ‖y − x‖ over y in S, with x's structure and dtypes.

    `S & T` is the intersection, and `scale * S + offset` the affine image. Where a set raises an error for a
    parameter's value or for being empty, a traced one projects to NaN instead. A set whose definition needs an order
    raises `TypeError` for complex x.

    To define a set, subclass this and implement `project`. If it also implements `lowest`, the solvers certify a gap
    without a radius.

    Examples:
        >>> from jaxgd import sets
        >>> class UnitCube(sets.Set):
        ...     def project(self, x):
        ...         return x.clip(0, 1)
        >>> print((2 * UnitCube())([3, 1]))
        [2. 1.]
    """

    projection_can_fail: ClassVar[bool] = False  # True if only a projection can detect that the set is empty
    __array_ufunc__ = None  # makes NumPy defer `array + S` to `__radd__`

    def project(self, x: Tree) -> Tree:
        """Returns the nearest point to a pytree of float arrays of one precision. Users call `S(x)` instead."""
        raise NotImplementedError(f"{type(self).__name__} must define project(self, x).")

    def lowest(self, direction: Tree) -> Tree:
        """Returns a point that minimises the inner product with `direction`. Users call `linear_minimizer` instead."""
        if not (self.convex and self.is_bounded):
            raise NotImplementedError(f"{type(self).__name__} is unbounded or has no linear minimiser.")
        return minimize_linear_by_projection(self, direction)

    @jax.transfer_guard("allow")
    def __call__(self, x: Tree) -> Tree:
        x = tree.convert_to_floats(x)
        y = _project(self.convert_closures(x), x)
        can_fail = self.has_component(lambda component: component.projection_can_fail)
        if can_fail and not tree.is_traced(y) and _has_failed(x, y):
            raise ValueError(
                f"{self!r} is empty, or its projection could not be computed in {tree.get_working_dtype(x)}: its "
                "constraints are inconsistent or nearly so, or x is very far from it."
            )
        return y

    @jax.transfer_guard("allow")
    def contains(self, x: Tree, tol: ArrayLike = 0.0) -> Array:
        """Tests whether `x` is within the distance `tol` of the set, allowing for the rounding error of its dtype."""
        x = tree.convert_to_floats(x)
        return _contains(self.convert_closures(x), x, validation.check_positive(tol, "tol", allow_zero=True))

    @jax.transfer_guard("allow")
    def linear_minimizer(self, direction: Tree) -> Tree:
        """Returns a point of the set that minimises the inner product with `direction`."""
        direction = tree.convert_to_floats(direction, "direction")
        minimizer = _minimize_linear(self.convert_closures(direction), direction)
        if not tree.is_traced(minimizer) and _has_failed(direction, minimizer):
            raise ValueError(f"{self!r} is empty, or has no known bound in this direction.")
        return minimizer

    @jax.transfer_guard("allow")
    def diameter(self, like: Tree) -> Array:
        """Returns the greatest distance between two points of the set that are shaped like `like`.

        For a polytope or an intersection it is an upper bound. It is infinite if no bound is known.
        """
        x = tree.convert_to_floats(like)
        return call_in_working_precision(
            lambda constraint, x: constraint.compute_diameter(x), self, x, shaped_like_x=False
        )

    def along(self, axis: int | tuple[int, ...]) -> "Set":
        """Constrains each slice along `axis` separately: `-1` is each row."""
        return SlicedSet(self, axis)

    def of(self, map: Any, *args: Tree) -> "FunctionalConstraint":
        """Returns the functional constraint that `map(x, *args)` lies in the set, to be passed as `subject_to=`.

        `map` is a function or a matrix: dense, BCOO or SciPy sparse.
        """
        return FunctionalConstraint(self, map, args)

    @property
    def convex(self) -> bool:
        return all(member.convex for member in self.get_member_sets())

    def __and__(self, other: Tree) -> "Set":
        return intersect(self, other)

    def __rand__(self, other: Tree) -> "Set":
        return as_set(other) & self

    def __add__(self, offset: Tree) -> "Set":
        return AffineImage(self, 1.0, offset)

    def __sub__(self, offset: Tree) -> "Set":
        return self + tree.scale(validation.check_parameter(offset, "offset"), -1)

    def __mul__(self, scale: ArrayLike) -> "Set":
        return AffineImage(self, scale, 0.0)

    def __neg__(self) -> "Set":
        return self * -1.0

    __radd__ = __add__
    __rmul__ = __mul__

    # The remaining members are the protocol between sets and solvers. They are not public.

    def _compute_prox(self, x: Tree, step: Array | float) -> Tree:
        return self.project(x)

    def _compute_diagonal_prox(self, x: Tree, steps: Tree) -> Tree:
        return self.project(x) if self.is_entrywise else super()._compute_diagonal_prox(x, steps)

    def supports_diagonal_metric(self, x: Tree) -> bool:
        return self.is_entrywise or super().supports_diagonal_metric(x)

    @property
    def projection_needs_verification(self) -> bool:
        """Is True if the projection is iterative, with an error that grows with the distance of x from the set."""
        return any(member.projection_needs_verification for member in self.get_member_sets())

    def get_member_sets(self) -> list["Set"]:
        return [operand for operand in self.get_operands() if isinstance(operand, Set)]

    def convert_closures(self, x: Tree) -> "Set":
        """Returns an equivalent set that can be an argument of `jit`, even if this one holds a plain function."""
        if self.has_component(lambda component: isinstance(component, Projection)):
            return ClosureConvertedSet(self, x)
        return self

    @property
    def has_exact_linear_minimizer(self) -> bool:
        members = self.get_member_sets()
        if members:
            return all(member.has_exact_linear_minimizer for member in members)
        return type(self).lowest is not Set.lowest

    @property
    def is_bounded(self) -> bool:
        """Is False if the set's structure alone shows that `compute_linear_lower_bound` gives no useful bound."""
        members = self.get_member_sets()
        if members:
            return all(member.is_bounded for member in members)
        return self.has_exact_linear_minimizer

    def compute_linear_lower_bound(self, gradient: Tree, x: Tree) -> Array:
        """Returns a lower bound on gradient·(y − x) over y in the set, with a margin for rounding error."""
        if not self.has_exact_linear_minimizer:
            return jnp.full((), -jnp.inf, tree.get_working_dtype(x))
        margin = LOWER_BOUND_ULPS * tree.get_eps(x)

        def bound_terms(g: Array, y: Array, x: Array) -> Array:
            return tree.compute_dot_terms(g, y - x) - margin * abs(g) * (abs(y) + abs(x))

        return tree.sum_terms(bound_terms, gradient, self.lowest(gradient), x)

    def compute_diameter(self, x: Tree) -> Array:
        return jnp.full((), jnp.inf, tree.get_working_dtype(x))

    def compute_offset_norm(self, x: Tree) -> Array | float:
        """Returns the norm of any offset in the set's definition. The set's points inherit its rounding error."""
        return 0.0

    def compute_excess_distance(self, x: Tree, relative_error: float) -> Array:
        """Returns the distance from `x` to the set, minus the part that a rounding of `relative_error` explains."""

        def compute_entry_excess(x: Array, y: Array) -> Array:
            return jnp.maximum(abs(x - y) - relative_error * abs(x), 0)

        if self.is_entrywise:  # a large entry must not widen the tolerance of the others
            return tree.norm(tree.map(compute_entry_excess, x, self.apply_prox(x)))
        distance = tree.norm(tree.subtract(x, self.apply_prox(x)))
        return distance - relative_error * (tree.norm(x) + self.compute_offset_norm(x))


@jax.jit
def _project(constraint: Set, x: Tree) -> Tree:
    def project(constraint: Set, x: Tree) -> Tree:
        if constraint.projection_needs_verification:
            return project_and_verify(constraint, x)
        return constraint.apply_prox(x)

    return make_opaque(lambda: call_in_working_precision(project, constraint, x))()


@jax.jit
def _minimize_linear(constraint: Set, direction: Tree) -> Tree:
    def minimize(constraint: Set, direction: Tree) -> Tree:
        is_finite = tree.all_finite(direction)
        return tree.fill_nan_unless(is_finite, constraint.fill_nan_if_invalid(constraint.lowest(direction)))

    return call_in_working_precision(minimize, constraint, direction)


@jax.jit
def _contains(constraint: Set, x: Tree, tol: Array) -> Array:
    if not tree.size(x):
        constraint.validate_empty_point(x)
        return jnp.array(True)
    storage_eps = max(float(jnp.finfo(leaf.dtype).eps) for leaf in tree.leaves(x))
    relative_error = max(storage_eps, _MEMBERSHIP_ULPS * tree.get_eps(x))
    excess_distance = call_in_working_precision(
        lambda constraint, x: constraint.compute_excess_distance(x, relative_error), constraint, x, shaped_like_x=False
    )
    return excess_distance <= tol


@jax.jit
def _has_failed(argument: Tree, result: Tree) -> Array:
    """Tests whether `result` is not finite although `argument` is. An entry of −inf in `argument` is a mask."""
    unmasked = tree.map(lambda leaf: jnp.where(leaf == -jnp.inf, 0, leaf), argument)
    return tree.all_finite(unmasked) & ~tree.all_finite(result)


def as_set(constraint: Tree) -> Set:
    """Converts a set, a plain projection function, None (no constraint), or a pytree of those to a `Set`."""
    if isinstance(constraint, Set):
        return constraint
    if constraint is None:
        return WholeSpace()
    if isinstance(constraint, type) and issubclass(constraint, Set):
        raise TypeError(f"constraint must be a set, such as {constraint.__name__}(...), and not its class.")
    if isinstance(constraint, FunctionalConstraint):
        raise TypeError(f"{constraint!r} is a functional constraint, which has no projection. Pass it as subject_to=.")
    if isinstance(constraint, Operator | Composition):
        raise TypeError(f"{constraint!r} is a penalty, not a constraint. Pass it as penalty=.")
    children, structure = tree.flatten_one_level(constraint)
    is_container = structure.node_data() is not None and not isinstance(constraint, functools.partial)
    holds_sets = any(isinstance(leaf, Set) for leaf in tree.leaves(children, lambda node: isinstance(node, Set)))
    if callable(constraint) and not (is_container and holds_sets):  # a model that holds sets is callable too
        return Projection(constraint)
    if not is_container:
        raise TypeError(f"constraint must be a set, a function, or a pytree of those, not {constraint!r}.")
    return Product(constraint)


class FunctionalConstraint(Composition):
    """The constraint map(x) ∈ S, which `S.of(map)` returns."""


def flatten_functional_constraints(subject_to: Tree) -> tuple[dict[str, FunctionalConstraint], PyTreeDef]:
    """Returns the constraints in `subject_to`, keyed by their names in error messages, and its treedef."""
    leaves, structure = jax.tree.flatten_with_path(subject_to, lambda node: isinstance(node, Node))
    constraints = {"subject_to" + jax.tree_util.keystr(path): leaf for path, leaf in leaves}
    for name, leaf in constraints.items():
        if isinstance(leaf, FunctionalConstraint):
            continue
        if isinstance(leaf, Set):
            raise TypeError(
                f"{name} is the set {leaf!r}. Pass it as constraint=, or constrain a function of x with .of(map)."
            )
        if isinstance(leaf, Node):
            raise TypeError(f"{name} is the penalty {leaf!r}. Pass it as penalty=.")
        raise TypeError(f"{name} must be a functional constraint, such as sets.AtMost(0).of(g), not {leaf!r}.")
    return constraints, structure


class WholeSpace(Set):
    """The feasible set of an unconstrained problem."""

    is_leafwise = True
    is_entrywise = True

    def project(self, x: Tree) -> Tree:
        return x


class Projection(Set):
    """The set that a function projects onto. The solvers accept plain functions; wrap one to use `along`.

    Args:
        function: Maps x to its nearest point in the set. `jaxgd.check.projection` tests it.
        convex: Whether the set is convex.

    Raises:
        ValueError: When projecting, if `function` changes x's structure or shapes.

    Examples:
        >>> from jaxgd import sets
        >>> print(sets.Projection(lambda x: x - x.mean()).along(-1)([[1, 3], [0, 4]]))
        [[-1.  1.]
         [-2.  2.]]
    """

    static = ("function", "_convex")

    def __init__(self, function: Callable[[Tree], Tree], *, convex: bool = True) -> None:
        self.function = function
        self._convex = convex

    @property
    def convex(self) -> bool:
        return self._convex

    def project(self, x: Tree) -> Tree:
        y = tree.convert_to_floats(self.function(x), "The projection's result")
        expected = tree.map(jnp.shape, x)
        actual = tree.map(jnp.shape, y)
        if expected != actual:
            raise ValueError(f"A projection must preserve x's structure and shapes {expected}, but returned {actual}.")
        return tree.cast_like(y, x)


class _SetProperties(NamedTuple):
    convex: bool
    is_bounded: bool
    projection_needs_verification: bool


class ClosureConvertedSet(Set):
    """A set that holds plain functions, traced for one shape of x so that the arrays they close over are leaves."""

    static = ("_properties",)  # one record: separate static booleans would change the stored checksum

    @with_library_config
    def __init__(self, source: Set, x: Tree) -> None:
        x = tree.cast_to_working_dtype(x)

        def cast_source() -> Set:
            return tree.cast_floats(source, tree.get_working_dtype(x))

        origin = getattr(source, "function", source)
        self._projection = ClosureConverted(lambda x: cast_source().apply_prox(x), x, source=origin)
        self._linear_lower_bound = ClosureConverted(
            lambda gradient, x: cast_source().compute_linear_lower_bound(gradient, x), x, x, source=origin
        )
        self._diameter = cast_source().compute_diameter(x)
        self._properties = _SetProperties(
            convex=source.convex,
            is_bounded=source.is_bounded,
            projection_needs_verification=source.projection_needs_verification,
        )

    @property
    def convex(self) -> bool:
        return self._properties.convex

    @property
    def is_bounded(self) -> bool:
        return self._properties.is_bounded

    @property
    def projection_needs_verification(self) -> bool:
        return self._properties.projection_needs_verification

    def project(self, x: Tree) -> Tree:
        return self._projection(x)

    def compute_linear_lower_bound(self, gradient: Tree, x: Tree) -> Array:
        return self._linear_lower_bound(gradient, x)

    def compute_diameter(self, x: Tree) -> Array:
        return self._diameter


class _SeparableSet(Set):
    """A Cartesian product of sets, over the slices of an array or the parts of a pytree."""

    map_parts: Callable[..., Tree]
    sum_parts: Callable[..., Array]

    def project(self, x: Tree) -> Tree:
        return self._compute_prox(x, 1.0)

    def lowest(self, direction: Tree) -> Tree:
        return self.map_parts(lambda part, g: part.lowest(g), direction)

    def compute_linear_lower_bound(self, gradient: Tree, x: Tree) -> Array:
        return self.sum_parts(lambda part, g, x: part.compute_linear_lower_bound(g, x), gradient, x)

    def compute_diameter(self, x: Tree) -> Array:
        return jnp.sqrt(self.sum_parts(lambda part, x: part.compute_diameter(x) ** 2, x))

    def compute_excess_distance(self, x: Tree, relative_error: float) -> Array:
        def compute_squared_excess(part: Set, x: Tree) -> Array:
            return jnp.maximum(part.compute_excess_distance(x, relative_error), 0) ** 2

        return jnp.sqrt(self.sum_parts(compute_squared_excess, x))


class SlicedSet(SliceOperator, _SeparableSet):
    """The set that `S.along(axis)` returns."""


class Product(TreeOperator, _SeparableSet):
    """The Cartesian product of sets, each of which constrains its own part of x.

    Args:
        parts: A pytree prefix of x that holds sets, projection functions, or None for an unconstrained part.

    Raises:
        TypeError: If a part is anything else.
        ValueError: When projecting, if `parts` does not match x.

    Examples:
        >>> from jaxgd import sets
        >>> y = sets.Product({"w": sets.Box(0, 1), "b": None})({"w": 3.0, "b": 3.0})
        >>> print(y["w"], y["b"])
        1.0 3.0
    """

    def __init__(self, parts: Tree) -> None:
        children, structure = tree.flatten_one_level(parts)
        members = [as_set(child) for child in children]
        unwrapped = [member.parts if isinstance(member, Product) else member for member in members]
        super().__init__(structure.unflatten(unwrapped))


class AffineImage(Set):
    """{scale · y + offset : y in inner}, which `scale * S + offset` returns."""

    per_slice = ("scale",)
    per_entry = ("offset",)

    def __init__(self, inner: Set, scale: ArrayLike, offset: Tree) -> None:
        self.inner = inner
        self.scale = validation.check_parameter(scale, "scale")
        self.offset = validation.check_parameter(offset, "offset")
        self._validate_parameters()

    def _conditions(self) -> list[ParameterCheck]:
        return [(abs(self.scale) < jnp.inf, "scale must be finite"), make_finite_check(self.offset, "offset")]

    def map_parameters(self, map_per_slice: ParameterMap, map_per_entry: ParameterMap) -> Self:
        mapped = super().map_parameters(map_per_slice, map_per_entry)
        return mapped._replace(inner=self.inner.map_parameters(map_per_slice, map_per_entry))

    def _broadcast_offset(self, x: Tree) -> Tree:
        return tree.broadcast_parameter(self.offset, x, "offset")

    def map_to_inner(self, x: Tree) -> Tree:
        scale = jnp.where(self.scale == 0, 1, self.scale)
        return tree.map(lambda x, offset: (x - offset) / scale, x, self._broadcast_offset(x))

    def map_from_inner(self, y: Tree) -> Tree:
        return tree.add(self._broadcast_offset(y), y, self.scale)

    def project(self, x: Tree) -> Tree:
        return self._compute_diagonal_prox(x, None)

    def get_max_scaling_ratio(self, x: Tree) -> Tree:
        return self.inner.get_max_scaling_ratio(x)

    def _compute_diagonal_prox(self, x: Tree, steps: Tree) -> Tree:
        preimage = self.map_to_inner(x)
        projected = self.inner.apply_prox(preimage, steps=steps)
        # A feasible x is returned as it is, because mapping it in and out would round it.
        is_feasible = (tree.sum_terms(jnp.not_equal, preimage, projected) == 0) & (self.scale != 0)
        y = self.map_from_inner(projected)
        return replace_derivative(tree.where(is_feasible, x, y), y)

    def lowest(self, direction: Tree) -> Tree:
        return self.map_from_inner(self.inner.lowest(tree.scale(direction, self.scale)))

    def compute_linear_lower_bound(self, gradient: Tree, x: Tree) -> Array:
        if self.has_exact_linear_minimizer:
            return super().compute_linear_lower_bound(gradient, x)
        margin = LOWER_BOUND_ULPS * tree.get_eps(x) * tree.norm(gradient) * self.compute_offset_norm(x)
        return self.inner.compute_linear_lower_bound(tree.scale(gradient, self.scale), self.map_to_inner(x)) - margin

    def compute_diameter(self, x: Tree) -> Array:
        return abs(self.scale) * self.inner.compute_diameter(x)

    def compute_offset_norm(self, x: Tree) -> Array | float:
        return tree.norm(self._broadcast_offset(x)) + abs(self.scale) * self.inner.compute_offset_norm(x)
