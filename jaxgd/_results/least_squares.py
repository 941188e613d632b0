"""The result of `least_squares`."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from jaxgd._results.result import Result, register_result_class
from jaxgd._utils.tree import Tree

MAX_COVARIANCE_SIZE = 4096


@dataclasses.dataclass(frozen=True, repr=False)
class LeastSquaresResult(Result):
    """A `Result` with the residuals and the covariance of a fit.

    Attributes:
        residuals: The residuals at `x`, with the structure that the function returns.
        covariance_function: What `covariance` calls. It holds arrays, and is a pytree.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxgd
        >>> result = jaxgd.least_squares(lambda mean: mean - jnp.array([1.0, 3.0]), 0.0)
        >>> print(f"{result.x:.2f} ± {result.covariance()[0, 0] ** 0.5:.2f}", result.residuals.round(2))
        2.00 ± 1.00 [ 1. -1.]
    """

    residuals: Tree = None
    covariance_function: Callable[[], Array] | None = None

    def covariance(self) -> Array:
        """Returns s²(JᵀJ)⁻¹ over the flattened `x`, where s² = Σr² / (residual count − free dimensions).

        The inverse is taken on the active face, so a direction that a constraint or a penalty fixes has no variance.
        The row and column of a parameter that the residuals do not identify are infinite. The loss does not weight J
        or r. For a batch of results, the batch axes come first. Differentiation treats the covariance as a constant.

        Raises:
            ValueError: If `x` has more than 4,096 entries, or the projection has no derivative.
        """
        if self.covariance_function is None:
            raise ValueError(
                f"covariance() requires at most {MAX_COVARIANCE_SIZE} parameters, and a constraint whose projection "
                "JAX can differentiate."
            )

        def call(function: Callable[[], Array]) -> Array:
            return function()

        for _ in range(np.ndim(self.value)):
            call = jax.vmap(call)
        return call(self.covariance_function)


register_result_class(LeastSquaresResult)
