"""Spectral functions of a matrix, U diag(σ) Vᴴ ↦ U diag(f(σ)) Vᴴ, for singular values or eigenvalues σ."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._backend import control_flow
from jaxgd._backend.opaque_call import make_opaque
from jaxgd._backend.precision import with_library_config
from jaxgd._utils import tree

SpectrumMap = Callable[[Array, Array], tuple[Array, Array]]
"""(σ, parameter) ↦ f(σ), and a mask that is True where f has slope 1 and False where it has slope 0."""

# For a smaller or a more nearly square matrix, an SVD costs little more than the eigenvectors of the Gram matrix.
_GRAM_MIN_SIDE = 8
_GRAM_MIN_ASPECT_RATIO = 1.5
_GRAM_MAX_CONDITION = 16  # the Gram matrix resolves singular values down to the largest divided by this


def decompose_matrix(x: Array, hermitian: bool) -> tuple[Array, Array, Array]:
    """Returns U, σ and Vᴴ with x = (U * σ) @ Vᴴ: the thin SVD, or with `hermitian` the eigendecomposition."""
    is_finite = tree.all_finite(x)
    x = jnp.where(is_finite, x, 0)  # LAPACK can hang on an infinity
    if hermitian:
        spectrum, u = jnp.linalg.eigh(x)
        vh = u.conj().T
    else:
        u, spectrum, vh = jnp.linalg.svd(x, full_matrices=False)
    return u, tree.fill_nan_unless(is_finite, spectrum), vh


def _reconstruct_matrix(x: Array, u: Array, spectrum: Array, mapped: Array, vh: Array) -> Array:
    """Returns U diag(mapped) Vᴴ, or exactly `x` if its spectrum is unchanged."""
    y = jnp.where(jnp.all(mapped == spectrum), x, (u * mapped.astype(u.dtype)) @ vh)
    return tree.fill_nan_unless(tree.all_finite(spectrum), y)


def _map_via_gram(function: SpectrumMap, x: Array, parameter: Array) -> tuple[Array, Array]:
    """Returns X V diag(f(σ) / σ) Vᴴ from the eigenvectors V of XᴴX, and whether it is as accurate as by an SVD.

    This costs a fraction of an SVD, but squaring loses the small singular values. They are clamped to a value that
    is resolved, and the result is accurate if f then maps them all to 0 or leaves them all unchanged.
    """
    if x.shape[0] < x.shape[1]:
        y, is_accurate = _map_via_gram(function, x.T, parameter)
        return y.T, is_accurate
    scale = tree.floor_to_power_of_two(jnp.max(abs(x)))
    scaled = x / scale
    v, eigenvalues, _ = decompose_matrix(scaled.conj().T @ scaled, hermitian=True)
    v = v[:, ::-1]
    spectrum = scale * jnp.sqrt(jnp.maximum(eigenvalues[::-1], 0))
    is_small = spectrum < spectrum[0] / _GRAM_MAX_CONDITION
    spectrum = jnp.where(is_small, spectrum[0] / _GRAM_MAX_CONDITION, spectrum)

    mapped, _ = function(spectrum, parameter)
    ratios = mapped / spectrum
    preserves_small = jnp.any(mapped == spectrum) & jnp.all(~is_small | (mapped == spectrum))
    # If the small values are unchanged, only the correction to x is computed, to which they contribute nothing.
    y = x @ ((v * (ratios - preserves_small).astype(x.dtype)) @ v.conj().T)
    y = jnp.where(preserves_small, x + y, y)
    zeroes_small = jnp.all(~is_small | (mapped == 0))
    return y, (preserves_small | zeroes_small) & tree.all_finite(ratios)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _map_spectrum(function: SpectrumMap, hermitian: bool, x: Array, parameter: Array) -> Array:
    def map_via_decomposition() -> Array:
        u, spectrum, vh = decompose_matrix(x, hermitian)
        mapped, _ = function(spectrum, parameter)
        return _reconstruct_matrix(x, u, spectrum, mapped, vh)

    if hermitian or min(x.shape) < _GRAM_MIN_SIDE or max(x.shape) < _GRAM_MIN_ASPECT_RATIO * min(x.shape):
        return map_via_decomposition()
    y, is_accurate = _map_via_gram(function, x, parameter)
    return control_flow.cond_any(~is_accurate, lambda _: map_via_decomposition(), y)


@_map_spectrum.defjvp
@with_library_config
def _map_spectrum_jvp(
    function: SpectrumMap, hermitian: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Differentiates by divided differences of f, which stay finite at a repeated σ, unlike the tangents of U and V.

    Off the diagonal, the Hermitian part of Uᴴ dX V is multiplied by (fᵢ − fⱼ) / (σᵢ − σⱼ), and its skew part by
    (fᵢ + fⱼ) / (σᵢ + σⱼ). The part of dX outside the span of U or V is multiplied by fᵢ / σᵢ.
    """
    x, parameter = primals
    dx, dparameter = tangents
    u, spectrum, vh = decompose_matrix(x, hermitian)
    uh_dx = u.conj().T @ dx
    dx_core = uh_dx @ vh.conj().T
    dspectrum = jnp.real(jnp.diag(dx_core))
    mapped, dmapped, has_unit_slope = jax.jvp(function, (spectrum, parameter), (dspectrum, dparameter), has_aux=True)
    slopes = has_unit_slope.astype(spectrum.dtype)

    def divide_or_use_slope(numerator: Array, denominator: Array, use_slope: Array) -> Array:
        return jnp.where(use_slope, slopes, numerator / jnp.where(use_slope, 1, denominator))

    differences = spectrum[:, None] - spectrum
    mapped_differences = mapped[:, None] - mapped
    on_same_piece = (has_unit_slope[:, None] == has_unit_slope) | (differences == 0)
    divided_differences = divide_or_use_slope(mapped_differences, differences, on_same_piece)
    hermitian_part = (dx_core + dx_core.conj().T) / 2
    dy_core = jnp.where(jnp.eye(len(spectrum), dtype=bool), jnp.diag(dmapped), divided_differences * hermitian_part)
    if hermitian:
        dy = u @ dy_core @ vh
    else:
        sums = spectrum[:, None] + spectrum
        dy_core += divide_or_use_slope(mapped[:, None] + mapped, sums, sums == 0) * (dx_core - hermitian_part)
        ratios = divide_or_use_slope(mapped, spectrum, spectrum == 0)
        if x.shape[0] > x.shape[1]:
            dy = (u @ dy_core + (dx @ vh.conj().T - u @ dx_core) * ratios) @ vh
        else:
            dy = u @ (dy_core @ vh + ratios[:, None] * (uh_dx - dx_core @ vh))
    return _reconstruct_matrix(x, u, spectrum, mapped, vh), dy


def map_spectrum(function: SpectrumMap, x: Array, parameter: ArrayLike = 0.0, *, hermitian: bool = False) -> Array:
    """Applies `function` to the singular values of `x`, or with `hermitian` to the eigenvalues of (x + xᴴ) / 2."""
    parameter = jnp.asarray(parameter, tree.get_working_dtype(x))
    apply_map = make_opaque(functools.partial(_map_spectrum, function, hermitian))
    if not hermitian:
        return apply_map(x, parameter)
    if x.shape[0] != x.shape[1]:
        raise ValueError(f"This set requires square matrices, but x has shape {x.shape}.")
    y = apply_map(x / 2 + x.conj().T / 2, parameter)
    return y / 2 + y.conj().T / 2
