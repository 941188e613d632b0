"""Linear regression: data, losses and a reference solver."""

import jax.numpy as jnp
import numpy as np
from scipy.optimize import linprog

from tests.support.reference import round_to_float32


def make_regression(seed, row_count=40, column_count=3):
    """Returns Gaussian features whose first column is all ones, and noisy linear targets."""
    rng = np.random.default_rng(seed)
    X = np.c_[np.ones(row_count), rng.normal(size=(row_count, column_count - 1))]
    y = X @ rng.normal(size=column_count) + rng.normal(size=row_count)
    return round_to_float32(X), round_to_float32(y)


def compute_mean_squared_error(w, X, y):
    return jnp.mean((X @ w - y) ** 2)


def compute_mean_absolute_error(w, X, y):
    return abs(X @ w - y).mean()


def compute_max_absolute_error(w, X, y):
    return abs(X @ w - y).max()


def compute_min_mean_absolute_error(X, y):
    """Returns the optimum of least absolute deviations, from HiGHS."""
    row_count, column_count = X.shape
    bounds = [(None, None)] * column_count + [(0, None)] * 2 * row_count
    costs = np.r_[np.zeros(column_count), np.ones(2 * row_count) / row_count]
    return linprog(costs, A_eq=np.c_[X, np.eye(row_count), -np.eye(row_count)], b_eq=y, bounds=bounds).fun
