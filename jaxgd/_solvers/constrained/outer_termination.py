"""The termination test of the augmented Lagrangian method, which runs whenever the inner solver has stopped.

In the notation of `kkt_error`, the first case that holds ends the run:

    INFEASIBLE  a constraint's set has invalid parameters
    CONVERGED   with `max_gap`, see `kkt_error`. Without it: tol > 0, error ≤ 1, the subproblem is CONVERGED with
                inner_tol ≤ tol, and no penalty parameter is above its maximum
    INFEASIBLE  x is far from feasible, and the subproblem is CONVERGED or STALLED; or the run is stalled, and the
                estimated distance to a feasible point exceeds 100·‖x‖
    UNBOUNDED   ‖x‖₁ > x_norm_limit, and the last displacement extends to a feasible ray along which the objective
                decreases
    STALLED     tol > 0, and more than 12 consecutive outer iterations reduce neither the error nor the violation by 30%

With v the largest relative violation, the subproblem has *diverged* if it is UNBOUNDED with v > tol; or v > 0.1 and
‖x‖₁ > x_norm_limit; or, at most 4 times, it stopped with v > max(0.1, 10 times the residual at its start). It is then
solved again with larger penalty parameters and zero multipliers. Any other failure of a subproblem is the run's status.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgd._problem.problem import ULP_FACTOR
from jaxgd._results.result import Status
from jaxgd._solvers.constrained.kkt import KKTEvaluation, KKTState
from jaxgd._solvers.constrained.kkt_error import compute_kkt_error
from jaxgd._solvers.constrained.kkt_residuals import KKTResiduals
from jaxgd._solvers.descent.monitor import PROGRESS_FACTOR
from jaxgd._solvers.options import SolverOptions
from jaxgd._solvers.state import RunState
from jaxgd._solvers.status import set_status
from jaxgd._utils import tree

_INITIAL_INNER_TOL = 1e-2  # loose, while the multipliers are inaccurate
_MAX_STALL_ITERATIONS = 12  # outer iterations, in which the penalty parameters can grow by as many powers of ten
_DIVERGED_VIOLATION = 0.1  # relative; also the ratio of the initial residual to the final one
_MAX_RETRIES = 4  # for subproblems that end with a much larger violation than they began with
_LARGE_ROW_SCALE = 100  # in the row's own units. The tolerance of a larger row is tightened, by at most this factor


class OuterState(NamedTuple):
    """The state of the outer iteration."""

    # The current subproblem.
    multipliers: Array
    previous_residual: Array  # each row's relative residual at its start
    x_norm_limit: Array  # when ‖x‖₁ exceeds this, the inner solver returns for a divergence test
    objective_scale: Array  # which the decrease within one subproblem would understate
    inner_tol: Array

    # The whole run.
    iteration: Array  # 0 until the penalty parameters are initialised
    retry_count: Array  # of subproblems that diverged
    initial_value: Array
    min_error: Array  # the KKT error at its last decrease, times `tol`, which a resumed run may change
    min_violation: Array  # likewise, in the maps' own units
    stall_count: Array  # outer iterations since either decreased

    @classmethod
    def create_initial(cls, multipliers: Array) -> "OuterState":
        zero = jnp.zeros((), multipliers.dtype)
        zero_count = jnp.int32(0)
        return cls(
            multipliers=multipliers,
            previous_residual=jnp.zeros_like(multipliers),
            x_norm_limit=zero,
            objective_scale=zero,
            inner_tol=zero + _INITIAL_INNER_TOL,
            iteration=zero_count,
            retry_count=zero_count,
            initial_value=zero,
            min_error=zero + jnp.inf,
            min_violation=zero + jnp.inf,
            stall_count=zero_count,
        )


class OuterIterationStatus(NamedTuple):
    """The outcome of the test."""

    run_status: Array  # which replaces the subproblem's
    outer: OuterState  # with its stall statistics updated
    has_inner_stopped: Array
    kkt_met: Array
    starts_next_iteration: Array
    error: Array  # the KKT error over its tolerance
    tolerance_factor: Array  # the row residuals must reach this fraction of `tol`
    diverged: Array  # away from the feasible set, so the penalty parameters are too small
    penalty_too_large: Array  # x is feasible, but their rounding error could hide a nonzero gradient


def _compute_row_tolerances(row_scales: Array, tol: Array) -> Array:
    """Tightens `tol` up to 100-fold in rows whose scale exceeds 100, since an outer iteration gains a digit cheaply."""
    min_factor = jnp.clip(ULP_FACTOR * tree.get_eps(row_scales) / tol, 1 / _LARGE_ROW_SCALE, 1)
    return tol * jnp.clip(_LARGE_ROW_SCALE / row_scales, min_factor, 1)


def _has_diverged(run: RunState, outer: OuterState, violation: Array, exceeded_norm_limit: Array, tol: Array) -> Array:
    """If the penalty parameters are too small, x can reach a region from which no gradient leads back."""
    has_finished = run.awaits_verification | (run.status != Status.RUNNING)
    violation_grew = has_finished & (violation > jnp.max(outer.previous_residual) / _DIVERGED_VIOLATION)
    may_retry = violation_grew & (outer.retry_count < _MAX_RETRIES)
    left_feasible_region = (violation > _DIVERGED_VIOLATION) & (exceeded_norm_limit | may_retry)
    return left_feasible_region | ((run.status == Status.UNBOUNDED) & (violation > tol))


def check_outer_iteration(
    run: RunState,
    kkt: KKTState,
    outer: OuterState,
    evaluation: KKTEvaluation,
    residuals: KKTResiduals,
    options: SolverOptions,
    max_penalty: Array,
) -> OuterIterationStatus:
    """Decides whether the run ends, the next outer iteration starts, or the inner solver continues."""
    tol = options.get_effective_tol(run.x)
    has_started = outer.iteration > 0
    error = compute_kkt_error(kkt, residuals, options, tol, _compute_row_tolerances(evaluation.row_scales, tol))
    total_error = error.total
    is_inner_accurate = outer.inner_tol <= tol
    penalty_too_large = has_started & jnp.any(kkt.penalty_parameters > max_penalty)
    kkt_met = has_started & (total_error <= 1) & is_inner_accurate & ~penalty_too_large
    if options.max_gap is None:
        converged = kkt_met & (run.status == Status.CONVERGED) & (options.tol > 0)
    else:
        converged = has_started & error.meets_max_gap
        total_error = jnp.maximum(total_error, jnp.where(is_inner_accurate, kkt.gap / options.max_gap, 0))

    is_inner_running = (run.status == Status.RUNNING) & ~run.awaits_verification
    exceeded_norm_limit = has_started & is_inner_running & (jnp.sum(abs(run.incumbent.x)) > outer.x_norm_limit)
    violation = jnp.max(residuals.relative_violations)
    diverged = has_started & _has_diverged(run, outer, violation, exceeded_norm_limit, tol)

    # A verification is spent only on a point that could end the run, or on an infeasible one whose residual does not
    # decrease.
    initial_residual = jnp.max(outer.previous_residual)
    residual_decreased = jnp.max(residuals.per_row) < PROGRESS_FACTOR * initial_residual
    approaches_feasibility = residual_decreased | error.is_feasible | (initial_residual <= tol)
    skips_verification = run.awaits_verification & ~kkt_met & ~error.is_far_from_feasible & approaches_feasibility
    inner_finished = (run.status == Status.CONVERGED) | (run.status == Status.STALLED)
    iteration_ended = ~has_started | inner_finished | skips_verification | diverged

    error_decreased = has_started & (total_error * tol < PROGRESS_FACTOR * outer.min_error)
    # A steep map shrinks together with its violation, so the relative violation can stay large for many iterations.
    violation_decreased = has_started & ~diverged & (kkt.violation < PROGRESS_FACTOR * outer.min_violation)
    made_progress = error_decreased | violation_decreased
    outer = outer._replace(
        stall_count=jnp.where(iteration_ended, jnp.where(made_progress, 0, outer.stall_count + 1), outer.stall_count),
        min_error=jnp.where(iteration_ended & error_decreased, total_error * tol, outer.min_error),
        min_violation=jnp.where(iteration_ended & violation_decreased, kkt.violation, outer.min_violation),
    )
    stalled = (outer.stall_count > _MAX_STALL_ITERATIONS) & (options.tol > 0)

    infeasible = (error.is_far_from_feasible & inner_finished) | (error.is_infeasible_if_stalled & stalled)
    run_status = set_status(
        run._replace(status=jnp.where(inner_finished | diverged, Status.RUNNING.value, run.status)),
        (evaluation.has_invalid_set, Status.INFEASIBLE),
        (converged, Status.CONVERGED),
        (infeasible, Status.INFEASIBLE),
        (residuals.has_unbounded_ray & exceeded_norm_limit, Status.UNBOUNDED),
        (stalled, Status.STALLED),
    ).status
    return OuterIterationStatus(
        run_status=run_status,
        outer=outer,
        has_inner_stopped=~is_inner_running | exceeded_norm_limit,
        kkt_met=kkt_met,
        starts_next_iteration=iteration_ended & (run_status == Status.RUNNING),
        error=total_error,
        tolerance_factor=jnp.where(total_error > 1, jnp.minimum(jnp.max(residuals.per_row) / tol / total_error, 1), 1),
        diverged=diverged,
        penalty_too_large=penalty_too_large & error.is_feasible,
    )
