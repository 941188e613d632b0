"""Hessian-vector products of a traced function, and the detection of smoothness."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgd._jaxpr.analysis import linearize_gradient
from jaxgd._jaxpr.closure import ClosureConverted
from tests.support.custom_vjp import compute_square, integrate_decay
from tests.support.marks import make_exhaustive_case


@pytest.mark.parametrize(
    ("function", "reference_function"),
    [
        (jnp.sin, jnp.sin),
        (jax.jit(compute_square), jnp.square),
        make_exhaustive_case(integrate_decay, lambda x: jnp.exp(-x)),
    ],
    ids=["forward mode", "custom_vjp", "odeint"],
)
def test_linearize_gradient_gives_hessian_with_or_without_forward_mode(function, reference_function):
    @jax.jit
    def compute_hessian(x):
        apply_hessian = linearize_gradient(lambda x: function(x).sum() ** 2, x)[1]
        return jax.vmap(apply_hessian)(jnp.eye(2))

    x = np.float32([0.3, 0.7])
    expected = jax.jit(jax.hessian(lambda x: reference_function(x).sum() ** 2))(x)
    assert_allclose(compute_hessian(x), expected, rtol=1e-3)


def test_only_integer_powers_are_known_smooth():
    def is_power_smooth(exponent):
        return ClosureConverted(lambda x: 0.3 * x**exponent, 1.0).is_known_smooth

    assert is_power_smooth(2)
    assert is_power_smooth(2.0)
    assert not is_power_smooth(0.5)
    assert not is_power_smooth(1.3)
