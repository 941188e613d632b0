"""Resuming `minimize` from `state=` after the problem has changed, or in another calling context."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxgd import methods, minimize, minimize_stochastic, penalties, sets
from jaxgd._jaxpr.closure import ClosureConverted
from jaxgd._solvers.checkpoint.checksum import compute_checksums
from tests.support.regression_problems import compute_max_absolute_error, compute_mean_squared_error, make_regression


@pytest.mark.slow
def test_certificate_is_discarded_after_change_that_is_invisible_at_the_solution():
    X, y = make_regression(1)

    def solve(state=None):
        return minimize(
            compute_max_absolute_error, np.zeros(3), (X, y), constraint=sets.Box(-10, 10), convex=True, state=state
        )

    original = solve()
    # Zeroing the fourth largest residual changes the optimum, but not the value or the subgradient at the solution.
    predictions = X @ np.asarray(original.x)
    row = np.argsort(-abs(predictions - y))[3]
    y[row] = predictions[row]

    resumed = solve(original.state)
    restarted = solve()
    assert resumed.value == pytest.approx(float(restarted.value), rel=1e-4)
    assert restarted.value < 0.999 * original.value


def test_fixed_step_average_minorant_is_discarded_after_invisible_change():
    def compute_objective(x, corner):
        """The minimum is -corner."""
        return jnp.maximum(-x, x - 2 * corner)

    options = {"convex": True, "constraint": sets.Box(0, 4), "method": methods.gradient_descent(0.3), "tol": 0.0}
    original = minimize(compute_objective, 0.0, (1.0,), max_steps=200, **options)
    assert original.x < 1  # Left of the corner, so increasing `corner` changes neither the value nor the gradient.
    assert original.gap < 0.2

    resumed = minimize(compute_objective, 0.0, (3.0,), max_steps=2, state=original.state, **options)
    assert resumed.value + 3 <= resumed.gap < np.inf


@pytest.mark.slow
def test_state_resumes_with_changed_projection_or_more_rows():
    def solve_in_interval(upper, **options):
        options |= {"convex": True, "radius": 20.0, "max_gap": 1e-2, "method": methods.gradient_descent(0.3)}
        return minimize(lambda x: (x - 3) ** 2, 0.0, constraint=lambda x: jnp.clip(x, 0, upper), **options)

    assert solve_in_interval(1.0, state=solve_in_interval(2.0).state).x == 1

    X, y = make_regression(0, 10_000, 20)
    state = minimize(compute_mean_squared_error, np.zeros(20), (X[:2000], y[:2000])).state
    resumed = minimize(compute_mean_squared_error, np.zeros(20), (X, y), state=state)
    assert_allclose(resumed.x, np.linalg.lstsq(X, y)[0], atol=1e-4)


@pytest.mark.slow
def test_state_from_eager_call_resumes_under_jit():
    X, y = make_regression(0, 80, 40)
    options = {"method": methods.spectral_gradient(), "penalty": penalties.L1(0.1), "tol": 0.0}

    def solve(max_steps, state=None):
        return minimize(
            lambda w: 0.5 * compute_mean_squared_error(w, X, y),
            np.zeros(40),
            max_steps=max_steps,
            state=state,
            **options,
        )

    assert_allclose(jax.jit(lambda state: solve(3, state).x)(solve(3).state), solve(6).x, atol=1e-6)


def make_jitted_shift(shift):
    shift = np.full(2, shift, np.float32)
    return jax.jit(lambda x: x - shift)


def make_loop(a, b):
    return lambda x: jax.lax.fori_loop(0, 2, lambda _, y: a * y + b, x)


def make_root(rate):
    return lambda x: jax.lax.custom_root(lambda z: rate * z - x, x, lambda *_: x / rate, lambda _, b: b / rate)


# Pairs of different functions with equal coarse checksums.
FUNCTION_PAIRS = {
    "exchanged floats": (lambda x: 2.0 * x + 3.0, lambda x: 3.0 * x + 2.0),
    "exchanged floats in a loop": (make_loop(2.0, 3.0), make_loop(3.0, 2.0)),
    "exchanged floats across a loop": (lambda x: make_loop(2.0, 1.0)(x) * 3.0, lambda x: make_loop(3.0, 1.0)(x) * 2.0),
    "exchanged variables": (lambda x: jnp.sin(x) - x, lambda x: (lambda y: x - y)(jnp.sin(x))),
    "exchanged float and variable": (lambda x: x - 2.0, lambda x: 2.0 - x),
    "exchanged outputs": (lambda x: (x, jnp.sin(x)), lambda x: (jnp.sin(x), x)),
    "data of a jitted function": (make_jitted_shift(1), make_jitted_shift(2)),
    "dtype": (lambda x: x.astype(jnp.float16), lambda x: x.astype(jnp.int32)),
    "custom_root": (make_root(2.0), make_root(3.0)),
}


@pytest.mark.parametrize("name", FUNCTION_PAIRS)
def test_strict_checksum_distinguishes_functions_and_is_the_same_under_jit(name):
    first, second = FUNCTION_PAIRS[name]
    x = np.zeros(2, np.float32)
    checksums = jax.jit(compute_checksums)(ClosureConverted(first, x))
    other_checksums = jax.jit(compute_checksums)(ClosureConverted(second, x))
    assert checksums.coarse == other_checksums.coarse
    assert checksums.strict != other_checksums.strict
    assert jax.jit(lambda: compute_checksums(ClosureConverted(first, x)))() == checksums


def test_strict_checksum_distinguishes_the_position_of_none():
    assert compute_checksums((1.0, None)).strict != compute_checksums((None, 1.0)).strict


@pytest.mark.slow
def test_bound_is_discarded_after_two_floats_are_exchanged():
    def solve(a, b, **options):
        row = sets.AtMost(0.0).of(lambda x: x[0] * a + x[1] - b)
        options |= {"constraint": sets.Box(0, 10), "subject_to": row, "convex": True}
        return minimize(lambda x: -x[0], jnp.zeros(2), **options)

    state = solve(2.0, 1.0).state
    for max_steps in (1, 4, 16):
        result = solve(1.0, 2.0, state=state, max_steps=max_steps, tol=0.0)
        assert result.value + 2 <= result.gap + 1e-4


@pytest.mark.slow
def test_average_is_discarded_after_the_data_of_a_jitted_loss_changes():
    def solve(shift, epochs, state=None):
        loss = jax.jit(lambda x, row: jnp.sum((x - row - shift) ** 2))
        options = {"method": optax.sgd(0.4), "average": True, "batch_size": 1, "epochs": epochs, "state": state}
        return minimize_stochastic(loss, jnp.zeros(2), jnp.zeros((64, 2)), key=0, **options)

    assert_allclose(solve(jnp.ones(2), 1, solve(jnp.zeros(2), 10).state).x, 1, atol=0.05)
