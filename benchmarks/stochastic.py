"""`minimize_stochastic` and `minimize_online`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxgd
from benchmarks import problems
from benchmarks.harness import Benchmark, Call, Case, get_device_scale, is_cpu, make_jitted_call, select_size
from jaxgd import methods, sets

EPOCH_COUNT = 3
FEATURE_COUNT = 100


def example_loss(w: jax.Array, example: Any, ridge: float = 0.0) -> jax.Array:
    features, label = example
    return jnp.logaddexp(0, -label * (features @ w)) + (ridge / 2 * w @ w if ridge else 0)


def generate_classification(row_count: int, ridge: float) -> tuple[Any, jax.Array, Callable[[Any], Any]]:
    """Returns the data, the initial point, and a function that computes a point's relative error."""
    X, y = problems.generate_regression(row_count, FEATURE_COUNT)
    data = (jnp.asarray(X / 3), jnp.asarray(np.sign(y)))
    x0 = jnp.zeros(FEATURE_COUNT)
    optimum = jaxgd.minimize(problems.logistic_loss, x0, (*data, ridge)).value
    return data, x0, lambda w: problems.logistic_loss(jnp.ravel(w), *data, ridge) / optimum - 1


def make_sklearn_sgd_call(step_size: float, data: Any) -> Call:
    from sklearn.linear_model import SGDClassifier

    options = {"penalty": None, "fit_intercept": False, "tol": None, "learning_rate": "constant", "random_state": 0}
    model = SGDClassifier("log_loss", max_iter=EPOCH_COUNT, eta0=step_size, **options)
    return Call(lambda X, y: model.fit(X, y).coef_, jax.device_get(data))


def build_sparse_epoch(row_count: int, column_count: int) -> Benchmark:
    """Batch size 1, called eagerly on a SciPy matrix. Both contenders should reach about the same loss."""
    X, y = problems.generate_documents(row_count, column_count)
    step_size = 0.01
    data = (X.tocsr().astype(np.float32), np.float32(y))
    x0 = jnp.zeros(column_count)
    options = {"method": methods.gradient_descent(step_size), "batch_size": 1, "epochs": EPOCH_COUNT, "key": 0}

    def train(data: Any) -> jax.Array:
        return jaxgd.minimize_stochastic(example_loss, x0, data, **options).x

    def compute_loss(w: Any) -> float:
        return np.logaddexp(0, -y * (X @ np.ravel(w))).mean()

    peer_call = make_sklearn_sgd_call(step_size, data)
    expected = compute_loss(peer_call.function(*data))
    contenders = {"jaxgd": partial(Call, train, (data,)), "scikit-learn": lambda: peer_call}
    return Benchmark(contenders, lambda w: compute_loss(w) / expected - 1, 0.1, repeat_count=EPOCH_COUNT)


def build_epoch(row_count: int, batch_size: int, is_eager: bool) -> Benchmark:
    """The scan shuffles each epoch and gathers each batch, and is always under `jit`."""
    data, x0, compute_error = generate_classification(row_count, ridge=0.0)
    step_size = 0.01 * min(batch_size, 256) ** 0.75
    key = jax.random.key(0)

    def train(data: Any) -> jax.Array:
        options = {"method": methods.gradient_descent(step_size), "batch_size": batch_size, "epochs": EPOCH_COUNT}
        result = jaxgd.minimize_stochastic(example_loss, x0, data, key=key, **options)
        return result.x if is_eager else result.x + 0 * result.value

    def train_with_scan(data: Any) -> jax.Array:
        def step(w: jax.Array, rows: jax.Array) -> tuple[jax.Array, None]:
            batch = jax.tree.map(lambda column: column[rows], data)
            return w - step_size * jax.grad(lambda w: example_loss(w, batch).mean())(w), None

        def run_epoch(w: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
            used_row_count = row_count // batch_size * batch_size
            indices = jax.random.permutation(key, row_count)[:used_row_count].reshape(-1, batch_size)
            return lax.scan(step, w, indices)[0], None

        return lax.scan(run_epoch, x0, jax.random.split(key, EPOCH_COUNT))[0]

    contenders = {
        "jaxgd": partial(Call, train, (data,)) if is_eager else partial(make_jitted_call, train, data),
        "hand-written scan": partial(make_jitted_call, train_with_scan, data),
    }
    if batch_size == 1:
        contenders["scikit-learn"] = partial(make_sklearn_sgd_call, step_size, data)
    scan_error = float(compute_error(jax.jit(train_with_scan)(data)))
    tolerance = max(0.2, 1.1 * scan_error)  # large batches take too few steps to reach 0.2
    return Benchmark(contenders, compute_error, tolerance, repeat_count=EPOCH_COUNT)


def build_variance_reduced(row_count: int) -> Benchmark:
    ridge = 1 / row_count
    accuracy = 1e-3
    data, x0, compute_error = generate_classification(row_count, ridge)

    def find_fewest_epochs(make_call: Callable[[int], Call]) -> Call:
        for epoch_count in range(1, 31):
            call = make_call(epoch_count)
            if compute_error(call.function(*call.arguments)) <= accuracy:
                break
        return call

    def make_jaxgd_call(epoch_count: int) -> Call:
        loss = partial(example_loss, ridge=ridge)
        train = partial(jaxgd.minimize_stochastic, loss, x0, key=0, convex=True, epochs=epoch_count)
        return Call(lambda data: train(data).x, (data,), f"{epoch_count} epochs")

    def make_saga_call(epoch_count: int) -> Call:
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(solver="saga", fit_intercept=False, max_iter=epoch_count, tol=0, random_state=0)
        return Call(lambda X, y: model.fit(X, y).coef_, jax.device_get(data), f"{epoch_count} epochs")

    contenders = {
        "jaxgd": partial(find_fewest_epochs, make_jaxgd_call),
        "scikit-learn SAGA": partial(find_fewest_epochs, make_saga_call),
    }
    return Benchmark(contenders, compute_error, accuracy)


def build_online(round_count: int, asset_count: int) -> Benchmark:
    (price_relatives,) = problems.make_log_optimal_portfolio(round_count, asset_count).args
    x0 = jnp.full(asset_count, 1 / asset_count)
    step_size = 0.01

    def round_loss(portfolio: jax.Array, price_relative: jax.Array) -> jax.Array:
        return -jnp.log(portfolio @ price_relative)

    def run_jaxgd(price_relatives: jax.Array, convex: bool = False) -> jax.Array:
        options = {"constraint": sets.Simplex(), "method": methods.gradient_descent(step_size), "convex": convex}
        result = jaxgd.minimize_online(round_loss, x0, price_relatives, **options)
        return result.losses + (0 * result.regret_bound if convex else 0)

    def run_optax(price_relatives: jax.Array) -> jax.Array:
        sgd = optax.sgd(step_size)

        def step(carry: Any, price_relative: jax.Array) -> Any:
            portfolio, state = carry
            value, gradient = jax.value_and_grad(round_loss)(portfolio, price_relative)
            update, state = sgd.update(gradient, state)
            return (optax.projections.projection_simplex(portfolio + update), state), value

        return lax.scan(step, (x0, sgd.init(x0)), price_relatives)[1]

    expected = run_optax(price_relatives)
    functions = {"jaxgd": run_jaxgd, "jaxgd, with regret bound": partial(run_jaxgd, convex=True), "optax": run_optax}
    contenders = {name: partial(make_jitted_call, function, price_relatives) for name, function in functions.items()}
    return Benchmark(contenders, lambda losses: abs(losses - expected).max(), 1e-4, repeat_count=round_count)


def list_cases(scale: int) -> Iterator[Case]:
    row_count = 250_000 * scale * min(get_device_scale(), 8)
    for batch_size in select_size((1, 32, 256), (256, 8192)):
        name = f"stochastic epoch {row_count}x100, batch {batch_size}"
        yield Case(name, partial(build_epoch, row_count, batch_size, is_eager=False))
        yield Case(f"{name}, eager", partial(build_epoch, row_count, batch_size, is_eager=True))
    if is_cpu():
        name = f"stochastic epoch, sparse {50_000 * scale}x62000"
        yield Case(name, partial(build_sparse_epoch, 50_000 * scale, 62_000))
    yield Case(f"stochastic to 1e-3, {row_count // 5}x100", partial(build_variance_reduced, row_count // 5))
    for asset_count in (30, 500):
        yield Case(f"online round, simplex {asset_count}", partial(build_online, 5000 * scale, asset_count), quick=True)
