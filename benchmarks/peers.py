"""Other libraries' solvers for a smooth `Problem`, each as a function of its step limit."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from benchmarks import problems
from benchmarks.harness import Call
from benchmarks.problems import Problem
from jaxgd import sets

LimitedSolver = Callable[[Any, jax.Array, Any], Any]  # (max_steps, x0, args) → x

# jaxopt's line search starts at 1 and only halves, so these objectives are scaled to a curvature near 1.
_JAXOPT_OBJECTIVE_SCALES = {problems.quadratic_loss: 1e4, problems.log_wealth_loss: 1e3}


def _make_jaxopt_prox(problem: Problem) -> Callable[..., jax.Array]:
    from jaxopt import projection, prox

    constraint = problem.constraint

    def project_nuclear_ball(x: jax.Array, *_: Any) -> jax.Array:
        left, singular_values, right = jnp.linalg.svd(x, full_matrices=False)
        return left * projection.projection_l1_ball(singular_values, constraint.radius) @ right

    if problem.penalty is not None:
        return lambda x, _, step_size: prox.prox_lasso(x, problem.penalty.weight, step_size)
    if isinstance(constraint, sets.NuclearBall):
        return project_nuclear_ball
    if isinstance(constraint, sets.L1Ball):
        return lambda x, *_: projection.projection_l1_ball(x, constraint.radius)
    if isinstance(constraint, sets.Simplex):
        return lambda x, *_: projection.projection_simplex(x)
    return lambda x, *_: x if constraint is None else constraint(x)


def make_jaxopt_solver(algorithm: str, problem: Problem) -> LimitedSolver:
    """`algorithm` is "LBFGS", "LBFGSB", "FISTA" or "gradient"."""
    import jaxopt

    def compute_scaled_value(x: jax.Array, *args: Any) -> jax.Array:
        return _JAXOPT_OBJECTIVE_SCALES.get(problem.fun, 1) * problem.fun(x, *args)

    def solve(max_steps: Any, x0: jax.Array, args: Any) -> jax.Array:
        options = {"maxiter": max_steps, "tol": 0.0, "implicit_diff": False, "unroll": False}
        if algorithm == "LBFGS":
            return jaxopt.LBFGS(problem.fun, **options).run(x0, *args).params
        if algorithm == "LBFGSB":
            return jaxopt.LBFGSB(problem.fun, **options).run(x0, problem.constraint.broadcast_bounds(x0), *args).params
        solver = jaxopt.ProximalGradient(
            compute_scaled_value, _make_jaxopt_prox(problem), maxls=60, acceleration=algorithm == "FISTA", **options
        )
        return solver.run(x0, None, *args).params

    return solve


def make_optax_lbfgs_solver(problem: Problem) -> LimitedSolver:
    optimizer = optax.lbfgs(memory_size=20)

    def solve(max_steps: Any, x0: jax.Array, args: Any) -> jax.Array:
        def compute_value(x: jax.Array) -> jax.Array:
            return problem.fun(x, *args)

        def step(_: Any, carry: Any) -> Any:
            x, state = carry
            value, gradient = optax.value_and_grad_from_state(compute_value)(x, state=state)
            update, state = optimizer.update(gradient, state, x, value=value, grad=gradient, value_fn=compute_value)
            return x + update, state

        return lax.fori_loop(0, max_steps, step, (x0, optimizer.init(x0)))[0]

    return solve


def make_optimistix_solver(problem: Problem) -> LimitedSolver:
    import optimistix

    solver = (optimistix.BFGS if problem.x0.size <= 100 else optimistix.LBFGS)(0.0, 0.0)

    def compute_value(x: jax.Array, args: Any) -> jax.Array:
        return problem.fun(x, *args)

    def solve(max_steps: int, x0: jax.Array, args: Any) -> jax.Array:
        return optimistix.minimise(compute_value, solver, x0, args, max_steps=max_steps, throw=False).value

    return solve


def make_scipy_solver(problem: Problem) -> LimitedSolver:
    from scipy.optimize import Bounds, minimize

    shape = problem.x0.shape
    box = problem.constraint
    bounds = None if box is None else Bounds(box.lower, box.upper)
    value_and_grad = jax.jit(jax.value_and_grad(lambda x, args: problem.fun(x.reshape(shape), *args)))

    def solve(max_steps: int, x0: jax.Array, args: Any) -> np.ndarray:
        def evaluate(x: np.ndarray) -> tuple[np.ndarray, ...]:
            return tuple(np.asarray(part, float) for part in value_and_grad(x, args))

        options = {"maxiter": max_steps, "maxfun": 10**6, "ftol": 0, "gtol": 0, "maxcor": 20}
        result = minimize(evaluate, np.ravel(x0), jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        return result.x.reshape(shape)

    return solve


def make_sklearn_lasso_solver(problem: Problem) -> LimitedSolver:
    from sklearn.linear_model import Lasso

    X = np.asfortranarray(problem.args[0])
    y = np.asarray(problem.args[1])

    def solve(max_steps: int, *_: Any) -> np.ndarray:
        return Lasso(problem.penalty.weight, fit_intercept=False, max_iter=max_steps, tol=0).fit(X, y).coef_

    return solve


def make_cvxpy_call(problem: Problem) -> Call:
    import cvxpy as cp

    matrix, vector = (np.asarray(argument) for argument in problem.args)
    constraint = problem.constraint

    def build_objective(x: Any) -> Any:
        if problem.fun is problems.quadratic_loss:
            return 1e4 * cp.quad_form(x, cp.psd_wrap(matrix))
        if problem.fun is problems.squared_loss:
            return cp.sum_squares(matrix @ x - vector) / (2 * len(vector))
        mean_loss = cp.sum(cp.logistic(-cp.multiply(vector, matrix @ x))) / len(vector)
        return mean_loss + problem.fun.keywords["ridge"] / 2 * cp.sum_squares(x)

    def build_constraints(x: Any) -> list[Any]:
        if isinstance(constraint, sets.Simplex):
            return [x >= 0, cp.sum(x) == 1]
        if isinstance(constraint, sets.L1Ball):
            return [cp.norm1(x) <= constraint.radius]
        if isinstance(constraint, sets.Box):
            return [x >= constraint.lower, x <= constraint.upper]
        return []

    def solve() -> np.ndarray:
        x = cp.Variable(problem.x0.shape)
        penalty = 0 if problem.penalty is None else problem.penalty.weight * cp.norm1(x)
        cp.Problem(cp.Minimize(build_objective(x) + penalty), build_constraints(x)).solve(cp.CLARABEL)
        return x.value

    return Call(solve)
