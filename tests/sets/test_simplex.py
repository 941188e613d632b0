"""The simplex, the l1 ball and the capped simplex, whose projections search for a threshold."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose

from jaxgd import sets
from tests.support.catalogue import SETS, make_points


def project_simplex_by_sorting(x, total=1.0):
    x = np.asarray(x, np.float64)
    x = x - x.max()
    descending = np.sort(x)[::-1]
    threshold = np.max((np.cumsum(descending) - total) / np.arange(1, x.size + 1))
    return np.maximum(x - threshold, 0)


@given(
    arrays(np.float32, st.sampled_from([1, 3, 257]), elements=st.floats(-8, 8, width=32)),
    st.sampled_from([1e-6, 1, 1e6]),
    st.sampled_from([0, 1e4]),
    st.sampled_from([1e-3, 1, 500]),
)
def test_simplex_and_l1_ball_match_sorting_algorithm(x, scale, offset, total):
    x = (x * scale + offset).astype(np.float32)
    expected = project_simplex_by_sorting(x, total)
    assert_allclose(sets.Simplex(total)(x), expected, atol=1e-6 * total)
    assert_allclose((sets.Simplex(total) & sets.Box(0, total))(x), expected, atol=5e-6 * total)

    is_in_ball = np.abs(x).sum() <= total
    expected = x if is_in_ball else np.sign(x) * project_simplex_by_sorting(np.abs(x), total)
    assert_allclose(sets.L1Ball(total)(x), expected, atol=5e-6 * total)


@pytest.mark.parametrize("constraint", [sets.Simplex(), sets.L1Ball(1), sets.Simplex() & sets.Box(0, 0.9)], ids=repr)
def test_projection_of_long_vector_is_accurate_without_sorting(constraint):
    x = np.full(10**6, 0.3, np.float32)
    assert_allclose(constraint(x), 1e-6, rtol=1e-4)
    x[0] = 0.8
    assert_allclose(np.sum(constraint(x), dtype=float), 1, rtol=1e-5)
    assert "sort" not in jax.jit(constraint).lower(x).as_text()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_projection_is_correctly_rounded_in_half_precision(dtype):
    x = jnp.asarray(np.random.default_rng(0).uniform(size=2000), dtype)
    chex.assert_trees_all_equal(sets.Simplex()(x), jnp.asarray(project_simplex_by_sorting(x), dtype), strict=True)

    projection = sets.L2Ball(1)(jnp.array([600, 800], dtype))
    chex.assert_trees_all_equal(projection, jnp.array([0.6, 0.8], dtype), strict=True)
    assert sets.L2Ball(1).contains(projection)


@pytest.mark.parametrize("name", ["simplex", "capped simplex", "transport"])
def test_jacobian_is_finite_with_masked_entry(name):
    x = make_points(SETS[name].shape)[0]
    x.flat[0] = -np.inf
    jacobian = jax.jacrev(SETS[name].make_operator(1.0))(jnp.asarray(x))
    assert np.isfinite(jacobian).all()
    assert np.any(jacobian)


def test_simplex_with_too_few_unmasked_entries_is_empty():
    for constraint, shape in [(sets.Simplex(), 0), (sets.Simplex().along(-1), (2, 0)), (2 * sets.Simplex(), 0)]:
        with pytest.raises(ValueError, match="empty"):
            constraint(jnp.zeros(shape))
    with pytest.raises(ValueError, match="empty"):
        (sets.Simplex() & sets.Box(0, 0.4))([1, 1, -np.inf])
    assert sets.Simplex().along(-1)(jnp.zeros((0, 2))).shape == (0, 2)
    assert np.isnan(sets.Simplex()([-np.inf, -np.inf])).all()


@pytest.mark.parametrize("use_vmap", [False, True])
def test_capped_simplex_jacobian_is_zero_at_vertex_with_tied_entries(use_vmap):
    rng = np.random.default_rng(0)
    large_entries = 2 + rng.uniform(size=(20, 2))
    tied_entries = np.outer(rng.uniform(-0.5, 0.5, 20).round(1), np.ones(6))
    points = np.c_[large_entries, tied_entries]
    compute_jacobian = jax.jit(jax.jacfwd(sets.Simplex(2) & sets.Box(0, 1)))
    jacobians = jax.vmap(compute_jacobian)(points) if use_vmap else [compute_jacobian(point) for point in points]
    assert not np.any(jacobians)
