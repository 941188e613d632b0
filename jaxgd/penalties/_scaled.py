"""Multiplication of a penalty by a scalar, for regularisation paths."""

from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jaxgd._prox.operator import ParameterCheck, is_built_in, make_non_negative_check
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.penalties._base import Penalty
from jaxgd.penalties._norms import ElasticNet, WeightedPenalty


class ScaledPenalty(Penalty):
    """weight · inner(x), for a user-defined penalty `inner`."""

    def __init__(self, inner: Penalty, weight: ArrayLike) -> None:
        self.inner = inner
        self.weight = weight

    def _conditions(self) -> list[ParameterCheck]:
        return [make_non_negative_check(self.weight, "weight")]

    def evaluate(self, x: Tree) -> Array:
        return self.weight * self.inner.compute_value(x)

    def shrink(self, x: Tree, step: ArrayLike) -> Tree:
        return self.inner.apply_prox(x, step * self.weight)


def scale_penalty(penalty: Tree, factor: ArrayLike) -> Tree:
    """Returns factor · penalty. Built-in penalties keep their class, so the solver still detects their structure."""

    def is_term(node: Any) -> bool:
        return isinstance(node, WeightedPenalty | ElasticNet) or (isinstance(node, Penalty) and not is_built_in(node))

    def scale_term(node: Any) -> Any:
        if not is_term(node):
            return node
        if not is_built_in(node):
            return ScaledPenalty(node, factor)
        weight_names = ("l1", "l2") if isinstance(node, ElasticNet) else ("weight",)
        return node._replace(**{name: tree.scale(getattr(node, name), factor) for name in weight_names})

    return tree.map(scale_term, penalty, is_leaf=is_term)
