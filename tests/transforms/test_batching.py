"""`constrain` projects leaves of the same shape and set as one batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxgd import constrain, penalties, sets
from tests.support.marks import make_slow_case
from tests.support.platforms import force_accelerator_form


@pytest.mark.parametrize("use_accelerator_form", [False, make_slow_case(True)])
def test_batched_leaves_match_individual_projections(use_accelerator_form, monkeypatch):
    if use_accelerator_form:
        force_accelerator_form(monkeypatch)
        jax.clear_caches()
    scales = np.geomspace(0.1, 9, 8, dtype="f4")
    z = np.random.default_rng(0).normal(size=(8, 4, 3)).astype("f4") * scales[:, None, None]
    radii = [1.0, 2.0, 0.5, 3.0]
    constraints = [make_ball(radius) for radius in radii for make_ball in (sets.L2Ball, sets.SpectralBall)]
    optimizer = constrain(optax.sgd(1.0), constraints)
    params = list(0 * z)
    updates, state = jax.jit(lambda z: optimizer.update(list(-z), optimizer.init(params), params))(z)

    for index, radius in enumerate(np.repeat(radii, 2)):
        u, spectrum, vt = np.linalg.svd(np.float64(z[index]), full_matrices=False)
        if isinstance(constraints[index], sets.SpectralBall):
            spectrum = np.minimum(spectrum, radius)
        else:
            spectrum = spectrum * min(1, radius / np.linalg.norm(spectrum))
        expected = u * spectrum @ vt
        assert_allclose(updates[index], expected, atol=2e-5)
        assert_allclose(state.normals[f"params.{index}"], z[index] - expected, atol=2e-5)
    if use_accelerator_form:
        jax.clear_caches()


def test_compiled_projection_count_is_independent_of_layer_count():
    def count_reductions(layer_count):
        params = {f"layer{index}": {"kernel": jnp.ones((4, 3)), "bias": jnp.ones(3)} for index in range(layer_count)}
        optimizer = constrain(
            optax.adam(0.1), {"*/kernel": sets.L2Ball(1).along(-1)}, penalty={"*/bias": penalties.L1(1)}
        )
        executable = jax.jit(optimizer.update).lower(params, jax.eval_shape(optimizer.init, params), params).compile()
        return executable.as_text().count(" reduce(")

    reduction_count = count_reductions(3)
    assert reduction_count > 0
    assert count_reductions(12) == reduction_count


def test_large_leaves_are_not_stacked_on_cpu(request):
    if request.config.getoption("--accelerator-form") or jax.default_backend() != "cpu":
        pytest.skip("the accelerator form stacks the leaves")
    optimizer = constrain(optax.sgd(0.1), sets.NonNegative())

    @jax.jit
    def compute_updates(params):
        return optimizer.update([2 * leaf for leaf in params], optimizer.init(params), params)[0]

    params = list(jnp.ones((4, 512, 512)))
    assert compute_updates.lower(params).compile().memory_analysis().temp_size_in_bytes < params[0].nbytes
    assert_allclose(compute_updates([index * leaf for index, leaf in enumerate(params)])[3], -0.6, rtol=1e-6)


def test_eager_batched_update_compiles_once(compilations):
    params = [jnp.ones(3), jnp.zeros(3)]
    optimizer = constrain(optax.sgd(0.1), [sets.NonNegative()] * 2)
    state = optimizer.init(params)
    optimizer.update(params, state, params)
    compilation_count = len(compilations)
    optimizer.update(params, state, params)
    assert len(compilations) == compilation_count
