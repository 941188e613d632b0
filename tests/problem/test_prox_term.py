"""`ProxTerm.prox` in a diagonal metric, that is, with one step size for each entry."""

import itertools
from fractions import Fraction

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgd import penalties, sets
from jaxgd._problem.prox_term import ProxTerm
from tests.support.catalogue import (
    CENTER,
    DIMENSION,
    ELLIPSOID_FACTOR,
    GROUP_LABELS,
    NORMAL,
    PENALTIES,
    SETS,
    WEIGHTS,
    make_points,
)
from tests.support.marks import sample_cases
from tests.support.reference import soft_threshold, solve_with_cvxpy

SET_NAMES = (
    "box", "nonnegative", "l1", "l2", "simplex", "halfspace", "hyperplane", "affine", "polyhedron", "ellipsoid",
    "group l1", "monotone", "simplex columns", "affine image", "l1 & box", "capped simplex", "capped rows",
    "box & halfspace", "simplex & hyperplane", "polyhedron & box", "monotone & box",
)  # fmt: skip
PENALTY_SET_PAIRS = [
    *((None, name) for name in SET_NAMES),
    ("group lasso", None),
    ("total variation", None),
    *(("l1", name) for name in ("box", "l1", "simplex")),
    ("elastic net", "l1"),
    ("squared l2", "monotone"),
    ("total variation", "linf"),
]
CVXPY_CASES = {" in ".join(filter(None, pair)): pair for pair in PENALTY_SET_PAIRS}

compute_prox = jax.jit(ProxTerm.prox)


def compute_scaled_prox_with_cvxpy(penalty_entry, set_entry, x, step_sizes):
    def make_objective(y):
        penalty = 0 if penalty_entry is None else penalty_entry.make_model(y, 1.0)
        return cp.sum(cp.square(y - x) / (2 * step_sizes)) + penalty

    def make_constraints(y):
        return [] if set_entry is None else set_entry.make_model(y, 1.0)

    return solve_with_cvxpy(make_objective, make_constraints, x.shape).x


@pytest.mark.parametrize(
    "name", sample_cases(CVXPY_CASES, "capped rows", "ellipsoid", "group l1", "total variation in linf")
)
def test_scaled_prox_matches_cvxpy_and_finite_differences(name, float64):
    penalty_name, set_name = CVXPY_CASES[name]
    penalty_entry = PENALTIES.get(penalty_name)
    set_entry = SETS.get(set_name)
    shape = penalty_entry.shape if set_entry is None else set_entry.shape
    near_point, x, dx, distant_point = make_points(shape)
    step_sizes = 10 ** np.random.default_rng(2).uniform(-1, 1, shape)
    constraint = None if set_entry is None else set_entry.make_operator(1.0)
    penalty = None if penalty_entry is None else penalty_entry.make_operator(1.0)
    prox_term = ProxTerm(jnp.zeros(shape), constraint, penalty)
    assert prox_term.supports_diagonal_metric

    @jax.jit
    def compute_prox_and_tangent(x):
        return jax.jvp(lambda x: prox_term.prox(x, step_sizes.ravel()), (x,), (dx.ravel(),))

    for point in (near_point, x, distant_point):
        y, tangent = compute_prox_and_tangent(point.ravel())
        y_forward, _ = compute_prox_and_tangent((point + 1e-6 * dx).ravel())
        y_backward, _ = compute_prox_and_tangent((point - 1e-6 * dx).ravel())
        expected = compute_scaled_prox_with_cvxpy(penalty_entry, set_entry, point, step_sizes)
        assert_allclose(y, expected.ravel(), atol=2e-5)
        assert_allclose(tangent, (y_forward - y_backward) / 2e-6, atol=1e-5)


def bisect_multiplier(compute_point, compute_violation):
    """Returns `compute_point(λ)` for the least λ >= 0 at which its violation is not positive. Bisects log λ."""
    lower = -300.0
    upper = 200.0
    for _ in range(70):
        middle = (lower + upper) / 2
        if compute_violation(compute_point(np.exp(middle))) > 0:
            lower = middle
        else:
            upper = middle
    return compute_point(np.exp(upper))


def compute_group_prox(x, thresholds):
    """Returns the prox of one group's l2 norm: r u, where u = x / (r + thresholds) has norm at most 1."""
    norm, *direction = bisect_multiplier(
        lambda norm: np.r_[norm, x / (norm + thresholds)],
        lambda norm_and_direction: np.linalg.norm(norm_and_direction[1:]) - 1,
    )
    return norm * np.array(direction)


def compute_group_lasso_prox(x, step_sizes, weight):
    y = np.zeros(DIMENSION)
    for label in range(3):
        mask = np.equal(GROUP_LABELS, label)
        y[mask] = compute_group_prox(x[mask], weight * step_sizes[mask])
    return y


def fit_piecewise_constant(x, step_sizes, weight, is_monotone):
    """Returns the prox of `weight` times the total variation, optionally over nondecreasing vectors.

    Enumerates the signs of the jumps between adjacent entries, in exact arithmetic.
    """
    x = [Fraction(value) for value in x]
    step_sizes = [Fraction(value) for value in step_sizes]

    def solve_for_jump_signs(jump_signs):
        boundaries = [0, *(index + 1 for index, sign in enumerate(jump_signs) if sign), DIMENSION]
        boundary_signs = [0, *jump_signs, 0]
        y = []
        for start, stop in itertools.pairwise(boundaries):
            weighted_sum = sum(x[index] / step_sizes[index] for index in range(start, stop))
            penalty_term = weight * (boundary_signs[stop] - boundary_signs[start])
            level = (weighted_sum + penalty_term) / sum(1 / step_size for step_size in step_sizes[start:stop])
            y += [level] * (stop - start)
        return y

    def compute_objective(y):
        distance = sum((u - v) ** 2 / (2 * step_size) for u, v, step_size in zip(y, x, step_sizes, strict=True))
        return distance + weight * sum(abs(np.diff(y)))

    signs = (0, 1) if is_monotone else (-1, 0, 1)
    candidates = [solve_for_jump_signs(jump_signs) for jump_signs in itertools.product(signs, repeat=DIMENSION - 1)]
    if is_monotone:
        candidates = [y for y in candidates if y == sorted(y)]
    return np.array(min(candidates, key=compute_objective), float)


def project_onto_ellipsoid(x, step_sizes):
    def minimize_lagrangian(multiplier):
        system = np.diag(1 / step_sizes) + multiplier * ELLIPSOID_FACTOR.T @ ELLIPSOID_FACTOR
        scaling = np.diag(system) ** -0.5
        return scaling * np.linalg.solve(scaling[:, None] * system * scaling, scaling * x / step_sizes)

    return bisect_multiplier(minimize_lagrangian, lambda y: np.linalg.norm(ELLIPSOID_FACTOR @ y) - 1)


def sum_group_norms(y):
    return np.sqrt(np.bincount(GROUP_LABELS, y * y)).sum()


# Each value is a constraint, a penalty, and their reference prox as a function of x and the step sizes t.
REFERENCE_CASES = {
    "monotone": (sets.Monotone(), None, lambda x, t: fit_piecewise_constant(x, t, 0, is_monotone=True)),
    "total variation": (
        None,
        penalties.TotalVariation(0.5),
        lambda x, t: fit_piecewise_constant(x, t, Fraction(1, 2), is_monotone=False),
    ),
    "group lasso": (None, penalties.GroupLasso(0.7, GROUP_LABELS), lambda x, t: compute_group_lasso_prox(x, t, 0.7)),
    "ellipsoid": (sets.Ellipsoid(ELLIPSOID_FACTOR.T @ ELLIPSOID_FACTOR), None, project_onto_ellipsoid),
    "l1": (
        sets.L1Ball(1),
        None,
        lambda x, t: bisect_multiplier(
            lambda multiplier: soft_threshold(x, multiplier * t), lambda y: abs(y).sum() - 1
        ),
    ),
    "l2": (
        sets.L2Ball(1),
        None,
        lambda x, t: bisect_multiplier(lambda multiplier: x / (1 + multiplier * t), lambda y: y @ y - 1),
    ),
    "group l1": (
        sets.GroupL1Ball(1, GROUP_LABELS),
        None,
        lambda x, t: bisect_multiplier(
            lambda multiplier: compute_group_lasso_prox(x, t, multiplier), lambda y: sum_group_norms(y) - 1
        ),
    ),
    "box & halfspace": (
        sets.Box(-WEIGHTS, 1) & sets.Halfspace(NORMAL, -0.5),
        None,
        lambda x, t: bisect_multiplier(
            lambda multiplier: np.clip(x - multiplier * t * NORMAL, -WEIGHTS, 1), lambda y: NORMAL @ y + 0.5
        ),
    ),
}


@pytest.mark.parametrize(
    "name", sample_cases(REFERENCE_CASES, "monotone", "total variation", "group lasso", "ellipsoid", "l1")
)
def test_scaled_prox_is_accurate_in_float32_for_step_size_ratios_up_to_1e20(name):
    constraint, penalty, compute_reference_prox = REFERENCE_CASES[name]
    prox_term = ProxTerm(jnp.zeros(DIMENSION), constraint, penalty)
    rng = np.random.default_rng(0)
    for _ in range(12):
        x = np.float32(rng.normal(size=DIMENSION))
        step_sizes = np.float32(10 ** rng.uniform(-16, 4, DIMENSION))
        expected = compute_reference_prox(x.astype(float), step_sizes.astype(float))
        assert_allclose(compute_prox(prox_term, x, step_sizes), expected, atol=1e-5)


def test_scaled_prox_applies_each_subtree_operator():
    x = {"w": jnp.array([2.0, 1.0]), "b": jnp.array([3.0, -3.0])}
    prox_term = ProxTerm(x, {"w": sets.Monotone(), "b": None}, {"w": None, "b": penalties.L1(1.0)})
    assert prox_term.supports_diagonal_metric
    assert not prox_term.is_entrywise
    step_sizes = jnp.array([1.0, 2, 1, 3])
    assert_allclose(compute_prox(prox_term, prox_term.layout.flatten(x), step_sizes), [2, -1, 1.75, 1.75])


def test_diagonal_metric_is_unsupported_without_exact_scaled_prox():
    class ShiftedSimplex(sets.Simplex):
        def project(self, x):
            return super().project(x - 0.1) + 0.1

    x = jnp.zeros(DIMENSION)
    for constraint in (ShiftedSimplex(), sets.SparseSimplex(2), lambda x: x, sets.Monotone() & sets.Box(CENTER, 1)):
        assert not ProxTerm(x, constraint, None).supports_diagonal_metric
    assert not ProxTerm(x, sets.Box(0, 1), penalties.GroupLasso(1.0, GROUP_LABELS)).supports_diagonal_metric
    assert not ProxTerm(x + 1j, sets.L2Ball(1), None).supports_diagonal_metric
