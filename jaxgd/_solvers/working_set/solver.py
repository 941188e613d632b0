"""`WorkingSet`: a solver for sparse solutions of objectives g(Xw, x).

It runs an inner solver on a small set of features, checks the others with one full gradient, and repeats until none of
them becomes nonzero. The set has a static capacity, and each capacity is a stage.
"""

import functools
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgd._backend import control_flow, jit_cache
from jaxgd._backend.precision import use_full_precision
from jaxgd._jaxpr.linear_composite import LinearComposite
from jaxgd._problem.problem import Point, Problem
from jaxgd._solvers.descent.solver import Descent
from jaxgd._solvers.descent.termination import StoppingRules, Verification
from jaxgd._solvers.protocol import Solution, Solver, Stage, Task
from jaxgd._solvers.state import RunState
from jaxgd._solvers.working_set.feature_selection import list_capacities
from jaxgd._solvers.working_set.newton import RestrictedNewton
from jaxgd._solvers.working_set.outer_iteration import OuterIteration, OuterIterationState
from jaxgd._solvers.working_set.restriction import CompositeObjective
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree


class WorkingSetState(NamedTuple):
    capacity_index: Array  # the number of capacities, once the method cannot continue
    outer: OuterIterationState
    buffer: Tree = None  # from `allocate_buffer`, if the caller keeps one between calls of `advance`


class WorkingSet(Solver):
    """Either converges, or stops with the status RUNNING and `has_failed`. It stores no state."""

    static = ("composite", "compiled")

    def __init__(self, inner: Solver, composite: LinearComposite, objective: Tree) -> None:
        self.inner = inner
        self.composite = composite
        self.compiled = tuple(range(len(self.capacities)))
        # A sparse matrix is sorted by columns once, and not in each chunk of steps.
        self.sorted_matrix = _extract_matrix(composite, objective) if composite.is_sparse else None

    def __repr__(self) -> str:
        return f"WorkingSet({self.inner!r})"

    @property
    def capacities(self) -> list[int]:
        return list_capacities(self.composite.features)

    def list_stages(self) -> list[Stage]:
        return [Stage(name="", cost=self.composite.product_read_count, method=None)] * len(self.compiled)

    def init(self, task: Task, run: RunState) -> WorkingSetState:
        point = Problem(self._make_objective(task.problem), task.problem.geometry).evaluate(run.x)
        capacity_index = jnp.where(tree.all_finite(point), 0, len(self.capacities)).astype(jnp.int32)
        return WorkingSetState(capacity_index=capacity_index, outer=OuterIterationState.create_initial(point, None))

    def restart(self, state: WorkingSetState, problem: Problem, predicted_x: Array) -> WorkingSetState:
        """Prepares to solve `problem`, which differs from the last one only in its penalty. Keeps the gradient."""
        x, value, old_penalty, gradient = state.outer.point
        penalty = problem.geometry.evaluate_penalty(x)
        point = Point(x=x, value=value - old_penalty + penalty, penalty=penalty, gradient=gradient)
        return state._replace(outer=OuterIterationState.create_initial(point, predicted_x))

    def has_failed(self, state: WorkingSetState) -> Array:
        return state.capacity_index >= len(self.capacities)

    def can_advance(self, run: RunState, state: WorkingSetState, step_limit: ArrayLike) -> ArrayLike:
        return super().can_advance(run, state, step_limit) & (state.capacity_index <= self.compiled[-1])

    def advance(
        self, task: Task, run: RunState, state: WorkingSetState, step_limit: ArrayLike
    ) -> tuple[RunState, WorkingSetState]:
        return control_flow.call_with_batch_size(_advance_unless_batched, self, task, run, state, step_limit)

    def get_result(self, run: RunState, state: WorkingSetState) -> Solution:
        return Solution(run)

    def specialize(self, state: WorkingSetState) -> Self:
        return self._replace(compiled=(int(state.capacity_index),))

    def allocate_buffer(self, problem: Problem) -> Tree:
        """Returns storage for the selected columns of a specialised solver. Zeroing it costs an outer iteration."""
        (capacity_index,) = self.compiled
        return self._make_iteration(problem, capacity_index).allocate_buffer()

    def _make_objective(self, problem: Problem) -> CompositeObjective:
        matrix, constants = self.composite.extract_arrays(problem.objective)
        matrix = matrix if self.sorted_matrix is None else self.sorted_matrix
        return CompositeObjective(self.composite, problem.geometry.layout, constants, matrix)

    def _make_iteration(self, problem: Problem, capacity_index: int) -> OuterIteration:
        return OuterIteration(self.inner, self._make_objective(problem), self.capacities[capacity_index])

    def _advance_at_capacity(
        self, capacity_index: int, task: Task, run: RunState, state: WorkingSetState, step_limit: ArrayLike
    ) -> tuple[RunState, WorkingSetState]:
        iteration = self._make_iteration(task.problem, capacity_index)

        def cond_fun(carry: tuple[RunState, WorkingSetState]) -> Array:
            run, state = carry
            return self.can_advance(run, state, step_limit) & (state.capacity_index == capacity_index)

        def body_fun(carry: tuple[RunState, WorkingSetState]) -> tuple[RunState, WorkingSetState]:
            run, state = carry
            outcome = iteration.run(task, run, state.outer, state.buffer)
            next_index = jnp.where(outcome.has_failed, len(self.capacities), capacity_index)
            next_index = jnp.where(outcome.exceeds_capacity, capacity_index + 1, next_index).astype(jnp.int32)
            return outcome.run, WorkingSetState(capacity_index=next_index, outer=outcome.state, buffer=outcome.buffer)

        keeps_buffer = state.buffer is not None
        carry = (run, state if keeps_buffer else state._replace(buffer=iteration.allocate_buffer()))
        run, state = control_flow.while_loop(cond_fun, body_fun, carry, pack_scalars=True)
        return run, state if keeps_buffer else state._replace(buffer=None)


def make_working_set_solver(problem: Problem, composite: LinearComposite) -> WorkingSet:
    """Returns the working-set method around a truncated Newton method, which verifies its own candidates."""
    inner = Descent("restricted", RestrictedNewton(), StoppingRules(Verification.SELF), composite.product_read_count)
    return WorkingSet(inner, composite, problem.objective)


def _advance_unless_batched(
    batch_size: int, solver: WorkingSet, task: Task, run: RunState, state: WorkingSetState, step_limit: ArrayLike
) -> tuple[RunState, WorkingSetState]:
    # Under `vmap`, each element would need its own copy of the columns, and would wait for the others' iterations.
    if batch_size > 1:
        return run, state._replace(capacity_index=jnp.int32(len(solver.capacities)))
    with use_full_precision():  # a batching rule traces this function outside the driver's context
        for capacity_index in solver.compiled:
            run, state = solver._advance_at_capacity(capacity_index, task, run, state, step_limit)
    return run, state


@functools.partial(jit_cache.jit, static_argnums=(0,))
def _extract_matrix(composite: LinearComposite, objective: Tree) -> Tree:
    with use_full_precision():
        matrix, _ = composite.extract_arrays(lax.stop_gradient(objective))
        return matrix
