"""Working sets solve the full problem, by its KKT conditions in NumPy, and are selected only where they apply."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR
from numpy.testing import assert_allclose
from scipy.special import expit

from jaxgd import ConvergenceWarning, Status, minimize, minimize_path, penalties, sets
from jaxgd._certificate.minorant import Assumptions
from jaxgd._problem.objective import Objective
from jaxgd._problem.problem import Problem
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._solvers.options import make_solver_options
from jaxgd._solvers.working_set import eligibility, fallback, outer_iteration, restriction
from tests.support.marks import sample_cases
from tests.support.reference import round_to_float32

ROW_COUNT = 110
COLUMN_COUNT = 1000
RNG = np.random.default_rng(0)
X = round_to_float32(RNG.normal(size=(ROW_COUNT, COLUMN_COUNT)) + RNG.normal(size=(ROW_COUNT, 1)))
Y = X[:, :40:4] @ RNG.normal(size=10) + RNG.normal(size=ROW_COUNT)
SPARSE_X = scipy.sparse.random(400, 4000, 0.08, "csr", random_state=0)
X0 = np.zeros(COLUMN_COUNT)
L1_PENALTY = penalties.L1(0.1)


def compute_loss(w, X=X, y=Y):
    return jnp.mean((X @ w - y) ** 2) / 2


def compute_gradient(w, X=X, y=Y):
    return X.T @ (X @ np.asarray(w, float) - y) / len(y)


def compute_lasso_residual(w, gradient, weight):
    """Returns the distance from -gradient to the subdifferential of the l1 penalty, relative to `weight`."""
    return np.where(w == 0, abs(gradient) - weight, abs(gradient + weight * np.sign(w))).max() / np.max(weight)


@pytest.fixture
def forbid_fallback(monkeypatch):
    """Fails an eager solve that reaches the solver of the full problem, and a path that solves a weight by itself."""
    specialize = fallback.FullProblemFallback.specialize

    def specialize_unless_failed(solver, state):
        assert not solver.working_set.has_failed(state.working_set)
        return specialize(solver, state)

    monkeypatch.setattr(fallback.FullProblemFallback, "specialize", specialize_unless_failed)
    monkeypatch.setattr("jaxgd._solvers.path._solve_and_advance", lambda *_: pytest.fail("the path fell back"))


def find_composite(fun, x0=X0, args=(), constraint=None, penalty=L1_PENALTY):
    """Returns the objective in the form g(Xw) if `minimize` would use working sets, and otherwise None."""
    x0 = jax.tree.map(jnp.asarray, x0)
    prox_term = ProxTerm(x0, constraint, penalty)
    problem = Problem(Objective(fun, x0, args, False), prox_term)
    assumptions = Assumptions(prox_term, False, None, None)
    options = make_solver_options(problem, assumptions, None, None, None, False, False)
    return eligibility.find_eligible_composite(problem, assumptions, options)


def multiply_residuals(w):
    matrix = jnp.asarray(X)
    return (matrix @ w - Y) @ (matrix @ w - Y)


# Each value is an objective of the form g(Xw), and its x0.
COMPOSITE_OBJECTIVES = {
    "transposed": (lambda w: jnp.sum((w @ X.T - Y) ** 2), X0),
    "repeated product": (multiply_residuals, X0),
    "jitted": (jax.jit(compute_loss), X0),
    "centred": (lambda w: compute_loss(w, jnp.asarray(X) - jnp.mean(X, 0)), X0),
    "sliced": (lambda w: compute_loss(w[1:], X, Y - w[0]), np.zeros(COLUMN_COUNT + 1)),
    "ridge": (lambda w: compute_loss(w) + w @ w, X0),
    "multitask": (lambda W: jnp.sum(jnp.cos(W @ X.T - Y)), np.zeros((2, COLUMN_COUNT))),
    "raveled": (lambda w: compute_loss(w.ravel()), np.zeros((500, 2))),
    "BCOO": (lambda w: jnp.sum(jnp.cos(w @ BCOO.from_scipy_sparse(SPARSE_X.T) - 1)), np.zeros(4000)),
    "BCSR": (lambda w: jnp.sum(jnp.cos(BCSR.from_scipy_sparse(SPARSE_X) @ w - 1)), np.zeros(4000)),
}


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "cpu") for name in COMPOSITE_OBJECTIVES), ("BCOO", "gpu"), ("BCSR", "gpu")]
)
def test_restricted_objective_matches_full_objective(name, backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    fun, x0 = COMPOSITE_OBJECTIVES[name]
    composite = find_composite(fun, x0)
    x0 = jnp.asarray(x0)
    prox_term = ProxTerm(x0, None, L1_PENALTY)
    problem = Problem(Objective(fun, x0, (), False), prox_term)

    @jax.jit
    def evaluate_restricted_and_full(problem):
        matrix, constants = composite.extract_arrays(problem.objective)
        features = composite.features
        indices = jnp.array([7, 3, 200] + [features.count] * 29)  # Three features, padded to 32 slots.
        working_set = restriction.FeatureSubset(prox_term.layout, features, indices)
        column_buffer = matrix.allocate_selection(32 * features.columns_per_feature, x0.dtype)
        columns = matrix.select_columns(working_set.columns, column_buffer)
        objective = restriction.RestrictedObjective(composite, constants, columns, working_set)
        x = working_set.restrict_vector(jnp.cos(jnp.arange(x0.size)))

        full_point = problem.evaluate(working_set.expand_vector(x))
        full_objective = restriction.CompositeObjective(composite, prox_term.layout, constants, matrix)
        actual = (
            outer_iteration.evaluate_full_problem(prox_term, full_objective, objective, x),
            Problem(full_objective, prox_term).evaluate(full_point.x),
            objective.value_and_grad(x)[1],
        )
        expected = (full_point, full_point, working_set.restrict_vector(full_point.gradient))
        return jax.tree.leaves(actual), jax.tree.leaves(expected)

    for actual, expected in zip(*evaluate_restricted_and_full(problem), strict=True):
        assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())


def test_working_sets_are_selected_only_for_eligible_problems():
    assert find_composite(compute_loss)
    assert not find_composite(compute_loss, penalty=penalties.SquaredL2(1.0))
    assert not find_composite(compute_loss, constraint=sets.L1Ball(1.0, center=X0 + 1))
    assert not find_composite(compute_loss, constraint=sets.L2Ball(1.0))
    assert not find_composite(lambda w: compute_loss(w**2))
    assert not find_composite(lambda w: compute_loss(w) + compute_loss(w, 2 * X))
    assert not find_composite(lambda w: w @ (X.T @ X) @ w + jnp.sum(jnp.outer(w, w)))
    assert not find_composite(lambda w: jnp.sum(abs(X @ w - Y)))

    for shape, is_eligible in (((50, 500), True), ((50, 400), False), ((2000, 1000), False)):
        args = (np.zeros(shape), np.zeros(shape[0]))
        assert bool(find_composite(compute_loss, np.zeros(shape[1]), args)) == is_eligible, shape


def test_lasso_path_satisfies_kkt_conditions(forbid_fallback):
    weights = RNG.permutation(np.geomspace(3, 0.05, 12))
    path = minimize_path(compute_loss, X0, (X, Y), penalty=penalties.L1(), weights=weights, convex=True)
    assert path.converged.all()
    assert np.count_nonzero(path.x, axis=1).max() > 40
    assert np.all(path.gap < 1e-3 * path.value)
    for w, weight, value in zip(np.asarray(path.x), weights, path.value, strict=True):
        assert compute_lasso_residual(w, compute_gradient(w), weight) < 1e-3
        assert value == pytest.approx(np.mean((X @ w - Y) ** 2) / 2 + weight * abs(w).sum(), rel=1e-5)


def test_default_grid_of_a_wide_lasso_begins_at_the_largest_correlation(forbid_fallback):
    path = minimize_path(compute_loss, X0, (X, Y), penalty=penalties.L1(), num_weights=40, convex=True)  # two chunks
    assert path.weights[0] == pytest.approx(abs(compute_gradient(X0)).max(), rel=1e-3)
    for w, weight in zip(np.asarray(path.x), np.asarray(path.weights), strict=True):
        assert compute_lasso_residual(w, compute_gradient(w), weight) < 1e-3


@pytest.mark.parametrize("name", ["duplicated", "badly scaled", "random walk"])
@pytest.mark.slow
def test_lasso_path_handles_ill_conditioned_columns(name, forbid_fallback):
    matrices = {
        "duplicated": np.tile(X[:, :500], 2),
        "badly scaled": X * np.geomspace(0.1, 10, COLUMN_COUNT),
        "random walk": np.cumsum(X - X.mean(1, keepdims=True), 1) / 10,
    }
    A = round_to_float32(matrices[name])
    weights = abs(compute_gradient(X0, A)).max() * np.geomspace(0.5, 0.02, 12)
    path = minimize_path(compute_loss, X0, (A, Y), penalty=penalties.L1(), weights=weights, convex=True)
    for w, weight in zip(np.asarray(path.x), weights, strict=True):
        assert compute_lasso_residual(w, compute_gradient(w, A), weight) < 1e-3


@pytest.mark.exhaustive
def test_sparse_logistic_path_with_intercept_reaches_max_gap(forbid_fallback, float64):
    def compute_logistic_loss(params, X, y):
        return jnp.mean(jnp.logaddexp(0, -y * (X @ params["w"] + params["b"])))

    y = np.where(SPARSE_X[:, :9].sum(1).A1 > 0.3, 1.0, -1)
    weights = np.geomspace(0.02, 0.003, 6)
    options = {"penalty": {"w": penalties.L1(), "b": None}, "convex": True, "max_gap": 1e-8}
    path = minimize_path(
        compute_logistic_loss, {"w": np.zeros(4000), "b": 0.0}, (SPARSE_X, y), weights=weights, **options
    )
    assert np.all(path.gap <= 1e-8)
    assert np.count_nonzero(path.x["w"][-1]) > 32
    for w, b, weight in zip(np.asarray(path.x["w"]), np.asarray(path.x["b"]), weights, strict=True):
        logit_gradient = -y * expit(-y * (SPARSE_X @ w + b)) / len(y)
        assert compute_lasso_residual(w, SPARSE_X.T @ logit_gradient, weight) < 1e-6
        assert abs(logit_gradient.sum()) < 1e-7


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sample_cases(["simplex", "l1 ball", "group lasso", "nonnegative elastic net"], "simplex", "group lasso")
)
def test_working_sets_satisfy_kkt_conditions_for_each_set_and_penalty(name, forbid_fallback, float64):
    labels = RNG.permutation(COLUMN_COUNT) // 4
    weights = RNG.uniform(0.5, 1, COLUMN_COUNT)
    group_weights = weights[:250]
    terms = {
        "simplex": {"constraint": sets.Simplex(3.0)},
        "l1 ball": {"constraint": sets.L1Ball(5.0)},
        "group lasso": {"penalty": penalties.GroupLasso(group_weights, labels)},
        "nonnegative elastic net": {
            "constraint": sets.NonNegative(),
            "penalty": penalties.ElasticNet(0.2 * weights, 0.1),
        },
    }
    w = np.asarray(minimize(compute_loss, X0, (X.copy(), Y.copy()), **terms[name]).x)
    gradient = compute_gradient(w)

    def compute_group_norms(vector):
        return np.sqrt(np.bincount(labels, vector * vector))

    if name == "simplex":
        assert w.min() == 0
        assert w.sum() == pytest.approx(3)
        assert gradient @ w - 3 * gradient.min() < 1e-8  # The Frank-Wolfe gap.
    elif name == "l1 ball":
        assert abs(w).sum() == pytest.approx(5)
        assert gradient @ w + 5 * abs(gradient).max() < 1e-8
    elif name == "group lasso":
        assert np.all(compute_group_norms(gradient) <= group_weights + 1e-8)
        assert abs(gradient @ w + group_weights @ compute_group_norms(w)) < 1e-8
    else:
        assert w.min() == 0
        assert abs(np.minimum(w, gradient + 0.2 * weights + 0.1 * w)).max() < 1e-8


@pytest.mark.exhaustive
def test_working_sets_fall_back_to_default_solver_and_resume():
    w = np.asarray(minimize(compute_loss, X0, penalty=penalties.ElasticNet(1e-3, 1.0)).x)
    assert np.count_nonzero(w) > COLUMN_COUNT / 2  # Too dense for a working set.
    assert compute_lasso_residual(w, compute_gradient(w) + w, 1e-3) < 0.05

    penalty = penalties.ElasticNet(0.1, 0.0)
    with pytest.warns(ConvergenceWarning):
        unfinished = minimize(compute_loss, X0, penalty=penalty, max_steps=6)
    assert unfinished.status == Status.OUT_OF_STEPS
    assert unfinished.steps == 6
    for state in (unfinished.state, minimize(compute_loss, X0, penalty=penalty).state):
        w = np.asarray(minimize(compute_loss, X0, penalty=penalty, state=state).x)
        assert compute_lasso_residual(w, compute_gradient(w), 0.1) < 1e-3

    matrix_with_nan = np.where(np.arange(COLUMN_COUNT) == 999, np.nan, X)
    with pytest.warns(ConvergenceWarning):
        result = minimize(lambda w: compute_loss(w, matrix_with_nan), X0, penalty=penalty)
    assert result.status == Status.NOT_FINITE


@pytest.mark.exhaustive
def test_working_sets_support_jit_jvp_and_vmap():
    def solve(weight):
        return minimize(compute_loss, X0, penalty=penalties.L1(weight)).x

    w, tangent = map(np.asarray, jax.jit(lambda weight: jax.jvp(solve, (weight,), (1.0,)))(0.3))
    assert compute_lasso_residual(w, compute_gradient(w), 0.3) < 1e-3
    support = w != 0
    restricted_hessian = X[:, support].T @ X[:, support] / ROW_COUNT
    assert_allclose(tangent[support], -np.linalg.solve(restricted_hessian, np.sign(w[support])), atol=2e-2)

    weights = [0.3, 1]
    for w, weight in zip(np.asarray(jax.vmap(solve)(jnp.array(weights))), weights, strict=True):
        assert compute_lasso_residual(w, compute_gradient(w), weight) < 1e-3
