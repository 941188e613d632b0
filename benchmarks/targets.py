"""The float32 projections, batches and epochs by which a GPU's speed is judged. On a CPU the large ones shrink."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import derivatives, projections, stochastic
from benchmarks.harness import Benchmark, Case, get_device_scale, make_jitted_call, select_size
from jaxgd import sets


def build_row_simplex(row_count: int, column_count: int, spread: float) -> Benchmark:
    """A small `spread` leaves most entries of the projection positive."""
    x = 1 / column_count + spread * jax.random.normal(jax.random.key(0), (row_count, column_count))
    expected = projections.project_simplex_by_bisection(np.asarray(x[:1000], float), 1)
    functions = {
        "jaxgd": sets.Simplex().along(-1),
        "optax": jax.vmap(optax.projections.projection_simplex),
        "copy": jnp.negative,
    }
    return Benchmark(
        contenders={name: partial(make_jitted_call, function, x) for name, function in functions.items()},
        compute_error=lambda projected: abs(projected[:1000] - expected).max() / expected.max(),
        tolerance=1e-4,
        excluded=("copy",),
        baseline="copy",
    )


def build_looped_l1_ball(size: int) -> Benchmark:
    return projections.build_projection(
        shape=(size,),
        constraint=sets.L1Ball(1),
        peers=projections.list_peers("l1_ball", 1.0),
        project_exactly=projections.project_l1_ball_by_bisection,
        total_entries=10**6 * get_device_scale(),
    )


def list_cases(scale: int) -> Iterator[Case]:
    batch_size = select_size(256, 8192)
    for count, is_gradient, quick in ((64, False, True), (batch_size, False, False), (batch_size, True, True)):
        name = f"target batch {'gradient' if is_gradient else 'solve'}, {count} simplex QPs of 30"
        yield Case(name, partial(derivatives.build_portfolios, count, 30, is_gradient), quick=quick)
    for size in (10**3, 10**5):
        name = f"target project l1 ball {size}, in a loop"
        yield Case(name, partial(build_looped_l1_ball, size), quick=size == 10**3)
    for (row_count, column_count), density, spread in (
        (select_size((2000, 1000), (100_000, 1000)), "sparse", 1.0),
        (select_size((2000, 1000), (100_000, 1000)), "dense", 1e-3),
        (select_size((100_000, 16), (4_000_000, 16)), "sparse", 1.0),
    ):
        name = f"target project row simplex {row_count}x{column_count}, {density} result"
        yield Case(name, partial(build_row_simplex, row_count, column_count, spread), quick=density == "dense")
    row_count = select_size(2**18, 2**20)
    for batch_size in (128, 8192):
        name = f"target epoch {row_count}x100, batch {batch_size}"
        yield Case(name, partial(stochastic.build_epoch, row_count, batch_size), quick=True)
