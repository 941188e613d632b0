"""Batches the steps of parameters with equal shapes and sets, so that code size does not grow with their number."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import PyTreeDef

from jaxgd._backend import control_flow
from jaxgd._prox.operator import MatrixOperator, Operator
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.penalties._constrained import ConstrainedPenalty
from jaxgd.sets._base import ClosureConvertedSet
from jaxgd.transforms._step import NormalInputs, compute_constrained_step

# From this many entries, a CPU projects a leaf faster than it copies the leaf into a stack, except onto a matrix set.
_LARGE_LEAF_SIZE = 2**18

StepOutputs = tuple[Tree, Tree]  # the constrained update and the new normal
_Column = tuple[Array, ...]  # one leaf of every task in a batch; a single value if all the tasks share it


class StepTask(NamedTuple):
    """The arguments of one call of `compute_constrained_step`."""

    operator: ConstrainedPenalty
    x: Tree
    update: Tree
    normal_inputs: NormalInputs | None


def run_tasks(tasks: list[StepTask]) -> list[StepOutputs]:
    """Returns the result of `compute_constrained_step` for each task, in order."""
    batches: dict[Hashable, list[int]] = {}
    for index, task in enumerate(tasks):
        key = _get_batch_key(task)
        batches.setdefault(index if key is None else key, []).append(index)
    outputs: dict[int, StepOutputs] = {}
    for indices in batches.values():
        outputs |= dict(zip(indices, _run_batch([tasks[index] for index in indices]), strict=True))
    return [outputs[index] for index in range(len(tasks))]


def _is_user_defined(operator: Operator) -> bool:
    return not type(operator).__module__.startswith("jaxgd.") or isinstance(operator, ClosureConvertedSet)


def _get_batch_key(task: StepTask) -> Hashable | None:
    """Returns a key that is equal for the tasks of one batch, or None if `task` cannot be batched."""
    if task.operator.has_component(_is_user_defined):  # a user's projection may have no batching rule
        return None
    leaves, structure = jax.tree.flatten(task)
    leaf_types = tuple(map(jax.typeof, leaves))
    # Along an Auto axis, leaves of equal type may be sharded differently, and stacking would reshard them.
    meshes = [leaf_type.sharding.mesh for leaf_type in leaf_types]
    if any(mesh.auto_axes and mesh.size > 1 for mesh in meshes):
        return None
    return structure, leaf_types


def _is_same_leaf(first: object, second: object) -> bool:
    return first is second or (isinstance(first, float) and isinstance(second, float) and first == second)


def _run_batch(tasks: list[StepTask]) -> list[StepOutputs]:
    """Runs tasks that have one batch key. Leaves that all the tasks share are not stacked."""
    columns = []
    for column in zip(*map(tree.leaves, tasks), strict=True):
        is_shared = all(_is_same_leaf(column[0], leaf) for leaf in column)
        columns.append(column[:1] if is_shared else column)
    if max(map(len, columns)) == 1:  # one task, or several identical tasks
        return [compute_constrained_step(*tasks[0])] * len(tasks)
    return _run_columns(jax.tree.structure(tasks[0]), columns)


@functools.partial(jax.jit, static_argnums=0)
def _run_columns(structure: PyTreeDef, columns: list[_Column]) -> list[StepOutputs]:
    """Runs the tasks that have the given `structure` and leaves: with `vmap` on an accelerator, in turn on a CPU."""
    task_count = max(map(len, columns))
    varying_columns = {index: column for index, column in enumerate(columns) if len(column) > 1}

    def build_task(varying_leaves: dict[int, Array]) -> StepTask:
        return structure.unflatten([varying_leaves.get(index, column[0]) for index, column in enumerate(columns)])

    def run_task(varying_leaves: dict[int, Array]) -> StepOutputs:
        return compute_constrained_step(*build_task(varying_leaves))

    def run_stacked(map_tasks: Callable[[dict[int, Array]], Tree], varying: dict[int, _Column]) -> list[StepOutputs]:
        outputs = map_tasks({index: jnp.stack(column) for index, column in varying.items()})
        return [_select_element(outputs, index) for index in _make_opaque_indices(task_count)]

    def run_on_cpu(varying: dict[int, _Column]) -> list[StepOutputs]:
        first_task = build_task({})
        has_matrix_set = first_task.operator.has_component(lambda part: isinstance(part, MatrixOperator))
        if tree.size(first_task.x) >= _LARGE_LEAF_SIZE and not has_matrix_set:
            return [
                run_task({index: column[task_index] for index, column in varying.items()})
                for task_index in range(task_count)
            ]
        # Under vmap, every search would iterate as long as the slowest, and batched factorisations can deadlock.
        return run_stacked(functools.partial(lax.map, run_task), varying)

    run_on_accelerator = functools.partial(run_stacked, jax.vmap(run_task))
    return control_flow.dispatch_by_platform(varying_columns, run_on_cpu, run_on_accelerator)


@jax.jit
def _select_element(stacked: Tree, index: Array) -> Tree:
    return tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, index, 0, False, allow_negative_indices=False), stacked)


def _make_opaque_indices(count: int) -> list[Array]:
    """Returns range(count) as values that XLA cannot constant-fold.

    XLA compiles a kernel for each slice with a constant index, but one kernel for all slices with a dynamic index.
    An optimization barrier suffices, except on a CPU with an older JAX. There the list passes through a loop that
    reverses it twice, which is slower to compile.
    """

    def reverse_twice(indices: list[Array]) -> list[Array]:
        return lax.fori_loop(0, 2, lambda _, indices: indices[::-1], indices)

    indices = list(np.arange(count, dtype=np.int32))
    if jax.__version_info__ >= (0, 12, 2):
        return lax.optimization_barrier(indices)
    return control_flow.dispatch_by_platform(indices, reverse_twice, lax.optimization_barrier)
