"""The proximal map of a sum, argmin step · Σ hᵢ(y) + ‖y − x‖² / 2, by consensus Douglas-Rachford splitting.

With one vector zᵢ for each of the m operators, and a penalty parameter ρ, an iteration is

    yᵢ = prox of hᵢ at zᵢ, with step size step / ρ
    ȳ  = (x + ρ Σ (2yᵢ − zᵢ)) / (1 + ρm)
    zᵢ ← zᵢ + ȳ − yᵢ

It runs with Anderson acceleration, and ρ is adapted between outer iterations.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve
from jax.typing import ArrayLike

from jaxgd._backend import control_flow
from jaxgd._jaxpr.custom_derivatives import LinearMap, differentiate_implicitly
from jaxgd._prox.operator import Operator
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree

_ANDERSON_MEMORY = 12
_MAX_INNER_ITERATIONS = 100  # between updates of ρ
_MAX_OUTER_ITERATIONS = 400
_MAX_STALLED_ITERATIONS = 100  # consecutive outer iterations that do not halve the residual norm
_MAX_LINEAR_ITERATIONS = _MAX_INNER_ITERATIONS * _MAX_OUTER_ITERATIONS // 4
_MAX_RHO = 1e6
_MAX_RHO_INCREASE = 64  # factor, in one update
_MAX_RHO_DECREASE = 8


class _AndersonState(NamedTuple):
    # The last accepted iterate:
    z: Array
    residual: Array
    residual_norm: Array
    aux: Tree

    trial: Array  # the next point to evaluate
    # Ring buffers of differences between iterates, each pair divided by the norm of its residual difference:
    z_differences: Array
    residual_differences: Array
    iterate_count: Array  # since the buffers were last cleared


def _run_anderson(
    compute_residual: Callable[[Array], tuple[Array, Tree]], z: Array, aux: Tree, tol: Array, max_iterations: int
) -> _AndersonState:
    """Runs safeguarded Anderson acceleration on the averaged map z ↦ z + residual(z), until ‖residual‖ ≤ `tol`.

    `compute_residual(z)` returns the residual and a pytree like `aux`, which is kept with the accepted iterate.
    """
    eps = tree.get_eps(z)

    def take_step(state: _AndersonState) -> tuple[_AndersonState, Array]:
        shaped_residual, aux = compute_residual(state.trial.reshape(z.shape))
        residual = shaped_residual.reshape(-1)
        residual_norm = tree.norm(shaped_residual)
        # An unaccelerated step never increases the residual norm. An extrapolation that does is rejected, and the
        # buffers are cleared.
        accepted = (residual_norm <= state.residual_norm) | (state.iterate_count <= 1)
        residual_difference = residual - state.residual
        difference_norm = tree.norm(residual_difference)
        stores_pair = accepted & (state.iterate_count > 0) & (difference_norm > eps**0.5 * residual_norm)
        index = state.iterate_count % _ANDERSON_MEMORY

        def store_or_clear(buffer: Array, difference: Array) -> Array:
            return jnp.where(stores_pair, buffer.at[index].set(difference / difference_norm), 0)

        z_differences = store_or_clear(state.z_differences, state.trial - state.z)
        residual_differences = store_or_clear(state.residual_differences, residual_difference)
        iterate, residual, residual_norm, aux = tree.where(
            accepted,
            (state.trial, residual, residual_norm, aux),
            (state.z, state.residual, state.residual_norm, state.aux),
        )

        # The regularised normal equations of min ‖residual − coefficients @ residual_differences‖.
        gram = residual_differences @ residual_differences.T + 64 * eps * jnp.eye(_ANDERSON_MEMORY, dtype=z.dtype)
        coefficients = cho_solve((jnp.linalg.cholesky(gram), True), residual_differences @ residual)
        next_state = _AndersonState(
            z=iterate,
            residual=residual,
            residual_norm=residual_norm,
            aux=aux,
            trial=iterate + residual - coefficients @ (z_differences + residual_differences),
            z_differences=z_differences,
            residual_differences=residual_differences,
            iterate_count=jnp.where(stores_pair, state.iterate_count + 1, 1),
        )
        return next_state, residual_norm > tol

    flat_z = z.reshape(-1)
    empty_buffer = jnp.zeros((_ANDERSON_MEMORY, z.size), z.dtype)
    initial = _AndersonState(
        z=flat_z,
        residual=0 * flat_z,
        residual_norm=jnp.asarray(jnp.inf, z.dtype),
        aux=aux,
        trial=flat_z,
        z_differences=empty_buffer,
        residual_differences=empty_buffer,
        iterate_count=jnp.array(0),
    )
    final = control_flow.run_do_while(take_step, initial, max_iterations)
    return final._replace(z=final.z.reshape(z.shape))


def _solve_linearized_system(matvec: LinearMap, b: Array) -> Array:
    """Solves matvec(v) = b for the Jacobian of the splitting's residual or its transpose. Returns NaN on failure."""
    b_norm = tree.norm(b)
    eps = tree.get_eps(b)
    final = _run_anderson(
        lambda v: (matvec(v) - b, None),
        jnp.zeros_like(b),
        aux=None,
        tol=eps**0.8 * b_norm,
        max_iterations=_MAX_LINEAR_ITERATIONS,
    )
    return tree.fill_nan_unless(final.residual_norm <= eps**0.45 * b_norm, final.z)


class _DouglasRachfordState(NamedTuple):
    z: Array  # one row for each operator
    rho: Array
    points_norm: Array  # of all the yᵢ together
    reference_residual: Array  # the residual norm when it last halved
    stall_count: Array  # outer iterations since then
    points: Array  # the yᵢ
    converged: Array


def _run_splitting(
    compute_residual: Callable[[Array, Array], tuple[Array, Array]], x: Array, operator_count: int
) -> _DouglasRachfordState:
    """Runs the outer iterations. `compute_residual(z, rho)` returns the rows ȳ − yᵢ and the rows yᵢ."""
    eps = tree.get_eps(x)

    def run_outer_iteration(state: _DouglasRachfordState) -> tuple[_DouglasRachfordState, Array]:
        rho = state.rho
        inner = _run_anderson(
            lambda z: compute_residual(z, rho),
            state.z,
            aux=state.z,
            tol=2 * eps * state.points_norm,
            max_iterations=_MAX_INNER_ITERATIONS,
        )
        points = inner.aux
        scaled_multipliers = inner.z - points
        points_norm = tree.norm(points)
        multipliers_norm = tree.norm(scaled_multipliers)
        rounding_scale = points_norm + tree.norm(x) / rho
        stall_count = jnp.where(inner.residual_norm < state.reference_residual / 2, 0, state.stall_count + 1)
        reference_residual = jnp.where(stall_count == 0, inner.residual_norm, state.reference_residual)
        converged = inner.residual_norm <= 32 * eps * rounding_scale

        # Convergence is fastest when the scaled multipliers have a few times the norm of the points.
        target_rho = rho * jnp.sqrt(multipliers_norm / 4 / (points_norm + eps * multipliers_norm))
        target_rho = jnp.clip(target_rho, 1, _MAX_RHO)
        is_final_rho = converged & (target_rho < 2 * rho)
        keeps_rho = is_final_rho | (multipliers_norm == 0)
        next_rho = jnp.where(keeps_rho, rho, jnp.clip(target_rho, rho / _MAX_RHO_DECREASE, rho * _MAX_RHO_INCREASE))

        exceeds_tolerance = inner.residual_norm > 2 * eps * points_norm
        stall_limit = jnp.where(is_final_rho, 1, _MAX_STALLED_ITERATIONS)
        should_continue = exceeds_tolerance & (stall_count < stall_limit)
        next_state = _DouglasRachfordState(
            z=points + scaled_multipliers * (rho / next_rho),
            rho=next_rho,
            points_norm=points_norm,
            reference_residual=reference_residual,
            stall_count=stall_count,
            points=points,
            converged=converged,
        )
        return next_state, should_continue

    one = jnp.ones((), x.dtype)
    initial = _DouglasRachfordState(
        z=jnp.stack([x] * operator_count),
        rho=one,
        points_norm=0 * one + eps * tree.norm(x),
        reference_residual=one * jnp.inf,
        stall_count=0,
        points=jnp.stack([x] * operator_count),
        converged=False,
    )
    return control_flow.run_do_while(run_outer_iteration, initial, _MAX_OUTER_ITERATIONS)


def compute_prox_of_sum(operators: Sequence[Operator], x: Tree, step: ArrayLike, *, merge_zeros: bool = False) -> Tree:
    """Returns argmin step · Σ hᵢ(y) + ‖y − x‖² / 2, or NaN if the splitting reaches no consensus.

    The result is an output of the first operator's proximal map, so it has that operator's exact zeros and bounds.
    With `merge_zeros`, it has the exact zeros of every operator, which moves it by at most the splitting's residual.
    """
    if tree.is_complex(x):
        raise TypeError("This combination of sets or penalties supports real values only, but x is complex.")
    abstract_x = tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), x)

    def compute_residual(
        z: Array, rho: Array, operators: list[Operator], flat_x: Array, step: Array
    ) -> tuple[Array, Array]:
        def apply_operator(op: Operator, row: Array) -> Array:
            return tree.ravel(op.apply_prox(tree.unravel(row, abstract_x), step / rho))

        points = jnp.stack([apply_operator(op, row) for op, row in zip(operators, z, strict=True)])
        consensus = (flat_x + rho * jnp.sum(2 * points - z, 0)) / (1 + rho * len(z))
        return consensus - points, points

    def find_fixed_point(operators: list[Operator], flat_x: Array, step: Array) -> tuple[Array, Array, Array]:
        final = _run_splitting(lambda z, rho: compute_residual(z, rho, operators, flat_x, step), flat_x, len(operators))
        y = final.points[0]
        if merge_zeros:
            y = jnp.where(jnp.any(final.points == 0, 0), 0, y)
        return tree.fill_nan_unless(final.converged, y), final.z, final.rho

    def evaluate_system(rho: Array, z: Array, *arguments: Tree) -> tuple[Array, Array]:
        residual, points = compute_residual(z, rho, *arguments)
        return residual, points[0]

    flat_x = tree.ravel(x)
    arguments = (list(operators), flat_x, jnp.asarray(step, flat_x.dtype))
    y = differentiate_implicitly(find_fixed_point, evaluate_system, lambda *_: _solve_linearized_system, *arguments)
    return tree.unravel(y, x)
