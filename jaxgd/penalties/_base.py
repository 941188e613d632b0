"""The base class of penalties, and the penalties that are composed of others: sums, slices, parts and maps."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._prox.douglas_rachford import compute_prox_of_sum
from jaxgd._prox.maps import Composition
from jaxgd._prox.operator import (
    Operator,
    ParameterMap,
    SliceOperator,
    TreeOperator,
    call_in_working_precision,
    combine_blockwise,
    is_built_in,
)
from jaxgd._utils import tree, validation
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree


class Penalty(Operator):
    """A convex term h of the objective, which the solvers handle by its proximal map.

    `h(x)` is its value, `h.prox(x, step)` is argmin step · h(y) + ‖y − x‖²/2, and `h + k` is a sum of penalties. To
    define one, subclass this and implement `evaluate` and `shrink`.

    Examples:
        >>> from jaxgd import penalties
        >>> class Linear(penalties.Penalty):
        ...     def evaluate(self, x):
        ...         return x.sum()
        ...     def shrink(self, x, step):
        ...         return x - step
        >>> print(Linear()([2, 3]), Linear().prox([2, 3]))
        5.0 [1. 2.]
    """

    is_homogeneous: ClassVar[bool] = False  # h(c·x) = c·h(x) for c ≥ 0

    def evaluate(self, x: Tree) -> Array:
        """Returns the value, for a pytree of float arrays of one precision. Users call `h(x)` instead."""
        raise NotImplementedError(f"{type(self).__name__} must define evaluate(self, x).")

    def shrink(self, x: Tree, step: ArrayLike) -> Tree:
        """Returns the proximal point, for a pytree of float arrays of one precision. Users call `prox` instead."""
        raise NotImplementedError(f"{type(self).__name__} must define shrink(self, x, step).")

    @jax.transfer_guard("allow")
    def __call__(self, x: Tree) -> Array:
        return _evaluate_penalty(self, tree.convert_to_floats(x))

    @jax.transfer_guard("allow")
    def prox(self, x: Tree, step: ArrayLike = 1.0) -> Tree:
        """Returns the argmin over y of step · h(y) + ‖y − x‖² / 2."""
        return _apply_prox(self, tree.convert_to_floats(x), validation.check_positive(step, "step", allow_zero=True))

    def along(self, axis: int | tuple[int, ...]) -> "Penalty":
        """Returns the sum of the penalty over the slices along `axis`."""
        return PenaltyAlong(self, axis)

    def of(self, map: Any, *args: Any) -> "MappedPenalty":
        """Returns the penalty `h(map(x, *args))`, for `minimize`. `map` is a function, or a dense or sparse matrix."""
        return MappedPenalty(ZeroPenalty(), Composition(self, map, args))

    def __add__(self, other: Tree) -> "Penalty | MappedPenalty":
        if isinstance(other, MappedPenalty):
            return other + self
        return PenaltySum(self, as_penalty(other))

    def _compute_prox(self, x: Tree, step: ArrayLike) -> Tree:
        return self.shrink(x, step)

    def compute_value(self, x: Tree) -> Array:
        self.validate_point(x)
        if not tree.size(x):
            return super().compute_value(x)
        return self.fill_nan_if_invalid(self.evaluate(x))

    def get_elementary_terms(self) -> tuple["Penalty", ...]:
        """Returns the simplest penalties whose sum is this one."""
        return (self,)

    def preserves_subgradients(self, other: "Penalty") -> bool:
        """Returns whether every subgradient of `other` at x is also one at this penalty's proximal point of x."""
        return False


@jax.jit
def _evaluate_penalty(penalty: Penalty, x: Tree) -> Array:
    return call_in_working_precision(lambda penalty, x: penalty.compute_value(x), penalty, x, shaped_like_x=False)


@jax.jit
def _apply_prox(penalty: Penalty, x: Tree, step: Array) -> Tree:
    def apply_if_step_is_valid(penalty: Penalty, x: Tree, step: Array) -> Tree:
        return tree.fill_nan_unless(step >= 0, penalty.apply_prox(x, step))

    return call_in_working_precision(apply_if_step_is_valid, penalty, x, step)


def as_penalty(penalty: Tree) -> Penalty:
    """Converts a penalty, None, or a pytree of those to a `Penalty`. Raises TypeError for anything else."""
    if isinstance(penalty, Penalty):
        return penalty
    if penalty is None:
        return ZeroPenalty()
    if isinstance(penalty, Operator):
        raise TypeError(f"{penalty!r} is a set, not a penalty. Pass it as constraint=.")
    if isinstance(penalty, Composition):
        raise TypeError(f"{penalty!r} is a functional constraint, not a penalty. Pass it as subject_to=.")
    if isinstance(penalty, MappedPenalty):
        raise TypeError(
            f"{penalty!r} is a penalty on a function of all of x. Only minimize accepts one, as penalty= or as a "
            "term of a sum in penalty=, and not inside a pytree. Otherwise add it to the objective."
        )
    if jax.tree_util.all_leaves([penalty]):
        raise TypeError(
            f"penalty must be one of jaxgd.penalties, or a pytree of those, but got {penalty!r}. "
            "Add any other term to the objective."
        )
    return PerPart(penalty)


class ZeroPenalty(Penalty):
    """h(x) = 0, which stands for `penalty=None`."""

    is_leafwise = True
    is_entrywise = True
    is_homogeneous = True

    def evaluate(self, x: Tree) -> Array:
        return jnp.zeros((), tree.get_working_dtype(x))

    def shrink(self, x: Tree, step: ArrayLike) -> Tree:
        return x

    def _compute_diagonal_prox(self, x: Tree, steps: Tree) -> Tree:
        return x

    def get_elementary_terms(self) -> tuple[Penalty, ...]:
        return ()


class _BlockSeparablePenalty(Penalty):
    """A sum of penalties over slices or parts. The subclass's other base provides `sum_parts` and the proximal map."""

    sum_parts: Callable[..., Array]

    def evaluate(self, x: Tree) -> Array:
        return self.sum_parts(lambda penalty, part: penalty.compute_value(part), x)


class PenaltyAlong(SliceOperator, _BlockSeparablePenalty):
    """The penalty that `h.along(axis)` returns."""


class PerPart(TreeOperator, _BlockSeparablePenalty):
    """The sum of penalties, each on its own part of x.

    Args:
        parts: A pytree prefix of x that holds penalties, or None for a part without one.

    Raises:
        TypeError: If a part is anything else, such as a set or `h.of(map)`.
        ValueError: When applied, if `parts` does not match x.

    Examples:
        >>> from jaxgd import penalties
        >>> print(penalties.PerPart({"w": penalties.L1(2), "b": None})({"w": -3.0, "b": 5.0}))
        6.0
    """

    def __init__(self, parts: Tree) -> None:
        children, structure = tree.flatten_one_level(parts)
        penalties = [as_penalty(child) for child in children]
        super().__init__(structure.unflatten([h.parts if isinstance(h, PerPart) else h for h in penalties]))


class PenaltySum(Penalty):
    """The penalty that `h + k` returns.

    If the proximal map of h preserves the subgradients of k, that of h + k is exactly prox_h ∘ prox_k, as for the
    sparse group lasso and the fused lasso. Terms that cannot be ordered so are left to Douglas-Rachford splitting.
    """

    def __init__(self, *penalties: Penalty) -> None:
        self.terms: tuple[Penalty, ...] = tuple(term for penalty in penalties for term in get_sum_terms(penalty))

    def map_parameters(self, map_per_slice: ParameterMap, map_per_entry: ParameterMap) -> Self:
        return self._replace(terms=tuple(term.map_parameters(map_per_slice, map_per_entry) for term in self.terms))

    def evaluate(self, x: Tree) -> Array:
        return jnp.stack([term.compute_value(x) for term in self.terms]).sum()

    def shrink(self, x: Tree, step: ArrayLike) -> Tree:
        coupled_terms, outer_terms = self._order_terms()
        if coupled_terms:
            blockwise = combine_blockwise(coupled_terms, x, PenaltySum)
            if blockwise is None:
                x = compute_prox_of_sum(coupled_terms, x, step, merge_zeros=True)
            else:
                x = blockwise.apply_prox(x, step)
        for term in outer_terms:
            x = term.apply_prox(x, step)
        return x

    def split_by_child(self, x: Tree) -> list[Penalty] | None:
        parts_by_term = [term.split_by_child(x) for term in self.terms]
        if any(parts is None for parts in parts_by_term):
            return None
        return [_add_penalties(parts) for parts in zip(*parts_by_term, strict=True)]

    def get_elementary_terms(self) -> tuple[Penalty, ...]:
        # A user's subclass may override the proximal map that its base class's terms would compute.
        nested = [term.get_elementary_terms() if is_built_in(term) else (term,) for term in self.terms]
        return tuple(term for terms in nested for term in terms)

    def _order_terms(self) -> tuple[list[Penalty], list[Penalty]]:
        """Returns the terms that need a joint proximal map, and those whose own maps follow it, in that order."""
        coupled_terms = list(self.get_elementary_terms())
        outer_terms: list[Penalty] = []
        while (index := _find_outermost_term(coupled_terms)) is not None:
            outer_terms.insert(0, coupled_terms.pop(index))
        return coupled_terms, outer_terms


def _find_outermost_term(terms: list[Penalty]) -> int | None:
    """Returns the index of a term whose proximal map preserves the subgradients of all the others, or None."""
    for index, term in enumerate(terms):
        others = terms[:index] + terms[index + 1 :]
        if all(is_built_in(term) and is_built_in(other) and term.preserves_subgradients(other) for other in others):
            return index
    return None


def _add_penalties(penalties: Sequence[Penalty]) -> Penalty:
    nonzero = [penalty for penalty in penalties if not isinstance(penalty, ZeroPenalty)]
    if len(nonzero) > 1:
        return PenaltySum(*nonzero)
    return nonzero[0] if nonzero else ZeroPenalty()


def get_sum_terms(penalty: Penalty) -> tuple[Penalty, ...]:
    return penalty.terms if isinstance(penalty, PenaltySum) else (penalty,)


def get_splitting_terms(penalty: Penalty) -> tuple[Penalty, ...]:
    """Returns the operators for Douglas-Rachford splitting. A sum whose proximal map is exact stays one operator."""
    has_coupled_terms = isinstance(penalty, PenaltySum) and bool(penalty._order_terms()[0])
    return get_sum_terms(penalty) if has_coupled_terms else (penalty,)


class MappedPenalty(Node):
    """direct_penalty(x) + Σ hᵢ(cᵢ(x)): what `h.of(map)` returns, and its sums. It has a value, but no proximal map."""

    def __init__(self, direct_penalty: Penalty, *mapped_terms: Composition) -> None:
        self.direct_penalty = direct_penalty
        self.mapped_terms = mapped_terms

    def __call__(self, x: Tree) -> Array:
        x = tree.convert_to_floats(x)
        return self.direct_penalty(x) + sum(term.operator(term.map(x)) for term in self.mapped_terms)

    def __add__(self, other: Tree) -> "MappedPenalty":
        other_direct, other_mapped = split_mapped_terms(other)
        if isinstance(self.direct_penalty, ZeroPenalty):
            direct_penalty = other_direct
        elif isinstance(other_direct, ZeroPenalty):
            direct_penalty = self.direct_penalty
        else:
            direct_penalty = PenaltySum(self.direct_penalty, other_direct)
        return MappedPenalty(direct_penalty, *self.mapped_terms, *other_mapped)

    __radd__ = __add__

    def __repr__(self) -> str:
        terms = (self.direct_penalty, *self.mapped_terms)
        return " + ".join(repr(term) for term in terms if not isinstance(term, ZeroPenalty))


def split_mapped_terms(penalty: Tree) -> tuple[Penalty, tuple[Composition, ...]]:
    """Splits a `penalty=` argument into the part that has a proximal map and the terms on functions of x."""
    if isinstance(penalty, MappedPenalty):
        return penalty.direct_penalty, penalty.mapped_terms
    return as_penalty(penalty), ()
