"""Proximal Newton methods: with a dense Cholesky factor of the Hessian, or matrix-free (truncated Newton, Newton-CG).

They differ in how they solve the linear systems of the subproblem. `_proximal_newton.py` has the outer iteration.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._jaxpr.custom_derivatives import LinearMap
from jaxgd._problem.problem import Problem
from jaxgd.methods._base import Context, Method
from jaxgd.methods._preconditioner import estimate_hessian_diagonal, update_hessian_factor
from jaxgd.methods._projected_cg import solve_projected_cg
from jaxgd.methods._proximal_newton import HessianModel, ProximalNewton
from jaxgd.methods._subproblem import CGInfo, QuadraticModel, make_factored_model, select_step_size

MAX_DENSE_VARIABLES = 4096

# Truncating CG discards its Krylov subspace, so its iteration limit doubles after each so many steps of the method.
_INITIAL_CG_LIMIT = 250
_CG_LIMIT_DOUBLING_STEPS = 8
# CG's tolerances on the squared residual. A verification continues until the residual could not hide a decrease,
# even along a very flat direction.
_CG_RTOL = 1e-3
_VERIFICATION_CG_RTOL = 1e-10
_VERIFICATION_SAFETY_FACTOR = 1e3  # divides the decrease tolerance


class newton(ProximalNewton):
    """The proximal Newton method: each step minimises the second-order model, plus the penalty, over the set.

    It suits few variables, however badly scaled or correlated. The Hessian comes from autodiff, and counts as one
    evaluation for each variable.

    Raises:
        ValueError: From the solver, if there are more than 4,096 variables.

    Examples:
        >>> from jaxgd import methods, minimize
        >>> print(f"{minimize(lambda x: (x - 3) ** 2, 0.0, method=methods.newton(), tol=0.0, max_steps=10).x:.2f}")
        3.00

    References:
        Lee, Sun and Saunders, "Proximal Newton-type methods for minimizing composite functions", SIAM Journal on
        Optimization, 2014.
    """

    _max_subproblem_iterations = 60

    def prepare(self, problem: Problem) -> Method:
        size = problem.geometry.layout.size
        if size > MAX_DENSE_VARIABLES:
            raise ValueError(
                f"newton supports at most {MAX_DENSE_VARIABLES} variables, but x0 has {size}. Use quasi_newton."
            )
        return self

    def _init_preconditioner(self, x: Array) -> Array:
        return jnp.eye(x.size, dtype=x.dtype)

    def _build_model(
        self,
        preconditioner: Array,
        ridge: Array,
        regularization: Array,
        context: Context,
        was_indefinite: ArrayLike = False,
    ) -> tuple[HessianModel, CGInfo]:
        product = context.problem.make_hessian_product(context.point.x)
        is_decoupled = None
        if context.geometry.is_entrywise and not (context.convex or context.geometry.is_unconstrained):
            # Only after negative curvature: a factorisation also fails by rounding error, and then H needs no change.
            is_decoupled = was_indefinite & _find_active_entries(context, 1 / regularization)
        factor, diagonal, has_negative_curvature = update_hessian_factor(
            preconditioner, product, ridge, regularization, is_decoupled
        )
        hessian = HessianModel(
            model=make_factored_model(factor, context.point, context.geometry),
            preconditioner=factor,
            diagonal=diagonal,
            apply_sqrt=lambda v: v @ factor,
        )
        return hessian, CGInfo(product_count=len(factor), negative_curvature_count=has_negative_curvature)


def _find_active_entries(context: Context, step_size: Array) -> Array:
    """Returns which entries an entrywise prox holds at a bound or a nonsmooth point, against their gradient."""
    x = context.point.x
    z = x - step_size * context.point.gradient
    y, derivative = jax.jvp(lambda z: context.geometry.prox(z, step_size), (z,), (jnp.ones_like(z),))
    return (y == x) & (derivative == 0)


class TruncatedNewton(ProximalNewton):
    """Newton-CG with a diagonal preconditioner. It stores only a few vectors."""

    _max_subproblem_iterations = 12

    def _init_preconditioner(self, x: Array) -> Array:
        return jnp.zeros_like(x)

    def _probe_hessian(self, previous_diagonal: Array, context: Context) -> tuple[LinearMap, Array, Array, ArrayLike]:
        """Returns v ↦ Hv, an estimate of diag(H), the image under H of a probe, and the number of products used."""
        product = context.problem.make_hessian_product(context.point.x)
        return product, *estimate_hessian_diagonal(product, previous_diagonal)

    def _build_model(
        self,
        preconditioner: Array,
        ridge: Array,
        regularization: Array,
        context: Context,
        was_indefinite: ArrayLike = False,
    ) -> tuple[HessianModel, CGInfo]:
        product, diagonal, probe_image, product_count = self._probe_hessian(preconditioner, context)
        shift = regularization + ridge * diagonal
        step_size = select_step_size(diagonal + shift, context.point, context.geometry)
        is_verifying = context.is_verifying
        max_iterations = _INITIAL_CG_LIMIT * jnp.exp2(jnp.float32(context.steps // _CG_LIMIT_DOUBLING_STEPS))

        def matvec(v: Array) -> Array:
            return product(v) + shift * v

        def compute_tolerance(initial_residual_squared: Array) -> Array:
            verification_tolerance = jnp.maximum(
                context.goal / _VERIFICATION_SAFETY_FACTOR, _VERIFICATION_CG_RTOL * initial_residual_squared
            )
            return jnp.where(is_verifying, verification_tolerance, _CG_RTOL * initial_residual_squared)

        def solve_on_face(jacobian: LinearMap, residual: Array, damping: Array | None = None) -> tuple[Array, CGInfo]:
            return solve_projected_cg(
                matvec if damping is None else lambda v: matvec(v) + damping * v,
                jacobian,
                residual,
                step_size=step_size,
                diagonal=diagonal + shift,
                compute_tolerance=compute_tolerance,
                probe_image=None if context.convex else probe_image,
                max_iterations=max_iterations,
            )

        zero = jnp.int32(0)
        initial_info = CGInfo(product_count=zero, negative_curvature_count=zero, unconverged_count=zero)
        hessian = HessianModel(
            model=QuadraticModel(step_size=step_size, matvec=matvec, solve_on_face=solve_on_face, cg_info=initial_info),
            preconditioner=diagonal,
            diagonal=diagonal,
            apply_sqrt=lambda v: v * jnp.sqrt(diagonal + shift),
        )
        return hessian, CGInfo(product_count=product_count)
