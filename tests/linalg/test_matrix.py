"""Products with an explicit sparse matrix."""

import jax
import numpy as np
import pytest
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose

from jaxgd._linalg.matrix import Matrix


@pytest.mark.parametrize("is_traced", [False, True])
def test_negative_bcoo_indices_count_from_the_end(is_traced):
    indices = np.int32([[0, -1], [-1, 0], [-2, -2], [2, 3]])  # The last entry is padding.
    bcoo = BCOO((np.float32([1, 2, 3, 4]), indices), shape=(2, 3))
    expected = np.array([[0, 3, 1], [2, 0, 0]])
    x = np.float32([1, 10, 100])
    y = np.float32([1, 10])

    def compute_products(bcoo):
        matrix = Matrix(bcoo, x.dtype)
        return matrix(jax.numpy.asarray(x)), matrix.compute_vjp(jax.numpy.asarray(y))

    product, transposed_product = (jax.jit(compute_products) if is_traced else compute_products)(bcoo)
    assert_allclose(product, expected @ x)
    assert_allclose(transposed_product, y @ expected)
