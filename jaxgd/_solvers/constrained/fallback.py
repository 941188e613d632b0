"""`Fallback`: one solver, and if that stalls, the augmented Lagrangian method from its iterate and multipliers.

A traced call must compile both in advance. It leaves out the second unless the first `needs_fallback`.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._backend import control_flow
from jaxgd._backend.scalar_packing import PackedTree
from jaxgd._certificate.minorant import Assumptions
from jaxgd._results.result import Status
from jaxgd._solvers.checkpoint.entries import STAGE_INDEX_KEY, Checkpoint, Entries, select_entries
from jaxgd._solvers.constrained.augmented_lagrangian import AugmentedLagrangian, AugmentedLagrangianState
from jaxgd._solvers.constrained.pdhg import PDHG
from jaxgd._solvers.interior_point.solver import InteriorPoint
from jaxgd._solvers.protocol import Solution, Solver, Stage, Task
from jaxgd._solvers.state import RunState
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree


class FallbackState(NamedTuple):
    has_fallen_back: Array
    first: Tree  # with the field `kkt`
    second: AugmentedLagrangianState


class Fallback(Solver):
    static = ("compiles_first", "compiles_second")

    def __init__(self, first: PDHG | InteriorPoint, second: AugmentedLagrangian) -> None:
        self.first = first
        self.second = second
        self.compiles_first = True
        self.compiles_second = True

    @property
    def default_max_steps(self) -> int:  # type: ignore[override]
        return max(self.first.default_max_steps, self.second.default_max_steps)

    def needs_fallback(self, assumptions: Assumptions) -> bool:
        return self.first.needs_fallback(assumptions)

    def prepare_differentiation(self) -> Self:
        return self._replace(first=self.first.prepare_differentiation())

    def __repr__(self) -> str:
        return f"Fallback({self.first!r}, {self.second!r})"

    def list_stages(self) -> list[Stage]:
        return self.first.list_stages() * self.compiles_first + self.second.list_stages() * self.compiles_second

    def init(self, task: Task, run: RunState) -> FallbackState:
        return FallbackState(
            has_fallen_back=jnp.array(False), first=self.first.init(task, run), second=self.second.init(task, run)
        )

    def _can_advance_first(self, run: RunState, state: FallbackState, step_limit: ArrayLike) -> ArrayLike:
        return self.compiles_first & ~state.has_fallen_back & self.first.can_advance(run, state.first, step_limit)

    def _can_advance_second(self, run: RunState, state: FallbackState, step_limit: ArrayLike) -> ArrayLike:
        return self.compiles_second & state.has_fallen_back & self.second.can_advance(run, state.second, step_limit)

    def can_advance(self, run: RunState, state: FallbackState, step_limit: ArrayLike) -> ArrayLike:
        return self._can_advance_first(run, state, step_limit) | self._can_advance_second(run, state, step_limit)

    def advance(
        self, task: Task, run: RunState, state: FallbackState, step_limit: ArrayLike
    ) -> tuple[RunState, FallbackState]:
        def advance_if(condition: ArrayLike, solver: Solver, run: RunState, own_state: Tree) -> tuple[RunState, Tree]:
            def advance_packed(carry: PackedTree) -> PackedTree:
                run, own_state = carry.unpack()
                return PackedTree(solver.advance(task, run, own_state, step_limit))

            if not (self.compiles_first and self.compiles_second):  # then the driver has tested the condition
                return solver.advance(task, run, own_state, step_limit)
            return control_flow.cond_any(condition, advance_packed, PackedTree((run, own_state))).unpack()

        if self.compiles_first and self.compiles_second and not self.needs_fallback(task.assumptions):
            run, first_state = self.first._replace(has_fallback=False).advance(task, run, state.first, step_limit)
            return run, state._replace(has_fallen_back=jnp.array(False), first=first_state)
        if self.compiles_first:
            is_active = self._can_advance_first(run, state, step_limit)
            run, first_state = advance_if(is_active, self.first, run, state.first)
            falls_back = is_active & (run.status == Status.STALLED)
            run = run.restart_at(run.incumbent.x, falls_back)
            run = run._replace(status=jnp.where(falls_back, Status.RUNNING.value, run.status))
            state = FallbackState(
                has_fallen_back=state.has_fallen_back | falls_back,
                first=first_state,
                second=self.second.warm_start(state.second, first_state.kkt, falls_back),
            )
        if self.compiles_second:
            is_active = self._can_advance_second(run, state, step_limit)
            run, second_state = advance_if(is_active, self.second, run, state.second)
            state = state._replace(second=second_state)
        return run, state

    def finish(self, task: Task, run: RunState, state: FallbackState) -> tuple[RunState, FallbackState]:
        if not self.compiles_first:
            return run, state
        finished_run, first_state = self.first.finish(task, run, state.first)
        return tree.where(state.has_fallen_back, run, finished_run), state._replace(first=first_state)

    def get_result(self, run: RunState, state: FallbackState) -> Solution:
        return tree.where(state.has_fallen_back, state.second.kkt, state.first.kkt).make_solution(run)

    def specialize(self, state: FallbackState) -> Self:
        has_fallen_back = bool(state.has_fallen_back)
        second = self.second.specialize(state.second)
        return self._replace(second=second, compiles_first=not has_fallen_back, compiles_second=has_fallen_back)

    def allocate(self, x: Array, state: FallbackState) -> FallbackState:
        second_state = self.second.allocate(x, state.second) if self.compiles_second else state.second
        return state._replace(first=self.first.allocate(x, state.first), second=second_state)

    def save(self, state: FallbackState) -> Entries:
        second_entries = self.second.save(state.second)
        second_entries[STAGE_INDEX_KEY] = second_entries[STAGE_INDEX_KEY] + 1
        return select_entries(state.has_fallen_back, [self.first.save(state.first), second_entries])

    def load(self, checkpoint: Checkpoint, x: Array, initial_state: FallbackState) -> FallbackState:
        has_fallen_back = checkpoint.stage_index > 0
        second_checkpoint = checkpoint._replace(
            is_exact=checkpoint.is_exact & has_fallen_back,
            stage_index=jnp.maximum(checkpoint.stage_index - 1, 0),
            needs_init=checkpoint.needs_init | ~has_fallen_back,
        )
        return FallbackState(
            has_fallen_back=has_fallen_back,
            first=self.first.load(checkpoint, x, initial_state.first),
            second=self.second.load(second_checkpoint, x, initial_state.second),
        )
