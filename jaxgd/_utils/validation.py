"""Validation of user arguments. Each check returns the value in canonical form, and names it `name` in errors."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._utils import input_conversion, tree
from jaxgd._utils.tree import Tree


def check_parameter(value: Any, name: str) -> Tree:
    """Returns a numeric parameter as a Python float or a pytree of float arrays.

    Integers become floats, so that a radius of 2 reuses the executable that was compiled for 2.5.
    """
    if isinstance(value, numbers.Real):
        return float(value)
    if value is None:
        raise TypeError(f"{name} must be a number or an array, not None.")
    if input_conversion.is_scipy_sparse(value):
        value = value.toarray()
    if isinstance(value, tuple) and all(isinstance(item, numbers.Number) for item in value):
        return tuple(check_parameter(item, name) for item in value)
    with jax.ensure_compile_time_eval():
        return tree.convert_to_floats(value, name)


def check_array(value: Any, name: str, ndim: int) -> jax.Array:
    """Returns `value` as one float array, which must have `ndim` axes."""
    with jax.ensure_compile_time_eval():
        array = tree.cast_to_working_dtype(jnp.asarray(check_parameter(value, name)))
    if array.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} axes, but has shape {array.shape}.")
    return array


def check_count(value: Any, name: str, minimum: int = 1) -> int:
    """Returns `value` as an int. It must be static, integer-valued and at least `minimum`."""
    if tree.is_traced(value):
        raise TypeError(f"{name} determines a shape or a length, so it cannot be traced.")
    number = np.asarray(value)
    is_finite_scalar = number.ndim == 0 and number.dtype.kind in "iuf" and np.isfinite(number)
    if not is_finite_scalar or number != int(number):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}.")
    return int(number)


def check_positive(value: Any, name: str, *, allow_zero: bool = False) -> float | jax.Array:
    """Returns `value` as a finite positive float. A traced scalar is returned without the range check."""
    value = check_parameter(value, name)
    if not isinstance(value, float | jax.Array) or jnp.ndim(value):
        raise ValueError(f"{name} must be a scalar, not {value!r}. Use jax.vmap to map over several values.")
    if tree.is_traced(value):
        return value
    value = float(value)
    if not (0 < value < np.inf or (allow_zero and value == 0)):
        relation = "at least" if allow_zero else "greater than"
        raise ValueError(f"{name} must be finite and {relation} 0, not {value}.")
    return value


def check_axes(axis: Any) -> tuple[int, ...]:
    """Returns an `axis` argument as a tuple of ints."""
    axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if not all(isinstance(item, numbers.Integral) for item in axes):
        raise TypeError(f"axis must be an integer or a tuple of integers, not {axis!r}.")
    return tuple(int(item) for item in axes)


def resolve_axes(axes: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns `axes` as distinct non-negative indices into `shape`."""
    if not all(-len(shape) <= axis < len(shape) for axis in axes):
        raise ValueError(f"axis {axes} is out of range for an array of shape {shape}.")
    resolved = tuple(axis % len(shape) for axis in axes)
    if len(set(resolved)) < len(resolved):
        raise ValueError(f"axis {axes} contains a repeated axis.")
    return resolved
