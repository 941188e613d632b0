"""Solves a `ProjectionProblem` by Newton's method with continuation, and differentiates the solution.

If x is far from the set, the dual is nearly piecewise linear, and Newton's method converges slowly. Each stage then
projects y + fraction·(x − y), where y is the previous stage's solution: `fraction` decreases until a stage converges,
and then increases to 1. Each stage computes x − Aᵀλ in twice the precision, because its terms cancel.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxgd._backend import control_flow
from jaxgd._jaxpr.custom_derivatives import LinearMap, LinearSolver, differentiate_implicitly, replace_derivative
from jaxgd._utils import compensated, tree
from jaxgd.sets._dual_newton import NEAR_RATIO, run_dual_newton
from jaxgd.sets._dual_problem import (
    DualIterate,
    ProjectionProblem,
    compute_max_norms,
    compute_normal_magnitudes,
    compute_row_residuals,
    mask_by_dependency,
    select_working_rows,
)

_MAX_STAGES = 100  # more than are needed to cross the range of float32
_MAX_FINAL_REPEATS = 4  # of the last stage. Each leaves eps times the accumulated error of the one before
_MAX_DRIFT_ULPS = 64  # the error that incremental updates of z may add, in multiples of eps·‖y‖
_DERIVATIVE_DAMPING_EXPONENT = 0.7  # the derivative's linear system is damped by eps to this power
_REFINEMENT_STEPS = 6


class _ContinuationState(NamedTuple):
    iterate: DualIterate
    fraction: Array  # of the previous stage
    growth: Array  # multiplies `fraction` for the next stage. It is a power of two, so that scaling by it is exact
    has_converged_stage: Array
    final_stage_count: Array  # stages with a fraction of 1
    succeeded: Array


def solve_projection_problem(problem: ProjectionProblem, x: Array) -> Array:
    """Returns the projection of `x`, or NaN if no point satisfies the constraints or the precision cannot find it."""
    return differentiate_implicitly(_run_continuation, _evaluate_kkt_system, _make_kkt_solver, problem, x)


def _run_continuation(problem: ProjectionProblem, x: Array) -> tuple[Array, Array, DualIterate]:
    """Returns the projection, its multipliers and the final iterate."""
    eps = tree.get_eps(x)
    tolerance = compensated.get_projection_tolerance(x)
    distance = tree.norm(jnp.where(jnp.isfinite(x), x, 0))

    def run_stage(state: _ContinuationState) -> tuple[_ContinuationState, Array]:
        previous = state.iterate
        fraction = state.fraction * state.growth
        high, low = compensated.two_sum(state.growth * previous.multipliers, state.growth * previous.multiplier_error)
        z = jnp.where(jnp.isfinite(x), problem.shift_point(fraction * x, high, low) + (1 - fraction) * previous.y, x)
        start = previous._replace(multipliers=high, multiplier_error=low, z=z, path_length=jnp.zeros_like(x))
        result = run_dual_newton(problem, start, fraction * distance, ~state.has_converged_stage)
        iterate = result.iterate

        max_y, max_y_change, max_normal, path_length = compute_max_norms(
            iterate.y,
            iterate.y - previous.y,
            compute_normal_magnitudes(iterate),
            mask_by_dependency(problem, iterate, iterate.path_length),
        )
        residual, max_multiplier = compute_max_norms(compute_row_residuals(problem, iterate), iterate.multipliers)
        y_norm = tree.norm(iterate.y)
        entry_scale = jnp.maximum(max_y, residual)
        drift_scale = path_length + eps * max_multiplier  # eps times this is the accumulated rounding error of z

        # The next stage starts with an error of `growth` times this stage's change of y.
        outward_growth = jnp.clip(jnp.nan_to_num(entry_scale / max_y_change), NEAR_RATIO, eps**-0.5)
        inward_growth = NEAR_RATIO * entry_scale / jnp.minimum(max_normal, fraction * distance)
        growth = tree.floor_to_power_of_two(jnp.where(result.is_too_far, inward_growth, outward_growth))
        growth = jnp.minimum(growth, 1 / fraction)

        is_resolvable = (eps**2 * max_multiplier <= tolerance * y_norm) | (y_norm == 0)
        is_intermediate = fraction < 1
        has_drifted = (path_length > _MAX_DRIFT_ULPS * y_norm) & (y_norm > 0)
        needs_next_stage = is_intermediate | (has_drifted & (state.final_stage_count < _MAX_FINAL_REPEATS))

        final_stage_converged = result.converged & (fraction == 1)
        is_accurate = (eps * drift_scale <= tolerance * y_norm) | (y_norm == 0)
        succeeded = final_stage_converged & is_accurate
        # Inconsistent rows can intersect through their rounding errors, far away and with very large multipliers.
        relative_multipliers = abs(iterate.multipliers) / (distance + y_norm)
        error_bound = eps * tree.dot(relative_multipliers, problem.compute_row_scales(iterate.y))
        succeeded &= ~(error_bound > tolerance * (distance + y_norm))

        state = _ContinuationState(
            iterate=iterate,
            fraction=fraction,
            growth=growth,
            has_converged_stage=state.has_converged_stage | result.converged,
            final_stage_count=state.final_stage_count + (fraction == 1),
            succeeded=succeeded,
        )
        return state, result.is_too_far | (result.converged & is_resolvable & needs_next_stage)

    one = jnp.ones((), x.dtype)
    zeros = jnp.zeros_like(problem.lower)
    initial = _ContinuationState(
        iterate=DualIterate(
            multipliers=zeros, multiplier_error=zeros, z=x, y=jnp.zeros_like(x), row_values=zeros, path_length=x
        ),
        fraction=one,
        growth=one,
        has_converged_stage=jnp.array(False),
        final_stage_count=0,
        succeeded=False,
    )
    final = control_flow.run_do_while(run_stage, initial, _MAX_STAGES)
    return tree.fill_nan_unless(final.succeeded, final.iterate.y), final.iterate.multipliers, final.iterate


def _find_active_rows(solution: DualIterate, problem: ProjectionProblem) -> Array:
    return (solution.multipliers != 0) | (problem.lower == problem.upper)


def _evaluate_kkt_system(
    solution: DualIterate, multipliers: Array, problem: ProjectionProblem, x: Array
) -> tuple[Array, Array]:
    """Returns the residual of the rows that are active at `solution`, and y, as functions of `multipliers`."""
    is_active = _find_active_rows(solution, problem)
    active_limits = jnp.where(is_active, jnp.where(solution.multipliers > 0, problem.upper, problem.lower), 0)
    z = x - problem.multiply_transposed(jnp.where(is_active, multipliers, 0))
    y = problem.project(replace_derivative(solution.z, z))
    return jnp.where(is_active, active_limits - problem.multiply(y), 0), y


def _make_kkt_solver(solution: DualIterate, problem: ProjectionProblem, x: Array) -> LinearSolver:
    """Returns a solver for the Jacobian of `_evaluate_kkt_system` with respect to the multipliers."""
    is_active = _find_active_rows(solution, problem)
    row_indices = select_working_rows(is_active, jnp.zeros_like(solution.row_values), x.size)
    rows = slice(None) if row_indices is None else row_indices
    # Active rows may be linearly dependent. Damping selects one solution, and iterative refinement removes its bias.
    hessian = problem.compute_hessian(solution.z, solution.y, row_indices)
    solve_damped = hessian.make_cholesky_solver(is_active[rows], tree.get_eps(x) ** _DERIVATIVE_DAMPING_EXPONENT)

    def solve(matvec: LinearMap, b: Array) -> Array:
        def refine(_: Array, estimate: Array) -> Array:
            return estimate.at[rows].add(solve_damped((b - matvec(estimate))[rows]))

        return lax.fori_loop(0, _REFINEMENT_STEPS, refine, jnp.zeros_like(b))

    return solve
