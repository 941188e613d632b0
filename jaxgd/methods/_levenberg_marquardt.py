"""The Levenberg-Marquardt iteration, as a trust-region method. `_gauss_newton.py` has its linear algebra.

Each step solves the subproblem of `_subproblem.py`, with the set and the penalty, for

    B = JᵀJ + λ·D²

D holds the largest norm that each column of J has had, so that no step depends on the units of x. The damping λ ≥ 0 is
the least for which ‖D·step‖ is within the trust radius. The next step is computed as soon as a point is evaluated, so
the termination test sees the decrease that the *undamped* model predicts there. If J has full rank, that is conclusive.

Two kinds of minimum would never pass that test, and are recognised after a poor step. If J is singular at a minimum,
the undamped model lacks the curvature of the residuals, and the damped one predicts no decrease. If the residuals are
only rounding error, the trust radius falls to that of x, and the undamped step is not much longer.

A verification restores the trust radius and accepts one step whatever its value, which can pass along a curved valley.
If J does not determine some variables, that step moves them instead, off a saddle point or back from a plateau.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._backend import control_flow, scalar_packing
from jaxgd._jaxpr.custom_derivatives import LinearMap
from jaxgd._linalg.conjugate_gradient import make_probe_vector
from jaxgd._linalg.randomized import replace_zeros
from jaxgd._problem.problem import Point, estimate_rounding_error
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.methods._acceptance import estimate_overshoot
from jaxgd.methods._base import Context, Method, Step, StepInfo, Traits
from jaxgd.methods._subproblem import QuadraticModel, SubproblemSolution, select_step_size, solve_subproblem

# The gain is the actual decrease over the predicted one. These thresholds are the usual ones.
_MIN_GAIN = 1e-4
_POOR_GAIN = 0.25
_GOOD_GAIN = 0.75
_MAX_RADIUS_REDUCTION = 4
_MIN_RADIUS_GROWTH = 2
_MAX_RADIUS_GROWTH = 16
_MIN_INITIAL_RADIUS = 0.1  # times ‖r‖, for a start at or near 0
# Below eps to this power of the objective, a change in its value may be noise from cancellation inside the model.
_VALUE_NOISE_EXPONENT = 0.4
# A column that has fallen to eps to this power of its largest norm belongs to a variable that no longer acts.
_VANISHED_COLUMN_EXPONENT = 0.5
_IDLE_LIMIT = 20  # rejected steps, over which the trust radius falls by up to twelve orders of magnitude
_X_NOISE_EXPONENT = 0.75  # noise in the residuals can explain a step of eps to this power times x
_PERTURBATION = 0.01  # of each undetermined variable's size, at the start of a verification
_MAX_CONTRACTION = 0.9  # per step, that is inferred from two predictions
_SUBPROBLEM_RTOL = 1e-3
_UNCONVERGED_FACTOR = 100  # on the predicted decrease, which an unconverged subproblem underestimates


class ProposedStep(NamedTuple):
    """Statistics of the step d to the next trial point."""

    directional_derivative: Array  # penalty included
    curvature: Array  # dᵀJᵀJd
    length: Array  # in the units of the trust radius
    is_damped: Array


class Candidate(NamedTuple):
    """The incumbent, or during a verification the point that is verified."""

    value: Array
    prediction: Array  # of the decrease that remains there


class LevenbergMarquardtState(NamedTuple):
    hessian: Array  # at the incumbent: a triangular factor of JᵀJ, or its diagonal
    max_column_norms: Array
    trust_radius: Array
    max_radius_growth: Array  # at the next good step
    value_noise: Array  # of the incumbent's value
    reweighting: Array  # see `Loss.compute_weights`
    candidate: Candidate
    step: ProposedStep


class StepBounds(NamedTuple):
    length: Array  # of the damped step, as the trust radius limits it
    # Upper bounds for the step that λ = 0 would give.
    undamped_length: Array
    undamped_decrease: Array


class DampedModel(NamedTuple):
    make_model: Callable[[], QuadraticModel]
    free_step: Array | None  # B⁻¹ times the projected gradient, if that is known
    damping: Array  # λ
    bound_step: Callable[[Array, Array, Array], StepBounds]  # given dᵀBd, its rounding error and ‖Dd‖² for the step d


class _Columns(NamedTuple):
    """What the columns Jⱼ of the Jacobian say about the variables."""

    max_norms: Array
    scales: Array  # D
    has_vanished: Array
    is_undetermined: Array
    curvature_scale: Array  # Σ (‖Jⱼ‖·xⱼ)², the squared size of the terms in the residuals
    x_norm: Array  # ‖Dx‖
    is_zero: Array
    has_dependent: Array
    has_undetermined: Array
    has_plateau: Array


class _Evidence(NamedTuple):
    """What the subproblem says about the incumbent."""

    bounds: StepBounds
    damped_decrease: Array  # scaled to λ = 1 if λ is larger
    tail_factor: Array
    is_exact: Array
    is_poor_step: Array
    trust_radius: Array
    is_interior: Array  # neither the set nor the penalty acts on the gradient


class GaussNewtonModel(NamedTuple):
    hessian: Array  # to be stored
    product: LinearMap  # v ↦ JᵀJv
    column_norms: Array
    is_dependent: Array  # for each column, whether the others span it
    is_exact: ArrayLike  # it is solved to rounding error
    evaluations: ArrayLike
    add_damping: Callable[[Array, Array, Array], DampedModel]  # of the projected gradient, D and the trust radius


class LevenbergMarquardt(Method):
    """For a `ResidualObjective`, or an augmented Lagrangian of one."""

    traits: ClassVar[Traits] = Traits(is_adaptive=True, can_verify=True, has_cheap_step=False, predicts_next_step=True)
    _max_subproblem_iterations: ClassVar[int]

    def _init_hessian(self, x: Array) -> Array:
        raise NotImplementedError

    def _evaluate_trial(self, state: LevenbergMarquardtState, x: Array, context: Context) -> tuple[Point, Tree]:
        """Returns the evaluated point, and whatever else `_build_model` needs from that evaluation."""
        return context.problem.evaluate(x), None

    def _build_model(
        self, state: LevenbergMarquardtState, trial_data: Tree, accepted: Array, context: Context
    ) -> GaussNewtonModel:
        """Returns the model at `context.point`, which is the trial point if that was `accepted`."""
        raise NotImplementedError

    def idle_limit(self, size: int, steps: Array) -> int:
        return _IDLE_LIMIT

    def init(self, x: Array) -> LevenbergMarquardtState:
        zero = jnp.zeros((), x.dtype)
        return LevenbergMarquardtState(
            hessian=self._init_hessian(x),
            max_column_norms=jnp.zeros_like(x),
            trust_radius=zero,
            max_radius_growth=zero + _MAX_RADIUS_GROWTH,
            value_noise=zero,
            reweighting=zero + 1,
            candidate=Candidate(value=zero, prediction=zero + jnp.inf),
            step=ProposedStep(directional_derivative=zero, curvature=zero, length=zero, is_damped=jnp.array(False)),
        )

    def evaluate(self, state: LevenbergMarquardtState, x: Array, context: Context) -> tuple[Point, Tree]:
        trial, trial_data = self._evaluate_trial(state, x, context)
        return trial, (state, trial_data)

    def step(self, evaluated: tuple[LevenbergMarquardtState, Tree], trial: Point, context: Context) -> Step:
        """Accepts or rejects the trial point, updates the trust radius, and solves the next subproblem."""
        state, trial_data = evaluated
        is_forced = is_step_forced(context)
        gain = _compute_gain(state, trial, context)
        is_finite = jnp.isfinite(trial.value + context.secant.gradient_l1_norm)
        accepted = is_finite & (is_forced | (may_accept(state, trial.value, context) & (gain > _MIN_GAIN)))
        is_poor_step = ~(accepted & (is_forced | (gain >= _POOR_GAIN)))
        trust_radius, max_growth = _update_trust_radius(state, trial, context.point, gain, is_poor_step)
        accepted, is_poor_step, trust_radius, max_growth = scalar_packing.materialize_scalars(
            (accepted, is_poor_step, trust_radius, max_growth)
        )
        context = context._replace(point=tree.where(accepted, trial, context.point))
        state = state._replace(trust_radius=trust_radius, max_radius_growth=max_growth)
        gauss_newton = self._build_model(state, trial_data, accepted, context)
        return self._propose_step(state, gauss_newton, context, accepted, is_poor_step)

    def _propose_step(
        self,
        state: LevenbergMarquardtState,
        gauss_newton: GaussNewtonModel,
        context: Context,
        accepted: Array,
        is_poor_step: Array,
    ) -> Step:
        """Solves the subproblem at `context.point`, and reports the decrease that remains there."""
        point = context.point
        geometry = context.geometry
        x = point.x
        eps = tree.get_eps(x)
        columns = _analyze_columns(gauss_newton, state.max_column_norms, context)
        residual_norm = jnp.sqrt(2 * abs(point.value))
        resets_radius = (is_step_forced(context) & accepted) | context.starts_verification
        initial_radius = jnp.maximum(columns.x_norm, _MIN_INITIAL_RADIUS * residual_norm)
        trust_radius = jnp.where(resets_radius, initial_radius, state.trust_radius)

        # One call of the prox gives the projected gradient, or else the perturbed point.
        perturbs = context.starts_verification & columns.has_undetermined & (not context.convex)
        t = select_step_size(columns.scales**2, point, geometry)
        z = jnp.where(perturbs, _perturb_undetermined(x, context.origin, columns), x - t * point.gradient)
        prox_z = z if geometry.is_unconstrained else geometry.prox(z, t)
        is_interior = jnp.all(z == prox_z) | geometry.is_unconstrained
        damped = gauss_newton.add_damping(point.gradient + (z - prox_z) / t, columns.scales, trust_radius)
        solution = self._solve_subproblem(damped, point, geometry, t, is_interior)
        converged = solution.converged
        evaluations = gauss_newton.evaluations
        if solution.cg_info is not None:
            converged &= solution.cg_info.unconverged_count == 0
            evaluations += solution.cg_info.product_count

        d = solution.x - x
        curvature, step_norm_squared = tree.sum_terms_fused(
            lambda d, image, scales: (d * image, (scales * d) ** 2), d, gauss_newton.product(d), columns.scales
        )
        decrease = abs(solution.directional_derivative)
        # A damped step may be lost in the rounding of x, although the undamped one would not be.
        rounding_term = eps**2 * (columns.curvature_scale + damped.damping * columns.x_norm**2) * (damped.damping > 0)
        decrease_bound = decrease * jnp.where(converged, 1, _UNCONVERGED_FACTOR)
        evidence = _Evidence(
            bounds=damped.bound_step(decrease_bound, rounding_term, step_norm_squared),
            damped_decrease=(decrease_bound + rounding_term) * jnp.maximum(damped.damping, 1),
            tail_factor=_estimate_tail_factor(state.step, decrease, accepted),
            is_exact=jnp.logical_and(gauss_newton.is_exact, converged),
            is_poor_step=is_poor_step,
            trust_radius=trust_radius,
            is_interior=is_interior,
        )
        prediction, is_conclusive = scalar_packing.materialize_scalars(_predict_decrease(evidence, columns, context))

        # An iterative solve is accurate only from the first step of a verification on.
        is_candidate = ~context.is_verifying | (context.starts_verification & ~jnp.asarray(gauss_newton.is_exact))
        candidate = tree.where(is_candidate, Candidate(value=point.value, prediction=prediction), state.candidate)
        prediction = jnp.where(perturbs, jnp.inf, _predict_for_candidate(candidate, point.value, prediction, context))

        state = state._replace(
            hessian=gauss_newton.hessian,
            max_column_norms=columns.max_norms,
            trust_radius=trust_radius,
            value_noise=_estimate_value_noise(point.value, residual_norm, columns.curvature_scale),
            reweighting=jnp.fmin(jnp.sqrt(decrease) / residual_norm, 1),
            candidate=candidate,
            step=ProposedStep(
                directional_derivative=solution.directional_derivative,
                curvature=curvature,
                length=evidence.bounds.length,
                is_damped=damped.damping > 0,
            ),
        )
        info = StepInfo(
            accepted=accepted,
            predicted_decrease=prediction,
            evaluations=evaluations,
            is_conclusive=is_conclusive,
        )
        next_x = jnp.where(perturbs, prox_z, solution.x)
        return Step(x=jnp.where(jnp.isfinite(next_x), next_x, x), state=state, report=info)

    def _solve_subproblem(
        self, damped: DampedModel, point: Point, geometry: ProxTerm, t: Array, is_interior: Array
    ) -> SubproblemSolution:
        """Skips the search for the active face if no bound acts. `is_interior` says that none acts on the gradient."""

        def solve(point: Point) -> SubproblemSolution:
            model = damped.make_model()
            solution = solve_subproblem(model, point, geometry, self._max_subproblem_iterations, _SUBPROBLEM_RTOL)
            return solution._replace(normal_error_bound=None)

        if damped.free_step is None or not (geometry.is_unconstrained or geometry.is_entrywise):
            return solve(point)
        y = point.x - damped.free_step
        free_solution = SubproblemSolution(x=y, directional_derivative=jnp.sum(point.gradient * (y - point.x)))
        if geometry.is_unconstrained:
            return free_solution
        is_free = is_interior & jnp.all(geometry.prox(y, t) == y)
        # XLA would hoist a search that does not depend on the carry, and so run it always.
        initial = free_solution._replace(x=jnp.where(is_free, y, point.x))
        return control_flow.cond_any(~is_free, lambda carry: solve(point._replace(x=carry.x)), initial)


def is_step_forced(context: Context) -> Array:
    """Returns whether the trial point is accepted whatever its value.

    The first trial point of a verification was proposed before it began, so the forced one is the second.
    """
    return context.is_first_step | (context.challenge == 2)


def may_accept(state: LevenbergMarquardtState, value: Array, context: Context) -> Array:
    """Returns whether a trial point with this value is worth its derivatives."""
    return value <= context.point.value + state.value_noise


def _analyze_columns(gauss_newton: GaussNewtonModel, previous_max_norms: Array, context: Context) -> _Columns:
    x = context.point.x
    norms = gauss_newton.column_norms
    max_norms = jnp.maximum(norms, previous_max_norms)
    scales = replace_zeros(max_norms)
    has_vanished = norms <= tree.get_eps(x) ** _VANISHED_COLUMN_EXPONENT * max_norms
    is_undetermined = has_vanished | gauss_newton.is_dependent
    # The column of a variable that enters as a square vanishes at 0, where there may well be a minimum.
    is_on_plateau = has_vanished & (abs(x) > abs(context.origin) / 2) & (max_norms > 0)

    def compute_terms(x: Array, norms: Array, scales: Array, *masks: Array) -> tuple[Array, ...]:
        return (norms * x) ** 2, (scales * x) ** 2, norms, *(mask.astype(x.dtype) for mask in masks)

    curvature_scale, x_norm_squared, norm_sum, dependent_count, undetermined_count, plateau_count = (
        tree.sum_terms_fused(compute_terms, x, norms, scales, gauss_newton.is_dependent, is_undetermined, is_on_plateau)
    )
    return _Columns(
        max_norms=max_norms,
        scales=scales,
        has_vanished=has_vanished,
        is_undetermined=is_undetermined,
        curvature_scale=curvature_scale,
        x_norm=jnp.sqrt(x_norm_squared),
        is_zero=norm_sum == 0,
        has_dependent=dependent_count > 0,
        has_undetermined=undetermined_count > 0,
        has_plateau=plateau_count > 0,
    )


def _predict_decrease(evidence: _Evidence, columns: _Columns, context: Context) -> tuple[Array, Array]:
    """Returns the decrease that remains at `context.point`, and whether that prediction needs no verification."""
    point = context.point
    eps = tree.get_eps(point.x)
    bounds = evidence.bounds
    prediction = bounds.undamped_decrease * evidence.tail_factor

    is_singular_minimum = (
        evidence.is_poor_step & (evidence.damped_decrease <= context.goal) & ~(prediction <= context.goal)
    )
    has_collapsed_radius = evidence.is_poor_step & (evidence.trust_radius <= eps * columns.x_norm)
    is_noise = has_collapsed_radius & (bounds.undamped_length <= eps**_X_NOISE_EXPONENT * columns.x_norm)
    is_rounding_error = bounds.undamped_decrease <= eps**2 * columns.curvature_scale
    is_conclusive = evidence.is_exact & ~columns.has_dependent & (is_noise | is_rounding_error | ~is_singular_minimum)

    # A column also vanishes when the set or the penalty removes the term that it belongs to, which is no plateau.
    is_plateau = columns.has_plateau & evidence.is_interior & ~is_conclusive
    is_flat = columns.is_zero & (point.value != point.penalty) & (not context.convex)
    has_no_prediction = is_plateau | is_flat | jnp.isnan(prediction)
    is_negligible = is_singular_minimum | is_noise | is_rounding_error
    return jnp.where(has_no_prediction, jnp.inf, jnp.where(is_negligible, 0, prediction)), is_conclusive


def _predict_for_candidate(candidate: Candidate, value: Array, prediction: Array, context: Context) -> Array:
    """Returns what the `prediction` at a point with this `value` says about the candidate.

    A verification that converges to a higher value, or to none in time, leaves the candidate's own prediction.
    """
    prediction = jnp.maximum(prediction, jnp.minimum(candidate.prediction, value - candidate.value))
    return jnp.where(context.challenge >= _IDLE_LIMIT, jnp.minimum(prediction, candidate.prediction), prediction)


def _estimate_tail_factor(previous: ProposedStep, decrease: Array, accepted: Array) -> Array:
    """Returns the squared ratio of the distance to the solution to the next step, if steps shrink geometrically."""
    ratio = decrease / abs(previous.directional_derivative)
    contraction = jnp.where(accepted & (ratio < 1), jnp.minimum(jnp.sqrt(ratio), _MAX_CONTRACTION), 0)
    return (1 - contraction) ** -2


def _estimate_value_noise(value: Array, residual_norm: Array, curvature_scale: Array) -> Array:
    """Each residual is a difference of terms of about the size of J·diag(x), and has their rounding error."""
    rounding_error = estimate_rounding_error(value, residual_norm * jnp.sqrt(curvature_scale))
    return jnp.maximum(rounding_error, tree.get_eps(value) ** _VALUE_NOISE_EXPONENT * abs(value))


def _compute_gain(state: LevenbergMarquardtState, trial: Point, context: Context) -> Array:
    """Returns the actual decrease over the predicted one.

    A decrease that noise in the values could hide is measured by the gradients instead, with the trapezoidal rule,
    unless the values confirm the prediction, as noise seldom would.
    """
    current = context.point
    step = state.step
    predicted = current.penalty - trial.penalty - context.secant.directional_derivative - step.curvature / 2
    gain_by_values = (current.value - trial.value) / predicted
    slope = abs(step.directional_derivative)
    gain_by_gradients = (slope - context.secant.s_dot_y / 2) / jnp.maximum(slope - step.curvature / 2, slope / 2)
    uses_values = (predicted > state.value_noise) | (abs(1 - gain_by_values) < 1 - _POOR_GAIN)
    return jnp.where(uses_values, gain_by_values, gain_by_gradients)


def _update_trust_radius(
    state: LevenbergMarquardtState, trial: Point, current: Point, gain: Array, is_poor_step: Array
) -> tuple[Array, Array]:
    """Returns the next trust radius, and the limit on its next growth, which doubles with each good step in a row."""
    step = state.step
    radius = state.trust_radius
    overshoot = jnp.minimum(estimate_overshoot(current, trial, step.directional_derivative), _MAX_RADIUS_REDUCTION)
    reduced_radius = jnp.fmin(step.length, radius) / overshoot
    # The error of the gain is about proportional to the length of the step.
    growth = jnp.clip((1 - _GOOD_GAIN) / abs(1 - gain), _MIN_RADIUS_GROWTH, state.max_radius_growth)
    increased_radius = jnp.where(step.is_damped, growth * radius, jnp.fmax(radius, _MIN_RADIUS_GROWTH * step.length))
    radius = jnp.where(is_poor_step, reduced_radius, jnp.where(gain > _GOOD_GAIN, increased_radius, radius))
    max_growth = jnp.minimum(2 * state.max_radius_growth, _MAX_RADIUS_GROWTH)
    return radius, jnp.where(is_poor_step | (gain <= _GOOD_GAIN), _MIN_RADIUS_GROWTH, max_growth)


def _perturb_undetermined(x: Array, origin: Array, columns: _Columns) -> Array:
    """Returns each variable that no longer acts to its initial value, and moves all undetermined ones slightly."""
    x = jnp.where(columns.has_vanished, origin, x)
    sizes = jnp.where(x == 0, 1, abs(x))
    return x + jnp.where(columns.is_undetermined, _PERTURBATION * sizes * abs(make_probe_vector(x)), 0)
