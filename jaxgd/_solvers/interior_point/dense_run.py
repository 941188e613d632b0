"""The part of the dense solver that runs in float64: it extracts the program, and takes steps up to a limit."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxgd._backend import batching, control_flow
from jaxgd._backend.double_precision import decode_float64, encode_float64
from jaxgd._results.result import Status
from jaxgd._solvers.interior_point import initial_guess, iteration, newton_step
from jaxgd._solvers.interior_point.iterate import (
    Iterate,
    IterationContext,
    PackedIterate,
    create_packed_bits,
    is_smoothed,
    pack_iterate,
    unpack_iterate,
)
from jaxgd._solvers.interior_point.lifting import Dimensions
from jaxgd._solvers.interior_point.program import (
    EPS,
    NewtonSystem,
    QuadraticProgram,
    estimate_scales,
    find_convexifying_shift,
    reduce_together,
)
from jaxgd._solvers.interior_point.termination import ProgramTolerances
from jaxgd._solvers.status import select_first
from jaxgd._utils import tree
from jaxgd.sets._box import is_nonempty_interval

_CURVATURE_ULPS = 4  # rounding gives a singular P eigenvalues down to about −√n times this many eps of its diagonal
_MIN_DATA_ERROR = 1e-10  # of a P in float64, which cancellation makes far larger than its eps
_MAX_DECLARED_ERROR = 1e-4  # of a P that the user declares convex, such as a covariance printed to a few digits


class Inputs(NamedTuple):
    extract: Partial  # from `lifting.make_extractor`
    start: Array
    row_multipliers: Array | None
    smoothing: Array | None
    max_steps: Array


class Linearization(NamedTuple):
    """What a derivative needs of the KKT equations. All fields but the first are the bits of float64 arrays."""

    is_included: Array  # the active constraints, or all of them if the program is smoothed
    hessian: Array
    matrix: Array
    factor: Array
    weights: Array
    residual_scales: Array  # make the residuals of the variables and of the constraints comparable


class Outputs(NamedTuple):
    iterate: PackedIterate  # with its float64 arrays as bits
    v: Array  # the candidate solution, in the user's dtype
    multipliers: Array
    linearization: Linearization | None

    @property
    def size(self) -> int:
        """It is stored like an array, under `solver.DERIVATIVE_KEY`."""
        return self.v.size

    @property
    def steps(self) -> Array:
        return self.iterate.integers[0]

    @property
    def status(self) -> Array:
        return self.iterate.integers[1]


def create_outputs(dimensions: Dimensions, dtype: np.dtype, linearizes: bool) -> Outputs:
    """Returns the zeros from which a run starts."""
    size = dimensions.variable_count
    count = size + dimensions.row_count

    def create_bits(*shape: int) -> Array:
        return jnp.zeros((*shape, 2), jnp.uint32)

    iterate = create_packed_bits(count)
    linearization = Linearization(
        is_included=jnp.zeros((2, count), bool),
        hessian=create_bits(size, size),
        matrix=create_bits(count, size),
        factor=create_bits(size, size),
        weights=create_bits(2, count),
        residual_scales=create_bits(size + count),
    )
    return Outputs(iterate, jnp.zeros(size, dtype), jnp.zeros((2, count), dtype), linearization if linearizes else None)


def _build_context(dimensions: Dimensions, is_declared_convex: bool, inputs: Inputs) -> tuple[IterationContext, Array]:
    """Also returns the status that the data alone determines, or RUNNING."""
    size = dimensions.variable_count
    hessian, cost, matrix, offsets, lower, upper = inputs.extract(jnp.zeros(size), jnp.eye(size))
    program = QuadraticProgram.from_bounds(hessian, cost, matrix, offsets, lower, upper)
    start = jnp.append(inputs.start.astype(jnp.float64), jnp.zeros(dimensions.auxiliary_count))
    gradient = hessian @ start + cost
    violations = program.compute_violations(start)
    scales = estimate_scales(program, gradient, violations)

    data_eps = tree.get_eps(inputs.start)
    data_error = max(_CURVATURE_ULPS * data_eps * size**0.5, _MIN_DATA_ERROR)
    shift = jnp.zeros(())
    if not dimensions.is_linear:
        shifts = [_CURVATURE_ULPS * EPS * size**0.5, data_error] + [_MAX_DECLARED_ERROR] * is_declared_convex
        shift = find_convexifying_shift(hessian, shifts)
    tolerances = ProgramTolerances.from_precision(data_eps, jnp.minimum(shift, data_error))
    if dimensions.is_linear or inputs.row_multipliers is not None:
        guess = initial_guess.guess_from_start(program, tolerances.primal, violations, inputs.row_multipliers)
    else:
        guess = initial_guess.guess_by_admm(program, scales, start)
    context = IterationContext(
        program=program,
        scales=scales,
        tolerances=tolerances,
        start=start,
        initial_guess=guess,
        hessian_shift=shift,
        smoothing=None if inputs.smoothing is None else inputs.smoothing.astype(jnp.float64),
    )
    # An entry of a matrix that is not finite makes its product with the start not finite either.
    empty_count, total = reduce_together(
        sums=[~is_nonempty_interval(lower, upper), jnp.append(gradient, matrix @ start + offsets)]
    )
    status = select_first(
        (empty_count > 0, Status.INFEASIBLE),
        (~jnp.isfinite(total), Status.NOT_FINITE),
        (jnp.isnan(shift), Status.NOT_CONVEX),
    )
    return context, status


def run_steps(dimensions: Dimensions, is_declared_convex: bool, inputs: Inputs, previous: Outputs) -> Outputs:
    """Continues from `previous`. Data that is invalid takes one step, so that the history has an entry for it."""
    context, data_status = _build_context(dimensions, is_declared_convex, inputs)
    size = dimensions.variable_count
    linearizes = previous.linearization is not None

    def cond_fun(carry: tuple[PackedIterate, Any]) -> Array:
        control = unpack_iterate(carry[0], size).control
        step_count = control.steps - previous.steps
        return ((control.status == Status.RUNNING) | (step_count == 0)) & (step_count < inputs.max_steps)

    def body_fun(carry: tuple[PackedIterate, Any]) -> tuple[PackedIterate, Any]:
        iterate, system = iteration.take_step(context, unpack_iterate(carry[0], size))
        control = iterate.control._replace(status=jnp.where(data_status > 0, data_status, iterate.control.status))
        return pack_iterate(iterate._replace(control=control)), system if linearizes else None

    vectors, integers, floats = previous.iterate
    packed = PackedIterate(decode_float64(vectors), integers, decode_float64(floats))
    system = NewtonSystem(factor=jnp.zeros((size, size)), weights=jnp.zeros_like(context.program.limits))
    packed, last_system = control_flow.while_loop(cond_fun, body_fun, (packed, system if linearizes else None))
    iterate = unpack_iterate(packed, size)
    return Outputs(
        iterate=PackedIterate(encode_float64(packed.vectors), packed.integers, encode_float64(packed.floats)),
        v=_enforce_bounds_and_zeros(dimensions, context.program, iterate).astype(inputs.start.dtype),
        multipliers=iterate.multipliers.astype(inputs.start.dtype),
        linearization=None if last_system is None else _linearize(context, iterate, last_system),
    )


def _linearize(context: IterationContext, iterate: Iterate, system: NewtonSystem) -> Linearization:
    program, scales, *_ = context
    control = iterate.control

    def factorize_at_solution() -> NewtonSystem:
        smoothed = is_smoothed(context, control)
        point = iterate.interior._replace(slacks=jnp.where(smoothed, iterate.interior.slacks, 0))
        is_included = jnp.where(smoothed, program.is_constraint, iterate.is_active)
        return newton_step.factorize_newton_system(context, control, point, is_included)

    # The factorisation of an interior step is that of its start. That of an active-set step is exact.
    was_interior_step = control.min_exchange_count == 0
    system = batching.cond_in_batch(
        (control.status == Status.CONVERGED) & was_interior_step, factorize_at_solution, system
    )
    residual_scales = jnp.append(scales.variables, newton_step.get_primal_weight(context, control) / scales.constraints)
    return Linearization(
        is_included=system.weights > 0,
        hessian=encode_float64(program.hessian),
        matrix=encode_float64(program.matrix),
        factor=encode_float64(system.factor),
        weights=encode_float64(system.weights),
        residual_scales=encode_float64(residual_scales),
    )


def _enforce_bounds_and_zeros(dimensions: Dimensions, program: QuadraticProgram, iterate: Iterate) -> Array:
    """Clips the candidate to its bounds, and sets to exactly 0 each l1 term on one entry that is active at 0."""
    x = iterate.x
    count = dimensions.auxiliary_count
    if count:
        coefficients = program.matrix[-2 * count : -count].at[:, dimensions.x_size :].set(0)
        is_nonzero = coefficients != 0
        is_at_zero = iterate.is_active[1, -2 * count :].reshape(2, count).all(0) & (is_nonzero.sum(1) == 1)
        is_fixed = is_at_zero[:, None] & is_nonzero
        roots = jnp.where(is_fixed, program.limits[1, -2 * count : -count, None] / coefficients, -jnp.inf)
        x = jnp.where(is_fixed.any(0), roots.max(0), x)
    lower, upper = program.limits[:, : program.size]
    return jnp.clip(x, -lower, upper)
