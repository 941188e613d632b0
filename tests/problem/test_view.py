"""`select_layout` passes a set or penalty one flat vector only if it acts on it as it does on the pytree."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgd import penalties, sets
from jaxgd._problem.view import select_layout
from jaxgd._utils import tree
from jaxgd._utils.layout import Layout
from tests.support.catalogue import SETS_AND_PENALTIES
from tests.support.marks import sample_cases

VECTOR_OPERATORS = {name: entry for name, entry in SETS_AND_PENALTIES.items() if len(entry.shape) == 1}
# The other operators have a parameter for each entry, or may depend on the shapes of the leaves.
SHAPE_INDEPENDENT_OPERATORS = (
    "nonnegative", "l1", "linf", "simplex", "affine", "subspace", "polyhedron", "capped simplex", "ball & simplex",
    "polyhedron & box", "squared l2 penalty", "elastic net penalty",
)  # fmt: skip


@jax.jit
def compute_flat_prox(operator, x):
    return tree.ravel(tree.cast_to_working_dtype(operator).apply_prox(x))


@pytest.mark.parametrize("name", sample_cases(VECTOR_OPERATORS, "l2", "capped simplex"))
def test_select_layout_flattens_only_if_prox_is_unchanged(name):
    entry = VECTOR_OPERATORS[name]
    operator = entry.make_operator(1.0)
    vector = np.random.default_rng(0).standard_normal(entry.shape, "f4")
    pytree = jax.device_put({"a": vector[0], "b": vector[1], "c": vector[2:, None]})
    layout = Layout.from_tree(pytree)
    assert jax.tree.all(tree.map(np.array_equal, layout.unflatten(layout.flatten(pytree)), pytree))

    if name in SHAPE_INDEPENDENT_OPERATORS:
        assert select_layout(layout, operator) == Layout.from_tree(vector)
        assert_allclose(compute_flat_prox(operator, vector), compute_flat_prox(operator, pytree), atol=1e-5)
    else:
        assert select_layout(layout, operator) == layout


def test_select_layout_keeps_leaves_for_shape_dependent_operators():
    layout = Layout.from_tree([np.zeros((2, 2), "f4")] * 2)
    for operator in (sets.L2Ball(1), sets.Simplex() & sets.Box(0, 0.5), 2 * sets.L1Ball(1) + 1, penalties.L1(1)):
        assert len(select_layout(layout, operator).leaves) == 1
    for operator in (
        sets.Simplex().along(-1),
        sets.NuclearBall(1),
        sets.Box(np.zeros(2), 1),
        sets.Box((0, 0.5), 1),
        sets.Product([sets.L2Ball(1), None]),
        sets.Projection(lambda x: x),
        penalties.L1(1) + penalties.TotalVariation(1),
    ):
        assert select_layout(layout, operator) == layout
