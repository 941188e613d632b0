"""First derivatives of a function between vectors, in whichever modes of differentiation it supports.

A `while_loop` has no reverse mode, and a `custom_vjp` has no forward mode. The pullback of a `custom_vjp` is linear,
however, and its transpose is a forward mode if JAX can form it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import PyTreeDef

from jaxgd._backend import jit_cache
from jaxgd._backend.opaque_call import make_opaque
from jaxgd._backend.precision import with_library_config
from jaxgd._jaxpr.custom_derivatives import LinearMap, extract_perturbed
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree

# What JAX raises for a missing derivative depends on the primitive.
_MISSING_DERIVATIVE_ERRORS = (TypeError, ValueError, RuntimeError, AssertionError)
_MAX_BATCH_READS = 2**25  # in the products that are computed at once, which bounds their intermediate arrays


class DerivativeModes(NamedTuple):
    has_forward_mode: bool  # JAX's own
    has_jvp: bool  # by forward mode, or by transposing the pullback
    has_vjp: bool


class JacobianOperator(NamedTuple):
    """The products with a Jacobian J. One that the function does not support raises when it is called."""

    jvp: LinearMap
    vjp: LinearMap


def linearize(function: Callable[[Array], Array], x: Array, has_forward_mode: bool) -> tuple[Array, JacobianOperator]:
    """Evaluates `function` once, and returns its output and its Jacobian at `x`."""
    if has_forward_mode:
        output, jvp = jax.linearize(function, x)
        return output, JacobianOperator(jvp=jvp, vjp=lambda u: jax.linear_transpose(jvp, x)(u)[0])
    output, pullback = jax.vjp(function, x)
    return output, JacobianOperator(
        jvp=lambda v: jax.linear_transpose(pullback, output)((v,))[0], vjp=lambda u: pullback(u)[0]
    )


def detect_modes(function: Tree, x: jax.ShapeDtypeStruct, has_forward_mode: bool) -> DerivativeModes:
    """Traces both products of `function`, a callable pytree."""
    leaves, structure = jax.tree.flatten(function)
    return _detect_modes_from_types(structure, tuple(map(jax.typeof, leaves)), x, has_forward_mode)


@functools.lru_cache(maxsize=jit_cache.MAX_CACHED_EXECUTABLES)
def _detect_modes_from_types(
    structure: PyTreeDef, leaf_types: tuple[Tree, ...], x: jax.ShapeDtypeStruct, has_forward_mode: bool
) -> DerivativeModes:
    def apply_other_mode(x: Array, leaves: Tree) -> Array:
        output, jacobian = linearize(structure.unflatten(leaves), x, has_forward_mode)
        return jacobian.vjp(output) if has_forward_mode else jacobian.jvp(x)

    try:
        jax.make_jaxpr(apply_other_mode)(x, leaf_types)
    except _MISSING_DERIVATIVE_ERRORS:
        return DerivativeModes(has_forward_mode, has_jvp=has_forward_mode, has_vjp=not has_forward_mode)
    return DerivativeModes(has_forward_mode, has_jvp=True, has_vjp=True)


def apply_to_basis(product: LinearMap, like: Array, cost: int) -> Array:
    """Returns the image of each unit vector shaped `like`, in rows. `cost` counts the numbers that a product reads."""

    def apply_to_unit_vector(index: Array) -> Array:
        return product((jnp.arange(like.size) == index).astype(like.dtype))

    batch_size = max(_MAX_BATCH_READS // max(cost, 1), 1)
    if like.size <= batch_size:
        return jax.vmap(apply_to_unit_vector)(jnp.arange(like.size))
    return lax.map(apply_to_unit_vector, jnp.arange(like.size), batch_size=batch_size)


def add_reverse_mode(function: Callable[..., Array]) -> Callable[..., Array]:
    """Makes a function of pytrees that has only forward mode differentiable in both modes, to any order.

    Its derivative is a product with the explicit Jacobian, which costs one tangent for each perturbed input entry.
    """
    wrapped = jax.custom_jvp(lambda *arguments: function(*arguments))

    @with_library_config
    def multiply_explicit_jacobian(primals: Tree, tangents: Tree) -> tuple[Array, Array]:
        _, nonzero_tangents, _ = extract_perturbed(primals, tangents)

        def compute_jacobian(index: int, *arguments: Tree) -> Array:
            leaves, structure = jax.tree.flatten(arguments)

            def evaluate_at(leaf: Array) -> Array:
                return function(*structure.unflatten([*leaves[:index], leaf, *leaves[index + 1 :]]))

            return jax.jacfwd(evaluate_at)(leaves[index])

        output = make_opaque(wrapped)(*primals)
        output_tangent = jnp.zeros_like(output)
        for index, tangent in nonzero_tangents.items():
            if tree.is_float(tangent):
                jacobian = add_reverse_mode(functools.partial(compute_jacobian, index))(*primals)
                output_tangent += jnp.tensordot(jacobian, tangent, jnp.ndim(tangent)).astype(output.dtype)
        return output, output_tangent

    wrapped.defjvp(multiply_explicit_jacobian, symbolic_zeros=True)
    return make_opaque(wrapped)
