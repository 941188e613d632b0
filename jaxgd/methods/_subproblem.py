"""The semismooth Newton method for the subproblem of a proximal Newton or quasi-Newton step.

    minimise over y in the set:  g·(y − x) + (y − x)ᵀB(y − x)/2 + penalty(y)

For a step size t, the minimiser is y = prox(z, t) at a root z of the normal map

    F(z) = g + B(y − x) + (z − y)/t,    with Jacobian  BJ + (I − J)/t

where J is the Jacobian of the proximal map. J identifies the active face, on which each Newton step is exact, however
ill-conditioned B is.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from jaxgd._backend import control_flow
from jaxgd._jaxpr.custom_derivatives import LinearMap
from jaxgd._problem.problem import Point
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._utils import tree
from jaxgd.methods._preconditioner import restrict_scaling

# Full steps that may overshoot onto a new face before the search backtracks: at least this many, and this fraction of
# the iteration limit. If B is ill-conditioned, every face but the right one increases the model.
_MIN_NONMONOTONE_STEPS = 3
_NONMONOTONE_FRACTION = 0.25
_BACKTRACKING_DIVISOR = 4
# A gradient step moves x by at least eps to this power of |x|, or the set's normal would be lost in rounding error.
_MIN_STEP_EXPONENT = 0.4
# Up to this iteration limit, iterations are cheap. Above it, each solves a large system, and costs more than a branch.
_MAX_CHEAP_ITERATIONS = 8


class CGInfo(NamedTuple):
    """Statistics of conjugate gradient solves, which add up over several."""

    product_count: ArrayLike  # Hessian-vector products
    negative_curvature_count: ArrayLike = 0  # solves that found negative curvature
    unconverged_count: ArrayLike = 0  # solves that reached their iteration limit


class QuadraticModel(NamedTuple):
    """The Hessian approximation B of a subproblem."""

    step_size: Array  # t, a gradient step size that suits B: a scalar, or one for each entry
    matvec: LinearMap | None = None  # d ↦ Bd; None if B = I/t
    # (J, r) ↦ (BJ + (I − J)/t)⁻¹r, and a CGInfo or None. A CG solver takes a damping as an optional third argument.
    solve_on_face: Callable[..., tuple[Array, CGInfo | None]] | None = None
    cg_info: CGInfo | None = None  # the initial value of the sum over all solves


class SubproblemSolution(NamedTuple):
    x: Array
    directional_derivative: Array  # bounds the first-order change over the step to x, penalty included
    converged: ArrayLike = True
    cg_info: CGInfo | None = None
    normal_error_bound: Array | None = None  # on the rounding error in each entry of the normal (z − y)/t


class _NormalMapCarry(NamedTuple):
    z: Array
    best_z: Array
    best_direction: Array  # the Newton step from best_z, as shortened by backtracking
    best_model_value: Array
    initial_residual: Array
    failure_count: ArrayLike  # iterations that did not decrease the model
    best: SubproblemSolution


def select_step_size(diagonal: Array, point: Point, geometry: ProxTerm) -> Array:
    """Returns t for a model with this diagonal: one for each entry, if the prox supports a diagonal metric.

    That is about 1/diagonal, raised where the gradient step would otherwise be too small relative to x.
    """
    eps = tree.get_eps(diagonal)
    scaling = lax.rsqrt(diagonal)
    sqrt_step = restrict_scaling(scaling, point.x, geometry)
    max_gradient = jnp.max(abs(point.gradient) * sqrt_step)
    min_step = jnp.where(max_gradient > 0, eps**_MIN_STEP_EXPONENT * abs(point.x) * sqrt_step / max_gradient, 0)
    if not geometry.supports_diagonal_metric:
        min_step = jnp.max(min_step)
        scaling = sqrt_step
    min_step = jnp.fmin(min_step, scaling * scaling * eps ** (_MIN_STEP_EXPONENT - 1))
    return jnp.maximum(sqrt_step * sqrt_step, min_step)


def solve_augmented_matrix(augmented: Array) -> Array:
    """Returns A⁻¹b, given the augmented matrix [A | b].

    On a CPU, factorising [A | b] avoids the loop that converts the pivots to a permutation. A GPU factorises a batch
    in one call only if its matrices are square.
    """

    def solve_on_cpu(augmented: Array) -> Array:
        upper = lax.linalg.lu(augmented)[0]
        return solve_triangular(upper[:, :-1], upper[:, -1])

    def solve_on_accelerator(augmented: Array) -> Array:
        return jnp.linalg.solve(augmented[:, :-1], augmented[:, -1])

    return control_flow.dispatch_by_platform(augmented, solve_on_cpu, solve_on_accelerator)


def make_factored_model(factor: Array, point: Point, geometry: ProxTerm) -> QuadraticModel:
    """Returns the model B = RᵀR for an upper triangular `factor` R.

    B is never formed, since its condition number is the square of R's.
    """
    step_size = select_step_size(jnp.sum(factor**2, 0), point, geometry)
    identity = jnp.eye(len(factor), dtype=factor.dtype)

    def matvec(direction: Array) -> Array:
        return (factor @ direction) @ factor

    def solve_on_face(jacobian: LinearMap, residual: Array) -> tuple[Array, None]:
        if geometry.is_unconstrained:
            return solve_triangular(factor, solve_triangular(factor, residual, trans=1)), None
        # Multiplied by R⁻ᵀ, the system is (RJ + R⁻ᵀ(I − J)/t) d = R⁻ᵀr.
        J = jax.vmap(jacobian, out_axes=1)(identity)
        augmented = jnp.column_stack([(identity - J) / jnp.reshape(step_size, (-1, 1)), residual])
        augmented = solve_triangular(factor, augmented, trans=1)
        return solve_augmented_matrix(augmented + jnp.pad(factor @ J, ((0, 0), (0, 1)))), None

    return QuadraticModel(step_size=step_size, matvec=matvec, solve_on_face=solve_on_face)


def _solve_in_one_step(model: QuadraticModel, point: Point, geometry: ProxTerm) -> SubproblemSolution:
    """Solves a subproblem that is unconstrained, or whose B is I/t."""
    x = point.x
    if model.solve_on_face is None:
        displacement = model.step_size * point.gradient
        cg_info = None
    else:
        displacement, cg_info = model.solve_on_face(lambda v: v, point.gradient)
    y = x - displacement
    if not geometry.is_unconstrained:
        y = geometry.prox(y, model.step_size)
    normal = (x - displacement - y) / model.step_size
    return SubproblemSolution(
        x=y,
        directional_derivative=jnp.sum((point.gradient + normal) * (y - x)),
        cg_info=cg_info,
        normal_error_bound=jnp.zeros_like(x),
    )


def _compute_iteration_terms(
    gradient: Array, x: Array, z: Array, y: Array, t: Array, hessian_step: Array, best_y: Array, *, eps: float
) -> tuple[Array, ...]:
    """Returns the entrywise terms of the sums that one iteration needs. Norms are l1, in the variables x/√t."""
    sqrt_t = jnp.sqrt(t)
    subgradient = gradient + (z - y) / t  # the projected gradient, which may be too small to change x
    directional_derivative = subgradient * (y - x)
    subgradient_norm = abs(subgradient) * sqrt_t
    model_value = (gradient + hessian_step / 2) * (y - x)
    rounding_scale = jnp.where(x == y, 0, abs(gradient * x))
    residual = jnp.maximum(abs(subgradient + hessian_step) - 4 * eps * abs(z) / t, 0) * sqrt_t  # F(z), less rounding
    distance = abs(y - best_y) / sqrt_t
    y_norm = abs(y) / sqrt_t
    return directional_derivative, subgradient_norm, model_value, rounding_scale, residual, distance, y_norm


def solve_subproblem(
    model: QuadraticModel, point: Point, geometry: ProxTerm, max_iterations: int, rtol: ArrayLike = 0.1
) -> SubproblemSolution:
    """Minimises the model around `point`, until ‖F(z)‖ is at most `rtol` times the first projected gradient's norm.

    As in the watchdog technique, a few full steps may increase the model before the search backtracks from the best z.
    """
    matvec = model.matvec
    solve_on_face = model.solve_on_face
    if matvec is None or solve_on_face is None or geometry.is_unconstrained:
        return _solve_in_one_step(model, point, geometry)
    x = point.x
    gradient = point.gradient
    t = model.step_size
    eps = tree.get_eps(x)
    is_cheap = max_iterations <= _MAX_CHEAP_ITERATIONS
    max_nonmonotone_steps = max(_MIN_NONMONOTONE_STEPS, int(_NONMONOTONE_FRACTION * max_iterations))

    def run_iteration(carry: _NormalMapCarry) -> tuple[_NormalMapCarry, Array]:
        z = carry.z
        y, jacobian = jax.linearize(lambda z: geometry.prox(z, t), z)
        hessian_step = matvec(y - x)
        derivative, subgradient_norm, model_value, rounding_scale, residual, distance, y_norm = tree.sum_terms_fused(
            functools.partial(_compute_iteration_terms, eps=eps), gradient, x, z, y, t, hessian_step, carry.best.x
        )
        model_value += geometry.evaluate_penalty(y) - point.penalty

        is_first = carry.best_model_value == jnp.inf
        improved = is_first | (model_value <= carry.best_model_value + 4 * eps * (rounding_scale + point.penalty))
        initial_residual = jnp.where(is_first, subgradient_norm, carry.initial_residual)
        moved = is_first | (distance > 4 * eps * y_norm)
        is_fixed_point = (carry.failure_count == 0) & ~moved  # a full Newton step changed y only by rounding error
        converged = improved & ~is_first & ((residual <= rtol * initial_residual) | is_fixed_point)

        # Once backtracking has begun, the search stays monotone. A return to the best point is a cycle, not progress.
        resets_count = improved & moved & (carry.failure_count <= max_nonmonotone_steps)
        failure_count = jnp.where(resets_count, 0, carry.failure_count + ~improved)
        takes_full_step = improved | (failure_count <= max_nonmonotone_steps)

        def compute_newton_step(previous: tuple[Array, CGInfo | None]) -> tuple[Array, CGInfo | None]:
            _, total_info = previous
            solution, info = solve_on_face(jacobian, gradient + hessian_step + (z - y) / t)
            return jnp.where(jnp.isfinite(solution), -solution, 0), tree.add(total_info, info)

        needs_step = takes_full_step & ~converged
        previous = (carry.best_direction, carry.best.cg_info)
        if is_cheap:
            direction, cg_info = control_flow.cond_or_select(
                needs_step, lambda: compute_newton_step(previous), lambda: previous, is_cheap=True
            )
        else:
            direction, cg_info = control_flow.cond_any(needs_step, compute_newton_step, previous)

        best_z = jnp.where(improved, z, carry.best_z)
        old_direction = jnp.where(takes_full_step, carry.best_direction, carry.best_direction / _BACKTRACKING_DIVISOR)
        best_direction = jnp.where(improved, direction, old_direction)
        next_carry = _NormalMapCarry(
            z=jnp.where(takes_full_step, z + direction, best_z + best_direction),
            best_z=best_z,
            best_direction=best_direction,
            best_model_value=jnp.where(improved, model_value, carry.best_model_value),
            initial_residual=initial_residual,
            failure_count=failure_count,
            best=SubproblemSolution(
                x=jnp.where(improved, y, carry.best.x),
                directional_derivative=jnp.where(improved, derivative, carry.best.directional_derivative),
                converged=converged,
                cg_info=cg_info,
            ),
        )
        return next_carry, ~converged

    zero = jnp.zeros((), x.dtype)
    initial = _NormalMapCarry(
        z=x - t * gradient,
        best_z=x,
        best_direction=x,
        best_model_value=zero + jnp.inf,
        initial_residual=zero,
        failure_count=0,
        best=SubproblemSolution(x=x, directional_derivative=zero, converged=False, cg_info=model.cg_info),
    )
    chunk_size = max_iterations if is_cheap else 1
    final = control_flow.run_do_while(run_iteration, initial, max_iterations, chunk_size=chunk_size)
    y = final.best.x
    error_bound = eps * abs(y) / t
    # Where z = y the entry is free, or t is so small that its whole gradient was lost in the rounding of z.
    error_bound = jnp.where(final.best_z == y, jnp.minimum(error_bound, abs(gradient)), error_bound)
    return final.best._replace(normal_error_bound=error_bound)
