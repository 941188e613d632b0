"""Boxes lower ≤ x ≤ upper, whose projection clips each entry."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgd._prox.operator import ParameterCheck
from jaxgd._utils import tree, validation
from jaxgd._utils.tree import Tree
from jaxgd.sets._base import Set
from jaxgd.sets._radius import SetWithCenter

INTERVAL_REQUIREMENT = "lower must be at most upper, and neither may be NaN"

_LOWER_BOUND_RELATIVE_ULPS = 16  # the relative rounding margin of a box's linear lower bound, in multiples of eps


def is_nonempty_interval(lower: Array, upper: Array) -> Array:
    """Tests whether [lower, upper] contains a real number. The bounds may be NumPy arrays too."""
    return (lower <= upper) & (lower < np.inf) & (upper > -np.inf)


def compute_phase(x: Array) -> Array:
    """Returns x / |x|, or 0 at 0. Unlike `jnp.sign`, it is differentiable for complex x."""
    return x / jnp.where(x == 0, 1, abs(x)) if jnp.iscomplexobj(x) else jnp.sign(x)


def _check_bound(bound: Tree, default: float, name: str) -> Tree:
    """Validates `bound`, after replacing each None in it by `default`."""
    filled = tree.map(lambda leaf: default if leaf is None else leaf, bound, is_leaf=lambda node: node is None)
    return validation.check_parameter(filled, name)


def _stack_scalar_tuple(bound: Tree) -> Tree:
    is_scalar_tuple = isinstance(bound, tuple) and np.ndim(bound[0]) == 0
    return np.asarray(bound) if is_scalar_tuple else bound


class Box(Set):
    """lower ≤ x ≤ upper. The projection clips each entry.

    Args:
        lower: A scalar, an array, a pytree like x, or None for no bound.
        upper: Likewise.

    Raises:
        TypeError: If a bound is complex.
        ValueError: If a bound is NaN or does not match x, or no real number lies between the two.

    Examples:
        >>> from jaxgd import sets
        >>> print(sets.Box(0, 1)([-1, 0.5, 2]))
        [0.  0.5 1. ]

    References:
        Parikh and Boyd, "Proximal algorithms", Foundations and Trends in Optimization, 2014, §6.2.4.
    """

    per_entry = ("lower", "upper")
    supports_complex = False
    is_leafwise = True
    is_entrywise = True

    def __init__(self, lower: Tree = None, upper: Tree = None) -> None:
        self.lower = _check_bound(lower, -np.inf, "lower")
        self.upper = _check_bound(upper, np.inf, "upper")
        self._validate_parameters()

    def _conditions(self) -> list[ParameterCheck]:
        # Only `_validate_parameters` calls this with NumPy bounds. `project` checks each entry, with no extra pass.
        if not all(isinstance(leaf, np.ndarray) for leaf in tree.leaves(self)):
            return []
        if tree.is_complex(self):
            raise TypeError("Box: lower and upper must be real, because complex numbers have no order.")
        lower = _stack_scalar_tuple(self.lower)
        upper = _stack_scalar_tuple(self.upper)
        if jax.tree.structure(lower).num_nodes < jax.tree.structure(upper).num_nodes:
            lower = jax.tree.broadcast(lower, upper)
        return [(tree.map(is_nonempty_interval, lower, jax.tree.broadcast(upper, lower)), INTERVAL_REQUIREMENT)]

    def broadcast_bounds(self, x: Tree, *, keep_scalars: bool = False) -> tuple[Tree, Tree]:
        lower = tree.broadcast_parameter(self.lower, x, "lower", keep_scalars=keep_scalars)
        upper = tree.broadcast_parameter(self.upper, x, "upper", keep_scalars=keep_scalars)
        return lower, upper

    def project(self, x: Tree) -> Tree:
        def clip_leaf(x: Array, lower: Array, upper: Array) -> Array:
            # The derivative of jnp.clip at a bound is 1/2. Here it is 1, or 0 if the interval is a single point.
            is_at_lower = (x < lower) | ((x == lower) & (x == upper))
            y = jnp.where(is_at_lower, lower, jnp.where(x > upper, upper, x))
            return jnp.where(is_nonempty_interval(lower, upper), y, jnp.nan)

        return tree.map(clip_leaf, x, *self.broadcast_bounds(x))

    def lowest(self, direction: Tree) -> Tree:
        def select_vertex(g: Array, lower: Array, upper: Array) -> Array:
            return jnp.where(g > 0, lower, jnp.where(g < 0, upper, jnp.clip(g, lower, upper)))

        return tree.map(select_vertex, direction, *self.broadcast_bounds(direction))

    @property
    def is_bounded(self) -> bool:
        return not any(isinstance(leaf, float) and np.isinf(leaf) for leaf in tree.leaves(self))

    def compute_linear_lower_bound(self, gradient: Tree, x: Tree) -> Array:
        # Vertices are exact and no term is positive, so the rounding error is relative to the result.
        minimum = tree.dot(gradient, tree.subtract(self.lowest(gradient), x))
        return minimum * (1 + _LOWER_BOUND_RELATIVE_ULPS * tree.get_eps(x))

    def compute_diameter(self, x: Tree) -> Array:
        lower, upper = self.broadcast_bounds(x)
        return tree.norm(tree.subtract(upper, lower))


class NonNegative(Box):
    """x ≥ 0: the non-negative orthant.

    Examples:
        >>> from jaxgd import sets
        >>> print(sets.NonNegative()([-1, 2]))
        [0. 2.]

    References:
        Parikh and Boyd, "Proximal algorithms", Foundations and Trends in Optimization, 2014, §6.3.1.
    """

    def __init__(self) -> None:
        super().__init__(0.0, None)


class AtMost(Box):
    """x ≤ bound. `AtMost(b).of(g)` is the functional constraint g(x) ≤ b.

    Args:
        bound: A scalar, an array or a pytree like x.

    Raises:
        ValueError: If `bound` is NaN or −inf, or does not match x.

    Examples:
        >>> from jaxgd import sets
        >>> print(sets.AtMost(1)([0, 2]))
        [0. 1.]
    """

    def __init__(self, bound: Tree) -> None:
        super().__init__(None, validation.check_parameter(bound, "bound"))


class AtLeast(Box):
    """x ≥ bound. `AtLeast(b).of(g)` is the functional constraint g(x) ≥ b.

    Args:
        bound: A scalar, an array or a pytree like x.

    Raises:
        ValueError: If `bound` is NaN or +inf, or does not match x.

    Examples:
        >>> from jaxgd import sets
        >>> print(sets.AtLeast(1)([0, 2]))
        [1. 2.]
    """

    def __init__(self, bound: Tree) -> None:
        super().__init__(validation.check_parameter(bound, "bound"), None)


class EqualTo(Box):
    """x = value. `EqualTo(b).of(A)` is the functional constraint Ax = b.

    Args:
        value: A scalar, an array or a pytree like x.

    Raises:
        ValueError: If `value` is not finite, or does not match x.

    Examples:
        >>> from jaxgd import sets
        >>> print(sets.EqualTo(1)([0, 2]))
        [1. 1.]
    """

    def __init__(self, value: Tree) -> None:
        value = validation.check_parameter(value, "value")
        super().__init__(value, value)


class LinfBall(SetWithCenter):
    """max |xᵢ − centerᵢ| ≤ radius. The projection clips each entry, and keeps a complex entry's phase.

    Args:
        radius: A scalar.
        center: A scalar, or shaped like x. By default the origin.

    Raises:
        ValueError: If `radius` is negative or NaN, or `center` is not finite.

    Examples:
        >>> from jaxgd import sets
        >>> print(sets.LinfBall(1, center=5)([0, 5.5]))
        [4.  5.5]
    """

    is_leafwise = True
    is_entrywise = True

    def as_box(self) -> Box:
        center = 0.0 if self.center is None else self.center

        def shift_center(offset: Array | float) -> Tree:
            return tree.map(lambda leaf: leaf + offset, center)

        return Box(shift_center(-self.radius), shift_center(self.radius))

    def project(self, x: Tree) -> Tree:
        if not tree.is_complex(x):
            return self.as_box().project(x)
        finite_radius = jnp.where(self.radius < jnp.inf, self.radius, 0)
        displacement = self.subtract_center(x)
        boundary = self.add_center(tree.map(lambda d: finite_radius * compute_phase(d), displacement))
        return tree.map(lambda x, d, y: jnp.where(abs(d) > self.radius, y, x), x, displacement, boundary)

    def lowest(self, direction: Tree) -> Tree:
        return self.add_center(tree.map(lambda g: -self.radius * compute_phase(g), direction))

    def compute_diameter(self, x: Tree) -> Array:
        return super().compute_diameter(x) * tree.size(x) ** 0.5
