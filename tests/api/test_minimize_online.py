"""`minimize_online` and `regret`."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxgd import methods, minimize_online, penalties, regret, sets
from tests.support.reference import solve_with_cvxpy

ROUND_COUNT = 150
DIMENSION = 4
RNG = np.random.default_rng(0)
PRICE_RELATIVES = np.exp(0.3 * RNG.normal(size=(ROUND_COUNT, DIMENSION)))


def compute_log_loss(portfolio, relatives):
    return -jnp.log(portfolio @ relatives)


def play_against_adversary(compute_loss, choose_round, **options):
    """Returns the result and the rounds of a run in which `choose_round` sees each point before it is played.

    Also asserts that replaying the rounds in one call gives the same result.
    """

    @jax.jit
    def play_rounds(rounds, state):
        return minimize_online(compute_loss, np.zeros(DIMENSION), rounds, convex=True, state=state, **options)

    x = options["constraint"](np.zeros(DIMENSION))
    state = None
    rounds = []
    for _ in range(ROUND_COUNT):
        rounds.append(choose_round(np.asarray(x)))
        result = play_rounds(rounds[-1][None], state)
        x = result.x
        state = result.state

    replayed = play_rounds(np.stack(rounds), None)
    assert_allclose(replayed.x, result.x, rtol=1e-9, atol=1e-9)
    assert_allclose(replayed.regret_bound, result.regret_bound, rtol=1e-9, atol=1e-9)
    return replayed, np.stack(rounds)


@pytest.mark.parametrize(
    ("method", "theoretical_bound"),
    [
        (methods.lipschitz_gd(radius=1, lipschitz=1, steps=ROUND_COUNT), ROUND_COUNT**0.5),
        (methods.anytime_gd(radius=2**0.5, lipschitz=1), 1.5 * (2 * ROUND_COUNT) ** 0.5),
        (None, 2 * ROUND_COUNT**0.5),
        (
            methods.exponentiated_gradient((2 * np.log(DIMENSION) / ROUND_COUNT) ** 0.5),
            (2 * ROUND_COUNT * np.log(DIMENSION)) ** 0.5,
        ),
    ],
    ids=["lipschitz_gd", "anytime_gd", "default", "exponentiated_gradient"],
)
@pytest.mark.slow
def test_regret_bound_is_tight_on_linear_losses(method, theoretical_bound, float64):
    result, costs = play_against_adversary(
        jnp.dot, lambda x: np.eye(DIMENSION)[x.argmax()], constraint=sets.Simplex(), method=method
    )
    true_regret = result.losses.sum() - costs.sum(0).min()
    assert 1 < true_regret <= result.regret_bound <= true_regret + 1e-9
    assert result.regret_bound <= theoretical_bound


def test_regret_bound_is_logarithmic_on_strongly_convex_losses(float64):
    def compute_loss(x, target):
        return jnp.sum((x - target) ** 2) / 2

    def choose_opposite_point(x):
        return -sets.L2Sphere(1)(x + 1e-3)

    result, targets = play_against_adversary(
        compute_loss, choose_opposite_point, constraint=sets.L2Ball(1), strong_convexity=1
    )
    true_regret = result.losses.sum() - np.sum((targets - targets.mean(0)) ** 2) / 2
    assert 0.5 < true_regret - 1e-13 <= result.regret_bound <= true_regret + 1e-6
    assert result.regret_bound <= 2**2 * (1 + np.log(ROUND_COUNT)) / 2


@pytest.mark.slow
def test_online_newton_regret_is_logarithmic(float64):
    def halve_largest_holding(portfolio):
        return 1 - np.eye(DIMENSION)[portfolio.argmax()] / 2

    method = methods.online_newton(0.5)
    result, rounds = play_against_adversary(
        compute_log_loss, halve_largest_holding, constraint=sets.Simplex(), method=method
    )
    true_regret = regret(compute_log_loss, result, rounds, constraint=sets.Simplex())
    assert true_regret <= result.regret_bound
    assert true_regret <= DIMENSION / 0.5 * np.log(1 + 16 * ROUND_COUNT) / 2 + 0.5


def minimize_quadratic_on_simplex(matrix, linear_term):
    return solve_with_cvxpy(
        lambda x: cp.quad_form(x, matrix) / 2 - linear_term @ x, lambda x: [x >= 0, cp.sum(x) == 1], (DIMENSION,)
    ).x


def test_exponentiated_gradient_and_online_newton_match_numpy_loops(float64):
    def play_rounds(method, rounds):
        return minimize_online(compute_log_loss, np.ones(DIMENSION), rounds, constraint=sets.Simplex(), method=method)

    portfolio = np.ones(DIMENSION) / DIMENSION
    wealth = 1.0
    for relatives in PRICE_RELATIVES:
        growth = portfolio @ relatives
        wealth *= growth
        portfolio = portfolio * np.exp(0.5 * relatives / growth)
        portfolio /= portfolio.sum()
    result = play_rounds(methods.exponentiated_gradient(0.5), PRICE_RELATIVES)
    assert_allclose(result.x, portfolio)
    assert_allclose(np.exp(-result.losses.sum()), wealth)

    portfolio = np.ones(DIMENSION) / DIMENSION
    matrix = np.eye(DIMENSION)
    linear_term = np.zeros(DIMENSION)
    for relatives in PRICE_RELATIVES[:15]:
        growth = portfolio @ relatives
        matrix = matrix + np.outer(relatives, relatives) / growth**2
        linear_term = linear_term + 2 * relatives / growth
        portfolio = minimize_quadratic_on_simplex(matrix, linear_term)
    assert_allclose(play_rounds(methods.online_newton(), PRICE_RELATIVES[:15]).x, portfolio, atol=1e-6)


@pytest.mark.exhaustive
def test_regret_and_regret_bound_include_the_penalty():
    def compute_loss(w, example):
        features, target = example
        return (features @ w - target) ** 2

    X = RNG.normal(size=(5000, DIMENSION))
    y = RNG.normal(size=5000) + X[:, 0]
    options = {"penalty": penalties.L1(0.3), "convex": True}
    result = minimize_online(compute_loss, np.zeros(DIMENSION), (X, y), radius=2, **options)
    optimum = solve_with_cvxpy(
        lambda w: cp.sum_squares(X @ w - y) / 5000 + 0.3 * cp.norm1(w), lambda w: [], (DIMENSION,)
    ).value
    true_regret = result.losses.sum() - 5000 * optimum
    assert_allclose(regret(compute_loss, result, (X, y), **options), true_regret, atol=0.01)
    assert true_regret <= result.regret_bound < 1000
    assert minimize_online(compute_loss, np.zeros(DIMENSION), (X, y)).regret_bound == np.inf


def test_minimize_online_supports_iterable_optax_history_and_aux():
    def compute_loss_and_aux(portfolio, relatives):
        return compute_log_loss(portfolio, relatives), portfolio

    options = {"constraint": sets.Simplex(), "method": optax.adam(0.01), "has_aux": True, "history": 50}
    from_array = minimize_online(compute_loss_and_aux, np.ones(DIMENSION), PRICE_RELATIVES, **options)
    from_iterator = minimize_online(
        compute_loss_and_aux, np.ones(DIMENSION), iter(np.split(PRICE_RELATIVES, 3)), **options
    )
    assert_allclose(from_iterator.losses, -np.log((from_array.aux * PRICE_RELATIVES).sum(1)), atol=1e-6)
    assert_array_equal(from_iterator.history.step, [50, 100, 150])


def test_minimize_online_is_differentiable_in_step_size(float64):
    @jax.jit
    def compute_value(step_size):
        options = {"constraint": sets.Simplex(), "method": methods.gradient_descent(step_size), "convex": True}
        return minimize_online(compute_log_loss, np.ones(DIMENSION), PRICE_RELATIVES, **options).value

    expected = (compute_value(0.1 + 1e-7) - compute_value(0.1 - 1e-7)) / 2e-7
    assert_allclose(jax.grad(compute_value)(0.1), expected, rtol=1e-5)


def test_regret_bound_stays_valid_if_radius_is_too_small():
    result = minimize_online(lambda x, y: (x - y) ** 2, 0, np.full(200, 5), convex=True, radius=1, history=None)
    assert result.losses.sum() <= result.regret_bound


@pytest.mark.slow
def test_regret_wraps_a_single_argument():
    def compute_shifted_loss(x, target, shift):
        return (x - target - shift) ** 2

    targets = np.ones(4)
    result = minimize_online(compute_shifted_loss, 0.0, targets, args=2.0)
    total_loss = float(result.losses.sum())  # The best fixed point has no loss.
    assert regret(compute_shifted_loss, result, targets, args=2.0) == pytest.approx(total_loss, rel=1e-4)
