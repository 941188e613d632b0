"""Projection onto the monotone cone."""

import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from sklearn.isotonic import isotonic_regression

from jaxgd import sets
from tests.support.catalogue import make_points


def test_monotone_projection_of_long_vector_matches_sklearn():
    x = np.linspace(0, 3, 50_000) + make_points(50_000)[1]
    projection = sets.Monotone()(x)
    assert_allclose(projection, isotonic_regression(x), atol=1e-5)
    assert jnp.all(jnp.diff(projection) >= 0)
