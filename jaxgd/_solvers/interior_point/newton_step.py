"""The linear algebra of one step of the dense iteration: its base point, its regularisation and its two solves."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd._backend.scalar_packing import materialize_scalars
from jaxgd._solvers.interior_point.iterate import Control, Iterate, IterationContext, PrimalDualPoint
from jaxgd._solvers.interior_point.program import EPS, NewtonSystem, reduce_together
from jaxgd._utils import tree

# The dual regularisation δ of each attempt. A small δ makes the matrix large, so that its rounding hides flat
# directions of x; a large one slows the multipliers. No one value suits every published program.
_DUAL_REGULARIZATIONS = (1e-9, 1e-11, 1e-7)
STEPS_PER_ATTEMPT = 100  # most of those programs take under 50
MAX_STEPS = STEPS_PER_ATTEMPT * len(_DUAL_REGULARIZATIONS)
_BOUND_REGULARIZATION = 1e-4  # times δ: a bound's weight is on the diagonal only, where its size does no harm
_PRIMAL_REGULARIZATION = 1e-14  # only so that a variable with neither curvature nor constraints has a pivot
_MIN_PIVOT_SHIFT = 2 * EPS
_PIVOT_SHIFT_GROWTH = 16.0  # after a failed factorisation


def get_primal_weight(context: IterationContext, control: Control) -> Array:
    scales = context.scales
    return jnp.where(control.has_interior_point, control.primal_weight, scales.gradient / scales.distance)


def factorize_newton_system(
    context: IterationContext, control: Control, point: PrimalDualPoint, is_included: Array
) -> NewtonSystem:
    program, scales, *_ = context
    primal_weight = get_primal_weight(context, control)
    attempt = jnp.minimum(control.steps // STEPS_PER_ATTEMPT, len(_DUAL_REGULARIZATIONS) - 1)
    dual_regularization, primal_regularization, pivot_shift = materialize_scalars((
        jnp.array(_DUAL_REGULARIZATIONS)[attempt] / primal_weight,
        _PRIMAL_REGULARIZATION * primal_weight,
        _MIN_PIVOT_SHIFT * _PIVOT_SHIFT_GROWTH**control.factorization_failures,
    ))  # fmt: skip
    compliances = jnp.where(point.slacks > 0, point.slacks / point.multipliers, 0)
    compliances += dual_regularization * scales.constraints**2 * np.where(program.is_row, 1, _BOUND_REGULARIZATION)
    shift = primal_regularization / scales.variables**2 + context.hessian_shift * jnp.diagonal(program.hessian)
    return NewtonSystem.factorize(program, jnp.where(is_included, 1 / compliances, 0), shift, pivot_shift)


def select_base_point(
    context: IterationContext, iterate: Iterate, is_included: Array, uses_active_set: Array
) -> tuple[PrimalDualPoint, Array]:
    """Returns the point from which the step starts, and by how much the step relaxes each constraint.

    An unchanged active set is refined. A new one starts from the interior point, which selects among many solutions.
    """
    program, scales, *_ = context
    control = iterate.control
    refines = uses_active_set & control.refines
    x = jnp.where(refines, iterate.x, jnp.where(control.has_interior_point, iterate.interior.x, context.start))
    violations = program.compute_violations(x)
    initial_slacks = jnp.maximum(-violations, scales.distance * scales.constraints)
    initial_multipliers = jnp.where(program.is_inequality, scales.distance * scales.gradient / initial_slacks, 0)
    slacks = jnp.where(control.has_interior_point, iterate.interior.slacks, initial_slacks)
    multipliers = jnp.where(control.has_interior_point, iterate.interior.multipliers, initial_multipliers)
    point = PrimalDualPoint(
        x=x,
        slacks=jnp.where(program.is_inequality & ~uses_active_set, slacks, 0),
        multipliers=jnp.where(is_included, jnp.where(refines, iterate.multipliers, multipliers), 0),
    )
    # Rounding can leave a degenerate program infeasible, and an interior step would then diverge.
    errors = jnp.where(control.has_interior_point & ~uses_active_set, iterate.data_errors, 0)
    return point, jnp.where(program.is_equality, jnp.clip(violations, -errors, errors), errors)


class _Direction(NamedTuple):
    step: PrimalDualPoint
    max_length: Array  # at which a slack or a multiplier reaches 0
    products: Array  # the targets for slacks·multipliers in the next solve


def compute_direction(
    context: IterationContext, control: Control, system: NewtonSystem, point: PrimalDualPoint, relaxations: Array
) -> _Direction:
    """Solves twice: for the predictor, and from its end for the corrector. Without slacks, that is a refinement."""
    program = context.program
    has_slack = point.slacks > 0
    smoothing = 0.0 if context.smoothing is None else jnp.where(control.has_ray, 0, context.smoothing)

    def compute_slacks(multiplier_step: Array, products: Array) -> Array:
        """Solves the linearised equation slacks·multipliers = products."""
        return jnp.where(has_slack, (products - point.slacks * multiplier_step) / point.multipliers, 0)

    def solve(_: Array, direction: _Direction) -> _Direction:
        x = point.x + direction.step.x
        residuals = program.compute_violations(x) - relaxations
        residuals += compute_slacks(direction.step.multipliers, direction.products)
        multipliers = point.multipliers + direction.step.multipliers
        x_change, change = system.solve(program.matrix, program.hessian @ x + program.cost, multipliers, residuals)
        multiplier_step = direction.step.multipliers + change
        slack_step = compute_slacks(multiplier_step, direction.products) - point.slacks

        rates = jnp.where(has_slack, jnp.maximum(-slack_step / point.slacks, -multiplier_step / point.multipliers), 0)
        count, total, second_order_total, max_rate = reduce_together(
            sums=[has_slack, point.slacks * point.multipliers, slack_step * multiplier_step], maxima=[rates]
        )
        length = 1 / jnp.maximum(max_rate, 1)
        centering = (1 - length + length**2 * second_order_total / total) ** 3
        target = centering * total / count
        # At the smoothing, the second-order term could drive a poorly centred point to the boundary.
        products = jnp.where(target > smoothing, target - length * slack_step * multiplier_step, smoothing)
        return _Direction(
            step=PrimalDualPoint(x=direction.step.x + x_change, slacks=slack_step, multipliers=multiplier_step),
            max_length=1 / max_rate,
            products=jnp.where(has_slack & control.has_interior_point, products, smoothing),
        )

    initial = _Direction(
        tree.map(jnp.zeros_like, point), max_length=jnp.zeros(()), products=jnp.full_like(point.slacks, smoothing)
    )
    return lax.fori_loop(0, 2, solve, initial)
