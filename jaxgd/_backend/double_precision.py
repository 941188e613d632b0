"""Computation in float64 inside a program that has not enabled it, without a change to JAX's global configuration.

No float64 array may leave such a computation, because a transformation of the caller would truncate it. Arrays that
must stay exact cross the boundary as their bits.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core as core
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import batching, mlir

from jaxgd._backend.precision import with_library_config
from jaxgd._utils.tree import Tree

_PLATFORMS_WITH_FLOAT64 = ("cpu", "gpu")


def has_float64() -> bool:
    return jax.default_backend() in _PLATFORMS_WITH_FLOAT64


def call_with_float64(function: Callable[..., Tree], *arguments: Tree) -> Tree:
    """Returns `function(*arguments)`, traced with float64 enabled. It has no derivative, and closes over no array."""
    leaves, structure = jax.tree.flatten(arguments)
    leaves = [jnp.asarray(leaf, jnp.result_type(leaf)) for leaf in leaves]  # a Python scalar would become 64 bits wide

    @jax.jit  # so that JAX caches what its transformations make of it
    @with_library_config
    def call_flat(*leaves: Array) -> Tree:
        return function(*structure.unflatten(leaves))

    with jax.enable_x64(True):
        closed_jaxpr, abstract_outputs = jax.make_jaxpr(call_flat, return_shape=True)(*leaves)
    # The jaxpr keeps its constants, since some are float64.
    outputs = FLOAT64_CALL_PRIMITIVE.bind(*leaves, jaxpr=closed_jaxpr)
    return jax.tree.structure(abstract_outputs).unflatten(outputs)


# JAX batches and lowers a jaxpr after the block in which it was traced has ended, so each rule enters one again.
FLOAT64_CALL_PRIMITIVE = core.Primitive("jaxgd_float64_call")
FLOAT64_CALL_PRIMITIVE.multiple_results = True


def _evaluate_jaxpr(*inputs: Array, jaxpr: core.Jaxpr) -> list[Array]:
    with jax.enable_x64(True):
        return core.jaxpr_as_fun(jaxpr)(*inputs)


def _lower(context: Any, *inputs: Any, jaxpr: core.Jaxpr) -> Any:
    # Only rules that trace again, such as a sparse product's, need the block. A lowering for several platforms cannot
    # enter it, because its platform index would change width.
    with contextlib.nullcontext() if context.dim_var_values else jax.enable_x64(True):
        return mlir.lower_fun(_evaluate_jaxpr, multiple_results=True)(context, *inputs, jaxpr=jaxpr)


def _batch(_: Any, inputs: Sequence[Array], axes: Sequence[int | None], *, jaxpr: core.Jaxpr) -> tuple[Tree, list[Any]]:
    if all(axis is None for axis in axes):
        return FLOAT64_CALL_PRIMITIVE.bind(*inputs, jaxpr=jaxpr), [None] * len(jaxpr.out_avals)
    outputs = call_with_float64(jax.vmap(functools.partial(_evaluate_jaxpr, jaxpr=jaxpr), tuple(axes)), *inputs)
    return outputs, [0] * len(outputs)


FLOAT64_CALL_PRIMITIVE.is_high = lambda *_, **__: False  # type: ignore[method-assign]  # `_lower` expands hijax calls
FLOAT64_CALL_PRIMITIVE.def_impl(_evaluate_jaxpr)
FLOAT64_CALL_PRIMITIVE.def_effectful_abstract_eval(lambda *_, jaxpr: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(FLOAT64_CALL_PRIMITIVE, _lower)
batching.fancy_primitive_batchers[FLOAT64_CALL_PRIMITIVE] = _batch


def encode_float64(array: Array) -> Array:
    """Returns the bits of `array` as float64: uint32, with a trailing axis of length 2."""
    return lax.bitcast_convert_type(array.astype(jnp.float64), jnp.uint32)


def decode_float64(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float64)
