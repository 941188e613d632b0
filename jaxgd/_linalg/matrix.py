"""An explicit dense or sparse matrix A, with the products Ax and Aᵀy and the norms of its rows and columns."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgd._backend.platform import is_cpu_backend
from jaxgd._backend.precision import with_library_config
from jaxgd._backend.sparse_rows import normalize_indices
from jaxgd._linalg.randomized import compute_geometric_mean
from jaxgd._utils import tree
from jaxgd._utils.node import Node

_MAX_SEGMENT_WIDTH = 8  # each entry of a segment is a separate term to compile
_SCATTER_COST = 3  # of adding one segment to its row on a CPU, in multiplied entries
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class _SegmentedRows(Node):
    """The rows of a sparse matrix, split into zero-padded segments of equal width.

    Summing within each segment before the scatter to rows halves the time of a product.

    Attributes:
        values: `values[k][s]` is entry k of segment s.
        columns: The column index of each of those.
        segment_rows: The row index of each segment, or None if each row is exactly one segment.
    """

    static = ("row_count",)

    def __init__(self, values: Array, rows: Array, columns: Array, shape: tuple[int, int]) -> None:
        self.row_count = shape[0]
        if tree.is_traced((values, rows, columns)):
            # The row lengths are unknown, so each entry is a segment. Indices out of bounds are BCOO's padding.
            in_bounds = (rows < shape[0]) & (columns < shape[1])
            values, columns, rows = (jnp.where(in_bounds, array, 0)[None] for array in (values, columns, rows))
            segments = (values, columns, rows[0])
        else:
            segments = _build_segments(values, rows, columns, shape)
        self.values, self.columns, self.segment_rows = segments

    def reduce_rows(self, x: Array, function: Callable[[Array], Array], *, use_max: bool = False) -> Array:
        """Returns Σⱼ function(Aᵢⱼxⱼ) for each row i, or with `use_max` the maximum over j."""
        x = _materialize_on_cpu(x)
        terms = [
            function(values * x.at[columns].get(**_IN_BOUNDS))
            for values, columns in zip(self.values, self.columns, strict=True)
        ]
        per_segment = jnp.max(jnp.stack(terms), 0) if use_max else sum(terms[1:], terms[0])
        if self.segment_rows is None:
            return _materialize_on_cpu(per_segment)
        rows = jnp.zeros(self.row_count, x.dtype).at[self.segment_rows]
        scatter = rows.max if use_max else rows.add
        return scatter(per_segment, **_IN_BOUNDS)

    def multiply(self, x: Array) -> Array:
        return self.reduce_rows(x, lambda term: term)


def _materialize_on_cpu(x: Array) -> Array:
    """Returns `x`, written to memory so that XLA does not recompute an entry each time it is gathered.

    On a CPU only a scatter prevents that fusion.
    """
    if not is_cpu_backend():
        return x
    return x.at[np.zeros(2, np.int32)].add(np.zeros(2, x.dtype))


def _build_segments(
    values: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> tuple[list[Array], list[Array], Array | None]:
    """Converts COO arrays to the attributes of `_SegmentedRows`, at the segment width of least estimated cost."""
    order = np.flatnonzero((rows < shape[0]) & (columns < shape[1]))
    order = order[np.argsort(rows[order], kind="stable")]
    values, rows, columns = (array[order] for array in (values, rows, columns))
    row_lengths = np.bincount(rows, minlength=shape[0])

    def count_segments(width: int) -> np.ndarray:
        return np.maximum(-(-row_lengths // width), 1)

    def estimate_cost(width: int) -> int:
        needs_scatter = row_lengths.max(initial=0) > width
        return count_segments(width).sum() * (width + _SCATTER_COST * needs_scatter)

    width = min(range(1, _MAX_SEGMENT_WIDTH + 1), key=estimate_cost)
    segment_counts = count_segments(width)
    total_segments = segment_counts.sum()
    first_segments = np.cumsum(segment_counts) - segment_counts
    row_starts = np.cumsum(row_lengths) - row_lengths
    padded_indices = first_segments[rows] * width + np.arange(len(rows)) - row_starts[rows]

    def pad_and_split(array: np.ndarray, dtype: Any) -> list[np.ndarray]:
        padded = np.zeros(total_segments * width, dtype)
        padded[padded_indices] = array
        return list(padded.reshape(-1, width).T.copy())

    segment_rows = None
    if total_segments > shape[0]:
        segment_rows = np.repeat(np.arange(shape[0], dtype=np.int32), segment_counts)
    with jax.ensure_compile_time_eval():
        return jax.device_put((pad_and_split(values, values.dtype), pad_and_split(columns, np.int32), segment_rows))


class Matrix(Node):
    """The function x ↦ Ax for a dense or BCOO matrix A. A sparse A is stored twice, by columns and by rows."""

    dense: Array | None
    sparse: list[_SegmentedRows] | None  # for Aᵀ and for A, so the index is the axis of A that is reduced
    is_known_smooth = True
    has_forward_mode = True

    def __init__(self, source: Any, dtype: np.dtype) -> None:
        with jax.ensure_compile_time_eval():
            if hasattr(source, "indices"):
                self.dense = None
                self.sparse = _segment_both_axes(source, dtype)
            else:
                self.dense = source.astype(dtype)
                self.sparse = None

    @property
    def cost(self) -> int:
        """The number of entries that one product reads."""
        return tree.size(self.dense if self.sparse is None else self.sparse[1].values)

    @with_library_config
    def __call__(self, x: Array) -> Array:
        return self.dense @ x if self.sparse is None else self.sparse[1].multiply(x)

    @with_library_config
    def compute_vjp(self, y: Array) -> Array:
        return y @ self.dense if self.sparse is None else self.sparse[0].multiply(y)

    def compute_norms(self, scaling: Array, axis: int, order: float) -> Array:
        """Returns the row norms of A·diag(scaling) if `axis` is 1, or the column norms of diag(scaling)·A if 0.

        `order` 0 stands for the geometric mean of the nonzero magnitudes, which is 0 if there is none.
        """
        if self.sparse is None and order == 0:
            return compute_geometric_mean(abs(self.dense * jnp.expand_dims(scaling, 1 - axis)), axis)
        if self.sparse is None:
            return jnp.linalg.norm(self.dense * jnp.expand_dims(scaling, 1 - axis), order, axis)
        if order == 0:
            log_sums = self.sparse[axis].reduce_rows(scaling, lambda term: jnp.log(jnp.where(term == 0, 1, abs(term))))
            counts = self.sparse[axis].reduce_rows(scaling, lambda term: (term != 0).astype(term.dtype))
            return jnp.where(counts > 0, jnp.exp(log_sums / counts), 0)
        if order == np.inf:
            return self.sparse[axis].reduce_rows(scaling, abs, use_max=True)
        return self.sparse[axis].reduce_rows(scaling, lambda term: abs(term) ** order) ** (1 / order)


def _segment_both_axes(bcoo: Any, dtype: np.dtype) -> list[_SegmentedRows]:
    """Returns the segmented rows of the transpose of `bcoo`, and of `bcoo` itself."""
    if bcoo.n_batch or bcoo.n_dense:
        bcoo = bcoo.update_layout(n_batch=0, n_dense=0)
    values = bcoo.data
    indices = bcoo.indices
    if not tree.is_traced(bcoo):
        values = np.asarray(values)
        indices = np.asarray(indices)
    coordinates = list(map(normalize_indices, indices.T, bcoo.shape))
    orientations = [(coordinates[::stride], bcoo.shape[::stride]) for stride in (-1, 1)]
    return [_SegmentedRows(values.astype(dtype), rows, columns, shape) for (rows, columns), shape in orientations]
