"""The transport polytope {Y ≥ 0 : Y 1 = row_sums, Yᵀ1 = column_sums}.

The projection is found by Newton's method on the dual (`_dual_problem`). The simple set is the product of one simplex
for each row, and the column sums are the linear constraints.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxgd._prox.operator import ParameterCheck
from jaxgd._utils import compensated, tree, validation
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree
from jaxgd.sets._base import LOWER_BOUND_ULPS
from jaxgd.sets._dual_continuation import solve_projection_problem
from jaxgd.sets._dual_step import DualHessian
from jaxgd.sets._matrix import MatrixSet
from jaxgd.sets._threshold import threshold_to_sum

_TOTAL_TOLERANCE = 1e-5  # relative. It accepts in float64 too the sums that were normalised in float32


def _have_equal_totals(row_sums: Array, column_sums: Array) -> Array:
    return abs(row_sums.sum() - column_sums.sum()) <= _TOTAL_TOLERANCE * row_sums.sum()


class _TransportProjectionProblem(Node):
    """The `ProjectionProblem` with one constraint for each column of the matrix."""

    def __init__(self, row_sums: Array, column_sums: Array) -> None:
        self.row_sums = row_sums
        self.lower = column_sums / self._constraint_norm
        self.upper = self.lower

    @property
    def _constraint_norm(self) -> float:
        """Returns the norm of a column's constraint, √(row count), rounded to a power of two."""
        return 2.0 ** round(np.log2(len(self.row_sums)) / 2)

    def project(self, z: Array) -> Array:
        return jax.vmap(threshold_to_sum)(z, self.row_sums)[0]

    def multiply(self, y: Array) -> Array:
        return y.sum(0) / self._constraint_norm

    def multiply_transposed(self, multipliers: Array) -> Array:
        return jnp.broadcast_to(multipliers / self._constraint_norm, (len(self.row_sums), len(multipliers)))

    def shift_point(self, x: Array, high: Array, low: Array) -> Array:
        # A common offset of a row does not change its projection, so it is subtracted before the sum is rounded.
        rounded, error = compensated.two_sum(x, -self.multiply_transposed(high))
        z = (rounded - rounded.max(1, keepdims=True)) + (error - self.multiply_transposed(low))
        return z - jnp.nanmax(z, 1, keepdims=True)

    def get_dependency_mask(self, z: Array, y: Array) -> Array:
        return y > 0

    def compute_row_scales(self, y: Array) -> Array:
        return jnp.full_like(self.lower, tree.norm(y))

    def compute_hessian(self, z: Array, y: Array, row_indices: Array | None) -> DualHessian:
        # A row with support indicator s contributes diag(s) − s sᵀ / Σs.
        support = (y > 0).astype(y.dtype)
        coupling = support.T @ (support / jnp.maximum(support.sum(1, keepdims=True), 1))
        # A common shift of all multipliers changes nothing. The constant term keeps steps out of that direction.
        matrix = (jnp.diag(support.sum(0)) - coupling + 1 / y.shape[1]) / self._constraint_norm**2
        return DualHessian(matrix=matrix, variable_count=y.size)


class TransportPolytope(MatrixSet):
    """Non-negative matrices with given row and column sums: by default, the doubly stochastic matrices.

    The projection is Euclidean, not Sinkhorn's, so it has exact zeros. An entry of −inf is masked out.

    Args:
        row_sums: One for each row, or a scalar for all.
        column_sums: One for each column, or a scalar for all.

    Raises:
        ValueError: If a sum is negative or not finite, or the two totals differ. When projecting, if the sums do not
            match x, the mask leaves no feasible point, or the dtype's precision cannot resolve the nearest one.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import sets
        >>> print(np.array(sets.TransportPolytope()([[1, 0], [0, 0]])).round(3))
        [[0.75 0.25]
         [0.25 0.75]]
    """

    supports_complex = False
    projection_can_fail = True
    is_bounded = True

    def __init__(self, row_sums: ArrayLike = 1.0, column_sums: ArrayLike = 1.0) -> None:
        with jax.ensure_compile_time_eval():
            self.row_sums = jnp.asarray(validation.check_parameter(row_sums, "row_sums"))
            self.column_sums = jnp.asarray(validation.check_parameter(column_sums, "column_sums"))
        self._validate_parameters()

    def _conditions(self) -> list[ParameterCheck]:
        in_range = [(sums >= 0) & (sums < np.inf) for sums in (self.row_sums, self.column_sums)]
        checks = [(in_range, "row_sums and column_sums must be finite and at least 0")]
        if self.row_sums.ndim and self.column_sums.ndim:
            totals_match = _have_equal_totals(self.row_sums, self.column_sums)
            checks.append((totals_match, "row_sums and column_sums must have the same total"))
        return checks

    def _broadcast_sums(self, x: Array) -> tuple[Array, Array]:
        row_sums = tree.broadcast_parameter(self.row_sums, x[:, 0], "row_sums")
        column_sums = tree.broadcast_parameter(self.column_sums, x[0], "column_sums")
        return row_sums, column_sums

    def project_matrix(self, x: Array) -> Array:
        sums = self._broadcast_sums(x)
        is_wide = x.shape[0] < x.shape[1]
        if is_wide:  # the Newton system has one unknown for each column
            x = x.T
            sums = sums[::-1]
        row_sums, column_sums = sums
        # Rescaling the column sums removes the mismatch that _TOTAL_TOLERANCE allows.
        row_total = jnp.where(column_sums.sum() > 0, row_sums.sum(), 1)
        column_total = jnp.where(column_sums.sum() > 0, column_sums.sum(), 1)
        problem = _TransportProjectionProblem(row_sums, column_sums * (row_total / column_total))
        y = solve_projection_problem(problem, x)
        return tree.fill_nan_unless(_have_equal_totals(row_sums, column_sums), y.T if is_wide else y)

    def compute_linear_lower_bound(self, gradient: Tree, x: Tree) -> Array:
        def bound_by_row_simplices(polytope: TransportPolytope, g: Array, x: Array) -> Array:
            row_minima = g.min(1) * polytope._broadcast_sums(x)[0]
            margin = LOWER_BOUND_ULPS * tree.get_eps(x)
            return jnp.sum(row_minima - margin * abs(row_minima)) - jnp.sum(g * x + margin * abs(g * x))

        return self._per_matrix.sum_parts(bound_by_row_simplices, gradient, x)

    def compute_matrix_diameter(self, x: Array) -> Array:
        row_sums, column_sums = self._broadcast_sums(x)
        return 2**0.5 * jnp.minimum(tree.norm(row_sums), tree.norm(column_sums))
