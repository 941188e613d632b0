"""`Descent`: runs one method, and tests for termination after each step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxgd._backend import batching, control_flow
from jaxgd._backend.scalar_packing import PackedTree, allocate_zeros
from jaxgd._certificate.minorant import MinorantAverage
from jaxgd._results.result import Status
from jaxgd._solvers import certification
from jaxgd._solvers.checkpoint.entries import (
    NEEDS_INIT_KEY,
    STAGE_INDEX_KEY,
    TERMINATION_SECTION,
    Checkpoint,
    Entries,
    has_section,
    make_entries,
)
from jaxgd._solvers.descent import steps
from jaxgd._solvers.descent.monitor import TerminationState
from jaxgd._solvers.descent.steps import MethodState
from jaxgd._solvers.descent.termination import StoppingRules, StopReason, Verification, check_convergence
from jaxgd._solvers.descent.tolerances import Tolerances
from jaxgd._solvers.history import record_step
from jaxgd._solvers.protocol import Solution, Solver, Stage, Task
from jaxgd._solvers.state import RunState
from jaxgd._solvers.status import set_status
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.methods import Method
from jaxgd.methods._base import Theorem

FIXED_STEP_STAGE_NAME = "plain"  # in stored keys and checksums, for every fixed-step method

# Below this objective cost, an accelerator takes a surplus step in less time than it tests the loop's predicate.
_MAX_COST_FOR_CHUNKING = 10**8
_LOOP_CHUNK_SIZE = 8


class RestartableSolver(Solver):
    """A solver that can minimise a sequence of functions, as the inner solver of another."""

    def restart(self, state: Tree, condition: Array) -> Tree:
        """Discards what `state` knows about the objective, if `condition` holds. The run stays in its stage."""
        raise NotImplementedError


class DescentState(NamedTuple):
    """All zeros is a valid state, which is initialised before the next step."""

    is_initialized: Array
    monitor: TerminationState
    method_state: PackedTree  # of a MethodState. It stays packed, because only a step reads it


class _LoopCarry(NamedTuple):
    run: RunState
    state: DescentState
    stop: StopReason


class Descent(RestartableSolver):
    """`cost` counts the numbers that one evaluation of the objective reads."""

    static = ("name", "rules", "cost")

    def __init__(self, name: str, method: Method, rules: StoppingRules, cost: int) -> None:
        self.name = name
        self.method = method
        self.rules = rules
        self.cost = cost

    def __repr__(self) -> str:
        return f"Descent({self.method!r})"

    @property
    def theorem(self) -> Theorem | None:
        return self.method.theorem

    def list_stages(self) -> list[Stage]:
        return [Stage(name=self.name, cost=self.cost, method=self.method)]

    def init(self, task: Task, run: RunState) -> None:
        return None

    def allocate(self, x: Array, state: DescentState | None) -> DescentState:
        return allocate_zeros(_create_state, self.method, x) if state is None else state

    def advance(
        self, task: Task, run: RunState, state: DescentState, step_limit: ArrayLike
    ) -> tuple[RunState, DescentState]:
        run, state, stop = self.take_steps(task, run, state, step_limit)
        run = certification.certify_after_steps(task, run, stop.has_stopped, self.certifies_each_step(task))
        run, state, delegates = self.test_candidate(task, run, state, stop)
        return mark_stalled(task, run, delegates), state

    def certifies_each_step(self, task: Task) -> bool:
        return steps.certifies_each_step(task, self.method)

    def take_steps(
        self, task: Task, run: RunState, state: DescentState, step_limit: ArrayLike, *, is_rarely_active: bool = False
    ) -> tuple[RunState, DescentState, StopReason]:
        """The first part of `advance`: steps until the method stops, and leaves the point to test as the incumbent.

        If `is_rarely_active`, most calls have no steps to take, and they do not touch the method's state, which may
        hold a matrix as large as the data.
        """
        is_active = self.can_advance(run, state, step_limit)
        inputs = (self, task, step_limit, is_active)
        carry = PackedTree(_LoopCarry(run=run, state=state, stop=StopReason.select_first()))
        run_loop = _run_loop_if_active if is_rarely_active else _run_loop
        if task.options.progress:  # one progress bar follows the whole batch, so the batch is not split
            carry = run_loop(inputs, carry)
        else:
            carry = batching.map_active_elements(is_active, run_loop, inputs, carry, rarely_active=is_rarely_active)
        run, state, stop = carry.unpack()

        restores_candidate = state.monitor.verification_step > 0
        if self.method.traits.is_nonmonotone:
            restores_candidate |= (run.candidate.value < run.incumbent.value) & ~stop.tolerance_met
        restores_candidate &= stop.has_finished & (run.status == Status.RUNNING)
        return run.replace_incumbent(tree.where(restores_candidate, run.candidate, run.incumbent)), state, stop

    def test_candidate(
        self, task: Task, run: RunState, state: DescentState, stop: StopReason
    ) -> tuple[RunState, DescentState, Array]:
        """The last part of `advance`: sets CONVERGED or begins a verification. Returns whether the method delegates."""
        traits = self.method.traits
        frank_wolfe_gap = np.inf
        may_verify = traits.can_escape_saddle and self.rules.verification != Verification.SELF
        if may_verify and task.options.stops_by_tolerance:
            frank_wolfe_gap = certification.compute_frank_wolfe_gap(task, run)
        tolerances = Tolerances.compute(run, state.monitor, task.options, traits.growth_order)
        decision = check_convergence(run, state.monitor, stop, self.rules, tolerances, task.options, frank_wolfe_gap)

        # After a verification, the method's state belongs to a point that was discarded.
        ends_verification = stop.has_finished & (state.monitor.verification_step > 0)
        sets_candidate = decision.begins_verification | ends_verification | decision.delegates
        run = set_status(run, (decision.converged, Status.CONVERGED))
        run = run._replace(
            candidate=tree.where(sets_candidate, run.incumbent, run.candidate),
            awaits_verification=stop.tolerance_met & (run.status == Status.RUNNING),
        )
        resumed_monitor = state.monitor.resume(decision.begins_verification)
        state = state._replace(monitor=tree.where(stop.has_finished, resumed_monitor, state.monitor))
        return run, self.restart(state, ends_verification), decision.delegates & (run.status == Status.RUNNING)

    def restart(self, state: DescentState, condition: Array) -> DescentState:
        return state._replace(is_initialized=state.is_initialized & ~condition)

    def get_result(self, run: RunState, state: Tree) -> Solution:
        if not self.method.traits.is_adaptive:
            return Solution(run)
        # `max_steps` may have been reached during a nonmonotone increase, or during a verification.
        candidate_is_lower = (run.status == Status.RUNNING) & (run.candidate.value < run.incumbent.value)
        return Solution(run._replace(incumbent=tree.where(candidate_is_lower, run.candidate, run.incumbent)))

    @property
    def _section(self) -> str:
        traits = self.method.traits
        return f"{self.name}.v{traits.version}" if traits.is_adaptive else FIXED_STEP_STAGE_NAME

    def save(self, state: DescentState) -> Entries:
        return (
            make_entries(TERMINATION_SECTION, state.monitor)
            | make_entries(self._section, state.method_state.unpack())
            | {STAGE_INDEX_KEY: np.int32(0), NEEDS_INIT_KEY: ~state.is_initialized}
        )

    def load(self, checkpoint: Checkpoint, x: Array, initial_state: None) -> DescentState | None:
        if not has_section(checkpoint.entries, self._section):
            return None
        method_state = checkpoint.read_required(self._section, MethodState.create_initial(self.method, x))
        fixed_step = method_state.fixed_step
        if fixed_step is not None:
            average = tree.where(checkpoint.is_exact, fixed_step.average, MinorantAverage.create_empty(x))
            method_state = method_state._replace(fixed_step=fixed_step._replace(average=average))
        # The cutting planes of the bundle method are a certificate, so a method that can verify starts again.
        is_valid = checkpoint.is_exact | (not self.method.traits.can_verify)
        return DescentState(
            is_initialized=is_valid & ~checkpoint.needs_init,
            monitor=checkpoint.read_if_exact(TERMINATION_SECTION, TerminationState.create_initial(x)),
            method_state=PackedTree(method_state),
        )


def mark_stalled(task: Task, run: RunState, delegates: Array) -> RunState:
    """Ends the run if its last method `delegates`. With tol=0, that method continues until `max_steps`."""
    return set_status(run, (delegates & (task.options.tol > 0), Status.STALLED))


@jax.jit
def _create_state(method: Method, x: Array) -> DescentState:
    return DescentState(
        is_initialized=jnp.array(True),
        monitor=TerminationState.create_initial(x),
        method_state=PackedTree(MethodState.create_initial(method, x)),
    )


_LoopInputs = tuple[Descent, Task, ArrayLike, Array]  # with the step limit, and whether there is a step to take


def _run_loop_if_active(inputs: _LoopInputs, carry: PackedTree) -> PackedTree:
    *_, is_active = inputs
    return control_flow.cond_any(is_active, lambda carry: _run_loop(inputs, carry), carry)


def _run_loop(inputs: _LoopInputs, carry: PackedTree) -> PackedTree:
    solver, task, step_limit, is_active = inputs
    method = solver.method
    traits = method.traits
    run, state, stop = carry.unpack()
    state = tree.where(is_active & ~state.is_initialized, _create_state(method, run.x), state)

    def cond_fun(carry: PackedTree) -> Array:
        run, state, stop = carry.unpack()
        return solver.can_advance(run, state, step_limit) & ~stop.has_stopped

    def body_fun(carry: PackedTree) -> PackedTree:
        run, state, _ = carry.unpack()
        step = steps.take_adaptive_step if traits.is_adaptive else steps.take_fixed_steps
        run, monitor, method_state, stop = step(
            task, method, solver.rules, run, state.monitor, state.method_state.unpack()
        )
        if method_state.fixed_step is None:
            may_be_last = stop.has_stopped | (run.status != Status.RUNNING)
            run = record_step(task, run, run.incumbent.x, run.incumbent.value, may_be_last)
        else:
            run = record_step(task, run, method_state.fixed_step.last_point.x, run.last_value, jnp.array(True))
        state = state._replace(monitor=monitor, method_state=PackedTree(method_state))
        return PackedTree(_LoopCarry(run=run, state=state, stop=stop))

    # The body of a fixed-step method has a loop of its own.
    is_chunked = traits.is_adaptive and traits.has_cheap_step and solver.cost < _MAX_COST_FOR_CHUNKING
    carry = PackedTree(_LoopCarry(run=run, state=state, stop=stop))
    return control_flow.while_loop(cond_fun, body_fun, carry, _LOOP_CHUNK_SIZE if is_chunked else 1)
