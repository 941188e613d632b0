"""`Verified`: the user's method, whose candidates a second-order method verifies.

The verifier runs on a copy of the run, so that its iterates count as evaluations but not as steps. With ε the
suboptimality tolerance, it ends in one of three ways:

    it finds a value lower by ε   the user's method continues: from that point if it is adaptive, and otherwise from
                                  its own, until it has reached that value itself
    it converges                  CONVERGED
    it stalls or takes 100 steps  STALLED
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._backend import control_flow
from jaxgd._results.result import Status
from jaxgd._solvers import certification
from jaxgd._solvers.checkpoint.entries import NEEDS_INIT_KEY, STAGE_INDEX_KEY, Checkpoint, Entries
from jaxgd._solvers.descent.monitor import TerminationState
from jaxgd._solvers.descent.solver import Descent, DescentState, RestartableSolver, mark_stalled
from jaxgd._solvers.descent.tolerances import Tolerances
from jaxgd._solvers.protocol import Solution, Stage, Task
from jaxgd._solvers.state import RunState
from jaxgd._solvers.status import set_status
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.methods._base import Theorem

_MAX_VERIFIER_STEPS = 100


class VerifiedState(NamedTuple):
    has_candidate: Array  # that the verifier has yet to see
    main: Tree


class Verified(RestartableSolver):
    static = ("compiles_main", "compiles_verifier")

    def __init__(self, main: Descent, verifier: Descent) -> None:
        self.main = main
        self.verifier = verifier
        self.compiles_main = True
        self.compiles_verifier = True

    def __repr__(self) -> str:
        return f"Verified({self.main!r}, {self.verifier!r})"

    @property
    def theorem(self) -> Theorem | None:
        return self.main.theorem

    def list_stages(self) -> list[Stage]:
        return self.main.list_stages() * self.compiles_main + self.verifier.list_stages() * self.compiles_verifier

    def init(self, task: Task, run: RunState) -> VerifiedState:
        return VerifiedState(has_candidate=jnp.array(False), main=None)

    def can_advance(self, run: RunState, state: VerifiedState, step_limit: ArrayLike) -> ArrayLike:
        can_step = self.main.can_advance(run, state.main, step_limit) & ~state.has_candidate & self.compiles_main
        can_verify = (run.status == Status.RUNNING.value) & state.has_candidate & self.compiles_verifier
        return can_step | can_verify

    def advance(
        self, task: Task, run: RunState, state: VerifiedState, step_limit: ArrayLike
    ) -> tuple[RunState, VerifiedState]:
        run = run._replace(awaits_verification=jnp.array(False))
        if self.compiles_verifier:
            run, state = self._verify_candidate(task, run, state)
        if not self.compiles_main:
            return run, state

        run, main_state, stop = self.main.take_steps(task, run, state.main, step_limit)
        run = certification.certify_after_steps(task, run, stop.has_stopped, self.main.certifies_each_step(task))
        run, main_state, delegates = self.main.test_candidate(task, run, main_state, stop)
        tolerance = self._compute_tolerance(task, run, main_state)
        missed_target = delegates & stop.stalled & (run.incumbent.value > run.target_value + tolerance)
        run = mark_stalled(task, run, missed_target)
        return run, VerifiedState(has_candidate=delegates & ~missed_target, main=main_state)

    def _compute_tolerance(self, task: Task, run: RunState, state: DescentState) -> Array:
        return Tolerances.compute(run, state.monitor, task.options, self.main.method.traits.growth_order).suboptimality

    def _verify_candidate(self, task: Task, run: RunState, state: VerifiedState) -> tuple[RunState, VerifiedState]:
        main_state = state.main
        value_limit = run.incumbent.value - self._compute_tolerance(task, run, main_state)
        trial = self._run_verifier(task, run, state.has_candidate, value_limit)

        improved = state.has_candidate & (trial.incumbent.value < value_limit)
        has_failed = state.has_candidate & (trial.status > Status.STALLED)
        restarts = improved & self.main.method.traits.is_adaptive
        run = run.replace_incumbent(tree.where(restarts | has_failed, trial.incumbent, run.incumbent))
        run = run._replace(
            candidate=tree.where(restarts, run.incumbent, run.candidate),
            target_value=jnp.where(improved, trial.incumbent.value, run.target_value),
            evaluations=trial.evaluations,
            status=jnp.where(has_failed, trial.status, run.status),
        )
        ends_run = state.has_candidate & ~improved & (task.options.tol > 0)
        is_verified = trial.status == Status.CONVERGED
        run = set_status(run, (ends_run & is_verified, Status.CONVERGED), (ends_run, Status.STALLED))

        monitor = tree.where(state.has_candidate, TerminationState.create_initial(run.x), main_state.monitor)
        main_state = self.main.restart(main_state._replace(monitor=monitor), restarts)
        return run, VerifiedState(has_candidate=jnp.array(False), main=main_state)

    def _run_verifier(self, task: Task, run: RunState, is_active: Array, value_limit: Array) -> RunState:
        """Returns a copy of `run` after the verifier's steps. Its status is RUNNING if it reached either limit."""
        options = task.options._replace(history_interval=0, progress=False, x_norm_limit=None, value_limit=value_limit)
        task = task._replace(options=options)
        step_limit = jnp.where(is_active, _MAX_VERIFIER_STEPS, 0)

        def cond_fun(carry: tuple[RunState, DescentState]) -> Array:
            trial, state = carry
            return self.verifier.can_advance(trial, state, step_limit) & (trial.incumbent.value >= value_limit)

        def body_fun(carry: tuple[RunState, DescentState]) -> tuple[RunState, DescentState]:
            trial, state, stop = self.verifier.take_steps(task, *carry, step_limit)
            trial, state, delegates = self.verifier.test_candidate(task, trial, state, stop)
            return mark_stalled(task, trial, delegates), state

        # Without a gap, only the verifier's own evidence accepts the candidate.
        trial = run._replace(steps=jnp.int32(0), gap=jnp.full_like(run.gap, jnp.inf), history=None)
        carry = (trial, self.verifier.allocate(run.x, None))
        trial, _ = control_flow.while_loop(cond_fun, body_fun, carry, pack_scalars=True)
        return trial

    def restart(self, state: VerifiedState, condition: Array) -> VerifiedState:
        main_state = None if state.main is None else self.main.restart(state.main, condition)
        return VerifiedState(has_candidate=state.has_candidate & ~condition, main=main_state)

    def get_result(self, run: RunState, state: VerifiedState) -> Solution:
        return self.main.get_result(run, state.main)

    def specialize(self, state: VerifiedState) -> Self:
        return self._replace(compiles_main=not state.has_candidate, compiles_verifier=bool(state.has_candidate))

    def allocate(self, x: Array, state: VerifiedState) -> VerifiedState:
        return state._replace(main=self.main.allocate(x, state.main))

    def save(self, state: VerifiedState) -> Entries:
        entries = self.main.save(state.main)
        needs_init = entries[NEEDS_INIT_KEY] | state.has_candidate
        return entries | {STAGE_INDEX_KEY: state.has_candidate.astype("int32"), NEEDS_INIT_KEY: needs_init}

    def load(self, checkpoint: Checkpoint, x: Array, initial_state: VerifiedState) -> VerifiedState:
        has_candidate = checkpoint.stage_index > 0
        checkpoint = checkpoint._replace(
            needs_init=checkpoint.needs_init & ~has_candidate
        )  # `save` sets it for the verifier
        return VerifiedState(has_candidate=has_candidate, main=self.main.load(checkpoint, x, None))
