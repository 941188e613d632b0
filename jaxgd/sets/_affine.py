"""Affine sets and subspaces.

Once the rows of A are orthonormal, the projection onto A x = b is x − Aᴴ(A x − b). Once the columns of B are, the
projection onto their span is B Bᴴ x.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpy.typing import ArrayLike

from jaxgd._backend.precision import with_library_config
from jaxgd._jaxpr.custom_derivatives import replace_derivative
from jaxgd._prox.operator import ParameterCheck
from jaxgd._utils import tree, validation
from jaxgd._utils.tree import Tree
from jaxgd.sets._base import Set
from jaxgd.sets._box import Box
from jaxgd.sets._linear import LinearRows, MatrixLike, broadcast_to_rows, compute_row_norms, flatten_point
from jaxgd.sets._polyhedron import project_on_rows_in_metric

_RANK_TOLERANCE_ULPS = 4  # a singular value below this many eps·σ_max·√min(m, n) counts as 0
_CONSISTENCY_FACTOR = 16  # A x = b is consistent if its least residual is below this many rank tolerances times ‖x‖
_NEWTON_SCHULZ_STEPS = 4
_NEGLIGIBLE_DIVISOR = 64  # a projection shorter than eps·‖x‖ divided by this is only rounding error


@jax.jit
@with_library_config
def _orthonormalize_rows(matrix: Array, b: Array) -> tuple[Array, Array, Array]:
    """Returns a system equivalent to matrix @ x = b with orthonormal rows, and whether it is consistent.

    Dependent rows become zero. The flag is a float, so that the set can be differentiated.
    """
    norms = compute_row_norms(matrix)
    matrix = matrix / norms[:, None]
    b = b / norms
    finite_matrix = jnp.nan_to_num(lax.stop_gradient(matrix), posinf=0, neginf=0)
    left_vectors, singular_values, _ = jnp.linalg.svd(finite_matrix, full_matrices=False)
    max_singular_value = jnp.max(singular_values, initial=0)
    rank_tolerance = _RANK_TOLERANCE_ULPS * tree.get_eps(matrix) * max_singular_value * min(matrix.shape) ** 0.5
    inverse_values = jnp.where(singular_values > rank_tolerance, 1 / singular_values, 0)
    whitening = inverse_values[:, None] * left_vectors.conj().T
    rows = whitening @ matrix
    right_side = whitening @ b
    # Newton-Schulz steps refine the rows and supply the derivative, which an SVD lacks at a repeated singular value.
    for _ in range(_NEWTON_SCHULZ_STEPS):
        correction = 1.5 * jnp.eye(len(rows), dtype=rows.dtype) - 0.5 * rows @ rows.conj().T
        rows = correction @ rows
        right_side = correction @ right_side
    solution = right_side @ rows.conj()
    is_consistent = tree.norm(matrix @ solution - b) <= _CONSISTENCY_FACTOR * rank_tolerance * tree.norm(solution)
    return rows, right_side, is_consistent.astype(singular_values.dtype)


class Affine(Set):
    """The solutions of A x = b. The rows are orthonormalised once, and may be dependent or badly scaled.

    Args:
        A: A matrix with a column for each entry of x.
        b: A scalar, or one value for each row.

    Raises:
        ValueError: If the equations are inconsistent or not finite, or the shapes of `A`, `b` and x disagree.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import sets
        >>> print(np.array(sets.Affine([[1, 1, 0], [0, 1, 1]], 3)([0, 0, 0])).round(3))
        [1. 2. 1.]

    References:
        Parikh and Boyd, "Proximal algorithms", Foundations and Trends in Optimization, 2014, §6.2.2.
    """

    def __init__(self, A: MatrixLike, b: ArrayLike) -> None:
        A = validation.check_array(A, "A", 2)
        with jax.ensure_compile_time_eval():
            self.A, self.b, self._is_consistent = _orthonormalize_rows(A, broadcast_to_rows(b, A, "b"))
        self._validate_parameters()

    def _conditions(self) -> list[ParameterCheck]:
        return [(self._is_consistent > 0, "the equations A x = b must be finite and consistent, or the set is empty")]

    def as_linear_rows(self, x: Tree) -> LinearRows:
        flatten_point(x, self.A.shape[1], "A")  # checks the size of x
        b = tree.fill_nan_unless(self._is_consistent > 0, self.b)
        return LinearRows(matrix=self.A, lower=b, upper=b)

    def project(self, x: Tree) -> Tree:
        y = flatten_point(x, self.A.shape[1], "A")
        for _ in range(2):  # the second pass removes the rounding error that a distant x leaves
            y = y - (self.A @ y - self.b) @ self.A.conj()
        is_negligible = tree.norm(y) < tree.get_eps(y) * tree.norm(x) / _NEGLIGIBLE_DIVISOR
        is_origin = is_negligible & jnp.all(self.b == 0)
        return tree.unravel(replace_derivative(jnp.where(is_origin, 0, y), y), x)

    def _compute_diagonal_prox(self, x: Tree, steps: Tree) -> Tree:
        return project_on_rows_in_metric(self.as_linear_rows(x), Box(), x, steps)

    def get_max_scaling_ratio(self, x: Tree) -> Tree:
        return self.as_linear_rows(x).get_max_scaling_ratio(x)


class Subspace(Set):
    """The span of some vectors, which need not be orthonormal or independent.

    Args:
        basis: One vector, or a matrix whose columns are the vectors.

    Raises:
        ValueError: If `basis` is not finite, or does not have a row for each entry of x.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import sets
        >>> print(np.array(sets.Subspace([1, 1])([3, 1])).round(3))
        [2. 2.]
    """

    def __init__(self, basis: MatrixLike) -> None:
        with jax.ensure_compile_time_eval():
            basis = jnp.asarray(validation.check_parameter(basis, "basis"))
            vectors = validation.check_array(basis[:, None] if basis.ndim == 1 else basis, "basis", 2).T
            rows, _, self._is_finite = _orthonormalize_rows(vectors, jnp.zeros(len(vectors), vectors.dtype))
            self.basis = rows.T
        self._validate_parameters()

    def _conditions(self) -> list[ParameterCheck]:
        return [(self._is_finite > 0, "basis must be finite")]

    def project(self, x: Tree) -> Tree:
        flat = flatten_point(x, len(self.basis), "basis")
        return tree.unravel(self.basis @ (flat @ self.basis.conj()), x)
