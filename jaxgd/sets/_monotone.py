"""Monotone sequences. The projection is isotonic regression, computed by the taut string algorithm."""

from jaxgd._prox.taut_string import fit_piecewise_constant, fit_weighted_piecewise_constant
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.sets._base import Set


class Monotone(Set):
    """x₁ ≤ x₂ ≤ …, or the reverse. The projection is isotonic regression.

    Args:
        increasing: False gives x₁ ≥ x₂ ≥ ….

    Examples:
        >>> import numpy as np
        >>> from jaxgd import sets
        >>> print(np.array(sets.Monotone()([1, 4, 2])).round(3))
        [1. 3. 3.]
    """

    static = ("increasing",)
    supports_complex = False

    def __init__(self, increasing: bool = True) -> None:
        self.increasing = bool(increasing)

    def project(self, x: Tree) -> Tree:
        sign = 1 if self.increasing else -1
        fitted = fit_piecewise_constant(sign * tree.ravel(x), 0.0, nondecreasing=True)
        return tree.unravel(sign * fitted, x)

    def _compute_diagonal_prox(self, x: Tree, steps: Tree) -> Tree:
        sign = 1 if self.increasing else -1
        fitted = fit_weighted_piecewise_constant(sign * tree.ravel(x), tree.ravel(steps), 0.0, nondecreasing=True)
        return tree.unravel(sign * fitted, x)
