"""Selects the fast path for linear models on sparse data, in which a row costs only its nonzeros.

Any other loss receives each row padded to the length of the longest. So does every loss on an accelerator, where a
loop over the nonzeros would synchronise with the host at each one.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import PyTreeDef

from jaxgd._backend import jit_cache
from jaxgd._backend.platform import is_cpu_backend
from jaxgd._backend.sparse_rows import SparseRowView, normalize_indices
from jaxgd._data.dataset import CompressedRows, Dataset, PaddedRows, count_bytes
from jaxgd._jaxpr.sparse_linear_model import SparseLinearModel, decompose_loss
from jaxgd._problem.objective import Objective
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree


def find_linear_model(objective: Objective, dataset: Dataset, takes_key: bool) -> SparseLinearModel | None:
    """Returns the decomposition of `objective(x, example, key)`, or None if the fast path does not apply."""
    is_in_cpu_memory = is_cpu_backend() and dataset.shard_count == 1 and not dataset.is_memory_mapped
    if not (is_in_cpu_memory and _list_sparse_columns(dataset.columns)):
        return None
    x = objective.function.abstract_first_argument
    key = jax.eval_shape(jax.random.key, 0) if takes_key else None
    leaves, structure = jax.tree.flatten((x, objective, dataset.get_example_shapes(), key))
    shapes = tuple(leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf) for leaf in leaves)
    return _find_model_cached(structure, shapes)


@functools.lru_cache(maxsize=jit_cache.MAX_CACHED_EXECUTABLES)
def _find_model_cached(structure: PyTreeDef, shapes: tuple[Any, ...]) -> SparseLinearModel | None:
    def evaluate_loss(*leaves: Array) -> tuple[Array, Tree]:
        x, objective, example, key = structure.unflatten(leaves)
        return objective.evaluate_with_aux(x, example, key)

    _, _, example_positions, _ = structure.unflatten(range(len(shapes)))
    candidate_rows = {
        index: (row.values, row.indices)
        for index, row in enumerate(_list_sparse_columns(example_positions))
        if len(row.row_shape) == 1
    }
    return decompose_loss(evaluate_loss, shapes, candidate_rows)


def make_row_view(model: SparseLinearModel, dataset: Dataset) -> SparseRowView:
    """Returns a CSR view of the matrix whose rows `model` multiplies."""
    matrix = _list_sparse_columns(dataset.columns)[model.row_index]
    if isinstance(matrix, CompressedRows):
        return SparseRowView(matrix.values, matrix.columns, matrix.row_starts[:-1], matrix.row_starts[1:])
    (column_count,) = matrix.row_shape
    entries_per_row = matrix.values.shape[1]
    columns = normalize_indices(matrix.indices.ravel(), column_count)
    row_starts = jnp.arange(dataset.rows_per_shard) * entries_per_row
    values = jnp.where(columns < column_count, matrix.values.ravel(), 0)
    return SparseRowView(values, columns, row_starts, row_starts + entries_per_row)


def count_padded_row_bytes(model: SparseLinearModel, dataset: Dataset) -> int:
    return count_bytes(_list_sparse_columns(dataset.get_example_shapes())[model.row_index])


def _list_sparse_columns(columns: Tree) -> list[Any]:
    def is_sparse(node: Tree) -> bool:
        return isinstance(node, CompressedRows | PaddedRows)

    return [node for node in tree.leaves(columns, is_sparse) if is_sparse(node)]
