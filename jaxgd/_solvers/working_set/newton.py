"""The proximal Newton method for a working set, with a monotone and damped subproblem solver.

Each step minimises the model m(y) = ∇f(x)·(y − x) + (y − x)ᵀB(y − x)/2 + h(y) − h(x), where h is the prox term. The
working set's columns are few, but often linearly dependent or nearly so. Undamped semismooth Newton steps on m then
jump between faces of h. So here each step must lower m, and Levenberg-Marquardt damping grows while full steps do not.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgd._backend import control_flow
from jaxgd._jaxpr.custom_derivatives import LinearMap
from jaxgd._linalg.randomized import replace_zeros, sample_rademacher
from jaxgd._problem.problem import Point
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._utils import tree
from jaxgd.methods import Context
from jaxgd.methods._newton import CGInfo, TruncatedNewton
from jaxgd.methods._subproblem import QuadraticModel, SubproblemSolution

_INITIAL_DAMPING = 1e-3  # relative to the diagonal: too small to slow the solution of a well-posed model
_DAMPING_FACTOR = 8  # a full step divides the damping by this. A shortened step multiplies it by half of this
_BACKTRACKING_FACTOR = 4
_MAX_BACKTRACKING_STEPS = 12


class RestrictedIterate(NamedTuple):
    y: Array
    subgradient: Array  # of h at y
    hessian_step: Array  # B(y − x), the change in the model's gradient
    model_value: Array


class ProximalPath(NamedTuple):
    """The points prox(origin − length·direction), for the model's step size or, in a gradient step, length times it."""

    origin: Array
    direction: Array
    scales_step_size: Array


class RestrictedSearchResult(NamedTuple):
    iterate: RestrictedIterate
    step_length: Array
    product_count: Array


class RestrictedNewtonCarry(NamedTuple):
    iterate: RestrictedIterate
    gradient_step_length: Array
    damping: Array
    is_gradient_step: Array  # the kind of the next step
    follows_gradient_step: Array
    reference_y: Array  # after the last Newton step
    converged: Array | bool
    cg_info: CGInfo


class RestrictedSubproblem(NamedTuple):
    """The model m around `point`."""

    model: QuadraticModel
    point: Point
    prox_term: ProxTerm
    value_error: Array  # bounds the rounding error in a value of m

    def backtrack(self, start: RestrictedIterate, path: ProximalPath, step_length: Array) -> RestrictedSearchResult:
        """Shortens `step_length` until m is no higher at that point of `path` than at `start`."""
        x = self.point.x
        gradient = self.point.gradient
        matvec = self.model.matvec
        assert matvec is not None

        def try_shorter_step(previous: RestrictedSearchResult) -> tuple[RestrictedSearchResult, Array]:
            length = previous.step_length / _BACKTRACKING_FACTOR
            z = path.origin - length * path.direction
            t = self.model.step_size * jnp.where(path.scales_step_size, length, 1)
            y = self.prox_term.prox(z, t)
            hessian_step = matvec(y - x)
            subgradient = (z - y) / t
            # By convexity of h the second sum bounds the increase of m, without the rounding error in the values of h.
            quadratic_value, increase_bound = tree.sum_terms_fused(
                lambda *terms: terms,
                (gradient + hessian_step / 2) * (y - x),
                (gradient + (hessian_step + start.hessian_step) / 2 + subgradient) * (y - start.y),
            )
            model_value = quadratic_value + self.prox_term.evaluate_penalty(y) - self.point.penalty
            is_accepted = (increase_bound <= 0) | (model_value < start.model_value - self.value_error)
            trial = RestrictedIterate(y=y, subgradient=subgradient, hessian_step=hessian_step, model_value=model_value)
            result = RestrictedSearchResult(
                iterate=tree.where(is_accepted, trial, start),
                step_length=length,
                product_count=previous.product_count + 1,
            )
            return result, ~is_accepted

        initial = RestrictedSearchResult(
            iterate=start, step_length=_BACKTRACKING_FACTOR * step_length, product_count=jnp.int32(0)
        )
        return control_flow.run_do_while(try_shorter_step, initial, _MAX_BACKTRACKING_STEPS)

    def compute_residual_terms(self, iterate: RestrictedIterate) -> Array:
        """Returns the scaled magnitudes of a proximal gradient step on m, less their rounding error."""
        y = iterate.y
        gradient = self.point.gradient
        t = self.model.step_size
        displacement = abs(self.prox_term.prox(y - t * (gradient + iterate.hessian_step), t) - y)
        rounding_error = 4 * tree.get_eps(y) * (abs(y) + t * abs(gradient))
        return jnp.maximum(displacement - rounding_error, 0) / jnp.sqrt(t)


class RestrictedNewton(TruncatedNewton):
    """Truncated Newton for a RestrictedObjective, which supplies its own Hessian diagonal."""

    _max_subproblem_iterations = 80  # steps of both kinds

    def _probe_hessian(self, previous_diagonal: Array, context: Context) -> tuple[LinearMap, Array, Array, int]:
        hessian, diagonal = context.problem.objective.make_hessian(context.point.x)
        probe = sample_rademacher(0, (1, previous_diagonal.size), previous_diagonal.dtype)[0]
        return hessian, diagonal, hessian(probe / jnp.sqrt(replace_zeros(diagonal))), 1

    def _solve_subproblem(
        self, model: QuadraticModel, point: Point, context: Context, accuracy: Array
    ) -> SubproblemSolution:
        """Minimises m until the residual has fallen by the factor `accuracy`.

        A proximal gradient step selects a face, and a damped Newton step on it follows. The gradient
        step is skipped while the Newton steps are still setting entries to zero.
        """
        prox_term = context.geometry
        x = point.x
        gradient = point.gradient
        t = model.step_size
        eps = tree.get_eps(x)
        solve_on_face = model.solve_on_face  # TruncatedNewton's also accepts a damping
        assert solve_on_face is not None and model.cg_info is not None

        zeros = jnp.zeros_like(x)
        one = jnp.ones((), x.dtype)
        start = RestrictedIterate(y=x, subgradient=zeros, hessian_step=zeros, model_value=0 * one)
        value_error = 4 * eps * (point.penalty + jnp.sum(abs(gradient * x)))
        subproblem = RestrictedSubproblem(model=model, point=point, prox_term=prox_term, value_error=value_error)
        initial_residual = jnp.sum(subproblem.compute_residual_terms(start))

        def find_newton_path(carry: RestrictedNewtonCarry) -> tuple[ProximalPath, CGInfo]:
            current = carry.iterate
            z = current.y + t * current.subgradient
            _, prox_jacobian = jax.linearize(lambda z: prox_term.prox(z, t), z)
            model_subgradient = gradient + current.hessian_step + current.subgradient
            direction, info = solve_on_face(prox_jacobian, model_subgradient, carry.damping / t)
            assert info is not None
            path = ProximalPath(origin=z, direction=jnp.nan_to_num(direction), scales_step_size=jnp.array(False))
            return path, info._replace(product_count=carry.cg_info.product_count + info.product_count)

        def take_step(carry: RestrictedNewtonCarry) -> tuple[RestrictedNewtonCarry, Array]:
            """Takes a step of either kind, so that the line search is compiled once."""
            current = carry.iterate
            is_newton_step = ~carry.is_gradient_step
            gradient_path = ProximalPath(
                origin=current.y, direction=t * (gradient + current.hessian_step), scales_step_size=jnp.array(True)
            )
            path, cg_info = lax.cond(is_newton_step, find_newton_path, lambda _: (gradient_path, carry.cg_info), carry)
            initial_length = jnp.where(is_newton_step, 1, jnp.minimum(2 * carry.gradient_step_length, 1))
            search = subproblem.backtrack(current, path, initial_length)

            y = search.iterate.y
            damping = jnp.where(
                search.step_length == 1,
                carry.damping / _DAMPING_FACTOR,
                jnp.maximum(carry.damping * _DAMPING_FACTOR / 2, eps**0.5),
            )
            rounding_error = 4 * eps * tree.norm(carry.reference_y / jnp.sqrt(t)) * jnp.sqrt(t)
            residual, new_zero_count, changed_count = tree.sum_terms_fused(
                lambda *terms: tuple(term.astype(x.dtype) for term in terms),
                subproblem.compute_residual_terms(search.iterate),
                (y == 0) & (current.y != 0),
                abs(y - carry.reference_y) > rounding_error,
            )
            stalled = carry.follows_gradient_step & (changed_count == 0)
            is_fixed_point = stalled & (search.step_length == 1)  # a full Newton step changed y only by rounding error
            converged = (residual <= accuracy * initial_residual) | is_fixed_point
            next_carry = RestrictedNewtonCarry(
                iterate=search.iterate,
                gradient_step_length=jnp.where(is_newton_step, carry.gradient_step_length, search.step_length),
                damping=jnp.where(is_newton_step, damping, carry.damping),
                is_gradient_step=is_newton_step & (new_zero_count == 0),
                follows_gradient_step=carry.is_gradient_step,
                reference_y=jnp.where(is_newton_step, y, carry.reference_y),
                converged=converged,
                cg_info=cg_info._replace(product_count=cg_info.product_count + search.product_count),
            )
            return next_carry, ~(is_newton_step & (converged | stalled | (cg_info.negative_curvature_count > 0)))

        carry = RestrictedNewtonCarry(
            iterate=start,
            gradient_step_length=one,
            damping=jnp.where(context.is_verifying, 0, _INITIAL_DAMPING * one),
            is_gradient_step=jnp.array(True),
            follows_gradient_step=jnp.array(False),
            reference_y=x,
            converged=False,
            cg_info=model.cg_info,
        )
        carry = control_flow.run_do_while(take_step, carry, self._max_subproblem_iterations)
        y = carry.iterate.y
        subgradient = carry.iterate.subgradient
        normal_error_bound = jnp.where(subgradient == 0, 0, eps * abs(y) / t)
        return SubproblemSolution(
            x=y,
            directional_derivative=jnp.sum((gradient + subgradient) * (y - x)),
            converged=carry.converged,
            cg_info=carry.cg_info,
            normal_error_bound=normal_error_bound,
        )
