"""The pseudo-random permutation that shuffles each epoch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxgd._data.sampler import permute_indices

KEY = jax.random.key(0)


@pytest.mark.parametrize("count", [1, 2, 7, 1024, 1025, 100_003])
def test_permute_indices_returns_a_permutation(count):
    indices = jax.jit(permute_indices, static_argnums=2)(KEY, jnp.arange(count), count)
    assert_array_equal(np.sort(indices), np.arange(count))


def test_permute_indices_is_uniform_over_pairs():
    pairs = jax.vmap(lambda key: permute_indices(key, jnp.arange(2), 11))(jax.random.split(KEY, 55_000))
    distinct_pair_counts = np.histogram2d(*pairs.T, bins=11)[0][~np.eye(11, dtype=bool)]
    assert np.all(abs(distinct_pair_counts / 500 - 1) < 0.25)
