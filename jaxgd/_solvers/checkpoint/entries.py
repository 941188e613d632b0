"""The entries of a stored run of `minimize`, as the solvers write and read them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._solvers.checkpoint.serialization import unpack_state
from jaxgd._solvers.checkpoint.stored_keys import iterate_stored_leaves
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree

Entries = dict[str, ArrayLike]

# The core section is the stable part of the format. Every other section has its own version in its key, and is
# initialised again if that version has changed.
CORE_SECTION = "run"
TERMINATION_SECTION = "stopping.v1"
CONSTRAINT_SECTION = "rounds.v1"
STAGE_INDEX_KEY = f"{TERMINATION_SECTION}.stage"
NEEDS_INIT_KEY = f"{TERMINATION_SECTION}.entering"
MULTIPLIERS_KEY = f"{CORE_SECTION}.multipliers"
CHECKSUM_KEY = "signature"
STRICT_CHECKSUM_KEY = "signature.v2"


def make_entries(section: str, record: Tree) -> Entries:
    return dict(iterate_stored_leaves(record, (section,)))


def select_entries(index: ArrayLike, alternatives: Sequence[Entries]) -> Entries:
    """Returns the entries of all `alternatives`. A key that several have takes its value from number `index`."""
    selected = dict(alternatives[0])
    for position, entries in enumerate(alternatives[1:], 1):
        for key, value in entries.items():
            if key not in selected:
                selected[key] = value
            elif tree.is_traced(index):
                selected[key] = jnp.where(index == position, value, selected[key])
            elif index == position:
                selected[key] = value
    return selected


def has_section(entries: Mapping[str, ArrayLike], section: str) -> bool:
    return any(key.startswith(f"{section}.") for key in entries)


def read_optional(entries: Mapping[str, ArrayLike], section: str, default: Tree) -> Tree:
    """Returns `default`, with each leaf read from `section` if it is there."""
    return unpack_state(make_entries(section, default) | dict(entries), {section: default})[section]


class Checkpoint(NamedTuple):
    """A stored run, as one solver sees it."""

    entries: Mapping[str, ArrayLike]
    is_exact: Array  # the problem is unchanged, so the run continues where it stopped
    stage_index: Array  # among this solver's stages
    needs_init: Array  # the stored state of that stage's method cannot be used

    def read_if_exact(self, section: str, initial: Tree) -> Tree:
        return tree.where(self.is_exact, read_optional(self.entries, section, initial), initial)

    def read_required(self, section: str, template: Tree) -> Tree:
        """Returns `template` with every leaf read from `section`, and raises if one is missing or has another shape."""
        return unpack_state(self.entries, {section: template})[section]
