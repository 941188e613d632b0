"""The built-in penalties, each with its value and its exact proximal map."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._linalg import spectral
from jaxgd._prox.groups import Groups
from jaxgd._prox.operator import MatrixOperator, ParameterCheck, make_non_negative_check
from jaxgd._prox.taut_string import fit_piecewise_constant, fit_weighted_piecewise_constant
from jaxgd._utils import tree, validation
from jaxgd._utils.tree import Tree
from jaxgd.penalties._base import Penalty
from jaxgd.penalties._conjugate_bound import ConjugateBound, bound_elastic_net_conjugate, bound_entrywise_conjugate
from jaxgd.sets._box import compute_phase


def _soft_threshold(magnitude: Array, threshold: ArrayLike) -> Array:
    """Returns max(magnitude − threshold, 0) for magnitude ≥ 0. If `threshold` is 0, the derivative is 1 even at 0."""
    return jnp.where((magnitude <= threshold) & (threshold > 0), 0, magnitude - threshold)


def is_scalar(parameter: Tree) -> bool:
    return jax.tree_util.all_leaves([parameter]) and jnp.ndim(parameter) == 0


class WeightedPenalty(Penalty):
    """A penalty with one non-negative parameter, `weight`."""

    is_homogeneous: ClassVar[bool] = True

    def __init__(self, weight: Tree = 1.0) -> None:
        self.weight = validation.check_parameter(weight, "weight")
        self._validate_parameters()

    def _conditions(self) -> list[ParameterCheck]:
        return [make_non_negative_check(self.weight, "weight")]


class L1(WeightedPenalty):
    """Σ weightᵢ |xᵢ|, the lasso penalty. Its proximal map is soft thresholding.

    Args:
        weight: A scalar, an array, or a pytree like x.

    Raises:
        ValueError: If `weight` is negative or not finite, or does not broadcast against x.

    Examples:
        >>> from jaxgd import penalties
        >>> print(penalties.L1(1).prox([3, 0.5]))
        [2. 0.]

    References:
        Parikh and Boyd, "Proximal algorithms", Foundations and Trends in Optimization, 2014, §6.5.2.
    """

    per_entry = ("weight",)
    is_leafwise = True
    is_entrywise = True

    def evaluate(self, x: Tree) -> Array:
        weights = tree.broadcast_parameter(self.weight, x, "weight")
        return tree.sum_terms(lambda weight, x: weight * tree.compute_dot_terms(compute_phase(x), x), weights, x)

    def shrink(self, x: Tree, step: ArrayLike) -> Tree:
        return self._compute_diagonal_prox(x, tree.map(lambda _: step, x))

    def _compute_diagonal_prox(self, x: Tree, steps: Tree) -> Tree:
        def threshold_leaf(x: Array, step: Array, weight: Array) -> Array:
            is_zeroed = (abs(x) <= step * weight) & (weight > 0)
            return jnp.where(is_zeroed, 0, x - step * weight * compute_phase(x))

        return tree.map(threshold_leaf, x, steps, tree.broadcast_parameter(self.weight, x, "weight"))

    def compute_conjugate_bound(self, gradient: Tree, error_bound: ArrayLike) -> ConjugateBound:
        return bound_entrywise_conjugate(gradient, error_bound, l1=self.weight, l2=0.0)

    def preserves_subgradients(self, other: Penalty) -> bool:
        # Soft thresholding reverses no sign and, with one threshold for all entries, the order of no two entries.
        return isinstance(other, L1) or (isinstance(other, TotalVariation) and is_scalar(self.weight))


class SquaredL2(WeightedPenalty):
    """Σ weightᵢ |xᵢ|² / 2, the ridge penalty. Its proximal map is x / (1 + step · weight).

    Args:
        weight: A scalar, an array, or a pytree like x.

    Raises:
        ValueError: If `weight` is negative or not finite, or does not broadcast against x.

    Examples:
        >>> from jaxgd import penalties
        >>> print(penalties.SquaredL2(1).prox([4, 2]))
        [2. 1.]
    """

    per_entry = ("weight",)
    is_leafwise = True
    is_entrywise = True
    is_homogeneous = False

    def evaluate(self, x: Tree) -> Array:
        weights = tree.broadcast_parameter(self.weight, x, "weight")
        return tree.sum_terms(lambda weight, x: weight * tree.compute_dot_terms(x, x), weights, x) / 2

    def shrink(self, x: Tree, step: ArrayLike) -> Tree:
        return self._compute_diagonal_prox(x, tree.map(lambda _: step, x))

    def _compute_diagonal_prox(self, x: Tree, steps: Tree) -> Tree:
        weights = tree.broadcast_parameter(self.weight, x, "weight")
        return tree.map(lambda x, step, weight: x / (1 + step * weight), x, steps, weights)

    def compute_conjugate_bound(self, gradient: Tree, error_bound: ArrayLike) -> ConjugateBound:
        return bound_entrywise_conjugate(gradient, error_bound, l1=0.0, l2=self.weight)

    def preserves_subgradients(self, other: Penalty) -> bool:
        # The proximal map multiplies each entry by a positive factor, which a scalar weight makes the same for all.
        return isinstance(other, L1) or (other.is_homogeneous and is_scalar(self.weight))


class ElasticNet(Penalty):
    """l1 · Σ|xᵢ| + l2 · Σ|xᵢ|² / 2. Its proximal map soft-thresholds, and then divides by 1 + step · l2.

    Args:
        l1: A scalar, an array, or a pytree like x.
        l2: A scalar, an array, or a pytree like x.

    Raises:
        ValueError: If `l1` or `l2` is negative or not finite, or does not broadcast against x.

    Examples:
        >>> from jaxgd import penalties
        >>> print(penalties.ElasticNet(1, 1).prox([3, 0.5]))
        [1. 0.]

    References:
        Parikh and Boyd, "Proximal algorithms", Foundations and Trends in Optimization, 2014, §6.5.3.
    """

    per_entry = ("l1", "l2")
    is_leafwise = True
    is_entrywise = True

    def __init__(self, l1: Tree, l2: Tree) -> None:
        self.l1 = validation.check_parameter(l1, "l1")
        self.l2 = validation.check_parameter(l2, "l2")
        self._validate_parameters()

    def _conditions(self) -> list[ParameterCheck]:
        return [make_non_negative_check(self.l1, "l1"), make_non_negative_check(self.l2, "l2")]

    def evaluate(self, x: Tree) -> Array:
        return L1(self.l1).evaluate(x) + SquaredL2(self.l2).evaluate(x)

    def shrink(self, x: Tree, step: ArrayLike) -> Tree:
        return SquaredL2(self.l2).shrink(L1(self.l1).shrink(x, step), step)

    def _compute_diagonal_prox(self, x: Tree, steps: Tree) -> Tree:
        return SquaredL2(self.l2).apply_prox(L1(self.l1).apply_prox(x, steps=steps), steps=steps)

    def compute_conjugate_bound(self, gradient: Tree, error_bound: ArrayLike) -> ConjugateBound:
        return bound_entrywise_conjugate(gradient, error_bound, l1=self.l1, l2=self.l2)

    def get_elementary_terms(self) -> tuple[Penalty, ...]:
        return L1(self.l1), SquaredL2(self.l2)


class GroupLasso(WeightedPenalty):
    """Σ weight_g ‖x_g‖, over groups g of entries. Its proximal map soft-thresholds each group's norm.

    Args:
        weight: A scalar, or one for each group, in the order of the sorted labels.
        groups: Each entry's label.
        axis: Without `groups`, each slice along it is a group. By default each row is one.

    Raises:
        TypeError: If `groups` is traced, or `axis` is not an integer or a tuple of them.
        ValueError: If `weight` is negative or not finite, or an argument does not match the shape of x.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import penalties
        >>> print(np.array(penalties.GroupLasso(2.5, groups=[0, 0, 1]).prox([3, 4, 1])).round(3))
        [1.5 2.  0. ]

    References:
        Parikh and Boyd, "Proximal algorithms", Foundations and Trends in Optimization, 2014, §6.5.4.
    """

    def __init__(self, weight: Tree = 1.0, groups: Tree = None, *, axis: int | tuple[int, ...] = -1) -> None:
        self.groups = Groups(groups, axis)
        super().__init__(weight)

    def _broadcast_weight(self, norms: Tree) -> Tree:
        return tree.broadcast_parameter(self.weight, norms, "weight (one per group)")

    def evaluate(self, x: Tree) -> Array:
        norms = self.groups.compute_norms(x)
        return tree.dot(self._broadcast_weight(norms), norms)

    def shrink(self, x: Tree, step: ArrayLike) -> Tree:
        def compute_factor(norm: Array, weight: Array) -> Array:
            return jnp.where(weight == 0, 1, _soft_threshold(norm, step * weight) / jnp.where(norm > 0, norm, 1))

        norms = self.groups.compute_norms(x)
        factors = tree.map(compute_factor, norms, self._broadcast_weight(norms))
        return tree.map(jnp.multiply, x, self.groups.broadcast(factors, x))

    def _compute_diagonal_prox(self, x: Tree, steps: Tree) -> Tree:
        weights = self._broadcast_weight(self.groups.compute_norms(x))
        thresholds = tree.map(jnp.multiply, steps, self.groups.broadcast(weights, x))
        return self.groups.compute_prox(x, thresholds)

    def preserves_subgradients(self, other: Penalty) -> bool:
        return isinstance(other, L1)  # the proximal map multiplies each entry by a factor of at least 0

    def compute_conjugate_bound(self, gradient: Tree, error_bound: ArrayLike) -> ConjugateBound:
        def broadcast_to_entries(per_group: Tree) -> Tree:
            return tree.broadcast_parameter(self.groups.broadcast(per_group, gradient), gradient, "groups")

        norms = self.groups.compute_norms(gradient)
        bound = bound_elastic_net_conjugate(
            norms, error_bound, l1=self._broadcast_weight(norms), l2=tree.broadcast_parameter(0.0, norms, "weight")
        )
        return bound._replace(
            is_unpenalized=broadcast_to_entries(bound.is_unpenalized),
            activation_ratios=broadcast_to_entries(bound.activation_ratios),
        )


def _compute_singular_values(matrix: Array) -> tuple[Array, Array]:
    """Returns the singular values, or zeros if `matrix` is not finite, and whether it is finite."""
    is_finite = tree.all_finite(matrix)
    return jnp.linalg.svd(jnp.where(is_finite, matrix, 0), compute_uv=False), is_finite


class NuclearNorm(MatrixOperator, WeightedPenalty):
    """weight · the sum of the singular values, of each matrix in x. Its proximal map soft-thresholds them.

    Args:
        weight: A scalar, or one for each matrix of a stack.

    Raises:
        ValueError: If `weight` is negative or not finite; or when applied, if an array has fewer than two axes.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import penalties
        >>> print(np.array(penalties.NuclearNorm(1).prox([[3, 0], [0, 2]]).diagonal()).round(3))
        [2. 1.]

    References:
        Parikh and Boyd, "Proximal algorithms", Foundations and Trends in Optimization, 2014, §6.7.3.
    """

    per_slice = ("weight",)

    def evaluate(self, x: Tree) -> Array:
        def evaluate_matrix(penalty: NuclearNorm, matrix: Array) -> Array:
            singular_values, is_finite = _compute_singular_values(matrix)
            return tree.fill_nan_unless(is_finite, penalty.weight * singular_values.sum())

        return self._per_matrix.sum_parts(evaluate_matrix, x)

    def shrink(self, x: Tree, step: ArrayLike) -> Tree:
        def threshold_spectrum(singular_values: Array, threshold: Array) -> tuple[Array, Array]:
            return _soft_threshold(singular_values, threshold), singular_values >= threshold

        def threshold_matrix(penalty: NuclearNorm, matrix: Array) -> Array:
            return spectral.map_spectrum(threshold_spectrum, matrix, step * penalty.weight)

        return self._per_matrix.map_parts(threshold_matrix, x)

    def compute_conjugate_bound(self, gradient: Tree, error_bound: ArrayLike) -> ConjugateBound:
        def compute_ratio(penalty: NuclearNorm, matrix: Array) -> Array:
            # The dual norm of the nuclear norm is the spectral norm.
            singular_values, is_finite = _compute_singular_values(matrix)
            relative_error = 4 * tree.get_eps(matrix) * min(matrix.shape) ** 0.5
            norm_bound = singular_values[0] * (1 + relative_error) + error_bound
            ratio = jnp.where(is_finite & (penalty.weight > 0), norm_bound / penalty.weight, jnp.inf)
            return jnp.full(matrix.shape, ratio)

        ratios = self._per_matrix.map_parts(compute_ratio, gradient)
        return ConjugateBound(
            values=0.0,
            ratios=ratios,
            is_unpenalized=tree.map(lambda ratio: jnp.zeros(ratio.shape, bool), ratios),
            activation_ratios=ratios,
            error_bounds=error_bound,
        )


class TotalVariation(WeightedPenalty):
    """weight · Σ|xᵢ₊₁ − xᵢ|, along a sequence. For the rows of a matrix, use `.along(-1)`.

    Args:
        weight: A scalar.

    Raises:
        TypeError: When applied, if x is complex.
        ValueError: If `weight` is negative or not finite; or when applied, if an array has two axes longer than 1.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import penalties
        >>> print(np.array(penalties.TotalVariation(1).prox([0, 0, 4])).round(3))
        [0.5 0.5 3. ]

    References:
        Barbero and Sra, "Modular proximal optimization for multidimensional total-variation regularization", JMLR,
        2018, for the proximal map as a taut string.
    """

    per_slice = ("weight",)
    supports_complex = False

    def _flatten_sequence(self, x: Tree) -> Array:
        for leaf in tree.leaves(x):
            if sum(length > 1 for length in leaf.shape) > 1:
                raise ValueError(f"TotalVariation requires a sequence, but x has shape {leaf.shape}. Use .along(axis).")
        return tree.ravel(x)

    def evaluate(self, x: Tree) -> Array:
        return L1(self.weight).evaluate(jnp.diff(self._flatten_sequence(x)))

    def shrink(self, x: Tree, step: ArrayLike) -> Tree:
        y = fit_piecewise_constant(self._flatten_sequence(x), step * self.weight)
        return tree.unravel(y, x)

    def _compute_diagonal_prox(self, x: Tree, steps: Tree) -> Tree:
        y = fit_weighted_piecewise_constant(self._flatten_sequence(x), tree.ravel(steps), self.weight)
        return tree.unravel(y, x)
