"""Command-line options that select a test tier, and the fixtures that all tests share."""

import collections
import gc
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from jaxgd._backend import control_flow
from jaxgd._solvers import selection
from jaxgd._utils import fused_sum
from tests.support.platforms import run_accelerator_branch

# The marks that consecutive cases of a `sampled` test receive. In this order, .ci/run gets both odd and even cases.
SAMPLED_MARK_CYCLE = (None, "exhaustive", "exhaustive", "slow")

# Each compiled kernel holds memory maps, and Linux allows a process 65,530 of them.
MEMORY_MAPS_PATH = Path("/proc/self/maps")
MAX_MEMORY_MAP_COUNT = 35_000

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="add every case of the sampled tests and of the sweep")
    parser.addoption("--slow", action="store_true", help="add the slow tests")
    parser.addoption(
        "--accelerator-form", action="store_true", help="take the platform branches that an accelerator would"
    )


def pytest_configure(config):
    if config.getoption("--accelerator-form"):
        control_flow.dispatch_by_platform = run_accelerator_branch
        jax.default_backend = lambda: "gpu"  # for the choices that are made while tracing
        # A GPU adds a reduction as a tree. A CPU adds in sequence, and needs its own form to be as accurate.
        fused_sum.is_cpu_backend = lambda: True


def mark_sampled_cases(items):
    case_counts = collections.Counter()
    for item in items:
        if not item.get_closest_marker("sampled") or item.get_closest_marker("exhaustive"):
            continue
        mark = SAMPLED_MARK_CYCLE[case_counts[item.function] % len(SAMPLED_MARK_CYCLE)]
        if mark is not None:
            item.add_marker(mark)
        case_counts[item.function] += 1


@pytest.hookimpl(tryfirst=True)  # The marks must be set before -m reads them.
def pytest_collection_modifyitems(config, items):
    mark_sampled_cases(items)
    for mark in ("exhaustive", "slow"):
        if not config.getoption(f"--{mark}"):
            items[:] = [item for item in items if not item.get_closest_marker(mark)]


@pytest.fixture(autouse=True)
def limit_memory_maps():
    """Clears JAX's caches after a test that leaves more than MAX_MEMORY_MAP_COUNT memory maps."""
    yield
    if MEMORY_MAPS_PATH.exists() and MEMORY_MAPS_PATH.read_bytes().count(b"\n") > MAX_MEMORY_MAP_COUNT:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def without_interior_point(monkeypatch):
    """Selects the solvers of a device without float64, so that small programs reach the first-order ones."""
    monkeypatch.setattr(selection, "has_float64", lambda: False)


@pytest.fixture
def compilations():
    """Yields a list that gains one item for each XLA compilation."""
    events = []

    def record_event(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)
