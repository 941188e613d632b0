"""`PDHG`: the solver around the restarted primal-dual hybrid gradient iteration of `pdhg_iteration`.

The KKT test costs about twenty steps, so its interval grows with the run. In the notation of `kkt_error`, the first
case that holds ends the run:

    NOT_CONVEX  convex=True, and the quadratic objective has negative curvature
    INFEASIBLE  a constraint's set has invalid parameters
    CONVERGED   with `max_gap`, see `kkt_error`. Without it, tol > 0 and one of:
                1. error ≤ 1, stationarity ≤ tol, remaining decrease ≤ 10·tol·s, and no negative curvature
                2. x is feasible, |F − lower_bound| ≤ tol·s and duality_gap ≤ tol·s
    INFEASIBLE  x is far from feasible
    UNBOUNDED   the last displacement extends to a feasible ray along which the objective decreases
    NOT_FINITE  F or the violation is not finite
    STALLED     the iteration has stagnated, found negative curvature, or reached its own `max_steps_before_fallback`
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxgd._backend import batching, control_flow
from jaxgd._backend.scalar_packing import PackedTree, allocate_zeros
from jaxgd._problem.problem import ULP_FACTOR, Point
from jaxgd._results.result import Status
from jaxgd._solvers.checkpoint.entries import (
    CONSTRAINT_SECTION,
    NEEDS_INIT_KEY,
    STAGE_INDEX_KEY,
    TERMINATION_SECTION,
    Checkpoint,
    Entries,
    has_section,
    make_entries,
)
from jaxgd._solvers.constrained import scales
from jaxgd._solvers.constrained.kkt import ConstrainedMetrics, KKTEvaluation, KKTState, evaluate_kkt_point, guess_duals
from jaxgd._solvers.constrained.kkt_error import compute_kkt_error
from jaxgd._solvers.constrained.kkt_residuals import KKTResiduals, compute_residuals
from jaxgd._solvers.constrained.pdhg_iteration import RESTART_CHECK_INTERVAL, PDHGState, RestartedPDHG
from jaxgd._solvers.descent.tolerances import SAFETY_FACTOR
from jaxgd._solvers.history import record_step
from jaxgd._solvers.protocol import Solution, Solver, Stage, Task
from jaxgd._solvers.state import RunState
from jaxgd._solvers.status import set_status
from jaxgd._utils import tree

_STAGE_NAME = "primal_dual"
_SECTION = f"{_STAGE_NAME}.v1"
_LAST_TEST_KEY = "idle"  # in the termination section
_STAGNATION_ULPS = 32  # about twice the largest relative violation that rounding leaves among thousands of rows
_OVERRUN_DIVISOR = 16  # the run goes past convergence by at most its step count over this


class PDHGProgress(NamedTuple):
    iteration: PDHGState
    steps: Array


class PDHGSolverState(NamedTuple):
    kkt: KKTState
    is_initialized: Array
    last_test: Array  # the count of restart checks at the last KKT test
    packed_progress: PackedTree | None

    @property
    def progress(self) -> PDHGProgress:
        assert self.packed_progress is not None, "allocate has not been called"
        return self.packed_progress.unpack()


class PDHG(Solver):
    """With `has_fallback`, stagnation sets STALLED even if tol=0, and is no evidence of infeasibility."""

    static = ("cost", "max_steps_before_fallback", "has_fallback")
    default_max_steps = 100_000  # a step achieves, and costs, far less than a step of another solver

    def __init__(
        self,
        iteration: RestartedPDHG,
        cost: int,
        max_steps_before_fallback: int | None = None,
        has_fallback: bool = False,
    ) -> None:
        self.iteration = iteration
        self.cost = cost
        self.max_steps_before_fallback = max_steps_before_fallback
        self.has_fallback = has_fallback

    def __repr__(self) -> str:
        return "PDHG()"

    def list_stages(self) -> list[Stage]:
        return [Stage(name=_STAGE_NAME, cost=self.cost, method=None)]

    def init(self, task: Task, run: RunState) -> PDHGSolverState:
        kkt = KKTState.create_initial(task, run.x)
        return PDHGSolverState(kkt=kkt, is_initialized=jnp.array(False), last_test=jnp.int32(0), packed_progress=None)

    def allocate(self, x: Array, state: PDHGSolverState) -> PDHGSolverState:
        if state.packed_progress is not None:
            return state
        return state._replace(packed_progress=allocate_zeros(_create_progress, self.iteration, x))

    def advance(
        self, task: Task, run: RunState, state: PDHGSolverState, step_limit: ArrayLike
    ) -> tuple[RunState, PDHGSolverState]:
        task = task._replace(options=task.options._replace(tol=task.options.pdhg_tol))
        is_active = self.can_advance(run, state, step_limit)
        inputs = (self, task, step_limit, is_active)
        carry = PackedTree((run, state, jnp.array(False)))
        if task.options.progress:  # one progress bar follows the whole batch, so the batch is not split
            carry = _run_loop(inputs, carry)
        else:
            carry = batching.map_active_elements(is_active, _run_loop, inputs, carry, rarely_active=False)
        run, state, has_stopped = carry.unpack()

        tested_run, tested_kkt, untested_kkt = self._test_kkt_conditions(task, run, state, has_stopped)
        is_due = has_stopped | (run.steps >= task.end_step)  # the end of a chunk must change nothing
        run = run._replace(
            status=jnp.where(is_due, tested_run.status, run.status),
            tolerance_met=jnp.where(is_due, tested_run.tolerance_met, run.tolerance_met),
        )
        return run, state._replace(kkt=tree.where(is_due, tested_kkt, untested_kkt))

    def initialize(self, task: Task, run: RunState, state: PDHGSolverState) -> tuple[RunState, PDHGSolverState]:
        """Estimates the scales of the problem and the step sizes, at `run.x` and the initial multipliers."""
        multipliers = state.kkt.multiplier_estimate
        estimate_duals = functools.partial(guess_duals, state.kkt)
        evaluation = evaluate_kkt_point(task.problem, run.x, run.initial_iterate, state.kkt, estimate_duals)
        distance = scales.estimate_initial_distance(evaluation)
        penalty_parameters, typical_change = scales.compute_reference_penalty(task.problem, evaluation, distance)
        kkt = state.kkt.record_point(evaluation)._replace(
            penalty_parameters=penalty_parameters, expected_distance=distance, typical_change=typical_change
        )
        progress = PDHGProgress(self.iteration.initialize_at(task.problem, run.x, multipliers), steps=jnp.int32(0))
        run = set_status(run, (evaluation.has_invalid_set, Status.INFEASIBLE))
        return run, state._replace(kkt=kkt, is_initialized=jnp.array(True), packed_progress=PackedTree(progress))

    def take_steps(self, task: Task, run: RunState, state: PDHGSolverState) -> tuple[RunState, PDHGSolverState, Array]:
        """Steps up to the next restart check or history entry, and returns whether a KKT test is due."""
        iteration, steps = state.progress
        step_count = jnp.minimum(RESTART_CHECK_INTERVAL - steps % RESTART_CHECK_INTERVAL, task.end_step - run.steps)
        history_interval = task.options.history_interval
        if history_interval:
            step_count = jnp.minimum(step_count, history_interval - (run.steps - task.start_step) % history_interval)
        iteration = self.iteration.run_steps(iteration, task.problem, steps, step_count)
        progress = PDHGProgress(iteration=iteration, steps=steps + step_count)
        x = iteration.estimate.x
        run = run._replace(
            x=x,
            incumbent=Point.create_unevaluated(x),
            steps=run.steps + step_count,
            evaluations=run.evaluations + step_count,
        )

        check_count = progress.steps // RESTART_CHECK_INTERVAL
        is_at_check = progress.steps % RESTART_CHECK_INTERVAL == 0
        is_interval_elapsed = (check_count - state.last_test) * _OVERRUN_DIVISOR >= check_count
        is_test_due = self._has_stalled(progress) | (is_at_check & is_interval_elapsed)
        is_nonconvex = task.assumptions.convex and iteration.scaling.has_negative_curvature
        run = set_status(run, (is_nonconvex, Status.NOT_CONVEX))
        metrics = ConstrainedMetrics(task.problem, state.kkt.lower_bound)
        run = record_step(task._replace(compute_metrics=metrics), run, x, run.incumbent.value, is_test_due)
        last_test = jnp.where(is_test_due, check_count, state.last_test)
        return run, state._replace(last_test=last_test, packed_progress=PackedTree(progress)), is_test_due

    def _has_stalled(self, progress: PDHGProgress) -> Array:
        limit = self.max_steps_before_fallback
        reached_limit = limit is not None and progress.steps >= limit
        is_too_slow = (progress.steps % RESTART_CHECK_INTERVAL == 0) & (progress.iteration.stagnated | reached_limit)
        return is_too_slow | progress.iteration.scaling.has_negative_curvature

    def _test_kkt_conditions(
        self, task: Task, run: RunState, state: PDHGSolverState, has_stopped: Array
    ) -> tuple[RunState, KKTState, KKTState]:
        """Returns the run with its status, the new KKT state, and one in which only what is reported is new."""
        problem = task.problem
        options = task.options
        progress = state.progress
        iteration = progress.iteration
        x = run.incumbent.x
        tol = options.get_effective_tol(x)
        evaluation = evaluate_kkt_point(problem, x, run.initial_iterate, state.kkt, lambda *_: iteration.estimate.dual)
        untested_kkt = tree.where(progress.steps > 0, state.kkt.record_point(evaluation), state.kkt)
        kkt = untested_kkt.update_estimates(task, evaluation, run.x0)
        residuals = compute_residuals(problem, evaluation, kkt, tol)
        residuals = tree.where(iteration.stagnated, _allow_stagnation_error(residuals, evaluation, tol), residuals)
        error = compute_kkt_error(kkt, residuals, options, tol, row_tolerances=tol)

        # The remaining decrease costs a linear solve, so it is estimated only once the other residuals are small.
        stationarity = self.iteration.compute_stationarity_error(iteration, problem, run.initial_iterate, tol)
        remaining_decrease = control_flow.cond_any(
            jnp.maximum(stationarity, jnp.max(residuals.relative_violations)) <= tol,
            lambda _: self.iteration.estimate_remaining_decrease(iteration, problem),
            jnp.zeros((), x.dtype),
        )
        # A linear cost turns an offset in x into one in F, which may add only its rounding error.
        offset_free_tolerance = (
            tol * evaluation.lagrangian_change + ULP_FACTOR * tree.get_eps(x) * error.objective_scale
        )
        value_tolerance = jnp.minimum(tol * error.objective_scale, offset_free_tolerance)
        is_stationary = (stationarity <= tol) & (remaining_decrease <= SAFETY_FACTOR * value_tolerance)
        kkt_met = (error.total <= 1) & is_stationary & ~iteration.scaling.has_negative_curvature
        certified = error.is_feasible & (jnp.maximum(abs(kkt.gap), residuals.duality_gap) <= value_tolerance)
        converged = (kkt_met | certified) & (options.tol > 0) if options.max_gap is None else error.meets_max_gap

        stalled = has_stopped & self._has_stalled(progress) & (self.has_fallback | (options.tol > 0))
        stalled_infeasible = not self.has_fallback and stalled & error.is_infeasible_if_stalled
        run = set_status(
            run._replace(tolerance_met=kkt_met),
            (evaluation.has_invalid_set, Status.INFEASIBLE),
            (converged, Status.CONVERGED),
            (error.is_far_from_feasible | stalled_infeasible, Status.INFEASIBLE),
            (residuals.has_unbounded_ray, Status.UNBOUNDED),
            (~jnp.isfinite(kkt.value + kkt.violation), Status.NOT_FINITE),
            (stalled, Status.STALLED),
        )
        return run, kkt._replace(previous_x=x), untested_kkt

    def get_result(self, run: RunState, state: PDHGSolverState) -> Solution:
        return state.kkt.make_solution(run)

    def save(self, state: PDHGSolverState) -> Entries:
        return (
            state.kkt.save()
            | make_entries(_SECTION, state.progress)
            | make_entries(TERMINATION_SECTION, {_LAST_TEST_KEY: state.last_test})
            | {STAGE_INDEX_KEY: np.int32(0), NEEDS_INIT_KEY: ~state.is_initialized}
        )

    def load(self, checkpoint: Checkpoint, x: Array, initial_state: PDHGSolverState) -> PDHGSolverState:
        if not has_section(checkpoint.entries, _SECTION):
            return initial_state
        template = _create_progress(self.iteration, x).unpack()
        termination = checkpoint.read_if_exact(TERMINATION_SECTION, {_LAST_TEST_KEY: initial_state.last_test})
        return PDHGSolverState(
            kkt=checkpoint.read_if_exact(CONSTRAINT_SECTION, initial_state.kkt),
            is_initialized=~checkpoint.needs_init,
            last_test=termination[_LAST_TEST_KEY],
            packed_progress=PackedTree(checkpoint.read_required(_SECTION, template)),
        )


def _allow_stagnation_error(residuals: KKTResiduals, evaluation: KKTEvaluation, tol: Array) -> KKTResiduals:
    """Widens the rows' tolerances to PDHG's own rounding error, which after a warm start exceeds tol·displacement.

    A row whose terms cancel, as an offset in x makes them, gets at most tol times its bound plus 1.
    """
    bound_fractions = (abs(evaluation.duals.slacks) + 1) / evaluation.row_scales
    fractions = jnp.minimum(bound_fractions, _STAGNATION_ULPS * tree.get_eps(bound_fractions) / tol)
    return residuals._replace(offset_free_fractions=jnp.maximum(residuals.offset_free_fractions, fractions))


@jax.jit
def _create_progress(iteration: RestartedPDHG, x: Array) -> PackedTree:
    return PackedTree(PDHGProgress(iteration=iteration.init(x), steps=jnp.int32(0)))


def _run_loop(inputs: tuple[PDHG, Task, ArrayLike, Array], carry: PackedTree) -> PackedTree:
    """The carry holds the run, the solver's state, and whether a KKT test is due."""
    solver, task, step_limit, is_active = inputs

    def initialize(carry: PackedTree) -> PackedTree:
        run, state, is_test_due = carry.unpack()
        return PackedTree((*solver.initialize(task, run, state), is_test_due))

    def cond_fun(carry: PackedTree) -> Array:
        run, state, is_test_due = carry.unpack()
        return solver.can_advance(run, state, step_limit) & ~is_test_due

    def body_fun(carry: PackedTree) -> PackedTree:
        run, state, _ = carry.unpack()
        return PackedTree(solver.take_steps(task, run, state))

    _, state, _ = carry.unpack()
    carry = control_flow.cond_any(is_active & ~state.is_initialized, initialize, carry)
    return control_flow.while_loop(cond_fun, body_fun, carry)
