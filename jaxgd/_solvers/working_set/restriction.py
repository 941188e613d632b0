"""Restricts a problem with the objective g(Xw, x) to a working set of features. All other features are fixed at 0.

A feature is a slice of one array of x that multiplies one or more columns of X. The restricted vector is x with that
array reduced to the working set's features, followed by the array's slices that are not features.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgd._jaxpr.custom_derivatives import LinearMap
from jaxgd._jaxpr.linear_composite import FeatureSlices, LinearComposite
from jaxgd._linalg.randomized import sample_rademacher
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._prox.operator import TreeOperator
from jaxgd._utils import tree
from jaxgd._utils.layout import Layout
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree
from jaxgd.methods._preconditioner import estimate_hessian_diagonal
from jaxgd.penalties import GroupLasso
from jaxgd.sets import Box, Simplex


def group_by_feature(vector: Array, layout: Layout, features: FeatureSlices) -> Array:
    """Returns a matrix whose row i holds the entries of the flat `vector` that belong to feature i."""
    leaf = jnp.moveaxis(tree.leaves(layout.unflatten(vector))[features.leaf_index], features.axis, 0)
    return leaf[features.start : features.start + features.count].reshape(features.count, -1)


class FeatureSubset(Node):
    """Selected features in a fixed number of slots, of which the last may be empty."""

    static = ("layout", "features")

    def __init__(self, layout: Layout, features: FeatureSlices, feature_indices: Array) -> None:
        """`feature_indices` has the value `features.count` in an empty slot."""
        self.layout = layout
        self.features = features
        column_offsets = np.arange(features.columns_per_feature, dtype=np.int32)
        self.columns = (feature_indices[:, None] * features.columns_per_feature + column_offsets[None]).ravel()
        axis_length = layout.leaves[features.leaf_index].shape[features.axis]
        # An empty slot has an index that is out of range, so it reads 0 and its writes are dropped.
        selected_slices = jnp.where(feature_indices < features.count, feature_indices + features.start, axis_length)
        other_slices = np.delete(np.arange(axis_length, dtype=np.int32), np.arange(features.count) + features.start)
        self.slice_indices = jnp.concatenate([selected_slices, other_slices])

    @property
    def restricted_features(self) -> FeatureSlices:
        """The location of the slots in the restricted vector."""
        axis_length = self.layout.leaves[self.features.leaf_index].shape[self.features.axis]
        other_slice_count = axis_length - self.features.count
        return dataclasses.replace(self.features, start=0, count=len(self.slice_indices) - other_slice_count)

    @property
    def restricted_layout(self) -> Layout:
        leaves = list(self.layout.leaves)
        leaf = leaves[self.features.leaf_index]
        axis = self.features.axis
        shape = (*leaf.shape[:axis], len(self.slice_indices), *leaf.shape[axis + 1 :])
        leaves[self.features.leaf_index] = jax.ShapeDtypeStruct(shape, leaf.dtype)
        return Layout(self.layout.structure, tuple(leaves))

    @property
    def _leaf_mask(self) -> Tree:
        """A pytree like x, which is True at the leaf that holds the features."""
        return self.layout.structure.unflatten([i == self.features.leaf_index for i in range(len(self.layout.leaves))])

    def restrict_vector(self, vector: Array) -> Array:
        return self.restricted_layout.flatten(self._restrict_tree(self.layout.unflatten(vector), self._leaf_mask))

    def expand_vector(self, restricted_vector: Array) -> Array:
        """Returns the full vector, with 0 for the features outside the working set."""
        index = (*[slice(None)] * self.features.axis, self.slice_indices)

        def expand_leaf(leaf: Array, full_leaf: jax.ShapeDtypeStruct, has_features: bool) -> Array:
            if not has_features:
                return leaf
            return jnp.zeros(full_leaf.shape, leaf.dtype).at[index].add(leaf, mode="drop")

        restricted_tree = self.restricted_layout.unflatten(restricted_vector)
        return self.layout.flatten(tree.map(expand_leaf, restricted_tree, self.layout.abstract_tree, self._leaf_mask))

    def restrict_prox_term(self, prox_term: ProxTerm) -> ProxTerm:
        zeros = self.layout.unflatten(jnp.zeros(self.layout.size, tree.get_working_dtype(self.layout.leaves)))
        return prox_term._replace(
            layout=self.restricted_layout,
            constraint=self._restrict_operator(prox_term.constraint, zeros, self._leaf_mask),
            penalty=self._restrict_operator(prox_term.penalty, zeros, self._leaf_mask),
        )

    def _restrict_tree(self, x: Tree, leaf_mask: Tree) -> Tree:
        def restrict_leaf(leaf: Array, has_features: bool) -> Array:
            if not has_features:
                return leaf
            return jnp.take(leaf, self.slice_indices, self.features.axis, mode="fill", fill_value=0)

        return tree.map(restrict_leaf, x, leaf_mask)

    def _restrict_operator(self, operator: Any, zeros: Tree, leaf_mask: Tree) -> Any:
        """Restricts the parameters of a set or a penalty. `zeros` has the shapes of the subtree on which it acts."""
        if not any(tree.leaves(leaf_mask)):
            return operator
        if isinstance(operator, TreeOperator):
            return operator._replace(parts=operator.map_parts(self._restrict_operator, zeros, leaf_mask))
        if isinstance(operator, Simplex):
            # An empty slot has a zero gradient, and could attract part of the total. Its upper bound is set to 0.
            upper_bounds = self._restrict_tree(tree.map(lambda leaf: leaf + jnp.inf, zeros), leaf_mask)
            return operator & Box(0.0, upper_bounds)
        if isinstance(operator, GroupLasso):
            return self._restrict_group_lasso(operator, zeros, leaf_mask)

        def restrict_entrywise_parameter(value: Tree, name: str) -> Tree:
            if _is_scalar_or_none(value):
                return value
            return self._restrict_tree(tree.broadcast_parameter(value, zeros, name), leaf_mask)

        return operator.map_parameters(lambda value, _: value, restrict_entrywise_parameter)

    def _restrict_group_lasso(self, penalty: GroupLasso, zeros: Tree, leaf_mask: Tree) -> GroupLasso:
        groups = penalty.groups
        if groups.labels is not None:
            labels = self._restrict_tree(tree.unravel(jnp.asarray(groups.labels), zeros), leaf_mask)
            return penalty._replace(groups=groups._replace(labels=tree.ravel(labels)))
        if _is_scalar_or_none(penalty.weight):
            return penalty
        group_weights = tree.broadcast_parameter(penalty.weight, groups.compute_norms(zeros), "weight")
        entry_weights = tree.broadcast_parameter(groups.broadcast(group_weights, zeros), zeros, "weight")
        restricted_weights = self._restrict_tree(entry_weights, leaf_mask)
        return penalty._replace(weight=groups.reduce(lambda reductions, w: reductions.max(w), restricted_weights))


def _is_scalar_or_none(value: Tree) -> bool:
    return value is None or (jax.tree_util.all_leaves([value]) and jnp.ndim(value) == 0)


class CompositeObjective(Node):
    """The full objective, with X in a format of `column_storage`. On a CPU that multiplies much faster than a BCOO."""

    static = ("composite", "layout")

    def __init__(self, composite: LinearComposite, layout: Layout, constants: list[Array], matrix: Any) -> None:
        self.composite = composite
        self.layout = layout
        self.constants = constants  # of the outer function
        self.matrix = matrix

    def __call__(self, x: Array) -> Array:
        return self.composite.evaluate_outer(self.constants, self.matrix.multiply(self._get_coefficients(x)), x)

    def value_and_grad(self, x: Array) -> tuple[Array, Array]:
        return self.evaluate_from_product(self.matrix.multiply(self._get_coefficients(x)), x)

    def evaluate_from_product(self, z: Array, x: Array) -> tuple[Array, Array]:
        """Returns the value and the gradient at `x`, given z = Xw."""
        evaluate_outer = functools.partial(self.composite.evaluate_outer, self.constants)
        value, (z_gradient, x_gradient) = jax.value_and_grad(evaluate_outer, (0, 1))(z, x)
        (w_gradient,) = jax.linear_transpose(self._get_coefficients, x)(self.matrix.multiply_transposed(z_gradient))
        return value, x_gradient + w_gradient

    def _get_coefficients(self, x: Array) -> Array:
        return group_by_feature(x, self.layout, self.composite.features).reshape(self.composite.matrix_shape[1], -1)


class OuterArguments(NamedTuple):
    """The arguments of the outer function g, or derivatives with respect to them."""

    z: Array  # Xw
    x: Array  # the restricted vector


class RestrictedObjective(Node):
    """The objective as a function of the restricted vector.

    It implements its own derivatives, because the products with `submatrix` do not support reverse mode.
    """

    static = ("composite",)

    def __init__(
        self, composite: LinearComposite, constants: list[Array], submatrix: Any, working_set: FeatureSubset
    ) -> None:
        self.composite = composite
        self.constants = constants
        self.submatrix = submatrix
        self.working_set = working_set

    def __call__(self, x: Array) -> Array:
        return self._evaluate_outer(self.compute_outer_arguments(x))

    def value_and_grad(self, x: Array) -> tuple[Array, Array]:
        value, outer_gradient = jax.value_and_grad(self._evaluate_outer)(self.compute_outer_arguments(x))
        return value, self._pull_back(outer_gradient)

    def compute_outer_arguments(self, x: Array) -> OuterArguments:
        return OuterArguments(z=self.submatrix.multiply(self._get_coefficients(x)), x=x)

    def make_hessian(self, x: Array) -> tuple[LinearMap, Array]:
        """Returns the Hessian-vector product and an estimate of the diagonal, exact for a sum of per-row losses."""
        arguments = self.compute_outer_arguments(x)
        _, linearized_gradient = jax.linearize(jax.grad(self._evaluate_outer), arguments)
        probe = sample_rademacher(0, arguments.z.shape, x.dtype)

        def multiply_outer_hessian(direction: OuterArguments) -> OuterArguments:
            return tree.map(
                lambda product: jnp.where(jnp.isfinite(product), product, 0), linearized_gradient(direction)
            )

        def multiply_x_block(direction: Array) -> Array:
            return multiply_outer_hessian(OuterArguments(z=jnp.zeros_like(probe), x=direction)).x

        def multiply_hessian(direction: Array) -> Array:
            return self._pull_back(multiply_outer_hessian(self.compute_outer_arguments(direction)))

        z_diagonal = abs(multiply_outer_hessian(OuterArguments(z=probe, x=jnp.zeros_like(x))).z)
        non_feature_count = x.size - self._get_coefficients(x).size
        if non_feature_count > 1:
            x_diagonal = estimate_hessian_diagonal(multiply_x_block, jnp.zeros_like(x))[0]
        else:
            x_diagonal = abs(multiply_x_block(jnp.ones_like(x)))
        return multiply_hessian, self._pull_back(OuterArguments(z=z_diagonal, x=x_diagonal), power=2)

    def _get_coefficients(self, x: Array) -> Array:
        """Returns w, with one row for each column of `submatrix`."""
        slots = self.working_set.restricted_features
        entries = group_by_feature(x, self.working_set.restricted_layout, slots)
        return entries.reshape(slots.count * slots.columns_per_feature, -1)

    def _evaluate_outer(self, arguments: OuterArguments) -> Array:
        return self.composite.evaluate_outer(self.constants, arguments.z, self.working_set.expand_vector(arguments.x))

    def _pull_back(self, cotangent: OuterArguments, power: int = 1) -> Array:
        """Applies the transpose of `compute_outer_arguments`, with each matrix entry raised to `power`."""
        scatter_coefficients = jax.linear_transpose(self._get_coefficients, cotangent.x)
        (coefficient_cotangent,) = scatter_coefficients(self.submatrix.multiply_transposed(cotangent.z, power))
        return cotangent.x + coefficient_cotangent
