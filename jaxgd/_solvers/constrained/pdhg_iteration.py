"""Restarted, reflected Halpern PDHG (primal-dual hybrid gradient), for a quadratic objective and affine constraints.

It minimises f(x) + g(x) + h(c(x)), where g is the prox term and c is affine with Jacobian J, using only products with J
and Jᵀ. The operator T is the three-operator splitting PD3O, which is PDHG if f is linear, and evaluates ∇f only in the
set. For the iterate w = (z, y) and the step sizes τ and σ of `pdhg_scaling.py`:

    x  = prox_τg(z)
    y⁺ = prox_σh*(y + σ·c(2x − z − τ(∇f(x) + Jᵀy)))
    z⁺ = x − τ(∇f(x) + Jᵀy⁺)

Halpern's iteration averages the reflected step with an anchor w₀:

    w ← (1 − βₖ)(w + ρ(T(w) − w)) + βₖw₀,    with ρ = 2 and βₖ = 1/(k + 2) if f is linear

As in PDLP, the fixed-point residual ‖T(w) − w‖ triggers restarts, which move the anchor and update the primal weight.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgd._backend import control_flow
from jaxgd._linalg import randomized
from jaxgd._problem.constraints import DualEstimate
from jaxgd._problem.problem import ULP_FACTOR, Problem
from jaxgd._solvers.constrained.pdhg_scaling import PDHGScaling, compute_step_sizes, estimate_scaling
from jaxgd._solvers.constrained.rays import compute_linear_decrease
from jaxgd._utils import tree
from jaxgd._utils.node import Node

RESTART_CHECK_INTERVAL = 64  # steps, so that the reductions of the restart test cost little in comparison
# The three restart criteria. The first two are fractions of the residual at the last restart.
_SUFFICIENT_DECAY = 0.2
_NECESSARY_DECAY = 0.5  # if the residual has also risen since the last check
_ARTIFICIAL_RESTART_FRACTION = 0.36  # of all steps so far, without a restart
_STEP_SIZE_BACKOFF = 1.05  # on the norm estimates if the residual doubles, which valid step sizes rule out

# At a restart, log(primal weight) moves part of the way to the log of the ratio of dual to primal distance travelled.
# On a long chain of constraints that ratio only reproduces the weight, so the ratio of the residuals also counts.
_DISTANCE_GAIN = 0.5
_RESIDUAL_GAIN = 0.3
_MAX_LOG_RATIO = 5.0
_OUTLIER_COST_RATIO = 100  # to the typical gradient entry. A larger cost more likely excludes its variable (big-M)

# Stagnation. If curvature makes up this fraction of 1/τ, PDHG is gradient descent, and after this many steps, slow.
_CURVATURE_LIMITED_FRACTION = 0.9
_CURVATURE_LIMITED_STEPS = 1024
_STAGNATION_ULP_FACTOR = 4  # a residual within this multiple of eps·‖w‖ is rounding error

# The conjugate gradient search for a remaining decrease: its iterations, and its radius in multiples of ‖x‖.
_SEARCH_ITERATIONS = 48
_SEARCH_RADIUS = 10


class PDHGIterate(NamedTuple):
    z: Array  # x = prox(z)
    multipliers: Array  # y
    jacobian_t_multipliers: Array


class PDHGEstimate(NamedTuple):
    """The candidate solution from the last application of T."""

    x: Array
    dual: DualEstimate
    residual: Array  # of the stationarity condition
    term_magnitudes: Array  # |∇f| + |Jᵀy|, the size of the terms in each entry of `residual`


class PDHGState(NamedTuple):
    scaling: PDHGScaling
    primal_weight: Array  # the scale of the multipliers over that of x
    iterate: PDHGIterate
    anchor: PDHGIterate
    anchor_x: Array
    steps_since_restart: Array
    restart_residual: Array  # the fixed-point residual at the last restart
    last_residual: Array  # and at the last check
    stagnated: Array  # rounding error has ended all progress, or the curvature alone limits the step sizes
    estimate: PDHGEstimate


class _SquaredNorms(NamedTuple):
    """The primal or the dual block's contributions to the restart test."""

    fixed_point_residual: Array  # ‖T(w) − w‖², in the norm that the step sizes define
    iterate: Array  # in that norm
    scaled_distance: Array  # from the anchor. This and the next two are in the equilibrated variables
    scaled_residual: Array  # the block's change over its step size
    scaled_iterate: Array


class RestartedPDHG(Node):
    """PDHG with Halpern restarts."""

    static = ("has_curvature", "multiplier_count")

    def __init__(self, has_curvature: bool, multiplier_count: int) -> None:
        self.has_curvature = has_curvature
        self.multiplier_count = multiplier_count

    def init(self, x: Array) -> PDHGState:
        """Returns a placeholder of zeros. `initialize_at` gives the state to run from."""
        x = jnp.zeros_like(x)
        y = jnp.zeros(self.multiplier_count, x.dtype)
        zero = jnp.zeros((), x.dtype)
        false = jnp.array(False)
        iterate = PDHGIterate(z=x, multipliers=y, jacobian_t_multipliers=x)
        return PDHGState(
            scaling=PDHGScaling(columns=x, rows=y, curvature=x, has_negative_curvature=false),
            primal_weight=zero,
            iterate=iterate,
            anchor=iterate,
            anchor_x=x,
            steps_since_restart=jnp.int32(0),
            restart_residual=zero,
            last_residual=zero,
            stagnated=false,
            estimate=PDHGEstimate(x=x, dual=DualEstimate(multipliers=y, slacks=y), residual=x, term_magnitudes=x),
        )

    def initialize_at(self, problem: Problem, x: Array, multipliers: Array) -> PDHGState:
        """Estimates the scaling and the primal weight, and anchors the iteration at `x` and `multipliers`."""
        scaling = estimate_scaling(problem, x, self.has_curvature)
        gradient = jax.grad(problem.objective)(x)
        primal_weight = _estimate_primal_weight(problem, scaling, x, gradient, multipliers)
        jacobian_t_multipliers = problem.constraint_system.compute_vjp(x, multipliers)
        tau, _ = compute_step_sizes(problem, scaling, primal_weight)
        iterate = PDHGIterate(
            z=x - tau * (gradient + jacobian_t_multipliers),
            multipliers=multipliers,
            jacobian_t_multipliers=jacobian_t_multipliers,
        )
        return self.init(x)._replace(
            scaling=scaling, primal_weight=primal_weight, iterate=iterate, anchor=iterate, anchor_x=x
        )

    def run_steps(self, state: PDHGState, problem: Problem, steps: Array, count: Array) -> PDHGState:
        """Takes `count` steps after the first `steps`. They must not pass a multiple of `RESTART_CHECK_INTERVAL`."""
        constraints = problem.constraint_system
        apply_transpose = functools.partial(constraints.compute_vjp, state.anchor_x)
        tau, sigma = compute_step_sizes(problem, state.scaling, state.primal_weight)
        inverse_sigma = 1 / sigma
        reflection = 2 - jnp.max(tau * state.scaling.curvature) / 2  # ρ
        # The anchor damps rotation. Curvature does that too, and then the anchor only slows x down.
        anchor_strength = 1 - jnp.mean(tau * state.scaling.curvature)

        def apply_operator(w: PDHGIterate) -> tuple[PDHGIterate, Array, Array, Array]:
            """Returns T(w), and the x, slacks and ∇f(x) that it computed."""
            x = problem.geometry.prox(w.z, tau)
            gradient = jax.grad(problem.objective)(x)
            extrapolation = _zero_rounding_noise(x - tau * (gradient + w.jacobian_t_multipliers) - w.z, w.z - x)
            shifted_outputs = constraints(x + extrapolation) + w.multipliers * inverse_sigma
            multipliers, slacks = constraints.compute_dual_estimate(shifted_outputs, sigma)
            jacobian_t_multipliers = apply_transpose(multipliers)
            image = PDHGIterate(
                z=x - tau * (gradient + jacobian_t_multipliers),
                multipliers=multipliers,
                jacobian_t_multipliers=jacobian_t_multipliers,
            )
            return image, x, slacks, gradient

        def average_with_anchor(w: PDHGIterate, image: PDHGIterate, k: Array) -> PDHGIterate:
            beta = anchor_strength / (k.astype(sigma.dtype) + 2)

            def average_leaf(leaf: Array, image_leaf: Array, anchor_leaf: Array) -> Array:
                reflected = leaf + reflection * (image_leaf - leaf)
                return reflected + beta * (anchor_leaf - reflected)

            return tree.map(average_leaf, w, image, state.anchor)

        def take_halpern_step(carry: tuple[PDHGIterate, Array]) -> tuple[PDHGIterate, Array]:
            w, k = carry
            image, *_ = apply_operator(w)
            return average_with_anchor(w, image, k), k + 1

        # The last step is outside the loop, since it also yields the estimate.
        last_k = state.steps_since_restart + count - 1
        w, _ = control_flow.while_loop(
            lambda carry: carry[1] < last_k,
            take_halpern_step,
            (state.iterate, state.steps_since_restart),
            RESTART_CHECK_INTERVAL,
            single_chunk=True,
        )
        w = w._replace(jacobian_t_multipliers=apply_transpose(w.multipliers))  # clears accumulated rounding error
        image, x, slacks, gradient = apply_operator(w)
        estimate = PDHGEstimate(
            x=x,
            dual=DualEstimate(multipliers=image.multipliers, slacks=slacks),
            residual=_zero_rounding_noise(w.z - image.z, w.z - x) / tau,
            term_magnitudes=abs(gradient) + abs(image.jacobian_t_multipliers),
        )
        state = state._replace(
            iterate=average_with_anchor(w, image, last_k), steps_since_restart=last_k + 1, estimate=estimate
        )
        checked_state = _restart_if_due(state, problem, w, image, steps + count)
        return tree.where((steps + count) % RESTART_CHECK_INTERVAL == 0, checked_state, state)

    def compute_stationarity_error(self, state: PDHGState, problem: Problem, initial_x: Array, tol: Array) -> Array:
        """Returns the largest entry of the residual, each relative to the terms that should cancel in it."""
        constraints = problem.constraint_system
        x, dual, residual, term_magnitudes = state.estimate
        columns = state.scaling.columns
        term_magnitudes += constraints.compute_column_norms(x, abs(dual.multipliers))
        typical_gradient = randomized.compute_geometric_mean(abs(jax.grad(problem.objective)(x)) * columns)
        if not problem.geometry.has_penalty and constraints.is_constraint_row.all():
            residual = jnp.where(typical_gradient == 0, 0, residual)  # with a zero gradient, feasibility is enough
        # Weighted by |x|, so that a huge cost on a variable that stays 0 does not raise every denominator.
        weighted_magnitude = tree.dot(term_magnitudes, abs(x)) / jnp.sum(abs(x) / columns)
        typical_gradient = jnp.fmax(typical_gradient, weighted_magnitude)
        # An offset in x may add only its rounding error.
        magnitudes = jnp.minimum(abs(x), abs(x - initial_x) + ULP_FACTOR * tree.get_eps(x) / tol * abs(x))
        typical_x = magnitudes + columns * jnp.mean(magnitudes / columns)
        denominators = term_magnitudes + typical_gradient / columns + state.scaling.curvature * typical_x
        return jnp.max(jnp.where(residual == 0, 0, abs(residual) / denominators))

    def estimate_remaining_decrease(self, state: PDHGState, problem: Problem) -> Array:
        """Estimates how far a step on the active face could decrease the augmented Lagrangian, by conjugate gradients.

        Along a nearly flat direction of a quadratic, a tiny residual may hide a large decrease.
        """
        x = state.estimate.x
        linear_decrease = _estimate_linear_decrease(state, problem)
        if not self.has_curvature:
            return linear_decrease
        tau, sigma = compute_step_sizes(problem, state.scaling, state.primal_weight)
        sqrt_tau = jnp.sqrt(tau)
        product = problem.make_augmented_problem(state.estimate.dual.multipliers, sigma).make_hessian_product(x)
        _, prox_jacobian = jax.linearize(lambda z: problem.geometry.prox(z, tau), state.iterate.z)

        def project_onto_face(u: Array) -> Array:
            return prox_jacobian(sqrt_tau * u) / sqrt_tau

        rhs = project_onto_face(sqrt_tau * state.estimate.residual)
        ridge = tree.norm(rhs) / (_SEARCH_RADIUS * randomized.replace_zeros(tree.norm(x / sqrt_tau)))

        def run_cg_iteration(_: int, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            residual, direction, decrease = carry
            image = project_onto_face(sqrt_tau * product(sqrt_tau * direction)) + ridge * direction
            residual_squared = tree.dot(residual, residual)
            alpha = jnp.nan_to_num(residual_squared / tree.dot(direction, image), posinf=0)
            residual -= alpha * image
            beta = jnp.nan_to_num(tree.dot(residual, residual) / residual_squared)
            return residual, residual + beta * direction, decrease + alpha * residual_squared / 2

        _, _, decrease = lax.fori_loop(0, _SEARCH_ITERATIONS, run_cg_iteration, (rhs, rhs, jnp.zeros((), x.dtype)))
        return decrease + linear_decrease


def _estimate_linear_decrease(state: PDHGState, problem: Problem) -> Array:
    """Returns what the variables without curvature could still gain: a tiny reduced cost may have a wide range."""
    x, dual, residual, term_magnitudes = state.estimate
    term_magnitudes += problem.constraint_system.compute_column_norms(x, abs(dual.multipliers))
    # Without a cost, a column's terms all tend to 0, and their ratio is noise.
    reduced_costs = jnp.where((jax.grad(problem.objective)(x) == 0) | (state.scaling.curvature > 0), 0, residual)
    return compute_linear_decrease(problem, x, reduced_costs, term_magnitudes)


def _zero_rounding_noise(change: Array, normal: Array) -> Array:
    """Zeroes the entries of a `change` in z that are within the rounding error of `normal` = z − x.

    Where a huge cost holds x at a bound, z is so large that its rounding error would dominate all other changes.
    """
    return jnp.where(abs(change) > ULP_FACTOR * tree.get_eps(change) * abs(normal), change, 0)


def _estimate_primal_weight(
    problem: Problem, scaling: PDHGScaling, x: Array, gradient: Array, multipliers: Array
) -> Array:
    """Returns the initial primal weight: the expected norm of the scaled multipliers over that of the scaled x."""
    constraints = problem.constraint_system
    violation = constraints.compute_violation(constraints(x))
    primal_norm = jnp.maximum(tree.norm(x / scaling.columns), tree.norm(scaling.rows * violation))
    costs = abs(gradient) * scaling.columns
    clipped_costs = jnp.minimum(costs, _OUTLIER_COST_RATIO * randomized.compute_geometric_mean(costs))
    dual_norm = jnp.maximum(tree.norm(clipped_costs), tree.norm(multipliers / scaling.rows))
    mean_curvature = jnp.mean(scaling.curvature * scaling.columns**2)
    fallback = jnp.where(mean_curvature > 0, mean_curvature, 1)
    return jnp.where((dual_norm > 0) & (primal_norm > 0), dual_norm / primal_norm, fallback)


def _compute_norm_terms(value: Array, anchor: Array, change: Array, step_size: Array, scale: Array) -> _SquaredNorms:
    return _SquaredNorms(
        fixed_point_residual=change * change / step_size,
        iterate=value * value / step_size,
        scaled_distance=((value - anchor) / scale) ** 2,
        scaled_residual=(change / step_size * scale) ** 2,
        scaled_iterate=(value / scale) ** 2,
    )


def _compute_squared_norms(
    state: PDHGState, w: PDHGIterate, image: PDHGIterate, tau: Array, sigma: Array
) -> tuple[_SquaredNorms, _SquaredNorms]:
    """Returns the primal and the dual norms for the step from `w` to `image` = T(w)."""

    def compute_primal_terms(
        x: Array, anchor_x: Array, z_change: Array, transpose_change: Array, tau: Array, scale: Array
    ) -> tuple[Array, ...]:
        terms = _compute_norm_terms(x, anchor_x, z_change, tau, scale)
        coupling = tau * transpose_change * transpose_change  # the dual norm is ‖Δy‖²/σ − τ‖JᵀΔy‖²
        return tuple(terms._replace(fixed_point_residual=terms.fixed_point_residual - coupling))

    def compute_dual_terms(*arrays: Array) -> tuple[Array, ...]:
        return tuple(_compute_norm_terms(*arrays))

    x = state.estimate.x
    change = tree.subtract(image, w)
    z_change = _zero_rounding_noise(change.z, w.z - x)
    primal = tree.sum_terms_fused(
        compute_primal_terms, x, state.anchor_x, z_change, change.jacobian_t_multipliers, tau, state.scaling.columns
    )
    dual = tree.sum_terms_fused(
        compute_dual_terms, image.multipliers, state.anchor.multipliers, change.multipliers, sigma, state.scaling.rows
    )
    return _SquaredNorms(*primal), _SquaredNorms(*dual)


def _update_primal_weight(primal_weight: Array, primal: _SquaredNorms, dual: _SquaredNorms) -> Array:
    distance_error = jnp.log(dual.scaled_distance / primal.scaled_distance) / 2 - jnp.log(primal_weight)
    relative_infeasibility = dual.scaled_residual / primal.scaled_iterate
    relative_stationarity = primal.scaled_residual / dual.scaled_iterate
    residual_error = jnp.log(relative_infeasibility / relative_stationarity) / 2
    log_factor = _DISTANCE_GAIN * jnp.nan_to_num(distance_error, posinf=_MAX_LOG_RATIO, neginf=-_MAX_LOG_RATIO)
    log_factor += _RESIDUAL_GAIN * jnp.clip(jnp.nan_to_num(residual_error), -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return primal_weight * jnp.exp(log_factor)


def _restart_if_due(state: PDHGState, problem: Problem, w: PDHGIterate, image: PDHGIterate, steps: Array) -> PDHGState:
    """Restarts from `image` = T(w) if a restart criterion holds, and otherwise records the residual."""
    x = state.estimate.x
    tau, sigma = compute_step_sizes(problem, state.scaling, state.primal_weight)
    primal, dual = _compute_squared_norms(state, w, image, tau, sigma)
    residual = jnp.sqrt(abs(primal.fixed_point_residual + dual.fixed_point_residual))
    reference = jnp.where(steps == RESTART_CHECK_INTERVAL, residual, state.restart_residual)

    has_sufficient_decay = residual <= _SUFFICIENT_DECAY * reference
    has_necessary_decay = (residual <= _NECESSARY_DECAY * reference) & (residual > state.last_residual)
    is_diverging = residual > 2 * reference
    is_overdue = state.steps_since_restart >= _ARTIFICIAL_RESTART_FRACTION * steps
    restarts = (has_sufficient_decay | has_necessary_decay) | (is_diverging | is_overdue)

    primal_weight = _update_primal_weight(state.primal_weight, primal, dual)
    backoff = jnp.where(is_diverging, _STEP_SIZE_BACKOFF, 1)
    scaling = state.scaling._replace(rows=state.scaling.rows / backoff, curvature=state.scaling.curvature * backoff)
    new_tau, new_sigma = compute_step_sizes(problem, scaling, primal_weight)

    # Both z − x and the norm of the residual depend on the step sizes, so convert them to the new ones.
    anchor = image._replace(z=x + (image.z - x) * (new_tau / tau))
    primal_part = abs(primal.fixed_point_residual) * jnp.max(new_tau / tau)
    new_residual = jnp.sqrt(primal_part + dual.fixed_point_residual * sigma[0] / new_sigma[0])

    rounding_error = _STAGNATION_ULP_FACTOR * tree.get_eps(x) * jnp.sqrt(abs(primal.iterate + dual.iterate))
    is_rounding_limited = (residual <= rounding_error) & (residual > _NECESSARY_DECAY * reference)
    curvature_dominates = jnp.mean(new_tau * scaling.curvature) > _CURVATURE_LIMITED_FRACTION
    is_curvature_limited = curvature_dominates & (steps > _CURVATURE_LIMITED_STEPS)
    restarted = state._replace(
        scaling=scaling,
        primal_weight=primal_weight,
        iterate=anchor,
        anchor=anchor,
        anchor_x=x,
        steps_since_restart=0 * state.steps_since_restart,
        restart_residual=new_residual,
        last_residual=new_residual,
        stagnated=is_rounding_limited | (is_curvature_limited & problem.constraint_system.is_entrywise),
    )
    return tree.where(restarts, restarted, state._replace(restart_residual=reference, last_residual=residual))
