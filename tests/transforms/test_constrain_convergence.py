"""`constrain` around common optimizers converges to cvxpy's optimum, on every set and with every penalty."""

from typing import NamedTuple

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxgd import constrain, penalties, sets
from tests.support.catalogue import PENALTIES, SETS
from tests.support.marks import sample_cases
from tests.support.reference import solve_with_cvxpy
from tests.support.training import run_optimizer

# Each value takes a learning-rate schedule.
OPTIMIZERS = {
    "sgd": lambda schedule: optax.sgd(lambda count: 10 * schedule(count)),
    "momentum": lambda schedule: optax.sgd(schedule, 0.9),
    "adam": optax.adam,
    "adamw": optax.adamw,
    "rmsprop": optax.rmsprop,
    "adagrad": lambda schedule: optax.adagrad(
        lambda count: 20 * schedule(count), initial_accumulator_value=0.0, eps=1e-20
    ),
}
SCALE_INVARIANT_OPTIMIZERS = ("adam", "adagrad")


class LogisticFit(NamedTuple):
    w: jax.Array
    relative_error: jax.Array  # of the objective, against cvxpy's optimum


def fit_logistic_regression(
    entry, optimizer_name, *, is_penalty=False, batch_size=None, loss_scale=1.0, step_count=3000
):
    rng = np.random.default_rng(0)
    size = np.prod(entry.shape)
    X = rng.normal(size=(256, size)) * np.geomspace(0.3, 3, size)
    y = np.sign(X @ rng.normal(size=size) + 2 * rng.normal(size=256))
    signed_features = y[:, None] * X

    def make_loss_model(w):
        return cp.sum(cp.logistic(-signed_features @ cp.vec(w, "C"))) / 256

    def compute_loss(w, rows):
        return jnp.mean(jnp.logaddexp(0, -rows @ w.ravel()))

    def compute_gradient(w, step):
        rows = signed_features
        if batch_size is not None:
            rows = jax.random.choice(jax.random.key(step), signed_features, (batch_size,))
        return loss_scale * jax.grad(compute_loss)(w, rows)

    schedule = optax.cosine_decay_schedule(0.02 if batch_size is None else 0.01, step_count)
    inner_optimizer = OPTIMIZERS[optimizer_name](schedule)
    if is_penalty:
        optimizer = constrain(inner_optimizer, penalty=entry.make_operator(0.2))
        reference = solve_with_cvxpy(lambda w: make_loss_model(w) + entry.make_model(w, 0.2), lambda w: [], entry.shape)
    else:
        optimizer = constrain(inner_optimizer, entry.make_operator(1.0))
        reference = solve_with_cvxpy(make_loss_model, lambda w: entry.make_model(w, 1.0), entry.shape)

    w = run_optimizer(optimizer, compute_gradient, jnp.zeros(entry.shape), step_count)
    value = compute_loss(w, signed_features) + (entry.make_operator(0.2)(w) if is_penalty else 0)
    return LogisticFit(w=w, relative_error=abs(value / reference.value - 1))


@pytest.mark.parametrize(
    "name", sample_cases(SETS, "box", "l2", "affine", "cone", "nuclear", "capped rows", "transport")
)
@pytest.mark.sampled
def test_constrained_adam_converges_on_every_set(name):
    assert fit_logistic_regression(SETS[name], "adam").relative_error < 1e-4


@pytest.mark.parametrize("name", PENALTIES)
def test_constrained_adam_converges_with_every_penalty(name):
    assert fit_logistic_regression(PENALTIES[name], "adam", is_penalty=True).relative_error < 1e-4


@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
def test_constrained_optimizer_converges_on_simplex_and_l1_problems(optimizer_name):
    assert fit_logistic_regression(SETS["simplex"], optimizer_name).relative_error < 1e-4
    assert fit_logistic_regression(SETS["l1"], optimizer_name, batch_size=32, step_count=10_000).relative_error < 2e-3
    penalized_fit = fit_logistic_regression(PENALTIES["l1"], optimizer_name, is_penalty=True)
    assert penalized_fit.relative_error < 1e-4
    assert np.any(penalized_fit.w == 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("name", "is_penalty"), [*((name, False) for name in SETS), *((name, True) for name in PENALTIES)]
)
def test_constrained_optimizer_converges_with_every_set_and_penalty(name, is_penalty, optimizer_name):
    entry = PENALTIES[name] if is_penalty else SETS[name]

    def compute_error(**options):
        return fit_logistic_regression(entry, optimizer_name, is_penalty=is_penalty, **options).relative_error

    assert compute_error() < 1e-4
    assert compute_error(batch_size=32, step_count=10_000) < 2e-3
    if not is_penalty and optimizer_name in SCALE_INVARIANT_OPTIMIZERS:
        for loss_scale in (1e-3, 1e3):
            assert compute_error(loss_scale=loss_scale) < 1e-4


@pytest.mark.parametrize("loss_scale", [1e-4, 1e6])
def test_constrained_adam_is_invariant_to_loss_scale(loss_scale):
    assert fit_logistic_regression(SETS["l2"], "adam", loss_scale=loss_scale).relative_error < 1e-4


def test_constrained_adam_converges_to_simplex_vertex():
    optimizer = constrain(optax.adam(0.01), sets.Simplex())
    x = run_optimizer(optimizer, lambda *_: jnp.array([1.0, 2, 4]), jnp.ones(3) / 3, 500)
    assert_allclose(x, [1, 0, 0], atol=1e-6)


def test_constrained_adam_converges_on_rows_with_different_loss_scales():
    row_scales = np.logspace(0, -4, 5)[:, None]
    curvatures = np.array([1, 4, 2, 3])
    target = np.array([2, 1, -0.3, 0.05])
    optimizer = constrain(optax.adam(optax.cosine_decay_schedule(0.02, 2000)), sets.Simplex().along(-1))
    x = run_optimizer(optimizer, lambda x, _: row_scales * curvatures * (x - target), jnp.full((5, 4), 0.25), 2000)
    assert_allclose(x, np.tile([0.4, 0.6, 0, 0], (5, 1)), atol=1e-3)


def test_l1_penalty_gives_exact_zeros_with_noisy_gradients():
    def compute_noisy_gradient(x, step):
        return x - 0.1 + jax.random.normal(jax.random.key(step), x.shape)

    optimizer = constrain(optax.adam(optax.cosine_decay_schedule(0.01, 1000)), penalty=penalties.L1(0.5))
    x = run_optimizer(optimizer, compute_noisy_gradient, jnp.ones(1000), 1000)
    assert jnp.mean(x == 0) > 0.9
