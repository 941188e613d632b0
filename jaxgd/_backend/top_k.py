"""Top-k selection, with a traced k.

The algorithm is platform-specific because XLA's sort is slow on a CPU. There, a radix select finds the k-th largest
score one bit at a time. An accelerator uses `lax.top_k`.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxgd._backend import control_flow

_SIGN_BIT = 2**31


def find_top_indices(scores: Array, count: Array, capacity: int) -> Array:
    """Returns the indices of the `count` largest float32 scores, unordered, padded to `capacity` with `len(scores)`."""
    indices = control_flow.dispatch_by_platform(
        scores,
        cpu=lambda scores: _select_by_radix(scores, count, capacity),
        accelerator=lambda scores: lax.top_k(scores, capacity)[1],
    )
    return jnp.where(jnp.arange(capacity) < count, indices, len(scores))


def _select_by_radix(scores: Array, count: Array, capacity: int) -> Array:
    bits = lax.bitcast_convert_type(scores, jnp.uint32)
    keys = jnp.where(bits >> 31 == 1, ~bits, bits | jnp.uint32(_SIGN_BIT))  # ordered as the floats are

    def try_setting_bit(index: Array, threshold: Array) -> Array:
        candidate = threshold | (jnp.uint32(_SIGN_BIT) >> index)
        return jnp.where(jnp.sum(keys >= candidate, dtype=jnp.int32) >= count, candidate, threshold)

    threshold = lax.fori_loop(jnp.uint32(0), jnp.uint32(32), try_setting_bit, jnp.uint32(0))
    # Select every key above the threshold, and the first ties until there are `count`.
    is_above = keys > threshold
    is_tied = keys == threshold
    cumulative_above, cumulative_tied = jnp.cumsum(jnp.stack([is_above, is_tied]), 1, dtype=jnp.int32)
    cumulative_selected = cumulative_above + jnp.minimum(cumulative_tied, count - cumulative_above[-1])
    return jnp.searchsorted(cumulative_selected, jnp.arange(capacity, dtype=jnp.int32), side="right").astype(jnp.int32)
