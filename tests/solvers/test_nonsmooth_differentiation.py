"""The derivative of a minimum at a nonsmooth point, compared with the multipliers of a linear program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog

from jaxgd import penalties, sets
from jaxgd._problem.objective import Objective
from jaxgd._problem.problem import Problem
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._solvers.differentiation import implicit
from tests.support.marks import make_exhaustive_case


def make_differentiable_solution(x, fun, constraint=None, penalty=None, converged=True):
    """Returns the minimiser and the minimum, with the derivatives that they would have if a solver had returned `x`."""
    x = jnp.atleast_1d(x)
    problem = Problem(Objective(fun, x, (), False), ProxTerm(x, constraint, penalty))
    return implicit.attach_implicit_derivatives(problem, x, jnp.zeros_like(x), jnp.array(converged), None)[:2]


def make_absolute_value_objective(corner):
    return lambda x: jnp.sum(abs(x - corner) + 0.1 * x**2)


@pytest.mark.slow
def test_minimum_has_derivative_where_minimizer_has_none():
    def solve(corner, x, converged):
        return jnp.append(*make_differentiable_solution(x, make_absolute_value_objective(corner), converged=converged))

    # The first five points are at or next to the corner, the sixth is a smooth minimiser, and the last is no minimiser.
    corners = np.float32([1, 1, 1, -4.5, 0.01, 7, 1])
    points = np.float32([1, 1.00001, 0.99999, -4.5, 0.01, 5, 1.5])
    compute_derivatives = jax.jit(jax.vmap(jax.jacrev(solve)))
    assert np.isnan(compute_derivatives(corners, points, np.full(7, False))).all()  # A failed run has no derivative.

    minimizer_derivatives, minimum_derivatives = compute_derivatives(corners, points, np.full(7, True)).T
    assert_allclose(minimum_derivatives, [0.2, 0.2, 0.2, -0.9, 0.002, 1, np.nan], atol=1e-3)
    assert_allclose(minimizer_derivatives, [np.nan] * 5 + [0, np.nan])


@pytest.mark.exhaustive
def test_second_derivative_at_nonsmooth_point_is_nan():
    def compute_minimum(corner):
        return make_differentiable_solution(1.0, make_absolute_value_objective(corner))[1]

    assert np.isnan(jax.jit(jax.hessian(compute_minimum))(1.0))


@pytest.mark.parametrize(
    ("size", "use_float64"),
    [(4, False), make_exhaustive_case(4, True), make_exhaustive_case(20, False), make_exhaustive_case(20, True)],
)
def test_least_absolute_deviations_derivatives_match_lp_multipliers(size, use_float64):
    def compute_minimum(y, bound, weight, X, x):
        return make_differentiable_solution(
            x, lambda w: abs(X @ w - y).sum(), sets.Box(-bound, bound), penalties.L1(weight)
        )[1]

    compute_gradients = jax.jit(jax.grad(compute_minimum, (0, 1, 2)))
    row_count = 5 * size
    finite_count = 0
    for seed in range(10):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(row_count, size)) * 10 ** rng.uniform(-0.3, 0.3, size)
        y = X @ rng.normal(size=size) + rng.normal(size=row_count)

        # The variables are the positive and negative parts of w, and then those of the residuals.
        costs = np.r_[np.full(2 * size, 2.0), np.ones(2 * row_count)]
        bounds = [(0, 1)] * 2 * size + [(0, None)] * 2 * row_count
        reference = linprog(costs, A_eq=np.c_[X, -X, np.eye(row_count), -np.eye(row_count)], b_eq=y, bounds=bounds)
        x = reference.x[:size] - reference.x[size : 2 * size]

        with jax.enable_x64(use_float64):
            y_gradient, bound_gradient, weight_gradient = map(np.asarray, compute_gradients(y, 1.0, 2.0, X, x))
        if np.isfinite(bound_gradient):
            finite_count += 1
            assert_allclose(y_gradient, reference.eqlin.marginals, atol=0.02)
            assert_allclose(bound_gradient, reference.upper.marginals.sum(), rtol=0.01, atol=0.02)
            assert_allclose(weight_gradient, abs(x).sum(), rtol=0.01, atol=0.02)
    assert finite_count >= 9
