"""Problems whose units or origin once gave a false status. STALLED and OUT_OF_STEPS claim nothing, so they may pass."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

from jaxgd import Status, methods, minimize, sets

pytestmark = [
    pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning"),
    pytest.mark.usefixtures("without_interior_point"),
]
INCONCLUSIVE = (Status.STALLED, Status.OUT_OF_STEPS)


def solve_linear_program(costs, matrix, bounds, upper, **options):
    """Minimises costs·x subject to matrix·x ≤ bounds and 0 ≤ x ≤ upper."""
    costs = np.float32(costs)
    rows = sets.AtMost(np.float32(bounds)).of(np.float32(matrix))
    return minimize(
        jnp.vdot, 0 * costs, (costs,), constraint=sets.Box(0, np.float32(upper)), subject_to=rows, **options
    )


def test_nan_objective_with_a_fixed_step_is_not_finite():
    result = minimize(lambda x: jnp.sum((x - 1) ** 2) + jnp.nan, np.zeros(2), method=methods.gradient_descent(0.25))
    assert result.status == Status.NOT_FINITE


@pytest.mark.slow
def test_big_m_row_bounds_its_variable():
    for big_m in (1e3, 1e5, 1e7):
        result = solve_linear_program([-1, 1], [[1, -big_m]], [0], [np.inf, 1])
        if result.status not in INCONCLUSIVE:
            assert result.converged, big_m
            assert result.value == pytest.approx(1 - big_m, rel=1e-3)


@pytest.mark.slow
def test_distant_feasible_point_is_told_apart_from_none():
    for coefficient in (1e-2, 1e-4, 1e-6):
        problem = ([1, 1], [[-coefficient, -1]], [-1])
        feasible = solve_linear_program(*problem, [np.inf, 0.5])
        if feasible.status not in INCONCLUSIVE:
            assert feasible.converged, coefficient
            assert feasible.value == pytest.approx(0.5 / coefficient + 0.5, rel=1e-3)
        assert solve_linear_program(*problem, [1, 0.5]).status == Status.INFEASIBLE, coefficient


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [10, 100])
def test_offset_adds_only_rounding_error_to_the_violation(size):
    def solve_schedule(offset):
        earliest = np.full(size, offset)
        spacing = sets.AtLeast(0.25).of(jnp.diff)
        return minimize(lambda times: times[-1], earliest, constraint=sets.AtLeast(earliest), subject_to=spacing)

    assert solve_schedule(0.0).converged
    for offset in (0.0, 1e2, 1e4):
        result = solve_schedule(offset)
        if result.status not in INCONCLUSIVE:
            assert result.converged, offset
            assert result.violation < 0.01, offset


@pytest.mark.exhaustive
def test_small_cost_with_a_wide_range_is_not_ignored():
    rng = np.random.default_rng(1)
    matrix = rng.uniform(size=(40, 80)) * (rng.uniform(size=(40, 80)) < 0.3)
    matrix[:, 0] = 0
    bounds = matrix @ rng.uniform(size=80) + 0.1
    costs = np.r_[-1e-6, -rng.uniform(0.5, 1, 79)]
    upper = np.r_[1e8, np.full(79, 10)]
    expected = scipy.optimize.linprog(1e3 * costs, matrix, bounds, bounds=np.c_[0 * upper, upper]).fun / 1e3
    result = solve_linear_program(costs, matrix, bounds, upper, max_steps=5000)
    if result.status not in INCONCLUSIVE:
        assert result.converged
        assert result.value == pytest.approx(expected, rel=1e-3)


@pytest.mark.exhaustive
def test_prohibitive_cost_does_not_hide_the_other_costs():
    costs = np.array([[4, 1, 7, 1e12], [2, 8, 3, 1e12], [5, 2, 9, 1e12], [1e12, 1e12, 1e12, 1]])
    expected = costs[scipy.optimize.linear_sum_assignment(costs)].sum()
    result = minimize(jnp.vdot, np.full((4, 4), 0.25), (costs,), constraint=sets.TransportPolytope())
    if result.status not in INCONCLUSIVE:
        assert result.converged
        assert result.value == pytest.approx(expected, rel=1e-3)


@pytest.mark.exhaustive
def test_steep_constraint_is_met_from_a_far_start():
    condition = sets.AtMost(2.0).of(lambda x: jnp.exp(x).sum())
    result = minimize(lambda x: -x.sum(), np.array([35.0, -3.0]), subject_to=condition)
    assert result.converged
    np.testing.assert_allclose(result.x, 0, atol=1e-3)


@pytest.mark.exhaustive
def test_control_of_an_unstable_system_matches_its_condensed_form():
    """The inputs saturate, so the states and the multipliers grow exponentially over the horizon."""
    horizon = 40
    growth = 1.15
    initial_state = 8.0

    def compute_defects(z):
        return z["states"] - growth * jnp.r_[initial_state, z["states"][:-1]] - z["inputs"]

    start = {"states": np.zeros(horizon), "inputs": np.zeros(horizon)}
    result = minimize(
        lambda z: z["states"] @ z["states"] + z["inputs"] @ z["inputs"],
        start,
        constraint={"states": None, "inputs": sets.Box(-1, 1)},
        subject_to=sets.EqualTo(0).of(compute_defects),
    )

    times = np.arange(horizon)
    response = np.tril(growth ** (times[:, None] - times))
    targets = np.r_[-initial_state * growth ** (times + 1), np.zeros(horizon)]
    expected = 2 * scipy.optimize.lsq_linear(np.r_[response, np.eye(horizon)], targets, (-1, 1), "bvls").cost
    assert result.converged
    assert result.value == pytest.approx(expected, rel=1e-3)


@pytest.mark.exhaustive
def test_resumed_run_meets_a_tighter_tolerance(float64):
    def solve(tol, state=None):
        condition = sets.AtMost(1.0).of(lambda x: x @ x)
        return minimize(jnp.sum, np.zeros(2), subject_to=condition, tol=tol, state=state)

    loose = solve(1e-2)
    tight = solve(1e-13, loose.state)
    assert tight.converged
    assert abs(loose.value + 2**0.5) > 1e-9
    assert tight.value == pytest.approx(-(2**0.5), abs=1e-11)
