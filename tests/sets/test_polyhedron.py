"""Projection onto polyhedra, from distant points and with badly scaled rows."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linear_sum_assignment, nnls

from jaxgd import sets


def project_polyhedron_reference(A, b, x):
    """Projects onto {y: A y <= b} in float64.

    Lawson and Hanson's least-distance program finds the active rows, and `x` is projected onto their affine set.
    """
    row_norms = np.linalg.norm(A.astype(float), axis=1)
    A = A / row_norms[:, None]
    b = b / row_norms
    y = x.astype(float)
    system = np.r_[-A.T, [(A @ y - b) / abs(A @ y - b).max()]]
    is_active = nnls(system, np.eye(len(system))[-1], maxiter=10_000)[0] > 0
    if is_active.any():
        for _ in range(3):  # Iterative refinement.
            y = y - np.linalg.lstsq(A[is_active], A[is_active] @ y - b[is_active], rcond=1e-14)[0]
    return y


@pytest.mark.parametrize("shape", [(3, 2), (8, 3), (40, 10)])
def test_polyhedral_cone_projection_matches_nnls(shape):
    def project_onto_cone(problem):
        A, x = problem
        return sets.Polyhedron(A, None, 0)(x)

    rng = np.random.default_rng(0)
    matrices = rng.normal(size=(60, *shape))
    points = rng.normal(size=(60, shape[1]))
    projections = jax.jit(lambda *problems: jax.lax.map(project_onto_cone, problems))(matrices, points)
    expected = [x - A.T @ nnls(A.T, x)[0] for A, x in zip(matrices, points, strict=True)]
    assert_allclose(projections, expected, atol=1e-4)


@pytest.mark.parametrize("has_box", [False, True])
@pytest.mark.slow
def test_polyhedron_projection_is_accurate_for_distant_points_and_scaled_columns(has_box):
    rng = np.random.default_rng(0)
    for distance, log_scale_range in [(1e3, 0), (1e6, 0), (1, 3), (1, 6)] * 4:
        column_scales = rng.permutation(np.logspace(0, log_scale_range, 10))
        A = np.float32(rng.normal(size=(20, 10)) * column_scales)
        b = np.float32(A @ (rng.random(10) / column_scales) + 0.1 * rng.random(20))
        constraint = sets.Polyhedron(A, upper=b)
        inequalities = (A, b)
        if has_box:
            constraint &= sets.Box(0, 1)
            inequalities = (np.r_[A, np.eye(10), -np.eye(10)], np.r_[b, np.ones(10), np.zeros(10)])

        vertex_direction = rng.normal(size=10)
        # Along a combination of two normals, the projection depends on the least significant digits of x.
        normal_direction = rng.random(2) @ A[:2] / column_scales.max()
        for direction in (vertex_direction, normal_direction):
            x = np.float32(distance * direction + rng.normal(size=10))
            expected = project_polyhedron_reference(*inequalities, x)
            assert_allclose(constraint(x), expected, atol=1e-4 * max(abs(expected).max(), 1))


def test_polyhedron_projection_is_finite_far_along_face_normals():
    # The multipliers differ widely in magnitude, so the rounding error of a large step could flip a small one's sign.
    rng = np.random.default_rng(0)
    for _ in range(100):
        A = rng.normal(size=(20, 10))
        constraint = sets.Polyhedron(A, upper=A @ rng.random(10) + 0.1 * rng.random(20)) & sets.Box(0, 1)
        x = np.float32(1e6 * rng.random(2) @ A[:2] + rng.normal(size=10))
        assert np.isfinite(constraint(x)).all()


def test_polyhedron_that_is_feasible_only_through_rounding_is_empty():
    rng = np.random.default_rng(0)
    for infeasibility in np.geomspace(1, 1e-3, 8):
        A = rng.normal(size=(20, 10))
        b = np.r_[rng.random(5), np.full(15, np.inf)]
        # Row 4 contradicts a nonnegative combination of rows 0 to 3.
        coefficients = rng.random(4)
        A[4] = -coefficients @ A[:4]
        b[4] = -coefficients @ b[:4] - infeasibility
        with pytest.raises(ValueError, match="empty"):
            sets.Polyhedron(A, upper=b)(np.float32(rng.normal(size=10)))


def test_transport_polytope_projection_is_accurate_for_distant_points():
    rng = np.random.default_rng(0)
    for distance in (1e4, 1e6, 1e9):
        x = np.float32(distance * rng.normal(size=(5, 5)))
        vertex = np.zeros((5, 5))
        vertex[linear_sum_assignment(-x)] = 1
        assert_allclose(sets.TransportPolytope()(x), vertex, atol=1e-6)

    # Offsets of whole rows and columns do not change the projection, and these sums are exact in float32.
    near_point = rng.integers(4, size=(5, 5)) / 4
    column_offsets, row_offsets = rng.integers(-(10**6), 10**6, (2, 5))
    distant_point = near_point + column_offsets + row_offsets[:, None]
    assert_allclose(sets.TransportPolytope()(distant_point), sets.TransportPolytope()(near_point), atol=1e-5)


def test_polyhedron_rejects_point_too_distant_for_float32():
    with pytest.raises(ValueError, match="very far"):
        sets.Polyhedron([[0.6, 0.8], [1, 0], [0, 1]], -1, 1)([6e20, 8e20])
