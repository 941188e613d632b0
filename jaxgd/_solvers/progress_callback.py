"""The progress bar for progress=True, which compiled code updates through a host callback."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgd._utils import progress_bar

# At most one. An executable outlives a call, so it cannot hold the bar itself.
_open_bars: list[progress_bar.ProgressBar] = []


def _update_bar(completed: Array, total: Array, value: Array, gap: Array, finished: bool, unit: str) -> None:
    if not _open_bars:
        _open_bars.append(progress_bar.create_bar(total=int(total) or None, unit=unit))
    bar = _open_bars[0]
    bar.total = int(total) or None  # an interrupted run may have left the bar open
    bar.set_postfix(value=float(value), gap=float(gap), refresh=False)
    bar.update(int(completed) - bar.n)
    if finished:
        _open_bars.pop().close()


@jax.custom_batching.custom_vmap
def _summarize(completed: Array, total: Array, value: Array, gap: Array, should_update: Array) -> tuple[Array, ...]:
    return completed, total, value, gap, should_update


@_summarize.def_vmap
def _summarize_batch(
    batch_size: int, in_batched: Sequence[bool], *arguments: Array
) -> tuple[tuple[Array, ...], tuple[bool, ...]]:
    """Reduces a batch to one bar: the step count of the longest run, the mean value and the largest gap."""
    completed, total, value, gap, should_update = (jnp.broadcast_to(argument, (batch_size,)) for argument in arguments)
    summary = _summarize(completed.max(), total.max(), jnp.nanmean(value), gap.max(), should_update[completed.argmax()])
    return summary, (False,) * len(summary)


def report_progress(
    completed: ArrayLike,
    total: ArrayLike,
    value: Array,
    gap: Array,
    should_update: ArrayLike = True,
    *,
    finished: bool = False,
    unit: str = "step",
) -> None:
    """Updates the bar, and closes it if `finished`. A `total` of 0 is unknown."""
    arguments = [jnp.asarray(argument) for argument in (completed, total, value, gap, should_update)]
    *metrics, should_update = _summarize(*lax.stop_gradient(arguments))
    update_bar = functools.partial(_update_bar, finished=finished, unit=unit)
    lax.cond(should_update, lambda: jax.debug.callback(update_bar, *metrics), lambda: None)
