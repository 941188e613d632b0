"""Safeguarded Newton's method for the root of a decreasing function of one multiplier.

The Newton step θ ← θ − f(θ)/f′(θ) is taken if it stays inside the bracket and the previous one halved |f|. Otherwise
a finite bracket is bisected, and an infinite one is searched with growing steps. θ is the unevaluated sum
base + offset, so that it can be resolved beyond the precision of one float.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgd._backend import control_flow
from jaxgd._utils import tree

# A relative residual below this many eps is rounding error. One more Newton step removes most of it.
RESIDUAL_ULPS = 32
_INITIAL_EXPANSION = 4  # the first step across a flat interval, in Newton steps at the steepest slope
_MAX_EXPANSION_GROWTH = 1e4  # each such step squares the expansion factor, but multiplies it by no more than this
_MAX_STEPS = 400
_CHUNK_SIZE = 4  # steps between two termination tests on an accelerator


class RootEstimate(NamedTuple):
    """The root is near base + offset, and `newton_step` is the remaining correction."""

    base: Array
    offset: Array
    newton_step: Array
    converged: Array


class _RootBracket(NamedTuple):
    """The next trial point is base + offset. The root lies between base + low and base + high."""

    base: Array
    offset: Array
    low: Array
    high: Array


class _RootSearchState(NamedTuple):
    estimate: RootEstimate
    bracket: _RootBracket
    previous_residual: Array  # |f| before the last step if that was a Newton step, and otherwise inf
    expansion: Array  # the length of the next step across a flat interval, in Newton steps at the steepest slope


def find_root(
    evaluate: Callable[[Array, Array], tuple[Array, Array, Array]],
    start: Array,
    max_slope: Array | float,
    low: Array | float = -jnp.inf,
    high: Array | float = jnp.inf,
    batched: bool = False,
) -> RootEstimate:
    """Finds the root of a decreasing function f between `low` and `high`.

    `evaluate(base, offset)` returns f, −f′, and the magnitude of the terms that f sums, all at base + offset.
    `max_slope` estimates the maximum of −f′, and sets the first step across a flat interval. `batched` states that
    the call is under `vmap`.
    """
    zero = jnp.zeros_like(start)

    def take_step(state: _RootSearchState) -> tuple[_RootSearchState, Array]:
        base, offset, low, high = state.bracket
        value, slope, term_magnitude = evaluate(base, offset)
        converged = abs(value) <= RESIDUAL_ULPS * tree.get_eps(start) * term_magnitude
        low = jnp.where(value > 0, offset, low)
        high = jnp.where(value > 0, high, offset)
        newton_step = jnp.where(slope > 0, value / slope, 0)

        # Newton's method can cycle inside the bracket, so a step that did not halve |f| is followed by a bisection.
        is_bracketed = high - low < jnp.inf
        stays_in_bracket = (low < offset + newton_step) & (offset + newton_step < high)
        use_newton = stays_in_bracket & (~is_bracketed | (abs(value) < state.previous_residual / 2))
        expanded = offset + jnp.sign(value) * jnp.maximum(state.expansion * abs(value) / max_slope, abs(offset))
        next_offset = jnp.where(use_newton, offset + newton_step, jnp.where(is_bracketed, low / 2 + high / 2, expanded))
        previous_residual = jnp.where(use_newton, abs(value), jnp.inf)
        expansion = jnp.where(
            use_newton | is_bracketed,
            state.expansion,
            state.expansion * jnp.minimum(state.expansion, _MAX_EXPANSION_GROWTH),
        )

        # Once `offset` cannot resolve the root, it is added to `base` and the search restarts from there.
        step_is_absorbed = (slope > 0) & (offset + newton_step == offset)
        needs_restart = step_is_absorbed | ~((low < next_offset) & (next_offset < high))
        restarted = _RootBracket(
            base=base + offset,
            offset=jnp.where(step_is_absorbed, newton_step, 0),
            low=zero - jnp.inf,
            high=zero + jnp.inf,
        )
        continued = _RootBracket(base=base, offset=next_offset, low=low, high=high)
        bracket, expansion = tree.where(needs_restart, (restarted, zero + _INITIAL_EXPANSION), (continued, expansion))
        stalled = (needs_restart & (base + offset == base)) | ~jnp.isfinite(value + next_offset)

        estimate = RootEstimate(base=base, offset=offset, newton_step=newton_step, converged=converged)
        state = _RootSearchState(
            estimate=estimate, bracket=bracket, previous_residual=previous_residual, expansion=expansion
        )
        return state, ~(converged | stalled)

    initial = _RootSearchState(
        estimate=RootEstimate(base=zero, offset=zero, newton_step=zero, converged=jnp.array(False)),
        bracket=_RootBracket(base=zero, offset=start, low=zero + low, high=zero + high),
        previous_residual=zero + jnp.inf,
        expansion=zero + _INITIAL_EXPANSION,
    )
    final = control_flow.run_do_while(take_step, initial, _MAX_STEPS, chunk_size=_CHUNK_SIZE, pack_scalars=not batched)
    return final.estimate
