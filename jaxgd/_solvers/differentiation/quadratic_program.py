"""Implicit differentiation of the dense solver's solution, with the factorisation of its last step.

The solution v and the multipliers z of the included constraints σ·c(v) ≤ h are the root of

    ∇f(v) + Σ z·σ·∇c(v) = 0,    σ·c(v) − h + μ/z = 0,

where the smoothing μ applies only to inequalities. The Jacobian of that system is symmetric.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgd._backend import control_flow
from jaxgd._backend.double_precision import call_with_float64, decode_float64
from jaxgd._backend.opaque_call import make_opaque
from jaxgd._jaxpr.custom_derivatives import attach_root_derivative, compute_sparse_jvp
from jaxgd._linalg.conjugate_gradient import make_probe_vector
from jaxgd._problem.problem import Problem
from jaxgd._solvers.differentiation.fixed_point import mask_invalid_solution
from jaxgd._solvers.differentiation.implicit import make_nan_tangent_unless
from jaxgd._solvers.interior_point import lifting
from jaxgd._solvers.interior_point.dense_run import Linearization, Outputs
from jaxgd._solvers.interior_point.program import SIGNS, NewtonSystem, reduce_together, sum_sides
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree

_MAX_REFINEMENTS = 50
_MAX_RESIDUAL = 1e-4  # relative. A system that is not singular gets below it unless its condition number exceeds 1e12
_MIN_REDUCTION = 0.9  # of the residual in one refinement, above which it has reached its rounding error


def _compute_violations(problem: Problem, v: Array, is_included: Array) -> Array:
    """Returns σ·c(v) − h for the included constraints, and 0 for the others."""
    values = lifting.evaluate_lifted(problem, v)
    bounds = jnp.stack([values.lower, values.upper])
    return jnp.where(is_included, SIGNS * (jnp.append(v, values.rows) - bounds), 0)


def _evaluate_lagrangian(problem: Problem, v: Array, multipliers: Array, is_included: Array) -> Array:
    return lifting.evaluate_objective(problem, v) + jnp.sum(multipliers * _compute_violations(problem, v, is_included))


def attach_program_derivatives(
    problem: Problem, smoothing: ArrayLike | None, outputs: Outputs, is_solved: Array
) -> tuple[Array, Array, Array | None]:
    """Returns x, the value and the multipliers of the maps. A derivative is NaN unless `is_solved` and it exists."""
    _, v, multipliers, linearization = lax.stop_gradient(outputs)
    is_included = linearization.is_included
    x_size = problem.geometry.layout.size
    has_barrier = jnp.zeros_like(is_included)
    compliances = jnp.zeros_like(multipliers)
    if smoothing is not None:
        bounds = lifting.evaluate_lifted(lax.stop_gradient(problem), v)
        has_barrier = is_included & (bounds.lower != bounds.upper) & (smoothing > 0)
        compliances = lax.stop_gradient(jnp.where(has_barrier, smoothing / multipliers / multipliers, 0))

    def split_root(root: Array) -> tuple[Array, Array]:
        return root[: v.size], root[v.size :].reshape(multipliers.shape)

    def compute_residual(root: Array) -> Array:
        v, multipliers = split_root(root)
        gradient = jax.grad(_evaluate_lagrangian, 1)(problem, v, multipliers, is_included)
        violations = jnp.where(is_included, _compute_violations(problem, v, is_included), -multipliers)
        if smoothing is not None:
            violations += jnp.where(has_barrier, smoothing / jnp.where(has_barrier, multipliers, 1), 0)
        return jnp.append(gradient, violations)

    def solve(_: Tree, b: Array) -> Array:
        solution, is_accurate = call_with_float64(functools.partial(_solve_kkt, x_size), linearization, compliances, b)
        return mask_invalid_solution(is_solved & is_accurate, b, solution)

    v, multipliers = split_root(attach_root_derivative(compute_residual, jnp.append(v, multipliers), solve))
    if smoothing is None:
        value = make_opaque(_evaluate_minimum)(problem, v, multipliers, is_included)
    else:
        value = lifting.evaluate_original(problem, v[:x_size])
    value += make_nan_tangent_unless(is_solved, problem, value)
    if problem.constraint_system is None:
        return v[:x_size], value, None
    return v[:x_size], value, lifting.compute_multipliers(problem, v, sum_sides(multipliers)[v.size :])


@jax.custom_jvp
def _evaluate_minimum(problem: Problem, v: Array, multipliers: Array, is_included: Array) -> Array:
    return _evaluate_lagrangian(problem, v, multipliers, is_included)


def _evaluate_minimum_jvp(primals: Tree, tangents: Tree) -> tuple[Array, Array]:
    # By the envelope theorem only the problem's tangent counts, so the minimiser need not be unique.
    problem, *solution = primals
    _, tangent = compute_sparse_jvp(lambda problem: _evaluate_lagrangian(problem, *solution), (problem,), tangents[:1])
    return make_opaque(_evaluate_minimum)(*primals), tangent


_evaluate_minimum.defjvp(_evaluate_minimum_jvp, symbolic_zeros=True)


class _Refinement(NamedTuple):
    v: Array
    multipliers: Array
    gradient: Array  # Pv − b
    residuals: Array  # of the constraints
    error: Array


def _solve_kkt(x_size: int, linearization: Linearization, compliances: Array, b: Array) -> tuple[Array, Array]:
    """Refines the regularised solution to that of the exact system. Also returns whether it is accurate and unique."""
    is_included = linearization.is_included
    hessian = decode_float64(linearization.hessian)
    matrix = decode_float64(linearization.matrix)
    size = len(hessian)
    system = NewtonSystem(decode_float64(linearization.factor), decode_float64(linearization.weights))
    variable_scales, constraint_scales = jnp.split(decode_float64(linearization.residual_scales), [size])

    def compute_norm(variable_part: Array, constraint_part: Array) -> Array:
        parts = [abs(variable_scales * variable_part), abs(constraint_scales * constraint_part)]
        return jnp.maximum(*reduce_together(maxima=parts))

    def solve(b: Array, tolerance: Array) -> tuple[Array, Array]:
        constraint_b = b[size:].reshape(is_included.shape)
        gradient = -b[:size]
        residuals = jnp.where(is_included, -constraint_b, 0)
        b_norm = compute_norm(gradient, residuals)

        def refine(old: _Refinement) -> tuple[_Refinement, Array]:
            step, multiplier_step = system.solve(matrix, old.gradient, old.multipliers, old.residuals)
            multipliers = old.multipliers + multiplier_step
            gradient = old.gradient + hessian @ step
            residuals = jnp.where(
                is_included, old.residuals + SIGNS * (matrix @ step) - compliances * multiplier_step, 0
            )
            error = compute_norm(gradient + sum_sides(multipliers) @ matrix, residuals)
            continues = (error > tolerance * b_norm) & (error < _MIN_REDUCTION * old.error)
            return _Refinement(old.v + step, multipliers, gradient, residuals, error), continues

        initial = _Refinement(jnp.zeros(size), jnp.zeros_like(residuals), gradient, residuals, jnp.float64(jnp.inf))
        final = control_flow.run_do_while(refine, initial, _MAX_REFINEMENTS)
        solution = jnp.append(final.v, jnp.where(is_included, final.multipliers, -constraint_b))
        return solution, final.error <= _MAX_RESIDUAL * b_norm

    # The minimiser is unique if a generic change of the cost of x has a solution too.
    probe = jnp.zeros(b.size).at[:x_size].set(make_probe_vector(jnp.zeros(x_size)) / variable_scales[:x_size])
    tolerances = jnp.array([tree.get_eps(b) ** 0.75, _MAX_RESIDUAL])
    solutions, is_accurate = jax.vmap(solve)(jnp.stack([b.astype(jnp.float64), probe]), tolerances)
    return solutions[0].astype(b.dtype), is_accurate.all()
