"""Runs the compiled loop over epochs, for a dataset in device memory."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxgd._backend import control_flow, jit_cache
from jaxgd._backend.precision import use_full_precision
from jaxgd._certificate.minorant import contradicts_convexity
from jaxgd._data.batch_loss import MeanLoss
from jaxgd._data.dataset import Dataset
from jaxgd._data.sampler import BatchSampler
from jaxgd._problem.problem import Point, Problem, Secant
from jaxgd._results.result import History, Result, Status
from jaxgd._solvers import progress_callback
from jaxgd._solvers.chunking import NO_STEP_LIMIT, ChunkSizer
from jaxgd._solvers.differentiation.unrolled import scan_steps
from jaxgd._solvers.history import allocate_history, write_history_entry
from jaxgd._solvers.options import SolverOptions
from jaxgd._solvers.stochastic.constraints import Violation
from jaxgd._solvers.stochastic.minibatch import MinibatchSolver, MinibatchState
from jaxgd._utils import progress_bar, tree
from jaxgd._utils.tree import Tree

_MAX_FIRST_CHUNK_STEPS = 4096


class EpochInputs(NamedTuple):
    """The constants of one call, which ends after `options.max_steps` epochs or `step_budget` minibatch steps."""

    solver: MinibatchSolver
    dataset: Dataset
    options: SolverOptions
    step_budget: Array | int
    initial_state: MinibatchState

    @property
    def evaluates_every_epoch(self) -> bool:
        return self.options.max_gap is not None or self.options.history_interval > 0

    def make_problem(self) -> Problem:
        return _make_full_problem(self.solver, self.dataset, self.initial_state)

    def count_remaining_steps(self, state: MinibatchState) -> Array:
        return self.step_budget - (state.inner.steps - self.initial_state.inner.steps)

    def measure_violation(self, state: MinibatchState) -> Violation | None:
        constraints = self.solver.constraints
        if constraints is None:
            return None
        outputs = constraints.evaluate_on_dataset(self._round_solution(state), self.dataset)
        return constraints.measure_violation(state.inner.multiplier_state, state.solution, outputs)

    def evaluate_solution(self, state: MinibatchState) -> tuple[Point, Array]:
        """Evaluates the solution in a full pass, and returns it with its gap. Only a certificate needs the gradient."""
        x = self._round_solution(state)
        if not self.solver.can_certify:
            point = Point.create_unevaluated(x)._replace(value=self.make_problem().compute_value(x))
            return point, jnp.full((), jnp.inf, x.dtype)
        point = self.make_problem().evaluate(x)
        return point, self.solver.compute_gap(state, point, self.measure_violation(state))

    def _round_solution(self, state: MinibatchState) -> Array:
        """Rounds the solution to the dtypes in which the user receives it."""
        layout = self.solver.prox_term.layout
        return layout.flatten(layout.unflatten_and_cast(state.solution))


class EpochMetrics(NamedTuple):
    point: Point  # at the end of the last epoch
    gap: Array
    history: History | None


EpochCarry = tuple[MinibatchState, EpochMetrics]


def run_epochs(
    solver: MinibatchSolver,
    dataset: Dataset,
    sampler: BatchSampler,
    options: SolverOptions,
    step_budget: Array | int,
    x0: Tree,
    key_data: Array,
    stored_state: dict[str, Array] | None,
) -> tuple[Result, Violation | None]:
    """Runs the solver. An eager call runs in chunks, between which Python can handle a KeyboardInterrupt."""
    state, metrics = _initialize_carry(solver, dataset, options, x0, key_data, stored_state)
    inputs = EpochInputs(solver=solver, dataset=dataset, options=options, step_budget=step_budget, initial_state=state)
    if tree.is_traced((state, metrics, inputs)):
        carry, _ = _run_chunk(inputs, sampler, NO_STEP_LIMIT, (state, metrics))
        return _finalize_result(inputs, carry)

    reads_per_step = solver.loss.objective.function.cost * sampler.batch_size_per_shard * dataset.shard_count
    chunk_sizer = ChunkSizer(reads_per_step, _MAX_FIRST_CHUNK_STEPS)
    total_steps = min(step_budget, options.max_steps * sampler.steps)
    is_running = True
    while is_running:
        chunk_end = chunk_sizer.start_chunk(state.inner.steps)
        (state, metrics), should_continue = _run_chunk(inputs, sampler, chunk_end, (state, metrics))
        is_running = bool(should_continue)  # blocks until the chunk has finished, so it must precede the timing
        chunk_sizer.finish_chunk()
        progress_bar.update_progress(state.inner.steps - inputs.initial_state.inner.steps, total_steps, "step")
    return _finalize_result(inputs, (state, metrics))


@jit_cache.jit
def _initialize_carry(
    solver: MinibatchSolver,
    dataset: Dataset,
    options: SolverOptions,
    x0: Tree,
    key_data: Array,
    stored_state: dict[str, Array] | None,
) -> EpochCarry:
    with use_full_precision():
        state = solver.initialize_state(x0, key_data, stored_state, dataset)
    metrics = EpochMetrics(
        point=Point.create_unevaluated(state.x0),
        gap=jnp.full((), jnp.inf, state.x0.dtype),
        history=allocate_history(options, state.x0),
    )
    return state, metrics


@functools.partial(jit_cache.jit, static_argnums=(1,))
def _run_chunk(
    inputs: EpochInputs, sampler: BatchSampler, chunk_end: Array, carry: EpochCarry
) -> tuple[EpochCarry, Array]:
    """Runs until the step count reaches `chunk_end`. Also returns whether the run should continue."""
    options = inputs.options
    first_epoch = inputs.initial_state.epoch

    def should_continue(carry: EpochCarry) -> Array:
        state, metrics = carry
        has_budget = (state.epoch - first_epoch < options.max_steps) & (inputs.count_remaining_steps(state) > 0)
        can_continue = has_budget & tree.all_finite(state.inner.x)
        if options.max_gap is None:
            return can_continue
        return can_continue & ~(metrics.gap <= options.max_gap)

    def should_continue_chunk(carry: EpochCarry) -> Array:
        state, _ = carry
        return should_continue(carry) & (state.inner.steps < chunk_end)

    def run_epoch(carry: EpochCarry) -> EpochCarry:
        state, metrics = carry
        step_count = jnp.minimum(sampler.steps - state.step_in_epoch, inputs.count_remaining_steps(state))
        stop = state.step_in_epoch + jnp.minimum(step_count, chunk_end - state.inner.steps)
        state = inputs.solver.run_epoch(state, inputs.dataset, sampler, stop)
        epoch_count = state.epoch - first_epoch + 1
        is_epoch_complete = state.step_in_epoch == sampler.steps

        def update_metrics(metrics: EpochMetrics) -> EpochMetrics:
            if inputs.evaluates_every_epoch:
                point, gap = inputs.evaluate_solution(state)
            else:
                point = metrics.point._replace(value=state.compute_mean_batch_loss())
                gap = metrics.gap
            history = write_history_entry(
                metrics.history, options, epoch_count, state.inner.steps, point.value, gap, state.solution
            )
            return EpochMetrics(point=point, gap=gap, history=history)

        # The result must not depend on where a chunk ends.
        needs_metrics = is_epoch_complete | (inputs.count_remaining_steps(state) == 0)
        metrics = control_flow.cond_any(needs_metrics, update_metrics, metrics)
        if options.progress:
            progress_callback.report_progress(epoch_count, options.max_steps, metrics.point.value, metrics.gap)
        return tree.where(is_epoch_complete, state.start_next_epoch(), state), metrics

    with use_full_precision():
        carry = lax.while_loop(should_continue_chunk, run_epoch, carry)
    return carry, should_continue(carry)


@jit_cache.jit
def _finalize_result(inputs: EpochInputs, carry: EpochCarry) -> tuple[Result, Violation | None]:
    state, (point, gap, history) = carry
    options = inputs.options
    with use_full_precision():
        if not inputs.evaluates_every_epoch:
            point, gap = inputs.evaluate_solution(state)
        if options.progress:
            epoch_count = state.epoch - inputs.initial_state.epoch
            progress_callback.report_progress(epoch_count, options.max_steps, point.value, gap, finished=True)
        violation = inputs.measure_violation(state)
        result = inputs.solver.make_result(state, point.value, gap, options, history, violation=violation)
        if not inputs.solver.can_certify:
            return result, violation

        # The initial iterate and the solution are the only points with exact values on which to test convexity.
        initial_point = inputs.make_problem().evaluate(state.inner.initial_iterate)
        secant = Secant.from_points(initial_point, point)
        is_nonconvex = contradicts_convexity(initial_point, point, secant, initial_point.value - point.value)
        status = jnp.where(is_nonconvex, jnp.int32(Status.NOT_CONVEX), result.status)
        return dataclasses.replace(result, status=status, gap=jnp.where(is_nonconvex, jnp.inf, result.gap)), violation


def replay_epochs(
    sampler: BatchSampler,
    max_steps: int,
    result: Result,
    solver: MinibatchSolver,
    dataset: Dataset,
    _options: SolverOptions,
    _step_budget: Array | int,
    x0: Tree,
    key_data: Array,
    stored_state: dict[str, Array] | None,
) -> Result:
    """Recomputes the `result` of `run_epochs` with a differentiable scan of `max_steps` steps."""
    single_step_sampler = sampler._replace(steps_per_block=1)

    def take_step(state: MinibatchState, _: Array) -> MinibatchState:
        rows, weights = single_step_sampler.sample_block(state.make_epoch_key(), state.step_in_epoch)
        next_state = solver.run_block(state, dataset.take_rows(rows), weights, None)
        next_state = tree.where(next_state.step_in_epoch == sampler.steps, next_state.start_next_epoch(), next_state)
        return tree.where(state.inner.steps < result.steps, next_state, state)

    with use_full_precision():
        initial_state = solver.initialize_state(x0, key_data, stored_state, dataset)
        has_solution = result.status <= Status.STALLED
        x = tree.fill_nan_unless(has_solution, scan_steps(take_step, initial_state, max_steps).solution)
        value = _make_full_problem(solver, dataset, initial_state).compute_value(x)
    return dataclasses.replace(result, x=solver.prox_term.layout.unflatten_and_cast(x), value=value)


def _make_full_problem(solver: MinibatchSolver, dataset: Dataset, initial_state: MinibatchState) -> Problem:
    return Problem(MeanLoss(solver.loss, dataset, initial_state.make_epoch_key()), solver.prox_term)
