"""The driver loop: the work that it skips under `vmap`, and its response to an interrupt."""

import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from numpy.testing import assert_allclose

from jaxgd import Status, methods, minimize, minimize_stochastic, sets
from tests.support.regression_problems import compute_mean_squared_error, make_regression


@pytest.mark.exhaustive
def test_slow_batch_element_delays_only_its_own_group():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((600, 30, 3), "f4")
    y = rng.standard_normal((600, 30), "f4")
    X[0, :, 1] *= 3e-2  # The first problem is ill-conditioned.
    evaluations = []

    def compute_loss(w, X, y):
        """Records one evaluation for each batch element that it runs on, converged or not."""
        jax.debug.callback(lambda _: evaluations.append(1), w)
        return compute_mean_squared_error(w, X, y)

    options = {"method": methods.gradient_descent(0.3), "convex": True, "radius": 1e3, "max_gap": 0.1, "max_steps": 300}
    result = jax.jit(jax.vmap(lambda X, y: minimize(compute_loss, np.zeros(3), (X, y), **options)))(X, y)
    jax.effects_barrier()
    assert result.status[0] == Status.OUT_OF_STEPS
    assert np.all(result.converged[1:])
    assert np.max(result.gap[1:]) <= 0.1 < result.gap[0]
    assert len(evaluations) < 600 * 300 / 3
    assert_allclose(result.x[-1], np.linalg.lstsq(X[-1], y[-1])[0], atol=2e-3)


def iterate_factorizations(jaxpr, loop_depth=0):
    """Yields the name of each matrix factorisation, and the number of while loops that enclose it."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in ("eigh", "cholesky", "lu"):
            yield name, loop_depth
        for inner_jaxpr in jaxprs_in_params(equation.params):
            yield from iterate_factorizations(inner_jaxpr, loop_depth + (name == "while"))


def test_factorizations_under_vmap_are_guarded_by_loops():
    def solve(q):
        return minimize(lambda x: jnp.cosh(x).sum() - q @ x, np.ones(9), constraint=sets.Simplex()).x

    min_depths = {}
    for name, depth in iterate_factorizations(jax.make_jaxpr(jax.vmap(solve))(np.ones((4, 9))).jaxpr):
        min_depths[name] = min(depth, min_depths.get(name, depth))
    # Each is in its own while loop, which runs no iteration unless a batch element needs the factorisation.
    assert min_depths["cholesky"] > 2
    assert min_depths["eigh"] > min_depths["cholesky"]
    assert min_depths["lu"] > min_depths["cholesky"] + 1


@pytest.mark.parametrize("is_stochastic", [False, True])
@pytest.mark.slow
def test_keyboard_interrupt_ends_eager_solve(is_stochastic):
    data = jax.device_put(make_regression(0, 2000, 500))
    method = methods.gradient_descent(1e-9)

    def compute_example_loss(w, example):
        return compute_mean_squared_error(w, *example)

    def solve(max_steps):
        if is_stochastic:
            return minimize_stochastic(
                compute_example_loss, np.zeros(500), data, key=0, method=method, max_steps=max_steps
            )
        return minimize(compute_mean_squared_error, np.zeros(500), data, method=method, tol=0.0, max_steps=max_steps)

    solve(2)  # Compiles, so that the signal arrives during the steps.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        solve(10**9)  # This would take hours.
    signal.signal(signal.SIGINT, previous_handler)
    assert solve(2).steps == 2


def test_finished_theorem_run_starts_again_on_changed_data():
    def solve(target, state=None):
        method = methods.lipschitz_gd(radius=2.0, lipschitz=1.0, epsilon=0.1)
        return minimize(lambda x, target: abs(x - target), 0.0, (target,), method=method, state=state)

    resumed = solve(-1.0, solve(1.0).state)
    assert resumed.value <= 0.1
    assert resumed.x == solve(-1.0).x
