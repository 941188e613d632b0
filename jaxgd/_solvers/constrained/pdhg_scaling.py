"""Diagonal preconditioning for PDHG: Ruiz equilibration of the constraint Jacobian J, and a bound on the Hessian.

The column scales C and row scales R satisfy ‖RJC‖ ≤ 1. For the primal weight ω, the step sizes are

    τ = 1/(ω/C² + curvature),    σ = R²/max(τ/C²)
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgd._linalg import randomized
from jaxgd._problem.problem import Problem
from jaxgd._utils import tree
from jaxgd.methods._preconditioner import restrict_scaling

_EXACT_PASSES = 10  # of equilibration, if the entries of J are available
_GEOMETRIC_PASSES = 16
_UNIT_NOISE_FACTOR = 4  # geometric means within this factor differ by chance, and not by their units
_STOCHASTIC_PASSES = 2  # if its row and column norms are estimated from probes
# The factors by which the probes' sampling noise can change a scale of J, and an entry of the Hessian's diagonal.
_JACOBIAN_NOISE_FACTOR = 2
_HESSIAN_NOISE_FACTOR = 4
_NORM_MARGIN = 1.005  # on Lanczos estimates of a norm, which are from below


class PDHGScaling(NamedTuple):
    columns: Array  # C, the scale of each variable
    rows: Array  # R, the scale of each multiplier
    curvature: Array  # a diagonal upper bound on the Hessian
    has_negative_curvature: Array


def _remove_noise(scales: Array, noise_factor: float) -> Array:
    """Moves each scale toward the geometric mean, by up to `noise_factor`."""
    mean = randomized.compute_geometric_mean(scales)
    return scales / jnp.clip(scales / mean, 1 / noise_factor, noise_factor)


def _update_scales(scales: Array, norms: Array) -> Array:
    """Applies one Ruiz update: divides `scales` by the square roots of the scaled norms, `scales` · `norms`."""
    return jnp.where(norms > 0, jnp.sqrt(scales / norms), scales)


def _balance_geometric_means(problem: Problem, x: Array) -> tuple[Array, Array]:
    """Returns column and row scales that bring the geometric mean of each column and row of an explicit J near 1."""
    constraints = problem.constraint_system

    def invert_means(means: Array) -> Array:
        return 1 / jnp.where(means > 0, means, randomized.compute_geometric_mean(means))

    def run_pass(_: int, scales: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, rows = scales
        row_means = constraints.compute_row_norms(x, columns, 0)
        rows = invert_means(constraints.pool_blocks(row_means, randomized.compute_geometric_mean))
        return invert_means(constraints.compute_column_norms(x, rows, 0)), rows

    initial = (jnp.ones_like(x), jnp.ones(constraints.size, x.dtype))
    columns, rows = lax.fori_loop(0, _GEOMETRIC_PASSES, run_pass, initial)
    return _remove_noise(columns, _UNIT_NOISE_FACTOR), _remove_noise(rows, _UNIT_NOISE_FACTOR)


def _equilibrate(problem: Problem, x: Array) -> tuple[Array, Array]:
    """Returns column and row scales under which the columns of J have similar norms, and its rows too."""
    constraints = problem.constraint_system

    def run_pass(norm_order: float, pass_index: ArrayLike, scales: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, rows = scales
        row_norms = constraints.pool_blocks(constraints.compute_row_norms(x, columns, norm_order, pass_index), jnp.mean)
        if not problem.geometry.supports_diagonal_metric:
            return columns, 1 / randomized.replace_zeros(row_norms)
        column_norms = constraints.compute_column_norms(x, rows, norm_order, pass_index)
        return _update_scales(columns, column_norms), _update_scales(rows, row_norms)

    columns = jnp.ones_like(x)
    rows = jnp.ones(constraints.size, x.dtype)
    if constraints.has_explicit_jacobian:

        def run_max_norm_passes(scales: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
            columns, rows = lax.fori_loop(0, _EXACT_PASSES, functools.partial(run_pass, jnp.inf), scales)
            return (columns, rows), tree.dot(rows, constraints.compute_row_norms(x, columns, 1))

        # The max norm has many fixed points, and the best leaves the fewest entries far below 1. A start from geometric
        # means removes bad units, but entries that are negligible in any units mislead it.
        starts = [(columns, rows)]
        if problem.geometry.supports_diagonal_metric:
            starts.append(_balance_geometric_means(problem, x))
        candidates, entry_sums = lax.map(run_max_norm_passes, tree.map(lambda *leaves: jnp.stack(leaves), *starts))
        scales = tree.map(lambda stacked: stacked[jnp.nanargmax(entry_sums)], candidates)
        # The max norm and then one pass with the l1 norm is the best of the sequences tried on Netlib's programs.
        return run_pass(norm_order=1, pass_index=0, scales=scales)
    rows = 1 / randomized.replace_zeros(constraints.pool_blocks(constraints.compute_row_norms(x, columns), jnp.mean))
    columns, rows = lax.fori_loop(1, _STOCHASTIC_PASSES + 1, functools.partial(run_pass, 2), (columns, rows))
    return _remove_noise(columns, _JACOBIAN_NOISE_FACTOR), _remove_noise(rows, _JACOBIAN_NOISE_FACTOR)


def _estimate_jacobian_norm(problem: Problem, x: Array, columns: Array, rows: Array) -> Array:
    """Estimates ‖RJC‖ by Lanczos steps, and returns 1 if it is zero."""
    constraints = problem.constraint_system
    apply_transpose = functools.partial(constraints.compute_vjp, x)
    zeros = jnp.zeros_like(rows)

    def apply_jacobian(v: Array) -> Array:
        if constraints.has_explicit_jacobian:
            return constraints(v)
        _, pullback = jax.vjp(apply_transpose, zeros)
        return pullback(v)[0]

    def apply_gram(v: Array) -> Array:
        return columns * apply_transpose(rows**2 * apply_jacobian(columns * v))

    _, max_eigenvalue = randomized.estimate_extreme_eigenvalues(apply_gram, x)
    return jnp.sqrt(randomized.replace_zeros(max_eigenvalue))


def _bound_hessian(problem: Problem, x: Array, columns: Array) -> tuple[Array, Array]:
    """Returns an estimated diagonal upper bound on the Hessian, and whether it has a negative eigenvalue."""
    product = problem.make_hessian_product(x)
    probes = randomized.sample_rademacher(0, (randomized.PROBE_COUNT, x.size), x.dtype)
    row_magnitudes = jnp.mean(abs(jax.vmap(product)(columns * probes) / columns), 0)
    scales = jnp.where(row_magnitudes > 0, lax.rsqrt(_remove_noise(row_magnitudes, _HESSIAN_NOISE_FACTOR)), 0)
    min_eigenvalue, max_eigenvalue = randomized.estimate_extreme_eigenvalues(lambda v: scales * product(scales * v), x)
    bound = jnp.where(row_magnitudes > 0, _NORM_MARGIN * jnp.maximum(max_eigenvalue, 0) / scales**2, 0)
    return bound, min_eigenvalue < -(tree.get_eps(x) ** 0.5) * abs(max_eigenvalue)


def estimate_scaling(problem: Problem, x: Array, has_curvature: bool) -> PDHGScaling:
    columns, rows = _equilibrate(problem, x)
    jacobian_norm = _estimate_jacobian_norm(problem, x, columns, rows)
    if has_curvature:
        curvature, has_negative_curvature = _bound_hessian(problem, x, columns)
    else:
        curvature = jnp.zeros_like(x)
        has_negative_curvature = jnp.array(False)
    return PDHGScaling(
        columns=columns,
        rows=rows / jacobian_norm / _NORM_MARGIN,
        curvature=curvature,
        has_negative_curvature=has_negative_curvature,
    )


def compute_step_sizes(problem: Problem, scaling: PDHGScaling, primal_weight: Array) -> tuple[Array, Array]:
    """Returns τ and σ, with τ restricted to what the prox supports."""
    sqrt_tau = lax.rsqrt(primal_weight / scaling.columns**2 + scaling.curvature)
    tau = restrict_scaling(sqrt_tau, sqrt_tau, problem.geometry) ** 2
    return tau, scaling.rows**2 / jnp.max(tau / scaling.columns**2)
