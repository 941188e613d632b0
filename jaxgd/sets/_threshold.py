"""Projection onto a simplex without sorting: finds the threshold θ with Σ max(vᵢ − θ, 0) = total.

The sum is convex and decreasing in θ, so Newton's method needs no safeguard. One float cannot resolve θ if the values
have a large common offset or are many, so each search returns (high, low, step): θ = high + low as an unevaluated
sum, and a final Newton step to add to it. An accelerator uses searches that launch fewer kernels.
"""

import functools
import math
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgd._backend import control_flow
from jaxgd._jaxpr.custom_derivatives import differentiate_via_surrogate
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.sets._root import RESIDUAL_ULPS

_Threshold = tuple[Array, ...]  # (high, low, step)

# A GPU runs _FUSED_STEPS Newton steps on a row of up to _MAX_FUSED_LENGTH entries as one kernel.
_FUSED_STEPS = 7
_MAX_FUSED_LENGTH = 2**12
_LARGE_BATCH_LENGTH_FACTOR = 4  # multiplies _MAX_FUSED_LENGTH if the batch is large
_REFINEMENT_STEPS = 3  # Newton steps on high + low that follow the fused ones, unless the batch is large
_EXTRA_STEPS = 4  # added to the bound on the number of Newton steps
_MAX_COMPARISONS = 2**24  # pairs of entries that a GPU compares in the time of a few kernel launches
_MAX_PAIRWISE_LENGTH = 32  # up to this row length, comparing all pairs costs less than a search, for any batch size


def _compute_newton_step(
    values: Tree,
    total: Array,
    high: Array | float,
    low: Array,
    sum_terms: Callable[..., Iterable[Array]] = tree.sum_terms_fused,
) -> tuple[Array, Array]:
    """Returns the Newton step from θ = high + low, and the residual Σ max(v − θ, 0) − total."""

    def compute_terms(leaf: Array) -> tuple[Array, Array]:
        shifted = (leaf - high) - low
        return jnp.where(shifted <= 0, 0, shifted), (shifted > 0).astype(leaf.dtype)

    mass, support_size = sum_terms(compute_terms, values)
    return (mass - total) / jnp.maximum(support_size, 1), mass - total


def _fast_two_sum(high: Array, low: Array) -> tuple[Array, Array]:
    """Returns the rounded sum high + low, and its rounding error."""
    return high + low, low - ((high + low) - high)


def _search_newton(
    values: Tree, total: Array, at_most: bool, start: Array, max_steps: int, *, early_exit: bool, batched: bool = False
) -> _Threshold:
    """Runs Newton's method from θ = max(values) + start: `max_steps` steps, or with `early_exit` until convergence."""
    max_value = tree.find_max(values)
    tolerance = RESIDUAL_ULPS * tree.get_eps(values) * total
    sum_terms = functools.partial(tree.sum_terms_fused, batched=batched)

    def take_step(threshold: _Threshold) -> tuple[_Threshold, Array]:
        high, low, step = threshold
        high, low = _fast_two_sum(high, jnp.fmax(low + step, -high) if at_most else low + step)
        # The largest entry of the result is at least the mean, total / n.
        max_low = (max_value - high) - total / tree.size(values)
        low = jnp.minimum(low, jnp.maximum(max_low, 0) if at_most else max_low)
        step, residual = _compute_newton_step(values, total, high, low, sum_terms)
        if at_most:
            step = _keep_threshold_non_negative(high, low, step)
            residual = _keep_threshold_non_negative(high, low, residual)
        return (high, low, step), abs(residual) > tolerance

    def take_stacked_step(stacked: Array, _: None) -> tuple[Array, None]:
        return jnp.stack(take_step(stacked)[0]), None

    initial = max_value, jnp.zeros_like(max_value), start
    if early_exit:
        return control_flow.run_do_while(take_step, initial, max_steps)
    stacked, _ = control_flow.scan(take_stacked_step, jnp.stack(initial), None, max_steps)
    return tuple(stacked)


def _keep_threshold_non_negative(high: Array, low: Array, change: Array) -> Array:
    """Replaces a negative `change` by 0 if θ = high + low has reached 0."""
    return jnp.where(high + low <= 0, jnp.maximum(change, 0), change)


def _run_fused_newton_steps(row: Array, total: Array, kernel_count: int) -> Array:
    """Estimates θ − max(row) in one float, by `kernel_count` groups of _FUSED_STEPS Newton steps.

    XLA fuses a group into one kernel only if max(row) has no other use in it.
    """

    def sum_separately(compute_terms: Callable[[Array], tuple[Array, ...]], row: Array) -> Iterable[Array]:
        return map(jnp.sum, compute_terms(row))

    low = -total
    for _ in range(kernel_count):
        row, low = lax.optimization_barrier((row, low))
        shifted = row - jnp.max(row)
        for _ in range(_FUSED_STEPS):
            low += _compute_newton_step(shifted, total, 0.0, low, sum_separately)[0]
    return lax.optimization_barrier(low)


def _search_pairwise(row: Array, total: Array, at_most: bool) -> _Threshold:
    """Tries every entry as θ, and takes one exact Newton step from the smallest whose sum is at most `total`."""
    masses = jnp.sum(jnp.maximum(row[None] - row[:, None], 0), 1)
    high = jnp.min(jnp.where(masses <= total, row, jnp.inf))
    mass, support_size = tree.sum_terms_fused(
        lambda row: (jnp.maximum(row - high, 0), (row >= high).astype(row.dtype)), row
    )
    low = (mass - total) / support_size
    clamped = [jnp.where(at_most & (high + low <= 0), 0, part) for part in (high, low)]
    return *clamped, jnp.zeros_like(low)


def _search_multisection(values: Tree, total: Array, at_most: bool, bits_per_pass: int) -> _Threshold:
    """Brackets θ in few passes. Each tries 2**bits_per_pass values, and narrows the bracket by that factor."""
    section_count = 2**bits_per_pass
    max_value = tree.find_max(values)
    width = jnp.minimum(total, max_value) if at_most else total
    fractions = jnp.arange(section_count, dtype=max_value.dtype) / section_count

    def narrow_bracket(bracket: Array, _: None) -> tuple[Array, None]:
        high, low, width = bracket

        def compute_mass(increment: Array) -> Array:
            return tree.sum_terms(lambda leaf: jnp.maximum((leaf - high) - low - increment, 0), values)

        is_below_root = jax.vmap(compute_mass)(width * fractions) >= total
        increment = jnp.max(jnp.where(is_below_root, width * fractions, 0))
        return jnp.stack([*_fast_two_sum(high, low + increment), width / section_count]), None

    # The final width, times the number of entries, is within the sum's rounding error.
    pass_count = math.ceil(math.log2(tree.size(values) / (RESIDUAL_ULPS * tree.get_eps(values))) / bits_per_pass)
    initial = jnp.stack([*_fast_two_sum(max_value, -width), width])
    (high, low, _), _ = control_flow.scan(narrow_bracket, initial, None, pass_count)
    step, _ = _compute_newton_step(values, total, high, low)
    return high, low, jnp.where(at_most & (high + low <= 0), jnp.maximum(step, 0), step)


@functools.partial(jax.jit, static_argnums=2)
def _find_threshold(values: Tree, total: Array, at_most: bool) -> _Threshold:
    """Selects a search by the platform, the number of entries and the `vmap` batch size, and runs it."""
    length = tree.size(values)
    # Each Newton step divides residual × support size by at least 4, which bounds the number of steps.
    step_bound = math.ceil(math.log2(length) - math.log2(RESIDUAL_ULPS * tree.get_eps(values)) / 2)
    max_steps = step_bound + _EXTRA_STEPS

    def search_by_default(batch_size: int, values: Tree, total: Array) -> _Threshold:
        return _search_newton(values, total, at_most, -total, max_steps, early_exit=True, batched=batch_size > 1)

    def search_on_accelerator(batch_size: int, values: Tree, total: Array) -> _Threshold:
        is_large = batch_size * length >= control_flow.LARGE_ARRAY_SIZE
        trials_per_pass = _MAX_COMPARISONS // max(batch_size * length, 1)
        if length <= max(trials_per_pass, _MAX_PAIRWISE_LENGTH):
            return _search_pairwise(tree.ravel(values), total, at_most)
        max_fused_length = _MAX_FUSED_LENGTH * (_LARGE_BATCH_LENGTH_FACTOR if is_large else 1)
        if length <= max_fused_length and len(tree.leaves(values)) == 1:
            kernel_count = 1 if is_large else math.ceil(step_bound / _FUSED_STEPS)
            start = _run_fused_newton_steps(tree.ravel(values), total, kernel_count)
            remaining_steps = max_steps if is_large else _REFINEMENT_STEPS
            return _search_newton(values, total, at_most, start, remaining_steps, early_exit=is_large)
        if is_large:
            return search_by_default(batch_size, values, total)
        return _search_multisection(values, total, at_most, trials_per_pass.bit_length() - 1)

    return control_flow.dispatch_by_platform(
        (values, total),
        lambda inputs: control_flow.call_with_batch_size(search_by_default, *inputs),
        lambda inputs: control_flow.call_with_batch_size(search_on_accelerator, *inputs),
    )


def threshold_to_sum(values: Tree, total: Array | float, *, at_most: bool = False) -> tuple[Tree, Array]:
    """Returns max(values − θ, 0), with θ such that the result sums to `total`, and whether the constraint is inactive.

    With `at_most`, θ is at least 0, so non-negative values that sum to less are unchanged. Only then can the
    constraint be inactive.
    """

    def solve(values: Tree, total: Array) -> tuple[tuple[Tree, Array], tuple[Tree, Array]]:
        high, low, step = _find_threshold(values, total, at_most)

        def subtract_threshold(leaf: Array) -> Array:
            shifted = (leaf - high) - low
            return jnp.where(shifted <= 0, 0, jnp.maximum(shifted - step, 0))

        thresholded = tree.map(subtract_threshold, values)
        threshold_is_zero = (high == 0) & (low == 0) & (step == 0)
        is_inactive = threshold_is_zero & (total > 0) & at_most
        return (thresholded, is_inactive.astype(high.dtype)), (thresholded, is_inactive)

    def solve_on_support(solution: tuple[Tree, Array], values: Tree, total: Array) -> tuple[Tree, Array]:
        """Evaluates the closed form for a known support, which supplies the derivative."""
        thresholded, is_inactive = solution
        support = tree.map(lambda leaf: (leaf > 0) | is_inactive, thresholded)
        values = tree.map(lambda mask, leaf: jnp.where(mask, leaf, 0), support, values)
        support_size = tree.sum_terms(lambda mask: mask.astype(total.dtype), support)
        excess = jnp.where(is_inactive, 0, tree.sum_terms(lambda leaf: leaf, values) - total)
        theta = excess / jnp.maximum(support_size, 1)
        return tree.map(lambda mask, leaf: jnp.where(mask, leaf - theta, 0), support, values), jnp.zeros_like(theta)

    total = jnp.asarray(total, tree.get_working_dtype(values))
    thresholded, is_inactive = differentiate_via_surrogate(solve_on_support, solve, values, total)
    return thresholded, is_inactive > 0
