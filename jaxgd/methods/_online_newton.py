"""The online Newton step, in its follow-the-approximate-leader form: x = argmin xᵀAx/2 − δ·bᵀx over the set."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._problem.problem import Point, Problem
from jaxgd._utils import tree, validation
from jaxgd.methods._base import Context, Method, Step
from jaxgd.methods._newton import MAX_DENSE_VARIABLES
from jaxgd.methods._subproblem import make_factored_model, solve_subproblem

_MAX_SUBPROBLEM_ITERATIONS = 100


class online_newton(Method):
    """The online Newton step: each iterate minimises xᵀAx/2 − δ·bᵀx over the set.

    Here A = ridge·I + Σggᵀ and b = ridge·x₁ + Σ(ggᵀx − g/β), over the gradients g so far. For α-exp-concave losses,
    such as a portfolio's log-loss, the regret in n variables is O(n log t / β).

    Args:
        beta: β. The bound needs β ≤ min(α, 1/(4GD))/2, for ‖g‖ ≤ G and a set of diameter D.
        ridge: A starts as this multiple of the identity.
        delta: δ. The bound is for 1; portfolio studies use 1/8.

    Raises:
        ValueError: If an argument is not finite and positive. From the solver, if there is a penalty, or more than
            4,096 variables.

    Examples:
        >>> import jax.numpy as jnp, jaxgd
        >>> result = jaxgd.minimize_online(jnp.multiply, 0.0, jnp.ones(1), method=jaxgd.methods.online_newton())
        >>> print(f"{result.x:.3f}")
        -0.500

    References:
        Hazan, Agarwal and Kale, "Logarithmic regret algorithms for online convex optimization", Machine Learning, 2007.
    """

    def __init__(self, beta: ArrayLike = 1.0, *, ridge: ArrayLike = 1.0, delta: ArrayLike = 1.0) -> None:
        self.beta = validation.check_positive(beta, "beta")
        self.ridge = validation.check_positive(ridge, "ridge")
        self.delta = validation.check_positive(delta, "delta")

    def prepare(self, problem: Problem) -> Method:
        if problem.geometry.has_penalty:
            raise ValueError("online_newton does not support penalty=.")
        size = problem.geometry.layout.size
        if size > MAX_DENSE_VARIABLES:
            raise ValueError(f"online_newton supports at most {MAX_DENSE_VARIABLES} variables, but x0 has {size}.")
        return self

    def init(self, x: Array) -> tuple[Array, Array]:
        return jnp.zeros((x.size, x.size), x.dtype), jnp.zeros_like(x)

    def step(self, state: tuple[Array, Array], point: Point, context: Context) -> Step:
        x = point.x
        g = point.gradient
        quadratic_sum, linear_sum = state
        quadratic_sum = quadratic_sum + jnp.outer(g, g)
        linear_sum = linear_sum + g * (g @ x - 1 / self.beta)
        A = quadratic_sum + self.ridge * jnp.eye(x.size, dtype=x.dtype)
        b = linear_sum + self.ridge * context.origin
        model_point = point._replace(gradient=A @ x - self.delta * b)
        model = make_factored_model(jnp.linalg.cholesky(A, upper=True), model_point, context.geometry)
        rtol = tree.get_eps(x) ** 0.5
        solution = solve_subproblem(model, model_point, context.geometry, _MAX_SUBPROBLEM_ITERATIONS, rtol)
        return Step(x=solution.x, state=(quadratic_sum, linear_sum))
