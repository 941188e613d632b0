"""Evidence that a problem is infeasible (a Farkas certificate) or unbounded (a recession direction).

The candidate, a vector of multipliers or a displacement, is inexact, so its negligible entries are dropped first. It is
then checked entry by entry, each against its own terms, so that the units of one row or variable cannot hide another.
"""

import jax.numpy as jnp
from jax import Array

from jaxgd._problem.problem import Problem
from jaxgd._solvers.constrained.kkt import KKTEvaluation
from jaxgd._solvers.status import DIVERGENCE_EXPONENT
from jaxgd._utils import tree

_MIN_RAY_DIVISOR = 100  # the projection may shorten an unbounded ray by at most this factor
# Diverging multipliers also balance the objective's gradient. That part counts as 0 below this fraction of the rest.
_NEGLIGIBLE_FRACTION = 0.01


def _project_far_point(problem: Problem, x: Array, direction: Array) -> tuple[Array, float]:
    """Returns the projection of a point that counts as infinitely far along `direction`, and that distance."""
    ray_length = jnp.finfo(x.dtype).max ** DIVERGENCE_EXPONENT
    return problem.geometry.project(x + ray_length * tree.normalize(direction)), ray_length


def estimate_infeasibility_distance(problem: Problem, evaluation: KKTEvaluation, typical_change: Array) -> Array:
    """Returns an estimate of the distance to the feasible set, in multiples of ‖x‖.

    The term y·(c(x) − s) is at most 0 at any feasible point. The estimate is its value over the first-order decrease
    that a projected step of length ‖x‖ achieves, or over `typical_change` if that is larger. With affine maps, it is 0
    unless y is also a Farkas certificate.
    """
    constraints = problem.constraint_system
    x = evaluation.point.x
    multipliers, slacks = evaluation.duals
    differences = jnp.where(constraints.is_constraint_row, evaluation.outputs - slacks, 0)
    complementarity = tree.dot(multipliers, differences)
    gradient = evaluation.jacobian_t_multipliers
    projected = problem.geometry.project(x - evaluation.length_scale * tree.normalize(gradient))
    decrease = tree.dot(gradient, x - projected)
    distance = jnp.minimum(complementarity / abs(decrease), complementarity / typical_change)
    if not constraints.is_affine_row.all():  # at a local minimum of the violation, J vanishes and nothing cancels
        return distance
    return jnp.where(_is_farkas_certificate(problem, evaluation, differences), distance, 0)


def _is_farkas_certificate(problem: Problem, evaluation: KKTEvaluation, differences: Array) -> Array:
    """Returns whether y·(c(z) − s) > 0 for every z in the set, where an entry of Jᵀy that cancels counts as 0."""
    constraints = problem.constraint_system
    x = evaluation.point.x
    multipliers = jnp.where(constraints.is_constraint_row, evaluation.duals.multipliers, 0)
    row_weights = constraints.pool_blocks(abs(multipliers) * evaluation.row_scales)
    multipliers = jnp.where(row_weights >= _NEGLIGIBLE_FRACTION**2 * jnp.max(row_weights), multipliers, 0)

    gradient = constraints.compute_vjp(x, multipliers)
    term_sizes = constraints.compute_column_norms(x, abs(multipliers))
    return tree.dot(multipliers, differences) > compute_linear_decrease(problem, x, gradient, term_sizes)


def compute_linear_decrease(problem: Problem, x: Array, gradient: Array, term_sizes: Array) -> Array:
    """Returns how far gradient·z can fall over the set from z = x. An entry whose terms cancel counts as 0."""
    gradient = jnp.where(abs(gradient) > _NEGLIGIBLE_FRACTION * term_sizes, gradient, 0)
    if problem.geometry.is_bounded:
        decrease = -problem.geometry.compute_linear_lower_bound(gradient, x)
    else:
        far_x, _ = _project_far_point(problem, x, -gradient)
        decrease = tree.dot(gradient, x - far_x)
    return jnp.where(jnp.any(gradient), decrease, 0)


def has_unbounded_ray(problem: Problem, evaluation: KKTEvaluation, direction: Array, tol: Array) -> Array:
    """Tests one point very far along `direction`, at the displacement d after its projection.

    An affine row may be violated there by tol·‖Jᵢ∘d‖, and another not at all. The objective must have decreased by
    more than √tol·‖∇f(x)‖·‖d‖.
    """
    constraints = problem.constraint_system
    point = evaluation.point
    direction = jnp.where(abs(direction) > tol * jnp.max(abs(direction)), direction, 0)
    far_x, ray_length = _project_far_point(problem, point.x, direction)
    outputs = constraints(far_x)
    distance = tree.norm(far_x - point.x)
    decrease = evaluation.value - problem.compute_value(far_x) - constraints.evaluate_penalty(outputs)
    # A row that the ray does not change has the violation that it has at x.
    term_sizes = constraints.compute_row_norms(point.x, abs(far_x - point.x))
    max_violations = constraints.pool_blocks(
        tol * term_sizes + abs(evaluation.violations) + tol * evaluation.row_scales
    )
    violations = abs(constraints.compute_violation(outputs))
    is_feasible = jnp.all(violations <= jnp.where(constraints.is_affine_row, max_violations, 0))
    is_far = distance > ray_length / _MIN_RAY_DIVISOR
    return is_feasible & is_far & (decrease > jnp.sqrt(tol) * tree.norm(point.gradient) * distance)
