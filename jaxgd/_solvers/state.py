"""The part of a run's state that all its solvers share: the iterates, the counts and the status."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgd._problem.problem import Point
from jaxgd._results.result import History
from jaxgd._utils import tree


class RunState(NamedTuple):
    """Its values are those of the innermost solver's objective, which may be an augmented Lagrangian."""

    x: Array  # from which the method continues
    x0: Array  # the centre of the ball given by `radius`
    initial_iterate: Array  # the projection of x0
    incumbent: Point  # the solution so far
    candidate: Point  # the point under verification; otherwise, for a nonmonotone method, the lowest point
    gap: Array  # of the incumbent
    initial_value: Array
    last_value: Array  # of the last point evaluated
    target_value: Array  # that a verifier has found. A fixed-step method must then reach it by itself
    steps: Array
    evaluations: Array
    incumbent_step: Array  # the step at which a fixed-step method found the incumbent
    status: Array
    tolerance_met: Array  # at any step so far, or at the last KKT test. With tol=0 it refers to the default
    awaits_verification: Array  # the last `advance` returned at a point that meets the tolerance. Not stored
    history: History | None = None  # of this call. Not stored

    @classmethod
    def create_initial(cls, x0: Array, x: Array, perturbed_x: Array) -> "RunState":
        """Starts at `x`, the projection of `x0`. Until there is an incumbent, `candidate` holds a fallback start."""
        zero_count = jnp.int32(0)
        infinity = jnp.full((), jnp.inf, x.dtype)
        false = jnp.array(False)
        return cls(
            x=x,
            x0=x0,
            initial_iterate=x,
            incumbent=Point.create_unevaluated(x),
            candidate=Point.create_unevaluated(perturbed_x),
            gap=infinity,
            initial_value=infinity,
            last_value=infinity,
            target_value=infinity,
            steps=zero_count,
            evaluations=zero_count,
            incumbent_step=zero_count,
            status=zero_count,
            tolerance_met=false,
            awaits_verification=false,
        )

    def replace_incumbent(self, point: Point) -> "RunState":
        """Sets the incumbent, and shifts `gap` so that it stands for the same lower bound."""
        increase = point.value - self.incumbent.value
        shifted_gap = self.gap + increase + 2 * tree.get_eps(increase) * abs(point.value)
        gap = jnp.where((increase != 0) & (self.gap < jnp.inf), shifted_gap, self.gap)
        return self._replace(incumbent=point, gap=gap)

    def restart_at(self, x: Array, condition: Array) -> "RunState":
        """Prepares to minimise another function from `x`, if `condition` holds."""
        return self._replace(
            x=jnp.where(condition, x, self.x),
            incumbent=tree.where(condition, Point.create_unevaluated(x), self.incumbent),
            candidate=tree.where(condition, Point.create_unevaluated(self.candidate.x), self.candidate),
            gap=jnp.where(condition, jnp.inf, self.gap),
            target_value=jnp.where(condition, jnp.inf, self.target_value),
        )
