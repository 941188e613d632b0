"""Runs the loop over epochs in Python, for data that stays on the host: a memory map, or an iterable of batches."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgd._backend import jit_cache
from jaxgd._backend.precision import use_full_precision
from jaxgd._data.dataset import Dataset
from jaxgd._data.sampler import BatchSampler
from jaxgd._problem.problem import Point
from jaxgd._results.result import Result, Status
from jaxgd._solvers import progress_callback
from jaxgd._solvers.history import allocate_history, write_history_entry
from jaxgd._solvers.options import SolverOptions
from jaxgd._solvers.stochastic.constraints import Violation
from jaxgd._solvers.stochastic.minibatch import MinibatchSolver, MinibatchState
from jaxgd._utils import progress_bar, tree
from jaxgd._utils.tree import Tree

_CHECKSUM_SAMPLE_ROWS = 256
_MAX_PENDING_BLOCKS = 3  # that the host may read ahead of the device


class BatchBlock(NamedTuple):
    """Stacked batches, of which the first `step_count` are used."""

    batches: Tree
    weights: Array | np.ndarray | None
    step_count: int


class BatchSource(NamedTuple):
    iterate_epoch: Callable[[Array, int], Iterator[BatchBlock]]  # takes the epoch's key and the first step
    iterate_full_pass: Callable[[], Iterator[BatchBlock]] | None  # every example once; None if not re-iterable
    checksum_sample: Tree = None  # detects that a memory map has changed without reading all of it


def make_dataset_source(dataset: Dataset, sampler: BatchSampler) -> BatchSource:
    sample_block = jax.jit(BatchSampler.sample_block, static_argnums=0)
    row_count = dataset.rows_per_shard

    def iterate_epoch(epoch_key: Array, first_step: int) -> Iterator[BatchBlock]:
        for start in range(first_step, sampler.steps, sampler.steps_per_block):
            rows, weights = sample_block(sampler, epoch_key, start)
            step_count = min(sampler.steps_per_block, sampler.steps - start)
            yield BatchBlock(batches=dataset.take_rows(np.asarray(rows)), weights=weights, step_count=step_count)

    def iterate_full_pass() -> Iterator[BatchBlock]:
        block_size = sampler.steps_per_block * sampler.batch_size_per_shard
        for start in range(0, row_count, block_size):
            rows = start + np.arange(block_size)[None]
            batches = dataset.take_rows(np.minimum(rows, row_count - 1))
            yield BatchBlock(batches=batches, weights=np.float32(rows < row_count), step_count=1)

    sample_rows = np.linspace(0, row_count - 1, min(row_count, _CHECKSUM_SAMPLE_ROWS)).astype(np.int64)
    return BatchSource(
        iterate_epoch=iterate_epoch,
        iterate_full_pass=iterate_full_pass,
        checksum_sample=(dataset.take_rows(sample_rows), np.int32(row_count % 2**31)),
    )


def make_iterable_source(data: Iterable[Tree], first_pass: Iterator[Tree], nominal_batch_size: int) -> BatchSource:
    """Wraps an iterable of batches. `first_pass` is the iterator that the caller opened to inspect the first batch."""
    is_single_pass = isinstance(data, Iterator)
    passes = itertools.chain([first_pass], itertools.repeat(data))

    def iterate_blocks(skip_count: int = 0) -> Iterator[BatchBlock]:
        batches = itertools.islice(next(passes), skip_count, None)
        return (_pad_batch(Dataset(batch, "a batch"), nominal_batch_size) for batch in batches)

    def iterate_epoch(_epoch_key: Array, first_step: int) -> Iterator[BatchBlock]:
        return iterate_blocks(0 if is_single_pass else first_step)

    return BatchSource(iterate_epoch=iterate_epoch, iterate_full_pass=None if is_single_pass else iterate_blocks)


def _pad_batch(batch: Dataset, nominal_size: int) -> BatchBlock:
    """Pads `batch` to a size that is likely to be compiled already. Each row has its weight in a nominal batch."""
    row_count = batch.rows_per_shard
    padded_size = nominal_size if row_count <= nominal_size else 2 ** (row_count - 1).bit_length()
    rows = np.arange(padded_size, dtype=np.int32)[None]
    # Constraint maps do not receive the weights, so the padding repeats all rows evenly.
    return BatchBlock(
        batches=batch.take_rows(rows % row_count),
        weights=(rows < row_count) * np.float32(padded_size / nominal_size),
        step_count=1,
    )


def _limit_pending(results: Iterator[Tree]) -> Iterator[Tree]:
    """Bounds how far asynchronous dispatch runs ahead, and so the memory. Reading still overlaps with computing."""
    pending: collections.deque[Tree] = collections.deque()
    for result in results:
        yield result
        pending.append(result)
        if len(pending) > _MAX_PENDING_BLOCKS:
            jax.block_until_ready(pending.popleft())


@jit_cache.jit
def _initialize_state(
    solver: MinibatchSolver, x0: Tree, key_data: Array, stored_state: dict[str, Array] | None, checksum_sample: Tree
) -> MinibatchState:
    return solver.initialize_state(x0, key_data, stored_state, checksum_sample)


@jit_cache.jit
def _run_block(solver: MinibatchSolver, state: MinibatchState, block: BatchBlock) -> MinibatchState:
    return solver.run_block(state, block.batches, block.weights, block.step_count)


def _sum_loss_terms(solver: MinibatchSolver, state: MinibatchState, block: BatchBlock) -> Tree:
    """Sums the value, the gradient (if a certificate needs it) and aux over the rows of one batch, and counts them."""
    assert block.weights is not None
    x = state.solution
    batch = tree.map(lambda leaf: leaf[0], block.batches)
    row_mask = (block.weights[0] > 0).astype(x.dtype)

    def sum_losses(x: Array) -> tuple[Array, Tree]:
        return solver.loss.compute_weighted_sum(x, batch, row_mask, state.make_epoch_key())

    (value, aux), gradient = jax.value_and_grad(sum_losses, has_aux=True)(x)
    return value, (gradient if solver.can_certify else None), aux, row_mask.sum()


def _sum_constraint_outputs(solver: MinibatchSolver, state: MinibatchState, block: BatchBlock) -> Tree:
    """Returns the sum of the constraint outputs weighted by batch size, and the sum of those weights."""
    constraints = solver.constraints
    assert constraints is not None
    x = state.solution
    outputs = jax.lax.map(lambda batch: tree.ravel(constraints.bind_batch(batch)(x)).astype(x.dtype), block.batches)
    is_used = jnp.arange(len(outputs)) < block.step_count
    batch_sizes = 1 if block.weights is None else block.weights.sum(-1)
    batch_weights = (is_used * batch_sizes).astype(x.dtype)
    return batch_weights @ jnp.where(is_used[:, None], outputs, 0), batch_weights.sum()


BlockSummation = Callable[[MinibatchSolver, MinibatchState, BatchBlock], Tree]


@functools.partial(jit_cache.jit, static_argnums=(0,))
def _accumulate_block(
    sum_block: BlockSummation,
    solver: MinibatchSolver,
    state: MinibatchState,
    block: BatchBlock,
    accumulator: tuple[Tree, ...],
) -> tuple[Tree, Tree]:
    """Adds a block's terms to `accumulator`, which is empty at first and then a total and its compensation."""
    terms = sum_block(solver, state, block)
    if not accumulator:
        return terms, tree.map(jnp.zeros_like, terms)
    total, compensation = accumulator
    return tree.add_compensated(total, compensation, terms)


def _sum_over_blocks(
    sum_block: BlockSummation, solver: MinibatchSolver, state: MinibatchState, blocks: Iterator[BatchBlock]
) -> Tree:
    def add_block(accumulator: tuple[Tree, ...], block: BatchBlock) -> tuple[Tree, ...]:
        return _accumulate_block(sum_block, solver, state, block, accumulator)

    accumulators = _limit_pending(itertools.accumulate(blocks, add_block, initial=()))
    (last_accumulator,) = collections.deque(accumulators, maxlen=1)
    return last_accumulator[0]


@jit_cache.jit
def _compute_value_and_gap(
    solver: MinibatchSolver, state: MinibatchState, loss_sums: Tree, violation: Violation | None
) -> tuple[Array, Array, Tree]:
    """Returns the objective value, the gap and the mean aux, from the totals of `_sum_loss_terms`."""
    x = state.solution
    row_count = loss_sums[-1]
    mean_loss, gradient, aux, _ = tree.scale(loss_sums, 1 / row_count)
    penalty = solver.prox_term.evaluate_penalty(x)
    point = Point(x=x, value=mean_loss + penalty, penalty=penalty, gradient=gradient)
    gap = solver.compute_gap(state, point, violation) if solver.can_certify else jnp.full_like(mean_loss, jnp.inf)
    return point.value, gap, aux


@jit_cache.jit
def _measure_violation(solver: MinibatchSolver, state: MinibatchState, outputs: Array | None) -> Violation:
    assert solver.constraints is not None
    return solver.constraints.measure_violation(state.inner.multiplier_state, state.solution, outputs)


def _evaluate_solution(
    solver: MinibatchSolver, state: MinibatchState, source: BatchSource
) -> tuple[Array, Array, Tree, Violation | None]:
    """Returns the value, gap, aux and violation at the solution, from full passes over the data."""
    assert source.iterate_full_pass is not None
    loss_sums = _sum_over_blocks(_sum_loss_terms, solver, state, source.iterate_full_pass())
    violation = None
    if solver.constraints is not None:
        blocks = source.iterate_epoch(state.make_epoch_key(), 0)
        output_sum, weight_sum = _sum_over_blocks(_sum_constraint_outputs, solver, state, blocks)
        violation = _measure_violation(solver, state, output_sum / weight_sum)
    value, gap, aux = _compute_value_and_gap(solver, state, loss_sums, violation)
    return value, gap, aux, violation


def run_epochs(
    solver: MinibatchSolver,
    source: BatchSource,
    options: SolverOptions,
    step_budget: int,
    x0: Tree,
    key_data: Array,
    stored_state: dict[str, Array] | None,
) -> tuple[Result, Violation | None]:
    """Runs `options.max_steps` epochs, or `step_budget` minibatch steps if that is fewer.

    On a KeyboardInterrupt it returns the partial result. Any other exception carries that in its `result` attribute.
    """
    remaining_steps = step_budget
    is_block_complete = True

    def iterate_states(state: MinibatchState, blocks: Iterator[BatchBlock]) -> Iterator[MinibatchState]:
        """Yields the state after each block. No block is read once the step budget is spent."""
        nonlocal remaining_steps, is_block_complete
        while remaining_steps > 0:
            block = next(blocks, None)
            if block is None:
                return
            step_count = min(block.step_count, remaining_steps)
            remaining_steps -= step_count
            is_block_complete = step_count == block.step_count
            state = _run_block(solver, state, block._replace(step_count=step_count))
            yield state

    with use_full_precision():
        state = _initialize_state(solver, x0, key_data, stored_state, source.checksum_sample)
        unknown_gap = jnp.full((), jnp.inf, state.x0.dtype)
        value = unknown_gap * 0  # NaN
        gap = unknown_gap
        aux = None
        violation = None
        history = allocate_history(options, state.x0)
        make_result = functools.partial(jit_cache.jit(MinibatchSolver.make_result), solver)
        evaluates_every_epoch = options.max_gap is not None or (solver.can_certify and options.history_interval > 0)
        try:
            for epoch_count in range(1, options.max_steps + 1):
                blocks = source.iterate_epoch(state.make_epoch_key(), int(state.step_in_epoch))
                for latest_state in _limit_pending(iterate_states(state, blocks)):
                    state = latest_state
                    progress_bar.update_progress(state.inner.steps, None, "step")
                if int(state.step_in_epoch) == 0:
                    raise ValueError(
                        f"data yielded no batch in epoch {epoch_count}. An iterator can be read only once."
                    )

                # The budget may end exactly with the epoch. An iterator is not tested, since it would lose a batch.
                can_read_ahead = is_block_complete and source.iterate_full_pass is not None
                is_epoch_complete = remaining_steps > 0 or (can_read_ahead and next(blocks, None) is None)
                value = state.compute_mean_batch_loss()
                is_budget_spent = epoch_count == options.max_steps or remaining_steps <= 0
                if source.iterate_full_pass is not None and (evaluates_every_epoch or is_budget_spent):
                    value, gap, aux, violation = _evaluate_solution(solver, state, source)
                history = write_history_entry(
                    history, options, epoch_count, state.inner.steps, value, gap, state.solution
                )
                if is_epoch_complete:
                    state = state.start_next_epoch()

                is_gap_met = options.max_gap is not None and gap <= options.max_gap
                is_finished = bool(is_budget_spent or not np.isfinite(value) or is_gap_met)
                if options.progress:
                    progress_callback.report_progress(
                        jnp.asarray(epoch_count), options.max_steps, value, gap, finished=is_finished
                    )
                if is_finished:
                    break
        except BaseException as error:
            result = make_result(state, state.compute_mean_batch_loss(), unknown_gap, options, history)
            result = dataclasses.replace(result, status=jnp.int32(Status.INTERRUPTED))
            if isinstance(error, KeyboardInterrupt):
                return result, None
            error.result = result  # type: ignore[attr-defined]
            error.add_note("jaxgd: the partial result is in this exception's `result` attribute.")
            raise
        if solver.constraints is not None and violation is None:
            violation = _measure_violation(solver, state, None)
        return make_result(state, value, gap, options, history, aux, violation), violation
