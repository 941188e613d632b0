"""The covariance of a fit, s²·Z(ZᵀJᵀJZ)⁻¹Zᵀ, where the columns of Z span the active face.

The Jacobian of a proximal map at x − t·gradient is 0 along the normals of the active face, and positive along the face.
So every set, penalty and general constraint gives its normals in the same way. Ranks are decided after the columns of
J are scaled to unit norm, so they do not depend on the units of x.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgd._backend import jit_cache
from jaxgd._backend.precision import with_library_config
from jaxgd._linalg.randomized import replace_zeros
from jaxgd._linalg.triangular import compute_triangular_factor, get_rank_tolerance
from jaxgd._problem.problem import Problem
from jaxgd._results.least_squares import MAX_COVARIANCE_SIZE
from jaxgd._solvers.differentiation.implicit import DualSolution
from jaxgd._solvers.least_squares.selection import has_differentiable_prox
from jaxgd._utils import tree
from jaxgd.methods._preconditioner import restrict_scaling

# With P the Jacobian of a proximal map, this power of I − P is close to the projection onto the normals. A curved
# set or a smooth penalty leaves eigenvalues of P between 0 and 1 along the face.
_NORMAL_PROJECTION_POWER = 64


class FitLinearization(NamedTuple):
    """What the covariance needs. Its size does not depend on the number of residuals."""

    factor: Array  # R, with RᵀR = JᵀJ
    sum_of_squares: Array
    residual_count: Array
    rank_tolerance: Array
    prox_jacobian: Array | None  # in the variables x/√t, in which it is symmetric
    sqrt_step: Array | None  # √t
    constraint_normals: Array | None  # a triangular factor of the active rows of `subject_to`, in scaled variables


def make_covariance_function(problem: Problem, x: Array, dual: DualSolution) -> Callable[[], Array] | None:
    """Returns a pytree that computes the covariance when it is called, or None if that is impossible.

    It holds the problem's data only if the Jacobian is too large to evaluate unasked.
    """
    if x.size > MAX_COVARIANCE_SIZE or not has_differentiable_prox(problem):
        return None
    if not problem.objective.uses_dense_jacobian:
        return jax.tree_util.Partial(compute_deferred_covariance, problem, x, dual)
    return jax.tree_util.Partial(compute_covariance, _linearize_fit(problem, x, dual))


def compute_deferred_covariance(problem: Problem, x: Array, dual: DualSolution) -> Array:
    return compute_covariance(jit_cache.jit(_linearize_fit)(problem, x, dual))


def _get_column_scales(factor: Array) -> Array:
    return replace_zeros(jax.vmap(tree.norm)(factor.T))


@with_library_config
def _linearize_fit(problem: Problem, x: Array, dual: DualSolution) -> FitLinearization:
    problem, x, dual = lax.stop_gradient((problem, x, dual))
    objective = problem.objective
    geometry = problem.geometry
    linearized = objective.linearize(x)
    residuals = linearized.residuals
    J = objective.compute_jacobian(linearized, x)
    factor = compute_triangular_factor(J)
    scales = _get_column_scales(factor)
    slopes, _ = objective.loss.compute_weights(residuals, 1)
    gradient = J.T @ (slopes * residuals)

    constraint_normals = None
    if dual is not None:
        multipliers, _ = dual
        gradient += problem.constraint_system.compute_vjp(x, multipliers)
        constraint_normals = _compute_constraint_normals(problem, x, dual, scales)
    prox_jacobian = None
    sqrt_step = None
    if not geometry.is_unconstrained:
        sqrt_step = restrict_scaling(1 / scales, x, geometry)
        t = sqrt_step * sqrt_step
        _, apply_prox_jacobian = jax.linearize(lambda z: geometry.prox(z, t), x - t * gradient)
        basis = jnp.eye(x.size, dtype=x.dtype) * sqrt_step
        prox_jacobian = jax.vmap(apply_prox_jacobian)(basis) / sqrt_step
    return FitLinearization(
        factor=factor,
        sum_of_squares=jnp.sum(residuals * residuals),
        residual_count=jnp.int32(residuals.size),
        rank_tolerance=jnp.asarray(get_rank_tolerance(x, residuals.size), x.dtype),
        prox_jacobian=prox_jacobian,
        sqrt_step=sqrt_step,
        constraint_normals=constraint_normals,
    )


def _compute_constraint_normals(problem: Problem, x: Array, dual: tuple[Array, Array], scales: Array) -> Array:
    """Returns a square matrix whose rows span the normals that the general constraints add, in the variables Dx."""
    constraints = problem.constraint_system
    multipliers, penalty_parameters = dual
    outputs, pullback = jax.vjp(constraints, x)
    rows = jax.vmap(lambda cotangent: pullback(cotangent)[0])(jnp.eye(outputs.size, dtype=x.dtype)) / scales
    rows /= constraints.pool_blocks(replace_zeros(jax.vmap(tree.norm)(rows)))[:, None]
    _, prox_jacobian = jax.linearize(
        lambda shifted: constraints.compute_dual_estimate(shifted, penalty_parameters).slacks,
        outputs + multipliers / penalty_parameters,
    )
    apply_to_columns = jax.vmap(prox_jacobian, in_axes=1, out_axes=1)
    rows = lax.fori_loop(0, _NORMAL_PROJECTION_POWER, lambda _, rows: rows - apply_to_columns(rows), rows)
    return compute_triangular_factor(rows)


def _compute_face_basis(fit: FitLinearization, scales: Array) -> Array:
    """Returns orthonormal columns that span the active face in the variables Dx, padded with zero columns."""
    eps = tree.get_eps(scales)
    normals = [] if fit.constraint_normals is None else [fit.constraint_normals]
    if fit.prox_jacobian is not None:
        eigenvalues, eigenvectors = jnp.linalg.eigh(fit.prox_jacobian)
        prox_normals = jax.vmap(tree.normalize)(eigenvectors.T / (fit.sqrt_step * scales))
        normals.append(jnp.where(eigenvalues[:, None] < eps**0.5, prox_normals, 0))
    if not normals:
        return jnp.eye(scales.size, dtype=scales.dtype)
    _, singular_values, directions = jnp.linalg.svd(jnp.concatenate(normals), full_matrices=False)
    basis = jnp.where(singular_values < eps**0.5, directions.T, 0)
    return jnp.where(jnp.sum(basis**2, 1, keepdims=True) > eps, basis, 0)  # a fixed entry has exactly no variance


def compute_covariance(fit: FitLinearization) -> Array:
    return _compute_covariance(fit)  # a plain function can be pickled by name


@jax.jit
@with_library_config
def _compute_covariance(fit: FitLinearization) -> Array:
    scales = _get_column_scales(fit.factor)
    eps = tree.get_eps(scales)
    basis = _compute_face_basis(fit, scales)
    is_free = jnp.any(basis != 0, 0)
    # Unit rows for the padding keep it apart from the null space of J on the face.
    on_face = jnp.concatenate([fit.factor / scales @ basis, jnp.diag((~is_free).astype(scales.dtype))])
    _, singular_values, directions = jnp.linalg.svd(on_face, full_matrices=False)
    directions = basis @ directions.T
    is_null = singular_values <= fit.rank_tolerance * singular_values[0]
    is_unidentified = jnp.sum(jnp.where(is_null, directions**2, 0), 1) > eps

    degrees_of_freedom = fit.residual_count - jnp.sum(is_free)
    deviation = jnp.sqrt(fit.sum_of_squares / degrees_of_freedom.astype(scales.dtype))
    sqrt_covariance = jnp.where(is_null, 0, directions / singular_values) * (deviation / scales)[:, None]
    is_infinite = is_unidentified[:, None] | is_unidentified | (degrees_of_freedom <= 0)
    covariance = jnp.where(is_infinite, jnp.inf, sqrt_covariance @ sqrt_covariance.T)
    return tree.fill_nan_unless(tree.all_finite((fit.factor, fit.sum_of_squares)), covariance)
