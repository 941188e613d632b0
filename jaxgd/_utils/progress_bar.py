"""Creates every progress bar, and manages the one that a slow eager call displays on an interactive stream."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Iterator
from typing import Any

from jax.typing import ArrayLike
from tqdm.auto import tqdm
from tqdm.std import TqdmDefaultWriteLock

DISPLAY_DELAY_SECONDS = 2.0


class ProgressBar(tqdm):
    """A tqdm bar that leaves no process-wide state behind."""

    monitor_interval = 0  # tqdm's monitor thread would outlive the bar


# The default lock adds a multiprocessing lock to this thread lock, and creating that fixes the start method.
ProgressBar.set_lock(TqdmDefaultWriteLock.th_lock)


def create_bar(*, disable: bool | None = False, **options: Any) -> ProgressBar:
    """Returns a bar on `sys.stderr`. With `disable=None`, it is enabled only on a terminal or in a notebook.

    tqdm assumes that a stream without `isatty` is interactive, and deadlocks if `sys.stderr` is None.
    """
    required_method = "isatty" if disable is None else "write"
    return ProgressBar(disable=disable if hasattr(sys.stderr, required_method) else True, **options)


# One bar for each solver call in progress, outermost first.
_active_bars: contextvars.ContextVar[tuple[ProgressBar, ...]] = contextvars.ContextVar("bars", default=())


@contextlib.contextmanager
def display_after_delay(enabled: bool) -> Iterator[None]:
    """Opens a progress bar for one solver call. A nested call can only set the description of the outermost bar."""
    outer_bars = _active_bars.get()
    finished = threading.Event()
    disable = None if enabled and not outer_bars else True  # None lets tqdm decide
    with create_bar(disable=disable, delay=DISPLAY_DELAY_SECONDS, leave=False, unit="") as bar:

        def refresh_periodically() -> None:
            # The calling thread is blocked while it waits for the compiler or the device.
            while not finished.wait(DISPLAY_DELAY_SECONDS / 4):
                bar.update(0)

        refresh_thread = threading.Thread(target=refresh_periodically, daemon=True)
        token = _active_bars.set((*outer_bars, bar))
        try:
            if not bar.disable:
                bar.miniters = 0
                bar.dynamic_miniters = False
                refresh_thread.start()
            yield
        finally:
            _active_bars.reset(token)
            finished.set()
            if refresh_thread.is_alive():
                refresh_thread.join()


def set_description(description: str) -> None:
    """Sets the label of the outermost progress bar, if it is enabled."""
    bars = _active_bars.get()
    if bars and not bars[0].disable:
        bars[0].set_description_str(description, refresh=False)


def update_progress(completed: ArrayLike, total: ArrayLike | None, unit: str, **metrics: ArrayLike) -> None:
    """Updates the progress bar. Does nothing in a nested solve, or if the bar is disabled.

    `completed`, `total` and `metrics` are copied to the host only when the bar is updated.
    """
    bars = _active_bars.get()
    if len(bars) != 1 or bars[0].disable:
        return
    bar = bars[0]
    bar.n = int(completed)
    bar.total = None if total is None else int(total)
    bar.unit = unit
    bar.set_postfix({name: float(value) for name, value in metrics.items()}, refresh=False)
