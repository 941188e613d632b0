"""`subject_to` and penalties on a map in `minimize`, compared with cvxpy, closed forms and the KKT conditions."""

import warnings

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxgd import ConvergenceWarning, Status, methods, minimize, minimize_stochastic, penalties, sets
from jaxgd.sets import AtLeast, AtMost, Box, EqualTo

# Numbers of variables. The first selects the augmented Lagrangian method, and the second PDHG where it applies.
SMALL_SIZE = 3
LARGE_SIZE = 80


def solve_hock_schittkowski_71(min_product=25.0, **options):
    def compute_objective(x):
        return x[0] * x[3] * x[:3].sum() + x[2]

    subject_to = {"product": AtLeast(min_product).of(jnp.prod), "sphere": EqualTo(40).of(lambda x: x @ x)}
    return minimize(compute_objective, [1, 5, 5, 1], constraint=Box(1, 5), subject_to=subject_to, **options)


@pytest.mark.slow
def test_hock_schittkowski_71_matches_published_solution_and_resumes(float64):
    result = solve_hock_schittkowski_71()
    assert_allclose(result.value, 17.0140173, rtol=1e-8)
    assert_allclose(result.x, [1, 4.742999, 3.821150, 1.379408], atol=1e-6)
    assert result.violation < 1e-7
    assert result.steps < 150  # the Hessian is indefinite, but not on the free variables
    assert result.multipliers["product"] < 0
    h = 1e-4
    sensitivity = (solve_hock_schittkowski_71(25 + h).value - solve_hock_schittkowski_71(25 - h).value) / (2 * h)
    assert_allclose(-result.multipliers["product"], sensitivity, rtol=1e-3)

    with pytest.warns(ConvergenceWarning, match="Reached max_steps"):
        first_half = solve_hock_schittkowski_71(max_steps=int(result.steps) // 2)
    resumed = solve_hock_schittkowski_71(state=jax.tree.map(np.asarray, first_half.state))
    assert_array_equal(resumed.x, result.x)
    assert resumed.steps == result.steps

    warm_started = solve_hock_schittkowski_71(26.0, state=result.state)
    assert_allclose(warm_started.x, solve_hock_schittkowski_71(26.0).x, atol=1e-6)


class PortfolioProblem:
    """Maximises the return less a turnover cost, with bounds on the variance and on each sector's weight."""

    def __init__(self, size=20):
        rng = np.random.default_rng(0)
        factors = rng.normal(size=(size, 4)) / 10
        self.returns = rng.uniform(0, 0.15, size)
        self.covariance = factors @ factors.T + np.diag(rng.uniform(0.01, 0.05, size))
        self.sectors = np.arange(size) % 4 == np.arange(4)[:, None]
        self.holdings = np.full(size, 1 / size)

    def solve_with_jaxgd(self, max_variance):
        return minimize(
            lambda w: -self.returns @ w,
            self.holdings,
            constraint=sets.Simplex(),
            subject_to={
                "risk": AtMost(max_variance).of(lambda w: w @ self.covariance @ w),
                "sectors": AtMost(0.3).of(pd.DataFrame(self.sectors)),
            },
            penalty=penalties.L1(0.005).of(jnp.subtract, self.holdings),
            convex=True,
        )

    def solve_with_cvxpy(self, max_variance):
        """Returns the optimum, the multiplier of the variance bound, and the multipliers of the sector bounds."""
        w = cp.Variable(len(self.holdings), nonneg=True)
        constraints = [cp.quad_form(w, self.covariance) <= max_variance, self.sectors @ w <= 0.3, cp.sum(w) == 1]
        problem = cp.Problem(cp.Minimize(0.005 * cp.norm1(w - self.holdings) - self.returns @ w), constraints)
        optimum = problem.solve(solver="CLARABEL", tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)
        return optimum, constraints[0].dual_value.item(), constraints[1].dual_value


def test_portfolio_value_and_multipliers_match_cvxpy(float64):
    problem = PortfolioProblem()
    result = problem.solve_with_jaxgd(0.004)
    optimum, risk_multiplier, sector_multipliers = problem.solve_with_cvxpy(0.004)
    assert result.gap < 1e-7
    assert result.value - result.gap <= optimum + 1e-10
    assert_allclose(result.value, optimum, rtol=1e-8)
    assert_allclose(result.multipliers["risk"], risk_multiplier, rtol=1e-4)
    assert_allclose(result.multipliers["sectors"], sector_multipliers, atol=1e-6)
    assert sector_multipliers.max() > 1e-3  # A sector bound is active.


@pytest.mark.exhaustive
def test_portfolio_derivatives_match_multiplier_and_finite_differences(float64):
    def compute_outputs(max_variance):
        result = PortfolioProblem().solve_with_jaxgd(max_variance)
        return jnp.concatenate([jnp.stack([result.value, result.multipliers["risk"]]), result.x])

    derivatives = jax.jacrev(compute_outputs)(0.004)
    assert_allclose(derivatives[0], -compute_outputs(0.004)[1], rtol=1e-6)
    h = 4e-7
    differences = (compute_outputs(0.004 + h) - compute_outputs(0.004 - h)) / (2 * h)
    assert_allclose(derivatives, differences, rtol=1e-3, atol=1e-3)


@pytest.mark.exhaustive
def test_derivatives_reach_closure_of_constraint_with_duplicate_row(without_interior_point):
    def solve(a):
        duplicated = EqualTo(1).of(lambda x: [a @ x, a @ x])
        result = minimize(lambda x: x @ x / 2, np.zeros(3), subject_to=duplicated)
        return jnp.append(result.x, result.value)

    def solve_in_closed_form(a):
        return jnp.append(a, 0.5) / (a @ a)

    a = jnp.array([1.0, -2.0, 3.0])
    assert_allclose(jax.jit(jax.jacrev(solve))(a), jax.jacrev(solve_in_closed_form)(a), atol=1e-4)
    assert_allclose(
        jax.hessian(lambda a: solve(a)[3])(a), jax.hessian(lambda a: solve_in_closed_form(a)[3])(a), atol=1e-4
    )


@pytest.mark.exhaustive
def test_total_variation_denoising_has_valid_gap_and_history(without_interior_point):
    rng = np.random.default_rng(0)
    noisy_image = np.kron(rng.uniform(0, 1, (3, 3)), np.ones((4, 4))) + rng.normal(size=(12, 12)) / 5

    def compute_differences(x):
        return jnp.stack([jnp.diff(x, axis=0)[:, :-1], jnp.diff(x, axis=1)[:-1]], -1)

    def compute_loss(x):
        return jnp.sum((x - noisy_image) ** 2) / 2

    penalty = penalties.L1(0.01) + penalties.GroupLasso(0.1).of(compute_differences)
    result = minimize(
        compute_loss, noisy_image, constraint=Box(0, 1), penalty=penalty, convex=True, max_gap=1e-3, history=10
    )

    x = cp.Variable((12, 12))
    objective = cp.sum_squares(x - noisy_image) / 2 + 0.1 * cp.tv(x) + 0.01 * cp.sum(x)
    optimum = cp.Problem(cp.Minimize(objective), [x >= 0, x <= 1]).solve(solver="CLARABEL")
    assert -1e-5 < result.value - optimum <= result.gap <= 1e-3
    assert_allclose(result.value, compute_loss(result.x) + penalty(result.x), rtol=1e-6)
    assert result.multipliers is None

    history = result.history
    assert_array_equal(history.step[:3], [10, 20, 30])
    assert_allclose(history.value[-1], result.value, rtol=1e-6)
    assert np.all(history.value - history.gap <= optimum)


@pytest.mark.slow
@pytest.mark.parametrize("size", [SMALL_SIZE, LARGE_SIZE])
def test_ball_constrains_map_with_pytree_output(size):
    target = np.linspace(1, 3, size)
    ball = sets.L2Ball(2.0).of(lambda x: {"head": 2 * x[0], "rest": 2 * x[1:]})
    result = minimize(lambda x: jnp.sum((x - target) ** 2), 0 * target, subject_to=[ball], history=True)
    expected = target / np.linalg.norm(target)
    assert_allclose(result.x, expected, atol=1e-3)
    assert_allclose(result.multipliers[0]["rest"], (target - expected)[1:], atol=1e-2)
    assert result.history.violation[-1] == result.violation
    assert result.history.violation.max() > result.violation


@pytest.mark.parametrize("size", [SMALL_SIZE, LARGE_SIZE])
@pytest.mark.slow
def test_infeasible_and_unbounded_problems_are_detected_early(size, without_interior_point):
    def solve(costs, lower, upper):
        rows = np.stack([np.ones(size), np.ones(size), np.eye(size)[0]])
        subject_to = {"free": AtMost(5).of(rows[2:]), "sums": Box(np.array(lower), np.array(upper)).of(rows[:2])}
        return minimize(jnp.dot, np.zeros(size), costs, subject_to=subject_to)

    with pytest.warns(ConvergenceWarning, match=r"most violated constraint is subject_to\['sums'\] \(entry"):
        infeasible = solve(np.ones(size), [0, 2], [1, 3])
    assert infeasible.status == Status.INFEASIBLE
    assert infeasible.steps < 3000
    assert infeasible.violation >= 0.49

    with pytest.warns(ConvergenceWarning, match="unbounded"):
        unbounded = solve(np.arange(size, dtype=float), [1, 1], [1, 1])
    assert unbounded.steps < 3000

    far_from_x0 = solve(np.ones(size), [1e4, 1e4], [1e4, 2e4])
    assert_allclose(far_from_x0.value, 1e4, rtol=1e-4)


@pytest.mark.exhaustive
def test_minimize_leaves_x0_with_zero_gradients():
    # x0 minimises the objective, and the constraint's gradient is 0 there too.
    result = minimize(lambda x: jnp.arange(1.0, 4.0) @ x**2, np.zeros(3), subject_to=AtLeast(1).of(lambda x: x @ x))
    assert_allclose(abs(result.x), [1, 0, 0], atol=1e-3)
    assert_allclose(result.multipliers, -1, rtol=1e-3)

    # x0 is a stationary point on a bound, with negative curvature.
    assert_allclose(minimize(lambda x: -x @ x, np.zeros(4), constraint=Box(0, 1)).x, 1)


@pytest.mark.slow
def test_augmented_lagrangian_recovers_from_too_small_initial_penalty(float64):
    subject_to = EqualTo(np.array([1, 0, 0])).of(
        lambda x: [x[0] ** 3 + x[1] ** 2, x[0] ** 2 * x[3] - x[2], x[3] ** 2 - x[1]]
    )
    assert_allclose(minimize(lambda x: -x.prod(), np.full(4, 0.8), subject_to=subject_to).value, -0.25, rtol=1e-7)


@pytest.mark.exhaustive
@pytest.mark.parametrize("use_float64", [False, True])
@pytest.mark.parametrize(("size", "has_quadratic_constraint"), [(8, True), (LARGE_SIZE, False)])
@pytest.mark.sampled
def test_randomly_scaled_convex_problems_converge_with_valid_gap(
    size, has_quadratic_constraint, use_float64, without_interior_point
):
    accuracy = 1e-6 if use_float64 else 1e-3
    bound_tolerance = 1e-7 if use_float64 else 1e-6
    for seed in range(12):
        rng = np.random.default_rng(seed)
        F = rng.normal(size=(size + 3, size))
        target = 3 * rng.normal(size=size + 3)
        A = rng.normal(size=(5, size))
        A[4] = A[0] + A[1]
        feasible_point = rng.uniform(-0.3, 0.3, size)
        midpoints = A @ feasible_point
        half_widths = np.array([0, 0, 0.5, 0.5, 0])
        max_squared_norm = 1.5 * feasible_point @ feasible_point if has_quadratic_constraint else 2.0 * size

        variable = cp.Variable(size)
        objective = cp.sum_squares(F @ variable - target) + cp.norm1(cp.diff(variable))
        constraints = [
            cp.abs(A @ variable - midpoints) <= half_widths,
            cp.sum_squares(variable) <= max_squared_norm,
            cp.abs(variable) <= 1,
        ]
        optimum = cp.Problem(cp.Minimize(objective), constraints).solve("CLARABEL")

        # jaxgd solves the same problem, with the objective, the variables and each row rescaled.
        objective_scale = 10.0 ** rng.integers(-4, 5)
        x_scale = 10.0 ** rng.integers(-3, 4)
        row_scales = 10.0 ** rng.integers(-4, 5, 5)
        with jax.enable_x64(use_float64), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            row_bounds = Box(row_scales * (midpoints - half_widths), row_scales * (midpoints + half_widths))
            subject_to = [row_bounds.of(row_scales[:, None] * A / x_scale)]
            if has_quadratic_constraint:
                subject_to.append(AtMost(max_squared_norm * x_scale**2).of(lambda x: x @ x))
            result = minimize(
                lambda x, F, target, scale: scale * jnp.sum((F @ x - target) ** 2),
                x_scale * rng.normal(size=size),
                (F / x_scale, target, objective_scale),
                constraint=Box(-x_scale, x_scale),
                subject_to=subject_to,
                penalty=penalties.L1(objective_scale / x_scale).of(jnp.diff),
                convex=True,
            )

        value = float(result.value) / objective_scale
        gap = float(result.gap) / objective_scale
        x = np.asarray(result.x, float) / x_scale
        assert value - gap <= optimum * (1 + bound_tolerance), seed
        assert result.converged, seed
        assert abs(value / optimum - 1) < accuracy, seed
        assert np.all(abs(A @ (x - feasible_point)) <= half_widths + accuracy), seed


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"constraint": AtMost(1).of(jnp.sum)}, TypeError, "subject_to="),
        ({"penalty": AtMost(1).of(jnp.sum)}, TypeError, "subject_to="),
        ({"subject_to": {"a": AtMost(1)}}, TypeError, r"subject_to\['a'\] is the set"),
        ({"subject_to": jnp.sum}, TypeError, "must be a functional constraint"),
        ({"subject_to": penalties.L1().of(jnp.diff)}, TypeError, "penalty="),
        ({"subject_to": {"type": "eq", "fun": jnp.sum}}, TypeError, "must be a functional constraint"),
        ({"subject_to": AtMost(np.ones(4)).of(jnp.diff)}, ValueError, r"shape \(2,\).*shape \(4,\)"),
        ({"subject_to": AtMost(1).of(np.ones((2, 5)))}, ValueError, r"\(2, 5\).*\(3,\)"),
        ({"subject_to": AtMost(1).of(lambda x: x.sum() > 0)}, TypeError, "booleans"),
        ({"subject_to": sets.L2Sphere().of(jnp.diff), "convex": True}, ValueError, "not convex"),
        ({"subject_to": AtMost(1).of(jnp.sum), "method": methods.gradient_descent(0.1)}, ValueError, "adaptive"),
    ],
)
def test_invalid_functional_constraint_raises_descriptive_error(options, error, message):
    with pytest.raises(error, match=message):
        minimize(lambda x: x @ x, np.ones(3), **options)


def test_minimize_stochastic_rejects_penalty_on_a_map():
    with pytest.raises(TypeError, match="Only minimize"):
        minimize_stochastic(jnp.dot, np.ones(3), np.ones((4, 3)), key=0, penalty=penalties.L1().of(jnp.diff))


@pytest.mark.slow
def test_penalty_parameters_tolerate_large_initial_gradient_and_small_variables(without_interior_point):
    def solve(x0, scale):
        subject_to = EqualTo(scale).of(jnp.sum)
        return minimize(lambda x: jnp.exp(x / scale).sum(), scale * np.array(x0), subject_to=subject_to).x / scale

    assert_allclose(solve([40.0, -39, 0], 1.0), 1 / 3, atol=1e-3)
    assert_allclose(solve([0.0, 0, 0], 1e-6), 1 / 3, atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("max_log_scale", "offset"), [(2, 3), (1, 1), (0, 30), (0, 0)])
@pytest.mark.sampled
def test_constrained_least_squares_is_accurate_on_unstandardized_columns(max_log_scale, offset, without_interior_point):
    def compute_loss(w, X, y):
        return ((X @ w - y) ** 2).sum()

    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, LARGE_SIZE)) * 10.0 ** rng.uniform(-max_log_scale, max_log_scale, LARGE_SIZE) + offset
    y = rng.normal(size=300)
    result = minimize(compute_loss, np.zeros(LARGE_SIZE), (X, y), subject_to=EqualTo(1).of(jnp.sum))

    ones = np.ones((1, LARGE_SIZE))
    kkt_matrix = np.block([[2 * X.T @ X, ones.T], [ones, 0]])
    minimizer = np.linalg.solve(kkt_matrix, np.r_[2 * X.T @ y, 1])[:-1]
    assert_allclose(compute_loss(np.asarray(result.x, float), X, y), compute_loss(minimizer, X, y), rtol=1e-3)


def test_constraint_without_rows_has_empty_multipliers():
    result = minimize(lambda x: x @ x, np.ones(3), subject_to={"none": AtMost(1).of(np.zeros((0, 3)))})
    assert result.multipliers["none"].shape == (0,)
    assert result.violation == 0


@pytest.mark.slow
@pytest.mark.parametrize("offset", [0, 1e4, 4e4])
def test_offset_in_x_causes_no_false_convergence(offset, without_interior_point):
    """Schedules times at least 2 apart. With an offset, float32 represents their differences to few digits."""

    def compute_loss(x, preferred_times):
        return jnp.sum((x - preferred_times) ** 2)

    allowed_statuses = {Status.CONVERGED, Status.STALLED} if offset > 1e4 else {Status.CONVERGED}
    converged_count = 0
    for seed in range(3):
        preferred_times = np.sort(np.random.default_rng(seed).uniform(0, 220, 100))
        x = cp.Variable(100)
        optimum = cp.Problem(cp.Minimize(cp.sum_squares(x - preferred_times)), [cp.diff(x) >= 2]).solve("CLARABEL")
        shifted_times = preferred_times + offset
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            result = minimize(
                compute_loss, shifted_times, shifted_times, subject_to=AtLeast(2).of(jnp.diff), convex=True
            )

        assert Status(int(result.status)) in allowed_statuses, seed
        assert np.diff(np.asarray(result.x, float)).min() > 1.9, seed  # Even a stalled run is nearly feasible.
        if result.converged:
            converged_count += 1
            assert abs(result.value / optimum - 1) < 1e-3 + 1e-7 * offset, seed
    assert converged_count > 0


def test_shape_error_renames_only_the_variable_x():
    class RejectingSet(sets.Set):
        def project(self, x):
            raise ValueError("matrix has 3 columns and the simplex's size is 3, but x has 2 entries.")

    with pytest.raises(ValueError, match="matrix has 3 columns and the simplex's size is 3, but the output has 2"):
        minimize(jnp.sum, np.zeros(2), subject_to=RejectingSet().of(jnp.sin))
