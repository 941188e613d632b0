"""The evidence on which the dense solver ends. All tests are entry by entry, so none depends on units.

With r = Px + q + Cᵀy, and u the eps of the user's dtype, a point is optimal if

    primal  each constraint is violated by at most max(1e-12, 2u)·(|C||x| + |h|), and holds with equality to that
            tolerance if its multiplier is not 0
    dual    |r| ≤ 1e-9·(|P||x| + |q| + |C|ᵀ|y|)
    gap     |x|·|r| + |y|·(the primal residuals beyond 2u times their terms) ≤ 1e-7·(|q|·|x| + xᵀPx)

The first two bound its componentwise backward error: it solves a program with nearby data. The third rejects a point
whose x or y is so large that it meets them by cancellation. If P is convex only after a shift of its diagonal, the last
two tolerances grow to that shift.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgd._results.result import Status
from jaxgd._solvers.interior_point.program import EPS, SIGNS, QuadraticProgram, Scales, reduce_together, sum_sides
from jaxgd._solvers.status import select_first

# What a regularised Cholesky factorisation attains on degenerate programs.
_PRIMAL_TOLERANCE = 1e-12
_DUAL_TOLERANCE = 1e-9
_GAP_TOLERANCE = 1e-7
_CERTIFICATE_TOLERANCE = 1e-9
_DATA_ULPS = 2  # rounding can make dependent rows inconsistent by this many eps of their terms
_SOLVE_ERROR = 5 * EPS  # the error in each entry of a computed vector, relative to its largest entry


class ProgramTolerances(NamedTuple):
    data: float  # the relative rounding error of the user's data
    primal: float
    dual: Array
    gap: Array
    certificate: float

    @classmethod
    def from_precision(cls, data_eps: float, convexity_error: Array) -> "ProgramTolerances":
        data = _DATA_ULPS * data_eps
        return cls(
            data=data,
            primal=max(_PRIMAL_TOLERANCE, data),
            dual=jnp.maximum(_DUAL_TOLERANCE, convexity_error),
            gap=jnp.maximum(_GAP_TOLERANCE, 10 * convexity_error),
            certificate=max(_CERTIFICATE_TOLERANCE, 2 * data),
        )


class OptimalityTest(NamedTuple):
    is_optimal: Array
    is_violated: Array  # for each constraint
    primal_terms: Array  # |C||x| + |h|


def _compute_norms(program: QuadraticProgram, scales: Scales, x: Array, y: Array) -> list[Array]:
    """Returns the largest entry of x, and that of the rows' y, in the equilibrated units."""
    return reduce_together(maxima=[abs(x) / scales.variables, abs(y) * scales.constraints * program.is_row])


def check_optimality(
    program: QuadraticProgram,
    scales: Scales,
    tolerances: ProgramTolerances,
    x: Array,
    multipliers: Array,
    slacks: Array,
) -> OptimalityTest:
    """`slacks` are those of the constraints with nonzero `multipliers`: 0, unless the program is smoothed."""
    magnitudes = program.magnitudes
    y = sum_sides(multipliers)
    # Where all the terms of a sum should be 0, they are the rounding error of the largest entries.
    x_norm, y_norm = _compute_norms(program, scales, x, y)
    x_error = _SOLVE_ERROR * (x_norm + EPS * scales.distance) * scales.variables
    y_error = _SOLVE_ERROR * (y_norm + EPS * scales.gradient) / scales.constraints
    x_sizes = abs(x) + x_error / tolerances.primal
    y_sizes = abs(y) + y_error / tolerances.dual
    value_terms = magnitudes.matrix @ x_sizes
    primal_terms = value_terms + magnitudes.limits
    dual_terms = magnitudes.hessian @ x_sizes + y_sizes @ magnitudes.matrix + abs(program.cost)

    violations = program.compute_violations(x)
    is_violated = violations > tolerances.primal * primal_terms
    primal_residuals = jnp.where(program.is_equality | (multipliers != 0), abs(violations + slacks), 0)
    curvature_term = program.hessian @ x
    dual_residuals = abs((curvature_term + y @ program.matrix) + program.cost)  # q last, so that it is not absorbed
    excess_residuals = jnp.maximum(primal_residuals - tolerances.data * primal_terms, 0)

    primal_failures, dual_failures, primal_gap, dual_gap, cost_terms, curvature = reduce_together(
        sums=[
            is_violated | ~(primal_residuals <= tolerances.primal * primal_terms),
            ~(dual_residuals <= tolerances.dual * dual_terms),
            abs(multipliers) * (excess_residuals + EPS * value_terms) * program.is_row,
            abs(x) * dual_residuals,
            abs(x * program.cost),
            x * curvature_term,
        ]
    )
    has_small_gap = primal_gap + dual_gap <= tolerances.gap * (cost_terms + abs(curvature) + scales.min_objective)
    is_optimal = (primal_failures + dual_failures == 0) & has_small_gap
    return OptimalityTest(is_optimal=is_optimal, is_violated=is_violated, primal_terms=primal_terms)


def find_certificate(
    program: QuadraticProgram, scales: Scales, tolerance: float, x_step: Array, multiplier_step: Array, typical_x: Array
) -> Array:
    """Returns INFEASIBLE or UNBOUNDED if a step, without its negligible entries, is a certificate, or else RUNNING."""
    y = sum_sides(jnp.where(program.is_row & (program.is_equality | (multiplier_step > 0)), multiplier_step, 0))
    x_norm, y_norm = _compute_norms(program, scales, x_step, y)
    y = jnp.where(abs(y) * scales.constraints > tolerance * y_norm, y, 0)
    direction = jnp.where(abs(x_step) / scales.variables > tolerance * x_norm, x_step, 0)
    return select_first(
        (_is_farkas_certificate(program, tolerance, y, typical_x), Status.INFEASIBLE),
        (_is_descent_ray(program, tolerance, direction), Status.UNBOUNDED),
    )


def _is_farkas_certificate(program: QuadraticProgram, tolerance: float, y: Array, typical_x: Array) -> Array:
    """Tests whether the rows, weighted by y, add up to an inequality that no x within its bounds meets.

    A variable counts as absent from the sum if its coefficients cancel to `tolerance`.
    """
    coefficients = y @ program.matrix
    coefficient_terms = abs(y) @ program.magnitudes.matrix
    coefficients = jnp.where(abs(coefficients) <= tolerance * coefficient_terms, 0, coefficients)

    # The bounds take the weights that make each coefficient 0. Then 0 ≤ Σ weights·h, if there is a feasible point.
    weights = SIGNS * jnp.append(-coefficients, y[program.size :])
    terms = jnp.where(weights > 0, weights * program.limits, 0)
    total, limit_terms, x_terms = reduce_together(sums=[terms, abs(terms), coefficient_terms * typical_x])
    return total < -2 * tolerance * (limit_terms + x_terms)


def _is_descent_ray(program: QuadraticProgram, tolerance: float, direction: Array) -> Array:
    """Tests whether `direction` d has Pd = 0, q·d < 0, and increases no constraint, all to `tolerance`."""
    magnitudes = program.magnitudes
    increases = jnp.where(program.limits < jnp.inf, SIGNS * (program.matrix @ direction), 0)
    derivative, curved_count, increasing_count = reduce_together(
        sums=[
            program.cost * direction + tolerance * abs(program.cost * direction),
            abs(program.hessian @ direction) > tolerance * (magnitudes.hessian @ abs(direction)),
            increases > tolerance * (magnitudes.matrix @ abs(direction)),
        ]
    )
    return (derivative < 0) & (curved_count + increasing_count == 0)
