"""Values and proximal maps of the penalties, alone and with a constraint."""

import cvxpy as cp
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxgd import penalties, sets
from jaxgd.penalties._constrained import ConstrainedPenalty
from tests.support.catalogue import PENALTIES, SETS, make_points
from tests.support.reference import solve_with_cvxpy


def compute_prox_with_cvxpy(entry, x, step_size, make_constraints=lambda y: []):
    def make_objective(y):
        return cp.sum_squares(y - x) / 2 + step_size * entry.make_model(y, 1.0)

    return solve_with_cvxpy(make_objective, make_constraints, entry.shape).x


@pytest.mark.parametrize("name", PENALTIES)
def test_penalty_value_prox_and_derivative_match_references(name, float64):
    entry = PENALTIES[name]
    penalty = entry.make_operator(1.0)
    _, x, dx, distant_point = make_points(entry.shape)
    assert_allclose(penalty(x), entry.make_model(cp.Constant(x), 1.0).value)
    for point in (x, distant_point):
        assert_allclose(penalty.prox(point, 0.8), compute_prox_with_cvxpy(entry, point, 0.8), atol=1e-5)

    @jax.jit
    def compute_perturbed_prox(t):
        return entry.make_operator(1 + t).prox(x + t * dx, 0.8)

    expected_derivative = (compute_perturbed_prox(1e-6) - compute_perturbed_prox(-1e-6)) / 2e-6
    assert_allclose(jax.jacrev(compute_perturbed_prox)(0.0), expected_derivative, atol=1e-6)
    assert np.isnan(compute_perturbed_prox(np.nan)).any()
    with pytest.raises(ValueError, match="at least 0"):
        entry.make_operator(-1.0)


@pytest.mark.parametrize(
    ("penalty_name", "set_name"),
    [
        *(("l1", name) for name in ("box", "l1", "l2", "simplex", "affine", "capped simplex")),
        ("squared l2", "simplex"),
        ("elastic net", "l1"),
        ("group lasso", "box"),
        ("total variation", "linf"),
        ("total variation", "simplex"),
        ("nuclear", "spectral"),
        ("fused lasso", "halfspace"),
    ],
)
def test_constrained_penalty_prox_matches_cvxpy(penalty_name, set_name):
    penalty_entry = PENALTIES[penalty_name]
    set_entry = SETS[set_name]
    x = make_points(penalty_entry.shape)[3]
    operator = ConstrainedPenalty(penalty_entry.make_operator(1.0), set_entry.make_operator(1.0))
    expected = compute_prox_with_cvxpy(penalty_entry, x, 0.8, lambda y: set_entry.make_model(y, 1.0))
    assert_allclose(jax.jit(lambda x: operator.apply_prox(x, 0.8))(x), expected, atol=3e-5)


def test_per_part_penalty_acts_on_each_subtree_and_gives_exact_zeros():
    penalty = penalties.PerPart({"w": penalties.TotalVariation(9).along(-1), "b": None, "c": penalties.L1(1)})
    x = {"w": [[0, 2], [3, 5]], "b": 7, "c": [0.5, -3]}
    assert penalty(x) == 39.5
    y = penalty.prox(x)
    assert_array_equal(np.hstack([y["w"].ravel(), y["b"], y["c"]]), [1, 1, 4, 4, 7, 0, -2])


ENTRY_WEIGHTS = np.random.default_rng(0).uniform(0, 1.2, (5, 4)) * (np.arange(4) > 0)
# Each penalty on a 5 × 4 matrix, and its cvxpy model.
MATRIX_TERMS = {
    "l1": (penalties.L1(0.5), lambda y: 0.5 * cp.sum(cp.abs(y))),
    "weighted l1": (penalties.L1(ENTRY_WEIGHTS), lambda y: cp.sum(cp.multiply(ENTRY_WEIGHTS, cp.abs(y)))),
    "ridge": (penalties.SquaredL2(0.7), lambda y: 0.35 * cp.sum_squares(y)),
    "weighted ridge": (penalties.SquaredL2(ENTRY_WEIGHTS), lambda y: cp.sum(cp.multiply(ENTRY_WEIGHTS / 2, y**2))),
    "elastic net": (penalties.ElasticNet(0.3, 0.4), lambda y: 0.3 * cp.sum(cp.abs(y)) + 0.2 * cp.sum_squares(y)),
    "rows": (penalties.GroupLasso(1.5), lambda y: 1.5 * cp.sum(cp.norm(y, axis=1))),
    "columns": (penalties.GroupLasso(0.9, axis=0), lambda y: 0.9 * cp.sum(cp.norm(y, axis=0))),
    "variation": (penalties.TotalVariation(0.3).along(-1), lambda y: 0.3 * cp.sum(cp.abs(cp.diff(y, axis=1)))),
}


def assert_sum_prox_matches_cvxpy(names, is_non_negative=False):
    """Also asserts that every entry that cvxpy puts at 0 to its tolerance is exactly 0."""
    terms = [MATRIX_TERMS[name] for name in names]
    penalty = sum((penalty for penalty, _ in terms[1:]), terms[0][0])
    operator = ConstrainedPenalty(penalty, sets.NonNegative()) if is_non_negative else penalty
    x = np.random.default_rng(1).normal(size=(5, 4)) * np.linspace(0.5, 2.5, 5)[:, None] + is_non_negative
    expected = solve_with_cvxpy(
        lambda y: cp.sum_squares(y - x) / 2 + 0.8 * sum(make_model(y) for _, make_model in terms),
        lambda y: [y >= 0] if is_non_negative else [],
        x.shape,
    ).x
    actual = jax.jit(lambda x: operator.apply_prox(x, 0.8))(x)
    assert_allclose(actual, expected, atol=1e-4)
    assert 0 < np.count_nonzero(actual) < x.size
    assert_array_equal(actual == 0, abs(expected) < 1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "names",
    [
        ("weighted l1", "rows"),
        ("rows", "l1"),
        ("rows", "elastic net"),
        ("variation", "l1"),
        ("weighted ridge", "weighted l1"),
        ("ridge", "l1", "variation"),
        ("variation", "weighted l1"),
        ("weighted ridge", "rows"),
        ("columns", "rows"),
    ],
    ids=" + ".join,
)
def test_prox_of_sum_matches_cvxpy_with_exact_zeros(names):
    assert_sum_prox_matches_cvxpy(names)


@pytest.mark.slow
def test_constrained_sparse_group_lasso_has_exact_zeros():
    assert_sum_prox_matches_cvxpy(("rows", "weighted l1"), is_non_negative=True)


def test_sum_calls_the_proximal_map_of_a_subclass():
    class ShiftedNet(penalties.ElasticNet):
        def shrink(self, x, step):
            return super().shrink(x - 1, step) + 1

    assert_allclose((ShiftedNet(1, 0) + penalties.SquaredL2(1)).prox(np.float32([1.5, 7])), [1, 3], atol=1e-5)
