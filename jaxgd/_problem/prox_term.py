"""The proximal term of a problem: the penalty h plus the indicator of the set S, as functions of one real vector."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._backend.precision import with_library_config
from jaxgd._problem.path_patterns import resolve_constraint, resolve_penalty
from jaxgd._problem.view import select_layout
from jaxgd._prox.operator import MatrixOperator, Operator, TreeOperator, is_built_in
from jaxgd._utils import tree
from jaxgd._utils.layout import Layout
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree
from jaxgd.penalties import _duals
from jaxgd.penalties._base import ZeroPenalty
from jaxgd.penalties._conjugate_bound import ConjugateBound
from jaxgd.penalties._constrained import ConstrainedPenalty
from jaxgd.sets._base import ClosureConvertedSet, WholeSpace
from jaxgd.sets._polyhedron import Polyhedron


def _couples_entries(op: Operator) -> bool:
    # A TreeOperator only dispatches to its operands, which are tested separately.
    return not (op.is_entrywise or isinstance(op, TreeOperator))


class ProxTerm(Node):
    """A constraint set and a penalty, applied to flat vectors. `layout` maps those to and from pytrees like `x0`."""

    static = ("layout", "is_bounded")

    def __init__(self, x0: Tree, constraint: Tree, penalty: Tree) -> None:
        self.layout = Layout.from_tree(x0)
        constraint_set = resolve_constraint(constraint, x0)
        self.is_bounded = constraint_set.is_bounded
        self.constraint = constraint_set.convert_closures(x0)
        self.penalty = resolve_penalty(penalty, x0)

    @property
    def has_penalty(self) -> bool:
        return not isinstance(self.penalty, ZeroPenalty)

    @property
    def is_unconstrained(self) -> bool:
        """Whether there is neither a set nor a penalty, so that `prox` is the identity."""
        return isinstance(self.constraint, WholeSpace) and not self.has_penalty

    @property
    def convex(self) -> bool:
        return self.constraint.convex

    @property
    def supports_diagonal_metric(self) -> bool:
        """Whether `prox` accepts one step size for each entry."""
        x = self.layout.abstract_tree
        return not tree.is_complex(x) and ConstrainedPenalty(self.penalty, self.constraint).supports_diagonal_metric(x)

    @property
    def is_entrywise(self) -> bool:
        """Whether `prox` supports a diagonal metric and is separable over the entries."""
        return self.supports_diagonal_metric and not self._has_component(_couples_entries)

    @property
    def is_user_defined(self) -> bool:
        """Whether it contains a user-defined projection or penalty, whose derivative may be missing or wrong."""
        return self._has_component(lambda op: isinstance(op, ClosureConvertedSet) or not is_built_in(op))

    @property
    def has_matrix_sets(self) -> bool:
        """Whether `prox` factorises a matrix that is part of x."""
        return self._has_component(lambda op: isinstance(op, MatrixOperator))

    @property
    def has_polyhedra(self) -> bool:
        """Whether `prox` searches for the active face of a polyhedron."""
        return self._has_component(lambda op: isinstance(op, Polyhedron))

    @property
    def has_coercive_penalty(self) -> bool:
        """Whether the penalty grows at least like a norm of its penalised entries, and the set is at most a box."""
        if tree.is_complex(self.layout.leaves):
            has_no_set = isinstance(self.constraint, WholeSpace)
            is_supported = has_no_set and not _duals.may_have_unpenalized_entries(self.penalty)
        else:
            is_supported = not self.constraint.has_component(_couples_entries)
        return is_supported and not self.is_user_defined and _duals.has_conjugate_bound(self.penalty)

    def _has_component(self, predicate: Callable[[Operator], bool]) -> bool:
        return self.constraint.has_component(predicate) or self.penalty.has_component(predicate)

    def _flatten_point(self, x: Tree) -> Array:
        return select_layout(self.layout, self.constraint, self.penalty).flatten(x)

    def _unflatten_point(self, x: Array) -> Tree:
        return select_layout(self.layout, self.constraint, self.penalty).unflatten(x)

    def _cast_parameters[Op: Operator](self, op: Op) -> Op:
        return tree.cast_floats(op, tree.get_working_dtype(self.layout.leaves))

    @with_library_config
    def project(self, x: Array) -> Array:
        constraint = self._cast_parameters(self.constraint)
        return self._flatten_point(constraint.apply_prox(self._unflatten_point(x)))

    @with_library_config
    def prox(self, x: Array, step: ArrayLike) -> Array:
        """Returns the argmin over y in S of h(y) + Σ (yᵢ − xᵢ)² / (2·step).

        If `supports_diagonal_metric`, `step` may be a vector like `x`.
        """
        op = self._cast_parameters(ConstrainedPenalty(self.penalty, self.constraint))
        point = self._unflatten_point(x)
        y = op.apply_prox(point, steps=self._unflatten_point(step)) if jnp.ndim(step) else op.apply_prox(point, step)
        return self._flatten_point(y)

    @with_library_config
    def get_max_scaling_ratio(self, x: Array) -> Array:
        """Returns for each entry the largest √(stepᵢ / min(step)) at which `prox` stays accurate. Often infinite."""
        constraint = self._cast_parameters(self.constraint)
        return self._flatten_point(constraint.get_max_scaling_ratio(self._unflatten_point(x)))

    @with_library_config
    def evaluate_penalty(self, x: Array) -> Array:
        return self._cast_parameters(self.penalty).compute_value(self._unflatten_point(x))

    @with_library_config
    def compute_conjugate_bound(self, gradient: Array, x: Array, error_bound: ArrayLike = 0.0) -> ConjugateBound:
        """Returns the penalty's bound, reduced to scalars and flat vectors. Requires `has_coercive_penalty`."""
        penalty = self._cast_parameters(self.penalty)
        bound = _duals.compute_conjugate_bound(
            penalty, self._unflatten_point(gradient), self._unflatten_point(x), error_bound
        )
        value = tree.sum_terms(jnp.asarray, bound.values)
        ratio = tree.find_max(bound.ratios)
        remaining_error = tree.find_max(bound.error_bounds)
        is_unpenalized = self._flatten_point(tree.map(lambda mask: mask.astype(x.dtype), bound.is_unpenalized)) > 0
        if not _duals.may_have_unpenalized_entries(self.penalty):
            # All entries have the same weight. If that is 0, the penalty bounds nothing.
            empty_mask = jnp.zeros_like(is_unpenalized)
            value = jnp.where(is_unpenalized.any(), jnp.inf, value)
            is_unpenalized = empty_mask
        return ConjugateBound(
            values=value.astype(x.dtype),
            ratios=ratio.astype(x.dtype),
            error_bounds=remaining_error.astype(x.dtype),
            is_unpenalized=is_unpenalized,
            activation_ratios=self._flatten_point(bound.activation_ratios),
        )

    @with_library_config
    def minimize_linear(self, gradient: Array) -> Array:
        """Returns a point y of the set that minimises gradient·y."""
        constraint = self._cast_parameters(self.constraint)
        return self._flatten_point(constraint.lowest(self._unflatten_point(gradient)))

    @with_library_config
    def compute_linear_lower_bound(self, gradient: Array, x: Array) -> Array:
        """Returns a lower bound on gradient·(y − x) over all y in the set."""
        constraint = self._cast_parameters(self.constraint)
        return constraint.compute_linear_lower_bound(self._unflatten_point(gradient), self._unflatten_point(x))

    @with_library_config
    def compute_diameter(self, x: Array) -> Array:
        return self._cast_parameters(self.constraint).compute_diameter(self._unflatten_point(x))
