"""The proximal bundle subproblem, which gives the next trial point.

    minimise over y:  (cutting-plane model)(y) + ‖W⁻¹(y − c)‖²/(2t)

c is the stability centre, W the preconditioner, and t the step size. The dual gives an aggregate subgradient g, and
y = c − tWWᵀg. The set and the penalty are modelled by cutting planes too, so y is then mapped into the set by the prox,
which yields another such plane (an outer approximation).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgd._backend import control_flow
from jaxgd._problem.problem import Point
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._utils import tree
from jaxgd.methods._base import Context
from jaxgd.methods._bundle_model import MAX_PROX_PLANES_PER_STEP, CuttingPlaneModel
from jaxgd.methods._bundle_qp import solve_bundle_qp
from jaxgd.methods._preconditioner import restrict_scaling

# A normal is computed from a projection over about eps to this power times the size of x, or more.
_NORMAL_DISTANCE_EXPONENT = 0.3
_MAX_DISTANCE_SHORTFALL = 4  # if the distance is shorter by more than this factor, the normal is recomputed
_NORMAL_ULP_FACTOR = 16  # times eps over that relative distance: the largest angle by which rounding turns a normal


class BundleProposal(NamedTuple):
    """A trial point, with the bound F(y) ≥ F(c) − aggregate_error − aggregate_norm·‖W⁻¹(y − c)‖ for all y.

    F is the objective plus the penalty.
    """

    x: Array
    aggregate_error: Array
    aggregate_norm: Array
    predicted_decrease: Array


class _ProxPlaneCarry(NamedTuple):
    z: Array
    step_size: Array
    first_y: Array  # the prox of the original z; NaN before the first iteration
    normal: Array
    linearization_error: Array


def _solve_dual(
    model: CuttingPlaneModel, center: Point, step_size: Array, target: Array, step_count: Array
) -> tuple[CuttingPlaneModel, BundleProposal, Array]:
    """Minimises the model with its current planes. Also returns the effective step size.

    The objective's weights sum to 1 only approximately. Normalised, they solve the dual for `step_size` times that sum.
    """
    costs = model.linearization_errors / (step_size * model.gradient_scale) / model.gradient_scale
    # Without these, the two opposite normals of an equality would cancel, and their rounding error act as a third.
    eps = tree.get_eps(step_size)
    angular_errors = (1 - model.objective_indicator) * _NORMAL_ULP_FACTOR * eps ** (1 - _NORMAL_DISTANCE_EXPONENT)
    qp, residual = solve_bundle_qp(model.qp, model.rows, target, costs, model.row_norms, angular_errors)
    last_used = jnp.where(qp.weights > 0, step_count, jnp.minimum(model.last_used, step_count))
    model = model._replace(qp=qp, last_used=last_used)

    weight_sum = qp.weights @ model.objective_indicator
    effective_step_size = step_size * weight_sum
    subgradient = model.gradient_scale * residual[:-2] / weight_sum
    error = jnp.sum(jnp.where(qp.weights > 0, qp.weights * model.linearization_errors, 0)) / weight_sum
    # The penalty's weights should have the same sum. Until it has planes, its whole value may be a possible decrease.
    missing_penalty_weight = 1 - qp.weights @ model.penalty_indicator / weight_sum
    error += jnp.where(missing_penalty_weight > 0.5, abs(center.penalty), 0)
    norm = tree.norm(subgradient)
    proposal = BundleProposal(
        x=center.x - model.preconditioner.apply(effective_step_size * subgradient),
        aggregate_error=error,
        aggregate_norm=norm,
        predicted_decrease=error + effective_step_size * norm * norm,
    )
    return model, proposal, effective_step_size


def propose_trial(
    model: CuttingPlaneModel, center: Point, step_size: Array, context: Context
) -> tuple[CuttingPlaneModel, BundleProposal]:
    """Alternates dual solves and prox steps, until the feasible point keeps half of the predicted decrease."""
    geometry = context.geometry
    preconditioner = model.preconditioner
    eps = tree.get_eps(step_size)
    step_count = context.steps.astype(step_size.dtype)
    target = jnp.pad(jnp.array([1, geometry.has_penalty], step_size.dtype), (center.x.size, 0))
    min_axis_scale = jnp.minimum(jnp.min(preconditioner.axis_scales), 1)
    scaling = restrict_scaling(preconditioner.diagonal, center.x, geometry)

    def run_iteration(
        carry: tuple[CuttingPlaneModel, BundleProposal, Array],
    ) -> tuple[tuple[CuttingPlaneModel, BundleProposal, Array], Array]:
        model, _, prox_step_factor = carry
        model, proposal, effective_step_size = _solve_dual(model, center, step_size, target, step_count)
        if geometry.is_unconstrained:
            return (model, proposal, prox_step_factor), jnp.array(False)

        # Part of the aggregate normal is added back before the prox, so that one plane can represent a whole face.
        aggregate_normal, _ = model.aggregate_prox_planes()
        normal_norm = tree.norm(preconditioner.apply_transpose(aggregate_normal))
        normal_fraction = jnp.fmin(1, jnp.maximum(3 * proposal.aggregate_norm / normal_norm, eps**0.25))
        prox_step = effective_step_size * (normal_fraction * scaling * scaling)
        z = proposal.x + prox_step * prox_step_factor * aggregate_normal
        y, normal, error = _compute_prox_plane(z, prox_step * prox_step_factor, scaling, center, geometry)

        plane_changes = model.subgradients @ (y - center.x) - model.linearization_errors
        model_change = jnp.max(jnp.where(model.objective_indicator > 0, plane_changes, -jnp.inf))
        feasible_decrease = center.penalty - geometry.evaluate_penalty(y) - model_change
        needs_another_plane = feasible_decrease < proposal.predicted_decrease / 2
        model = model.add_prox_plane(normal, error, step_count, geometry)
        # The prox ignores W's low-rank part, so each iteration shortens its step, down to that of the stiffest axis.
        prox_step_factor = jnp.maximum(prox_step_factor * min_axis_scale, min_axis_scale**2)
        return (model, proposal._replace(x=y), prox_step_factor), needs_another_plane

    placeholder = BundleProposal(
        x=center.x, aggregate_error=step_size, aggregate_norm=step_size, predicted_decrease=step_size
    )
    initial = (model, placeholder, jnp.ones_like(step_size))
    model, proposal, _ = control_flow.run_do_while(run_iteration, initial, MAX_PROX_PLANES_PER_STEP)
    return model, proposal


def _compute_prox_plane(
    z: Array, step_size: Array, scaling: Array, center: Point, geometry: ProxTerm
) -> tuple[Array, Array, Array]:
    """Returns y = prox(z), and the subgradient and linearisation error of the prox term's plane at y.

    If z is so near y that the subgradient would be mostly rounding error, it is recomputed from farther along z − y.
    """
    eps = tree.get_eps(z)

    def evaluate_prox(carry: _ProxPlaneCarry) -> tuple[_ProxPlaneCarry, Array]:
        z = carry.z
        y = geometry.prox(z, carry.step_size)
        normal = (z - y) / carry.step_size
        displacement = y - center.x
        z_norm = tree.norm(jnp.where(z == y, 0, z / scaling))  # over the entries that the prox changed
        # The normal's rounding error, extrapolated to the centre.
        margin = 4 * eps * z_norm * tree.norm(displacement * scaling / carry.step_size)
        error = center.penalty - geometry.evaluate_penalty(y) + tree.dot(normal, displacement) + margin
        shortfall = eps**_NORMAL_DISTANCE_EXPONENT * z_norm / tree.norm((z - y) / scaling)
        next_carry = _ProxPlaneCarry(
            z=y + shortfall * (z - y),
            step_size=shortfall * carry.step_size,
            first_y=jnp.where(jnp.isnan(carry.first_y), y, carry.first_y),
            normal=normal,
            linearization_error=jnp.where(shortfall > _MAX_DISTANCE_SHORTFALL, jnp.inf, error),
        )
        return next_carry, shortfall > _MAX_DISTANCE_SHORTFALL

    initial = _ProxPlaneCarry(
        z=z, step_size=step_size, first_y=z * jnp.nan, normal=z, linearization_error=center.penalty
    )
    final = control_flow.run_do_while(evaluate_prox, initial, 2)
    return final.first_y, final.normal, final.linearization_error
