"""Projections with known results, on extreme magnitudes, degenerate parameters and complex input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf
from numpy.testing import assert_allclose, assert_array_equal

from jaxgd import sets

# The half-line x[1] = -1, x[0] <= 4, with a redundant third row.
HALF_LINE = sets.Polyhedron([[0, 1], [1, 0], [0, 1]], [-1, -inf, -inf], [-1, 4, 4])


@pytest.mark.parametrize(
    ("constraint", "x", "expected"),
    [
        # Squares that overflow or underflow in float32.
        (sets.L2Ball(1), [6e20, 8e20], [0.6, 0.8]),
        (sets.L2Ball(1), [2.4e38, 3.2e38], [0.6, 0.8]),
        (sets.L2Ball(1e-30), [6e-25, 8e-25], [6e-31, 8e-31]),
        (sets.L2Sphere(1), [6e-25, 8e-25], [0.6, 0.8]),
        (sets.GroupL1Ball(1), [[6e20, 8e20], [1, 1]], [[0.6, 0.8], [0, 0]]),
        (sets.Ellipsoid(np.eye(2)), [6e20, 8e20], [0.6, 0.8]),
        (sets.SecondOrderCone(), [6e20, 8e20, 0], [3e20, 4e20, 5e20]),
        (sets.SpectralBall(1), [[6e20, 8e20]], [[0.6, 0.8]]),
        (sets.NuclearBall(1), [[6e20, 8e20]], [[0.6, 0.8]]),
        (sets.L2Ball(1) & sets.NonNegative(), [6e20, 8e20, -1], [0.6, 0.8, 0]),
        (sets.Halfspace([1e-24, 1e-24], 2e-24), [2, 2], [1, 1]),
        (sets.Hyperplane([1e24, 1e24], 2e24), [2, 2], [1, 1]),
        # Linear sets: distant points, and zero, tiny or dependent rows.
        (sets.Halfspace([1, 1], 1), [3e6, 3e6], [0.5, 0.5]),
        (sets.Halfspace([0, 0], 1), [2, 2], [2, 2]),
        (sets.Halfspace([1, 1], inf), [2, 2], [2, 2]),
        (sets.Polyhedron([[1e-24, 1e-24]], upper=2e-24), [2, 2], [1, 1]),
        (sets.Affine([[1e-24, 1e-24]], 2e-24), [2, 2], [1, 1]),
        (sets.Subspace([[1e-24], [1e-24]]), [2, 0], [1, 1]),
        (sets.Subspace([[1, 2], [1, 2]]), [2, 0], [1, 1]),
        # A large offset that all entries share.
        (sets.Simplex(), [2e6 + 0.5, 2e6], [0.75, 0.25]),
        (sets.Simplex(), [1e30, 1e30, -1e30], [0.5, 0.5, 0]),
        (sets.L1Ball(1), [2e6 + 0.5, -2e6], [0.75, -0.25]),
        (sets.Simplex() & sets.Box(0, 0.7), [2e6 + 0.5, 2e6, 0], [0.7, 0.3, 0]),
        (sets.Simplex() & sets.Box(0, 0.4), [1e30, 1e12, 1e12], [0.4, 0.3, 0.3]),
        (sets.Simplex() & sets.Halfspace([1, 0], 0.7), [2e6 + 0.5, 2e6], [0.7, 0.3]),
        (sets.TransportPolytope(), 2e6 + np.eye(2) / 2, [[0.75, 0.25], [0.25, 0.75]]),
        # Entries masked with -inf.
        (sets.Simplex(), [0.8, 0.4, -inf], [0.7, 0.3, 0]),
        (sets.Simplex() & sets.Box(0, 0.6), [0.8, 0.4, -inf], [0.6, 0.4, 0]),
        (sets.SparseSimplex(2), [0.8, 0.4, -inf], [0.7, 0.3, 0]),
        (sets.TransportPolytope(), [[-inf, 0], [0, 5]], [[0, 1], [1, 0]]),
        # Degenerate or badly scaled parameters.
        (sets.Simplex(0), [1, 2], [0, 0]),
        (sets.Box(2, 2), [1, 3], [2, 2]),
        (sets.Box(-1e12, inf), [1, -3], [1, -3]),
        (sets.Box((0, 4), (1, 5)), [2, 2], [1, 4]),
        (sets.Box(-1e12, 1e12) & sets.Hyperplane([1, 1], 1), [1, 1], [0.5, 0.5]),
        (sets.Polyhedron([[1, 1], [1, 0]], -1e12, [1, 1e12]), [1, 1], [0.5, 0.5]),
        (sets.Simplex() & sets.Box(0, 0.1), np.arange(10), np.full(10, 0.1)),
        (sets.L2Ball(inf) & sets.Simplex(), [1, 1], [0.5, 0.5]),
        (sets.L2Ball(0) & sets.NonNegative(), [1, 1], [0, 0]),
        (sets.L1Ball(0) & sets.NonNegative(), [1, 1], [0, 0]),
        (sets.L1Ball(1), [4, 1], [1, 0]),
        (sets.Affine([[1, 0], [0, 1e-7], [2, 0]], [1, 3e-7, 2]), [0, 0], [1, 3]),
        (sets.Polyhedron([[1, 0], [0, 1e-7], [2, 0]], [1, 3e-7, 2], [1, 3e-7, 2]), [0, 0], [1, 3]),
        (sets.Simplex() & sets.Box(0, 0.5), [1, 0, 0], [0.5, 0.25, 0.25]),
        (sets.Simplex() & sets.Halfspace([1, 0, 0], 0.9), [2e6 + 0.5, 2e6, 2e6 - 9], [0.75, 0.25, 0]),
        (sets.Hyperplane([[1e-24, 1e-24], [1, 1]], [2e-24, 2]).along(-1), np.full((2, 2), 2), np.ones((2, 2))),
        (sets.Affine([[1, 0.3], [0.2, 1]], 0), [1, 2], [0, 0]),
        (HALF_LINE, [0, 0], [0, -1]),
        (sets.TransportPolytope(1e25, 1e25), [[9e25, 8e25], [0, 0]], (np.eye(2) + 0.5) * 5e24),
        (sets.TransportPolytope(1e-25, 1e-25), [[9e-25, 8e-25], [0, 0]], (np.eye(2) + 0.5) * 5e-26),
        (sets.Polyhedron([[1e6, 1, 0], [1e6, 0, 1]], 0, 0), [0, 1, -1], [0, 0, 0]),
        (sets.Hyperplane([0, 1], -1) & sets.Halfspace([1, 0], 4) & sets.Halfspace([0, 1], 4), [0, 0], [0, -1]),
        (sets.Polyhedron([[1, 1], [1, -1]], 0) & sets.NonNegative(), [-1, -0.3], [0, 0]),
        (sets.Polyhedron([[1, 2], [1, -3]], 0), [-1, -0.3], [0, 0]),
        # Balls with a centre.
        (sets.L1Ball(1, [1, -1]), [5, 0], [2, -1]),
        (sets.L1Ball(1, [1, -1]) & sets.Box(None, 1.75), [5, 0], [1.75, -0.75]),
        (sets.LinfBall(1, (1, -1)), [5, -0.5], [2, -0.5]),
        (sets.LinfBall(1, 1j), [3 + 5j, 1.5j, -0.5j], [0.6 + 1.8j, 1.5j, 0]),
        (sets.LinfBall(0.25, [0.5, 0.5]) & sets.Simplex().along(-1), [[9, 0], [0, 9]], [[0.75, 0.25], [0.25, 0.75]]),
        # Singular ellipsoids.
        (sets.Ellipsoid(np.ones((2, 2))), [3, 0], [2, -1]),
        (sets.Ellipsoid(np.ones((2, 2)), radius=0), [3, 1], [1, -1]),
        (sets.Ellipsoid(np.zeros((2, 2))), [3, 0], [3, 0]),
        # Isotonic regression.
        (sets.Monotone(), [3, 1, 2, 7], [2, 2, 2, 7]),
        # Complex input.
        (sets.L1Ball(1), [3 + 4j, 1j], [0.6 + 0.8j, 0]),
        (sets.L2Ball(1), [3 + 4j], [0.6 + 0.8j]),
        (sets.LinfBall(1), [3 + 4j, 0.5j], [0.6 + 0.8j, 0.5j]),
    ],
    ids=lambda value: repr(value)[:60] if isinstance(value, sets.Set) else "",
)
@pytest.mark.slow
def test_projection_matches_known_result(constraint, x, expected):
    projection = constraint(x)
    scale = np.abs(expected).max() or 1
    assert_allclose(projection, expected, rtol=2e-6, atol=1e-6 * scale)
    assert constraint.contains(projection)


@pytest.mark.parametrize(
    "make_ball",
    [
        sets.L1Ball,
        sets.L2Ball,
        sets.LinfBall,
        sets.GroupL1Ball,
        sets.SpectralBall,
        sets.NuclearBall,
        pytest.param(lambda radius: sets.Ellipsoid(np.diag([1.0, 2, 3, 4]), radius=radius), id="Ellipsoid"),
    ],
)
def test_ball_handles_zero_infinite_and_negative_radius(make_ball):
    x = jnp.array([[0.3, -0.2], [0.01, 0.1]])
    assert_array_equal(make_ball(1)(x), x)
    assert_array_equal(make_ball(inf)(x), x)
    assert_array_equal(make_ball(0)(x), 0 * x)
    for radius in (1, inf):
        assert_allclose(jax.jacrev(make_ball(radius))(0 * x).reshape(4, 4), np.eye(4), atol=1e-6)
    with pytest.raises(ValueError, match="radius must be at least 0"):
        make_ball(-1)
    assert np.isnan(jax.jit(lambda radius: make_ball(radius)(x))(-1.0)).all()


def test_projection_under_vmap_is_nan_only_for_the_empty_set():
    upper_bounds = jnp.array([0.2, 0.5])
    projections = jax.vmap(lambda upper: (sets.Simplex() & sets.Box(0, upper))([1, 0, 0]))(upper_bounds)
    assert_allclose(projections, [[np.nan] * 3, [0.5, 0.25, 0.25]])
    assert_allclose(jax.vmap(jax.jacrev(HALF_LINE))(jnp.zeros((1, 2))), [[[1, 0], [0, 0]]], atol=1e-6)


@pytest.mark.parametrize("other_set", [None, sets.Halfspace([1, 1], 9), sets.Polyhedron(np.eye(2), -9, 9)], ids=str)
def test_single_point_box_derivative_depends_only_on_its_bounds(other_set):
    def project_point(x, bound):
        return (sets.Box(bound, bound) & other_set)(x)

    x_jacobian, bound_jacobian = jax.jacobian(project_point, (0, 1))(jnp.ones(2), 1.0)
    assert_array_equal(x_jacobian, 0)
    assert_array_equal(bound_jacobian, 1)
