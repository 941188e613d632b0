"""The exponentiated gradient method: entropic mirror descent, log x ← log x − η∇f(x), normalised on each simplex."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgd._problem.problem import Point, Problem
from jaxgd._prox.operator import Operator, SliceOperator, TreeOperator
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.methods._base import Context, Method, Step, StepSize
from jaxgd.sets import Simplex


def _normalize_logits(constraint: Operator, logits: Tree) -> Tree:
    """Returns log x for the x in `constraint` that is proportional to exp(logits) on each simplex."""
    if isinstance(constraint, SliceOperator | TreeOperator):
        return constraint.map_parts(_normalize_logits, logits)
    assert isinstance(constraint, Simplex)
    log_weights = jax.nn.log_softmax(tree.ravel(logits))
    return tree.unravel(log_weights + jnp.log(constraint.total).astype(log_weights.dtype), logits)


def _is_unsupported(component: Operator) -> bool:
    return type(component) is not Simplex and not isinstance(component, SliceOperator | TreeOperator)


class exponentiated_gradient(Method):
    """Entropic mirror descent: x ← x · exp(−η∇f(x)), rescaled onto the simplex.

    From the uniform point, with ‖∇f‖∞ ≤ G and η = √(2 ln n / t)/G, the error is at most G√(2 ln n / t). An entry that
    starts at 0 stays there.

    Args:
        step_size: η: a number, or an optax schedule.

    Raises:
        ValueError: If `step_size` is a number that is not finite and positive. From the solver, if there is a penalty,
            or the constraint is not a simplex or a product of simplices.

    Examples:
        >>> import numpy as np, jaxgd
        >>> options = {"constraint": jaxgd.sets.Simplex(), "method": jaxgd.methods.exponentiated_gradient(np.log(3))}
        >>> print(np.array(jaxgd.minimize(lambda x: x[0], np.ones(2), tol=0.0, max_steps=2, **options).x).round(3))
        [0.25 0.75]

    References:
        Bubeck, "Convex optimization: algorithms and complexity", Foundations and Trends in Machine Learning, 2015,
        §4.3.
    """

    def __init__(self, step_size: optax.ScalarOrSchedule) -> None:
        self.step_size = StepSize(step_size)

    def prepare(self, problem: Problem) -> Method:
        if problem.geometry.has_penalty or problem.geometry.constraint.has_component(_is_unsupported):
            raise ValueError(
                "exponentiated_gradient requires constraint=Simplex() or a product of simplices, and does not "
                "support penalty=."
            )
        return self

    def init(self, x: Array) -> Array:
        return jnp.zeros_like(x)

    def step(self, state: Array, point: Point, context: Context) -> Step:
        # The state is log x, so that an entry which underflows can still recover.
        layout = context.geometry.layout
        step_size = self.step_size(context.steps, point.x)
        logits = jnp.where(context.is_first_step, jnp.log(point.x), state) - step_size * point.gradient
        logits = layout.flatten(_normalize_logits(context.geometry.constraint, layout.unflatten(logits)))
        return Step(x=jnp.exp(logits), state=logits, size=step_size)
