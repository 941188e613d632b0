"""`InteriorPoint`: the solver around the dense iteration, which it runs in float64 on the extracted program.

The statuses are:

    CONVERGED   the point is optimal by `termination`, and meets `max_gap` and `max_violation` if they are given
    INFEASIBLE  a set has invalid parameters, or a step is a Farkas certificate
    UNBOUNDED   a step is a ray along which the objective decreases, and a feasible point has been found
    NOT_FINITE  the matrices or the start are not finite
    NOT_CONVEX  P is indefinite
    STALLED     every attempt has reached its step limit, or the optimal point misses `max_gap` or `max_violation`
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxgd._backend import batching
from jaxgd._backend.double_precision import call_with_float64
from jaxgd._backend.platform import is_cpu_backend
from jaxgd._backend.scalar_packing import allocate_zeros
from jaxgd._certificate.minorant import Assumptions
from jaxgd._problem.constraints import DualEstimate
from jaxgd._problem.problem import ULP_FACTOR, Problem
from jaxgd._results.result import Result, Status
from jaxgd._solvers.certification import tighten_gap
from jaxgd._solvers.checkpoint.entries import (
    CONSTRAINT_SECTION,
    NEEDS_INIT_KEY,
    STAGE_INDEX_KEY,
    Checkpoint,
    Entries,
    make_entries,
)
from jaxgd._solvers.constrained.kkt import ConstrainedMetrics, KKTState, evaluate_kkt_point
from jaxgd._solvers.history import record_step
from jaxgd._solvers.interior_point import dense_run, lifting
from jaxgd._solvers.interior_point.dense_run import Inputs, Outputs
from jaxgd._solvers.interior_point.iterate import PackedIterate
from jaxgd._solvers.interior_point.lifting import Dimensions
from jaxgd._solvers.interior_point.program import replace_zero, sum_sides
from jaxgd._solvers.protocol import Solution, Solver, Stage, Task
from jaxgd._solvers.state import RunState
from jaxgd._solvers.status import select_first
from jaxgd._utils import tree

STAGE_NAME = "interior_point"
SECTION = f"{STAGE_NAME}.v1"
DERIVATIVE_KEY = "outputs"  # of the Outputs, which the derivative rule reads, and removes from the stored state


class InteriorPointState(NamedTuple):
    kkt: KKTState | None  # with general constraints. Only `finish` fills it in, so a fallback gets the initial one
    outputs: Outputs | None


class InteriorPoint(Solver):
    """With `has_fallback`, an indefinite P sets STALLED, and a run that stalls returns to its start."""

    static = ("dimensions", "has_fallback", "linearizes")

    def __init__(self, dimensions: Dimensions, smoothing: ArrayLike | None = None, has_fallback: bool = False) -> None:
        self.dimensions = dimensions
        self.smoothing = smoothing
        self.has_fallback = has_fallback
        self.linearizes = False

    def __repr__(self) -> str:
        return "InteriorPoint()"

    def list_stages(self) -> list[Stage]:
        return [Stage(name=STAGE_NAME, cost=self.dimensions.factorization_cost, method=None)]

    def init(self, task: Task, run: RunState) -> InteriorPointState:
        has_constraints = task.problem.constraint_system is not None
        return InteriorPointState(kkt=KKTState.create_initial(task, run.x) if has_constraints else None, outputs=None)

    def allocate(self, x: Array, state: InteriorPointState) -> InteriorPointState:
        if state.outputs is not None:
            return state
        return state._replace(outputs=allocate_zeros(_create_outputs, self._replace(smoothing=None), x))

    def advance(
        self, task: Task, run: RunState, state: InteriorPointState, step_limit: ArrayLike
    ) -> tuple[RunState, InteriorPointState]:
        problem = task.problem
        options = task.options
        assert state.outputs is not None, "allocate has not been called"
        row_multipliers = None
        if options.initial_multipliers is not None:
            row_multipliers = lifting.estimate_row_multipliers(problem, self.dimensions, options.initial_multipliers)
        is_active = jnp.asarray(self.can_advance(run, state, step_limit))
        records_steps = options.history_interval or options.progress  # by user code, which cannot run in float64
        inputs = Inputs(
            extract=lifting.make_extractor(problem, self.dimensions),
            start=run.x,  # which this solver never changes
            row_multipliers=row_multipliers,
            smoothing=None if self.smoothing is None else jnp.asarray(self.smoothing),
            max_steps=jnp.where(is_active, 1 if records_steps else step_limit - run.steps, 0),
        )
        run_steps = functools.partial(dense_run.run_steps, self.dimensions, task.assumptions.convex)
        # On a CPU, the matrices of a smaller group stay in cache.
        outputs = batching.map_active_elements(
            is_active,
            functools.partial(call_with_float64, run_steps),
            inputs,
            state.outputs,
            rarely_active=is_cpu_backend(),
        )
        step_count = outputs.steps - state.outputs.steps
        has_failed = (outputs.status == Status.STALLED) | (outputs.status == Status.NOT_CONVEX)
        falls_back = self.has_fallback and has_failed
        has_no_iterate = (outputs.status == Status.NOT_FINITE) | (outputs.status == Status.NOT_CONVEX)
        x = jnp.where(has_no_iterate | falls_back, run.x, outputs.v[: run.x.size])
        run = run._replace(
            steps=run.steps + step_count,
            evaluations=run.evaluations + step_count,
            incumbent=run.incumbent._replace(x=x),
            status=jnp.where(falls_back, Status.STALLED.value, outputs.status),
        )
        state = InteriorPointState(kkt=self.init(task, run).kkt, outputs=outputs)
        if records_steps:
            evaluated, evaluated_state = self.finish(task, run, state)
            kkt = evaluated_state.kkt
            task = task._replace(compute_metrics=None if kkt is None else ConstrainedMetrics(problem, kkt.lower_bound))
            evaluated = record_step(
                task, evaluated, evaluated.incumbent.x, evaluated.incumbent.value, outputs.status > 0
            )
            run = run._replace(history=evaluated.history)
        return run, state

    def finish(self, task: Task, run: RunState, state: InteriorPointState) -> tuple[RunState, InteriorPointState]:
        assert state.outputs is not None, "allocate has not been called"
        options = task.options
        is_optimal = run.status == Status.CONVERGED
        x = _ensure_membership(task.problem, run.incumbent.x, is_optimal)
        run, kkt = _evaluate_point(task, run, state.kkt, x, state.outputs)
        meets_targets = jnp.array(True)
        if options.max_gap is not None:
            meets_targets &= (run.gap if kkt is None else kkt.gap) <= options.max_gap
        if options.max_violation is not None and kkt is not None:
            meets_targets &= kkt.violation <= options.max_violation
        status = select_first(
            (is_optimal & ~jnp.isfinite(run.incumbent.value), Status.NOT_FINITE),
            (is_optimal & ~meets_targets, Status.STALLED),
            default=run.status,
        )
        return run._replace(status=status, tolerance_met=is_optimal), state._replace(kkt=kkt)

    def needs_fallback(self, assumptions: Assumptions) -> bool:
        return not (assumptions.convex or self.dimensions.is_linear)

    def prepare_differentiation(self) -> Self:
        return self._replace(linearizes=True)

    def validate_result(self, result: Result) -> None:
        if not tree.is_traced(result.status) and result.status == Status.NOT_CONVEX:
            raise ValueError("interior_point requires a convex objective, but its Hessian is indefinite. Omit method=.")

    def get_result(self, run: RunState, state: InteriorPointState) -> Solution:
        return Solution(run) if state.kkt is None else state.kkt.make_solution(run)

    def save(self, state: InteriorPointState) -> Entries:
        assert state.outputs is not None, "allocate has not been called"
        return (
            ({} if state.kkt is None else state.kkt.save())
            | make_entries(SECTION, state.outputs.iterate._asdict())
            | ({DERIVATIVE_KEY: state.outputs} if self.linearizes else {})
            | {STAGE_INDEX_KEY: np.int32(0), NEEDS_INIT_KEY: state.outputs.steps == 0}
        )

    def load(self, checkpoint: Checkpoint, x: Array, initial_state: InteriorPointState) -> InteriorPointState:
        outputs = _create_outputs(self, x)
        if jnp.shape(checkpoint.entries.get(f"{SECTION}.vectors", 0)) != outputs.iterate.vectors.shape:
            return initial_state
        iterate = PackedIterate(**checkpoint.read_if_exact(SECTION, outputs.iterate._asdict()))
        return InteriorPointState(
            kkt=checkpoint.read_if_exact(CONSTRAINT_SECTION, initial_state.kkt),
            outputs=outputs._replace(iterate=iterate),
        )


@jax.jit
def _create_outputs(solver: InteriorPoint, x: Array) -> Outputs:
    return dense_run.create_outputs(solver.dimensions, x.dtype, solver.linearizes)


def _ensure_membership(problem: Problem, x: Array, is_optimal: Array) -> Array:
    """Projects x, unless it is a solution within rounding error of the set: a projection could spoil its zeros."""
    projected = problem.geometry.project(x)
    if problem.geometry.is_entrywise:
        return projected
    is_inside = is_optimal & (tree.norm(projected - x) <= ULP_FACTOR * tree.get_eps(x) * tree.norm(x))
    return jnp.where(is_inside, x, projected)


def _evaluate_point(
    task: Task, run: RunState, kkt: KKTState | None, x: Array, outputs: Outputs
) -> tuple[RunState, KKTState | None]:
    """Makes x the incumbent, with its value, multipliers and certified gap from the user's own functions."""
    problem = task.problem
    constraints = problem.constraint_system
    if kkt is None:
        run = run._replace(incumbent=problem.evaluate(x), gap=jnp.full_like(run.gap, jnp.inf))
        return tighten_gap(task, run, target_gap=jnp.inf), None

    multipliers = lifting.compute_multipliers(problem, outputs.v, sum_sides(outputs.multipliers)[outputs.v.size :])
    # The certificate needs an exact subgradient, from a proximal step that changes the multipliers only by rounding.
    row_scales = constraints.pool_blocks(replace_zero(constraints.compute_row_norms(x, abs(x)) + abs(constraints(x))))
    penalty_parameters = replace_zero(jnp.max(abs(multipliers) * row_scales)) / row_scales / row_scales

    def estimate_duals(values: Array, _: Array) -> DualEstimate:
        return constraints.compute_dual_estimate(values + multipliers / penalty_parameters, penalty_parameters)

    evaluation = evaluate_kkt_point(problem, x, run.initial_iterate, kkt, estimate_duals)
    bounded = kkt._replace(penalty_parameters=penalty_parameters, lower_bound=jnp.full_like(run.gap, -jnp.inf))
    lower_bound = bounded.update_estimates(task, evaluation, run.x0).lower_bound
    kkt = kkt.record_point(evaluation)._replace(multiplier_estimate=multipliers, lower_bound=lower_bound)
    return run._replace(incumbent=evaluation.point), kkt
