"""Several sums over the same arrays in one variadic `lax.reduce`. This implements `tree.sum_terms_fused`.

On a CPU, XLA vectorises a variadic reduction across a few long rows, but not along one row. A long array is therefore
reshaped to a few rows, which are added elementwise, and the resulting row is summed in turn.
"""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd._backend.platform import is_cpu_backend

type Terms = tuple[Array, ...]

_MAX_ROW_COUNT = 8
_MIN_ROW_COUNT = 4
# Up to this size, a sequential sum takes no longer than a second kernel.
_MAX_SEQUENTIAL_SIZE = 128
# Up to this size, the CPU compiler unrolls a sum, and can then vectorise a batch of sums.
_MAX_UNROLLED_SIZE = 20
# Above this size `jnp.sum` finishes the reduction. It is faster along a long row, but takes several kernels per term.
_MAX_RECURSIVE_SIZE = 2**15


def is_single_cpu_device() -> bool:
    return is_cpu_backend() and jax.device_count() == 1


def sum_array_terms(function: Callable[..., Terms], arrays: tuple[Array, ...], batched: bool) -> Terms:
    """Returns the sum of each elementwise term in `function(*arrays)`. Arrays after the first may be scalars."""
    if jax.device_count() > 1:  # reshaping would move data between devices
        return tuple(jnp.sum(term) for term in function(*arrays))
    size = arrays[0].size

    def sum_selection(select: Callable[[Array], Array]) -> Terms:
        """Applies `select` to each flattened array, and sums the terms along axis 0."""
        first = select(arrays[0].reshape(-1))
        others = [select(array.reshape(-1)) if array.ndim else array for array in arrays[1:]]
        return _sum_rows(tuple(jnp.broadcast_to(term, first.shape) for term in function(first, *others)))

    max_direct_size = _MAX_UNROLLED_SIZE if batched else _MAX_SEQUENTIAL_SIZE
    if size <= max_direct_size or not is_single_cpu_device():
        return sum_selection(lambda flat: flat)

    divisors = [count for count in range(_MIN_ROW_COUNT, _MAX_ROW_COUNT + 1) if size % count == 0]
    row_count = max(divisors, default=_MAX_ROW_COUNT)
    reshaped_size = size - size % row_count
    column_sums = sum_selection(lambda flat: flat[:reshaped_size].reshape(row_count, -1))
    if reshaped_size <= _MAX_RECURSIVE_SIZE:
        sums = sum_array_terms(lambda *terms: terms, column_sums, batched)
    else:
        sums = tuple(jnp.sum(term) for term in column_sums)
    if reshaped_size < size:
        sums = _add_terms(sums, sum_selection(lambda flat: flat[reshaped_size:]))
    return sums


def _add_terms(first: Terms, second: Terms) -> Terms:
    return jax.tree.map(operator.add, first, second)


@jax.custom_jvp
def _sum_rows(terms: Terms) -> Terms:
    return lax.reduce(terms, tuple(np.zeros((), term.dtype) for term in terms), _add_terms, (0,))


@_sum_rows.defjvp
def _sum_rows_jvp(primals: tuple[Terms], tangents: tuple[Terms]) -> tuple[Terms, Terms]:
    return _sum_rows(*primals), tuple(jnp.sum(tangent, axis=0) for tangent in tangents[0])
