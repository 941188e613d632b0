"""The interface of `minimize`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose, assert_array_equal

from jaxgd import ConvergenceWarning, Status, methods, minimize, penalties, sets

RNG = np.random.default_rng(0)
X = RNG.normal(size=(80, 40))
Y = RNG.normal(size=80)
X0 = np.zeros(40)


def compute_loss(w, X=X, y=Y):
    return jnp.mean((X @ w - y) ** 2)


def test_minimize_under_jit_and_vmap_matches_eager_call():
    def solve(radius, max_steps):
        return minimize(
            compute_loss, X0, constraint=sets.L1Ball(radius), convex=True, max_gap=1e-4, max_steps=max_steps
        )

    results = jax.jit(jax.vmap(solve))(jnp.array([0.5, 1.0, 1.0, -1.0]), jnp.array([99, 99, 2, 99]))
    assert_array_equal(results.status, [Status.CONVERGED, Status.CONVERGED, Status.OUT_OF_STEPS, Status.INFEASIBLE])
    assert_allclose(results.value[1], solve(1, 99).value, atol=1e-4)
    assert results.gap[0] <= 1e-4 < results.gap[2] < results.gap[3]
    assert results.steps[2] == 2
    assert "out_of_steps" in repr(results)


@pytest.mark.parametrize(
    "make_method", [lambda step_size: None, methods.gradient_descent], ids=["default", "gradient_descent"]
)
@pytest.mark.slow
def test_minimize_does_not_recompile_for_new_values(make_method, compilations):
    def solve(features, radius, max_steps, weight):
        return minimize(
            lambda w, weight: weight * compute_loss(w, features) + jnp.logaddexp(0, w[0]),
            X0,
            (weight,),
            constraint=sets.L2Ball(radius),
            method=make_method(0.1 / weight),
            convex=True,
            radius=9 * radius,
            max_steps=max_steps,
            history=False,
        )

    first = solve(X, 1, 500, 1.0)
    compilations.clear()
    second = solve(X[::-1], 0.5, 900, 2.0)
    assert not compilations
    assert not np.allclose(first.x, second.x)


def test_minimize_reads_current_value_of_mutated_closure():
    target = {"x": 1.0}

    def compute_distance(x):
        return (x - target["x"]) ** 2

    def project_point(x):
        return jnp.minimum(x, target["x"] - 0.5)

    assert_allclose(minimize(compute_distance, 0, constraint=project_point).x, 0.5)
    target["x"] = 3.0
    assert_allclose(minimize(compute_distance, 0, constraint=project_point).x, 2.5)


def test_minimize_supports_pytrees_mixed_dtypes_and_aux():
    def compute_loss_and_aux(x, targets, key):
        loss = jnp.sum((x["w"] - targets) ** 2) + (x["rest"][0] - 0.3) ** 2 + abs(x[key] - 2 - 3j) ** 2
        return loss, {"w": x["w"]}

    x0 = {"w": [1, 0], "rest": (jnp.bfloat16(2), None), "z": 0j}
    constraint = {"w": sets.Simplex(), "rest": None, "z": None}
    result = minimize(compute_loss_and_aux, x0, ([1, 2.5], "z"), constraint=constraint, has_aux=True)
    expected = {"w": jnp.array([0.0, 1]), "rest": (jnp.bfloat16(0.3), None), "z": jnp.complex64(2 + 3j)}
    chex.assert_trees_all_close(result.x, expected, atol=1e-5)
    chex.assert_trees_all_equal_dtypes(result.x, expected)
    assert_array_equal(result.aux["w"], result.x["w"])
    assert result.gap == np.inf


def test_minimize_keeps_float32_when_float64_is_enabled(float64):
    result = minimize(compute_loss, X0.astype("f4"), constraint=sets.Box(-0.1 * np.ones(40), 1), convex=True)
    assert result.x.dtype == jnp.float32
    assert result.gap.dtype == jnp.float32


@pytest.mark.exhaustive
def test_minimize_on_bcoo_data_matches_dense_data():
    def solve(features):
        return minimize(compute_loss, X0, (features,), penalty=penalties.L1(0.05)).x

    features = X * (abs(X) > 1)
    expected = solve(features)
    assert_allclose(solve(BCOO.fromdense(features)), expected, atol=1e-4)
    assert 0 < np.count_nonzero(expected) < 40


@pytest.mark.parametrize("method", [None, methods.gradient_descent(0.1)], ids=["default", "gradient_descent"])
@pytest.mark.slow
def test_minimize_records_history_and_shows_progress(method, capsys):
    options = {"constraint": sets.L1Ball(1), "convex": True, "method": method, "tol": 0.0, "max_steps": 12}
    result = minimize(compute_loss, X0, history=True, progress=True, **options)
    jax.effects_barrier()
    assert "12/12" in capsys.readouterr().err
    assert_array_equal(result.history.step, np.arange(1, 13))
    assert_allclose(result.history.value[0], compute_loss(X0))
    assert np.all(result.history.gap >= result.history.best - result.value)

    strided_history = minimize(compute_loss, X0, history=5, **options).history
    assert_array_equal(strided_history.step, [5, 10, 12])
    assert_allclose(strided_history.value, result.history.value[np.array([4, 9, 11])], rtol=1e-6)


@pytest.mark.parametrize(
    "method",
    [None, methods.quasi_newton(), methods.accelerated_gradient(0.1), optax.adam(0.01)],
    ids=["default", "quasi_newton", "accelerated_gradient", "adam"],
)
@pytest.mark.sampled
def test_minimize_resumed_run_equals_uninterrupted_run(method):
    def solve(max_steps, **options):
        return minimize(
            compute_loss, X0, constraint=sets.L1Ball(2), method=method, tol=0.0, max_steps=max_steps, **options
        )

    uninterrupted = solve(12)
    resumed = solve(7, state=jax.device_get(solve(5).state))
    assert resumed.steps == 12
    assert_array_equal(resumed.x, uninterrupted.x)


@pytest.mark.slow
def test_minimize_does_not_reuse_certificate_of_another_problem():
    def solve(y, radius, **options):
        return minimize(compute_loss, X0, (X, y), constraint=sets.L1Ball(radius), convex=True, **options)

    state = solve(Y, 1).state
    for y, radius in ((-3 * Y, 1), (Y, 2), (Y, 0.5)):
        assert_allclose(solve(y, radius, state=state, max_gap=1e-4).value, solve(y, radius).value, atol=1e-4)
    with pytest.raises(ValueError, match="another solver, method or shape"):
        minimize(lambda x: x @ x, np.ones(3), state=state)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_gap": 1e-3, "constraint": sets.Simplex()}, ValueError, "convex=True"),
        ({"max_gap": 1e-3, "convex": True, "constraint": sets.NonNegative()}, ValueError, "radius="),
        ({"max_gap": 1e-3, "convex": True, "constraint": sets.Polyhedron(X[:2], 0, 1)}, ValueError, "radius="),
        ({"convex": True, "constraint": sets.Sparse(2)}, ValueError, "not convex"),
        ({"constraint": penalties.L1(1)}, TypeError, "penalty="),
        ({"constraint": sets.Simplex}, TypeError, "not its class"),
        ({"penalty": 0.1}, TypeError, "jaxgd.penalties"),
        ({"method": "lbfgs"}, TypeError, "jaxgd.methods"),
        ({"method": methods.frank_wolfe()}, ValueError, "bounded"),
        ({"method": methods.exponentiated_gradient(1), "constraint": sets.L1Ball(1)}, ValueError, "Simplex"),
        ({"max_steps": 0}, ValueError, "max_steps"),
        ({"tol": -1}, ValueError, "tol"),
        ({"radius": np.nan}, ValueError, "radius"),
        ({"has_aux": True}, TypeError, "pair"),
        ({"fun": lambda w: w}, TypeError, "scalar"),
        ({"x0": []}, ValueError, "no entries"),
    ],
)
def test_minimize_raises_descriptive_error_for_invalid_argument(options, error, message):
    with pytest.raises(error, match=message):
        minimize(**{"fun": compute_loss, "x0": X0} | options)


def test_minimize_warns_when_it_reaches_max_steps():
    with pytest.warns(ConvergenceWarning, match="Reached max_steps"):
        result = minimize(compute_loss, X0, max_steps=2)
    assert not result.converged
    assert result.message == Status.OUT_OF_STEPS.message
