"""Lower bounds on a function from interval arithmetic on its jaxpr."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxgd._jaxpr.intervals import compute_interval_lower_bound

SIGNS = np.array([1.0, -1, 1])
PROBABILITIES = np.array([0, 0.5, 1])


# An inner lambda makes both operands of a product the same jaxpr variable.
@pytest.mark.parametrize(
    ("fun", "expected"),
    [
        (lambda z: (lambda r: 0.5 * r @ r - 2)(z - 1), -2),
        (lambda z: (lambda r: -0.5 * r @ r)(z - 1), -np.inf),
        (lambda z: (lambda r: r @ r / 2 - 2)(z - 1), -2),
        (lambda z: jnp.linalg.norm(z) ** 2.5 + jnp.maximum(1 - z, 0).sum(), 0),
        (lambda z: jnp.logaddexp(0, -SIGNS * z).mean(), 0),
        (lambda z: optax.sigmoid_binary_cross_entropy(z, PROBABILITIES).sum(), 0),
        (lambda z: jnp.where(abs(z) < 1, z * z / 2, abs(z) - 0.5).sum(), -1.5),
        (lambda z: jnp.sum(SIGNS * z**2), -np.inf),
        (lambda z: jnp.sum(z**3) + jnp.sum(z * z[::-1]), -np.inf),
        (lambda z: (lambda m: jnp.sum(m @ m))(jnp.outer(z, z[::-1])), -np.inf),
        (lambda z: jnp.sum(jnp.log(jnp.exp(z))), -np.inf),
    ],
)
def test_interval_lower_bound_matches_expected_value(fun, expected):
    lower_bound = jax.jit(lambda z: compute_interval_lower_bound(fun, z))(jnp.zeros(3))
    assert lower_bound == pytest.approx(expected, abs=1e-5)
