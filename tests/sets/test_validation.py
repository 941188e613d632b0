"""Validation and conversion of the sets' parameters and inputs."""

import chex
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy import inf, nan
from numpy.testing import assert_allclose

from jaxgd import sets


@pytest.mark.parametrize(
    ("make_set", "error", "message"),
    [
        (lambda: sets.Box(1, 0), ValueError, "lower must be at most upper"),
        (lambda: sets.Box([0, nan], 1), ValueError, "NaN"),
        (lambda: sets.Box({"a": 2.0}, 1), ValueError, "lower must be at most upper"),
        (lambda: sets.Box(np.zeros((2, 3)), 1), ValueError, "does not broadcast"),
        (lambda: sets.Simplex(-1), ValueError, "total"),
        (lambda: sets.L2Ball([1, 2, 3]), ValueError, "along"),
        (lambda: sets.L2Ball("1"), TypeError, "must hold numbers"),
        (lambda: sets.Simplex().along(1), ValueError, "out of range"),
        (lambda: sets.Simplex() & sets.Box(0, 0.2), ValueError, "empty"),
        (lambda: sets.Box(0, 1) & sets.Box(2, 3), ValueError, "empty"),
        (lambda: sets.L2Ball(1) & sets.Box(2, 3), ValueError, "empty"),
        (lambda: sets.L2Ball(1) & sets.Hyperplane([1, 0, 0], 2), ValueError, "empty"),
        (lambda: sets.L2Ball(1) & sets.L2Ball(1, 5.0), ValueError, "empty"),
        (lambda: sets.Polyhedron([[1, 1, 0], [2, 2, 0]], [1, -inf], [inf, 1]), ValueError, "empty"),
        (lambda: sets.Affine([[1, 0, 0], [2, 0, 0]], [1, 3]), ValueError, "consistent"),
        (lambda: sets.Affine([[1, 0]], 1), ValueError, "2 variables"),
        (lambda: sets.Halfspace([0, 0, 0], -1), ValueError, "empty"),
        (lambda: sets.Ellipsoid(-np.eye(3)), ValueError, "positive definite"),
        (lambda: sets.TransportPolytope([1, 1], [1, 2]), ValueError, "same total"),
        (lambda: sets.SpectralBall(1), ValueError, "needs matrices"),
        (lambda: sets.Sparse(2) & sets.Box(0, 1), ValueError, "not convex"),
        (lambda: sets.Projection(lambda x: x[:2]), ValueError, "shapes"),
        (lambda: sets.Product({"a": sets.Simplex()}), ValueError, "does not match"),
    ],
)
def test_invalid_set_raises_descriptive_error(make_set, error, message):
    with pytest.raises(error, match=message):
        make_set()(jnp.ones(3))


def test_ordered_sets_reject_complex_input():
    for constraint in (sets.Box(0, 1), sets.Simplex(), sets.Monotone(), sets.Halfspace(1, 1)):
        with pytest.raises(TypeError, match="complex"):
            constraint([1j, 2])


def test_linear_minimizer_propagates_nan_and_rejects_unbounded_set():
    assert np.isnan(sets.Simplex().linear_minimizer([nan, 1, 0])).all()
    with pytest.raises(ValueError, match="no known bound"):
        sets.Polyhedron([[1, 1]], None, 1).linear_minimizer([1, 1])


def test_sets_accept_scipy_sparse_parameters():
    A = np.array([[1.0, 0, 2], [0, 0, 0], [0, 3, 0]])
    for make_set in (lambda A: sets.Affine(A, 0), sets.Subspace, lambda A: sets.Polyhedron(A, -1, 1)):
        for sparse_type in (scipy.sparse.csr_matrix, scipy.sparse.coo_array):
            chex.assert_trees_all_equal(make_set(sparse_type(A)), make_set(A))
    feasible_point = jnp.array([2.0, -1, 1])
    assert_allclose(sets.Hyperplane(scipy.sparse.coo_array(A[0]), 4)(feasible_point), feasible_point)
