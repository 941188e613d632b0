"""The regularised proximal Newton iteration with a backtracking line search, shared by the methods in `_newton.py`.

Each Newton step solves the subproblem of `_subproblem.py` with

    B = H + ridge·diag(H) + diag(gradient_magnitudes²/trust_radius)

The last term limits the step of a variable that has no curvature. Each trial of the line search toward the subproblem's
solution is one step of the method. A verification removes most of the regularisation, solves
more accurately, and without convexity perturbs the gradient to leave a saddle.
"""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._backend import control_flow, scalar_packing
from jaxgd._backend.scalar_packing import PackedTree
from jaxgd._jaxpr.custom_derivatives import LinearMap
from jaxgd._linalg.conjugate_gradient import make_probe_vector
from jaxgd._linalg.randomized import replace_zeros
from jaxgd._problem.problem import Point, Secant, estimate_rounding_error
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._utils import tree
from jaxgd.methods._acceptance import MAX_OVERSHOOT, estimate_overshoot, is_acceptable
from jaxgd.methods._base import Context, Method, Step, StepInfo, Traits
from jaxgd.methods._subproblem import CGInfo, QuadraticModel, SubproblemSolution, solve_subproblem

# The ridge, in multiples of eps. The default keeps rounding error in the gradient from moving x along a null space.
# A verification lowers it, to find the descent directions that it suppressed.
_DEFAULT_RIDGE = 4
_VERIFICATION_RIDGE = 1 / 256
_RIDGE_REDUCTION = 16  # after a successful step that the ridge shortened
# Without curvature, a step is at most eps to this power times the size of x, which a projection can still resolve.
_MAX_RADIUS_EXPONENT = -0.4
_RADIUS_GROWTH = 8  # after an accepted full step
_FAILED_SEARCH_RADIUS_FACTOR = 1 / 64  # at most, after the line search abandons a direction
_MIN_STEP_LENGTH = 1e-3  # if this is still too long, the direction is poor too
_NONFINITE_STEP_LENGTH = 0.9  # a full step that left the domain most often ended on its boundary, as with an entropy
_SUBPROBLEM_RTOL = 0.1
_VERIFICATION_SUBPROBLEM_RTOL = 1e-3
# An unconverged subproblem underestimates the decrease by up to the condition number. Outside a verification that is
# taken as the first number, and within one as eps to the second.
_UNCONVERGED_FACTOR = 100
_MAX_CONDITION_EXPONENT = -0.75
_PERTURBATION_COST = 1e-4  # the fraction of the objective's scale that a perturbation off a saddle may add
# Per step, a gradient magnitude falls by at most the first factor. A rejected trial may be far away, so it raises one
# by at most the second.
_MAX_MAGNITUDE_DECAY = 4
_MAX_MAGNITUDE_GROWTH = 64


class NewtonDirection(NamedTuple):
    """Statistics of the full step d from the current point to the subproblem's solution."""

    directional_derivative: Array
    ridge_term: Array  # ridge·dᵀdiag(H)d, the part of the directional derivative that the ridge absorbs
    predicted_decrease: Array
    product_count: Array  # Hessian-vector products in this step of the method; 0 while backtracking


class NewtonState(NamedTuple):
    preconditioner: Array  # a triangular factor of B, or the diagonal of H
    gradient_magnitudes: Array  # the recent size of each gradient entry, which scales a variable without curvature
    full_step_x: Array  # the subproblem's solution
    trust_radius: Array  # the most by which each such variable may change the objective in one step
    ridge: Array
    curvature_scale: Array
    step_length: Array  # of the next trial, as a fraction of the full step; 1 requests a new direction
    has_negative_curvature: Array
    is_perturbed: Array  # this verification began with a saddle perturbation
    direction: NewtonDirection


class HessianModel(NamedTuple):
    model: QuadraticModel
    preconditioner: Array
    diagonal: Array  # of H
    apply_sqrt: LinearMap  # about B^½: maps signs to a gradient that moves the minimiser evenly in all directions


class ProximalNewton(Method):
    """Minimises the second-order model over the set, and backtracks along the line to the minimiser."""

    traits: ClassVar[Traits] = Traits(is_adaptive=True, can_verify=True, has_cheap_step=False)
    _max_subproblem_iterations: ClassVar[int]

    def _init_preconditioner(self, x: Array) -> Array:
        raise NotImplementedError

    def _build_model(
        self,
        preconditioner: Array,
        ridge: Array,
        regularization: Array,
        context: Context,
        was_indefinite: ArrayLike = False,
    ) -> tuple[HessianModel, CGInfo]:
        """Builds B = H + ridge·diag(H) + diag(regularization) at `context.point`, from the last preconditioner.

        `was_indefinite` says that the last model had negative curvature.
        """
        raise NotImplementedError

    def _solve_subproblem(
        self, model: QuadraticModel, point: Point, context: Context, rtol: Array
    ) -> SubproblemSolution:
        return solve_subproblem(model, point, context.geometry, self._max_subproblem_iterations, rtol)

    def idle_limit(self, size: int, steps: Array) -> int:
        return 10  # enough for a whole line search, or to leave a saddle after a perturbation

    def init(self, x: Array) -> NewtonState:
        zero = jnp.zeros((), x.dtype)
        false = jnp.array(False)
        return NewtonState(
            preconditioner=self._init_preconditioner(x),
            gradient_magnitudes=jnp.zeros_like(x),
            full_step_x=x,
            trust_radius=zero,
            ridge=zero + _DEFAULT_RIDGE * tree.get_eps(x),
            curvature_scale=zero,
            step_length=zero + 1,
            has_negative_curvature=false,
            is_perturbed=false,
            direction=NewtonDirection(
                directional_derivative=zero,
                ridge_term=zero,
                predicted_decrease=zero + jnp.inf,
                product_count=jnp.int32(0),
            ),
        )

    def travel(self, state: NewtonState, x: Array, context: Context) -> tuple[Array, NewtonState]:
        """Returns the next trial point of the line search, after computing a new direction if one is needed."""

        def update_direction(packed_state: PackedTree) -> PackedTree:
            return PackedTree(self._compute_direction(packed_state.unpack(), context))

        is_first = context.is_first_step
        x = jnp.where(context.is_first_step, x, context.point.x)
        needs_direction = ~is_first & ((state.step_length == 1) | context.starts_verification)
        state = state._replace(direction=state.direction._replace(product_count=jnp.int32(0)))
        state = control_flow.cond_any(needs_direction, update_direction, PackedTree(state)).unpack()

        partial_step_x = x + state.step_length * (state.full_step_x - x)
        trial_x = jnp.where(is_first, x, jnp.where(state.step_length == 1, state.full_step_x, partial_step_x))
        if not context.geometry.constraint.convex:
            trial_x = context.geometry.project(trial_x)
        return trial_x, state

    def _compute_direction(self, state: NewtonState, context: Context) -> NewtonState:
        """Builds and solves the subproblem at `context.point`, and starts a line search toward its solution."""
        point = context.point
        eps = tree.get_eps(state.full_step_x)
        starts_verification = context.starts_verification

        value_sensitivity = jnp.sum(state.gradient_magnitudes * abs(point.x))
        max_radius = eps**_MAX_RADIUS_EXPONENT * jnp.maximum(value_sensitivity, abs(point.value))
        max_radius = jnp.where(max_radius > 0, max_radius, state.trust_radius)
        trust_radius = jnp.where(starts_verification, max_radius, jnp.minimum(state.trust_radius, max_radius))
        ridge = jnp.where(starts_verification, jnp.minimum(state.ridge, _VERIFICATION_RIDGE * eps), state.ridge)
        regularization = (state.gradient_magnitudes / jnp.sqrt(trust_radius)) ** 2
        regularization = jnp.maximum(regularization, jnp.finfo(trust_radius.dtype).tiny ** 0.9)
        hessian, cg_info = self._build_model(
            state.preconditioner, ridge, regularization, context, state.has_negative_curvature
        )

        is_perturbed = state.is_perturbed & context.is_verifying
        if not context.convex:
            is_perturbed |= starts_verification & state.has_negative_curvature
            objective_scale = jnp.maximum(state.curvature_scale, abs(point.value))
            perturbation = _make_saddle_perturbation(hessian, objective_scale, point.x, context.geometry)
            perturbation = jnp.where(starts_verification & is_perturbed, perturbation, 0)
            point = point._replace(gradient=point.gradient + perturbation)

        rtol = jnp.where(context.is_verifying, _VERIFICATION_SUBPROBLEM_RTOL, _SUBPROBLEM_RTOL)
        solution = self._solve_subproblem(hessian.model, point, context, rtol)
        if solution.cg_info is not None:
            cg_info = tree.add(cg_info, solution.cg_info)

        curvature_scale, hessian_term, regularization_term, flat_count, rounding_term = tree.sum_terms_fused(
            _compute_direction_terms, point.x, solution.x, hessian.diagonal, regularization, solution.normal_error_bound
        )
        derivative = solution.directional_derivative
        converged = solution.converged & (cg_info.unconverged_count == 0)
        unconverged_factor = jnp.where(context.is_verifying, eps**_MAX_CONDITION_EXPONENT, _UNCONVERGED_FACTOR)
        predicted_decrease = abs(derivative) * jnp.where(converged, 1, unconverged_factor) + rounding_term / 16
        # A step that the trust radius limits does not predict the remaining decrease, unless that is near its maximum.
        radius_is_active = jnp.where(derivative == 0, flat_count > 0, regularization_term > abs(derivative) / 4)
        is_damped = trust_radius < max_radius / 8
        # Damping can also suppress a flat direction while a stiff one makes up the step, so a verification allows none.
        has_no_prediction = is_damped & (radius_is_active | context.is_verifying)
        return state._replace(
            preconditioner=hessian.preconditioner,
            full_step_x=solution.x,
            trust_radius=trust_radius,
            ridge=ridge,
            curvature_scale=curvature_scale,
            step_length=jnp.ones_like(curvature_scale),
            has_negative_curvature=cg_info.negative_curvature_count > 0,
            is_perturbed=is_perturbed,
            direction=NewtonDirection(
                directional_derivative=derivative,
                ridge_term=ridge * hessian_term,
                predicted_decrease=jnp.where(has_no_prediction, jnp.inf, predicted_decrease),
                product_count=jnp.int32(cg_info.product_count),
            ),
        )

    def step(self, state: NewtonState, trial: Point, context: Context) -> Step:
        """Accepts the trial point or backtracks, and adapts the trust radius and the ridge."""
        current = context.point
        secant = context.secant
        direction = state.direction
        is_first = context.is_first_step
        is_full_step = state.step_length == 1
        is_finite = jnp.isfinite(trial.value + secant.gradient_l1_norm)
        is_forced = is_first | (state.is_perturbed & context.starts_verification)
        derivative = state.step_length * direction.directional_derivative
        accepted = is_acceptable(current, trial, secant, derivative, current.value, state.curvature_scale)
        accepted |= is_finite & is_forced

        interpolated_factor = jnp.minimum(
            1 / estimate_overshoot(current, trial, derivative), _find_tangent_intersection(current, trial, secant)
        )
        nonfinite_factor = jnp.where(is_full_step, _NONFINITE_STEP_LENGTH, state.step_length / 2)
        backtracked_length = state.step_length * jnp.where(is_finite, interpolated_factor, nonfinite_factor)
        search_failed = ~(direction.directional_derivative < 0) | (backtracked_length < _MIN_STEP_LENGTH)
        step_length = jnp.where(accepted | search_failed, 1, backtracked_length)

        radius_factor = jnp.where(
            accepted,
            jnp.where(is_full_step, _RADIUS_GROWTH, state.step_length),
            jnp.where(search_failed, jnp.minimum(backtracked_length, _FAILED_SEARCH_RADIUS_FACTOR), 1),
        )
        trust_radius = jnp.where(is_first, _compute_initial_radius(trial, secant), state.trust_radius * radius_factor)

        decreased = trial.value < current.value - estimate_rounding_error(current.value, secant.value_sensitivity)
        ridge_is_active = direction.ridge_term > abs(direction.directional_derivative) / 8
        reduced_ridge = jnp.maximum(state.ridge / _RIDGE_REDUCTION, (16 * tree.get_eps(trial.x)) ** 2)
        ridge = jnp.where(accepted & decreased & ridge_is_active, reduced_ridge, state.ridge)

        predicted_decrease = jnp.where(is_full_step & ~is_forced, direction.predicted_decrease, jnp.inf)
        accepted, trust_radius, ridge, step_length, predicted_decrease = scalar_packing.materialize_scalars(
            (accepted, trust_radius, ridge, step_length, predicted_decrease)
        )

        info = StepInfo(
            accepted=accepted,
            predicted_decrease=predicted_decrease,
            curvature_scale=state.curvature_scale,
            # Near a saddle the predicted decrease is small but grows, so only a stall may end this verification.
            speculative_decrease=jnp.where(state.is_perturbed, jnp.inf, 0),
            evaluations=direction.product_count,
        )
        previous_magnitudes = jnp.where(is_first, 0, state.gradient_magnitudes)
        state = state._replace(
            gradient_magnitudes=_update_gradient_magnitudes(previous_magnitudes, trial.gradient, accepted),
            trust_radius=trust_radius,
            ridge=ridge,
            step_length=step_length,
        )
        return Step(x=jnp.where(accepted, trial.x, current.x), state=state, report=info)


def _compute_direction_terms(
    x: Array, y: Array, diagonal: Array, regularization: Array, normal_error: Array
) -> tuple[Array, ...]:
    """Returns the entrywise terms of the sums that describe the step from x to y."""
    d = y - x
    is_flat = (regularization > diagonal).astype(x.dtype)
    rounding_term = normal_error / (diagonal + regularization) * normal_error  # a decrease that this error could hide
    return diagonal * x * x, diagonal * d * d, regularization * d * d, is_flat, rounding_term


def _compute_initial_radius(point: Point, secant: Secant) -> Array:
    objective_scale = secant.gradient_l1_norm * secant.x_l1_norm / point.x.size + abs(point.value)
    fallback_scale = jnp.where(secant.gradient_l1_norm > 0, secant.gradient_l1_norm, 1)
    objective_scale = jnp.where(objective_scale > 0, objective_scale, fallback_scale)
    return tree.get_eps(objective_scale) ** _MAX_RADIUS_EXPONENT * objective_scale


def _update_gradient_magnitudes(previous: Array, gradient: Array, accepted: Array) -> Array:
    magnitudes = jnp.where(jnp.isnan(gradient), 0, abs(gradient))
    if_accepted = jnp.maximum(magnitudes, previous / _MAX_MAGNITUDE_DECAY)
    if_rejected = jnp.clip(magnitudes, previous, _MAX_MAGNITUDE_GROWTH * previous)
    return replace_zeros(jnp.where(accepted, if_accepted, if_rejected))


def _find_tangent_intersection(current: Point, trial: Point, secant: Secant) -> Array:
    """Returns the fraction of the step at which the tangents at its two ends intersect.

    Where the objective grows only linearly, as a robust loss does, quadratic interpolation puts the minimiser far
    beyond that.
    """
    loss_increase = (trial.value - trial.penalty) - (current.value - current.penalty)
    fraction = (secant.directional_derivative + secant.s_dot_y - loss_increase) / secant.s_dot_y
    return jnp.where((secant.s_dot_y > 0) & (fraction > 0), jnp.maximum(fraction, 1 / MAX_OVERSHOOT), 1)


def _make_saddle_perturbation(hessian: HessianModel, objective_scale: Array, x: Array, geometry: ProxTerm) -> Array:
    """Returns a term for the gradient that moves x slightly, in a direction that no symmetry is likely to preserve.

    The gradient is zero at a saddle or a maximum, but near one, each step doubles the distance from it.
    """
    perturbation = hessian.apply_sqrt(make_probe_vector(hessian.diagonal))
    scale = jnp.where(objective_scale > 0, objective_scale, 1 / jnp.mean(perturbation**2))
    perturbation = perturbation * jnp.sqrt(_PERTURBATION_COST * scale / perturbation.size)
    if not geometry.is_entrywise:
        return perturbation
    # Reverse each entry that an active bound would block.
    is_blocked = geometry.project(x - jnp.sign(perturbation) * (1 + abs(x))) == x
    return jnp.where(is_blocked, -perturbation, perturbation)
