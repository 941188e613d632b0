"""Derivatives through the steps of a fixed-step method."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxgd import methods, minimize, penalties

pytestmark = pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning")


@pytest.mark.parametrize("make_method", [methods.gradient_descent, optax.sgd])
@pytest.mark.slow
def test_unrolled_derivative_matches_closed_form(make_method):
    def solve(step_size, x0, max_steps):
        return minimize(lambda x: x**2 / 2, x0, method=make_method(step_size), tol=0.0, max_steps=max_steps).x

    assert_allclose(jax.grad(solve, (0, 1))(0.1, 2.0, 12), [-2 * 11 * 0.9**10, 0.9**11], rtol=1e-5)
    solutions = jax.vmap(lambda step_size: solve(step_size, 2.0, 3))(jnp.array([0.1, 0.5]))
    assert_allclose(solutions, [1.62, 0.5], rtol=1e-6)


def test_unrolled_derivative_memory_is_sublinear_in_step_count():
    step_count = 10_000

    def compute_final_value(step_size):
        options = {"method": methods.gradient_descent(step_size), "tol": 0.0, "max_steps": step_count}
        return minimize(lambda x: jnp.cosh(x).sum(), np.ones(1000), penalty=penalties.L1(0.1), **options).value

    executable = jax.jit(jax.grad(compute_final_value)).lower(0.1).compile()
    bytes_per_iterate = 4000
    assert executable.memory_analysis().temp_size_in_bytes < bytes_per_iterate * step_count / 20
