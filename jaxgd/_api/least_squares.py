"""`least_squares`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._api.constraint_validation import validate_start_and_constraint
from jaxgd._api.minimize import solve_objective
from jaxgd._api.optax_method import MethodLike
from jaxgd._backend import jit_cache, sharding
from jaxgd._backend.precision import use_full_precision
from jaxgd._problem.losses import make_loss
from jaxgd._problem.problem import Problem
from jaxgd._problem.residuals import ResidualObjective
from jaxgd._results.least_squares import LeastSquaresResult
from jaxgd._results.result import Result, Status
from jaxgd._solvers.checkpoint.entries import CONSTRAINT_SECTION, MULTIPLIERS_KEY
from jaxgd._solvers.diagnostics import finalize_result
from jaxgd._solvers.differentiation.implicit import DualSolution
from jaxgd._solvers.least_squares.covariance import make_covariance_function
from jaxgd._solvers.least_squares.diagnostics import INITIAL_VALUE_KEY, describe_failure, detect_underflow
from jaxgd._solvers.least_squares.selection import select_least_squares_solver
from jaxgd._solvers.options import get_default_tol
from jaxgd._utils import input_conversion
from jaxgd._utils.tree import Tree

# Gauss-Newton converges only linearly, so each further digit costs a Jacobian. At this tolerance, the error of a fit to
# 100 points is already 1e-5 standard errors.
_MIN_DEFAULT_TOL = 1e-6
_PENALTY_PARAMETERS_KEY = f"{CONSTRAINT_SECTION}.weights"


@sharding.wrap_public_solver
def least_squares(
    residuals: Callable[..., Any],
    x0: Tree,
    args: tuple[Any, ...] = (),
    *,
    loss: str = "linear",
    loss_scale: ArrayLike = 1.0,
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
) -> LeastSquaresResult:
    """Minimises ½ Σ ρ(r²) + penalty(x) over `constraint`, for the residuals r = `residuals(x, *args)`.

    The method is Levenberg-Marquardt. It needs only first derivatives, in forward or reverse mode. The Jacobian is
    dense while it is small, and matrix-free above that.

    Args:
        residuals: Returns an array or a pytree of arrays, or with `has_aux` a pair (residuals, aux). The real and
            imaginary parts of a complex entry are two residuals. It is evaluated only at points in `constraint`.
        x0: The initial point: an array or a pytree of arrays. It is projected onto `constraint` first.
        args: Further arguments of `residuals`, converted as in `minimize`.
        loss: The function ρ(z): "linear" is z; "soft_l1" is 2(√(1 + z) − 1); "huber" is z up to 1, then 2√z − 1;
            "cauchy" is log(1 + z); "arctan" is arctan(z).
        loss_scale: The size C of residual at which a robust loss sets in: each term is C²·ρ(r²/C²).
        constraint: A set, a pytree of sets, or a projection function.
        subject_to: A general constraint `S.of(map)`, or a pytree of them. They hold at convergence.
        multipliers: Initial multipliers, with the structure of `result.multipliers`.
        penalty: One of `jaxgd.penalties`, a pytree of them, or a sum that may include `h.of(map)`.
        method: One of `jaxgd.methods`, or an optax optimizer, to run on the objective in place of Levenberg-Marquardt.
        convex: Declares that the objective and the constraint are convex, as for affine residuals with one of the first
            three losses. The `gap` is then certified as in `minimize`.
        radius: A bound on the distance from `x0` to an optimum.
        strong_convexity: The strong convexity modulus of the objective.
        max_gap: Terminate once the certified `gap` is at most this.
        max_violation: The tolerance on the violation of each general constraint, in the units of its map.
        tol: Terminate when the next step would change the residuals by less than about this fraction of their norm:
            by default 1e-5 in float32 and 1e-6 in float64. With `subject_to` or `method`, the default is that of
            `minimize`. With 0, the run takes all `max_steps`.
        max_steps: The maximum number of trial points in this call: by default 10,000.
        has_aux: Whether `residuals` returns (residuals, aux).
        history: True to record every step, or an integer k to record every k-th.
        record: A function of x, whose value at each history entry is stored in `history.recorded`.
        progress: Whether to show a progress bar. By default one appears after two seconds of an eager call.
        state: The `state` of an earlier result, to resume that run.

    Raises:
        TypeError: If an argument has the wrong type, such as a penalty passed as `constraint`.
        ValueError: If `loss` is unknown, there are no residuals, or a shape or a parameter is invalid.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxgd
        >>> t, y = jnp.arange(5.0), jnp.array([2.0, 1.3, 0.7, 0.5, 0.2])
        >>> decay = lambda x: x[0] * jnp.exp(-x[1] * t) - y
        >>> result = jaxgd.least_squares(decay, jnp.ones(2), constraint=jaxgd.sets.NonNegative())
        >>> errors = jnp.sqrt(jnp.diag(result.covariance()))
        >>> print(*(f"{value:.2f} ± {error:.2f}" for value, error in zip(result.x, errors)), sep=", ")
        2.03 ± 0.07, 0.50 ± 0.03
    """
    x0 = validate_start_and_constraint(x0, constraint)
    objective = ResidualObjective(residuals, x0, input_conversion.wrap_args(args), has_aux, make_loss(loss, loss_scale))
    if tol is None and method is None and subject_to is None:
        tol = max(get_default_tol(x0), _MIN_DEFAULT_TOL)
    outcome = solve_objective(
        objective,
        x0,
        select_least_squares_solver,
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
    )
    result = _complete_result(outcome.problem, outcome.result)
    advice = describe_failure(outcome.problem, result)
    return finalize_result(result, outcome.runs_all_steps, outcome.user_arguments, advice)  # type: ignore[return-value]


def _complete_result(problem: Problem, result: Result) -> LeastSquaresResult:
    state = result.state
    dual = None if problem.constraint_system is None else (state[MULTIPLIERS_KEY], state[_PENALTY_PARAMETERS_KEY])
    fields = _summarize_fit(problem, result.x, dual, result.status, result.value, state[INITIAL_VALUE_KEY])
    return LeastSquaresResult(**(vars(result) | fields))


@jit_cache.jit
def _summarize_fit(
    problem: Problem, x: Tree, dual: DualSolution, status: Array, value: Array, initial_value: Array
) -> dict[str, Tree]:
    """Returns the fields that a `LeastSquaresResult` adds or replaces."""
    objective = problem.objective
    flat_x = problem.geometry.layout.flatten(x)
    with use_full_precision():
        residuals = objective.compute_residuals(flat_x)
    is_unproven = (status == Status.CONVERGED) & detect_underflow(initial_value, value, residuals)
    return {
        "status": jnp.where(is_unproven, jnp.int32(Status.STALLED), status),
        "residuals": objective.residual_layout.unflatten(residuals),
        "covariance_function": make_covariance_function(problem, flat_x, dual),
    }
