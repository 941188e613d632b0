"""The termination tests: their tolerances, the verification of a candidate, and the status and advice of a failure."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgd import ConvergenceWarning, Status, methods, minimize, sets
from jaxgd._problem.problem import Point
from jaxgd._solvers.constrained.kkt import KKTState
from jaxgd._solvers.constrained.kkt_error import compute_kkt_error
from jaxgd._solvers.constrained.kkt_residuals import KKTResiduals
from jaxgd._solvers.descent.monitor import TerminationState
from jaxgd._solvers.descent.tolerances import Tolerances
from jaxgd._solvers.options import SolverOptions
from jaxgd._solvers.state import RunState
from tests.support.marks import sample_cases


def make_solver_state(incumbent_value, **fields):
    x = jnp.zeros(1)
    incumbent = Point.create_unevaluated(x)._replace(value=incumbent_value)
    return RunState.create_initial(x, x, x)._replace(incumbent=incumbent, **fields)


def make_options(max_gap, tol):
    """Returns options with max_steps=9, no history and no progress bar."""
    return SolverOptions(max_gap, tol, 9, 0, 0, False)


def test_tolerances_scale_with_the_lesser_of_objective_magnitude_and_decrease():
    @jax.jit
    def compute_tolerances(initial_value, value):
        state = make_solver_state(value, initial_value=initial_value)
        termination_state = TerminationState.create_initial(state.x)
        return Tolerances.compute(state, termination_state, make_options(max_gap=None, tol=1e-3), 2)

    # Neither a constant in the objective nor a large initial value may loosen the test.
    initial_values = np.float32([5, 1004, -1002, 1000])
    values = np.float32([3, 1002, -1004, 0.5])
    expected_scales = np.float32([2, 2, 2, 0.5])
    tolerances = compute_tolerances(initial_values, values)
    assert_allclose(tolerances.decrease, 1e-6 * expected_scales, rtol=1e-5)
    assert_allclose(tolerances.suboptimality, 1e-2 * expected_scales, rtol=1e-5)


def test_kkt_check_requires_feasibility_as_well_as_max_gap():
    """The problem is to minimise x subject to x >= 1, with a certified lower bound of 1."""

    def meets_max_gap(x):
        violation = jnp.maximum(1 - x, 0)
        zero = jnp.zeros(())
        kkt = KKTState(*[zero] * len(KKTState._fields))._replace(value=x, lower_bound=zero + 1, violation=violation)
        residuals = KKTResiduals(
            per_row=violation[None],
            relative_violations=violation[None],
            duality_gap=zero,
            multiplier_scale=x,
            offset_free_fractions=jnp.ones(1),
            infeasibility_distance=zero,
            has_unbounded_ray=jnp.array(False),
        )
        return compute_kkt_error(kkt, residuals, make_options(max_gap=1e-2, tol=1e-4), 1e-4, 1e-4).meets_max_gap

    outcomes = jax.jit(jax.vmap(meets_max_gap))(np.float32([0.5, 0.999, 1, 1.009, 1.011]))
    assert outcomes.tolist() == [False, False, True, True, False]


def test_small_certified_gap_ends_the_run():
    result = minimize(lambda x: x @ jnp.arange(50.0), np.ones(50), constraint=sets.Simplex(), convex=True)
    assert result.steps == result.evaluations
    assert result.steps < 8
    assert result.gap < 1e-5


RANK_ONE_MATRIX = np.outer(np.arange(1, 41) / 40, np.cos(np.arange(40)))
# Each value is an objective, x0, a constraint and the optimum. From x0, gradient steps stop at a saddle or a maximum.
SADDLE_PROBLEMS = {
    "maximum in a box": (lambda x: (x**2 - 4) ** 2, 0.0, sets.Box(-5, 5), 0),
    "saddle on the path": (lambda x: (x[0] - 1) ** 2 + (x[1] ** 2 - 1) ** 2, np.zeros(2), sets.L1Ball(5), 0),
    "large factorisation": (
        lambda factors: jnp.sum((jnp.outer(*factors) - RANK_ONE_MATRIX) ** 2),
        (np.zeros(40), np.zeros(40)),
        None,
        0,
    ),
    "centre of a simplex": (lambda x: -x @ x, np.ones(5) / 5, sets.Simplex(), -1),
    "second eigenvector": (lambda x: -x @ (x * np.arange(1, 4)), np.eye(3)[1], sets.L2Sphere(1), -3),
}


@pytest.mark.parametrize(
    "name", sample_cases(SADDLE_PROBLEMS, "maximum in a box", "saddle on the path", "large factorisation")
)
@pytest.mark.slow
def test_verification_escapes_saddle_or_maximum(name):
    fun, x0, constraint, optimum = SADDLE_PROBLEMS[name]
    assert minimize(fun, x0, constraint=constraint).value == pytest.approx(optimum, abs=1e-4)


@pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning")
@pytest.mark.slow
def test_small_slope_along_nonsmooth_valley_is_reported_unbounded():
    def compute_objective(x, slope):
        return abs(x[0] - x[1]) + slope * x.sum()

    for slope in (1e-3, 1e-4, 1e-5):
        result = minimize(compute_objective, [1, 0], (slope,), convex=True)
        assert not result.converged, slope
        assert Status(int(result.status)) == Status.UNBOUNDED, slope
        assert -np.inf < result.value < -1, slope


@pytest.mark.parametrize(
    ("fun", "x0", "options", "expected_status"),
    [
        pytest.param(jnp.sum, [0, 0], {}, Status.UNBOUNDED, id="linear"),
        pytest.param(jnp.sum, [1e20, 1e20], {}, Status.UNBOUNDED, id="linear from large x0"),
        pytest.param(
            jnp.sum,
            np.ones(50),
            {"constraint": sets.Box(None, 1), "convex": True},
            Status.UNBOUNDED,
            id="one-sided box",
        ),
        pytest.param(lambda x: x[0] ** 2 + x[1], [1e6, 0], {}, Status.UNBOUNDED, id="partly linear"),
        pytest.param(lambda x: x @ x * jnp.nan, [1, 1], {}, Status.NOT_FINITE, id="nan value"),
        pytest.param(lambda x: x @ x + jnp.inf, [1, 1], {}, Status.NOT_FINITE, id="infinite value"),
        pytest.param(lambda x: x @ x, [np.nan, 1], {}, Status.NOT_FINITE, id="nan in x0"),
        pytest.param(lambda x: x @ x, [np.inf, 1], {}, Status.NOT_FINITE, id="inf in x0"),
        pytest.param(
            lambda x: x @ x, [1, 1], {"method": methods.gradient_descent(2.0)}, Status.NOT_FINITE, id="divergent steps"
        ),
        pytest.param(
            lambda x: x @ x,
            [1, 1],
            {"method": methods.gradient_descent(1.0), "max_steps": 99},
            Status.OUT_OF_STEPS,
            id="oscillating steps",
        ),
        pytest.param(
            lambda x: x @ x, [1, 1], {"method": methods.gradient_descent(1e-10)}, Status.STALLED, id="negligible steps"
        ),
        pytest.param(
            lambda x: x @ x,
            [1, 1],
            {"constraint": sets.Simplex() & sets.Box(0, 0.2)},
            Status.INFEASIBLE,
            id="empty set",
        ),
        pytest.param(
            lambda x: -x @ x,
            [0.1, 0.2],
            {"constraint": sets.Box(-1, 2), "convex": True},
            Status.NOT_CONVEX,
            id="concave",
        ),
    ],
)
def test_failure_status_names_the_cause(fun, x0, options, expected_status):
    with pytest.warns(ConvergenceWarning):
        result = minimize(fun, x0, **options)
    assert Status(int(result.status)) == expected_status
    assert result.gap == np.inf
    assert not result.converged


def test_solution_just_outside_radius_gives_radius_exceeded():
    def solve(radius):
        return minimize(lambda x: (x - 9) ** 2, 0, convex=True, radius=radius, max_gap=1e-3)

    for radius in (1.0, 8.7):
        with pytest.warns(ConvergenceWarning):
            result = solve(radius)
        assert result.status == Status.RADIUS_EXCEEDED
        assert result.gap == np.inf
        assert not result.converged
    assert solve(9.0).converged


def test_max_gap_below_float32_precision_stalls_early():
    rng = np.random.default_rng(0)
    A = rng.normal(size=(90, 40))
    b = rng.normal(size=90)
    with pytest.warns(ConvergenceWarning, match="float64"):
        result = minimize(
            lambda x: jnp.sum((A @ x - b) ** 2), np.zeros(40), constraint=sets.L1Ball(1), convex=True, max_gap=1e-12
        )
    assert result.status == Status.STALLED
    assert result.steps < 200
    assert 1e-12 < result.gap < 1e-2


@pytest.mark.parametrize(
    ("options", "expected_advice", "unexpected_advice"),
    [
        ({"method": methods.gradient_descent(0.25), "max_steps": 30}, "too large", "Raise max_steps"),
        ({"method": methods.gradient_descent(1e-3), "max_steps": 30}, "Raise max_steps", "too large"),
        ({"convex": True, "radius": 9.0, "max_gap": 0.0}, "larger max_gap", "convex=True|step size|default"),
    ],
    ids=["large step size", "small step size", "zero max_gap"],
)
def test_warning_advice_matches_the_cause(options, expected_advice, unexpected_advice):
    with pytest.warns(ConvergenceWarning, match=expected_advice) as records:
        # With many entries, the gradient cannot round to exactly 0, which would certify a gap of 0.
        minimize(lambda x: jnp.sum(5 * (x - jnp.linspace(0.1, 0.9, 30)) ** 2 + x), np.ones(30), **options)
    assert not re.search(unexpected_advice, str(records[0].message))
    assert records[0].filename == __file__
