"""The history of a run, and the updates of its progress bar."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgd._backend import control_flow
from jaxgd._results.result import History
from jaxgd._solvers import progress_callback
from jaxgd._solvers.options import SolverOptions
from jaxgd._solvers.protocol import Task
from jaxgd._solvers.state import RunState
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree

_MAX_RECORDED_BYTES = 2**31  # all of them are allocated before the first step
# The progress bar is updated at a multiple of this interval, which grows so that there are at most 256 updates.
_PROGRESS_INTERVAL = 8
_STEPS_PER_PROGRESS_MULTIPLE = 2048


def _allocate_records(options: SolverOptions, x: Array) -> Tree:
    """Returns the buffers for the outputs of `record`, filled with NaN, or with 0 if they are not floats."""
    length = options.history_length
    abstract_entry = jax.eval_shape(options.record, x)
    byte_count = length * sum(leaf.size * leaf.dtype.itemsize for leaf in tree.leaves(abstract_entry))
    if byte_count > _MAX_RECORDED_BYTES:
        raise ValueError(
            f"record= would allocate {byte_count / 1e9:.3g} GB for {length} entries. Record less, record every k-th "
            "step with history=k, lower max_steps, or loop over jaxgd.iterate."
        )

    def allocate_buffer(leaf: jax.ShapeDtypeStruct) -> Array:
        return jnp.full((length, *leaf.shape), jnp.nan if tree.is_float(leaf) else 0, leaf.dtype)

    return tree.map(allocate_buffer, abstract_entry)


def allocate_history(options: SolverOptions, x: Array, has_violation: bool = False) -> History | None:
    """Returns a History with room for `max_steps` steps, or None if the options ask for none."""
    nans = jnp.full(options.history_length, jnp.nan, x.dtype)
    steps = jnp.zeros(options.history_length, jnp.int32)
    recorded = None if options.record is None else _allocate_records(options, x)
    if not options.history_interval:
        return None
    violation = nans if has_violation else None
    return History(step=steps, value=nans, best=nans, gap=nans, violation=violation, recorded=recorded)


def write_history_entry(
    history: History | None,
    options: SolverOptions,
    completed: ArrayLike,
    steps: Array,
    value: Array,
    gap: Array,
    x: Array,
    best_value: Array | None = None,
    violation: Array | None = None,
    should_record: Array | None = None,
) -> History | None:
    """Writes the entry for `completed` steps (or epochs) of this call. A later step of its interval overwrites it.

    `options.record` is not called if `should_record` is given and false.
    """
    if history is None:
        return None
    index = (completed - 1) // options.history_interval
    if best_value is None:
        best_value = value
    if violation is None:  # with constraints, an earlier and lower value may belong to an infeasible point
        best_value = jnp.fmin(best_value, history.best[jnp.maximum(index - 1, 0)])
    entry = History(step=steps, value=value, best=best_value, gap=jnp.maximum(gap, 0), violation=violation)

    def write_entry(buffers: Tree, items: Tree) -> Tree:
        return tree.map(lambda buffer, item: lax.dynamic_update_index_in_dim(buffer, item, index, 0), buffers, items)

    recorded = history.recorded
    record = options.record
    if record is not None:

        def write_record(buffers: Tree) -> Tree:
            return write_entry(buffers, record(x))

        if should_record is None:
            recorded = write_record(recorded)
        else:
            recorded = control_flow.cond_any(should_record, write_record, recorded)
    return write_entry(history._replace(recorded=None), entry)._replace(recorded=recorded)


def record_step(task: Task, run: RunState, x: Array, value: Array, may_be_last: Array) -> RunState:
    """Updates the progress bar and the history, for the iterate `x` and its `value`."""
    options = task.options
    if not (options.history_interval or options.progress):
        return run
    completed = run.steps - task.start_step
    best_value = run.incumbent.value
    gap = run.gap
    violation = None
    if task.compute_metrics is not None:
        value, gap, violation = task.compute_metrics(run.incumbent.x)
        best_value = value
    if options.progress:
        interval = _PROGRESS_INTERVAL * (1 + options.max_steps // _STEPS_PER_PROGRESS_MULTIPLE)
        progress_callback.report_progress(completed, options.max_steps, best_value, gap, completed % interval < 1)
    should_record = None
    if options.history_interval > 1:
        should_record = (completed % options.history_interval == 0) | may_be_last | (completed >= options.max_steps)
    history = write_history_entry(
        run.history, options, completed, run.steps, value, gap, x, best_value, violation, should_record
    )
    return run._replace(history=history)
