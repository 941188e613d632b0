"""A certified gap without a radius, from the level set of a coercive penalty: one that grows at least as a norm does.

Let F = f + h, let z be any point with F(z) ≤ F(x), let H = h(z), and let u be z − x in the unpenalised ("free")
entries. Each affine minorant of f, with the conjugate of h, gives a `LinearErrorBound`: a bound on F(x) − F(z) that is
linear in H and u. Near the optimum, the tangent at x has small coefficients for both, so loose bounds on them suffice:

- H ≤ F(x) − inf f. Interval arithmetic may bound inf f, as for a sum of squares. Otherwise H is bounded by a tangent
  near the minimiser for a smaller penalty weight.
- u is bounded by tangents on either side of x, whose gradients point away from x (`FreeVariableBounds`).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgd._backend import control_flow
from jaxgd._certificate.minorant import AffineMinorant, replace_nan_with_inf
from jaxgd._jaxpr.intervals import compute_interval_lower_bound
from jaxgd._problem.problem import Point, Problem
from jaxgd._utils import tree
from jaxgd.penalties._duals import may_have_unpenalized_entries
from jaxgd.sets._base import WholeSpace

# The probes that bound the free entries.
_MAX_FREE_ENTRIES = 32  # each costs two gradients in each pass
_MAX_PROBE_PASSES = 8
_MAX_PROBE_GROWTH = 100  # of a probe's length, in one pass
_MAX_PROBE_MISMATCH = 4  # a probe whose length is within this factor of its target needs no further pass
# The relative increase of the objective over a probe: far above rounding error, and small enough for f to be quadratic.
_PROBE_INCREASE = 0.01

# The search for a bound on H.
_RELAXED_WEIGHT = 0.9  # the fraction of the penalty that it minimises with
_MAX_PENALTY_FRACTION = 0.95  # the fraction of the penalty that may be needed to cancel its gradient
_MAX_SEARCH_STEPS = 2000  # it needs one digit, which takes this many steps only on badly scaled data


class LinearErrorBound(NamedTuple):
    """F(x) − F(z) ≤ offset + penalty_coefficient·H − free_gradient·u + gradient_error·‖u‖₁."""

    offset: Array
    penalty_coefficient: Array
    free_gradient: Array  # 0 in the penalised entries
    gradient_error: Array

    def bound_free_terms(self, widths: Array) -> Array:
        """Returns the maximum of the last two terms over |u| ≤ widths."""
        return jnp.sum(_multiply_bound(abs(self.free_gradient) + self.gradient_error, widths))


class FreeVariableBounds(NamedTuple):
    """|u| ≤ widths·(offset + penalty_coefficient·H), in each entry."""

    widths: Array
    offset: Array
    penalty_coefficient: Array


def compute_coercive_gap(
    problem: Problem,
    point: Point,
    minorant: AffineMinorant | None,
    target_gap: ArrayLike | None,
    approximate_lower_bound: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Returns an upper bound on `point.value` less the optimum, and the number of gradients evaluated for it.

    `minorant` defaults to the tangent at `point`. No gradient is evaluated unless an estimate of the result is at most
    `target_gap`. With an `approximate_lower_bound` on f, the result is that estimate, and is not certified.
    """
    x = point.x
    geometry = problem.geometry
    no_evaluations = jnp.int32(0)
    if minorant is None:
        minorant = AffineMinorant(point.gradient)
    error_bound = _compute_error_bound(problem, point, point, minorant)
    is_free = geometry.compute_conjugate_bound(x, x).is_unpenalized
    loss_lower_bound = approximate_lower_bound
    if loss_lower_bound is None:
        loss_lower_bound = compute_interval_lower_bound(problem.objective, x)
    max_penalty = point.value - loss_lower_bound + 4 * tree.get_eps(x) * abs(point.value)

    def compute_gap(free_bounds: FreeVariableBounds, max_penalty: Array) -> Array:
        width_factor = free_bounds.offset + _multiply_bound(free_bounds.penalty_coefficient, max_penalty)
        gap = error_bound.offset + _multiply_bound(error_bound.penalty_coefficient, max_penalty)
        return replace_nan_with_inf(gap + error_bound.bound_free_terms(free_bounds.widths) * width_factor)

    zero = jnp.zeros((), x.dtype)
    guessed_bounds = FreeVariableBounds(widths=jnp.where(is_free, abs(x), 0), offset=zero + 1, penalty_coefficient=zero)
    guessed_penalty = jnp.where(max_penalty < jnp.inf, max_penalty, point.penalty + _PROBE_INCREASE * abs(point.value))
    estimated_gap = compute_gap(guessed_bounds, guessed_penalty)
    if approximate_lower_bound is not None:
        return estimated_gap, no_evaluations
    empty_bounds = FreeVariableBounds(widths=jnp.zeros_like(x), offset=zero, penalty_coefficient=zero)
    direct_gap = jnp.where(is_free.any(), jnp.inf, compute_gap(empty_bounds, max_penalty))
    if target_gap is None:
        return direct_gap, no_evaluations

    def compute_probed_gap(_: tuple[Array, Array]) -> tuple[Array, Array]:
        free_bounds = empty_bounds
        probe_evaluations = no_evaluations
        if may_have_unpenalized_entries(geometry.penalty):
            free_bounds, probe_evaluations = _bound_free_entries(problem, point, is_free, error_bound)
        needs_search = (
            (max_penalty == jnp.inf)
            & (error_bound.penalty_coefficient + free_bounds.penalty_coefficient > 0)
            & (free_bounds.offset < jnp.inf)
        )
        penalty_bound, search_evaluations = control_flow.cond_any(
            needs_search, lambda _: _search_penalty_bound(problem, point, free_bounds), (max_penalty, no_evaluations)
        )
        return compute_gap(free_bounds, penalty_bound), probe_evaluations + search_evaluations

    should_probe = (direct_gap == jnp.inf) & (estimated_gap <= target_gap) & (estimated_gap < jnp.inf)
    return control_flow.cond_any(should_probe, compute_probed_gap, (direct_gap, no_evaluations))


def _multiply_bound(factor: Array, bound: Array) -> Array:
    """Multiplies with 0·inf = 0: a bound may be infinite, but the quantity that it bounds is finite."""
    return jnp.where((factor == 0) | (bound == 0), 0, factor * bound)


def _compute_error_bound(
    problem: Problem, point: Point, base: Point, minorant: AffineMinorant, penalty_fraction: float = 1.0
) -> LinearErrorBound:
    """Bounds the error of `point` by a minorant at `base`, whose gradient `penalty_fraction` of h has to cancel."""
    geometry = problem.geometry
    gradient = minorant.subgradient
    eps = tree.get_eps(point.x)
    if not isinstance(geometry.constraint, WholeSpace):  # at an active bound, the box's normal cone cancels the rest
        penalty_gradient = jax.grad(geometry.evaluate_penalty)(base.x) * penalty_fraction
        is_blocked = geometry.project(base.x - jnp.sign(gradient + penalty_gradient) * (1 + abs(base.x))) == base.x
        gradient = jnp.where(is_blocked & (gradient + penalty_gradient != 0), -penalty_gradient, gradient)
    conjugate, dual_norm, is_free, _, gradient_error = geometry.compute_conjugate_bound(
        gradient / penalty_fraction, base.x, minorant.error_bound / penalty_fraction
    )
    linear_terms = gradient * jnp.where(is_free, base.x - point.x, base.x)
    offset = minorant.linearization_error + (point.value - base.value) + base.penalty + penalty_fraction * conjugate
    rounding_scale = abs(point.value) + abs(base.value) + 4 * (base.penalty + conjugate + jnp.sum(abs(linear_terms)))
    linear_term_error = penalty_fraction * gradient_error * (tree.norm(base.x) + tree.norm(base.x - point.x))
    penalty_coefficient = penalty_fraction * jnp.maximum(dual_norm, 1) - 1
    return LinearErrorBound(
        offset=offset + jnp.sum(linear_terms) + eps * rounding_scale + linear_term_error,
        penalty_coefficient=penalty_coefficient,
        free_gradient=jnp.where(is_free, gradient, 0),
        gradient_error=penalty_fraction * gradient_error,
    )


def _bound_free_entries(
    problem: Problem, point: Point, is_free: Array, error_bound: LinearErrorBound
) -> tuple[FreeVariableBounds, Array]:
    """Bounds u by the tangents at x ± stepᵢ for each free entry i, and returns the number of gradients evaluated too.

    Each pass corrects the steps by a secant estimate of the Hessian, until stepᵢ changes only entry i of the gradient.
    The free entries are gathered into a fixed number of slots. If they do not fit, the offset is NaN.
    """
    x = point.x
    free_count = jnp.sum(is_free, dtype=jnp.int32)
    slot_count = min(_MAX_FREE_ENTRIES, x.size)
    indices = jnp.flatnonzero(is_free, size=slot_count, fill_value=x.size)
    is_used = jnp.arange(slot_count) < free_count
    identity = jnp.eye(slot_count, dtype=x.dtype)
    signs = jnp.array([1, -1], x.dtype)

    def gather_free(vector: Array) -> Array:
        return vector.at[indices].get(mode="fill", fill_value=0)

    def evaluate_probes(steps: Array) -> tuple[LinearErrorBound, Array]:
        """Returns the error bounds from all probes, stacked by side and slot, and their number."""

        def evaluate_probe(index: Array, probes: LinearErrorBound) -> LinearErrorBound:
            side = index % 2
            slot = index // 2
            probe_x = problem.geometry.project(x.at[indices].add(signs[side] * steps[slot], mode="drop"))
            base = problem.evaluate(probe_x)
            probe = _compute_error_bound(problem, point, base, AffineMinorant(base.gradient))
            probe = probe._replace(free_gradient=gather_free(probe.free_gradient))
            return tree.map(lambda stacked, item: stacked.at[side, slot].set(item), probes, probe)

        zeros = jnp.zeros((2, slot_count), x.dtype)
        probe_count = 2 * jnp.minimum(free_count, slot_count)
        unused = LinearErrorBound(
            offset=zeros, penalty_coefficient=zeros, free_gradient=signs[:, None, None] * identity, gradient_error=zeros
        )
        return lax.fori_loop(jnp.int32(0), probe_count, evaluate_probe, unused), probe_count

    def combine_probes(steps: Array, probes: LinearErrorBound) -> FreeVariableBounds:
        # The entry of u that is largest relative to its width is bounded by one of its own two probes, if that
        # probe's gradient in this entry outweighs the others (diagonal dominance).
        widths = jnp.where(is_used, abs(jnp.diag(steps)), 0)
        outward = jnp.where(identity > 0, signs[:, None, None] * probes.free_gradient, -abs(probes.free_gradient))
        margins = jnp.sum(
            (outward - probes.gradient_error[..., None] - 8 * tree.get_eps(x) * abs(outward)) * widths, -1
        )

        def find_max_ratio(numerators: Array) -> Array:
            return jnp.max(jnp.where(is_used, jnp.where(margins > 0, numerators / margins, jnp.inf), 0), initial=0)

        return FreeVariableBounds(
            widths=jnp.zeros_like(x).at[indices].set(widths, mode="drop"),
            offset=find_max_ratio(probes.offset),
            penalty_coefficient=find_max_ratio(probes.penalty_coefficient),
        )

    type Carry = tuple[Array, FreeVariableBounds, Array]  # the steps, the bounds and the evaluation count

    def run_pass(carry: Carry) -> tuple[Carry, Array]:
        steps, _, evaluations = carry
        probes, probe_count = evaluate_probes(steps)
        bounds = combine_probes(steps, probes)

        inverse_hessian = jnp.linalg.solve((probes.free_gradient[0] - probes.free_gradient[1]) / 2, steps)
        target_increase = jnp.maximum(
            _PROBE_INCREASE * (abs(point.value) + point.penalty), 8 * error_bound.bound_free_terms(bounds.widths)
        )
        length_ratios = jnp.sqrt(target_increase * jnp.diag(inverse_hessian)) / abs(jnp.diag(steps))
        directions = inverse_hessian / jnp.diag(inverse_hessian)[:, None]
        lengths = abs(jnp.diag(steps)) * jnp.clip(length_ratios, 1 / _MAX_PROBE_GROWTH, _MAX_PROBE_GROWTH)
        secant_steps = directions * lengths[:, None]
        # The secant estimate fails if f is linear up to the probes, or if they have left its domain.
        fallback_steps = steps * jnp.where(tree.all_finite(probes), _MAX_PROBE_GROWTH, 1 / _MAX_PROBE_GROWTH)
        next_steps = jnp.where(tree.all_finite(secant_steps), secant_steps, fallback_steps)
        next_steps = jnp.where(is_used[:, None], next_steps, identity)

        is_tight = error_bound.bound_free_terms(bounds.widths) * bounds.offset <= error_bound.offset
        has_target_length = (length_ratios > 1 / _MAX_PROBE_MISMATCH) & (length_ratios < _MAX_PROBE_MISMATCH)
        is_done = (bounds.offset < jnp.inf) & (is_tight | jnp.all(~is_used | has_target_length))
        return (next_steps, bounds, evaluations + probe_count), ~is_done & (free_count <= slot_count)

    initial_steps = identity * jnp.where(gather_free(x) == 0, 1, abs(gather_free(x)))
    scalar = error_bound.penalty_coefficient  # only its type matters: the first pass replaces these bounds
    placeholder = FreeVariableBounds(widths=jnp.zeros_like(x), offset=scalar, penalty_coefficient=scalar)
    initial_carry = (initial_steps, placeholder, jnp.int32(0))
    _, bounds, evaluations = control_flow.run_do_while(run_pass, initial_carry, _MAX_PROBE_PASSES)
    return bounds._replace(offset=jnp.where(free_count <= slot_count, bounds.offset, jnp.nan)), evaluations


class _PenaltySearchState(NamedTuple):
    point: Point
    step_size: Array
    penalty_bound: Array
    evaluations: Array


def _search_penalty_bound(problem: Problem, point: Point, free_bounds: FreeVariableBounds) -> tuple[Array, Array]:
    """Returns a bound on H, and the number of gradients evaluated for it.

    Takes proximal gradient steps on f + 0.9·h, with alternating Barzilai-Borwein step sizes. Near that minimiser,
    0.95·h cancels the gradient, so the error bound has a negative coefficient of H, and 0 ≤ F(x) − F(z) bounds H.
    """

    def compute_relaxed_value(trial: Point) -> Array:
        return trial.value - (1 - _RELAXED_WEIGHT) * trial.penalty

    max_value = compute_relaxed_value(point) + _PROBE_INCREASE * (abs(point.value) + point.penalty)

    def take_step(state: _PenaltySearchState) -> tuple[_PenaltySearchState, Array]:
        previous = state.point
        step_size = state.step_size
        trial_x = problem.geometry.prox(previous.x - step_size * previous.gradient, step_size * _RELAXED_WEIGHT)
        trial = problem.evaluate(trial_x)
        error_bound = _compute_error_bound(problem, point, trial, AffineMinorant(trial.gradient), _MAX_PENALTY_FRACTION)
        free_terms = error_bound.bound_free_terms(free_bounds.widths)
        margin = -error_bound.penalty_coefficient - _multiply_bound(free_terms, free_bounds.penalty_coefficient)
        has_margin = margin > (1 - _MAX_PENALTY_FRACTION) / 2
        offset = error_bound.offset + _multiply_bound(free_terms, free_bounds.offset)
        penalty_bound = jnp.where(has_margin, offset / margin, jnp.inf)

        s = trial.x - previous.x
        y = trial.gradient - previous.gradient
        moved_y = jnp.where(s == 0, 0, y)
        s_dot_y = tree.dot(s, y)
        uses_long_step = state.evaluations % 2 == 0
        spectral_step = jnp.where(uses_long_step, tree.dot(s, s) / s_dot_y, s_dot_y / tree.dot(moved_y, moved_y))
        accepted = (compute_relaxed_value(trial) <= max_value) & tree.all_finite(trial.gradient)
        step_size = jnp.where(accepted, jnp.where(s_dot_y > 0, spectral_step, 2 * step_size), step_size / 4)
        state = _PenaltySearchState(
            point=tree.where(accepted, trial, previous),
            step_size=step_size,
            penalty_bound=penalty_bound,
            evaluations=state.evaluations + 1,
        )
        return state, ~(penalty_bound < jnp.inf) & (step_size < jnp.inf)

    x_norm = tree.norm(point.x)
    state = _PenaltySearchState(
        point=point,
        step_size=jnp.where(x_norm > 0, x_norm, 1) / tree.norm(point.gradient),
        penalty_bound=x_norm,  # only its type matters: the first step replaces it
        evaluations=jnp.int32(0),
    )
    state = control_flow.run_do_while(take_step, state, _MAX_SEARCH_STEPS)
    return state.penalty_bound, state.evaluations
