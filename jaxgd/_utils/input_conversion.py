"""Conversion of NumPy, pandas and SciPy inputs. It raises an error where JAX would silently change a value.

pandas and SciPy objects are recognised by their attributes, so neither library is imported.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_NUMERIC_KINDS = "biuf"  # the values of `dtype.kind` for Booleans, integers and floats


def map_named_leaves(
    convert: Callable[[Any, str], Any], values: Any, name: str, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """Maps `convert(leaf, leaf_name)` over a pytree, where `leaf_name` is `name` followed by the leaf's key path."""
    return jax.tree.map_with_path(
        lambda path, leaf: convert(leaf, name + jax.tree_util.keystr(path)), values, is_leaf=is_leaf
    )


def wrap_args(args: Any) -> tuple[Any, ...]:
    """Returns `args` as a tuple. Any other value is a single argument, as in SciPy."""
    return args if isinstance(args, tuple) else (args,)


def is_scipy_sparse(value: Any) -> bool:
    return hasattr(value, "tocoo")


def _is_zero_filled_sparse_frame(value: Any) -> bool:
    is_sparse_frame = hasattr(type(value), "columns") and hasattr(value, "sparse")
    return is_sparse_frame and not any(dtype.fill_value for dtype in value.dtypes)


def convert_dense(value: Any, name: str) -> Any:
    """Converts a DataFrame, Series, masked array or `np.matrix` to an ndarray. Returns any other value unchanged."""
    if isinstance(value, np.ma.MaskedArray):
        if np.ma.is_masked(value):
            raise ValueError(f"{name} has masked entries, and JAX ignores the mask. Fill them (.filled), or drop them.")
        return np.asarray(value)
    if isinstance(value, np.matrix):
        return np.asarray(value)
    if not hasattr(type(value), "to_numpy"):
        return value
    if _has_mixed_columns(value):
        for index, dtype in enumerate(value.dtypes):
            if not (isinstance(dtype, np.dtype) and dtype.kind in _NUMERIC_KINDS):
                column = value.iloc[:, index]
                _check_numeric(column.to_numpy(), name, has_missing_values=column.hasnans)
        return value.to_numpy(dtype=float)
    array = np.asarray(value.to_numpy())
    if array.dtype != object:
        return array
    _check_numeric(array, name)
    return array.astype(float)


def _has_mixed_columns(value: Any) -> bool:
    """Returns whether `value` is a pandas frame whose `to_numpy()` would box each entry as a Python object."""
    is_pandas_frame = hasattr(type(value), "columns") and hasattr(type(value), "iloc")
    return is_pandas_frame and value.iloc[:0].to_numpy().dtype == object


def _check_numeric(array: np.ndarray, name: str, *, has_missing_values: bool = False) -> None:
    """Rejects text and missing values, which a conversion to float could silently parse or replace by NaN."""
    if array.dtype == object:
        entry_types = set(map(type, array.flat))
        is_numeric = all(issubclass(entry_type, int | float | np.number | np.bool_) for entry_type in entry_types)
    else:
        is_numeric = array.dtype.kind in _NUMERIC_KINDS
    if has_missing_values or not is_numeric:
        raise TypeError(
            f"{name} contains text or missing values. Select its numeric columns, and fill or drop missing values."
        )


def convert_data(value: Any, name: str) -> Any:
    """Converts one data leaf, and checks that JAX can represent its values.

    A sparse matrix is returned in canonical CSR format: indices sorted and duplicates summed.
    """
    if _is_zero_filled_sparse_frame(value):
        value = value.sparse.to_coo()
    if is_scipy_sparse(value):
        value = value.tocsr()  # SciPy sorts CSR much faster than COO
        if not value.has_canonical_format:
            value = value.copy()
            value.sum_duplicates()
        convert_data(value.data, name)
        return value
    value = convert_dense(value, name)
    if isinstance(value, np.ndarray | np.generic):
        _check_representable(value, name)
    return value


def _check_representable(array: Any, name: str) -> None:
    """Rejects NumPy dates and durations, and integers that overflow the dtype to which JAX converts them."""
    if array.dtype.kind in "Mm":
        raise TypeError(
            f"{name} contains dates or durations ({array.dtype}). Convert them to floats, such as days since the first."
        )
    if array.dtype.kind not in "iu" or not array.size:
        return
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
    if limits.dtype != array.dtype and not limits.min <= int(array.min()) <= int(array.max()) <= limits.max:
        raise ValueError(
            f"{name} contains integers beyond {limits.dtype}, which would overflow in JAX. Convert it to floats, "
            "or set jax_enable_x64."
        )


def convert_argument(value: Any, name: str) -> Any:
    """Converts data that is passed to a user's function, as `convert_data` does. A sparse matrix becomes a BCOO."""
    value = convert_data(value, name)
    return _convert_to_bcoo(value) if is_scipy_sparse(value) else value


def _convert_to_bcoo(matrix: Any) -> Any:
    """Converts a SciPy sparse matrix, which must be in canonical format."""
    from jax.experimental.sparse import BCOO  # deferred, because it imports SciPy

    matrix = matrix.tocoo(copy=False)
    indices = np.stack([matrix.row, matrix.col][-matrix.ndim :], -1).astype(np.int32, copy=False)
    return BCOO((matrix.data, indices), shape=matrix.shape, indices_sorted=True, unique_indices=True)
