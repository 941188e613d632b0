"""The gap that a coercive penalty certifies, with no radius, is never below the true error and reaches `max_gap`."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxgd import ConvergenceWarning, Status, methods, minimize, minimize_stochastic, penalties, sets
from jaxgd._certificate.coercive import compute_coercive_gap
from jaxgd._problem.objective import Objective
from jaxgd._problem.problem import Problem
from jaxgd._problem.prox_term import ProxTerm
from tests.support.catalogue import PENALTIES
from tests.support.marks import make_slow_case, sample_cases
from tests.support.reference import round_to_float32, solve_with_cvxpy

GROUP_LABELS = np.array([0, 0, 1, 1, 1, 2])

# Each loss of the predictions z and the targets y, in JAX and in cvxpy. Interval arithmetic finds a lower bound on the
# first two only.
LOSSES = {
    "squares": (lambda z, y: jnp.sum((z - y) ** 2) / 2 - 30, lambda z, y: cp.sum_squares(z - y) / 2 - 30),
    "absolute": (lambda z, y: jnp.sum(abs(z - y)), lambda z, y: cp.norm1(z - y)),
    "expanded squares": (lambda z, y: z @ z / 2 - y @ z, lambda z, y: cp.sum_squares(z) / 2 - y @ z),
    "poisson": (lambda z, y: jnp.sum(jnp.exp(z) - abs(y) * z), lambda z, y: cp.sum(cp.exp(z)) - abs(y) @ z),
}


def make_penalty_mask(free_count):
    return np.arange(6) >= free_count


# Each penalty in jaxgd and in cvxpy. The first `free_count` entries, or the group that holds them, are unpenalised.
MASKED_PENALTIES = {
    "l1": (
        lambda weight, free_count: penalties.L1(weight * make_penalty_mask(free_count)),
        lambda w, weight, free_count: weight * cp.norm1(w[free_count:]),
    ),
    "elastic net": (
        lambda weight, free_count: penalties.ElasticNet(
            weight * make_penalty_mask(free_count), 0.1 * weight * make_penalty_mask(4)
        ),
        lambda w, weight, free_count: weight * cp.norm1(w[free_count:]) + 0.05 * weight * cp.sum_squares(w[4:]),
    ),
    "ridge": (
        lambda weight, free_count: penalties.SquaredL2(weight * make_penalty_mask(free_count)),
        lambda w, weight, free_count: weight * cp.sum_squares(w[free_count:]) / 2,
    ),
    "group lasso": (
        lambda weight, free_count: penalties.GroupLasso(weight * np.array([free_count == 0, 1, 2]), GROUP_LABELS),
        lambda w, weight, free_count: (
            weight * ((free_count == 0) * cp.norm(w[:2]) + cp.norm(w[2:5]) + 2 * cp.abs(w[5]))
        ),
    ),
}


def make_uncentered_regression(seed, column_count=6, row_count=20):
    """Returns features and targets. The columns have large means, so the intercept is coupled to the other weights."""
    rng = np.random.default_rng(seed)
    X = 0.5 * rng.normal(size=(row_count, column_count)) + rng.uniform(size=column_count)
    y = 2 + 3 * rng.normal(size=row_count)
    X[:, 0] = 1
    return round_to_float32(X), round_to_float32(y)


@jax.jit
def compute_gap_at(problem, x):
    return compute_coercive_gap(problem, problem.evaluate(x), None, jnp.inf)[0]


@pytest.mark.parametrize(
    ("loss_name", "penalty_name", "is_nonnegative", "use_float64"),
    [
        ("expanded squares", "l1", False, False),
        ("squares", "elastic net", False, False),
        ("poisson", "group lasso", False, True),
        ("squares", "l1", True, True),
        ("poisson", "ridge", False, False),
    ],
)
@pytest.mark.slow
def test_coercive_gap_bounds_the_error_at_any_point(loss_name, penalty_name, is_nonnegative, use_float64):
    compute_loss, make_loss_model = LOSSES[loss_name]
    make_penalty, make_penalty_model = MASKED_PENALTIES[penalty_name]
    is_tight_at_minimizer = []

    @given(seed=st.integers(0, 10**6), free_count=st.integers(0, 2), weight=st.sampled_from([0.25, 2.0, 64.0]))
    def check_gaps(seed, free_count, weight):
        X, y = make_uncentered_regression(seed)
        lower = np.where(make_penalty_mask(free_count) & is_nonnegative, 0, -np.inf)

        def make_objective(w):
            return make_loss_model(X @ w, y) + make_penalty_model(w, weight, free_count)

        minimizer, optimum = solve_with_cvxpy(
            make_objective, lambda w: [w[free_count:] >= 0] if is_nonnegative else [], (6,)
        )
        constraint = sets.Box(lower) if is_nonnegative else None
        prox_term = ProxTerm(jnp.zeros(6), constraint, make_penalty(weight, free_count))
        problem = Problem(Objective(lambda w, X, y: compute_loss(X @ w, y), jnp.zeros(6), (X, y), False), prox_term)

        rng = np.random.default_rng(seed)
        for distance in (1, 1e-1, 1e-2, 1e-4, 0):
            perturbed = minimizer + distance * rng.normal(size=6) * (rng.uniform(size=6) < 0.5)
            x = jnp.asarray(np.maximum(np.where(abs(perturbed) < 1e-7, 0, perturbed), lower))
            gap = float(compute_gap_at(problem, x))
            assert make_objective(np.asarray(x, float)).value - optimum <= gap + 1e-8 * (1 + abs(optimum))
        is_tight_at_minimizer.append(gap < 1e-2 * (1 + abs(optimum)))

    with jax.enable_x64(use_float64):
        check_gaps()
    assert all(is_tight_at_minimizer)


@pytest.mark.slow
@pytest.mark.parametrize("name", sample_cases(sorted(PENALTIES.keys() - {"total variation"}), "nuclear", "fused lasso"))
def test_coercive_gap_reaches_max_gap_without_radius(name, float64):
    entry = PENALTIES[name]
    compute_loss, make_loss_model = LOSSES["squares"]
    X, y = make_uncentered_regression(1, np.prod(entry.shape))
    optimum = solve_with_cvxpy(
        lambda w: make_loss_model(X @ cp.vec(w, "C"), y) + entry.make_model(w, 5.0), lambda w: [], entry.shape
    ).value
    options = {"penalty": entry.make_operator(5.0), "convex": True, "max_gap": 1e-6}
    result = minimize(lambda w: compute_loss(X @ w.ravel(), y), np.zeros(entry.shape), **options)
    assert -1e-8 <= result.value - optimum <= result.gap + 1e-8
    assert result.gap <= 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss_name", "options"), [("poisson", {}), ("absolute", {"method": methods.bundle(), "max_gap": 1e-5})]
)
def test_coercive_gap_allows_intercept_in_its_own_leaf(loss_name, options, float64):
    compute_loss, make_loss_model = LOSSES[loss_name]
    X, y = make_uncentered_regression(2)
    optimum = solve_with_cvxpy(lambda w: make_loss_model(X @ w, y) + cp.norm1(w[1:]), lambda w: [], (6,)).value
    result = minimize(
        lambda params: compute_loss(X[:, 1:] @ params["w"] + params["b"], y),
        {"w": np.zeros(5), "b": 0.0},
        penalty={"w": penalties.L1(1.0), "b": None},
        convex=True,
        **options,
    )
    assert -1e-7 <= result.value - optimum <= result.gap + 1e-7
    assert result.gap <= 1e-5


@pytest.mark.parametrize(
    ("fun", "penalty"),
    [
        (lambda x: 1.001 * x[0] + x[1] ** 2, penalties.L1(1.0)),
        (lambda x: jnp.sum((x - 1) ** 2), penalties.L1(0.0)),
        make_slow_case(lambda x: x[0] ** 2 + 1e-6 * x[1], penalties.L1(np.array([1.0, 0.0]))),
    ],
    ids=["gradient above weight", "zero weight", "unbounded unpenalised entry"],
)
def test_coercive_gap_is_infinite_if_penalty_does_not_bound_x(fun, penalty):
    x = jnp.zeros(2)
    problem = Problem(Objective(fun, x, (), False), ProxTerm(x, None, penalty))
    assert compute_gap_at(problem, x) == np.inf


@pytest.mark.slow
def test_coercive_gap_is_infinite_for_nonconvex_objective():
    with pytest.warns(ConvergenceWarning):
        result = minimize(lambda x: jnp.cos(3 * x).sum(), [0.2, 0.3], penalty=penalties.L1(0.1), convex=True)
    assert result.status == Status.NOT_CONVEX
    assert result.gap == np.inf


def test_max_gap_is_rejected_if_coercive_bound_does_not_apply():
    def compute_loss(x, *_):
        return jnp.sum(x**2)

    options = {"convex": True, "max_gap": 1e-3}
    for terms in (
        {"penalty": penalties.TotalVariation(1.0)},
        {"penalty": penalties.L1(), "constraint": sets.Monotone()},
    ):
        with pytest.raises(ValueError, match="requires a certified gap"):
            minimize(compute_loss, np.ones(3), **terms, **options)
    with pytest.raises(ValueError, match="requires a certified gap"):
        minimize_stochastic(
            compute_loss, np.ones(3), np.ones((8, 3)), key=jax.random.key(0), penalty=penalties.L1(), **options
        )
