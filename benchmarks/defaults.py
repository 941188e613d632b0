"""Solves as users run them: float32 and default settings, eager and under `jit`. On a CPU the large ones shrink.

jaxgd decides for itself when to stop. Each peer gets the least step limit that reaches the same accuracy.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgd
from benchmarks import constraints, peers, problems, solvers
from benchmarks.harness import Benchmark, Call, Case, make_jitted_call, select_size
from benchmarks.problems import Problem
from jaxgd import penalties, sets

ACCURACY = 1e-5  # relative to the initial error: the default `tol` in float32
BATCH_ACCURACY = 1e-3  # of each member's x
PROGRAM_ACCURACY = 1e-4  # of a linear program's value and constraints


def list_jaxgd_contenders(solve: Callable[..., Any], *arguments: Any) -> dict[str, Callable[[], Call]]:
    return {"jaxgd": partial(make_jitted_call, solve, *arguments), "jaxgd, eager": partial(Call, solve, arguments)}


def build_smooth(make_problem: Callable[..., Problem], *shape: int) -> Benchmark:
    problem = make_problem(*shape, problems.generate_regression_on_device)
    compute_error = solvers.make_error_function(problem)

    def solve(x0: jax.Array, args: Any) -> jax.Array:
        return jaxgd.minimize(problem.fun, x0, args, constraint=problem.constraint, penalty=problem.penalty).x

    contenders = list_jaxgd_contenders(solve, problem.x0, problem.args)
    for algorithm in ("FISTA", "gradient"):
        make_solver = partial(peers.make_jaxopt_solver, algorithm)
        contenders[f"jaxopt {algorithm}"] = partial(
            solvers.make_tuned_call, make_solver, problem, compute_error, ACCURACY
        )
    return Benchmark(contenders, compute_error, ACCURACY)


def build_absolute_deviation(row_count: int, column_count: int) -> Benchmark:
    """No JAX library has a method for a nonsmooth objective, so the peer is HiGHS, on the dual linear program."""
    from scipy.optimize import linprog

    X, y = problems.generate_regression(row_count, column_count)

    def compute_loss(w: Any, X: Any, y: Any) -> Any:
        return abs(X @ w - y).mean()

    def solve(X: jax.Array, y: jax.Array) -> jax.Array:
        return jaxgd.minimize(compute_loss, jnp.zeros(column_count), (X, y)).x

    def solve_with_highs() -> np.ndarray:
        return -linprog(-y, A_eq=X.T, b_eq=np.zeros(column_count), bounds=(-1, 1)).eqlin.marginals

    optimum = compute_loss(solve_with_highs(), X, y)
    initial_error = abs(y).mean() - optimum
    return Benchmark(
        contenders=list_jaxgd_contenders(solve, jnp.asarray(X), jnp.asarray(y))
        | {"HiGHS": partial(Call, solve_with_highs)},
        compute_error=lambda w: abs(compute_loss(np.asarray(w, float), X, y) - optimum) / initial_error,
        tolerance=10 * ACCURACY,
    )


def build_lasso_path(row_count: int, column_count: int) -> Benchmark:
    """The peer is jaxopt's FISTA in a scan over the weights, with warm starts."""
    X, y = problems.generate_regression_on_device(row_count, column_count)
    weights = np.geomspace(1, 0.01, 20, dtype=np.float32) * float(abs(y @ X).max()) / row_count
    x0 = jnp.zeros(column_count)

    def solve(X: jax.Array, y: jax.Array, **options: Any) -> jax.Array:
        path = jaxgd.minimize_path(
            problems.squared_loss, x0, (X, y), penalty=penalties.L1(), weights=weights, **options
        )
        return path.x

    @jax.jit
    def compute_values(path: jax.Array, X: jax.Array, y: jax.Array) -> jax.Array:
        residuals = jnp.matmul(path, X.T, precision="highest") - y
        return jnp.mean(residuals**2, 1) / 2 + weights * abs(path).sum(1)

    optima = compute_values(solve(X, y, tol=1e-7), X, y)

    def compute_error(path: jax.Array) -> jax.Array:
        return abs(compute_values(path, X, y) - optima).max() / (jnp.mean(y**2) / 2)

    def make_jaxopt_solver(_: Problem) -> peers.LimitedSolver:
        import jaxopt

        def solve_path(max_steps: Any, x0: jax.Array, args: Any) -> jax.Array:
            options = {"maxiter": max_steps, "tol": 0.0, "maxls": 60, "implicit_diff": False, "unroll": False}
            solver = jaxopt.ProximalGradient(problems.squared_loss, jaxopt.prox.prox_lasso, **options)
            return lax.scan(lambda x, weight: (solver.run(x, weight, *args).params,) * 2, x0, weights)[1]

        return solve_path

    problem = Problem(problems.squared_loss, x0, (X, y))
    peer = partial(solvers.make_tuned_call, make_jaxopt_solver, problem, compute_error, ACCURACY)
    return Benchmark(list_jaxgd_contenders(solve, X, y) | {"jaxopt FISTA": peer}, compute_error, ACCURACY)


def build_linear_program(node_count: int) -> Benchmark:
    """A minimum-cost flow whose costs and demands are derived from a chosen primal-dual solution."""
    from jax.experimental.sparse import BCOO

    rng = np.random.default_rng(0)
    A, capacities = constraints.generate_network(rng, node_count)
    arc_count = len(capacities)
    sides = rng.choice([-1, 0, 1], arc_count, p=[0.5, 0.2, 0.3])  # at 0, basic, or at capacity
    flow = np.select([sides < 0, sides > 0], [0, capacities], rng.uniform(0, capacities))
    costs = A.T @ rng.normal(size=node_count) - sides * rng.uniform(0.1, 1, arc_count)
    demands = A @ flow
    program = constraints.Program(None, costs, 0.0, A, demands, demands, np.zeros(arc_count), capacities)
    compute_error = constraints.make_error_function(program, program.compute_value(flow))

    def solve(A: Any, costs: jax.Array, demands: jax.Array, capacities: jax.Array) -> jax.Array:
        terms = {"constraint": sets.Box(0, capacities), "subject_to": sets.EqualTo(demands).of(A)}
        return jaxgd.minimize(jnp.dot, jnp.zeros(arc_count), (costs,), **terms).x

    def make_mpax_call() -> Call:
        for tol in PROGRAM_ACCURACY * 0.25 ** np.arange(3):
            call = constraints.make_mpax_call(program, float(tol), max_steps=20_000)
            if compute_error(call.function(*call.arguments)) <= PROGRAM_ACCURACY:
                break
        return call

    arguments = (BCOO.from_scipy_sparse(A), *map(jnp.asarray, (costs, demands, capacities)))
    contenders = list_jaxgd_contenders(solve, *arguments) | {"MPAX": make_mpax_call}
    return Benchmark(contenders, compute_error, PROGRAM_ACCURACY)


def build_curve_fits(batch_size: int, point_count: int = 64) -> Benchmark:
    """Fits a Gaussian peak on a constant background. The error is each fit's loss relative to its true parameters'."""
    rng = np.random.default_rng(0)
    grid = jnp.linspace(-1, 1, point_count)
    x0 = jnp.array([1.0, 0.0, 0.3, 0.0])

    def compute_residuals(parameters: jax.Array, observed: jax.Array) -> jax.Array:
        height, center, width, background = parameters
        return height * jnp.exp(-(((grid - center) / width) ** 2) / 2) + background - observed

    def compute_loss(parameters: jax.Array, observed: jax.Array) -> jax.Array:
        return jnp.sum(compute_residuals(parameters, observed) ** 2) / 2

    true_parameters = jnp.asarray(rng.uniform([0.7, -0.2, 0.2, -0.1], [1.5, 0.2, 0.4, 0.1], (batch_size, 4)))
    noise = jnp.asarray(rng.normal(0, 0.05, (batch_size, point_count)))
    observed = jax.vmap(compute_residuals)(true_parameters, noise)
    true_losses = jnp.sum(noise**2, 1) / 2

    def solve(observed: jax.Array) -> jax.Array:
        return jaxgd.minimize(compute_loss, x0, (observed,)).x

    def make_optimistix_call() -> Call:
        import optimistix

        def solve_one(observed: jax.Array) -> jax.Array:
            solver = optimistix.LevenbergMarquardt(rtol=1e-3, atol=1e-3)
            return optimistix.least_squares(compute_residuals, solver, x0, observed, throw=False).value

        return make_jitted_call(jax.vmap(solve_one), observed)

    return Benchmark(
        contenders={"jaxgd": partial(make_jitted_call, jax.vmap(solve), observed), "optimistix": make_optimistix_call},
        compute_error=lambda fits: (jax.vmap(compute_loss)(fits, observed) / true_losses - 1).max(),
        tolerance=BATCH_ACCURACY,
    )


def list_cases(scale: int) -> Iterator[Case]:
    for name, make_problem, shape, quick in (
        ("l1-ball logistic", problems.make_l1_logistic, (600, 40), True),
        ("l1-ball logistic", problems.make_l1_logistic, select_size((5000, 100), (50_000, 500)), False),
        ("l1-ball logistic", problems.make_l1_logistic, select_size((20_000, 200), (500_000, 2000)), True),
        ("lasso", problems.make_lasso, select_size((400, 2500), (8000, 50_000)), False),
    ):
        yield Case(f"default {name} {shape[0]}x{shape[1]}", partial(build_smooth, make_problem, *shape), quick=quick)
    yield Case("default absolute deviation 2000x50", partial(build_absolute_deviation, 2000, 50))
    shape = select_size((200, 1000), (4000, 20_000))
    yield Case(f"default lasso path {shape[0]}x{shape[1]}", partial(build_lasso_path, *shape))
    node_count = select_size(2000, 200_000)
    yield Case(f"default linear program, {5 * node_count} variables", partial(build_linear_program, node_count))
    batch_size = select_size(1000, 100_000)
    yield Case(f"default batch of {batch_size} curve fits", partial(build_curve_fits, batch_size))
