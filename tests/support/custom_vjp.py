"""Functions that have a reverse-mode derivative but no forward-mode one."""

import jax
import jax.numpy as jnp
from jax.experimental.ode import odeint


@jax.custom_vjp
def compute_square(x):
    return x * x


compute_square.defvjp(lambda x: (compute_square(x), x), lambda x, cotangent: (2 * x * cotangent,))


def integrate_decay(rate):
    """Returns exp(-rate), by solving y' = -rate y with `odeint`."""
    return odeint(lambda y, t, rate: -rate * y, jnp.ones_like(rate), jnp.arange(2.0), rate, rtol=1e-6, atol=1e-6)[1]
