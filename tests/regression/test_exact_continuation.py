"""A state that release 0.4.0 wrote continues exactly, and is not mistaken for a warm start.

To write the fixture file, copy this file into tests/regression/ of a checkout of 6cc5126, and run
`python -m tests.regression.test_exact_continuation` there. It therefore imports nothing from tests.support.
"""

from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse

import jaxgd
from jaxgd import methods, penalties, sets

FIXTURE_PATH = Path(__file__).parents[1] / "data" / "continuations_format_4.npz"
RNG = np.random.default_rng(0)
FEATURES = np.float32(RNG.normal(size=(64, 12)) * np.geomspace(1, 5, 12))
TARGETS = np.float32(RNG.normal(size=64))
X0 = np.zeros(12, np.float32)
BALL = sets.L1Ball(2.0)


def compute_squared_error(w, batch):
    features, targets = batch
    residuals = features @ w - targets
    return jnp.sum(residuals * residuals)


def run_minimize(state, max_steps=4, **options):
    args = ((FEATURES, TARGETS),)
    return jaxgd.minimize(compute_squared_error, X0, args, state=state, max_steps=max_steps, tol=0.0, **options)


def run_stochastic(state, features=FEATURES, **options):
    data = (features, TARGETS)
    return jaxgd.minimize_stochastic(compute_squared_error, X0, data, state=state, key=0, epochs=1, **options)


def run_online(state, **options):
    return jaxgd.minimize_online(compute_squared_error, X0, (FEATURES, TARGETS), state=state, **options)


SOLVERS = {
    "default": partial(run_minimize, constraint=BALL, convex=True),
    "newton": partial(run_minimize, max_steps=2, method=methods.newton(), constraint=BALL, convex=True),
    "bundle": partial(run_minimize, method=methods.bundle(16), constraint=BALL, convex=True),
    "quasi_newton": partial(run_minimize, method=methods.quasi_newton(4), penalty=penalties.L1(0.1)),
    "rescaled": partial(run_minimize, method=methods.rescaled(methods.spectral_gradient())),
    "fixed_step": partial(run_minimize, method=methods.accelerated_gradient(1e-4), constraint=BALL, convex=True),
    "composed_sets": partial(run_minimize, constraint=(2 * BALL + 0.1) & sets.Box(-1, 1)),
    "composed_penalties": partial(run_minimize, penalty=penalties.L1(0.1) + penalties.SquaredL2(0.1)),
    "affine_constraint": partial(run_minimize, subject_to=sets.AtMost(-0.1).of(FEATURES[:3])),
    "nonlinear_constraint": partial(run_minimize, subject_to=sets.AtMost(0.01).of(lambda w: w @ w)),
    "svrg": partial(run_stochastic, constraint=BALL, convex=True),
    "adaptive_gd": partial(run_stochastic, method=methods.adaptive_gd(), average=True),
    "sparse_rows": partial(run_stochastic, features=scipy.sparse.csr_matrix(FEATURES), method=optax.sgd(1e-3)),
    "stochastic_constraint": partial(run_stochastic, subject_to=sets.AtMost(0.01).of(lambda w, batch: w @ w)),
    "online": partial(run_online, constraint=BALL, convex=True),
}


def load_state(prefix):
    with np.load(FIXTURE_PATH) as file:
        return {key.removeprefix(prefix): file[key] for key in file if key.startswith(prefix)}


@pytest.mark.sampled
@pytest.mark.parametrize("name", SOLVERS)
def test_released_state_continues_exactly(name):
    expected = load_state(f"{name}/second/")
    actual = SOLVERS[name](load_state(f"{name}/first/")).state

    # A warm start changes the checksum, and resets `run.origin` and `run.first_value`.
    assert set(actual) >= set(expected) - {"stopping.v1.pause"}  # which was always 0
    np.testing.assert_array_equal(actual.get("signature"), expected.get("signature"))
    for key in {"run.x", "run.origin", "run.first_value", "run.steps", "descent.x", "mean", "averaged"} & set(expected):
        np.testing.assert_allclose(actual[key], expected[key], rtol=1e-3, atol=1e-4, err_msg=key)


def write_fixture():
    arrays = {}
    for name, solve in SOLVERS.items():
        first = solve(None).state
        arrays |= {f"{name}/first/{key}": value for key, value in first.items()}
        arrays |= {f"{name}/second/{key}": value for key, value in solve(first).state.items()}
    np.savez_compressed(FIXTURE_PATH, **arrays)


if __name__ == "__main__":
    write_fixture()
