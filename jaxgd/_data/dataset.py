"""A dataset: a pytree of arrays with a leading example axis, dense or sparse, on the host or on the devices."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd._backend import sharding
from jaxgd._backend.sparse_rows import normalize_indices
from jaxgd._utils import input_conversion, tree
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree


class PaddedRows(Node):
    """Sparse rows, padded with zeros to the same number of stored entries."""

    static = ("row_shape",)

    def __init__(self, values: Array, indices: Array, row_shape: tuple[int, ...]) -> None:
        self.values = values
        self.indices = indices
        self.row_shape = row_shape


class CompressedRows(Node):
    """Sparse rows in CSR format, which are padded only when they are gathered."""

    static = ("shape", "max_row_length")

    def __init__(self, matrix: Any) -> None:
        if tree.is_traced(matrix):
            raise TypeError(
                "Under jit, a sparse data matrix must have a batch axis. Use sparse.bcoo_update_layout(X, n_batch=1)."
            )
        values, columns, row_starts = _extract_csr_arrays(matrix)
        # One extra entry, so that a gather has something to read even in an empty matrix.
        values = np.pad(values, (0, 1))
        columns = np.pad(columns, (0, 1)).astype(np.int32, copy=False)
        self.values, self.columns, self.row_starts = jax.device_put((values, columns, row_starts))
        self.shape = matrix.shape
        self.max_row_length = max(1, int(np.diff(row_starts).max(initial=0)))

    def take_rows(self, rows: Array) -> PaddedRows:
        entry_indices = self.row_starts[rows][..., None] + jnp.arange(self.max_row_length)
        is_in_row = entry_indices < self.row_starts[rows + 1][..., None]
        values = jnp.where(is_in_row, self.values[entry_indices], 0)
        columns = jnp.where(is_in_row, self.columns[entry_indices], 0)
        return PaddedRows(values, columns[..., None], self.shape[1:])


def _extract_csr_arrays(matrix: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the values, column indices and row starts of a BCOO, a BCSR or a SciPy CSR matrix."""
    if hasattr(matrix, "to_bcoo"):
        matrix = matrix.to_bcoo()
    if not _is_jax_sparse(matrix):
        return matrix.data, matrix.indices, matrix.indptr.astype(int)
    rows, columns = map(normalize_indices, np.asarray(matrix.indices).T, matrix.shape)
    order = np.argsort(rows, kind="stable")
    values = np.where(columns < matrix.shape[1], matrix.data, 0)
    row_starts = np.searchsorted(rows[order], np.arange(matrix.shape[0] + 1))
    return values[order], columns[order], row_starts


def _is_jax_sparse(node: Tree) -> bool:
    return hasattr(node, "nse")  # importing the sparse classes would need SciPy, which JAX 0.12 does not depend on


def _is_sparse(node: Tree) -> bool:
    return _is_jax_sparse(node) or isinstance(node, CompressedRows | PaddedRows)


def _is_compressed(node: Tree) -> bool:
    return isinstance(node, CompressedRows)


def convert_to_user_format(rows: Tree) -> Tree:
    """Replaces each PaddedRows by a BCOO, in one example for a loss or in a batch for a constraint map."""

    def convert(node: Tree) -> Tree:
        if not isinstance(node, PaddedRows):
            return node
        from jax.experimental.sparse import BCOO

        return BCOO((node.values, node.indices), shape=(*node.values.shape[:-1], *node.row_shape))

    return tree.map(convert, rows, is_leaf=_is_sparse)


def count_bytes(arrays: Tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in tree.leaves(arrays))


def is_stream(data: Any) -> bool:
    """Returns whether `data` is an iterable of batches, as opposed to one pytree of arrays."""
    if isinstance(data, Iterator):
        return True
    if isinstance(data, list) and len(data) > 1 and len({jax.tree.structure(item) for item in data}) == 1:
        if isinstance(data[0], tuple | dict):
            return True
        has_only_arrays = all(hasattr(item, "shape") and item.shape for item in data)
        if has_only_arrays and len({item.shape[1:] for item in data}) == 1:
            raise ValueError(
                f"A list of {len(data)} arrays with the same trailing shape {data[0].shape[1:]} could be batches or "
                "columns. Pass iter(batches), or a tuple of columns."
            )
    return jax.tree_util.all_leaves([data]) and isinstance(data, Iterable) and not hasattr(data, "shape")


class Dataset(Node):
    """Examples in `shard_count` contiguous shards of `rows_per_shard` rows each.

    A row index selects that row of every shard, so that each device reads only its own shard.
    """

    static = ("rows_per_shard", "shard_count")

    def __init__(self, data: Tree, name: str = "data") -> None:
        sharding.require_shard_invariant(data, name)
        data = tree.convert_lists_to_arrays(data)
        self.columns = input_conversion.map_named_leaves(_convert_column, data, name, _is_sparse)
        arrays = tree.leaves(self.columns, is_leaf=_is_compressed)
        lengths = [array.shape[0] for array in arrays]
        if len(set(lengths)) > 1:
            raise ValueError(f"The leading axis lengths of the arrays in {name} disagree: {lengths}.")
        if not lengths or not lengths[0]:
            raise ValueError(f"{name} is empty.")
        self.shard_count = max(_count_shards(array) for array in arrays)
        self.rows_per_shard = lengths[0] // self.shard_count

    @property
    def row_count(self) -> int:
        return self.rows_per_shard * self.shard_count

    @property
    def is_memory_mapped(self) -> bool:
        return any(isinstance(leaf, np.memmap) for leaf in tree.leaves(self))

    def copy_to_device(self) -> "Dataset":
        """Returns the dataset with JAX arrays. Each compiled call would copy a NumPy array again."""
        return tree.map(lambda leaf: jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf, self)

    def take_rows(self, rows: Array | np.ndarray) -> Tree:
        """Gathers examples. For indices of shape (..., n), the leading axes of each leaf are (..., shard_count, n)."""

        def gather(column: Any) -> Tree:
            if isinstance(column, CompressedRows):
                return column.take_rows(
                    rows[..., None, :] + self.rows_per_shard * jnp.arange(self.shard_count)[:, None]
                )
            if isinstance(column, np.ndarray) and isinstance(rows, np.ndarray):
                return input_conversion.convert_data(column[rows[..., None, :]], "data")
            if self.shard_count == 1:
                selection = jnp.asarray(column).at[rows.ravel()]
                gathered = selection.get(mode="promise_in_bounds", wrap_negative_indices=False)
                return gathered.reshape(*rows.shape[:-1], 1, rows.shape[-1], *column.shape[1:])
            return jnp.moveaxis(self._split_shards(column)[:, rows], 0, rows.ndim - 1)

        return tree.map(gather, self.columns, is_leaf=_is_compressed)

    def slice_rows(self, start: Array, count: int) -> Tree:
        """Returns `count` consecutive rows, in the layout of `take_rows`."""
        if any(_is_compressed(node) for node in tree.leaves(self.columns, is_leaf=_is_sparse)):
            return self.take_rows(start + jnp.arange(count))
        return tree.map(
            lambda column: lax.dynamic_slice_in_dim(self._split_shards(column), start, count, 1), self.columns
        )

    def get_example_shapes(self) -> Tree:
        """Returns one example as a pytree of `jax.ShapeDtypeStruct`."""
        batch_shapes = _take_first_row.eval_shape(tree.map(_make_abstract, self))
        return tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[2:], leaf.dtype), batch_shapes)

    def _split_shards(self, column: Array) -> Array:
        return column.reshape(self.shard_count, self.rows_per_shard, *column.shape[1:])


def _convert_column(leaf: Any, name: str) -> Array | np.ndarray | PaddedRows | CompressedRows:
    if not isinstance(leaf, np.memmap):  # a memory map is converted as its rows are read
        leaf = input_conversion.convert_data(leaf, name)
    if input_conversion.is_scipy_sparse(leaf) and leaf.ndim == 1:
        leaf = leaf.toarray()
    is_bcoo = _is_jax_sparse(leaf) and not hasattr(leaf, "to_bcoo")
    if is_bcoo and leaf.n_batch == 1 and not leaf.n_dense:
        return PaddedRows(leaf.data, leaf.indices, leaf.shape[1:])
    if _is_jax_sparse(leaf) or input_conversion.is_scipy_sparse(leaf):
        return CompressedRows(leaf)
    if not isinstance(leaf, jax.Array | np.ndarray):
        leaf = input_conversion.convert_data(np.asarray(leaf), name)
    is_non_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OUS"
    if not leaf.ndim or is_non_numeric:
        raise ValueError(f"{name} must be a numeric array with a leading example axis, but is {leaf!r}.")
    return leaf


@jax.jit
def _take_first_row(dataset: Dataset) -> Tree:
    return dataset.take_rows(jnp.zeros(1, jnp.int32))


def _make_abstract(array: Array | np.ndarray) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True))


def _count_shards(array: Array | np.ndarray | CompressedRows) -> int:
    if not isinstance(array, jax.Array):
        return 1
    if not tree.is_traced(array):
        return len(array) // array.sharding.shard_shape(array.shape)[0]
    # A tracer exposes only its mesh. Assuming more shards than the array has is harmless.
    device_count = max(1, jax.typeof(array).sharding.mesh.size)
    return device_count if len(array) % device_count == 0 else 1
