"""Solves under `vmap` and `grad`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgd
from benchmarks import problems
from benchmarks.harness import Benchmark, Call, Case, get_device_scale, make_jitted_call
from jaxgd import sets
from jaxgd._backend.precision import use_full_precision

ACCURACY = 1e-3
_JAXOPT_STEP_LIMITS = (5, 7, 10, 14, 20, 30, 45, 70, 100, 150, 230, 350, 500, 750)


def solve_with_jaxgd(P: jax.Array, q: jax.Array) -> jax.Array:
    return jaxgd.minimize(problems.quadratic_loss, jnp.ones_like(q), (P, q), constraint=sets.Simplex(), convex=True).x


def solve_with_jaxopt(max_steps: Any, P: jax.Array, q: jax.Array) -> jax.Array:
    import jaxopt

    options = {"tol": 0.0, "maxiter": max_steps, "unroll": False}
    solver = jaxopt.ProjectedGradient(problems.quadratic_loss, jaxopt.projection.projection_simplex, **options)
    return solver.run(jnp.ones_like(q) / len(q), 1.0, P, q).params


def solve_on_support(P: np.ndarray, q: np.ndarray, x: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
    """Solves the KKT system on the support of x, for the solution and the gradient of cotangent·x in q."""
    support = np.flatnonzero(x > 0)
    kkt_matrix = np.block([[P[np.ix_(support, support)], np.ones((len(support), 1))], [np.ones(len(support)), 0]])
    right_sides = np.c_[np.r_[-q[support], 1], np.r_[-cotangent[support], 0]]
    solutions = np.zeros((2, len(q)))
    solutions[:, support] = np.linalg.solve(kkt_matrix, right_sides)[:-1].T
    return solutions


def build_portfolios(batch_size: int, asset_count: int, is_gradient: bool) -> Benchmark:
    """Simplex QPs, whose covariances are scaled to about 1, as jaxopt needs."""
    rng = np.random.default_rng(0)
    P = np.stack([1e4 * problems.generate_covariance(asset_count, seed) for seed in range(batch_size)])
    q = rng.normal(size=(batch_size, asset_count)) * 3 / asset_count
    cotangent = rng.normal(size=asset_count)
    with jax.enable_x64(True):
        solutions = np.asarray(jax.vmap(solve_with_jaxgd)(P, q))
    expected = np.stack(
        [solve_on_support(*member, cotangent)[int(is_gradient)] for member in zip(P, q, solutions, strict=True)]
    )
    data = (jnp.asarray(P), jnp.asarray(q))

    def run_batch(solve: Callable[..., jax.Array], P: jax.Array, q: jax.Array) -> jax.Array:
        function = jax.grad(lambda P, q: cotangent @ solve(P, q), 1) if is_gradient else solve
        return jax.vmap(function)(P, q) if batch_size > 1 else function(P[0], q[0])[None]

    def compute_error(actual: jax.Array) -> float:
        # A few members lie within rounding error of a change of support, where the gradient jumps.
        return np.quantile(np.abs(actual - expected).max(1) / np.abs(expected).max(), 0.98)

    def run_jaxopt(max_steps: Any, *data: jax.Array) -> jax.Array:
        with use_full_precision():  # TF32 products would not reach the accuracy
            return run_batch(partial(solve_with_jaxopt, max_steps), *data)

    def make_jaxopt_call() -> Call:
        probe = jax.jit(run_jaxopt)
        for max_steps in _JAXOPT_STEP_LIMITS:
            if compute_error(probe(max_steps, *data)) <= ACCURACY:
                break
        return make_jitted_call(partial(run_jaxopt, max_steps), *data, note=f"{max_steps} steps")

    contenders = {
        "jaxgd": partial(make_jitted_call, partial(run_batch, solve_with_jaxgd), *data),
        "jaxopt": make_jaxopt_call,
    }
    return Benchmark(contenders, compute_error, ACCURACY)


def build_frontier(point_count: int, asset_count: int) -> Benchmark:
    P = 2 * problems.generate_covariance(asset_count)
    mean_returns = np.random.default_rng(0).normal(5e-4, 3e-4, asset_count)
    targets = np.linspace(mean_returns.mean(), mean_returns.max() - 1e-6, point_count)

    def solve_point(target: jax.Array) -> Any:
        constraint = sets.Simplex() & sets.Hyperplane(mean_returns, target)
        args = (P, np.zeros(asset_count))
        result = jaxgd.minimize(
            problems.quadratic_loss, np.ones(asset_count), args, constraint=constraint, convex=True, max_gap=1e-11
        )
        return result.value, result.gap

    def make_cvxpy_call() -> Call:
        import cvxpy as cp

        x = cp.Variable(asset_count)
        target = cp.Parameter()
        constraints = [x >= 0, cp.sum(x) == 1, 1e3 * mean_returns @ x == 1e3 * target]
        problem = cp.Problem(cp.Minimize(cp.quad_form(x, 1e4 * P / 2)), constraints)

        def solve(value: float) -> float:
            target.value = value
            return problem.solve(cp.CLARABEL) / 1e4

        return Call(lambda: (np.array([solve(value) for value in targets]), None))

    values, gaps = jax.vmap(solve_point)(targets)
    contenders = {"jaxgd": partial(make_jitted_call, jax.vmap(solve_point), targets), "cvxpy loop": make_cvxpy_call}
    return Benchmark(contenders, lambda output: np.abs(output[0] / (values - gaps) - 1).max(), 1e-6)


def list_cases(scale: int) -> Iterator[Case]:
    batch_size = 512 * scale * min(get_device_scale(), 8)
    for kind, is_gradient in (("solve", False), ("gradient", True)):
        name = f"batch {kind}, {batch_size} portfolios of 30"
        yield Case(name, partial(build_portfolios, batch_size, 30, is_gradient))
        yield Case(f"large {kind}, a portfolio of 2000", partial(build_portfolios, 1, 2000, is_gradient))
    yield Case(f"batch frontier, {2000 * scale} points of 85", partial(build_frontier, 2000 * scale, 85), float64=True)
