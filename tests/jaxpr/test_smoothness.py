"""The classification of an objective as smooth, which decides whether the bundle method is compiled."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

from jaxgd._jaxpr.smoothness import is_smooth_in


@jax.jit
def softplus(x):
    """A user's function that has the name of a smooth one."""
    return jnp.maximum(x, 0)


def compute_shifted_logsumexp(x):
    shift = lax.stop_gradient(x.max())
    return shift + jnp.log(jnp.exp(x - shift).sum())


SMOOTH_FUNCTIONS = {
    "logsumexp": jax.nn.logsumexp,
    "logsumexp with keepdims": lambda x: jax.nn.logsumexp(x[None], axis=1, keepdims=True),
    "hand-written logsumexp": compute_shifted_logsumexp,
    "softmax": jax.nn.softmax,
    "log_softmax": jax.nn.log_softmax,
    "cross-entropy": lambda x: optax.softmax_cross_entropy_with_integer_labels(x[None], jnp.array([1])),
    "softplus": jax.nn.softplus,
    "arctan": jnp.arctan,
    "negative power": lambda x: x**-0.5,
    "power above 1": lambda x: x**1.5,
    "variable exponent": lambda x: (1 + x) ** (-1 / x),
    "log2": jnp.log2,
    "polyval": lambda x: jnp.polyval(x, x),
    "exact gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "checkpoint": jax.checkpoint(jnp.sin),
    "unused nonsmooth value": lambda x: (abs(x), x)[1],
}
NONSMOOTH_FUNCTIONS = {
    "abs": jnp.abs,
    "abs of a difference of exponentials": lambda x: abs(jnp.exp(x) - 1),
    "max": jnp.max,
    "relu": jax.nn.relu,
    "norm": jnp.linalg.norm,
    "norm as a power": lambda x: (x @ x) ** 0.5,
    "where": lambda x: jnp.where(x > 0, x, 0),
    "cast to an integer": lambda x: x.astype(jnp.int32) * x,
    "user's softplus": softplus,
    "checkpoint of abs": jax.checkpoint(jnp.abs),
    "logsumexp of abs": lambda x: jax.nn.logsumexp(abs(x)),
    "abs in a scan's carry": lambda x: lax.scan(lambda total, entry: (abs(total) + entry, None), 0.0, x)[0],
}


def is_classified_as_smooth(function):
    jaxpr = jax.make_jaxpr(function)(jnp.ones(3)).jaxpr
    return is_smooth_in(jaxpr, set(jaxpr.invars))


@pytest.mark.parametrize("name", SMOOTH_FUNCTIONS)
def test_smooth_function_is_recognised(name):
    assert is_classified_as_smooth(SMOOTH_FUNCTIONS[name])


@pytest.mark.parametrize("name", NONSMOOTH_FUNCTIONS)
def test_nonsmooth_function_is_not_taken_for_smooth(name):
    assert not is_classified_as_smooth(NONSMOOTH_FUNCTIONS[name])
