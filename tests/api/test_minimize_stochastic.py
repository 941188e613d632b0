"""`minimize_stochastic`."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR
from numpy.testing import assert_allclose, assert_array_equal

from jaxgd import ConvergenceWarning, Status, methods, minimize_stochastic, penalties, sets
from tests.support.reference import solve_with_cvxpy

RNG = np.random.default_rng(0)
X = (RNG.normal(size=(1003, 8)) * (RNG.uniform(size=(1003, 8)) < 0.6)).astype("f4")
Y = (X @ RNG.normal(size=8) + RNG.normal(size=1003)).astype("f4")
BATCHES = [(X[start : start + 100], Y[start : start + 100]) for start in range(0, 1003, 100)]
SOLUTION = np.linalg.lstsq(X, Y)[0]
KEY = jax.random.key(0)
X0 = np.zeros(8)
SGD = methods.gradient_descent(0.02)


def compute_residual(w, example):
    features, target = example
    return features @ w - target


def compute_loss(w, example):
    return compute_residual(w, example) ** 2


def fit_regression(data=(X, Y), **options):
    defaults = {"key": KEY, "method": SGD, "batch_size": 16, "epochs": 2}
    return minimize_stochastic(compute_loss, X0, data, **defaults | options)


def measure_example_weights(key, **options):
    """Returns the total weight that each of 10 examples had in the steps, which this loss accumulates in x."""
    options = {"batch_size": 4, "method": methods.gradient_descent(1.0)} | options
    return minimize_stochastic(lambda x, index: -x[index], np.zeros(10), np.arange(10), key=key, **options).x


def test_epoch_weights_every_example_equally():
    assert_allclose(measure_example_weights(KEY, epochs=2), 2 * 3 / 10, rtol=1e-6)


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.slow
def test_minibatch_gradient_is_unbiased(replace):
    keys = jax.random.split(KEY, 4000)
    weights = jax.vmap(lambda key: measure_example_weights(key, max_steps=1, replace=replace, batch_size=5))(keys)
    assert_allclose(weights.mean(0), 0.1, atol=0.008)


def test_sgd_meets_its_bound_in_expectation():
    points = RNG.normal(size=200) + 0.7
    step_count = 400
    method = methods.lipschitz_gd(radius=1, lipschitz=1, steps=step_count)
    options = {"method": method, "batch_size": 1, "replace": True, "average": True, "constraint": sets.Box(-1, 1)}

    def solve(key):
        return minimize_stochastic(lambda x, y: abs(x - y), 0, points, key=key, **options)

    results = jax.vmap(solve)(jax.random.split(KEY, 100))
    optimum = abs(points - np.median(points)).mean()
    assert np.all(results.steps == step_count)
    assert 0 < results.value.mean() - optimum <= 1 / step_count**0.5


@pytest.mark.exhaustive
def test_key_determines_the_run_and_loss_receives_independent_keys():
    def compute_noisy_loss(x, example, key):
        return -x * jax.random.normal(key)

    def solve(key):
        options = {"method": methods.gradient_descent(1), "batch_size": 4, "epochs": 4}
        return minimize_stochastic(compute_noisy_loss, 0, np.zeros(100), key=key, **options).x

    x = solve(KEY)
    assert solve(jax.random.PRNGKey(0)) == x
    assert solve(jax.random.key(1)) != x
    assert_allclose(jax.vmap(solve)(jax.random.split(KEY, 1000)).std(), (100 / 4) ** 0.5, rtol=0.1)


@pytest.mark.parametrize("convex", [False, True])
@pytest.mark.sampled
def test_default_method_adapts_to_feature_and_loss_scale(convex):
    def compute_scaled_loss(w, example, loss_scale):
        return loss_scale * compute_loss(w, example)

    for feature_scale, loss_scale in [(1, 1.0), (1e3, 1e-6), (1e-3, 1e6)]:
        data = (feature_scale * X, Y)
        result = minimize_stochastic(compute_scaled_loss, X0, data, args=(loss_scale,), key=KEY, convex=convex)
        assert_allclose(feature_scale * result.x, SOLUTION, atol=1e-4 if convex else 3e-2)
        assert result.converged == convex


@pytest.mark.exhaustive
def test_svrg_reaches_max_gap_and_sgd_gap_is_valid():
    optimum = solve_with_cvxpy(
        lambda w: cp.sum_squares(X @ w - Y) / len(Y) + 0.5 * cp.norm1(w), lambda w: [cp.abs(w) <= 1], (8,)
    ).value
    options = {"constraint": sets.Box(-1, 1), "penalty": penalties.L1(0.5), "convex": True, "history": True}
    svrg_result = fit_regression(method=None, epochs=30, max_gap=1e-4, **options)
    assert svrg_result.converged
    assert np.any(svrg_result.x == 0)
    assert len(svrg_result.history.gap) < 20

    sgd_result = fit_regression(**options)
    for result in (svrg_result, sgd_result):
        assert -1e-6 <= result.value - optimum <= result.gap + 1e-6 < 2


@pytest.mark.slow
def test_default_method_is_accurate_on_nonsmooth_loss():
    def compute_absolute_loss(w, example):
        return abs(compute_residual(w, example))

    optimum = solve_with_cvxpy(lambda w: cp.norm1(X @ w - Y) / len(Y), lambda w: [], (8,)).value
    result = minimize_stochastic(compute_absolute_loss, X0, (X, Y), key=KEY, convex=True, radius=9, tol=0.0)
    assert result.value - optimum <= result.gap
    assert result.value - optimum <= 1e-3 * optimum


def test_minimize_stochastic_supports_optax_history_aux_and_progress(capsys):
    def compute_loss_and_aux(w, example):
        return compute_loss(w, example), {"y": example[1]}

    options = {"method": optax.adam(optax.cosine_decay_schedule(0.05, 320)), "epochs": 10, "batch_size": 32}
    result = minimize_stochastic(
        compute_loss_and_aux, X0, (X, Y), key=KEY, has_aux=True, history=5, progress=True, **options
    )
    jax.effects_barrier()
    assert "10/10" in capsys.readouterr().err
    assert_allclose(result.x, SOLUTION, atol=0.02)
    assert_allclose(result.aux["y"], Y.mean(), rtol=1e-4)
    assert_allclose(result.history.value[-1], np.mean((X @ result.x - Y) ** 2), rtol=1e-4)
    assert_array_equal(result.history.step, [160, 320])


@pytest.mark.exhaustive
def test_sparse_and_memory_mapped_data_match_dense_data(tmp_path):
    np.save(tmp_path / "x.npy", X)
    options = {"convex": True, "radius": 9}
    expected = fit_regression(**options)
    for features in (
        BCOO.fromdense(X),
        BCSR.fromdense(X),
        BCOO.fromdense(X, n_batch=1),
        scipy.sparse.csr_matrix(X),
        np.load(tmp_path / "x.npy", mmap_mode="r"),
    ):
        result = fit_regression((features, Y.tolist()), **options)
        assert_allclose(result.x, expected.x, atol=1e-4)
        assert_allclose(result.value, expected.value, atol=1e-4)
        assert_allclose(result.gap, expected.gap, atol=1e-4)


@pytest.mark.slow
def test_svrg_is_accurate_with_badly_scaled_features():
    scales = np.geomspace(1e-3, 1e4, 8).astype("f4")
    result = minimize_stochastic(compute_loss, X0, (X * scales, Y), key=KEY, convex=True)
    assert_allclose(result.x * scales, SOLUTION, atol=1e-3)


@pytest.mark.slow
def test_svrg_scaling_accounts_for_ridge_term_on_small_feature():
    def compute_ridge_loss(w, example):
        return compute_loss(w, example) + 0.01 * w @ w

    features = X * np.r_[1e-4, np.ones(7)]
    result = minimize_stochastic(compute_ridge_loss, X0, (features, Y), key=KEY, convex=True)
    expected = np.linalg.solve(features.T @ features + 0.01 * len(Y) * np.eye(8), Y @ features)
    assert_allclose(result.x, expected, atol=1e-3)


def test_streamed_run_returns_mean_of_aux():
    def compute_loss_and_residual(w, example):
        return compute_loss(w, example), compute_residual(w, example)

    result = minimize_stochastic(compute_loss_and_residual, X0, BATCHES, key=KEY, method=SGD, epochs=1, has_aux=True)
    assert_allclose(result.aux, np.mean(X @ result.x - Y), atol=1e-5)


def test_streamed_run_matches_numpy_loop():
    w = X0
    for features, targets in BATCHES * 2:
        w = w - 0.02 * 2 * (features @ w - targets) @ features / 100
    result = fit_regression(BATCHES)
    assert_allclose(result.x, w, atol=1e-5)
    assert_allclose(result.value, np.mean((X @ w - Y) ** 2), atol=1e-5)
    assert_array_equal(fit_regression(iter(BATCHES * 2), epochs=None).x, result.x)


def test_streamed_run_keeps_its_progress_after_interrupt_or_error():
    def generate_batches_then_raise(error):
        yield from BATCHES[:4]
        raise error

    with pytest.warns(ConvergenceWarning, match="interrupted"):
        interrupted = fit_regression(generate_batches_then_raise(KeyboardInterrupt), epochs=1)
    assert interrupted.steps == 4
    with pytest.raises(OSError) as error_info:
        fit_regression(generate_batches_then_raise(OSError()), epochs=1)
    assert error_info.value.result.steps == 4
    assert_array_equal(fit_regression(BATCHES, state=interrupted.state).x, fit_regression(BATCHES).x)


def test_minimize_stochastic_resumes_in_the_middle_of_an_epoch():
    state = fit_regression(max_steps=70, average=True).state
    assert_array_equal(fit_regression(state=state, average=True).x, fit_regression(epochs=3, average=True).x)


@pytest.mark.slow
def test_nan_warning_names_the_row():
    targets = np.where(np.arange(1003) == 17, np.nan, Y)
    for options in ({}, {"method": None, "convex": True}):
        with pytest.warns(ConvergenceWarning, match="Row 17 "):
            result = fit_regression((X, targets), constraint=sets.Box(-1, 1), **options)
        assert result.status == Status.NOT_FINITE


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data": (X, Y[:5])}, ValueError, r"disagree: \[1003, 5\]"),
        ({"data": (X[:0], Y[:0])}, ValueError, "empty"),
        ({"data": iter([])}, ValueError, "empty"),
        ({"data": (X, X)}, TypeError, "scalar"),
        ({"data": iter(BATCHES)}, ValueError, "only once"),
        ({"data": [Y, Y]}, ValueError, "batches or columns"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"key": None}, TypeError, "key"),
        ({"method": methods.quasi_newton()}, ValueError, "exact gradients"),
        ({"method": methods.svrg(), "data": BATCHES}, ValueError, "svrg is for"),
    ],
)
def test_minimize_stochastic_raises_descriptive_error_for_invalid_argument(options, error, message):
    with pytest.raises(error, match=message):
        fit_regression(**options)


def test_minimize_stochastic_uses_bounded_memory_and_no_sort():
    executable = jax.jit(lambda data, epochs: fit_regression(data, epochs=epochs).x).lower((X, Y), 1).compile()
    assert executable.memory_analysis().temp_size_in_bytes < 10 * X.nbytes
    assert "sort(" not in executable.as_text()


@pytest.mark.exhaustive
def test_minimize_stochastic_is_differentiable_in_step_size_and_data(float64):
    def check_step_size_derivative(make_method):
        @jax.jit
        def compute_value(step_size):
            return fit_regression(method=make_method(step_size), max_steps=80, constraint=sets.L2Ball(1)).value

        expected = (compute_value(0.01 + 1e-8) - compute_value(0.01 - 1e-8)) / 2e-8
        assert_allclose(jax.grad(compute_value)(0.01), expected, rtol=1e-4)

    def compute_mean(values):
        return minimize_stochastic(lambda x, y: (x - y) ** 2, 0, values, key=KEY, convex=True, epochs=99).x

    check_step_size_derivative(methods.gradient_descent)
    check_step_size_derivative(optax.adam)
    assert_allclose(jax.grad(compute_mean)(jnp.arange(50.0)), 1 / 50)


@pytest.mark.parametrize("convex", [False, True])
@pytest.mark.sampled
def test_default_method_recovers_from_nan_gradient_at_x0(convex):
    def compute_penalized_distance(w, point):
        return jnp.sum((w - point) ** 2) / 2 + jnp.linalg.norm(w)

    points = np.tile([6.0, 8], (200, 1))
    result = minimize_stochastic(compute_penalized_distance, np.zeros(2), points, key=np.int64(0), convex=convex)
    assert_allclose(result.x, [5.4, 7.2], atol=1e-2)


@pytest.mark.exhaustive
def test_minimize_stochastic_handles_nonconvexity_new_constraint_and_dominant_feature():
    with pytest.warns(ConvergenceWarning, match="not convex"):
        options = {"constraint": sets.Box(-1, 2), "convex": True, "max_gap": 1e-4}
        minimize_stochastic(lambda w, y: -((w - y) ** 2), 0.3, np.full(99, 0.5), key=KEY, method=SGD, **options)

    box = sets.Box(0, 0.1)
    state = fit_regression(average=True).state
    assert box.contains(fit_regression(state=state, average=True, constraint=box, key=jax.random.key(0, impl="rbg")).x)

    data = (X * np.r_[1e4, np.ones(7)], Y + 1e4 * X[:, 0])
    for constraint in (None, sets.L2Ball(99)):
        result = fit_regression(data, method=None, convex=True, epochs=30, constraint=constraint)
        assert_allclose(result.x[1:], SOLUTION[1:], atol=0.02)


@pytest.mark.slow
def test_default_method_warns_on_unstandardized_features_and_svrg_converges():
    features = np.c_[np.ones(len(Y)), X[:, 1:] * np.geomspace(1, 100, 7) + 50]
    optimum = np.linalg.lstsq(features, Y)[1][0] / len(Y)
    with pytest.warns(ConvergenceWarning, match="Standardise") as records:
        result = minimize_stochastic(compute_loss, X0, (features, Y), key=KEY)
    assert result.value > 1.05 * optimum
    assert records[0].filename == __file__

    result = minimize_stochastic(compute_loss, X0, (features, Y), key=KEY, convex=True)
    assert result.converged
    assert result.value == pytest.approx(optimum, rel=1e-4)


def test_state_is_only_a_warm_start_after_data_changes():
    original = fit_regression(average=True, epochs=40)
    resumed = fit_regression((X[:900], -Y[:900]), state=original.state, average=True, epochs=40)
    # This would fail if the average still included the first run's iterates.
    assert_allclose(resumed.x, np.linalg.lstsq(X[:900], -Y[:900])[0], atol=0.2)
    assert resumed.steps == original.steps + 40 * 57


@pytest.mark.parametrize("average", ["yes", 8, [True]])
def test_invalid_average_raises_and_names_the_parameter(average):
    with pytest.raises(ValueError, match="average must be True, False or None"):
        minimize_stochastic(lambda x, y: (x - y) ** 2, 0.0, np.ones(4), key=0, average=average)


@pytest.mark.sampled
@pytest.mark.parametrize("source", ["batches", "memmap"])
def test_streamed_run_that_ends_with_an_epoch_resumes_at_the_next(source, tmp_path):
    np.save(tmp_path / "features.npy", X)
    data = BATCHES if source == "batches" else (np.load(tmp_path / "features.npy", mmap_mode="r"), Y)
    first = fit_regression(data, batch_size=100, max_steps=11)
    resumed = fit_regression(data, batch_size=100, epochs=1, state=first.state)
    assert resumed.steps == 22
    assert_array_equal(resumed.x, fit_regression(data, batch_size=100).x)
    assert fit_regression(data, batch_size=100, max_steps=10).state["epoch"] == 0


def test_max_steps_alone_repeats_a_short_iterable():
    assert fit_regression(BATCHES[:2], batch_size=None, epochs=None, max_steps=9).steps == 9
