"""The secular equation for the multiplier of a norm constraint: the least λ ≥ 0 with ‖v / (shifts + λ)‖ ≤ 1.

The reciprocal of that norm is concave in λ, so Newton's method on it increases monotonically to the root with no
safeguard (Moré and Sorensen, "Computing a trust region step").
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgd._backend import control_flow
from jaxgd._jaxpr.custom_derivatives import differentiate_implicitly, make_entrywise_solver
from jaxgd._utils import tree

# In the worst case a step is λ / 2. About four such steps cross a decade, and float32 spans 76 decades.
MAX_NEWTON_STEPS = 320


class GroupReductions(NamedTuple):
    """Reductions from entries to their groups, and the broadcast back. By default all entries form one group."""

    max: Callable[[Array], Array] = jnp.max
    sum: Callable[[Array], Array] = jnp.sum
    broadcast: Callable[[Array], Array] = jnp.asarray


def solve_secular_equation(reductions: GroupReductions, v: Array, shifts: Array) -> Array:
    """Returns λ for each group, with implicit derivatives. `shifts` must be finite and non-negative."""

    def compute_squared_ratios(multiplier: Array, v: Array, shifts: Array) -> tuple[Array, Array]:
        denominators = shifts + reductions.broadcast(multiplier)
        denominators = jnp.where(denominators == 0, 1, denominators)
        return (v / denominators) ** 2, denominators

    def find_root(v: Array, shifts: Array) -> tuple[Array, Array, Array]:
        def take_newton_step(multiplier: Array) -> tuple[Array, Array]:
            squared_ratios, denominators = compute_squared_ratios(multiplier, v, shifts)
            norm_squared = reductions.sum(squared_ratios)
            residual = jnp.sqrt(norm_squared) - 1
            is_feasible = residual <= 0
            newton_step = residual * norm_squared / reductions.sum(squared_ratios / denominators)
            next_multiplier = multiplier + jnp.where(is_feasible, 0, newton_step)
            return next_multiplier, jnp.any((next_multiplier > multiplier) & (residual > 4 * tree.get_eps(v)))

        # From this lower bound on, no ratio exceeds 1, so no square overflows.
        lower_bound = jnp.maximum(reductions.max(abs(v) - shifts), 0)
        root = control_flow.run_do_while(take_newton_step, lower_bound, MAX_NEWTON_STEPS)
        return root, root, root

    def compute_residual(root: Array, multiplier: Array, v: Array, shifts: Array) -> tuple[Array, Array]:
        is_inactive = root == 0
        squared_ratios, _ = compute_squared_ratios(multiplier, v, shifts)
        return jnp.where(is_inactive, multiplier, reductions.sum(squared_ratios) - 1), multiplier

    return differentiate_implicitly(find_root, compute_residual, make_entrywise_solver, v, shifts)
