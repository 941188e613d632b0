"""The Armijo acceptance test and backtracking by quadratic interpolation, with safeguards against rounding error."""

import jax.numpy as jnp
from jax import Array

from jaxgd._problem.problem import Point, Secant, estimate_rounding_error
from jaxgd._utils import tree

MAX_OVERSHOOT = 100  # the largest overshoot that is inferred from one trial point
_ARMIJO_FRACTION = 1e-4  # of its first-order decrease, which a step must achieve
_MAX_CURVATURE_RATIO = 1.9  # a quadratic decreases over a step s if sᵀy is below 2·|directional derivative|


def is_acceptable(
    current: Point,
    trial: Point,
    secant: Secant,
    directional_derivative: Array,
    reference_value: Array,
    curvature_scale: Array | None = None,
) -> Array:
    """Tests whether `trial` is sufficiently far below `reference_value`.

    `directional_derivative` bounds the first-order change over the step, penalty included. Near the solution, values
    differ by less than their rounding error, or than the cancellation inside the objective. The gradients remain
    accurate, so a step also passes if the quadratic that they define decreases over it (an approximate Wolfe
    condition). `curvature_scale` is curvature · x², the size of the terms that may cancel. The default comes from
    `secant`, and is too large if the variables differ much in scale.
    """
    rounding_error = estimate_rounding_error(current.value, secant.value_sensitivity)
    if curvature_scale is None:
        curvature_scale = secant.lipschitz_estimate * secant.x_l1_norm / current.x.size * secant.x_l1_norm
    cancellation_error = tree.get_eps(rounding_error) ** 0.75 * (abs(current.value) + curvature_scale)
    armijo_value = reference_value + _ARMIJO_FRACTION * jnp.minimum(directional_derivative, 0)
    satisfies_armijo = trial.value < armijo_value - rounding_error
    is_within_error = trial.value - current.value <= rounding_error + cancellation_error
    # A far more negative sᵀy is no evidence of a decrease: the step may have crossed a pole.
    quadratic_decreases = abs(secant.s_dot_y) <= -_MAX_CURVATURE_RATIO * directional_derivative
    is_finite = jnp.isfinite(trial.value + secant.gradient_l1_norm)
    return is_finite & (satisfies_armijo | (is_within_error & quadratic_decreases) | (secant.step_norm == 0))


def estimate_overshoot(current: Point, trial: Point, directional_derivative: Array) -> Array:
    """Returns the length of a rejected step over the distance to the minimiser of the interpolating quadratic."""
    overshoot = 2 * (1 + (trial.value - current.value) / abs(directional_derivative))
    return jnp.clip(jnp.nan_to_num(overshoot, nan=4, posinf=4), 2, MAX_OVERSHOOT)
