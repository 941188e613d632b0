"""The loop body of `Descent`, which depends on the kind of method.

adaptive    one step: propose a trial point, evaluate it, accept or reject it, and test whether the method stops
fixed-step  several steps, then one test, which uses the gradient mapping in place of a predicted decrease
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgd._backend import control_flow
from jaxgd._certificate.minorant import AffineMinorant, MinorantAverage, contradicts_convexity
from jaxgd._problem.problem import Point, Secant, compute_length_scale
from jaxgd._results.result import Status
from jaxgd._solvers import certification
from jaxgd._solvers.descent.monitor import TerminationState
from jaxgd._solvers.descent.termination import StoppingRules, StopReason, check_stop, check_theorem_bound
from jaxgd._solvers.descent.tolerances import Tolerances, compute_context_scales
from jaxgd._solvers.protocol import Task
from jaxgd._solvers.state import RunState
from jaxgd._solvers.status import check_step_failure, set_status
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.methods import Context, Method
from jaxgd.methods._base import StepInfo

_FIXED_STEP_CHECK_INTERVAL = 8  # a termination check costs a few projections
_THEOREM_CHECK_INTERVAL = 256  # such a run is long, and ends by its step count


class FixedStepState(NamedTuple):
    """What the loop keeps for a fixed-step method, which reports nothing about its steps."""

    average: MinorantAverage  # of the tangents at all iterates
    last_point: Point
    checked_point: Point  # the incumbent at the last termination check
    lowest_value: Array
    has_moved: Array  # x has changed since the last termination check


class MethodState(NamedTuple):
    inner: Tree  # from the method's `init`
    steps: Array  # since the method was initialised
    fixed_step: FixedStepState | None = None

    @classmethod
    def create_initial(cls, method: Method, x: Array) -> "MethodState":
        point = Point.create_unevaluated(x)
        fixed_step = FixedStepState(
            average=MinorantAverage.create_empty(x),
            last_point=point,
            checked_point=point,
            lowest_value=point.value,
            has_moved=jnp.array(False),
        )
        return cls(
            inner=method.init(x),
            steps=jnp.int32(0),
            fixed_step=None if method.traits.is_adaptive else fixed_step,
        )


def certifies_each_step(task: Task, method: Method) -> bool:
    """Returns whether the gap is updated within the loop, and not only when the method stops."""
    is_gap_observed = task.options.max_gap is not None or task.options.history_interval > 0
    return not method.traits.is_adaptive or method.traits.growth_order == 1 or is_gap_observed


def _certify_step(
    task: Task, run: RunState, minorant: AffineMinorant | None = None, step_size_sum: Array | None = None
) -> RunState:
    target_gap = task.options.max_gap
    if target_gap is None and minorant is not None and task.assumptions.uses_coercive_bound:
        # At a nonsmooth point, the tangent at the last iterate is no substitute for this minorant.
        monitor = TerminationState.create_initial(run.x)
        target_gap = Tolerances.compute(run, monitor, task.options, growth_order=1).suboptimality
    return certification.tighten_gap(task, run, minorant, target_gap=target_gap, step_size_sum=step_size_sum)


def _update_after_evaluation(
    task: Task,
    run: RunState,
    previous: Point,
    trial: Point,
    secant: Secant,
    *,
    next_x: Array,
    accepted: Array,
    can_continue: Array,
) -> tuple[RunState, Array]:
    """Updates the incumbent, tests for a failure, and returns whether the step counts for the method.

    A start from which the run cannot continue may lie on the boundary of the objective's domain. Its step then does
    not count, and the perturbed start is tried next.
    """
    has_no_incumbent = run.incumbent.value == jnp.inf
    retries_start = has_no_incumbent & (run.evaluations == 0) & ~can_continue
    run = run._replace(initial_iterate=jnp.where(run.evaluations == 0, trial.x, run.initial_iterate))
    run = run.replace_incumbent(tree.where(accepted, trial, run.incumbent))
    initial_value = jnp.where(has_no_incumbent, run.incumbent.value, run.initial_value)
    run = run._replace(initial_value=initial_value, last_value=trial.value)
    violates_convexity = False
    if task.assumptions.convex:
        violates_convexity = contradicts_convexity(previous, trial, secant, initial_value - run.incumbent.value)
    run = check_step_failure(
        run, trial, secant.x_l1_norm, can_continue=can_continue | retries_start, violates_convexity=violates_convexity
    )
    run = run._replace(x=jnp.where(retries_start, run.candidate.x, next_x), evaluations=run.evaluations + 1)
    return run, ~retries_start


def take_adaptive_step(
    task: Task, method: Method, rules: StoppingRules, run: RunState, monitor: TerminationState, state: MethodState
) -> tuple[RunState, TerminationState, MethodState, StopReason]:
    """Takes one step of an adaptive method, and tests whether it stops. Its first step starts at the incumbent."""
    previous = run.incumbent
    decrease_tolerance, objective_scale = compute_context_scales(run, monitor, task.options, method.traits.growth_order)
    context = Context(
        problem=task.problem,
        steps=state.steps,
        origin=run.initial_iterate,
        convex=task.assumptions.convex,
        point=previous,
        goal=decrease_tolerance,
        scale=objective_scale,
        challenge=monitor.verification_step,
    )
    x = jnp.where((state.steps == 0) & (previous.value < jnp.inf), previous.x, run.x)
    x, inner = method.travel(state.inner, x, context)
    trial, inner = method.evaluate(inner, x, context)
    secant = Secant.from_points(previous, trial)
    step = method.step(inner, trial, context._replace(secant=secant))
    info: StepInfo = step.report

    run, is_step_counted = _update_after_evaluation(
        task,
        run,
        previous,
        trial,
        secant,
        next_x=step.x,
        accepted=info.accepted,
        can_continue=info.accepted | (previous.value < jnp.inf),
    )
    run = run._replace(steps=run.steps + 1, evaluations=run.evaluations + info.evaluations)
    if method.traits.is_nonmonotone:
        is_lowest = (run.incumbent.value < run.candidate.value) & (monitor.verification_step == 0)
        run = run._replace(candidate=tree.where(is_lowest, run.incumbent, run.candidate))
    if certifies_each_step(task, method):
        run = _certify_step(task, run, info.minorant)
    run, monitor, stop = check_stop(
        run, monitor, method, rules, task.options, info, secant, method_steps=state.steps + 1, is_convex=context.convex
    )
    return run, monitor, MethodState(inner=step.state, steps=state.steps + is_step_counted), stop


def _take_fixed_step(task: Task, method: Method, run: RunState, state: MethodState) -> tuple[RunState, MethodState]:
    """Takes one step of a fixed-step method. The incumbent is the lowest iterate."""
    fixed_step = state.fixed_step
    assert fixed_step is not None
    theorem = method.theorem
    eps = tree.get_eps(run.x)
    point = task.problem.evaluate(run.x)
    gradient_norm = tree.norm(point.gradient)
    is_finite = jnp.isfinite(point.value + gradient_norm)
    point = point._replace(gradient=jnp.where(is_finite, point.gradient, 0))
    context = Context(
        problem=task.problem, steps=state.steps, origin=run.initial_iterate, convex=task.assumptions.convex
    )
    step = method.step(state.inner, point, context)

    if theorem is None:  # of two values that are equal up to rounding, the later point is probably the better one
        is_lowest = point.value <= fixed_step.lowest_value + 4 * eps * abs(point.value)
    else:  # the theorem is about the strictly lowest iterate
        is_lowest = point.value < fixed_step.lowest_value
    accepted = is_finite & is_lowest
    run = run._replace(incumbent_step=jnp.where(accepted, run.steps, run.incumbent_step), steps=run.steps + 1)
    previous = fixed_step.last_point
    secant = Secant.from_points(previous, point)
    run, is_step_counted = _update_after_evaluation(
        task, run, previous, point, secant, next_x=step.x, accepted=accepted, can_continue=is_finite
    )
    if theorem is not None:
        exceeds_lipschitz = gradient_norm > theorem.lipschitz * (1 + eps**0.5)
        run = set_status(run, (exceeds_lipschitz, Status.LIPSCHITZ_EXCEEDED))

    if task.can_certify:
        finite_point = point._replace(value=jnp.where(is_finite, point.value, 0))
        average = fixed_step.average.add_tangent(finite_point, run.x0, jnp.where(is_finite, step.size, 0))
        fixed_step = fixed_step._replace(average=average)
    fixed_step = fixed_step._replace(
        last_point=point,
        lowest_value=jnp.where(accepted, jnp.minimum(fixed_step.lowest_value, point.value), fixed_step.lowest_value),
        has_moved=fixed_step.has_moved | jnp.any(run.x != point.x),
    )
    return run, MethodState(inner=step.state, steps=state.steps + is_step_counted, fixed_step=fixed_step)


def take_fixed_steps(
    task: Task, method: Method, rules: StoppingRules, run: RunState, monitor: TerminationState, state: MethodState
) -> tuple[RunState, TerminationState, MethodState, StopReason]:
    """Takes the steps up to the next check, then updates the gap and tests whether it stops.

    With a history, there is a check at each entry. Without one, there is also a check after the first step.
    """
    theorem = method.theorem
    history_interval = task.options.history_interval
    interval = history_interval or (_FIXED_STEP_CHECK_INTERVAL if theorem is None else _THEOREM_CHECK_INTERVAL)
    offset = task.start_step if history_interval else 0
    next_check = run.steps + interval - (run.steps - offset) % interval
    if not history_interval:
        next_check = jnp.where(state.steps == 0, run.steps + 1, next_check)
    next_check = jnp.minimum(next_check, task.end_step)

    def cond_fun(carry: tuple[RunState, MethodState]) -> Array:
        run, _ = carry
        return (run.status == Status.RUNNING) & (run.steps < next_check)

    def body_fun(carry: tuple[RunState, MethodState]) -> tuple[RunState, MethodState]:
        return _take_fixed_step(task, method, *carry)

    run, state = control_flow.while_loop(cond_fun, body_fun, (run, state), interval, single_chunk=True)
    fixed_step = state.fixed_step
    assert fixed_step is not None
    if task.can_certify:
        average_minorant = fixed_step.average.get_minorant(run.incumbent, run.x0)
        run = _certify_step(task, run)
        step_size_sum = None if theorem is None else fixed_step.average.total_weight
        run = _certify_step(task, run, average_minorant, step_size_sum)

    secant = Secant.from_points(fixed_step.checked_point, run.incumbent)
    if task.options.stops_by_tolerance:
        info = _predict_decrease(task, run, secant)
    else:
        info = StepInfo(accepted=jnp.array(True), predicted_decrease=run.gap + jnp.inf)
    has_moved = fixed_step.has_moved | (state.steps <= _FIXED_STEP_CHECK_INTERVAL)
    run, monitor, stop = check_stop(
        run, monitor, method, rules, task.options, info, secant, method_steps=state.steps, has_moved=has_moved
    )
    if theorem is not None:
        run, stop = check_theorem_bound(run, stop, theorem, task.options, task.can_certify)
    fixed_step = fixed_step._replace(
        checked_point=run.incumbent,
        has_moved=fixed_step.has_moved & (run.steps % _FIXED_STEP_CHECK_INTERVAL != 0),
    )
    return run, monitor, state._replace(fixed_step=fixed_step), stop


def _predict_decrease(task: Task, run: RunState, secant: Secant) -> StepInfo:
    """Predicts the decrease of a proximal gradient step from the incumbent, as min(‖G‖²/L, gap).

    G = L·(x − prox(x − g/L)) is the gradient mapping, and L the Lipschitz estimate since the last check.
    """
    x = run.incumbent.x
    gradient = run.incumbent.gradient
    gradient_norm = tree.norm(gradient)
    length = compute_length_scale(x, run.initial_iterate)
    lipschitz = jnp.fmax(gradient_norm / length, jnp.where(run.steps > 1, secant.lipschitz_estimate, 0))
    lipschitz = jnp.where(gradient_norm > 0, lipschitz, 1)
    z = x - gradient / lipschitz
    gradient_mapping = gradient + (z - task.problem.geometry.prox(z, 1 / lipschitz)) * lipschitz
    decrease = (tree.norm(gradient_mapping) / jnp.sqrt(lipschitz)) ** 2
    return StepInfo(
        accepted=jnp.array(True),
        predicted_decrease=jnp.minimum(decrease, abs(run.gap)),
        curvature_scale=jnp.where(gradient_norm > 0, lipschitz * length * length, 0),
    )
