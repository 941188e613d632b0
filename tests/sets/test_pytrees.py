"""Sets on pytrees, on slices of an array and on stacks of matrices."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgd import sets
from tests.support.catalogue import DIMENSION, GROUP_LABELS, SETS, make_points


@pytest.mark.parametrize(
    "constraint",
    [
        sets.Box(0, 1),
        sets.Simplex(),
        sets.L1Ball(1),
        sets.L2Ball(1),
        sets.Monotone(),
        sets.Sparse(2),
        sets.GroupL1Ball(1, GROUP_LABELS),
        sets.Halfspace(np.arange(DIMENSION), 1),
        sets.Simplex() & sets.Box(0, 0.3),
        *(SETS[name].make_operator(1.0) for name in ("affine", "polyhedron", "three sets")),
    ],
    ids=lambda constraint: repr(constraint)[:30],
)
@pytest.mark.sampled
def test_set_projects_pytree_as_one_vector(constraint):
    x = {"a": jnp.array([3, -1], jnp.float16), "b": [np.array([[1, 2]]), None], "c": np.zeros(0), "d": [0.5, 4]}
    projection = constraint(x)
    assert projection["a"].dtype == jnp.float16
    assert projection["b"][0].dtype == jnp.float32
    assert projection["b"][0].shape == (1, 2)
    assert projection["b"][1] is None
    flat_projection = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(projection)])
    assert_allclose(flat_projection, constraint([3, -1, 1, 2, 0.5, 4]), atol=2e-3)


def test_product_constrains_each_subtree():
    convert_to_arrays = sets.Box()  # An unbounded box changes no value.
    x = {"w": jnp.array([[3.0, 0], [1, 1]]), "rest": {"b": jnp.array([-5.0]), "c": jnp.array([-3.0, 4])}}
    product = sets.Product({"w": sets.Simplex().along(-1), "rest": {"b": None, "c": sets.L2Ball(1)}})

    expected = {"w": [[1, 0], [0.5, 0.5]], "rest": {"b": [-5], "c": [-0.6, 0.8]}}
    chex.assert_trees_all_close(product(x), convert_to_arrays(expected))

    expected = {"w": [[0.7, 0.3], [0.5, 0.5]], "rest": {"b": [0], "c": [0, 0.7]}}
    chex.assert_trees_all_close((product & sets.Box(0, 0.7))(x), convert_to_arrays(expected), atol=1e-6)


def test_slices_and_stacks_take_one_parameter_each():
    x = make_points((2, 3, 4))[3]
    radii = np.array([0.5, 2.0])
    for make_ball, stacked_balls in [
        (sets.L1Ball, sets.L1Ball(radii).along((1, 2))),
        (sets.NuclearBall, sets.NuclearBall(radii)),
    ]:
        expected = [make_ball(radius)(matrix) for radius, matrix in zip(radii, x, strict=True)]
        assert_allclose(stacked_balls(x), expected, atol=1e-6)

    projection = sets.L2Ball(1, center=x).along(1)(0 * x)
    assert_allclose(np.linalg.norm(projection - x, axis=1), 1, rtol=1e-5)
