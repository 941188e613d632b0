"""The outer iteration of the working-set method: select features, solve for them, and check the others.

An iteration solves the full problem only if the restricted solve passes the usual termination test, and a proximal
step along the full gradient activates no feature outside the working set. With `max_gap`, the full problem's certified
gap must be that small instead.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxgd._jaxpr.intervals import compute_interval_lower_bound
from jaxgd._problem.problem import Point, Problem
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._results.result import Status
from jaxgd._solvers import certification, driver
from jaxgd._solvers.protocol import Solver, Task, make_task
from jaxgd._solvers.state import RunState
from jaxgd._solvers.status import set_status
from jaxgd._solvers.working_set.feature_selection import FeatureSelection, find_active_features, select_features
from jaxgd._solvers.working_set.restriction import CompositeObjective, FeatureSubset, RestrictedObjective
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree

_MAX_OUTER_ITERATIONS = 30  # the working set can double in each, so a run that needs more is cycling
_MAX_NEWTON_STEPS = 60  # more than a smooth problem needs
# An incomplete working set must still grow, and its solution only serves to rank the features.
_INCOMPLETE_MAX_NEWTON_STEPS = 10
_INCOMPLETE_TOL = 0.03
_GAP_REDUCTION = 8  # divides the restricted problem's `max_gap` if the full problem's gap was not small enough


class OuterIterationState(NamedTuple):
    point: Point  # of the full problem
    predicted_x: Array | None  # on a path: an alternative start, which may be better than `point`
    iteration_count: Array
    gap_fraction: Array  # the restricted problem's `max_gap`, relative to the full problem's

    @classmethod
    def create_initial(cls, point: Point, predicted_x: Array | None) -> "OuterIterationState":
        one = jnp.ones((), point.x.dtype)
        return cls(point=point, predicted_x=predicted_x, iteration_count=jnp.int32(0), gap_fraction=one)


class OuterIterationOutcome(NamedTuple):
    run: RunState
    state: OuterIterationState
    buffer: Tree
    exceeds_capacity: Array
    has_failed: Array  # so that the next iteration would gain nothing, at any capacity


class OuterIteration(NamedTuple):
    """What stays constant over the outer iterations at one capacity."""

    inner: Solver
    objective: CompositeObjective
    capacity: int

    def allocate_buffer(self) -> Tree:
        """Allocates storage for the selected columns of a dense matrix, or returns None for a sparse one."""
        objective = self.objective
        column_count = self.capacity * objective.composite.features.columns_per_feature
        return objective.matrix.allocate_selection(column_count, tree.get_working_dtype(objective.layout.leaves))

    def run(self, task: Task, run: RunState, state: OuterIterationState, buffer: Tree) -> OuterIterationOutcome:
        """Runs one iteration. If it is not the last, `run` is left as another solver needs it to continue."""
        prox_term = task.problem.geometry
        composite = self.objective.composite
        features = composite.features
        is_first = state.iteration_count == 0
        selection = select_features(prox_term, task.assumptions, features, self.capacity, state.point, is_first)
        subset = FeatureSubset(prox_term.layout, features, selection.indices)
        submatrix = self.objective.matrix.select_columns(subset.columns, buffer)
        objective = RestrictedObjective(composite, self.objective.constants, submatrix, subset)
        restricted = self._solve_restricted_problem(task, objective, selection, state, task.end_step - run.steps)

        point = evaluate_full_problem(prox_term, self.objective, objective, restricted.incumbent.x)
        is_active = find_active_features(prox_term, features, point)
        excludes_active_feature = is_active.at[selection.indices].set(False, mode="drop").any()
        converged = (restricted.status == Status.CONVERGED) & selection.is_complete
        # Even a solve that did not converge gives the solver of the full problem a better start.
        is_usable = (restricted.status <= Status.STALLED) & (restricted.steps > 0) & tree.all_finite(point)
        succeeded = is_usable & (converged | ~selection.is_complete)
        satisfies_kkt = succeeded & converged & ~excludes_active_feature

        point = tree.where(is_usable, point, state.point)
        run = run._replace(
            x=point.x,
            incumbent=point,
            candidate=point,
            gap=jnp.full_like(run.gap, jnp.inf),
            initial_value=jnp.maximum(jnp.where(is_first, state.point.value, run.initial_value), point.value),
            last_value=point.value,
            steps=run.steps + restricted.steps,
            evaluations=run.evaluations + restricted.evaluations + 1,
            tolerance_met=satisfies_kkt,
        )
        full_task = task._replace(problem=Problem(self.objective, prox_term))
        run = certification.tighten_gap(full_task, run, target_gap=jnp.where(satisfies_kkt, jnp.inf, -jnp.inf))
        max_gap = task.options.max_gap
        is_solved = satisfies_kkt if max_gap is None else succeeded & (run.gap <= max_gap)

        next_state = OuterIterationState(
            point=point,
            predicted_x=None if state.predicted_x is None else point.x,
            iteration_count=state.iteration_count + is_usable,
            gap_fraction=state.gap_fraction / jnp.where(satisfies_kkt, _GAP_REDUCTION, 1),
        )
        is_exhausted = (next_state.iteration_count >= _MAX_OUTER_ITERATIONS) | (run.steps >= task.end_step)
        return OuterIterationOutcome(
            run=set_status(run, (is_solved, Status.CONVERGED)),
            state=next_state,
            buffer=None if buffer is None else submatrix,
            exceeds_capacity=~selection.fits_capacity,
            has_failed=~is_solved & (~succeeded | is_exhausted),
        )

    def _solve_restricted_problem(
        self,
        task: Task,
        objective: RestrictedObjective,
        selection: FeatureSelection,
        state: OuterIterationState,
        remaining_steps: Array,
    ) -> RunState:
        """Runs the inner solver on the working set. It takes no step if the selection exceeds the capacity."""
        options = task.options
        problem = Problem(objective, objective.working_set.restrict_prox_term(task.problem.geometry))
        step_limit = jnp.where(selection.is_complete, _MAX_NEWTON_STEPS, _INCOMPLETE_MAX_NEWTON_STEPS)
        max_steps = jnp.where(selection.fits_capacity, jnp.minimum(step_limit, remaining_steps), 0).astype(jnp.int32)
        max_gap = None if options.max_gap is None else state.gap_fraction * options.max_gap
        tol = jnp.where(selection.is_complete, options.tol, jnp.maximum(options.tol, _INCOMPLETE_TOL))
        x = _select_start(problem, state)

        # A gap estimate may end this solve only if a certificate follows. Otherwise the solution must be verified.
        uses_gap_estimate = task.assumptions.uses_coercive_bound and max_gap is not None
        assumptions = task.assumptions._replace(
            uses_coercive_bound=uses_gap_estimate,
            approximate_lower_bound=compute_interval_lower_bound(objective, x) if uses_gap_estimate else None,
        )
        options = options._replace(max_steps=max_steps, max_gap=max_gap, tol=tol)
        run = RunState.create_initial(x, x, x)
        inner_task = make_task(problem, assumptions, options, run.steps)
        run, _ = driver.run_to_termination(inner_task, self.inner, run, self.inner.init(inner_task, run))
        return run


def _select_start(restricted_problem: Problem, state: OuterIterationState) -> Array:
    """Returns the restriction of `predicted_x` if its value is below that of `point`, and else that of `point`."""
    subset = restricted_problem.objective.working_set

    def restrict_and_project(x: Array) -> Array:
        return restricted_problem.geometry.project(subset.restrict_vector(x))

    if state.predicted_x is None:
        return restrict_and_project(state.point.x)
    candidates = lax.map(restrict_and_project, jnp.stack([state.point.x, state.predicted_x]))
    return candidates[jnp.int32(restricted_problem.compute_value(candidates[1]) < state.point.value)]


def evaluate_full_problem(
    prox_term: ProxTerm, full: CompositeObjective, restricted: RestrictedObjective, restricted_x: Array
) -> Point:
    """Evaluates the full problem at the expansion of `restricted_x`. Only the gradient reads the whole matrix."""
    x = restricted.working_set.expand_vector(restricted_x)
    value, gradient = full.evaluate_from_product(restricted.compute_outer_arguments(restricted_x).z, x)
    penalty = prox_term.evaluate_penalty(x)
    return Point(x=x, value=value + penalty, penalty=penalty, gradient=gradient)
