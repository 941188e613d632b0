"""`AugmentedLagrangian`: the method of multipliers, for min f(x) + h(c(x)).

Each outer iteration has the inner solver minimise, to the tolerance `inner_tol`,

    f(x) + min over s of [h(s) + y·(c(x) − s) + Σ ρᵢ·(cᵢ(x) − sᵢ)² / 2]

and then updates

    y  ← y + ρ∘(c(x) − s)
    ρᵢ ← max(10·ρᵢ, its reference value from `scales`), in each row whose residual has not fallen tenfold
    inner_tol ← max(min(inner_tol, 0.01·tol·error), tol), with the error of `kkt_error`

Outer iteration 0 takes no steps, and only initialises ρ. `outer_termination` decides when an outer iteration ends, and
when the run does.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._problem.constraints import ConstraintSystem, DualEstimate
from jaxgd._results.result import Status
from jaxgd._solvers.checkpoint.entries import CONSTRAINT_SECTION, Checkpoint, Entries, make_entries
from jaxgd._solvers.constrained import scales
from jaxgd._solvers.constrained.kkt import ConstrainedMetrics, KKTEvaluation, KKTState, evaluate_kkt_point, guess_duals
from jaxgd._solvers.constrained.kkt_residuals import KKTResiduals, compute_residuals
from jaxgd._solvers.constrained.outer_termination import OuterIterationStatus, OuterState, check_outer_iteration
from jaxgd._solvers.descent.solver import RestartableSolver
from jaxgd._solvers.protocol import Solution, Solver, Stage, Task
from jaxgd._solvers.state import RunState
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree

_BEST_SECTION = f"{CONSTRAINT_SECTION}.best"
_REQUIRED_REDUCTION = 0.1  # of a row's residual, in one outer iteration
_PENALTY_GROWTH = 10
# At eps to this power times its reference penalty parameter, a row's multiplier has lost half its digits.
_MAX_PENALTY_EXPONENT = -0.5
# Near the solution a large penalty parameter costs Newton's method nothing, and reduces the violation in proportion.
_WARM_START_PENALTY_FACTOR = 30
_INNER_TOL_FACTOR = 0.01  # of the KKT error that the last outer iteration left
_NORM_LIMIT_FACTOR = 100  # times ‖x‖₁ at the last KKT test


class AugmentedLagrangianState(NamedTuple):
    kkt: KKTState
    outer: OuterState
    best: KKTState  # at the end of the outer iteration with the least KKT error, whose x is `previous_x`
    inner: Tree


class AugmentedLagrangian(Solver):
    def __init__(self, inner: RestartableSolver) -> None:
        self.inner = inner

    def __repr__(self) -> str:
        return f"AugmentedLagrangian({self.inner!r})"

    def list_stages(self) -> list[Stage]:
        return self.inner.list_stages()

    def init(self, task: Task, run: RunState) -> AugmentedLagrangianState:
        kkt = KKTState.create_initial(task, run.x)
        outer = OuterState.create_initial(kkt.multiplier_estimate)
        return AugmentedLagrangianState(kkt=kkt, outer=outer, best=kkt, inner=self.inner.init(task, run))

    def warm_start(self, state: AugmentedLagrangianState, kkt: KKTState, condition: Array) -> AugmentedLagrangianState:
        """Takes over another solver's multipliers and lower bound before the first step, if `condition` holds."""
        return state._replace(kkt=tree.where(condition, kkt, state.kkt))

    def can_advance(self, run: RunState, state: AugmentedLagrangianState, step_limit: ArrayLike) -> ArrayLike:
        needs_init = (run.status == Status.RUNNING.value) & (state.outer.iteration == 0)
        return needs_init | self.inner.can_advance(run, state.inner, step_limit)

    def advance(
        self, task: Task, run: RunState, state: AugmentedLagrangianState, step_limit: ArrayLike
    ) -> tuple[RunState, AugmentedLagrangianState]:
        problem = task.problem
        kkt, outer, best, inner_state = state
        is_initial = outer.iteration == 0
        subtask = _make_subtask(task, kkt, outer)
        run, inner_state = self.inner.advance(subtask, run, inner_state, jnp.where(is_initial, 0, step_limit))

        def estimate_duals(outputs: Array, violations: Array) -> DualEstimate:
            first_order_update = subtask.problem.objective.estimate_duals(outputs)
            return tree.where(is_initial, guess_duals(kkt, outputs, violations), first_order_update)

        x = run.incumbent.x
        tol = task.options.get_effective_tol(x)
        evaluation = evaluate_kkt_point(problem, x, run.initial_iterate, kkt, estimate_duals)
        untested_kkt = kkt.record_point(evaluation)
        kkt, reference_penalty = _update_estimates(task, untested_kkt, evaluation, run.x0, is_initial)
        residuals = compute_residuals(problem, evaluation, kkt, tol)
        measured_penalty = scales.measure_reference_penalty(problem, evaluation, kkt.typical_change)
        is_measured = ~is_initial & (measured_penalty < jnp.inf)
        reference_penalty = jnp.where(is_measured, measured_penalty, reference_penalty)
        max_penalty = _compute_max_penalty(evaluation, reference_penalty, tol)
        status = check_outer_iteration(run, kkt, outer, evaluation, residuals, task.options, max_penalty)
        best = tree.where(status.outer.min_error < outer.min_error, kkt._replace(previous_x=x), best)

        tested = status.outer._replace(initial_value=jnp.where(is_initial, evaluation.value, outer.initial_value))
        updated = _start_next_iteration(
            problem.constraint_system, kkt, tested, evaluation, residuals, status, reference_penalty, max_penalty, tol
        )
        # A retry moves x back, so after the last step it would leave a result whose value belongs to another point.
        is_out_of_steps = run.steps >= task.end_step
        starts_next_iteration = status.starts_next_iteration & ~(status.diverged & is_out_of_steps)
        kkt, tested = tree.where(starts_next_iteration, updated, (kkt, tested))

        # Unless the inner solver has stopped, only a chunk has ended, which must change nothing.
        has_stopped = is_initial | status.has_inner_stopped
        is_due = has_stopped | is_out_of_steps
        restarts = is_due & starts_next_iteration
        run = run.restart_at(kkt.previous_x, restarts)._replace(
            status=jnp.where(is_due, status.run_status, run.status),
            tolerance_met=jnp.where(is_due, status.kkt_met, run.tolerance_met),
        )
        # The limit also grows after a retry, since the solution may be that far away.
        expected_norm = scales.replace_invalid_scale(kkt.expected_distance) * x.size**0.5
        x_norm_limit = _NORM_LIMIT_FACTOR * jnp.maximum(jnp.sum(abs(x)), expected_norm)
        tested = tested._replace(x_norm_limit=jnp.where(has_stopped, x_norm_limit, outer.x_norm_limit))
        kkt, outer = tree.where(is_due, (kkt, tested), (untested_kkt, outer))
        run, kkt, has_restored = _restore_best_if_stalled(run, kkt, best)
        inner_state = self.inner.restart(inner_state, restarts | has_restored)
        return run, AugmentedLagrangianState(kkt=kkt, outer=outer, best=best, inner=inner_state)

    def get_result(self, run: RunState, state: AugmentedLagrangianState) -> Solution:
        return state.kkt.make_solution(run)

    def specialize(self, state: AugmentedLagrangianState) -> Self:
        return self._replace(inner=self.inner.specialize(state.inner))

    def allocate(self, x: Array, state: AugmentedLagrangianState) -> AugmentedLagrangianState:
        return state._replace(inner=self.inner.allocate(x, state.inner))

    def save(self, state: AugmentedLagrangianState) -> Entries:
        entries = state.kkt.save() | make_entries(CONSTRAINT_SECTION, state.outer)
        return entries | make_entries(_BEST_SECTION, state.best) | self.inner.save(state.inner)

    def load(
        self, checkpoint: Checkpoint, x: Array, initial_state: AugmentedLagrangianState
    ) -> AugmentedLagrangianState:
        return AugmentedLagrangianState(
            kkt=checkpoint.read_if_exact(CONSTRAINT_SECTION, initial_state.kkt),
            outer=checkpoint.read_if_exact(CONSTRAINT_SECTION, initial_state.outer),
            best=checkpoint.read_if_exact(_BEST_SECTION, initial_state.best),
            inner=self.inner.load(checkpoint, x, initial_state.inner),
        )


def _make_subtask(task: Task, kkt: KKTState, outer: OuterState) -> Task:
    """Returns the minimisation of the augmented Lagrangian, as a task without general constraints."""
    options = task.options._replace(
        tol=outer.inner_tol,
        max_gap=None,
        stops_by_tolerance=True,
        min_total_decrease=outer.objective_scale,
        x_norm_limit=outer.x_norm_limit,
    )
    return task._replace(
        problem=task.problem.make_augmented_problem(outer.multipliers, kkt.penalty_parameters),
        assumptions=task.assumptions._replace(radius=None),  # the subproblem's optimum may lie beyond it
        options=options,
        compute_metrics=ConstrainedMetrics(task.problem, kkt.lower_bound),
    )


def _restore_best_if_stalled(run: RunState, kkt: KKTState, best: KKTState) -> tuple[RunState, KKTState, Array]:
    """Near the limit of the dtype the penalty parameters cycle, and the last iterate may be far from the best."""
    restores = (run.status == Status.STALLED) & jnp.isfinite(best.value)
    kkt = tree.where(restores, best._replace(lower_bound=kkt.lower_bound), kkt)
    return run.restart_at(best.previous_x, restores), kkt, restores


def _update_estimates(
    task: Task, kkt: KKTState, evaluation: KKTEvaluation, x0: Array, is_initial: Array
) -> tuple[KKTState, Array]:
    """Updates the scales and the lower bound, and returns the reference penalty parameters too."""
    initial_distance = scales.estimate_initial_distance(evaluation)
    distance = jnp.where(is_initial, initial_distance, evaluation.length_scale)
    reference_penalty, typical_change = scales.compute_reference_penalty(task.problem, evaluation, distance)
    # The initial multipliers are a guess, which certifies nothing.
    kkt = tree.where(
        is_initial, kkt._replace(expected_distance=initial_distance), kkt.update_estimates(task, evaluation, x0)
    )
    return kkt._replace(typical_change=typical_change), reference_penalty


def _compute_max_penalty(evaluation: KKTEvaluation, reference_penalty: Array, tol: Array) -> Array:
    """Returns the largest penalty parameters at which the outputs' rounding error adds little to the objective."""
    eps = tree.get_eps(reference_penalty)
    row_count = reference_penalty.size
    limit = _PENALTY_GROWTH * tol * abs(evaluation.value) / (eps * evaluation.row_scales) ** 2 / row_count
    return jnp.clip(limit, reference_penalty * _PENALTY_GROWTH, reference_penalty * eps**_MAX_PENALTY_EXPONENT)


def _start_next_iteration(
    constraints: ConstraintSystem,
    kkt: KKTState,
    outer: OuterState,
    evaluation: KKTEvaluation,
    residuals: KKTResiduals,
    status: OuterIterationStatus,
    reference_penalty: Array,
    max_penalty: Array,
    tol: Array,
) -> tuple[KKTState, OuterState]:
    """Returns the state at the start of the next subproblem, or of this one again if it has diverged."""
    is_initial = outer.iteration == 0
    penalty_parameters = _update_penalty_parameters(
        constraints,
        kkt.penalty_parameters,
        outer,
        residuals,
        status,
        reference_penalty=reference_penalty,
        max_penalty=max_penalty,
        tol=tol,
    )
    # Without multipliers, a feasible start has a KKT error of 0 however far it is from the solution.
    is_cold_start = is_initial & ~jnp.any(kkt.multiplier_estimate)
    initial_penalty = reference_penalty * jnp.where(is_cold_start, 1, _WARM_START_PENALTY_FACTOR)
    inner_tol = jnp.maximum(jnp.fmin(outer.inner_tol, _INNER_TOL_FACTOR * tol * status.error), tol)
    multiplier_scale = tree.dot(abs(kkt.multiplier_estimate), evaluation.offset_free_scales)
    updated = (
        kkt._replace(
            penalty_parameters=jnp.where(is_initial, initial_penalty, penalty_parameters),
            previous_x=evaluation.point.x,
        ),
        outer._replace(
            multipliers=_update_multipliers(kkt, evaluation, status),
            previous_residual=residuals.per_row,
            objective_scale=jnp.nan_to_num(abs(kkt.value - outer.initial_value) + multiplier_scale, posinf=0),
            inner_tol=jnp.where(is_cold_start, outer.inner_tol, inner_tol),
        ),
    )
    retried = (
        kkt._replace(penalty_parameters=kkt.penalty_parameters * _PENALTY_GROWTH),
        # The multipliers of a warm start may be the cause.
        outer._replace(multipliers=jnp.zeros_like(outer.multipliers), retry_count=outer.retry_count + 1),
    )
    next_kkt, next_outer = tree.where(status.diverged, retried, updated)
    # A warm start counts as the result of iteration 1, so its residuals are the first that the next must reduce.
    return next_kkt, next_outer._replace(iteration=outer.iteration + 1 + (is_initial & ~is_cold_start))


def _update_multipliers(kkt: KKTState, evaluation: KKTEvaluation, status: OuterIterationStatus) -> Array:
    """Returns the first-order update. If `status.penalty_too_large`, entries within its rounding error become 0."""
    rounding_error = tree.get_eps(kkt.value) * kkt.penalty_parameters * evaluation.row_scales
    is_rounding_error = status.penalty_too_large & (abs(kkt.multiplier_estimate) < rounding_error)
    return jnp.where(is_rounding_error, 0, kkt.multiplier_estimate)


def _update_penalty_parameters(
    constraints: ConstraintSystem,
    penalty_parameters: Array,
    outer: OuterState,
    residuals: KKTResiduals,
    status: OuterIterationStatus,
    *,
    reference_penalty: Array,
    max_penalty: Array,
    tol: Array,
) -> Array:
    """Returns the penalty parameter of each row for the next outer iteration.

    A row's parameter is multiplied by _PENALTY_GROWTH, and raised to `reference_penalty`, unless its residual is
    rounding error or fell to _REQUIRED_REDUCTION times the previous one, or times the target
    tol·`status.tolerance_factor`. If `status.penalty_too_large`, each is instead capped at
    `max_penalty / _PENALTY_GROWTH`, to limit rounding error.
    """
    insufficient_reduction = (
        (residuals.per_row > _REQUIRED_REDUCTION * outer.previous_residual)
        & (outer.iteration > 1)
        & (residuals.per_row > _REQUIRED_REDUCTION * tol * status.tolerance_factor)
        & (residuals.per_row > tree.get_eps(tol))
    )
    # After a short displacement, as from a warm start, the reference overstates what the row needs.
    raised = jnp.maximum(_PENALTY_GROWTH * penalty_parameters, reference_penalty * residuals.offset_free_fractions)
    increased = constraints.pool_blocks(jnp.where(insufficient_reduction, raised, penalty_parameters))
    capped = jnp.minimum(penalty_parameters, max_penalty / _PENALTY_GROWTH)
    return jnp.where(status.penalty_too_large, capped, increased)
