"""The gap from affine minorants is never below the true error, and the default method reduces it on every set."""

from collections.abc import Callable
from typing import NamedTuple

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxgd import methods, minimize, penalties, sets
from jaxgd._certificate.minorant import AffineMinorant, Assumptions, compute_certified_gap
from jaxgd._problem.problem import Point
from jaxgd._problem.prox_term import ProxTerm
from tests.support.catalogue import PENALTIES, SETS
from tests.support.marks import sample_cases
from tests.support.reference import round_to_float32, solve_with_cvxpy


class ResidualLoss(NamedTuple):
    fun: Callable  # (x, A, b) -> loss, in JAX
    make_model: Callable  # residuals -> loss, in cvxpy
    compute_reference: Callable  # residuals -> loss, in NumPy


LOSSES = {
    "squares": ResidualLoss(
        fun=lambda x, A, b: jnp.sum((A @ x.ravel() - b) ** 2),
        make_model=cp.sum_squares,
        compute_reference=lambda r: r @ r,
    ),
    "absolute": ResidualLoss(
        fun=lambda x, A, b: jnp.sum(abs(A @ x.ravel() - b)),
        make_model=cp.norm1,
        compute_reference=lambda r: abs(r).sum(),
    ),
}


def make_regression(seed, column_count, row_count=20):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(row_count, column_count))
    b = 3 * rng.normal(size=row_count)
    return round_to_float32(A), round_to_float32(b)


@pytest.mark.parametrize("loss_name", LOSSES)
@pytest.mark.parametrize("set_name", sample_cases(SETS, "l1", "affine", "ellipsoid", "nuclear", "polyhedron & box"))
@pytest.mark.sampled
def test_gap_reaches_max_gap_on_every_set(set_name, loss_name, float64):
    entry = SETS[set_name]
    loss = LOSSES[loss_name]
    A, b = make_regression(0, np.prod(entry.shape))
    optimum = solve_with_cvxpy(
        lambda x: loss.make_model(A @ cp.vec(x, "C") - b), lambda x: entry.make_model(x, 1.0), entry.shape
    ).value
    result = minimize(
        loss.fun,
        np.zeros(entry.shape),
        (A, b),
        constraint=entry.make_operator(1.0),
        # On a nonsmooth loss the default reaches the bundle method. Naming it avoids compiling the other stages.
        method=methods.bundle() if loss_name == "absolute" else None,
        convex=True,
        max_gap=1e-6 * optimum,
        radius=None if entry.is_bounded else 20,
    )
    assert -1e-7 <= result.value - optimum <= result.gap + 1e-7


@pytest.mark.parametrize(("loss_name", "has_box"), [("squares", False), ("absolute", True)])
@pytest.mark.parametrize("penalty_name", sample_cases(PENALTIES, "l1", "total variation"))
@pytest.mark.slow
def test_gap_includes_the_penalty(penalty_name, loss_name, has_box, float64):
    entry = PENALTIES[penalty_name]
    loss = LOSSES[loss_name]
    A, b = make_regression(1, np.prod(entry.shape))
    optimum = solve_with_cvxpy(
        lambda x: loss.make_model(A @ cp.vec(x, "C") - b) + entry.make_model(x, 5.0),
        lambda x: [cp.abs(x) <= 0.3] if has_box else [],
        entry.shape,
    ).value
    options = {"constraint": sets.Box(-0.3, 0.3)} if has_box else {"radius": 20}
    penalty = entry.make_operator(5.0)
    result = minimize(loss.fun, np.zeros(entry.shape), (A, b), penalty=penalty, convex=True, max_gap=1e-5, **options)
    assert -1e-7 <= result.value - optimum <= result.gap + 1e-7


@pytest.mark.parametrize(
    ("set_name", "loss_name", "method", "options"),
    [
        ("simplex", "squares", None, {}),
        ("l1", "absolute", None, {}),
        ("l2", "absolute", methods.gradient_descent(1e-2), {}),
        ("box", "squares", methods.frank_wolfe(), {}),
        ("capped simplex", "squares", methods.spectral_gradient(), {}),
        ("halfspace", "absolute", methods.bundle(), {"radius": 30}),
        ("affine", "squares", methods.quasi_newton(), {"strong_convexity": 1}),
        ("l1", "squares", None, {"penalty": penalties.L1(2.0)}),
    ],
)
@given(
    seed=st.integers(0, 10**6),
    max_steps=st.sampled_from([1, 2, 3, 5, 10, 30, 300]),
    set_scale=st.sampled_from([0.1, 1, 30]),
)
@pytest.mark.sampled
@pytest.mark.slow
def test_gap_is_never_below_the_error_in_float32(set_name, loss_name, method, options, seed, max_steps, set_scale):
    entry = SETS[set_name]
    loss = LOSSES[loss_name]
    A, b = make_regression(seed, 6, 40)
    parameter = set_scale if set_name in ("simplex", "l1", "l2") else 1.0
    weight = 2.0 if "penalty" in options else 0.0
    optimum = solve_with_cvxpy(
        lambda x: loss.make_model(A @ x - b) + weight * cp.norm1(x), lambda x: entry.make_model(x, parameter), (6,)
    ).value

    options = {"constraint": entry.make_operator(parameter), "method": method, "max_steps": max_steps} | options
    result = minimize(loss.fun, np.zeros(6), (A, b), convex=True, tol=0.0, **options)
    x = np.asarray(result.x, float)
    error = loss.compute_reference(A @ x - b) + weight * abs(x).sum() - optimum
    rounding_error = 3e-7 * optimum
    assert error - rounding_error <= result.gap < np.inf


def compute_tangent_gaps(fun, points, x0, penalty=None, radius=None, strong_convexity=None):
    """Returns the gap that the tangent plane at each of `points` certifies."""
    prox_term = ProxTerm(jnp.zeros(2), None, penalty)
    assumptions = Assumptions(prox_term, True, radius, strong_convexity)

    def compute_gap(x):
        value, gradient = jax.value_and_grad(fun)(x)
        penalty_value = prox_term.evaluate_penalty(x)
        point = Point(x=x, value=value + penalty_value, penalty=penalty_value, gradient=gradient)
        return compute_certified_gap(prox_term, assumptions, point, AffineMinorant(gradient), x0, is_tangent=True)

    return jax.jit(jax.vmap(compute_gap))(points)


def test_certified_gap_measures_radius_from_x0():
    # The minimiser is on the ball's boundary, and the objective is linear on the line to it, so the bound is tight.
    x0 = np.array([7.0, -2])
    displacement = np.array([3.0, 4])
    fractions = np.array([-0.75, -0.25, 0, 0.5])
    points = x0 + fractions[:, None] * displacement
    gaps = compute_tangent_gaps(lambda x: jnp.linalg.norm(x - x0 - displacement), points, x0, radius=5.0)
    errors = 5 * (1 - fractions)
    assert np.all(gaps >= errors)
    assert np.all(gaps <= errors + 1e-4)


def test_certified_gap_accepts_strong_convexity_from_the_penalty_alone():
    gradient = np.array([3.0, -1])
    points = np.array([[0, 0], [-2.5, 1], [4, 4], [-8, 0.5]])
    penalty = penalties.SquaredL2(1.0)
    gaps = compute_tangent_gaps(lambda x: gradient @ x, points, np.zeros(2), penalty, strong_convexity=1.0)
    errors = np.sum((points + gradient) ** 2, 1) / 2
    assert np.all(errors <= gaps)
    assert np.all(gaps <= 2 * errors)


@pytest.mark.parametrize(
    ("fun", "x0", "optimum", "radius"),
    [
        (lambda x: 30 * x.max() - x.sum(), np.arange(30) - 14.5, 0, 100),
        (lambda x: abs(1 / (np.arange(20)[:, None] + np.arange(1, 21)) @ x).sum(), np.ones(20), 0, 10),
        (lambda x: -x[0] + 20 * jnp.maximum(0, x @ x - 1), [0.8, 0.6], -1, 10),
    ],
    ids=["goffin", "hilbert", "mifflin"],
)
@pytest.mark.exhaustive
def test_default_method_certifies_nonsmooth_problem(fun, x0, optimum, radius, float64):
    def solve():
        return minimize(fun, x0, convex=True, radius=radius, max_gap=1e-6)

    results = [solve()]
    if optimum != 0:  # Only Mifflin's problem also runs under jit.
        results.append(jax.jit(solve)())
    for result in results:
        assert result.converged
        assert result.evaluations < 2000
        assert 0 <= result.value - optimum <= result.gap + 1e-12


@pytest.mark.exhaustive
def test_gap_reaches_max_gap_with_more_variables_than_cutting_planes(float64):
    A, b = make_regression(2, 400, 30)
    optimum = solve_with_cvxpy(lambda x: cp.norm1(A @ x - b), lambda x: [cp.norm1(x) <= 3], (400,)).value
    fun = LOSSES["absolute"].fun
    result = minimize(fun, np.zeros(400), (A, b), constraint=sets.L1Ball(3), convex=True, max_gap=1e-4 * optimum)
    assert 0 <= result.value - optimum <= result.gap


def test_default_method_skips_nonsmooth_stages_on_smooth_problem():
    A, b = make_regression(0, 6)

    def compute_huber_loss(x):
        return jnp.sum(jnp.where(abs(A @ x - b) < 3, (A @ x - b) ** 2, 6 * abs(A @ x - b) - 9))

    result = minimize(compute_huber_loss, np.zeros(6), constraint=sets.L2Ball(1), convex=True)
    assert result.converged
    assert result.state["spectral_gradient.v1.steps"] > 0
    assert result.state["bundle.v1.steps"] == 0
