"""The termination test of a descent method: a test on the predicted decrease, then a verification of the point.

Notation: f is the incumbent's value, m the decrease that the method's model predicts, and δ and ε are
`Tolerances.decrease` and `Tolerances.suboptimality`. `check_stop` stops the method at the first step that

    meets the tolerance  m ≤ δ (m ≤ ε while Newton's method or the bundle verifies), and f ≤ target_value + ε
    or has stalled       neither f nor m has fallen for `method.idle_limit` steps

The incumbent is then a *candidate*. To *verify* it, a method that measures the curvature in every direction drops its
damping, takes its longest step and leaves any saddle point. A value lower by ε/10 resumes the descent. Otherwise the
method stops again, and the candidate is restored. With tol > 0 and no `max_gap`, `check_convergence` accepts it if

    certified     gap ≤ ε
    verified      the verification stopped with a small decrease: it met the tolerance, or it stalled with
                  one of its own predictions at most max(ε, 10·tol·|f|)
    unverifiable  the decrease is small, and no solver of this run can verify it

A step that meets the tolerance with `StepInfo.is_conclusive` needs no verification, and `check_stop` accepts it.
With `max_gap`, a run converges only when gap ≤ max_gap. A method with a `theorem` stops only at its last step.
"""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._problem.problem import Secant, estimate_rounding_error
from jaxgd._results.result import Status
from jaxgd._solvers.descent.monitor import TerminationState, update_termination_state
from jaxgd._solvers.descent.tolerances import SAFETY_FACTOR, Tolerances
from jaxgd._solvers.options import SolverOptions
from jaxgd._solvers.state import RunState
from jaxgd._solvers.status import set_status
from jaxgd._utils import tree
from jaxgd.methods._base import Method, StepInfo, Theorem

_MAX_STALL_CHECKS = 3  # after these, fixed steps that still change x only cycle within its rounding error
_NONSMOOTH_JUMP_COUNT = 3  # gradient jumps that indicate a nonsmooth point


class Verification(enum.Enum):
    """Who verifies a method's candidates."""

    SELF = enum.auto()
    EXTERNAL = enum.auto()  # the enclosing solver, with another method
    NONE = enum.auto()


class StoppingRules(NamedTuple):
    """The static part of the test. A method *delegates* when it leaves its incumbent to the enclosing solver."""

    verification: Verification
    max_steps: int | None = None  # after which the method delegates
    max_steps_if_ill_conditioned: int | None = None  # its candidates are then unreliable too
    delegates_if_nonsmooth: bool = False


class StopReason(NamedTuple):
    """Why a method has stopped stepping. At most one field is true."""

    tolerance_met: Array
    stalled: Array
    is_interrupted: Array  # by `options.x_norm_limit` or `options.value_limit`. The method can continue
    is_nonsmooth: Array
    reached_step_limit: Array  # of its StoppingRules

    @classmethod
    def select_first(cls, **conditions: ArrayLike) -> "StopReason":
        """Returns the first of the given reasons that holds, in the order of the fields."""
        reasons = []
        is_undecided = jnp.array(True)
        for name in cls._fields:
            reasons.append(is_undecided & conditions.get(name, False))
            is_undecided &= ~reasons[-1]
        return cls(*reasons)

    @property
    def has_candidate(self) -> Array:
        return self.tolerance_met | self.stalled

    @property
    def has_finished(self) -> Array:
        return self.has_candidate | self.is_nonsmooth | self.reached_step_limit

    @property
    def has_stopped(self) -> Array:
        return self.has_finished | self.is_interrupted


class Decision(NamedTuple):
    converged: Array
    begins_verification: Array
    delegates: Array  # a candidate that it cannot verify, or a problem that it cannot finish


def check_convergence(
    run: RunState,
    monitor: TerminationState,
    stop: StopReason,
    rules: StoppingRules,
    tolerances: Tolerances,
    options: SolverOptions,
    frank_wolfe_gap: ArrayLike,
) -> Decision:
    """Decides what follows when a method has stopped.

    `frank_wolfe_gap` is what the gap would be if the objective were convex. If it is within tolerance, no direction
    has a first-order decrease left, and even a first-order method can verify, by searching for a saddle point.
    """
    was_verifying = monitor.verification_step > 0
    is_reliable = ~(monitor.is_ill_conditioned & (rules.max_steps_if_ill_conditioned is not None))
    is_first_order_optimal = is_reliable & (frank_wolfe_gap <= tolerances.suboptimality)
    can_verify = stop.tolerance_met & (was_verifying | is_first_order_optimal)
    can_verify |= rules.verification == Verification.SELF

    # After a warm start f(x0) − f(x) is near 0, so a stalled run is measured against |f(x)|.
    relative_tolerance = SAFETY_FACTOR * tolerances.relative * abs(run.incumbent.value)
    stall_tolerance = jnp.maximum(tolerances.suboptimality, relative_tolerance)
    decrease_is_small = stop.tolerance_met | (stop.stalled & (monitor.min_predicted_decrease <= stall_tolerance))

    certified = stop.has_candidate & is_reliable & (run.gap <= tolerances.suboptimality)
    verified = decrease_is_small & can_verify & was_verifying
    unverifiable = decrease_is_small & ~can_verify & (rules.verification == Verification.NONE)
    is_accepted = (verified | unverifiable) & (options.max_gap is None)
    converged = (is_accepted | (certified & (options.max_gap is None))) & (options.tol > 0)

    begins_verification = stop.has_candidate & can_verify & ~was_verifying & ~converged
    delegates = stop.has_finished & ~(converged | is_accepted | begins_verification)
    return Decision(converged=converged, begins_verification=begins_verification, delegates=delegates)


def check_stop(
    run: RunState,
    monitor: TerminationState,
    method: Method,
    rules: StoppingRules,
    options: SolverOptions,
    info: StepInfo,
    secant: Secant,
    *,
    method_steps: Array,
    is_convex: bool = False,
    has_moved: Array | None = None,
) -> tuple[RunState, TerminationState, StopReason]:
    """Tests whether the method stops after its step number `method_steps`, and sets CONVERGED if gap ≤ max_gap.

    `has_moved` is given only for a fixed-step method. Such a method compares no values, so it can go without progress
    for many steps and still converge.
    """
    traits = method.traits
    value = run.incumbent.value
    eps = tree.get_eps(value)
    is_verifying = monitor.verification_step > 0
    monitor = monitor._replace(rounding_error=estimate_rounding_error(value, secant.value_sensitivity))
    tolerances = Tolerances.compute(run, monitor, options, traits.growth_order)

    if traits.growth_order == 2 and not traits.predicts_next_step:
        # The prediction was made before the step, which may have achieved more.
        actual_decrease = monitor.lowest_value - value
        actual_decrease = jnp.where(actual_decrease > monitor.rounding_error, actual_decrease, 0)
        info = info._replace(predicted_decrease=jnp.maximum(info.predicted_decrease, actual_decrease))
    monitor = update_termination_state(monitor, value, info, secant, method_steps)

    decrease_tolerance = tolerances.decrease
    if not traits.can_verify:
        # Along a direction of low curvature, x can be inaccurate although f is accurate.
        tolerance_for_x = (SAFETY_FACTOR * tolerances.relative) ** 2 * monitor.min_curvature_scale
        decrease_tolerance = jnp.clip(tolerance_for_x, eps**0.5 * decrease_tolerance, decrease_tolerance)
    remaining_decrease = info.predicted_decrease + info.speculative_decrease
    decrease_from_x_rounding = eps**2 * info.curvature_scale
    verification_threshold = tolerances.suboptimality + decrease_from_x_rounding
    if traits.growth_order == 2 and not is_convex:
        # Along a curved valley, many decreases below the rounding error add up, so only a stall may excuse one.
        verification_threshold = tolerances.suboptimality - monitor.rounding_error
    threshold = jnp.where(
        is_verifying & traits.can_verify, verification_threshold, decrease_tolerance + decrease_from_x_rounding
    )
    within_threshold = (remaining_decrease <= threshold) & (remaining_decrease < jnp.inf)
    is_stationary = (remaining_decrease == 0) | (within_threshold & (options.tol > 0) & (options.max_gap is None))
    reached_target = (value < jnp.inf) & (value <= run.target_value + tolerances.suboptimality)
    improved = value < run.candidate.value - (tolerances.suboptimality / SAFETY_FACTOR + monitor.rounding_error)

    if has_moved is None:
        stalled = monitor.stall_count > method.idle_limit(run.x.size, method_steps)
    else:
        cycle_tolerance = decrease_tolerance + tolerances.relative**2 * info.curvature_scale  # x changes by under tol
        is_cycling = (monitor.stall_count > _MAX_STALL_CHECKS) & (monitor.min_predicted_decrease <= cycle_tolerance)
        stalled = ~has_moved | is_cycling

    stop = StopReason.select_first(
        tolerance_met=is_stationary & reached_target & ~(is_verifying & improved),
        stalled=stalled,
        is_interrupted=_exceeds_limits(options, value, info, secant),
        is_nonsmooth=rules.delegates_if_nonsmooth and monitor.gradient_jump_count >= _NONSMOOTH_JUMP_COUNT,
        reached_step_limit=_has_reached_step_limit(rules, monitor, method_steps),
    )
    monitor = monitor._replace(verification_step=jnp.where(is_verifying & ~improved, monitor.verification_step + 1, 0))
    run = run._replace(tolerance_met=run.tolerance_met | within_threshold)
    max_gap_met = options.max_gap is not None and (run.gap <= options.max_gap) & (value < jnp.inf)
    is_conclusive = False
    if info.is_conclusive is not False and options.max_gap is None:
        is_conclusive = info.is_conclusive & stop.tolerance_met & ~is_verifying & (options.tol > 0)
    return set_status(run, (max_gap_met, Status.CONVERGED), (is_conclusive, Status.CONVERGED)), monitor, stop


def _exceeds_limits(options: SolverOptions, value: Array, info: StepInfo, secant: Secant) -> ArrayLike:
    exceeds_norm = options.x_norm_limit is not None and info.accepted & (secant.x_l1_norm > options.x_norm_limit)
    is_below_value = options.value_limit is not None and value < options.value_limit
    return exceeds_norm | is_below_value


def _has_reached_step_limit(rules: StoppingRules, monitor: TerminationState, method_steps: Array) -> ArrayLike:
    reached_limit = rules.max_steps is not None and method_steps >= rules.max_steps
    early_limit = rules.max_steps_if_ill_conditioned
    reached_early_limit = early_limit is not None and monitor.is_ill_conditioned & (method_steps >= early_limit)
    return reached_limit | reached_early_limit


def check_theorem_bound(
    run: RunState, stop: StopReason, theorem: Theorem, options: SolverOptions, can_certify: bool
) -> tuple[RunState, StopReason]:
    """Cancels every stop before the theorem's last step. There, a certified gap ends the run.

    It is CONVERGED if there is no `max_gap` and the gap is within the theorem's bound, and STALLED otherwise.
    """
    is_last_step = run.steps >= theorem.steps
    eps = tree.get_eps(run.x)
    bound_holds = run.gap <= theorem.bound * (1 + eps**0.5) + 4 * eps * abs(run.incumbent.value)
    if can_certify:
        converged = options.max_gap is None and is_last_step & bound_holds
        run = set_status(run, (converged, Status.CONVERGED), (is_last_step, Status.STALLED))
    return run, StopReason.select_first(tolerance_met=is_last_step & stop.tolerance_met)
