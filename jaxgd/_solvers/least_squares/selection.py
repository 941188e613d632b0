"""Builds the solver of `least_squares`: one stage of Levenberg-Marquardt, inside an augmented Lagrangian if needed."""

import jax
import jax.numpy as jnp

from jaxgd._problem.problem import Problem, Smoothness
from jaxgd._solvers import selection
from jaxgd._solvers.constrained.augmented_lagrangian import AugmentedLagrangian
from jaxgd._solvers.descent.solver import Descent
from jaxgd._solvers.descent.termination import StoppingRules, Verification
from jaxgd._solvers.protocol import Solver
from jaxgd.methods import Method
from jaxgd.methods._gauss_newton import DenseLevenbergMarquardt, TruncatedLevenbergMarquardt
from jaxgd.methods._newton import MAX_DENSE_VARIABLES

# Stage names. They appear in stored keys and checksums.
_DENSE = "levenberg_marquardt"
_TRUNCATED = "truncated_levenberg_marquardt"


def has_differentiable_prox(problem: Problem) -> bool:
    """Returns whether the proximal map has the derivative that identifies the active face."""
    if not problem.geometry.is_user_defined:
        return True
    prox_only = Problem(objective=jax.tree_util.Partial(jnp.sum), geometry=problem.geometry)
    return prox_only.classify_smoothness(problem.objective) != Smoothness.UNKNOWN


def select_least_squares_solver(problem: Problem, method: Method | None, needs_verification: bool) -> Solver:
    """Returns the solver for a `ResidualObjective`. A named method runs as it does in `minimize`."""
    if method is not None or not has_differentiable_prox(problem):
        return selection.select_solver(problem, method, needs_verification)

    objective = problem.objective
    size = objective.variable_count
    is_dense = objective.uses_dense_jacobian
    if is_dense and size > MAX_DENSE_VARIABLES:
        raise ValueError(
            f"x0 has {size} entries. Above {MAX_DENSE_VARIABLES}, least_squares needs both Jacobian-vector and "
            f"vector-Jacobian products, but residuals has only {'forward' if objective.modes.has_jvp else 'reverse'} "
            "mode."
        )
    constraints = problem.constraint_system
    cost = objective.function.cost + (0 if constraints is None else constraints.cost)
    name = _DENSE if is_dense else _TRUNCATED
    method = DenseLevenbergMarquardt() if is_dense else TruncatedLevenbergMarquardt()
    step_cost = cost * size if is_dense else cost
    descent = Descent(name, method, StoppingRules(Verification.SELF), step_cost)
    if constraints is None:
        return descent
    if not (objective.modes.has_forward_mode and objective.modes.has_vjp):
        return AugmentedLagrangian(descent)
    # A step into an inactive constraint's penalty is rejected, which Levenberg-Marquardt can mistake for a minimum.
    return AugmentedLagrangian(selection.add_newton_verifier(name, method, problem.geometry, step_cost))
