"""`jax.jit` with a least-recently-used cache, for functions that are recompiled for each objective."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxgd._backend import promotion
from jaxgd._backend.opaque_call import make_opaque
from jaxgd._utils import progress_bar

# A compiled solve holds several hundred memory maps, and Linux limits a process to 65,530.
MAX_CACHED_EXECUTABLES = 64


@functools.lru_cache(maxsize=MAX_CACHED_EXECUTABLES)
def _get_jitted_function(
    function: Callable[..., Any], static_argnums: tuple[int, ...], signature: Hashable
) -> Callable[..., Any]:
    # JAX keeps an executable for the lifetime of its function, so each `signature` gets a separate wrapper.
    @functools.wraps(function)
    def wrapper(*arguments: Any) -> Any:
        progress_bar.set_description("compiling")
        return make_opaque(functools.partial(function, *arguments))()

    return jax.jit(wrapper, static_argnums=static_argnums)


def jit(function: Callable[..., Any], static_argnums: tuple[int, ...] = ()) -> Callable[..., Any]:
    """Compiles a function of positional arguments. All such functions share one cache of `MAX_CACHED_EXECUTABLES`."""

    @functools.wraps(function)
    def call_jitted(*arguments: Any) -> Any:
        static_arguments = tuple(arguments[index] for index in static_argnums)
        traced_arguments = [argument for index, argument in enumerate(arguments) if index not in static_argnums]
        leaves, structure = jax.tree.flatten(traced_arguments)
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
        signature = (structure, shapes, static_arguments)
        with promotion.use_standard_rules():
            result = _get_jitted_function(function, static_argnums, signature)(*arguments)
        progress_bar.set_description("solving")
        return result

    return call_jitted
