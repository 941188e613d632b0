"""`Cascade`: descent methods in a fixed order, each from the incumbent of the one before it.

A run moves only forward, when its method delegates, to the first later stage that suits the reason. It ends when a
stage has accepted a candidate, or as STALLED when none is left.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._results.result import Status
from jaxgd._solvers import certification
from jaxgd._solvers.checkpoint.entries import STAGE_INDEX_KEY, Checkpoint, Entries, select_entries
from jaxgd._solvers.descent.solver import Descent, RestartableSolver, mark_stalled
from jaxgd._solvers.descent.termination import StopReason
from jaxgd._solvers.protocol import Solution, Stage, Task
from jaxgd._solvers.state import RunState
from jaxgd._utils.tree import Tree


class CascadeState(NamedTuple):
    stage_index: Array
    stages: list[Tree]


class Cascade(RestartableSolver):
    """A stage whose name is in `verify_only` is skipped unless the stage before it has met its tolerance."""

    static = ("verify_only", "compiled")

    def __init__(self, stages: list[Descent], verify_only: tuple[str, ...] = ()) -> None:
        self.stages = stages
        self.verify_only = verify_only
        self.compiled = tuple(range(len(stages)))

    def __repr__(self) -> str:
        return f"Cascade({', '.join(map(repr, self.stages))})"

    def list_stages(self) -> list[Stage]:
        return [stage for index in self.compiled for stage in self.stages[index].list_stages()]

    def init(self, task: Task, run: RunState) -> CascadeState:
        return CascadeState(stage_index=jnp.int32(0), stages=[None] * len(self.stages))

    def can_advance(self, run: RunState, state: CascadeState, step_limit: ArrayLike) -> ArrayLike:
        return super().can_advance(run, state, step_limit) & (state.stage_index <= self.compiled[-1])

    def advance(
        self, task: Task, run: RunState, state: CascadeState, step_limit: ArrayLike
    ) -> tuple[RunState, CascadeState]:
        """Runs the parts of `Descent.advance` for the current stage. The others get no steps, and so change nothing.

        All stages share one copy of the certificate, which can take as long to compile as a method.
        """
        states = list(state.stages)
        stops = {}
        has_stopped = jnp.array(False)
        for index in self.compiled:
            limit = jnp.where(state.stage_index == index, step_limit, 0)
            run, states[index], stops[index] = self.stages[index].take_steps(
                task, run, states[index], limit, is_rarely_active=index > 0 and len(self.compiled) > 1
            )
            has_stopped |= stops[index].has_stopped
        is_gap_current = all(self.stages[index].certifies_each_step(task) for index in self.compiled)
        run = certification.certify_after_steps(task, run, has_stopped, is_gap_current)

        next_index = state.stage_index
        awaits_verification = jnp.array(False)
        for index, stop in stops.items():
            run, states[index], delegates = self.stages[index].test_candidate(task, run, states[index], stop)
            successor = self._find_successor(index, stop)
            next_index = jnp.where(delegates, successor, next_index)
            run = mark_stalled(task, run, delegates & (successor == index))
            awaits_verification |= stop.tolerance_met & (run.status == Status.RUNNING)
        return run._replace(awaits_verification=awaits_verification), CascadeState(
            stage_index=next_index, stages=states
        )

    def _find_successor(self, index: int, stop: StopReason) -> Array:
        """Returns the first stage after `index` that suits the reason for which it stopped, or else `index`."""
        successor = jnp.int32(index)
        for later_index in range(len(self.stages) - 1, index, -1):
            stage = self.stages[later_index]
            is_suitable = ~stop.is_nonsmooth | (stage.method.traits.growth_order == 1)
            if stage.name in self.verify_only:
                is_suitable &= stop.tolerance_met
            successor = jnp.where(is_suitable, later_index, successor)
        return successor

    def restart(self, state: CascadeState, condition: Array) -> CascadeState:
        """Keeps the stage, so that after one candidate of a first-order stage, Newton's method solves the rest."""
        stages = zip(self.stages, state.stages, strict=True)
        return state._replace(stages=[None if own is None else stage.restart(own, condition) for stage, own in stages])

    def get_result(self, run: RunState, state: CascadeState) -> Solution:
        return self.stages[0].get_result(run, state.stages[0])

    def specialize(self, state: CascadeState) -> Self:
        return self._replace(compiled=(int(state.stage_index),))

    def allocate(self, x: Array, state: CascadeState) -> CascadeState:
        stages = [
            stage.allocate(x, state.stages[index]) if index in self.compiled else None
            for index, stage in enumerate(self.stages)
        ]
        return state._replace(stages=stages)

    def save(self, state: CascadeState) -> Entries:
        alternatives = [stage.save(own) for stage, own in zip(self.stages, state.stages, strict=True)]
        return select_entries(state.stage_index, alternatives) | {STAGE_INDEX_KEY: state.stage_index}

    def load(self, checkpoint: Checkpoint, x: Array, initial_state: CascadeState) -> CascadeState:
        stages = []
        for index, stage in enumerate(self.stages):
            needs_init = checkpoint.needs_init | (checkpoint.stage_index != index)
            stages.append(stage.load(checkpoint._replace(needs_init=needs_init), x, None))
        return CascadeState(stage_index=checkpoint.stage_index, stages=stages)
