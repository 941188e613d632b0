"""Implicit differentiation of a minimiser, and of the minimum value.

The minimiser is differentiated by the implicit function theorem, applied to x = prox(x − t∇f(x)). With functional
constraints, f is the augmented Lagrangian, and the multiplier update is a second fixed-point equation. The minimum
value is differentiated by the envelope theorem.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgd._backend.opaque_call import make_opaque
from jaxgd._jaxpr.analysis import linearize_gradient
from jaxgd._jaxpr.custom_derivatives import (
    LinearMap,
    LinearSolver,
    attach_root_derivative,
    compute_sparse_jvp,
    replace_derivative,
)
from jaxgd._linalg.conjugate_gradient import make_probe_vector
from jaxgd._problem.problem import Problem, compute_length_scale
from jaxgd._solvers.differentiation import nonsmooth
from jaxgd._solvers.differentiation.fixed_point import (
    FixedPointJacobian,
    make_schur_complement_solver,
    mask_invalid_solution,
)
from jaxgd._solvers.differentiation.nonsmooth import GradientSamples
from jaxgd._solvers.least_squares.scaling import scale_least_squares
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree

_POWER_ITERATIONS = 3

# The multipliers and penalty parameters of the augmented Lagrangian, or None without functional constraints.
DualSolution = tuple[Array, Array] | None


@scale_least_squares
def attach_implicit_derivatives(
    problem: Problem, x: Array, initial_iterate: Array, is_solved: Array, dual: DualSolution
) -> tuple[Array, Array, DualSolution]:
    """Returns the minimiser `x`, its objective value and `dual`, all differentiable with respect to `problem`.

    A derivative is NaN where it does not exist, and unless `is_solved`.
    """
    x, dual = lax.stop_gradient((x, dual))
    constant_problem = _augment_problem(lax.stop_gradient(problem), dual)
    length_scale = compute_length_scale(x, initial_iterate)
    gradient, hessian = linearize_gradient(constant_problem.objective, x)
    hessian = make_opaque(hessian)  # its products are faster on a CPU inside an opaque call
    t = _estimate_step_size(gradient, hessian, length_scale)
    next_x, prox_jacobian = jax.linearize(lambda z: constant_problem.geometry.prox(z, t), x - t * gradient)

    # At a nonsmooth minimiser, the gradient of any one piece does not vanish, so the step moves x.
    is_smooth = tree.norm(next_x - x) <= length_scale / 100
    samples = None
    if not constant_problem.objective.is_known_smooth:
        is_smooth &= ~nonsmooth.detect_gradient_jump(constant_problem, x, length_scale)
        samples = nonsmooth.sample_gradients(constant_problem, x, length_scale, is_solved & ~is_smooth)

    jacobian = FixedPointJacobian(prox_jacobian=prox_jacobian, hessian=hessian, t=t)
    probe = jacobian.probe_singularity(x)
    is_minimizer_differentiable = (
        is_solved & is_smooth & (probe.residual <= probe.tolerance) & (probe.min_eigenvalue > 4 * tree.get_eps(x))
    )
    solvers = jacobian.make_solvers(probe.min_eigenvalue)

    def attach_derivative(compute_residual: LinearMap, root: Array, *solvers: LinearSolver) -> Array:
        if constant_problem.objective.has_forward_mode:
            root = attach_root_derivative(compute_residual, root, *solvers)
        else:
            # A zero whose derivative is −A⁻¹ times that of the residual. Its second derivatives would be wrong.
            right_hand_side = replace_derivative(0 * root, -compute_residual(root))
            perturbation = lax.custom_linear_solve(lambda v: v, right_hand_side, *solvers)
            nan_tangent = make_nan_tangent_unless(jnp.array(False), problem, t)
            root += make_opaque(_invalidate_second_derivatives)(perturbation, nan_tangent)
        return root + make_nan_tangent_unless(is_minimizer_differentiable, problem, root)

    if dual is None:
        x = attach_derivative(functools.partial(_compute_primal_residual, problem, t), x, *solvers)
    else:
        multipliers, penalty_parameters = dual
        primal_size = x.size
        z = attach_derivative(
            functools.partial(_compute_primal_dual_residual, problem, penalty_parameters, t),
            jnp.concatenate([x, multipliers / jnp.sqrt(penalty_parameters)]),
            *(make_schur_complement_solver(primal_size, solver) for solver in solvers),
        )
        x = z[:primal_size]
        dual = (z[primal_size:] * jnp.sqrt(penalty_parameters), penalty_parameters)

    is_stationary = is_smooth if samples is None else is_smooth | samples.is_stationary
    is_value_differentiable = is_solved & is_stationary
    value = _compute_minimum_value(problem, x, t, samples, dual)
    return x, value + make_nan_tangent_unless(is_value_differentiable, problem, t), dual


def _augment_problem(problem: Problem, dual: DualSolution) -> Problem:
    """Returns the augmented Lagrangian problem, which has the same minimiser and minimum at the optimal multipliers."""
    return problem if dual is None else problem.make_augmented_problem(*dual)


def _estimate_step_size(gradient: Array, hessian: LinearMap, length_scale: Array) -> Array:
    """Estimates 1 / ‖H‖ by power iteration. That step size makes the system independent of the objective's scale."""
    product = lax.fori_loop(0, _POWER_ITERATIONS, lambda _, v: hessian(tree.normalize(v)), make_probe_vector(gradient))
    curvature = jnp.maximum(tree.norm(product), tree.norm(gradient) / length_scale / 100)
    return 1 / jnp.where(curvature > 0, curvature, 1)


def _compute_primal_residual(problem: Problem, t: Array, x: Array) -> Array:
    return x - problem.geometry.prox(x - t * jax.grad(problem.objective)(x), t)


def _compute_primal_dual_residual(problem: Problem, penalty_parameters: Array, t: Array, z: Array) -> Array:
    """Returns the fixed-point residual of z = (x, λ/√ρ). That scaling makes the Schur complement in λ symmetric."""
    x, scaled_multipliers = jnp.split(z, [z.size - penalty_parameters.size])
    augmented = problem.make_augmented_problem(scaled_multipliers * jnp.sqrt(penalty_parameters), penalty_parameters)
    next_multipliers = augmented.objective.estimate_duals(problem.constraint_system(x)).multipliers
    next_scaled_multipliers = next_multipliers / jnp.sqrt(penalty_parameters)
    return jnp.concatenate([_compute_primal_residual(augmented, t, x), scaled_multipliers - next_scaled_multipliers])


@jax.custom_jvp
def _invalidate_second_derivatives(value: Array, nan_tangent: Array) -> Array:
    """Returns `value` with its first derivatives. The second ones include the derivatives of the zero `nan_tangent`."""
    return value


@_invalidate_second_derivatives.defjvp
def _invalidate_second_derivatives_jvp(primals: Tree, tangents: Tree) -> tuple[Array, Array]:
    value, nan_tangent = primals
    return value, tangents[0] * (1 + nan_tangent)


def make_nan_tangent_unless(is_valid: Array, problem: Problem, like: Array) -> Array:
    """Returns zeros whose derivative is 0 if `is_valid`, and otherwise NaN in every parameter of `problem`.

    That includes parameters on which the derivative's formula does not depend.
    """

    def solve(_: LinearMap, b: Array) -> Array:
        return mask_invalid_solution(is_valid, b, jnp.zeros_like(b))

    parameters = [leaf for leaf in tree.leaves(problem) if tree.is_float(leaf)]
    parameter_sum = sum((jnp.real(jnp.sum(leaf)).astype(like.dtype) for leaf in parameters), jnp.zeros_like(like))
    return lax.custom_linear_solve(lambda v: v, replace_derivative(jnp.zeros_like(like), parameter_sum), solve, solve)


def _compute_minimum_value(
    problem: Problem, x: Array, t: Array, samples: GradientSamples | None, dual: DualSolution
) -> Array:
    """Returns the objective value at `x`, with its derivative from the envelope theorem.

    A displacement of x within the set has no first-order effect. So no linear system is solved, and the minimum has a
    derivative even where the minimiser is not unique.
    """

    @jax.custom_jvp
    def evaluate(problem: Problem, x: Array, t: Array, samples: GradientSamples | None, dual: DualSolution) -> Array:
        return _augment_problem(problem, dual).compute_value(x)

    def evaluate_jvp(primals: Tree, tangents: Tree) -> tuple[Array, Array]:
        primal_problem, x, t, samples, dual = primals
        constant_problem = _augment_problem(primal_problem, dual)

        def evaluate_smooth_surrogate(problem: Problem) -> Array:
            # x moves only as far as the set and the penalty move it.
            z = x - t * jax.grad(constant_problem.objective)(x)
            return problem.compute_value(replace_derivative(x, problem.geometry.prox(z, t)))

        def evaluate_surrogate(problem: Problem) -> Array:
            problem = _augment_problem(problem, dual)
            if samples is None:
                return evaluate_smooth_surrogate(problem)
            return lax.cond(
                samples.is_stationary,
                lambda: nonsmooth.evaluate_sampled_surrogate(problem, constant_problem, x, samples),
                lambda: evaluate_smooth_surrogate(problem),
            )

        _, tangent = compute_sparse_jvp(evaluate_surrogate, (primal_problem,), (tangents[0],))
        value = evaluate(*primals)
        if samples is not None:
            # The sampled surrogate is valid only to first order.
            tangent = tangent * (1 + make_nan_tangent_unless(~samples.is_stationary, primal_problem, t))
        return value, tangent

    evaluate.defjvp(evaluate_jvp, symbolic_zeros=True)
    return make_opaque(evaluate)(problem, x, t, samples, dual)
