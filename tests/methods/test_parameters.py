"""The parameters of the methods' constructors."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgd import methods, minimize, sets


def test_gradient_descent_follows_step_size_schedule():
    method = methods.gradient_descent(lambda count: 0.25 / (count + 1))
    assert_allclose(minimize(lambda x: x**2, 8, method=method, tol=0.0, max_steps=3).x, 8 * 0.5 * 0.75)


@pytest.mark.parametrize(
    ("make_method", "value"), [(methods.adaptive_gd, -1.0), (methods.adaptive_gd, np.nan), (methods.polyak, np.nan)]
)
def test_method_rejects_invalid_parameter(make_method, value):
    with pytest.raises(ValueError, match="must be"):
        make_method(value)


def test_rescaled_rejects_unsupported_method_and_constraint():
    with pytest.raises(TypeError, match="quasi_newton"):
        methods.rescaled(methods.newton())
    with pytest.raises(ValueError, match="boxes"):
        minimize(jnp.sum, np.eye(2), constraint=sets.PSDCone(), method=methods.rescaled(methods.spectral_gradient()))


def test_rescaled_is_nonmonotone_exactly_if_its_inner_method_is():
    assert methods.rescaled(methods.spectral_gradient()).traits.is_nonmonotone
    assert not methods.rescaled(methods.quasi_newton()).traits.is_nonmonotone
