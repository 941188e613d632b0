"""Support for schedule-free and SAM optimizers, whose parameters y are only where the gradient is evaluated.

Their descent step applies to a base iterate in the optimizer's state, so `constrain` must constrain that iterate:

    schedule-free:  y = b1·x + (1 − b1)·z, where z is the base iterate and x is its weighted mean.
    SAM:            ascent steps move y away from the base iterate, and a descent step restarts from it.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from optax.contrib import SAMState, ScheduleFreeState

from jaxgd._jaxpr.dependence import find_used_inputs
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.transforms import _batching, _inner
from jaxgd.transforms._batching import StepOutputs, StepTask
from jaxgd.transforms._paths import get_stored_names
from jaxgd.transforms._step import project_update

_BASE_ITERATE_STATES = ScheduleFreeState | SAMState
_Shapes = dict[str, tuple[int, ...]]  # by stored name
_Postprocess = Callable[[Tree, Tree], StepOutputs]  # (update, normal) of the base iterate ↦ those of the parameters


class BaseIterates:
    """The base iterates in an optimizer's state, before and after its update. Most optimizers have none.

    `init_state(params)` returns the optimizer's initial state.
    """

    def __init__(
        self, old_state: optax.OptState, new_state: optax.OptState, params: Tree, init_state: optax.TransformInitFn
    ) -> None:
        self.old_substates = _inner.find_substates(old_state, _BASE_ITERATE_STATES)
        self.new_substates = _inner.find_substates(new_state, _BASE_ITERATE_STATES)
        # For each base iterate, the shapes of the parameters that `optax.flatten` has concatenated in it, or None.
        self.flattened_shapes = [
            _find_flattened_shapes(index, params, init_state) if _is_flattened(substate, params) else None
            for index, substate in enumerate(self.old_substates)
        ]
        self.old_iterates = list(map(_split_base_iterate, self.old_substates, self.flattened_shapes))
        self.new_iterates = list(map(_split_base_iterate, self.new_substates, self.flattened_shapes))

    def run_tasks(self, leaf_names: list[list[str]], tasks: list[StepTask]) -> list[StepOutputs]:
        """Returns the update and normal of each task, and stores the constrained base iterates in `new_iterates`."""
        redirected = list(map(self._redirect_task, leaf_names, tasks))
        outputs = _batching.run_tasks([task for task, _ in redirected])
        return [postprocess(*output) for (_, postprocess), output in zip(redirected, outputs, strict=True)]

    def write_to_state(self, state: optax.OptState) -> optax.OptState:
        """Returns `state` with the constrained base iterates of its schedule-free optimizers."""
        substates = []
        for substate, iterate, shapes in zip(self.new_substates, self.new_iterates, self.flattened_shapes, strict=True):
            if isinstance(substate, ScheduleFreeState):
                leaves = list(iterate.values())
                if shapes is not None:
                    leaves = [jnp.concatenate([leaf.ravel() for leaf in leaves])]
                substate = substate._replace(z=jax.tree.structure(substate.z).unflatten(leaves))
            substates.append(substate)
        return _inner.replace_substates(state, _BASE_ITERATE_STATES, substates)

    def _redirect_task(self, names: list[str], task: StepTask) -> tuple[StepTask, _Postprocess]:
        """Returns the task for the base iterate of the leaves `names`, or `task` itself if they have none."""
        index = next((index for index, iterate in enumerate(self.old_iterates) if iterate.keys() & names), None)
        if index is None:
            return task, lambda update, normal: (update, normal)
        if not self.old_iterates[index].keys() >= set(names):
            raise ValueError(
                f"One set or penalty couples {names}, so a single schedule-free or SAM optimizer must update them all."
            )
        structure = jax.tree.structure(task.x)
        old_z = structure.unflatten([self.old_iterates[index][name] for name in names])
        proposed_z = structure.unflatten([self.new_iterates[index][name] for name in names])
        new_substate = self.new_substates[index]
        if isinstance(new_substate, SAMState):
            return _redirect_sam_task(new_substate, proposed_z, task)

        def postprocess(z_update: Tree, normal: Tree) -> StepOutputs:
            z = tree.add(old_z, z_update)
            self.new_iterates[index] |= dict(zip(names, tree.leaves(z), strict=True))
            return _correct_schedule_free_update(self.old_substates[index], new_substate, proposed_z, z, task), normal

        proposed_z_update = tree.subtract(*tree.cast_to_working_dtype((proposed_z, old_z)))
        return task._replace(x=old_z, update=proposed_z_update), postprocess


def _get_base_iterate(state: ScheduleFreeState | SAMState) -> Tree:
    return state.z if isinstance(state, ScheduleFreeState) else state.cache


def _is_flattened(state: ScheduleFreeState | SAMState, params: Tree) -> bool:
    """Returns whether the base iterate is a single array that is not shaped like `params`."""
    iterate = _get_base_iterate(state)
    return jax.tree_util.all_leaves([iterate]) and iterate.shape != getattr(params, "shape", None)


def _find_flattened_shapes(index: int, params: Tree, init_state: optax.TransformInitFn) -> _Shapes:
    """Returns the parameters in base iterate number `index`. Under `optax.partition` they are a subset of `params`."""

    def init_base_iterate(params: Tree) -> Array:
        return _get_base_iterate(_inner.find_substates(init_state(params), _BASE_ITERATE_STATES)[index])

    names = get_stored_names(params)
    jaxpr = jax.make_jaxpr(init_base_iterate)(params).jaxpr
    shapes = {names[used_index]: jaxpr.invars[used_index].aval.shape for used_index in find_used_inputs(jaxpr)}
    iterate_shape = jaxpr.outvars[0].aval.shape
    if iterate_shape != (sum(map(math.prod, shapes.values())),):
        raise ValueError(
            f"optimizer has a schedule-free or SAM iterate of shape {iterate_shape}, which has neither the structure "
            f"of params nor the size of the flattened parameters {list(shapes)}."
        )
    return shapes


def _split_base_iterate(state: ScheduleFreeState | SAMState, flattened_shapes: _Shapes | None) -> dict[str, Array]:
    """Returns the base iterate of each parameter, by stored name."""
    iterate = _get_base_iterate(state)
    if flattened_shapes is None:
        return dict(zip(get_stored_names(iterate), tree.leaves(iterate), strict=True))
    offsets = np.cumsum([math.prod(shape) for shape in flattened_shapes.values()])
    segments = zip(flattened_shapes.items(), jnp.split(iterate, offsets[:-1]), strict=True)
    return {name: segment.reshape(shape) for (name, shape), segment in segments}


def _correct_schedule_free_update(
    old_state: ScheduleFreeState, new_state: ScheduleFreeState, proposed_z: Tree, z: Tree, task: StepTask
) -> Tree:
    """Returns the update of y when the base iterate moves to `z`, and not to the optimizer's `proposed_z`."""
    proposed_z, z, y, update = tree.cast_to_working_dtype((proposed_z, z, task.x, task.update))
    b1, old_weight_sum, weight_sum = tree.cast_floats(
        (new_state.b1, old_state.weight_sum, new_state.weight_sum), tree.get_working_dtype(task.x)
    )
    averaging_weight = (weight_sum - old_weight_sum) / jnp.where(weight_sum > 0, weight_sum, 1)

    def compute_mean(y: Array, update: Array, proposed_z: Array, z: Array) -> Array:
        proposed_mean = y + (update + (1 - b1) * (y - proposed_z)) / b1
        return proposed_mean + averaging_weight * (z - proposed_z)

    constraint = task.operator.constraint
    x = tree.map(compute_mean, y, update, proposed_z, z)
    # x is stored only implicitly, in y, so its rounding errors would accumulate without this projection.
    x = tree.add(x, project_update(constraint, x, tree.map(jnp.zeros_like, x)))
    return project_update(constraint, task.x, tree.map(lambda x, z, y: (x - y) + (1 - b1) * (z - x), x, z, y))


def _redirect_sam_task(state: SAMState, base_iterate: Tree, task: StepTask) -> tuple[StepTask, _Postprocess]:
    """Returns the task for SAM's descent step. An ascent step is only projected: it gives no estimate of the normal."""
    is_descent_step = state.steps_since_sync == 0
    ascent = tree.subtract(*tree.cast_to_working_dtype((task.x, base_iterate)))

    def postprocess(base_update: Tree, normal: Tree) -> StepOutputs:
        update = tree.where(is_descent_step, tree.subtract(base_update, ascent), task.update)
        update = project_update(task.operator.constraint, task.x, update)
        if task.normal_inputs is None:
            return update, None
        return update, tree.where(is_descent_step, normal, task.normal_inputs.normal)

    return task._replace(x=base_iterate, update=tree.add(task.update, ascent)), postprocess
