"""The first call in a new process, compilation included. jaxgd's must end CONVERGED."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgd
from benchmarks import problems
from benchmarks.harness import Benchmark, Call, Case
from jaxgd import sets

ROW_COUNT = 300
COLUMN_COUNT = 50
RADIUS = 4.0
ASSET_COUNT = 30
Solve = Callable[[jax.Array, jax.Array], tuple[jax.Array, Any]]  # (X, y) → x, and whether it converged


def solve_with_jaxgd(fun: Callable[..., jax.Array], X: jax.Array, y: jax.Array) -> tuple[jax.Array, Any]:
    result = jaxgd.minimize(fun, np.zeros(COLUMN_COUNT), (X, y), constraint=sets.L1Ball(RADIUS), convex=True)
    return result.x, result.converged


def make_jaxopt_solver() -> Solve:
    import jaxopt

    def solve(X: jax.Array, y: jax.Array) -> tuple[jax.Array, Any]:
        solver = jaxopt.ProjectedGradient(problems.logistic_loss, jaxopt.projection.projection_l1_ball, maxiter=10_000)
        x, state = solver.run(np.zeros(COLUMN_COUNT, X.dtype), RADIUS, X, y)
        return x, state.error <= solver.tol

    return solve


def hinge_loss(w: jax.Array, X: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean(jnp.maximum(0, 1 - y * (X @ w)))


def solve_portfolio(*_: Any) -> tuple[jax.Array, Any]:
    """Maximises the return under limits on each asset, each sector and the variance."""
    covariance = problems.generate_covariance(ASSET_COUNT)
    mean_returns = np.random.default_rng(0).normal(5e-4, 3e-4, ASSET_COUNT)
    sectors = 1.0 * (np.arange(ASSET_COUNT) % 5 == np.arange(5)[:, None])
    risk_limit = sets.Ellipsoid(covariance / covariance.mean(), radius=0.9)
    constraint = sets.Simplex() & sets.Box(0, 0.15) & sets.Polyhedron(sectors, upper=0.3) & risk_limit
    x0 = np.full(ASSET_COUNT, 1 / ASSET_COUNT)
    result = jaxgd.minimize(lambda w: -mean_returns @ w, x0, constraint=constraint, convex=True)
    return result.x, result.converged


def differentiate_solve(solve: Solve) -> Solve:
    def compute_squared_norm(X: jax.Array, y: jax.Array) -> tuple[jax.Array, Any]:
        x, converged = solve(X, y)
        return x @ x, converged

    return jax.grad(compute_squared_norm, has_aux=True)


# Each name maps to jaxgd's solve, and the transformation that is applied to every contender's.
VARIANTS: dict[str, tuple[Solve, Callable[[Solve], Solve]]] = {
    "eager": (partial(solve_with_jaxgd, problems.logistic_loss), lambda solve: solve),
    "under jit": (partial(solve_with_jaxgd, problems.logistic_loss), jax.jit),
    "under grad": (partial(solve_with_jaxgd, problems.logistic_loss), differentiate_solve),
    "nonsmooth objective": (partial(solve_with_jaxgd, hinge_loss), lambda solve: solve),
    "portfolio on four sets": (solve_portfolio, lambda solve: solve),
}


def time_first_call(variant: str, contender: str) -> tuple[float, bool]:
    solve, transform = VARIANTS[variant]
    function = transform(solve if contender == "jaxgd" else make_jaxopt_solver())
    X, y = problems.generate_regression(ROW_COUNT, COLUMN_COUNT)
    data = jax.block_until_ready(jax.jit(lambda X, y: (X, jnp.sign(y)))(X, y))  # this also starts the compiler
    start_time = time.perf_counter()
    x, converged = jax.block_until_ready(function(*data))
    return time.perf_counter() - start_time, bool(converged) and bool(np.isfinite(x).all())


def make_subprocess_call(variant: str, contender: str) -> Call:
    if contender == "jaxopt":
        make_jaxopt_solver()  # raises if jaxopt is not installed, so that the contender is skipped

    def run_subprocess(timeout: float) -> Any:
        command = [sys.executable, "-m", "benchmarks.first_call", variant, contender]
        output = subprocess.check_output(command, cwd=Path(__file__).parents[1], timeout=timeout)
        return json.loads(output.splitlines()[-1])

    return Call(run_subprocess, note="logistic" if contender == "jaxopt" else "")


def build_first_call(variant: str) -> Benchmark:
    """jaxopt has no nonsmooth method and no such intersection, so it always fits the l1-ball logistic model."""
    contenders = {name: partial(make_subprocess_call, variant, name) for name in ("jaxgd", "jaxopt")}
    return Benchmark(contenders, lambda converged: not converged, tolerance=0, is_cold=True)


def list_cases(scale: int) -> Iterator[Case]:
    for variant in VARIANTS:
        quick = variant in ("eager", "portfolio on four sets")
        yield Case(f"first call, {variant}", partial(build_first_call, variant), quick=quick)


if __name__ == "__main__":
    print(json.dumps(time_first_call(*sys.argv[1:])))
