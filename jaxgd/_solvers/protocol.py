"""The protocol that every solver of `minimize` implements, so that solvers nest and one driver runs them all.

A solver transforms a `RunState`, which all solvers of a run share, and keeps whatever else it needs in a state of its
own, as an optax transformation does with its updates. An outer solver holds the inner one's state without reading it,
and the inner solver does not know that it is nested. `selection.select_solver` builds an expression such as

    Fallback(PDHG(), AugmentedLagrangian(Cascade(Descent(spectral_gradient()), Descent(newton()))))
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._certificate.minorant import Assumptions
from jaxgd._problem.problem import Problem
from jaxgd._results.result import Result, Status
from jaxgd._solvers.checkpoint.entries import Checkpoint, Entries
from jaxgd._solvers.options import DEFAULT_MAX_STEPS, SolverOptions
from jaxgd._solvers.state import RunState
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree
from jaxgd.methods._base import Method, Theorem


class Metrics(NamedTuple):
    """What the history and the progress bar show for an iterate."""

    value: Array
    gap: Array
    violation: Array


class Task(NamedTuple):
    """The inputs that stay constant while a solver advances."""

    problem: Problem
    assumptions: Assumptions
    options: SolverOptions
    start_step: ArrayLike  # the step count at the start of this call of `minimize`
    end_step: ArrayLike  # and at its end, unless the run terminates first
    compute_metrics: Callable[[Array], Metrics] | None = None  # of the original problem, during a subproblem

    @property
    def can_certify(self) -> bool:
        return self.assumptions.can_certify(self.problem.geometry)


class Solution(NamedTuple):
    """What a solver reports. The incumbent and the gap of `run` are those of the task's own problem."""

    run: RunState
    multipliers: Array | None = None
    violation: Array | None = None


class Stage(NamedTuple):
    """A solver that takes steps itself. A run passes through its stages in order, and can skip some."""

    name: str  # in stored keys and checksums; empty if the stage stores no state
    cost: int  # the numbers that one step reads
    method: Method | None  # None for PDHG and working sets


class Solver(Node):
    """The driver calls `advance` for as long as `can_advance` holds."""

    default_max_steps = DEFAULT_MAX_STEPS

    @property
    def theorem(self) -> Theorem | None:
        """The guarantee that fixes the length of the run, if the user's method has one."""
        return None

    def list_stages(self) -> list[Stage]:
        """Returns the stages that `advance` compiles."""
        raise NotImplementedError

    def init(self, task: Task, run: RunState) -> Tree:
        """Returns the state before the first step. Large parts are None until `allocate` is called."""
        raise NotImplementedError

    def can_advance(self, run: RunState, state: Tree, step_limit: ArrayLike) -> ArrayLike:
        """Returns whether `advance` has work to do. It also accepts NumPy scalars, and then launches no kernel."""
        return (run.status == Status.RUNNING.value) & (run.steps < step_limit)

    def advance(self, task: Task, run: RunState, state: Tree, step_limit: ArrayLike) -> tuple[RunState, Tree]:
        """Takes steps until the run has a status, a termination test is due, or it has reached `step_limit`.

        The iterates must not depend on `step_limit`, by which the driver only divides the run into chunks. A solver
        that steps in blocks may finish its block, but never passes `task.end_step`.
        """
        raise NotImplementedError

    def finish(self, task: Task, run: RunState, state: Tree) -> tuple[RunState, Tree]:
        """Computes what only the result needs, after the last `advance` of a chunk. XLA removes it if it is unused."""
        return run, state

    def get_result(self, run: RunState, state: Tree) -> Solution:
        """Returns what to report if the run ends here."""
        raise NotImplementedError

    def needs_fallback(self, assumptions: Assumptions) -> bool:
        """Returns whether a stall is likely enough that a traced call should compile a solver to continue with."""
        return True

    def prepare_differentiation(self) -> Self:
        """Returns the solver to run for a derivative. Its stored state may hold more, for the derivative rule."""
        return self

    def validate_result(self, result: Result) -> None:
        """Raises ValueError if an eager run has shown that the solver does not support its problem."""

    def specialize(self, state: Tree) -> Self:
        """Returns a solver that compiles only the stage that `state`, which is on the host, has reached."""
        return self

    def allocate(self, x: Array, state: Tree) -> Tree:
        """Fills in the state of the stages that `advance` compiles, and drops that of stages that the run has left."""
        return state

    def save(self, state: Tree) -> Entries:
        """Returns the entries of `result.state` for an allocated state."""
        raise NotImplementedError

    def load(self, checkpoint: Checkpoint, x: Array, initial_state: Tree) -> Tree:
        """Returns `initial_state`, with as much read from `checkpoint` as is still valid."""
        raise NotImplementedError


def make_task(problem: Problem, assumptions: Assumptions, options: SolverOptions, start_step: Array) -> Task:
    """Returns a task that ends `options.max_steps` after `start_step`, or at the largest step count."""
    end_step = start_step + jnp.minimum(options.max_steps, jnp.iinfo(jnp.int32).max - start_step)
    return Task(problem=problem, assumptions=assumptions, options=options, start_step=start_step, end_step=end_step)
