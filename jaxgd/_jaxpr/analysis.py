"""Static analysis of a function's jaxpr: its cost, polynomial degree and differentiation modes."""

import functools
import math
from collections.abc import Callable

import jax
import jax.extend.core as core
import jax.numpy as jnp
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr
from jax.tree_util import PyTreeDef

from jaxgd._backend import jit_cache
from jaxgd._utils.tree import Tree


def estimate_read_count(jaxpr: core.Jaxpr) -> int:
    """Estimates how many array entries one evaluation reads, as the sum of each equation's largest array size."""
    read_count = 0
    for eqn in jaxpr.eqns:
        nested_count = sum(map(estimate_read_count, core.jaxprs_in_params(eqn.params)))
        if nested_count:
            read_count += nested_count * eqn.params.get("length", 1)
        else:
            sizes = [math.prod(getattr(atom.aval, "shape", ())) for atom in (*eqn.invars, *eqn.outvars)]
            read_count += max(sizes, default=0)
    return read_count


def contains_custom_vjp(jaxpr: core.Jaxpr) -> bool:
    """Returns whether `jaxpr` calls a `custom_vjp` function at any depth, and so has no forward mode."""
    return any(
        eqn.primitive.name == "custom_vjp_call" or any(map(contains_custom_vjp, core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def linearize_gradient(objective: Callable[[Array], Array], x: Array) -> tuple[Array, Callable[[Array], Array]]:
    """Returns the gradient at `x`, and the Hessian-vector product there, which can be vmapped.

    The product uses forward-over-reverse mode if possible, and reverse-over-reverse otherwise. This raises an error
    if the gradient is not differentiable in either mode, as when a callback computes it.
    """
    closed_jaxpr = jax.make_jaxpr(jax.grad(objective))(x)

    def compute_gradient(x: Array) -> Array:
        return jax.core.eval_jaxpr(closed_jaxpr.jaxpr, closed_jaxpr.consts, x)[0]

    if not contains_custom_vjp(closed_jaxpr.jaxpr):
        return jax.linearize(compute_gradient, x)
    gradient, vjp_fun = jax.vjp(compute_gradient, x)  # the Hessian is symmetric
    return gradient, lambda direction: vjp_fun(direction)[0]


def infer_polynomial_degree(function: Tree, x: jax.ShapeDtypeStruct) -> int:
    """Returns 1 if the jaxpr of `function`, a callable pytree, shows that it is affine; 2 if quadratic; otherwise 3."""
    leaves, structure = jax.tree.flatten(function)
    return _infer_degree_from_types(structure, tuple(map(jax.typeof, leaves)), x)


@functools.lru_cache(maxsize=jit_cache.MAX_CACHED_EXECUTABLES)
def _infer_degree_from_types(structure: PyTreeDef, leaf_types: tuple[Tree, ...], x: jax.ShapeDtypeStruct) -> int:
    """Tests whether the gradient, and then the Hessian, depends on x after dead-code elimination."""

    def sum_outputs(x: Array, leaves: Tree) -> Array:
        return jnp.sum(structure.unflatten(leaves)(x))

    def compute_gradient(x: Array, direction: Array, leaves: Tree) -> Array:
        return jax.grad(sum_outputs)(x, leaves)

    def multiply_hessian(x: Array, direction: Array, leaves: Tree) -> Array:
        _, hessian_product = linearize_gradient(lambda x: sum_outputs(x, leaves), x)
        return hessian_product(direction)

    def depends_on_x(derivative: Callable[[Array, Array, Tree], Array]) -> bool:
        _, used_inputs = dce_jaxpr(jax.make_jaxpr(derivative)(x, x, leaf_types).jaxpr, [True])
        return used_inputs[0]

    if not depends_on_x(compute_gradient):
        return 1
    if not structure.unflatten(leaf_types).is_known_smooth:  # a nonsmooth point does not show in the Hessian
        return 3
    return 3 if depends_on_x(multiply_hessian) else 2
