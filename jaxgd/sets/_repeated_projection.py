"""Algorithms that need only a set's projection P and its diameter.

The proximal point method, x ← P(x − t·g), minimises g·x over the set. A perturbation test detects an inaccurate
projection of a distant point.
"""

from typing import Protocol

import jax.numpy as jnp
from jax import Array

from jaxgd._backend import control_flow
from jaxgd._jaxpr.custom_derivatives import differentiate_via_surrogate
from jaxgd._linalg import randomized
from jaxgd._utils import compensated, tree
from jaxgd._utils.tree import Tree

_MAX_PROXIMAL_STEPS = 200
_STEP_GROWTH = 4
_MAX_STEP_DIAMETERS = 256  # the longest step, in diameters. The result's rounding error is proportional to it
_STATIONARY_ULPS = 8  # a displacement below this many eps times the step size is rounding error

_SPLITTING_ERROR_ULPS = 8  # the error of Douglas-Rachford splitting along a face, in multiples of eps·‖x‖
_VERIFICATION_PROJECTION_COUNT = 3  # of x, and of a probe on either side


class SupportsProjection(Protocol):
    """The part of `Set` that this module uses. `Set` cannot be imported here, because it calls these functions."""

    def apply_prox(self, x: Tree) -> Tree: ...

    def compute_diameter(self, x: Tree) -> Array: ...


def minimize_linear_by_projection(constraint: SupportsProjection, direction: Tree) -> Tree:
    """Minimises direction·x by the proximal point method, which terminates finitely on a polytope."""
    direction = tree.normalize(direction)
    diameter = constraint.compute_diameter(direction)

    def take_step(state: tuple[Tree, Array]) -> tuple[tuple[Tree, Array], Array]:
        x, step_size = state
        y = constraint.apply_prox(tree.add(x, direction, -step_size))
        has_moved = tree.norm(tree.subtract(y, x)) > _STATIONARY_ULPS * tree.get_eps(x) * step_size
        next_step_size = jnp.minimum(_STEP_GROWTH * step_size, _MAX_STEP_DIAMETERS * diameter)
        return (y, next_step_size), has_moved

    x, _ = control_flow.run_do_while(take_step, (tree.scale(direction, 0), diameter), _MAX_PROXIMAL_STEPS)
    return constraint.apply_prox(x)


def project_and_verify(constraint: SupportsProjection, x: Tree) -> Tree:
    """Returns P(x), or NaN if x is so far from a flat face that its rounding error could move P(x) along that face.

    The test projects two probes, on either side of a point on the ray from P(x) to x that is near enough to be
    resolved. The solvers omit it, because their x has been rounded already.
    """

    def solve(constraint: SupportsProjection, x: Tree) -> tuple[Tree, None]:
        diameter = constraint.compute_diameter(x)
        tolerance = compensated.get_projection_tolerance(x)
        error_bound = _SPLITTING_ERROR_ULPS * tree.get_eps(x) * tree.norm(x)
        pseudorandom = randomized.sample_uniform(0, (1, tree.size(x)), error_bound.dtype)[0]
        probe_direction = tree.unravel(tree.normalize(pseudorandom), x)

        def project_next(state: tuple[Array, Tree, Array]) -> tuple[tuple[Array, Tree, Array], Array]:
            """Projects x if `index` is 0, and otherwise a probe, whose projection is compared with P(x)."""
            index, projection, is_verified = state
            # From this distance, a curved boundary contracts a displacement of one diameter to within the tolerance.
            fraction = jnp.minimum(2 * diameter / tolerance / tree.norm(tree.subtract(x, projection)), 1)
            displacement = jnp.where(index == 1, 1, -1) * jnp.minimum(error_bound, diameter)
            on_ray = tree.add(projection, tree.subtract(x, projection), fraction)
            probe = tree.add(on_ray, probe_direction, displacement)
            y = constraint.apply_prox(tree.where(index == 0, x, probe))
            projection = tree.where(index == 0, y, projection)
            is_verified &= (index == 0) | (tree.norm(tree.subtract(y, projection)) <= tolerance * diameter)
            state = index + 1, projection, is_verified
            needs_probe = is_verified & (error_bound > tolerance * diameter) & (diameter > 0)
            return state, needs_probe

        initial = 0, x, jnp.array(True)
        _, y, is_verified = control_flow.run_do_while(project_next, initial, _VERIFICATION_PROJECTION_COUNT)
        return tree.fill_nan_unless(is_verified, y), None

    return differentiate_via_surrogate(lambda _, constraint, x: constraint.apply_prox(x), solve, constraint, x)
