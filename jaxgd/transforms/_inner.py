"""Inspects the optax optimizer that `constrain` wraps, by the types in its state and by tracing its update."""

from collections.abc import Iterable
from types import UnionType
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax import contrib

from jaxgd._jaxpr.entry_coupling import couples_entries
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree

_LINE_SEARCH_STATES = optax.ScaleByZoomLinesearchState | optax.ScaleByBacktrackingLinesearchState
# These optimizers sum over all entries and assume that each update was applied in full, which an active bound breaks.
_GLOBAL_STATISTICS_STATES = contrib.DAdaptAdamWState | contrib.MechanicState | optax.ScaleByLBFGSState
# These estimate curvature or a basis from successive gradients, and would attribute the normal's changes to the loss.
_GRADIENT_HISTORY_STATES = optax.ScaleByRpropState | optax.ScaleByLBFGSState | contrib.GaLoreState
_GRADIENT_HISTORY_TIME_CONSTANT = 8.0  # those optimizers converge with any value from 4 to 16


def find_substates(state: optax.OptState, state_type: type | UnionType) -> list[Any]:
    """Returns the nodes of `state` that are instances of `state_type`, at any depth."""

    def has_type(node: object) -> bool:
        return isinstance(node, state_type)

    return [node for node in tree.leaves(state, has_type) if has_type(node)]


def replace_substates(state: optax.OptState, state_type: type | UnionType, new: Iterable[Any]) -> optax.OptState:
    """Returns `state` with the nodes that `find_substates` finds replaced, in order, by the items of `new`."""
    replacements = iter(new)

    def has_type(node: object) -> bool:
        return isinstance(node, state_type)

    return tree.map(lambda node: next(replacements) if has_type(node) else node, state, is_leaf=has_type)


def reject_line_search(state: optax.OptState) -> None:
    if find_substates(state, _LINE_SEARCH_STATES):
        raise ValueError(
            "optimizer has a line search, which ignores the constraint and the penalty and would stall. Use "
            "jaxgd.minimize with its default method or methods.quasi_newton(), or an optimizer without a line search."
        )


def get_normal_time_constant(state: optax.OptState) -> float:
    """Returns the approximate number of steps in which the normal should adapt to a change."""
    return _GRADIENT_HISTORY_TIME_CONSTANT if find_substates(state, _GRADIENT_HISTORY_STATES) else 1.0


def needs_box_normals(
    optimizer: optax.GradientTransformationExtraArgs, state: optax.OptState, params: Tree, gradients: Tree
) -> bool:
    """Returns whether even a box needs a normal, chiefly because the update multiplies by a matrix, as Muon's does."""
    if find_substates(state, _GLOBAL_STATISTICS_STATES):
        return True

    def update(gradients: Tree, state: optax.OptState, params: Tree) -> Tree:
        try:
            return optimizer.update(gradients, state, params, value=jnp.zeros(()), grad=gradients)
        except TypeError:  # SAM rejects unknown keyword arguments
            return optimizer.update(gradients, state, params)

    try:
        return couples_entries(jax.make_jaxpr(update)(gradients, state, params).jaxpr)
    except Exception:  # the update needs arguments that only the user has; a normal is correct for any optimizer
        return True
