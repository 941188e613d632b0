"""Specific problems on which rounding error or a distant x0 can mislead a method."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog

from jaxgd import methods, minimize, penalties, sets
from tests.support.regression_problems import compute_max_absolute_error


@pytest.mark.exhaustive
def test_bundle_solves_absolute_error_on_hyperplane(float64):
    # The hyperplane's two normals cancel, and the rounding error of their sum must not act as a constraint.
    for seed in range(30):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(40, 20))
        y = 3 * rng.normal(size=40)
        normal = rng.normal(size=20)
        x0 = 10 * rng.normal(size=20)

        equalities = np.r_[np.c_[X, np.eye(40), -np.eye(40)], [np.r_[normal, np.zeros(80)]]]
        bounds = [(-1e3, 1e3)] * 20 + [(0, None)] * 80
        optimum = linprog(np.r_[np.zeros(20), np.ones(80)], A_eq=equalities, b_eq=np.r_[y, 1], bounds=bounds).fun

        constraint = sets.Box(-1e3, 1e3) & sets.Hyperplane(normal, 1)
        result = minimize(
            lambda w, X, y: abs(X @ w - y).sum(),
            x0,
            (X, y),
            constraint=constraint,
            method=methods.bundle(),
            convex=True,
        )
        assert result.value == pytest.approx(optimum, rel=1e-7), seed


@pytest.mark.exhaustive
def test_gradient_rounding_error_does_not_count_as_progress():
    # The projection removes the gradient's large offset, but not its rounding error, so each step seems to decrease f.
    for seed in range(8):
        factors = np.random.default_rng(seed).normal(size=(60, 63))
        hessian = factors @ factors.T / 60
        x = np.ones(60)
        for start in ("cold", "warm"):
            result = minimize(lambda x, P: x @ P @ x / 2 + 1e3 * x.sum(), x, (hessian,), constraint=sets.Simplex())
            x = result.x
            gradient = hessian @ x
            assert result.steps < 1000, (seed, start)
            assert gradient @ x - gradient.min() < 5e-3, (seed, start)  # The Frank-Wolfe gap.


@pytest.mark.exhaustive
def test_minimax_fit_converges_from_distant_x0_and_from_its_solution():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(120, 20))
        y = rng.normal(size=120)
        x = 100 * rng.normal(size=20)
        ones = np.ones((120, 1))
        optimum = linprog(np.r_[np.full(40, 0.05), 1], np.block([[X, -X, -ones], [-X, X, -ones]]), np.r_[y, -y]).fun
        for start in ("distant", "warm"):
            result = minimize(compute_max_absolute_error, x, (X, y), penalty=penalties.L1(0.05), convex=True)
            x = result.x
            assert result.value == pytest.approx(optimum, rel=1e-4), (seed, start)


@pytest.mark.exhaustive
def test_newton_converges_from_region_where_loss_is_nearly_linear(float64):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(120, 20)) * np.geomspace(1e-2, 1e2, 20)
    y = np.sign(rng.normal(size=120))

    def compute_loss(w):
        return jnp.logaddexp(0, -y * (X @ w)).mean()

    for _ in range(6):
        w = np.asarray(minimize(compute_loss, 100 * rng.normal(size=20), penalty=penalties.L1(0.05)).x)
        negative_gradient = (y / (1 + np.exp(y * (X @ w)))) @ X / 120
        # By the KKT conditions, every entry equals the penalty's weight.
        implied_weights = np.where(w == 0, np.maximum(abs(negative_gradient), 0.05), negative_gradient * np.sign(w))
        assert_allclose(implied_weights, 0.05, atol=1e-6)
