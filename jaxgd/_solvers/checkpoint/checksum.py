"""Two 32-bit checksums of a problem, which tell whether a stored state belongs to it.

Both are the same in every process. They are also the same inside and outside `jit`, although a float can be a literal
of the jaxpr in one case and an array in the other.

coarse  hashes the arrays, the class tags, the outline of each jaxpr, and its float literals without their positions.
        It is the only checksum in a state of release 0.4.0, so its values must not change.
strict  also hashes the operands of each equation, the positions of the float literals, the arrays inside nested jaxprs
        and the structure of the pytrees. It is compared whenever the stored state has it.
"""

import itertools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgd._jaxpr.closure import ClosureConverted
from jaxgd._jaxpr.outline import build_outline, describe_dataflow
from jaxgd._solvers.checkpoint.stored_keys import get_class_tag
from jaxgd._utils import tree
from jaxgd._utils.fused_sum import is_single_cpu_device
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree

# For a state whose format had no checksum, or a weaker one. A computed coarse checksum is odd.
UNKNOWN_CHECKSUM = np.uint32(0)
_HASH_MULTIPLIER = np.uint32(0x9E3779B1)
_BLOCK_SIZE = 2**12  # entries whose running sums stay in a CPU's first-level cache
_MIN_BLOCKED_SIZE = 2**18  # for a smaller array, the loop would cost more to compile than it saves


class Checksums(NamedTuple):
    coarse: ArrayLike
    strict: ArrayLike


UNKNOWN_CHECKSUMS = Checksums(coarse=UNKNOWN_CHECKSUM, strict=UNKNOWN_CHECKSUM)


def _convert_to_bits(values: ArrayLike) -> Array:
    """Returns the entries as uint32. An entry of more than 32 bits adds trailing axes."""
    if jnp.issubdtype(jnp.result_type(values), jax.dtypes.prng_key):
        values = jax.random.key_data(values)
    values = jnp.asarray(values)
    if jnp.iscomplexobj(values):
        values = jnp.stack([values.real, values.imag], -1)
    if values.dtype.itemsize < 4:
        values = values.astype(jnp.float32)
    return lax.bitcast_convert_type(values, jnp.uint32)


def _mix_bits(bits: Array) -> Array:
    return ((bits ^ (bits >> 15)) * _HASH_MULTIPLIER) ^ (bits >> 7)


def _hash_entries(values: ArrayLike, include_indices: bool, first_row: ArrayLike = 0) -> Array:
    """Returns a hash of each entry of `values`, which begins at index `first_row` of an array's leading axis."""
    bits = _convert_to_bits(values)
    if include_indices:
        for axis in range(bits.ndim):
            offset = jnp.uint32(first_row if axis == 0 else 0)
            bits = bits * _HASH_MULTIPLIER + (lax.broadcasted_iota(jnp.uint32, bits.shape, axis) + offset)
    return _mix_bits(bits)


def _hash_array(values: ArrayLike, *, include_indices: bool) -> Array:
    """Returns the sum of a hash of each entry. A sum moves no array data between devices."""
    if jnp.size(values) < _MIN_BLOCKED_SIZE or not is_single_cpu_device():
        return jnp.sum(_hash_entries(values, include_indices), dtype=jnp.uint32)

    # A CPU would store all the hashes before it sums them. Adding blocks of rows elementwise is ten times faster.
    array = jnp.asarray(values)
    block_rows = max(1, _BLOCK_SIZE * len(array) // array.size)
    block_count = len(array) // block_rows

    def hash_block(index: ArrayLike) -> Array:
        block = lax.dynamic_slice_in_dim(array, index * block_rows, block_rows, allow_negative_indices=False)
        return _hash_entries(block, include_indices, index * block_rows)

    totals = lax.fori_loop(1, block_count, lambda index, totals: totals + hash_block(index), hash_block(0))
    remainder = _hash_entries(array[block_count * block_rows :], include_indices, block_count * block_rows)
    return jnp.sum(totals, dtype=jnp.uint32) + jnp.sum(remainder, dtype=jnp.uint32)


def _hash_literals(values: ArrayLike, indices: Sequence[int]) -> Array:
    """Returns the sum of a hash of each pair of a value and its index, which is independent of their grouping."""
    bits = _convert_to_bits(values).reshape(len(indices), -1)
    word_count = bits.shape[1]
    word_indices = (np.array(indices)[:, None] * word_count + np.arange(word_count)).astype(np.uint32)
    return jnp.sum(_mix_bits(_mix_bits(bits) + word_indices * _HASH_MULTIPLIER), dtype=jnp.uint32)


def _hash_text(parts: list[Any]) -> Array:
    return jnp.uint32(zlib.crc32(repr(parts).encode()))


def _hash_dataflow(function: ClosureConverted) -> Array:
    """Hashes the parts of `function` that the coarse checksum omits."""
    dataflow = describe_dataflow(function.hashable_jaxpr.jaxpr, function.literal_vars)
    checksum = _hash_text(dataflow.graph)

    hoisted_indices = iter(dataflow.hoisted_indices)
    for vector in function.float_literals:
        checksum += _hash_literals(vector, list(itertools.islice(hoisted_indices, vector.size)))
    for dtype in dict.fromkeys(value.dtype for _, value in dataflow.literals):
        same_dtype = {index: value for index, value in dataflow.literals if value.dtype == dtype}
        checksum += _hash_literals(np.array(list(same_dtype.values()), dtype), list(same_dtype))

    # A jitted function may be called many times, and the barrier stops XLA from folding the hash while it compiles.
    nested_constants = [*function.nested_constants, *dataflow.nested_constants]
    distinct_constants = {id(constant): constant for constant in nested_constants}
    constant_hashes = {
        identity: _hash_array(lax.optimization_barrier(constant), include_indices=True)
        for identity, constant in distinct_constants.items()
    }
    for constant in nested_constants:
        checksum = checksum * _HASH_MULTIPLIER + constant_hashes[id(constant)]
    return checksum


def _is_integer_tuple(value: Any) -> bool:
    return type(value) is tuple and all(isinstance(leaf, int) for leaf in tree.leaves(value))


def compute_checksums(*values: Tree) -> Checksums:
    """Hashes the arrays, strings, class tags, static integers and jaxprs in `values`. Each array is read once."""
    static_parts: list[Any] = []
    arrays: list[ArrayLike] = []
    unordered_floats: list[ArrayLike] = []
    structure_parts: list[Any] = []
    functions: list[ClosureConverted] = []

    def collect_parts(node: Tree) -> None:
        if isinstance(node, ClosureConverted):
            outline, literals = build_outline(node.hashable_jaxpr.jaxpr)
            static_parts.append(outline)
            for dtype in {literal.dtype for literal in literals}:
                same_dtype = [literal.ravel() for literal in literals if literal.dtype == dtype]
                unordered_floats.append(np.concatenate(same_dtype))
            unordered_floats.extend(node.float_literals)
            arrays.extend(node.constants)
            functions.append(node)
        elif isinstance(node, str):
            static_parts.append(node)
        elif jax.tree_util.all_leaves([node]):
            arrays.append(node)
        else:
            if isinstance(node, Node):
                static_values = [vars(node).get(name) for name in node.static]
                integers = [value for value in static_values if isinstance(value, int)]
                static_parts.append((get_class_tag(type(node)), integers))
                structure_parts.append([value for value in static_values if _is_integer_tuple(value)])
            children, _ = tree.flatten_one_level(node)
            structure_parts.append([child is None for child in children])
            for child in children:
                collect_parts(child)

    collect_parts(values)
    checksum = _hash_text(static_parts)
    for array in arrays:
        checksum = checksum * _HASH_MULTIPLIER + _hash_array(array, include_indices=True)
    for floats in unordered_floats:
        checksum = checksum + _hash_array(floats, include_indices=False)
    strict_checksum = checksum * _HASH_MULTIPLIER + _hash_text(structure_parts)
    for function in functions:
        strict_checksum = strict_checksum * _HASH_MULTIPLIER + _hash_dataflow(function)
    return Checksums(coarse=checksum | 1, strict=strict_checksum)
