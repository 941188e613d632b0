"""Convex sets of matrices.

Each is defined by a constraint on the singular values or eigenvalues, so the projection of U diag(σ) Vᴴ is
U diag(P(σ)) Vᴴ, where P projects onto that constraint.
"""

import math
import numbers
from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from jaxgd._jaxpr.custom_derivatives import differentiate_via_surrogate
from jaxgd._linalg import newton_schulz, spectral
from jaxgd._prox.operator import MatrixOperator, ParameterCheck, make_non_negative_check
from jaxgd._utils import tree, validation
from jaxgd._utils.tree import Tree
from jaxgd.sets._base import AffineImage, ParameterMap, Set, SlicedSet
from jaxgd.sets._radius import SetWithRadius
from jaxgd.sets._threshold import threshold_to_sum


class MatrixSet(MatrixOperator, Set):
    """A set of matrices. Each matrix of a stack, and each array of a pytree, is constrained separately."""

    def project_matrix(self, x: Array) -> Array:
        raise NotImplementedError

    def compute_matrix_diameter(self, x: Array) -> Array:
        return super().compute_diameter(x)

    def project(self, x: Tree) -> Tree:
        return self._per_matrix.map_parts(type(self).project_matrix, x)

    def compute_diameter(self, x: Tree) -> Array:
        return jnp.sqrt(self._per_matrix.sum_parts(lambda part, matrix: part.compute_matrix_diameter(matrix) ** 2, x))

    def as_matrix(self, axis: int = -1) -> Set:
        """Treats each array as one matrix, and not as a stack. This suits a convolution kernel.

        Args:
            axis: The axis that gives the columns. All others together give the rows. For a kernel's output channels,
                that is -1 in Flax and Haiku, and 0 in Equinox.

        Raises:
            TypeError: If `axis` is not an integer.
            ValueError: When projecting, if an array has fewer than two axes, or lacks this one.

        Examples:
            >>> import jax.numpy as jnp, jaxgd
            >>> kernel = jaxgd.sets.SpectralBall(1.0).as_matrix()(jnp.ones((3, 3, 4, 8)))
            >>> print(kernel.shape, f"{jnp.linalg.norm(kernel.reshape(36, 8), 2):.4f}")
            (3, 3, 4, 8) 1.0000
        """
        return MatricizedSet(self, axis)


class MatricizedSet(Set):
    """The set that `S.as_matrix(axis)` returns: `inner` constrains each array after it is reshaped to a matrix."""

    static = ("axis",)
    is_leafwise = True

    def __init__(self, inner: MatrixSet, axis: int) -> None:
        if not isinstance(axis, numbers.Integral):
            raise TypeError(f"axis must be one integer, the axis of the columns, not {axis!r}.")
        self.inner: Set = inner
        self.axis: int = int(axis)

    def map_parameters(self, map_per_slice: ParameterMap, map_per_entry: ParameterMap) -> Self:
        return self._replace(inner=self.inner.map_parameters(map_per_slice, map_per_entry))

    def _reshape_to_matrix(self, x: Array) -> Array:
        if x.ndim < 2:
            return x  # the inner set raises the error
        x = jnp.moveaxis(x, validation.resolve_axes((self.axis,), x.shape), (-1,))
        return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])

    def _restore_shape(self, matrix: Array, x: Array) -> Array:
        return jnp.moveaxis(matrix.reshape(jnp.moveaxis(x, self.axis, -1).shape), -1, self.axis)

    def _apply_to_matrices(self, function: Callable[[Tree], Tree], x: Tree) -> Tree:
        return tree.map(self._restore_shape, function(tree.map(self._reshape_to_matrix, x)), x)

    def project(self, x: Tree) -> Tree:
        return self._apply_to_matrices(self.inner.apply_prox, x)

    def lowest(self, direction: Tree) -> Tree:
        return self._apply_to_matrices(self.inner.lowest, direction)

    def compute_linear_lower_bound(self, gradient: Tree, x: Tree) -> Array:
        return self.inner.compute_linear_lower_bound(*tree.map(self._reshape_to_matrix, (gradient, x)))

    def compute_diameter(self, x: Tree) -> Array:
        return self.inner.compute_diameter(tree.map(self._reshape_to_matrix, x))


class NewtonSchulzSet(MatrixSet):
    """A set whose projection can also be computed by Newton-Schulz iteration, which uses only matrix products.

    On a GPU that is much faster than an SVD, and it is accurate to about 100 eps. `constrain` selects it with
    `enable_newton_schulz`.
    """

    static = ("_uses_newton_schulz",)
    _uses_newton_schulz = False

    def project_by_svd(self, x: Array) -> Array:
        raise NotImplementedError

    def project_by_newton_schulz(self, x: Array) -> Array:
        raise NotImplementedError

    def project_matrix(self, x: Array) -> Array:
        if not self._uses_newton_schulz:
            return self.project_by_svd(x)
        return differentiate_via_surrogate(
            lambda _, constraint, x: constraint.project_by_svd(x),
            lambda constraint, x: (constraint.project_by_newton_schulz(x), None),
            self,
            x,
        )


def enable_newton_schulz(constraint: Set) -> Set:
    """Returns the same set, with Newton-Schulz iteration in place of an SVD where that is possible.

    An intersection is left unchanged, because its iterative projection needs full precision.
    """
    if isinstance(constraint, NewtonSchulzSet):
        return constraint._replace(_uses_newton_schulz=True)
    if isinstance(constraint, SlicedSet | MatricizedSet | AffineImage):
        return constraint._replace(inner=enable_newton_schulz(constraint.inner))
    return constraint


class SpectralBall(NewtonSchulzSet, SetWithRadius):
    """The largest singular value is at most `radius`. The projection clips the singular values.

    Args:
        radius: A scalar, or one for each matrix of a stack.

    Raises:
        ValueError: If `radius` is negative or NaN; or when projecting, if an array has fewer than two axes.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import sets
        >>> print(np.array(sets.SpectralBall(2)([[5, 0], [0, 1]]).diagonal()).round(3))
        [2. 1.]

    References:
        Parikh and Boyd, "Proximal algorithms", Foundations and Trends in Optimization, 2014, §6.7.2.
    """

    def project_by_newton_schulz(self, x: Array) -> Array:
        return newton_schulz.clip_singular_values(x, self.radius)

    def project_by_svd(self, x: Array) -> Array:
        def clip_values(values: Array, radius: Array) -> tuple[Array, Array]:
            return jnp.where(values < radius, values, radius), values < radius

        return spectral.map_spectrum(clip_values, x, self.radius)

    def lowest(self, direction: Tree) -> Tree:
        def find_extreme_point(ball: SpectralBall, g: Array) -> Array:
            left, _, right = spectral.decompose_matrix(g, False)
            return -ball.radius * (left @ right)

        return self._per_matrix.map_parts(find_extreme_point, direction)

    def compute_matrix_diameter(self, x: Array) -> Array:
        return super().compute_matrix_diameter(x) * min(x.shape) ** 0.5


class NuclearBall(MatrixSet, SetWithRadius):
    """The singular values sum to at most `radius`. The projection soft-thresholds them.

    Args:
        radius: A scalar, or one for each matrix of a stack.

    Raises:
        ValueError: If `radius` is negative or NaN; or when projecting, if an array has fewer than two axes.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import sets
        >>> print(np.array(sets.NuclearBall(3)([[3, 0], [0, 2]]).diagonal()).round(3))
        [2. 1.]

    References:
        Parikh and Boyd, "Proximal algorithms", Foundations and Trends in Optimization, 2014, §6.7.2.
    """

    def project_matrix(self, x: Array) -> Array:
        def threshold_values(values: Array, radius: Array) -> tuple[Array, Array]:
            thresholded, is_inside = threshold_to_sum(values, radius, at_most=True)
            return thresholded, (thresholded > 0) | is_inside

        return spectral.map_spectrum(threshold_values, x, self.radius)

    def lowest(self, direction: Tree) -> Tree:
        def find_extreme_point(ball: NuclearBall, g: Array) -> Array:
            left, _, right = spectral.decompose_matrix(g, False)
            return -ball.radius * jnp.outer(left[:, 0], right[0])

        return self._per_matrix.map_parts(find_extreme_point, direction)


class PSDCone(MatrixSet):
    """Symmetric (or Hermitian) matrices with no negative eigenvalue.

    The projection takes the symmetric part, and sets its negative eigenvalues to 0.

    Raises:
        ValueError: When projecting, if an array is not a square matrix or a stack of them.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import sets
        >>> print(np.array(sets.PSDCone()([[0, 2], [2, 0]])).round(3))
        [[1. 1.]
         [1. 1.]]

    References:
        Parikh and Boyd, "Proximal algorithms", Foundations and Trends in Optimization, 2014, §6.3.3.
    """

    def project_matrix(self, x: Array) -> Array:
        def clip_values(values: Array, _: Array) -> tuple[Array, Array]:
            return jnp.where(values < 0, 0, values), values >= 0

        return spectral.map_spectrum(clip_values, x, hermitian=True)


class Spectrahedron(MatrixSet):
    """Positive semidefinite matrices with a given trace. The eigenvalues are projected onto a simplex.

    Args:
        trace: A scalar, or one for each matrix of a stack.

    Raises:
        ValueError: If `trace` is negative or not finite; or when projecting, if the matrices are not square.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import sets
        >>> print(np.array(sets.Spectrahedron()([[1, 0], [0, 0.5]]).diagonal()).round(3))
        [0.75 0.25]

    References:
        Parikh and Boyd, "Proximal algorithms", Foundations and Trends in Optimization, 2014, §6.7.4.
    """

    per_slice = ("trace",)

    def __init__(self, trace: ArrayLike = 1.0) -> None:
        self.trace = validation.check_parameter(trace, "trace")
        self._validate_parameters()

    def _conditions(self) -> list[ParameterCheck]:
        return [make_non_negative_check(self.trace, "trace")]

    def project_matrix(self, x: Array) -> Array:
        def threshold_values(values: Array, trace: Array) -> tuple[Array, Array]:
            thresholded, _ = threshold_to_sum(values, trace)
            return thresholded, thresholded > 0

        return spectral.map_spectrum(threshold_values, x, self.trace, hermitian=True)

    def lowest(self, direction: Tree) -> Tree:
        def find_extreme_point(spectrahedron: Spectrahedron, g: Array) -> Array:
            left, _, right = spectral.decompose_matrix(g, True)
            return spectrahedron.trace * jnp.outer(left[:, 0], right[0])

        return self._per_matrix.map_parts(find_extreme_point, direction)

    def compute_matrix_diameter(self, x: Array) -> Array:
        return jnp.asarray(2**0.5 * self.trace, tree.get_working_dtype(x))
