"""With variables of very different scales, `minimize` returns the correct solution or reports a failure."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog

from jaxgd import ConvergenceWarning, methods, minimize, minimize_stochastic, penalties, sets
from tests.support.marks import make_exhaustive_case
from tests.support.regression_problems import compute_mean_absolute_error, compute_min_mean_absolute_error


def make_scaled_regression(scales):
    """Returns features whose columns have the given scales, and targets that depend strongly on the first column."""
    rng = np.random.default_rng(1)
    X = rng.normal(size=(2 * len(scales), len(scales)))
    return X * scales, X @ rng.normal(size=len(scales)) + 3 * X[:, 0] + rng.normal(size=len(X))


def make_tiny_feature_regression(size):
    scales = np.r_[1e-8, np.ones(size - 1)]
    X, y = make_scaled_regression(scales)
    return scales, X, y


def compute_loss(w, X, y):
    """Returns the mean squared error, in float64 if the arguments are NumPy arrays."""
    return ((X @ w - y) ** 2).mean()


def project_onto_wide_box(w):
    """A user-defined projection, which prevents the solver from rescaling the variables."""
    return jnp.clip(w, -1e12, 1e12)


@pytest.mark.parametrize("size", [make_exhaustive_case(40), 1100])
@pytest.mark.slow
def test_minimize_fits_tiny_feature(size):
    scales, X, y = make_tiny_feature_regression(size)
    expected = np.linalg.lstsq(X / scales, y)[0]
    assert_allclose(minimize(compute_loss, np.zeros(size), (X, y)).x * scales, expected, atol=1e-3)


@pytest.mark.parametrize(
    "constraint", [sets.NonNegative(), make_exhaustive_case(sets.L1Ball(5e3)), sets.L2Ball(300)], ids=repr
)
@pytest.mark.sampled
@pytest.mark.slow
def test_minimize_satisfies_kkt_conditions_with_many_badly_scaled_variables(constraint):
    scales = np.geomspace(1e-2, 1e2, 1100)
    X, y = make_scaled_regression(scales)
    w = np.asarray(minimize(compute_loss, np.zeros(1100), (X, y), constraint=constraint).x, float)
    assert constraint.contains(w)

    # On the support, the negative gradient is a nonnegative multiple of the set's normal.
    negative_gradient = 2 * (y - X @ w) @ X / len(y)
    support = w != 0
    normals = {sets.NonNegative: 0 * w, sets.L1Ball: np.sign(w), sets.L2Ball: w}
    scaled_normal = normals[type(constraint)] / scales
    multiplier = (negative_gradient / scales) @ scaled_normal / max(scaled_normal @ scaled_normal, 1e-300)
    assert multiplier >= 0
    assert abs(negative_gradient / scales - multiplier * scaled_normal)[support].max() < 1e-3

    # Off the support, it is at most the multiplier.
    excess = negative_gradient if multiplier == 0 else abs(negative_gradient) - multiplier
    assert np.all(excess[~support] / scales[~support] < 1e-3)


@pytest.mark.slow
def test_scaling_estimated_where_loss_is_nearly_linear_does_not_prevent_convergence():
    rng = np.random.default_rng(0)
    weights = 10 ** rng.uniform(-1, 1, 1200)
    center = 100 * rng.normal(size=1200)
    result = minimize(lambda x: weights @ (jnp.logaddexp(x - center, center - x) - np.log(2)), np.zeros(1200))
    assert_allclose(result.x, center, atol=1e-2)


@pytest.mark.parametrize(("size", "equality_count"), [(40, 1), (1100, 3)])
@pytest.mark.sampled
@pytest.mark.slow
def test_minimize_fits_tiny_feature_under_linear_equalities(size, equality_count):
    scales, X, y = make_tiny_feature_regression(size)
    A = np.random.default_rng(2).normal(size=(equality_count, size))
    unscaled_features = X / scales
    kkt_matrix = np.block(
        [[unscaled_features.T @ unscaled_features, A.T], [A, np.zeros((equality_count, equality_count))]]
    )
    expected = np.linalg.solve(kkt_matrix, np.r_[unscaled_features.T @ y, np.ones(equality_count)])[:size]
    constraint = sets.Hyperplane(A[0] * scales, 1) if equality_count == 1 else sets.Affine(A * scales, 1)
    result = minimize(compute_loss, np.zeros(size), (X, y), constraint=constraint)
    assert_allclose(result.x * scales, expected, atol=1e-3)


@pytest.mark.exhaustive
def test_newton_handles_variable_with_zero_curvature_in_every_constraint_row():
    # The scale of x[0] would be infinite if it were not limited by its coefficients in the rows.
    A = np.array([[1.0, 1, 1, 1], [1, 2, 3, 4]])
    target = np.array([0.3, -1, 2])
    constraint = sets.Polyhedron(A, 1, 1)
    result = minimize(
        lambda x: jnp.sum((x[1:] - target) ** 2), np.zeros(4), constraint=constraint, method=methods.newton()
    )
    normal = np.arange(1, 4)  # The second row less the first.
    assert_allclose(result.x[1:], target - normal * (normal @ target) / 14, atol=1e-4)


@pytest.mark.parametrize("has_penalty", [make_exhaustive_case(False), True])
@pytest.mark.exhaustive
def test_minimize_fits_absolute_error_on_badly_scaled_features(has_penalty):
    scales = np.geomspace(1e-4, 1e4, 12)
    weight = 1e-3 if has_penalty else 0.0
    X, y = make_scaled_regression(scales)
    costs = np.r_[np.tile(weight / scales, 2), np.ones(48) / 24]
    optimum = linprog(costs, A_eq=np.c_[X / scales, -X / scales, np.eye(24), -np.eye(24)], b_eq=y).fun

    penalty = penalties.L1(weight) if has_penalty else None
    result = minimize(lambda w: abs(X @ w - y).mean(), np.zeros(12), penalty=penalty, convex=True)
    assert result.steps < 400
    assert result.value == pytest.approx(optimum, rel=2e-4)


@pytest.mark.exhaustive
def test_bundle_gap_is_valid_with_diagonal_scaling():
    X, y = make_scaled_regression(np.geomspace(1e-3, 1e3, 6))
    bounds = [(-5e3, 5e3)] * 6 + [(0, None)] * 24
    equalities = np.c_[X, np.eye(12), -np.eye(12)]
    optimum = linprog(np.r_[np.zeros(6), np.ones(24)], A_eq=equalities, b_eq=y, bounds=bounds).fun
    with jax.enable_x64(True):
        options = {"constraint": sets.Box(-5e3, 5e3), "convex": True, "max_gap": 1e-6, "history": True}
        result = minimize(lambda w: abs(X @ w - y).sum(), np.ones(6), method=methods.bundle(), **options)
        assert np.ptp(np.log10(result.state["bundle.v1.method.planes.metric.units"])) > 3
    assert np.all(np.asarray(result.history.value) - optimum <= np.asarray(result.history.gap) + 1e-9)


# Options with which the method does not rescale the variables.
UNSCALED_OPTIONS = {
    "spectral_gradient": {"method": methods.spectral_gradient()},
    "fixed step": {"method": methods.gradient_descent(0.15), "max_steps": 3000},
    "bundle": {"method": methods.bundle(), "constraint": project_onto_wide_box},
    "many variables": {"constraint": project_onto_wide_box},
    "svrg": {"constraint": project_onto_wide_box, "convex": True, "key": 0, "epochs": 1000},
}


@pytest.mark.parametrize("name", ["spectral_gradient", "bundle", make_exhaustive_case("many variables"), "svrg"])
@pytest.mark.sampled
def test_verification_fits_tiny_feature_that_the_method_missed(name):
    size = 1100 if name == "many variables" else 10
    scales, X, y = make_tiny_feature_regression(size)
    options = UNSCALED_OPTIONS[name]
    if name == "svrg":
        result = minimize_stochastic(lambda w, example: compute_loss(w, *example), np.zeros(size), (X, y), **options)
    else:
        fun = compute_mean_absolute_error if name == "bundle" else compute_loss
        result = minimize(fun, np.zeros(size), (X, y), **options)

    if name == "bundle":
        optimum = compute_min_mean_absolute_error(X / scales, y)
    else:
        optimum = compute_loss(np.linalg.lstsq(X / scales, y)[0], X / scales, y)
    assert result.converged
    assert result.value == pytest.approx(optimum, rel=1e-4)


def test_fixed_steps_that_miss_tiny_feature_do_not_converge():
    _, X, y = make_tiny_feature_regression(10)
    with pytest.warns(ConvergenceWarning):
        result = minimize(compute_loss, np.zeros(10), (X, y), **UNSCALED_OPTIONS["fixed step"])
    assert not result.converged
    assert abs(result.x[0]) < 1
    assert result.value < 0.9 * compute_loss(np.zeros(10), X, y)


@pytest.mark.parametrize("name", ["spectral_gradient", "fixed step"])
@pytest.mark.slow
def test_gradient_entry_at_rounding_level_is_not_taken_for_tiny_feature(name):
    X, y = make_scaled_regression(np.ones(10))
    # With centred data, the intercept's gradient is only rounding error.
    X = np.c_[X - X.mean(0), np.ones(20)]
    y = y - y.mean()
    result = minimize(compute_loss, np.zeros(11), (X, y), **UNSCALED_OPTIONS[name])
    assert_allclose(result.x, np.linalg.lstsq(X, y)[0], atol=1e-3)


def test_newton_handles_halfspace_with_zero_normal():
    X, y = make_scaled_regression(np.ones(4))
    constraint = sets.Halfspace(np.zeros(4), 1)
    result = minimize(compute_loss, np.zeros(4), (X, y), constraint=constraint, method=methods.newton())
    assert_allclose(result.x, np.linalg.lstsq(X, y)[0], atol=1e-4)
