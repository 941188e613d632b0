"""Selects the rows of each minibatch, by random reshuffling or by sampling with replacement."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

_PERMUTATION_ROUNDS = 5


def ceil_divide(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def permute_indices(key: Array, indices: Array, count: int) -> Array:
    """Returns the entries at `indices` of a pseudo-random permutation of range(count), without sorting or storing it.

    Each round applies a multiply-xorshift bijection to the largest power-of-two prefix, and then rotates the whole
    range by a random offset. The last rotation alone makes each entry exactly uniform.
    """
    prefix_bits = count.bit_length() - 1
    mask = jnp.uint32(2**prefix_bits - 1)
    shift = max(1, prefix_bits // 2)
    modulus = jnp.uint32(count)
    round_keys = jax.random.bits(key, (_PERMUTATION_ROUNDS, 4), jnp.uint32)
    rotation_key = jax.random.fold_in(key, 1)
    rotations = jax.random.randint(rotation_key, (_PERMUTATION_ROUNDS,), 0, count, jnp.int32).astype(jnp.uint32)
    indices = indices.astype(jnp.uint32)
    for rotation, round_key in zip(rotations, round_keys, strict=True):
        hashed = indices
        for multiplier, increment in round_key.reshape(2, 2):
            hashed = (hashed * (multiplier | 1) + increment) & mask
            hashed ^= hashed >> shift
        indices = jnp.where(indices <= mask, hashed, indices) + rotation
        indices = jnp.where(indices < modulus, indices, indices - modulus)
    return indices.astype(jnp.int32)


class BatchSampler(NamedTuple):
    """Divides the rows of each shard into `steps` batches per epoch, whose sizes differ by at most one."""

    rows_per_shard: int
    steps: int
    with_replacement: bool
    steps_per_block: int  # the batches of a block are sampled and gathered together

    @property
    def batch_size_per_shard(self) -> int:
        return ceil_divide(self.rows_per_shard, self.steps)

    def sample_block(self, epoch_key: Array, first_step: Array) -> tuple[Array, Array | None]:
        """Returns the row indices of the block that begins at `first_step`, and their weights, or None if all are 1.

        A short batch is padded with a row of weight 0. With the weights, every row counts equally and a batch's mean
        is unbiased over the epoch.
        """
        batch_size = self.batch_size_per_shard
        steps = first_step + jnp.arange(self.steps_per_block, dtype=jnp.int32)[:, None]
        offsets = jnp.arange(batch_size, dtype=jnp.int32)

        def sample_with_replacement(step: Array) -> Array:
            # One key per step, so that a run resumed in the middle of a block samples the same rows.
            step_key = jax.random.fold_in(epoch_key, step)
            return jax.random.randint(step_key, (batch_size,), 0, self.rows_per_shard, jnp.int32)

        if self.with_replacement:
            return jax.vmap(sample_with_replacement)(steps[:, 0]), None

        # The first `remainder` batches have one extra row.
        base_size, remainder = divmod(self.rows_per_shard, self.steps)
        batch_starts = steps * base_size + jnp.minimum(steps, remainder)
        positions = jnp.minimum(batch_starts + offsets, self.rows_per_shard - 1)
        weights = None
        if remainder:
            is_in_batch = offsets < base_size + (steps < remainder)
            weights = is_in_batch * (batch_size * self.steps / self.rows_per_shard)
        return permute_indices(epoch_key, positions, self.rows_per_shard), weights
