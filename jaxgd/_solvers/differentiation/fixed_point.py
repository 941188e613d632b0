"""Solves linear systems with the Jacobian of the optimality condition x − prox(x − t∇f(x)) = 0.

With P the Jacobian of the proximal map and H the Hessian of f, that Jacobian is A = I − P(I − tH). It is not symmetric,
but its inverse is

    A⁻¹ = I + P M⁺ P (I − tH),  where M = P − P(I − tH)P,

and M is symmetric, so conjugate gradients apply.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgd._jaxpr.custom_derivatives import LinearMap, LinearSolver
from jaxgd._linalg.conjugate_gradient import make_probe_vector, solve_cg
from jaxgd._utils import tree


class SingularityProbe(NamedTuple):
    """The outcome of a solve with M for a generic right-hand side."""

    residual: Array
    tolerance: Array  # M is singular if `residual` exceeds this
    min_eigenvalue: Array  # an estimate, at most 1


class FixedPointJacobian(NamedTuple):
    """The matrix A = I − P(I − tH)."""

    prox_jacobian: LinearMap
    hessian: LinearMap
    t: Array

    def multiply_step_jacobian(self, v: Array) -> Array:
        """Returns (I − tH) v."""
        return v - self.t * self.hessian(v)

    def multiply_symmetric(self, v: Array) -> Array:
        """Returns M v."""
        projected = self.prox_jacobian(v)
        return self.prox_jacobian((v - projected) + self.t * self.hessian(projected))

    def probe_singularity(self, x: Array) -> SingularityProbe:
        """Tests whether M is singular on the range of P, and estimates its smallest eigenvalue there.

        A singular system can be consistent for some right-hand sides, with an arbitrary solution, but not for a generic
        one. The eigenvalue converts the residual of a later solve into an error estimate.
        """
        eps = tree.get_eps(x)
        project = self.prox_jacobian
        probe = make_probe_vector(x)
        tolerance = eps**0.35 * tree.norm(probe) / x.size**0.5
        max_relative_residual = jnp.fmin(eps**0.5, tolerance / tree.norm(project(probe)) / 2)
        solution, residual = solve_cg(self.multiply_symmetric, project(probe), eps, max_relative_residual)
        solution_norm = tree.norm(project(solution))
        min_eigenvalue = jnp.fmin(1, tree.norm(project(probe)) / solution_norm / x.size**0.25)
        min_eigenvalue = jnp.where(solution_norm > eps**0.5 * tree.norm(probe), min_eigenvalue, 1)
        return SingularityProbe(residual=residual, tolerance=tolerance, min_eigenvalue=min_eigenvalue)

    def make_solvers(self, min_eigenvalue: Array) -> tuple[LinearSolver, LinearSolver]:
        """Returns solvers for A and for Aᵀ. They return NaN if conjugate gradients do not converge."""
        eps = tree.get_eps(min_eigenvalue)

        def solve_symmetric(b: Array) -> tuple[Array, Array]:
            """Returns P M⁺ P b, and whether its estimated error is small."""
            projected_b = self.prox_jacobian(b)
            solution, residual = solve_cg(self.multiply_symmetric, projected_b, eps**0.65 * min_eigenvalue, eps**0.5)
            solution = self.prox_jacobian(solution)
            return solution, residual <= eps**0.3 * min_eigenvalue * (tree.norm(solution) + tree.norm(b))

        def solve(_: LinearMap, b: Array) -> Array:
            correction, converged = solve_symmetric(self.multiply_step_jacobian(b))
            return mask_invalid_solution(converged, b, b + correction)

        def solve_transposed(_: LinearMap, b: Array) -> Array:
            correction, converged = solve_symmetric(b)
            return mask_invalid_solution(converged, b, b + self.multiply_step_jacobian(correction))

        return solve, solve_transposed


def make_schur_complement_solver(primal_size: int, solve_primal: LinearSolver) -> LinearSolver:
    """Extends a solver for the leading block, of `primal_size` entries, to the system in x and the multipliers."""
    return functools.partial(_solve_by_schur_complement, primal_size, solve_primal)


def _solve_by_schur_complement(primal_size: int, solve_primal: LinearSolver, matvec: LinearMap, b: Array) -> Array:
    eps = tree.get_eps(b)
    primal = slice(None, primal_size)
    dual = slice(primal_size, None)

    def eliminate_primal(b_primal: Array, u: Array) -> tuple[Array, Array]:
        """Returns the vector v = (x, u) that satisfies the primal equations, and the dual rows of matvec(v)."""
        coupling = matvec(jnp.concatenate([jnp.zeros_like(b_primal), u]))
        v = jnp.concatenate([solve_primal(matvec, b_primal - coupling[primal]), u])
        return v, matvec(v)[dual]

    def multiply_schur_complement(u: Array) -> Array:
        return eliminate_primal(0 * b[primal], u)[1]

    reduced_b = b[dual] - eliminate_primal(b[primal], jnp.zeros_like(b[dual]))[1]
    u, residual = solve_cg(multiply_schur_complement, reduced_b, eps**0.65, eps**0.5)
    converged = residual <= eps**0.3 * tree.norm(reduced_b) + eps**0.65 * tree.norm(b)
    solution, _ = eliminate_primal(b[primal], u)
    return mask_invalid_solution(converged, b, solution)


def mask_invalid_solution(is_valid: Array, b: Array, solution: Array) -> Array:
    """Returns `solution` if `is_valid` and otherwise NaN, but always 0 for the right-hand side b = 0.

    Under vmap, a batch element that the loss does not use must not make the gradient of a shared parameter NaN.
    """
    return jnp.where(jnp.all(b == 0), 0, tree.fill_nan_unless(is_valid, solution))
