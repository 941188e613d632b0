"""Evaluates min f(x) + h(c(x)) at a pair (x, y), and keeps the estimates and the lower bound that follow."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgd._certificate.minorant import AffineMinorant, Assumptions, compute_certified_gap
from jaxgd._problem.constraints import DualEstimate
from jaxgd._problem.problem import Point, Problem
from jaxgd._solvers.checkpoint.entries import CONSTRAINT_SECTION, MULTIPLIERS_KEY, Entries, make_entries
from jaxgd._solvers.protocol import Metrics, Solution, Task
from jaxgd._solvers.state import RunState
from jaxgd._utils import tree
from jaxgd._utils.node import Node

_MIN_LENGTH_DIVISOR = 100  # the length scale of x is at least `expected_distance` over this


class KKTEvaluation(NamedTuple):
    """Everything that the KKT test evaluates at one x."""

    point: Point  # of the objective without h
    value: Array  # with the penalties on maps
    outputs: Array  # c(x)
    violations: Array  # the outputs less their projections
    duals: DualEstimate
    jacobian_t_multipliers: Array  # Jᵀy
    row_norms: Array  # of J
    length_scale: Array  # ‖x‖, unless that tends to 0
    row_scales: Array  # σ, the size of each row's terms
    gradient_terms: Array  # |∇f| + ‖J∘y‖ by column, the size of the terms that cancel in the Lagrangian's gradient

    # Measured over the displacement from the initial iterate, so that an offset in x does not inflate them.
    offset_free_scales: Array  # of the rows
    lagrangian_change: Array  # `gradient_terms` · |displacement|

    @property
    def has_invalid_set(self) -> Array:
        """Whether the projection of a finite output is NaN, as it is onto a set with invalid parameters."""
        return jnp.any(jnp.isnan(self.violations) & jnp.isfinite(self.outputs))


class KKTState(NamedTuple):
    """What a solver with general constraints keeps between its KKT tests."""

    penalty_parameters: Array  # ρ. PDHG has no such term, and uses it only as each row's scale
    previous_x: Array  # from which the last displacement is measured
    expected_distance: Array  # that x has to move; 0 until it is known
    typical_change: Array  # of the objective, over a displacement of length ‖x‖
    lower_bound: Array  # certified, on the optimal value

    # Of the incumbent.
    multiplier_estimate: Array
    value: Array
    violation: Array  # the largest, in the maps' own units
    most_violated_row: Array  # relative to the rows' scales

    @classmethod
    def create_initial(cls, task: Task, x: Array) -> "KKTState":
        row_zeros = jnp.zeros(task.problem.constraint_system.size, x.dtype)
        zero = jnp.zeros((), x.dtype)
        multipliers = task.options.initial_multipliers
        return cls(
            penalty_parameters=row_zeros + 1,
            previous_x=x,
            expected_distance=zero,
            typical_change=zero,
            lower_bound=zero - jnp.inf,
            multiplier_estimate=row_zeros if multipliers is None else multipliers,
            value=zero + jnp.nan,
            violation=zero + jnp.nan,
            most_violated_row=jnp.int32(0),
        )

    @property
    def gap(self) -> Array:
        return self.value - self.lower_bound

    def record_point(self, evaluation: KKTEvaluation) -> "KKTState":
        """Updates what is reported about the incumbent."""
        relative_violations = jnp.nan_to_num(abs(evaluation.violations) / evaluation.row_scales, nan=0)
        return self._replace(
            multiplier_estimate=evaluation.duals.multipliers,
            value=evaluation.value,
            violation=jnp.max(abs(evaluation.violations)),
            most_violated_row=jnp.argmax(relative_violations).astype(jnp.int32),
        )

    def update_estimates(self, task: Task, evaluation: KKTEvaluation, x0: Array) -> "KKTState":
        """Updates the lower bound and the scale of x. The multipliers must be a subgradient of h at the slacks."""
        distance = jnp.where(self.expected_distance > 0, self.expected_distance, evaluation.length_scale)
        if not task.can_certify:
            return self._replace(expected_distance=distance)
        bound = compute_lower_bound(task.problem, task.assumptions, evaluation, self.penalty_parameters, x0)
        return self._replace(expected_distance=distance, lower_bound=jnp.fmax(self.lower_bound, bound))

    def make_solution(self, run: RunState) -> Solution:
        gap = jnp.where(jnp.isnan(self.gap), jnp.inf, jnp.maximum(self.gap, 0))
        run = run._replace(incumbent=run.incumbent._replace(value=self.value), gap=gap)
        return Solution(run=run, multipliers=self.multiplier_estimate, violation=self.violation)

    def save(self) -> Entries:
        return make_entries(CONSTRAINT_SECTION, self) | {MULTIPLIERS_KEY: self.multiplier_estimate}


class ConstrainedMetrics(Node):
    """Computes what the history shows for an iterate of a problem with general constraints."""

    def __init__(self, problem: Problem, lower_bound: Array) -> None:
        self.problem = problem
        self.lower_bound = lower_bound

    def __call__(self, x: Array) -> Metrics:
        constraints = self.problem.constraint_system
        outputs = constraints(x)
        value = self.problem.compute_value(x) + constraints.evaluate_penalty(outputs)
        violation = jnp.max(abs(constraints.compute_violation(outputs)))
        return Metrics(value=value, gap=value - self.lower_bound, violation=violation)


def guess_duals(kkt: KKTState, outputs: Array, violations: Array) -> DualEstimate:
    """Pairs the initial multipliers with the projection of the outputs. They need not be a subgradient there."""
    return DualEstimate(multipliers=kkt.multiplier_estimate, slacks=outputs - violations)


def evaluate_kkt_point(
    problem: Problem,
    x: Array,
    initial_iterate: Array,
    kkt: KKTState,
    estimate_duals: Callable[[Array, Array], DualEstimate],
) -> KKTEvaluation:
    """Evaluates at `x`, with the multipliers and slacks `estimate_duals(outputs, violations)`."""
    constraints = problem.constraint_system
    point = problem.evaluate(x)
    outputs = constraints(x)
    violations = constraints.compute_violation(outputs)
    duals = estimate_duals(outputs, violations)

    length_scale = jnp.maximum(tree.norm(x), kkt.expected_distance / _MIN_LENGTH_DIVISOR)
    gradient_terms = abs(point.gradient) + constraints.compute_column_norms(x, abs(duals.multipliers))
    displacement = abs(x - initial_iterate)
    magnitudes = jnp.maximum(abs(x), displacement)
    total_size, total_change, term_count = tree.sum_terms_fused(
        lambda size, change: (size, change, (size > 0).astype(x.dtype)),
        gradient_terms * magnitudes,
        gradient_terms * displacement,
    )
    # A typical value of each variable in its own units: at it, its term of the Lagrangian has the mean size.
    typical_x = jnp.fmin(length_scale / x.size**0.5, total_size / term_count / gradient_terms)
    row_norms, term_sizes, displacement_sizes, typical_sizes = jax.vmap(
        lambda scaling: constraints.compute_row_norms(x, scaling)
    )(jnp.stack([jnp.ones_like(x), abs(x), displacement, typical_x]))

    # If all of a row's terms tend to 0, its scale is that for a typical x, or 1 if that is less.
    min_scales = jnp.clip(1, tree.get_eps(x) ** 0.5 * typical_sizes, typical_sizes)
    row_scales = constraints.pool_blocks(jnp.nan_to_num(term_sizes + min_scales) + abs(duals.slacks))
    moved_fraction = jnp.where(total_size > 0, total_change / total_size, tree.norm(displacement) / length_scale)
    offset_free_scales = displacement_sizes + jnp.fmin(min_scales, moved_fraction * typical_sizes)
    return KKTEvaluation(
        point=point,
        value=point.value + constraints.evaluate_penalty(outputs),
        outputs=outputs,
        violations=violations,
        duals=duals,
        jacobian_t_multipliers=constraints.compute_vjp(x, duals.multipliers),
        row_norms=row_norms,
        length_scale=length_scale,
        row_scales=row_scales,
        gradient_terms=gradient_terms,
        offset_free_scales=constraints.pool_blocks(jnp.nan_to_num(offset_free_scales)),
        lagrangian_change=total_change,
    )


def compute_lower_bound(
    problem: Problem, assumptions: Assumptions, evaluation: KKTEvaluation, penalty_parameters: Array, x0: Array
) -> Array:
    """Returns a certified lower bound on the optimal value, by weak duality.

    For convex h, the Lagrangian f(x) + h(s) + y·(c(x) − s) is at most the objective, and so is its tangent at x.
    """
    constraints = problem.constraint_system
    point = evaluation.point
    outputs = evaluation.outputs
    multipliers, slacks = evaluation.duals
    eps = tree.get_eps(x0)
    lagrangian = point.value + constraints.evaluate_penalty(slacks) + tree.dot(multipliers, outputs - slacks)
    rounding_scale = abs(lagrangian) + tree.dot(abs(multipliers), abs(outputs) + abs(slacks))
    # Only at an interval's bound is a multiplier of the right sign a subgradient regardless of its rounding error.
    rounding_scale += jnp.sum(jnp.where(constraints.is_interval_row, 0, penalty_parameters * outputs**2))
    tangent = AffineMinorant(
        subgradient=point.gradient + evaluation.jacobian_t_multipliers,
        error_bound=2 * eps * (tree.norm(point.gradient) + tree.norm(evaluation.jacobian_t_multipliers)),
    )
    gap = compute_certified_gap(problem.geometry, assumptions, point._replace(value=lagrangian), tangent, x0)
    return lagrangian - jnp.maximum(gap, 0) - 2 * eps * rounding_scale
