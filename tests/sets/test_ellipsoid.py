"""Projection onto ill-conditioned and unbounded ellipsoids."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq

from jaxgd import sets


def project_ellipsoid_reference(factor, x):
    """Projects an exterior point onto {y: ‖factor @ y‖ <= 1}, by solving the secular equation in float64."""
    _, singular_values, axes = np.linalg.svd(factor)
    eigenvalues = np.pad(singular_values, (0, len(x) - len(singular_values))) ** 2

    def compute_coordinates(log_multiplier):
        return axes @ x / (1 + np.exp(log_multiplier) * eigenvalues)

    def compute_log_squared_norm(log_multiplier):
        return np.log(eigenvalues @ compute_coordinates(log_multiplier) ** 2)

    return compute_coordinates(brentq(compute_log_squared_norm, -80, 80)) @ axes


@pytest.mark.parametrize("kind", ["scaled columns", "rotated", "singular"])
def test_ellipsoid_projection_is_accurate_for_extreme_axis_lengths(kind):
    rng = np.random.default_rng(0)
    project_with_traced_matrix = jax.jit(lambda matrix, x: sets.Ellipsoid(matrix)(x))
    for _ in range(6):
        rotation = np.linalg.qr(rng.normal(size=(8, 8)))[0]
        scales = rng.permutation(np.geomspace(1e-2, 1e4, 8))
        factors = {
            "scaled columns": (rotation + np.eye(8) / 2) * scales,
            "rotated": scales[:, None] * rotation,
            "singular": rotation[:3],
        }
        factor = factors[kind]
        x = np.float32(30 * rng.normal(size=8))
        expected = project_ellipsoid_reference(factor, x)
        assert_allclose(sets.Ellipsoid(factor.T @ factor)(x), expected, atol=2e-4)
        if kind != "rotated":  # Rounding the rotated matrix to float32 destroys its small eigenvalues.
            assert_allclose(project_with_traced_matrix(factor.T @ factor, x), expected, atol=2e-3)
