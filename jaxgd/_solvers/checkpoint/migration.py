"""Migrates stored states of formats 1 to 3 to format 4.

The format is recognised by its keys, because under `jit` the version is traced and cannot be read.
"""

import jax.numpy as jnp
from jax import Array

from jaxgd._solvers.checkpoint.checksum import UNKNOWN_CHECKSUM


def migrate_state(stored: dict[str, Array]) -> dict[str, Array]:
    if "run.stage" in stored:
        return _migrate_minimize_state(stored)
    if "position" in stored and "averaged" not in stored:  # of the minibatch solver
        return stored | {
            "averaged": stored["descent.steps"],
            "signature": jnp.full_like(stored["key"][..., 0], UNKNOWN_CHECKSUM),
        }
    return stored


def _move_entries(stored: dict[str, Array], old_prefix: str, new_prefix: str) -> dict[str, Array]:
    """Returns the entries whose keys begin with `old_prefix`, with `new_prefix` in its place."""
    return {new_prefix + key.removeprefix(old_prefix): stored[key] for key in stored if key.startswith(old_prefix)}


def _migrate_minimize_state(stored: dict[str, Array]) -> dict[str, Array]:
    """Keeps the state of a fixed-step method or `svrg`. Other methods start again, and every gap is certified again."""
    migrated = {key: value for key, value in stored.items() if key.startswith("run.") and key != "run.stage"}
    migrated |= {
        "version": stored["version"],
        "run.last_value": stored["run.answer.value"],
        "signature": jnp.full_like(stored["signature"], UNKNOWN_CHECKSUM),
    }
    if "stage0.loop.moved" in stored:  # a fixed-step method
        migrated |= _move_entries(stored, "stage0.loop.", "plain.trail.")
        migrated |= _move_entries(stored, "stage0.method", "plain.method")
        migrated["plain.steps"] = stored["run.stage_steps"]
    elif "stage0.method.anchor.x" in stored:  # `svrg`. Format 1 lacks the first two entries
        x = stored["run.x"]
        migrated["svrg.v1.method.units"] = jnp.ones_like(x)
        migrated["svrg.v1.method.pending"] = jnp.zeros(jnp.shape(x)[:-1], bool)
        migrated |= _move_entries(stored, "stage0.method.", "svrg.v1.method.")
        migrated["svrg.v1.steps"] = stored["run.stage_steps"]
    return migrated
