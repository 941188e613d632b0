"""A per-example loss, and its mean over a minibatch or over a whole dataset."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgd._backend.platform import is_cpu_backend
from jaxgd._data.dataset import Dataset, convert_to_user_format, count_bytes
from jaxgd._data.linear_models import count_padded_row_bytes, find_linear_model, make_row_view
from jaxgd._data.sampler import ceil_divide
from jaxgd._jaxpr.sparse_linear_model import SparseLinearModel
from jaxgd._problem.objective import Objective
from jaxgd._utils import tree
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree

_MAX_BLOCK_BYTES = 2**19  # the examples that are gathered together stay in a CPU's cache
_MAX_BLOCK_ROWS = 4096
_ACCELERATOR_BLOCK_FACTOR = 64  # multiplies both limits

ValueAndAux = tuple[Array, Tree]


class BatchLoss(NamedTuple):
    """The mean loss of `batch`, as a function of x."""

    function: Callable[[Array], Array]
    batch: Tree
    # (x, step_size) ↦ (x − step_size · gradient, value). It is set if that is cheaper than forming the gradient.
    sgd_step: Callable[[Array, Array], tuple[Array, Array]] | None = None

    def __call__(self, x: Array) -> Array:
        return self.function(x)


class ExampleLoss(Node):
    """The user's `loss(x, example, *args)`, which also receives a random key if it has a parameter `key` or `rng`.

    The two leading axes of a batch are shards and rows.
    """

    static: ClassVar[tuple[str, ...]] = ("takes_key", "row_bytes")

    def __init__(self, loss: Callable[..., Any], x0: Tree, example: Tree, args: tuple[Any, ...], has_aux: bool) -> None:
        if not callable(loss):
            raise TypeError(f"loss must be a function, not {loss!r}.")
        key_parameter = _find_key_parameter(loss)

        def call_loss(x: Tree, row: Tree, key: Array | None, *args: Any) -> Any:
            keywords = {} if key_parameter is None else {key_parameter: key}
            return loss(x, convert_to_user_format(row), *args, **keywords)

        abstract_key = None if key_parameter is None else jax.eval_shape(lambda: jax.random.key(0))
        self.objective = Objective(call_loss, x0, args, has_aux, example, abstract_key, source=loss)
        self.takes_key = key_parameter is not None
        self.row_bytes = count_bytes(example)

    @property
    def rows_per_block(self) -> int:
        return _compute_rows_per_block(self.row_bytes)

    def get_specialized_rows_per_block(self, dataset: Dataset) -> int:
        """Returns the block size for `specialize_for(dataset)`, which may not need to gather the sparse rows."""
        model = find_linear_model(self.objective, dataset, self.takes_key)
        ungathered_bytes = 0 if model is None else count_padded_row_bytes(model, dataset)
        return _compute_rows_per_block(self.row_bytes - ungathered_bytes)

    def specialize_for(self, dataset: Dataset) -> "ExampleLoss":
        """Returns the fastest implementation of this loss on `dataset`."""
        model = find_linear_model(self.objective, dataset, self.takes_key)
        return self if model is None else SparseLinearLoss(self, dataset, model)

    def take_rows(self, dataset: Dataset, rows: Array) -> Tree:
        """Returns the batches for the indices `rows`, in the representation that this implementation evaluates."""
        return dataset.take_rows(rows)

    def slice_rows(self, dataset: Dataset, start: Array, count: int) -> Tree:
        return dataset.slice_rows(start, count)

    def evaluate_examples(self, x: Array, batch: Tree, key: Array | None) -> ValueAndAux:
        return self._map_over_batch(lambda row, key: self.objective.evaluate_with_aux(x, row, key), batch, key)

    def compute_weighted_sum(self, x: Array, batch: Tree, weights: Array, key: Array | None) -> ValueAndAux:
        outputs = self.evaluate_examples(x, batch, key)
        return tree.map(lambda leaf: jnp.sum(jnp.moveaxis(leaf, 1, -1) * weights, (0, -1)), outputs)

    def compute_mean(self, x: Array, batch: Tree, weights: Array | None, key: Array | None) -> Array:
        values, _ = self.evaluate_examples(x, batch, key)
        return _compute_weighted_mean(values, weights)

    def bind_batch(self, batch: Tree, weights: Array | None, key: Array | None) -> BatchLoss:
        return BatchLoss(function=lambda x: self.compute_mean(x, batch, weights, key), batch=batch)

    def _map_over_batch(
        self, function: Callable[[Tree, Array | None], ValueAndAux], batch: Tree, key: Array | None
    ) -> ValueAndAux:
        batch_shape = tree.leaves(batch)[0].shape[:2]
        keys = jax.random.split(key, batch_shape) if self.takes_key else None
        # Axes of length 1 are not mapped: a dot product compiles to much faster code than a 1 × n matrix product.
        if batch_shape == (1, 1):
            outputs = function(*tree.map(lambda leaf: leaf[0, 0], (batch, keys)))
            return tree.map(lambda leaf: leaf[None, None], outputs)
        if batch_shape[0] == 1:
            outputs = jax.vmap(function)(*tree.map(lambda leaf: leaf[0], (batch, keys)))
            return tree.map(lambda leaf: leaf[None], outputs)
        return jax.vmap(jax.vmap(function))(batch, keys)


def _find_key_parameter(loss: Callable[..., Any]) -> str | None:
    try:
        extra_parameters = list(inspect.signature(loss).parameters)[2:]
    except (TypeError, ValueError):
        return None
    return next((name for name in ("key", "rng") if name in extra_parameters), None)


def _compute_rows_per_block(row_bytes: int) -> int:
    row_count = min(_MAX_BLOCK_ROWS, _MAX_BLOCK_BYTES // max(1, row_bytes))
    if not is_cpu_backend():
        row_count *= _ACCELERATOR_BLOCK_FACTOR
    return max(1, row_count)


def _compute_weighted_mean(values: Array, weights: Array | None) -> Array:
    return jnp.mean(values if weights is None else values * weights.astype(values.dtype))


class SparseLinearLoss(ExampleLoss):
    """The loss of a linear model on one sparse dataset. A batch is represented by its row indices."""

    static = (*ExampleLoss.static, "model")

    def __init__(self, loss: ExampleLoss, dataset: Dataset, model: SparseLinearModel) -> None:
        self.objective = loss.objective
        self.takes_key = loss.takes_key
        self.dataset = dataset
        self.model = model
        self.row_bytes = loss.row_bytes
        self.matrix = make_row_view(model, dataset)

    def take_rows(self, dataset: Dataset, rows: Array) -> Array:
        return rows[..., None, :]

    def slice_rows(self, dataset: Dataset, start: Array, count: int) -> Array:
        return start + jnp.arange(count, dtype=jnp.int32)[None]

    def evaluate_examples(self, x: Array, batch: Array, key: Array | None) -> ValueAndAux:
        z = self.matrix.select_rows(batch[0]).multiply(x, self.model.block)
        return self._evaluate_outer(z, self.model.get_slices(x), batch, key)

    def bind_batch(self, batch: Array, weights: Array | None, key: Array | None) -> BatchLoss:
        model = self.model
        batch_matrix = self.matrix.select_rows(batch[0])

        def compute_outer_mean(z: Array, slices: list[Array]) -> Array:
            values, _ = self._evaluate_outer(z, slices, batch, key)
            return _compute_weighted_mean(values, weights)

        def take_sgd_step(x: Array, step_size: Array) -> tuple[Array, Array]:
            z = batch_matrix.multiply(x, model.block)
            value, gradients = jax.value_and_grad(compute_outer_mean, (0, 1))(z, model.get_slices(x))
            z_update, slice_updates = tree.scale(gradients, -step_size)
            x = model.add_to_slices(x, slice_updates)
            return batch_matrix.add_transposed_product(x, z_update, model.block), value

        return BatchLoss(
            function=lambda x: self.compute_mean(x, batch, weights, key),
            batch=self.dataset.take_rows(batch[0]),
            sgd_step=take_sgd_step,
        )

    def _evaluate_outer(self, z: Array, slices: list[Array], batch: Array, key: Array | None) -> ValueAndAux:
        def evaluate_example(inputs: tuple[Array, Tree], example_key: Array | None) -> ValueAndAux:
            example_z, example = inputs
            return self.model.evaluate_outer(example_z, slices, self.objective, example, example_key)

        inputs = (z.reshape(*batch.shape, -1), self.dataset.take_rows(batch[0]))
        return self._map_over_batch(evaluate_example, inputs, key)


class MeanLoss(Node):
    """The mean loss over a dataset, as an objective. It reads one block of rows at a time, which bounds its memory."""

    def __init__(self, loss: ExampleLoss, dataset: Dataset, key: Array | None = None) -> None:
        self.loss = loss
        self.dataset = dataset
        self.key = key

    @property
    def is_known_smooth(self) -> bool:
        return self.loss.objective.is_known_smooth

    @property
    def has_forward_mode(self) -> bool:
        return self.loss.objective.has_forward_mode

    def __call__(self, x: Array) -> Array:
        return self.evaluate_with_aux(x)[0]

    def evaluate_with_aux(self, x: Array) -> ValueAndAux:
        return self._sum_over_blocks(lambda block_loss: block_loss, x)

    def value_and_grad(self, x: Array) -> tuple[Array, Array]:
        """Computes both in one pass over the data. Differentiating `__call__` would take two."""
        return self._sum_over_blocks(lambda block_loss: jax.value_and_grad(lambda x: block_loss(x)[0]), x)

    def _sum_over_blocks(self, transform: Callable[..., Callable[[Array], Tree]], x: Array) -> Tree:
        """Sums `transform(block_loss)(x)`, where `block_loss` returns a block's terms of the mean value and aux."""
        dataset = self.dataset
        row_count = dataset.rows_per_shard
        loss = self.loss.specialize_for(dataset)
        # Each block has its own key, so with a key the block size must not depend on the specialisation.
        max_block_size = loss.rows_per_block if loss.takes_key else loss.get_specialized_rows_per_block(dataset)
        block_size = ceil_divide(row_count, ceil_divide(row_count, max_block_size))

        def evaluate_block(first_row: Array) -> Tree:
            # The last block overlaps the previous one, and the repeated rows have weight 0.
            start = jnp.minimum(first_row, row_count - block_size)
            key = jax.random.fold_in(self.key, first_row) if loss.takes_key else None
            weights = ((start + jnp.arange(block_size) >= first_row) / dataset.row_count).astype(x.dtype)

            def compute_block_loss(x: Array) -> ValueAndAux:
                return loss.compute_weighted_sum(x, loss.slice_rows(dataset, start, block_size), weights, key)

            return transform(compute_block_loss)(x)

        def add_block(carry: tuple[Tree, Tree], first_row: Array) -> tuple[tuple[Tree, Tree], None]:
            total, compensation = carry
            return tree.add_compensated(total, compensation, evaluate_block(first_row)), None

        zeros = tree.map(jnp.zeros_like, jax.eval_shape(evaluate_block, jnp.int32(0)))
        first_rows = jnp.arange(0, row_count, block_size, dtype=jnp.int32)
        (total, _), _ = lax.scan(jax.checkpoint(add_block, prevent_cse=False), (zeros, zeros), first_rows)
        return total
