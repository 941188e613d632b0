"""`minimize`, and the handling of its keywords, which `least_squares` shares."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._api.constraint_validation import validate_start_and_constraint
from jaxgd._api.optax_method import MethodLike, prepare_method
from jaxgd._backend import sharding
from jaxgd._certificate.minorant import Assumptions
from jaxgd._problem.constraints import ConstraintSystem
from jaxgd._problem.objective import Objective
from jaxgd._problem.problem import Problem
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._results.result import Result
from jaxgd._solvers import selection
from jaxgd._solvers.diagnostics import UserArguments, finalize_result, is_in_segment
from jaxgd._solvers.differentiation.solve import solve_differentiably
from jaxgd._solvers.options import can_stop_by_tolerance, make_solver_options
from jaxgd._solvers.protocol import Solver
from jaxgd._solvers.working_set.fallback import add_working_sets
from jaxgd._utils import input_conversion, tree
from jaxgd._utils.tree import Tree
from jaxgd.methods import Method
from jaxgd.penalties._base import split_mapped_terms


@sharding.wrap_public_solver
def minimize(
    fun: Callable[..., Any],
    x0: Tree,
    args: tuple[Any, ...] = (),
    *,
    constraint: Tree = None,
    subject_to: Tree = None,
    multipliers: Tree = None,
    penalty: Tree = None,
    method: MethodLike | None = None,
    convex: bool = False,
    radius: ArrayLike | None = None,
    strong_convexity: ArrayLike | None = None,
    max_gap: ArrayLike | None = None,
    max_violation: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    max_steps: int | Array | None = None,
    has_aux: bool = False,
    history: bool | int = False,
    record: Callable[[Tree], Tree] | None = None,
    progress: bool | None = None,
    state: dict[str, Array] | None = None,
) -> Result:
    """Minimises `fun(x, *args) + penalty(x)` over `constraint`.

    Args:
        fun: The objective. It returns a real scalar, or with `has_aux` a pair (value, aux). It is evaluated only at
            points in `constraint`, unless the problem is a small linear or quadratic program with `subject_to`.
        x0: The initial point: an array or a pytree of arrays. It is projected onto `constraint` first.
        args: Further arguments of `fun`. A data frame or a series is converted to an array, and a SciPy sparse matrix
            to a BCOO.
        constraint: A set, a pytree of sets, or a projection function.
        subject_to: A general constraint `S.of(map)`, or a pytree of them. They are enforced by an augmented Lagrangian,
            PDHG or an interior-point method, so they hold at convergence, not at every iterate.
        multipliers: Initial multipliers, with the structure of `result.multipliers`. With `x0`, they are a primal-dual
            warm start. By default they are 0.
        penalty: One of `jaxgd.penalties`, a pytree of them, or a sum that may include `h.of(map)`.
        method: One of `jaxgd.methods`, or an optax optimizer. The default needs no step size.
        convex: Declares that the objective and the constraint are convex. The certified `gap` is finite only then, and
            only if the set is bounded, the penalty is a norm or a square, or `radius` or `strong_convexity` is given.
        radius: A bound on the distance from `x0` to an optimum.
        strong_convexity: The strong convexity modulus of the objective.
        max_gap: Terminate once the certified `gap` is at most this.
        max_violation: The tolerance on the violation of each general constraint, in the units of its map.
        tol: The relative tolerance of the termination test, used if `max_gap` is None: by default 1e-5 in float32 and
            1e-9 in float64. PDHG's default is 1e-4 in float32, and 1e-6 in float64 if a set or penalty on a map is not
            entrywise. It also bounds the relative violation of `subject_to`. With 0, the run takes all `max_steps`.
            The interior-point method ignores it, and solves to rounding error.
        max_steps: The maximum number of iterates in this call: by default 10,000, or 100,000 for PDHG. It may be
            traced, unless a history is recorded.
        has_aux: Whether `fun` returns (value, aux).
        history: True to record every step, or an integer k to record every k-th.
        record: A function of x, whose value at each history entry is stored in `history.recorded`.
        progress: Whether to show a progress bar. By default one appears after two seconds of an eager call, if tqdm
            detects a terminal or a notebook.
        state: The `state` of an earlier result, to resume that run.

    Raises:
        TypeError: If an argument has the wrong type, such as a penalty passed as `constraint`.
        ValueError: If `max_gap` is given but no certificate is possible, or a shape or a parameter is invalid.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxgd
        >>> distance = lambda x: jnp.sum((x - jnp.array([1.0, 0.5, -1.0])) ** 2)
        >>> result = jaxgd.minimize(distance, jnp.zeros(3), constraint=jaxgd.sets.Simplex(), convex=True)
        >>> print(*(f"{entry:.3f}" for entry in result.x), result.converged, result.gap < 1e-5)
        0.750 0.250 0.000 True True
    """
    x0 = validate_start_and_constraint(x0, constraint)
    objective = Objective(fun, x0, input_conversion.wrap_args(args), has_aux)
    outcome = solve_objective(
        objective,
        x0,
        functools.partial(selection.select_solver, may_use_interior_point=selection.allows_interior_point(tol, state)),
        constraint=constraint,
        subject_to=subject_to,
        multipliers=multipliers,
        penalty=penalty,
        method=method,
        convex=convex,
        radius=radius,
        strong_convexity=strong_convexity,
        max_gap=max_gap,
        max_violation=max_violation,
        tol=tol,
        max_steps=max_steps,
        has_aux=has_aux,
        history=history,
        record=record,
        progress=progress,
        state=state,
        allows_working_sets=True,
    )
    return finalize_result(outcome.result, outcome.runs_all_steps, outcome.user_arguments)


class SolveOutcome(NamedTuple):
    """A result, with what `finalize_result` needs. The public function calls that, so a warning names its caller."""

    result: Result
    problem: Problem
    runs_all_steps: bool
    user_arguments: UserArguments


def solve_objective(
    objective: Objective,
    x0: Tree,
    select_solver: Callable[[Problem, Method | None, bool], Solver],
    *,
    constraint: Tree,
    subject_to: Tree,
    multipliers: Tree,
    penalty: Tree,
    method: MethodLike | None,
    convex: bool,
    radius: ArrayLike | None,
    strong_convexity: ArrayLike | None,
    max_gap: ArrayLike | None,
    max_violation: ArrayLike | None,
    tol: ArrayLike | None,
    max_steps: int | Array | None,
    has_aux: bool,
    history: bool | int,
    record: Callable[[Tree], Tree] | None,
    progress: bool | None,
    state: dict[str, Array] | None,
    allows_working_sets: bool = False,
) -> SolveOutcome:
    """Validates the keywords of `minimize`, and minimises `objective` with the solver that `select_solver` returns."""
    penalty, mapped_penalties = split_mapped_terms(penalty)
    prox_term = ProxTerm(x0, constraint, penalty)
    constraint_system = ConstraintSystem(subject_to, mapped_penalties, prox_term.layout)
    has_constraint_rows = constraint_system.size > 0
    problem = Problem(objective, prox_term, constraint_system if has_constraint_rows else None)

    method = None if method is None else prepare_method(method, problem)
    theorem = None if method is None else method.theorem  # a convergence theorem that prescribes the number of steps
    if theorem is not None:
        radius = theorem.radius if radius is None else radius
        max_steps = theorem.steps if max_steps is None else max_steps

    assumptions = Assumptions(prox_term, convex, radius, strong_convexity)
    if not has_constraint_rows:
        assumptions = assumptions.with_coercive_bound(prox_term)
    constraint_system.validate_convexity(assumptions.convex)

    is_certified_by_theorem = theorem is not None and assumptions.can_certify(prox_term)
    needs_verification = can_stop_by_tolerance(max_gap, tol) and not is_certified_by_theorem
    solver = select_solver(problem, method, needs_verification)
    if max_steps is None:
        max_steps = solver.default_max_steps

    history = history or record is not None
    options = make_solver_options(problem, assumptions, max_gap, tol, max_steps, history, progress)
    options = options.with_constraint_tolerances(problem, max_violation, tol).with_recorder(record, prox_term.layout)
    if multipliers is not None:
        initial_multipliers = constraint_system.flatten_multipliers(multipliers, tree.get_working_dtype(x0))
        options = options._replace(initial_multipliers=initial_multipliers)
    runs_all_steps = max_gap is None and (theorem is not None or not options.stops_by_tolerance)
    if allows_working_sets and method is None and state is None and not has_constraint_rows and not is_in_segment():
        solver = add_working_sets(solver, problem, assumptions, options)
    result = solve_differentiably(problem, assumptions, options, solver, x0, state, has_aux, runs_all_steps)

    if subject_to is not None and not has_constraint_rows:
        empty = jnp.zeros(0, result.value.dtype)
        multipliers = constraint_system.unflatten_outputs(empty)
        result = dataclasses.replace(result, multipliers=multipliers, violation=empty.sum())
    user_arguments = UserArguments(method, assumptions.convex, max_gap, problem.constraint_system)
    return SolveOutcome(result=result, problem=problem, runs_all_steps=runs_all_steps, user_arguments=user_arguments)
