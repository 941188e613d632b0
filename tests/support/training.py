"""Helpers for tests of optax optimizers."""

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp


def run_optimizer(optimizer, compute_gradient, params, step_count):
    """Returns the parameters after `step_count` updates. `compute_gradient` takes the parameters and the step index."""

    def take_step(carry, step):
        params, state = carry
        updates, state = optimizer.update(compute_gradient(params, step), state, params)
        return (optax.apply_updates(params, updates), state), None

    (params, _), _ = jax.lax.scan(take_step, (params, optimizer.init(params)), jnp.arange(step_count))
    return params


def save_and_restore(path, state, template=None):
    """Writes `state` with Orbax and reads it back, into the structure of `template` if one is given."""
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, template)
