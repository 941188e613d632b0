"""`minimize` on a nonsmooth objective, to a certified gap."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxgd
from benchmarks.harness import Benchmark, Call, Case

ACCURACY = 1e-6


def absolute_loss(w: Any, X: Any, y: Any) -> Any:
    return abs(X @ w - y).sum()


def build_absolute_deviation(row_count: int, column_count: int, radius: float) -> Benchmark:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, column_count))
    y = X @ rng.normal(size=column_count) + rng.laplace(size=row_count)
    estimated_optimum = 0.9 * absolute_loss(np.linalg.lstsq(X, y)[0], X, y)  # makes max_gap relative
    solve = partial(
        jaxgd.minimize,
        absolute_loss,
        np.zeros(column_count),
        (jnp.asarray(X), jnp.asarray(y)),
        constraint=jaxgd.sets.L2Ball(radius),
        convex=True,
        max_gap=ACCURACY * estimated_optimum,
    )

    @cache
    def get_lower_bound() -> Any:
        result = solve()
        return result.value - result.gap

    def make_cvxpy_call() -> Call:
        import cvxpy as cp

        def solve_with_cvxpy() -> np.ndarray:
            w = cp.Variable(column_count)
            cp.Problem(cp.Minimize(cp.norm1(X @ w - y)), [cp.norm(w) <= radius]).solve()
            return w.value

        return Call(solve_with_cvxpy)

    contenders = {"jaxgd": partial(Call, lambda: solve().x), "cvxpy": make_cvxpy_call}
    return Benchmark(contenders, lambda w: abs(absolute_loss(w, X, y) / get_lower_bound() - 1), ACCURACY)


def list_cases(scale: int) -> Iterator[Case]:
    for row_count, column_count, location, radius in (
        (200, 10, "on", 2),
        (2000 * scale, 200, "on", 10),
        (2000 * scale, 200, "inside", 30),
    ):
        name = f"nonsmooth absolute deviation {row_count}x{column_count}, optimum {location} the ball"
        build = partial(build_absolute_deviation, row_count, column_count, radius)
        yield Case(name, build, float64=True, quick=location == "on")
