"""Compaction of a `vmap` batch.

Under `vmap`, a loop runs for every batch element until the slowest has finished. This module gathers the active
elements into fixed-size groups, and runs the loop only on those.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgd._backend.platform import is_cpu_backend
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree

# The elements of a group run in lockstep. A few saturate a CPU's vector units, and their data then stays in cache.
_CPU_GROUP_SIZE = 64
# On an accelerator, launching a step takes as long as running it for thousands of small problems.
_ACCELERATOR_GROUP_SIZE = 2**13
_RARELY_ACTIVE_GROUP_DIVISOR = 8


def _get_group_size(rarely_active: bool) -> int:
    group_size = _CPU_GROUP_SIZE if is_cpu_backend() else _ACCELERATOR_GROUP_SIZE
    return group_size // _RARELY_ACTIVE_GROUP_DIVISOR if rarely_active else group_size


@jax.custom_batching.custom_vmap
def _reduce_any(condition: Array) -> Array:
    """Returns `condition`. Under `vmap`, it returns whether it holds for any element, which is not batched."""
    return condition


@_reduce_any.def_vmap
def _reduce_batch_axis(_batch_size: int, _in_batched: Tree, condition: Array) -> tuple[Array, bool]:
    return _reduce_any(jnp.any(condition)), False


def cond_in_batch[Output](condition: Array, true_fun: Callable[[], Output], default: Output) -> Output:
    """Returns `true_fun()` if `condition` holds, and otherwise `default`. A batch calls it only if an element must."""
    return tree.where(condition, lax.cond(_reduce_any(condition), true_fun, lambda: default), default)


def map_active_elements(
    is_active: Array, update: Callable[[Tree, Tree], Tree], inputs: Tree, state: Tree, *, rarely_active: bool
) -> Tree:
    """Returns `update(inputs, state)`. Under `vmap`, it can skip the batch elements for which `is_active` is false.

    `update` must not close over arrays, and must return `state` unchanged unless `is_active`.
    Set `rarely_active` if `update` is expensive and few elements are likely to be active: groups are then smaller.
    """

    @jax.custom_batching.custom_vmap
    def call_update(is_active: Array, inputs: Tree, state: Tree) -> Tree:
        return update(inputs, state)

    @call_update.def_vmap
    def update_in_groups(batch_size: int, in_batched: Tree, is_active: Array, inputs: Tree, state: Tree) -> Tree:
        def add_batch_axis(is_batched: bool, leaf: Array) -> Array:
            return leaf if is_batched else jnp.broadcast_to(leaf, (batch_size, *jnp.shape(leaf)))

        active_batched, inputs_batched, state_batched = in_batched
        is_active = add_batch_axis(active_batched, is_active)
        state = tree.map(add_batch_axis, state_batched, state)
        out_batched = tree.map(lambda _: True, state)

        input_leaves, input_structure = jax.tree.flatten(inputs)
        input_axes = [0 if is_batched else None for is_batched in tree.leaves(inputs_batched)]
        update_batch = jax.vmap(lambda leaves, state: update(input_structure.unflatten(leaves), state), (input_axes, 0))
        group_size = _get_group_size(rarely_active)
        if batch_size <= group_size or jax.device_count() > 1:  # the batch may be sharded across devices
            return update_batch(input_leaves, state), out_batched

        active_count = jnp.sum(is_active, dtype=jnp.int32)
        active_indices = jnp.flatnonzero(is_active, size=batch_size)

        def update_group(group_index: Array, state: Tree) -> Tree:
            # The last group is padded with copies of the last active element, which all have the same result.
            indices = active_indices[jnp.minimum(group_index * group_size + jnp.arange(group_size), active_count - 1)]
            group_inputs = [
                leaf if axis is None else leaf[indices] for leaf, axis in zip(input_leaves, input_axes, strict=True)
            ]
            group_state = update_batch(group_inputs, tree.map(lambda leaf: leaf[indices], state))
            return tree.map(lambda leaf, group_leaf: leaf.at[indices].set(group_leaf), state, group_state)

        # −(−a // b) is ⌈a / b⌉.
        return lax.fori_loop(jnp.int32(0), -(-active_count // group_size), update_group, state), out_batched

    return call_update(is_active, inputs, state)
