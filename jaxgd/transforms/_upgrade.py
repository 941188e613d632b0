"""Migrates optimizer states that an earlier release stored."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import KeyPath

from jaxgd._problem.path_patterns import format_path
from jaxgd._utils.tree import Tree

# `constrain` re-estimates these fields during training, so a stored state may lack them.
_OPTIONAL_FIELDS = frozenset(map(jax.tree_util.GetAttrKey, ["normals", "multipliers", "violations", "controller"]))


def upgrade_state(stored: Tree, fresh: Tree) -> Tree:
    """Converts a stored optimizer state to the current structure. Missing normals and multipliers are initialised.

    Args:
        stored: The old state, or the nested dicts that a checkpoint library restores when it has no template.
        fresh: `tx.init(params)`, which supplies the structure and the initial values.

    Raises:
        ValueError: If `stored` is the state of another optimizer.

    Examples:
        >>> import jax.numpy as jnp, optax, jaxgd
        >>> old = jaxgd.constrain(optax.adam(0.1), jaxgd.sets.Simplex()).init(jnp.ones(2))
        >>> tx = jaxgd.constrain(optax.adam(0.1), jaxgd.sets.Simplex(), subject_to=jaxgd.sets.AtMost(0.6).of(jnp.max))
        >>> print(jaxgd.transforms.upgrade_state(old, tx.init(jnp.ones(2))).multipliers)
        0.0
    """
    unread_leaves = {format_path(path): leaf for path, leaf in jax.tree.leaves_with_path(stored)}

    def read_leaf(path: KeyPath, initial_value: Array) -> Array:
        name = format_path(path)
        if name not in unread_leaves and _OPTIONAL_FIELDS.intersection(path):
            return initial_value
        value = unread_leaves.pop(name, None)
        if value is None or jnp.shape(value) != jnp.shape(initial_value):
            raise ValueError(
                f"stored is the state of another optimizer: it has no {name} of the right shape, "
                f"{jnp.shape(initial_value)}."
            )
        return value

    state = jax.tree.map_with_path(read_leaf, fresh)
    if unread_leaves:
        raise ValueError(f"stored is the state of another optimizer: it also has {', '.join(unread_leaves)}.")
    return state
