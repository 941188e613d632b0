"""Intersections of convex sets. `_project_on_members` selects the most direct exact method for the members.

The fallback is Douglas-Rachford splitting. This module also recognises the sets that are boxes.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxgd._prox.douglas_rachford import compute_prox_of_sum
from jaxgd._prox.operator import Operator, SliceOperator, combine_blockwise
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.sets._affine import Affine
from jaxgd.sets._ball_intersection import project_on_l2_ball_and_set
from jaxgd.sets._balls import L1Ball, L2Ball, Simplex
from jaxgd.sets._base import AffineImage, ParameterMap, Set, WholeSpace, as_set, intersect
from jaxgd.sets._box import Box, LinfBall
from jaxgd.sets._box_intersection import project_on_box_and_l1_ball, project_on_box_and_row
from jaxgd.sets._linear import LinearRows, SingleRowSet
from jaxgd.sets._monotone import Monotone
from jaxgd.sets._polyhedron import (
    BoundedBySuperset,
    Polyhedron,
    project_on_rows,
    project_on_rows_in_metric,
    propagate_bounds,
)

_LinearSet = SingleRowSet | Affine | Polyhedron | Simplex


class Intersection(BoundedBySuperset):
    """The points that lie in all of several convex sets. `S & T` returns one.

    `S(x)` is the nearest such point, which alternating projections do not give. The method depends on the members: a
    threshold search, Newton's method on the multipliers, or Douglas-Rachford splitting.

    Args:
        *members: Sets, projection functions, or pytrees of those.

    Raises:
        ValueError: If a member is not convex. When projecting, if the set is empty, or the dtype's precision cannot
            resolve the nearest point.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import sets
        >>> print(np.array((sets.Simplex() & sets.Box(0, 0.5))([1, 0, 0])).round(3))
        [0.5  0.25 0.25]
    """

    def __init__(self, *members: Tree) -> None:
        flattened: list[Set] = []
        for member in map(as_set, members):
            flattened += member.members if isinstance(member, Intersection) else [member]
        self.members: tuple[Set, ...] = tuple(flattened)
        for member in self.members:
            if not member.convex:
                raise ValueError(f"{member!r} is not convex, and Intersection supports only convex members.")

    def __repr__(self) -> str:
        return " & ".join(repr(member) for member in self.members)

    def map_parameters(self, map_per_slice: ParameterMap, map_per_entry: ParameterMap) -> Self:
        members = tuple(member.map_parameters(map_per_slice, map_per_entry) for member in self.members)
        return self._replace(members=members)

    def split_by_child(self, x: Tree) -> list[Self] | None:
        parts_by_member = [member.split_by_child(x) for member in self.members]
        if any(parts is None for parts in parts_by_member):
            return None
        return [self._replace(members=members) for members in zip(*parts_by_member, strict=True)]

    @property
    def _proper_members(self) -> list[Set]:
        return [member for member in self.members if not isinstance(member, WholeSpace)]

    @property
    def _non_box_members(self) -> list[Set]:
        return [member for member in self._proper_members if not is_box(member)]

    def project(self, x: Tree) -> Tree:
        return self._compute_diagonal_prox(x, None)

    def _compute_diagonal_prox(self, x: Tree, steps: Tree) -> Tree:
        for member in self._proper_members:
            member.validate_point(x)
        simplified = self._simplify(x)
        if simplified is not None:
            return simplified.apply_prox(x, steps=steps)
        return _project_on_members(self._proper_members, x, steps)

    def _simplify(self, x: Tree) -> Operator | None:
        """Returns the only member, or a product of intersections over the blocks of `x`, or None if neither exists."""
        members = self._proper_members
        if len(members) < 2:
            return members[0] if members else WholeSpace()
        return combine_blockwise(members, x, Intersection)

    def supports_diagonal_metric(self, x: Tree) -> bool:
        simplified = self._simplify(x)
        if simplified is not None:
            return simplified.supports_diagonal_metric(x)
        others = self._non_box_members
        is_polyhedral = all(isinstance(member, _LinearSet) for member in others)
        is_exact = is_polyhedral or self._is_box_with_direct_member
        return is_exact and all(member.supports_diagonal_metric(x) for member in others)

    @property
    def _boxes(self) -> list[Set]:
        return [member for member in self._proper_members if is_box(member)]

    @property
    def _is_box_with_direct_member(self) -> bool:
        others = self._non_box_members
        return len(others) == 1 and all(_has_direct_projection_with_box(others[0], box) for box in self._boxes)

    @property
    def projection_needs_verification(self) -> bool:
        """Is False only for the combinations that `_project_on_members` solves accurately from any distance."""
        others = self._non_box_members
        if len(others) == 1 and isinstance(others[0], SliceOperator):
            return Intersection(others[0].inner, *self._boxes).projection_needs_verification
        if self._is_box_with_direct_member:
            return others[0].projection_needs_verification
        curved_members = [member for member in others if not isinstance(member, _LinearSet)]
        return len(curved_members) > 1 or not all(isinstance(member, L2Ball) for member in curved_members)

    def get_max_scaling_ratio(self, x: Tree) -> Tree:
        simplified = self._simplify(x)
        if simplified is not None:
            return simplified.get_max_scaling_ratio(x)
        linear_sets = _partition_members(self.members, x).linear_sets
        if not linear_sets:
            return super().get_max_scaling_ratio(x)
        return _stack_rows(linear_sets, x).get_max_scaling_ratio(x)

    @property
    def is_bounded(self) -> bool:
        # Bound propagation may find a finite box for several unbounded linear members.
        linear_count = sum(isinstance(member, Box | SingleRowSet | Affine) for member in self.members)
        return any(member.is_bounded for member in self.members) or linear_count > 1

    def _compute_supersets(self, x: Tree) -> list[Set]:
        box, linear_sets, others = _partition_members(self.members, x)
        simplices = [member for member in linear_sets if isinstance(member, Simplex)]
        if linear_sets and not simplices:
            box = propagate_bounds(_stack_rows(linear_sets, x), Box() if box is None else box, x)
        supersets = [*others, *simplices]
        if box is not None:
            supersets.append(box)
        return supersets or [WholeSpace()]

    def compute_excess_distance(self, x: Tree, relative_error: float) -> Array:
        distances = [member.compute_excess_distance(x, relative_error) for member in self.members]
        return functools.reduce(jnp.maximum, distances)


intersect.register(Set, Intersection)


def _project_on_members(members: list[Set], x: Tree, steps: Tree) -> Tree:
    """Projects onto the intersection of two or more sets that does not separate into blocks."""
    box, linear_sets, others = _partition_members(members, x)
    if not others:
        return _project_on_polyhedral_members(box, linear_sets, x, steps)

    if any(isinstance(member, Simplex) for member in linear_sets):
        # The sum of the entries is fixed, so subtracting a common offset changes only the rounding error.
        max_entry = jax.lax.stop_gradient(tree.find_max(x))
        x = tree.map(lambda leaf: leaf - max_entry, x)

    has_polyhedral_part = box is not None or bool(linear_sets)
    balls = [member for member in others if isinstance(member, L2Ball)]
    if len(balls) == 1 and len(others) + has_polyhedral_part <= 2:
        remainder = Intersection(*[member for member in members if member is not balls[0]])
        return project_on_l2_ball_and_set(balls[0], remainder, x)

    is_direct = len(others) == 1 and (box is None or _has_direct_projection_with_box(others[0], box))
    if not is_direct:
        polyhedral = Intersection(*[member for member in members if not any(member is other for other in others)])
        parts = [polyhedral, *others] if has_polyhedral_part else others
        return compute_prox_of_sum([part.convert_closures(x) for part in parts], x, 1.0)

    if linear_sets:
        return project_on_rows(_stack_rows(linear_sets, x), Intersection(box, *others), x)
    assert box is not None  # there are at least two members
    if isinstance(others[0], Monotone):
        # Clipping all entries to the same interval preserves the optimality conditions.
        return box.apply_prox(others[0].apply_prox(x, steps=steps))
    return project_on_box_and_l1_ball(box, others[0], x, steps)


def _project_on_polyhedral_members(box: Box | None, linear_sets: list[_LinearSet], x: Tree, steps: Tree) -> Tree:
    if not linear_sets:
        return as_set(box).apply_prox(x)
    if box is not None and len(linear_sets) == 1:
        (member,) = linear_sets
        if isinstance(member, Simplex):
            return project_on_box_and_row(box, None, member.total, member.total, x, steps)
        if isinstance(member, SingleRowSet):
            return project_on_box_and_row(box, *member.as_linear_row(x), x, steps)
    rows = _stack_rows(linear_sets, x)
    if steps is not None:
        return project_on_rows_in_metric(rows, Box() if box is None else box, x, steps)
    return project_on_rows(rows, as_set(box), x)


def _has_direct_projection_with_box(member: Set, box: Set | None) -> bool:
    """Tests whether `member & box` can be projected onto without splitting. A `box` of None has unknown bounds."""
    if isinstance(member, AffineImage):
        return _has_direct_projection_with_box(member.inner, None)
    if isinstance(member, Monotone):
        return box is not None and has_uniform_bounds(box)
    return isinstance(member, L1Ball)


class _MemberPartition(NamedTuple):
    box: Box | None  # the intersection of all the bounds, including a simplex's x ≥ 0
    linear_sets: list[_LinearSet]  # the members that are linear constraints within that box
    others: list[Set]


def _partition_members(members: Sequence[Set], x: Tree) -> _MemberPartition:
    boxes: list[Box] = []
    linear_sets: list[_LinearSet] = []
    others: list[Set] = []
    for member in members:
        box = as_box(member, x)
        if box is not None:
            boxes.append(box)
        elif isinstance(member, _LinearSet) and not tree.is_complex(x):
            linear_sets.append(member)
            if isinstance(member, Simplex):
                boxes.append(Box(0.0, None))
        elif not isinstance(member, WholeSpace):
            others.append(member)
    box = functools.reduce(functools.partial(_intersect_boxes, x=x), boxes) if boxes else None
    return _MemberPartition(box=box, linear_sets=linear_sets, others=others)


def _intersect_boxes(first: Box, second: Box, x: Tree) -> Box:
    """Returns the box with the tighter of each pair of bounds. A NaN bound propagates."""
    bounds = first.lower, first.upper, second.lower, second.upper
    if not (has_uniform_bounds(first) and has_uniform_bounds(second)):
        bounds = *first.broadcast_bounds(x), *second.broadcast_bounds(x)
    first_lower, first_upper, second_lower, second_upper = bounds

    def select_tighter(a: Array, b: Array, sign: int) -> Array:
        return jnp.where((sign * b > sign * a) | jnp.isnan(b), b, a)

    return first._replace(
        lower=tree.map(functools.partial(select_tighter, sign=1), first_lower, second_lower),
        upper=tree.map(functools.partial(select_tighter, sign=-1), first_upper, second_upper),
    )


def _stack_rows(linear_sets: list[_LinearSet], x: Tree) -> LinearRows:
    def convert_to_rows(member: _LinearSet) -> LinearRows:
        if isinstance(member, Affine | Polyhedron):
            return member.as_linear_rows(x)
        if isinstance(member, SingleRowSet):
            normal, lower, upper = member.as_linear_row(x)
        else:
            normal = tree.map(jnp.ones_like, x)
            lower = jnp.asarray(member.total)
            upper = jnp.asarray(member.total)
        return LinearRows(matrix=tree.ravel(normal)[None], lower=lower[None], upper=upper[None])

    return tree.map(lambda *parts: jnp.concatenate(parts), *[convert_to_rows(member) for member in linear_sets])


def is_box(constraint: Set) -> bool:
    """Tests whether `as_box` returns a box for real points."""
    if isinstance(constraint, AffineImage):
        return is_box(constraint.inner)
    return isinstance(constraint, Box | LinfBall)


def as_box(constraint: Set, x: Tree) -> Box | None:
    """Returns `constraint` as a `Box` for points like `x`, or None if it is not one."""
    if isinstance(constraint, LinfBall) and not tree.is_complex(x):
        return constraint.as_box()
    if isinstance(constraint, AffineImage):
        inner = as_box(constraint.inner, x)
        if inner is None:
            return None
        bounds = [constraint.map_from_inner(bound) for bound in inner.broadcast_bounds(x)]
        return Box(*tree.where(constraint.scale < 0, bounds[::-1], bounds))
    return constraint if isinstance(constraint, Box) else None


def extract_box(constraint: Set, x: Tree) -> Box | None:
    """Returns the box that `constraint` is, or that its members' bounds form, or None."""
    if isinstance(constraint, SliceOperator):
        box = extract_box(constraint.inner, x) if constraint.inner.is_entrywise else None
        return box if box is not None and has_uniform_bounds(box) else None
    if isinstance(constraint, Intersection):
        return _partition_members(constraint.members, x).box
    return as_box(constraint, x)


def has_uniform_bounds(box: Set) -> bool:
    """Tests whether every entry of a box has the same scalar bounds."""
    if not isinstance(box, Box):
        return isinstance(box, LinfBall) and box.center is None
    bounds = box.lower, box.upper
    return jax.tree_util.all_leaves(bounds) and not any(jnp.ndim(bound) for bound in bounds)
