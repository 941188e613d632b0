"""The `ConjugateBound` of a composite penalty: part by part for `PerPart`, and by infimal convolution for a sum.

For any split −g = Σ uᵢ, (Σ hᵢ)*(−g) ≤ Σ hᵢ*(uᵢ). If uᵢ is a subgradient of hᵢ at p, then hᵢ*(uᵢ) = uᵢ·p − hᵢ(p).
"""

from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.penalties._base import Penalty, PenaltySum, PerPart, ZeroPenalty, get_sum_terms
from jaxgd.penalties._conjugate_bound import ConjugateBound
from jaxgd.penalties._norms import L1, ElasticNet, GroupLasso, NuclearNorm, SquaredL2

# The penalties that define `compute_conjugate_bound`. Composed in this order, after those of any other terms, the
# proximal maps of the terms of the usual sums give the proximal map of the sum.
_COMPOSITION_ORDER: tuple[type[Penalty], ...] = (L1, ElasticNet, GroupLasso, NuclearNorm, SquaredL2)


def _get_composition_index(penalty: Penalty) -> int:
    """Returns the index in `_COMPOSITION_ORDER`, or -1 for a penalty that has no conjugate bound."""
    if isinstance(penalty, PerPart) and has_conjugate_bound(penalty):
        return 0
    # The type must match exactly, since a user's subclass may define any function.
    return _COMPOSITION_ORDER.index(type(penalty)) if type(penalty) in _COMPOSITION_ORDER else -1


def has_conjugate_bound(penalty: Penalty) -> bool:
    if isinstance(penalty, PerPart):
        parts: list[Any] = [part for part in penalty.get_operands() if not isinstance(part, ZeroPenalty)]
        return bool(parts) and all(map(has_conjugate_bound, parts))
    terms = get_sum_terms(penalty)
    has_exact_proxes = not any(term.has_component(lambda op: isinstance(op, PenaltySum)) for term in terms)
    return has_exact_proxes and max(map(_get_composition_index, terms)) >= 0


def may_have_unpenalized_entries(penalty: Penalty) -> bool:
    """Returns whether some entries may have weight 0 while others do not."""
    has_array_weight = any(tree.is_float(leaf) and jnp.ndim(leaf) for leaf in tree.leaves(penalty))
    return has_array_weight or penalty.has_component(lambda op: isinstance(op, PerPart))


def compute_conjugate_bound(penalty: Any, gradient: Tree, x: Tree, error_bound: ArrayLike) -> ConjugateBound:
    """Returns the bound of a penalty that `has_conjugate_bound`, for a `gradient` with error at most `error_bound`.

    It is tightest if −gradient is nearly a subgradient of the penalty at `x`.
    """
    if isinstance(penalty, ZeroPenalty):
        return L1(0.0).compute_conjugate_bound(gradient, error_bound)
    if isinstance(penalty, PerPart):
        return _bound_parts(penalty, gradient, x, error_bound)
    if isinstance(penalty, PenaltySum):
        return _bound_sum(penalty, gradient, x, error_bound)
    return penalty.compute_conjugate_bound(gradient, error_bound)


def _bound_parts(penalty: PerPart, gradient: Tree, x: Tree, error_bound: ArrayLike) -> ConjugateBound:
    """Bounds each part, and transposes the pytree of bounds into one bound of pytrees."""
    bounds = penalty.map_parts(lambda h, gradient, x: compute_conjugate_bound(h, gradient, x, error_bound), gradient, x)

    def collect_field(name: str) -> Tree:
        return tree.map(
            lambda bound: getattr(bound, name), bounds, is_leaf=lambda node: isinstance(node, ConjugateBound)
        )

    return ConjugateBound(**{name: collect_field(name) for name in ConjugateBound._fields})


def _bound_sum(penalty: PenaltySum, gradient: Tree, x: Tree, error_bound: ArrayLike) -> ConjugateBound:
    """Assigns each term the subgradient (z − prox(z)) / step of its proximal map, and the last term the remainder."""
    *leading_terms, last_term = sorted(penalty.terms, key=_get_composition_index)
    gradient_norm = tree.norm(gradient)
    x_norm = tree.norm(x)
    eps = tree.get_eps(x)
    step = jnp.where((x_norm > 0) & (gradient_norm > 0), x_norm / gradient_norm, 1)

    z = tree.add(x, gradient, -step)
    conjugate_sum = 0.0
    for term in leading_terms:
        prox_point = term.apply_prox(z, step)
        subgradient = tree.scale(tree.subtract(z, prox_point), 1 / step)
        linear_value = tree.dot(subgradient, prox_point)
        term_value = term.compute_value(prox_point)
        subgradient_error = 8 * eps * tree.find_max(tree.map(abs, z)) / step  # in each entry
        conjugate = linear_value - term_value
        rounding_error = 4 * eps * (abs(linear_value) + term_value)
        conjugate_sum += conjugate + rounding_error + subgradient_error * tree.sum_terms(abs, prox_point)
        z = prox_point
        gradient = tree.add(gradient, subgradient)
        error_bound = error_bound + subgradient_error * tree.size(x) ** 0.5

    bound = compute_conjugate_bound(last_term, gradient, x, error_bound)
    return bound._replace(values=(bound.values, conjugate_sum), error_bounds=error_bound)
