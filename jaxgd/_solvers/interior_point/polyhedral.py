"""Describes a polyhedral set or penalty by bounds on the entries of x, and by terms on affine functions of x."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._prox.operator import Operator, SliceOperator, TreeOperator, is_built_in
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.penalties import L1, ElasticNet, SquaredL2, TotalVariation
from jaxgd.penalties._base import PenaltySum, ZeroPenalty
from jaxgd.sets import Affine, Box, Intersection, L1Ball, LinfBall, Monotone, Polyhedron, Simplex, TransportPolytope
from jaxgd.sets._base import AffineImage, WholeSpace
from jaxgd.sets._linear import SingleRowSet


class Rows(NamedTuple):
    """The constraints lower ≤ values ≤ upper. The three arrays have one shape."""

    values: Array
    lower: Array
    upper: Array


class AbsoluteSum(NamedTuple):
    """The penalty Σ weights·|values|, or the constraint Σ|values| ≤ limit with the sum over the last axis."""

    values: Array
    weights: Array | None = None
    limit: Array | None = None


class QuadraticPenalty(NamedTuple):
    value: Array


type Term = Rows | AbsoluteSum | QuadraticPenalty

_BOUNDING_SETS = (Box, LinfBall, Simplex, TransportPolytope, AffineImage)
_SUPPORTED_OPERATORS = (
    *_BOUNDING_SETS,
    *(WholeSpace, SingleRowSet, Affine, Polyhedron, L1Ball, Monotone, Intersection),
    *(ZeroPenalty, L1, SquaredL2, ElasticNet, TotalVariation, PenaltySum),
    *(SliceOperator, TreeOperator),
)


def find_unsupported_operator(op: Operator) -> Operator | None:
    """Returns the first component of `op` that this module cannot describe."""
    if not (is_built_in(op) and isinstance(op, _SUPPORTED_OPERATORS)):
        return op
    return next(filter(None, map(find_unsupported_operator, op.get_operands())), None)


def has_entry_bounds(op: Operator) -> bool:
    return op.has_component(lambda component: isinstance(component, _BOUNDING_SETS))


def compute_entry_bound(op: Operator, x: Tree, is_upper: bool) -> Tree:
    """Returns the lower or the upper bound that `op` sets on each entry of `x`. It is infinite where there is none."""

    def fill(value: ArrayLike) -> Tree:
        return tree.map(lambda leaf: jnp.full_like(leaf, value), x)

    match op:
        case Box():
            return op.broadcast_bounds(x)[is_upper]
        case LinfBall():
            return compute_entry_bound(op.as_box(), x, is_upper)
        case Simplex() | TransportPolytope() if not is_upper:
            return fill(0)
        case SliceOperator() | TreeOperator():
            return op.map_parts(lambda part, part_x: compute_entry_bound(part, part_x, is_upper), x)
        case Intersection():
            bounds = [compute_entry_bound(member, x, is_upper) for member in op.members]
            return tree.map(lambda *leaves: _select_tightest(leaves, is_upper), *bounds)
        case AffineImage():
            same, opposite = (compute_entry_bound(op.inner, x, side) for side in (is_upper, not is_upper))
            bound = tree.where(op.scale == 0, fill(0), tree.where(op.scale < 0, opposite, same))
            image = op.map_from_inner(tree.map(lambda leaf: jnp.where(jnp.isinf(leaf), 0, leaf), bound))
            return tree.map(lambda old, new: jnp.where(jnp.isinf(old), jnp.inf * (2 * is_upper - 1), new), bound, image)
    return fill(jnp.inf if is_upper else -jnp.inf)


def _select_tightest(bounds: tuple[Array, ...], is_upper: bool) -> Array:
    """Unlike `jnp.minimum`, it gives the whole derivative at a tie to the first bound."""
    tightest = bounds[0]
    for bound in bounds[1:]:
        is_tighter = bound < tightest if is_upper else bound > tightest
        tightest = jnp.where(is_tighter | jnp.isnan(bound), bound, tightest)
    return tightest


def list_terms(op: Operator, x: Tree) -> list[Term]:
    """Returns the terms that, with the bounds on the entries, are equivalent to `op` at `x`."""
    if not tree.size(x):
        return []
    op.validate_point(x)
    flat_x = tree.ravel(x)
    match op:
        case Simplex():
            return [_make_rows(flat_x.sum(), op.total, op.total)]
        case SingleRowSet():
            normal, lower, upper = op.as_linear_row(x)
            return [_make_rows(tree.ravel(normal) @ flat_x, lower, upper)]
        case Affine() | Polyhedron():
            matrix, lower, upper = op.as_linear_rows(x)
            return [_make_rows(matrix @ flat_x, lower, upper)]
        case Monotone():
            return [_make_rows(jnp.diff(flat_x if op.increasing else -flat_x), 0, jnp.inf)]
        case TransportPolytope():
            return [rows for plan in tree.leaves(x) for rows in _list_marginals(op, plan)]
        case L1Ball():
            return [AbsoluteSum(tree.ravel(op.subtract_center(x)), limit=jnp.asarray(op.radius, flat_x.dtype))]
        case L1():
            return [AbsoluteSum(flat_x, weights=tree.ravel(tree.broadcast_parameter(op.weight, x, "weight")))]
        case TotalVariation():
            return list_terms(L1(op.weight), jnp.diff(flat_x))
        case SquaredL2():
            weights = tree.ravel(tree.broadcast_parameter(op.weight, x, "weight"))
            return [QuadraticPenalty(weights @ flat_x**2 / 2)]
        case ElasticNet():
            return list_terms(L1(op.l1), x) + list_terms(SquaredL2(op.l2), x)
        case Intersection() | PenaltySum():
            return [term for operand in op.get_operands() for term in list_terms(operand, x)]
        case SliceOperator():
            return _flatten_terms(op.map_parts(list_terms, x, shaped_like_x=False))
        case TreeOperator():
            return _flatten_terms(op.map_parts(list_terms, x))
        case AffineImage():  # with a scale of 0 it is one point, which the bounds on the entries describe
            return [_relax_if(op.scale == 0, term) for term in list_terms(op.inner, op.map_to_inner(x))]
    return []


def _make_rows(values: Array, lower: ArrayLike, upper: ArrayLike) -> Rows:
    return Rows(values, *(jnp.broadcast_to(bound, values.shape).astype(values.dtype) for bound in (lower, upper)))


def _list_marginals(polytope: TransportPolytope, plan: Array) -> list[Rows]:
    """The set accepts totals that differ by rounding, so the column sums are scaled to the total of the rows."""
    row_sums = jnp.broadcast_to(polytope.row_sums, plan.shape[-2:-1])
    column_sums = jnp.broadcast_to(polytope.column_sums, plan.shape[-1:])
    has_mass = column_sums.sum() > 0
    column_sums *= jnp.where(has_mass, row_sums.sum(), 1) / jnp.where(has_mass, column_sums.sum(), 1)
    return [_make_rows(plan.sum(-1), row_sums, row_sums), _make_rows(plan.sum(-2), column_sums, column_sums)]


def _flatten_terms(terms: Tree) -> list[Term]:
    return tree.leaves(terms, is_leaf=lambda node: isinstance(node, Rows | AbsoluteSum | QuadraticPenalty))


def _relax_if(condition: Array, term: Any) -> Term:
    if isinstance(term, AbsoluteSum):
        return term._replace(limit=jnp.where(condition, jnp.inf, term.limit))
    return Rows(term.values, jnp.where(condition, -jnp.inf, term.lower), jnp.where(condition, jnp.inf, term.upper))
