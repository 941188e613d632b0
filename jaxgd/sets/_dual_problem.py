"""The dual of the projection onto a simple set C with linear constraints.

    minimise ½‖y − x‖²  subject to  y in C,  lower ≤ A y ≤ upper

The solution is y = P(z) with z = x − Aᵀλ, where P projects onto C. The multipliers λ maximise a concave dual
function, whose gradient is the constraint residual and whose Hessian is −A J Aᵀ, with J the Jacobian of P at z. A
multiplier is positive on a row at its upper limit, and negative on a row at its lower limit.
"""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jaxgd.sets._dual_step import DualHessian

# The working set has room for _ROWS_PER_VARIABLE · variable_count + _EXTRA_ROWS rows.
_ROWS_PER_VARIABLE = 2
_EXTRA_ROWS = 8


class ProjectionProblem(Protocol):
    """A pytree that describes C and lower ≤ A y ≤ upper. The rows of A have norms near 1."""

    lower: Array
    upper: Array

    def project(self, z: Array) -> Array:
        """Projects `z` onto C."""

    def multiply(self, y: Array) -> Array:
        """Returns A y."""

    def multiply_transposed(self, multipliers: Array) -> Array:
        """Returns Aᵀλ."""

    def shift_point(self, x: Array, high: Array, low: Array) -> Array:
        """Returns x − Aᵀ(high + low), computed in twice the precision, or any point with the same projection."""

    def get_dependency_mask(self, z: Array, y: Array) -> Array:
        """Marks the entries of `z` on which its projection `y` may depend."""

    def compute_row_scales(self, y: Array) -> Array:
        """Returns the magnitude of the terms of each entry of A y, which determines its rounding error."""

    def compute_hessian(self, z: Array, y: Array, row_indices: Array | None) -> DualHessian:
        """Returns A J Aᵀ at `z`, for the given rows, or for all if `row_indices` is None."""


class DualIterate(NamedTuple):
    multipliers: Array
    multiplier_error: Array  # the rounding error of `multipliers`
    z: Array  # x − Aᵀλ, updated by increments, so that its rounding error acts as a small perturbation of x
    y: Array  # P(z)
    row_values: Array  # A y
    path_length: Array  # the sum of the absolute increments of each entry of z


def select_working_rows(multipliers: Array, violation: Array, variable_count: int) -> Array | None:
    """Returns the indices of the active and most violated rows, or None if the working set has room for all.

    With far more rows than variables, few can be active, and this keeps the Hessian small.
    """
    capacity = _ROWS_PER_VARIABLE * variable_count + _EXTRA_ROWS
    if len(multipliers) <= capacity:
        return None
    return jnp.argsort(jnp.where(multipliers != 0, -jnp.inf, -violation))[:capacity]


def compute_row_residuals(problem: ProjectionProblem, iterate: DualIterate) -> Array:
    """Returns the distance of each row value from its interval, or from the limit that a nonzero multiplier selects."""
    lower = jnp.where(iterate.multipliers > 0, problem.upper, problem.lower)
    upper = jnp.where(iterate.multipliers < 0, problem.lower, problem.upper)
    return abs(iterate.row_values - jnp.clip(iterate.row_values, lower, upper))


def compute_normal_magnitudes(iterate: DualIterate) -> Array:
    """Returns |z − y| for each entry, or 0 where z is not finite."""
    return jnp.where(jnp.isfinite(iterate.z), abs(iterate.z - iterate.y), 0)


def mask_by_dependency(problem: ProjectionProblem, iterate: DualIterate, values: Array) -> Array:
    """Sets `values` to 0 at the entries of z on which y does not depend."""
    return jnp.where(problem.get_dependency_mask(iterate.z, iterate.y), values, 0)


def compute_max_norms(*arrays: Array) -> Array:
    """Returns the ℓ∞ norms of arrays of one shape, by a single reduction."""
    return jnp.max(abs(jnp.stack([array.ravel() for array in arrays])), 1)
