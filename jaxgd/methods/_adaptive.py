"""Projected gradient descent with the AdaGrad-Norm step size, ηₜ = r/√(Σ‖gᵢ‖²), for noisy gradients.

If the set's diameter D is given, r = D/√2. Otherwise r = max ‖xᵢ − x₁‖, which is DoG (distance over gradients), and
a line search on the first loss gives its initial value.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgd._problem.problem import Point, Problem
from jaxgd._utils import tree, validation
from jaxgd.methods._base import Context, Method, Step
from jaxgd.methods._gradient import take_gradient_step

# The line search tries the distances _MIN_DISTANCE · _DISTANCE_GROWTH^k, for k below _MAX_TRIALS.
_MIN_DISTANCE = 1e-12
_DISTANCE_GROWTH = 2
_MAX_TRIALS = 80
_UNBOUNDED_DISTANCE = _MIN_DISTANCE * _DISTANCE_GROWTH ** (_MAX_TRIALS - 8.0)
_MIN_RELATIVE_DISTANCE_SQUARED = 1e-10  # as a fraction of ‖x‖²


class AdaptiveGDState(NamedTuple):
    gradient_scale: Array  # the norm of the first nonzero gradient, which keeps the squares in range; 0 until then
    gradient_square_sum: Array  # Σ‖gᵢ/gradient_scale‖²
    max_distance_squared: Array


class adaptive_gd(Method):
    """Projected steps of D/√(2Σ‖∇f‖²), which need no bound on the gradient. The regret is at most D√(2Σ‖∇f‖²).

    Args:
        diameter: D, the set's diameter. Without it the bound does not apply, and D/√2 is the largest distance of an
            iterate from the start. A line search on the first loss initialises that distance.

    Raises:
        ValueError: If `diameter` is negative or NaN.

    Examples:
        >>> import jax.numpy as jnp, jaxgd
        >>> result = jaxgd.minimize_online(jnp.multiply, 0.0, jnp.ones(1), method=jaxgd.methods.adaptive_gd(2.0))
        >>> print(f"{result.x:.3f}")
        -1.414

    References:
        Orabona, "A modern introduction to online learning", arXiv:1912.13213, 2025 edition, Theorem 4.14.
        Ivgi, Hinder and Carmon, "DoG is SGD's best friend: a parameter-free dynamic step size schedule", ICML, 2023.
    """

    def __init__(self, diameter: ArrayLike | None = None) -> None:
        self.diameter = float("inf") if diameter is None else validation.check_parameter(diameter, "diameter")
        if not tree.is_traced(self.diameter) and not np.all(np.asarray(self.diameter) >= 0):
            raise ValueError(f"diameter must be at least 0, not {diameter}.")

    def init(self, x: Array) -> AdaptiveGDState:
        zero = jnp.zeros((), x.dtype)
        return AdaptiveGDState(gradient_scale=zero, gradient_square_sum=zero, max_distance_squared=zero)

    def prime(
        self, state: AdaptiveGDState, problem_at: Callable[[Array], Problem], count: ArrayLike, x: Array
    ) -> AdaptiveGDState:
        """Initialises the state from the first nonzero gradient. Until there is one, x does not move."""

        def is_searching(carry: tuple[Array, AdaptiveGDState]) -> Array:
            index, candidate = carry
            return (index < count) & ~(candidate.gradient_scale > 0)

        def evaluate_next_loss(carry: tuple[Array, AdaptiveGDState]) -> tuple[Array, AdaptiveGDState]:
            index, _ = carry
            problem = problem_at(index)
            point = lax.stop_gradient(problem.evaluate(x))
            gradient_norm = tree.norm(point.gradient)
            needs_distance = (self.diameter == jnp.inf) & (gradient_norm > 0)
            candidate = AdaptiveGDState(
                gradient_scale=gradient_norm,
                gradient_square_sum=0 * gradient_norm,
                max_distance_squared=_search_initial_distance_squared(point, problem, needs_distance),
            )
            return index + 1, lax.stop_gradient(candidate)

        _, initialized = lax.while_loop(is_searching, evaluate_next_loss, (jnp.int32(0), lax.stop_gradient(state)))
        return tree.where(state.gradient_scale > 0, state, initialized)

    def step(self, state: AdaptiveGDState, point: Point, context: Context) -> Step:
        if not context.primed:
            state = self.prime(state, lambda _: context.problem, 1, point.x)
        inverse_scale = 1 / jnp.where(state.gradient_scale > 0, state.gradient_scale, 1)

        def compute_squares(gradient: Array, x: Array, origin: Array) -> tuple[Array, Array]:
            return (gradient * inverse_scale) ** 2, (x - origin) ** 2

        gradient_square, distance_squared = tree.sum_terms_fused(
            compute_squares, point.gradient, point.x, context.origin
        )
        square_sum = state.gradient_square_sum + gradient_square
        max_distance_squared = jnp.maximum(state.max_distance_squared, distance_squared)
        state = state._replace(gradient_square_sum=square_sum, max_distance_squared=max_distance_squared)

        has_diameter = self.diameter < jnp.inf
        finite_diameter = jnp.where(has_diameter, self.diameter, 0)
        radius_squared = jnp.where(has_diameter, finite_diameter**2 / 2, max_distance_squared)
        has_gradient = (state.gradient_scale > 0) & (square_sum != 0)
        ratio = jnp.where(has_gradient, radius_squared, 1) / jnp.where(has_gradient, square_sum, 1)
        step_size = inverse_scale * jnp.sqrt(ratio) * has_gradient
        return take_gradient_step(point, step_size, context, state)


def _search_initial_distance_squared(point: Point, problem: Problem, is_needed: Array) -> Array:
    """Returns the square of about half the distance along −∇f at which the directional derivative has halved."""
    x = point.x

    def is_searching(carry: tuple[Array, Array, Array]) -> Array:
        trial_index, _, is_steep = carry
        return is_steep & (trial_index < _MAX_TRIALS)

    def try_next_distance(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        trial_index, distance_squared, _ = carry
        distance = _MIN_DISTANCE * _DISTANCE_GROWTH**trial_index
        displacement = problem.geometry.project(x - distance * tree.normalize(point.gradient)) - x
        trial_gradient = lax.stop_gradient(jax.grad(problem.objective)(x + displacement))
        derivative = tree.dot(trial_gradient, displacement)
        exceeds_rounding = tree.norm(displacement) > 64 * tree.get_eps(x) * tree.norm(x)
        is_steep = ~exceeds_rounding | (derivative <= tree.dot(point.gradient, displacement) / 2)
        distance_squared = jnp.where(is_steep, tree.dot(displacement, displacement), distance_squared)
        return trial_index + 1, lax.stop_gradient(distance_squared), is_steep

    zero = jnp.zeros((), x.dtype)
    _, distance_squared, _ = lax.while_loop(is_searching, try_next_distance, (zero, zero, is_needed))
    # A loss whose directional derivative never halves has no length scale.
    distance_squared = jnp.where(distance_squared > _UNBOUNDED_DISTANCE**2, 1, distance_squared)
    lower_bound = jnp.maximum(_MIN_RELATIVE_DISTANCE_SQUARED * tree.dot(x, x), _MIN_DISTANCE**2)
    return jnp.maximum(distance_squared, lower_bound)
