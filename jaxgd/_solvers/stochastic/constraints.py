"""Functional constraints (`subject_to`) in the stochastic and online solvers, whose maps receive a batch or a round."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgd._data.dataset import Dataset, convert_to_user_format
from jaxgd._data.sampler import ceil_divide
from jaxgd._jaxpr.closure import ClosureConverted
from jaxgd._problem.problem import ULP_FACTOR
from jaxgd._utils import tree, validation
from jaxgd._utils.layout import Layout
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree
from jaxgd.transforms._multipliers import MultiplierState, TargetSets, estimate_standard_error, parse_convex_constraints

_MAX_READS_PER_CALL = 2**28  # array elements that the maps may read in one call of a full pass; bounds its memory
# Without `max_violation`, a violation is clear above this fraction of a nonzero bound,
_CLEAR_FRACTION_OF_BOUND = 0.1
# or if removing it would move x by this fraction of its norm. Converged runs end several times below both.
_CLEAR_FRACTION_OF_X = 0.02
_ESTIMATE_STANDARD_ERRORS = 3  # the further allowance for a violation that is only a moving average


class Violation(NamedTuple):
    largest: Array  # the largest distance of an output from its set
    is_clear: Array  # whether some output's distance is more than noise and a small relative error explain


class BatchConstraints(Node):
    """Constraints map(x, batch) ∈ S, where x is the solver's flat vector.

    A batch has `batch_size_per_shard` rows from each shard. If that is None, it is one online round with no batch axis.
    """

    static = ("batch_size_per_shard", "partition_count")

    def __init__(
        self,
        subject_to: Tree,
        x0: Tree,
        dataset: Dataset,
        batch_size_per_shard: int | None,
        needs_full_pass: bool,
        max_violation: ArrayLike | None,
    ) -> None:
        """Traces the maps for a batch and, if `needs_full_pass`, also for `evaluate_on_dataset`."""
        constraints, structure = parse_convex_constraints(subject_to)
        layout = Layout.from_tree(x0)
        x = jax.ShapeDtypeStruct((layout.size,), tree.get_working_dtype(x0))

        def trace_map(constraint: Any, batch: Tree) -> ClosureConverted:
            def call_map(x: Array, batch: Tree) -> Tree:
                return constraint.map(layout.unflatten(x), convert_to_user_format(batch))

            return ClosureConverted(call_map, x, batch, source=constraint.map.function)

        def trace_maps(rows_per_shard: int | None) -> tuple[list[ClosureConverted], list[Tree]]:
            batch_shape = () if rows_per_shard is None else (rows_per_shard * dataset.shard_count,)
            example = dataset.get_example_shapes()
            batch = tree.map(lambda leaf: jax.ShapeDtypeStruct((*batch_shape, *leaf.shape), leaf.dtype), example)
            maps = [trace_map(constraint, batch) for constraint in constraints.values()]
            return maps, jax.eval_shape(_apply_maps, maps, x, batch)

        self.batch_size_per_shard = batch_size_per_shard
        self.maps, outputs = trace_maps(batch_size_per_shard)
        self.targets = TargetSets([constraint.operator for constraint in constraints.values()], outputs, structure)
        self.initial_state = self.targets.create_initial_state(outputs, x.dtype)
        if max_violation is None:
            self.max_violation: ArrayLike = 0.0
        else:
            self.max_violation = validation.check_positive(max_violation, "max_violation", allow_zero=True)
        for (name, constraint), output in zip(constraints.items(), outputs, strict=True):
            try:
                jax.eval_shape(constraint.operator, output)
            except ValueError as error:
                raise ValueError(f"The map of {name} returns an output incompatible with its set: {error}") from error

        if needs_full_pass and batch_size_per_shard is not None:
            batch_cost = sum(constraint_map.cost for constraint_map in self.maps)
            full_pass_cost = batch_cost * dataset.rows_per_shard // batch_size_per_shard
            batch_count = dataset.rows_per_shard // batch_size_per_shard
            self.partition_count = max(1, min(ceil_divide(full_pass_cost, _MAX_READS_PER_CALL), batch_count))
            partition_size = ceil_divide(dataset.rows_per_shard, self.partition_count)
            self.partition_maps, partition_outputs = trace_maps(partition_size)
            shapes = tree.map(jnp.shape, outputs)
            partition_shapes = tree.map(jnp.shape, partition_outputs)
            if partition_shapes != shapes:
                raise ValueError(
                    f"The output shape of a subject_to map depends on the batch's size: {shapes} for "
                    f"{batch_size_per_shard * dataset.shard_count} rows, but {partition_shapes} for "
                    f"{partition_size * dataset.shard_count}. Return a mean over the batch."
                )

    def bind_batch(self, batch: Tree) -> Callable[[Array], list[Tree]]:
        """Returns the outputs of the maps on `batch`, as a function of x."""
        batch_size = self.batch_size_per_shard

        def subsample_rows(leaf: Array) -> Array:
            # A stream's batch may be larger than its first, for which the maps were traced.
            if leaf.shape[1] == batch_size:
                return leaf
            return leaf[:, jnp.arange(batch_size) * leaf.shape[1] // batch_size]

        if batch_size is not None:
            batch = _merge_shards(tree.map(subsample_rows, batch))
        return lambda x: _apply_maps(self.maps, x, batch)

    def evaluate_on_dataset(self, x: Array, dataset: Dataset) -> Array:
        """Returns the flat outputs for all rows as one batch or, if too large, their mean over strided partitions."""
        rows = jnp.arange(ceil_divide(dataset.rows_per_shard, self.partition_count)) * self.partition_count

        def evaluate_partition(offset: Array) -> Array:
            batch = _merge_shards(dataset.take_rows((offset + rows) % dataset.rows_per_shard))
            return tree.ravel(_apply_maps(self.partition_maps, x, batch)).astype(x.dtype)

        return lax.map(evaluate_partition, jnp.arange(self.partition_count)).mean(0)

    def measure_violation(self, state: MultiplierState, x: Array, outputs: Array | None = None) -> Violation:
        """Returns the violation of `outputs` at `x`, by default of the moving average of the outputs in the run."""
        standard_error = estimate_standard_error(state.controller)
        if outputs is None:
            outputs = state.controller.mean
            standard_error *= _ESTIMATE_STANDARD_ERRORS
        bounds = self.targets.project(outputs, state)
        distances = abs(outputs - bounds)
        tolerances = jnp.minimum(
            jnp.where(bounds == 0, jnp.inf, _CLEAR_FRACTION_OF_BOUND * abs(bounds)),
            _CLEAR_FRACTION_OF_X * state.controller.sizes.slope * tree.norm(x),
        )
        rounding_error = ULP_FACTOR * tree.get_eps(x) * abs(outputs)
        is_clear = jnp.any(distances > tolerances + standard_error + rounding_error)
        return Violation(largest=jnp.max(distances), is_clear=is_clear)


def make_batch_constraints(
    subject_to: Tree,
    x0: Tree,
    dataset: Dataset,
    batch_size_per_shard: int | None = None,
    needs_full_pass: bool = False,
    max_violation: ArrayLike | None = None,
) -> BatchConstraints | None:
    """Returns the traced constraints, or None if `subject_to` contains none."""
    constraints, _ = parse_convex_constraints(subject_to)
    if not constraints:
        return None
    return BatchConstraints(subject_to, x0, dataset, batch_size_per_shard, needs_full_pass, max_violation)


def _apply_maps(maps: list[ClosureConverted], x: Array, batch: Tree) -> list[Tree]:
    return [constraint_map(x, batch) for constraint_map in maps]


def _merge_shards(batch: Tree) -> Tree:
    return tree.map(lambda leaf: leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:]), batch)
