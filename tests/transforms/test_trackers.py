"""`lipschitz_sgd` and the trackers, in a user's own training loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxgd import constrain, sets, transforms


@pytest.mark.parametrize("planned_step_count", [400, None])
def test_trackers_meet_the_lipschitz_sgd_bound(planned_step_count):
    def compute_loss(x):
        return abs(x - jnp.array([0.3, -2])).max()

    ball = sets.L2Ball(1)
    optimizer = optax.chain(
        transforms.track_gap(ball),
        transforms.track_best(),
        transforms.track_average(),
        constrain(transforms.lipschitz_sgd(radius=2, lipschitz=1, steps=planned_step_count), ball),
    )

    def take_step(carry, _):
        x, state = carry
        value, gradient = jax.value_and_grad(compute_loss)(x)
        updates, state = optimizer.update(gradient, state, x, value=value)
        return (x + updates, state), x

    x0 = jnp.array([1.0, 0])
    (_, state), iterates = jax.lax.scan(take_step, (x0, optimizer.init(x0)), length=400)
    best_params = optax.tree.get(state, "best_params")
    average_params = optax.tree.get(state, "average_params")
    assert_array_equal(best_params, iterates[np.argmin(jax.vmap(compute_loss)(iterates))])
    assert_allclose(average_params, iterates.mean(0), atol=1e-5)

    minimum = 1
    error_bound = 2 / 20  # radius * lipschitz / sqrt(steps)
    assert compute_loss(best_params) - minimum - 1e-6 <= optax.tree.get(state, "gap") <= error_bound
    assert compute_loss(average_params) - minimum <= error_bound
