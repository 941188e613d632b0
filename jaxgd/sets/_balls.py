"""Norm balls and the simplex.

The simplex, the l1 ball and the group-l1 ball apply a threshold, max(v − θ, 0), to the entries, their magnitudes or
the group norms. The l2 ball rescales x − center. In a diagonal metric, each needs a search for one multiplier.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from jaxgd._backend import control_flow
from jaxgd._jaxpr.custom_derivatives import differentiate_implicitly, make_entrywise_solver
from jaxgd._linalg.secular import MAX_NEWTON_STEPS, GroupReductions, solve_secular_equation
from jaxgd._prox.groups import Groups
from jaxgd._prox.operator import ParameterCheck, compute_reference_step, make_non_negative_check
from jaxgd._utils import tree, validation
from jaxgd._utils.tree import Tree
from jaxgd.sets._base import LOWER_BOUND_ULPS, Set
from jaxgd.sets._box import compute_phase
from jaxgd.sets._knapsack import make_uniform_bound, project_knapsack
from jaxgd.sets._radius import SetWithCenter, SetWithRadius
from jaxgd.sets._threshold import threshold_to_sum

_L1_LOWER_BOUND_ULPS = 6  # the relative rounding margin of radius·‖gradient‖∞, in multiples of eps
_GROUP_WEIGHT_ULPS = 8  # the relative rounding error of the group lasso weight, in multiples of eps


def make_argmax_one_hot(values: Tree) -> Tree:
    """Returns 1 at the first largest entry of `values`, and 0 elsewhere."""
    flat = tree.ravel(values)
    return tree.unravel((jnp.arange(flat.size) == jnp.argmax(flat)).astype(flat.dtype), values)


def _project_on_simplex_in_metric(x: Tree, min_total: Array | float, max_total: Array | float, steps: Tree) -> Tree:
    lower = make_uniform_bound(x, 0)
    upper = make_uniform_bound(x, jnp.inf)
    return project_knapsack(x, lower, upper, None, min_total, max_total, steps)


class Simplex(Set):
    """x ≥ 0 and Σx = total. The projection is max(x − θ, 0), for one threshold θ. An entry of −inf is masked out.

    Args:
        total: The sum of the entries.

    Raises:
        ValueError: If `total` is negative or not finite, or x has no entries.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import sets
        >>> print(np.array(sets.Simplex()([1, 0.5, -1])).round(3))
        [0.75 0.25 0.  ]

    References:
        Parikh and Boyd, "Proximal algorithms", Foundations and Trends in Optimization, 2014, §6.2.5.
    """

    per_slice = ("total",)
    supports_complex = False
    requires_entries = True

    def __init__(self, total: ArrayLike = 1.0) -> None:
        self.total = validation.check_parameter(total, "total")
        self._validate_parameters()

    def _conditions(self) -> list[ParameterCheck]:
        return [make_non_negative_check(self.total, "total")]

    def project(self, x: Tree) -> Tree:
        return threshold_to_sum(x, self.total)[0]

    def _compute_diagonal_prox(self, x: Tree, steps: Tree) -> Tree:
        return _project_on_simplex_in_metric(x, self.total, self.total, steps)

    def lowest(self, direction: Tree) -> Tree:
        return tree.scale(make_argmax_one_hot(tree.scale(direction, -1)), self.total)

    def compute_linear_lower_bound(self, gradient: Tree, x: Tree) -> Array:
        # The gradient is measured from its least entry, so that a common offset adds little rounding error.
        min_entry = -tree.find_max(tree.scale(gradient, -1))
        margin = LOWER_BOUND_ULPS * tree.get_eps(x)
        shifted_dot, x_sum = tree.sum_terms_fused(lambda g, x: ((g - min_entry) * x, x), gradient, x)
        minimum = min_entry * (self.total - x_sum) - shifted_dot
        return minimum - margin * (abs(shifted_dot) + abs(min_entry) * self.total / 2)

    def compute_diameter(self, x: Tree) -> Array:
        return jnp.asarray(self.total * (2**0.5 if tree.size(x) > 1 else 0), tree.get_working_dtype(x))


class L1Ball(SetWithCenter):
    """Σ|xᵢ − centerᵢ| ≤ radius. The projection is soft thresholding, with the threshold that meets the radius.

    Args:
        radius: A scalar.
        center: A scalar, or shaped like x. By default the origin.

    Raises:
        ValueError: If `radius` is negative or NaN, or `center` is not finite.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import sets
        >>> print(np.array(sets.L1Ball(2)([2, -1, 0.25])).round(3))
        [ 1.5 -0.5  0. ]

    References:
        Parikh and Boyd, "Proximal algorithms", Foundations and Trends in Optimization, 2014, §6.5.2.
    """

    def project(self, x: Tree) -> Tree:
        displacement = self.subtract_center(x)
        magnitudes, is_inside = threshold_to_sum(tree.map(abs, displacement), self.radius, at_most=True)
        y = tree.map(lambda d, magnitude: compute_phase(d) * magnitude, displacement, magnitudes)
        return tree.where(is_inside, x, self.add_center(y))

    def _compute_diagonal_prox(self, x: Tree, steps: Tree) -> Tree:
        signs = tree.map(lambda d: jnp.where(d < 0, -1, 1).astype(d.dtype), self.subtract_center(x))
        magnitudes = tree.map(jnp.multiply, signs, self.subtract_center(x))
        magnitudes = _project_on_simplex_in_metric(magnitudes, -jnp.inf, self.radius, steps)
        return self.add_center(tree.map(jnp.multiply, signs, magnitudes))

    def lowest(self, direction: Tree) -> Tree:
        one_hot = make_argmax_one_hot(tree.map(abs, direction))
        return self.add_center(tree.map(lambda g, mask: -self.radius * mask * compute_phase(g), direction, one_hot))

    def compute_linear_lower_bound(self, gradient: Tree, x: Tree) -> Array:
        support_value = self.radius * tree.find_max(tree.map(abs, gradient))
        margin = _L1_LOWER_BOUND_ULPS * tree.get_eps(x)
        return -support_value * (1 + margin) - tree.dot(gradient, self.subtract_center(x))


class GroupL1Ball(SetWithRadius):
    """Σ ‖x_g‖ ≤ radius, over groups g of entries: the constraint form of the group lasso.

    Args:
        radius: A scalar.
        groups: Each entry's label.
        axis: Without `groups`, each slice along it is a group. By default each row is one.

    Raises:
        TypeError: If `groups` is traced, or `axis` is not an integer or a tuple of them.
        ValueError: If `radius` is negative or NaN, or `groups` or `axis` does not match x.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import sets
        >>> print(np.array(sets.GroupL1Ball(1, groups=[0, 0, 1])([3, 4, 1])).round(3))
        [0.6 0.8 0. ]
    """

    def __init__(self, radius: ArrayLike = 1.0, groups: Tree = None, *, axis: int | tuple[int, ...] = -1) -> None:
        self.groups = Groups(groups, axis)
        super().__init__(radius)

    def project(self, x: Tree) -> Tree:
        norms = self.groups.compute_norms(x)
        target_norms, is_inside = threshold_to_sum(norms, self.radius, at_most=True)
        return tree.where(is_inside, x, self.groups.rescale_to_norms(x, norms, target_norms))

    def _compute_diagonal_prox(self, x: Tree, steps: Tree) -> Tree:
        radius = jnp.asarray(self.radius, tree.get_working_dtype(x))
        steps = tree.scale(steps, 1 / compute_reference_step(steps))
        y = differentiate_implicitly(
            _find_group_weight, _evaluate_group_system, make_entrywise_solver, self.groups, x, steps, radius
        )
        return tree.where(_sum_entries(self.groups.compute_norms(x)) < radius, x, y)

    def lowest(self, direction: Tree) -> Tree:
        norms = self.groups.compute_norms(direction)
        return self.groups.rescale_to_norms(direction, norms, tree.scale(make_argmax_one_hot(norms), -self.radius))


class _GroupWeightState(NamedTuple):
    weight: Array
    next_weight: Array
    norms: Tree  # of the groups of the proximal map at `weight`
    norm_derivatives: Tree  # with respect to the weight


def _sum_entries(values: Tree) -> Array:
    return tree.sum_terms(lambda leaf: leaf, values)


def _find_group_weight(groups: Groups, x: Tree, steps: Tree, radius: Array) -> tuple[Tree, Array, Array]:
    """Finds the weight at which the group lasso's proximal map has group norms that sum to `radius`.

    That sum is convex in the weight, so Newton's method from 0 needs no safeguard. Returns the projection, and the
    weight as both the root and the auxiliary data of `differentiate_implicitly`.
    """
    margin = _GROUP_WEIGHT_ULPS * tree.get_eps(x)

    def compute_norms(weight: Array) -> Tree:
        return groups.compute_prox_norms(x, tree.scale(steps, weight))

    def take_newton_step(state: _GroupWeightState) -> tuple[_GroupWeightState, Array]:
        weight = state.next_weight
        norms, derivatives = jax.jvp(compute_norms, (weight,), (jnp.ones_like(weight),))
        # The margin keeps the weight below the root, so that some group stays nonzero however far x is.
        next_weight = (weight + (radius - _sum_entries(norms)) / _sum_entries(derivatives)) * (1 - margin)
        state = _GroupWeightState(weight=weight, next_weight=next_weight, norms=norms, norm_derivatives=derivatives)
        return state, next_weight > weight * (1 + margin)

    zero = jnp.zeros_like(radius)
    norms = groups.compute_norms(x)
    initial = _GroupWeightState(weight=zero, next_weight=zero, norms=norms, norm_derivatives=norms)
    final = control_flow.run_do_while(take_newton_step, initial, MAX_NEWTON_STEPS)

    # The last step is taken on the norms themselves, which resolves what the weight's precision cannot.
    lower = make_uniform_bound(final.norms, 0)
    norm_steps = tree.map(abs, final.norm_derivatives)
    target_norms = project_knapsack(final.norms, lower, final.norms, None, -jnp.inf, radius, norm_steps)
    y = groups.compute_prox(x, tree.scale(steps, final.weight), target_norms)
    return groups.rescale_to_norms(y, groups.compute_norms(y), target_norms), final.weight, final.weight


def _evaluate_group_system(
    solved_weight: Array, weight: Array, groups: Groups, x: Tree, steps: Tree, radius: Array
) -> tuple[Array, Tree]:
    """Returns the residual whose root is the weight, and the projection as a function of `weight`."""
    thresholds = tree.scale(steps, weight)
    norms = groups.compute_prox_norms(x, thresholds)
    residual = jnp.where(solved_weight == 0, weight, _sum_entries(norms) - radius)
    return residual, groups.compute_prox(x, thresholds, norms)


class L2Ball(SetWithCenter):
    """‖x − center‖ ≤ radius. The projection moves an outside point radially toward the centre.

    Args:
        radius: A scalar.
        center: A scalar, or shaped like x. By default the origin.

    Raises:
        ValueError: If `radius` is negative or NaN, or `center` is not finite.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import sets
        >>> print(np.array(sets.L2Ball(1)([3, 4])).round(3))
        [0.6 0.8]

    References:
        Parikh and Boyd, "Proximal algorithms", Foundations and Trends in Optimization, 2014, §6.5.1.
    """

    def project(self, x: Tree) -> Tree:
        displacement = self.subtract_center(x)
        scale, scaled_norm = tree.compute_scaled_norm(displacement)
        is_inside = jax.lax.stop_gradient((scaled_norm <= self.radius * scale) & (self.radius > 0))
        ratio = jnp.where(is_inside, 1, self.radius) / jnp.where(is_inside | (scaled_norm == 0), 1, scaled_norm)
        y = self.add_center(tree.scale(tree.scale(displacement, jnp.where(is_inside, 1, scale)), ratio))
        return y if self.center is None else tree.where(is_inside, x, y)

    def _compute_diagonal_prox(self, x: Tree, steps: Tree) -> Tree:
        # y − center = weights∘(x − center) / (weights + λ), where λ solves the secular equation ‖y − center‖ = radius.
        displacement = tree.ravel(self.subtract_center(x))
        weights = compute_reference_step(steps) / tree.ravel(steps)
        is_singleton = self.radius == 0
        numerators = weights * (displacement / jnp.where(is_singleton, 1, self.radius))
        multiplier = solve_secular_equation(GroupReductions(), numerators, weights)
        shrink_factors = jnp.where(is_singleton, 0, weights / (weights + multiplier))
        y = self.add_center(tree.unravel(displacement * shrink_factors, x))
        is_inside = (multiplier == 0) & ~jnp.asarray(is_singleton)
        return tree.where(is_inside, x, y)

    def lowest(self, direction: Tree) -> Tree:
        return self.add_center(tree.scale(tree.normalize(direction), -self.radius))
