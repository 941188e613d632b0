"""The driver of `minimize`, which runs any `Solver`:

    while solver.can_advance(run, state, step_limit):
        run, state = solver.advance(task, run, state, step_limit)

Under a JAX transformation this is one compiled loop. An eager call compiles a stage only when the run reaches it, and
returns to Python after each chunk of steps, for Ctrl-C and the progress bar.
"""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgd._backend import control_flow, jit_cache
from jaxgd._backend.precision import use_full_precision
from jaxgd._backend.scalar_packing import PackedTree
from jaxgd._certificate.minorant import Assumptions
from jaxgd._problem.problem import Problem, perturb_start_point
from jaxgd._results.result import Result, Status
from jaxgd._solvers import progress_callback
from jaxgd._solvers.checkpoint import restore
from jaxgd._solvers.checkpoint.checksum import UNKNOWN_CHECKSUMS, Checksums, compute_checksums
from jaxgd._solvers.chunking import NO_STEP_LIMIT, ChunkSizer
from jaxgd._solvers.history import allocate_history
from jaxgd._solvers.options import SolverOptions
from jaxgd._solvers.protocol import Solution, Solver, Stage, Task, make_task
from jaxgd._solvers.state import RunState
from jaxgd._solvers.status import compute_final_status, set_status
from jaxgd._utils import progress_bar, tree
from jaxgd._utils.tree import Tree

_MAX_FIRST_CHUNK_CHEAP_STEPS = 512
_MAX_FIRST_CHUNK_COSTLY_STEPS = 32
_MIN_COPIED_SIZE = 10**5  # a smaller array is copied in less time than `device_put` takes


def solve(
    problem: Problem,
    assumptions: Assumptions,
    options: SolverOptions,
    solver: Solver,
    x0: Tree,
    stored: Mapping[str, Array] | None,
) -> Result:
    """Runs `solver` from `x0`, or from the `stored` state of an earlier result."""
    stored = restore.validate_stored_state(stored, solver)
    problem = _copy_to_device(problem)
    carry, checksums = _initialize_run(problem, assumptions, options, solver, x0, stored)
    run, state, end_step = carry.unpack()
    task = Task(problem=problem, assumptions=assumptions, options=options, start_step=run.steps, end_step=end_step)
    if tree.is_traced((carry, task, solver)):
        carry, result = _run_chunk(task, solver, PackedTree((run, state)), NO_STEP_LIMIT)
        run, state = carry.unpack()
    else:
        run, state, result = _run_in_chunks(task, solver, run, state)
    if options.progress:
        completed = result.steps - task.start_step
        progress_callback.report_progress(completed, options.max_steps, result.value, result.gap, finished=True)
    stored = restore.pack_run(run, checksums) | restore.pack_solver_state(solver, run.x, state)
    return dataclasses.replace(result, history=run.history, state=stored)


def _copy_to_device(problem: Problem) -> Problem:
    """Copies NumPy data once, because each compiled call would copy it again."""
    leaves = tree.leaves(problem)
    has_host_data = any(isinstance(leaf, np.ndarray) and leaf.size >= _MIN_COPIED_SIZE for leaf in leaves)
    return jax.device_put(problem) if has_host_data and jax.device_count() == 1 else problem


def run_to_termination(task: Task, solver: Solver, run: RunState, state: Tree) -> tuple[RunState, Tree]:
    """Returns the end of a run that is nested in a compiled function."""
    return _run_until(task, solver, run, state, task.end_step).unpack()


def cast_parameters[S: Solver](task: Task, solver: S, dtype: np.dtype) -> tuple[Task, S]:
    """Casts the floats of the assumptions, the options and the solver to the working `dtype`."""
    assumptions, options, solver = tree.cast_floats((task.assumptions, task.options, solver), dtype)
    return task._replace(assumptions=assumptions, options=options), solver


@jit_cache.jit
def _initialize_run(
    problem: Problem,
    assumptions: Assumptions,
    options: SolverOptions,
    solver: Solver,
    x0: Tree,
    stored: Mapping[str, Array] | None,
) -> tuple[PackedTree, Checksums]:
    """Returns the run, the solver's state and the step count at which this call ends; and the problem's checksums."""
    with use_full_precision():
        geometry = problem.geometry
        has_constraints = problem.constraint_system is not None
        stages = solver.list_stages()
        stage_names = [stage.name for stage in stages]
        # A stage without a name stores no state. Its run cannot be continued exactly, so the data need not be hashed.
        checksums = compute_checksums(problem, assumptions, stage_names) if all(stage_names) else UNKNOWN_CHECKSUMS
        assumptions, options, solver = tree.cast_floats((assumptions, options, solver), tree.get_working_dtype(x0))
        flat_x0 = geometry.layout.flatten(x0)
        starts = jnp.stack([flat_x0, perturb_start_point(flat_x0)])
        method = stages[0].method
        method_projects_start = not has_constraints and method is not None and method.traits.projects_initial_point
        x, perturbed_x = starts if method_projects_start else lax.map(geometry.project, starts)
        run = RunState.create_initial(flat_x0, x, perturbed_x)

        checkpoint = None
        if stored is not None:
            has_theorem = solver.theorem is not None
            run, checkpoint, multipliers = restore.restore_run(problem, stored, run, checksums, has_theorem)
            if options.initial_multipliers is None:
                options = options._replace(initial_multipliers=multipliers)
        task = make_task(problem, assumptions, options, run.steps)
        state = solver.init(task, run)
        if checkpoint is not None:
            state = solver.load(checkpoint, x, state)

        if options.max_gap is not None and not assumptions.bounds_optimum:
            run = set_status(run, (geometry.compute_diameter(x) == jnp.inf, Status.NO_PROOF))
        run = run._replace(history=allocate_history(options, x, has_violation=has_constraints))
        theorem = solver.theorem
        end_step = task.end_step if theorem is None else jnp.minimum(task.end_step, theorem.steps)
        return PackedTree((run, state, end_step)), checksums


def _run_in_chunks(task: Task, solver: Solver, run: RunState, state: Tree) -> tuple[RunState, Tree, Result]:
    """Runs eagerly, with one compiled call for each chunk of one stage's steps."""
    chunk_sizers = {stage.name: _make_chunk_sizer(stage) for stage in solver.list_stages()}
    while True:
        specialized = solver.specialize(state)
        chunk_sizer = chunk_sizers[specialized.list_stages()[0].name]
        carry = PackedTree((run, specialized.allocate(run.x, state)))
        carry, result = _run_chunk(task, specialized, carry, chunk_sizer.start_chunk(int(run.steps)))
        run, state = carry.unpack()  # waits for the device, so it precedes the timing
        chunk_sizer.finish_chunk()
        progress_bar.update_progress(
            run.steps - task.start_step, task.end_step - task.start_step, "step", value=result.value, gap=result.gap
        )
        if not solver.can_advance(run, state, task.end_step):
            return run, state, result


def _make_chunk_sizer(stage: Stage) -> ChunkSizer:
    has_cheap_step = stage.method is None or stage.method.traits.has_cheap_step
    return ChunkSizer(stage.cost, _MAX_FIRST_CHUNK_CHEAP_STEPS if has_cheap_step else _MAX_FIRST_CHUNK_COSTLY_STEPS)


@jit_cache.jit
def _run_chunk(task: Task, solver: Solver, carry: PackedTree, chunk_end_step: ArrayLike) -> tuple[PackedTree, Result]:
    """Advances the run and the solver's state in `carry`. The Result is the one to return if the run ends there."""
    run, state = carry.unpack()
    task, solver = cast_parameters(task, solver, run.x.dtype)
    with use_full_precision():
        carry = _run_until(task, solver, run, state, jnp.minimum(task.end_step, chunk_end_step))
        run, state = solver.finish(task, *carry.unpack())
        return PackedTree((run, state)), build_result(task, solver, solver.get_result(run, state))


def _run_until(task: Task, solver: Solver, run: RunState, state: Tree, step_limit: ArrayLike) -> PackedTree:
    def cond_fun(carry: PackedTree) -> Array:
        run, state = carry.unpack()
        return jnp.asarray(solver.can_advance(run, state, step_limit))

    def body_fun(carry: PackedTree) -> PackedTree:
        run, state = carry.unpack()
        return PackedTree(solver.advance(task, run, state, step_limit))

    return control_flow.while_loop(cond_fun, body_fun, PackedTree((run, solver.allocate(run.x, state))))


def build_result(task: Task, solver: Solver, solution: Solution) -> Result:
    """Returns the Result in the user's structure and dtypes, without the history and the stored state."""
    layout = task.problem.geometry.layout
    constraints = task.problem.constraint_system
    run, multipliers, violation = solution
    status, gap = compute_final_status(run, task.assumptions.radius, task.can_certify, solver.theorem is not None)
    x = layout.unflatten_and_cast(run.incumbent.x)
    value = jnp.where(run.incumbent.value < jnp.inf, run.incumbent.value, jnp.nan)

    if layout.has_low_precision_leaf:  # the cast has changed x, so what is reported about it is evaluated again
        value = task.problem.compute_value(layout.flatten(x))
        if constraints is not None:
            outputs = constraints(layout.flatten(x))
            value += constraints.evaluate_penalty(outputs)
            violation = jnp.max(abs(constraints.compute_violation(outputs)))
        gap += jnp.maximum(value - run.incumbent.value, 0)
        if task.options.max_gap is not None:
            misses_max_gap = (status == Status.CONVERGED) & (gap > task.options.max_gap)
            status = jnp.where(misses_max_gap, jnp.int32(Status.STALLED), status)

    result = Result(x=x, value=value, gap=gap, status=status, steps=run.steps, evaluations=run.evaluations)
    if multipliers is None:
        return result
    return dataclasses.replace(result, multipliers=constraints.unflatten_outputs(multipliers), violation=violation)
