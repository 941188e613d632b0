"""The continuous quadratic knapsack problem: projection onto a box with one linear constraint.

    minimise Σ (yᵢ − xᵢ)² / stepsᵢ  subject to  lower ≤ y ≤ upper,  min_level ≤ a·y ≤ max_level

The solution is y = clip(x − θ·d, lower, upper) with d = steps∘a, for one multiplier θ. The level a·y is piecewise
linear and decreasing in θ, which `find_root` solves for.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd._backend import control_flow
from jaxgd._jaxpr.custom_derivatives import differentiate_via_surrogate
from jaxgd._utils import compensated, tree
from jaxgd._utils.tree import Tree
from jaxgd.sets._root import find_root

_MAX_UNSTACKED_LENGTH = 32  # beyond this, unstacking the entries costs more to compile and run than it saves
_BISECTION_COUNT = 22  # about the resolution of float32, after which few batches need a second Newton step
_POWER_LAW_LENGTH = 256  # a capped simplex with more entries uses the power-law step
_POWER_LAW_LEVEL_RATIO = 1.5  # that step is used while the level exceeds the target by this factor
_ENTRIES_PER_UNIT_SLOPE = 16  # the level's steepest slope is estimated as the number of entries divided by this
_VERTEX_ULPS = 4  # y is a vertex if its total slack to the bounds is below this many eps times Σ|aᵢyᵢ|


class _KnapsackProblem(NamedTuple):
    x: Tree
    x_error: Tree | None
    lower: Tree
    upper: Tree
    normal: Tree  # a
    scaled_normal: Tree | None  # steps∘a, rescaled so that max aᵢdᵢ = 1. None without `steps`
    min_level: Array
    max_level: Array

    @property
    def direction(self) -> Tree:
        """Returns d."""
        return self.normal if self.scaled_normal is None else self.scaled_normal


class _KnapsackSolution(NamedTuple):
    z: Tree  # x − θ·d
    y: Tree
    theta: Array


def project_knapsack(
    x: Tree,
    lower: Tree,
    upper: Tree,
    normal: Tree | None,
    min_level: Array | float,
    max_level: Array | float,
    steps: Tree = None,
    x_error: Tree = None,
) -> Tree:
    """Returns the nearest y with lower ≤ y ≤ upper and min_level ≤ normal·y ≤ max_level, or NaN if there is none.

    The largest entry of `normal` should be near 1. None means a normal of ones with non-negative bounds: a capped
    simplex, which has a faster search. `x_error` is the rounding error of x, which matters if x is far from the set.
    """
    is_capped_simplex = normal is None and steps is None
    if normal is None:
        normal = make_uniform_bound(x, 1)
    scaled_normal = None
    if steps is not None:
        scaled_normal = tree.map(jnp.multiply, steps, normal)
        max_slope = lax.stop_gradient(tree.find_max(tree.map(jnp.multiply, scaled_normal, normal)))
        scaled_normal = tree.map(lambda d: d / jnp.where(max_slope > 0, max_slope, 1), scaled_normal)
    dtype = tree.get_working_dtype(x)
    problem = _KnapsackProblem(
        x=x,
        x_error=None if x_error is None else lax.stop_gradient(x_error),
        lower=lower,
        upper=upper,
        normal=normal,
        scaled_normal=scaled_normal,
        min_level=jnp.asarray(min_level, dtype),
        max_level=jnp.asarray(max_level, dtype),
    )
    solve = functools.partial(_solve_knapsack, is_capped_simplex=is_capped_simplex)
    solve_batch = functools.partial(control_flow.call_with_batch_size, solve)
    return differentiate_via_surrogate(_project_on_face, solve_batch, problem)


def make_uniform_bound(x: Tree, value: float) -> Tree:
    """Returns a bound for `project_knapsack` that is the scalar `value` for each leaf of `x`."""
    return tree.map(lambda leaf: jnp.asarray(value, leaf.dtype), x)


def _solve_knapsack(
    batch_size: int, problem: _KnapsackProblem, *, is_capped_simplex: bool
) -> tuple[Tree, _KnapsackSolution]:
    """Finds θ, and returns y with the data that its derivative needs."""
    x = problem.x
    length = tree.size(x)
    is_batched = batch_size > 1
    optional_error = () if problem.x_error is None else (problem.x_error,)
    # Products with ones are exact, and `steps` are known only to their rounding error, so neither is compensated.
    needs_compensation = not is_capped_simplex and problem.scaled_normal is None
    uses_power_law = is_capped_simplex and length > _POWER_LAW_LENGTH
    max_entry = tree.find_max(x) if uses_power_law else jnp.inf

    def shift_leaf(base: Array, offset: Array, d: Array | int, x: Array, x_error: Array | None = None) -> Array:
        """Returns x − θ·d for θ = base + offset."""
        if not needs_compensation:
            return (x - base * d) - offset * d
        theta, theta_error = compensated.two_sum(base, offset)
        z = compensated.subtract_product(x, theta, d) - theta_error * d
        return z if x_error is None else z + x_error

    def evaluate_residual(base: Array, offset: Array) -> tuple[Array, Array, Array]:
        def compute_terms(
            x: Array, lower: Array, upper: Array, a: Array, d: Array, *x_error: Array
        ) -> tuple[Array, ...]:
            if is_capped_simplex:
                a = d = 1
            z = shift_leaf(base, offset, d, x, *x_error)
            y = jnp.where(z < lower, lower, jnp.where(z > upper, upper, z))
            terms = a * y, jnp.where(y == z, a * d, 0).astype(z.dtype)
            return terms if is_capped_simplex else (*terms, abs(a * y))

        operands = x, problem.lower, problem.upper, problem.normal, problem.direction, *optional_error
        level, slope, *absolute_sum = tree.sum_terms_fused(compute_terms, *operands, batched=is_batched)
        theta = base + offset
        target = jnp.where(
            theta == 0,
            jnp.clip(level, problem.min_level, problem.max_level),
            jnp.where(theta > 0, problem.max_level, problem.min_level),
        )
        if uses_power_law:
            slope = _compute_power_law_slope(level, slope, target, (max_entry - base) - offset)
        term_magnitude = level if is_capped_simplex else absolute_sum[0]
        return level - target, slope, term_magnitude

    if uses_power_law:
        start = jnp.where(max_entry > 0, 0, max_entry - problem.max_level)
    elif is_capped_simplex and is_batched and length <= _MAX_UNSTACKED_LENGTH:
        start = _bisect_capped_simplex(x, problem.lower, problem.upper, problem.max_level)
    else:
        start = jnp.zeros_like(problem.max_level)
    max_slope = max(1, length / _ENTRIES_PER_UNIT_SLOPE)
    root = find_root(evaluate_residual, start, max_slope, high=max_entry, batched=is_batched)
    z = tree.map(functools.partial(shift_leaf, root.base, root.offset), problem.direction, x, *optional_error)

    def apply_final_step(z: Array, lower: Array, upper: Array, d: Array) -> Array:
        is_free = (lower <= z) & (z <= upper)
        return jnp.clip(jnp.where(is_free, z - root.newton_step * d, z), lower, upper)

    y = tree.map(apply_final_step, z, problem.lower, problem.upper, problem.direction)
    y = tree.fill_nan_unless(root.converged, y)
    return y, _KnapsackSolution(z=z, y=y, theta=root.base + root.offset)


def _compute_power_law_slope(level: Array, slope: Array, target: Array, depth: Array) -> Array:
    """Returns the slope with which a Newton step solves the model level ∝ depthᵖ, where depth = max(x) − θ.

    A sum over the upper tail of the entries is far from linear in θ, and close to such a power.
    """
    step = depth * (1 - (target / level) ** (level / (slope * depth)))
    is_applicable = (level > _POWER_LAW_LEVEL_RATIO * target) & (step > 0) & (step < depth)
    return jnp.where(is_applicable, (level - target) / step, slope)


def _bisect_capped_simplex(x: Tree, lower: Tree, upper: Tree, total: Array) -> Array:
    """Returns an initial θ for a short capped simplex under `vmap`, by a fixed number of bisections.

    A batch takes as many steps as its slowest element, and Newton's method gains little on a level with so few linear
    pieces. With the entries unstacked, each bisection is one vectorised kernel.
    """

    def unstack_entries(values: Tree) -> tuple[Array, ...]:
        return jnp.unstack(tree.ravel(tree.broadcast_parameter(values, x, "bound")))

    entries = unstack_entries(x)
    bounds = list(zip(unstack_entries(lower), unstack_entries(upper), strict=True))
    max_entry = functools.reduce(jnp.maximum, entries)
    width = max_entry + total
    width -= functools.reduce(jnp.minimum, [jnp.where(entry > -jnp.inf, entry, max_entry) for entry in entries])

    def bisect(theta: Array, fraction: Array) -> tuple[Array, None]:
        level = sum(jnp.clip(entry - theta, low, high) for entry, (low, high) in zip(entries, bounds, strict=True))
        return theta + jnp.where(level > total, fraction, -fraction) * width, None

    fractions = 0.5 ** np.arange(2, _BISECTION_COUNT + 2, dtype=max_entry.dtype)
    theta, _ = control_flow.scan(bisect, max_entry - width / 2, fractions, _BISECTION_COUNT)
    return jnp.nan_to_num(theta, posinf=0, neginf=0)


def _project_on_face(solution: _KnapsackSolution, problem: _KnapsackProblem) -> Tree:
    """Evaluates the closed form of the projection for the active set of `solution`, which supplies the derivative."""
    normal = problem.normal
    bounds = problem.lower, problem.upper
    row_is_active = (solution.theta != 0) | (problem.min_level == problem.max_level)

    def compute_slack(a: Array, y: Array, lower: Array, upper: Array) -> Array:
        return jnp.where(a == 0, 0, abs(a) * jnp.minimum(y - lower, upper - y))

    # At a vertex, a whole interval of θ is optimal. The search may stop at its end, where tied entries appear free.
    # The test does not apply with `steps`: an entry below the sum's rounding error may be large on its own scale.
    absolute_sum = tree.sum_terms(lambda a, y: abs(a * y), normal, solution.y)
    error_bound = _VERTEX_ULPS * tree.get_eps(solution.y) * absolute_sum
    has_no_slack = tree.sum_terms(compute_slack, normal, solution.y, *bounds) <= error_bound
    is_vertex = row_is_active & has_no_slack & (problem.scaled_normal is None)

    def is_at_bound(a: Array, z: Array, lower: Array, upper: Array) -> Array:
        return (z < lower) | (z > upper) | (lower == upper) | (is_vertex & (a != 0))

    def move_to_bound(is_fixed: Array, x: Array, z: Array, lower: Array, upper: Array) -> Array:
        nearest_bound = jnp.where(upper - z < z - lower, upper, lower)
        return jnp.where(is_fixed, nearest_bound, x)

    fixed_mask = tree.map(is_at_bound, normal, solution.z, *bounds)
    y = tree.map(move_to_bound, fixed_mask, problem.x, solution.z, *bounds)
    free_direction = tree.map(lambda is_fixed, d: jnp.where(is_fixed, 0, d), fixed_mask, problem.direction)
    level = tree.dot(normal, y)
    target = jnp.where(row_is_active, jnp.where(solution.theta > 0, problem.max_level, problem.min_level), 0)
    residual = level - target
    slope = tree.dot(normal, free_direction)
    return tree.add(y, free_direction, -jnp.where(row_is_active, residual, 0) / jnp.where(slope > 0, slope, 1))
