"""Checks the solvers and projections on sharded arrays.

Usage: python -m tests.support.scripts.sharded_solvers [PORT PROCESS_INDEX]

With no arguments it uses four virtual CPU devices. With arguments it is one of two processes.
"""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import methods, sets

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4000, 6)).astype("f4")
# The targets are sorted, so that no shard is representative of the whole dataset.
Y = np.sort(X @ RNG.normal(size=6) + RNG.normal(size=4000)).astype("f4")
X[:, 0] += Y
LEAST_SQUARES_SOLUTION = np.linalg.lstsq(X, Y)[0]
MATRIX = RNG.normal(size=(64, 300)).astype("f4")

ROW_SPEC = PartitionSpec("d")
MAX_SOLVER_MESSAGE_SIZE = 8 * 6  # A gradient, Newton's Hessian, or eight probe vectors.


def get_max_message_size(function, *arguments):
    """Returns the number of entries in the largest result of a collective operation in the compiled function."""
    hlo = jax.jit(function).lower(*arguments).compile().as_text()
    result_types = re.findall(r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)\S*\(", hlo)
    shapes = [shape for result_type in result_types for shape in re.findall(r"\[([\d,]*)\]", result_type)]
    return max([np.prod([int(length) for length in shape.split(",") if length]) for shape in shapes], default=0)


def shard_array(array, sharding):
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def compute_mean_squared_error(w, X, y):
    return jnp.mean((X @ w - y) ** 2)


def compute_example_loss(w, example):
    features, target = example
    return (features @ w - target) ** 2


def solve_full_batch(data):
    return jaxgd.minimize(compute_mean_squared_error, np.zeros(6), data, constraint=sets.L2Ball(9), convex=True).x


def solve_with_bounded_predictions(data):
    """Limits every prediction to 3, which is one functional constraint for each row of the data."""
    upper_bound = sets.AtMost(3).of(data[0])
    return jaxgd.minimize(compute_mean_squared_error, np.zeros(6), data, subject_to=upper_bound, convex=True).x


def solve_stochastic(data, **options):
    return jaxgd.minimize_stochastic(compute_example_loss, np.zeros(6), data, key=0, **options).x


def solve_with_svrg(data):
    return solve_stochastic(data, convex=True)


def solve_with_sgd(data):
    return solve_stochastic(data, method=methods.gradient_descent(0.01), average=True, epochs=60)


def check_solvers(sharding, is_single_process):
    data = (shard_array(X, sharding), shard_array(Y, sharding))
    for solve, tolerance in ((solve_full_batch, 1e-4), (solve_with_svrg, 1e-3), (solve_with_sgd, 0.03)):
        assert_allclose(solve(data), LEAST_SQUARES_SOLUTION, atol=tolerance)
        if is_single_process:
            assert 0 < get_max_message_size(solve, data) <= MAX_SOLVER_MESSAGE_SIZE
    if is_single_process:
        assert_allclose(solve_with_bounded_predictions(data), solve_with_bounded_predictions((X, Y)), atol=1e-3)


def check_projections(sharding):
    sharded_matrix = shard_array(MATRIX, sharding)
    for constraint in (sets.Simplex(), sets.L2Ball(1), sets.L1Ball(3).along(-1), sets.Simplex() & sets.Box(0, 0.1)):
        projection = constraint(sharded_matrix)
        assert_allclose(projection, constraint(MATRIX), atol=1e-6)
        assert projection.sharding.is_equivalent_to(sharding, 2)
        assert get_max_message_size(constraint, sharded_matrix) <= 1


def check_constrain(sharding):
    optimizer = jaxgd.constrain(optax.adam(0.1), sets.L2Ball(1))
    params = shard_array(MATRIX, sharding)
    with jax.set_mesh(sharding.mesh):
        updates, state = jax.jit(optimizer.update)(params, optimizer.init(params), params)
    assert all(leaf.sharding.is_equivalent_to(sharding, 2) for leaf in (updates, *state.normals.values()))


def map_over_shards(function, out_specs=ROW_SPEC, **options):
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto,))
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=ROW_SPEC, out_specs=out_specs, **options))


def check_projections_in_shard_map():
    for constraint in (sets.Simplex().along(-1), (sets.L1Ball(3) & sets.Box(0, 0.1)).along(-1)):
        compute_gradient = jax.grad(lambda x, constraint=constraint: jnp.sum(constraint(x) ** 2))
        assert_allclose(map_over_shards(compute_gradient)(MATRIX), compute_gradient(MATRIX), atol=1e-6)


def check_independent_solves_in_shard_map():
    def solve_shard(X, y):
        return solve_full_batch((X, y))[None]

    expected = [np.linalg.lstsq(*shard)[0] for shard in zip(np.split(X, 4), np.split(Y, 4), strict=True)]
    assert_allclose(map_over_shards(solve_shard, check_vma=False)(X, Y), expected, atol=1e-3)

    # The data, x0 or the constraint varies between shards.
    for solve in (
        solve_shard,
        lambda X, y: solve_stochastic((X, y)),
        lambda X, y: jaxgd.minimize(jnp.sum, X[0]).x,
        lambda X, y: jaxgd.minimize(jnp.sum, np.zeros(6), constraint=sets.L2Ball(y[0])).x,
    ):
        with np.testing.assert_raises_regex(ValueError, "check_vma=False"):
            map_over_shards(solve)(X, Y)


def check_joint_solve_in_shard_map():
    def compute_total_loss(w, X, y):
        return jax.lax.psum(jnp.sum((X @ w - y) ** 2), "d")

    def solve_jointly(*data):
        return jaxgd.minimize(compute_total_loss, np.zeros(6), data).x

    assert_allclose(map_over_shards(solve_jointly, PartitionSpec())(X, Y), LEAST_SQUARES_SOLUTION, atol=1e-4)


def main():
    # This configuration must precede the first JAX computation, so the module's constants are NumPy arrays.
    is_single_process = len(sys.argv) == 1
    if is_single_process:
        jax.config.update("jax_num_cpu_devices", 4)
    else:
        address = f"127.0.0.1:{sys.argv[1]}"
        jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)

    for axis_type in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((jax.device_count(),), ("d",), (axis_type,))
        sharding = NamedSharding(mesh, ROW_SPEC)
        check_solvers(sharding, is_single_process)
        if is_single_process:
            check_projections(sharding)
            check_constrain(sharding)

    if is_single_process:
        check_projections_in_shard_map()
        check_independent_solves_in_shard_map()
        check_joint_solve_in_shard_map()


if __name__ == "__main__":
    main()
