"""Projection onto an l2 ball intersected with another convex set, whose projection is P.

The ball's multiplier λ only moves x toward the centre c: y = P(c + t·(x − c)) with t = 1 / (1 + λ). The fraction t is 1
if that y lies in the ball, and otherwise the root of ‖y − c‖ = radius.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxgd._jaxpr.custom_derivatives import differentiate_implicitly, make_entrywise_solver
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.sets._affine import Affine, Subspace
from jaxgd.sets._balls import L2Ball
from jaxgd.sets._base import Set
from jaxgd.sets._linear import Hyperplane
from jaxgd.sets._root import find_root

_TANGENCY_ULPS = 8  # an affine set that misses the ball by less than this many eps times the radius touches it


def project_on_l2_ball_and_set(ball: L2Ball, remainder: Set, x: Tree) -> Tree:
    """Projects onto `ball & remainder`, where `remainder` is the `Intersection` of the other members."""
    if all(isinstance(member, Affine | Subspace | Hyperplane) for member in remainder.get_member_sets()):
        return _project_on_ball_and_affine_set(ball, remainder, x)
    return differentiate_implicitly(
        _find_fraction, _evaluate_ball_system, make_entrywise_solver, ball, remainder.convert_closures(x), x
    )


def _project_on_ball_and_affine_set(ball: L2Ball, affine_set: Set, x: Tree) -> Tree:
    """Uses a closed form: a ball intersects an affine set in a smaller ball, around the projection of its centre."""
    eps = tree.get_eps(x)
    center = affine_set.apply_prox(ball.add_center(tree.map(jnp.zeros_like, x)))
    relative_distance = tree.norm(ball.subtract_center(center)) / jnp.where(ball.radius > 0, ball.radius, eps**4)
    is_tangent = (relative_distance > 1) & (relative_distance <= 1 + _TANGENCY_ULPS * eps)
    relative_distance = jnp.where(is_tangent, 1, relative_distance)
    is_finite = ball.radius < jnp.inf
    radius = jnp.where(is_finite, ball.radius, 0) * jnp.sqrt((1 - relative_distance) * (1 + relative_distance))
    smaller_ball = ball._replace(radius=jnp.where(is_finite, radius, jnp.inf), center=center)
    return smaller_ball.apply_prox(affine_set.apply_prox(x))


def _project_contracted(fraction: Array, ball: L2Ball, remainder: Set, x: Tree) -> tuple[Array, Tree]:
    """Returns ‖y − c‖ and y = P(c + fraction·(x − c))."""
    contracted = tree.where(fraction == 1, x, ball.add_center(tree.scale(ball.subtract_center(x), fraction)))
    y = remainder.apply_prox(contracted)
    return tree.norm(ball.subtract_center(y)), y


def _find_fraction(ball: L2Ball, remainder: Set, x: Tree) -> tuple[Tree, Array, Array]:
    """Returns the projection, and t as both the root and the auxiliary data of `differentiate_implicitly`."""

    def compute_distance(fraction: Array) -> Array:
        return _project_contracted(fraction, ball, remainder, x)[0]

    def evaluate_slack(base: Array, offset: Array) -> tuple[Array, Array, Array]:
        fraction = jnp.clip(base + offset, 0, 1)
        distance, slope = jax.jvp(compute_distance, (fraction,), (jnp.ones_like(fraction),))
        slack = ball.radius - distance
        ball_is_inactive = (fraction == 1) & (slack > 0)
        return jnp.where(ball_is_inactive, 0, slack), slope, distance + ball.compute_offset_norm(x)

    start = jnp.ones((), tree.get_working_dtype(x))
    root = find_root(evaluate_slack, start, tree.norm(ball.subtract_center(x)), low=0.0, high=2.0)
    fraction = jnp.clip(root.base + root.offset + root.newton_step, 0, 1)
    _, y = _project_contracted(fraction, ball, remainder, x)
    return tree.fill_nan_unless(root.converged, y), fraction, fraction


def _evaluate_ball_system(
    solved_fraction: Array, fraction: Array, ball: L2Ball, remainder: Set, x: Tree
) -> tuple[Array, Tree]:
    """Returns the residual whose root is t, and the projection as a function of `fraction`."""
    distance, y = _project_contracted(fraction, ball, remainder, x)
    return jnp.where(solved_fraction == 1, fraction, distance - ball.radius), y
