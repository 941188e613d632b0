"""`minimize_path` beside coordinate descent solvers. Each gets the loosest tolerance that is accurate enough."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxgd
from benchmarks import problems
from benchmarks.harness import Benchmark, Call, Case

ACCURACY = 1e-6  # the error in the objective at each weight, divided by the objective at 0
WEIGHT_FRACTIONS = np.geomspace(1, 0.01, 50)  # of the least weight whose solution is 0


def _make_tuned_call(compute_error: Callable[[Any], float], solve: Callable[[float], Any]) -> Call:
    for tol in 1e-2 * 0.25 ** np.arange(12):
        if compute_error(solve(tol)) <= ACCURACY:
            break
    return Call(solve, (tol,), f"tol {tol:.1e}")


def _refit_model(model: Any, parameter: str, values: np.ndarray, X: Any, y: np.ndarray) -> np.ndarray:
    return np.array([model.set_params(**{parameter: value}).fit(X, y).coef_.ravel().copy() for value in values])


def _build_path(
    loss: Callable[..., Any],
    data: tuple[Any, np.ndarray],
    weights: np.ndarray,
    value_at_zero: float,
    compute_primal_and_dual: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    peers: dict[str, Callable[[float], np.ndarray]],
    has_intercept: bool = False,
) -> Benchmark:
    """Errors are measured, in NumPy, from the dual value at a very accurate solution. An intercept comes last."""
    x0 = np.zeros(data[0].shape[1] + has_intercept)
    penalty = jaxgd.penalties.L1(np.append(np.ones(len(x0) - 1), 0) if has_intercept else 1.0)

    def solve(**options: Any) -> Any:
        return jaxgd.minimize_path(loss, x0, data, penalty=penalty, weights=weights, **options).x

    def solve_certified(tol: float) -> Any:
        return solve(convex=True, max_gap=tol * value_at_zero)

    _, lower_bounds = compute_primal_and_dual(np.asarray(solve()))

    def compute_error(path: Any) -> float:
        values, _ = compute_primal_and_dual(np.asarray(path))
        return np.max(values - lower_bounds) / value_at_zero

    solvers = {"jaxgd": solve_certified} | peers
    contenders = {name: partial(_make_tuned_call, compute_error, solver) for name, solver in solvers.items()}
    contenders["jaxgd, certified"] = partial(Call, solve_certified, (ACCURACY,))
    contenders["jaxgd, default tol"] = partial(Call, solve)
    return Benchmark(contenders, compute_error, ACCURACY)


def build_lasso(row_count: int, column_count: int, correlation: float) -> Benchmark:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(column_count, row_count)).T  # column-major, which the peers require
    for j in range(1, column_count):
        X[:, j] = correlation * X[:, j - 1] + (1 - correlation**2) ** 0.5 * X[:, j]
    support = rng.permutation(column_count)[: row_count // 20]
    y = X[:, support] @ rng.normal(size=len(support)) + 0.5 * rng.normal(size=row_count)
    weights = abs(y @ X).max() / row_count * WEIGHT_FRACTIONS

    def compute_loss(w: Any, X: Any, y: Any) -> Any:
        return jnp.mean((X @ w - y) ** 2) / 2

    def compute_primal_and_dual(path: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        residuals = y - path @ X.T
        duals = residuals * np.minimum(1, weights * row_count / abs(residuals @ X).max(1))[:, None]
        values = np.mean(residuals**2, 1) / 2 + weights * abs(path).sum(1)
        return values, np.mean(duals * y - duals**2 / 2, 1)

    def solve_with_celer(tol: float) -> np.ndarray:
        from celer import celer_path

        return celer_path(X, y, "lasso", alphas=weights, tol=tol, max_iter=100)[1].T

    def solve_with_skglm(tol: float) -> np.ndarray:
        from skglm import Lasso

        return Lasso(tol=tol, fit_intercept=False).path(X, y, weights)[1].T

    def solve_with_sklearn(tol: float) -> np.ndarray:
        from sklearn.linear_model import lasso_path

        return lasso_path(X, y, alphas=weights, tol=tol, max_iter=100_000)[1].T

    peers = {"celer": solve_with_celer, "skglm": solve_with_skglm, "scikit-learn": solve_with_sklearn}
    value_at_zero = y @ y / (2 * row_count)
    return _build_path(compute_loss, (jnp.asarray(X), y), weights, value_at_zero, compute_primal_and_dual, peers)


def build_sparse_logistic(row_count: int, column_count: int) -> Benchmark:
    from scipy import special

    X, y = problems.generate_documents(row_count, column_count)
    weights = abs(X.T @ y).max() / (2 * row_count) * WEIGHT_FRACTIONS

    def compute_loss(w: Any, X: Any, y: Any) -> Any:
        return jnp.mean(jnp.logaddexp(0, -y * (X @ w)))

    def compute_primal_and_dual(path: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        margins = y[:, None] * (X @ path.T)
        duals = special.expit(-margins)
        duals *= np.minimum(1, weights * row_count / abs(X.T @ (y[:, None] * duals)).max(0))
        values = np.logaddexp(0, -margins).mean(0) + weights * abs(path).sum(1)
        return values, np.mean(special.entr(duals) + special.entr(1 - duals), 0)

    def solve_with_celer(tol: float) -> np.ndarray:
        from celer import celer_path

        return celer_path(X, y, "logreg", alphas=weights * row_count, tol=tol, max_iter=100)[1].T

    def solve_with_skglm(tol: float) -> np.ndarray:
        from skglm import SparseLogisticRegression

        model = SparseLogisticRegression(tol=tol, fit_intercept=False, warm_start=True, max_iter=100)
        return _refit_model(model, "alpha", weights, X, y)

    def solve_with_sklearn(tol: float) -> np.ndarray:
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(l1_ratio=1, solver="liblinear", fit_intercept=False, tol=tol, random_state=0)
        return _refit_model(model, "C", 1 / (row_count * weights), X, y)

    peers = {"celer": solve_with_celer, "skglm": solve_with_skglm, "scikit-learn": solve_with_sklearn}
    return _build_path(compute_loss, (X.tocsr(), y), weights, np.log(2), compute_primal_and_dual, peers)


def build_sparse_logistic_with_intercept(row_count: int, column_count: int) -> Benchmark:
    from scipy import special

    X, y = problems.generate_documents(row_count, column_count)
    weights = abs(X.T @ ((y > 0) - np.mean(y > 0))).max() / row_count * np.geomspace(1, 0.01, 20)

    def compute_loss(x: Any, X: Any, y: Any) -> Any:
        return jnp.mean(jnp.logaddexp(0, -y * (X @ x[:-1] + x[-1])))

    def compute_primal_and_dual(path: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        margins = y[:, None] * (X @ path[:, :-1].T + path[:, -1])
        duals = special.expit(-margins)
        # The intercept requires both classes to have the same sum of duals.
        positive_sum = duals[y > 0].sum(0)
        negative_sum = duals[y < 0].sum(0)
        duals *= np.minimum(positive_sum, negative_sum) / np.where(y[:, None] > 0, positive_sum, negative_sum)
        duals *= np.minimum(1, weights * row_count / abs(X.T @ (y[:, None] * duals)).max(0))
        values = np.logaddexp(0, -margins).mean(0) + weights * abs(path[:, :-1]).sum(1)
        return values, np.mean(special.entr(duals) + special.entr(1 - duals), 0)

    def solve_with_skglm(tol: float) -> np.ndarray:
        from skglm import SparseLogisticRegression

        model = SparseLogisticRegression(tol=tol, fit_intercept=True, warm_start=True, max_iter=100)
        fits = (model.set_params(alpha=weight).fit(X, y) for weight in weights)
        return np.array([np.append(fit.coef_, fit.intercept_) for fit in fits])

    peers = {"skglm": solve_with_skglm}
    data = (X.tocsr(), y)
    return _build_path(compute_loss, data, weights, np.log(2), compute_primal_and_dual, peers, has_intercept=True)


def list_cases(scale: int) -> Iterator[Case]:
    for kind, correlation in (("independent", 0.0), ("correlated", 0.6)):
        name = f"path lasso 500x{5000 * scale}, {kind} columns"
        yield Case(name, partial(build_lasso, 500, 5000 * scale, correlation), float64=True, quick=not correlation)
    row_count = 16_000 * scale
    name = f"path sparse logistic {row_count}x62000"
    yield Case(name, partial(build_sparse_logistic, row_count, 62_000), float64=True)
    yield Case(f"{name}, intercept", partial(build_sparse_logistic_with_intercept, row_count, 62_000), float64=True)
