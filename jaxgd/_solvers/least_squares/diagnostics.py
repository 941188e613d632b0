"""The advice for a fit that has failed, where the residuals or their Jacobian show the cause."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgd._backend import jit_cache
from jaxgd._backend.precision import with_library_config
from jaxgd._linalg.conjugate_gradient import make_probe_vector
from jaxgd._problem.problem import Problem
from jaxgd._results.result import Result, Status
from jaxgd._utils import tree
from jaxgd._utils.layout import Layout

INITIAL_VALUE_KEY = "run.first_value"


def detect_underflow(initial_value: Array, value: Array, residuals: Array) -> Array:
    """Returns whether the residuals have been so small throughout that the termination test saw only zeros."""
    tiny = jnp.finfo(residuals.dtype).tiny
    eps = tree.get_eps(residuals)
    was_small = abs(initial_value) < tiny / eps**2
    return was_small & (value < tiny / eps) & jnp.any(residuals != 0)


def describe_failure(problem: Problem, result: Result) -> str:
    """Returns the advice, or "" if there is none or the result is traced."""
    if tree.is_traced((result.status, result.x, problem)):
        return ""
    status = Status(int(jax.device_get(result.status)))
    if status not in (Status.NOT_FINITE, Status.STALLED):
        return ""
    x_layout = problem.geometry.layout
    residual_layout = problem.objective.residual_layout
    x = x_layout.flatten(result.x)
    residuals, derivative = map(np.asarray, _probe_residuals(problem, x))
    derivative_layout, derivative_name = (residual_layout, "residuals")
    if not problem.objective.modes.has_jvp:
        derivative_layout, derivative_name = (x_layout, "x")

    if status == Status.STALLED:
        if detect_underflow(result.state[INITIAL_VALUE_KEY], result.value, jnp.asarray(residuals)):
            return f"The squares of the residuals underflow {residuals.dtype}. Multiply the residuals by a constant."
        if derivative.any():
            return ""
        return "The Jacobian is 0 at x, so the residuals give no direction. Choose an x0 at which they depend on x."
    if not np.isfinite(x).all():
        return f"{_describe_nonfinite(x, x_layout, 'x0')}."
    if not np.isfinite(residuals).all():
        return f"At the start, {_describe_nonfinite(residuals, residual_layout, 'residuals')}. Check the data and x0."
    if not np.isfinite(derivative).all():
        entry = _describe_nonfinite(derivative, derivative_layout, derivative_name)
        return f"At the start, the residuals are finite, but the derivative for {entry}. Check the data and x0."
    if not np.isfinite(problem.objective.loss(residuals)):
        return f"The sum of squares overflows {residuals.dtype}. Rescale the residuals, or choose a better x0."
    return ""


@jit_cache.jit
@with_library_config
def _probe_residuals(problem: Problem, x: Array) -> tuple[Array, Array]:
    """Returns the residuals, and a generic product with their Jacobian: Jv if possible, and otherwise Jᵀu."""
    residuals, jacobian = problem.objective.linearize(x)
    if problem.objective.modes.has_jvp:
        return residuals, jacobian.jvp(make_probe_vector(x))
    return residuals, jacobian.vjp(make_probe_vector(residuals))


def _describe_nonfinite(vector: np.ndarray, layout: Layout, name: str) -> str:
    """Returns a phrase such as "residuals['flux'][3] is nan", for the first entry that is not finite."""
    leaves_with_paths = jax.tree.leaves_with_path(layout.unflatten(jnp.asarray(vector)))
    path, leaf = next((path, np.asarray(leaf)) for path, leaf in leaves_with_paths if not np.isfinite(leaf).all())
    index = tuple(np.argwhere(~np.isfinite(leaf))[0].tolist())
    subscript = str(list(index)) if index else ""
    count = np.count_nonzero(~np.isfinite(vector))
    others = f" ({count} of {vector.size} entries are not finite)" if count > 1 else ""
    return f"{name}{jax.tree_util.keystr(path)}{subscript} is {leaf[index]}{others}"
