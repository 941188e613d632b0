"""A warm-started active-set method for the bundle method's dual quadratic program.

    minimise over w ≥ 0:  ‖Σ wᵢaᵢ − target‖²/2 + Σ wᵢcᵢ

Each row aᵢ is a cutting plane. An orthonormal basis of the active rows is updated by Gram-Schmidt when a row enters,
and by a Householder reflection when one leaves. So a pivot costs a few matrix-vector products, and no condition number
is squared.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxgd._backend import control_flow
from jaxgd._utils import tree

# Per solve. Any weights give a valid minorant, and a new subgradient is worth more than an exact optimum.
_MAX_ENTERING_ROWS = 6


class BundleQPState(NamedTuple):
    weights: Array
    is_active: Array  # for each plane, whether it is in the basis. An inactive one with a weight is waiting to enter
    must_leave: Array  # active planes that the next pivot removes
    basis: Array  # orthonormal rows, and at least one zero row
    coefficients: Array  # basis = coefficients @ rows
    is_basis_row_used: Array

    @classmethod
    def create_empty(cls, plane_count: int, column_count: int, dtype: DTypeLike) -> "BundleQPState":
        basis_size = min(plane_count, column_count) + 1
        all_false = jnp.zeros(plane_count, bool)
        return cls(
            weights=jnp.zeros(plane_count, dtype),
            is_active=all_false,
            must_leave=all_false,
            basis=jnp.zeros((basis_size, column_count), dtype),
            coefficients=jnp.zeros((basis_size, plane_count), dtype),
            is_basis_row_used=jnp.zeros(basis_size, bool),
        )

    def remove_planes(self, is_removed: Array) -> "BundleQPState":
        return self._replace(
            weights=jnp.where(is_removed, 0, self.weights), must_leave=self.must_leave | (is_removed & self.is_active)
        )

    def clear_basis(self) -> "BundleQPState":
        """Keeps only the weights. The next solve rebuilds the basis, without the rounding error of past updates."""
        return tree.map(jnp.zeros_like, self)._replace(weights=self.weights)


def _remove_from_basis(state: BundleQPState) -> BundleQPState:
    """Removes one leaving plane: reflects the basis so that only one row involves that plane, and zeroes that row."""
    slot = jnp.argmax(state.must_leave)
    column = tree.normalize(state.coefficients[:, slot])
    pivot_row = jnp.argmax(abs(column))
    keeps_row = jnp.arange(len(column)) != pivot_row
    keeps_plane = jnp.arange(len(state.weights)) != slot
    reflector = column + jnp.where(keeps_row, 0, jnp.sign(column[pivot_row]))
    scaled_reflector = reflector / (1 + abs(column[pivot_row]))

    def reflect(matrix: Array, mask: Array) -> Array:
        return jnp.where(mask, matrix - jnp.outer(scaled_reflector, reflector @ matrix), 0)

    return state._replace(
        is_active=state.is_active & keeps_plane,
        must_leave=state.must_leave & keeps_plane,
        basis=reflect(state.basis, keeps_row[:, None]),
        coefficients=reflect(state.coefficients, keeps_row[:, None] & keeps_plane),
        is_basis_row_used=state.is_basis_row_used & keeps_row,
    )


def _run_ratio_test(weights: Array, direction: Array) -> tuple[Array, Array]:
    """Returns the largest step length up to 1 that keeps the weights nonnegative, and a mask of those that block it."""
    ratios = jnp.where(direction < 0, weights / -direction, jnp.inf)
    step_length = jnp.minimum(jnp.min(ratios), 1)
    return step_length, (ratios == step_length) & (step_length < 1)


def _orthogonalize(row: Array, basis: Array) -> tuple[Array, Array]:
    """Returns the component of `row` orthogonal to the basis, and its coordinates in the basis."""
    coordinates = 0.0
    for _ in range(2):  # one reorthogonalisation is enough for Gram-Schmidt
        projection = basis @ row
        row = row - projection @ basis
        coordinates = coordinates + projection
    return row, coordinates


def solve_bundle_qp(
    state: BundleQPState, rows: Array, target: Array, costs: Array, row_norms: Array, angular_errors: Array
) -> tuple[BundleQPState, Array]:
    """Returns the updated state, and the residual Σ wᵢaᵢ − target, more accurately than the rounded weights give it.

    `costs` is infinite for an empty slot. A row does not enter if an error of `angular_errors` in its direction would
    explain its negative reduced cost.
    """
    eps = tree.get_eps(rows)
    slots = jnp.arange(len(rows))

    def run_pivot(carry: tuple[BundleQPState, Array, Array]) -> tuple[tuple[BundleQPState, Array, Array], Array]:
        state, _, entered_count = carry
        state = lax.while_loop(lambda state: jnp.any(state.must_leave), _remove_from_basis, state)

        # Step to the optimum over the active rows, as far as the weights stay nonnegative.
        residual = state.weights @ rows - target
        correction = state.coefficients @ jnp.where(state.is_active, -(rows @ residual + costs), 0)
        residual += correction @ state.basis
        direction = correction @ state.coefficients
        step_length, is_blocking = _run_ratio_test(state.weights, direction)
        weights = jnp.maximum(state.weights + step_length * direction, 0)

        # Select the entering row: one that is waiting, or else the one with the steepest descent.
        negative_gradient = -(rows @ residual + costs)
        is_waiting = ~state.is_active & (weights > 0)
        residual_norm = tree.norm(residual)
        scores = jnp.where(state.is_active, 0, negative_gradient / row_norms - angular_errors * residual_norm)
        scores = jnp.where(is_waiting, jnp.inf, scores)
        slot = jnp.argmax(scores)
        is_within_limit = (entered_count < _MAX_ENTERING_ROWS) | is_waiting[slot]
        should_enter = (scores[slot] > 8 * eps * residual_norm) & (step_length == 1) & is_within_limit

        # Increase its weight, with the active weights adjusted so that they stay optimal.
        new_row, coordinates = _orthogonalize(rows[slot], state.basis)
        new_coefficients = (slots == slot) - coordinates @ state.coefficients
        new_norm = jnp.maximum(tree.norm(new_row), eps * row_norms[slot])
        is_independent = (new_norm > 8 * eps * row_norms[slot]) & (jnp.sum(~state.is_basis_row_used) > 1)
        direction = jnp.where(should_enter, negative_gradient[slot] / new_norm / new_norm * new_coefficients, 0)
        step_length, blocks_entry = _run_ratio_test(weights, direction)
        is_blocking |= blocks_entry
        enters = should_enter & is_independent & (step_length == 1)
        is_rejected = should_enter & ~is_independent & (step_length == 1) & (slots == slot)
        weights = jnp.maximum(weights + jnp.where(is_independent | (step_length < 1), step_length, 0) * direction, 0)

        free_row = jnp.argmin(state.is_basis_row_used)

        def insert_row(matrix: Array, row: Array) -> Array:
            return lax.dynamic_update_index_in_dim(matrix, jnp.where(enters, row / new_norm, 0), free_row, 0)

        state = BundleQPState(
            weights=jnp.where(is_blocking | is_rejected, 0, weights),
            is_active=state.is_active | (enters & (slots == slot)),
            must_leave=state.is_active & is_blocking,
            basis=insert_row(state.basis, new_row),
            coefficients=insert_row(state.coefficients, new_coefficients),
            is_basis_row_used=state.is_basis_row_used | (enters & (jnp.arange(len(state.basis)) == free_row)),
        )
        entered_count = entered_count + (should_enter & ~is_waiting[slot])
        return (state, residual, entered_count), enters | jnp.any(is_blocking | is_waiting)

    max_pivots = 2 * len(rows) + 20
    state, residual, _ = control_flow.run_do_while(run_pivot, (state, target, jnp.array(0)), max_pivots)
    return state, residual
