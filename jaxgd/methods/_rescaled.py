"""Diagonal (Jacobi) preconditioning of a secant method, which runs in the variables u = x/scaling.

The scaling is proportional to diag(H)^(−1/2), estimated from Hessian-vector products and rounded to powers of two.
"""

from typing import cast

import jax.numpy as jnp
from jax import Array

from jaxgd._backend import control_flow
from jaxgd._problem.problem import Point, Problem, Secant
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.methods._base import Context, Method, Step, Traits
from jaxgd.methods._preconditioner import compute_diagonal_scaling, restrict_scaling
from jaxgd.methods._secant import SecantMethod

_FIRST_UPDATE_STEP = 64  # the scaling is estimated at step 0, at this step, and whenever the step count has doubled
_MIN_LOG2_CHANGE = 4  # in the ratios of the scaling, to be worth discarding the inner method's curvature model

# The keys of the state dict, which are part of the stored format.
_SCALING = "units"
_INNER_STATE = "inner"
_RESTART_STEP = "began"


class _ScaledProxTerm:
    """The part of `ProxTerm` that a secant method uses, in the variables x/scaling."""

    def __init__(self, geometry: ProxTerm, scaling: Array) -> None:
        self.geometry = geometry
        self.scaling = scaling
        self.is_unconstrained = geometry.is_unconstrained

    def prox(self, z: Array, step_size: Array) -> Array:
        return self.geometry.prox(z * self.scaling, step_size * self.scaling**2) / self.scaling

    def evaluate_penalty(self, u: Array) -> Array:
        return self.geometry.evaluate_penalty(u * self.scaling)


def _scale_point(point: Point, scaling: Array) -> Point:
    return point._replace(x=point.x / scaling, gradient=point.gradient * scaling)


def _make_inner_context(state: dict[str, Tree], context: Context) -> Context:
    """Returns the inner method's context: in the scaled variables, with steps counted from its last restart."""
    geometry = cast(ProxTerm, _ScaledProxTerm(context.geometry, state[_SCALING]))
    return context._replace(
        problem=context.problem._replace(geometry=geometry),
        point=_scale_point(context.point, state[_SCALING]),
        steps=context.steps - state[_RESTART_STEP],
    )


class rescaled(Method):
    """A method with diagonal preconditioning, for many badly scaled variables.

    Each variable's scale is estimated from Hessian-vector products: at the start, after 64 steps, and whenever the
    step count has doubled.

    Args:
        method: `quasi_newton()` or `spectral_gradient()`.

    Raises:
        TypeError: If `method` is neither of those.
        ValueError: From the solver, if x is complex, or the set or the penalty has no proximal map in a diagonal
            metric.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import methods, minimize
        >>> loss = lambda x: (x[0] - 1) ** 2 + 1e6 * (x[1] - 2) ** 2
        >>> method = methods.rescaled(methods.spectral_gradient())
        >>> print(np.array(minimize(loss, [0, 0], method=method, tol=0.0, max_steps=50).x).round(1))
        [1. 2.]
    """

    def __init__(self, method: Method) -> None:
        if not isinstance(method, SecantMethod):
            raise TypeError(f"rescaled requires method=quasi_newton() or spectral_gradient(), not {method!r}.")
        self.method = method

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return Traits(is_adaptive=True, is_nonmonotone=self.method.traits.is_nonmonotone, has_cheap_step=False)

    def prepare(self, problem: Problem) -> Method:
        geometry = problem.geometry
        if not geometry.supports_diagonal_metric:
            penalty = geometry.penalty if geometry.has_penalty else None
            raise ValueError(
                "rescaled requires a real x0 and a proximal map in a diagonal metric, as boxes, balls and linear sets "
                f"have. Got constraint={geometry.constraint!r} and penalty={penalty!r}."
            )
        return self

    def init(self, x: Array) -> dict[str, Tree]:
        return {_SCALING: jnp.ones_like(x), _INNER_STATE: self.method.init(x), _RESTART_STEP: jnp.int32(0)}

    def travel(self, state: dict[str, Tree], x: Array, context: Context) -> tuple[Array, dict[str, Tree]]:
        scaling = state[_SCALING]
        inner_context = _make_inner_context(state, context)
        u, inner_state = self.method.travel(state[_INNER_STATE], x / scaling, inner_context)
        return jnp.where(inner_context.is_first_step, x, u * scaling), state | {_INNER_STATE: inner_state}

    def step(self, state: dict[str, Tree], trial: Point, context: Context) -> Step:
        scaling = state[_SCALING]
        inner_context = _make_inner_context(state, context)
        scaled_trial = _scale_point(trial, scaling)
        inner_context = inner_context._replace(secant=Secant.from_points(inner_context.point, scaled_trial))
        inner_step = self.method.step(state[_INNER_STATE], scaled_trial, inner_context)
        x = inner_step.x * scaling

        def estimate_scaling(_: tuple[Array, Array]) -> tuple[Array, Array]:
            estimate, product_count = compute_diagonal_scaling(context.problem.make_hessian_product(x), x)
            return tree.floor_to_power_of_two(restrict_scaling(estimate, x, context.geometry)), product_count

        steps = context.steps
        is_power_of_two = (steps & (steps - 1)) == 0
        is_update_due = (steps == 0) | ((steps >= _FIRST_UPDATE_STEP) & is_power_of_two)
        new_scaling, product_count = control_flow.cond_any(is_update_due, estimate_scaling, (scaling, jnp.int32(0)))
        restarted = self.init(x) | {_SCALING: new_scaling, _RESTART_STEP: steps + 1}
        scaling_changed = jnp.ptp(jnp.log2(new_scaling / scaling)) > _MIN_LOG2_CHANGE
        state = tree.where(scaling_changed, restarted, state | {_INNER_STATE: inner_step.state})
        return Step(x=x, state=state, report=inner_step.report._replace(evaluations=product_count))
