"""The public functions run under `jax.transfer_guard("disallow")`, and leave it in force."""

import jax
import jax.numpy as jnp
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import methods, penalties, sets

BOX = sets.Box(0, 1)
STEPS = {"constraint": BOX, "method": methods.gradient_descent(0.5), "max_steps": 4}


def compute_distance(x, target):
    return jnp.sum((x - target) ** 2)


def take_constrained_step(x, targets):
    optimizer = jaxgd.constrain(optax.sgd(1.0), BOX, penalty=penalties.L1(0.1))
    return optimizer.update(-x, optimizer.init(x), x)[0] + x


# Each returns (1, 1), given x = (2, 2) and rows of targets (2, 2).
CALLS = {
    "minimize": lambda x, targets: jaxgd.minimize(compute_distance, x, (x,), tol=0, **STEPS).x,
    "project": lambda x, targets: jaxgd.project(x, BOX),
    "stochastic": lambda x, targets: jaxgd.minimize_stochastic(compute_distance, x, targets, key=0, **STEPS).x,
    "prox": lambda x, targets: penalties.L1(2.0).prox(x, 0.5),
    "constrain": take_constrained_step,
    "online": lambda x, targets: jaxgd.minimize_online(compute_distance, x, targets, **STEPS).x,
    "iterate": lambda x, targets: list(jaxgd.iterate(compute_distance, x, (x,), every=2, tol=0, **STEPS))[-1].x,
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", CALLS)
def test_public_function_runs_under_transfer_guard(name):
    x = jnp.full(2, 2.0)
    targets = jnp.full((8, 2), 2.0)
    with jax.transfer_guard("disallow"):
        result = CALLS[name](x, targets)
        with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed"):
            x + 1
    assert_allclose(result, 1)
