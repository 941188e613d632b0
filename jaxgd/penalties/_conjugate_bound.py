"""An upper bound on the linear term −g·y in terms of a penalty h(y), by the Fenchel-Young inequality.

For h(y) = l1·|y| + l2·y²/2 with l2 > 0, the conjugate h*(−g) = max(|g| − l1, 0)² / (2·l2) is finite. With l2 = 0 it is
infinite for |g| > l1, so h is multiplied by the dual norm |g| / l1 instead.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._utils import tree
from jaxgd._utils.tree import Tree


class ConjugateBound(NamedTuple):
    """The inequality δ‖y‖ − g·y ≤ value + max(1, ratio) · h(y), for all y that are 0 in the unpenalised entries.

    g is a gradient, and δ a bound on its error.
    """

    values: Tree  # `value` is the sum of all entries
    ratios: Tree  # `ratio` is the maximum of all entries
    is_unpenalized: Tree  # shaped like x
    activation_ratios: Tree  # shaped like x: |g| divided by the magnitude at which that entry would become nonzero
    error_bounds: Tree = 0.0  # their maximum bounds the remaining error of g in the unpenalised entries


def bound_elastic_net_conjugate(magnitudes: Tree, error_bound: ArrayLike, l1: Tree, l2: Tree) -> ConjugateBound:
    """Returns the bound for h(y) = Σ l1·|y| + l2·|y|²/2. `magnitudes` is |g|, and `l1` and `l2` have its shape."""

    def compute_conjugate(magnitude: Array, l1: Array, l2: Array) -> Array:
        return jnp.where(l2 > 0, (jnp.maximum(magnitude - l1, 0) / jnp.sqrt(2 * l2)) ** 2, 0)

    magnitudes = tree.map(lambda magnitude: (magnitude + error_bound) * (1 + 4 * tree.get_eps(magnitude)), magnitudes)
    activation_ratios = tree.map(lambda magnitude, l1: jnp.where(l1 > 0, magnitude / l1, jnp.inf), magnitudes, l1)
    ratios = tree.map(lambda ratio, l1, l2: jnp.where((l1 > 0) & (l2 == 0), ratio, 0), activation_ratios, l1, l2)
    is_unpenalized = tree.map(lambda l1, l2: (l1 == 0) & (l2 == 0), l1, l2)
    return ConjugateBound(
        values=tree.map(compute_conjugate, magnitudes, l1, l2),
        ratios=ratios,
        is_unpenalized=is_unpenalized,
        activation_ratios=activation_ratios,
        error_bounds=error_bound,
    )


def bound_entrywise_conjugate(gradient: Tree, error_bound: ArrayLike, l1: Tree, l2: Tree) -> ConjugateBound:
    """Returns the same bound from `gradient` itself, with weights that broadcast against it."""
    return bound_elastic_net_conjugate(
        tree.map(abs, gradient),
        error_bound,
        l1=tree.broadcast_parameter(l1, gradient, "weight"),
        l2=tree.broadcast_parameter(l2, gradient, "weight"),
    )
