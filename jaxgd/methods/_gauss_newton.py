"""The Gauss-Newton model of Levenberg-Marquardt: a QR factor of the dense Jacobian, or matrix-free.

In an augmented Lagrangian, the terms of the general constraints keep their exact Hessian.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from jaxgd._backend import control_flow
from jaxgd._jaxpr.custom_derivatives import LinearMap
from jaxgd._jaxpr.jacobian import JacobianOperator
from jaxgd._linalg.randomized import PROBE_COUNT, replace_zeros, sample_uniform
from jaxgd._linalg.triangular import compute_triangular_factor, get_rank_tolerance
from jaxgd._problem.constraints import AugmentedObjective
from jaxgd._problem.problem import Point, Problem
from jaxgd._problem.residuals import ResidualObjective
from jaxgd._utils import tree
from jaxgd.methods._base import Context
from jaxgd.methods._levenberg_marquardt import (
    DampedModel,
    GaussNewtonModel,
    LevenbergMarquardt,
    LevenbergMarquardtState,
    StepBounds,
    is_step_forced,
    may_accept,
)
from jaxgd.methods._preconditioner import estimate_hessian_diagonal, update_hessian_factor
from jaxgd.methods._projected_cg import solve_projected_cg
from jaxgd.methods._subproblem import CGInfo, QuadraticModel, make_factored_model, select_step_size

# A dependent column gets a ridge of eps to this power, which keeps the rounding error of the gradient from moving x
# along the null space, or from predicting a decrease there.
_NULL_RIDGE_EXPONENT = 2 / 3
_RADIUS_TOLERANCE = 1.1  # a step may exceed the trust radius by this factor
_MAX_DAMPING_ITERATIONS = 10

_CG_RIDGE = 4  # in multiples of eps, for the null space that conjugate gradients do not identify
_MAX_DAMPING_SHARE = 0.25  # of a step's curvature, up to which it counts as undamped
_MAX_SAMPLING_ERROR = 8  # a factor. A larger change in an estimated diagonal entry is real
_AVERAGED_STEP_COUNT = 4
_MAX_CG_ITERATIONS = 2000
# Tolerances on the squared residual of conjugate gradients.
_CG_RTOL = 1e-4
_VERIFICATION_CG_RTOL = 1e-10
_VERIFICATION_SAFETY_FACTOR = 1e3  # divides the decrease tolerance


def _split_objective(problem: Problem) -> tuple[ResidualObjective, Problem | None]:
    """Returns the least-squares term, and a problem with the rest of an augmented Lagrangian if there is one."""
    objective = problem.objective
    if not isinstance(objective, AugmentedObjective):
        return objective, None
    return objective.objective, problem._replace(objective=objective._replace(objective=lambda _: 0))


class _TrialFactor(NamedTuple):
    augmented_factor: Array  # [R | Qᵀr], for J = QR
    has_jacobian: Array


class _UndampedStep(NamedTuple):
    factor_diagonal: Array
    length: Array
    decrease: Array


class _DampingCarry(NamedTuple):
    next_damping: Array
    damping: Array
    factor: Array  # of B
    step: Array
    length: Array
    undamped: _UndampedStep


class DenseLevenbergMarquardt(LevenbergMarquardt):
    """Evaluates one Jacobian for each accepted point. JᵀJ is never formed, since that squares the condition number."""

    _max_subproblem_iterations = 60

    def _init_hessian(self, x: Array) -> Array:
        return jnp.eye(x.size, x.size + 1, dtype=x.dtype)

    def _evaluate_trial(self, state: LevenbergMarquardtState, x: Array, context: Context) -> tuple[Point, _TrialFactor]:
        """A point that its value rejects gets no Jacobian, and a gradient of NaN."""
        objective, constraint_terms = _split_objective(context.problem)
        linearized = objective.linearize(x)
        if constraint_terms is None:
            penalty = context.geometry.evaluate_penalty(x)
            rest = Point(x=x, value=penalty, penalty=penalty, gradient=jnp.zeros_like(x))
        else:
            rest = constraint_terms.evaluate(x)
        value = objective.loss(linearized.residuals) + rest.value

        def differentiate() -> tuple[Array, Array]:
            gradient, augmented = objective.compute_dense_derivatives(linearized, x, state.reweighting)
            return gradient + rest.gradient, compute_triangular_factor(augmented, x.size)

        has_jacobian = is_step_forced(context) | may_accept(state, value, context)
        gradient, factor = lax.cond(has_jacobian, differentiate, lambda: (x * jnp.nan, state.hessian))
        return rest._replace(value=value, gradient=gradient), _TrialFactor(factor, has_jacobian=has_jacobian)

    def _build_model(
        self, state: LevenbergMarquardtState, trial_data: _TrialFactor, accepted: Array, context: Context
    ) -> GaussNewtonModel:
        objective, constraint_terms = _split_objective(context.problem)
        x = context.point.x
        eps = tree.get_eps(x)
        tolerance = get_rank_tolerance(x, objective.residual_count)
        augmented_factor = trial_data.augmented_factor
        factored_gradient = context.point.gradient  # the part that the last column stands for
        if constraint_terms is not None:
            product = constraint_terms.make_hessian_product(x)
            factor = _add_hessian(augmented_factor[:, :-1], product, state.hessian[:, :-1], tolerance)
            augmented_factor = jnp.pad(factor, ((0, 0), (0, 1)))
            factored_gradient = jnp.zeros_like(x)
        augmented_factor = jnp.where(accepted, augmented_factor, state.hessian)
        factor = augmented_factor[:, :-1]
        norms = jnp.sqrt(jnp.sum(factor * factor, 0))
        is_dependent = ~(abs(jnp.diag(factor)) > tolerance * norms) | (norms == 0)

        def add_damping(gradient: Array, scales: Array, trust_radius: Array) -> DampedModel:
            ridge = jnp.where(is_dependent, eps**_NULL_RIDGE_EXPONENT * jnp.where(norms > 0, norms / scales, 1) ** 2, 0)
            scaled_factor = augmented_factor / jnp.append(scales, 1)
            extra_gradient = (gradient - factored_gradient) / scales
            search = _find_damping(scaled_factor, extra_gradient, ridge, trust_radius, context.goal)

            def bound_step(decrease: Array, rounding_error: Array, _: Array) -> StepBounds:
                # The ratio of the determinants is at least the largest eigenvalue of (JᵀJ)⁻¹B. The search gives a
                # second bound, which ignores the set.
                determinant_ratio = jnp.prod(jnp.diag(search.factor) / search.undamped.factor_diagonal) ** 2
                bound = (decrease + rounding_error) * determinant_ratio
                bound = jnp.where(search.damping > 0, jnp.fmin(bound, search.undamped.decrease), bound)
                return StepBounds(length=search.length, undamped_length=search.undamped.length, undamped_decrease=bound)

            return DampedModel(
                make_model=lambda: make_factored_model(search.factor * scales, context.point, context.geometry),
                free_step=search.step / scales,
                damping=search.damping,
                bound_step=bound_step,
            )

        return GaussNewtonModel(
            hessian=augmented_factor,
            product=lambda v: (factor @ v) @ factor,
            column_norms=norms,
            is_dependent=is_dependent,
            is_exact=True if constraint_terms is None else ~context.is_first_step,
            evaluations=jnp.int32(trial_data.has_jacobian) - 1,  # the solver counts one for each trial point
            add_damping=add_damping,
        )


def _add_hessian(factor: Array, product: LinearMap, previous_factor: Array, tolerance: float) -> Array:
    """Returns a factor of |RᵀR + H|, for R = `factor` and the H of `product`. It refines `previous_factor`."""
    ridge = (tolerance / 4) ** 2  # keeps the factor invertible, and a dependent column below the rank tolerance
    regularization = ridge * replace_zeros(jnp.sum(factor * factor, 0))
    new_factor, _, _ = update_hessian_factor(
        previous_factor, lambda v: (factor @ v) @ factor + product(v), ridge, regularization
    )
    return new_factor


def _find_damping(
    augmented_factor: Array, extra_gradient: Array, ridge: Array, trust_radius: Array, negligible_decrease: ArrayLike
) -> _DampingCarry:
    """Finds the least λ ≥ 0 for which the step B⁻¹g is within `trust_radius`, or its decrease is negligible.

    For `augmented_factor` = [R | q], B is RᵀR + diag(ridge) + λI and g is Rᵀq + `extra_gradient`. The reciprocal of the
    step's length is concave and nearly linear in λ, so Newton's method rises monotonically to the root.
    """
    eps = tree.get_eps(ridge)
    size = ridge.size
    gradient = augmented_factor[:, -1] @ augmented_factor[:, :-1] + extra_gradient
    max_damping = jnp.fmin(jnp.sum(abs(gradient)) / trust_radius, eps**-2)  # at least the root

    def run_iteration(carry: _DampingCarry) -> tuple[_DampingCarry, Array]:
        damping = carry.next_damping
        damping_rows = jnp.eye(size, size + 1, dtype=ridge.dtype) * jnp.sqrt(ridge + damping)[:, None]
        damped = compute_triangular_factor(jnp.concatenate([augmented_factor, damping_rows]), size)
        factor = damped[:, :-1]
        inverse = solve_triangular(factor, jnp.eye(size, dtype=ridge.dtype))
        whitened_gradient = damped[:, -1] + extra_gradient @ inverse
        step = inverse @ whitened_gradient
        relative_step = step / trust_radius
        length_squared, decrease, slope = tree.sum_terms_fused(
            lambda *vectors: tuple(vector * vector for vector in vectors),
            relative_step,
            whitened_gradient,
            relative_step @ inverse,
        )
        length = jnp.sqrt(length_squared)
        correction = (length - 1) * (length_squared / slope)
        # If the correction has overflowed, the search continues from a damping near the rounding error of B.
        next_damping = jnp.fmin(damping + jnp.where(correction > 0, correction, eps + damping / eps), max_damping)
        current = _UndampedStep(factor_diagonal=jnp.diag(factor), length=length * trust_radius, decrease=decrease)
        next_carry = _DampingCarry(
            next_damping=next_damping,
            damping=damping,
            factor=factor,
            step=step,
            length=current.length,
            undamped=tree.where(damping == 0, current, carry.undamped),
        )
        is_accepted = (length <= _RADIUS_TOLERANCE) | ((damping == 0) & (decrease <= negligible_decrease))
        return next_carry, ~is_accepted & (next_damping > damping)

    zero = jnp.zeros((), ridge.dtype)
    initial = _DampingCarry(
        next_damping=zero,
        damping=zero,
        factor=augmented_factor[:, :-1],
        step=gradient,
        length=zero,
        undamped=_UndampedStep(factor_diagonal=ridge, length=zero, decrease=zero),
    )
    return control_flow.run_do_while(run_iteration, initial, _MAX_DAMPING_ITERATIONS)


class TruncatedLevenbergMarquardt(LevenbergMarquardt):
    """Solves by conjugate gradients, with one Jacobian-vector and one vector-Jacobian product in each iteration.

    λ is ‖D⁻¹g‖ over the trust radius, which bounds the step without a search, and tends to 0 with the gradient g.
    """

    _max_subproblem_iterations = 12

    def _init_hessian(self, x: Array) -> Array:
        return jnp.zeros_like(x)

    def _build_model(
        self, state: LevenbergMarquardtState, trial_data: None, accepted: Array, context: Context
    ) -> GaussNewtonModel:
        x = context.point.x
        product, sample = make_gauss_newton_operator(context.problem, x, state.reweighting, seed=context.steps)
        # A running mean reduces the sampling noise, which would slow conjugate gradients.
        previous = jnp.clip(state.hessian, sample / _MAX_SAMPLING_ERROR, sample * _MAX_SAMPLING_ERROR)
        diagonal = previous + (sample - previous) / jnp.minimum(context.steps + 1, _AVERAGED_STEP_COUNT).astype(x.dtype)

        def add_damping(gradient: Array, scales: Array, trust_radius: Array) -> DampedModel:
            gradient_norm = tree.norm(gradient / scales)
            eps = tree.get_eps(x)
            damping = jnp.where(context.starts_verification, 0, jnp.fmin(gradient_norm / trust_radius, eps**-2))
            shift = damping * scales * scales + _CG_RIDGE * eps * replace_zeros(diagonal)

            def bound_step(decrease: Array, _: Array, step_norm_squared: Array) -> StepBounds:
                # These are estimates, since damping can suppress a direction entirely. A verification has none.
                is_damped = damping * step_norm_squared > _MAX_DAMPING_SHARE * decrease
                return StepBounds(
                    length=gradient_norm * step_norm_squared / decrease,
                    undamped_length=jnp.where(is_damped, jnp.inf, jnp.sqrt(step_norm_squared)),
                    undamped_decrease=jnp.where(is_damped | (damping > 1), jnp.inf, decrease),
                )

            return DampedModel(
                make_model=lambda: _make_iterative_model(lambda v: product(v) + shift * v, diagonal + shift, context),
                free_step=None,
                damping=damping,
                bound_step=bound_step,
            )

        return GaussNewtonModel(
            hessian=diagonal,
            product=product,
            column_norms=jnp.sqrt(diagonal),
            is_dependent=diagonal == 0,
            is_exact=False,
            evaluations=PROBE_COUNT + 1,
            add_damping=add_damping,
        )


def make_gauss_newton_operator(
    problem: Problem, x: Array, reweighting: ArrayLike, seed: ArrayLike
) -> tuple[LinearMap, Array]:
    """Returns v ↦ JᵀJv, with the weights of the loss and the Hessian of any general constraints, and its diagonal.

    Unless J is dense, the diagonal is the mean square of Jᵀz over a few random vectors z, which `seed` selects.
    """
    objective, constraint_terms = _split_objective(problem)
    linearized = objective.linearize(x)
    _, curvatures = objective.loss.compute_weights(linearized.residuals, reweighting)
    if objective.uses_dense_jacobian:
        J = objective.compute_jacobian(linearized, x)
        jacobian = JacobianOperator(jvp=lambda v: J @ v, vjp=lambda u: u @ J)
        diagonal = jnp.sum(curvatures * J.T**2, 1)
    else:
        jacobian = linearized.operator
        probes = sample_uniform(seed, (PROBE_COUNT, objective.residual_count), x.dtype) * curvatures**0.5
        diagonal = jnp.mean(lax.map(jacobian.vjp, probes) ** 2, 0)

    def multiply(v: Array) -> Array:
        return jacobian.vjp(curvatures * jacobian.jvp(v))

    if constraint_terms is None:
        return multiply, diagonal
    constraint_product = constraint_terms.make_hessian_product(x)
    constraint_diagonal, _, _ = estimate_hessian_diagonal(constraint_product, diagonal)
    return lambda v: multiply(v) + constraint_product(v), diagonal + constraint_diagonal


def _make_iterative_model(matvec: LinearMap, diagonal: Array, context: Context) -> QuadraticModel:
    step_size = select_step_size(diagonal, context.point, context.geometry)

    def compute_tolerance(initial_residual_squared: Array) -> Array:
        rtol = jnp.where(context.is_verifying, _VERIFICATION_CG_RTOL, _CG_RTOL)
        return jnp.maximum(context.goal / _VERIFICATION_SAFETY_FACTOR, rtol * initial_residual_squared)

    def solve_on_face(jacobian: LinearMap, residual: Array) -> tuple[Array, CGInfo]:
        return solve_projected_cg(
            matvec,
            jacobian,
            residual,
            step_size=step_size,
            diagonal=diagonal,
            compute_tolerance=compute_tolerance,
            probe_image=None,
            max_iterations=_MAX_CG_ITERATIONS,
        )

    zero = jnp.int32(0)
    initial_info = CGInfo(product_count=zero, negative_curvature_count=zero, unconverged_count=zero)
    return QuadraticModel(step_size=step_size, matvec=matvec, solve_on_face=solve_on_face, cg_info=initial_info)
