"""Sets of matrices, compared with NumPy's SVD."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgd import sets
from tests.support.catalogue import make_points


@pytest.mark.parametrize("constraint", [sets.SpectralBall(1), sets.NuclearBall(1), sets.Spectrahedron(1)], ids=repr)
def test_derivative_matches_finite_differences_at_repeated_singular_values(constraint, float64):
    x = np.diag([2.0, 2.0, 0.2])
    dx = make_points((3, 3))[1]
    expected = (constraint(x + 1e-6 * dx) - constraint(x - 1e-6 * dx)) / 2e-6
    assert_allclose(jax.jvp(constraint, (x,), (dx,))[1], expected, atol=1e-6)


@pytest.mark.parametrize(("shape", "dtype"), [((60, 12), "float32"), ((12, 60), "complex64")])
@pytest.mark.slow
def test_projection_of_tall_or_wide_matrix_matches_svd(shape, dtype):
    # These projections use the Gram matrix when it is accurate. The spectra and thresholds cover both choices.
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=shape)
    if dtype == "complex64":
        matrix = matrix + 1j * rng.normal(size=shape)
    u, _, vt = np.linalg.svd(matrix, full_matrices=False)

    for inverse_condition_number, scale in ((0.3, 1), (1e-2, 1e25), (1e-6, 1e-25)):
        spectrum = scale * np.geomspace(1, inverse_condition_number, 12)
        x = (u * spectrum @ vt).astype(dtype)

        cases = [(sets.LowRank(3), spectrum * (np.arange(12) < 3))]
        if inverse_condition_number > 1e-3 and shape[0] > 12:
            cases.append((sets.Orthonormal(), np.ones(12)))
        for threshold in scale * np.array([0.5, 0.07, 1e-3]):
            thresholded_spectrum = np.maximum(spectrum - threshold, 0)
            cases.append((sets.SpectralBall(threshold), np.minimum(spectrum, threshold)))
            cases.append((sets.NuclearBall(thresholded_spectrum.sum()), thresholded_spectrum))
        for constraint, expected_spectrum in cases:
            expected = u * expected_spectrum @ vt
            assert_allclose(constraint(x), expected, atol=1e-4 * expected_spectrum[0], err_msg=repr(constraint))

        for enclosing_ball in (sets.SpectralBall(2 * scale), sets.NuclearBall(1.001 * spectrum.sum())):
            assert np.array_equal(enclosing_ball(x), x)

    assert not np.any(sets.NuclearBall(1)(0 * x))
    assert np.isnan(sets.SpectralBall(1)(x * np.nan)).all()


def test_spectral_ball_derivative_matches_finite_differences_for_complex_matrix():
    def clip_singular_values(x):
        u, spectrum, vt = np.linalg.svd(x, full_matrices=False)
        return u * np.minimum(spectrum, 2) @ vt

    x, dx = np.random.default_rng(0).normal(size=(2, 4, 3, 2)) @ [1, 1j]
    tangent = jax.jit(lambda x, dx: jax.jvp(sets.SpectralBall(2), (x,), (dx,))[1])(x, dx)
    expected = (clip_singular_values(x + 1e-6 * dx) - clip_singular_values(x - 1e-6 * dx)) / 2e-6
    assert_allclose(tangent, expected, atol=1e-5)


@pytest.mark.parametrize("axis", [-1, 0])
def test_as_matrix_treats_convolution_kernel_as_one_matrix(axis):
    def reshape_to_matrix(kernel):
        return np.moveaxis(kernel, axis, -1).reshape(-1, kernel.shape[axis])

    kernel = np.random.default_rng(0).normal(size=(5, 3, 2, 4))
    u, spectrum, vt = np.linalg.svd(reshape_to_matrix(kernel), full_matrices=False)
    ball = sets.SpectralBall(5.0).as_matrix(axis)
    assert_allclose(reshape_to_matrix(ball(kernel)), u * np.minimum(spectrum, 5) @ vt, atol=1e-5)
    assert_allclose(reshape_to_matrix(ball.linear_minimizer(kernel)), -5 * u @ vt, atol=1e-5)
    assert_allclose(ball.diameter(kernel), 10 * len(spectrum) ** 0.5, rtol=1e-6)
    with pytest.raises(ValueError, match="needs matrices"):
        ball(np.ones(3))
    with pytest.raises(TypeError, match="one integer"):
        sets.Orthonormal().as_matrix((0, 1))


def test_transport_polytope_as_matrix_projects_and_bounds_a_linear_function():
    x = np.random.default_rng(0).normal(size=(2, 2, 4)).astype(np.float32)
    polytope = sets.TransportPolytope().as_matrix()
    y = polytope(x)
    assert_allclose([y.reshape(4, 4).sum(0), y.reshape(4, 4).sum(1)], 1, atol=1e-5)
    row_minimum_bound = x.min(-1).sum() - np.sum(x * np.asarray(y))
    assert jax.jit(polytope.compute_linear_lower_bound)(x, y) == pytest.approx(row_minimum_bound, abs=1e-4)


def test_orthonormal_gives_wide_matrix_orthonormal_rows():
    x = np.random.default_rng(0).normal(size=(3, 7))
    u, _, vt = np.linalg.svd(x, full_matrices=False)
    assert_allclose(sets.Orthonormal()(x), u @ vt, atol=1e-5)
    assert_allclose(sets.Orthonormal().diameter(x), 2 * 3**0.5, rtol=1e-6)
