"""Pytrees as vectors: dtype conversion, reshaping, arithmetic and norms."""

import functools
import itertools
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike, DTypeLike

from jaxgd._backend.precision import with_library_config
from jaxgd._utils import fused_sum, input_conversion

Tree = Any

map = jax.tree.map
leaves = jax.tree.leaves

_MIN_SIZE_FOR_NORM_BRANCH = 4096  # below this size, a `lax.cond` costs more than the scaled sums that it skips


# Dtypes and conversion


def is_float(leaf: Any) -> bool:
    """Returns whether `leaf` is real or complex floating point. It accepts PRNG keys, which have no NumPy dtype."""
    return jnp.issubdtype(leaf.dtype if hasattr(leaf, "dtype") else np.result_type(leaf), jnp.inexact)


def is_complex(x: Tree) -> bool:
    return any(is_float(leaf) and jnp.iscomplexobj(leaf) for leaf in leaves(x))


def is_traced(x: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves(x))


def _is_key_dtype(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def unwrap_keys(x: Tree) -> Tree:
    """Replaces each PRNG key by its key data, which can be stored, summed and compared like any other array."""
    return map(lambda leaf: jax.random.key_data(leaf) if _is_key_dtype(getattr(leaf, "dtype", float)) else leaf, x)


def cast_leaf(leaf: Array, dtype: DTypeLike) -> Array:
    """Casts `leaf` to `dtype`. For a PRNG key dtype, this reverses `unwrap_keys`."""
    if leaf.dtype == dtype:
        return leaf
    return jax.random.wrap_key_data(leaf, dtype=dtype) if _is_key_dtype(dtype) else jnp.asarray(leaf, dtype)


def _is_number_list(node: Any) -> bool:
    if not isinstance(node, list) or not node:
        return False
    return all(isinstance(item, numbers.Number) or _is_number_list(item) for item in node)


def convert_lists_to_arrays(x: Tree) -> Tree:
    """Converts each list of numbers in `x`, which may be nested, to one NumPy array."""

    def convert_list(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        row_shapes = {np.shape(convert_list(item)) for item in node}
        if len(row_shapes) > 1:
            raise ValueError(
                f"A list of numbers has rows of different lengths (shapes {sorted(row_shapes)}). Use a tuple of arrays."
            )
        return np.asarray(node)

    return map(convert_list, x, is_leaf=_is_number_list)


def convert_to_floats(x: Tree, name: str = "x") -> Tree:
    """Converts every leaf to a floating-point JAX array. Float leaves keep their dtype."""

    def convert_leaf(leaf: Any) -> Array:
        if not isinstance(leaf, jax.Array):
            host_array = np.asarray(input_conversion.convert_dense(leaf, name))
            if host_array.dtype.kind in "OUSMm":
                raise TypeError(f"{name} must hold numbers, but holds a {type(leaf).__name__}.")
            if host_array.dtype.kind in "biu":  # cast on the host, or a 64-bit integer would overflow 32 bits
                host_array = host_array.astype(float)
            leaf = jnp.asarray(host_array)
        return leaf if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf.astype(float)

    return convert_leaf(x) if isinstance(x, jax.Array) else map(convert_leaf, convert_lists_to_arrays(x))


def get_working_dtype(x: Tree) -> np.dtype:
    """Returns the real dtype of computations on `x`: the precision of its widest leaf, and at least float32."""
    has_64_bit_leaf = any(jnp.finfo(leaf.dtype).bits > 32 for leaf in leaves(x))
    return np.dtype(np.float64 if has_64_bit_leaf else np.float32)


def get_eps(x: Tree) -> float:
    """Returns the machine epsilon of the working dtype of `x`."""
    return float(np.finfo(get_working_dtype(x)).eps)


def cast_floats(x: Tree, dtype: np.dtype) -> Tree:
    """Casts the float leaves to the precision of `dtype`. Complex leaves stay complex; non-floats are unchanged."""

    def cast_if_float(leaf: Any) -> Any:
        if not is_float(leaf):
            return leaf
        return jnp.asarray(leaf, np.result_type(dtype, np.complex64) if jnp.iscomplexobj(leaf) else dtype)

    return map(cast_if_float, x)


def cast_to_working_dtype(x: Tree) -> Tree:
    return cast_floats(x, get_working_dtype(x))


def cast_like(x: Tree, template: Tree) -> Tree:
    return map(lambda leaf, template_leaf: leaf.astype(template_leaf.dtype), x, template)


# Structure and shapes


def size(x: Tree) -> int:
    return sum(math.prod(leaf.shape) for leaf in leaves(x))


def make_one_level_predicate() -> Callable[[Any], bool]:
    """Returns an `is_leaf` predicate that expands only the root. It is stateful, and valid for one traversal."""
    root_result = iter([False])
    return lambda _: next(root_result, True)


def flatten_one_level(x: Tree) -> tuple[list[Tree], PyTreeDef]:
    """Returns the direct children of `x`, and the treedef that reassembles them."""
    return jax.tree.flatten(x, is_leaf=make_one_level_predicate())


def broadcast_parameter(parameter: Tree, x: Tree, name: str, *, keep_scalars: bool = False) -> Tree:
    """Broadcasts `parameter`, a pytree prefix of `x`, to the structure and shapes of `x`.

    A broadcast array that enters a loop is materialised in memory. `keep_scalars` avoids that for scalars.
    """

    def broadcast_to_leaf(value: ArrayLike, leaf: Array) -> Array:
        shape = jnp.shape(value)
        trailing_lengths = zip(shape[::-1], leaf.shape[::-1], strict=False)
        if len(shape) > leaf.ndim or any(length not in (1, target) for length, target in trailing_lengths):
            raise ValueError(f"{name} has shape {shape}, which does not broadcast to x's shape {leaf.shape}.")
        return jnp.broadcast_to(value, () if keep_scalars and not shape else leaf.shape)

    if isinstance(x, jax.Array) and isinstance(parameter, tuple | list):
        parameter = jnp.asarray(parameter)
    # If x is a sequence of scalars, a vector of the same length supplies one entry to each.
    matches_scalar_sequence = isinstance(x, tuple | list) and jnp.shape(leaves(parameter)[0]) == (size(x),) == (len(x),)
    if matches_scalar_sequence and isinstance(parameter, jax.Array):
        parameter = unravel(parameter, x)
    structure = jax.tree.structure(parameter)
    try:
        subtrees = structure.flatten_up_to(x)
    except ValueError:
        raise ValueError(f"{name} has structure {structure}, but x has {jax.tree.structure(x)}.") from None
    pairs = zip(leaves(parameter), subtrees, strict=True)
    return structure.unflatten([map(functools.partial(broadcast_to_leaf, value), subtree) for value, subtree in pairs])


def ravel(x: Tree) -> Array:
    """Concatenates the flattened leaves of `x` into one vector."""
    # XLA can abort on a slice of a concatenation that has empty operands.
    nonempty_leaves = [leaf for leaf in leaves(x) if leaf.size]
    vectors = [leaf.reshape(-1) for leaf in nonempty_leaves or leaves(x)[:1]]
    return vectors[0] if len(vectors) == 1 else jnp.concatenate(vectors)


def unravel(flat: Array, template: Tree) -> Tree:
    """Splits `flat` into a pytree with the structure and shapes of `template`. This inverts `ravel`."""
    template_leaves, structure = jax.tree.flatten(template)
    # XLA compiles a kernel for each slice, but simplifies an unstack that is followed by a stack.
    # Consecutive leaves of equal shape are therefore sliced as one block, and then unstacked.
    runs = [(len(list(run)), shape) for shape, run in itertools.groupby(leaf.shape for leaf in template_leaves)]
    blocks = lax.split(flat, [count * math.prod(shape) for count, shape in runs]) if len(runs) > 1 else [flat]
    parts: list[Array] = []
    for block, (count, shape) in zip(blocks, runs, strict=True):
        parts += jnp.unstack(block.reshape(count, *shape)) if count > 1 else [block.reshape(shape)]
    return structure.unflatten(parts)


# Elementwise arithmetic


def add(x: Tree, y: Tree, factor: ArrayLike | None = None) -> Tree:
    """Returns x + y, or x + factor·y."""
    return map(lambda a, b: a + (b if factor is None else factor * b), x, y)


def add_compensated(total: Tree, error: Tree, term: Tree) -> tuple[Tree, Tree]:
    """Returns total + term, and the rounding error to pass to the next call (Kahan summation).

    In float32, an uncompensated sum of 10⁷ terms has no correct digit.
    """
    corrected_term = subtract(term, error)
    new_total = add(total, corrected_term)
    return new_total, subtract(subtract(new_total, total), corrected_term)


def subtract(x: Tree, y: Tree) -> Tree:
    return map(operator.sub, x, y)


def scale(x: Tree, factor: ArrayLike) -> Tree:
    return map(lambda leaf: leaf * factor, x)


def where(condition: ArrayLike, x: Tree, y: Tree) -> Tree:
    return map(lambda a, b: jnp.where(condition, a, b), x, y)


def fill_nan_unless(condition: ArrayLike, x: Tree) -> Tree:
    """Returns `x` bit for bit if `condition` holds, and NaN otherwise.

    It multiplies instead of selecting, so that derivatives become NaN too.
    """
    return map(lambda leaf: leaf * jnp.where(condition, 1.0, jnp.nan).astype(leaf.dtype), x)


def floor_to_power_of_two(value: Array) -> Array:
    """Returns the largest power of two that is at most `value`; 0 and inf are unchanged. Scaling by it is exact."""
    is_positive_finite = (value > 0) & (value < jnp.inf)
    return jnp.where(is_positive_finite, jnp.ldexp(jnp.ones_like(value), jnp.frexp(value)[1] - 1), value)


# Reductions


def sum_terms(function: Callable[..., Array], *trees: Tree) -> Array:
    """Applies the elementwise `function` to corresponding leaves, and sums over all entries."""
    return functools.reduce(operator.add, [jnp.sum(terms) for terms in leaves(map(function, *trees))])


def sum_terms_fused(
    function: Callable[..., tuple[Array, ...]], *trees: Tree, batched: bool = False
) -> tuple[Array, ...]:
    """Sums each of several elementwise terms over all entries, in one pass. Later trees may have scalar leaves.

    Set `batched` if `vmap` runs many such sums at once: a second kernel is then worthwhile at a smaller size.
    """
    corresponding_leaves = zip(*[leaves(tree) for tree in trees], strict=True)
    sums_by_leaf = [fused_sum.sum_array_terms(function, arrays, batched) for arrays in corresponding_leaves]
    return tuple(functools.reduce(operator.add, sums) for sums in zip(*sums_by_leaf, strict=True))


def find_max(x: Tree) -> Array:
    return functools.reduce(jnp.maximum, [jnp.max(leaf, initial=-jnp.inf) for leaf in leaves(x)])


def all_finite(x: Tree) -> Array:
    return functools.reduce(operator.and_, [jnp.all(jnp.isfinite(leaf)) for leaf in leaves(x)])


def compute_dot_terms(a: Array, b: Array) -> Array:
    """Returns Re(conj(a)·b), the elementwise terms of the real inner product."""
    return jnp.real(jnp.conj(a) * b)


def dot(x: Tree, y: Tree) -> Array:
    return sum_terms(compute_dot_terms, x, y)


@jax.custom_jvp
def compute_scaled_norm(x: Tree) -> tuple[Array, Array]:
    """Returns a power of two c and ‖c·x‖₂, with c chosen so that the sum of squares cannot overflow or underflow."""
    dtype = get_working_dtype(x)
    threshold = 2.0 ** (np.finfo(dtype).maxexp * 11 // 16)

    def square_at_three_scales(leaf: Array) -> tuple[Array, ...]:
        def square_scaled(factor: float) -> Array:
            # The otherwise redundant minimum stops XLA from rewriting (c·x)² as c²·x².
            magnitude = jnp.minimum(abs(leaf) * factor, np.finfo(dtype).max)
            return magnitude * magnitude

        return compute_dot_terms(leaf, leaf), square_scaled(1 / threshold), square_scaled(threshold)

    def compute_with_scaling() -> tuple[Array, Array]:
        unscaled, scaled_down, scaled_up = sum_terms_fused(square_at_three_scales, x)
        is_large = unscaled > threshold
        is_small = unscaled < 1 / threshold
        factor = jnp.where(is_large, 1 / threshold, jnp.where(is_small, threshold, 1.0)).astype(dtype)
        return factor, jnp.sqrt(jnp.where(is_large, scaled_down, jnp.where(is_small, scaled_up, unscaled)))

    if size(x) < _MIN_SIZE_FOR_NORM_BRANCH or not fused_sum.is_single_cpu_device():
        return compute_with_scaling()
    squared_norm = dot(x, x)
    is_in_range = (1 / threshold <= squared_norm) & (squared_norm <= threshold)
    return lax.cond(is_in_range, lambda: (jnp.ones_like(squared_norm), jnp.sqrt(squared_norm)), compute_with_scaling)


def _normalize_scaled(x: Tree, factor: Array, scaled_norm: Array) -> Tree:
    return scale(scale(x, factor), 1 / jnp.where(scaled_norm > 0, scaled_norm, 1))


@compute_scaled_norm.defjvp
@with_library_config
def _compute_scaled_norm_jvp(primals: Tree, tangents: Tree) -> Tree:
    factor, scaled_norm = compute_scaled_norm(*primals)
    direction = _normalize_scaled(primals[0], factor, scaled_norm)
    return (factor, scaled_norm), (jnp.zeros_like(factor), dot(direction, tangents[0]) * factor)


def norm(x: Tree) -> Array:
    """Returns the l2 norm, without intermediate overflow or underflow. Its derivative at the origin is 0."""
    factor, scaled_norm = compute_scaled_norm(x)
    return scaled_norm / factor


def normalize(x: Tree) -> Tree:
    """Returns x / ‖x‖, or 0 at the origin."""
    factor, scaled_norm = compute_scaled_norm(x)
    return _normalize_scaled(x, factor, scaled_norm)
