"""Partitions the parameters into the smallest groups on which the constraint and the penalty act independently."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.penalties._base import Penalty, ZeroPenalty
from jaxgd.penalties._constrained import ConstrainedPenalty
from jaxgd.sets._base import Set, WholeSpace
from jaxgd.sets._matrix import enable_newton_schulz


class ParameterGroup(NamedTuple):
    """A subtree `x` of the parameters, whose leaves one penalty or one set couples."""

    penalty: Penalty
    constraint: Set
    x: Tree
    first_leaf_index: int  # among the leaves of all parameters

    @property
    def leaf_slice(self) -> slice:
        return slice(self.first_leaf_index, self.first_leaf_index + len(tree.leaves(self.x)))

    @property
    def is_box(self) -> bool:
        return isinstance(self.penalty, ZeroPenalty) and self.constraint.is_entrywise and not tree.is_complex(self.x)

    def make_operator(self) -> ConstrainedPenalty:
        return ConstrainedPenalty(self.penalty, self.constraint.convert_closures(self.x))

    def select_subtree(self, leaves: Sequence[Array | None]) -> Tree:
        """Returns this group's part of `leaves`, which has an item for every parameter, with the structure of `x`."""
        return jax.tree.structure(self.x).unflatten(leaves[self.leaf_slice])


def find_groups(penalty: Penalty, constraint: Set, x: Tree, first_leaf_index: int = 0) -> list[ParameterGroup]:
    """Returns the groups of `x` in leaf order. A leaf with neither a constraint nor a penalty is in no group."""
    has_penalty = not isinstance(penalty, ZeroPenalty)
    if (not has_penalty and isinstance(constraint, WholeSpace)) or not tree.size(x):
        return []

    is_leaf = jax.tree_util.all_leaves([x])
    child_penalties = None if is_leaf else penalty.split_by_child(x)
    child_constraints = None if is_leaf else constraint.split_by_child(x)
    if child_penalties is None or child_constraints is None:
        if not all(jnp.issubdtype(leaf.dtype, jnp.inexact) for leaf in tree.leaves(x)):
            raise TypeError(f"{constraint!r} or {penalty!r} applies to a parameter that is not a float array.")
        # With a penalty, the proximal map may be an iterative search, which needs projections to full precision.
        if not has_penalty:
            constraint = enable_newton_schulz(constraint)
        return [ParameterGroup(penalty=penalty, constraint=constraint, x=x, first_leaf_index=first_leaf_index)]

    groups = []
    children = tree.flatten_one_level(x)[0]
    for child, child_penalty, child_constraint in zip(children, child_penalties, child_constraints, strict=True):
        groups += find_groups(child_penalty, child_constraint, child, first_leaf_index)
        first_leaf_index += len(tree.leaves(child))
    return groups
