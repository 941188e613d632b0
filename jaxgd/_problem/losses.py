"""The losses of `least_squares`, with SciPy's names. A residual r adds C²·ρ(z)/2 to the objective, where z = (r/C)²."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._utils import validation
from jaxgd._utils.node import Node


class Loss(Node):
    """ρ(z) = z, and the base class of the robust losses. `scale` is C."""

    def __init__(self, scale: ArrayLike) -> None:
        self.scale = scale

    def __call__(self, residuals: Array) -> Array:
        return jnp.sum(residuals * residuals) / 2

    def compute_weights(self, residuals: Array, reweighting: ArrayLike) -> tuple[ArrayLike, ArrayLike]:
        """Returns the factor of each residual in the gradient, and of each row of the Jacobian in the Hessian.

        The first is ρ′. With `reweighting` = 0, the second is the curvature ρ′ + 2z·ρ″ or 0, whichever is larger, which
        converges fast near the solution. With 1 it is ρ′, as in iteratively reweighted least squares, whose model
        is an upper bound on the loss and so holds far from the solution.
        """
        return 1, 1


class RobustLoss(Loss):
    def _compute_rho(self, z: Array) -> Array:
        raise NotImplementedError

    def _compute_slope_and_curvature(self, z: Array) -> tuple[Array, Array]:
        """Returns ρ′ and ρ′ + 2z·ρ″."""
        raise NotImplementedError

    def __call__(self, residuals: Array) -> Array:
        scale = jnp.asarray(self.scale, residuals.dtype)
        return jnp.sum(self._compute_rho((residuals / scale) ** 2)) * scale * scale / 2

    def compute_weights(self, residuals: Array, reweighting: ArrayLike) -> tuple[Array, Array]:
        z = (residuals / jnp.asarray(self.scale, residuals.dtype)) ** 2
        slope, curvature = self._compute_slope_and_curvature(z)
        curvature = jnp.fmax(curvature, 0)
        return slope, curvature + reweighting * (slope - curvature)


class HuberLoss(RobustLoss):
    def _compute_rho(self, z: Array) -> Array:
        return jnp.where(z <= 1, z, 2 * jnp.sqrt(jnp.maximum(z, 1)) - 1)

    def _compute_slope_and_curvature(self, z: Array) -> tuple[Array, Array]:
        return jnp.maximum(z, 1) ** -0.5, (z <= 1).astype(z.dtype)


class SoftL1Loss(RobustLoss):
    def _compute_rho(self, z: Array) -> Array:
        return 2 * z / (jnp.sqrt(1 + z) + 1)  # 2(√(1 + z) − 1), without the cancellation

    def _compute_slope_and_curvature(self, z: Array) -> tuple[Array, Array]:
        slope = (1 + z) ** -0.5
        return slope, slope**3


class CauchyLoss(RobustLoss):
    def _compute_rho(self, z: Array) -> Array:
        return jnp.log1p(z)

    def _compute_slope_and_curvature(self, z: Array) -> tuple[Array, Array]:
        slope = 1 / (1 + z)
        return slope, (1 - z) * slope**2


class ArctanLoss(RobustLoss):
    def _compute_rho(self, z: Array) -> Array:
        return jnp.arctan(z)

    def _compute_slope_and_curvature(self, z: Array) -> tuple[Array, Array]:
        slope = 1 / (1 + z * z)
        return slope, (1 - 3 * z * z) * slope**2


_LOSSES = {"linear": Loss, "soft_l1": SoftL1Loss, "huber": HuberLoss, "cauchy": CauchyLoss, "arctan": ArctanLoss}


def make_loss(name: str, scale: ArrayLike) -> Loss:
    """Validates the user's `loss` and `loss_scale`."""
    if not isinstance(name, str) or name not in _LOSSES:
        raise ValueError(f"loss must be one of {', '.join(map(repr, _LOSSES))}, not {name!r}.")
    return _LOSSES[name](validation.check_positive(scale, "loss_scale"))
