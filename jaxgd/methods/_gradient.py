"""Proximal gradient and projected subgradient descent, x ← prox(x − ηₜ∇f(x)), with five rules for the step size ηₜ."""

import math

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxgd._problem.problem import Point, Problem
from jaxgd._utils import tree, validation
from jaxgd._utils.tree import Tree
from jaxgd.methods._base import Context, Method, Step, StepSize, Theorem

MAX_STEPS_LIMIT = 10**9


def take_gradient_step(point: Point, step_size: Array, context: Context, state: Tree = ()) -> Step:
    x = context.geometry.prox(point.x - step_size * point.gradient, step_size)
    return Step(x=x, state=state, size=step_size)


class ScheduledGradientMethod(Method):
    """A proximal gradient method whose step size depends only on the step count."""

    def _get_step_size(self, steps: Array, x: Array) -> Array:
        raise NotImplementedError

    def step(self, state: Tree, point: Point, context: Context) -> Step:
        return take_gradient_step(point, self._get_step_size(context.steps, point.x), context)

    def plain_size(self, steps: Array, x: Array) -> Array | None:
        if type(self).step is not ScheduledGradientMethod.step:  # a user's override may do more than a gradient step
            return None
        return self._get_step_size(steps, x)


class gradient_descent(ScheduledGradientMethod):
    """Projected gradient descent: x ← P(x − η∇f(x)). With a penalty, P is the proximal map.

    With an L-Lipschitz gradient and η = 1/L, the error after t steps is at most L‖x₁ − x*‖²/(2t).

    Args:
        step_size: η: a number, or an optax schedule.

    Raises:
        ValueError: If `step_size` is a number that is not finite and positive.

    Examples:
        >>> from jaxgd import methods, minimize
        >>> print(minimize(lambda x: x**2, 8.0, method=methods.gradient_descent(0.25), tol=0.0, max_steps=3).x)
        2.0

    References:
        Bubeck, "Convex optimization: algorithms and complexity", Foundations and Trends in Machine Learning, 2015, §3.2
        and §5.1.
    """

    def __init__(self, step_size: optax.ScalarOrSchedule) -> None:
        self.step_size = StepSize(step_size)

    def _get_step_size(self, steps: Array, x: Array) -> Array:
        return self.step_size(steps, x)


def compute_lipschitz_step_size(radius: ArrayLike, lipschitz: ArrayLike, steps: ArrayLike) -> ArrayLike:
    """Returns R/(G√t), the step size of the subgradient method's convergence theorem."""
    return radius / (lipschitz * steps**0.5)


class lipschitz_gd(ScheduledGradientMethod):
    """The projected subgradient method, with the step size and the step count of its convergence theorem.

    For convex f, it visits t = ⌈R²G²/ε²⌉ iterates with the step size R/(G√t). The best is within ε of the optimum.

    Args:
        radius: R, a bound on the distance from the start to an optimum.
        lipschitz: G, a bound on ‖∇f‖ over the set.
        epsilon: ε, the error to guarantee.
        steps: t, in place of `epsilon`.

    Raises:
        TypeError: Unless exactly one of `epsilon` and `steps` is given, or if `steps` is not a whole number.
        ValueError: If an argument is not finite and positive, or t exceeds 10⁹. From the solver, if there is a penalty.

    Examples:
        >>> from jaxgd import methods, minimize
        >>> result = minimize(abs, 1.0, method=methods.lipschitz_gd(radius=1, lipschitz=1, epsilon=0.25))
        >>> print(result.steps, result.value <= 0.25)
        16 True

    References:
        Bubeck, "Convex optimization: algorithms and complexity", Foundations and Trends in Machine Learning, 2015,
        Theorem 3.2.
    """

    def __init__(
        self,
        *,
        radius: ArrayLike,
        lipschitz: ArrayLike,
        epsilon: ArrayLike | None = None,
        steps: ArrayLike | None = None,
    ) -> None:
        self.radius = validation.check_positive(radius, "radius")
        self.lipschitz = validation.check_positive(lipschitz, "lipschitz")
        if (epsilon is None) == (steps is None):
            raise TypeError(f"lipschitz_gd takes exactly one of epsilon= and steps=, but got {epsilon=} and {steps=}.")
        step_count: ArrayLike = steps
        if epsilon is not None:
            ratio = self.radius * self.lipschitz / validation.check_positive(epsilon, "epsilon")
            step_count = ratio * ratio
        if tree.is_traced(step_count):
            self.steps = jnp.ceil(jnp.clip(step_count, 1, 2 * MAX_STEPS_LIMIT)).astype(jnp.int32)
        elif step_count > MAX_STEPS_LIMIT:
            raise ValueError(
                f"lipschitz_gd would take {step_count:.3g} steps, and the limit is {MAX_STEPS_LIMIT:.0e}. Raise "
                "epsilon, or use the default method with convex=True and max_gap=epsilon, which certifies the same "
                "bound in far fewer steps."
            )
        elif epsilon is None:
            self.steps = validation.check_count(step_count, "steps")
        else:  # rounding error must not add a step to a whole number
            self.steps = max(1, math.ceil(step_count * (1 - 1e-14)))

    @property
    def step_size(self) -> ArrayLike:
        return compute_lipschitz_step_size(self.radius, self.lipschitz, self.steps)

    @property
    def bound(self) -> ArrayLike:
        """The guaranteed error RG/√t, which is at most `epsilon`."""
        return self.step_size * self.lipschitz**2

    @property
    def theorem(self) -> Theorem:
        return Theorem(steps=self.steps, bound=self.bound, radius=self.radius, lipschitz=self.lipschitz)

    def prepare(self, problem: Problem) -> Method:
        if problem.geometry.has_penalty:
            raise ValueError(
                "lipschitz_gd does not support penalty=. Add the penalty to fun, and its Lipschitz constant to "
                "lipschitz=."
            )
        return self

    def _get_step_size(self, steps: Array, x: Array) -> Array:
        return jnp.asarray(self.step_size, x.dtype)


class anytime_gd(ScheduledGradientMethod):
    """Online gradient descent: projected steps of R/(G√t) at step t, for a run of unknown length.

    The regret after t rounds is at most 1.5·RG√t.

    Args:
        radius: R, a bound on the set's diameter.
        lipschitz: G, a bound on ‖∇f‖ over the set.

    Raises:
        ValueError: If either is not finite and positive.

    Examples:
        >>> import jax.numpy as jnp, jaxgd
        >>> method = jaxgd.methods.anytime_gd(radius=1, lipschitz=1)
        >>> print(f"{jaxgd.minimize_online(jnp.multiply, 0.0, jnp.ones(2), method=method).x:.3f}")  # −1 − 1/√2
        -1.707

    References:
        Orabona, "A modern introduction to online learning", arXiv:1912.13213, 2025 edition, Theorem 2.13.
    """

    def __init__(self, *, radius: ArrayLike, lipschitz: ArrayLike) -> None:
        self.radius = validation.check_positive(radius, "radius")
        self.lipschitz = validation.check_positive(lipschitz, "lipschitz")

    def _get_step_size(self, steps: Array, x: Array) -> Array:
        return compute_lipschitz_step_size(self.radius, self.lipschitz, steps.astype(x.dtype) + 1)


class strongly_convex_gd(ScheduledGradientMethod):
    """Projected steps of 1/(μt), for strongly convex losses. With ‖∇f‖ ≤ G, the regret is at most G²(1 + ln t)/(2μ).

    Args:
        modulus: μ, each loss's modulus of strong convexity.

    Raises:
        ValueError: If `modulus` is not finite and positive.

    Examples:
        >>> import jax.numpy as jnp, jaxgd
        >>> method = jaxgd.methods.strongly_convex_gd(2)  # on this loss, x is the running mean
        >>> print(jaxgd.minimize_online(lambda x, y: (x - y) ** 2, 0.0, jnp.array([1.0, 5.0]), method=method).x)
        3.0

    References:
        Orabona, "A modern introduction to online learning", arXiv:1912.13213, 2025 edition, Corollary 4.9.
    """

    def __init__(self, modulus: ArrayLike) -> None:
        self.modulus = validation.check_positive(modulus, "modulus")

    def _get_step_size(self, steps: Array, x: Array) -> Array:
        return 1 / (self.modulus * (steps.astype(x.dtype) + 1))


class polyak(Method):
    """Projected subgradient steps of (f(x) − f*)/‖∇f(x)‖², for a known optimal value f*.

    With ‖∇f‖ ≤ G, the best of t iterates is within G‖x₁ − x*‖/√t of f*. It needs no G.

    Args:
        optimum: f*.

    Raises:
        ValueError: If `optimum` is not finite. From the solver, if there is a penalty.

    Examples:
        >>> from jaxgd import methods, minimize
        >>> print(minimize(lambda x: abs(x - 3), 8.0, method=methods.polyak(0), tol=0.0, max_steps=2).x)
        3.0

    References:
        Hazan and Kakade, "Revisiting the Polyak step size", arXiv:1905.00313, 2019.
    """

    def __init__(self, optimum: ArrayLike = 0.0) -> None:
        self.optimum = validation.check_parameter(optimum, "optimum")
        if not tree.is_traced(self.optimum) and not np.all(np.isfinite(self.optimum)):
            raise ValueError(f"optimum must be finite, not {optimum}.")

    def prepare(self, problem: Problem) -> Method:
        if problem.geometry.has_penalty:
            raise ValueError(
                "polyak does not support penalty=, since its step size needs a subgradient of the whole objective. "
                "Add the penalty to fun."
            )
        return self

    def step(self, state: Tree, point: Point, context: Context) -> Step:
        gradient_norm = tree.norm(point.gradient)
        gradient_norm = jnp.where(gradient_norm > 0, gradient_norm, jnp.inf)
        suboptimality = jnp.maximum(point.value - jnp.asarray(self.optimum, gradient_norm.dtype), 0)
        return take_gradient_step(point, suboptimality / gradient_norm / gradient_norm, context)
