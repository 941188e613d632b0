"""Storage of a matrix A for the products A·w and Aᵀ·z with a selection of its columns (a working set).

The selected columns occupy a fixed number of slots, so one executable serves any column count. `w` has a row for each
slot, and `z` a row for each row of A.

The storage is platform-specific. On a CPU, a product reads only the slots in use: dense columns are copied in blocks,
and a sparse matrix is indexed by column. An accelerator waits for the host at each data-dependent loop test or branch,
so there a product reads all dense slots, or all sparse entries, at once.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxgd._backend.platform import is_cpu_backend
from jaxgd._backend.sparse_rows import OperandBlock, SparseRowView, normalize_indices

COLUMN_BLOCK_SIZE = 32  # a power of two. With fewer columns, the loop over blocks would cost more than their products


def _get_block_size(capacity: int) -> int:
    """Returns the number of slots in a block. An accelerator reads all slots faster than it evaluates a loop test."""
    return COLUMN_BLOCK_SIZE if is_cpu_backend() else capacity


def _squeeze_single_column(array: Array) -> Array:
    """Converts a one-column matrix to a vector, with which XLA's products are much faster."""
    return array[..., 0] if array.shape[-1] == 1 else array


class DenseColumnSelection(NamedTuple):
    """Copies of the selected columns of a dense matrix.

    On a CPU, XLA copies a slice before it multiplies by it. The slots are therefore divided among buffers of doubling
    size, and each buffer is read entirely or not at all, according to the binary digits of the slot count.
    """

    buffers: tuple[Array, ...]  # each row is a column of the matrix; the last buffer holds the remaining capacity
    first_slots: Array  # of each buffer, or −1 if it is not in use

    def iterate_buffers(self) -> Iterator[tuple[Array, Array | bool, Array]]:
        """Yields each buffer, whether it is in use, and the index of its first slot."""
        for buffer, first_slot in zip(self.buffers, self.first_slots, strict=True):
            yield buffer, len(self.buffers) == 1 or first_slot >= 0, first_slot

    def assign_slots(self, used_slot_count: Array) -> "DenseColumnSelection":
        """Divides `used_slot_count` slots, a multiple of the block size, among the buffers."""
        *doubling_sizes, last_size = map(len, self.buffers)
        sizes = np.array(doubling_sizes, np.int32)
        # The last buffer takes the first slots, and only if the others are too small together.
        uses_last_buffer = used_slot_count > sum(doubling_sizes)
        offset = jnp.where(uses_last_buffer, last_size, 0)
        remaining_count = jnp.maximum(used_slot_count - offset, 0)
        first_slots = jnp.where(remaining_count & sizes, offset + (remaining_count & (sizes - 1)), -1)
        return self._replace(first_slots=jnp.append(first_slots, jnp.where(uses_last_buffer, 0, -1)).astype(jnp.int32))

    def _reduce_buffers(self, accumulate: Callable[[Array, Array, Array], Array], result: Array) -> Array:
        """Applies `result = accumulate(result, buffer, first_slot)` for each buffer in use."""
        for buffer, is_used, first_slot in self.iterate_buffers():
            if is_used is True:
                result = accumulate(result, buffer, first_slot)
            else:
                result = lax.cond(is_used, accumulate, lambda result, *_: result, result, buffer, first_slot)
        return result

    def multiply(self, w: Array) -> Array:
        def add_product(z: Array, buffer: Array, first_slot: Array) -> Array:
            return z + lax.dynamic_slice_in_dim(_squeeze_single_column(w), first_slot, len(buffer)).T @ buffer

        row_count = self.buffers[0].shape[1]
        zeros = jnp.zeros((*_squeeze_single_column(w).shape[1:], row_count), w.dtype)
        return self._reduce_buffers(add_product, zeros).T.reshape(row_count, -1)

    def multiply_transposed(self, z: Array, power: int = 1) -> Array:
        """Returns Aᵀ·z, with each entry of A raised to `power`."""

        def write_product(w: Array, buffer: Array, first_slot: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(w, buffer**power @ _squeeze_single_column(z), first_slot, 0)

        capacity = sum(map(len, self.buffers))
        zeros = jnp.zeros((capacity, *_squeeze_single_column(z).shape[1:]), z.dtype)
        return self._reduce_buffers(write_product, zeros).reshape(-1, z.shape[1])


class DenseColumnStorage(NamedTuple):
    matrix: Array

    def multiply(self, w: Array) -> Array:
        return (self.matrix.astype(w.dtype) @ _squeeze_single_column(w)).reshape(-1, w.shape[1])

    def multiply_transposed(self, z: Array) -> Array:
        return (_squeeze_single_column(z).T @ self.matrix.astype(z.dtype)).T.reshape(-1, z.shape[1])

    def allocate_selection(self, capacity: int, dtype: DTypeLike) -> DenseColumnSelection:
        """Returns an empty selection with `capacity` slots."""
        block_size = _get_block_size(capacity)
        block_count = capacity // block_size
        blocks_per_buffer = [2**exponent for exponent in range(block_count.bit_length() - 1)]
        blocks_per_buffer.append(block_count - sum(blocks_per_buffer))
        buffers = tuple(jnp.zeros((count * block_size, len(self.matrix)), dtype) for count in blocks_per_buffer)
        return DenseColumnSelection(buffers=buffers, first_slots=jnp.full(len(buffers), -1, jnp.int32))

    def select_columns(self, columns: Array, previous: DenseColumnSelection) -> DenseColumnSelection:
        """Copies `columns` into the buffers of `previous`. Trailing out-of-range indices mark empty slots."""
        block_size = _get_block_size(columns.size)
        used_block_count = jnp.sum(columns[::block_size] < self.matrix.shape[1], dtype=jnp.int32)
        selection = previous.assign_slots(used_block_count * block_size)

        def fill_buffer(buffer: Array, is_used: Array | bool, first_slot: Array) -> Array:
            def write_block(index: Array, buffer: Array) -> Array:
                block_columns = lax.dynamic_slice_in_dim(columns, first_slot + index * block_size, block_size)
                block = self.matrix.at[:, block_columns].get(mode="fill", fill_value=0).T.astype(buffer.dtype)
                return lax.dynamic_update_slice_in_dim(buffer, block, index * block_size, 0)

            return lax.fori_loop(jnp.int32(0), is_used * jnp.int32(len(buffer) // block_size), write_block, buffer)

        return selection._replace(buffers=tuple(fill_buffer(*item) for item in selection.iterate_buffers()))


class CSCColumnStorage(NamedTuple):
    """A sparse matrix in compressed-column format, for a CPU. Selecting columns gathers only their index ranges."""

    transpose: SparseRowView
    squared_values: Array
    shape_carrier: Array  # has shape (row_count, 0), which keeps row_count static

    def multiply(self, w: Array) -> Array:
        row_count = len(self.shape_carrier)
        width = w.shape[1]
        # A column whose coefficients are all 0 gets an empty index range, and is skipped.
        ends = jnp.where(jnp.any(w != 0, 1), self.transpose.ends, self.transpose.starts)
        nonzero_columns = self.transpose._replace(ends=ends)
        zeros = jnp.zeros(row_count * width, w.dtype)
        product = nonzero_columns.add_transposed_product(zeros, w, OperandBlock(offset=0, width=width))
        return product.reshape(row_count, width)

    def multiply_transposed(self, z: Array, power: int = 1) -> Array:
        """Returns Aᵀ·z, with each entry of A raised to `power`, which must be 1 or 2."""
        transpose = self.transpose if power == 1 else self.transpose._replace(values=self.squared_values)
        width = z.shape[1]
        return transpose.multiply(z.ravel(), OperandBlock(offset=0, width=width)).reshape(-1, width)

    def allocate_selection(self, capacity: int, dtype: DTypeLike) -> None:
        return None

    def select_columns(self, columns: Array, previous: None) -> "CSCColumnStorage":
        return self._replace(transpose=self.transpose.select_rows(columns))


class COOColumnStorage(NamedTuple):
    """A sparse matrix in coordinate format, for an accelerator.

    A product reads all entries at once. Entries of unselected columns have out-of-range indices, and are dropped.
    """

    values: Array
    rows: Array
    columns: Array
    shape_carrier: Array  # has shape (row_count, column_count, 0), which keeps both counts static

    def _scatter_products(
        self, output_length: int, output_indices: Array, operand: Array, operand_indices: Array, power: int
    ) -> Array:
        gathered = operand.at[operand_indices].get(mode="fill", fill_value=0)
        terms = gathered * self.values[:, None].astype(operand.dtype) ** power
        return jnp.zeros((output_length, operand.shape[1]), operand.dtype).at[output_indices].add(terms, mode="drop")

    def multiply(self, w: Array) -> Array:
        return self._scatter_products(self.shape_carrier.shape[0], self.rows, w, self.columns, power=1)

    def multiply_transposed(self, z: Array, power: int = 1) -> Array:
        return self._scatter_products(self.shape_carrier.shape[1], self.columns, z, self.rows, power)

    def allocate_selection(self, capacity: int, dtype: DTypeLike) -> None:
        return None

    def select_columns(self, columns: Array, previous: None) -> "COOColumnStorage":
        row_count, column_count = self.shape_carrier.shape[:2]
        capacity = columns.size  # also the out-of-range slot index of an unselected column
        column_slots = jnp.full(column_count, capacity, jnp.int32)
        column_slots = column_slots.at[columns].set(jnp.arange(capacity, dtype=jnp.int32))
        entry_slots = column_slots.at[self.columns].get(mode="fill", fill_value=capacity)
        return COOColumnStorage(
            values=self.values,
            rows=jnp.where(entry_slots < capacity, self.rows, row_count),
            columns=entry_slots,
            shape_carrier=jnp.zeros((row_count, capacity, 0)),
        )


def make_sparse_storage(
    values: Array, rows: Array, columns: Array, shape: tuple[int, int]
) -> CSCColumnStorage | COOColumnStorage:
    """Stores COO entries in the format for the default backend. Entries with an out-of-range index are padding."""
    row_count, column_count = shape
    rows = normalize_indices(rows, row_count)
    columns = normalize_indices(columns, column_count)
    if not is_cpu_backend():
        return COOColumnStorage(values=values, rows=rows, columns=columns, shape_carrier=jnp.zeros((*shape, 0)))
    transpose = SparseRowView.from_coo(
        values=jnp.where(rows < row_count, values, 0), rows=columns, columns=rows, row_count=column_count
    )
    return CSCColumnStorage(
        transpose=transpose,
        squared_values=transpose.values.astype(float) ** 2,
        shape_carrier=jnp.zeros((row_count, 0)),
    )
