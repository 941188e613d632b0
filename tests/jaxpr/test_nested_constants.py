"""The data of a jitted objective is an input of the compiled solve, and large arrays hash as small ones do."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgd import methods, minimize
from jaxgd._jaxpr import nested_constants
from jaxgd._jaxpr.closure import ClosureConverted
from jaxgd._solvers.checkpoint import checksum


def make_objective(data):
    compute_mean = jax.jit(lambda scale: jnp.mean(scale * data))
    return jax.jit(lambda x: (x - compute_mean(1.0) - compute_mean(2.0)) ** 2)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_jitted_objectives_share_a_program_that_releases_their_data(convert, compilations):
    def solve(value):
        data = convert(np.full(5000, value, np.float32))
        compilations.clear()
        x = minimize(make_objective(data), 0.0, method=methods.gradient_descent(0.5), tol=0, max_steps=3).x
        assert_allclose(x, 3 * value, rtol=1e-4)
        return weakref.ref(data)

    references = [solve(1), solve(2)]
    assert not compilations
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_hoisting_keeps_the_coarse_checksum_and_the_strict_one_reads_the_data(monkeypatch):
    def compute_checksums(value):
        function = ClosureConverted(make_objective(np.full(5000, value, np.float32)), 0.0)
        return jax.jit(checksum.compute_checksums)(function)

    hoisted = compute_checksums(1)
    assert compute_checksums(2).strict != hoisted.strict
    monkeypatch.setattr(nested_constants, "_MIN_HOISTED_SIZE", np.inf)
    assert compute_checksums(1).coarse == hoisted.coarse


def test_checksum_by_blocks_equals_checksum_of_whole_array(monkeypatch):
    data = np.random.default_rng(0).normal(size=(301, 7, 5)).astype(np.float32)
    expected = jax.jit(lambda data: checksum.compute_checksums(data))(data)
    monkeypatch.setattr(checksum, "_MIN_BLOCKED_SIZE", 1000)
    assert jax.jit(lambda data: checksum.compute_checksums(data))(data) == expected
