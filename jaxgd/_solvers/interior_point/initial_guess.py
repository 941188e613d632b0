"""The active set that the dense solver tries first. A wrong guess costs steps, and changes no result."""

import jax.numpy as jnp
from jax import Array, lax

from jaxgd._solvers.interior_point.program import EPS, SIGNS, NewtonSystem, QuadraticProgram, Scales, replace_zero

# With these, the guess is exact for most well-conditioned programs, at the cost of about one step.
_ADMM_ITERATIONS = 25
_RELAXATION = 1.6
_PENALTY_FACTOR = 2.0  # over the diagonal of C·diag(P)⁻¹·Cᵀ
_EQUALITY_PENALTY_FACTOR = 100.0  # an equality is known to be active
_MIN_CURVATURE = 0.01  # of a variable, relative to the scales, so that a singular P gives finite penalty parameters


def guess_from_start(
    program: QuadraticProgram, tolerance: float, violations: Array, row_multipliers: Array | None
) -> Array:
    """Selects the constraints without slack at the start, and the rows that have multipliers."""
    is_active = violations >= -tolerance * program.magnitudes.limits
    if row_multipliers is not None:
        is_active |= SIGNS * jnp.pad(row_multipliers, (program.size, 0)) > 0
    return program.is_equality | (program.is_inequality & is_active)


def guess_by_admm(program: QuadraticProgram, scales: Scales, start: Array) -> Array:
    """Selects the constraints that have multipliers after a few ADMM iterations, which share one factorisation.

    With penalty parameters ρ, u = Cx + y/ρ and z the projection of u onto the bounds, an iteration is

        u ← u + α·(C(P + Cᵀ diag(ρ) C)⁻¹(Cᵀρ(2z − u) − q) − z)
    """
    typical_curvatures = scales.gradient / scales.distance / scales.variables**2
    curvatures = jnp.maximum(jnp.diagonal(program.hessian), _MIN_CURVATURE * typical_curvatures)
    penalties = _PENALTY_FACTOR / replace_zero(program.matrix**2 @ (1 / curvatures))
    penalties *= jnp.where(program.has_equal_bounds, _EQUALITY_PENALTY_FACTOR, program.is_inequality.any(0))
    weights = jnp.where(SIGNS > 0, penalties, 0)
    factor, _ = NewtonSystem.factorize(program, weights, shift=EPS**0.5 * curvatures, pivot_shift=0.0)
    solved = lax.linalg.triangular_solve(
        factor.T, jnp.vstack([program.matrix, program.cost]).T, left_side=True, lower=True
    ).T
    lower, upper = SIGNS * program.limits

    def iterate(_: Array, shifted: Array) -> Array:
        projected = jnp.clip(shifted, lower, upper)
        values = solved @ (jnp.append(penalties * (2 * projected - shifted), -1) @ solved)
        return shifted + _RELAXATION * (values[:-1] - projected)

    shifted = lax.fori_loop(0, _ADMM_ITERATIONS, iterate, program.matrix @ start)
    return program.is_equality | (program.is_inequality & (SIGNS * shifted > program.limits))
