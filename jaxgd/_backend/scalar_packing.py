"""Packing of many scalars into a few vectors. XLA otherwise compiles and launches one kernel for each scalar."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import PyTreeDef

from jaxgd._backend.jit_cache import MAX_CACHED_EXECUTABLES
from jaxgd._utils import tree
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree

_MAX_VECTOR_LENGTH = 8  # XLA fuses the construction of a vector from this many scalars
_MAX_CACHED_PACKINGS = 1024


class _Vector(NamedTuple):
    dtype: np.dtype
    leaf_indices: tuple[int, ...]


class _Packing(NamedTuple):
    """Where each leaf of a pytree is stored, by its index."""

    array_indices: tuple[int, ...]
    vectors: tuple[_Vector, ...]
    bool_indices: tuple[int, ...]


@functools.lru_cache(maxsize=_MAX_CACHED_PACKINGS)
def _plan_packing(scalar_dtypes: tuple[np.dtype | None, ...], bool_storage_dtype: np.dtype) -> _Packing:
    """`scalar_dtypes` has None for each leaf that is not a scalar."""
    array_indices = []
    bool_indices = []
    indices_by_dtype: dict[np.dtype, list[int]] = {}
    for index, dtype in enumerate(scalar_dtypes):
        if dtype is None:
            array_indices.append(index)
        elif dtype.kind == "b":
            bool_indices.append(index)
            indices_by_dtype.setdefault(bool_storage_dtype, []).append(index)
        else:
            indices_by_dtype.setdefault(dtype, []).append(index)
    vectors = tuple(
        _Vector(dtype=dtype, leaf_indices=batch)
        for dtype, indices in indices_by_dtype.items()
        for batch in itertools.batched(indices, _MAX_VECTOR_LENGTH)
    )
    return _Packing(array_indices=tuple(array_indices), vectors=vectors, bool_indices=tuple(bool_indices))


def _get_scalar_dtype(leaf: Tree) -> np.dtype | None:
    if getattr(leaf, "ndim", 0):
        return None
    return jax.dtypes.canonicalize_dtype(leaf.dtype) if hasattr(leaf, "dtype") else jnp.result_type(leaf)


class PackedTree(Node):
    """A pytree whose scalar leaves are stacked into vectors by dtype.

    Booleans are stored as int32, or in the working float dtype if `bools_as_floats`.
    """

    static = ("structure", "packing")

    def __init__(self, state: Tree, bools_as_floats: bool = False) -> None:
        leaves, self.structure = jax.tree.flatten(state)
        bool_storage_dtype = np.dtype(np.int32)
        if bools_as_floats:
            bool_storage_dtype = tree.get_working_dtype([leaf for leaf in leaves if tree.is_float(leaf)])
        self.packing = _plan_packing(tuple(map(_get_scalar_dtype, leaves)), bool_storage_dtype)
        self.arrays = [leaves[index] for index in self.packing.array_indices]
        self.vectors = [_stack([leaves[index] for index in indices], dtype) for dtype, indices in self.packing.vectors]

    def unpack(self) -> Tree:
        """Returns the original pytree. Outside `jit`, its scalars are copied to the host, which launches no kernel."""
        unstack = jnp.unstack if tree.is_traced(self.vectors) else _unstack_on_host
        leaves = dict(zip(self.packing.array_indices, self.arrays, strict=True))
        for (_, indices), vector in zip(self.packing.vectors, self.vectors, strict=True):
            leaves.update(zip(indices, unstack(vector), strict=True))
        for index in self.packing.bool_indices:
            leaves[index] = leaves[index].astype(bool)
        return self.structure.unflatten([leaves[index] for index in range(len(leaves))])


def _stack(scalars: list[Tree], dtype: np.dtype) -> Array | np.ndarray:
    """Scalars from an eager `unpack` are stacked on the host, which needs no kernel."""
    if all(isinstance(scalar, np.ndarray | np.generic) for scalar in scalars):
        return np.array(scalars, dtype)
    return jnp.stack([jnp.asarray(scalar, dtype) for scalar in scalars])


def allocate_zeros(create: Callable[..., Tree], *arguments: Tree) -> Tree:
    """Returns zeros in the shapes of `create(*arguments)`. Outside `jit` they are NumPy's, which cost no kernel."""
    leaves, structure = jax.tree.flatten(arguments)
    if tree.is_traced(leaves):
        return tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(create, *arguments))
    shapes, output_structure = _infer_output_shapes(create, structure, tuple(map(jax.typeof, leaves)))
    return output_structure.unflatten([np.zeros(shape.shape, shape.dtype) for shape in shapes])


@functools.lru_cache(maxsize=MAX_CACHED_EXECUTABLES)
def _infer_output_shapes(
    create: Callable[..., Tree], structure: PyTreeDef, leaf_types: tuple[Tree, ...]
) -> tuple[list[jax.ShapeDtypeStruct], PyTreeDef]:
    return jax.tree.flatten(jax.eval_shape(create, *structure.unflatten(leaf_types)))


def _unstack_on_host(vector: Array) -> Iterator[np.ndarray]:
    return map(np.asarray, np.asarray(vector))


def materialize_scalars(scalars: Tree) -> Tree:
    """Makes XLA compute `scalars` once, in one kernel, instead of recomputing them in each consumer's fusion."""
    return lax.optimization_barrier(PackedTree(scalars, bools_as_floats=True)).unpack()
