"""Runs one epoch of minibatch steps, in blocks of batches.

The row indices of a block are sampled together, which is several times faster than sampling in each step. An
accelerator also gathers the block's rows together. A CPU gathers them in groups that fit in its first-level cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgd._backend import control_flow
from jaxgd._backend.platform import is_cpu_backend
from jaxgd._data.batch_loss import BatchLoss, ExampleLoss
from jaxgd._data.dataset import Dataset
from jaxgd._data.sampler import BatchSampler, ceil_divide
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree

_CPU_GROUPS_PER_BLOCK = 16  # so that the rows of a group take at most 32 KiB, unless one batch takes more


class BatchStepper(NamedTuple):
    """The callbacks of a minibatch loop. Each returns the new carry."""

    step: Callable[[Tree, Any], Tree]  # takes the carry and a BatchLoss
    # Called before each block, with the carry, a function from a batch's index to its loss, and the number of steps.
    begin_block: Callable[[Tree, Callable[[Array], BatchLoss], Array | int], Tree] | None = None


def make_sampler(loss: ExampleLoss, dataset: Dataset, batch_size: int, with_replacement: bool) -> BatchSampler:
    steps = ceil_divide(dataset.rows_per_shard, ceil_divide(batch_size, dataset.shard_count))
    max_steps_per_block = max(1, loss.get_specialized_rows_per_block(dataset) * steps // dataset.rows_per_shard)
    block_count = ceil_divide(steps, max_steps_per_block)
    return BatchSampler(
        rows_per_shard=dataset.rows_per_shard,
        steps=steps,
        with_replacement=with_replacement,
        steps_per_block=ceil_divide(steps, block_count),
    )


def _bind_step(loss: ExampleLoss, batch: Tree, weights: Array | None, epoch_key: Array, step: Array) -> BatchLoss:
    return loss.bind_batch(batch, weights, jax.random.fold_in(epoch_key, ~step) if loss.takes_key else None)


def run_block(
    stepper: BatchStepper,
    carry: Tree,
    loss: ExampleLoss,
    batches: Tree,
    weights: Array | None,
    epoch_key: Array,
    first_step: Array,
    step_count: Array | int | None,
) -> Tree:
    """Takes one step for each of the first `step_count` batches, or for every batch if `step_count` is None."""
    block = (batches, weights)
    # XLA copies a loop operand that has axes of length 1.
    squeezed_block = tree.map(lambda leaf: leaf.reshape(len(leaf), *(n for n in leaf.shape[1:] if n != 1)), block)

    def get_batch_loss(index: Array) -> BatchLoss:
        def select_batch(squeezed: Array, original: Array) -> Array:
            batch = lax.dynamic_index_in_dim(squeezed, index, 0, keepdims=False, allow_negative_indices=False)
            return batch.reshape(original.shape[1:])

        batch, batch_weights = tree.map(select_batch, squeezed_block, block)
        return _bind_step(loss, batch, batch_weights, epoch_key, first_step + index)

    def take_step(index: Array, carry: Tree) -> Tree:
        return stepper.step(carry, get_batch_loss(index))

    batch_count = len(tree.leaves(batches)[0])
    if stepper.begin_block is not None:
        carry = stepper.begin_block(carry, get_batch_loss, batch_count if step_count is None else step_count)
    if step_count is None:
        return lax.fori_loop(0, batch_count, take_step, carry)
    return control_flow.run_bounded_loop(step_count, take_step, carry, batch_count)


def _run_in_groups(
    stepper: BatchStepper,
    carry: Tree,
    loss: ExampleLoss,
    dataset: Dataset,
    sample: tuple[Array, Array | None],
    epoch_key: Array,
    first_step: Array,
    step_count: Array,
) -> Tree:
    """Runs a block as `run_block` does, given the row indices and weights in `sample`, but gathers it in groups.

    The indices are an operand of the loop. XLA would otherwise fuse their computation into each gather.
    """
    batch_count = len(sample[0])
    steps_per_group = max(1, batch_count // _CPU_GROUPS_PER_BLOCK)
    sample = tree.map(lambda leaf: jnp.pad(leaf, ((0, -batch_count % steps_per_group), (0, 0))), sample)

    def gather_batches(start: Array, count: int) -> tuple[Tree, Array | None]:
        rows, weights = tree.map(
            lambda leaf: lax.dynamic_slice_in_dim(leaf, start, count, allow_negative_indices=False), sample
        )
        return loss.take_rows(dataset, rows), weights

    def get_batch_loss(index: Array) -> BatchLoss:
        batch, weights = tree.map(lambda leaf: leaf[0], gather_batches(index, 1))
        return _bind_step(loss, batch, weights, epoch_key, first_step + index)

    def run_group(group_index: Array, carry: Tree) -> Tree:
        if steps_per_group == 1:
            return stepper.step(carry, get_batch_loss(group_index))
        start = group_index * steps_per_group
        batches, weights = gather_batches(start, steps_per_group)
        count = jnp.minimum(steps_per_group, step_count - start)
        return run_block(
            BatchStepper(stepper.step), carry, loss, batches, weights, epoch_key, first_step + start, count
        )

    if stepper.begin_block is not None:
        carry = stepper.begin_block(carry, get_batch_loss, step_count)
    group_count = -(-step_count // steps_per_group)  # rounded up
    return control_flow.run_bounded_loop(group_count, run_group, carry, ceil_divide(batch_count, steps_per_group))


def run_epoch(
    stepper: BatchStepper,
    carry: Tree,
    loss: ExampleLoss,
    dataset: Dataset,
    sampler: BatchSampler,
    epoch_key: Array,
    start: Array | int = 0,
    stop: Array | int | None = None,
) -> Tree:
    """Takes the steps in range(start, stop) of the epoch that `epoch_key` identifies."""
    if stop is None:
        stop = sampler.steps
    loss = loss.specialize_for(dataset)

    def sample_and_run_block(block_index: Array, carry: Tree) -> Tree:
        first_step = start + block_index * sampler.steps_per_block
        rows, weights = sampler.sample_block(epoch_key, first_step)
        step_count = jnp.minimum(sampler.steps_per_block, stop - first_step)
        if is_cpu_backend():
            return _run_in_groups(stepper, carry, loss, dataset, (rows, weights), epoch_key, first_step, step_count)
        batches = loss.take_rows(dataset, rows)
        return run_block(stepper, carry, loss, batches, weights, epoch_key, first_step, step_count)

    block_count = -((start - stop) // sampler.steps_per_block)  # rounded up
    return lax.fori_loop(jnp.int32(0), jnp.int32(block_count), sample_and_run_block, carry)
