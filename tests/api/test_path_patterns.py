"""Path patterns in every function that takes a `constraint` or a `penalty`, and `jaxgd.project`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxgd
from jaxgd import penalties, sets

BOX = sets.Box(-1, 1)
TARGET = {
    "encoder": {"kernel": np.float32([3, -4]), "bias": np.float32([5, -0.2])},
    "head": {"kernel": np.float32([0.3, 2]), "bias": np.float32([-7])},
}
START = jax.tree.map(np.zeros_like, TARGET)
PATTERNS = {"constraint": {"*/kernel": BOX}, "penalty": {"encoder/bias": penalties.L1(1)}}
# The minimiser of `compute_distance` under PATTERNS: clipping, and soft thresholding.
SOLUTION = {"encoder": {"kernel": [1, -1], "bias": [4, 0]}, "head": {"kernel": [0.3, 1], "bias": [-7]}}


class Network(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(3, 2, rngs=rngs), nnx.Linear(2, 1, rngs=rngs)])
        self.dropout = nnx.Dropout(0.5, rngs=rngs)


def compute_distance(x, *_):
    return sum(jnp.sum((a - b) ** 2) for a, b in zip(jax.tree.leaves(x), jax.tree.leaves(TARGET), strict=True)) / 2


def assert_trees_close(actual, expected, atol=1e-6):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol), actual, expected)


def solve_path(**options):
    path = jaxgd.minimize_path(compute_distance, START, weights=[1.0], **options)
    return jax.tree.map(lambda leaf: leaf[0], path.x)


STEPS = {"method": jaxgd.methods.gradient_descent(0.5)}
SOLVERS = {
    "minimize": lambda **options: jaxgd.minimize(compute_distance, START, tol=0, max_steps=40, **STEPS, **options).x,
    "stochastic": lambda **options: (
        jaxgd.minimize_stochastic(compute_distance, START, np.ones(4), key=0, **STEPS, **options).x
    ),
    "online": lambda **options: jaxgd.minimize_online(compute_distance, START, np.ones(40), **STEPS, **options).x,
    "path": solve_path,
}


@pytest.mark.sampled
@pytest.mark.parametrize("solver", SOLVERS)
def test_solver_accepts_patterns(solver):
    assert_trees_close(SOLVERS[solver](**PATTERNS), SOLUTION, atol=1e-3)


def test_minimize_accepts_patterns_on_nnx_state():
    state = nnx.state(Network(), nnx.Param)

    def compute_loss(state):
        return sum(jnp.sum((leaf - 3) ** 2) / 2 for leaf in jax.tree.leaves(state))

    options = {"constraint": {"*/kernel": lambda x: x.clip(-1, 1)}, "penalty": {"layers/1/bias": penalties.L1(1)}}
    layers = jaxgd.minimize(compute_loss, state, tol=0, max_steps=40, **STEPS, **options).x["layers"]
    assert_trees_close(jax.tree.leaves(layers), [3, 1, 2, 1], atol=1e-5)


def test_patterns_are_resolved_inside_prefixes_intersections_and_sums():
    x = (TARGET, np.float32([2, 2]))
    clipped = jaxgd.project(x, ({"*/kernel": BOX}, sets.Simplex()))
    assert_trees_close(jax.tree.leaves(clipped), [[5, -0.2], [1, -1], [-7], [0.3, 1], [0.5, 0.5]])
    non_negative = jaxgd.project(TARGET, sets.NonNegative() & {"*/kernel": BOX})
    assert_trees_close(jax.tree.leaves(non_negative), [[5, 0], [1, 0], [0], [0.3, 1]])
    penalty = penalties.SquaredL2(1) + {"*/bias": penalties.L1(1)}
    shrunk = SOLVERS["online"](penalty=penalty)
    assert_trees_close(jax.tree.leaves(shrunk), [[2, 0], [1.5, -2], [-3], [0.15, 1]], atol=1e-4)


@pytest.mark.parametrize("exemption", ["head/kernel", "head/*", "head"])
def test_none_exempts_a_leaf_or_subtree(exemption):
    projected = jaxgd.project(TARGET, {"*/kernel": BOX, exemption: None})
    assert_trees_close(projected["encoder"]["kernel"], [1, -1])
    assert projected["head"]["kernel"] is TARGET["head"]["kernel"]


def test_project_treats_a_matched_subtree_as_one_vector():
    projected = jaxgd.project(TARGET, {"head": sets.L2Ball(1)})
    norm = np.linalg.norm(np.concatenate(jax.tree.leaves(TARGET["head"])))
    assert_trees_close(projected["head"], jax.tree.map(lambda leaf: leaf / norm, TARGET["head"]))


def test_project_keeps_dtypes_and_unconstrained_leaves():
    x = {"half": jnp.full(2, 3, jnp.bfloat16), "numbers": [1, 5], "step": 7, "name": "run", "key": jax.random.key(0)}
    projected = jaxgd.project(x, {"half": BOX, "numbers": sets.Simplex()})
    assert projected["half"].dtype == jnp.bfloat16
    assert projected["half"].tolist() == [1, 1] and projected["numbers"].tolist() == [0, 1]
    assert all(projected[name] is x[name] for name in ("step", "name", "key"))
    assert jaxgd.project(3.0, {}) == jaxgd.project(3.0, None) == 3.0


@pytest.mark.parametrize("select", [lambda model: model, nnx.state], ids=["module", "state"])
def test_project_accepts_nnx_objects_with_random_keys(select):
    x = select(Network())
    projected = jax.jit(lambda x: jaxgd.project(x, {"*/kernel": sets.L2Sphere(2)}))(x)
    assert jax.tree.structure(projected) == jax.tree.structure(x)
    assert_trees_close([jnp.linalg.norm(projected.layers[index].kernel[...]) for index in (0, 1)], [2, 2], atol=1e-5)


def test_project_projects_both_lookahead_copies():
    projected = jaxgd.project(optax.LookaheadParams.init_synced(TARGET), {"head/bias": BOX})
    assert projected.fast["head"]["bias"] == projected.slow["head"]["bias"] == -1


@pytest.mark.parametrize(
    ("x", "constraint", "message"),
    [
        (TARGET, {"*/kernal": BOX}, "matches no parameter. The paths are: encoder/bias, encoder/kernel"),
        (np.ones(2), {"w": BOX}, "a single array"),
        (TARGET, {"*/kernel": BOX, "head/*": BOX}, "Both .* match head/kernel"),
        (TARGET, {"head": BOX, "head/bias": None}, "Both 'head' and 'head/bias'"),
        ((TARGET, TARGET), (BOX,), "does not match x"),
    ],
)
def test_invalid_patterns_raise(x, constraint, message):
    with pytest.raises(ValueError, match=message):
        jaxgd.project(x, constraint)
    with pytest.raises(ValueError, match=message):
        jaxgd.minimize(lambda x: 0.0, x, constraint=constraint)
