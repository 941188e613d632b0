"""One iteration of the dense solver: one Cholesky factorisation, and two solves with it.

An iteration is one of two kinds of step, which share that linear algebra, so a batch pays for only one.

    interior    Mehrotra's predictor-corrector step, with primal-dual proximal regularisation, which dependent rows and
                a singular P need. The corrector also refines the predictor.
    active set  solves the KKT equations of a guessed active set, refines the solution, and exchanges the constraints
                that it violates or whose multipliers are negative: the primal-dual active-set method.

A run begins with active-set steps from `initial_guess`. They finish most programs in one or two factorisations, but
can cycle. If they stop making progress, interior steps follow. Whenever those have settled on an active set,
active-set steps try it again, and give an exact solution.
"""

import jax.numpy as jnp
from jax import Array

from jaxgd._backend import batching
from jaxgd._results.result import Status
from jaxgd._solvers.interior_point import termination
from jaxgd._solvers.interior_point.iterate import Control, Iterate, IterationContext, PrimalDualPoint, is_smoothed
from jaxgd._solvers.interior_point.newton_step import (
    MAX_STEPS,
    STEPS_PER_ATTEMPT,
    compute_direction,
    factorize_newton_system,
    select_base_point,
)
from jaxgd._solvers.interior_point.program import (
    SIGNS,
    NewtonSystem,
    QuadraticProgram,
    reduce_together,
    replace_zero,
    sum_sides,
)
from jaxgd._solvers.interior_point.termination import OptimalityTest
from jaxgd._solvers.status import select_first
from jaxgd._utils import tree

_MIN_PRIMAL_WEIGHT_FACTOR = 1e-6  # of the initial estimate, for multipliers that all tend to 0

_BOUNDARY_FRACTION = 0.995  # of the step to the boundary
_MIN_START_SHIFT = 1e-3  # of the scales, so that the first interior point is not on the boundary
_CENTRALITY_TOLERANCE = 1e-9

# Active-set steps end once this many have failed to exchange fewer constraints than any before, as in block
# principal pivoting. A try after interior steps is allowed one failure.
_MAX_FAILURES = 3
_CROSSOVER_REDUCTION = 0.01  # of the complementarity, between two tries of the active set


def _shift_into_interior(context: IterationContext, point: PrimalDualPoint) -> PrimalDualPoint:
    """Returns a starting point from the end of a full Newton step, with shifts like Mehrotra's."""
    program, scales, *_ = context
    slack_shift, multiplier_shift = reduce_together(
        maxima=[-point.slacks / scales.constraints, -point.multipliers * scales.constraints * program.is_inequality]
    )
    slack_shift = jnp.maximum(slack_shift, _MIN_START_SHIFT * scales.distance)
    multiplier_shift = jnp.maximum(multiplier_shift, _MIN_START_SHIFT * scales.gradient)
    slacks = abs(point.slacks) + slack_shift * scales.constraints
    multipliers = abs(point.multipliers) + slack_shift * multiplier_shift / slacks
    return point._replace(
        slacks=jnp.where(program.is_inequality, slacks, 0),
        multipliers=jnp.where(program.is_inequality, multipliers, point.multipliers),
    )


def _finish_active_set_step(program: QuadraticProgram, iterate: Iterate, test: OptimalityTest) -> Iterate:
    control = iterate.control
    is_active = program.is_equality | (iterate.multipliers > 0) | test.is_violated
    active_count, exchange_count = reduce_together(sums=[is_active, is_active != iterate.is_active])
    has_improved = (control.min_exchange_count == 0) | (exchange_count + 1 < control.min_exchange_count)
    is_overdetermined = (active_count > program.size) & (exchange_count > 0)
    control = control._replace(
        failure_count=jnp.where(is_overdetermined, _MAX_FAILURES, control.failure_count + ~has_improved),
        min_exchange_count=jnp.where(has_improved, exchange_count + 1, control.min_exchange_count),
        refines=exchange_count == 0,
    )
    return iterate._replace(is_active=is_active, control=control)


def _finish_interior_step(
    context: IterationContext, iterate: Iterate, point: PrimalDualPoint, is_active: Array, test: OptimalityTest
) -> Iterate:
    program, scales, tolerances, start, *_ = context
    control = iterate.control
    complementarity, exchange_count, displacement, multiplier_size = reduce_together(
        sums=[point.slacks * point.multipliers, is_active != iterate.is_active],
        maxima=[
            abs(point.x - start) / scales.variables,
            abs(sum_sides(point.multipliers)) * scales.constraints * program.is_row,
        ],
    )
    last_complementarity = replace_zero(control.crossover_complementarity, jnp.inf)
    has_settled = control.has_interior_point & (exchange_count <= 1)
    tries_active_set = has_settled & (complementarity <= _CROSSOVER_REDUCTION * last_complementarity)
    min_primal_weight = jnp.maximum(scales.curvature, _MIN_PRIMAL_WEIGHT_FACTOR * scales.gradient / scales.distance)
    control = control._replace(
        has_interior_point=jnp.array(True),
        primal_weight=jnp.maximum(multiplier_size / replace_zero(displacement, scales.distance), min_primal_weight),
        failure_count=jnp.int32(_MAX_FAILURES) - tries_active_set,
        min_exchange_count=jnp.zeros(()),
        refines=jnp.array(False),
        crossover_complementarity=jnp.where(tries_active_set, complementarity, control.crossover_complementarity),
    )
    data_errors = tolerances.data / 2 * test.primal_terms * program.is_row
    return iterate._replace(interior=point, data_errors=data_errors, is_active=is_active, control=control)


def take_step(context: IterationContext, iterate: Iterate) -> tuple[Iterate, NewtonSystem]:
    """Returns the next iterate, whose status ends the run unless it is RUNNING, and the step's factorisation."""
    control = iterate.control
    program = context.program._replace(cost=jnp.where(control.has_ray, 0, context.program.cost))
    context = context._replace(program=program)
    smoothed = is_smoothed(context, control)
    uses_active_set = (control.failure_count < _MAX_FAILURES) & ~smoothed
    iterate = iterate._replace(is_active=jnp.where(control.steps == 0, context.initial_guess, iterate.is_active))
    is_included = jnp.where(uses_active_set, iterate.is_active, program.is_constraint)

    point, relaxations = select_base_point(context, iterate, is_included, uses_active_set)
    system = factorize_newton_system(context, control, point, is_included)
    step, max_length, _ = compute_direction(context, control, system, point, relaxations)
    is_damped = control.has_interior_point & ~uses_active_set
    end = tree.add(point, step, jnp.where(is_damped, jnp.minimum(1, _BOUNDARY_FRACTION * max_length), 1))

    # Tapia's indicator: a constraint is likely to be active if its slack falls faster than its multiplier.
    is_closing = is_damped & (step.slacks * point.multipliers < step.multipliers * point.slacks)
    is_active = program.is_equality | jnp.where(uses_active_set, iterate.is_active, is_closing & ~smoothed)
    has_multiplier = program.is_equality | ((is_active | smoothed) & (end.multipliers > 0))
    at_lower, at_upper = is_active[:, : program.size]
    lower, upper = (SIGNS * program.limits)[:, : program.size]
    x = jnp.where(at_lower, lower, jnp.where(at_upper, upper, end.x))
    stepped = iterate._replace(x=x, multipliers=jnp.where(has_multiplier, end.multipliers, 0))

    slacks = jnp.where(smoothed, end.slacks, 0)
    test = termination.check_optimality(program, context.scales, context.tolerances, x, stepped.multipliers, slacks)
    is_optimal = test.is_optimal
    if context.smoothing is not None:
        errors = jnp.where(program.is_inequality, abs(end.slacks * end.multipliers / context.smoothing - 1), 0)
        is_optimal &= ~smoothed | (jnp.max(errors) <= _CENTRALITY_TOLERANCE)

    interior = tree.where(control.has_interior_point, end, _shift_into_interior(context, end))
    stepped = tree.where(
        uses_active_set,
        _finish_active_set_step(program, stepped, test),
        _finish_interior_step(context, stepped, interior, is_active, test),
    )
    retried = iterate._replace(control=control._replace(factorization_failures=control.factorization_failures + 1))
    iterate = tree.where(system.has_failed, retried, stepped)

    def find_certificate() -> Array:
        scales = context.scales
        typical_x = jnp.minimum(abs(end.x), abs(context.start) + scales.distance * scales.variables)
        tolerance = context.tolerances.certificate
        return termination.find_certificate(program, scales, tolerance, step.x, step.multipliers, typical_x)

    # Regularised interior steps diverge along a certificate, if there is one.
    evidence = batching.cond_in_batch(~uses_active_set & ~is_optimal, find_certificate, jnp.int32(Status.RUNNING))
    return iterate._replace(control=_update_status(iterate.control, is_optimal, evidence)), system


def _update_status(control: Control, is_optimal: Array, evidence: Array) -> Control:
    """Counts the step. A ray, or the end of an attempt, restarts the interior steps."""
    steps = control.steps + 1
    finds_ray = evidence == Status.UNBOUNDED
    status = select_first(
        (is_optimal & control.has_ray, Status.UNBOUNDED),
        (is_optimal, Status.CONVERGED),
        (evidence == Status.INFEASIBLE, Status.INFEASIBLE),
        (steps >= MAX_STEPS, Status.STALLED),
    )
    restarted = tree.map(jnp.zeros_like, control)._replace(failure_count=jnp.int32(_MAX_FAILURES))
    restarts = (status == Status.RUNNING) & (finds_ray | (steps % STEPS_PER_ATTEMPT == 0))
    return tree.where(restarts, restarted, control)._replace(
        steps=steps, status=status, has_ray=control.has_ray | finds_ray
    )
