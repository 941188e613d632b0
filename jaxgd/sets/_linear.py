"""Linear constraints lower ≤ A x ≤ upper, and the sets with one row: the half-space and the hyperplane.

The projection onto a·x = b is x − a·(a·x − b) / ‖a‖².
"""

from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpy.typing import ArrayLike

from jaxgd._backend import control_flow
from jaxgd._prox.operator import ParameterCheck, make_finite_check
from jaxgd._utils import tree, validation
from jaxgd._utils.tree import Tree
from jaxgd.sets._base import ParameterMap, Set
from jaxgd.sets._knapsack import make_uniform_bound, project_knapsack

MatrixLike = Any  # an array, nested lists of numbers, or a SciPy sparse matrix

_DOMINANCE_EXPONENT = 0.2  # a scaled coefficient may exceed the largest of its row by eps to minus this power
_CANCELLATION_FRACTION = 0.99  # a projection that removes this fraction of ‖x‖² is followed by a second step


class LinearRows(NamedTuple):
    """The constraints lower ≤ matrix @ x ≤ upper."""

    matrix: Array
    lower: Array
    upper: Array

    def get_max_scaling_ratio(self, x: Tree) -> Tree:
        """Limits each variable's scale. With a larger one it would dominate its rows, and make them nearly parallel."""
        if len(self.matrix) < 2:
            return tree.map(lambda leaf: jnp.full_like(leaf, jnp.inf), x)
        magnitudes = abs(self.matrix)
        relative = jnp.where(magnitudes > 0, magnitudes / jnp.max(magnitudes, 1, keepdims=True), 0)
        inverse_ratios = jnp.max(relative, 0) * tree.get_eps(x) ** _DOMINANCE_EXPONENT
        return tree.unravel(1 / tree.floor_to_power_of_two(inverse_ratios), x)


def flatten_point(x: Tree, expected_size: int, name: str) -> Array:
    """Returns `x` as one vector, after checking that it has the size that the parameter `name` requires."""
    if tree.size(x) != expected_size:
        raise ValueError(f"{name} is defined for {expected_size} variables, but x has {tree.size(x)} entries.")
    return tree.ravel(x)


def broadcast_to_rows(value: ArrayLike, matrix: Array, name: str) -> Array:
    """Validates the parameter `name`, and returns one value for each row of `matrix`."""
    values = jnp.asarray(validation.check_parameter(value, name))
    if values.shape not in ((), (1,), matrix.shape[:1]):
        raise ValueError(f"{name} has shape {values.shape}, but A has {len(matrix)} rows.")
    return jnp.broadcast_to(values, matrix.shape[:1])


def compute_row_norms(matrix: Array) -> Array:
    """Returns the norm of each row, or 1 for a zero row. It has no derivative, since scaling a row changes no set."""
    norms = jax.vmap(tree.norm)(lax.stop_gradient(matrix))
    return jnp.where(norms > 0, norms, 1)


def _compute_normal_scale(a: Tree) -> tuple[Array, Array]:
    """Returns max |a|, and a power of two that scales it to about 1, which keeps a·a in range."""
    max_entry = tree.find_max(tree.map(jnp.abs, lax.stop_gradient(a)))
    return max_entry, jnp.ldexp(jnp.ones_like(max_entry), -jnp.frexp(max_entry)[1])


class SingleRowSet(Set):
    """The set a·x = b, or a·x ≤ b."""

    per_slice = ("b",)
    per_entry = ("a",)
    supports_complex = False
    _is_equality: ClassVar[bool]

    def __init__(self, a: Tree, b: ArrayLike) -> None:
        self.a = validation.check_parameter(a, "a")
        self.b = validation.check_parameter(b, "b")
        self._validate_parameters()
        with jax.ensure_compile_time_eval():
            max_entry, self._normal_scale = _compute_normal_scale(self.a)
            has_zero_normal = not tree.is_traced((max_entry, self.b)) and max_entry == 0
            if has_zero_normal and jnp.any(self._compute_violation(-jnp.asarray(self.b))):
                raise ValueError(f"{self!r} is empty: a is zero.")

    def map_parameters(self, map_per_slice: ParameterMap, map_per_entry: ParameterMap) -> Self:
        mapped = super().map_parameters(map_per_slice, map_per_entry)
        return mapped._replace(_normal_scale=None)  # each slice computes its own

    def _conditions(self) -> list[ParameterCheck]:
        if tree.is_traced(self):
            return []  # an invalid value propagates to the result without a check
        b_check = make_finite_check(self.b, "b") if self._is_equality else (self.b > -jnp.inf, "b must be above -inf")
        return [make_finite_check(self.a, "a"), b_check]

    def _compute_violation(self, residual: Array) -> Array:
        return residual if self._is_equality else jnp.where(residual <= 0, 0, residual)

    def as_linear_row(self, x: Tree) -> tuple[Tree, Array, Array]:
        """Returns the scaled normal, shaped like `x`, and the lower and upper limits on its product with x."""
        is_flat = isinstance(self.a, jax.Array) and self.a.shape == (tree.size(x),)
        normal = tree.unravel(self.a, x) if is_flat else tree.broadcast_parameter(self.a, x, "a")
        scale = _compute_normal_scale(self.a)[1] if self._normal_scale is None else self._normal_scale
        upper = jnp.asarray(self.b * scale)
        normal = tree.scale(normal, scale)
        lower = upper if self._is_equality else jnp.full_like(upper, -jnp.inf)
        return normal, lower, upper

    def project(self, x: Tree) -> Tree:
        a, _, b = self.as_linear_row(x)
        a_dot_x, x_dot_x = tree.sum_terms_fused(lambda a, x: (a * x, x * x), a, x)
        a_dot_a = tree.dot(a, a)
        violation = self._compute_violation(a_dot_x - b)
        a_dot_a = jnp.where((a_dot_a == 0) & (violation == 0), 1, a_dot_a)
        step = violation / a_dot_a

        def compute_correction() -> Array:
            return (tree.dot(a, tree.add(x, a, -step)) - b) / a_dot_a

        # If x is nearly parallel to a, the subtraction leaves mostly rounding error, which a second step removes.
        has_cancellation = (step * violation >= _CANCELLATION_FRACTION * x_dot_x) & (step != 0)
        is_cheap = tree.size(x) < control_flow.LARGE_ARRAY_SIZE
        correction = control_flow.cond_or_select(
            has_cancellation, compute_correction, lambda: 0 * step, is_cheap=is_cheap
        )
        return tree.add(tree.add(x, a, -step), a, -correction)

    def _compute_diagonal_prox(self, x: Tree, steps: Tree) -> Tree:
        lower = make_uniform_bound(x, -jnp.inf)
        upper = make_uniform_bound(x, jnp.inf)
        return project_knapsack(x, lower, upper, *self.as_linear_row(x), steps)


class Halfspace(SingleRowSet):
    """a·x ≤ b. The projection is x − a · max(a·x − b, 0) / ‖a‖².

    Args:
        a: The normal: shaped like x, or one flat vector.
        b: A scalar.

    Raises:
        ValueError: If `a` is not finite, `b` is NaN or −inf, or `a` is zero and `b` negative.

    Examples:
        >>> from jaxgd import sets
        >>> print(sets.Halfspace([1, 1], 3)([3, 2]))
        [2. 1.]

    References:
        Parikh and Boyd, "Proximal algorithms", Foundations and Trends in Optimization, 2014, §6.2.3.
    """

    _is_equality = False


class Hyperplane(SingleRowSet):
    """a·x = b. The projection is x − a · (a·x − b) / ‖a‖².

    Args:
        a: The normal: shaped like x, or one flat vector.
        b: A scalar.

    Raises:
        ValueError: If `a` or `b` is not finite, or `a` is zero and `b` is not.

    Examples:
        >>> from jaxgd import sets
        >>> print(sets.Hyperplane([1, 1], 3)([1, 0]))
        [2. 1.]

    References:
        Parikh and Boyd, "Proximal algorithms", Foundations and Trends in Optimization, 2014, §6.2.2.
    """

    _is_equality = True
