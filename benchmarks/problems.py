"""Smooth problems, generated from seeds or shipped with scikit-learn."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import penalties, sets


@dataclass
class Problem:
    fun: Callable[..., jax.Array]
    x0: Any
    args: tuple[Any, ...]
    constraint: sets.Set | None = None
    penalty: penalties.Penalty | None = None

    def __post_init__(self) -> None:
        self.x0, self.args = jax.tree.map(jnp.asarray, (self.x0, self.args))


def logistic_loss(w: jax.Array, X: Any, y: jax.Array, ridge: float = 0.0) -> jax.Array:
    return jnp.mean(jnp.logaddexp(0, -y * (X @ w))) + ridge / 2 * jnp.sum(w**2)


def squared_loss(w: jax.Array, X: Any, y: jax.Array) -> jax.Array:
    return jnp.mean((X @ w - y) ** 2) / 2


def quadratic_loss(x: jax.Array, P: jax.Array, q: jax.Array) -> jax.Array:
    return x @ (P @ x) / 2 + q @ x


def log_wealth_loss(portfolio: jax.Array, price_relatives: jax.Array) -> jax.Array:
    return -jnp.mean(jnp.log(price_relatives @ portfolio))


def masked_squared_loss(matrix: jax.Array, observed: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.sum(mask * (matrix - observed) ** 2) / 2


def generate_regression(row_count: int, column_count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Returns correlated features, and a noisy response to a tenth of them."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, column_count))
    X += rng.normal(size=(row_count, 8)) @ rng.normal(size=(8, column_count)) / 3
    true_weights = rng.normal(size=column_count) * (rng.uniform(size=column_count) < 0.1)
    signal = X @ true_weights
    return X, signal + 0.3 * signal.std() * rng.normal(size=row_count)


@jax.jit(static_argnums=(0, 1))
def generate_regression_on_device(row_count: int, column_count: int) -> tuple[jax.Array, jax.Array]:
    """Draws from the distribution of `generate_regression`, at sizes for which the host would take minutes."""
    keys = iter(jax.random.split(jax.random.key(0), 6))

    def draw_normal(*shape: int) -> jax.Array:
        return jax.random.normal(next(keys), shape)

    X = draw_normal(row_count, column_count) + draw_normal(row_count, 8) @ draw_normal(8, column_count) / 3
    signal = X @ (draw_normal(column_count) * (jax.random.uniform(next(keys), (column_count,)) < 0.1))
    return X, signal + 0.3 * signal.std() * draw_normal(row_count)


def generate_documents(row_count: int, column_count: int) -> tuple[Any, np.ndarray]:
    """Returns word counts and labels: 100 draws for each row, from a Zipf law without its most frequent words."""
    from scipy import sparse

    rng = np.random.default_rng(0)
    frequencies = 1 / (np.arange(column_count) + 50)
    rows = np.repeat(np.arange(row_count), 100)
    columns = rng.choice(column_count, len(rows), p=frequencies / frequencies.sum())
    counts = rng.geometric(0.6, len(rows)).astype(float)
    X = sparse.csc_matrix((counts, (rows, columns)), (row_count, column_count))
    true_weights = rng.normal(size=column_count) * (rng.uniform(size=column_count) < 0.05)
    return X, np.where(X @ true_weights + rng.logistic(size=row_count) > 0, 1.0, -1)


def generate_covariance(asset_count: int, seed: int = 0) -> np.ndarray:
    """Returns the daily covariances of a three-factor market."""
    rng = np.random.default_rng(seed)
    loadings = rng.normal([1, 0, 0], 0.4, size=(asset_count, 3))
    return 1e-4 * (loadings @ loadings.T + np.diag(rng.uniform(0.3, 2, asset_count)))


def load_dataset(name: str, standardize: bool = True) -> tuple[np.ndarray, np.ndarray]:
    from sklearn import datasets

    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    if standardize:
        X = (X - X.mean(0)) / np.maximum(X.std(0), 1e-9)
    return X, y.astype(float)


def make_cancer_logistic(constraint: sets.Set | None, ridge: float, standardize: bool = True) -> Problem:
    X, y = load_dataset("breast_cancer", standardize)
    return Problem(partial(logistic_loss, ridge=ridge), np.zeros(30), (X, 2 * y - 1), constraint)


def make_diabetes_lasso() -> Problem:
    X, y = load_dataset("diabetes")
    return Problem(squared_loss, np.zeros(10), (X, y - y.mean()), penalty=penalties.L1(0.2))


def make_digits_softmax() -> Problem:
    X, y = load_dataset("digits", standardize=False)

    def softmax_loss(W: jax.Array, X: jax.Array, labels: jax.Array) -> jax.Array:
        return -jnp.sum(labels * jax.nn.log_softmax(X @ W)) / len(X) + 5e-4 * jnp.sum(W**2)

    return Problem(softmax_loss, np.zeros((64, 10)), (X / 16, np.eye(10)[y.astype(int)]))


def make_l1_logistic(row_count: int, column_count: int, generate: Callable[..., Any] = generate_regression) -> Problem:
    X, y = generate(row_count, column_count)
    return Problem(logistic_loss, np.zeros(column_count), (X, jnp.sign(y)), sets.L1Ball(column_count / 12))


def make_lasso(row_count: int, column_count: int, generate: Callable[..., Any] = generate_regression) -> Problem:
    X, y = generate(row_count, column_count)
    weight = 0.01 * float(abs(y @ X).max()) / row_count
    return Problem(squared_loss, np.zeros(column_count), (X, y), penalty=penalties.L1(weight))


def make_box_least_squares(row_count: int, column_count: int) -> Problem:
    return Problem(squared_loss, np.zeros(column_count), generate_regression(row_count, column_count), sets.Box(0, 1))


def make_minimum_variance(asset_count: int) -> Problem:
    args = (generate_covariance(asset_count), np.zeros(asset_count))
    return Problem(quadratic_loss, np.full(asset_count, 1 / asset_count), args, sets.Simplex())


def make_log_optimal_portfolio(day_count: int, asset_count: int) -> Problem:
    rng = np.random.default_rng(0)
    returns = rng.multivariate_normal(np.full(asset_count, 5e-4), 9 * generate_covariance(asset_count), day_count)
    return Problem(log_wealth_loss, np.full(asset_count, 1 / asset_count), (np.exp(returns),), sets.Simplex())


def make_matrix_completion(size: int) -> Problem:
    rng = np.random.default_rng(0)
    low_rank = rng.normal(size=(size, 4)) @ rng.normal(size=(4, size))
    observed = low_rank + 0.1 * rng.normal(size=(size, size))
    mask = 1.0 * (rng.uniform(size=(size, size)) < 0.3)
    ball = sets.NuclearBall(0.9 * np.linalg.norm(low_rank, "nuc"))
    return Problem(masked_squared_loss, np.zeros((size, size)), (observed, mask), ball)


def make_sparse_logistic(row_count: int, column_count: int) -> Problem:
    from jax.experimental.sparse import BCOO  # it needs SciPy

    rng = np.random.default_rng(0)
    nonzero_count = 30 * row_count
    columns = (column_count * rng.uniform(size=nonzero_count) ** 3).astype(np.int32)  # a few are frequent, as in text
    indices = np.c_[np.arange(nonzero_count) // 30, columns]
    X = BCOO((jnp.ones(nonzero_count), indices), shape=(row_count, column_count))
    true_weights = rng.normal(size=column_count) / (1 + np.arange(column_count) / 300)
    y = np.sign(X @ true_weights + rng.normal(size=row_count))
    return Problem(logistic_loss, np.zeros(column_count), (X, y), sets.L1Ball(200))


def list_smooth_problems(scale: int) -> dict[str, Callable[[], Problem]]:
    return {
        "lasso, diabetes (10)": make_diabetes_lasso,
        "l1-ball logistic, breast cancer (30)": lambda: make_cancer_logistic(sets.L1Ball(10), 0),
        "unscaled logistic, breast cancer (30)": lambda: make_cancer_logistic(None, 1e-3, standardize=False),
        "unscaled box logistic, breast cancer (30)": lambda: make_cancer_logistic(sets.Box(-1, 1), 1e-3, False),
        "softmax, digits (640)": make_digits_softmax,
        "minimum variance (200)": lambda: make_minimum_variance(200),
        "log-optimal portfolio (40)": lambda: make_log_optimal_portfolio(5000 * scale, 40),
        "l1-ball logistic (120)": lambda: make_l1_logistic(10_000 * scale, 120),
        "box least squares (500)": lambda: make_box_least_squares(1000 * scale, 500),
        "lasso (5000)": lambda: make_lasso(1000 * scale, 5000),
        "matrix completion (10000)": lambda: make_matrix_completion(100),
        "sparse l1-ball logistic (100000)": lambda: make_sparse_logistic(20_000 * scale, 100_000),
    }
