"""Memory-bound work, beside the time to copy the same number of bytes."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

import jaxgd
from benchmarks import problems
from benchmarks.harness import Benchmark, Case, get_device_scale, make_jitted_call
from jaxgd import sets

STEP_COUNT = 12


def build_row_simplex(row_count: int, column_count: int, spread: float) -> Benchmark:
    """A small `spread` leaves most entries of the projection positive, as a training step does."""
    x = 1 / column_count + spread * jax.random.normal(jax.random.key(0), (row_count, column_count))
    contenders = {
        "jaxgd": partial(make_jitted_call, sets.Simplex().along(-1), x),
        "copy": partial(make_jitted_call, jnp.negative, x),
    }
    return Benchmark(contenders, lambda projected: abs(projected.sum(1) - 1).max(), 1e-4, baseline="copy")


def build_full_batch_step(row_count: int, column_count: int) -> Benchmark:
    """A gradient reads the matrix twice. A copy, which reads it and writes it, moves as many bytes."""
    keys = jax.random.split(jax.random.key(0), 3)

    @jax.jit
    def generate_features(key: jax.Array) -> jax.Array:
        return jax.random.normal(key, (row_count, column_count)) / jnp.arange(1, column_count + 1) ** 0.5

    X = generate_features(keys[0])
    y = jnp.sign(X @ jax.random.normal(keys[1], (column_count,)) + jax.random.normal(keys[2], (row_count,)))

    def solve(X: jax.Array, y: jax.Array) -> jax.Array:
        options = {"constraint": sets.L1Ball(column_count / 10), "convex": True, "tol": 0.0, "max_steps": STEP_COUNT}
        return jaxgd.minimize(problems.logistic_loss, jnp.zeros(column_count), (X, y), **options).value

    def copy_repeatedly(X: jax.Array) -> jax.Array:
        return lax.fori_loop(0, STEP_COUNT - 1, lambda _, X: lax.optimization_barrier(-X), -X)

    contenders = {
        "jaxgd": partial(make_jitted_call, solve, X, y),
        "copy": partial(make_jitted_call, copy_repeatedly, X),
    }
    return Benchmark(contenders, lambda value: value / jnp.log(2), 0.9, repeat_count=STEP_COUNT, baseline="copy")


def list_cases(scale: int) -> Iterator[Case]:
    row_count = 4096 * scale * get_device_scale()
    for density, spread in (("sparse", 1.0), ("dense", 1e-3)):
        name = f"bandwidth row simplex {row_count}x1024, {density} result"
        yield Case(name, partial(build_row_simplex, row_count, 1024, spread))
    for shape in ((row_count // 4, 256), (4 * row_count, 2048)):
        yield Case(
            f"bandwidth full-batch step {shape[0]}x{shape[1]}", partial(build_full_batch_step, *shape), quick=True
        )
