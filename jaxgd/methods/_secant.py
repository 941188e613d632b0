"""The damped proximal quasi-Newton iteration that `spectral_gradient` and `quasi_newton` share.

For a Hessian approximation B, which the subclass builds from secant pairs, the trial point is

    argmin over y in the set of  ∇f(x)·(y − x) + (y − x)ᵀ(B + μI)(y − x)/2 + penalty(y)

There is no line search. As in Levenberg-Marquardt, a rejected trial increases the damping μ; an accepted one resets it
to 0.
"""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._backend import scalar_packing
from jaxgd._linalg.conjugate_gradient import make_probe_vector
from jaxgd._problem.problem import Point, Secant
from jaxgd._utils.tree import Tree
from jaxgd.methods._acceptance import estimate_overshoot, is_acceptable
from jaxgd.methods._base import Context, Method, Step, StepInfo, Traits
from jaxgd.methods._subproblem import QuadraticModel, solve_subproblem

_PERTURBATION_FRACTION = 0.01  # of the mean |xᵢ|: the size of the perturbation that tests for a saddle
_CURVATURE_REDUCTION = 8


def reduce_curvature_if_nonconvex(curvature: Array, secant: Secant, accepted: Array) -> Array:
    """Reduces the model's scalar curvature, to lengthen the next step, after an accepted step with sᵀy ≤ 0.

    The reduction is limited: along a curved boundary, a much longer step would decrease the objective no further, and
    would hide how far x still moves.
    """
    reduced = jnp.minimum(curvature, jnp.maximum(curvature, -secant.curvature) / _CURVATURE_REDUCTION)
    return jnp.where(accepted & (secant.curvature <= 0), reduced, curvature)


class SecantMethodState(NamedTuple):
    memory: Tree  # the subclass's representation of B
    reference_value: Array  # the Armijo test compares a trial's value with this
    damping: Array
    directional_derivative: Array  # along the step to the pending trial point
    perturbation_size: Array


class SecantMethod(Method):
    """Proposes the minimiser of a damped quadratic model, and accepts or rejects it. A subclass updates the model."""

    traits: ClassVar[Traits] = Traits(is_adaptive=True)
    _max_subproblem_iterations: ClassVar[int] = 1
    _nonmonotone_weight: ClassVar[float] = 0.0  # the fraction of earlier decreases by which a trial may be higher

    def _init_memory(self, x: Array) -> Tree:
        raise NotImplementedError

    def _update_memory(
        self, memory: Tree, secant: Secant, accepted: Array, restart_curvature: Array, current: Point, trial: Point
    ) -> Tree:
        """Updates B with the secant pair, or resets it to `restart_curvature` · I if that is positive."""
        raise NotImplementedError

    def _build_model(self, memory: Tree, damping: Array) -> QuadraticModel:
        raise NotImplementedError

    def init(self, x: Array) -> SecantMethodState:
        zero = jnp.zeros((), x.dtype)
        return SecantMethodState(
            memory=self._init_memory(x),
            reference_value=zero,
            damping=zero,
            directional_derivative=zero,
            perturbation_size=zero,
        )

    def _is_perturbation_step(self, context: Context) -> ArrayLike:
        """Returns whether this step perturbs the candidate, which may be a saddle, to test if the method returns."""
        if context.convex or not self.traits.can_escape_saddle:
            return False
        return context.starts_verification

    def travel(self, state: SecantMethodState, x: Array, context: Context) -> tuple[Array, SecantMethodState]:
        is_first = context.is_first_step
        model = self._build_model(state.memory, state.damping)
        if self.traits.projects_initial_point:
            is_perturbed = self._is_perturbation_step(context)
            perturbation = jnp.where(is_perturbed, state.perturbation_size, 0) * make_probe_vector(x)
            point = context.point._replace(x=x + perturbation)
            step_size = jnp.where(is_first | is_perturbed, 0, model.step_size)  # a step of size 0 is a projection
            solution = solve_subproblem(QuadraticModel(step_size=step_size), point, context.geometry, max_iterations=1)
            trial_x = solution.x
        else:
            solution = solve_subproblem(model, context.point, context.geometry, self._max_subproblem_iterations)
            trial_x = jnp.where(is_first, x, solution.x)
        return trial_x, state._replace(directional_derivative=solution.directional_derivative)

    def step(self, state: SecantMethodState, trial: Point, context: Context) -> Step:
        current = context.point
        secant = context.secant
        derivative = state.directional_derivative
        is_forced = context.is_first_step | self._is_perturbation_step(context)
        accepted = is_acceptable(current, trial, secant, derivative, state.reference_value)
        accepted |= is_forced & jnp.isfinite(trial.value + secant.gradient_l1_norm)
        value = jnp.where(accepted, trial.value, current.value)
        averaged_value = value + self._nonmonotone_weight * (state.reference_value - value)
        reference_value = jnp.where(is_forced, value, averaged_value)

        # After a rejection, add enough damping to shorten the step by its overshoot.
        model_curvature = jnp.where(secant.step_norm > 0, (jnp.sqrt(abs(derivative)) / secant.step_norm) ** 2, 0)
        overshoot = estimate_overshoot(current, trial, derivative)
        increased_damping = jnp.fmax(2 * state.damping, model_curvature * (overshoot - 1))
        damping = jnp.where(accepted, 0, jnp.minimum(increased_damping, jnp.finfo(value.dtype).max ** 0.9))

        # With this curvature, the first step of a run or of a verification is as long as x.
        gradient_norm = jnp.where(secant.gradient_l1_norm > 0, secant.gradient_l1_norm, 1)
        initial_curvature = gradient_norm / jnp.where(secant.x_l1_norm > 0, secant.x_l1_norm, 1)
        is_perturbed = jnp.asarray(self._is_perturbation_step(context))
        restarts = context.is_first_step | (context.starts_verification & ~is_perturbed)
        restart_curvature = jnp.where(restarts, initial_curvature, 0)

        mean_magnitude = jnp.where(secant.x_l1_norm > 0, secant.x_l1_norm / current.x.size, 1)
        perturbation = jnp.where(accepted, _PERTURBATION_FRACTION * mean_magnitude, state.perturbation_size)
        has_no_prediction = is_forced | context.starts_verification | (state.damping > 0)
        prediction = jnp.where(has_no_prediction, jnp.inf, abs(derivative))
        curvature = jnp.fmax(jnp.fmin(secant.curvature, model_curvature), 0)
        curvature_scale = curvature * secant.x_l1_norm / current.x.size * secant.x_l1_norm

        scalars = (accepted, reference_value, damping, restart_curvature, prediction, curvature_scale, perturbation)
        scalars = scalar_packing.materialize_scalars(scalars)
        accepted, reference_value, damping, restart_curvature, prediction, curvature_scale, perturbation = scalars
        state = state._replace(
            memory=self._update_memory(state.memory, secant, accepted, restart_curvature, current, trial),
            reference_value=reference_value,
            damping=damping,
            perturbation_size=perturbation,
        )
        info = StepInfo(accepted=accepted, predicted_decrease=prediction, curvature_scale=curvature_scale)
        return Step(x=jnp.where(accepted, trial.x, current.x), state=state, report=info)
