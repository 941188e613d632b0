"""Derivatives of a solve by the implicit function theorem."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgd import methods, minimize, sets
from tests.support.catalogue import SETS, SETS_AND_PENALTIES
from tests.support.custom_vjp import compute_square, integrate_decay
from tests.support.marks import make_exhaustive_case, sample_cases
from tests.support.reference import solve_with_cvxpy

ignore_convergence_warnings = pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning")


@pytest.mark.parametrize(
    "name", sample_cases(SETS_AND_PENALTIES, "box", "l2", "capped simplex", "polyhedron", "spectral", "l1 penalty")
)
@pytest.mark.sampled
@ignore_convergence_warnings
def test_solution_matches_cvxpy_and_derivative_matches_finite_differences(name, float64):
    entry = SETS_AND_PENALTIES[name]
    is_penalty = name not in SETS
    rng = np.random.default_rng(3)
    A = rng.normal(size=(20, np.prod(entry.shape))) / 4
    b, db = rng.normal(size=(2, 20))
    cotangent = rng.normal(size=entry.shape)

    def compute_outputs(t):
        """Returns the outputs twice: to be differentiated, and as the auxiliary value."""
        term = {"penalty" if is_penalty else "constraint": entry.make_operator(1 + t)}
        result = minimize(
            lambda x: jnp.sum((A @ x.ravel() - b - t * db) ** 2),
            np.zeros(entry.shape),
            method=methods.spectral_gradient(),
            tol=1e-12,
            **term,
        )
        outputs = jnp.array([jnp.vdot(cotangent, result.x), result.value])
        return outputs, outputs

    # cvxpy checks the solution, but on curved sets it is too inaccurate for finite differences.
    reference = solve_with_cvxpy(
        lambda x: cp.sum_squares(A @ cp.vec(x, "C") - b) + (entry.make_model(x, 1.0) if is_penalty else 0),
        lambda x: [] if is_penalty else entry.make_model(x, 1.0),
        entry.shape,
    )
    compute_jacobian_and_outputs = jax.jit(jax.jacrev(compute_outputs, has_aux=True))
    jacobian, outputs = compute_jacobian_and_outputs(0.0)
    assert_allclose(outputs, [np.vdot(cotangent, reference.x), reference.value], atol=1e-4)
    differences = (compute_jacobian_and_outputs(1e-5)[1] - compute_jacobian_and_outputs(-1e-5)[1]) / 2e-5
    assert_allclose(jacobian, differences, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
@pytest.mark.sampled
@pytest.mark.slow
@ignore_convergence_warnings
def test_derivative_reaches_closure_of_tiny_objective(differentiate):
    def solve(center, constraint):
        return minimize(lambda x: 1e-8 * (x - center) ** 2, 0.5, constraint=constraint).x

    assert_allclose(differentiate(solve)(2.0, None), 1, rtol=1e-5)
    compute_derivative = jax.jit(differentiate(solve))
    assert_allclose(compute_derivative(-1.0, sets.NonNegative()), 0, atol=1e-5)
    assert_allclose(compute_derivative(1.0, sets.NonNegative()), 1, atol=1e-5)


@pytest.mark.slow
@ignore_convergence_warnings
def test_hessian_of_solution_and_value_matches_closed_form(float64):
    def solve(center):
        result = minimize(lambda x, c: jnp.sum((x - c) ** 2), np.zeros(2), (center,), constraint=sets.L2Ball(1))
        return jnp.append(result.x, result.value)

    def solve_in_closed_form(center):
        return jnp.append(center / jnp.linalg.norm(center), (jnp.linalg.norm(center) - 1) ** 2)

    center = jnp.array([3.0, 1])
    assert_allclose(jax.jit(jax.hessian(solve))(center), jax.hessian(solve_in_closed_form)(center), atol=1e-7)


@ignore_convergence_warnings
def test_derivative_of_aux_passes_through_user_projection():
    def compute_aux(upper):
        return minimize(lambda x: ((x - 2) ** 2, x**2), 0, constraint=lambda x: jnp.minimum(x, upper), has_aux=True).aux

    assert_allclose(jax.grad(compute_aux)(1.5), 3, rtol=1e-5)


@pytest.mark.exhaustive
@ignore_convergence_warnings
def test_derivative_of_nonsmooth_or_nonunique_solution_is_nan():
    def compute_median(values):
        return minimize(lambda x: abs(x - values).sum(), 0.0, convex=True, radius=9).x

    def solve_singular_problem(c):
        return minimize(lambda x: (x.sum() - c) ** 2 + c**2, np.zeros(2))

    assert np.isnan(jax.grad(compute_median)(jnp.array([1.0, 2, 4]))).all()
    assert np.isnan(jax.grad(lambda c: solve_singular_problem(c).x.sum())(1.0))
    assert_allclose(jax.grad(lambda c: solve_singular_problem(c).value)(1.0), 2, rtol=1e-5)


@pytest.mark.exhaustive
@ignore_convergence_warnings
def test_derivative_under_vmap_is_nan_only_for_failed_solves():
    def solve_for_first_entry(target, upper, max_steps):
        constraint = sets.Simplex() & sets.Box(0, upper)
        return minimize(
            lambda x: jnp.sum((x - target) ** 4), np.zeros(3), constraint=constraint, max_steps=max_steps
        ).x[0]

    # The second problem is infeasible, and the third reaches max_steps.
    targets = jnp.tile(jnp.array([2.0, 1, 0.9]), (3, 1))
    upper_bounds = jnp.array([0.5, 0.2, 0.5])
    step_limits = jnp.array([99, 99, 1])
    derivatives = jax.jit(jax.vmap(jax.grad(solve_for_first_entry, 1)))(targets, upper_bounds, step_limits)
    assert_allclose(derivatives, [1, np.nan, np.nan], rtol=1e-5)


@pytest.mark.slow
@ignore_convergence_warnings
def test_ill_conditioned_derivative_is_accurate_or_nan():
    def fit_ridge(y, X):
        return minimize(lambda w: jnp.mean((X @ w - y) ** 2) + 1e-3 * w @ w, np.zeros(8)).x

    compute_jacobian = jax.jit(jax.jacfwd(fit_ridge))
    accurate_count = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(30, 8)) * 10 ** rng.uniform(-2, 2, 8)
        y = X @ rng.uniform(size=8)
        hessian = X.T @ X + 0.03 * np.eye(8)
        expected = np.linalg.solve(hessian, X.T)
        error = np.linalg.norm(compute_jacobian(y, X) - expected) / np.linalg.norm(expected)
        if np.isnan(error):
            assert np.linalg.cond(hessian) > 1.5e6, seed
        else:
            assert error < 1e-4, seed
            accurate_count += 1
    assert accurate_count >= 12


@pytest.mark.exhaustive
@ignore_convergence_warnings
def test_derivative_is_accurate_for_many_variables_with_different_curvatures():
    curvatures = np.geomspace(1e-2, 1e2, 1200)

    def compute_solution_sum(center):
        return minimize(lambda x: curvatures @ (x - center) ** 2, np.zeros(1200)).x.sum()

    assert_allclose(jax.grad(compute_solution_sum)(np.linspace(1, 2, 1200)), 1, atol=1e-3)


@pytest.mark.parametrize("function", [compute_square, make_exhaustive_case(integrate_decay)], ids=["square", "odeint"])
@pytest.mark.slow
def test_derivative_supports_objective_with_custom_vjp(function):
    def solve(a):
        result = minimize(lambda x: (function(x) - a) ** 2 + a**2, 0.5, method=methods.spectral_gradient())
        return jnp.stack([result.x, result.value])

    a = np.float32([0.3, 0.8])
    inverse_derivative = 0.5 / np.sqrt(a) if function is compute_square else -1 / a
    assert_allclose(jax.jit(jax.vmap(jax.jacrev(solve)))(a), np.stack([inverse_derivative, 2 * a], 1), rtol=2e-3)


@pytest.mark.exhaustive
def test_second_derivative_through_custom_vjp_is_nan():
    def compute_square_root(a):
        return minimize(lambda x: (compute_square(x) - a) ** 2, 0.5, method=methods.spectral_gradient()).x

    assert np.isnan(jax.jit(jax.grad(jax.grad(compute_square_root)))(0.3))
