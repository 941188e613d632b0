"""Functional constraints in `constrain`, whose multipliers follow a PI controller."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxgd import constrain, methods, minimize_stochastic, penalties, sets, transforms
from tests.support.marks import make_slow_case
from tests.support.noisy_constraints import (
    CENTER,
    CONSTRAINT_BOUNDS,
    CONSTRAINT_MATRIX,
    COSTS,
    CURVATURES,
    FAIRNESS_DATA,
    MAX_PARITY_GAP,
    assert_solves_fairness_problem,
    compute_logistic_loss,
    compute_parity_gap,
)
from tests.support.training import save_and_restore


def run_training(optimizer, compute_loss, params, step_count, get_batch=lambda step: None):
    """Returns the final parameters and state."""

    def take_step(step, carry):
        params, state = carry
        batch = get_batch(step)
        gradient = jax.grad(compute_loss)(getattr(params, "fast", params), batch)
        updates, state = optimizer.update(gradient, state, params, batch=batch)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, step_count, take_step, (params, optimizer.init(params)))


@pytest.mark.parametrize(
    ("make_optimizer", "learning_rate"),
    [(optax.adam, 0.005), make_slow_case(lambda schedule: optax.sgd(schedule, 0.9), 0.01)],
    ids=["adam", "momentum"],
)
def test_constrain_solves_fairness_problem_at_any_constraint_scale(make_optimizer, learning_rate):
    data = jax.tree.map(jnp.asarray, FAIRNESS_DATA)
    batch_indices = jnp.asarray(np.random.default_rng(1).choice(8000, (4000, 256)))

    def get_batch(step):
        return tuple(column[batch_indices[step]] for column in data)

    @jax.jit
    def train_with_scale(scale):
        subject_to = sets.AtMost(MAX_PARITY_GAP * scale).of(compute_parity_gap, scale)
        optimizer = constrain(make_optimizer(optax.cosine_decay_schedule(learning_rate, 4000)), subject_to=subject_to)
        return run_training(
            optimizer, lambda w, batch: compute_logistic_loss(w, batch).mean(), jnp.zeros(8), 4000, get_batch
        )

    for scale in (1.0, 1e-12, 1e12):
        w, state = train_with_scale(scale)
        assert_solves_fairness_problem(w, state.multipliers * scale)
        assert state.violations < 0.1 * MAX_PARITY_GAP * scale


def compute_quadratic(x, batch):
    return CURVATURES @ (x - CENTER) ** 2 / 2


# Each objective in JAX and in cvxpy.
QUADRATIC_OBJECTIVE = (compute_quadratic, lambda x: CURVATURES @ cp.square(x - CENTER) / 2)
LINEAR_OBJECTIVE = (lambda x, batch: COSTS @ x, lambda x: COSTS @ x)


class ExactProblem(NamedTuple):
    objective: tuple
    constraint: Any
    subject_to: Any
    make_constraints: Callable  # in cvxpy; the first corresponds to `subject_to`
    multiplier_scale: Any  # jaxgd's multipliers over cvxpy's, or None if cvxpy's is their norm


ROW_SCALES = np.geomspace(1e-3, 1e3, 8)
RETURNS = 1 + COSTS / 20
MIN_RETURN = RETURNS.max() - 0.01
EXACT_PROBLEMS = {
    "badly scaled rows": ExactProblem(
        objective=QUADRATIC_OBJECTIVE,
        constraint=None,
        subject_to=sets.AtMost(ROW_SCALES * CONSTRAINT_BOUNDS).of(ROW_SCALES[:, None] * CONSTRAINT_MATRIX),
        make_constraints=lambda x: [CONSTRAINT_MATRIX @ x <= CONSTRAINT_BOUNDS],
        multiplier_scale=1 / ROW_SCALES,
    ),
    "linear program": ExactProblem(
        objective=LINEAR_OBJECTIVE,
        constraint=sets.Box(-1, 1),
        subject_to=sets.EqualTo(CONSTRAINT_BOUNDS[:3]).of(CONSTRAINT_MATRIX[:3]),
        make_constraints=lambda x: [CONSTRAINT_MATRIX[:3] @ x == CONSTRAINT_BOUNDS[:3], cp.abs(x) <= 1],
        multiplier_scale=1,
    ),
    "map nearly constant on the set": ExactProblem(
        objective=QUADRATIC_OBJECTIVE,
        constraint=sets.Simplex(),
        subject_to=sets.AtLeast(MIN_RETURN).of(RETURNS),
        make_constraints=lambda x: [RETURNS @ x >= MIN_RETURN, x >= 0, cp.sum(x) == 1],
        multiplier_scale=-1,
    ),
    "zero jacobian at x0": ExactProblem(
        objective=LINEAR_OBJECTIVE,
        constraint=None,
        subject_to=sets.AtMost(1).of(lambda x: x @ x),
        make_constraints=lambda x: [cp.sum_squares(x) <= 1],
        multiplier_scale=1,
    ),
    "ball": ExactProblem(
        objective=QUADRATIC_OBJECTIVE,
        constraint=None,
        subject_to=sets.L2Ball(1, CONSTRAINT_BOUNDS[:3]).of(CONSTRAINT_MATRIX[:3]),
        make_constraints=lambda x: [cp.norm(CONSTRAINT_MATRIX[:3] @ x - CONSTRAINT_BOUNDS[:3]) <= 1],
        multiplier_scale=None,
    ),
}
QUICK_CASES = [("badly scaled rows", "adam"), ("linear program", "momentum")]


@pytest.mark.parametrize(
    ("problem_name", "optimizer_name"),
    [
        case if case in QUICK_CASES else make_slow_case(*case)
        for case in itertools.product(EXACT_PROBLEMS, ("adam", "momentum"))
    ],
)
@pytest.mark.sampled
def test_constrain_matches_cvxpy_solution_and_multipliers(problem_name, optimizer_name):
    problem = EXACT_PROBLEMS[problem_name]
    compute_loss, make_objective = problem.objective
    schedule = optax.cosine_decay_schedule(0.02, 4000)
    inner_optimizer = optax.adam(schedule) if optimizer_name == "adam" else optax.sgd(schedule, 0.9)
    optimizer = constrain(inner_optimizer, problem.constraint, subject_to=problem.subject_to)
    x, state = run_training(optimizer, compute_loss, jnp.zeros(12), 4000)

    variable = cp.Variable(12)
    constraints = problem.make_constraints(variable)
    cp.Problem(cp.Minimize(make_objective(variable)), constraints).solve()
    assert_allclose(x, variable.value, atol=3e-3)

    if problem.multiplier_scale is None:
        multipliers = np.linalg.norm(state.multipliers)
    else:
        multipliers = state.multipliers / problem.multiplier_scale
    assert_allclose(multipliers, np.squeeze(constraints[0].dual_value), rtol=0.02, atol=1e-3)
    if problem.constraint is not None:
        assert problem.constraint.contains(x)


@pytest.mark.slow
def test_constraint_gradient_normal_to_the_set_causes_no_oscillation():
    subject_to = EXACT_PROBLEMS["map nearly constant on the set"].subject_to
    schedule = optax.cosine_decay_schedule(0.02, 4000)
    optimizer = constrain(optax.sgd(schedule, 0.9), sets.Simplex(), subject_to=subject_to)

    def solve(center):
        return run_training(optimizer, lambda x, _: CURVATURES @ (x - center) ** 2 / 2, jnp.zeros(12), 4000)[0]

    solutions = jax.vmap(solve)(CENTER + np.random.default_rng(1).normal(size=(32, 12)) / 1000)
    assert_allclose(solutions @ RETURNS, MIN_RETURN, atol=5e-5)


def test_subject_to_supports_pytrees_non_array_leaves_and_checkpoints(tmp_path):
    subject_to = {
        "sum": sets.EqualTo(1.0).of(lambda params, shift: params["w"].sum() + params["activation"](shift), 0.0),
        "each": [sets.Box({"tail": np.zeros(2)}, 9).of(lambda params: {"tail": params["w"][1:]})],
    }
    optimizer = constrain(optax.sgd(0.1), subject_to=subject_to)
    loss_minimizer = jnp.array([3.0, 2, -1])

    @jax.jit
    @chex.assert_max_traces(n=1)
    def take_step(w, state):
        gradients = {"w": w - loss_minimizer, "activation": None}
        updates, state = optimizer.update(gradients, state, {"w": w, "activation": jax.nn.relu})
        return w + updates["w"], state

    w = loss_minimizer  # Here the gradient is 0, so it gives the controller no scale.
    initial_state = optimizer.init({"w": w, "activation": None})
    state = initial_state
    for _ in range(1500):
        w, state = take_step(w, state)

    assert_allclose(w, [1, 0, 0], atol=1e-3)
    expected_multipliers = {"sum": 2.0, "each": [{"tail": np.array([0.0, -3])}]}
    chex.assert_trees_all_close(state.multipliers, expected_multipliers, atol=0.01)
    assert jax.tree.structure(state.violations) == jax.tree.structure(expected_multipliers)
    chex.assert_trees_all_equal(save_and_restore(tmp_path / "state", state, initial_state), state)


def test_inactive_constraint_has_no_effect_and_infeasible_one_stays_finite():
    @jax.jit
    def train_with_bound(bound):
        optimizer = constrain(optax.adam(0.01), subject_to=sets.AtMost(bound).of(lambda x: x @ x + 1))
        return run_training(optimizer, compute_quadratic, jnp.zeros(12), 20_000)

    x, state = train_with_bound(1e3)
    assert_allclose(x, CENTER, atol=0.01)
    assert state.multipliers == 0
    assert state.violations == 0

    x, state = train_with_bound(0.0)
    assert_allclose(state.violations, 1, atol=0.01)
    assert np.isfinite(state.multipliers)
    assert abs(x).max() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lookahead", "sam", "schedule-free", "accumulated", "bfloat16"])
@pytest.mark.sampled
def test_subject_to_supports_wrapper_optimizers_and_bfloat16(name):
    adam = optax.adam(optax.cosine_decay_schedule(0.02, 2000))
    inner_optimizers = {
        "lookahead": optax.lookahead(adam, 5, 0.5),
        "sam": optax.contrib.sam(adam, optax.sgd(1e-3)),
        "schedule-free": optax.contrib.schedule_free_sgd(0.1),
        "accumulated": optax.MultiSteps(adam, 2),
        "bfloat16": adam,
    }
    params = jnp.zeros(3)
    if name == "lookahead":
        params = optax.LookaheadParams.init_synced(params)
    elif name == "bfloat16":
        params = params.astype(jnp.bfloat16)

    optimizer = constrain(inner_optimizers[name], subject_to=sets.AtMost(3).of(lambda x, batch: x.sum() + batch))
    params, _ = run_training(
        optimizer, lambda x, _: jnp.sum((x - jnp.arange(1, 4)) ** 2), params, 4000, lambda step: 0.0
    )
    x = np.float32(getattr(params, "slow", params))
    assert_allclose(x.sum(), 3, atol=0.02)
    if name != "bfloat16":  # In bfloat16, Adam's late steps round to 0, with or without a constraint.
        assert_allclose(x, [0, 1, 2], atol=0.02)


def test_invalid_subject_to_raises_descriptive_errors():
    x = jnp.ones(3)
    calls = []

    def record_call(x):
        calls.append(x)
        return x

    optimizer = constrain(optax.sgd(1), subject_to={"cap": sets.AtMost(0).of(record_call)})
    state = optimizer.init(x)
    assert not calls
    with pytest.raises(ValueError, match=r"subject_to\['cap'\] returns shape \(3,\), but its bound has shape \(\)"):
        optimizer.update(x, state, x)

    state_without_multipliers = constrain(optax.sgd(1)).init(x)
    with pytest.raises(ValueError, match="upgrade_state"):
        optimizer.update(x, state_without_multipliers, x)
    chex.assert_trees_all_equal(transforms.upgrade_state(state_without_multipliers, state), state)

    with pytest.raises(ValueError, match="convex"):
        constrain(optax.sgd(1), subject_to=sets.L2Sphere(1).of(jnp.sum))
    with pytest.raises(TypeError, match="penalty="):
        constrain(optax.sgd(1), subject_to=penalties.L1(1))
    with pytest.raises(ValueError, match="line search"):
        constrain(optax.lbfgs(), subject_to=sets.AtMost(0).of(jnp.sum)).init(x)

    solve = functools.partial(minimize_stochastic, compute_logistic_loss, np.zeros(8), FAIRNESS_DATA, key=0)
    with pytest.raises(ValueError, match="svrg takes no subject_to"):
        solve(subject_to=sets.AtMost(0).of(compute_parity_gap), method=methods.svrg())
    with pytest.raises(ValueError, match="depends on the batch's size"):
        solve(subject_to=sets.AtMost(0).of(lambda w, batch: batch[0] @ w))
    with pytest.raises(ValueError, match="subject_to returns an output incompatible with its set"):
        solve(subject_to=sets.AtMost(np.zeros(2)).of(compute_parity_gap))


@pytest.mark.parametrize("is_ball", [False, make_slow_case(True)])
def test_multipliers_stay_accurate_after_learning_rate_reaches_zero(is_ball):
    """The constraint's residual is then only the rounding error of its bound."""

    def compute_loss(x, batch):
        return jnp.sum((x[:2] - jnp.array([1.01, 0])) ** 2) / 2 + x[2]

    target_set = sets.L2Ball(1, np.array([1e3, 0])) if is_ball else sets.EqualTo(np.array([1e3 + 1, 0]))
    subject_to = target_set.of(lambda x: x[:2] + jnp.array([1e3, 0]))
    optimizer = constrain(optax.sgd(optax.cosine_decay_schedule(0.1, 3000)), subject_to=subject_to)
    _, state = run_training(optimizer, compute_loss, jnp.zeros(3), 15_000)
    assert_allclose(state.multipliers, [0.01, 0], atol=1e-3)


@pytest.mark.parametrize("fraction", [0.1, make_slow_case(0.03)])
def test_constrain_enforces_constraint_that_few_batches_carry(fraction):
    """The map's mean over batches is x.sum(), which is 5 without the constraint."""
    step_count = 50_000
    subject_to = sets.AtMost(1.0).of(lambda x, weight: weight * x.sum())
    optimizer = constrain(optax.adam(optax.cosine_decay_schedule(0.02, step_count)), subject_to=subject_to)

    def compute_loss(x, _):
        return jnp.sum((x - jnp.array([3.0, 2.0])) ** 2)

    def train(weights):
        x, _ = run_training(optimizer, compute_loss, jnp.zeros(2), step_count, lambda step: weights[step])
        return x.sum()

    is_carried = np.random.default_rng(1).uniform(size=(8, step_count)) < fraction
    totals = jax.vmap(train)(np.float32(is_carried / fraction))
    # Jᵀλ is zero on the other batches too, and that gradient noise leaves an error in x proportional to 1 / √fraction.
    assert np.sqrt(np.mean((totals - 1) ** 2)) < 0.07 / np.sqrt(fraction)
