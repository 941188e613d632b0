"""Nonconvex sets: spheres, sparse vectors, low-rank matrices and the Stiefel manifold.

The nearest point need not be unique. Ties are broken deterministically.
"""

import jax.numpy as jnp
from jax import Array, lax
from numpy.typing import ArrayLike

from jaxgd._linalg import newton_schulz, spectral
from jaxgd._utils import tree, validation
from jaxgd._utils.tree import Tree
from jaxgd.sets._balls import L1Ball, L2Ball, Simplex, make_argmax_one_hot
from jaxgd.sets._base import Set
from jaxgd.sets._box import compute_phase
from jaxgd.sets._matrix import MatrixSet, NewtonSchulzSet, SpectralBall
from jaxgd.sets._radius import SetWithCenter, SetWithRadius
from jaxgd.sets._threshold import threshold_to_sum


class NonConvexSet(Set):
    """A set that `convex=True` rejects."""

    convex = False


class L1Sphere(NonConvexSet, SetWithRadius):
    """Σ|xᵢ| = radius, which is not convex. The projection keeps the signs, and projects |x| onto a simplex.

    Args:
        radius: A scalar.

    Raises:
        ValueError: If `radius` is negative or NaN, or x has no entries.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import sets
        >>> print(np.array(sets.L1Sphere(3)([1.5, -0.5])).round(3))
        [ 2. -1.]
    """

    requires_entries = True

    def project(self, x: Tree) -> Tree:
        magnitudes, _ = threshold_to_sum(tree.map(abs, x), self.radius)
        return tree.map(lambda x, magnitude: jnp.where(x == 0, 1, compute_phase(x)) * magnitude, x, magnitudes)

    def lowest(self, direction: Tree) -> Tree:
        return self.project(L1Ball(self.radius).lowest(direction))


class L2Sphere(NonConvexSet, SetWithCenter):
    """‖x − center‖ = radius, which is not convex. The centre is projected along the first coordinate axis.

    Args:
        radius: A scalar.
        center: A scalar, or shaped like x. By default the origin.

    Raises:
        ValueError: If `radius` is negative or NaN, `center` is not finite, or x has no entries.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import sets
        >>> print(np.array(sets.L2Sphere(10)([3, 4])).round(3))
        [6. 8.]
    """

    requires_entries = True

    def project(self, x: Tree) -> Tree:
        displacement = self.subtract_center(x)
        zeros = tree.map(lambda leaf: jnp.zeros(leaf.shape, tree.get_working_dtype(x)), x)
        first_basis_vector = make_argmax_one_hot(zeros)
        direction = tree.where(tree.norm(displacement) == 0, first_basis_vector, tree.normalize(displacement))
        return self.add_center(tree.scale(direction, self.radius))

    def lowest(self, direction: Tree) -> Tree:
        return self.project(L2Ball(self.radius, self.center).lowest(direction))


def _keep_top_k(x: Tree, scores: Tree, k: int, fill_value: float) -> Tree:
    """Replaces the entries of `x` by `fill_value`, except for those with the `k` highest scores and any NaN."""
    flat = tree.ravel(x)
    is_selected = jnp.zeros(flat.size, bool)
    _, indices = lax.top_k(tree.ravel(scores), min(k, flat.size))
    is_selected = is_selected.at[indices].set(True)
    return tree.unravel(jnp.where(is_selected | jnp.isnan(flat), flat, fill_value), x)


class Sparse(NonConvexSet):
    """‖x‖₀ ≤ k, which is not convex. The projection is hard thresholding: it keeps the k largest magnitudes.

    Args:
        k: The maximum number of nonzero entries.

    Raises:
        TypeError: If `k` is traced, or not an integer.
        ValueError: If `k` is negative.

    Examples:
        >>> from jaxgd import sets
        >>> print(sets.Sparse(2)([1, -3, 2]))
        [ 0. -3.  2.]
    """

    static = ("k",)

    def __init__(self, k: int) -> None:
        self.k = validation.check_count(k, "k", 0)

    def project(self, x: Tree) -> Tree:
        return _keep_top_k(x, tree.map(abs, x), self.k, 0.0)


class SparseSimplex(NonConvexSet, Simplex):
    """The points of the simplex with ‖x‖₀ ≤ k, a nonconvex set. The k largest entries are projected onto the simplex.

    Args:
        k: The maximum number of nonzero entries.
        total: The sum of the entries.

    Raises:
        TypeError: If `k` is traced, or not an integer.
        ValueError: If `k` is below 1, or `total` is negative or not finite.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import sets
        >>> print(np.array(sets.SparseSimplex(2)([1, 0.5, 0.375])).round(3))
        [0.75 0.25 0.  ]

    References:
        Kyrillidis, Becker, Cevher and Koch, "Sparse projections onto the simplex", ICML, 2013.
    """

    static = ("k",)

    def __init__(self, k: int, total: ArrayLike = 1.0) -> None:
        self.k = validation.check_count(k, "k")
        super().__init__(total)

    def project(self, x: Tree) -> Tree:
        return super().project(_keep_top_k(x, x, self.k, -jnp.inf))


class LowRank(NonConvexSet, MatrixSet):
    """Matrices of rank at most k, which is not a convex set. The projection is the truncated SVD.

    Args:
        k: The maximum rank.

    Raises:
        TypeError: If `k` is traced, or not an integer.
        ValueError: If `k` is negative; or when projecting, if an array has fewer than two axes.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import sets
        >>> print(np.array(sets.LowRank(1)([[3, 1], [1, 3]])).round(3))
        [[2. 2.]
         [2. 2.]]
    """

    static = ("k",)

    def __init__(self, k: int) -> None:
        self.k = validation.check_count(k, "k", 0)

    def project_matrix(self, x: Array) -> Array:
        def truncate_values(values: Array, _: Array) -> tuple[Array, Array]:
            is_kept = jnp.arange(len(values)) < self.k
            return jnp.where(is_kept, values, 0), is_kept

        return spectral.map_spectrum(truncate_values, x)


class Orthonormal(NonConvexSet, NewtonSchulzSet):
    """Matrices with orthonormal columns, or if they are wide, orthonormal rows: the Stiefel manifold.

    It is not convex. The projection of UΣVᵀ is its polar factor UVᵀ.

    Raises:
        ValueError: When projecting, if an array has fewer than two axes.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import sets
        >>> print(np.array(sets.Orthonormal()([[3, 4]])).round(3))
        [[0.6 0.8]]

    References:
        Higham and Schreiber, "Fast polar decomposition of an arbitrary matrix", SIAM Journal on Scientific and
        Statistical Computing, 1990, for the polar factor by matrix products.
    """

    def project_by_newton_schulz(self, x: Array) -> Array:
        return newton_schulz.compute_polar_factor(x)

    def project_by_svd(self, x: Array) -> Array:
        return spectral.map_spectrum(lambda values, _: (jnp.ones_like(values), jnp.zeros(values.shape, bool)), x)

    def lowest(self, direction: Tree) -> Tree:
        return SpectralBall(1.0).lowest(direction)

    def compute_matrix_diameter(self, x: Array) -> Array:
        return jnp.asarray(2 * min(x.shape) ** 0.5, tree.get_working_dtype(x))
