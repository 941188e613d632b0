"""Second derivatives through `lax.scan`, whose partial evaluation drops custom rules outside an opaque call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgd import minimize, sets
from jaxgd._backend.opaque_call import make_opaque
from tests.support.catalogue import SETS
from tests.support.marks import sample_cases


def check_second_derivative_through_scan(function, x, direction, atol=1e-5):
    def compute_loss(inner, outer):
        # The gradient is with respect to `inner`, so the call on `outer` is differentiated only after the scan is.
        def add_term(total, scale):
            inner_output = jax.vmap(function)(scale * inner[None])[0]
            outer_output = function(scale * outer)
            return total + jnp.sum(jnp.sin(inner_output + inner * outer_output + direction)), None

        return jax.lax.scan(add_term, 0.0, jnp.array([1.0, 1.3]))[0]

    @jax.jit
    def compute_gradient_and_tangent(x):
        return jax.jvp(lambda x: jax.grad(compute_loss)(x, x), (x,), (direction,))

    forward_gradient, _ = compute_gradient_and_tangent(x + 1e-5 * direction)
    backward_gradient, _ = compute_gradient_and_tangent(x - 1e-5 * direction)
    _, tangent = compute_gradient_and_tangent(x)
    assert_allclose(tangent, (forward_gradient - backward_gradient) / 2e-5, atol=atol)


@pytest.mark.parametrize("name", sample_cases(SETS, "simplex", "nuclear"))
def test_projection_second_derivative_through_scan_matches_finite_differences(name, float64):
    x, direction = np.random.default_rng(0).normal(size=(2, *SETS[name].shape))
    check_second_derivative_through_scan(SETS[name].make_operator(1.0), 0.7 * x, direction)


@pytest.mark.exhaustive
def test_minimize_second_derivative_through_scan_matches_finite_differences(float64):
    def solve(center):
        return minimize(lambda x: jnp.sum(jnp.cosh(x - center)), 0 * center, constraint=sets.Simplex()).x

    check_second_derivative_through_scan(solve, np.array([0.5, 0.2, -2]), np.array([1.0, -2, 0.5]), atol=2e-3)


def test_opaque_call_preserves_vmap_axis_name():
    def subtract_batch_mean(x):
        return x - jax.lax.pmean(x, "batch")

    x = np.float32([[1, 2], [3, 6]])
    assert_allclose(jax.jit(jax.vmap(make_opaque(subtract_batch_mean), axis_name="batch"))(x), x - x.mean(0))
