"""Runs `WorkingSet` for many weights of a regularisation path in each compiled call.

Each solve reuses the last one's gradient and column buffer, and may start from an extrapolation of the last two.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgd._backend import control_flow, jit_cache
from jaxgd._backend.precision import use_full_precision
from jaxgd._results.result import Result, Status
from jaxgd._solvers import driver
from jaxgd._solvers.protocol import Task
from jaxgd._solvers.state import RunState
from jaxgd._solvers.working_set.solver import WorkingSet, WorkingSetState
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.penalties._scaled import scale_penalty

_MAX_READS_PER_CHUNK = 5 * 10**8  # by the full gradients of one compiled call, after which Ctrl-C is handled
_MAX_CHUNK_CAPACITY = 32  # weights. It does not depend on their number, so that every path has the same program


class _PathCarry(NamedTuple):
    run: RunState
    state: WorkingSetState
    last_weight: Array  # the weight of `run`
    earlier_weight: Array
    earlier_x: Array  # the solution for `earlier_weight`

    def replace_buffer(self, buffer: Tree) -> "_PathCarry":
        return self._replace(state=self.state._replace(buffer=buffer))


def solve_path(task: Task, solver: WorkingSet, x0: Tree, weights: list[float], max_chunk_size: int) -> Iterator[Result]:
    """Yields stacks of at most `max_chunk_size` results, for the penalty times each of `weights`. Not for use in jit.

    The iterator ends early at the first weight for which the method does not converge.
    """
    carry = _create_carry(task, solver, x0)
    chunk_capacity = int(np.clip(_MAX_READS_PER_CHUNK // solver.composite.product_read_count, 1, _MAX_CHUNK_CAPACITY))
    completed_count = 0
    while completed_count < len(weights) and not solver.has_failed(carry.state):
        chunk = weights[completed_count:][: min(max_chunk_size, chunk_capacity)]
        padded_chunk = np.resize(np.array(chunk, carry.last_weight.dtype), chunk_capacity)
        specialized = solver.specialize(carry.state)
        carry, results, solved_count = _solve_chunk(task, specialized, carry, padded_chunk, np.int32(len(chunk)))
        completed_count += int(solved_count)
        if int(solved_count) > 0:
            yield _take_leading_results(results, int(solved_count))


def _take_leading_results(results: Result, count: int) -> Result:
    return tree.map(lambda leaf: np.asarray(leaf)[:count], results)


@jit_cache.jit
def _create_carry(task: Task, solver: WorkingSet, x0: Tree) -> _PathCarry:
    """Returns the carry as if a weight of NaN had just been solved."""
    with use_full_precision():
        flat_x0 = task.problem.geometry.layout.flatten(x0)
        x = task.problem.geometry.project(flat_x0)
        run = RunState.create_initial(flat_x0, x, x)._replace(status=jnp.int32(Status.CONVERGED))
        nan = jnp.full((), jnp.nan, x.dtype)
        state = solver.restart(solver.init(task, run), task.problem, predicted_x=x)
        return _PathCarry(run=run, state=state, last_weight=nan, earlier_weight=nan, earlier_x=x)


@jit_cache.jit
def _solve_chunk(
    task: Task, solver: WorkingSet, carry: _PathCarry, weights: Array, weight_count: Array
) -> tuple[_PathCarry, Result, Array]:
    """Solves for the first `weight_count` weights. Returns the carry, the stacked results and the number solved.

    It stops early if `solver` cannot finish a weight. With a larger capacity, the next chunk continues that run.
    """
    task, solver = driver.cast_parameters(task, solver, weights.dtype)

    def get_result(carry: _PathCarry) -> Result:
        return driver.build_result(task, solver, solver.get_result(carry.run, carry.state))

    def cond_fun(loop_state: tuple[_PathCarry, Result, Array]) -> Array:
        carry, _, index = loop_state
        return (index < weight_count) & (carry.state.capacity_index == solver.compiled[0])

    def body_fun(loop_state: tuple[_PathCarry, Result, Array]) -> tuple[_PathCarry, Result, Array]:
        carry, results, index = loop_state
        carry = _solve_for_weight(task, solver, carry, weights[index])
        results = tree.map(lambda stack, leaf: stack.at[index].set(leaf), results, get_result(carry))
        return carry, results, index + (carry.run.status == Status.CONVERGED)

    with use_full_precision():
        results = tree.map(lambda leaf: jnp.zeros((len(weights), *leaf.shape), leaf.dtype), get_result(carry))
        loop_state = (carry.replace_buffer(solver.allocate_buffer(task.problem)), results, jnp.int32(0))
        carry, results, solved_count = control_flow.while_loop(cond_fun, body_fun, loop_state, pack_scalars=True)
        return carry.replace_buffer(None), results, solved_count


def _solve_for_weight(task: Task, solver: WorkingSet, carry: _PathCarry, weight: Array) -> _PathCarry:
    """Starts a run for `weight`, unless the one in `carry` is unfinished, and runs it."""
    prox_term = task.problem.geometry
    problem = task.problem._replace(geometry=prox_term._replace(penalty=scale_penalty(prox_term.penalty, weight)))
    buffer = carry.state.buffer
    carry = carry.replace_buffer(None)  # so that the selection below does not copy it
    x = carry.state.outer.point.x
    restarted = _PathCarry(
        run=RunState.create_initial(carry.run.x0, x, x),
        state=solver.restart(carry.state, problem, _extrapolate_solution(carry, weight)),
        last_weight=weight,
        earlier_weight=carry.last_weight,
        earlier_x=x,
    )
    carry = tree.where(carry.run.status == Status.CONVERGED, restarted, carry).replace_buffer(buffer)
    run, state = solver.advance(task._replace(problem=problem), carry.run, carry.state, task.end_step)
    return carry._replace(run=run, state=state)


def _extrapolate_solution(carry: _PathCarry, weight: Array) -> Array:
    """Extrapolates the last two solutions linearly to `weight`, and sets entries that would change sign to 0.

    A lasso's path is linear until a feature enters or leaves the support.
    """
    x = carry.state.outer.point.x
    last_change = x - carry.earlier_x
    step_ratio = (weight - carry.last_weight) / (carry.last_weight - carry.earlier_weight)
    predicted_x = x + last_change * jnp.nan_to_num(step_ratio, posinf=0, neginf=0)
    return jnp.where(predicted_x * x > 0, predicted_x, 0)
