"""Observing a run: `record=`, `Result.plot` and `iterate`."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

from jaxgd import ConvergenceWarning, Status, iterate, methods, minimize, minimize_online, minimize_stochastic, sets
from tests.support.marks import make_slow_case

RNG = np.random.default_rng(0)
X = RNG.normal(size=(96, 4)).astype("f4")
Y = RNG.normal(size=96).astype("f4")
BATCHES = [(X[start : start + 8], Y[start : start + 8]) for start in range(0, 96, 8)]
X0 = np.zeros(4)
BALL = sets.L2Ball(0.1)
FIXED_STEP_OPTIONS = {"method": methods.gradient_descent(0.1), "tol": 0.0, "max_steps": 11}


def compute_mean_loss(w, X, y):
    return jnp.mean((X @ w - y) ** 2)


def compute_example_loss(w, example):
    features, target = example
    return (features @ w - target) ** 2


def compute_gradient_descent_iterates(count):
    iterates = [X0]
    while len(iterates) < count:
        iterates.append(iterates[-1] - 0.2 * X.T @ (X @ iterates[-1] - Y) / len(Y))
    return np.array(iterates)


@pytest.mark.slow
def test_record_stores_every_iterate_or_every_kth():
    def summarize_iterate(w):
        return {"w": w, "positive_count": (w > 0).sum()}

    expected = compute_gradient_descent_iterates(11)
    history = minimize(compute_mean_loss, X0, (X, Y), record=summarize_iterate, **FIXED_STEP_OPTIONS).history
    assert_allclose(history.recorded["w"], expected, atol=1e-6)
    assert_array_equal(history.recorded["positive_count"], (expected > 0).sum(1))

    history = minimize(compute_mean_loss, X0, (X, Y), record=summarize_iterate, history=4, **FIXED_STEP_OPTIONS).history
    assert_allclose(history.recorded["w"], expected[[3, 7, 10]], atol=1e-6)


@pytest.mark.parametrize("solver_name", ["minimize", "svrg", "minimize_stochastic"])
@pytest.mark.slow
def test_record_and_plot_align_with_history_value(solver_name):
    options = {"record": lambda w: compute_mean_loss(w, X, Y), "history": 3, "constraint": BALL}
    if solver_name == "minimize":
        result = minimize(compute_mean_loss, X0, (X, Y), convex=True, **options)
        assert result.plot(Figure().subplots()).get_legend().get_texts()[1].get_text() == "gap"
    else:
        convex = solver_name == "svrg"
        result = minimize_stochastic(compute_example_loss, X0, (X, Y), key=0, epochs=7, convex=convex, **options)
    assert len(result.history.step) > 1
    assert_allclose(result.history.recorded, result.history.value, rtol=1e-6)
    assert_array_equal(result.plot(Figure().subplots()).lines[0].get_ydata(), result.history.value)


def test_record_in_online_run_stores_the_points_played():
    result = minimize_online(compute_example_loss, X0, (X, Y), record=lambda w: w)
    assert_allclose((np.sum(result.history.recorded * X, 1) - Y) ** 2, result.losses, atol=1e-5)


def test_invalid_record_and_plot_without_history_raise():
    with pytest.raises(ValueError, match="GB.*iterate"):
        minimize(lambda x: x @ x, np.ones(10**5), record=lambda x: x)
    with pytest.raises(TypeError, match="function of x"):
        minimize(lambda x: x @ x, np.ones(2), record=True)
    with pytest.raises(ValueError, match="history=True"):
        minimize(compute_mean_loss, X0, (X, Y), **FIXED_STEP_OPTIONS).plot()


@pytest.mark.parametrize(
    ("solver", "fun", "make_data", "options"),
    [
        (minimize, compute_mean_loss, lambda: (X, Y), FIXED_STEP_OPTIONS),
        make_slow_case(minimize, compute_mean_loss, lambda: (X, Y), {"constraint": BALL}),
        make_slow_case(
            minimize, compute_mean_loss, lambda: (X, Y), {"subject_to": sets.AtLeast(1).of(lambda w: w @ w)}
        ),
        (minimize_stochastic, compute_example_loss, lambda: (X, Y), {"key": 0, "batch_size": 8, "epochs": 2}),
        make_slow_case(
            minimize_stochastic,
            compute_example_loss,
            lambda: (X, Y),
            {"key": 0, "batch_size": 8, "epochs": 3, "convex": True},
        ),
        make_slow_case(minimize_stochastic, compute_example_loss, lambda: BATCHES, {"key": 0, "epochs": 2}),
        make_slow_case(minimize_stochastic, compute_example_loss, lambda: iter(BATCHES), {"key": 0}),
        (
            minimize_online,
            compute_example_loss,
            lambda: (X, Y),
            {"max_steps": 12, "method": methods.gradient_descent(0.1)},
        ),
    ],
    ids=["fixed step", "default", "subject_to", "stochastic", "svrg", "batch list", "batch iterator", "online"],
)
@pytest.mark.sampled
def test_iterate_matches_single_call(solver, fun, make_data, options):
    expected = solver(fun, X0, make_data(), **options)
    *intermediate_results, final_result = iterate(fun, X0, make_data(), every=5, solver=solver, **options)
    assert_allclose(final_result.x, expected.x, rtol=1e-6)
    assert final_result.steps == expected.steps
    assert final_result.status == expected.status
    assert intermediate_results
    if not options.get("convex"):
        expected_steps = [5 * (index + 1) for index in range(len(intermediate_results))]
        assert [result.steps for result in intermediate_results] == expected_steps
    if solver is not minimize_online:
        assert all(result.status == Status.RUNNING for result in intermediate_results)


def test_iterate_warns_only_when_it_reaches_max_steps():
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always", ConvergenceWarning)
        results = list(iterate(compute_mean_loss, X0, args=(X, Y), every=4, **FIXED_STEP_OPTIONS | {"tol": None}))
    assert [result.steps for result in results] == [4, 8, 11]
    assert len(records) == 1
    with pytest.raises(TypeError, match="solver must be"):
        iterate(compute_mean_loss, X0, solver=min)
