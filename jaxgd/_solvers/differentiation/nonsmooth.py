"""The derivative of the minimum value at a nonsmooth minimiser, by gradient sampling.

No single gradient vanishes there. The derivative is Σ wᵢ ∂f(xᵢ)/∂θ over points xᵢ on the active smooth pieces, with
convex weights wᵢ for which the mean gradient in x is stationary. Proximal subgradient steps of a small fixed size from
the minimiser supply both: they cross each active nonsmooth surface repeatedly, and since their net displacement is
small, their mean gradient is nearly zero. A least-squares correction of the weights removes the remainder.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgd._backend import control_flow
from jaxgd._jaxpr.custom_derivatives import replace_derivative
from jaxgd._linalg.conjugate_gradient import make_probe_vector, solve_cg
from jaxgd._problem.problem import Problem
from jaxgd._utils import tree

_PROBE_DISTANCE_RATIO = 32  # of the long interval over which the gradient's change is measured to the short one
# The change over the short interval relative to that over the long one is 1/32 if f is smooth, and 1 across a jump.
_JUMP_THRESHOLD = 0.25
_MAX_RELATIVE_STEP = 0.005  # relative to the length scale. A longer step would reach pieces that are not active
_STEP_GROWTH = 8  # from one attempt to the next
_STATIONARITY_TOLERANCE = 1e-3  # for each entry of the mean gradient, relative to that entry's typical magnitude
_WEIGHT_CORRECTIONS = 5
_MAX_WEIGHT_REDUCTION = 10  # in one correction, so that all weights stay positive
_MAX_SAMPLE_ENTRIES = 2**22  # in all sampled points together, which bounds the memory


class GradientSamples(NamedTuple):
    offsets: Array  # of each point from the minimiser
    weights: Array
    step_size: Array
    is_stationary: Array


def _evaluate_gradients_on_line(problem: Problem, x: Array, distances: Array) -> Array:
    """Returns the gradients at the projections of points at `distances` from `x`, along a generic direction."""
    direction = tree.normalize(make_probe_vector(x))
    compute_gradient = jax.grad(problem.objective)
    return lax.map(lambda distance: compute_gradient(problem.geometry.project(x + distance * direction)), distances)


def detect_gradient_jump(problem: Problem, x: Array, length_scale: Array) -> Array:
    """Returns whether the gradient is discontinuous within a solver's accuracy of `x`."""
    eps = tree.get_eps(x)
    short_distance = eps**0.4 / 4 * length_scale
    distances = short_distance * jnp.array([1, -1, _PROBE_DISTANCE_RATIO, -_PROBE_DISTANCE_RATIO], x.dtype)
    gradients = _evaluate_gradients_on_line(problem, x, distances)
    short_change, long_change = jax.vmap(tree.norm)(gradients[::2] - gradients[1::2])
    return short_change > _JUMP_THRESHOLD * long_change + eps**0.75 * tree.norm(gradients[0])


def _take_proximal_step(problem: Problem, x: Array, step_size: Array) -> tuple[Array, Array, Array]:
    """Returns the next point, the objective's gradient at `x`, and the prox term's subgradient at the next point."""
    gradient = jax.grad(problem.objective)(x)
    z = x - step_size * gradient
    next_x = problem.geometry.prox(z, step_size)
    return next_x, gradient, (z - next_x) / step_size


def sample_gradients(problem: Problem, x: Array, length_scale: Array, is_needed: Array) -> GradientSamples:
    """Samples weighted points around `x`, with the shortest step that makes their mean gradient stationary.

    No step is taken unless `is_needed`.
    """
    sample_count = max(16, min(128 + 32 * x.size, 2048, _MAX_SAMPLE_ENTRIES // x.size))
    hann_window = jnp.sin(jnp.pi * (jnp.arange(sample_count, dtype=x.dtype) + 0.5) / sample_count) ** 2
    hann_window /= hann_window.sum()

    def should_retry(carry: tuple[Array, GradientSamples]) -> Array:
        relative_step, samples = carry
        return is_needed & ~samples.is_stationary & (relative_step <= _MAX_RELATIVE_STEP)

    def try_step_size(carry: tuple[Array, GradientSamples]) -> tuple[Array, GradientSamples]:
        relative_step, _ = carry
        distant_gradients = _evaluate_gradients_on_line(problem, x, length_scale * jnp.array([0.1, -0.1], x.dtype))
        typical_gradient = jnp.nanmax(abs(distant_gradients), axis=0)
        step_size = relative_step * length_scale / tree.norm(typical_gradient)

        def take_step(point: Array, _: None) -> tuple[Array, tuple[Array, Array, Array]]:
            next_point, gradient, prox_subgradient = _take_proximal_step(problem, point, step_size)
            return next_point, (point - x, gradient, prox_subgradient)

        _, (offsets, gradients, prox_subgradients) = lax.scan(take_step, x, length=sample_count)
        scales = typical_gradient + hann_window @ (abs(gradients) + abs(prox_subgradients))
        subgradients = (gradients + prox_subgradients) / jnp.where(scales > 0, scales, 1)
        weights = lax.fori_loop(0, _WEIGHT_CORRECTIONS, lambda _, w: _correct_weights(subgradients, w), hann_window)
        has_zero_mean = jnp.max(abs(weights @ subgradients)) <= _STATIONARITY_TOLERANCE
        # If the samples drift away, x is not the minimiser.
        stays_near_x = tree.norm(weights @ offsets) <= 2 * _MAX_RELATIVE_STEP * length_scale
        samples = GradientSamples(
            offsets=offsets, weights=weights, step_size=step_size, is_stationary=has_zero_mean & stays_near_x
        )
        return _STEP_GROWTH * relative_step, samples

    empty_samples = GradientSamples(
        offsets=jnp.zeros((sample_count, x.size), x.dtype),
        weights=hann_window,
        step_size=jnp.ones((), x.dtype),
        is_stationary=jnp.array(False),
    )
    first_relative_step = jnp.asarray(tree.get_eps(x) ** 0.5, x.dtype)
    _, samples = control_flow.while_loop(should_retry, try_step_size, (first_relative_step, empty_samples))
    return tree.where(samples.is_stationary, samples, empty_samples)


def _correct_weights(subgradients: Array, weights: Array) -> Array:
    """Moves `weights` toward the nearest ones for which the rows of `subgradients` have mean zero.

    This is a ridge-regularised least-squares step. The ridge treats any smaller variation of the rows as rounding.
    """
    mean = weights @ subgradients
    sqrt_weights = jnp.sqrt(weights)
    deviations = sqrt_weights[:, None] * (subgradients - mean)
    scale = jnp.maximum(tree.norm(deviations), _STATIONARITY_TOLERANCE)
    deviations = deviations / scale
    mean = mean / scale
    ridge = _STATIONARITY_TOLERANCE**2

    def multiply_gram(v: Array) -> Array:
        return deviations @ (v @ deviations) + ridge * v

    solution, _ = solve_cg(multiply_gram, deviations @ mean, ridge, _STATIONARITY_TOLERANCE)
    weights = jnp.maximum(weights - sqrt_weights * solution, weights / _MAX_WEIGHT_REDUCTION)
    return weights / weights.sum()


def evaluate_sampled_surrogate(
    problem: Problem, constant_problem: Problem, x: Array, samples: GradientSamples
) -> Array:
    """Evaluates a function of `problem` whose derivative at `constant_problem` is that of the minimum value."""
    prox_term = problem.geometry
    step_size = samples.step_size

    @jax.checkpoint
    def evaluate_sample(offset: Array) -> Array:
        point = x + offset
        y, gradient, prox_subgradient = _take_proximal_step(constant_problem, point, step_size)
        y = replace_derivative(y, prox_term.prox(point - step_size * gradient, step_size))
        return problem.objective(point) + prox_term.evaluate_penalty(y) - tree.dot(prox_subgradient, y)

    return samples.weights @ lax.map(evaluate_sample, samples.offsets)
