"""Checks that `constrain` gives the same result on four virtual devices as on one, and preserves each sharding.

Usage: python -m tests.support.scripts.sharded_training
"""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxgd
from jaxgd import sets

SPECS = {"ball0": ("d",), "ball1": ("d",), "ball2": (None, "d"), "rows0": ("d",), "rows1": ("d",), "polar": ("d",)}
RNG = np.random.default_rng(0)
PARAMS = {name: RNG.normal(size=(16, 8)).astype("f4") / 4 for name in SPECS}
BATCH = RNG.normal(size=(32, 8)).astype("f4")


def run_training(optimizer, params, batch):
    @jax.jit
    def take_step(params, state, batch):
        updates, state = optimizer.update(jax.tree.map(jnp.cos, params), state, params, batch=batch)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for _ in range(10):
        params, state = take_step(params, state, batch)
    return params, state


def check_sharded_training(optimizer):
    expected_params, expected_state = run_training(optimizer, PARAMS, BATCH)
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("d",), (axis_type,))
        shardings = {name: NamedSharding(mesh, PartitionSpec(*spec)) for name, spec in SPECS.items()}
        with jax.set_mesh(mesh):
            batch = jax.device_put(BATCH, NamedSharding(mesh, PartitionSpec("d")))
            params, state = run_training(optimizer, jax.device_put(PARAMS, shardings), batch)

        actual = jax.device_get((params, state.multipliers))
        expected = jax.device_get((expected_params, expected_state.multipliers))
        chex.assert_trees_all_close(actual, expected, atol=1e-4)
        for name, leaf in [*params.items(), *state.normals.items()]:
            assert leaf.sharding.is_equivalent_to(shardings[name.removeprefix("params.")], 2), (axis_type, name)


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    constraints = {"ball*": sets.SpectralBall(1), "rows*": sets.L2Ball(0.5).along(-1), "polar": sets.Orthonormal()}
    subject_to = {
        "few": sets.AtMost(0).of(lambda params, batch: jnp.mean(params["ball0"]) + jnp.mean(batch**2)),
        "many": sets.AtMost(np.zeros(16)).of(lambda params, batch: jnp.sum(params["rows0"] * batch.mean(0), 1)),
    }
    check_sharded_training(jaxgd.constrain(optax.sgd(0.01), constraints, subject_to=subject_to["few"]))
    check_sharded_training(jaxgd.constrain(optax.sgd(0.01), None, subject_to=subject_to))


if __name__ == "__main__":
    main()
