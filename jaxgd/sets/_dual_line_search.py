"""A line search with the Wolfe conditions on the dual function g of `_dual_problem`.

For a step p, both conditions are relative to the increase ∇g(λ)·p that the linear model predicts:

    value_loss = 1 − (g(λ + p) − g(λ)) / ∇g(λ)·p        slope_loss = 1 − ∇g(λ + p)·p / ∇g(λ)·p
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgd._backend import control_flow
from jaxgd._utils import compensated, tree
from jaxgd.sets._dual_problem import DualIterate, ProjectionProblem

_MAX_TRIALS = 16  # after this many, more damping is the better remedy
_MAX_VALUE_LOSS = 0.95  # the sufficient increase condition
_MIN_SLOPE_LOSS = 0.5  # the curvature condition
_CURVATURE_NOISE_ULPS = 64  # a change of slope below this many eps times its terms is rounding error

# The position of the next trial in the bracket, as a fraction of its width.
_MIN_FRACTION = 0.1
_MAX_FRACTION = 0.9
_MIN_FRACTION_AFTER_SHORT_TRIAL = 0.5


class _DualLineSearchState(NamedTuple):
    step_length: Array  # of the next trial
    short_end: Array  # (step length, slope_loss) at each end of the bracket
    long_end: Array
    accepted: DualIterate  # the last trial with a sufficient increase
    accepted_length: Array


def search_dual_step(
    problem: ProjectionProblem, iterate: DualIterate, step: Array, z_step: Array, force_accept: Array
) -> tuple[DualIterate, Array]:
    """Returns the end of `step`, or a point on it where the slope is near 0, and its step length (0 on failure).

    Such a point lies beyond the nonsmooth point that invalidated the full step, so the next Hessian accounts for it.
    `z_step` is −Aᵀ step.
    """

    def try_step_length(state: _DualLineSearchState) -> tuple[_DualLineSearchState, Array]:
        length = state.step_length
        trial, slope_loss, value_loss = _evaluate_trial(problem, iterate, length * step, length * z_step)
        increases = force_accept | (value_loss <= _MAX_VALUE_LOSS)
        accepted, accepted_length = tree.where(increases, (trial, length), (state.accepted, state.accepted_length))

        new_end = jnp.stack([length, slope_loss])
        is_short = increases & (slope_loss < 1)
        short_end = jnp.where(is_short, new_end, state.short_end)
        long_end = jnp.where(is_short, state.long_end, new_end)
        secant_fraction = jnp.nan_to_num((1 - short_end[1]) / (long_end[1] - short_end[1]))
        secant_fraction = jnp.clip(secant_fraction, _MIN_FRACTION, _MAX_FRACTION)

        meets_curvature_condition = force_accept | (length == 1) | (slope_loss >= _MIN_SLOPE_LOSS)
        is_done = (increases & meets_curvature_condition) | ~jnp.isfinite(slope_loss)
        short_length = short_end[0]
        fraction = jnp.maximum(secant_fraction, _MIN_FRACTION_AFTER_SHORT_TRIAL * is_short)
        state = _DualLineSearchState(
            step_length=short_length + fraction * (long_end[0] - short_end[0]),
            short_end=short_end,
            long_end=long_end,
            accepted=accepted,
            accepted_length=accepted_length,
        )
        return state, ~is_done

    one = jnp.ones((), step.dtype)
    initial_end = jnp.zeros(2, step.dtype)
    initial = _DualLineSearchState(
        step_length=one, short_end=initial_end, long_end=initial_end, accepted=iterate, accepted_length=0 * one
    )
    final = control_flow.run_do_while(try_step_length, initial, _MAX_TRIALS)
    return final.accepted, final.accepted_length


def _evaluate_trial(
    problem: ProjectionProblem, iterate: DualIterate, step: Array, z_step: Array
) -> tuple[DualIterate, Array, Array]:
    """Returns the iterate at λ + step, its slope_loss and its value_loss."""
    z = iterate.z + z_step
    multipliers, sum_error = compensated.two_sum(iterate.multipliers, step)
    y = problem.project(z)
    multiplier_error = iterate.multiplier_error + sum_error
    preserves_sign = abs(multiplier_error) < abs(multipliers)
    trial = DualIterate(
        multipliers=multipliers,
        multiplier_error=jnp.where(preserves_sign, multiplier_error, 0),
        z=z,
        y=y,
        row_values=problem.multiply(y),
        path_length=iterate.path_length + abs(z_step),
    )

    # Both losses are computed from differences. Near the solution those are noise, and the trapezoid rule is exact.
    y_step = y - iterate.y
    step_scale = jnp.maximum(jnp.max(abs(step)), jnp.finfo(y.dtype).tiny)  # keeps the products in range
    normal = jnp.where(y_step == 0, 0, z - y)
    slope_decrease, linearization_error, term_magnitude = tree.sum_terms_fused(
        lambda *terms: terms,
        y_step / step_scale * z_step,
        y_step / step_scale * (normal + y_step / 2),
        abs(y) * (abs(normal) / step_scale),
    )
    is_resolved = slope_decrease > _CURVATURE_NOISE_ULPS * tree.get_eps(y) * term_magnitude
    linearization_error = jnp.where(is_resolved, jnp.clip(linearization_error, 0, slope_decrease), slope_decrease / 2)

    active_limits = jnp.where(iterate.multipliers + multipliers > 0, problem.upper, problem.lower)
    row_increases = jnp.where(step == 0, 0, step / step_scale * (iterate.row_values - active_limits))
    # A multiplier that changes sign covers the shorter part of its step at the row's other limit.
    shorter_part = jnp.minimum(abs(iterate.multipliers), abs(multipliers))
    sign_change_terms = shorter_part / step_scale * (problem.upper - problem.lower)
    changes_sign = jnp.sign(iterate.multipliers) * multipliers < 0
    predicted_increase = jnp.sum(row_increases + jnp.where(changes_sign, sign_change_terms, 0))

    def make_relative(loss: Array) -> Array:
        return jnp.where(
            predicted_increase > 0, loss / predicted_increase, jnp.where(loss > predicted_increase, jnp.inf, 0)
        )

    return trial, make_relative(slope_decrease), make_relative(linearization_error)
