"""Estimates of a matrix from a few products: pseudo-random probe vectors, and the Lanczos iteration."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxgd._jaxpr.custom_derivatives import LinearMap
from jaxgd._linalg.conjugate_gradient import make_probe_vector
from jaxgd._utils import tree

PROBE_COUNT = 8  # products with this many random vectors give each row norm within a factor of about 2
LANCZOS_STEPS = 24  # these locate the extreme eigenvalues within about 0.3% of the width of the spectrum


def _generate_bits(seed: ArrayLike, shape: tuple[int, int]) -> Array:
    """Returns pseudo-random uint32 values from an integer hash, which compiles much faster than `jax.random`."""
    bits = jnp.arange(shape[0] * shape[1], dtype=jnp.uint32) + jnp.uint32(seed + 1) * jnp.uint32(0x9E3779B9)
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(factor)
    return bits.reshape(shape)


def sample_rademacher(seed: ArrayLike, shape: tuple[int, int], dtype: DTypeLike) -> Array:
    return jnp.where(_generate_bits(seed, shape) >> 31, 1, -1).astype(dtype)


def sample_uniform(seed: ArrayLike, shape: tuple[int, int], dtype: DTypeLike) -> Array:
    """Returns uniform samples of mean 0 and variance 1.

    Eight Rademacher probes are all orthogonal to a row such as (1, −1) with probability 1/256; these never are.
    """
    return (_generate_bits(seed, shape).astype(dtype) / 2.0**31 - 1) * 3**0.5


def replace_zeros(magnitudes: Array) -> Array:
    """Replaces each entry that is not positive by the smallest positive entry, or by 1 if there is none."""
    min_positive = jnp.min(jnp.where(magnitudes > 0, magnitudes, jnp.inf))
    return jnp.where(magnitudes > 0, magnitudes, jnp.where(min_positive < jnp.inf, min_positive, 1))


def compute_geometric_mean(magnitudes: Array, axis: int | None = None) -> Array:
    """Returns the geometric mean of the positive entries, or 0 if there is none."""
    return jnp.nan_to_num(jnp.exp(jnp.mean(jnp.log(magnitudes), axis, where=magnitudes > 0)))


def estimate_extreme_eigenvalues(matvec: LinearMap, x: Array) -> tuple[Array, Array]:
    """Returns the extreme Ritz values, least first, of a symmetric matrix that acts on vectors like `x`.

    They approach its extreme eigenvalues from inside the spectrum.
    """

    def take_lanczos_step(carry: tuple[Array, Array, Array], _: None) -> tuple[tuple[Array, ...], tuple[Array, Array]]:
        previous_vector, vector, beta = carry
        residual = matvec(vector) - beta * previous_vector
        alpha = tree.dot(residual, vector)
        residual -= alpha * vector
        residual_norm = jnp.sqrt(tree.dot(residual, residual))
        extends_krylov_space = residual_norm > tree.get_eps(x) ** 0.5 * (abs(alpha) + beta)
        beta = jnp.where(extends_krylov_space, residual_norm, 0)
        next_vector = jnp.where(beta > 0, residual / beta, 0)
        return (vector, next_vector, beta), (alpha, beta)

    probe = make_probe_vector(x) * sample_rademacher(0, (1, x.size), x.dtype)[0]
    initial = (jnp.zeros_like(x), probe / jnp.sqrt(tree.dot(probe, probe)), jnp.zeros((), x.dtype))
    _, (alphas, betas) = lax.scan(take_lanczos_step, initial, length=LANCZOS_STEPS)
    # eigvalsh symmetrises its input, which gives the tridiagonal Lanczos matrix.
    ritz_values = jnp.linalg.eigvalsh(jnp.diag(alphas) + 2 * jnp.diag(betas[:-1], 1))
    return ritz_values[0], ritz_values[-1]
