"""The triangular factor of a QR factorisation, and the level below which its entries are rounding error."""

import jax.numpy as jnp
from jax import Array

from jaxgd._backend import control_flow
from jaxgd._utils import tree

# Up to this width, a call of LAPACK or cuSOLVER for each matrix of a batch costs more than the arithmetic.
_MAX_GRAM_SCHMIDT_COLUMNS = 8
_MIN_RANK_TOLERANCE = 16  # in multiples of eps, for the rounding error in the matrix's own entries


def compute_triangular_factor(matrix: Array, row_count: int | None = None) -> Array:
    """Returns a square upper triangular R with RᵀR = AᵀA for A = `matrix`, or only its first `row_count` rows.

    A may have fewer rows than columns. For an augmented matrix [A | b], all but the last row is [R | Qᵀb].
    """
    if row_count is None:
        row_count = matrix.shape[1]
    if matrix.shape[1] <= _MAX_GRAM_SCHMIDT_COLUMNS:
        return _run_gram_schmidt(matrix.T, row_count)
    factor = jnp.linalg.qr(matrix, mode="r")[:row_count]
    return jnp.pad(factor, ((0, row_count - len(factor)), (0, 0)))


def _run_gram_schmidt(columns: Array, row_count: int) -> Array:
    """Returns R by the modified Gram-Schmidt process, whose R is as accurate as Householder's (Björck and Paige)."""
    indices = jnp.arange(len(columns))

    def eliminate_column(columns: Array, index: Array) -> tuple[Array, Array]:
        pivot = columns[index]
        products = jnp.where(indices >= index, columns @ pivot, 0)
        ratios = jnp.where(products[index] == 0, 0, products / products[index])
        return columns - ratios[:, None] * pivot, ratios * jnp.sqrt(products[index])

    _, factor = control_flow.scan(eliminate_column, columns, indices[:row_count], row_count)
    return factor


def get_rank_tolerance(like: Array, row_count: int) -> float:
    """Returns the norm that rounding error can give to a null direction of R, if the matrix has unit columns."""
    return tree.get_eps(like) * max(_MIN_RANK_TOLERANCE, row_count**0.5)
