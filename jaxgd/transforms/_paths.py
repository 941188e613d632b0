"""Names the parameters in an optimizer state, and selects those that have a gradient."""

import jax

from jaxgd._problem.path_patterns import FLAX_VALUE_PATH, format_path
from jaxgd._utils.tree import Tree


def get_stored_names(params: Tree) -> list[str]:
    """Returns the key of each leaf in an optimizer state. Checkpoints contain these keys, so they must not change."""
    names = []
    for path, _ in jax.tree.leaves_with_path(params):
        if len(path) > 1 and path[-1:] == FLAX_VALUE_PATH:
            path = path[:-1]
        names.append("params." + format_path(path).replace("/", "."))
    return names


def select_trainable(params: Tree, gradients: Tree) -> Tree:
    """Returns `params` with None wherever `gradients` has None: such a leaf is frozen, or is not an array."""
    return jax.tree.map(
        lambda gradient, leaf: None if gradient is None else leaf, gradients, params, is_leaf=lambda node: node is None
    )
