"""Converts a pytree to and from `result.state`: a flat dict of arrays, which any checkpoint library can store."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgd._solvers.checkpoint.migration import migrate_state
from jaxgd._solvers.checkpoint.stored_keys import iterate_stored_leaves
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree

FORMAT_VERSION = 4


def pack_state(state: Tree) -> dict[str, Array]:
    """Returns the nonempty leaves of `state` by their stored keys, and the format's version."""
    return pack_entries(dict(iterate_stored_leaves(state)))


def pack_entries(entries: Mapping[str, Array]) -> dict[str, Array]:
    """Does the same for leaves that already have their keys."""
    return {key: leaf for key, leaf in entries.items() if leaf.size} | {"version": np.asarray(FORMAT_VERSION, np.int32)}


def validate_and_migrate(stored: Mapping[str, Array] | None) -> dict[str, Array] | None:
    """Returns the user's `state=` in the current format."""
    if stored is None:
        return None
    if not hasattr(stored, "keys") or "version" not in stored:
        raise TypeError(
            f"state must be the `state` of an earlier result, a mapping with the key 'version'. This "
            f"{type(stored).__name__} is not."
        )
    version = stored["version"]
    if not tree.is_traced(version) and np.any(np.asarray(version) > FORMAT_VERSION):
        raise ValueError(
            f"state has format {version}, but this jaxgd reads formats up to {FORMAT_VERSION}. Upgrade jaxgd."
        )
    return migrate_state(dict(stored))


def make_mismatch_error(reason: str) -> ValueError:
    return ValueError(
        f"state is from another solver, method or shape of x: {reason}. "
        "To continue its run, pass the same method. To start from its solution, pass its x as x0."
    )


def unpack_state(stored: Mapping[str, Array], template: Tree) -> Tree:
    """Returns `template` with each leaf read from `stored`, in the template's dtype."""

    def read_leaf(key: str, template_leaf: Array) -> Array:
        value = stored.get(key)
        is_missing_normal = value is None and ".normals." in key  # `constrain` computes it again
        if not template_leaf.size or is_missing_normal:
            return template_leaf
        if value is None or jnp.shape(value) != template_leaf.shape:
            actual = "is missing" if value is None else f"has shape {jnp.shape(value)}"
            raise make_mismatch_error(f"{key} should have shape {template_leaf.shape}, but it {actual}")
        return jnp.asarray(value, template_leaf.dtype)

    return jax.tree.structure(template).unflatten(read_leaf(key, leaf) for key, leaf in iterate_stored_leaves(template))
