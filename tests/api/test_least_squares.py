"""`least_squares`, against SciPy, cvxpy and closed forms."""

import pickle

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint
from scipy import optimize

import jaxgd
from jaxgd import Status, least_squares, penalties, sets
from tests.support import catalogue

TIMES = np.linspace(0, 4, 40)
EXACT_DATA = 2 * np.exp(-0.7 * TIMES) + 0.3
DATA = EXACT_DATA + 0.02 * np.random.default_rng(0).normal(size=TIMES.size)
START = np.ones(3)


def compute_decay(x, y=DATA, xp=jnp):
    return x[0] * xp.exp(-x[1] * TIMES) + x[2] - y


def compute_decay_jacobian(x):
    decay = np.exp(-x[1] * TIMES)
    return np.column_stack([decay, -x[0] * TIMES * decay, np.ones_like(decay)])


def compute_forward_only_decay(x, y=DATA):
    def take_step(carry):
        index, value, values = carry
        return index + 1, value * jnp.exp(-x[1] * TIMES[1]), values.at[index].set(value)

    _, _, values = lax.while_loop(lambda carry: carry[0] < TIMES.size, take_step, (0, x[0], jnp.zeros(TIMES.size)))
    return values + x[2] - y


def compute_reverse_only_decay(x, y=DATA):
    return odeint(lambda value, _, rate: -rate * value, x[0], jnp.asarray(TIMES), x[1]) + x[2] - y


def fit_with_scipy(y=DATA, **options):
    options = {"xtol": 1e-14, "ftol": 1e-14, "gtol": 1e-14, "jac": "cs"} | options
    return optimize.least_squares(compute_decay, START, args=(y, np), **options)


def compute_expected_covariance(x, face_basis):
    x = np.asarray(x, float)
    J = compute_decay_jacobian(x) @ face_basis
    variance = np.sum(compute_decay(x, xp=np) ** 2) / (J.shape[0] - J.shape[1])
    return variance * face_basis @ np.linalg.inv(J.T @ J) @ face_basis.T


def test_least_squares_matches_curve_fit():
    result = least_squares(compute_decay, START, (DATA,))
    expected_x, expected_covariance = optimize.curve_fit(lambda _, *x: compute_decay(x, 0, np), TIMES, DATA, START)
    assert result.converged
    np.testing.assert_allclose(result.x, expected_x, rtol=1e-4)
    np.testing.assert_allclose(result.covariance(), expected_covariance, rtol=1e-3)
    np.testing.assert_allclose(result.residuals, compute_decay(expected_x, xp=np), atol=1e-5)
    np.testing.assert_allclose(result.value, np.sum(result.residuals**2) / 2, rtol=1e-5)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)).covariance(), result.covariance())
    assert result.evaluations <= optimize.least_squares(compute_decay, START, args=(DATA, np)).njev


@pytest.mark.parametrize(("y_unit", "offset"), [(1e-9, 0), (1e9, 0), (1, 100)])
def test_fit_does_not_depend_on_units(y_unit, offset):
    units = np.array([y_unit, 1, y_unit])
    shift = np.array([0, 0, offset])
    result = least_squares(compute_decay, START * units + shift, (DATA * y_unit + offset,))
    np.testing.assert_allclose((result.x - shift) / units, fit_with_scipy().x, rtol=1e-3)


def test_underflowing_squares_are_reported():
    with pytest.warns(jaxgd.ConvergenceWarning, match="underflow float32"):
        result = least_squares(compute_decay, START * [1e-19, 1, 1e-19], (DATA * 1e-19,))
    assert result.status == Status.STALLED


def test_exact_data_converges_from_the_solution_too():
    result = least_squares(compute_decay, START, (EXACT_DATA,))
    np.testing.assert_allclose(result.x, [2, 0.7, 0.3], rtol=1e-5)
    assert least_squares(compute_decay, result.x, (EXACT_DATA,)).converged


def test_iterate_and_state_continue_one_run():
    expected = least_squares(compute_decay, START, (DATA,))
    results = list(jaxgd.iterate(compute_decay, START, (DATA,), every=2, solver=least_squares))
    assert [int(result.steps) for result in results] == [*range(2, int(expected.steps), 2), expected.steps]
    assert results[0].status == Status.RUNNING and results[0].residuals.shape == DATA.shape
    np.testing.assert_array_equal(results[-1].x, expected.x)


def test_nan_in_data_or_start_is_named():
    data = np.where(np.arange(DATA.size) == 7, np.nan, DATA)
    with pytest.warns(jaxgd.ConvergenceWarning, match=r"residuals\[7\] is nan") as warnings:
        assert least_squares(compute_decay, START, (data,)).status == Status.NOT_FINITE
    assert warnings[0].filename == __file__
    with pytest.warns(jaxgd.ConvergenceWarning, match=r"x0\[1\] is nan"):
        least_squares(compute_decay, np.array([1, np.nan, 1]), (DATA,))


@pytest.mark.parametrize(
    ("residuals", "options", "error", "message"),
    [
        (compute_decay, {"loss": "l2"}, ValueError, "loss must be one of 'linear', 'soft_l1'"),
        (compute_decay, {"loss_scale": 0}, ValueError, "loss_scale must be finite and greater than 0"),
        (compute_decay, {"has_aux": True}, TypeError, "must return a pair"),
        (DATA, {}, TypeError, "residuals must be a function"),
        (lambda x: None, {}, ValueError, "returned no entries"),
        (lambda x: "text", {}, TypeError, "must hold numbers"),
    ],
)
def test_invalid_argument_raises(residuals, options, error, message):
    with pytest.raises(error, match=message):
        least_squares(residuals, START, **options)


def test_minimize_points_residuals_to_least_squares():
    with pytest.raises(TypeError, match=r"jaxgd\.least_squares"):
        jaxgd.minimize(compute_decay, START)


@pytest.mark.exhaustive
def test_batch_of_bounded_fits_matches_scipy():
    data = np.stack([DATA, DATA - 0.5, np.full_like(DATA, np.nan)])
    results = jax.jit(jax.vmap(lambda y: least_squares(compute_decay, START, (y,), constraint=sets.NonNegative())))(
        data
    )
    assert results.status.tolist() == [Status.CONVERGED, Status.CONVERGED, Status.NOT_FINITE]
    for x, y in zip(results.x[:2], data, strict=False):
        np.testing.assert_allclose(x, fit_with_scipy(y, bounds=(0, np.inf)).x, rtol=1e-4, atol=1e-6)
    covariances = results.covariance()
    np.testing.assert_allclose(covariances[0], compute_expected_covariance(results.x[0], np.eye(3)), rtol=1e-3)
    assert covariances[1, 2].tolist() == [0, 0, 0] and covariances[1, 0, 0] > 0
    assert np.isnan(covariances[2]).all()


@pytest.mark.parametrize(
    "loss", ["huber", *(pytest.param(loss, marks=pytest.mark.exhaustive) for loss in ("soft_l1", "cauchy", "arctan"))]
)
def test_robust_loss_matches_scipy(loss):
    data = DATA + 2 * (np.arange(DATA.size) % 7 == 0)
    result = least_squares(compute_decay, START, (data,), loss=loss, loss_scale=0.03)
    expected = fit_with_scipy(data, loss=loss, f_scale=0.03)
    np.testing.assert_allclose(result.x, expected.x, rtol=1e-3)
    np.testing.assert_allclose(result.value, expected.cost, rtol=1e-4)


def test_rank_deficient_fit_has_infinite_variances():
    def compute_residuals(x):
        return {"decay": compute_decay([x["a"] * x["b"], x["rate"], x["offset"]])}, x["a"]

    # The start is a saddle point in a and b.
    start = {"a": 0.0, "b": 0.0, "offset": 0.0, "rate": 1.0, "unused": 5.0}
    result = least_squares(compute_residuals, start, has_aux=True, history=True)
    expected = fit_with_scipy()
    np.testing.assert_allclose(result.residuals["decay"], expected.fun, atol=1e-4)
    assert result.aux == result.x["a"] and len(result.history.value) == result.steps
    variances = np.diag(result.covariance())
    assert np.isinf(variances).tolist() == [True, True, False, False, True]
    # Two more free dimensions leave 35 degrees of freedom in place of 37.
    expected_variances = np.diag(compute_expected_covariance(expected.x, np.eye(3))) * 37 / 35
    np.testing.assert_allclose(variances[2:4], expected_variances[[2, 1]], rtol=1e-2)


def test_nan_at_trial_point_shortens_the_step():
    result = least_squares(lambda x: jnp.log(x - 10) + 5, 20.0)
    np.testing.assert_allclose(result.x, 10 + np.exp(-5), rtol=1e-6)
    assert result.evaluations < result.steps


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "options",
    [
        {"subject_to": sets.EqualTo(2.2).of(lambda x: x[0] + x[2])},
        {"constraint": sets.Hyperplane(np.array([1.0, 0, 1]), 2.2)},
    ],
    ids=["subject_to", "constraint"],
)
def test_covariance_is_restricted_to_the_active_face(options):
    result = least_squares(compute_decay, START, **options)
    expected = optimize.least_squares(lambda z: compute_decay([*z, 2.2 - z[0]], xp=np), START[:2], xtol=1e-14).x
    np.testing.assert_allclose(result.x[:2], expected, rtol=1e-3)
    face_basis = np.array([[1.0, 0], [0, 1], [-1, 0]])
    np.testing.assert_allclose(result.covariance(), compute_expected_covariance(result.x, face_basis), rtol=1e-2)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "options", [{"subject_to": sets.AtMost(4).of(lambda x: x @ x)}, {"constraint": sets.L2Ball(2)}], ids=str
)
def test_covariance_on_a_sphere_spans_its_tangent_plane(options, float64):
    result = least_squares(compute_decay, START, **options)
    np.testing.assert_allclose(np.linalg.norm(result.x), 2, rtol=1e-8)
    tangents = np.linalg.svd(np.asarray(result.x)[None])[2][1:].T
    np.testing.assert_allclose(result.covariance(), compute_expected_covariance(result.x, tangents), rtol=1e-5)


@pytest.mark.parametrize(
    "residuals",
    [
        compute_forward_only_decay,
        pytest.param(compute_reverse_only_decay, marks=pytest.mark.exhaustive),
    ],
)
def test_model_with_one_mode_is_fitted(residuals):
    result = least_squares(residuals, START)
    np.testing.assert_allclose(result.x, fit_with_scipy().x, rtol=1e-4)
    np.testing.assert_allclose(result.covariance(), compute_expected_covariance(result.x, np.eye(3)), rtol=1e-3)


@pytest.mark.parametrize(
    "residuals",
    [
        pytest.param(compute_decay, marks=pytest.mark.slow),
        pytest.param(compute_forward_only_decay, marks=pytest.mark.exhaustive),
        pytest.param(compute_reverse_only_decay, marks=pytest.mark.exhaustive),
    ],
)
def test_gradient_matches_finite_differences(residuals):
    direction = np.random.default_rng(1).normal(size=DATA.size)
    units = np.array([1e-6, 1e4, 1])

    def fit_rate(y):
        return least_squares(lambda x: residuals(x / units, y), START * units).x[1] / units[1]

    gradient = jax.jit(jax.grad(fit_rate))(DATA)
    expected = (fit_with_scipy(DATA + 1e-4 * direction).x[1] - fit_with_scipy(DATA - 1e-4 * direction).x[1]) / 2e-4
    np.testing.assert_allclose(gradient @ direction, expected, rtol=1e-3)


def compute_chain(x, y):
    return x + 0.3 * x**3 - y, 10 * jnp.diff(x)


@pytest.mark.parametrize(
    "upper", [pytest.param(np.inf, marks=pytest.mark.slow), pytest.param(0.5, marks=pytest.mark.exhaustive)]
)
def test_matrix_free_fit_is_stationary(upper):
    size = 100_000
    y = np.sin(np.linspace(0, 6, size)) + np.random.default_rng(0).normal(0, 0.1, size)
    constraint = None if upper == np.inf else sets.AtMost(upper)
    solve = jax.jit(lambda y: least_squares(compute_chain, jnp.zeros(size), (y,), constraint=constraint))
    compiled = solve.lower(y).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200 * 4 * size
    result = compiled(y)
    assert result.converged
    x = np.asarray(result.x, float)
    gradient = (1 + 0.9 * x**2) * (x + 0.3 * x**3 - y) - 100 * np.diff(np.pad(np.diff(x), 1))
    assert np.sqrt(np.mean((x - np.minimum(x - gradient, upper)) ** 2)) < 1e-4
    with pytest.raises(ValueError, match="at most 4096 parameters"):
        result.covariance()


@pytest.mark.exhaustive
def test_matrix_free_fit_computes_its_covariance_on_request():
    size = 1200
    y = np.random.default_rng(0).normal(size=(2, size))
    result = least_squares(lambda x: x - y, np.zeros(size))
    assert any(key.startswith("truncated") for key in result.state)
    variance = np.sum((y - y.mean(0)) ** 2) / size
    np.testing.assert_allclose(result.covariance(), variance / 2 * np.eye(size), atol=1e-4)


@pytest.mark.exhaustive
def test_plateau_is_left_or_reported():
    positions = np.array([1.0, 2, 3, 5, 7, 10])
    y = 200 * (1 - np.exp(-0.5 * positions))
    # The first step raises the rate until the exponential has vanished.
    result = least_squares(lambda x: x[0] * (1 - jnp.exp(-x[1] * positions)) - y, np.ones(2))
    np.testing.assert_allclose(result.x, [200, 0.5], rtol=1e-4)
    with pytest.warns(jaxgd.ConvergenceWarning, match="The Jacobian is 0"):
        assert least_squares(lambda x: jnp.exp(-((TIMES - x) ** 2)) - DATA, 100.0).status == Status.STALLED


@pytest.mark.exhaustive
def test_minimum_with_singular_jacobian_converges():
    result = least_squares(lambda x: x**2 + 1, 1.0)
    assert result.converged and abs(result.x) < 1e-3


@pytest.mark.exhaustive
def test_complex_residuals_and_named_method():
    y = (2 - 3j) * TIMES
    result = least_squares(lambda x: x * TIMES - y, 0j, method=jaxgd.methods.quasi_newton())
    np.testing.assert_allclose(result.x, 2 - 3j, rtol=1e-4)
    assert result.residuals.dtype == np.complex64 and result.covariance().shape == (2, 2)


@pytest.mark.exhaustive
def test_convex_fit_certifies_its_gap():
    A = catalogue.TALL_MATRIX
    y = np.random.default_rng(2).normal(size=len(A))
    result = least_squares(lambda x: A @ x - y, np.zeros(6), penalty=penalties.L1(2.0), convex=True, max_gap=1e-3)
    x = cp.Variable(6)
    minimum = cp.Problem(cp.Minimize(cp.sum_squares(A @ x - y) / 2 + 2 * cp.norm1(x))).solve(cp.CLARABEL)
    assert result.converged and result.value - minimum <= result.gap + 1e-6 <= 1e-3


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", catalogue.SETS_AND_PENALTIES)
def test_affine_residuals_match_cvxpy(name):
    entry = catalogue.SETS_AND_PENALTIES[name]
    size = np.prod(entry.shape)
    rng = np.random.default_rng(3)
    A = rng.normal(size=(2 * size, size)) * np.geomspace(0.2, 5, size)
    y = 2 * rng.normal(size=2 * size)
    x = cp.Variable(entry.shape)
    loss = cp.sum_squares(A @ cp.vec(x, order="C") - y) / 2
    model = entry.make_model(x, 1.0)
    is_set = name in catalogue.SETS
    minimum = cp.Problem(*([cp.Minimize(loss), model] if is_set else [cp.Minimize(loss + model)])).solve(cp.CLARABEL)

    options = {"constraint" if is_set else "penalty": entry.make_operator(1.0)}
    result = least_squares(lambda x: A @ x.ravel() - y, np.zeros(entry.shape), **options)
    np.testing.assert_allclose(result.value, minimum, rtol=1e-4)
    assert np.isfinite(result.covariance()).all()


@pytest.mark.exhaustive
def test_fit_with_offset_and_inequalities_matches_clarabel():
    """Steps across an inactive row are rejected, which must not count as a minimum."""
    rng = np.random.default_rng(77)
    units = np.float32([1, 1, 1e-3, 1, 1, 1, 1])
    offset = 1e4 * units
    A = np.float32(rng.normal(size=(15, 7)))
    b = np.float32(4 * rng.normal(size=15))
    G = np.float32(rng.normal(size=(3, 7)))
    result = least_squares(
        lambda x: A @ ((x - offset) / units) - b,
        offset,
        constraint=sets.Box(offset - units, offset + units),
        subject_to=sets.AtMost(0.2).of(lambda x: G @ ((x - offset) / units)),
    )
    u = cp.Variable(7)
    expected = cp.Problem(cp.Minimize(cp.sum_squares(A @ u - b) / 2), [cp.abs(u) <= 1, G @ u <= 0.2]).solve()
    np.testing.assert_allclose(result.value, expected, rtol=1e-3)
