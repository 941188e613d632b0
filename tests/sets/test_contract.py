"""Properties that every set must have, and the interface for subclasses of `Set`."""

import chex
import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgd import sets
from tests.support.catalogue import SETS, make_points
from tests.support.reference import project_with_cvxpy, solve_with_cvxpy

# Each value is a constructor that takes the catalogue's parameter p, and the shape of a point.
NONCONVEX_SETS = {
    "l1 sphere": (sets.L1Sphere, (6,)),
    "l2 sphere": (lambda p: sets.L2Sphere(p, 0.1), (6,)),
    "sparse": (lambda p: sets.Sparse(2), (6,)),
    "sparse simplex": (lambda p: sets.SparseSimplex(2, p), (6,)),
    "low rank": (lambda p: sets.LowRank(2), (4, 3)),
    "orthonormal": (lambda p: sets.Orthonormal(), (4, 3)),
}
ALL_SETS = {name: (entry.make_operator, entry.shape) for name, entry in SETS.items()} | NONCONVEX_SETS
PARAMETER_INDEPENDENT_SETS = ("sparse", "low rank", "orthonormal")


@pytest.mark.parametrize("name", SETS)
@pytest.mark.sampled
def test_convex_projection_matches_cvxpy_in_float32(name):
    entry = SETS[name]
    constraint = entry.make_operator(1.0)
    points = make_points(entry.shape)
    projections = [constraint(x) for x in points]
    for x, y in zip(points, projections, strict=True):
        chex.assert_type(y, jnp.float32)
        assert_allclose(y, project_with_cvxpy(entry, x), atol=3e-5)
        assert_allclose(constraint(y), y, atol=1e-5)
        assert constraint.contains(y)
        assert constraint.contains(x) == np.allclose(x, y, atol=1e-5)
        assert np.linalg.norm(y - projections[1]) <= np.linalg.norm(x - points[1]) + 1e-5  # Nonexpansive.

    for distant_point in make_points(entry.shape, (30, 1e3)):
        assert constraint.contains(constraint(distant_point))

    point_with_nan = points[1].copy()
    point_with_nan.flat[1] = np.nan
    assert np.isnan(constraint(point_with_nan)).any()


@pytest.mark.parametrize("name", [name for name, entry in SETS.items() if entry.is_bounded])
@pytest.mark.sampled
def test_linear_minimizer_matches_cvxpy_and_diameter_bounds_the_width(name):
    entry = SETS[name]
    constraint = entry.make_operator(1.0)
    gradient = make_points(entry.shape)[1]
    minimizer = constraint.linear_minimizer(gradient)
    maximizer = constraint.linear_minimizer(-gradient)
    minimum = solve_with_cvxpy(
        lambda x: cp.sum(cp.multiply(gradient, x)), lambda x: entry.make_model(x, 1.0), entry.shape
    ).value
    assert_allclose(np.vdot(gradient, minimizer), minimum, atol=3e-4)
    assert_allclose(constraint(minimizer), minimizer, atol=1e-5)
    assert np.linalg.norm(maximizer - minimizer) <= constraint.diameter(gradient) * (1 + 1e-5) < np.inf

    if constraint.has_exact_linear_minimizer:
        # The certificate uses this bound instead of the minimiser.
        compute_lower_bound = jax.jit(type(constraint).compute_linear_lower_bound)
        lower_bound = compute_lower_bound(constraint, jnp.asarray(gradient), maximizer)
        assert -1e-3 <= lower_bound - (minimum - np.vdot(gradient, maximizer)) <= 1e-7


@pytest.mark.parametrize("name", ALL_SETS)
@pytest.mark.sampled
def test_projection_derivatives_match_finite_differences(name, float64):
    make_set, shape = ALL_SETS[name]
    _, x, dx, cotangent = make_points(shape)

    def project_point(x, p):
        return make_set(p)(x)

    h = 1e-6
    points = np.stack([x + h * dx, x - h * dx, x, x, x])
    parameters = np.array([1, 1, 1 + h, 1 - h, np.nan])
    projections = jax.jit(jax.vmap(project_point))(points, parameters)
    x_difference = (projections[0] - projections[1]) / (2 * h)
    p_difference = (projections[2] - projections[3]) / (2 * h)
    if name not in PARAMETER_INDEPENDENT_SETS:
        assert np.isnan(projections[4]).any()

    @jax.jit
    def differentiate_in_both_modes(x, p):
        tangent = jax.jvp(project_point, (x, p), (dx, 0.7))[1]
        gradients = jax.grad(lambda x, p: jnp.vdot(cotangent, project_point(x, p)), (0, 1))(x, p)
        return tangent, gradients

    tangent, (x_gradient, p_gradient) = differentiate_in_both_modes(x, 1.0)
    assert_allclose(tangent, x_difference + 0.7 * p_difference, atol=1e-6)
    assert_allclose(np.vdot(x_gradient, dx), np.vdot(cotangent, x_difference), atol=1e-5)
    assert_allclose(p_gradient, np.vdot(cotangent, p_difference), atol=1e-5)


def project_nonconvex_reference(name, x):
    """Projects onto NONCONVEX_SETS[name], with parameter 1, by a closed form or by enumerating the supports."""
    if name in ("low rank", "orthonormal"):
        u, s, vt = np.linalg.svd(x, full_matrices=False)
        return u @ vt if name == "orthonormal" else u[:, :2] * s[:2] @ vt[:2]
    if name == "l2 sphere":
        return 0.1 + (x - 0.1) / np.linalg.norm(x - 0.1)
    if name == "l1 sphere":
        return np.sign(x) * project_with_cvxpy(SETS["simplex"], abs(x))
    masks = [np.eye(6)[i] + np.eye(6)[j] for i in range(6) for j in range(i)]
    if name == "sparse":
        candidates = [mask * x for mask in masks]
    else:
        candidates = [mask * np.clip(x - (mask @ x - 1) / 2, 0, 1) for mask in masks]
    return min(candidates, key=lambda y: np.linalg.norm(y - x))


@pytest.mark.parametrize("name", NONCONVEX_SETS)
def test_nonconvex_projection_matches_reference(name):
    make_set, shape = NONCONVEX_SETS[name]
    constraint = make_set(1.0)
    points = make_points(shape)
    assert not constraint.convex
    for x in points:
        assert_allclose(constraint(x), project_nonconvex_reference(name, x), atol=1e-5)
        assert constraint.contains(constraint(x))

    # The projection of 0 is not unique, and `contains` calls the projection, so only the distance can show an error.
    projection_of_zero = constraint(np.zeros(shape))
    projection_near_zero = project_nonconvex_reference(name, 1e-9 * points[1])
    assert constraint.contains(projection_of_zero)
    assert_allclose(np.linalg.norm(projection_of_zero), np.linalg.norm(projection_near_zero), atol=1e-5)

    point_with_nan = np.where(points[-1] == points[-1].min(), np.nan, points[-1])
    assert np.isnan(constraint(point_with_nan)).any()


def test_set_subclass_declares_per_slice_parameters_and_their_checks():
    class Interval(sets.Set):
        per_slice = ("length",)

        def __init__(self, length):
            self.length = length

        def _conditions(self):
            return [(self.length >= 0, "length must be at least 0")]

        def project(self, x):
            return jnp.clip(x, 0, self.length)

    projection = Interval(jnp.array([0.5, 2, -1])).along(-1)(jnp.ones((3, 1)))
    assert_allclose(projection.ravel(), [0.5, 1, np.nan])


def test_sets_are_immutable_and_do_not_share_compiled_code():
    apply_set = jax.jit(lambda constraint, x: constraint(x))
    x = jnp.array([3.0, 4])
    first_entries = [apply_set(make_ball(1.0), x)[0] for make_ball in (sets.L1Ball, sets.L2Ball, sets.LinfBall)]
    assert_allclose(first_entries, [0, 0.6, 1], rtol=1e-6)
    with pytest.raises(AttributeError, match="immutable"):
        sets.L1Ball(1).radius = 2


def test_contains_tolerance_does_not_grow_with_other_entries():
    assert not sets.NonNegative().contains([-1, 1e6])
    assert not sets.Box(0, 1).contains(jnp.ones(20_000, jnp.bfloat16).at[0].set(2))
