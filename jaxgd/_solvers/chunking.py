"""Divides an eager run into chunks of steps, because Python handles Ctrl-C only between compiled calls."""

import time

import jax
import numpy as np

NO_STEP_LIMIT = np.int32(np.iinfo(np.int32).max)
_TARGET_CHUNK_SECONDS = 0.25
_MAX_GROWTH = 8  # of the chunk size, from one chunk to the next
_MAX_FIRST_CHUNK_COST = 5 * 10**8  # in numbers read, which takes a fraction of a second


class ChunkSizer:
    """Adapts the number of steps in a chunk, so that a chunk takes about _TARGET_CHUNK_SECONDS.

    `max_first_size` limits the first chunk, because `cost_per_step` does not include the projection.
    """

    def __init__(self, cost_per_step: int, max_first_size: int) -> None:
        self.chunk_size = min(_MAX_FIRST_CHUNK_COST // max(cost_per_step, 1) + 1, max_first_size)
        self.start_time = 0.0

    def start_chunk(self, steps: int) -> np.int32:
        """Starts the timer, and returns the step count at which the chunk ends."""
        self.start_time = time.perf_counter()
        return np.int32(min(int(steps) + self.chunk_size, int(NO_STEP_LIMIT)))

    def finish_chunk(self) -> None:
        if jax.process_count() > 1:  # all processes must use the same chunks
            return
        elapsed_seconds = time.perf_counter() - self.start_time
        growth = np.clip(_TARGET_CHUNK_SECONDS / elapsed_seconds, 1 / _MAX_GROWTH, _MAX_GROWTH)
        self.chunk_size = max(1, int(self.chunk_size * growth))
