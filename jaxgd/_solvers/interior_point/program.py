"""A dense quadratic program in float64, its scales, and its Newton systems.

    minimise xᵀPx / 2 + q·x  subject to  σ·Cx ≤ h,  with C = (I; A)

An array over the constraints has shape (2, variables + rows): the lower bounds, for which σ = −1, and then the upper
ones, for which σ = 1. An equality is an upper bound whose multiplier has either sign.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd._backend import control_flow
from jaxgd._backend.scalar_packing import materialize_scalars

EPS = float(np.finfo(np.float64).eps)
SIGNS = np.array([[-1], [1]], np.int8)

_EQUILIBRATION_PASSES = 5  # 20 passes solved no more of the published programs
_TINY_PIVOT = 1e-290  # keeps a zero row of P from failing the convexity test


class Magnitudes(NamedTuple):
    """Absolute values, whose products are the sizes of the terms in the program's products."""

    hessian: Array
    matrix: Array
    limits: Array  # 0 where there is no constraint


class QuadraticProgram(NamedTuple):
    hessian: Array  # P
    cost: Array  # q
    matrix: Array  # C
    rows: Array  # A
    limits: Array  # h, which is infinite where there is no constraint
    has_equal_bounds: Array  # for each entry and row
    magnitudes: Magnitudes

    @classmethod
    def from_bounds(
        cls, hessian: Array, cost: Array, matrix: Array, offsets: Array, lower: Array, upper: Array
    ) -> Self:
        """The constraints are lower ≤ Cx + offsets ≤ upper."""
        # Under vmap a reshape moves the batch axis first. Elsewhere, each step would transpose the matrices.
        hessian, matrix = (array.ravel().reshape(array.shape) for array in (hessian, matrix))
        limits = SIGNS * (jnp.stack([lower, upper]) - offsets)
        magnitudes = Magnitudes(abs(hessian), abs(matrix), jnp.where(limits < jnp.inf, abs(limits), 0))
        # The barrier keeps XLA from computing the derived matrices again in each step.
        return lax.optimization_barrier(
            cls(hessian, cost, matrix, matrix[len(cost) :], limits, lower == upper, magnitudes)
        )

    @property
    def size(self) -> int:
        return len(self.hessian)

    @property
    def is_row(self) -> np.ndarray:
        """For each constraint, whether it is on a row of A, and not on an entry of x."""
        return np.arange(len(self.matrix)) >= self.size

    @property
    def is_equality(self) -> Array:
        return self.has_equal_bounds & (SIGNS > 0)

    @property
    def is_inequality(self) -> Array:
        return (self.limits < jnp.inf) & ~self.has_equal_bounds

    @property
    def is_constraint(self) -> Array:
        return self.is_inequality | self.is_equality

    def compute_violations(self, x: Array) -> Array:
        """Returns σ·Cx − h, or 0 where there is no constraint."""
        return jnp.where(self.is_constraint, SIGNS * (self.matrix @ x) - self.limits, 0)


def sum_sides(multipliers: Array) -> Array:
    """Returns y = Σσz: one multiplier for each entry and row."""
    return multipliers[1] - multipliers[0]


def replace_zero(values: Array, default: Array | float = 1.0) -> Array:
    return jnp.where(values > 0, values, default)


def reduce_together(*, sums: Sequence[Array] = (), maxima: Sequence[Array] = ()) -> list[Array]:
    """Returns the sum of each of `sums`, and then the maximum of 0 and each of `maxima`.

    XLA compiles one kernel for all of them, where it would compile three for each.
    """
    operands = [jnp.ravel(array).astype(jnp.float64) for array in (*sums, *maxima)]
    length = max(operand.size for operand in operands)
    padded = [jnp.pad(operand, (0, length - operand.size)) for operand in operands]
    operations = [lax.add] * len(sums) + [lax.max] * len(maxima)

    def combine(totals: list[Array], values: list[Array]) -> list[Array]:
        return [operation(*pair) for operation, *pair in zip(operations, totals, values, strict=True)]

    return lax.reduce(padded, [np.float64(0)] * len(padded), combine, (0,))


class Scales(NamedTuple):
    """The units in which the program is equilibrated. Newton's method is invariant, so the data is left unscaled."""

    variables: Array  # d
    constraints: Array  # |C|d
    distance: Array  # from the start to a solution, in units of d: an estimate
    gradient: Array  # a typical entry of d∘∇f
    curvature: Array  # a typical row sum of d|P|d
    min_objective: Array  # the least change of the objective that one variable can cause over `distance`


def _equilibrate_variables(magnitudes: Magnitudes, gradient: Array) -> Array:
    """Returns the column scales of the Sinkhorn-Knopp iteration on the rows of A, the gradient and √diag(P)."""
    size = gradient.size
    rows = jnp.vstack([magnitudes.matrix[size:], abs(gradient), jnp.sqrt(jnp.diagonal(magnitudes.hessian))])
    row_weights = np.append(np.ones(len(rows) - 1), size)  # the last row stands for all those of P
    row_weights *= size / row_weights.sum()

    def rescale(_: Array, variables: Array) -> Array:
        column_sums = (row_weights / replace_zero(rows @ variables)) @ rows
        return jnp.where(column_sums > 0, 1 / column_sums, variables)

    return lax.fori_loop(0, _EQUILIBRATION_PASSES, rescale, jnp.ones(size))


def estimate_scales(program: QuadraticProgram, gradient: Array, violations: Array) -> Scales:
    """`gradient` and `violations` are those of the start. Typical values are geometric means of the nonzero ones."""
    magnitudes = program.magnitudes
    variables = _equilibrate_variables(magnitudes, gradient)
    constraints = replace_zero(magnitudes.matrix @ variables)
    curvatures = variables * (magnitudes.hessian @ variables)
    gradients = variables * abs(gradient)
    distances = abs(violations) / constraints
    is_violated = program.is_equality | (violations > 0)
    curvature_sum, gradient_logs, gradient_count, distance_logs, distance_count, max_violation = reduce_together(
        sums=[
            curvatures,
            jnp.log(replace_zero(gradients)),
            gradients > 0,
            jnp.log(replace_zero(distances)),
            distances > 0,
        ],
        maxima=[jnp.where(is_violated, distances, 0)],
    )
    curvature = curvature_sum / program.size
    typical_gradient = jnp.where(gradient_count > 0, jnp.exp(gradient_logs / gradient_count), 0)
    descent_distance = jnp.fmin(typical_gradient / curvature, jnp.exp(distance_logs / distance_count))
    distance = replace_zero(jnp.maximum(max_violation, jnp.where(descent_distance < jnp.inf, descent_distance, 0)))
    distance, typical_gradient, curvature = materialize_scalars(
        (distance, replace_zero(jnp.maximum(typical_gradient, curvature * distance)), curvature)
    )
    changes = gradients + distance * curvatures
    return Scales(
        variables=variables,
        constraints=constraints,
        distance=distance,
        gradient=typical_gradient,
        curvature=curvature,
        min_objective=distance * jnp.min(replace_zero(changes, jnp.inf)),
    )


def _factorize(matrix: Array, relative_shift: Array | float, shift: Array | float) -> Array:
    """Returns the upper Cholesky factor after a shift of the diagonal, or NaN unless that is positive definite."""
    is_diagonal = np.arange(len(matrix))[:, None] == jnp.arange(len(matrix))
    shifted = jnp.where(is_diagonal, matrix * (1 + relative_shift) + shift, matrix)
    # LAPACK stores matrices by columns, so the transposes save two copies.
    return lax.linalg.cholesky(shifted.T, symmetrize_input=False).T


def find_convexifying_shift(hessian: Array, shifts: list[float]) -> Array:
    """Returns the first of `shifts` for which P + shift·diag(P) is positive definite, or NaN if there is none."""
    candidates = jnp.array([*shifts, np.nan])

    def try_shift(index: Array) -> tuple[Array, Array]:
        has_failed = jnp.isnan(_factorize(hessian, candidates[index], _TINY_PIVOT)[-1, -1])
        return index + has_failed, has_failed

    return candidates[control_flow.run_do_while(try_shift, jnp.int32(0), len(shifts), pack_scalars=True)]


class NewtonSystem(NamedTuple):
    """The equations (P + R)Δx + CᵀΣσΔz = −dual residual and σ·CΔx − Δz / weights = −residuals, with R diagonal."""

    factor: Array  # of P + R + Cᵀ diag(Σ weights) C
    weights: Array

    @classmethod
    def factorize(cls, program: QuadraticProgram, weights: Array, shift: Array, pivot_shift: Array | float) -> Self:
        """R is `shift`, plus the fraction `pivot_shift` of the diagonal of P and of the rows' terms."""
        rows = program.rows
        entry_weights, row_weights = jnp.split(weights[0] + weights[1], [program.size])
        matrix = program.hessian + jnp.einsum("ki,kj->ij", rows, row_weights[:, None] * rows)
        return cls(factor=_factorize(matrix, pivot_shift, shift + entry_weights), weights=weights)

    @property
    def has_failed(self) -> Array:
        return jnp.isnan(self.factor[-1, -1])

    def solve(self, matrix: Array, gradient: Array, multipliers: Array, residuals: Array) -> tuple[Array, Array]:
        """Returns Δx and Δz for the dual residual `gradient` + CᵀΣσ`multipliers`, where C is `matrix`."""
        step = -gradient - sum_sides(multipliers + self.weights * residuals) @ matrix
        for transposed in (False, True):
            step = lax.linalg.triangular_solve(self.factor.T, step, left_side=True, lower=True, transpose_a=transposed)
        return step, self.weights * (SIGNS * (matrix @ step) + residuals)
