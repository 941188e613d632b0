"""The interface of `constrain`: its update rule, path patterns, composition with optax, and Flax and Equinox."""

from typing import NamedTuple

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxgd import constrain, penalties, sets, transforms
from tests.support.marks import import_flax_or_skip
from tests.support.training import run_optimizer, save_and_restore

PARAMS = {"a": {"kernel": jnp.ones((2, 3)), "bias": jnp.ones(3)}, "b": {"kernel": jnp.ones((3, 2), jnp.bfloat16)}}
ROW_SIMPLEX = sets.Simplex().along(-1)


def take_eager_steps(optimizer, params, step_count=1, **extra_args):
    """Returns the parameters and the state, and asserts that the state's shapes and dtypes did not change."""
    initial_state = optimizer.init(params)
    state = initial_state
    for _ in range(step_count):
        updates, state = optimizer.update(jax.tree.map(jnp.cos, params), state, params, **extra_args)
        params = optax.apply_updates(params, updates)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, initial_state)
    return params, state


def test_constrained_sgd_equals_proximal_gradient_descent():
    def compute_gradient(x, step):
        return jnp.cos(x + step) * (step != 0)

    x0 = jnp.array([3.0, -2, 0.1])
    expected = x0
    for step in range(5):
        expected = sets.L2Ball(1)(penalties.L1(0.5).prox(expected - 0.3 * compute_gradient(expected, step), 0.3))
    optimizer = constrain(optax.sgd(0.3), sets.L2Ball(1), penalty=penalties.L1(0.5))
    assert_allclose(run_optimizer(optimizer, compute_gradient, x0, 5), expected, atol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(("lower", "upper"), [(0.1, 0.9), (1e-8, 1.0), (-0.3, 0.7)])
def test_constrain_satisfies_box_exactly(dtype, lower, upper):
    x, gradient = jnp.asarray(np.random.default_rng(0).normal(size=(2, 5000)), dtype)
    optimizer = constrain(optax.sgd(1.0), sets.Box(lower, upper))

    def take_step(x, gradient):
        return optax.apply_updates(x, optimizer.update(gradient, optimizer.init(x), x)[0])

    expected = (x - gradient).astype("f4").clip(lower, upper)
    for y in (take_step(x, gradient), jax.jit(take_step)(x, gradient)):
        assert y.dtype == dtype
        assert float(y.min()) >= np.float32(lower)
        assert float(y.max()) <= np.float32(upper)
        assert_allclose(y.astype("f4"), expected, atol=8 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("box", [sets.Box(1e-8, 0.9).along(-1), sets.Box(1e-8, None) & sets.LinfBall(0.9)], ids=repr)
def test_constrain_satisfies_composed_box_exactly(box):
    x, gradient = jnp.asarray(np.random.default_rng(0).normal(size=(2, 1000)))
    y = run_optimizer(constrain(optax.sgd(1.0), box), lambda *_: gradient, x, 1)
    assert jnp.all(y >= 1e-8)
    assert jnp.all(y <= 0.9)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("constraint", [sets.Box(1e-6, 1), sets.L2Ball(1e3)], ids=repr)
def test_constrain_preserves_feasible_steps_in_half_precision(dtype, constraint):
    rng = np.random.default_rng(0)
    x, gradient = jnp.asarray(10 ** rng.uniform(-5.5, -1, (2, 2000)) * [[1], [-0.1]], dtype)
    gradient = gradient.at[::2].multiply(-1)

    def take_step(optimizer):
        updates, _ = jax.jit(optimizer.update)(gradient, optimizer.init(x), x)
        return np.float32(optax.apply_updates(x, updates))

    unconstrained = take_step(optax.sgd(1.0))
    constrained = take_step(constrain(optax.sgd(1.0), constraint))
    is_feasible = unconstrained > 1e-6
    assert_array_equal(constrained[is_feasible], unconstrained[is_feasible])
    assert constraint.contains(constrained)


OPTIMIZER_FACTORIES = {
    "pattern": lambda: constrain(optax.adam(0.1), {"*/kernel": ROW_SIMPLEX}),
    "paths": lambda: constrain(optax.adam(0.1), {"a/kernel": ROW_SIMPLEX, "b": ROW_SIMPLEX}),
    "pytree": lambda: constrain(
        optax.adam(0.1), {"a": {"kernel": ROW_SIMPLEX, "bias": None}, "b": lambda x: ROW_SIMPLEX(x)}
    ),
    "chain": lambda: optax.chain(
        optax.clip(9), constrain(optax.chain(optax.clip(9), optax.adam(0.1)), {"*l": ROW_SIMPLEX})
    ),
    "inject_hyperparams": lambda: optax.inject_hyperparams(
        lambda learning_rate, total: constrain(optax.adam(learning_rate), {"*l": total * ROW_SIMPLEX}),
        hyperparam_dtype="f4",
    )(0.1, 1.0),
    "multi_transform": lambda: optax.multi_transform(
        {0: constrain(optax.adam(0.1), ROW_SIMPLEX), 1: optax.adam(0.1)}, {"a": {"kernel": 0, "bias": 1}, "b": 0}
    ),
    "masked": lambda: optax.masked(constrain(optax.adam(0.1), {"*/kernel": ROW_SIMPLEX}), {"a": True, "b": True}),
}


@pytest.mark.parametrize("name", OPTIMIZER_FACTORIES)
def test_constrain_affects_only_selected_parameters(name):
    params, _ = take_eager_steps(OPTIMIZER_FACTORIES[name](), PARAMS, 2)
    unconstrained_params, _ = take_eager_steps(optax.adam(0.1), PARAMS, 2)
    assert ROW_SIMPLEX.contains(params["a"]["kernel"])
    assert ROW_SIMPLEX.contains(params["b"]["kernel"])
    assert_allclose(params["a"]["bias"], unconstrained_params["a"]["bias"], rtol=1e-6)


class Attention(NamedTuple):
    query: jax.Array
    value: jax.Array


@pytest.mark.parametrize(("pattern", "expected_query"), [("attention/*", 1), ("*/value", 5)])
def test_pattern_matches_field_named_value(pattern, expected_query):
    params = {"attention": Attention(query=jnp.full(2, 5.0), value=jnp.full(2, 5.0))}
    optimizer = constrain(optax.sgd(0.0), {pattern: sets.Box(-1, 1)})
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    assert_array_equal(optax.apply_updates(params, updates)["attention"], [[expected_query] * 2, [1, 1]])


def test_constrain_aligns_leaves_when_some_have_no_gradient():
    params = {"a": jnp.array([3]), "f": jax.nn.relu, "w": jnp.array([0.5, 0.5]), "z": jnp.zeros(1)}
    gradients = {"a": None, "f": None, "w": jnp.array([2.0, 0]), "z": jnp.array([-7.0])}
    optimizer = constrain(optax.sgd(1.0), {"[wz]": sets.Simplex(), "z": None})
    updates, _ = optimizer.update(gradients, optimizer.init(eqx.filter(params, eqx.is_array)), params)
    assert_allclose(np.r_[updates["w"], updates["z"]], [-0.5, 0.5, 7])


def test_constrain_composes_with_gradient_accumulation_in_either_order():
    accumulation_outside = optax.MultiSteps(constrain(optax.adam(0.01), sets.Simplex()), 2)
    accumulation_inside = constrain(optax.MultiSteps(optax.adam(0.01), 2), sets.Simplex())
    for optimizer in (accumulation_outside, accumulation_inside):
        x = run_optimizer(optimizer, lambda *_: jnp.array([1.0, 2, 4]), jnp.ones(3) / 3, 1000)
        assert_allclose(x, [1, 0, 0], atol=1e-6)


def test_constrain_traces_once_forwards_extra_args_and_checkpoints(tmp_path):
    optimizer = constrain(optax.chain(transforms.track_best(), optax.adam(0.1)), {"*/kernel": ROW_SIMPLEX})
    optimizer = optimizer._replace(update=jax.jit(chex.assert_max_traces(optimizer.update, 1)))
    _, state = take_eager_steps(optimizer, PARAMS, 3, value=2.0)
    assert optax.tree.get(state, "best_value") == 2
    chex.assert_trees_all_equal(save_and_restore(tmp_path / "state", state, optimizer.init(PARAMS)), state)


def test_constrain_raises_descriptive_errors():
    with pytest.raises(ValueError, match="a/bias, a/kernel, b/kernel"):
        constrain(optax.sgd(1), {"*/weight": ROW_SIMPLEX}).init(PARAMS)
    with pytest.raises(ValueError, match="Both"):
        constrain(optax.sgd(1), {"*/kernel": ROW_SIMPLEX, "a": ROW_SIMPLEX}).init(PARAMS)
    with pytest.raises(ValueError, match="needs matrices"):
        constrain(optax.sgd(1), sets.SpectralBall(1)).init(PARAMS)
    optimizer = constrain(optax.sgd(1), ROW_SIMPLEX)
    with pytest.raises(ValueError, match="needs the parameters"):
        optimizer.update(PARAMS, optimizer.init(PARAMS))


def train_nnx_kernels(constraint):
    nnx = import_flax_or_skip("nnx")
    model = nnx.Sequential(nnx.Linear(3, 5, rngs=nnx.Rngs(0)), nnx.Linear(5, 2, rngs=nnx.Rngs(1)))
    optimizer = nnx.Optimizer(model, constrain(optax.adam(0.1), {"*/kernel": constraint}), wrt=nnx.Param)
    compute_gradient = nnx.grad(lambda model: model(jnp.ones((4, 3))).sum())
    nnx.jit(lambda model, optimizer: optimizer.update(model, compute_gradient(model)))(model, optimizer)
    return [layer.kernel[...] for layer in model.layers]


def train_linen_kernels(constraint):
    linen = import_flax_or_skip("linen")
    params = linen.Sequential([linen.Dense(5), linen.Dense(2)]).init(jax.random.key(0), jnp.ones((4, 3)))
    params, _ = take_eager_steps(constrain(optax.adam(0.1), {"*/kernel": constraint}), params)
    return [params["params"]["layers_1"]["kernel"]]


def train_equinox_kernels(constraint):
    params = eqx.filter(eqx.nn.MLP(3, 2, 5, 1, key=jax.random.key(0)), eqx.is_array)
    params, _ = take_eager_steps(constrain(optax.adam(0.1), {"layers/*/weight": constraint}), params)
    return [params.layers[1].weight]


@pytest.mark.parametrize("train_kernels", [train_nnx_kernels, train_linen_kernels, train_equinox_kernels])
def test_constrain_supports_flax_and_equinox_models(train_kernels):
    kernels = train_kernels(sets.SpectralBall(0.1))
    assert_allclose([np.linalg.norm(kernel, 2) for kernel in kernels], 0.1, rtol=1e-4)
