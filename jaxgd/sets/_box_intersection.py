"""Projection onto a box intersected with one linear constraint or an l1 ball. Both are quadratic knapsack problems."""

import jax.numpy as jnp
from jax import Array

from jaxgd._utils import compensated, tree
from jaxgd._utils.tree import Tree
from jaxgd.sets._balls import L1Ball
from jaxgd.sets._base import AffineImage, Set
from jaxgd.sets._box import Box, is_nonempty_interval
from jaxgd.sets._knapsack import project_knapsack


def project_on_box_and_row(
    box: Box,
    normal: Tree | None,
    min_level: Array | float,
    max_level: Array | float,
    x: Tree,
    steps: Tree,
    x_error: Tree = None,
) -> Tree:
    """Calls `project_knapsack` with the bounds of `box`. An entry whose interval is empty becomes NaN."""
    lower, upper = box.broadcast_bounds(x, keep_scalars=True)
    y = project_knapsack(x, lower, upper, normal, min_level, max_level, steps, x_error)
    return tree.map(lambda y, lower, upper: jnp.where(is_nonempty_interval(lower, upper), y, jnp.nan), y, lower, upper)


def project_on_box_and_l1_ball(box: Box, constraint: Set, x: Tree, steps: Tree) -> Tree:
    """Projects onto `box & constraint`, where `constraint` is an l1 ball or an affine image of one."""
    origin = tree.map(jnp.zeros_like, x)
    ball = _as_l1_ball(constraint, origin)
    if ball.center is None:
        return _project_on_box_and_origin_ball(box, ball.radius, x, steps)
    center = ball.add_center(origin)
    displacement_error = tree.map(lambda x, c: jnp.nan_to_num(compensated.two_sum(x, -c)[1]), x, center)
    shifted_box = Box(*map(ball.subtract_center, box.broadcast_bounds(x)))
    y = _project_on_box_and_origin_ball(shifted_box, ball.radius, ball.subtract_center(x), steps, displacement_error)
    return box.apply_prox(ball.add_center(y))


def _as_l1_ball(constraint: Set, origin: Tree) -> L1Ball:
    """Folds any affine maps around an l1 ball into its radius and centre."""
    if not isinstance(constraint, AffineImage):
        assert isinstance(constraint, L1Ball)
        return constraint
    ball = _as_l1_ball(constraint.inner, origin)
    radius = jnp.where(constraint.scale == 0, 0, ball.radius) * abs(constraint.scale)
    return ball._replace(radius=radius, center=constraint.map_from_inner(ball.add_center(origin)))


def _project_on_box_and_origin_ball(
    box: Box, radius: Array | float, x: Tree, steps: Tree, x_error: Tree = None
) -> Tree:
    """Projects onto `box` intersected with ‖y‖₁ ≤ radius.

    Each entry moves toward the box's point of least norm without changing sign. The l1 norm is linear in that orthant.
    """
    min_norm_point = box.apply_prox(tree.map(jnp.zeros_like, x))

    def compute_sign(x: Array, min_norm_entry: Array) -> Array:
        return jnp.where(jnp.where(min_norm_entry == 0, x, min_norm_entry) < 0, -1.0, 1.0).astype(x.dtype)

    def select_by_sign(sign: Array, if_positive: Array, if_negative: Array) -> Array:
        return jnp.where(sign > 0, if_positive, if_negative)

    signs = tree.map(compute_sign, x, min_norm_point)
    lower, upper = box.broadcast_bounds(x)
    box_in_orthant = Box(
        lower=tree.map(select_by_sign, signs, min_norm_point, lower),
        upper=tree.map(select_by_sign, signs, upper, min_norm_point),
    )
    return project_on_box_and_row(box_in_orthant, signs, -jnp.inf, radius, x, steps, x_error)
