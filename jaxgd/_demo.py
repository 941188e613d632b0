"""Compares the projected subgradient method (`lipschitz_gd`) with the default method on one problem."""

import argparse
import importlib
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgd


def compute_logistic_loss(w: jax.Array, X: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean(jnp.logaddexp(0, -y * (X @ w)))


def run_comparison(
    title: str, load_data: Callable[[], tuple[np.ndarray, np.ndarray]], radius: float, epsilon: float
) -> None:
    """Runs a command that fits logistic regression in an l1 ball. `load_data` returns features, and labels of ±1."""
    parser = argparse.ArgumentParser(description=title)
    parser.add_argument("--plot", metavar="FILE", help="plot error, gap and the theorem's bound (needs jaxgd[plot])")
    plot_path = parser.parse_args().plot
    if plot_path:
        importlib.import_module("matplotlib")  # fails before the solves if it is not installed

    X, y = load_data()
    # The gradient is Xᵀr/n with every |rᵢ| ≤ 1, and the l1 ball lies in the Euclidean ball of the same radius.
    lipschitz = float(np.linalg.norm(X, 2) / np.sqrt(len(X)))
    theorem_method = jaxgd.methods.lipschitz_gd(radius=radius, lipschitz=lipschitz, epsilon=epsilon)
    options_by_name: dict[str, dict[str, Any]] = {"theorem": {"method": theorem_method}, "default": {"max_gap": 1e-5}}
    x0 = jnp.zeros(X.shape[1])
    args = jnp.asarray(X), jnp.asarray(y)

    def solve(**options: Any) -> jaxgd.Result:
        ball = jaxgd.sets.L1Ball(radius)
        return jaxgd.minimize(compute_logistic_loss, x0, args, constraint=ball, convex=True, **options)

    def time_solve(**options: Any) -> tuple[jaxgd.Result, float]:
        start_time = time.perf_counter()
        result = jax.block_until_ready(solve(**options))
        return result, time.perf_counter() - start_time

    device = jax.devices()[0].device_kind
    print(f"{title}: {len(X)} examples, {X.shape[1]} features, |w|_1 <= {radius}")
    print(f"device: {device}. The theorem bounds the error by {epsilon} after {theorem_method.steps} steps.\n")
    print(f"{'method':10}{'steps':>8}{'first call':>12}{'warm time':>12}{'value':>12}{'certified gap':>15}")
    for name, options in options_by_name.items():
        _, first_time = time_solve(**options)
        result, warm_time = time_solve(**options)
        print(f"{name:10}{result.steps:8}{first_time:10.3f} s{warm_time:10.3f} s{result.value:12.6f}{result.gap:15.1e}")
    if plot_path:
        histories = {name: solve(history=True, **options).history for name, options in options_by_name.items()}
        _plot_convergence(histories, theorem_method, plot_path)


def _plot_convergence(histories: dict[str, Any], theorem_method: jaxgd.methods.lipschitz_gd, path: str) -> None:
    """Plots the error and certified gap of each `History`, and the theorem's bound R²/(2ηt) + ηG²/2."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    optimum = min(history.best[-1] for history in histories.values())
    for (name, history), color in zip(histories.items(), ("C0", "C1"), strict=True):
        error = np.asarray(history.best - optimum)
        axes.loglog(history.step, np.where(error > 0, error, np.nan), color, label=f"{name}: error")
        axes.loglog(history.step, history.gap, color + "--", label=f"{name}: certified gap")
    steps = np.arange(1, theorem_method.steps + 1)
    step_size = theorem_method.step_size
    bound = theorem_method.radius**2 / (2 * step_size * steps) + step_size * theorem_method.lipschitz**2 / 2
    axes.loglog(steps, bound, "k:", label="theorem's bound")
    axes.set(xlabel="step", ylabel="suboptimality")
    axes.legend()
    figure.savefig(path, dpi=100)
