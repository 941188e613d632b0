"""Nesterov's accelerated proximal gradient method, in Auslender and Teboulle's form.

With θₖ = 2/(k + 2), and the gradient evaluated at yₖ = (1 − θₖ)xₖ + θₖzₖ:

    zₖ₊₁ = prox(zₖ − (η/θₖ)∇f(yₖ)),    xₖ₊₁ = (1 − θₖ)xₖ + θₖzₖ₊₁
"""

import jax.numpy as jnp
import optax
from jax import Array

from jaxgd._problem.problem import Point, Problem
from jaxgd.methods._base import Context, Method, Step, StepSize


class accelerated_gradient(Method):
    """Nesterov's method, in Auslender and Teboulle's form, which evaluates only feasible points.

    With an L-Lipschitz gradient and `step_size` = 1/L, the error decreases as O(L‖x₁ − x*‖²/t²).

    Args:
        step_size: A number, or an optax schedule.

    Raises:
        ValueError: If `step_size` is a number that is not finite and positive. From the solver, if the set is not
            convex.

    Examples:
        >>> from jaxgd import methods, minimize
        >>> print(minimize(lambda x: x**2, 8.0, method=methods.accelerated_gradient(0.25), tol=0.0, max_steps=2).x)
        4.0
    """

    def __init__(self, step_size: optax.ScalarOrSchedule) -> None:
        self.step_size = StepSize(step_size)

    def prepare(self, problem: Problem) -> Method:
        constraint = problem.geometry.constraint
        if not constraint.convex:
            raise ValueError(
                f"accelerated_gradient averages iterates, so it requires a convex constraint, not {constraint!r}."
            )
        return self

    def init(self, x: Array) -> tuple[Array, Array]:
        return jnp.zeros_like(x), jnp.zeros_like(x)

    def step(self, state: tuple[Array, Array], point: Point, context: Context) -> Step:
        x, z = (jnp.where(context.is_first_step, point.x, iterate) for iterate in state)
        k = context.steps.astype(point.x.dtype)
        theta = 2 / (k + 2)
        next_theta = 2 / (k + 3)
        step_size = self.step_size(context.steps, point.x) / theta
        z = context.geometry.prox(z - step_size * point.gradient, step_size)
        x += theta * (z - x)
        return Step(x=x + next_theta * (z - x), state=(x, z), size=step_size)
