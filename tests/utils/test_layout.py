"""`Layout` converts between a pytree and one real vector."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxgd._utils.layout import Layout
from tests.support.marks import make_exhaustive_case


@pytest.mark.parametrize("seed", [0, *(make_exhaustive_case(seed) for seed in range(1, 30))])
def test_layout_round_trips_leaves_of_any_shape_and_dtype(seed):
    rng = np.random.default_rng(seed)
    shapes = rng.choice(np.array([(), (2,), (0,), (2, 3)], object), 6)
    dtypes = rng.choice(["f4", "f2", "c8"], 6)
    leaf_types = [((), "f4"), ((0,), "c8"), ((0,), "c8"), *zip(shapes, dtypes, strict=True)]
    leaves = [
        np.asarray(rng.normal(size=shape) * (1 + 2j if dtype == "c8" else 1), dtype) for shape, dtype in leaf_types
    ]
    layout = Layout.from_tree(leaves)
    restored_leaves = jax.jit(lambda x: layout.unflatten_and_cast(layout.flatten(x)))(leaves)
    for restored, expected in zip(restored_leaves, leaves, strict=True):
        assert_array_equal(restored, expected, strict=True)
