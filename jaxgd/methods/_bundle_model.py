"""The bundle method's cutting-plane model: adding, evicting, aggregating and preconditioning the planes.

Relative to the stability centre c, a plane with subgradient gᵢ and linearisation error eᵢ ≥ 0 states that

    f(y) ≥ f(c) − eᵢ + gᵢ·(y − c)

where f is either the objective or the prox term (the penalty plus the set's indicator function).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxgd._backend import control_flow
from jaxgd._certificate.minorant import AffineMinorant
from jaxgd._problem.problem import Point, compute_length_scale
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._utils import tree
from jaxgd.methods._base import Context
from jaxgd.methods._bundle_qp import BundleQPState
from jaxgd.methods._preconditioner import LowRankPreconditioner

SPARE_PLANES = 16  # with this many more planes than variables, none with a positive weight is ever evicted
MAX_PROX_PLANES_PER_STEP = 8
_REDUCED_RANK = 4  # of the preconditioner, when there are too few planes to span every direction
# The rounding error of a value far from the centre, in multiples of eps. With fewer, such planes were seen to cut off
# the optimum.
_DISTANT_ULP_FACTOR = 32
# The gradient scale is reset when the centre's gradient norm is above it, or below it, by these factors.
_MAX_GRADIENT_GROWTH = 2
_MAX_GRADIENT_DECAY = 20


class CuttingPlaneModel(NamedTuple):
    """A fixed number of slots for cutting planes, and the state of the dual quadratic program over them.

    A row of that program is a preconditioned subgradient divided by `gradient_scale`, followed by two indicators: of an
    objective plane, and of a penalty plane. They act as quadratic penalties that drive the weights of each kind to a
    sum of 1. Without a penalty, the prox term's planes have neither indicator, and any nonnegative weight.
    """

    subgradients: Array  # as evaluated, without preconditioning. The certificate uses only these
    rows: Array
    linearization_errors: Array  # infinite for an empty slot
    row_norms: Array
    subgradient_norms: Array
    last_used: Array  # the last step at which each plane had a positive weight; the next step, for a new plane
    qp: BundleQPState
    gradient_scale: Array
    preconditioner: LowRankPreconditioner

    @classmethod
    def create_empty(cls, x: Array, capacity: int) -> "CuttingPlaneModel":
        ones = jnp.ones(capacity, x.dtype)
        rank = x.size if capacity >= x.size + SPARE_PLANES else min(x.size, _REDUCED_RANK)
        return cls(
            subgradients=jnp.zeros((capacity, x.size), x.dtype),
            rows=jnp.zeros((capacity, x.size + 2), x.dtype),
            linearization_errors=ones * jnp.inf,
            row_norms=ones,
            subgradient_norms=0 * ones,
            last_used=-ones,
            qp=BundleQPState.create_empty(capacity, x.size + 2, x.dtype),
            gradient_scale=jnp.zeros((), x.dtype) + 1,
            preconditioner=LowRankPreconditioner.create_identity(x, rank),
        )

    @property
    def capacity(self) -> int:
        return len(self.rows)

    @property
    def objective_indicator(self) -> Array:
        return self.rows[:, -2]

    @property
    def penalty_indicator(self) -> Array:
        return self.rows[:, -1]

    @property
    def is_occupied(self) -> Array:
        return self.linearization_errors < jnp.inf

    def _select_slot(self, step_count: Array) -> Array:
        """Selects an empty slot, or else the oldest plane without weight, or else the one with the least weight."""
        weights = self.qp.weights * self.row_norms
        # The prox term's planes are added several to a step and cost no gradient, so they age faster.
        ages = (step_count + 2 - self.last_used) * jnp.where(self.objective_indicator > 0, 1, MAX_PROX_PLANES_PER_STEP)
        ages = jnp.where(self.is_occupied, ages, jnp.inf)
        is_new = self.last_used > step_count
        return jnp.argmin(jnp.where(is_new, jnp.inf, jnp.where(weights > 0, weights, -ages)))

    def _add_plane(
        self, subgradient: Array, error: Array, step_count: Array, indicators: tuple[float, float]
    ) -> "CuttingPlaneModel":
        """Overwrites one slot with the plane, or empties it if the plane is not finite or its row is zero."""
        slot = self._select_slot(step_count)
        scaled_subgradient = self.preconditioner.apply_transpose(subgradient) / self.gradient_scale
        row = jnp.concatenate([scaled_subgradient, jnp.asarray(indicators, subgradient.dtype)])
        row_norm = tree.norm(row)
        is_valid = jnp.isfinite(row_norm + error) & (row_norm > 0)
        error = jnp.where(is_valid, jnp.maximum(error, 0), jnp.inf)
        return self._replace(
            subgradients=lax.dynamic_update_index_in_dim(
                self.subgradients, jnp.where(is_valid, subgradient, 0), slot, 0
            ),
            rows=lax.dynamic_update_index_in_dim(self.rows, jnp.where(is_valid, row, 0), slot, 0),
            linearization_errors=self.linearization_errors.at[slot].set(error),
            row_norms=self.row_norms.at[slot].set(jnp.where(is_valid, row_norm, 1)),
            subgradient_norms=self.subgradient_norms.at[slot].set(jnp.where(is_valid, tree.norm(subgradient), 0)),
            last_used=self.last_used.at[slot].set(jnp.where(is_valid, step_count + 1, -1)),
            qp=self.qp.remove_planes(jnp.arange(self.capacity) == slot),
        )

    def add_objective_plane(self, subgradient: Array, error: Array, step_count: Array) -> "CuttingPlaneModel":
        return self._add_plane(subgradient, error, step_count, indicators=(1, 0))

    def add_prox_plane(self, normal: Array, error: Array, step_count: Array, geometry: ProxTerm) -> "CuttingPlaneModel":
        return self._add_plane(normal, error, step_count, indicators=(0, geometry.has_penalty))

    def remove_planes(self, is_removed: Array) -> "CuttingPlaneModel":
        return self._replace(
            linearization_errors=jnp.where(is_removed, jnp.inf, self.linearization_errors),
            last_used=jnp.where(is_removed, -1, self.last_used),
            qp=self.qp.remove_planes(is_removed),
        )

    def _aggregate(self, indicator: Array) -> tuple[Array, Array, Array]:
        """Sums the indicated planes' subgradients, errors and norms, with weights that sum to 1 for the objective."""
        weights = self.qp.weights * indicator / (self.qp.weights @ self.objective_indicator)
        error = jnp.sum(jnp.where(weights > 0, weights * self.linearization_errors, 0))
        return weights @ self.subgradients, error, weights @ self.subgradient_norms

    def aggregate_objective_planes(self) -> AffineMinorant:
        """Returns the objective's aggregate plane, with margins for the rounding error of the sums."""
        subgradient, error, norm = self._aggregate(self.objective_indicator)
        eps = tree.get_eps(error)
        return AffineMinorant(
            subgradient=subgradient, linearization_error=error * (1 + 8 * eps), error_bound=2 * eps * norm
        )

    def aggregate_prox_planes(self) -> tuple[Array, Array]:
        """Returns the subgradient and the linearisation error of the prox term's aggregate plane."""
        normal, error, _ = self._aggregate(1 - self.objective_indicator)
        return normal, error

    def rescale_rows(self, preconditioner: LowRankPreconditioner, gradient_scale: Array) -> "CuttingPlaneModel":
        scaled_subgradients = preconditioner.apply_transpose(self.subgradients) / gradient_scale
        rows = jnp.concatenate([scaled_subgradients, self.rows[:, -2:]], 1)
        return self._replace(
            rows=rows,
            row_norms=jnp.where(self.is_occupied, jnp.linalg.norm(rows, axis=1), 1),
            qp=self.qp.clear_basis(),
            gradient_scale=gradient_scale,
            preconditioner=preconditioner,
        )


def add_trial_plane(
    model: CuttingPlaneModel, trial: Point, is_serious: Array, context: Context
) -> tuple[CuttingPlaneModel, Array]:
    """Adds the plane at `trial`, and returns its linearisation error too. A serious step also recentres the model."""
    center = context.point
    eps = tree.get_eps(center.x)
    is_first = context.is_first_step
    step_count = context.steps.astype(center.x.dtype)
    displacement = trial.x - center.x
    penalty_change = trial.penalty - center.penalty
    objective_change = trial.value - center.value - penalty_change

    def make_nonnegative(errors: Array) -> Array:
        # Without convexity a plane can pass above the centre, and is then as inaccurate as one that far below it.
        return jnp.maximum(errors, 0) if context.convex else abs(errors)

    value_changes = model.objective_indicator * objective_change + model.penalty_indicator * penalty_change
    rounding_errors = 2 * eps * (abs(model.subgradients) @ abs(displacement) + abs(value_changes) + abs(penalty_change))
    recentered = model.linearization_errors + value_changes - model.subgradients @ displacement + rounding_errors
    errors = jnp.where(is_serious & ~is_first, make_nonnegative(recentered), model.linearization_errors)
    model = model._replace(linearization_errors=errors)
    if model.capacity < center.x.size + SPARE_PLANES:
        model = _add_aggregate_planes(model, step_count, context)

    # Far from the centre, the error is a difference of large values, each of which the objective rounded many times.
    max_gradient = jnp.maximum(abs(trial.gradient), abs(center.gradient))
    margin = _DISTANT_ULP_FACTOR * eps * (max_gradient @ abs(displacement) + abs(penalty_change))
    error = jnp.where(is_serious, 0, make_nonnegative(trial.gradient @ displacement - objective_change) + margin)
    error = jnp.where(jnp.isfinite(trial.value), error, jnp.inf)
    sets_scale = is_first & (context.secant.gradient_l1_norm > 0)
    model = model._replace(gradient_scale=jnp.where(sets_scale, tree.norm(trial.gradient), model.gradient_scale))
    model = model.add_objective_plane(trial.gradient, error, step_count)

    # The tangent at the centre must never be evicted.
    tangent_slot = jnp.argmin(jnp.where(model.objective_indicator > 0, model.linearization_errors, jnp.inf))
    return model._replace(last_used=model.last_used.at[tangent_slot].max(step_count)), error


def _add_aggregate_planes(model: CuttingPlaneModel, step_count: Array, context: Context) -> CuttingPlaneModel:
    """Stores the aggregate planes if the bundle is so full that planes with a positive weight may be evicted."""
    is_full = jnp.sum(model.qp.weights > 0) >= model.capacity - SPARE_PLANES
    aggregate = model.aggregate_objective_planes()
    normal, normal_error = model.aggregate_prox_planes()
    length_scale = compute_length_scale(context.point.x, context.origin)
    error = aggregate.linearization_error + aggregate.error_bound * length_scale
    model = model.add_objective_plane(aggregate.subgradient, jnp.where(is_full, error, jnp.inf), step_count)
    if context.geometry.is_unconstrained:
        return model
    return model.add_prox_plane(normal, jnp.where(is_full, normal_error, jnp.inf), step_count, context.geometry)


def update_scaling(
    model: CuttingPlaneModel, center: Point, is_serious: Array, refits: Array
) -> tuple[CuttingPlaneModel, Array]:
    """Refits the preconditioner to the planes if `refits`, and resets the gradient scale then or if it is out of date.

    Also returns the factor that converts a step size to the new preconditioner.
    """
    old_norm = tree.norm(model.preconditioner.apply_transpose(center.gradient))
    # Much larger subgradients would outweigh the indicators, and the penalty's weights would no longer have the same
    # sum as the objective's.
    is_too_large = old_norm > _MAX_GRADIENT_GROWTH * model.gradient_scale
    is_too_small = _MAX_GRADIENT_DECAY * old_norm < model.gradient_scale
    is_out_of_date = is_serious & (old_norm > 0) & (is_too_large | is_too_small)

    def rescale(_: tuple[CuttingPlaneModel, Array]) -> tuple[CuttingPlaneModel, Array]:
        subgradients = jnp.where(model.is_occupied[:, None], model.subgradients, 0)
        is_normal = ~model.rows[:, -2:].any(1)
        preconditioner = control_flow.cond_any(
            refits, lambda old: old.refit(subgradients, is_normal, model.gradient_scale), model.preconditioner
        )
        new_norm = tree.norm(preconditioner.apply_transpose(center.gradient))
        gradient_scale = jnp.where(new_norm > 0, new_norm, model.gradient_scale)
        norm_ratio = jnp.where(new_norm > 0, old_norm / new_norm, 1)
        return model.rescale_rows(preconditioner, gradient_scale), norm_ratio * norm_ratio

    return control_flow.cond_any(refits | is_out_of_date, rescale, (model, jnp.ones_like(old_norm)))
