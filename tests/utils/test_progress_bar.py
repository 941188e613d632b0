"""The progress bar that appears automatically during a long call."""

import io
import subprocess
import sys
import time

import jax
import pytest

from jaxgd import methods, minimize
from jaxgd._solvers import progress_callback
from jaxgd._utils import progress_bar


class FakeStream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal = is_terminal

    def isatty(self):
        return self.is_terminal


@pytest.mark.parametrize(("is_terminal", "progress"), [(True, None), (False, None), (True, False)])
@pytest.mark.slow
def test_progress_bar_appears_by_default_only_on_a_terminal(is_terminal, progress, monkeypatch):
    stderr = FakeStream(is_terminal)
    monkeypatch.setattr(progress_bar, "DISPLAY_DELAY_SECONDS", 0.01)
    monkeypatch.setattr("sys.stderr", stderr)

    def delay_value(x):
        time.sleep(0.002)
        return x

    @jax.custom_jvp
    def compute_square(x):
        return x**2

    compute_square.defjvps(lambda dx, _, x: 2 * jax.pure_callback(delay_value, x, x) * dx)
    max_steps = 700 if is_terminal else 1
    minimize(
        compute_square, 1.0, method=methods.gradient_descent(1e-3), tol=0.0, max_steps=max_steps, progress=progress
    )

    output = stderr.getvalue()
    if is_terminal and progress is None:
        assert "compiling" in output
        assert "/700" in output
    else:
        assert not output


@pytest.mark.parametrize("disable", [None, False])
def test_bar_is_disabled_without_stderr(disable, monkeypatch):
    monkeypatch.setattr("sys.stderr", None)
    with progress_bar.create_bar(disable=disable, delay=60) as bar:
        assert bar.disable


def test_explicit_progress_is_reported_without_stderr(monkeypatch):
    monkeypatch.setattr("sys.stderr", None)
    progress_callback.report_progress(1, 2, 0.5, 0.1, finished=True)
    jax.effects_barrier()
    assert not progress_callback._open_bars


@pytest.mark.slow
def test_bars_leave_the_multiprocessing_start_method_unset():
    script = """
import multiprocessing
from jaxgd._solvers import progress_callback
from jaxgd._utils import progress_bar
with progress_bar.display_after_delay(enabled=True):
    progress_callback.report_progress(1, 2, 0.5, 0.1, finished=True)
multiprocessing.set_start_method("spawn")
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
