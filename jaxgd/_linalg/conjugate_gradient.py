"""The conjugate gradient method for Ax = b, where A is positive semidefinite and known only by its products."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._backend import control_flow
from jaxgd._jaxpr.custom_derivatives import LinearMap
from jaxgd._utils import tree


def make_probe_vector(x: Array) -> Array:
    """Returns a fixed vector like `x` that is unlikely to share any symmetry of a problem."""
    return jnp.sin(jnp.arange(1, x.size + 1, dtype=x.dtype) * 12.9898) + 0.1


class _LinearCGState(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    residual_squared: Array
    best_x: Array  # the residual norm of CG is not monotone
    best_residual_squared: Array


def solve_cg(matvec: LinearMap, b: Array, tol: ArrayLike, max_relative_residual: ArrayLike) -> tuple[Array, Array]:
    """Solves Ax = b for a positive semidefinite A of norm about 1.

    It terminates when ‖b − Ax‖ ≤ min(tol · max(‖b‖, ‖x‖), max_relative_residual · ‖b‖), at a direction whose
    curvature is at rounding level, or at the iteration limit. Returns the iterate of least residual norm, and that
    norm.
    """
    eps = tree.get_eps(b)
    b_norm = tree.norm(b)
    b = tree.normalize(b)

    def take_step(state: _LinearCGState) -> tuple[_LinearCGState, Array]:
        product = matvec(state.direction)
        curvature, direction_squared, x_squared = tree.sum_terms_fused(
            lambda d, Ad, x: (d * Ad, d * d, x * x), state.direction, product, state.x
        )
        has_curvature = curvature > 2 * eps * direction_squared
        alpha = jnp.where(has_curvature, state.residual_squared / curvature, 0)
        x = state.x + alpha * state.direction
        residual = state.residual - alpha * product
        residual_squared = tree.dot(residual, residual)
        beta = jnp.where(state.residual_squared > 0, residual_squared / state.residual_squared, 0)
        direction = residual + beta * state.direction

        tolerance_squared = jnp.minimum(tol**2 * jnp.maximum(x_squared, 1), max_relative_residual**2)
        should_continue = has_curvature & (residual_squared > tolerance_squared)
        is_best = residual_squared < state.best_residual_squared
        next_state = _LinearCGState(
            x=x,
            residual=residual,
            direction=direction,
            residual_squared=residual_squared,
            best_x=jnp.where(is_best, x, state.best_x),
            best_residual_squared=jnp.where(is_best, residual_squared, state.best_residual_squared),
        )
        return next_state, should_continue

    zeros = jnp.zeros_like(b)
    b_squared = tree.dot(b, b)
    initial = _LinearCGState(
        x=zeros, residual=b, direction=b, residual_squared=b_squared, best_x=zeros, best_residual_squared=b_squared
    )
    max_iterations = 100 + 20 * min(b.size, 1000)
    final = control_flow.run_do_while(take_step, initial, max_iterations, chunk_size=4)
    return final.best_x * b_norm, jnp.sqrt(final.best_residual_squared) * b_norm
