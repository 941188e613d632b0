"""The KKT residuals of min f(x) + h(c(x)).

h is the indicator function of a set on the constraint rows of c, and a penalty on the others. The multipliers y come
with slacks s at which y ∈ ∂h(s), so the residuals that remain are

    per row      max(|cᵢ(x) − sᵢ|, violationᵢ) / σᵢ, where σᵢ ≈ ‖Jᵢ∘x‖ + |sᵢ| is the size of the row's terms
    duality gap  y·(c(x) − s) on the constraint rows, plus h(c(x)) − h(s) − y·(c(x) − s) on the others

Stationarity is tested by the inner solver, or by PDHG. `kkt_error` compares the residuals with `tol`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgd._problem.problem import Problem
from jaxgd._solvers.constrained.kkt import KKTEvaluation, KKTState
from jaxgd._solvers.constrained.rays import estimate_infeasibility_distance, has_unbounded_ray
from jaxgd._utils import tree


class KKTResiduals(NamedTuple):
    """The distance of x and its multipliers y from the KKT conditions."""

    per_row: Array  # |cᵢ(x) − slackᵢ| over the row's scale
    relative_violations: Array  # the same in the constraint rows, and 0 in the others
    duality_gap: Array
    multiplier_scale: Array  # Σ|yᵢ|·(scale of row i)
    offset_free_fractions: Array  # of each row's scale: the part that remains if the origin is moved to the start
    infeasibility_distance: Array  # to any feasible point, in multiples of ‖x‖, if the constraints are convex
    has_unbounded_ray: Array  # the last displacement extends to a feasible ray along which the objective decreases


def compute_residuals(problem: Problem, evaluation: KKTEvaluation, kkt: KKTState, tol: Array) -> KKTResiduals:
    """Returns the residuals of feasibility and complementarity, and the evidence for infeasibility or unboundedness."""
    constraints = problem.constraint_system
    multipliers, slacks = evaluation.duals
    row_scales = evaluation.row_scales
    eps = tree.get_eps(evaluation.outputs)
    differences = evaluation.outputs - slacks
    multiplier_scale = tree.dot(abs(multipliers), row_scales)

    complementarity_terms = jnp.where(constraints.is_constraint_row, multipliers * differences, 0)
    complementarity = jnp.sum(complementarity_terms)
    term_scales = abs(multipliers) * row_scales
    # The rounding errors of constraint rows have either sign, whereas those at a penalty's nonsmooth points all add.
    rounding_error = eps * (
        tree.norm(term_scales) + jnp.sum(jnp.where(constraints.is_constraint_row, 0, term_scales)) / 2
    )
    penalty_difference = evaluation.value - evaluation.point.value - constraints.evaluate_penalty(slacks)
    penalty_gap = penalty_difference - (tree.dot(multipliers, differences) - complementarity)

    per_row = jnp.where(differences == 0, 0, jnp.maximum(abs(differences), abs(evaluation.violations)) / row_scales)
    relative_violations = jnp.where(constraints.is_constraint_row, per_row, 0)
    x = evaluation.point.x
    return KKTResiduals(
        per_row=per_row,
        relative_violations=relative_violations,
        duality_gap=(
            jnp.maximum(abs(complementarity), tree.norm(complementarity_terms)) + abs(penalty_gap) - rounding_error
        ),
        multiplier_scale=multiplier_scale,
        offset_free_fractions=jnp.fmin(evaluation.offset_free_scales / row_scales, 1),
        infeasibility_distance=estimate_infeasibility_distance(problem, evaluation, kkt.typical_change),
        has_unbounded_ray=has_unbounded_ray(problem, evaluation, x - kkt.previous_x, tol),
    )
