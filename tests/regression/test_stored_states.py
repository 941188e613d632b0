"""A state that any release stored can be resumed by every later release.

`python -m tests.support.scripts.write_stored_states` writes the fixture file of the current format.
"""

from functools import partial

import cvxpy as cp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxgd import ConvergenceWarning, Status, methods
from jaxgd._solvers.checkpoint.serialization import FORMAT_VERSION
from tests.support.paths import DATA_DIRECTORY
from tests.support.reference import solve_with_cvxpy
from tests.support.resumable_runs import FEATURES, RUNNERS, TARGETS, minimize_in_ball

OPTIMUM = solve_with_cvxpy(
    lambda w: cp.sum_squares(FEATURES @ w - TARGETS) / 100, lambda w: [cp.norm1(w) <= 2], (40,)
).value
FIRST_FORMAT_VERSIONS = {"rescaled": 2}  # The other runs are in every format.
# These runs continue exactly from any format. For the others, the method's state in formats 1 to 3 is discarded.
EXACTLY_MIGRATED_RUNS = ("svrg", "adam", "online", "accelerated_gradient")
STEPS_PER_SEGMENT = {"minimize": 4, "svrg": 1}  # The named methods take 2.
GAP_KEY = "stopping.v1.gap"
LEGACY_GAP_KEY = "run.gap"  # In formats 1 to 3.


def load_stored_run(version, name):
    """Returns the state after one segment, and the solution that the same release reached after two."""
    with np.load(DATA_DIRECTORY / f"states_format_{version}.npz") as file:
        state = {key.removeprefix(f"{name}/"): file[key] for key in file if key.startswith(f"{name}/")}
        return state, file[f"end of {name}"]


@pytest.mark.parametrize("name", RUNNERS)
@pytest.mark.slow
def test_stored_state_of_every_format_resumes(name):
    for version in range(FIRST_FORMAT_VERSIONS.get(name, 1), FORMAT_VERSION + 1):
        state, expected_solution = load_stored_run(version, name)
        result = RUNNERS[name](1, 1, state=state)
        if name in EXACTLY_MIGRATED_RUNS or version >= 4:
            assert_allclose(result.x, expected_solution, atol=1e-4, err_msg=f"format {version}")
        if "descent.steps" in state:  # A minibatch or online run.
            assert result.steps == 2 * state["descent.steps"]
            continue

        # svrg stores the number of epochs, but reports the number of batches.
        step_count = result.state["run.steps"] if name == "svrg" else result.steps
        assert step_count == state["run.steps"] + STEPS_PER_SEGMENT.get(name, 2)
        assert result.evaluations > state["run.evaluations"]
        assert result.value <= state["run.answer.value"] * (1 + 1e-6)
        exact_value = np.mean((FEATURES @ np.asarray(result.x, float) - TARGETS) ** 2)
        assert result.value == pytest.approx(exact_value, rel=1e-6)
        assert result.value - OPTIMUM <= result.gap < np.inf


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_stored_gap_is_ignored_without_matching_checksum(version):
    state, _ = load_stored_run(version, "minimize")
    gap_key = GAP_KEY if version >= 4 else LEGACY_GAP_KEY
    assert gap_key in state
    state[gap_key] = np.float32(0)
    if version >= 4:
        # With the stored checksum the false gap is trusted, and the next iterate contradicts its lower bound.
        # Migration discards the checksum of an older format.
        with pytest.warns(ConvergenceWarning):
            trusting_result = minimize_in_ball(state=state, max_gap=1e-5)
        assert trusting_result.status == Status.NOT_CONVEX
        state["signature"] = state["signature"] + np.uint32(1)

    result = minimize_in_ball(state=state, max_gap=1e-5)
    assert result.value == pytest.approx(OPTIMUM, abs=1e-5)
    assert result.steps > state["run.steps"] + 5


@pytest.mark.slow
def test_method_state_of_another_version_is_reinitialized():
    state, _ = load_stored_run(4, "quasi_newton")
    state = {key.replace(".v1.", ".v0."): value for key, value in state.items()}
    result = minimize_in_ball(method=methods.quasi_newton(4), state=state, max_gap=1e-5)
    assert result.value == pytest.approx(OPTIMUM, abs=1e-5)


def test_optimizer_state_without_normals_resumes():
    run_adam = partial(minimize_in_ball, method=optax.adam(0.01), tol=0.0, max_steps=3)
    state = run_adam().state
    assert any(".normals." in key for key in state)
    result = run_adam(state={key: value for key, value in state.items() if ".normals." not in key})
    assert result.steps == 6
    assert result.value < state["run.answer.value"]
