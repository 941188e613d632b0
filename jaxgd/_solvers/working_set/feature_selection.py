"""Selects the features of a working set: the current support, and the features with the highest KKT scores."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgd._backend.column_storage import COLUMN_BLOCK_SIZE
from jaxgd._backend.top_k import find_top_indices
from jaxgd._certificate.minorant import Assumptions
from jaxgd._jaxpr.linear_composite import FeatureSlices
from jaxgd._problem.problem import Point
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._prox.operator import TreeOperator
from jaxgd._solvers.working_set.restriction import group_by_feature
from jaxgd._utils import tree
from jaxgd._utils.layout import Layout
from jaxgd.penalties import L1, ElasticNet, GroupLasso, SquaredL2
from jaxgd.penalties._base import ZeroPenalty
from jaxgd.penalties._duals import has_conjugate_bound
from jaxgd.sets import Box, L1Ball, NonNegative, Simplex
from jaxgd.sets._base import WholeSpace

SPARSE_PENALTIES = (L1, ElasticNet, GroupLasso)
SPARSE_SETS = (NonNegative, L1Ball, Simplex)
_RESTRICTABLE_PENALTIES = (*SPARSE_PENALTIES, SquaredL2, ZeroPenalty)
_RESTRICTABLE_SETS = (*SPARSE_SETS, Box, WholeSpace)

MIN_REDUCTION_FACTOR = 4  # a working set holds at most the number of features divided by this
_MIN_CAPACITY = 500  # up to this many slots, empty ones cost almost nothing
_CAPACITY_GROWTH = 8

# Finite KKT scores are normalised to at most 1. Infinite ones rank next, and the support ranks highest.
_MAX_KKT_SCORE = 2
_SUPPORT_SCORE = 3


class FeatureSelection(NamedTuple):
    indices: Array  # one for each slot; the number of features in an empty slot
    is_complete: Array  # it contains every feature that a proximal gradient step leaves nonzero
    fits_capacity: Array


def list_capacities(features: FeatureSlices) -> list[int]:
    """Returns the increasing numbers of slots to try. Each is compiled separately."""
    capacities = [features.count // MIN_REDUCTION_FACTOR]
    while capacities[0] >= _CAPACITY_GROWTH * _MIN_CAPACITY:
        capacities.insert(0, capacities[0] // _CAPACITY_GROWTH)
    return [capacity - capacity % COLUMN_BLOCK_SIZE for capacity in capacities]


def induces_sparsity(prox_term: ProxTerm, features: FeatureSlices) -> bool:
    """Returns whether the set and the penalty can be restricted to some features, and favour a sparse solution."""
    penalty = _get_feature_operator(prox_term.penalty, prox_term.layout, features)
    constraint = _get_feature_operator(prox_term.constraint, prox_term.layout, features)
    is_restrictable = isinstance(penalty, _RESTRICTABLE_PENALTIES) and isinstance(constraint, _RESTRICTABLE_SETS)
    has_sparse_penalty = isinstance(penalty, SPARSE_PENALTIES) and has_conjugate_bound(prox_term.penalty)
    has_sparse_set = isinstance(constraint, SPARSE_SETS)
    is_centered_at_zero = getattr(constraint, "center", None) is None
    return is_restrictable and (has_sparse_penalty or has_sparse_set) and is_centered_at_zero


def find_active_features(prox_term: ProxTerm, features: FeatureSlices, point: Point) -> Array:
    """Returns a mask of the features that are nonzero after a proximal gradient step from `point`."""
    x_norm = tree.norm(point.x)
    gradient_norm = tree.norm(point.gradient)
    step_size = jnp.where(x_norm > 0, x_norm, 1) / jnp.where(gradient_norm > 0, gradient_norm, 1)
    next_x = prox_term.prox(point.x - step_size * point.gradient, step_size)
    return jnp.any(group_by_feature(next_x, prox_term.layout, features) != 0, 1)


def select_features(
    prox_term: ProxTerm,
    assumptions: Assumptions,
    features: FeatureSlices,
    capacity: int,
    point: Point,
    is_first_iteration: Array,
) -> FeatureSelection:
    """Selects the support of `point`, and adds features in order of KKT score to at most about double its size."""
    entries = group_by_feature(point.x, prox_term.layout, features)
    support = jnp.any(entries != 0, 1)
    # An x0 whose support is too large is discarded, unless it may select one of several local minima.
    is_start_too_dense = is_first_iteration & (support.sum() >= capacity)
    discards_start = is_start_too_dense & (assumptions.convex | jnp.all(entries == entries[0, 0]))
    support &= ~(discards_start & _is_zero_feasible(prox_term, features))

    support_size = support.sum(dtype=jnp.int32)
    entering_count = jnp.sum(find_active_features(prox_term, features, point) & ~support, dtype=jnp.int32)
    growth = jnp.maximum(jnp.minimum(2 * entering_count, support_size), COLUMN_BLOCK_SIZE // 2)
    block_count = -(-(support_size + growth) // COLUMN_BLOCK_SIZE)  # rounded up
    size = jnp.minimum(block_count * COLUMN_BLOCK_SIZE, capacity)

    scores = _compute_kkt_scores(prox_term, features, point)
    scores /= jnp.max(abs(scores), where=abs(scores) < jnp.inf, initial=jnp.finfo(entries.dtype).tiny)
    scores = jnp.where(support, _SUPPORT_SCORE, jnp.minimum(scores, _MAX_KKT_SCORE))
    required_free_slots = 1 if capacity == list_capacities(features)[-1] else growth
    return FeatureSelection(
        indices=find_top_indices(scores.astype(jnp.float32), size, capacity),
        is_complete=support_size + entering_count <= size,
        fits_capacity=support_size + required_free_slots <= capacity,
    )


def _get_feature_operator(operator: Any, layout: Layout, features: FeatureSlices) -> Any:
    """Returns the component of a set or a penalty that acts on the features, or None if that is a nested pytree."""
    if not isinstance(operator, TreeOperator):
        return operator
    operator_per_leaf = operator.map_parts(lambda part, x: tree.map(lambda _: part, x), layout.abstract_tree)
    component = layout.structure.flatten_up_to(operator_per_leaf)[features.leaf_index]
    return None if isinstance(component, TreeOperator) else component


def _is_zero_feasible(prox_term: ProxTerm, features: FeatureSlices) -> Array | bool:
    """Returns, for each feature, whether the set allows it to be 0."""
    layout = prox_term.layout
    if not isinstance(_get_feature_operator(prox_term.constraint, layout, features), Box):
        return True
    zeros = jnp.zeros(layout.size, tree.get_working_dtype(layout.leaves))
    return jnp.all(group_by_feature(prox_term.project(zeros), layout, features) == 0, 1)


def _compute_kkt_scores(prox_term: ProxTerm, features: FeatureSlices, point: Point) -> Array:
    """Scores each feature that is 0. The higher its score, the nearer it is to violating its optimality condition."""
    layout = prox_term.layout
    gradient = point.gradient
    penalty = _get_feature_operator(prox_term.penalty, layout, features)
    constraint = _get_feature_operator(prox_term.constraint, layout, features)
    if isinstance(constraint, Simplex):
        return group_by_feature(-gradient, layout, features).max(1)
    if isinstance(constraint, Box):
        is_blocked_by_bound = prox_term.project(point.x - jnp.sign(gradient)) == point.x
        gradient = jnp.where(is_blocked_by_bound, 0, gradient)
    if isinstance(penalty, SPARSE_PENALTIES) and has_conjugate_bound(prox_term.penalty):
        entry_scores = prox_term.compute_conjugate_bound(gradient, point.x).activation_ratios
    else:
        entry_scores = abs(gradient)
    return group_by_feature(entry_scores, layout, features).max(1)
