"""Caps on the number of XLA kernels under `jit`, to which the compile time is about proportional.

The counts are deterministic. Each cap is 5% above the count on the JAX version below, which leaves room for another
processor. Lower a cap when a change lowers its count.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxgd import minimize, minimize_path, penalties, sets

JAX_VERSION = "0.12.2"
X0 = np.zeros(50, np.float32)
BALL = sets.L1Ball(2.0)


def compute_logistic_loss(w, X, y):
    return jnp.mean(jax.nn.softplus(-y * (X @ w)))


def solve_ball_logistic(X, y):
    return minimize(compute_logistic_loss, X0, (X, y), constraint=BALL, convex=True).x


def solve_softmax_lasso(X, y):
    def compute_loss(W):
        return optax.softmax_cross_entropy_with_integer_labels(X @ W, (y > 0).astype(int)).mean()

    return minimize(compute_loss, np.zeros((50, 10)), penalty=penalties.L1(0.01)).x


def solve_absolute_deviation(X, y):
    return minimize(lambda w: abs(X @ w - y).mean(), X0, constraint=BALL, convex=True).x


def solve_wide_lasso(X, y):
    args = (jnp.tile(X, 60), y)
    return minimize(lambda w, X, y: jnp.mean((X @ w - y) ** 2), np.zeros(3000), args, penalty=penalties.L1(0.01)).x


def solve_path(X, y):
    return minimize_path(compute_logistic_loss, X0, (X, y), penalty=penalties.L1(), weights=[0.1, 0.01]).x


def solve_portfolio(X, y):
    risk_limit = sets.Ellipsoid(X.T @ X / 300, radius=0.2)
    region = sets.Simplex() & sets.Box(0, 0.15) & sets.Polyhedron(abs(X[:5]), upper=0.8) & risk_limit
    return minimize(lambda w: y[:50] @ w, X0, constraint=region, convex=True).x


def solve_nonlinear_constraint(X, y):
    rate = sets.EqualTo(0.4).of(lambda w: jnp.mean(jax.nn.sigmoid(X @ w)))
    return minimize(compute_logistic_loss, X0, (X, y), constraint=BALL, subject_to=rate).x


def solve_quadratic_program(X, y):
    rows = sets.AtMost(0.1).of(X[:20])
    return minimize(
        lambda w: jnp.mean((X @ w - y) ** 2), X0, constraint=sets.Box(-1, 1), subject_to=rows, convex=True
    ).x


MAX_KERNEL_COUNTS = {
    solve_ball_logistic: 263,
    solve_softmax_lasso: 474,
    solve_absolute_deviation: 392,
    solve_wide_lasso: 937,
    solve_path: 257,
    solve_portfolio: 1441,
    solve_nonlinear_constraint: 473,
    solve_quadratic_program: 220,
}


@pytest.mark.slow
@pytest.mark.parametrize("solve", MAX_KERNEL_COUNTS)
def test_kernel_count_is_within_its_cap(solve):
    if jax.__version__ != JAX_VERSION or jax.default_backend() != "cpu":
        pytest.skip(f"the caps are for JAX {JAX_VERSION} on a CPU")
    arguments = (jax.ShapeDtypeStruct((300, 50), jnp.float32), jax.ShapeDtypeStruct((300,), jnp.float32))
    kernel_count = jax.jit(solve).lower(*arguments).compile().as_text().count(" fusion(")
    assert 0 < kernel_count <= MAX_KERNEL_COUNTS[solve]
