"""`project`."""

import jax
import optax

from jaxgd._problem.path_patterns import resolve_constraint
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.sets._base import Product, Set, WholeSpace


@jax.transfer_guard("allow")
def project(x: Tree, constraint: Tree) -> Tree:
    """Returns the point of `constraint` that is nearest to `x`, for every form of constraint that `constrain` accepts.

    Args:
        x: An array or a pytree, such as a Flax NNX state. Of `optax.LookaheadParams`, both copies are projected.
        constraint: A set, a projection function, None, a pytree prefix of those, or a dict from path patterns such as
            `"*/kernel"` to those.

    Returns:
        A pytree with the structure of `x`. A constrained leaf keeps its float dtype and its sharding. Any other leaf
        is returned unchanged, and need not be a float array.

    Raises:
        TypeError: If `constraint` has the wrong type, or applies to a leaf that is not numeric.
        ValueError: If a pattern matches no parameter, two patterns match the same one, or a set is empty or does not
            match the shape of its part of `x`.

    Examples:
        >>> import jax.numpy as jnp, jaxgd
        >>> params = {"layer": {"kernel": jnp.array([3.0, -4.0]), "bias": jnp.array([-9.0])}}
        >>> layer = jaxgd.project(params, {"*/kernel": jaxgd.sets.Box(0, 1)})["layer"]
        >>> print(layer["kernel"], layer["bias"])
        [1. 0.] [-9.]
    """
    if isinstance(x, optax.LookaheadParams):
        return optax.LookaheadParams(fast=project(x.fast, constraint), slow=project(x.slow, constraint))
    x = tree.convert_lists_to_arrays(x)
    return _project_parts(resolve_constraint(constraint, x), x)


def _project_parts(constraint: Set, x: Tree) -> Tree:
    """Projects each independent part separately, so that it keeps its precision and equal parts share a program."""
    if isinstance(constraint, WholeSpace):
        return x
    if isinstance(constraint, Product):
        return constraint.map_parts(_project_parts, x)
    return constraint(x)
