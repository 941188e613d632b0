"""The default weights of a regularisation path, which begin at the least weight λ whose solution has no penalty.

That solution is the *null model*: the minimiser x of f among the points where the penalty h is 0, such as a fitted
intercept with w = 0. It is optimal for λ if and only if x = prox(x − t·∇f(x)), for the proximal map of t·λ·h and any
t > 0. Bisection on that test needs no dual norm, so it serves every penalty and set.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd._backend import jit_cache
from jaxgd._backend.precision import use_full_precision
from jaxgd._problem.problem import Problem
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._solvers.status import DIVERGENCE_EXPONENT
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.penalties._duals import has_conjugate_bound, may_have_unpenalized_entries
from jaxgd.penalties._scaled import scale_penalty

_MIN_WEIGHT_FRACTION = 0.01
_BISECTION_COUNT = 40  # of log λ, which leaves a relative error below 1e-9 over the range of float64
_PROX_ERROR_ULPS = 32  # the error of a proximal map that is computed by splitting


def make_weight_grid(
    problem: Problem, x0: Tree, count: int, solve: Callable[[Tree, float], Tree]
) -> tuple[Array | np.ndarray, Tree]:
    """Returns `count` decreasing weights, and the null model. The weights are NaN if there is no least weight.

    `problem` has the weight 1, and `solve(start, weight)` returns the solution for another.
    """
    if tree.is_traced((problem, x0)):
        problem, x0 = lax.stop_gradient((problem, x0))
    penalty = problem.geometry.penalty
    null_model = _remove_penalized_part(problem.geometry, x0)
    if may_have_unpenalized_entries(penalty) or not has_conjugate_bound(penalty):
        null_model = solve(null_model, _get_weight_limit(tree.get_working_dtype(x0)))
    max_weight = _find_least_null_weight(problem, null_model)
    fractions = np.geomspace(1, _MIN_WEIGHT_FRACTION, count)
    return (max_weight if tree.is_traced(max_weight) else float(max_weight)) * fractions, null_model


def _get_weight_limit(dtype: np.dtype) -> float:
    """Returns a weight that stands for infinity, and whose square is finite."""
    return float(np.finfo(dtype).max) ** DIVERGENCE_EXPONENT


def _apply_prox(prox_term: ProxTerm, weight: Array | float, z: Array, step: Array | float) -> Array:
    return prox_term._replace(penalty=scale_penalty(prox_term.penalty, weight)).prox(z, step)


@jit_cache.jit
def _remove_penalized_part(prox_term: ProxTerm, x0: Tree) -> Tree:
    x = prox_term.layout.flatten(x0)
    return prox_term.layout.unflatten_and_cast(_apply_prox(prox_term, _get_weight_limit(x.dtype), x, 1.0))


@jit_cache.jit
def _find_least_null_weight(problem: Problem, null_model: Tree) -> Array:
    prox_term = problem.geometry
    x = prox_term.layout.flatten(lax.stop_gradient(null_model))
    eps = tree.get_eps(x)
    with use_full_precision():
        gradient = problem.evaluate(x).gradient
    step_length = jnp.max(abs(x), initial=1)
    step = step_length / jnp.max(abs(gradient), initial=np.finfo(x.dtype).tiny ** 0.5)

    def has_no_penalty(weight: Array, relative_error: float) -> Array:
        y = _apply_prox(prox_term, weight, x - step * gradient, step)
        return prox_term.evaluate_penalty(jnp.where(abs(y) <= relative_error * step_length, 0, y)) == 0

    def bisect(_: Array, bracket: Array) -> Array:
        low, high = bracket
        middle = jnp.sqrt(low) * jnp.sqrt(high)
        is_high = has_no_penalty(middle, _PROX_ERROR_ULPS * eps)
        return jnp.where(is_high, jnp.stack([low, middle]), jnp.stack([middle, high]))

    limit = _get_weight_limit(x.dtype)
    _, weight = lax.fori_loop(0, _BISECTION_COUNT, bisect, jnp.array([1 / limit, limit], x.dtype))
    # A penalty such as the ridge only tends to 0, so half of the weight leaves little more than rounding error too.
    exists = (weight < limit) & ~has_no_penalty(weight / 2, 4 * _PROX_ERROR_ULPS * eps)
    return jnp.where(exists, weight * (1 + eps**0.5), jnp.nan)  # the margin covers the error of the null model
