"""Attaches a derivative rule to a solve: implicit at the optimum, or unrolled through a fixed number of steps."""

import dataclasses

from jax import Array

from jaxgd._backend import batching, jit_cache
from jaxgd._backend.precision import use_full_precision
from jaxgd._certificate.minorant import Assumptions
from jaxgd._jaxpr.custom_derivatives import differentiate_via_surrogate
from jaxgd._problem.problem import Problem
from jaxgd._results.result import Result, Status
from jaxgd._solvers import driver
from jaxgd._solvers.checkpoint.entries import CONSTRAINT_SECTION, MULTIPLIERS_KEY, STAGE_INDEX_KEY
from jaxgd._solvers.descent.solver import FIXED_STEP_STAGE_NAME
from jaxgd._solvers.differentiation.implicit import attach_implicit_derivatives
from jaxgd._solvers.differentiation.quadratic_program import attach_program_derivatives
from jaxgd._solvers.differentiation.unrolled import replay_steps
from jaxgd._solvers.interior_point import solver as interior_point
from jaxgd._solvers.interior_point.dense_run import Outputs
from jaxgd._solvers.options import SolverOptions
from jaxgd._solvers.protocol import Solver
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree

# Keys of `Result.state`.
_INCUMBENT_KEY = "run.answer.x"
_INCUMBENT_STEP_KEY = "run.answer_step"
_INITIAL_ITERATE_KEY = "run.origin"
_TOLERANCE_MET_KEY = "run.settled"
_PENALTY_PARAMETERS_KEY = f"{CONSTRAINT_SECTION}.weights"


def solve_differentiably(
    problem: Problem,
    assumptions: Assumptions,
    options: SolverOptions,
    solver: Solver,
    x0: Tree,
    stored_state: dict[str, Array] | None,
    has_aux: bool,
    runs_all_steps: bool,
) -> Result:
    """Runs `solver`, and makes its result differentiable.

    The derivative is unrolled if a non-adaptive method `runs_all_steps` of `max_steps`, and otherwise implicit.
    """

    inputs = (problem, assumptions, options, solver, x0, stored_state)
    if tree.is_traced(inputs):
        is_unrolled = runs_all_steps and solver.list_stages()[0].name == FIXED_STEP_STAGE_NAME

        def surrogate(solution: tuple[Result, Outputs | None], *inputs: Tree) -> Result:
            result, outputs = solution
            if is_unrolled:
                return _make_unrolled_result(options.max_steps, result, *inputs)
            if outputs is not None:
                return _make_program_result(outputs, result, *inputs)
            return _make_implicit_result(result, *inputs)

        result = differentiate_via_surrogate(surrogate, _solve_for_derivative, *inputs, solve=driver.solve)
    else:
        result = driver.solve(*inputs)
        solver.validate_result(result)
    if not has_aux:
        return result
    with use_full_precision():
        return dataclasses.replace(result, aux=compute_aux(problem, result.x))


def _solve_for_derivative(
    problem: Problem, assumptions: Assumptions, options: SolverOptions, solver: Solver, *inputs: Tree
) -> tuple[Result, tuple[Result, Outputs | None]]:
    """Returns the result, and the surrogate's input: the same, with any factorisation that the solver has kept."""
    result = driver.solve(problem, assumptions, options, solver.prepare_differentiation(), *inputs)
    state = dict(result.state)
    outputs = state.pop(interior_point.DERIVATIVE_KEY, None)
    result = dataclasses.replace(result, state=state)
    return result, (result, outputs)


@jit_cache.jit
def _make_implicit_result(
    result: Result, problem: Problem, _assumptions: Assumptions, options: SolverOptions, *_: Tree
) -> Result:
    state = result.state
    constraint_system = problem.constraint_system
    with use_full_precision():
        is_solved = result.converged | ((options.tol == 0) & state[_TOLERANCE_MET_KEY])
        dual = None if constraint_system is None else (state[MULTIPLIERS_KEY], state[_PENALTY_PARAMETERS_KEY])
        x, value, dual = attach_implicit_derivatives(
            problem, state[_INCUMBENT_KEY], state[_INITIAL_ITERATE_KEY], is_solved, dual
        )
        if dual is not None:
            multipliers, _penalty_parameters = dual
            result = dataclasses.replace(result, multipliers=constraint_system.unflatten_outputs(multipliers))
    return dataclasses.replace(result, x=problem.geometry.layout.unflatten_and_cast(x), value=value)


def _make_program_result(
    outputs: Outputs,
    result: Result,
    problem: Problem,
    assumptions: Assumptions,
    options: SolverOptions,
    solver: Solver,
    *_: Tree,
) -> Result:
    """Differentiates with the interior-point solver's factorisation, unless the run has fallen back to another."""

    def make_dense_result() -> Result:
        return _make_dense_result(outputs, result, problem, getattr(solver, "smoothing", None))

    def make_fallback_result() -> Result:
        return _make_implicit_result(result, problem, assumptions, options)

    has_fallen_back = result.state[STAGE_INDEX_KEY] > 0
    if not tree.is_traced(has_fallen_back):
        return make_fallback_result() if has_fallen_back else make_dense_result()
    dense_result = make_dense_result()
    if len(solver.list_stages()) == 1 or not solver.needs_fallback(assumptions):
        return dense_result

    def select_fields(result: Result) -> dict[str, Tree]:
        return {"x": result.x, "value": result.value, "multipliers": result.multipliers}

    fields = batching.cond_in_batch(
        has_fallen_back, lambda: select_fields(make_fallback_result()), select_fields(dense_result)
    )
    return dataclasses.replace(result, **fields)


@jit_cache.jit
def _make_dense_result(outputs: Outputs, result: Result, problem: Problem, smoothing: Array | None) -> Result:
    with use_full_precision():
        smoothing = tree.cast_floats(smoothing, outputs.v.dtype)
        x, value, multipliers = attach_program_derivatives(problem, smoothing, outputs, result.converged)
    if multipliers is not None:
        result = dataclasses.replace(result, multipliers=problem.constraint_system.unflatten_outputs(multipliers))
    return dataclasses.replace(result, x=problem.geometry.layout.unflatten_and_cast(x), value=value)


def _make_unrolled_result(
    max_steps: Array | int,
    result: Result,
    problem: Problem,
    _assumptions: Assumptions,
    _options: SolverOptions,
    solver: Solver,
    x0: Tree,
    stored_state: dict[str, Array] | None,
) -> Result:
    if tree.is_traced(max_steps) or stored_state is not None:
        raise ValueError("Differentiating through the steps requires a max_steps that is not traced, and state=None.")
    layout = problem.geometry.layout
    with use_full_precision():
        method = tree.cast_floats(solver.list_stages()[0].method, tree.get_working_dtype(x0))
        x = replay_steps(problem, method, layout.flatten(x0), max_steps, result.state[_INCUMBENT_STEP_KEY])
        x = tree.fill_nan_unless(result.status <= Status.STALLED, x)
        return dataclasses.replace(result, x=layout.unflatten_and_cast(x), value=problem.compute_value(x))


@jit_cache.jit
def compute_aux(problem: Problem, x: Tree) -> Tree:
    _, aux = problem.objective.evaluate_with_aux(problem.geometry.layout.flatten(x))
    return aux
