"""Lagrange multipliers for general constraints c(x) ∈ S, where a batch gives only a noisy estimate of c(x).

The optimizer receives the gradient of loss + λ·c. A proportional-integral (PI) controller sets λ from the error e,
the signed distance from c(x) to its active bound:

    λ = I + Kp·e,    I ← I + Ki·e,

each restricted to the signs that S allows. The integral term I converges to the multiplier, and the proportional term
damps the oscillation of x and λ. Both gains are ratios of measured magnitudes, so there is no learning rate to set,
and neither depends on the units of the loss, of c or of x.

Under noise of standard deviation σ, the relative gain Ki / λ falls as 1 / (σ√steps), which is too slow for a
mean error ē that is persistent but below σ. If ē is statistically significant, Ki / λ is therefore at least
proportional to |ē| / σ², as a Kelly bet is.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

from jaxgd._backend.precision import with_library_config
from jaxgd._utils import tree
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree
from jaxgd.sets._base import FunctionalConstraint, Set, flatten_functional_constraints

_AVERAGING_STEPS = 100  # the shortest window of the running means in `Sizes`
# The mean of c(x), and under noise its other statistics, cover about the last 1/8 of the steps. In a window with few
# nonzero outputs, the gains would be correlated with the errors, which would bias the point where I comes to rest.
_OUTPUT_MEAN_DECAY = 8
# The factor of |ē| / σ². A smaller one is too slow if 1% of the batches carry the map, and a larger one adds noise.
_KELLY_FRACTION = 0.06
# ē is significant above this times mean|e| / √steps, which is 3.5 standard errors if the noise is Gaussian.
_SIGNIFICANCE_FACTOR = 9.0
# For a typical error, ‖Jᵀ·Kp·e‖ is this times the loss's gradient norm. Above 1, it dominates the loss immediately.
_PROPORTIONAL_GAIN = 2.0
# The integral time Kp / Ki is at least this many steps, which an optimizer with momentum needs to respond.
_MIN_INTEGRAL_TIME = 25.0
# The most steps added to it, as the run grows, if noise or a set masks the response. Fewer let the noise into x.
_MAX_EXTRA_INTEGRAL_TIME = 150.0
# The proportional term takes at least this many steps to remove an error. With fewer, momentum overshoots.
_MIN_SETTLING_STEPS = 8.0
# The gain correction grows if, at the current rate of change, the error would take more than this many steps to vanish.
_SLOW_RESPONSE_STEPS = 200
# A multiplier grows geometrically up to this times its reference scale, and linearly beyond.
_MAX_MULTIPLIER_RATIO = 1e3
_MAX_GAIN_CORRECTION = _MAX_MULTIPLIER_RATIO**2
# Up to this many outputs, the exact Jacobian costs no more than the random probe that estimates its row norms.
_MAX_EXACT_OUTPUTS = 4
_MIN_PROBE_COUNT = 8  # steps before those estimates are used: a single probe can be 100 times too small


class Sizes(NamedTuple):
    """Running means of magnitudes. The field names are keys in users' optax checkpoints.

    Attributes:
        error: For each output, its distance from its active bound.
        noise: For each output, the size of its change between consecutive steps.
        slope: For each output, the norm of its gradient.
        pull: The norm of the loss's gradient.
        direction: The norm of the gradient that the optimizer received.
        stride: The norm of the step that the optimizer returned.
    """

    error: Array
    noise: Array
    slope: Array
    pull: Array
    direction: Array
    stride: Array


class Controller(NamedTuple):
    """The PI controller's statistics, for the outputs of all maps as one vector. The field names are checkpoint keys.

    Attributes:
        count: The number of completed steps.
        last: The outputs at the previous step.
        mean: The recent mean of the outputs.
        boldness: The gain correction: the factor by which each output has responded less than its gradient predicts,
            as it does when a set restricts x.
        sizes: The running means from which the gains are computed.
    """

    count: Array
    last: Array
    mean: Array
    boldness: Array
    sizes: Sizes


class MultiplierState(NamedTuple):
    multipliers: Tree  # the integral term, with the structure of `subject_to`
    violations: Tree  # the distance from `controller.mean` to the sets, with the same structure
    controller: Controller


def parse_convex_constraints(subject_to: Tree) -> tuple[dict[str, FunctionalConstraint], PyTreeDef]:
    """Returns the general constraints by name, and the structure of `subject_to`. Raises if a set is not convex."""
    by_name, structure = flatten_functional_constraints(subject_to)
    for name, constraint in by_name.items():
        if not constraint.operator.convex:
            raise ValueError(f"{name} is {constraint!r}, but a Lagrange multiplier needs a convex set.")
    return by_name, structure


class TargetSets(Node):
    """The set S of each general constraint. `outputs` has, for each map, its output or the shapes of its output."""

    static = ("structure",)

    def __init__(self, sets: list[Set], outputs: list[Tree], structure: PyTreeDef) -> None:
        if tree.is_complex(outputs):
            raise TypeError("The maps of subject_to must be real. Return the real and imaginary parts.")
        if not tree.size(outputs):
            raise ValueError("The maps of subject_to have no outputs.")
        self.sets = [target.convert_closures(output) for target, output in zip(sets, outputs, strict=True)]
        self.structure = structure

    def create_initial_state(self, outputs: list[Tree], dtype: DTypeLike) -> MultiplierState:
        output_count = tree.size(outputs)

        def make_zero_tree() -> Tree:
            return self.structure.unflatten(tree.map(lambda leaf: jnp.zeros(leaf.shape, dtype), outputs))

        sizes = Sizes(
            error=jnp.zeros(output_count, dtype),
            noise=jnp.zeros(output_count, dtype),
            slope=jnp.zeros(output_count, dtype),
            pull=jnp.zeros((), dtype),
            direction=jnp.zeros((), dtype),
            stride=jnp.zeros((), dtype),
        )
        return MultiplierState(
            multipliers=make_zero_tree(),
            violations=make_zero_tree(),
            controller=Controller(
                count=jnp.zeros((), jnp.int32),
                last=jnp.zeros(output_count, dtype),
                mean=jnp.zeros(output_count, dtype),
                boldness=jnp.zeros(output_count, dtype) + 1,
                sizes=sizes,
            ),
        )

    @with_library_config
    def project(self, vector: Array, state: MultiplierState) -> Array:
        """Projects a vector of all outputs onto the product of the sets. `state` supplies the shapes."""
        return self._map_blocks(lambda target, block: target.apply_prox(block), vector, state)

    def broadcast_block_max(self, vector: Array, state: MultiplierState) -> Array:
        """Replaces the entries that a set couples by their maximum, because coupled outputs need a common gain."""

        def broadcast_max(target: Set, block: Tree) -> Tree:
            if target.is_entrywise or not tree.size(block):
                return block
            return tree.map(lambda leaf: jnp.full_like(leaf, tree.find_max(block)), block)

        return self._map_blocks(broadcast_max, vector, state)

    def _map_blocks(self, function: Callable[[Set, Tree], Tree], vector: Array, state: MultiplierState) -> Array:
        blocks = self.structure.flatten_up_to(tree.unravel(vector, state.multipliers))
        sets = tree.cast_floats(self.sets, vector.dtype)
        return tree.ravel([function(target, block) for target, block in zip(sets, blocks, strict=True)])


def update_multipliers(
    targets: TargetSets, state: MultiplierState, maps: Callable[[Tree], list[Tree]], x: Tree, gradient: Tree
) -> tuple[Tree, MultiplierState]:
    """Runs one step of the PI controller. Returns Jᵀλ, to be added to the loss's `gradient`, and the new state.

    J is the Jacobian of `maps` at `x`. The caller must call `record_step` after the optimizer's step.
    """
    dtype = state.controller.last.dtype
    output, pullback = jax.vjp(lambda x: tree.ravel(tree.cast_floats(maps(x), dtype)), x)
    uses_exact_jacobian = output.size <= _MAX_EXACT_OUTPUTS
    if uses_exact_jacobian:
        basis = jnp.eye(output.size, dtype=dtype) + jnp.zeros_like(output)
        jacobian_rows = [tree.cast_to_working_dtype(pullback(cotangent)[0]) for cotangent in basis]
        row_norms = jnp.stack([tree.norm(row) for row in jacobian_rows])
    else:
        # J·probe by reverse over reverse mode, because a map with a `custom_vjp` has no forward mode.
        _, pushforward = jax.vjp(pullback, output)
        row_norms = abs(pushforward((_sample_probe(x, state.controller.count),))[0])

    row_norms = row_norms.astype(dtype)
    loss_gradient_norm = tree.norm(tree.cast_to_working_dtype(gradient))
    multipliers, state = _run_controller(targets, state, output, row_norms, loss_gradient_norm)
    if uses_exact_jacobian:
        return tree.map(lambda *rows: sum(map(jnp.multiply, multipliers, rows)), *jacobian_rows), state
    return pullback(multipliers)[0], state


def record_step(state: MultiplierState, direction_norm: Array, step_norm: Array) -> MultiplierState:
    """Records that the optimizer turned a gradient of norm `direction_norm` into a step of norm `step_norm`."""
    controller = state.controller
    sizes = controller.sizes
    mean_direction_norm, mean_step_norm = _update_running_means(
        (sizes.direction, sizes.stride), (direction_norm, step_norm), controller.count
    )
    sizes = sizes._replace(direction=mean_direction_norm, stride=mean_step_norm)
    return state._replace(controller=controller._replace(count=controller.count + 1, sizes=sizes))


def estimate_standard_error(controller: Controller) -> Array:
    """Returns the standard error of `controller.mean`. The variance of a change between steps is twice an output's."""
    step_count = jnp.maximum(controller.count, 1).astype(controller.mean.dtype)
    return controller.sizes.noise * jnp.sqrt(_OUTPUT_MEAN_DECAY / (4 * step_count))


def _sample_probe(x: Tree, step_index: Array) -> Tree:
    """Returns a random direction, along which a function's directional derivative is about its gradient norm."""

    def sample_leaf(key: Array, leaf: Array) -> Array:
        return jnp.zeros_like(leaf) + jax.random.uniform(key, leaf.shape, minval=-2, maxval=2).astype(leaf.dtype)

    leaves, structure = jax.tree.flatten(x)
    keys = jax.random.split(jax.random.fold_in(jax.random.key(0), step_index), len(leaves))
    return structure.unflatten(map(sample_leaf, keys, leaves))


def _update_running_means(means: Tree, values: Tree, count: Array) -> Tree:
    """Updates means of `count` values: arithmetic up to _AVERAGING_STEPS values, and exponential after that."""

    def update_mean(mean: Array, value: Array) -> Array:
        return mean + (value.astype(mean.dtype) - mean) / jnp.minimum(count + 1, _AVERAGING_STEPS)

    return lax.stop_gradient(tree.map(update_mean, means, values))


def _update_noise(sizes: Sizes, change: Array, step_count: Array) -> tuple[Array, Array]:
    """Returns the new `sizes.noise`, and the weight of a new value in each output's other statistics.

    Where the errors are mostly noise, the window grows with the run, and the changes enter as a root mean square. Their
    mean would understate the noise of an output that few batches carry.
    """
    noise, mean_error, change = lax.stop_gradient((sizes.noise, sizes.error, change))
    short_weight = 1 / jnp.minimum(step_count + 1, _AVERAGING_STEPS)
    long_weight = jnp.minimum(short_weight, _OUTPUT_MEAN_DECAY / (step_count + 1))

    def update_rms(weight: Array) -> Array:
        return jnp.hypot(jnp.sqrt(1 - weight) * noise, jnp.sqrt(weight) * change)

    is_noisy = mean_error < jnp.maximum(noise, update_rms(short_weight)) / math.sqrt(2)
    new_noise = jnp.where(is_noisy, update_rms(long_weight), noise + short_weight * (abs(change) - noise))
    return new_noise, jnp.where(is_noisy, long_weight, short_weight)


def _compute_kelly_gain(bias: Array, mean_error: Array, deviation: Array, step_count: Array) -> Array:
    """Returns the lower bound on Ki / λ. It is 0 unless the errors are mostly noise, with σ = `deviation`.

    `bias` is |ē|. Its threshold scales with `mean_error`, the mean of |e|, because a few large outputs inflate σ.
    """
    threshold = _SIGNIFICANCE_FACTOR * mean_error / jnp.sqrt(step_count + 1)
    signal_to_noise = _divide_or_zero(jnp.maximum(bias - threshold, 0), deviation)
    return jnp.where(mean_error < deviation, _KELLY_FRACTION * _divide_or_zero(signal_to_noise, deviation), 0)


def _divide_or_zero(numerator: Array, denominator: Array) -> Array:
    return jnp.where(denominator == 0, 0, numerator / jnp.where(denominator == 0, 1, denominator))


@jax.jit
@with_library_config
def _run_controller(
    targets: TargetSets, state: MultiplierState, output: Array, row_norms: Array, loss_gradient_norm: Array
) -> tuple[Array, MultiplierState]:
    """Returns λ for this step, and the new state.

    λ responds to the previous batch's output. The noise in this batch's `output` is correlated with the noise in the
    Jacobian that λ multiplies, so their product would be biased.
    """
    count, previous_output, output_mean, gain_correction, sizes = state.controller
    previous_output = jnp.where(count > 0, previous_output, output)
    integral = tree.ravel(state.multipliers)
    step_count = count.astype(output.dtype)
    eps = tree.get_eps(previous_output)

    def pool_blocks(vector: Array) -> Array:
        return targets.broadcast_block_max(vector, state)

    def ascend(step_scale: Array, error_scale: Array, measured: Array = previous_output) -> tuple[Array, Array]:
        """Returns I + Ke for K = step_scale / error_scale, restricted to the signs that S allows, and the error e."""
        shifted = measured + _divide_or_zero(integral, step_scale) * error_scale
        projected = targets.project(shifted, state)
        # The second test excludes a shift that was lost in the rounding of the output.
        is_inactive = (shifted == projected) & (shifted != measured)
        ascended = integral + step_scale * _divide_or_zero(measured - projected, error_scale)
        ascended = jnp.where(is_inactive, 0, ascended)
        return jnp.where(step_scale == 0, integral, ascended), measured - projected

    noise, weight = _update_noise(sizes, output - previous_output, step_count)
    mean_row_norms = lax.stop_gradient(sizes.slope + weight * (row_norms - sizes.slope))
    mean_gradient_norm = _update_running_means(sizes.pull, loss_gradient_norm, count)
    sizes = sizes._replace(noise=noise, slope=mean_row_norms, pull=mean_gradient_norm)

    # The scale of λ. At the reference scale, the active outputs together balance the gradient of the loss.
    row_scale = pool_blocks(jnp.maximum(mean_row_norms, lax.stop_gradient(row_norms)))
    gradient_scale = jnp.where(mean_gradient_norm == 0, 1, mean_gradient_norm)  # any scale suits a constant loss
    is_active = (integral != 0) | (previous_output != targets.project(previous_output, state))
    active_count = jnp.sum(is_active, dtype=previous_output.dtype)
    reference_scale = _divide_or_zero(gradient_scale, row_scale) / jnp.sqrt(jnp.maximum(active_count, 1))
    has_row_norms = (previous_output.size <= _MAX_EXACT_OUTPUTS) | (count >= _MIN_PROBE_COUNT)
    reference_scale *= has_row_norms
    integral_magnitude = pool_blocks(abs(lax.stop_gradient(integral)))
    multiplier_scale = jnp.clip(integral_magnitude, reference_scale, _MAX_MULTIPLIER_RATIO * reference_scale)
    # The change in the output that one optimizer step makes when λ is `multiplier_scale`.
    response = _divide_or_zero(sizes.stride, sizes.direction) * (multiplier_scale * row_scale) * row_scale

    # The scale of the error. Its noise term makes the gains fall as 1/√steps, so that the noise averages out.
    rounding_error = eps * abs(lax.stop_gradient(previous_output))
    noise_scale = pool_blocks(noise * jnp.sqrt(step_count) + rounding_error)

    def compute_error_scale(mean_error: Array, noise_scale: Array = noise_scale) -> Array:
        settling_scale = _MIN_SETTLING_STEPS * _PROPORTIONAL_GAIN * response / gain_correction
        return noise_scale + pool_blocks(mean_error + settling_scale)

    _, error = ascend(multiplier_scale / _MAX_EXTRA_INTEGRAL_TIME, compute_error_scale(sizes.error))
    mean_error = lax.stop_gradient(sizes.error + weight * (abs(error) - sizes.error))
    error_scale = compute_error_scale(mean_error)

    # The ratio Ki / Kp. I would overshoot if it changed faster than x responds, so it slows with the learning rate.
    signal_fraction = (1 - _divide_or_zero(noise_scale, error_scale)) / pool_blocks(gain_correction)
    extra_time = (1 - signal_fraction) * jnp.minimum(step_count / _MIN_INTEGRAL_TIME, _MAX_EXTRA_INTEGRAL_TIME)
    max_integral_rate = 1 / (_MIN_INTEGRAL_TIME + extra_time)
    response_rate = _PROPORTIONAL_GAIN * _divide_or_zero(response, pool_blocks(mean_error)) / 2
    integral_rate = jnp.minimum(max_integral_rate, response_rate)
    integral_rate *= integral_rate > eps  # otherwise `shifted` overflows once the learning rate has long been 0

    # A set cancels a Jᵀλ far above the reference scale only while λ is steady. So in one step, Jᵀλ changes by at most
    # a fraction of the loss's gradient norm.
    scaled_noise = pool_blocks(noise * _divide_or_zero(multiplier_scale, reference_scale))
    damped_error_scale = error_scale + _MIN_SETTLING_STEPS * scaled_noise
    multipliers, _ = ascend(_PROPORTIONAL_GAIN * multiplier_scale, damped_error_scale)

    _, signed_mean_error = ascend(multiplier_scale / _MAX_EXTRA_INTEGRAL_TIME, error_scale, output_mean)
    bias = pool_blocks(abs(lax.stop_gradient(signed_mean_error)))
    kelly_gain = _compute_kelly_gain(bias, pool_blocks(mean_error), pool_blocks(noise) / math.sqrt(2), step_count)
    # The Kelly gain replaces only the noise term, so that I still changes no faster than x responds.
    integral_gain = integral_rate * _PROPORTIONAL_GAIN
    kelly_noise_scale = _divide_or_zero(integral_gain, kelly_gain) + pool_blocks(rounding_error)
    integral_noise_scale = jnp.where(kelly_gain > 0, jnp.minimum(noise_scale, kelly_noise_scale), noise_scale)
    new_integral, _ = ascend(integral_gain * multiplier_scale, compute_error_scale(mean_error, integral_noise_scale))

    responds_slowly = mean_error > _SLOW_RESPONSE_STEPS * noise
    correction_growth = 1 + jnp.where(responds_slowly, 1, -1) / _AVERAGING_STEPS
    new_gain_correction = jnp.clip(gain_correction * correction_growth, 1, _MAX_GAIN_CORRECTION)
    output_mean += (output - output_mean) * (_OUTPUT_MEAN_DECAY / (step_count + _OUTPUT_MEAN_DECAY))
    return multipliers, MultiplierState(
        multipliers=tree.unravel(new_integral, state.multipliers),
        violations=tree.unravel(abs(output_mean - targets.project(output_mean, state)), state.multipliers),
        controller=Controller(
            count=count,
            last=output,
            mean=output_mean,
            boldness=new_gain_correction,
            sizes=sizes._replace(error=mean_error),
        ),
    )
