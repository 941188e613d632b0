"""Projection onto intersections: accuracy for distant points, and the size of the program."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq

from jaxgd import sets
from tests.support.catalogue import DIMENSION, SETS
from tests.support.reference import project_with_cvxpy, soft_threshold, solve_with_cvxpy


def test_intersection_projection_of_distant_point_is_accurate_or_nan():
    entry = SETS["three sets"]
    project_point = jax.jit(lambda x: entry.make_operator(1.0)(x))

    def project_distant_point_with_cvxpy(x):
        return solve_with_cvxpy(
            lambda y: (cp.sum_squares(y) / 2 - x @ y) / 1e3, lambda y: entry.make_model(y, 1.0), DIMENSION
        ).x

    for near_point in 0.7 * np.random.default_rng(0).normal(size=(4, DIMENSION)):
        # Only along a face's normal does the projection depend on the least significant digits of x.
        face_normal = near_point - project_with_cvxpy(entry, near_point)
        for allows_nan, direction in [(True, face_normal), (False, near_point)]:
            x = np.float32(near_point + 1e6 * direction)
            projection = project_point(x)
            if allows_nan and np.isnan(projection).all():
                continue
            assert_allclose(projection, project_distant_point_with_cvxpy(x), atol=3e-3)


UPPER_BOUNDS = np.array([0.5, 2.0, 3.0])
# Each intersection needs splitting, and has a face on x[0] = 0.5 that contains (0.5, 0.6, 0.7).
SPLIT_INTERSECTIONS = {
    "two balls": sets.L2Ball(2.0) & sets.L2Ball(2.0, center=0.1) & sets.Box(-1, UPPER_BOUNDS),
    "monotone": sets.Monotone() & sets.Box(-1, UPPER_BOUNDS),
    "slices": sets.Ellipsoid(np.eye(3), radius=2.0).along(-1) & sets.Box(-1, UPPER_BOUNDS),
}


@pytest.mark.parametrize("name", SPLIT_INTERSECTIONS)
def test_every_split_intersection_verifies_its_projection(name):
    assert SPLIT_INTERSECTIONS[name].projection_needs_verification


@pytest.mark.parametrize("name", ["two balls", "slices"])
@pytest.mark.exhaustive
def test_split_intersection_is_accurate_or_nan_far_along_face_normal(name):
    project_point = jax.jit(lambda x: SPLIT_INTERSECTIONS[name](x))
    assert_allclose(project_point(np.float32([100, 0.6, 0.7])), [0.5, 0.6, 0.7], atol=1e-3)
    for distance in np.geomspace(1e3, 1e9, 7):
        projection = project_point(np.float32([distance, 0.6, 0.7]))
        assert np.isnan(projection).all() or np.allclose(projection, [0.5, 0.6, 0.7], atol=5e-3), distance


@pytest.mark.parametrize("name", ["hyperplane", "l1", "affine image of l1"])
def test_cut_box_projection_is_accurate_far_along_face_normal(name):
    rng = np.random.default_rng(0)
    normal = np.float32(rng.normal(size=10))
    center = np.float32(rng.random(10) / 5)
    cutting_sets = {
        "hyperplane": sets.Hyperplane(normal, 0.5),
        "l1": sets.L1Ball(2, center),
        "affine image of l1": -4 * sets.L1Ball(0.5) + center,
    }
    # With optimisations, XLA would hide a product's rounding error by fusing the product with the sum.
    compiler_options = {"xla_backend_optimization_level": 0}
    project_point = jax.jit(lambda x: (sets.Box(-0.3, 1) & cutting_sets[name])(x), compiler_options=compiler_options)

    def minimize_lagrangian(multiplier, x):
        if name == "hyperplane":
            return np.clip(x - multiplier * normal.astype(float), -0.3, 1)
        return np.clip(center + soft_threshold(x.astype(float) - center, multiplier), -0.3, 1)

    def compute_residual(multiplier, x):
        y = minimize_lagrangian(multiplier, x)
        return normal @ y - 0.5 if name == "hyperplane" else abs(y - center).sum() - 2

    direction = normal if name == "hyperplane" else np.sign(normal)
    for distance in np.geomspace(1e3, 1e8, 21):
        x = np.float32(distance * direction + rng.normal(size=10))
        projection = project_point(x)
        if distance > 1e6 and np.isnan(projection).all():
            continue
        multiplier = brentq(compute_residual, 0, 2 * distance, args=(x,), maxiter=500)
        assert_allclose(projection, minimize_lagrangian(multiplier, x), atol=1e-5)


def test_douglas_rachford_lowers_each_projection_once_and_once_more_for_its_derivative():
    # cbrt occurs nowhere else in the program, so it identifies the copies of this projection.
    traceable_set = sets.Projection(lambda x: jnp.minimum(x, jax.lax.cbrt(x[0] ** 2)))
    intersection = traceable_set & sets.SecondOrderCone()

    def project_point(x):
        return intersection.convert_closures(x).apply_prox(x)

    def count_copies(function):
        return jax.jit(function).lower(jnp.ones(3)).as_text().count("stablehlo.cbrt")

    assert count_copies(project_point) == 1
    assert count_copies(jax.grad(lambda x: jnp.sum(project_point(x) ** 2))) == 2
