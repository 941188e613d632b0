"""The proximal map of a penalty h on a set S: argmin over y in S of step · h(y) + ‖y − x‖² / 2.

It uses a closed form where one is known, then separability over blocks, and otherwise Douglas-Rachford splitting.
"""

from collections.abc import Callable
from typing import Self

from jax import Array
from jax.typing import ArrayLike

from jaxgd._prox.douglas_rachford import compute_prox_of_sum
from jaxgd._prox.operator import Operator, ParameterMap, combine_blockwise
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.penalties._base import Penalty, ZeroPenalty, get_splitting_terms
from jaxgd.penalties._norms import L1, ElasticNet, NuclearNorm, SquaredL2, TotalVariation, is_scalar
from jaxgd.sets import L1Ball, L2Ball, NuclearBall, Simplex, SpectralBall
from jaxgd.sets._base import Set, WholeSpace
from jaxgd.sets._intersection import as_box, has_uniform_bounds, is_box

_DiagonalProx = Callable[[Tree, Tree], Tree]  # (x, steps) ↦ the proximal point


class ConstrainedPenalty(Operator):
    """The sum of `penalty` and the indicator function of `constraint`."""

    def __init__(self, penalty: Penalty, constraint: Set) -> None:
        self.penalty = penalty
        self.constraint = constraint

    def map_parameters(self, map_per_slice: ParameterMap, map_per_entry: ParameterMap) -> Self:
        return self._replace(
            penalty=self.penalty.map_parameters(map_per_slice, map_per_entry),
            constraint=self.constraint.map_parameters(map_per_slice, map_per_entry),
        )

    def compute_value(self, x: Tree) -> Array:
        return self.penalty.compute_value(x)

    def _compute_prox(self, x: Tree, step: ArrayLike) -> Tree:
        penalty = self.penalty
        constraint = self.constraint
        if isinstance(constraint, WholeSpace):
            return penalty.apply_prox(x, step)
        if isinstance(penalty, ZeroPenalty) or _is_prox_composable(penalty, constraint, x):
            return constraint.apply_prox(penalty.apply_prox(x, step))
        if isinstance(penalty, ElasticNet) and is_scalar(penalty.l2):
            # The quadratic term only rescales the point and the step.
            factor = 1 / (1 + step * penalty.l2)
            return ConstrainedPenalty(L1(penalty.l1), constraint).apply_prox(tree.scale(x, factor), step * factor)
        if isinstance(penalty, L1) and constraint.convex and isinstance(constraint, Simplex):
            # The l1 norm is linear on a simplex.
            return constraint.apply_prox(tree.add(x, tree.broadcast_parameter(penalty.weight, x, "weight"), -step))

        blockwise = combine_blockwise([penalty, constraint], x, ConstrainedPenalty)
        if blockwise is not None:
            return blockwise.apply_prox(x, step)
        if not constraint.convex:
            raise ValueError(
                f"No exact method combines {penalty!r} with the non-convex {constraint!r}. "
                "Add the penalty to the objective instead."
            )
        operators = [*get_splitting_terms(penalty), constraint.convert_closures(x)]
        y = compute_prox_of_sum(operators, x, step, merge_zeros=True)
        # y has every operator's exact zeros, but is feasible only to the splitting's tolerance.
        box = as_box(constraint, x)
        return y if box is None else box.apply_prox(y)

    def supports_diagonal_metric(self, x: Tree) -> bool:
        return self._select_diagonal_prox(x) is not None

    def _compute_diagonal_prox(self, x: Tree, steps: Tree) -> Tree:
        prox = self._select_diagonal_prox(x)
        if prox is None:
            return super()._compute_diagonal_prox(x, steps)  # raises
        return prox(x, steps)

    def get_max_scaling_ratio(self, x: Tree) -> Tree:
        return self.constraint.get_max_scaling_ratio(x)

    def _select_diagonal_prox(self, x: Tree) -> _DiagonalProx | None:
        """Returns an exact proximal map in a diagonal metric for points like `x`, or None if none is known."""
        penalty = self.penalty
        constraint = self.constraint
        if not (penalty.supports_diagonal_metric(x) and constraint.supports_diagonal_metric(x)):
            return None
        if _is_diagonal_prox_composable(penalty, constraint):
            return lambda x, steps: constraint.apply_prox(penalty.apply_prox(x, steps=steps), steps=steps)
        if isinstance(penalty, L1) and isinstance(constraint, Simplex):
            return lambda x, steps: constraint.apply_prox(_take_linear_step(x, steps, penalty.weight), steps=steps)
        if isinstance(penalty, SquaredL2):
            return _add_quadratic_term(penalty, ConstrainedPenalty(ZeroPenalty(), constraint), x)
        if isinstance(penalty, ElasticNet):
            return _add_quadratic_term(SquaredL2(penalty.l2), ConstrainedPenalty(L1(penalty.l1), constraint), x)

        blockwise = combine_blockwise([penalty, constraint], x, ConstrainedPenalty)
        if blockwise is None or not blockwise.supports_diagonal_metric(x):
            return None
        return lambda x, steps: blockwise.apply_prox(x, steps=steps)


def _take_linear_step(x: Tree, steps: Tree, weight: Tree) -> Tree:
    """Returns x − steps · weight, the proximal point of the linear function weight · x."""
    return tree.map(lambda x, step, w: x - step * w, x, steps, tree.broadcast_parameter(weight, x, "weight"))


def _add_quadratic_term(quadratic: SquaredL2, remainder: ConstrainedPenalty, x: Tree) -> _DiagonalProx | None:
    """Returns the diagonal proximal map of quadratic + remainder, or None if `remainder` has none.

    The quadratic term only divides both the point and the steps by 1 + steps · weight, as its own proximal map does.
    """
    prox = remainder._select_diagonal_prox(x)
    if prox is None:
        return None
    return lambda x, steps: prox(quadratic.apply_prox(x, steps=steps), quadratic.apply_prox(steps, steps=steps))


def _is_prox_composable(penalty: Penalty, constraint: Set, x: Tree) -> bool:
    """Returns whether the projection of the penalty's proximal point is provably the joint proximal point.

    It is if the projection preserves every subgradient of the penalty, or if the penalty is a multiple of ‖x‖², which
    only rescales the distance.
    """
    if isinstance(penalty, SquaredL2) and is_scalar(penalty.weight):
        return True
    box = as_box(constraint, x)
    if box is not None:
        return penalty.is_entrywise or (isinstance(penalty, TotalVariation) and has_uniform_bounds(box))
    if isinstance(constraint, L2Ball):
        return constraint.center is None and penalty.is_homogeneous
    if isinstance(constraint, L1Ball):
        return constraint.center is None and isinstance(penalty, L1)
    return isinstance(penalty, NuclearNorm) and isinstance(constraint, SpectralBall | NuclearBall)


def _is_diagonal_prox_composable(penalty: Penalty, constraint: Set) -> bool:
    """Returns whether the projection preserves every subgradient of the penalty, in every diagonal metric."""
    if isinstance(penalty, ZeroPenalty) or isinstance(constraint, WholeSpace):
        return True
    if is_box(constraint):
        return penalty.is_entrywise or (isinstance(penalty, TotalVariation) and has_uniform_bounds(constraint))
    return isinstance(penalty, L1) and isinstance(constraint, L1Ball | L2Ball) and constraint.center is None
