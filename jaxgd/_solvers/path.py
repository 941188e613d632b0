"""The regularisation path: minimises f(x) + w·penalty(x) for each weight w, in decreasing order, with warm starts.

Under tracing, the loop is a `lax.scan`. In an eager call it is a Python loop, which takes results from the working-set
solver for as long as that succeeds, and solves for the remaining weights one at a time.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgd._backend import jit_cache
from jaxgd._backend.precision import use_full_precision
from jaxgd._problem.problem import Problem
from jaxgd._results.result import ConvergenceWarning, Result, Status
from jaxgd._solvers.diagnostics import RESUME_ADVICE
from jaxgd._solvers.differentiation.solve import compute_aux
from jaxgd._solvers.progress_callback import report_progress
from jaxgd._solvers.protocol import Task
from jaxgd._solvers.working_set.eligibility import find_eligible_composite
from jaxgd._solvers.working_set.path import solve_path
from jaxgd._solvers.working_set.solver import make_working_set_solver
from jaxgd._utils import progress_bar, tree
from jaxgd._utils.tree import Tree

SolveWeight = Callable[[Tree, ArrayLike], Result]  # (initial point, weight) ↦ result
# (initial point, decreasing weights, maximum stack size) ↦ stacked results for the leading weights, until one fails
SolveWeights = Callable[[Tree, list[float], int], Iterator[Result]]

_MIN_PROGRESS_UPDATES = 10


def solve_path_traced(solve: SolveWeight, x0: Tree, weights: Array, progress: bool | None) -> Result:
    """Returns the results stacked in the order of `weights`, which may be traced."""
    order = jnp.argsort(-weights)
    weight_count = len(order)

    def step(start: Tree, weight_and_index: tuple[Array, Array]) -> tuple[Tree, Result]:
        weight, index = weight_and_index
        next_start, result = _solve_and_advance(solve, start, weight)
        if progress:
            _report_path_progress(weight_count, index + 1, result.value, result.gap, False)
        return next_start, result

    _, results = lax.scan(step, x0, (weights[order], jnp.arange(weight_count)))
    if progress:
        _report_path_progress(weight_count, weight_count, results.value[-1], results.gap[-1], True)
    return tree.map(lambda leaf: leaf[jnp.argsort(order)], results)


def solve_path_eagerly(
    solve: SolveWeight, working_set_path: SolveWeights | None, x0: Tree, weights: np.ndarray, *, progress: bool | None
) -> tuple[Result, str]:
    """Returns the results stacked in the order of `weights`, and one warning for all that did not converge, or ""."""
    order = np.argsort(-weights, kind="stable")
    sorted_weights = weights[order].tolist()
    weight_count = len(sorted_weights)
    working_set_stacks: Iterator[Result] = iter(())
    if working_set_path is not None:
        max_stack_size = -(-weight_count // _MIN_PROGRESS_UPDATES) if progress else weight_count
        working_set_stacks = working_set_path(x0, sorted_weights, max_stack_size)

    stacks = []
    failures = []
    start = x0
    solved_count = 0
    while solved_count < weight_count:
        stack = next(working_set_stacks, None)
        if stack is None:
            weight = sorted_weights[solved_count]
            start, result, messages = _solve_capturing_warnings(solve, start, weight)
            failures += [(weight, message) for message in messages]
            stack = tree.map(lambda leaf: _move_to_host(leaf)[None], result)
        else:
            start = tree.map(lambda leaf: leaf[-1], stack.x)
        stacks.append(stack)
        solved_count += len(stack.status)
        progress_bar.update_progress(solved_count, weight_count, "weight")
        if progress:
            is_finished = solved_count == weight_count
            _report_path_progress(weight_count, solved_count, stack.value[-1], stack.gap[-1], is_finished)

    results = _concatenate_stacks(stacks, np.argsort(order))
    if not failures:
        return results, ""
    weight, message = failures[0]
    summary = f"{len(failures)} of {weight_count} weights did not converge. The largest is {weight:.6g}."
    return results, f"{summary} {message.replace(RESUME_ADVICE, '')}"  # a path has no state


def _solve_and_advance(solve: SolveWeight, start: Tree, weight: ArrayLike) -> tuple[Tree, Result]:
    """Returns the initial point for the next weight, and the result for `weight` without its state."""
    result = solve(start, weight)
    return _select_next_start(result, start), dataclasses.replace(result, state=None)


def _select_next_start(result: Result, start: Tree) -> Tree:
    """Keeps `start` after a failed solve: a NaN or a diverged iterate would make the next solve fail too."""
    if not tree.is_traced(result.status):
        return result.x if int(result.status) <= Status.STALLED else start
    return tree.where(result.status <= Status.STALLED, result.x, start)


def _solve_capturing_warnings(solve: SolveWeight, start: Tree, weight: float) -> tuple[Tree, Result, list[str]]:
    """Calls `_solve_and_advance`, and also returns the messages of its convergence warnings. Re-emits any others."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        next_start, result = _solve_and_advance(solve, start, weight)
    messages = []
    for warning in caught:
        if warning.category is ConvergenceWarning:
            messages.append(str(warning.message))
        else:
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    return next_start, result, messages


def prepare_working_set_path(task: Task, has_aux: bool) -> SolveWeights | None:
    """Returns the working-set solver of a path whose weight 1 is `task`, or None if that does not suit the problem."""
    if tree.is_traced(task.problem):
        return None
    composite = find_eligible_composite(task.problem, task.assumptions, task.options)
    if composite is None:
        return None
    task = task._replace(problem=jax.device_put(task.problem))
    solver = make_working_set_solver(task.problem, composite)

    def iterate_stacks(x0: Tree, weights: list[float], max_stack_size: int) -> Iterator[Result]:
        for stack in solve_path(task, solver, x0, weights, max_stack_size):
            yield dataclasses.replace(stack, aux=_compute_stacked_aux(task.problem, stack.x)) if has_aux else stack

    return iterate_stacks


@jit_cache.jit
def _compute_stacked_aux(problem: Problem, solutions: Tree) -> Tree:
    with use_full_precision():
        return lax.map(functools.partial(compute_aux, problem), solutions)


@functools.partial(jax.jit, static_argnums=(4,))
def _report_path_progress(total: int, completed: ArrayLike, value: Array, gap: Array, finished: bool) -> None:
    report_progress(completed, total, value, gap, finished=finished, unit="weight")


def _move_to_host(leaf: ArrayLike) -> Array | np.ndarray:
    """Converts `leaf` to NumPy where possible, because NumPy concatenates many small arrays without compiling."""
    needs_jax = (
        tree.is_traced(leaf) or jax.device_count() > 1 or jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.extended)
    )
    return jnp.asarray(leaf) if needs_jax else np.asarray(leaf)


def _concatenate_stacks(stacks: list[Result], order: np.ndarray) -> Result:
    """Concatenates stacked results along their leading axis, and permutes that axis by `order`."""

    def concatenate(*leaves: ArrayLike) -> Array:
        parts = [_move_to_host(leaf) for leaf in leaves]
        xp: ModuleType = np if all(isinstance(part, np.ndarray) for part in parts) else jnp
        max_shape = max(part.shape for part in parts)
        if any(part.shape[1:] != max_shape[1:] for part in parts):
            # Histories differ in length. They are padded with the same values as under `jit`.
            fill_value = np.nan if tree.is_float(parts[0]) else 0
            for index, part in enumerate(parts):
                padding = [(0, target - size) for target, size in zip(max_shape, part.shape, strict=True)]
                parts[index] = xp.pad(part, padding, constant_values=fill_value)
        return jax.device_put(xp.concatenate(parts)[order])

    return tree.map(concatenate, *stacks)
