"""The objective of `least_squares`: a loss of the user's residuals, which it keeps as one real vector."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxgd._jaxpr import jacobian
from jaxgd._jaxpr.jacobian import DerivativeModes, JacobianOperator
from jaxgd._problem.losses import Loss
from jaxgd._problem.objective import Objective
from jaxgd._utils import tree
from jaxgd._utils.layout import Layout
from jaxgd._utils.tree import Tree

# A Jacobian with at most this many columns takes no more memory than a few vectors of residuals, and fewer products
# than conjugate gradients would.
_MAX_ALWAYS_DENSE_SIZE = 32
_MAX_DENSE_FLOPS = 2**31  # of its QR factorisation: about 0.1 s on a CPU


class LinearizedResiduals(NamedTuple):
    residuals: Array
    operator: JacobianOperator


class ResidualObjective(Objective):
    """`residual_layout` maps the flat residuals to the user's pytree."""

    static = ("residual_layout",)

    def __init__(
        self, residuals: Callable[..., Any], x0: Tree, args: tuple[Any, ...], has_aux: bool, loss: Loss
    ) -> None:
        if not callable(residuals):
            raise TypeError(f"residuals must be a function of x, not {type(residuals).__name__}.")
        super().__init__(residuals, x0, args, has_aux)
        self.loss = loss

    def _convert_output(self, value: Any, dtype: np.dtype) -> Array:
        residuals = tree.cast_floats(tree.convert_to_floats(value, "The output of residuals"), dtype)
        if not tree.size(residuals):
            raise ValueError("residuals returned no entries. It must return an array or a pytree of arrays.")
        self.residual_layout = Layout.from_tree(residuals)
        return self.residual_layout.flatten(residuals)

    @property
    def variable_count(self) -> int:
        return self.function.abstract_first_argument.size

    @property
    def residual_count(self) -> int:
        return self.residual_layout.size

    @property
    def modes(self) -> DerivativeModes:
        if self.is_known_smooth and self.has_forward_mode:  # each of its primitives has both modes
            return DerivativeModes(has_forward_mode=True, has_jvp=True, has_vjp=True)
        function = jax.tree_util.Partial(_evaluate_residuals, self)
        return jacobian.detect_modes(function, self.function.abstract_first_argument, self.has_forward_mode)

    @property
    def uses_dense_jacobian(self) -> bool:
        """Whether the Jacobian is small, or one of the two products that conjugate gradients need is missing."""
        size = self.variable_count
        if size <= _MAX_ALWAYS_DENSE_SIZE or max(self.residual_count, size) * size**2 <= _MAX_DENSE_FLOPS:
            return True
        return not (self.modes.has_jvp and self.modes.has_vjp)

    def compute_residuals(self, x: Array) -> Array:
        """Returns the flat residuals. They have a reverse mode even if the user's function has none."""
        return self._ensure_reverse_mode(_evaluate_residuals)(self, x)

    def __call__(self, x: Array, *_: Tree) -> Array:
        return self._ensure_reverse_mode(_evaluate_loss)(self, x)

    def _ensure_reverse_mode(self, function: Callable[..., Array]) -> Callable[..., Array]:
        return function if self.modes.has_vjp else jacobian.add_reverse_mode(function)

    def linearize(self, x: Array) -> LinearizedResiduals:
        residuals, operator = jacobian.linearize(lambda x: _evaluate_residuals(self, x), x, self.has_forward_mode)
        return LinearizedResiduals(residuals=residuals, operator=operator)

    def compute_jacobian(self, linearized: LinearizedResiduals, x: Array) -> Array:
        """Returns the dense Jacobian: by columns, unless that is impossible or there are far fewer rows."""
        # A column stays finite where another parameter's derivative is not, and reverse mode costs about twice as much.
        is_wide = self.variable_count > max(2 * self.residual_count, _MAX_ALWAYS_DENSE_SIZE)
        if self.modes.has_jvp and not (is_wide and self.modes.has_vjp):
            return jacobian.apply_to_basis(linearized.operator.jvp, x, self.function.cost).T
        return jacobian.apply_to_basis(linearized.operator.vjp, linearized.residuals, self.function.cost)

    def compute_dense_derivatives(
        self, linearized: LinearizedResiduals, x: Array, reweighting: ArrayLike
    ) -> tuple[Array, Array]:
        """Returns the gradient g, and [J | r] with its rows weighted so that JᵀJ is the Hessian model and Jᵀr = g."""
        residuals = linearized.residuals
        slopes, curvatures = self.loss.compute_weights(residuals, reweighting)
        J = self.compute_jacobian(linearized, x)
        row_weights = jnp.sqrt(jnp.maximum(curvatures, jnp.finfo(x.dtype).tiny)).astype(x.dtype)
        augmented = jnp.vstack([J.T * row_weights, slopes * residuals / row_weights]).T
        return J.T @ (slopes * residuals), augmented

    def value_and_grad(self, x: Array) -> tuple[Array, Array]:
        """Rounds as Levenberg-Marquardt does, so that a stored run is recognised where the gradient cancels."""
        if not self.uses_dense_jacobian:
            return jax.value_and_grad(self)(x)
        linearized = self.linearize(x)
        gradient, _ = self.compute_dense_derivatives(linearized, x, 1)
        return self.loss(linearized.residuals), gradient


def _evaluate_residuals(objective: ResidualObjective, x: Array) -> Array:
    return objective.evaluate_with_aux(x)[0]


def _evaluate_loss(objective: ResidualObjective, x: Array) -> Array:
    return objective.loss(_evaluate_residuals(objective, x))
