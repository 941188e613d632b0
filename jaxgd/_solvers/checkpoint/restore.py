"""Stores the state of `minimize`, and restores as much of it as is valid for the current problem.

- Exact continuation: the checksums are equal and no section is missing. Without general constraints, the value and
  gradient at the incumbent must be unchanged too.
- Continuation without the certificate: there are no general constraints, that value and gradient are unchanged, and
  the iterates are still feasible. The gap and the termination statistics are discarded.
- Warm start: otherwise. Only the incumbent's x, the counts, and multipliers of the right shape are kept, and
  with those the first iterate.
  A method with a theorem keeps nothing, since its guarantee is for all its steps from x0.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgd._problem.problem import Point, Problem
from jaxgd._results.result import Status
from jaxgd._solvers.checkpoint import serialization
from jaxgd._solvers.checkpoint.checksum import UNKNOWN_CHECKSUM, Checksums
from jaxgd._solvers.checkpoint.entries import (
    CHECKSUM_KEY,
    CONSTRAINT_SECTION,
    CORE_SECTION,
    MULTIPLIERS_KEY,
    NEEDS_INIT_KEY,
    STAGE_INDEX_KEY,
    STRICT_CHECKSUM_KEY,
    TERMINATION_SECTION,
    Checkpoint,
    Entries,
    has_section,
    make_entries,
    read_optional,
)
from jaxgd._solvers.checkpoint.stored_keys import get_stored_fields, replace_stored_fields
from jaxgd._solvers.descent.solver import FIXED_STEP_STAGE_NAME
from jaxgd._solvers.protocol import Solver
from jaxgd._solvers.state import RunState
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree

# The stored keys of a RunState, by section.
_CORE_KEYS = (
    "x",
    "center",
    "origin",
    "answer",
    "first_value",
    "last_value",
    "steps",
    "evaluations",
    "answer_step",
    "settled",
)
_TERMINATION_KEYS = ("held", "gap", "bar", "status")
_MAX_ULP_DIFFERENCE = 64  # between two evaluations of the same problem, possibly on different devices


class RestoredRun(NamedTuple):
    run: RunState
    checkpoint: Checkpoint  # from which the solver loads its own state
    multipliers: Array | None  # for a warm start


def _select_fields(run: RunState, keys: tuple[str, ...]) -> dict[str, Tree]:
    fields = get_stored_fields(run)
    return {key: fields[key] for key in keys}


def pack_run(run: RunState, checksums: Checksums) -> Entries:
    """Returns the entries of `result.state` that do not depend on the solver."""
    return serialization.pack_entries(
        make_entries(CORE_SECTION, _select_fields(run, _CORE_KEYS))
        | make_entries(TERMINATION_SECTION, _select_fields(run, _TERMINATION_KEYS))
        | {CHECKSUM_KEY: checksums.coarse, STRICT_CHECKSUM_KEY: checksums.strict}
    )


def pack_solver_state(solver: Solver, x: Array, state: Tree) -> Entries:
    """Returns the other entries. A stage that was not reached has zeros, so that the structure is always the same."""
    return serialization.pack_entries(solver.save(solver.allocate(x, state)))


def validate_stored_state(stored: Mapping[str, Array] | None, solver: Solver) -> dict[str, Array] | None:
    """Returns `stored` in the current format, and raises if only one of it and `solver` has a fixed-step method."""
    migrated = serialization.validate_and_migrate(stored)
    if migrated is None:
        return None
    had_fixed_steps = has_section(migrated, FIXED_STEP_STAGE_NAME)
    has_fixed_steps = solver.list_stages()[0].name == FIXED_STEP_STAGE_NAME
    if had_fixed_steps != has_fixed_steps:
        raise serialization.make_mismatch_error(f"its method {'has' if had_fixed_steps else 'had no'} fixed steps")
    return _drop_unused_stages(migrated)


def _drop_unused_stages(stored: dict[str, Array]) -> dict[str, Array]:
    """Drops the zeros of adaptive stages that took no step: they may be large, and need not fit another method."""
    unused_prefixes = tuple(
        key.removesuffix("steps")
        for key, value in stored.items()
        if key.count(".") == 2 and key.endswith(".steps") and not tree.is_traced(value) and not np.any(value)
    )
    return {key: value for key, value in stored.items() if not key.startswith(unused_prefixes)}


def _is_close(actual: Array, expected: Array) -> Array:
    return tree.norm(actual - expected) <= _MAX_ULP_DIFFERENCE * tree.get_eps(actual) * tree.norm(actual)


def restore_run(
    problem: Problem,
    stored: Mapping[str, Array],
    initial_run: RunState,
    checksums: Checksums,
    has_theorem: bool = False,
) -> RestoredRun:
    """Returns the run from which to continue, by the module's three cases. Only a failure status is kept."""
    had_constraints = MULTIPLIERS_KEY in stored
    constraints = problem.constraint_system
    multipliers_fit = jnp.shape(stored.get(MULTIPLIERS_KEY, 0)) == (() if constraints is None else (constraints.size,))
    if not multipliers_fit:
        stored = {key: stored[key] for key in stored if key.startswith(f"{CORE_SECTION}.") and key != MULTIPLIERS_KEY}

    core = serialization.unpack_state(stored, {CORE_SECTION: _select_fields(initial_run, _CORE_KEYS)})[CORE_SECTION]
    core_run = replace_stored_fields(initial_run, core)
    termination = read_optional(stored, TERMINATION_SECTION, _select_fields(initial_run, _TERMINATION_KEYS))
    run = replace_stored_fields(core_run, termination)
    stage_index = jnp.asarray(stored.get(STAGE_INDEX_KEY, 0), jnp.int32)
    has_failed = run.status > Status.STALLED
    is_complete = STAGE_INDEX_KEY in stored and (constraints is None or has_section(stored, CONSTRAINT_SECTION))
    coarse_checksum_matches = stored.get(CHECKSUM_KEY, UNKNOWN_CHECKSUM) == checksums.coarse
    strict_checksum_matches = stored.get(STRICT_CHECKSUM_KEY, checksums.strict) == checksums.strict
    is_exact = jnp.asarray(coarse_checksum_matches & strict_checksum_matches & is_complete)

    # Between outer iterations, the incumbent has an x but no value.
    incumbent = run.incumbent
    has_incumbent = (incumbent.value < jnp.inf) | (had_constraints & tree.all_finite(incumbent.x))
    x = problem.geometry.project(jnp.where(has_incumbent, incumbent.x, initial_run.x))
    inexact_run = initial_run._replace(
        x=x, initial_iterate=x, incumbent=Point.create_unevaluated(x), steps=run.steps, evaluations=run.evaluations
    )
    if has_theorem:
        inexact_run = initial_run
    keeps_method_state = jnp.array(False)
    multipliers = None
    if constraints is None:
        reevaluated = problem.evaluate(incumbent.x)
        is_feasible = _is_close(x, incumbent.x) & _is_close(problem.geometry.project(run.x), run.x)
        has_same_value = _is_close(reevaluated.value, incumbent.value)
        is_unchanged = has_same_value & _is_close(reevaluated.gradient, incumbent.gradient)
        is_exact &= is_unchanged
        inexact_run = tree.where(is_unchanged & is_feasible, core_run._replace(candidate=incumbent), inexact_run)
        keeps_method_state = is_unchanged & is_feasible & (stage_index == 0)
    elif multipliers_fit:
        multipliers = jnp.nan_to_num(jnp.asarray(stored[MULTIPLIERS_KEY], x.dtype), posinf=0, neginf=0)
        multipliers = jnp.where(has_failed, 0, multipliers)  # they may have diverged
        # KKT tolerances are relative to the displacement from the first iterate, which from a solution would be 0.
        keeps_origin = ~has_failed & tree.all_finite(x)
        inexact_run = inexact_run._replace(initial_iterate=jnp.where(keeps_origin, run.initial_iterate, x))

    checkpoint = Checkpoint(
        entries=stored,
        is_exact=is_exact,
        stage_index=jnp.where(is_exact, stage_index, 0),
        needs_init=jnp.asarray(stored.get(NEEDS_INIT_KEY, False), bool) | ~(is_exact | keeps_method_state),
    )
    run = tree.where(is_exact, run._replace(status=run.status * has_failed), inexact_run)
    return RestoredRun(run=run, checkpoint=checkpoint, multipliers=multipliers)
