"""Projected conjugate gradients with a Jacobi preconditioner, for the Newton system of `_subproblem.py`.

    (BJ + (I − J)/t) d = r

J is the Jacobian of the proximal map, which is symmetric in the variables x/√t. CG solves the system restricted to the
range of J (the active face), and the remaining components of d follow by substitution.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgd._backend import control_flow
from jaxgd._jaxpr.custom_derivatives import LinearMap
from jaxgd._utils import tree
from jaxgd.methods._subproblem import CGInfo

_MAX_ITERATIONS = 4000
_PROBE_DIVISOR = 100  # the norm of the right-hand side over that of the probe added to it
_ZERO_RHS_TOLERANCE = 1e-6  # on the squared residual, if the right-hand side is only the probe


class _ProjectedCGCarry(NamedTuple):
    solution: Array  # on the face
    solution_image: Array  # under B
    residual: Array
    direction: Array
    residual_squared: Array  # in the preconditioner's norm
    info: CGInfo


def solve_projected_cg(
    matvec: LinearMap,
    jacobian: LinearMap,
    rhs: Array,
    *,
    step_size: Array,
    diagonal: Array,
    compute_tolerance: Callable[[Array], Array],
    probe_image: Array | None,
    max_iterations: Array,
) -> tuple[Array, CGInfo]:
    """Solves for d, where `matvec` is v ↦ Bv, `diagonal` is about diag(B), and `step_size` is t.

    It stops at nonpositive curvature, after `max_iterations`, or when the squared residual, in units of the objective,
    is at most `compute_tolerance` of its initial value. A small multiple of `probe_image`, an image under B, is added
    to `rhs`, so that CG finds negative curvature even in directions orthogonal to the gradient.
    """
    eps = tree.get_eps(rhs)
    sqrt_step = jnp.sqrt(step_size)
    preconditioner = 1 / (step_size * diagonal)

    def project_onto_face(v: Array) -> Array:
        if not jnp.ndim(step_size):  # no scaling is needed, and its rounding error would appear as curvature
            return jacobian(v)
        return jacobian(v * sqrt_step) / sqrt_step

    b = project_onto_face(sqrt_step * rhs)
    b_norm = tree.norm(b * jnp.sqrt(preconditioner))
    probe = 0
    if probe_image is not None:
        unit_probe = tree.normalize(sqrt_step * probe_image * jnp.sqrt(preconditioner)) / jnp.sqrt(preconditioner)
        probe = project_onto_face(unit_probe) / _PROBE_DIVISOR
    b = b / jnp.where(b_norm > 0, b_norm, 1) + probe
    tolerance = jnp.where(b_norm > 0, compute_tolerance(b_norm * b_norm) / b_norm / b_norm, _ZERO_RHS_TOLERANCE)

    def compute_curvature_terms(p: Array, image: Array, face_p: Array, preconditioner: Array) -> tuple[Array, Array]:
        return p * image, face_p * face_p / preconditioner

    def run_iteration(carry: _ProjectedCGCarry) -> tuple[_ProjectedCGCarry, Array]:
        face_direction = project_onto_face(carry.direction)
        hessian_image = sqrt_step * matvec(sqrt_step * face_direction)
        # The difference is taken first, since a flat direction's image is below the direction's own rounding error.
        system_image = project_onto_face(hessian_image + (carry.direction - face_direction))
        curvature, direction_norm_squared = tree.sum_terms_fused(
            compute_curvature_terms, carry.direction, system_image, face_direction, preconditioner
        )
        has_positive_curvature = curvature > 0
        takes_step = has_positive_curvature | ((carry.info.product_count == 0) & (curvature < 0))
        alpha = jnp.where(takes_step, carry.residual_squared / abs(curvature), 0)
        residual = carry.residual - alpha * system_image
        residual_squared = jnp.sum(residual * residual * preconditioner)
        beta = residual_squared / carry.residual_squared
        is_unconverged = has_positive_curvature & (residual_squared > tolerance)
        info = CGInfo(
            product_count=carry.info.product_count + 1,
            negative_curvature_count=jnp.int32(curvature < -(eps**0.5) * direction_norm_squared),
            unconverged_count=jnp.int32(is_unconverged),
        )
        next_carry = _ProjectedCGCarry(
            solution=carry.solution + alpha * face_direction,
            solution_image=carry.solution_image + alpha * hessian_image,
            residual=residual,
            direction=residual * preconditioner + beta * carry.direction,
            residual_squared=residual_squared,
            info=info,
        )
        return next_carry, is_unconverged & (info.product_count < max_iterations)

    zeros = jnp.zeros_like(b)
    zero = jnp.int32(0)
    initial = _ProjectedCGCarry(
        solution=zeros,
        solution_image=zeros,
        residual=b,
        direction=b * preconditioner,
        residual_squared=jnp.sum(b * b * preconditioner),
        info=CGInfo(product_count=zero, negative_curvature_count=zero, unconverged_count=zero),
    )
    final = control_flow.run_do_while(run_iteration, initial, _MAX_ITERATIONS)
    # Off the face, d absorbs what remains of the model's gradient.
    correction = final.solution - final.solution_image - final.residual + probe
    return sqrt_step * (sqrt_step * rhs + b_norm * correction), final.info
