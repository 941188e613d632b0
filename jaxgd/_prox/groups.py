"""A partition of the entries of x into groups, for the group-l1 ball and the group lasso."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd._linalg.secular import GroupReductions, solve_secular_equation
from jaxgd._utils import tree, validation
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree

_MAX_UNROLLED_GROUP_SIZE = 4  # up to this size, XLA runs an unrolled reduction much faster than a reduce operation


class Groups(Node):
    """Groups given by one label for each entry of x or, if `labels` is None, by the slices along `axis`."""

    static = ("count", "axes")

    def __init__(self, labels: Tree, axis: int | tuple[int, ...]) -> None:
        self.axes = validation.check_axes(axis)
        if tree.is_traced(labels):
            raise TypeError("groups determines the number of groups, so it cannot be traced.")
        if labels is None:
            self.count = 0
            self.labels = None
        else:
            flat_labels = np.concatenate([np.ravel(leaf) for leaf in tree.leaves(labels)])
            unique_labels, group_indices = np.unique(flat_labels, return_inverse=True)
            self.count = len(unique_labels)
            self.labels = group_indices.reshape(-1)

    def reduce(self, function: Callable[..., Array], x: Tree, *others: Tree) -> Tree:
        """Returns one value for each group, from `function(reductions, x, *others)`. `others` are shaped like x."""
        if self.labels is None:
            return tree.map(lambda leaf, *rest: function(self._make_axis_reductions(leaf), leaf, *rest), x, *others)
        if self.labels.size != tree.size(x):
            raise ValueError(f"groups has {self.labels.size} labels, but x has {tree.size(x)} entries.")
        reductions = GroupReductions(
            # A working set has empty groups, for which segment_max gives -inf.
            max=lambda v: jnp.maximum(jax.ops.segment_max(v, self.labels, self.count), 0),
            sum=lambda v: jax.ops.segment_sum(v, self.labels, self.count),
            broadcast=lambda v: v[self.labels],
        )
        return function(reductions, *map(tree.ravel, (x, *others)))

    def _make_axis_reductions(self, leaf: Array) -> GroupReductions:
        axes = validation.resolve_axes(self.axes, leaf.shape)
        reductions = GroupReductions(
            max=lambda v: v.max(axes, initial=0),
            sum=lambda v: v.sum(axes),
            broadcast=lambda v: jnp.expand_dims(v, axes),
        )
        if len(axes) == 1 and 0 < leaf.shape[axes[0]] <= _MAX_UNROLLED_GROUP_SIZE:
            return reductions._replace(
                max=lambda v: functools.reduce(jnp.maximum, jnp.unstack(v, axis=axes[0])),
                sum=lambda v: functools.reduce(jnp.add, jnp.unstack(v, axis=axes[0])),
            )
        return reductions

    def broadcast(self, values: Tree, x: Tree) -> Tree:
        """Returns a pytree that broadcasts against `x` and has each group's value at each of its entries."""
        if self.labels is not None:
            return tree.unravel(values[self.labels], x)
        return tree.map(lambda v, leaf: jnp.expand_dims(v, validation.resolve_axes(self.axes, leaf.shape)), values, x)

    def compute_norms(self, x: Tree) -> Tree:
        """Returns the l2 norm of each group, with derivative 0 at 0."""
        return self.reduce(_compute_group_norms, x)

    def compute_prox_norms(self, x: Tree, thresholds: Tree) -> Tree:
        """Returns the group norms of `compute_prox(x, thresholds)`, each the root of a secular equation."""
        return self.reduce(solve_secular_equation, x, thresholds)

    def compute_prox(self, x: Tree, thresholds: Tree, prox_norms: Tree = None) -> Tree:
        """Returns argmin Σ ‖y_g‖ + Σ (yᵢ − xᵢ)² / (2·thresholdsᵢ), which is yᵢ = xᵢ‖y_g‖ / (‖y_g‖ + thresholdsᵢ).

        `prox_norms` are the ‖y_g‖, if the caller has them.
        """
        if prox_norms is None:
            prox_norms = self.compute_prox_norms(x, thresholds)

        def shrink_leaf(x: Array, norm: Array, threshold: Array) -> Array:
            # The two forms are equal. Each is used where its derivative has no cancellation.
            denominator = jnp.where(threshold == 0, 1, norm + threshold)
            shrinks_little = (norm > threshold) | (threshold == 0)
            return jnp.where(shrinks_little, x - x * (threshold / denominator), x * (norm / denominator))

        return tree.map(shrink_leaf, x, self.broadcast(prox_norms, x), thresholds)

    def rescale_to_norms(self, x: Tree, norms: Tree, target_norms: Tree) -> Tree:
        """Scales each group of `x` from its norm in `norms` to that in `target_norms`."""
        divisors = self.broadcast(tree.map(lambda norm: jnp.where(norm > 0, norm, 1), norms), x)
        return tree.map(lambda x, divisor, target: x / divisor * target, x, divisors, self.broadcast(target_norms, x))


def _compute_group_norms(reductions: GroupReductions, x: Array) -> Array:
    # Dividing by the largest magnitude keeps the squares in range.
    max_magnitude = reductions.max(abs(lax.stop_gradient(x)))
    scaled = x / reductions.broadcast(jnp.where(max_magnitude > 0, max_magnitude, 1)).astype(x.dtype)
    is_nonzero = max_magnitude > 0
    sum_of_squares = reductions.sum(tree.compute_dot_terms(scaled, scaled))
    return max_magnitude * jnp.sqrt(jnp.where(is_nonzero, sum_of_squares, 1))
