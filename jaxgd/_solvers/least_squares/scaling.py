"""The change of variables x = scales·u, under which the implicit derivative of a fit does not depend on units.

That derivative is found by conjugate gradients, which fail in float32 on parameters as different as an amplitude of
1e4 and a rate of 1e-3.
"""

import functools
from collections.abc import Callable
from typing import Any

from jax import Array, lax
from jax.typing import ArrayLike

from jaxgd._linalg.randomized import replace_zeros
from jaxgd._problem.problem import Problem
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._problem.residuals import ResidualObjective
from jaxgd._utils import tree
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree
from jaxgd.methods._gauss_newton import make_gauss_newton_operator
from jaxgd.methods._preconditioner import restrict_scaling

type _AttachDerivatives = Callable[[Problem, Array, Array, Array, Tree], tuple[Array, Array, Tree]]


class ScaledFunction(Node):
    def __init__(self, function: Any, scales: Array) -> None:
        self.function = function
        self.scales = scales

    @property
    def is_known_smooth(self) -> bool:
        return self.function.is_known_smooth

    @property
    def has_forward_mode(self) -> bool:
        return self.function.has_forward_mode

    def __call__(self, u: Array) -> Array:
        return self.function(self.scales * u)


class ScaledProxTerm(Node):
    """The part of `ProxTerm` that differentiation uses. `scales` is a scalar unless it supports a diagonal metric."""

    def __init__(self, geometry: ProxTerm, scales: Array) -> None:
        self.geometry = geometry
        self.scales = scales

    def prox(self, u: Array, step: ArrayLike) -> Array:
        return self.geometry.prox(self.scales * u, self.scales * step * self.scales) / self.scales

    def project(self, u: Array) -> Array:
        """Returns a feasible point, which is the nearest in x."""
        return self.geometry.project(self.scales * u) / self.scales

    def evaluate_penalty(self, u: Array) -> Array:
        return self.geometry.evaluate_penalty(self.scales * u)


def _compute_scales(problem: Problem, x: Array, dual: Tree) -> Array:
    """Returns powers of two that equilibrate the Gauss-Newton Hessian, as far as the prox allows."""
    problem, x, dual = lax.stop_gradient((problem, x, dual))
    augmented = problem if dual is None else problem.make_augmented_problem(*dual)
    _, diagonal = make_gauss_newton_operator(augmented, x, reweighting=1, seed=0)
    return tree.floor_to_power_of_two(restrict_scaling(lax.rsqrt(replace_zeros(diagonal)), x, problem.geometry))


def _scale_problem(problem: Problem, scales: Array) -> Problem:
    constraints = problem.constraint_system
    if constraints is not None:
        terms = [term._replace(function=ScaledFunction(term.function, scales)) for term in constraints.terms]
        constraints = constraints._replace(terms=terms)
    geometry: Any = ScaledProxTerm(problem.geometry, scales)
    return Problem(ScaledFunction(problem.objective, scales), geometry, constraints)


def scale_least_squares(attach_derivatives: _AttachDerivatives) -> _AttachDerivatives:
    """Makes `attach_implicit_derivatives` work in scaled variables, if the objective is a loss of residuals."""

    @functools.wraps(attach_derivatives)
    def wrapper(
        problem: Problem, x: Array, initial_iterate: Array, is_solved: Array, dual: Tree
    ) -> tuple[Array, Array, Tree]:
        if not isinstance(problem.objective, ResidualObjective):
            return attach_derivatives(problem, x, initial_iterate, is_solved, dual)
        scales = _compute_scales(problem, x, dual)
        scaled_problem = _scale_problem(problem, scales)
        u, value, dual = attach_derivatives(scaled_problem, x / scales, initial_iterate / scales, is_solved, dual)
        return scales * u, value, dual

    return wrapper
