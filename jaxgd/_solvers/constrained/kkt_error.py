"""Compares the KKT residuals with the tolerances. The augmented Lagrangian method and PDHG share this test.

With F the objective's value and W = Σ|yᵢ|·(scale of row i):

    scale          s = |F|, or 0.01·W if |F| ≤ 0.01·tol·W; plus (8·eps)²·typical_change / tol
    infeasibility  the largest relative violation over its tolerance, which is tol times the row's offset-free
                   fraction, plus 4·eps. With `max_violation`, the larger of that and violation / max_violation; with
                   `max_gap` as well, only the latter
    error          max(infeasibility, duality_gap / (tol·s))

x is feasible if infeasibility ≤ 1. With `max_gap`, either solver has converged when x is feasible and
F − lower_bound ≤ max_gap.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._problem.problem import ULP_FACTOR
from jaxgd._solvers.constrained.kkt import KKTState
from jaxgd._solvers.constrained.kkt_residuals import KKTResiduals
from jaxgd._solvers.options import SolverOptions
from jaxgd._utils import tree

_STALLED_INFEASIBILITY_DISTANCE = 100  # in multiples of ‖x‖: enough evidence once the run has stalled
_OFFSET_ULPS = 4  # as for a stagnated PDHG: in float32, neither solver resolves a row more finely
_ZERO_OPTIMUM_SCALE = 0.01  # times `multiplier_scale`: the scale of an objective whose optimum is 0


class KKTError(NamedTuple):
    total: Array  # within tolerance if at most 1
    objective_scale: Array
    is_feasible: Array
    meets_max_gap: ArrayLike
    is_far_from_feasible: Array  # the estimated distance to a feasible point exceeds ‖x‖/√eps
    is_infeasible_if_stalled: Array  # or 100·‖x‖


def compute_kkt_error(
    kkt: KKTState, residuals: KKTResiduals, options: SolverOptions, tol: Array, row_tolerances: ArrayLike
) -> KKTError:
    """`row_tolerances` bounds the relative violation of each row."""
    eps = tree.get_eps(kkt.value)
    magnitude = abs(kkt.value)
    # `multiplier_scale` may be large only because x has an offset, so it is used only where F is 0 in comparison.
    scale_at_zero = _ZERO_OPTIMUM_SCALE * residuals.multiplier_scale
    scale = jnp.where(magnitude <= tol * scale_at_zero, scale_at_zero, magnitude)
    scale += (ULP_FACTOR * eps) ** 2 * kkt.typical_change / tol

    # An offset in x makes a row's terms large although they cancel. It may add only their rounding error.
    offset_free_tolerances = row_tolerances * residuals.offset_free_fractions + _OFFSET_ULPS * eps
    infeasibility = jnp.max(residuals.relative_violations / jnp.minimum(row_tolerances, offset_free_tolerances))
    if options.max_violation is not None:
        absolute = kkt.violation / options.max_violation
        infeasibility = jnp.maximum(infeasibility, absolute) if options.max_gap is None else absolute
    is_feasible = infeasibility <= 1
    is_infeasible = infeasibility > 1  # neither holds for NaN
    return KKTError(
        total=jnp.maximum(infeasibility, residuals.duality_gap / scale / tol),
        objective_scale=scale,
        is_feasible=is_feasible,
        meets_max_gap=options.max_gap is not None and is_feasible & (kkt.gap <= options.max_gap),
        is_far_from_feasible=is_infeasible & (residuals.infeasibility_distance > eps**-0.5),
        is_infeasible_if_stalled=is_infeasible & (residuals.infeasibility_distance > _STALLED_INFEASIBILITY_DISTANCE),
    )
