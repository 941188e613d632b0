"""Selection of the largest scores."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxgd._backend.top_k import find_top_indices


@pytest.mark.parametrize("count", [1, 9, 150, 256])
def test_find_top_indices_handles_ties_and_pads_the_result(count):
    rounded_scores = np.round(np.random.default_rng(0).normal(size=200), 1)
    scores = np.float32(np.r_[rounded_scores, [-np.inf] * 70, [3] * 9][::-1])
    indices = np.asarray(jax.jit(find_top_indices, static_argnums=2)(scores, count, 256))
    assert len(set(indices[:count])) == count
    assert np.all(indices[count:] == len(scores))
    assert_array_equal(np.sort(scores[indices[:count]]), np.sort(scores)[-count:])
