"""`constrain` projects onto matrix sets with Newton-Schulz iterations instead of an SVD."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxgd import constrain, sets
from tests.support.marks import make_slow_case


def make_step_projection(constraint):
    """Returns a function of z that gives the parameters after one constrained SGD step from 0 to z."""
    optimizer = constrain(optax.sgd(1.0), constraint)
    return lambda z: optimizer.update(-z, optimizer.init(jnp.zeros_like(z)), jnp.zeros_like(z))[0]


def generate_spectra(size):
    yield 1 + np.linspace(-3e-3, 3e-3, size)
    yield from (np.linspace(0.05, largest, size) for largest in (0.5, 1.02, 2.3))
    yield np.geomspace(50, 0.5, size)
    yield from (np.linspace(1, 2, size) * scale for scale in (1e-25, 1e25))
    yield from (2.0 * (np.arange(size) < rank) for rank in (0, 1))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((40, 90), "f4"),
        make_slow_case((256, 256), "f4"),
        make_slow_case((5, 1), "f4"),
        make_slow_case((30, 20), "c8"),
        make_slow_case((30, 20), "f8"),
    ],
)
def test_newton_schulz_projection_matches_svd(shape, dtype):
    tolerance = 1e-12 if dtype == "f8" else 3e-5
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=shape)
    if dtype == "c8":
        matrix = matrix + 1j * rng.normal(size=shape)
    u, _, vt = np.linalg.svd(matrix, full_matrices=False)

    with jax.enable_x64(dtype == "f8"):
        clip_spectrum = jax.jit(make_step_projection(sets.SpectralBall(1.0)))
        compute_polar_factor = jax.jit(make_step_projection(sets.Orthonormal()))
        for spectrum in generate_spectra(min(shape)):
            z = ((u * spectrum) @ vt).astype(dtype)
            clipped = np.complex128(clip_spectrum(z))
            assert np.linalg.norm(clipped - (u * np.minimum(spectrum, 1)) @ vt, 2) < tolerance
            if spectrum.max() < 0.6:
                assert_array_equal(clipped, z)

            polar_factor = np.complex128(compute_polar_factor(z))
            row_space = vt.conj().T * (spectrum > 0)  # The polar factor is unique only on this subspace.
            assert_allclose(np.linalg.svd(polar_factor)[1], 1, rtol=tolerance)
            assert np.linalg.norm((polar_factor - u @ vt) @ row_space, 2) < 3 * tolerance

        for value in (np.nan, np.inf):
            nonfinite_matrix = np.full(shape, value, dtype)
            assert np.isnan(clip_spectrum(nonfinite_matrix)).all()
            assert np.isnan(compute_polar_factor(nonfinite_matrix)).all()


def test_constrain_update_contains_no_matrix_factorization():
    params = {"a": jnp.ones((4, 3)), "b": jnp.ones((2, 2, 3, 5)), "c": jnp.ones((2, 4, 3))}
    constraints = {
        "a": 2 * sets.Orthonormal(),
        "b": sets.SpectralBall(1).as_matrix(),
        "c": sets.SpectralBall([0, np.inf]),
    }
    optimizer = constrain(optax.adam(0.1), constraints)
    jaxpr = str(jax.make_jaxpr(lambda params: optimizer.update(params, optimizer.init(params), params))(params))
    assert "dot_general" in jaxpr
    assert "svd" not in jaxpr
    assert "eigh" not in jaxpr


@pytest.mark.slow
def test_spectral_ball_step_supports_stacked_radii_and_their_derivative():
    z = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("f4")
    u, spectra, vt = np.linalg.svd(np.float64(z), full_matrices=False)
    radii = np.array([0, 1.5, np.inf])
    expected = u * np.minimum(spectra, radii[:, None])[:, None] @ vt
    assert_allclose(make_step_projection(sets.SpectralBall(radii))(z), expected, atol=1e-5)

    derivative = jax.grad(lambda radius: jnp.sum(make_step_projection(sets.SpectralBall(radius))(z[0]) ** 2))(1.5)
    assert_allclose(derivative, 2 * 1.5 * np.sum(spectra[0] > 1.5), rtol=1e-4)
