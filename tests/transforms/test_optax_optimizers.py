"""`constrain` around every optimizer of optax and optax.contrib."""

import functools
import inspect
import itertools

import chex
import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from optax import contrib

from jaxgd import constrain, penalties, sets, transforms
from tests.support.marks import make_exhaustive_case
from tests.support.reference import solve_with_cvxpy
from tests.support.training import save_and_restore

STEP_COUNT = 4000
SHAPE = (4, 3)
RNG = np.random.default_rng(0)
A = RNG.normal(size=(40, 12)) * np.geomspace(0.5, 1.5, 12) / 40**0.5
B = A @ (0.5 * RNG.normal(size=12)) + 0.05 * RNG.normal(size=40)

# Each value is a set, its cvxpy constraints, and its violations for an array with one iterate in each row.
CONSTRAINTS = {
    "unconstrained": (None, lambda x: [], lambda iterates: 0),
    "box": (sets.Box(0, 0.4), lambda x: [x >= 0, x <= 0.4], lambda iterates: abs(iterates - 0.2) - 0.2),
    "ball": (sets.L2Ball(0.7), lambda x: [cp.norm(x) <= 0.7], lambda iterates: np.linalg.norm(iterates, axis=1) - 0.7),
    "simplex": (
        sets.Simplex(),
        lambda x: [x >= 0, cp.sum(x) == 1],
        lambda iterates: np.c_[-iterates, abs(iterates.sum(1) - 1)],
    ),
}

DEFAULT_LEARNING_RATE = 0.02
LEARNING_RATES = {
    "sgd": 0.3,
    "adadelta": 10.0,
    "adagrad": 0.5,
    "lars": 5.0,
    "optimistic_gradient_descent": 0.2,
    "dadapt_adamw": 1.0,
    "prodigy": 1.0,
    "dog": 1.0,
    "dowg": 1.0,
    "momo": 0.3,
    "sophia": 0.01,
}


def compute_loss(x):
    return jnp.sum((A @ x.ravel() - B) ** 2) / 2


def make_schedule(peak):
    return optax.cosine_decay_schedule(peak, STEP_COUNT)


def discover_optimizers():
    """Returns a factory for each public optimizer of optax whose first parameter is `learning_rate`."""
    factories = {}
    for module in (optax, contrib):
        for name, constructor in inspect.getmembers(module, inspect.isfunction):
            takes_learning_rate = list(inspect.signature(constructor).parameters)[:1] == ["learning_rate"]
            if takes_learning_rate and not name.startswith(("scale_by", "_")):
                schedule = make_schedule(LEARNING_RATES.get(name, DEFAULT_LEARNING_RATE))
                factories[name] = functools.partial(constructor, schedule)
    return factories


OPTIMIZER_FACTORIES = discover_optimizers() | {
    "cocob": contrib.cocob,
    "dpsgd": lambda: contrib.dpsgd(make_schedule(0.1), 10.0, 1e-3, key=0),
    "lbfgs": lambda: optax.lbfgs(make_schedule(0.1), linesearch=None),
    "lookahead": lambda: optax.lookahead(optax.adam(make_schedule(0.02)), 5, 0.5),
    "mechanize": lambda: contrib.mechanize(optax.adam(1.0)),
    "noisy_sgd": lambda: optax.noisy_sgd(make_schedule(0.1), 1e-4, key=0),
    "optimistic_adam": lambda: optax.optimistic_adam(0.003),
    "polyak_sgd": lambda: optax.polyak_sgd(0.3),
    "rprop": lambda: optax.rprop(0.01),
    "sam": lambda: contrib.sam(optax.adam(make_schedule(0.02)), optax.chain(contrib.normalize(), optax.sgd(1e-3))),
    "opaque sam": lambda: contrib.sam(optax.adam(make_schedule(0.02)), optax.sgd(1e-2), opaque_mode=True),
    "schedule_free_adamw": lambda: contrib.schedule_free_adamw(0.02),
    "schedule_free_sgd": lambda: contrib.schedule_free_sgd(0.3),
    "sm3": lambda: optax.sm3(0.1),
}
# The other optimizers receive `value=`.
EXTRA_ARGS = {
    "sam": {},
    "opaque sam": {"grad_fn": lambda x, _: jax.grad(compute_loss)(x)},
    "sophia": {"obj_fn": compute_loss},
}
QUICK_CASES = [
    ("muon", "box"),
    ("schedule_free_adamw", "ball"),
    ("lookahead", "box"),
    ("sam", "ball"),
    ("rprop", "simplex"),
]


def compute_iterates(optimizer_name, constraint):
    """Returns, for each step, the parameters at which a user would evaluate the model."""
    optimizer = constrain(OPTIMIZER_FACTORIES[optimizer_name](), constraint)
    initial_params = jnp.full(SHAPE, 1 / 12)
    if optimizer_name == "lookahead":
        initial_params = optax.LookaheadParams.init_synced(initial_params)

    def take_step(carry, _):
        params, state = carry
        value, gradient = jax.value_and_grad(compute_loss)(getattr(params, "fast", params))
        if optimizer_name == "dpsgd":  # It takes one gradient for each example.
            gradient = jnp.stack([gradient] * 2)
        updates, state = optimizer.update(gradient, state, params, **EXTRA_ARGS.get(optimizer_name, {"value": value}))
        params = optax.apply_updates(params, updates)
        if optimizer_name.startswith("schedule_free"):
            return (params, state), contrib.schedule_free_eval_params(state.inner_state, params)
        return (params, state), getattr(params, "slow", params)

    @jax.jit
    def run_steps(params):
        return jax.lax.scan(take_step, (params, optimizer.init(params)), length=STEP_COUNT)[1]

    return np.asarray(run_steps(initial_params))


@pytest.mark.filterwarnings("ignore:.*deprecated:DeprecationWarning")
@pytest.mark.parametrize(
    ("optimizer_name", "constraint_name"),
    [
        case if case in QUICK_CASES else make_exhaustive_case(*case)
        for case in itertools.product(OPTIMIZER_FACTORIES, CONSTRAINTS)
    ],
)
def test_constrained_optimizer_stays_feasible_and_converges(optimizer_name, constraint_name):
    constraint, make_constraints, compute_violations = CONSTRAINTS[constraint_name]
    iterates = compute_iterates(optimizer_name, constraint).reshape(STEP_COUNT, -1)
    # Mechanic's iterates keep oscillating, with or without a constraint.
    x = np.median(iterates[STEP_COUNT // 2 :], 0) if optimizer_name == "mechanize" else iterates[-1]
    assert_allclose(x, solve_with_cvxpy(lambda x: cp.sum_squares(A @ x - B), make_constraints, 12).x, atol=5e-3)
    assert np.max(compute_violations(iterates)) < 2e-6


def test_constrain_rejects_line_search_only_with_constraint_or_penalty():
    constrain(optax.lbfgs()).init(jnp.ones(2))
    backtracking = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5))
    for optimizer in (constrain(optax.lbfgs(), sets.NonNegative()), constrain(backtracking, penalty=penalties.L1(1))):
        with pytest.raises(ValueError, match=r"line search.*jaxgd\.minimize"):
            optimizer.init(jnp.ones(2))


def test_nested_schedule_free_optimizer_converges_with_penalty():
    schedule_free = optax.chain(optax.clip(9), contrib.schedule_free_sgd(0.3))
    partitioned = optax.partition({0: schedule_free, 1: optax.sgd(0.3)}, {"a": 0, "b": 1})
    optimizer = constrain(partitioned, sets.Box(-1, 1), penalty=penalties.L1(0.5))

    def take_step(_, carry):
        params, state = carry
        updates, state = optimizer.update(jax.tree.map(lambda x: x - jnp.array([3, 0.2, -1]), params), state, params)
        return optax.apply_updates(params, updates), state

    params = {"a": jnp.full(3, 5.0), "b": jnp.full(3, 5.0)}
    params, _ = jax.lax.fori_loop(0, 2000, take_step, (params, optimizer.init(params)))
    assert_allclose(list(params.values()), [[1, 0, -0.5]] * 2, atol=5e-3)


def test_common_optimizers_store_no_normal_for_a_box():
    clipped = optax.chain(optax.clip_by_global_norm(1), transforms.track_best(), optax.adamw(0.1))
    names = ("sgd", "adafactor", "lamb", "lion", "prodigy", "polyak_sgd", "schedule_free_adamw")
    for optimizer in (clipped, optax.MultiSteps(clipped, 2), *(OPTIMIZER_FACTORIES[name]() for name in names)):
        assert not jax.eval_shape(constrain(optimizer, sets.Box(0, 1)).init, jnp.ones(SHAPE)).normals


def test_upgrade_state_adds_missing_normal_for_a_box(tmp_path):
    params = {"boxed": jnp.ones(SHAPE), "ball": jnp.ones(2)}
    optimizer = constrain(contrib.muon(0.1), {"boxed": sets.Box(0, 1), "ball": sets.L2Ball(1)})
    initial_state = optimizer.init(params)
    old_state = jax.tree.map(lambda leaf: leaf + 1, initial_state._replace(normals={"params.ball": jnp.ones(2)}))

    expected = old_state._replace(normals=initial_state.normals | old_state.normals)
    for stored_state in (old_state, save_and_restore(tmp_path / "state", old_state)):
        chex.assert_trees_all_equal(transforms.upgrade_state(stored_state, initial_state), expected)

    _, next_state = jax.eval_shape(optimizer.update, params, old_state, params)
    assert next_state.normals.keys() == old_state.normals.keys()
    with pytest.raises(ValueError, match="another optimizer"):
        transforms.upgrade_state(optax.adam(0.1).init(params), initial_state)
    with pytest.raises(ValueError, match=r"params\.ball of the right shape"):
        transforms.upgrade_state(old_state._replace(normals={"params.ball": jnp.ones(3)}), initial_state)


@pytest.mark.parametrize("inner_name", ["schedule_free", "sam"])
@pytest.mark.parametrize("layout", ["dict", "partition", "matrix"])
def test_flattening_does_not_change_the_constrained_iterates(inner_name, layout):
    rng = np.random.default_rng(0)
    shapes = {"a": (2, 2), "b": (3,), "c": (3,)}
    targets = {name: jnp.asarray(3 * rng.normal(size=shape), jnp.float32) for name, shape in shapes.items()}
    if layout == "matrix":
        targets = targets["a"]

    def run_steps(wrap):
        sam = contrib.sam(optax.sgd(0.3), optax.sgd(0.1))
        inner = wrap(contrib.schedule_free_sgd(0.3) if inner_name == "schedule_free" else sam)
        if layout == "partition":
            inner = optax.partition({0: inner, 1: optax.sgd(0.3)}, {"a": 0, "b": 1, "c": 0})
        optimizer = constrain(inner, sets.Box(-1, 1))

        def take_step(carry, scale):
            params, state = carry
            gradients = jax.tree.map(lambda x, target: x - scale * target, params, targets)
            updates, state = optimizer.update(gradients, state, params)
            return (optax.apply_updates(params, updates), state), None

        params = jax.tree.map(jnp.zeros_like, targets)
        (params, _), _ = jax.lax.scan(take_step, (params, optimizer.init(params)), jnp.repeat(jnp.array([1, 0.1]), 10))
        return params

    chex.assert_trees_all_close(run_steps(optax.flatten), run_steps(lambda inner: inner), atol=1e-5)
