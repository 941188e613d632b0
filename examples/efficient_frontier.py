"""Computes an efficient frontier with one vectorised call. Pass a file name to save a plot."""

import sys

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxgd
from jaxgd import sets

rng = np.random.default_rng(0)
loadings = rng.normal([1, 0, 0], 0.4, size=(30, 3))
covariance = 1e-4 * (loadings @ loadings.T + np.diag(rng.uniform(0.3, 2, 30)))  # of daily returns
returns = rng.normal(3e-4 * loadings[:, 0], 2e-4)


def minimize_variance(target_return):
    constraint = sets.Simplex() & sets.Halfspace(-returns, -target_return)
    return jaxgd.minimize(lambda x: x @ covariance @ x, np.ones(30), constraint=constraint, convex=True)


target_returns = np.linspace(returns.mean(), 0.999 * returns.max(), 200)
frontier = jax.jit(jax.vmap(minimize_variance))(target_returns)
print(f"{frontier.converged.sum()} of 200 converged; largest relative gap {max(frontier.gap / frontier.value):.0e}")

if len(sys.argv) > 1:
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.plot(np.sqrt(frontier.value), target_returns, label="frontier")
    axes.plot(np.sqrt(np.diag(covariance)), returns, ".", label="assets")
    axes.set(xlabel="daily standard deviation", ylabel="daily return")
    axes.legend()
    figure.savefig(sys.argv[1])
