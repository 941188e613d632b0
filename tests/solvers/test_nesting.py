"""The solver expressions that `select_solver` builds, and what the driver guarantees for each of them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from jaxgd import methods, minimize, penalties, sets
from jaxgd._solvers import chunking, selection

RNG = np.random.default_rng(0)
FEATURES = np.float32(RNG.normal(size=(120, 80)) * np.geomspace(1, 10, 80))
TARGETS = np.float32(RNG.normal(size=120))
BOX = sets.Box(-0.05, 0.05)


def compute_squared_error(w, targets=TARGETS):
    return jnp.mean((FEATURES[:, : w.size] @ w - targets) ** 2)


def compute_absolute_error(w):
    return jnp.mean(abs(FEATURES[:, : w.size] @ w - TARGETS))


def make_row_constraint(size, bound=0.05):
    return sets.AtMost(bound).of(FEATURES[:10, :size])


# Each case has the objective, the number of variables, the options, and the expected expression.
CASES = {
    "descent": (compute_squared_error, 10, {}, "Descent(newton())"),
    "cascade": (
        compute_squared_error,
        80,
        {"constraint": BOX},
        "Cascade(Descent(spectral_gradient()), Descent(TruncatedNewton()), Descent(newton()))",
    ),
    "verified": (
        compute_squared_error,
        10,
        {"method": methods.spectral_gradient()},
        "Verified(Descent(spectral_gradient()), Descent(newton()))",
    ),
    "augmented Lagrangian": (
        compute_squared_error,
        10,
        {"subject_to": sets.L2Ball(0.05).of(FEATURES[:10, :10])},
        "AugmentedLagrangian(Descent(newton()))",
    ),
    "fallback": (
        compute_squared_error,
        80,
        {"constraint": sets.L2Ball(0.3), "subject_to": make_row_constraint(80)},
        "Fallback(PDHG(), AugmentedLagrangian(Cascade(Descent(spectral_gradient()), Descent(TruncatedNewton()), "
        "Descent(newton()))))",
    ),
    "interior point": (
        compute_squared_error,
        10,
        {"subject_to": make_row_constraint(10)},
        "Fallback(InteriorPoint(), AugmentedLagrangian(Descent(newton())))",
    ),
    "nonsmooth": (
        compute_absolute_error,
        80,
        {"constraint": BOX},
        "Cascade(Descent(spectral_gradient()), Descent(bundle(planes=None)))",
    ),
}


class StopAfterSelectionError(Exception):
    pass


def solve_case(name, **more_options):
    fun, size, options, _ = CASES[name]
    return minimize(fun, np.zeros(size), **options, **more_options)


@pytest.mark.parametrize("name", CASES)
def test_select_solver_builds_the_expected_expression(name, monkeypatch):
    select_solver = selection.select_solver

    def raise_expression(*arguments, **options):
        raise StopAfterSelectionError(repr(select_solver(*arguments, **options)))

    monkeypatch.setattr(selection, "select_solver", raise_expression)
    with pytest.raises(StopAfterSelectionError) as raised:
        solve_case(name)
    assert str(raised.value) == CASES[name][-1]


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name", ["augmented Lagrangian", "descent", "nonsmooth", "verified", "cascade", "fallback", "interior point"]
)
def test_result_does_not_depend_on_the_chunk_size(name, monkeypatch):
    expected = solve_case(name)
    monkeypatch.setattr(chunking.ChunkSizer, "start_chunk", lambda self, steps: np.int32(steps + 1))
    actual = solve_case(name)
    assert expected.converged
    assert actual.evaluations == expected.evaluations
    assert_array_equal(actual.x, expected.x)


def describe_structure(state):
    return {key: (value.shape, value.dtype) for key, value in state.items()}


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name", ["cascade", "descent", "verified", "fallback", "augmented Lagrangian", "nonsmooth", "interior point"]
)
def test_eager_state_has_the_structure_of_a_traced_one(name):
    eager_state = solve_case(name, tol=0.5).state
    traced_state = jax.eval_shape(lambda state: solve_case(name, state=state).state, eager_state)
    assert describe_structure(eager_state) == describe_structure(traced_state)


@pytest.mark.exhaustive
def test_working_set_state_has_the_structure_of_a_traced_one():
    features = np.float32(np.random.default_rng(1).normal(size=(40, 2000)))
    solve = partial(
        minimize, lambda w: jnp.mean((features @ w - features[:, 0]) ** 2), np.zeros(2000), penalty=penalties.L1(0.5)
    )
    result = solve()
    assert result.state["signature"] == 0, "the working-set solver stores no checksum, so it has not run"
    traced_state = jax.eval_shape(lambda state: solve(state=state).state, result.state)
    assert describe_structure(result.state) == describe_structure(traced_state)


@pytest.mark.slow
def test_eager_state_is_the_carry_of_a_scan():
    def solve(target, state=None):
        return minimize(lambda x: jnp.sum((x - target) ** 2), jnp.zeros(40), constraint=sets.Box(-1, 1), state=state)

    def solve_next(state, target):
        result = solve(target, state)
        return result.state, result.x

    targets = np.float32(np.random.default_rng(2).normal(size=(4, 40)))
    _, solutions = lax.scan(solve_next, solve(targets[0]).state, targets)
    assert_allclose(solutions, targets.clip(-1, 1), atol=1e-5)


def test_start_at_the_solution_with_its_multipliers_costs_one_verification(without_interior_point):
    solve = partial(minimize, compute_squared_error, subject_to={"rows": make_row_constraint(10, bound=-0.05)})
    cold = solve(np.zeros(10))
    primal_only = solve(cold.x)
    warm = solve(cold.x, multipliers=cold.multipliers)
    assert np.count_nonzero(cold.multipliers["rows"]) >= 3
    assert warm.converged
    assert warm.value == pytest.approx(float(cold.value), rel=1e-5)
    assert_allclose(warm.multipliers["rows"], cold.multipliers["rows"], atol=1e-3)
    assert warm.steps <= 4
    assert warm.evaluations <= primal_only.evaluations / 3


def test_wrong_multipliers_do_not_change_the_solution(without_interior_point):
    solve = partial(minimize, compute_squared_error, subject_to={"rows": make_row_constraint(10, bound=-0.05)})
    expected = solve(np.zeros(10))
    for wrong_multipliers in ([100] * 10, -expected.multipliers["rows"]):
        actual = solve(expected.x, multipliers={"rows": wrong_multipliers})
        assert actual.converged
        assert actual.value == pytest.approx(float(expected.value), rel=1e-4)
        assert actual.violation < 1e-4


@pytest.mark.parametrize(
    ("subject_to", "multipliers", "message"),
    [
        (None, np.zeros(10), "subject_to has no constraints"),
        ({"rows": make_row_constraint(10)}, np.zeros(10), "must have the structure of subject_to"),
        ({"rows": make_row_constraint(10)}, {"rows": np.zeros(9)}, r"multipliers\['rows'\] .* \(10,\), not \(9,\)"),
        (make_row_constraint(10), np.full(10, np.nan), "multipliers must be finite"),
    ],
)
def test_invalid_multipliers_raise(subject_to, multipliers, message):
    with pytest.raises(ValueError, match=message):
        minimize(compute_squared_error, np.zeros(10), subject_to=subject_to, multipliers=multipliers)
