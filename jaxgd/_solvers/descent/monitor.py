"""The statistics that the descent termination test keeps over the steps of one method.

With m the predicted decrease, c the curvature scale (curvature · ‖x‖²) and e the rounding error of f:

    progress         f < lowest_value − e, or m < 0.7·reference_decrease unless reference_decrease ≤ (8·eps)²·c
    ill-conditioned  c > 1000·min_curvature_scale, at an accepted step
    gradient jump    for a step s with gradient change y, after the first two: |g·s| < 1e-3·|f| (a short step),
                     |(g + y)·s| ≥ 0.1·|g·s|, and ‖y‖/‖s‖ > 30 times the largest such ratio of a long step
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgd._problem.problem import ULP_FACTOR, Secant
from jaxgd._utils import tree
from jaxgd.methods._base import StepInfo

# An error estimate must fall by this factor, so that its noise does not count as progress.
PROGRESS_FACTOR = 0.7
# `min_curvature_scale` grows by this factor in each step, so that a flat region is forgotten in a few hundred steps.
_MIN_CURVATURE_GROWTH = 1.02
# From this condition number on, a few Newton steps are faster and more accurate than more first-order steps.
_MAX_CONDITION_NUMBER = 1000
_X_ULPS = 2  # by which the best representable x may differ from the minimiser
_SHORT_STEP_DECREASE = 1e-3  # relative to |f|
_GRADIENT_JUMP_RATIO = 30  # of a short step's Lipschitz estimate to the largest one of a long step
# A step that reduces the directional derivative to this fraction had the right curvature, so it crossed no
# nonsmooth point.
_LINE_MINIMUM_FRACTION = 0.1


class TerminationState(NamedTuple):
    """The statistics of one method's steps. Variables of this type are named `monitor`."""

    stall_count: Array  # steps since the last progress
    gradient_jump_count: Array
    verification_step: Array  # from 1, the number of the next verification step; 0 outside a verification
    lowest_value: Array
    reference_decrease: Array  # the least predicted decrease among the steps that made progress
    min_predicted_decrease: Array  # since `lowest_value` last fell
    max_lipschitz_estimate: Array  # among the long steps
    min_curvature_scale: Array  # among the recent accepted steps
    is_ill_conditioned: Array  # a first-order method's predicted decrease then says little about the error in x
    rounding_error: Array  # a bound on that of the incumbent's value

    @classmethod
    def create_initial(cls, x: Array) -> "TerminationState":
        zero_count = jnp.int32(0)
        zero = jnp.zeros((), x.dtype)
        infinity = jnp.full((), jnp.inf, x.dtype)
        return cls(
            stall_count=zero_count,
            gradient_jump_count=zero_count,
            verification_step=zero_count,
            lowest_value=infinity,
            reference_decrease=infinity,
            min_predicted_decrease=infinity,
            max_lipschitz_estimate=zero,
            min_curvature_scale=infinity,
            is_ill_conditioned=zero_count > 0,
            rounding_error=zero,
        )

    def resume(self, begins_verification: Array) -> "TerminationState":
        """Returns the statistics with which a method continues after it has stopped."""
        infinity = jnp.full_like(self.reference_decrease, jnp.inf)
        return self._replace(
            stall_count=jnp.int32(0),
            reference_decrease=infinity,
            min_predicted_decrease=infinity,  # earlier predictions came from a damped or loosely solved model
            verification_step=jnp.int32(begins_verification),
        )


def update_termination_state(
    monitor: TerminationState, value: Array, info: StepInfo, secant: Secant, method_steps: Array
) -> TerminationState:
    """Adds one step to the statistics."""
    value_decreased = monitor.lowest_value - value > monitor.rounding_error
    exceeds_x_rounding = monitor.reference_decrease > (ULP_FACTOR * tree.get_eps(value)) ** 2 * info.curvature_scale
    prediction_decreased = info.predicted_decrease < PROGRESS_FACTOR * monitor.reference_decrease
    made_progress = value_decreased | (exceeds_x_rounding & prediction_decreased)
    # A stalled run has tried the step and failed, so the part that is due to the rounding of x is waived.
    significant_decrease = info.predicted_decrease - (_X_ULPS * tree.get_eps(value)) ** 2 * info.curvature_scale

    derivative = secant.directional_derivative
    is_short_step = (abs(derivative) < _SHORT_STEP_DECREASE * abs(value)) & (method_steps > 2)
    reached_line_minimum = abs(derivative + secant.s_dot_y) < _LINE_MINIMUM_FRACTION * abs(derivative)
    gradient_jumped = (
        is_short_step
        & ~reached_line_minimum
        & (secant.lipschitz_estimate > _GRADIENT_JUMP_RATIO * monitor.max_lipschitz_estimate)
        & (monitor.max_lipschitz_estimate > 0)
    )

    curvature = jnp.where(info.accepted & (info.curvature_scale > 0), info.curvature_scale, jnp.inf)
    exceeds_condition_limit = info.curvature_scale > _MAX_CONDITION_NUMBER * monitor.min_curvature_scale
    return monitor._replace(
        stall_count=jnp.where(made_progress, 0, monitor.stall_count + 1),
        gradient_jump_count=monitor.gradient_jump_count + gradient_jumped,
        lowest_value=jnp.where(value_decreased, value, monitor.lowest_value),
        reference_decrease=jnp.where(
            made_progress, jnp.fmin(info.predicted_decrease, monitor.reference_decrease), monitor.reference_decrease
        ),
        min_predicted_decrease=jnp.where(
            value_decreased, significant_decrease, jnp.fmin(significant_decrease, monitor.min_predicted_decrease)
        ),
        min_curvature_scale=jnp.fmin(_MIN_CURVATURE_GROWTH * monitor.min_curvature_scale, curvature),
        is_ill_conditioned=monitor.is_ill_conditioned | (info.accepted & exceeds_condition_limit),
        max_lipschitz_estimate=jnp.where(
            is_short_step,
            monitor.max_lipschitz_estimate,
            jnp.fmax(monitor.max_lipschitz_estimate, secant.lipschitz_estimate),
        ),
    )
