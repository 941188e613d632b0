"""One Newton step on the multipliers of linear constraints, by an active-set method.

The step p maximises the dual's quadratic model, pᵀ(A y − limits) − ½ pᵀ(H + damping·I) p with H = A J Aᵀ. A row's
limit is its upper one if its multiplier is positive, and its lower one if the multiplier is negative.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxgd._backend import control_flow
from jaxgd._utils import tree

_BLOCK_PIVOT_COUNT = 12  # initial pivots that release many rows at once. They nearly always end sooner, but can cycle
_MAX_PIVOTS_PER_ROW = 4
_ENTERING_VIOLATION_RATIO = 4  # a row becomes active if its violation is within this factor of the largest
_HESSIAN_ERROR_ULPS = 4  # the rounding error of H, in multiples of eps·√rank


class DualStep(NamedTuple):
    multipliers: Array  # p
    factor_product: Array | None  # Fᵀp for the Hessian's factor F, computed without the cancellation of that product


class DualHessian(NamedTuple):
    """H = A J Aᵀ. Forming `matrix` squares the condition number of the rows, which a `factor` with H = F Fᵀ avoids."""

    matrix: Array
    variable_count: int
    factor: Array | None = None

    @property
    def min_cholesky_damping(self) -> float:
        """Returns the least damping that keeps `matrix` positive definite despite its rounding error."""
        return _HESSIAN_ERROR_ULPS * tree.get_eps(self.matrix) * min(len(self.matrix), self.variable_count) ** 0.5

    @property
    def min_damping(self) -> float:
        if self.factor is None:
            return self.min_cholesky_damping
        return self.min_cholesky_damping * (tree.get_eps(self.matrix) / _HESSIAN_ERROR_ULPS)

    def make_cholesky_solver(self, mask: Array, damping: Array | float) -> Callable[[Array], Array]:
        """Returns a solver for H + damping·I on the rows and columns in `mask`. The other unknowns are 0."""
        system = jnp.where(mask[:, None] & mask, self.matrix, 0) + jnp.diag(jnp.where(mask, damping, 1))
        cholesky_factor = jnp.linalg.cholesky(system, symmetrize_input=False)
        return lambda b: cho_solve((cholesky_factor, True), jnp.where(mask, b, 0))

    def solve(self, mask: Array, damping: Array, b: Array) -> DualStep:
        """Solves (H + damping·I) p = b on `mask` by Cholesky, or by QR of the factor if `damping` is too small."""
        step = self.make_cholesky_solver(mask, damping)(b)
        factor = self.factor
        if factor is None:
            return DualStep(multipliers=step, factor_product=None)

        def solve_by_qr(_: DualStep) -> DualStep:
            columns = jnp.where(mask[:, None], factor, 0).T
            stacked = jnp.concatenate([columns, jnp.diag(jnp.where(mask, jnp.sqrt(damping), 1))])
            # With the largest rows first, Householder QR preserves the accuracy of the small ones.
            order = jnp.argsort(-jnp.max(abs(stacked), 1))
            q, r = jnp.linalg.qr(stacked[order])
            r_times_step = solve_triangular(r, jnp.where(mask, b, 0), trans=1)
            stacked_product = jnp.zeros_like(stacked[:, 0]).at[order].set(q @ r_times_step)
            return DualStep(
                multipliers=jnp.where(mask, solve_triangular(r, r_times_step), 0),
                factor_product=stacked_product[: self.variable_count],
            )

        needs_qr = damping < self.min_cholesky_damping
        return control_flow.cond_any(needs_qr, solve_by_qr, DualStep(multipliers=step, factor_product=step @ factor))

    def multiply(self, step: DualStep) -> Array:
        return self.matrix @ step.multipliers if self.factor is None else self.factor @ step.factor_product


class _PivotState(NamedTuple):
    step: DualStep
    hessian_step: Array  # (H + damping·I) p
    active_sign: Array  # 1 for a row at its upper limit, −1 at its lower limit, and 0 if it is inactive
    pivot_count: Array


def compute_dual_step(
    hessian: DualHessian,
    damping: Array,
    multipliers: Array,
    upper_residuals: Array,
    lower_residuals: Array,
    noise: Array,
) -> DualStep:
    """Returns the step from `multipliers` that maximises the dual's quadratic model.

    `upper_residuals` is A y − upper, and `lower_residuals` is A y − lower. Violations below `noise` are ignored.
    """
    is_equality = upper_residuals == lower_residuals

    def pivot(state: _PivotState) -> tuple[_PivotState, Array]:
        sign = state.active_sign
        is_active = sign != 0
        model_gradient = jnp.where(sign > 0, upper_residuals, lower_residuals) - state.hessian_step
        direction = hessian.solve(is_active, damping, model_gradient)

        # A single pivot stops where the first multiplier would change sign, and releases its row. A block pivot takes
        # the full step, and releases every row whose multiplier changes sign.
        moves_toward_zero = (sign * direction.multipliers < 0) & ~is_equality
        max_lengths = jnp.where(
            moves_toward_zero, abs((multipliers + state.step.multipliers) / direction.multipliers), jnp.inf
        )
        is_block_pivot = (state.pivot_count < _BLOCK_PIVOT_COUNT) & (damping >= hessian.min_cholesky_damping)
        step_length = jnp.where(is_block_pivot, 1, jnp.minimum(jnp.min(max_lengths), 1))
        is_leaving = max_lengths <= step_length
        step = tree.add(state.step, direction, step_length)
        step = step._replace(multipliers=jnp.where(is_leaving, -multipliers, step.multipliers))
        if hessian.factor is not None:
            factor_product = jnp.where(is_block_pivot, step.multipliers @ hessian.factor, step.factor_product)
            step = step._replace(factor_product=factor_product)

        hessian_step = hessian.multiply(step) + damping * step.multipliers
        violation = jnp.where(sign == 0, jnp.maximum(upper_residuals - hessian_step, hessian_step - lower_residuals), 0)
        violation = jnp.where(violation > noise, violation, 0)
        is_most_violated = (violation > 0) & (violation >= jnp.max(violation) / _ENTERING_VIOLATION_RATIO)
        is_entering = is_most_violated & (step_length == 1)
        entering_sign = jnp.where(upper_residuals > hessian_step, 1, -1)
        state = _PivotState(
            step=step,
            hessian_step=hessian_step,
            active_sign=jnp.where(is_leaving, 0, jnp.where(is_entering, entering_sign, sign)),
            pivot_count=state.pivot_count + 1,
        )
        return state, jnp.any(is_leaving | is_entering)

    active_sign = jnp.where(is_equality, 1, jnp.sign(multipliers)).astype(multipliers.dtype)
    zero_step = DualStep(
        multipliers=jnp.zeros_like(multipliers),
        factor_product=None if hessian.factor is None else jnp.zeros_like(hessian.factor[0]),
    )
    initial = _PivotState(
        step=zero_step, hessian_step=jnp.zeros_like(multipliers), active_sign=active_sign, pivot_count=0
    )
    return control_flow.run_do_while(pivot, initial, _BLOCK_PIVOT_COUNT + _MAX_PIVOTS_PER_ROW * len(multipliers)).step
