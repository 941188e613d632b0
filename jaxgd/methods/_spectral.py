"""The spectral projected gradient method: x ← prox(x − ∇f(x)/σ), with adaptive Barzilai-Borwein step sizes.

For the last step s and its gradient change y, the long step has σ = sᵀy/sᵀs and the short step has σ = yᵀy/sᵀy. As in
ABBmin, if the short step is below an adaptive fraction of the long one, the shortest of the last three short steps is
used. The acceptance test is nonmonotone.
"""

import jax.numpy as jnp
from jax import Array

from jaxgd._problem.problem import Point, Secant
from jaxgd.methods._base import Traits
from jaxgd.methods._secant import SecantMethod, reduce_curvature_if_nonconvex
from jaxgd.methods._subproblem import QuadraticModel

# The threshold on short step / long step: its initial value, and its factors after a short and after a long step.
_INITIAL_THRESHOLD = 0.02
_THRESHOLD_DECAY = 0.9
_THRESHOLD_GROWTH = 1.1


class spectral_gradient(SecantMethod):
    """Projected gradient descent with Barzilai-Borwein step sizes. The cheapest adaptive method.

    It starts with long Barzilai-Borwein steps, and adds short ones if convergence is slow. It is nonmonotone: the
    objective may increase for some steps.

    Examples:
        >>> from jaxgd import methods, minimize
        >>> result = minimize(lambda x: (x - 3) ** 2, 0.0, method=methods.spectral_gradient(), tol=0.0, max_steps=20)
        >>> print(f"{result.x:.2f}")
        3.00

    References:
        Birgin, Martínez and Raydan, "Spectral projected gradient methods: review and perspectives", Journal of
        Statistical Software, 2014, for the long steps.
    """

    traits = Traits(is_adaptive=True, is_nonmonotone=True, projects_initial_point=True)
    _nonmonotone_weight = 0.85

    def _init_memory(self, x: Array) -> Array:
        """Returns a vector for σ, the threshold, and the σ of the last two short steps, newest first."""
        return jnp.ones(4, x.dtype)

    def _update_memory(
        self, memory: Array, secant: Secant, accepted: Array, restart_curvature: Array, current: Point, trial: Point
    ) -> Array:
        sigma, threshold, previous_short_sigma, oldest_short_sigma = memory
        long_sigma = secant.curvature
        short_sigma = secant.lipschitz_estimate * (secant.lipschitz_estimate / secant.curvature)
        uses_short_step = long_sigma < threshold * short_sigma
        max_short_sigma = jnp.maximum(short_sigma, jnp.maximum(previous_short_sigma, oldest_short_sigma))
        new_sigma = jnp.where(uses_short_step, max_short_sigma, long_sigma)
        new_threshold = threshold * jnp.where(uses_short_step, _THRESHOLD_DECAY, _THRESHOLD_GROWTH)
        updated = jnp.stack([new_sigma, new_threshold, short_sigma, previous_short_sigma])

        fallback_sigma = reduce_curvature_if_nonconvex(sigma, secant, accepted)
        fallback = jnp.stack([fallback_sigma, threshold, previous_short_sigma, oldest_short_sigma])
        memory = jnp.where(accepted & (secant.curvature > 0), updated, fallback)
        restarted = jnp.stack([restart_curvature, _INITIAL_THRESHOLD, 0, 0]).astype(memory.dtype)
        return jnp.where(restart_curvature > 0, restarted, memory)

    def _build_model(self, memory: Array, damping: Array) -> QuadraticModel:
        sigma = memory[0]
        return QuadraticModel(step_size=1 / (sigma + damping))
