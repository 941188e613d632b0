"""Total-variation denoising and isotonic regression of a sequence, by a parallel taut string algorithm.

The solution is piecewise constant: it is the slope of the shortest string through a tube around the cumulative sum
of x. Between two points where the string touches the tube, the point where a straight line would leave the tube
farthest is a third. Each iteration splits all segments at such points in parallel, and typical inputs need a small
multiple of log n iterations.

The active set is `jump_signs`, of length n − 1: entry i is the sign of yᵢ₊₁ − yᵢ, and 0 inside a segment. Derivatives
are those of the closed-form fit for the final active set.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgd._backend import control_flow
from jaxgd._jaxpr.custom_derivatives import differentiate_via_surrogate
from jaxgd._prox.operator import compute_reference_step
from jaxgd._utils import tree


def _mark_segment_starts(jump_signs: Array) -> Array:
    """Returns a mask of the entries that start a segment, except the first entry."""
    return jnp.pad(jump_signs != 0, (1, 0))


def _broadcast_segment_sum(values: Array, segment_ids: Array) -> Array:
    return jax.ops.segment_sum(values, segment_ids, len(segment_ids), indices_are_sorted=True)[segment_ids]


def _mark_segment_maxima(violations: Array, segment_ids: Array) -> Array:
    """Returns a mask of the largest of the n − 1 `violations` in each segment."""
    maxima = jax.ops.segment_max(violations, segment_ids[:-1], len(segment_ids), indices_are_sorted=True)
    return violations == maxima[segment_ids[:-1]]


def _fit_segments(jump_signs: Array, x: Array, tv_weight: Array) -> tuple[Array, Array, Array]:
    """Returns the fit for the active set `jump_signs`, its residual in each segment, and each entry's segment index."""
    segment_ids = jnp.cumsum(_mark_segment_starts(jump_signs))
    shifted = x + jnp.diff(jnp.pad(jnp.where(jump_signs == 0, 0, tv_weight) * jump_signs, 1))
    lengths = _broadcast_segment_sum(jnp.ones_like(segment_ids), segment_ids).astype(x.dtype)
    y = _broadcast_segment_sum(shifted / lengths, segment_ids)
    y += _broadcast_segment_sum((shifted - y) / lengths, segment_ids)  # corrects the rounding of a long sequential sum
    return y, shifted - y, segment_ids


def fit_piecewise_constant(x: Array, tv_weight: ArrayLike, *, nondecreasing: bool = False) -> Array:
    """Returns argmin ‖y − x‖² / 2 + tv_weight · Σ|yᵢ₊₁ − yᵢ|, over non-decreasing y if `nondecreasing`."""
    if len(x) < 2:
        return x

    def find_active_set(x: Array, tv_weight: Array) -> tuple[Array, Array]:
        def split_segments(carry: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
            _, jump_signs = carry
            y, residual, segment_ids = _fit_segments(jump_signs, x, tv_weight)
            start_indices = lax.cummax(jnp.where(_mark_segment_starts(jump_signs), jnp.arange(len(x)), 0))
            cumulative = jnp.cumsum(residual)
            dual = ((cumulative - residual)[start_indices] - cumulative)[:-1]  # one for each yᵢ₊₁ − yᵢ
            violations = jnp.where(jump_signs == 0, (dual if nondecreasing else abs(dual)) - tv_weight, 0)
            is_new_jump = _mark_segment_maxima(violations, segment_ids) & (violations > tree.get_eps(x) * abs(y[:-1]))
            return (y, jnp.where(is_new_jump, jnp.sign(dual), jump_signs)), jnp.any(is_new_jump)

        # If x is feasible and there is no penalty, each entry starts as its own segment.
        x_is_optimal = (tv_weight == 0) & (jnp.all(jnp.diff(x) >= 0) | (not nondecreasing))
        initial_signs = jnp.full(len(x) - 1, x_is_optimal, x.dtype)
        y, jump_signs = control_flow.run_do_while(split_segments, (x, initial_signs), len(x))
        return (lax.cummax(y) if nondecreasing else y), jump_signs

    def fit_on_active_set(jump_signs: Array, x: Array, tv_weight: Array) -> Array:
        return _fit_segments(jump_signs, x, tv_weight)[0]

    return differentiate_via_surrogate(fit_on_active_set, find_active_set, x, jnp.asarray(tv_weight, x.dtype))


def _fit_weighted_segments(jump_signs: Array, x: Array, weights: Array, tv_weight: Array) -> tuple[Array, Array, Array]:
    """Returns the fit for the active set `jump_signs`, the magnitude of its terms, and each entry's segment index."""
    segment_ids = jnp.cumsum(_mark_segment_starts(jump_signs))
    terms = jnp.stack([weights, jnp.diff(jnp.pad(jump_signs, 1)), weights * abs(x)], 1)
    total_weight, sign_change, total_magnitude = _broadcast_segment_sum(terms, segment_ids).T
    fractions = weights / total_weight
    shift = tv_weight * sign_change / total_weight
    mean = _broadcast_segment_sum(fractions * x, segment_ids)
    mean += _broadcast_segment_sum(fractions * (x - mean), segment_ids)  # corrects the rounding of the first sum
    return mean + shift, total_magnitude / total_weight + abs(shift), segment_ids


def _compute_segmented_cumsum(values: Array, segment_ids: Array) -> Array:
    """Returns cumulative sums along the last axis that restart at each segment, so that no rounding error carries over.

    It is a Hillis-Steele scan: level k adds the partial sum from 2ᵏ entries earlier, if that is in the same segment.
    """
    length = segment_ids.shape[-1]

    def add_level(level: Array, sums: Array) -> Array:
        def shift_right(array: Array) -> Array:
            padded = jnp.concatenate([0 * array - 1, array], -1)  # -1 matches no segment index
            return lax.dynamic_slice_in_dim(padded, length - 2**level, length, -1)

        in_same_segment = shift_right(segment_ids) == segment_ids
        return sums + jnp.where(in_same_segment[None], shift_right(sums), 0)

    return lax.fori_loop(0, (length - 1).bit_length(), add_level, values)


def _stack_both_directions(forward: Array, backward: Array) -> Array:
    return jnp.stack([forward, backward[::-1]])


def fit_weighted_piecewise_constant(
    x: Array, steps: Array, tv_weight: ArrayLike, *, nondecreasing: bool = False
) -> Array:
    """Returns argmin Σ (yᵢ − xᵢ)² / (2·stepsᵢ) + tv_weight · Σ|yᵢ₊₁ − yᵢ|, over non-decreasing y if `nondecreasing`.

    Next to entries of large weight, rounding hides the position of a jump among entries of small weight. So when no
    segment splits, jumps of the wrong sign are removed, and the merged segments, now of less weight, split again.
    """
    if len(x) < 2:
        return x

    def find_active_set(x: Array, weights: Array, tv_weight: Array) -> tuple[Array, Array]:
        relative_error = 2 * tree.get_eps(x)

        def update_segments(carry: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
            _, jump_signs = carry
            y, y_magnitude, segment_ids = _fit_weighted_segments(jump_signs, x, weights, tv_weight)

            # The dual variable of each yᵢ₊₁ − yᵢ is residual_sum + end_sign · tv_weight, summed from the end of its
            # segment that gives the smaller rounding error.
            residuals = weights * (y - x)
            magnitudes = weights * (y_magnitude + abs(x))
            padded_signs = jnp.pad(jump_signs, 1)
            terms = (
                _stack_both_directions(residuals, -residuals),
                _stack_both_directions(magnitudes, magnitudes),
                _stack_both_directions(padded_signs[:-1], padded_signs[1:]),
            )
            sums = _compute_segmented_cumsum(jnp.stack(terms), _stack_both_directions(segment_ids, segment_ids))
            from_left = sums[:, 0, :-1]
            from_right = sums[:, 1, -2::-1]
            left_is_more_accurate = from_left[1] <= from_right[1]
            residual_sum, magnitude_sum, end_sign = jnp.where(left_is_more_accurate[None], from_left, from_right)

            upper_violation = residual_sum + (end_sign - 1) * tv_weight
            lower_violation = -residual_sum - (end_sign + 1) * tv_weight
            is_interior = jump_signs == 0
            violations = upper_violation if nondecreasing else jnp.maximum(upper_violation, lower_violation)
            violations = jnp.where(is_interior, violations - relative_error * magnitude_sum, 0)
            is_new_jump = _mark_segment_maxima(violations, segment_ids) & (violations > 0)
            has_wrong_sign = jump_signs * jnp.diff(y) < -relative_error * (y_magnitude[:-1] + y_magnitude[1:])
            is_removed = has_wrong_sign & ~jnp.any(is_new_jump)
            new_signs = jnp.sign(upper_violation - lower_violation)
            jump_signs = jnp.where(is_new_jump, new_signs, jnp.where(is_removed, 0, jump_signs))
            return (y, jump_signs), jnp.any(is_new_jump | is_removed)

        y, jump_signs = control_flow.run_do_while(update_segments, (x, jnp.zeros(len(x) - 1, x.dtype)), 4 * len(x))
        return (lax.cummax(y) if nondecreasing else y), jump_signs

    def fit_on_active_set(jump_signs: Array, x: Array, weights: Array, tv_weight: Array) -> Array:
        return _fit_weighted_segments(jump_signs, x, weights, tv_weight)[0]

    reference_step = compute_reference_step(steps)
    weights = reference_step / steps
    scaled_tv_weight = jnp.asarray(tv_weight * reference_step, x.dtype)
    return differentiate_via_surrogate(fit_on_active_set, find_active_set, x, weights, scaled_tv_weight)
