"""Estimates of the scales of x, of the objective and of the constraint rows, which no choice of units affects."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxgd._linalg.conjugate_gradient import make_probe_vector
from jaxgd._problem.problem import Problem
from jaxgd._solvers.constrained.kkt import KKTEvaluation
from jaxgd._utils import tree

_INITIAL_PENALTY_FACTOR = 10  # a violation as large as its row then costs this many times the objective's scale
_PROBE_FRACTION = 0.1  # of the distance that x is expected to move
_NEGLIGIBLE_START_EXPONENT = 0.75  # x0 is 0 in effect if ‖∇f‖·‖x0‖ is below eps to this power times |f|


def replace_invalid_scale(scale: Array) -> Array:
    """Replaces a scale that is zero or not finite by 1."""
    return jnp.where((scale > 0) & (scale < jnp.inf), scale, 1)


def estimate_initial_distance(evaluation: KKTEvaluation) -> Array:
    """Returns the larger of ‖x‖ and the linearised distance to the farthest constraint."""
    point = evaluation.point
    # A start that is almost 0, as the previous solution of a sparse model may be, says nothing about the scale of x.
    first_order_change = tree.norm(point.gradient) * evaluation.length_scale
    is_informative = first_order_change >= tree.get_eps(point.x) ** _NEGLIGIBLE_START_EXPONENT * abs(evaluation.value)
    length = evaluation.length_scale * (is_informative | (tree.norm(point.gradient) == 0))
    distances = jnp.where(evaluation.row_norms > 0, abs(evaluation.violations) / evaluation.row_norms, 0)
    return jnp.fmax(length, jnp.nanmax(distances))


def compute_reference_penalty(problem: Problem, evaluation: KKTEvaluation, distance: Array) -> tuple[Array, Array]:
    """Returns ρᵢ = 10·Δf / Δcᵢ², which is invariant to the units of f, c and x, and returns Δf.

    Δf and Δcᵢ estimate the changes of the objective and of row i over a displacement of length `distance`.
    """
    constraints = problem.constraint_system
    geometry = problem.geometry
    x = evaluation.point.x
    gradient = evaluation.point.gradient
    distance = replace_invalid_scale(distance)
    displacement = distance * tree.normalize(make_probe_vector(x))
    row_changes = jnp.fmax(
        evaluation.row_norms * distance,
        jnp.fmax(abs(evaluation.violations), constraints.compute_bound_distance(evaluation.outputs)),
    )
    row_changes = constraints.pool_blocks(replace_invalid_scale(row_changes))

    # At the objective's own minimum the gradient is 0, and only a nearby point shows its scale.
    nearby_x = geometry.project(x + _PROBE_FRACTION * displacement)
    gradient_change = tree.norm(jax.grad(problem.objective)(nearby_x) - gradient)
    # Entries that the set blocks, such as one with a huge cost at its bound, do not act on the constraints.
    is_movable = geometry.project(x - distance * tree.normalize(gradient)) != x
    gradient_norm = tree.norm(jnp.where(is_movable, gradient, 0))
    penalized_row_changes = jnp.where(constraints.is_constraint_row, 0, row_changes)
    map_penalty_change = constraints.evaluate_penalty(penalized_row_changes) / constraints.size**0.5
    loss_change = jnp.fmax(gradient_norm, jnp.where(gradient_change < jnp.inf, gradient_change, 0)) * distance
    value_change = replace_invalid_scale(loss_change + geometry.evaluate_penalty(displacement) + map_penalty_change)
    return _INITIAL_PENALTY_FACTOR * value_change / row_changes / row_changes, value_change


def measure_reference_penalty(problem: Problem, evaluation: KKTEvaluation, typical_change: Array) -> Array:
    """Returns ρᵢ = 10·Δf / Δcᵢ² for the changes since the initial iterate, or inf for a row that has had none.

    Unlike the estimate before the first step, this does not depend on the origin or on the units of single variables.
    """
    row_changes = problem.constraint_system.pool_blocks(evaluation.offset_free_scales + abs(evaluation.violations))
    # If no constraint binds, the Lagrangian's terms all tend to 0.
    total_change = jnp.maximum(evaluation.lagrangian_change, tree.get_eps(row_changes) * typical_change)
    value_changes = jnp.maximum(total_change / evaluation.point.x.size, abs(evaluation.duals.multipliers) * row_changes)
    return _INITIAL_PENALTY_FACTOR * problem.constraint_system.pool_blocks(value_changes) / row_changes / row_changes
