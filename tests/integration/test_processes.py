"""Tests that need their own process: several devices, several hosts, and a checkpoint read by a new interpreter."""

import socket

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_array_equal

from tests.support.processes import make_script_command, run_python_processes
from tests.support.resumable_runs import SOLVER_RUNNERS

pytestmark = pytest.mark.slow


def test_demo_runs_without_scipy():
    if jax.__version_info__ < (0, 12):
        pytest.skip("JAX before 0.12 imports SciPy itself")
    program = "import runpy, sys; sys.modules['scipy'] = None; runpy.run_module('jaxgd', run_name='__main__')"
    run_python_processes(["-c", program])


@pytest.mark.exhaustive
def test_solvers_support_several_devices(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    run_python_processes(make_script_command("sharded_solvers"))


@pytest.mark.exhaustive
def test_solvers_support_two_processes(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with socket.socket() as temporary_socket:
        temporary_socket.bind(("127.0.0.1", 0))
        free_port = temporary_socket.getsockname()[1]
    run_python_processes(*(make_script_command("sharded_solvers", free_port, index) for index in range(2)))


@pytest.mark.exhaustive
def test_constrain_preserves_parameter_sharding():
    run_python_processes(make_script_command("sharded_training"))


def test_checkpoint_resumes_bitwise_identically_in_new_process(tmp_path):
    states = {name: run_segments(0, 1).state for name, run_segments in SOLVER_RUNNERS.items()}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "states", states)
    run_python_processes(make_script_command("resume", tmp_path))
    for name, solution in np.load(tmp_path / "solutions.npz").items():
        assert_array_equal(solution, SOLVER_RUNNERS[name](0, 2).x, name)
