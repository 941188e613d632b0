"""A damped semismooth Newton method on the dual function of `_dual_problem`.

Each step p solves (A J Aᵀ + damping·I) p = A y − limits on the active rows, subject to the multipliers' signs, and is
followed by a line search. If C is polyhedral, the last step is exact.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgd._backend import control_flow
from jaxgd._utils import tree
from jaxgd.sets._dual_line_search import search_dual_step
from jaxgd.sets._dual_problem import (
    DualIterate,
    ProjectionProblem,
    compute_max_norms,
    compute_normal_magnitudes,
    compute_row_residuals,
    mask_by_dependency,
    select_working_rows,
)
from jaxgd.sets._dual_step import DualHessian, compute_dual_step

NEAR_RATIO = 4  # Newton's method is fast if the distance to x is within this multiple of the solution's size
_MIN_STEPS_BEFORE_FAR = 8  # a problem with few rows is solved in this many steps from any distance

# Termination
_CONVERGED_ULPS = 16  # the relative residual that counts as converged, in multiples of eps
_NOISE_FACTOR = 4  # the worst row's rounding error over a typical row's. Further steps do not reduce it
_REQUIRED_REDUCTION = 0.8  # a step stalls unless one of the two residuals falls below this fraction of its best value
_MAX_STALL_STEPS = 2000
_MAX_STALL_STEPS_IF_CONVERGED = 2
_STALL_COST_AT_MIN_DAMPING = _MAX_STALL_STEPS // 40  # a stalled step at the minimum damping counts as this many
_MAX_STEPS = 10 * _MAX_STALL_STEPS

# Damping. After a shortened step it is multiplied by _NEUTRAL_STEP_LENGTH / step_length, clipped.
_INITIAL_INVERSE_DAMPING = 100
_DAMPING_REDUCTION = 0.1  # after a full step
_NEUTRAL_STEP_LENGTH = 0.25
_MAX_DAMPING_GROWTH = 8

# Contraction of z − y, once the residual has reached the rounding error of the projection.
_STALL_STEPS_BEFORE_CONTRACTION = 6
_LONG_STALL_STEPS = 100  # after this many, that rounding error is estimated from all entries of z − y
_LONG_STALL_ERROR_FACTOR = 4  # and multiplied by this
_MAX_CONTRACTION_FACTOR = 0.25
_BEST_RESIDUAL_RESET_FACTOR = 4  # after a contraction, the best residuals restart at this multiple of the current ones


class DualNewtonState(NamedTuple):
    iterate: DualIterate
    step: Array  # the next step of the multipliers
    z_step: Array  # −Aᵀ step
    damping: Array
    best_residuals: Array  # the smallest values so far of the maximum absolute and the maximum relative row residual
    stall_count: Array  # steps since either decreased
    contraction: Array  # the factor by which z − y and the multipliers have been multiplied
    step_count: Array
    converged: Array
    is_too_far: Array  # x is too far from the set for Newton's method


def run_dual_newton(
    problem: ProjectionProblem, start: DualIterate, distance: Array, may_exit_if_far: Array
) -> DualNewtonState:
    """Runs Newton's method until it converges, stalls, or (if `may_exit_if_far`) finds that x is too far.

    `distance` is the norm of the point to be projected.
    """
    eps = tree.get_eps(start.z)
    variable_count = start.z.size

    def take_step(state: DualNewtonState) -> tuple[DualNewtonState, Array]:
        is_first = state.step_count == 0  # the first step is zero, and only evaluates `start`
        iterate, step_length = search_dual_step(problem, state.iterate, state.step, state.z_step, is_first)
        iterate, y_norm = _round_to_apex(problem, iterate, distance)

        row_residuals = compute_row_residuals(problem, iterate)
        row_scales = problem.compute_row_scales(iterate.y)
        relative_row_residuals = jnp.where(row_residuals == 0, 0, row_residuals / row_scales)
        residuals = jnp.max(jnp.stack([row_residuals, relative_row_residuals]), 1)
        residual, relative_residual = residuals
        converged = relative_residual <= _CONVERGED_ULPS * eps

        violation = row_residuals / jnp.where(row_scales > 0, row_scales, 1)
        row_indices = select_working_rows(iterate.multipliers, violation, variable_count)
        hessian = problem.compute_hessian(iterate.z, iterate.y, row_indices)

        state = state._replace(iterate=iterate, converged=converged)
        state = _update_stall_count_and_damping(state, hessian, residuals, step_length)

        # The projection's rounding error grows with z − y. Once the residual has reached it, contracting z − y lowers
        # it, and leaves the solution unchanged.
        max_normal, max_dependent_normal, max_y = compute_max_norms(
            compute_normal_magnitudes(iterate),
            mask_by_dependency(problem, iterate, compute_normal_magnitudes(iterate)),
            iterate.y,
        )
        may_exit = may_exit_if_far & ~converged
        is_far = may_exit & (jnp.minimum(max_normal, distance) > NEAR_RATIO**2 * jnp.maximum(max_y, residual))
        is_long_stall = state.stall_count > _LONG_STALL_STEPS
        error_scale = jnp.where(is_long_stall, _LONG_STALL_ERROR_FACTOR * max_normal, max_dependent_normal)
        is_rounding_limited = (
            ~converged
            & (residual <= eps * error_scale)
            & (state.stall_count >= _STALL_STEPS_BEFORE_CONTRACTION)
            & (hessian.factor is None)
        )
        is_too_far = is_far & (is_rounding_limited | (state.step_count >= _MIN_STEPS_BEFORE_FAR))
        should_contract = is_rounding_limited & ~is_far
        converged |= should_contract & (state.contraction < eps**2)
        factor = jnp.where(should_contract, jnp.clip(y_norm / max_normal, eps, _MAX_CONTRACTION_FACTOR), 1)
        state = _contract_normal(state, should_contract, factor, residuals)

        is_above_noise = relative_residual > _NOISE_FACTOR * eps / variable_count**0.5
        stall_limit = jnp.where(converged, _MAX_STALL_STEPS_IF_CONVERGED, _MAX_STALL_STEPS)
        should_continue = is_above_noise & (state.stall_count < stall_limit) & ~is_too_far

        step, z_step = _compute_newton_step(problem, state, hessian, row_indices, row_scales)
        state = state._replace(
            step=step, z_step=z_step, step_count=state.step_count + 1, converged=converged, is_too_far=is_too_far
        )
        return state, should_continue

    one = jnp.ones((), start.z.dtype)
    initial = DualNewtonState(
        iterate=start,
        step=jnp.zeros_like(start.row_values),
        z_step=jnp.zeros_like(start.z),
        best_residuals=jnp.full(2, jnp.inf, one.dtype),
        damping=one / _INITIAL_INVERSE_DAMPING,
        stall_count=0,
        contraction=one,
        step_count=0,
        converged=False,
        is_too_far=False,
    )
    return _undo_contraction(control_flow.run_do_while(take_step, initial, _MAX_STEPS))


def _round_to_apex(problem: ProjectionProblem, iterate: DualIterate, distance: Array) -> tuple[DualIterate, Array]:
    """Sets y to 0 if it is negligible and the active constraints form a cone. Also returns ‖y‖ before that.

    At the apex of a cone, y only shrinks toward the origin, so it gives no scale for the relative residual.
    """
    multipliers = iterate.multipliers
    active_limits = jnp.where(multipliers > 0, problem.upper, jnp.where(multipliers < 0, problem.lower, 0))
    is_cone = jnp.all((active_limits == 0) & (problem.lower <= 0) & (problem.upper >= 0))
    y_norm = tree.norm(iterate.y)
    is_apex = is_cone & (y_norm <= tree.get_eps(iterate.z) ** 1.5 * distance)
    iterate = iterate._replace(y=jnp.where(is_apex, 0, iterate.y), row_values=jnp.where(is_apex, 0, iterate.row_values))
    return iterate, y_norm


def _update_stall_count_and_damping(
    state: DualNewtonState, hessian: DualHessian, residuals: Array, step_length: Array
) -> DualNewtonState:
    """Records whether `residuals` decreased, and adapts the damping to the line search's `step_length`."""
    has_improved = jnp.any(residuals < _REQUIRED_REDUCTION * state.best_residuals)
    # Full steps at the minimum damping follow an unbounded ray of the dual, which means that the set is empty.
    stall_cost = jnp.where(state.damping > hessian.min_damping, 1, _STALL_COST_AT_MIN_DAMPING)
    stall_count = jnp.where(has_improved, 0, state.stall_count + stall_cost)
    best_residuals = jnp.where(residuals < _REQUIRED_REDUCTION * state.best_residuals, residuals, state.best_residuals)

    # Damping too small for a Cholesky factorisation needs a costlier QR, so it is allowed only once progress stops.
    min_damping = jnp.where(
        has_improved | state.converged, jnp.minimum(state.damping, hessian.min_cholesky_damping), hessian.min_damping
    )
    damping_factor = jnp.where(
        step_length == 1, _DAMPING_REDUCTION, jnp.clip(_NEUTRAL_STEP_LENGTH / step_length, 1, _MAX_DAMPING_GROWTH)
    )
    damping = jnp.maximum(state.damping * damping_factor, min_damping)
    return state._replace(stall_count=stall_count, best_residuals=best_residuals, damping=damping)


def _contract_normal(
    state: DualNewtonState, should_contract: Array, factor: Array, residuals: Array
) -> DualNewtonState:
    """If `should_contract`, multiplies z − y and the multipliers by `factor`, and restarts the stall detection."""
    iterate = state.iterate
    iterate = iterate._replace(
        z=jnp.where(should_contract, iterate.y + factor * (iterate.z - iterate.y), iterate.z),
        multipliers=factor * iterate.multipliers,
        multiplier_error=factor * iterate.multiplier_error,
    )
    return state._replace(
        iterate=iterate,
        contraction=factor * state.contraction,
        best_residuals=jnp.where(should_contract, _BEST_RESIDUAL_RESET_FACTOR * residuals, state.best_residuals),
        stall_count=jnp.where(should_contract, 0, state.stall_count),
    )


def _undo_contraction(state: DualNewtonState) -> DualNewtonState:
    iterate = state.iterate
    iterate = iterate._replace(
        z=jnp.where(state.contraction == 1, iterate.z, iterate.y + (iterate.z - iterate.y) / state.contraction),
        multipliers=iterate.multipliers / state.contraction,
        multiplier_error=iterate.multiplier_error / state.contraction,
    )
    return state._replace(iterate=iterate)


def _compute_newton_step(
    problem: ProjectionProblem,
    state: DualNewtonState,
    hessian: DualHessian,
    row_indices: Array | None,
    row_scales: Array,
) -> tuple[Array, Array]:
    """Returns the step of the multipliers, which is 0 outside the working rows, and the step of z."""
    iterate = state.iterate
    rows = slice(None) if row_indices is None else row_indices
    upper_residuals = (iterate.row_values - problem.upper)[rows]
    lower_residuals = (iterate.row_values - problem.lower)[rows]
    noise = tree.get_eps(iterate.z) * row_scales[rows] / iterate.z.size**0.5
    working_step = compute_dual_step(
        hessian, state.damping, iterate.multipliers[rows], upper_residuals, lower_residuals, noise
    )
    step = jnp.zeros_like(iterate.row_values).at[rows].set(working_step.multipliers)
    z_step = -problem.multiply_transposed(step)
    if hessian.factor is not None and working_step.factor_product is not None:
        # On the free entries, `factor_product` is Aᵀ step without its cancellation error.
        z_step = jnp.where(jnp.any(hessian.factor != 0, 0), -working_step.factor_product, z_step)
    return step, z_step
