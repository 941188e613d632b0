"""Products with selected rows of a sparse matrix A, at a cost proportional to the nonzeros of those rows.

This is for a CPU only. The products are sequential loops over the nonzeros with data-dependent bounds. XLA compiles
those to plain loops on a CPU, but an accelerator would wait for the host at every iteration.

The form zᵀAx = Σ value · x[column] · z[row] is linear in each of `values`, x and z. Its gradient is Ax with respect to
z, and Aᵀz with respect to x. One primitive adds any of the three gradients to its operand, so its JVP and transpose
rules need no other primitive.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core as core
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, batching, mlir

# Indices of the primitive's float operands, and the values of its `target` parameter.
_FLOAT_OPERANDS = range(3)
_VALUES, _X, _Z = _FLOAT_OPERANDS

# The name of the primitive and the values of its parameters are part of stored checksums.
_ADD_GRADIENT_PRIMITIVE = core.Primitive("jaxgd_sparse_rows")


def normalize_indices(indices: Array, length: int) -> Array:
    """Returns BCOO indices as non-negative int32. They may be negative, or have a dtype too narrow to multiply."""
    indices = indices.astype("int32")
    return indices + (indices < 0) * indices.dtype.type(length)


class OperandBlock(NamedTuple):
    """The part of x that the matrix multiplies: it starts at `offset`, and has `width` entries for each column."""

    offset: int
    width: int

    def __repr__(self) -> str:
        # Stored checksums hash this text, as a parameter of the primitive.
        return f"Block(first={self.offset!r}, width={self.width!r})"


class SparseRowView(NamedTuple):
    """Rows of a CSR matrix. Row i has the entries `starts[i]:ends[i]`. Padding entries must have the value 0."""

    values: Array
    columns: Array
    starts: Array
    ends: Array

    @classmethod
    def from_coo(cls, values: Array, rows: Array, columns: Array, row_count: int) -> "SparseRowView":
        """Groups entries by row with a counting sort, which on a CPU is much faster than XLA's sort.

        Entries whose row is `row_count` or more are omitted.
        """
        rows = jnp.minimum(rows, row_count)
        row_lengths = jnp.zeros(row_count + 1, jnp.int32).at[rows].add(1)
        starts = jnp.cumsum(row_lengths, dtype=jnp.int32) - row_lengths

        def insert_entry(entry: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            next_indices, permutation = carry
            row = _read_slice(rows, entry)[0]
            index = _read_slice(next_indices, row)
            return _write_slice(next_indices, row, index + 1), _write_slice(permutation, index[0], entry[None])

        _, permutation = lax.fori_loop(jnp.int32(0), jnp.int32(len(rows)), insert_entry, (starts, jnp.zeros_like(rows)))
        return cls(values=values[permutation], columns=columns[permutation], starts=starts[:-1], ends=starts[1:])

    def select_rows(self, indices: Array) -> "SparseRowView":
        """Returns the rows at `indices`. An out-of-range index gives an empty row."""
        return self._replace(
            starts=jnp.asarray(self.starts).at[indices].get(mode="fill", fill_value=0),
            ends=jnp.asarray(self.ends).at[indices].get(mode="fill", fill_value=0),
        )

    def multiply(self, x: Array, block: OperandBlock) -> Array:
        """Returns Ax, flattened, for the given block of x."""
        return self._add_gradient(x, jnp.zeros(self.starts.size * block.width, x.dtype), block, target=_Z)

    def add_transposed_product(self, x: Array, z: Array, block: OperandBlock) -> Array:
        """Returns x with Aᵀz added to the given block."""
        return self._add_gradient(x, z.ravel(), block, target=_X)

    def _add_gradient(self, x: Array, z: Array, block: OperandBlock, target: int) -> Array:
        operands = (self.values, x, z, self.columns, self.starts, self.ends)
        return _ADD_GRADIENT_PRIMITIVE.bind(*operands, block=block, target=target)


def _read_slice(array: Array, start: Array, length: int = 1) -> Array:
    # XLA clamps every start index, and an unsigned one at half the cost.
    return lax.dynamic_slice_in_dim(array, start.astype(jnp.uint32), length)


def _write_slice(array: Array, start: Array, update: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(array, update.astype(array.dtype), start.astype(jnp.uint32), 0)


def _add_gradient_impl(*operands: Array, block: OperandBlock, target: int) -> Array:
    """Returns `operands[target]` plus the gradient of zᵀAx with respect to it."""
    values, x, z, columns, starts, ends = operands
    width = block.width

    def add_entry(z_row: Array, entry: Array, result: Array) -> Array:
        x_index = block.offset + _read_slice(columns, entry)[0] * width
        value = _read_slice(values, entry).astype(x.dtype)
        if target == _Z:
            return result + value * _read_slice(x, x_index, width)
        if target == _X:
            return _write_slice(result, x_index, _read_slice(result, x_index, width) + value * z_row)
        return _write_slice(result, entry, _read_slice(result, entry) + _read_slice(x, x_index, width) @ z_row)

    def add_row(row: Array, result: Array) -> Array:
        z_row = _read_slice(result if target == _Z else z, row * width, width)
        start = _read_slice(starts, row)[0]
        end = _read_slice(ends, row)[0]
        add_row_entry = functools.partial(add_entry, z_row)
        if target != _Z:
            return lax.fori_loop(start, end, add_row_entry, result)
        z_row = lax.fori_loop(start, end, add_row_entry, z_row)
        return _write_slice(result, row * width, z_row)

    return lax.fori_loop(jnp.int32(0), jnp.int32(len(starts)), add_row, operands[target])


def _bind_with_replacements(
    operands: Sequence[Array], replacements: dict[int, Array], block: OperandBlock, target: int
) -> Array:
    operands = [replacements.get(index, operand) for index, operand in enumerate(operands)]
    return _ADD_GRADIENT_PRIMITIVE.bind(*operands, block=block, target=target)


def _jvp_rule(
    primals: Sequence[Array], tangents: Sequence[Any], *, block: OperandBlock, target: int
) -> tuple[Array, Array]:
    """Applies the product rule: the gradient is bilinear in the two operands other than `target`."""
    tangent = ad.instantiate_zeros(tangents[target])
    for index in _FLOAT_OPERANDS:
        if index != target and not isinstance(tangents[index], ad.Zero):
            tangent = _bind_with_replacements(primals, {index: tangents[index], target: tangent}, block, target)
    return _ADD_GRADIENT_PRIMITIVE.bind(*primals, block=block, target=target), tangent


def _transpose_rule(cotangent: Any, *operands: Any, block: OperandBlock, target: int) -> list[Array | None]:
    """Computes each operand's cotangent as the form's gradient, with `cotangent` substituted for operand `target`."""
    cotangent = ad.instantiate_zeros(cotangent)

    def compute_cotangent(index: int, operand: Any) -> Array | None:
        if not ad.is_undefined_primal(operand):
            return None
        if index == target:
            return cotangent
        zeros = jnp.zeros(operand.aval.shape, operand.aval.dtype)
        return _bind_with_replacements(operands, {index: zeros, target: cotangent}, block, target=index)

    return [compute_cotangent(index, operand) for index, operand in enumerate(operands)]


def _batching_rule(
    axis_data: Any, operands: Sequence[Array], in_axes: Sequence[int | None], *, block: OperandBlock, target: int
) -> tuple[Array, int | None]:
    """Maps over the batch sequentially: a vmapped loop would copy all of x for each nonzero."""
    batched = {index: jnp.moveaxis(operands[index], axis, 0) for index, axis in enumerate(in_axes) if axis is not None}
    if not batched:
        return _ADD_GRADIENT_PRIMITIVE.bind(*operands, block=block, target=target), None
    return lax.map(lambda element: _bind_with_replacements(operands, element, block, target), batched), 0


_ADD_GRADIENT_PRIMITIVE.def_impl(jax.jit(_add_gradient_impl, static_argnames=("block", "target")))
_ADD_GRADIENT_PRIMITIVE.def_abstract_eval(lambda *operands, block, target: operands[target])
mlir.register_lowering(_ADD_GRADIENT_PRIMITIVE, mlir.lower_fun(_add_gradient_impl, multiple_results=False))
ad.primitive_jvps[_ADD_GRADIENT_PRIMITIVE] = _jvp_rule
ad.primitive_transposes[_ADD_GRADIENT_PRIMITIVE] = _transpose_rule
batching.fancy_primitive_batchers[_ADD_GRADIENT_PRIMITIVE] = _batching_rule
