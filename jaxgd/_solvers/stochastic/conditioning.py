"""Detects that badly scaled or correlated features slowed a minibatch run.

A run that has no accuracy target cannot report this in its status. The test tries one step that is preconditioned by
the second moments of a sample of per-example gradients, and measures how much it lowers the objective.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxgd._backend import jit_cache
from jaxgd._backend.precision import use_full_precision
from jaxgd._data.batch_loss import MeanLoss
from jaxgd._problem.problem import Problem
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree

_MAX_SAMPLE_ROWS = 2048  # per shard
_MAX_SAMPLE_ENTRIES = 2**20  # in all sampled gradients together
_MAX_SVD_VARIABLES = 256  # up to this size, the preconditioner also accounts for correlations
# The ratio of the gradients' largest scale to their smallest. 30 epochs do not compensate for the square of this.
_MAX_SCALE_RATIO = 30
_MIN_REPORTED_DECREASE = 0.02  # relative to the objective
_STEP_LENGTH_COUNT = 8


def diagnose_conditioning(problem: Problem, x: Tree) -> str:
    """Returns a warning message if the features are ill-conditioned at `x`, and otherwise an empty string."""
    relative_decrease = float(_measure_preconditioned_decrease(problem, x))
    if not relative_decrease > _MIN_REPORTED_DECREASE:
        return ""
    return (
        "The features are badly scaled or correlated: one preconditioned step lowers the objective by "
        f"{relative_decrease:.0%}. Standardise the features, or use minimize."
    )


@jit_cache.jit
def _measure_preconditioned_decrease(problem: Problem, x: Tree) -> Array:
    """Returns the relative decrease of the objective in one preconditioned step, or 0 if the scale ratio is small."""
    objective: MeanLoss = problem.objective
    dataset = objective.dataset
    x = problem.geometry.layout.flatten(x)
    max_rows = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_ENTRIES // x.size // dataset.shard_count)
    row_count = max(1, min(dataset.rows_per_shard, max_rows))
    batch = dataset.take_rows(jnp.arange(row_count) * (dataset.rows_per_shard // row_count))
    with use_full_precision():
        point = problem.evaluate(x)
        gradients = jax.vmap(jax.vmap(lambda row: jax.grad(objective.loss.objective)(x, row, None)))(batch)
        direction, scale_ratio = _precondition_gradient(point.gradient, gradients.reshape(-1, x.size))
        # The longest step would lower a linear objective by twice its value. Each further one is half as long.
        step = direction * abs(point.value) / tree.dot(direction, point.gradient)
        step_lengths = 2 * 0.5 ** jnp.arange(_STEP_LENGTH_COUNT, dtype=x.dtype)
        values = jax.vmap(lambda length: problem.compute_value(problem.geometry.project(x - length * step)))(
            step_lengths
        )
        return jnp.where(scale_ratio > _MAX_SCALE_RATIO, (point.value - jnp.nanmin(values)) / abs(point.value), 0)


def _precondition_gradient(gradient: Array, example_gradients: Array) -> tuple[Array, Array]:
    """Returns (GᵀG)⁺ `gradient` for G = `example_gradients`, and the scale ratio of G.

    With many variables or few examples, only the diagonal of GᵀG is used.
    """
    norms = jax.vmap(tree.norm, 1)(example_gradients)
    scaling = jnp.where(norms > 0, 1 / norms, 0)
    direction = scaling * gradient
    scale_ratio = jnp.max(norms) / jnp.exp(jnp.mean(jnp.log(norms), where=norms > 0))
    if gradient.size <= min(_MAX_SVD_VARIABLES, len(example_gradients) // 2):
        _, singular_values, vt = jnp.linalg.svd(example_gradients * scaling, full_matrices=False)
        is_nonzero = singular_values > tree.get_eps(gradient) ** 0.75 * singular_values[0]
        direction = jnp.where(is_nonzero, vt @ direction / singular_values**2, 0) @ vt
        condition_number = singular_values[0] / jnp.min(singular_values, where=is_nonzero, initial=jnp.inf)
        scale_ratio = jnp.maximum(scale_ratio, condition_number)
    return scaling * direction, scale_ratio
