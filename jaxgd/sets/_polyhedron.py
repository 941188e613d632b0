"""Polyhedra lower ≤ A x ≤ upper with a dense A, alone or intersected with a simple set.

The projection is found by Newton's method on the dual (`_dual_problem`). Gaps are certified over an enclosing box,
which bound propagation derives from the rows.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxgd._prox.operator import ParameterCheck, compute_reference_step
from jaxgd._utils import compensated, tree, validation
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree
from jaxgd.sets._base import Set, WholeSpace
from jaxgd.sets._box import INTERVAL_REQUIREMENT, Box, is_nonempty_interval
from jaxgd.sets._dual_continuation import solve_projection_problem
from jaxgd.sets._dual_step import DualHessian
from jaxgd.sets._knapsack import project_knapsack
from jaxgd.sets._linear import LinearRows, MatrixLike, broadcast_to_rows, compute_row_norms, flatten_point

_MAX_COEFFICIENT_RATIO = 64  # beyond this, a row's small coefficients can be lost in the rounding of its large ones
_PROPAGATION_PASSES = 4
_PROPAGATION_ULPS = 8  # the rounding margin of an implied bound, in multiples of eps times the row's terms


class _DenseProjectionProblem(Node):
    """The `ProjectionProblem` for dense rows and any simple set, on the flattened x."""

    static = ("x_structure", "x_leaves")

    def __init__(self, rows: LinearRows, simple_set: Set, x: Tree) -> None:
        # The power of two nearest to each row's norm. Dividing by it is exact.
        norms = tree.floor_to_power_of_two(compute_row_norms(rows.matrix) * 2**0.5)
        self.matrix = rows.matrix / norms[:, None]
        self.lower = rows.lower / norms
        self.upper = rows.upper / norms
        self.simple_set = simple_set.convert_closures(x)
        self.x_structure = jax.tree.structure(x)
        self.x_leaves = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in tree.leaves(x))

    def project(self, z: Array) -> Array:
        return tree.ravel(self.simple_set.apply_prox(tree.unravel(z, self.x_structure.unflatten(self.x_leaves))))

    def multiply(self, y: Array) -> Array:
        return self.matrix @ y

    def multiply_transposed(self, multipliers: Array) -> Array:
        return multipliers @ self.matrix

    def shift_point(self, x: Array, high: Array, low: Array) -> Array:
        matrix_halves = jnp.stack(compensated.split_high_low(self.matrix))[:, None]
        multiplier_halves = jnp.stack(compensated.split_high_low(high))[:, :, None]
        exact_products = matrix_halves * multiplier_halves
        terms = jnp.concatenate([x[None], -exact_products.reshape(-1, x.size), -(low @ self.matrix)[None]])
        return compensated.sum_leading_axis(terms)

    def get_dependency_mask(self, z: Array, y: Array) -> Array:
        return z == y if self.simple_set.is_entrywise else y != 0

    def compute_row_scales(self, y: Array) -> Array:
        y_norm = tree.norm(y)
        magnitudes = abs(self.matrix)
        if not self.simple_set.is_entrywise:  # its projection spreads the rounding error over all entries
            return jnp.full_like(self.lower, y_norm)
        min_coefficients = jnp.min(magnitudes, 1, initial=1, where=magnitudes > 0)
        scales = jnp.maximum(magnitudes @ abs(y), _MAX_COEFFICIENT_RATIO * min_coefficients * y_norm)
        return jnp.minimum(scales, y_norm)

    def compute_hessian(self, z: Array, y: Array, row_indices: Array | None) -> DualHessian:
        matrix = self.matrix if row_indices is None else self.matrix[row_indices]
        matrix_times_jacobian = jax.vmap(lambda row: jax.jvp(self.project, (z,), (row,))[1])(matrix)
        return DualHessian(
            matrix=matrix_times_jacobian @ matrix.T,
            variable_count=z.size,
            factor=matrix_times_jacobian if self.simple_set.is_entrywise else None,  # then J = J Jᵀ
        )


def project_on_rows(rows: LinearRows, simple_set: Set, x: Tree) -> Tree:
    """Returns the nearest point of `simple_set` that satisfies `rows`."""
    if not len(rows.matrix):
        return simple_set.apply_prox(x)
    y = solve_projection_problem(_DenseProjectionProblem(rows, simple_set, x), tree.ravel(x))
    return tree.unravel(tree.fill_nan_unless(jnp.all(is_nonempty_interval(rows.lower, rows.upper)), y), x)


def project_on_rows_in_metric(rows: LinearRows, box: Box, x: Tree, steps: Tree) -> Tree:
    """Returns the point of `box` that satisfies `rows` and minimises Σ (yᵢ − xᵢ)² / stepsᵢ."""
    flat = tree.ravel(x)
    steps = tree.ravel(steps)
    lower, upper = map(tree.ravel, box.broadcast_bounds(x))
    if len(rows.matrix) == 1:
        normal, min_level, max_level = (field[0] / compute_row_norms(rows.matrix)[0] for field in rows)
        y = project_knapsack(flat, lower, upper, normal, min_level, max_level, steps)
        return box.apply_prox(tree.unravel(y, x))

    # In the variables u = y / scaling, the metric is Euclidean.
    scaling = jnp.sqrt(steps / compute_reference_step(steps))

    def scale_bound(bound: Array) -> Array:
        # The inner `where` keeps an infinite bound out of the derivative with respect to `scaling`.
        return jnp.where(jnp.isinf(bound), bound, jnp.where(jnp.isinf(bound), 0, bound) / scaling)

    u_lower = scale_bound(lower)
    u_upper = scale_bound(upper)
    u = project_on_rows(rows._replace(matrix=rows.matrix * scaling), Box(u_lower, u_upper), flat / scaling)
    y = jnp.where(u == u_lower, lower, jnp.where(u == u_upper, upper, u * scaling))
    return box.apply_prox(tree.unravel(y, x))


def propagate_bounds(rows: LinearRows, box: Box, x: Tree) -> Box:
    """Returns `box`, tightened by the bounds that each row implies on each variable."""
    matrix = jnp.concatenate([rows.matrix, -rows.matrix])
    limits = jnp.concatenate([rows.upper, -rows.lower])[:, None]

    def tighten_bounds(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        lower, upper = bounds
        min_terms = jnp.where(matrix == 0, 0, matrix * jnp.where(matrix > 0, lower, upper))
        is_unbounded = jnp.isinf(min_terms)
        min_terms = jnp.where(is_unbounded, 0, min_terms)
        margin = _PROPAGATION_ULPS * tree.get_eps(x) * (abs(min_terms).sum(1, keepdims=True) + abs(limits))
        implied = (limits + margin - (min_terms.sum(1, keepdims=True) - min_terms)) / matrix
        other_terms_are_bounded = is_unbounded.sum(1, keepdims=True) == is_unbounded
        lower = jnp.maximum(lower, jnp.max(implied, 0, initial=-jnp.inf, where=other_terms_are_bounded & (matrix < 0)))
        upper = jnp.minimum(upper, jnp.min(implied, 0, initial=jnp.inf, where=other_terms_are_bounded & (matrix > 0)))
        return lower, upper

    initial = tuple(tree.ravel(bound) for bound in box.broadcast_bounds(x))
    lower, upper = jax.lax.fori_loop(0, _PROPAGATION_PASSES, tighten_bounds, initial)
    return Box(tree.unravel(lower, x), tree.unravel(upper, x))


class BoundedBySuperset(Set):
    """A set with no closed-form linear minimiser, which certifies gaps through simpler sets that contain it."""

    has_exact_linear_minimizer = False
    projection_can_fail = True

    def _compute_supersets(self, x: Tree) -> list[Set]:
        raise NotImplementedError

    def compute_linear_lower_bound(self, gradient: Tree, x: Tree) -> Array:
        bounds = [superset.compute_linear_lower_bound(gradient, x) for superset in self._compute_supersets(x)]
        return jnp.nanmax(jnp.stack(bounds))

    def compute_diameter(self, x: Tree) -> Array:
        return jnp.nanmin(jnp.stack([superset.compute_diameter(x) for superset in self._compute_supersets(x)]))


class Polyhedron(BoundedBySuperset):
    """lower ≤ A x ≤ upper. The projection is a quadratic program, solved by Newton's method on the multipliers.

    Args:
        A: A matrix with a column for each entry of x. It is stored dense.
        lower: A scalar, one limit for each row, or None. A limit may be infinite.
        upper: Likewise. Equal limits define an equality.

    Raises:
        ValueError: If `A` is not finite, a limit is NaN, `lower` exceeds `upper`, or the shapes disagree. When
            projecting, if the set is empty, or the dtype's precision cannot resolve the nearest point.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import sets
        >>> print(np.array(sets.Polyhedron([[1, 1], [1, -1]], upper=[3, 1])([5, 1])).round(3))
        [2. 1.]

    References:
        Parikh and Boyd, "Proximal algorithms", Foundations and Trends in Optimization, 2014, §6.2.1, for the dual.
    """

    supports_complex = False
    is_bounded = True

    def __init__(self, A: MatrixLike, lower: ArrayLike | None = None, upper: ArrayLike | None = None) -> None:
        self.A = validation.check_array(A, "A", 2)
        with jax.ensure_compile_time_eval():
            self.lower = broadcast_to_rows(-np.inf if lower is None else lower, self.A, "lower")
            self.upper = broadcast_to_rows(np.inf if upper is None else upper, self.A, "upper")
        self._validate_parameters()

    def _conditions(self) -> list[ParameterCheck]:
        interval_check = is_nonempty_interval(self.lower, self.upper), INTERVAL_REQUIREMENT
        return [(abs(self.A) < np.inf, "A must be finite"), interval_check]

    def as_linear_rows(self, x: Tree) -> LinearRows:
        flatten_point(x, self.A.shape[1], "A")  # checks the size of x
        return LinearRows(matrix=self.A, lower=self.lower, upper=self.upper)

    def project(self, x: Tree) -> Tree:
        return project_on_rows(self.as_linear_rows(x), WholeSpace(), x)

    def _compute_diagonal_prox(self, x: Tree, steps: Tree) -> Tree:
        return project_on_rows_in_metric(self.as_linear_rows(x), Box(), x, steps)

    def get_max_scaling_ratio(self, x: Tree) -> Tree:
        return self.as_linear_rows(x).get_max_scaling_ratio(x)

    def _compute_supersets(self, x: Tree) -> list[Set]:
        return [propagate_bounds(self.as_linear_rows(x), Box(), x)]
