"""`minimize_path`."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgd._api.minimize import minimize
from jaxgd._backend import promotion, sharding
from jaxgd._backend.opaque_call import is_staging
from jaxgd._certificate.minorant import Assumptions
from jaxgd._problem.objective import Objective, is_dynamic_leaf
from jaxgd._problem.problem import Problem, as_start_point
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._prox.maps import Composition
from jaxgd._results.path import Path
from jaxgd._results.result import ConvergenceWarning, Result
from jaxgd._solvers.options import make_solver_options
from jaxgd._solvers.path import prepare_working_set_path, solve_path_eagerly, solve_path_traced
from jaxgd._solvers.protocol import Task
from jaxgd._solvers.weight_grid import make_weight_grid
from jaxgd._utils import input_conversion, tree, validation
from jaxgd._utils.tree import Tree
from jaxgd.penalties._base import Penalty
from jaxgd.penalties._scaled import scale_penalty

# The keywords of `minimize` that the working-set path solver supports.
_WORKING_SET_OPTIONS = {"constraint", "convex", "strong_convexity", "max_gap", "tol", "max_steps", "has_aux"}
_USER_STACK_LEVEL = 3  # `minimize_path`, its wrapper, and then the user's call
_NO_GRID_MESSAGE = (
    "minimize_path has no default grid, because there is no least positive weight whose solution has a penalty of 0. "
    "The penalty may be smooth, as SquaredL2 is, the constraint may exclude 0, or the gradient there may be 0 or not "
    "finite. Pass weights."
)


@sharding.wrap_public_solver
def minimize_path(
    fun: Callable[..., Any],
    x0: Tree,
    args: tuple[Any, ...] = (),
    *,
    penalty: Tree,
    weights: ArrayLike | Sequence[float] | None = None,
    num_weights: int = 50,
    progress: bool | None = None,
    **options: Any,
) -> Path:
    """Minimises `fun(x, *args) + weight * penalty(x)` for each weight, in decreasing order, with warm starts.

    Args:
        fun: As for `minimize`.
        x0: The initial point for the largest weight. A `radius` is measured from it for every weight.
        args: Further arguments of `fun`.
        penalty: One of `jaxgd.penalties`, or a pytree of them. The weight multiplies every term.
        weights: A sequence of non-negative numbers, in any order. By default, a geometric grid from the least weight
            whose solution has no penalty, such as w = 0 with a fitted intercept, down to a hundredth of it.
        num_weights: The length of the default grid.
        progress: Whether to show a progress bar over the weights. The default is as for `minimize`.
        **options: Any other keywords of `minimize` except `state`. They apply to each weight separately, including
            `max_steps`.

    Returns:
        A `Result` whose arrays have a leading axis, in the order of `weights`. It has no `state`.

    Raises:
        ValueError: If there is no penalty or no weight, or a weight is negative, infinite or NaN. A traced weight
            cannot raise, and gives the status `NOT_FINITE` or `INFEASIBLE` instead. Without `weights`, also if no
            least weight exists, as for `SquaredL2`, or with `subject_to` or a penalty on a map.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxgd
        >>> distance = lambda x: jnp.sum((x - jnp.array([3.0, 1.0])) ** 2) / 2
        >>> path = jaxgd.minimize_path(distance, jnp.zeros(2), penalty=jaxgd.penalties.L1(1.0), weights=[0.5, 4, 2])
        >>> print(path.x.round(3).tolist(), path.converged.all())
        [[2.5, 0.5], [0.0, 0.0], [1.0, 0.0]] True
    """
    if not tree.leaves(penalty, lambda node: isinstance(node, Penalty)):
        raise ValueError(f"minimize_path needs a penalty for the weights to multiply, not penalty={penalty!r}.")
    if options.pop("state", None) is not None:
        raise TypeError("minimize_path takes no state. To warm-start from an earlier solution, pass it as x0.")
    x0 = as_start_point(x0)
    weight_array = None if weights is None else _validate_weights(weights)
    num_weights = validation.check_count(num_weights, "num_weights")
    args = _convert_args(args)
    dtype = tree.get_working_dtype(x0)

    def solve(start: Tree, weight: ArrayLike) -> Result:
        weight_options = options
        if options.get("radius") is not None:
            # `radius` is measured from x0, and `minimize` measures it from `start`.
            distance = lax.stop_gradient(tree.norm(tree.cast_to_working_dtype(tree.subtract(start, x0))))
            weight_options = options | {"radius": validation.check_positive(options["radius"], "radius") + distance}
        with promotion.use_caller_rules():
            return minimize(fun, start, args, penalty=scale_penalty(penalty, weight), **weight_options)

    is_traced = is_staging() or tree.is_traced((x0, args, penalty, weight_array, options))
    has_mapped_penalty = any(map(_is_composition, tree.leaves(penalty, _is_composition)))
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    has_aux = bool(given.get("has_aux"))

    @functools.cache
    def get_problem() -> Problem:
        """Returns the problem at weight 1, without the terms on maps."""
        constraint = given.get("constraint")
        return Problem(Objective(fun, x0, args, has_aux), ProxTerm(x0, constraint, penalty))

    if weight_array is None:
        if has_mapped_penalty or "subject_to" in given:
            raise ValueError("minimize_path has no default grid with subject_to or a penalty on a map. Pass weights.")
        is_traced = is_traced or tree.is_traced(get_problem())  # `fun` may close over a traced value

    working_set_path = None
    if not (is_traced or has_mapped_penalty or given.keys() - _WORKING_SET_OPTIONS):
        working_set_path = prepare_working_set_path(_make_task(get_problem(), given), has_aux)

    def solve_for_solution(start: Tree, weight: float) -> Tree:
        if is_traced:
            return lax.stop_gradient(solve(start, weight).x)
        results, _ = solve_path_eagerly(solve, working_set_path, start, np.array([weight]), progress=False)
        return tree.map(lambda leaf: leaf[0], results.x)

    start = x0
    if weight_array is None:
        weight_array, start = make_weight_grid(get_problem(), x0, num_weights, solve_for_solution)
        if not is_traced and np.isnan(weight_array[0]):
            raise ValueError(_NO_GRID_MESSAGE)

    if is_traced:
        results = solve_path_traced(solve, start, jnp.asarray(weight_array, dtype), progress)
    else:
        results, failure_message = solve_path_eagerly(solve, working_set_path, start, weight_array, progress=progress)
        if failure_message:
            warnings.warn(failure_message, ConvergenceWarning, _USER_STACK_LEVEL)
    return Path(**vars(results), weights=jax.device_put(weight_array.astype(dtype)))


def _validate_weights(weights: ArrayLike | Sequence[float]) -> Array | np.ndarray:
    """Returns `weights` as a vector: a JAX array if it is traced, and otherwise a NumPy float array."""
    is_traced = tree.is_traced(weights)
    array = jnp.asarray(weights) if is_traced else np.asarray(input_conversion.convert_dense(weights, "weights"))
    if not (jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)):
        raise TypeError(f"weights must be real numbers, not {array.dtype}.")
    if array.ndim != 1 or not array.size:
        raise ValueError(f"weights must be a sequence of at least one number, but has shape {array.shape}.")
    if is_traced:
        return array
    is_valid = (array >= 0) & (array < np.inf)
    if not is_valid.all():
        index = np.flatnonzero(~is_valid)[0]
        raise ValueError(f"weights must be finite and at least 0, but weights[{index}] is {array[index]}.")
    return array.astype(float)


def _convert_args(args: Tree) -> tuple[Any, ...]:
    """Converts the data in `args` to device arrays, so that it is copied once and not for each weight."""
    args = tree.convert_lists_to_arrays(input_conversion.wrap_args(args))
    args = input_conversion.map_named_leaves(input_conversion.convert_argument, args, "args")
    return tree.map(lambda leaf: jax.device_put(leaf) if is_dynamic_leaf(leaf) and np.ndim(leaf) else leaf, args)


def _is_composition(node: object) -> bool:
    return isinstance(node, Composition)


def _make_task(problem: Problem, options: dict[str, Any]) -> Task:
    """Validates the `options` in `_WORKING_SET_OPTIONS`."""
    prox_term = problem.geometry
    assumptions = Assumptions(prox_term, options.get("convex"), None, options.get("strong_convexity"))
    assumptions = assumptions.with_coercive_bound(prox_term)
    solver_options = make_solver_options(
        problem, assumptions, options.get("max_gap"), options.get("tol"), options.get("max_steps"), False, False
    )
    return Task(problem, assumptions, solver_options, start_step=0, end_step=solver_options.max_steps)
