"""The sampling tests of `jaxgd.check`."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxgd import check, sets

A = np.random.default_rng(0).normal(size=(20, 5))
X0 = np.zeros(5)


@pytest.mark.parametrize(
    "fun",
    [jnp.sum, jnp.max, lambda x: 1e8 + x @ x, lambda x: 1e-8 * abs(A @ x).sum(), lambda x: -jnp.log(1 + x).sum()],
    ids=["sum", "max", "large offset", "small scale", "restricted domain"],
)
def test_check_convex_accepts_convex_function(fun):
    assert check.convex(fun, X0)


@pytest.mark.parametrize(
    "fun",
    [lambda x: jnp.sin(x).sum(), lambda x: 1e-8 * (x @ x - 1.5 * x[0] ** 2), lambda x: jnp.sqrt(abs(x)).sum()],
    ids=["sine", "indefinite quadratic", "square root"],
)
def test_check_convex_returns_valid_counterexample(fun):
    verdict = check.convex(fun, X0)
    assert not verdict
    x = verdict.counterexample["x"]
    y = verdict.counterexample["y"]
    assert fun((x + y) / 2) > (fun(x) + fun(y)) / 2


@pytest.mark.slow
def test_checks_sample_only_inside_the_constraint():
    def sum_cubes(params):
        return jnp.sum(params["x"] ** 3)

    assert check.convex(sum_cubes, {"x": X0}, constraint=sets.NonNegative())
    assert not check.convex(sum_cubes, {"x": X0})
    assert check.lipschitz(lambda x: x @ x, X0, bound=2, constraint=sets.L2Ball(1))
    verdict = check.lipschitz(lambda x: x @ x, X0, bound=1.9, constraint=sets.L2Ball(1))
    assert 2 * np.linalg.norm(verdict.counterexample["x"]) > 1.9


@pytest.mark.parametrize(
    ("function", "is_convex_projection"),
    [
        pytest.param(sets.Simplex(), True, id="simplex"),
        pytest.param(lambda x: jnp.clip(x, 0, 1), True, id="clip"),
        pytest.param(sets.Subspace(A[:2].T), True, id="subspace"),
        pytest.param(lambda x: x / jnp.maximum(1, abs(x).sum()), False, id="l1 rescaling"),
        pytest.param(lambda x: x / 2, False, id="contraction"),
        pytest.param(lambda x: sets.L2Ball(1)(sets.Box(0.3, 9)(x)), False, id="composition"),
        pytest.param(sets.L2Sphere(1), False, id="sphere"),
        pytest.param(sets.Sparse(2), False, id="sparse"),
    ],
)
def test_check_projection_accepts_only_convex_projections(function, is_convex_projection):
    assert check.projection(function, X0).passed == is_convex_projection


def test_checks_wrap_a_single_argument():
    def compute_linear_cost(x, cost):
        return cost @ x

    cost = np.array([3.0, 4.0])
    assert check.convex(compute_linear_cost, np.zeros(2), args=cost, samples=4).passed
    assert check.lipschitz(compute_linear_cost, np.zeros(2), bound=5.0, args=cost, samples=4).passed
