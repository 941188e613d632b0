"""The dense solver for linear and quadratic programs, against Clarabel, planted solutions and closed forms."""

from functools import partial
from typing import NamedTuple

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from jax import lax
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Status, methods, minimize, penalties, sets
from tests.support import catalogue
from tests.support.marks import make_exhaustive_case, make_slow_case
from tests.support.reference import solve_with_cvxpy

VARIABLE_COUNT = 12
ROW_COUNT = 20
STAGE_KEY = "stopping.v1.stage"


class Program(NamedTuple):
    """Minimise xᵀPx / 2 + q·x subject to lower ≤ Ax ≤ upper and x_lower ≤ x ≤ x_upper."""

    P: np.ndarray
    q: np.ndarray
    A: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    x_lower: np.ndarray
    x_upper: np.ndarray

    def evaluate(self, x):
        return x @ self.P @ x / 2 + self.q @ x

    def solve(self, **options):
        region = sets.Box(self.x_lower, self.x_upper)
        rows = sets.Box(self.lower, self.upper).of(self.A)
        return minimize(self.evaluate, jnp.zeros(len(self.q)), constraint=region, subject_to=rows, **options)


def plant_program(seed, rank=VARIABLE_COUNT, is_degenerate=False):
    """Returns a program and a solution. A degenerate one has dependent rows, and active rows without multipliers."""
    rng = np.random.default_rng(seed)
    factor = rng.normal(size=(VARIABLE_COUNT, rank))
    A = rng.normal(size=(ROW_COUNT, VARIABLE_COUNT))
    unclipped = rng.normal(size=VARIABLE_COUNT)
    x = unclipped.clip(-1.5, 1.5)
    is_active = np.arange(ROW_COUNT) < (14 if is_degenerate else 5)
    multipliers = is_active * rng.uniform(0.1, 1, ROW_COUNT)
    if is_degenerate:
        A[1:3] = A[0], A[0] + A[3]
        multipliers[10:] = 0
    upper = A @ x + ~is_active * rng.uniform(0.1, 1, ROW_COUNT)
    lower = np.where(np.arange(ROW_COUNT) < 4, upper, -np.inf)
    P = factor @ factor.T
    q = -P @ x - multipliers @ A - (unclipped - x)
    return Program(P, q, A, lower, upper, *np.full((2, VARIABLE_COUNT), [[-1.5], [1.5]])), x


def rescale_program(program, seed):
    """Changes the units of each variable and row, and of the objective. Also returns the objective's factor."""
    rng = np.random.default_rng(seed)
    columns = 10 ** rng.uniform(-3, 3, VARIABLE_COUNT)
    rows = 10 ** rng.uniform(-3, 3, ROW_COUNT)
    factor = 10 ** rng.uniform(-6, 6)
    P, q, A, lower, upper, x_lower, x_upper = program
    scaled = (factor * columns[:, None] * P * columns, factor * columns * q, rows[:, None] * A * columns)
    return Program(*scaled, rows * lower, rows * upper, x_lower / columns, x_upper / columns), factor


def make_infeasible(program):
    """The last row demands 0.01 more than the sum of three others allows."""
    A = np.vstack([program.A[:-1], -program.A[4:7].sum(0)])
    return program._replace(A=A, upper=np.append(program.upper[:-1], -program.upper[4:7].sum() - 0.01))


def make_unbounded(program):
    """Variable 0 has no curvature, a negative cost and no upper bound, and it only loosens the rows."""
    is_other = np.arange(VARIABLE_COUNT) > 0
    A = np.where(is_other, program.A, -abs(program.A) * np.isinf(program.lower)[:, None])
    bounds = np.full(VARIABLE_COUNT, np.inf)
    P = program.P * is_other * is_other[:, None]
    return program._replace(P=P, q=np.where(is_other, program.q, -0.01), A=A, x_lower=-bounds, x_upper=bounds)


@jax.jit
def solve_programs(batch):
    result = jax.vmap(lambda program: program.solve(convex=True))(batch)
    return result.x, result.value, result.gap, result.status, result.multipliers


def solve_batch(programs):
    return jax.tree.map(np.asarray, solve_programs(jax.tree.map(lambda *leaves: np.stack(leaves), *programs)))


@pytest.mark.parametrize("use_float64", [False, make_slow_case(True)])
def test_batch_of_programs_is_solved_in_any_units(use_float64):
    programs = []
    optima = []
    for seed in range(72):  # more than one group of a compacted batch
        program, x = plant_program(seed, rank=(VARIABLE_COUNT, 4, 0)[seed % 3], is_degenerate=seed % 2)
        scaled, factor = rescale_program(program, seed) if seed >= 24 else (program, 1)
        programs.append(scaled)
        optima.append(factor * program.evaluate(x))
    failing = [make_infeasible(programs[0]), make_infeasible(programs[2]), make_unbounded(programs[0])]
    failing += [programs[0]._replace(q=np.nan * programs[0].q), programs[0]._replace(P=-programs[0].P)]
    failing += [programs[0]._replace(lower=programs[0].upper + 1)]

    with jax.enable_x64(use_float64):
        x, value, gap, status, multipliers = solve_batch(programs + failing)
    expected = [Status.INFEASIBLE] * 2 + [Status.UNBOUNDED, Status.NOT_FINITE, Status.NOT_CONVEX, Status.INFEASIBLE]
    assert status.tolist() == [Status.CONVERGED] * len(programs) + expected
    tolerance = 1e-9 if use_float64 else 1e-5
    for index, (program, optimum) in enumerate(zip(programs, optima, strict=True)):
        scale = abs(program.q) @ abs(x[index])
        assert abs(value[index] - optimum) <= tolerance * scale
        assert value[index] - optimum <= gap[index] + np.finfo(x.dtype).eps * scale
        assert np.all((x[index] >= x.dtype.type(program.x_lower)) & (x[index] <= x.dtype.type(program.x_upper)))
        assert np.all(multipliers[index, 4:] >= 0)
    assert np.all(gap[:24] <= 100 * tolerance * abs(value[:24]).max())


POLYHEDRAL_SETS = (
    *("box", "nonnegative", "l1", "linf", "centred l1", "centred linf", "simplex", "halfspace", "hyperplane", "affine"),
    *("polyhedron", "monotone", "transport", "simplex columns", "affine image", "capped simplex", "capped rows"),
    *("box & halfspace", "simplex & hyperplane", "l1 & box"),
)


@pytest.mark.exhaustive
def test_every_polyhedral_set_matches_clarabel_with_its_derivative(float64):
    entries = {name: catalogue.SETS[name] for name in POLYHEDRAL_SETS}
    targets = {name: catalogue.make_points(entry.shape)[3] for name, entry in entries.items()}

    def project_all(parameter):
        def compute_distance(x):
            return sum(jnp.sum((x[name] - target) ** 2) for name, target in targets.items())

        rows = {
            name: entry.make_operator(parameter).of(lambda x, name=name: x[name]) for name, entry in entries.items()
        }
        return minimize(compute_distance, targets, subject_to=rows, method=methods.interior_point()).x

    def project_with_clarabel(name, parameter):
        entry = entries[name]
        return solve_with_cvxpy(
            lambda x: cp.sum_squares(x - targets[name]), lambda x: entry.make_model(x, parameter), entry.shape
        ).x

    x, tangent = jax.jit(lambda parameter: jax.jvp(project_all, (parameter,), (1.0,)))(1.0)
    for name in entries:
        assert_allclose(x[name], project_with_clarabel(name, 1.0), atol=1e-7, err_msg=name)
        difference = (project_with_clarabel(name, 1.001) - project_with_clarabel(name, 0.999)) / 0.002
        assert_allclose(tangent[name], difference, atol=1e-4, err_msg=name)


@pytest.mark.slow
def test_l1_terms_give_exact_zeros_and_match_clarabel():
    rng = np.random.default_rng(0)
    X = np.float32(rng.normal(size=(40, 10)))
    y = np.float32(rng.normal(size=40))
    rows = BCOO.fromdense(jnp.ones((1, 10)))
    result = minimize(
        lambda p: jnp.mean((X @ p["w"] + p["b"] - y) ** 2),
        {"w": np.zeros(10), "b": 0.0},
        constraint={"w": sets.Box(-0.1, 1), "b": None},
        penalty=penalties.PerPart({"w": penalties.ElasticNet(0.15, 0.1), "b": None})
        + penalties.L1(0.01).of(lambda p: jnp.diff(p["w"][:4]) - 1),
        subject_to=sets.AtLeast(0.3).of(lambda p: rows @ p["w"]),
        convex=True,
        radius=10.0,
        history=True,
    )

    def make_objective(v):
        w = v[1:]
        loss = cp.sum_squares(X @ w + v[0] - y) / 40 + 0.01 * cp.norm1(cp.diff(w[:4]) - 1)
        return loss + 0.15 * cp.norm1(w) + 0.05 * cp.sum_squares(w)

    expected = solve_with_cvxpy(make_objective, lambda v: [v[1:] >= -0.1, v[1:] <= 1, cp.sum(v[1:]) >= 0.3], 11)
    is_zero = abs(expected.x[1:]) < 1e-8
    assert result.state[STAGE_KEY] == 0
    assert is_zero.sum() >= 2
    assert_array_equal(result.x["w"] == 0, is_zero)
    assert_allclose(result.x["w"], expected.x[1:], atol=1e-6)
    assert result.value - expected.value <= result.gap < 1e-3
    assert_array_equal(result.history.step, np.arange(result.steps) + 1)
    assert_allclose(result.history.value[-1], result.value)


@pytest.mark.parametrize("convex", [True, make_exhaustive_case(False)])
def test_derivatives_match_the_active_set_equations(convex):
    program, x = plant_program(0)
    is_free = abs(x) < 1.5
    active_rows = np.vstack([program.A[:5], np.eye(VARIABLE_COUNT)[~is_free]])
    kkt = np.block([[program.P, active_rows.T], [active_rows, np.zeros((len(active_rows),) * 2)]])
    inverse = np.linalg.inv(kkt)

    def solve(q, shift):
        result = program._replace(q=q, lower=program.lower + shift, upper=program.upper + shift).solve(convex=convex)
        return jnp.concatenate([result.x, result.multipliers[:5], result.value[None]]), result.multipliers

    by_inputs, multipliers = jax.jit(jax.jacrev(solve, (0, 1), has_aux=True))(
        jnp.float32(program.q), jnp.zeros(ROW_COUNT)
    )
    by_cost, by_shift = by_inputs
    solution = slice(VARIABLE_COUNT + 5)
    assert_allclose(by_cost[solution], -inverse[solution, :VARIABLE_COUNT], atol=1e-4)
    assert_allclose(by_shift[solution, :5], inverse[solution, VARIABLE_COUNT : VARIABLE_COUNT + 5], atol=1e-3)
    assert_array_equal(by_shift[:, 5:], 0)
    assert_allclose(by_cost[-1], x, atol=1e-5)
    assert_allclose(by_shift[-1], -multipliers, atol=1e-5)


@pytest.mark.slow
def test_smoothing_gives_the_barrier_minimizer_and_its_derivatives():
    cost = np.float32([1.0, 2.0, 1.2])

    def solve(cost, smoothing):
        method = methods.interior_point(smoothing=smoothing)
        return minimize(jnp.vdot, jnp.zeros(3), (cost,), constraint=sets.Simplex(), method=method).x

    def compute_expected(cost, smoothing):
        """Stationarity gives x = smoothing / (cost − shift), for the shift at which x sums to 1."""
        cost = np.float64(cost)
        shift = scipy.optimize.brentq(lambda s: np.sum(smoothing / (cost - s)) - 1, -10, cost.min() - 1e-9, xtol=1e-15)
        return smoothing / (cost - shift)

    direction = np.float32([1, -2, 0.5])
    compute_jvp = jax.jit(lambda smoothing: jax.jvp(solve, (cost, smoothing), (direction, 1.0)))
    for smoothing in (1.0, 1e-2, 1e-5):
        x, tangent = compute_jvp(smoothing)
        step = 1e-4 * smoothing
        ends = [compute_expected(cost + s * np.float64(direction), smoothing + s) for s in (step, -step)]
        assert_allclose(x, compute_expected(cost, smoothing), rtol=1e-5)
        assert_allclose(tangent, (ends[0] - ends[1]) / (2 * step), rtol=1e-3)
    assert_array_equal(compute_jvp(0.0)[0], [1, 0, 0])


@pytest.mark.slow
def test_minimizer_that_is_not_unique_has_no_derivative_but_its_value_has():
    def solve(bound):
        result = minimize(jnp.sum, jnp.zeros(2), constraint=sets.Box(0, 2), subject_to=sets.AtLeast(bound).of(jnp.sum))
        return result.x, result.value

    x_tangent, value_tangent = jax.jit(jax.jacfwd(solve))(1.0)
    assert np.isnan(x_tangent).all()
    assert_allclose(value_tangent, 1, rtol=1e-6)


@pytest.mark.exhaustive
def test_second_derivatives_pass_through_the_solution():
    def solve(weight):
        def compute_cost(x):
            return weight * x[0] ** 2 + x[1] ** 2

        result = minimize(compute_cost, jnp.zeros(2), subject_to=sets.EqualTo(1.0).of(jnp.sum), convex=True)
        return jnp.stack([result.x[0], result.value])  # 1 / (1 + weight), and weight / (1 + weight)

    assert_allclose(jax.jit(jax.jacfwd(jax.jacrev(solve)))(2.0), [2 / 27, -2 / 27], rtol=1e-4)


@pytest.mark.slow
def test_unstable_control_in_a_scan_is_solved_and_warm_starts_save_steps():
    """The rollout grows by 1.3³⁰, so its Hessian must be extracted in float64."""
    dynamics = np.float32([[1.3, 0.2], [0, 0.9]])
    actuation = np.float32([0, 1])

    def roll_out(inputs, state):
        return lax.scan(lambda x, u: (dynamics @ x + actuation * u,) * 2, state, inputs)[1]

    def solve(state, inputs, multipliers):
        def compute_cost(inputs):
            return jnp.sum(roll_out(inputs, state) ** 2) + jnp.sum(inputs**2)

        rows = sets.Box(-1.2, 1.2).of(lambda inputs: roll_out(inputs, state)[:, 1])
        return minimize(
            compute_cost, inputs, constraint=sets.Box(-0.5, 0.5), subject_to=rows, multipliers=multipliers, convex=True
        )

    def advance(warm_start, carry, _):
        state, inputs, multipliers = carry
        result = solve(state, warm_start * inputs, warm_start * multipliers)
        shifted = [jnp.append(vector[1:], 0) for vector in (result.x, result.multipliers)]
        return (dynamics @ state + actuation * result.x[0], *shifted), (result.x, result.status, result.steps)

    state = np.float32([0.48, 0])
    control = jax.jit(
        lambda warm_start: lax.scan(partial(advance, warm_start), (state, *jnp.zeros((2, 30))), length=6)[1]
    )
    inputs, status, warm_steps = control(1.0)
    _, cold_status, cold_steps = control(0.0)

    states = cp.Variable((31, 2))
    expected = cp.Variable(30)
    constraints = [states[0] == state, states[1:] == states[:-1] @ dynamics.T + cp.outer(expected, actuation)]
    constraints += [cp.abs(expected) <= 0.5, cp.abs(states[:, 1]) <= np.float32(1.2)]
    cp.Problem(cp.Minimize(cp.sum_squares(states[1:]) + cp.sum_squares(expected)), constraints).solve(cp.CLARABEL)
    assert np.all((status == Status.CONVERGED) & (cold_status == Status.CONVERGED))
    assert_allclose(inputs[0], expected.value, atol=1e-4)
    assert warm_steps[1:].sum() <= cold_steps[1:].sum() / 3


@pytest.mark.parametrize("transform", [make_slow_case(lambda function: function), make_exhaustive_case(jax.jit)])
def test_indefinite_quadratic_is_solved_by_the_fallback(transform):
    def solve(bound):
        def compute_cost(x):
            return x[0] ** 2 - x[1] ** 2 + 0.1 * x[1]

        return minimize(
            compute_cost, jnp.ones(2), constraint=sets.AtLeast(0.0), subject_to=sets.AtMost(bound).of(jnp.sum)
        ).x

    x, tangent = transform(lambda bound: jax.jvp(solve, (bound,), (1.0,)))(3.0)
    assert_allclose(x, [0, 3], atol=1e-4)
    assert_allclose(tangent, [0, 1], atol=1e-3)


@pytest.mark.slow
def test_run_resumes_exactly_and_named_method_rejects_an_indefinite_hessian():
    program, _ = plant_program(5, rank=0, is_degenerate=True)
    solve = partial(Program.solve, method=methods.interior_point())
    whole = solve(program)
    with pytest.warns(jaxgd.ConvergenceWarning):
        first = solve(program, max_steps=5)
    second = solve(program, state=first.state)
    assert whole.steps == second.steps > 5
    assert_array_equal(second.x, whole.x)
    with pytest.raises(ValueError, match="Hessian is indefinite"):
        solve(program._replace(P=-np.eye(VARIABLE_COUNT)))


@pytest.mark.parametrize(
    ("fun", "options", "message"),
    [
        (lambda x: jnp.sum(x**4), {}, "objective is not known to be linear or quadratic"),
        (lambda x: jnp.sum(x + jnp.floor(x)), {}, "objective is not known to be linear or quadratic"),
        (jnp.sum, {"constraint": sets.L2Ball()}, "L2Ball, in constraint or penalty"),
        (jnp.sum, {"subject_to": {"norm": sets.AtMost(1).of(jnp.linalg.norm)}}, r"map of subject_to\['norm'\]"),
        (jnp.sum, {"penalty": penalties.L1()}, "limited to 4096 variables .* has 6000 variables"),
    ],
)
def test_named_method_rejects_an_unsupported_problem(fun, options, message):
    with pytest.raises(ValueError, match=message):
        minimize(fun, np.zeros(3000), method=methods.interior_point(), **options)
