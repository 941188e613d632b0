"""The absolute tolerances of the descent termination test, derived from the relative tolerance `tol`.

Let f be the incumbent's value, f₀ the initial value, e = 8·eps·(|f| + ‖g∘x‖) the rounding error of f, and p the
method's `growth_order`: an error in x changes f by its p-th power. Then

    D = max(f₀ − f, eps·|f|)       the total decrease; at least `options.min_total_decrease`
    S = max(min(|f|, D), epsᵖ·D)   the objective's scale, which neither an offset in f nor a poor x0 can inflate

                        decrease        suboptimality
    smooth, p = 2       tol²·S          10·tol·S + e
    nonsmooth, p = 1    tol·S + e/8     10·tol·S + e/4
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgd._problem.problem import ULP_FACTOR
from jaxgd._solvers.descent.monitor import TerminationState
from jaxgd._solvers.options import SolverOptions, get_default_tol
from jaxgd._solvers.state import RunState
from jaxgd._utils import tree

SAFETY_FACTOR = 10  # a predicted decrease is an estimate, accurate to about this factor


class Tolerances(NamedTuple):
    relative: Array  # `tol`, or its default if tol=0
    decrease: Array  # a method stops when its predicted decrease is below this
    suboptimality: Array  # the error in f that a converged point may have

    @classmethod
    def compute(
        cls, run: RunState, monitor: TerminationState, options: SolverOptions, growth_order: int
    ) -> "Tolerances":
        eps = tree.get_eps(run.x)
        magnitude = abs(run.incumbent.value)
        is_nonsmooth = growth_order == 1
        # The decrease is known only up to the rounding error of f.
        total_decrease = jnp.fmax(run.initial_value - run.incumbent.value, eps * magnitude)
        if options.min_total_decrease is not None:
            total_decrease = jnp.maximum(total_decrease, options.min_total_decrease)
        # An objective that tends to 0 is resolved only down to the rounding error of the total decrease.
        scale = jnp.maximum(jnp.minimum(magnitude, total_decrease), eps**growth_order * total_decrease)
        tol = options.get_effective_tol(run.x)
        ulp = monitor.rounding_error / ULP_FACTOR
        return cls(
            relative=tol,
            decrease=tol * scale + ulp if is_nonsmooth else tol**2 * scale,
            suboptimality=SAFETY_FACTOR * tol * scale + (2 * ulp if is_nonsmooth else monitor.rounding_error),
        )


def compute_context_scales(
    run: RunState, monitor: TerminationState, options: SolverOptions, growth_order: int
) -> tuple[Array, Array]:
    """Returns a negligible decrease and a large one, for `Context.goal` and `Context.scale`."""
    decrease_tolerance = Tolerances.compute(run, monitor, options, growth_order).decrease
    objective_scale = jnp.maximum(abs(run.incumbent.value), decrease_tolerance / get_default_tol(run.x))
    if options.max_gap is not None and growth_order != 2:
        decrease_tolerance = options.max_gap
    return decrease_tolerance, objective_scale
