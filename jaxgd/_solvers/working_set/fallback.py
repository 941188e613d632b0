"""`FullProblemFallback`: the working-set method, and if that fails, a solver of the full problem from its iterate."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._certificate.minorant import Assumptions
from jaxgd._problem.problem import Problem
from jaxgd._solvers.checkpoint.entries import Entries
from jaxgd._solvers.options import SolverOptions
from jaxgd._solvers.protocol import Solution, Solver, Stage, Task
from jaxgd._solvers.state import RunState
from jaxgd._solvers.working_set.eligibility import find_eligible_composite
from jaxgd._solvers.working_set.solver import WorkingSet, WorkingSetState, make_working_set_solver
from jaxgd._utils.tree import Tree


class FullProblemFallbackState(NamedTuple):
    working_set: WorkingSetState
    full: Tree


class FullProblemFallback(Solver):
    """Its stored state is that of `full`, which is therefore the solver that resumes the run."""

    static = ("compiles_working_set", "compiles_full")

    def __init__(self, working_set: WorkingSet, full: Solver) -> None:
        self.working_set = working_set
        self.full = full
        self.compiles_working_set = True
        self.compiles_full = True

    def __repr__(self) -> str:
        return f"FullProblemFallback({self.working_set!r}, {self.full!r})"

    def list_stages(self) -> list[Stage]:
        return self.working_set.list_stages() * self.compiles_working_set + self.full.list_stages() * self.compiles_full

    def init(self, task: Task, run: RunState) -> FullProblemFallbackState:
        return FullProblemFallbackState(working_set=self.working_set.init(task, run), full=self.full.init(task, run))

    def can_advance(self, run: RunState, state: FullProblemFallbackState, step_limit: ArrayLike) -> ArrayLike:
        can_restrict = self.compiles_working_set & self.working_set.can_advance(run, state.working_set, step_limit)
        has_failed = self.working_set.has_failed(state.working_set)
        return can_restrict | (self.compiles_full & has_failed & self.full.can_advance(run, state.full, step_limit))

    def advance(
        self, task: Task, run: RunState, state: FullProblemFallbackState, step_limit: ArrayLike
    ) -> tuple[RunState, FullProblemFallbackState]:
        working_set_state, full_state = state
        if self.compiles_working_set:
            run, working_set_state = self.working_set.advance(task, run, working_set_state, step_limit)
        if self.compiles_full:  # it gets no steps until the working-set method has failed
            full_step_limit = jnp.where(self.working_set.has_failed(working_set_state), step_limit, 0)
            run, full_state = self.full.advance(task, run, full_state, full_step_limit)
        return run, FullProblemFallbackState(working_set=working_set_state, full=full_state)

    def get_result(self, run: RunState, state: FullProblemFallbackState) -> Solution:
        return self.full.get_result(run, state.full)

    def specialize(self, state: FullProblemFallbackState) -> Self:
        if self.working_set.has_failed(state.working_set):
            return self._replace(full=self.full.specialize(state.full), compiles_working_set=False)
        return self._replace(working_set=self.working_set.specialize(state.working_set), compiles_full=False)

    def allocate(self, x: Array, state: FullProblemFallbackState) -> FullProblemFallbackState:
        return state._replace(full=self.full.allocate(x, state.full)) if self.compiles_full else state

    def save(self, state: FullProblemFallbackState) -> Entries:
        return self.full.save(state.full)


def add_working_sets(solver: Solver, problem: Problem, assumptions: Assumptions, options: SolverOptions) -> Solver:
    """Returns `solver`, preceded by the working-set method if that suits the problem."""
    composite = find_eligible_composite(problem, assumptions, options)
    return solver if composite is None else FullProblemFallback(make_working_set_solver(problem, composite), solver)
