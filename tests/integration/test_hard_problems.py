"""On difficult problems, `minimize` returns the correct solution or reports a failure."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import nnls
from sklearn.datasets import load_breast_cancer

from jaxgd import Status, methods, minimize, penalties, sets
from tests.support.marks import make_exhaustive_case
from tests.support.reference import round_to_float32
from tests.support.regression_problems import (
    compute_mean_absolute_error,
    compute_mean_squared_error,
    compute_min_mean_absolute_error,
    make_regression,
)

RNG = np.random.default_rng(0)
LOGITS = np.array([1.0, 0, -3, -8, 2])

parametrize_adaptive_methods = pytest.mark.parametrize(
    "method",
    [None, methods.spectral_gradient(), methods.quasi_newton()],
    ids=["default", "spectral_gradient", "quasi_newton"],
)


def compute_nonsmooth_valley(x):
    return 8 * abs(x[0] - x[1]) + abs(x[0] + x[1] - 4)


def compute_free_energy(x, logits=LOGITS):
    """Returns the negative entropy less logits·x, whose minimiser on the simplex is softmax(logits)."""
    return x @ (jnp.log(x) - logits)


@parametrize_adaptive_methods
@pytest.mark.sampled
def test_minimize_is_invariant_to_scaling_and_objective_offset(method):
    A = RNG.normal(size=(30, 8))
    b = RNG.normal(size=30)

    def compute_loss(x, loss_scale, offset, x_scale):
        return loss_scale * jnp.sum((A @ x / x_scale - b) ** 2) + offset

    for loss_scale, offset, x_scale, x0_entry in [
        (1e-8, 0, 1, 0),
        (1e8, 0, 1, 0),
        (1, 1e8, 1, 0),
        (1, 0, 1e-6, 0),
        (1, 0, 1e-6, 1),
        (1, 0, 1e6, 1),
    ]:
        args = (float(loss_scale), float(offset), float(x_scale))
        x = minimize(compute_loss, np.full(8, x0_entry), args, constraint=sets.NonNegative(), method=method).x
        assert_allclose(x / x_scale, nnls(A, b)[0], atol=1e-4, err_msg=f"{args=} {x0_entry=}")

    warm_started = minimize(compute_loss, x, args, constraint=sets.NonNegative(), method=method)
    assert warm_started.steps < 60


@pytest.mark.parametrize("size", [10, 100, 1000])
@pytest.mark.sampled
@pytest.mark.slow
def test_minimize_is_accurate_in_every_entry_at_condition_number_1e5(size):
    curvatures = np.logspace(0, 5, size)
    target = RNG.normal(size=size)
    result = minimize(lambda x: curvatures @ (x - target) ** 2, np.zeros(size), constraint=sets.Box(-1, 1))
    assert_allclose(result.x, target.clip(-1, 1), rtol=0, atol=5e-6)


@pytest.mark.parametrize(
    "constraint", [None, sets.Box(-1, 1), sets.L1Ball(3), make_exhaustive_case(sets.L2Ball(2))], ids=repr
)
@pytest.mark.sampled
@pytest.mark.slow
def test_minimize_in_float32_matches_float64_on_unscaled_features(constraint):
    X, y = load_breast_cancer(return_X_y=True)

    def compute_loss(w):
        return jnp.mean(jnp.logaddexp(0, (1 - 2 * y) * (X @ w))) + 1e-3 * w @ w

    result = minimize(compute_loss, np.zeros(30), constraint=constraint)
    with jax.enable_x64(True):
        certified = minimize(
            compute_loss, np.zeros(30), constraint=constraint, convex=True, strong_convexity=2e-3, max_gap=1e-9
        )
    assert_allclose(result.value, certified.value, rtol=1e-5)


# Each value is an objective, x0, the options of `minimize` and the minimiser.
KNOWN_PROBLEMS = {
    "nonsmooth valley": (compute_nonsmooth_valley, [0.5, 0], {"convex": True}, [2, 2]),
    "log barrier": (lambda x: jnp.sum(5 * x - jnp.log(x)), [2, 3], {}, [0.2, 0.2]),
    "entropy": (compute_free_energy, np.full(5, 0.2), {"constraint": sets.Simplex()}, jax.nn.softmax(LOGITS)),
    "fractional power": (lambda x: jnp.sum(x**1.5 + x), [2, 3], {"constraint": sets.NonNegative()}, [0, 0]),
    "nan gradient at x0": (
        lambda x: jnp.linalg.norm(x) + jnp.sum((x - jnp.array([6, 8])) ** 2) / 2,
        [0, 0],
        {},
        [5.4, 7.2],
    ),
    "hinge": (lambda w: jnp.maximum(0, 1 - w), 4, {"penalty": penalties.SquaredL2(2)}, 0.5),
    "complex": (lambda z: abs(z - 2 - 3j) ** 2, 0j, {}, 2 + 3j),
    "rosenbrock": (lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2, [-1.2, 1], {}, [1, 1]),
    "exponential": (lambda x: jnp.sum(jnp.exp(x) - 2 * x), [40, -30], {}, np.log([2, 2])),
    "zero optimum": (lambda x: x @ x, [3, 4], {}, [0, 0]),
    "optimal x0": (lambda x: x @ x, [0, 0], {}, [0, 0]),
    "quartic": (lambda x: jnp.sum((x - 1) ** 4), [3, 4], {}, [1, 1]),
    "linear on simplex": (lambda x: x @ jnp.array([1, 2, 4.0]), [1, 1, 1], {"constraint": sets.Simplex()}, [1, 0, 0]),
    "linear on ball": (lambda x: x @ jnp.array([3, 4.0]), [1, 1], {"constraint": sets.L2Ball(1)}, [-0.6, -0.8]),
    "eigenvector": (lambda x: -x @ (x * jnp.array([1, 3.0])), [1, 1], {"constraint": sets.L2Sphere(1)}, [0, 1]),
    "zero lasso solution": (lambda x: jnp.sum((x - 1) ** 2), [0, 0], {"penalty": penalties.L1(5)}, [0, 0]),
}


@pytest.mark.parametrize("name", KNOWN_PROBLEMS)
@parametrize_adaptive_methods
@pytest.mark.sampled
def test_minimize_matches_known_solution(name, method):
    fun, x0, options, expected = KNOWN_PROBLEMS[name]
    if name == "nonsmooth valley" and method is not None:
        method = methods.bundle()  # The next test runs the smooth methods on this problem.
    if name == "entropy" and isinstance(method, methods.spectral_gradient):
        # Near the domain's boundary the condition number is 1e4, so only this method's value is checked.
        x = np.asarray(minimize(fun, x0, method=method, **options).x, float)
        assert x @ (np.log(x) - LOGITS) == pytest.approx(-np.log(np.exp(LOGITS).sum()), abs=2e-5)
        method = methods.newton()
    assert_allclose(minimize(fun, x0, method=method, **options).x, expected, atol=3e-4)


@parametrize_adaptive_methods
@pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning")
@pytest.mark.sampled
def test_minimize_does_not_falsely_converge_at_nonsmooth_point(method):
    for x0 in ([0.5, 0], [1e5, -3e4], [1, 1], [7, 7.1]):
        result = minimize(compute_nonsmooth_valley, x0, method=method)
        if method is None:
            assert result.converged, x0
        if result.converged:
            assert np.allclose(result.x, 2, atol=1e-3), x0
        else:
            assert result.status == Status.STALLED, x0
            assert result.value <= compute_nonsmooth_valley(x0), x0


@pytest.mark.exhaustive
def test_minimize_solves_underdetermined_system():
    A = RNG.normal(size=(5, 20))
    b = RNG.normal(size=5)
    for constraint in (None, sets.Box(-9, 9)):
        assert minimize(lambda x: jnp.sum((A @ x - b) ** 2), np.zeros(20), constraint=constraint).value < 1e-8


@pytest.mark.parametrize("constraint", [sets.L2Sphere(1), sets.L2Ball(1)], ids=repr)
@pytest.mark.slow
def test_minimize_finds_largest_eigenvalue(constraint):
    for seed in range(4):
        factor = np.random.default_rng(seed).normal(size=(30, 30))
        matrix = factor @ factor.T
        result = minimize(lambda x, A: -x @ A @ x, np.ones(30), (matrix,), constraint=constraint)
        assert_allclose(-result.value, np.linalg.eigvalsh(matrix)[-1], rtol=1e-5)


@parametrize_adaptive_methods
@pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning")
@pytest.mark.sampled
@pytest.mark.slow
def test_minimize_does_not_falsely_converge_with_large_intercept(method):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        X = np.c_[np.ones(200), rng.normal(size=(200, 9)) * 10 ** rng.uniform(-1.5, 1.5, 9)]
        intercept = 10.0 ** (3 + 2 * (seed % 2))
        y = X @ np.r_[intercept, rng.normal(size=9)] + rng.normal(size=200)
        result = minimize(
            compute_mean_squared_error, np.zeros(10), (X, y), constraint=lambda w: jnp.clip(w, -1e6, 1e6), method=method
        )
        if method is None:
            assert result.converged, seed
        if result.converged:
            assert result.value < 1.01 * np.linalg.lstsq(X, y)[1][0] / 200, seed


@pytest.mark.slow
def test_minimize_solves_entropy_with_entry_near_zero():
    for weight in (4.0, 8.0):
        logits = weight * jnp.array([1.0, 2, -3])
        result = minimize(compute_free_energy, np.ones(3), (logits,), constraint=sets.Simplex())
        assert_allclose(result.x, jax.nn.softmax(logits), atol=1e-5)


@pytest.mark.slow
def test_minimize_solves_entropy_with_solution_or_x0_at_vertex():
    x = np.ones(5)
    for logits in (12 * np.arange(5.0), 20 * np.arange(5.0), np.arange(5.0)[::-1]):
        x = minimize(compute_free_energy, x, (logits,), constraint=sets.Simplex()).x  # From the previous solution.
        assert_allclose(x, jax.nn.softmax(logits), atol=1e-4)

    vertex = np.eye(5)[0]  # The objective is NaN here.
    x = minimize(compute_free_energy, vertex, (logits,), constraint=sets.Simplex()).x
    assert_allclose(x, jax.nn.softmax(logits), atol=1e-4)


def test_minimize_fits_quadratic_trend_in_calendar_years():
    years = np.arange(1965, 2025.0)
    centered_years = years - 1995
    X = np.vander(years, 3)
    y = round_to_float32(0.01 * centered_years**2 + 0.1 * np.random.default_rng(0).normal(size=60))
    optimum = np.mean((np.polyval(np.polyfit(centered_years, y, 2), centered_years) - y) ** 2)
    w = np.asarray(minimize(compute_mean_squared_error, np.zeros(3), (X, y)).x, float)
    assert np.mean((X @ w - y) ** 2) < 1.02 * optimum


@pytest.mark.slow
def test_minimize_fits_absolute_error_to_year_column_without_convex_flag():
    for seed in range(12):
        X, y = make_regression(seed)
        X = round_to_float32(X * [1, 2, 1] + [0, 2020, 0])
        w = np.asarray(minimize(compute_mean_absolute_error, np.zeros(3), (X, y)).x, float)
        assert compute_mean_absolute_error(w, X, y) == pytest.approx(compute_min_mean_absolute_error(X, y), rel=1e-3), (
            seed
        )


def test_minimize_does_not_drift_along_null_space():
    for seed in range(6):
        X, y = make_regression(seed, 90, 4)
        X[:, 1:] = np.eye(3)[np.arange(90) % 3]  # One-hot columns, whose sum is the intercept column.
        result = minimize(compute_mean_squared_error, np.zeros(4), (X, y))
        assert abs(result.x).max() < 3 * abs(np.linalg.lstsq(X, y)[0]).max() + 1


def test_minimize_finds_solution_with_entries_from_1e_minus_16_to_1e8():
    solution = np.array([1.6e-16, 6.6e-12, 3e8])
    for x0 in (np.zeros(3), 3 * solution):
        result = minimize(lambda x, scales: jnp.sum((x / scales - 1) ** 2), x0, (solution,))
        assert_allclose(result.x, solution, rtol=1e-4)


def test_minimize_is_accurate_when_one_cost_is_huge():
    for huge_cost in (1e6, 1e12, 1e18):
        costs = np.array([huge_cost, 0.3, 0.1, 0.2])
        result = minimize(lambda x, c: c @ x + x @ x / 2, np.ones(4), (costs,), constraint=sets.Simplex())
        assert_allclose(result.x, [0, 7 / 30, 13 / 30, 10 / 30], atol=1e-4)
