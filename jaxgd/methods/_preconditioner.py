"""Preconditioners: changes of variables x = Wu under which the objective is similarly curved in all directions.

A diagonal W corrects the scales of features, but not their correlations. There are three forms:

- diagonal, by stochastic symmetric equilibration of the Hessian H;
- triangular, from a Cholesky factor of H that each call refines;
- diagonal plus low rank, from the SVD of subgradients, for nonsmooth objectives.

Only W or its inverse is stored and applied, never WWᵀ, so float32 never has to hold the squared condition number.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from jaxgd._backend import control_flow
from jaxgd._jaxpr.custom_derivatives import LinearMap
from jaxgd._linalg.randomized import PROBE_COUNT, replace_zeros, sample_rademacher
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._utils import tree

_MAX_EQUILIBRATION_PASSES = 8  # each halves the error in the log of the scaling; this many span the float32 range
_PROBE_NOISE_RATIO = 16  # between the largest and smallest row norm, which the probes' sampling noise can explain
_MAX_LOG2_SPREAD = 3  # from the median, within which sizes are not equalised: that would cost more than it saves
_RANK_CUTOFF_EXPONENT = 0.8  # a singular value below eps to this power of the largest may be only rounding error
_PRODUCT_BATCH_SIZE = 32  # Hessian-vector products at once, so that memory stays a fixed multiple of a gradient's


def estimate_hessian_diagonal(product: LinearMap, guess: Array) -> tuple[Array, Array, Array]:
    """Estimates d such that the rows of H/√(ddᵀ) have norms near 1, which makes d about the diagonal of H.

    `product` is v ↦ Hv, and `guess` is an earlier d, or zeros. Returns d, which is 0 for a zero row; the image under H
    of one probe vector; and the number of products used.
    """

    def run_pass(carry: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array, Array], Array]:
        diagonal, _, pass_count = carry
        scaling = lax.rsqrt(replace_zeros(diagonal))
        probes = sample_rademacher(pass_count, (PROBE_COUNT, guess.size), guess.dtype)
        images = scaling * jax.vmap(product)(probes * scaling)
        max_entries = jnp.max(abs(images), 0)
        row_norms = jnp.where(max_entries > 0, max_entries * jnp.sqrt(jnp.mean((images / max_entries) ** 2, 0)), 0)
        min_norm = jnp.min(jnp.where(max_entries > 0, row_norms, jnp.inf))
        is_unbalanced = jnp.max(row_norms) > _PROBE_NOISE_RATIO * min_norm
        return (replace_zeros(diagonal) * row_norms, images[0] / scaling, pass_count + 1), is_unbalanced

    initial = (guess, guess, jnp.int32(0))
    diagonal, probe_image, pass_count = control_flow.run_do_while(run_pass, initial, _MAX_EQUILIBRATION_PASSES)
    return diagonal, probe_image, pass_count * PROBE_COUNT


def compute_diagonal_scaling(product: LinearMap, x: Array) -> tuple[Array, Array]:
    """Returns powers of two, from 1 up, that equilibrate the rows of H, and the number of products used."""
    diagonal, _, product_count = estimate_hessian_diagonal(product, jnp.zeros_like(x))
    scaling = jnp.sqrt(jnp.max(replace_zeros(diagonal))) * lax.rsqrt(replace_zeros(diagonal))
    return tree.floor_to_power_of_two(scaling), product_count


def restrict_scaling(scaling: Array, x: Array, geometry: ProxTerm) -> Array:
    """Returns the nearest diagonal scaling that the prox supports: the minimum entry, if it supports only a scalar."""
    if not geometry.supports_diagonal_metric:
        return jnp.min(scaling)
    geometric_mean = jnp.exp(jnp.mean(jnp.log(scaling)))
    return jnp.minimum(scaling, geometric_mean * geometry.get_max_scaling_ratio(x))


def update_hessian_factor(
    factor: Array, product: LinearMap, ridge: ArrayLike, regularization: Array, is_decoupled: Array | None = None
) -> tuple[Array, Array, Array]:
    """Returns R with RᵀR = |H| + ridge·diag(H) + diag(regularization); diag(H); and whether H has negative curvature.

    H is evaluated on the columns of the inverse of the previous `factor`, a basis in which it is nearly the identity.
    So each call resolves curvatures about eps times smaller than the previous one could.

    Taking |H| would also change the curvature among the free variables, and Newton's method would then converge only
    linearly at a solution with active bounds. So if H is indefinite, the rows and columns that are `is_decoupled` first
    lose their off-diagonal entries, as in a two-metric projection method.
    """
    size = len(factor)
    eps = tree.get_eps(factor)
    basis = solve_triangular(factor, jnp.eye(size, dtype=factor.dtype)).T
    if size <= 2 * _PRODUCT_BATCH_SIZE:
        images = jax.vmap(product)(basis)
    else:
        images = lax.map(product, basis, batch_size=_PRODUCT_BATCH_SIZE)
    diagonal = abs(jnp.sum(images * factor, 0))
    jitter = 4 * eps * size**0.5

    def express_in_basis(images: Array) -> Array:
        return (images + basis * (ridge * diagonal + regularization)) @ basis.T

    def factorize(matrix: Array) -> Array:
        shifted = matrix * (1 + jitter * jnp.eye(size, dtype=matrix.dtype))
        return lax.linalg.cholesky(shifted, symmetrize_input=False).T

    def factorize_absolute_value(_: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix = hessian_in_basis
        if is_decoupled is not None:
            free_images = images - (basis * is_decoupled) @ (factor.T @ images)
            matrix = express_in_basis(jnp.where(is_decoupled, basis * diagonal, free_images))
        # The diagonal removes the variables' units. One Ruiz pass then bounds the entries beside a small diagonal one.
        scales = jnp.sqrt(abs(jnp.diag(matrix)))
        scales = jnp.sqrt(scales * jnp.max((abs(matrix) + abs(matrix.T)) / scales, 1))
        eigenvalues, eigenvectors = jnp.linalg.eigh(jnp.nan_to_num(matrix / scales / scales[:, None]))
        eigenvectors *= scales[:, None]
        absolute_value = (eigenvectors * (abs(eigenvalues) + jitter)) @ eigenvectors.T
        is_indefinite = eigenvalues[0] < -(eps**0.5)
        return factorize(absolute_value), is_indefinite | (is_decoupled is not None and jnp.any(is_decoupled))

    hessian_in_basis = express_in_basis(images)
    update = factorize(hessian_in_basis)
    cholesky_failed = jnp.isnan(update[-1, -1])
    update, has_negative_curvature = control_flow.cond_any(
        cholesky_failed, factorize_absolute_value, (update, jnp.array(False))
    )
    # If that fails too, the next call starts from the diagonal.
    new_factor = jnp.where(jnp.isfinite(update[-1, -1]), update @ factor, jnp.diag(jnp.sqrt(diagonal + regularization)))
    return new_factor, diagonal, has_negative_curvature


class LowRankPreconditioner(NamedTuple):
    """W = diag(diagonal) · (I + Σ (axis_scaleᵢ − 1) · axisᵢ axisᵢᵀ), for orthonormal axes. With n axes it is dense."""

    diagonal: Array
    axes: Array
    axis_scales: Array

    @classmethod
    def create_identity(cls, x: Array, rank: int) -> "LowRankPreconditioner":
        return cls(
            diagonal=jnp.ones_like(x), axes=jnp.zeros((rank, x.size), x.dtype), axis_scales=jnp.ones(rank, x.dtype)
        )

    def _apply_low_rank_factor(self, v: Array) -> Array:
        return v + (v @ self.axes.T * (self.axis_scales - 1)) @ self.axes

    def apply(self, u: Array) -> Array:
        """Returns Wu, the step in x for the step `u` in the preconditioned variables."""
        return self.diagonal * self._apply_low_rank_factor(u)

    def apply_transpose(self, gradients: Array) -> Array:
        """Returns Wᵀg, the gradient in the preconditioned variables, for a vector g or for each row of a matrix."""
        return self._apply_low_rank_factor(self.diagonal * gradients)

    def refit(self, gradients: Array, is_normal: Array, typical_norm: Array) -> "LowRankPreconditioner":
        """Returns a preconditioner that approximately whitens the rows of `gradients`.

        It thus magnifies a direction in which all of them are small. Zero rows are ignored, and longer rows are scaled
        down to `typical_norm`. A row with `is_normal` has an arbitrary norm, so only its direction is used.
        """
        compute_row_norms = jax.vmap(tree.norm)
        preconditioned_norms = compute_row_norms(self.apply_transpose(gradients))
        rows = gradients * self.diagonal / jnp.maximum(preconditioned_norms, typical_norm)[:, None]

        column_norms = compute_row_norms(jnp.where(is_normal[:, None], 0, rows).T)
        diagonal = _compute_equalizing_factors(jnp.where(column_norms > 0, column_norms / self.diagonal, jnp.nan))
        diagonal = jnp.where(column_norms > 0, diagonal, jnp.fmin(self.diagonal, jnp.nanmax(diagonal)))
        rows *= diagonal / self.diagonal

        row_norms = compute_row_norms(rows)
        mean_norm = jnp.mean(row_norms, where=~is_normal & (row_norms > 0))
        rows *= jnp.where(is_normal & (row_norms > 0), mean_norm / row_norms, 1)[:, None]
        _, singular_values, axes = jnp.linalg.svd(jnp.nan_to_num(rows), full_matrices=False)
        # A direction outside the rows' span is unexplored, or does not affect the objective. It is left unscaled.
        cutoff = tree.get_eps(gradients) ** _RANK_CUTOFF_EXPONENT * singular_values[0]
        singular_values = jnp.where(singular_values > cutoff, singular_values, jnp.nan)
        rank = len(self.axes)
        axis_scales = jnp.nan_to_num(_compute_equalizing_factors(singular_values)[:rank], nan=1)
        return LowRankPreconditioner(diagonal=diagonal, axes=axes[:rank], axis_scales=axis_scales)


def _compute_equalizing_factors(sizes: Array) -> Array:
    """Returns the factors that bring each size within 2^_MAX_LOG2_SPREAD of the median. NaN entries stay NaN."""
    log_sizes = jnp.log2(sizes)
    log_sizes -= jnp.nanmedian(log_sizes)
    return jnp.exp2(jnp.clip(log_sizes, -_MAX_LOG2_SPREAD, _MAX_LOG2_SPREAD) - log_sizes)
