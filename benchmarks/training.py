"""`constrain`: the time of a training step, and of compiling one."""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxgd
from benchmarks.harness import Benchmark, Call, Case, get_device_scale, make_jitted_call
from jaxgd import sets
from jaxgd._backend.precision import use_full_precision

STEP_COUNT = 20


def make_training_call(
    optimizer: Any, loss: Callable[..., jax.Array], params: Any, *data: jax.Array, project: Any = lambda params: params
) -> Call:
    def train(params: Any, *data: jax.Array) -> Any:
        def step(_: Any, carry: Any) -> Any:
            params, state = carry
            updates, state = optimizer.update(jax.grad(loss)(params, *data), state, params)
            return project(optax.apply_updates(params, updates)), state

        return lax.fori_loop(0, STEP_COUNT, step, (params, optimizer.init(params)))[0]

    return make_jitted_call(train, params, *data)


def build_row_simplex(row_count: int) -> Benchmark:
    target = jnp.asarray(np.random.default_rng(0).normal(size=(row_count, 512)) / 100)
    problem = (lambda w, target: jnp.sum((w - target) ** 2), jnp.full(target.shape, 1 / 512), target)
    adam = optax.adam(1e-3)
    contenders = {
        "jaxgd": partial(make_training_call, jaxgd.constrain(adam, sets.Simplex().along(-1)), *problem),
        "optax": partial(make_training_call, adam, *problem, project=jax.vmap(optax.projections.projection_simplex)),
    }
    return Benchmark(contenders, lambda w: abs(w.sum(1) - 1).max(), 1e-4, repeat_count=STEP_COUNT)


def mlp_loss(params: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
    for weights, bias in params[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    weights, bias = params[-1]
    return optax.softmax_cross_entropy_with_integer_labels(x @ weights + bias, labels).mean()


def build_mlp(constraint: sets.Set, batch_size: int) -> Benchmark:
    """The peer has no constraint, so the speedup shows what the constraint costs."""
    rng = np.random.default_rng(0)
    shapes = itertools.pairwise((64, 128, 128, 10))
    params = [(rng.normal(size=shape) / shape[0] ** 0.5, np.zeros(shape[1])) for shape in shapes]
    data = (rng.normal(size=(batch_size, 64)), rng.integers(10, size=batch_size))
    params, data = jax.tree.map(jnp.asarray, (params, data))
    adam = optax.adam(1e-3)
    contenders = {
        "jaxgd": partial(make_training_call, jaxgd.constrain(adam, constraint), mlp_loss, params, *data),
        "unconstrained": partial(make_training_call, adam, mlp_loss, params, *data),
    }
    initial_loss = mlp_loss(constraint(params), *data)
    return Benchmark(contenders, lambda params: mlp_loss(params, *data) / initial_loss, 1.0, repeat_count=STEP_COUNT)


def deep_loss(params: list[jax.Array], x: jax.Array) -> jax.Array:
    """A loss for square layers, whose minimiser has larger weights than any of the sets here allows."""
    activations = x
    for weights in params:
        activations = jnp.tanh(activations @ weights)
    return jnp.mean((activations - jnp.sign(x)) ** 2)


def map_singular_values(function: Callable[[jax.Array], jax.Array], weights: jax.Array) -> jax.Array:
    with use_full_precision():
        left, singular_values, right = jnp.linalg.svd(weights, full_matrices=False)
        return left * function(singular_values) @ right


def compute_singular_values(params: list[jax.Array]) -> np.ndarray:
    return np.linalg.svd(np.asarray(params, float), compute_uv=False)


class LayerSet(NamedTuple):
    constraint: sets.Set
    compute_violation: Callable[[Any], float]
    project_singular_values: Callable[[jax.Array], jax.Array] | None = None  # for a peer that takes an SVD


LAYER_SETS = {
    "a box": LayerSet(sets.Box(-0.05, 0.05), lambda params: abs(np.array(params)).max() - 0.05),
    "row norms": LayerSet(sets.L2Ball(0.5).along(-1), lambda params: np.linalg.norm(params, axis=-1).max() - 0.5),
    "a spectral ball": LayerSet(
        sets.SpectralBall(1), lambda params: compute_singular_values(params).max() - 1, partial(jnp.minimum, 1)
    ),
    "orthonormal": LayerSet(
        sets.Orthonormal(), lambda params: abs(compute_singular_values(params) - 1).max(), jnp.ones_like
    ),
}


def build_layers(layer_set: LayerSet, batch_size: int) -> Benchmark:
    """Whole Adam steps on six large layers, which start on the set's boundary.

    For a matrix set, the peer projects by SVD after each step. For another set, the peer has no constraint.
    """
    rng = np.random.default_rng(0)
    adam = optax.adam(1e-4)
    constrained_adam = jaxgd.constrain(adam, layer_set.constraint)
    params = layer_set.constraint([jnp.asarray(rng.normal(size=(1024, 1024)) / 56) for _ in range(6)])
    state = constrained_adam.init(params)
    x = jnp.asarray(rng.normal(size=(batch_size, 1024)))

    def make_step_call(optimizer: Any, state: Any, project: Any = lambda weights: weights) -> Call:
        def step(params: Any, state: Any, x: jax.Array) -> Any:
            updates, state = optimizer.update(jax.grad(deep_loss)(params, x), state, params)
            return [project(weights) for weights in optax.apply_updates(params, updates)], state

        return make_jitted_call(step, params, state, x)

    contenders = {
        "jaxgd": partial(make_step_call, constrained_adam, state),
        "unconstrained": partial(make_step_call, adam, state.inner_state),
    }
    if layer_set.project_singular_values:
        project = partial(map_singular_values, layer_set.project_singular_values)
        contenders["svd"] = partial(make_step_call, adam, state.inner_state, project)
    return Benchmark(
        contenders=contenders,
        compute_error=lambda output: max(layer_set.compute_violation(output[0]), 0),
        tolerance=1e-4,
        excluded=("unconstrained",) if "svd" in contenders else (),
        baseline="unconstrained",
    )


def build_compilation(constraint: sets.Set) -> Benchmark:
    """Tracing and compiling a whole step for 300 leaves, beside plain Adam."""
    rng = np.random.default_rng(0)
    adam = optax.adam(1e-3)
    params = [jnp.asarray(rng.normal(size=(32, 32)) / 5) for _ in range(300)]
    x = jnp.ones((64, 32))

    def time_first_step(optimizer: Any, timeout: float) -> tuple[float, bool]:
        def step(params: Any, state: Any) -> Any:
            updates, state = optimizer.update(jax.grad(deep_loss)(params, x), state, params)
            return optax.apply_updates(params, updates), state

        state = jax.block_until_ready(optimizer.init(params))
        jax.clear_caches()
        start_time = time.perf_counter()
        new_params, _ = jax.block_until_ready(jax.jit(step)(params, state))
        return time.perf_counter() - start_time, optimizer is adam or all(map(constraint.contains, new_params))

    optimizers = {"jaxgd": jaxgd.constrain(adam, [constraint] * 300), "unconstrained": adam}
    contenders = {name: partial(Call, partial(time_first_step, optimizer)) for name, optimizer in optimizers.items()}
    return Benchmark(contenders, lambda is_feasible: not is_feasible, tolerance=0, is_cold=True)


def list_cases(scale: int) -> Iterator[Case]:
    for kind, layer_set in LAYER_SETS.items():
        yield Case(f"train six 1024x1024 layers, {kind}", partial(build_layers, layer_set, 8192 * scale))
        yield Case(f"compile a step for 300 leaves, {kind}", partial(build_compilation, layer_set.constraint))
    scale *= get_device_scale()
    yield Case(f"train row simplex {256 * scale}x512", partial(build_row_simplex, 256 * scale), quick=True)
    yield Case("train MLP in a box", partial(build_mlp, sets.Box(-0.2, 0.2), 128 * scale), quick=True)
    yield Case("train MLP in an l2 ball", partial(build_mlp, sets.L2Ball(10), 128 * scale))
