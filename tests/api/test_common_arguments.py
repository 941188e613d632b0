"""Behaviour that the solvers share: random keys, promotion rules, progress under `vmap`, and projection validation."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from numpy.testing import assert_allclose
from tqdm import tqdm

from jaxgd import methods, minimize, minimize_online, minimize_stochastic, sets
from jaxgd._api.constraint_validation import validate_start_and_constraint
from jaxgd._utils import progress_bar
from tests.support.catalogue import SETS
from tests.support.marks import make_exhaustive_case, sample_cases

TARGETS = np.float32([[0.5, 0.3, -1.0]] * 8)


def compute_squared_distance(x, target):
    return jnp.sum((x - target) ** 2)


SOLVERS = {
    "minimize": lambda data, **options: minimize(compute_squared_distance, np.zeros(3), (data[0],), **options),
    "stochastic": lambda data, **options: minimize_stochastic(
        compute_squared_distance, np.zeros(3), data, key=0, **options
    ),
    "online": lambda data, **options: minimize_online(compute_squared_distance, np.zeros(3), data, **options),
}


@pytest.mark.parametrize("implementation", ["threefry2x32", make_exhaustive_case("rbg")])
@pytest.mark.slow
def test_solvers_accept_random_keys_in_args_data_and_optimizer_state(implementation):
    key = jax.random.key(3, impl=implementation)

    def compute_noisy_loss(x, key, scale):
        return (x - scale * jax.random.normal(key)) ** 2

    def solve(scale):
        return minimize(compute_noisy_loss, 0.0, (key, scale), method=methods.gradient_descent(0.4)).x

    assert_allclose(jax.jit(jax.grad(solve))(2.0), jax.random.normal(key), rtol=1e-4)

    optimizer = optax.noisy_sgd(0.1, 0.1, key=key)
    round_keys = jax.random.split(key, 4)
    result = minimize_online(compute_noisy_loss, 0.0, round_keys, args=(1.0,), method=optimizer)
    expected = 0.0
    state = optimizer.init(0.0)
    for round_key in round_keys:
        update, state = jax.jit(optimizer.update)(2 * (expected - jax.random.normal(round_key)), state)
        expected += update
    assert_allclose(result.x, expected, rtol=1e-5)
    jax.tree.map(np.asarray, result.state)  # Raises if the state contains a typed key.


def test_projection_may_close_over_random_key():
    key = jax.random.key(0)
    result = minimize_online(
        lambda x, y: -x * y, 9.0, np.ones(2), constraint=lambda x: x.clip(max=jax.random.uniform(key))
    )
    assert result.x == jax.random.uniform(key)


@pytest.mark.parametrize("name", sample_cases(SOLVERS, "minimize"))
def test_solver_applies_strict_promotion_only_to_user_function(name):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        result = SOLVERS[name](TARGETS, constraint=sets.Simplex(), method=methods.gradient_descent(0.5))
        assert_allclose(result.x, [0.6, 0.4, 0], atol=1e-5)
        with pytest.raises(ValueError, match="rank_promotion"):
            minimize(compute_squared_distance, np.zeros(3), (TARGETS,))


@pytest.mark.parametrize("name", sample_cases(SOLVERS, "minimize"))
@pytest.mark.slow
def test_solver_under_vmap_shows_one_progress_bar(name, monkeypatch):
    bars = []

    def create_bar(**options):
        bar = tqdm(**options, file=io.StringIO())
        if not bar.disable:
            bars.append(bar)
        return bar

    def solve(step_size):
        return SOLVERS[name](TARGETS, method=methods.gradient_descent(step_size), progress=True).x

    monkeypatch.setattr(progress_bar, "create_bar", create_bar)
    jax.vmap(jax.vmap(solve))(jnp.array([[0.5, 0.1], [0.02, 0.3]]))
    jax.effects_barrier()
    assert len(bars) == 1
    assert bars[0].n > 0
    assert bars[0].disable  # tqdm sets this when the bar is closed.


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.parametrize(
    "constraint",
    [
        pytest.param(lambda x: x**2 - 1, id="residual"),
        pytest.param(lambda x: x - 1e-2, id="translation"),
        pytest.param(lambda x: 1 - x @ x, id="scalar"),
        pytest.param(lambda x: x >= 0, id="predicate"),
        pytest.param(jnp.abs, id="abs"),
        pytest.param(lambda x: x / jnp.maximum(abs(x).sum(), 1), id="l1 rescaling"),
        pytest.param(sets.Box(0, 1) & (lambda x: 1 - x), id="intersection"),
        pytest.param({"type": "ineq", "fun": lambda x: x}, id="scipy dict"),
        pytest.param([{"type": "eq", "fun": jnp.sum}], id="scipy list"),
        pytest.param(scipy.optimize.NonlinearConstraint(jnp.sum, 0, 1), id="NonlinearConstraint"),
        pytest.param([scipy.optimize.LinearConstraint(np.eye(3), 0, 1)], id="LinearConstraint"),
        pytest.param(scipy.optimize.Bounds(0, 1), id="Bounds"),
    ],
)
def test_solver_rejects_constraint_that_is_not_a_projection(name, constraint):
    with pytest.raises((TypeError, ValueError), match="nearest feasible point.*sets.Polyhedron"):
        SOLVERS[name](TARGETS, constraint=constraint)


@pytest.mark.slow
def test_minimize_does_not_converge_with_traced_non_projection():
    def solve(shift):
        return SOLVERS["minimize"](TARGETS, constraint=lambda x: x + shift, method=methods.gradient_descent(0.5))

    assert jax.jit(jax.vmap(solve))(jnp.array([0.0, 1.0])).converged.tolist() == [True, False]


@pytest.mark.parametrize("name", sample_cases(SETS, "l2"))
def test_constraint_validation_accepts_every_true_projection(name):
    constraint = SETS[name].make_operator(1.0)
    for scale in (0.0, 1e-3, 1.0, 1e4):
        x0 = scale * np.random.default_rng(0).normal(size=SETS[name].shape)
        validate_start_and_constraint(x0, lambda x: constraint(x))  # The lambda makes it a user-defined function.


def test_constraint_validation_tolerates_singular_point_and_rounding():
    validate_start_and_constraint(np.zeros(3), lambda x: x / (jnp.linalg.norm(x) + 1e-12))
    distant_point = 1e6 * np.random.default_rng(0).normal(size=3)
    validate_start_and_constraint(distant_point, lambda x: optax.projections.projection_l1_ball(x, 1e-3))
