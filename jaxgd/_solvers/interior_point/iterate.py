"""The records that the dense iteration reads and updates, and the packed form in which loops carry them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgd._solvers.interior_point.program import (
    QuadraticProgram,
    Scales,
)
from jaxgd._solvers.interior_point.termination import ProgramTolerances


class IterationContext(NamedTuple):
    """What stays constant during a run."""

    program: QuadraticProgram
    scales: Scales
    tolerances: ProgramTolerances
    start: Array
    initial_guess: Array  # of the active set
    hessian_shift: Array  # the fraction of its diagonal that makes P positive semidefinite
    smoothing: Array | None


class PrimalDualPoint(NamedTuple):
    x: Array
    slacks: Array  # positive for an inequality in an interior step, and otherwise 0
    multipliers: Array


class Control(NamedTuple):
    """The scalars of an iterate. They are all 0 before the first step."""

    steps: Array
    status: Array
    has_ray: Array  # the objective is unbounded if there is a feasible point, which the run now seeks with q = 0
    has_interior_point: Array
    factorization_failures: Array
    primal_weight: Array  # the size of the multipliers over that of the displacement

    failure_count: Array  # of the active-set steps, which end at _MAX_FAILURES
    min_exchange_count: Array  # of the current sequence of active-set steps, plus 1; 0 before its first step
    refines: Array  # the last step was an active-set step that exchanged no constraint
    crossover_complementarity: Array  # at the last try of the active set


class Iterate(NamedTuple):
    interior: PrimalDualPoint
    data_errors: Array  # the rounding error of each row's data, at the interior point
    x: Array  # the candidate solution
    multipliers: Array  # its multipliers: 0 for an inactive constraint
    is_active: Array  # the guess for the next step
    control: Control


def is_smoothed(context: IterationContext, control: Control) -> Array:
    return jnp.array(False) if context.smoothing is None else (context.smoothing > 0) & ~control.has_ray


class PackedIterate(NamedTuple):
    """An Iterate in three arrays, since XLA compiles a kernel for each array that a loop carries."""

    vectors: Array
    integers: Array
    floats: Array


_INTEGER_FIELDS = ("steps", "status", "factorization_failures", "failure_count")
_BOOLEAN_FIELDS = ("has_ray", "has_interior_point", "refines")
_FLOAT_FIELDS = ("primal_weight", "min_exchange_count", "crossover_complementarity")


def pack_iterate(iterate: Iterate) -> PackedIterate:
    interior, data_errors, x, multipliers, is_active, control = iterate
    points = jnp.pad(jnp.stack([interior.x, x]), ((0, 0), (0, multipliers.shape[1] - x.size)))
    return PackedIterate(
        vectors=jnp.stack([points, interior.slacks, interior.multipliers, data_errors, multipliers, is_active]),
        integers=jnp.stack([getattr(control, name) for name in _INTEGER_FIELDS + _BOOLEAN_FIELDS], dtype=jnp.int32),
        floats=jnp.stack([getattr(control, name) for name in _FLOAT_FIELDS]),
    )


def unpack_iterate(packed: PackedIterate, size: int) -> Iterate:
    points, slacks, interior_multipliers, data_errors, multipliers, is_active = packed.vectors
    scalars = dict(
        zip(_INTEGER_FIELDS + _BOOLEAN_FIELDS + _FLOAT_FIELDS, [*packed.integers, *packed.floats], strict=True)
    )
    return Iterate(
        interior=PrimalDualPoint(x=points[0, :size], slacks=slacks, multipliers=interior_multipliers),
        data_errors=data_errors,
        x=points[1, :size],
        multipliers=multipliers,
        is_active=is_active > 0,
        control=Control(**scalars | {name: scalars[name] > 0 for name in _BOOLEAN_FIELDS}),
    )


def create_packed_bits(constraint_count: int) -> PackedIterate:
    """Returns the iterate before the first step, which is all zeros, with its float64 arrays as bits."""
    return PackedIterate(
        vectors=jnp.zeros((6, 2, constraint_count, 2), jnp.uint32),
        integers=jnp.zeros(len(_INTEGER_FIELDS + _BOOLEAN_FIELDS), jnp.int32),
        floats=jnp.zeros((len(_FLOAT_FIELDS), 2), jnp.uint32),
    )
