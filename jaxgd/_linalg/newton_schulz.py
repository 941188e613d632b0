"""Singular value clipping and the polar factor by Newton-Schulz iterations, which use only matrix products.

    clip_singular_values(X, r) = X · max(XᴴX / r², I)^(−1/2)
    compute_polar_factor(X)    = X · (XᴴX)^(−1/2)

Each iteration terminates on its own error bound. Neither function is differentiable.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._backend import control_flow
from jaxgd._utils import tree

_TOLERANCE_ULPS = 100  # error of a final singular value, in multiples of eps; less than `Set.contains` accepts
_SMOOTHING_WIDTH = 64  # half-width of the band around the radius in which the clip is smoothed, in tolerances
_SQUARING_COUNT = 3  # of the Gram matrix, which bounds the largest singular value within a factor of n^(1/32)
_MAX_CLIP_RATIO = 3.0  # of one clipping pass, which works with squared singular values and so loses digits
# A sign iteration tuned for a smaller lower bound maps the largest eigenvalues so near 0 that rounding mixes them.
_MIN_TUNED_EIGENVALUE = 0.1
_MAX_POLAR_ATTEMPTS = 3  # one detects rank deficiency, one completes the rank, and one repairs a failed completion
_MAX_ITERATIONS = 1000  # more than the exponent range of a float can require


def _compute_gram(x: Array) -> Array:
    return x.conj().T @ x


def _compute_frobenius_norm(x: Array) -> Array:
    return jnp.sqrt(jnp.sum(tree.compute_dot_terms(x, x)))


def _add_to_diagonal(x: Array, shift: ArrayLike) -> Array:
    return x + shift * jnp.eye(len(x), dtype=x.dtype)


def _normalize_exponent(x: Array) -> tuple[Array, Array]:
    """Returns x / scale and scale, a power of two for which the squares of the entries stay in range."""
    scale = tree.floor_to_power_of_two(jnp.max(abs(x)))
    scale = jnp.where(scale == 0, 1, scale)
    return x / scale, scale


def _bound_largest_eigenvalue(gram: Array) -> Array:
    """Returns the upper bound ‖Gᵖ‖_F^(1/p) for p = 2^_SQUARING_COUNT, normalising G before each squaring."""
    norm = _compute_frobenius_norm(gram)
    bound = norm
    for count in range(1, _SQUARING_COUNT + 1):
        gram = gram / jnp.where(norm == 0, 1, norm)
        gram = gram @ gram
        norm = _compute_frobenius_norm(gram)
        bound *= norm ** (0.5**count)
    return bound


def _compute_positive_part(x: Array, norm_bound: Array) -> Array:
    """Returns X(I + sign(X)) / 2: the Hermitian X, with ‖X‖ ≤ `norm_bound`, with negative eigenvalues set to 0."""
    eps = tree.get_eps(x)
    smoothing_width = _SMOOTHING_WIDTH * _TOLERANCE_ULPS * eps
    norm_bound = jnp.maximum(norm_bound, smoothing_width)

    def take_sign_step(carry: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        # Eigenvalues outside the smoothing band have magnitudes in [lower, 1]. This cubic raises `lower` the most.
        sign, lower = carry
        tuned_lower = jnp.maximum(lower, _MIN_TUNED_EIGENVALUE)
        alpha = jnp.sqrt(3 / (1 + tuned_lower + tuned_lower**2))
        linear = 1.5 * alpha
        cubic = 0.5 * alpha**3
        lower = linear * lower - cubic * lower**3
        sign = sign @ _add_to_diagonal(-cubic * (sign @ sign), linear)
        return (sign, lower), lower < 1 - 32 * eps

    initial = (x / norm_bound, smoothing_width / norm_bound)
    sign, _ = control_flow.run_do_while(take_sign_step, initial, _MAX_ITERATIONS)
    return x @ _add_to_diagonal(sign / 2, 0.5)


def _multiply_by_inverse_root(x: Array, excess: Array, bound: Array) -> Array:
    """Returns X(I + E)^(−1/2), for E = `excess` with eigenvalues in [0, bound]. X is unchanged on E's null space.

    Each step replaces (1 + e)^(−1/2) by its chord 1 − ce over [0, bound]: X ← X(I − cE), I + E ← (I + E)(I − cE)².
    """

    def compute_chord_slope(bound: Array) -> Array:
        return 1 / (1 + bound + jnp.sqrt(1 + bound))

    def take_step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, excess, bound = carry
        c = compute_chord_slope(bound)
        excess_squared = excess @ excess
        next_excess = (1 - 2 * c) * excess + excess_squared @ _add_to_diagonal(c * c * excess, c * (c - 2))
        # The maximum of (1 + e)(1 − ce)² − 1, in a form without cancellation.
        next_bound = (1 - 2 * c) ** 2 * (4 + c) / (27 * c)
        return x - c * (x @ excess), next_excess, jnp.minimum(next_bound, _compute_frobenius_norm(next_excess))

    def exceeds_tolerance(carry: tuple[Array, Array, Array]) -> Array:
        x, _, bound = carry
        chord_error = 3 / 32 * bound**2
        return chord_error > _TOLERANCE_ULPS * tree.get_eps(x) / 2

    initial = (x, excess, jnp.minimum(bound, _compute_frobenius_norm(excess)))
    x, excess, bound = control_flow.while_loop(exceeds_tolerance, take_step, initial)
    return x - compute_chord_slope(bound) * (x @ excess)


def clip_singular_values(x: Array, radius: Array) -> Array:
    """Returns `x` with its singular values capped at `radius`. A matrix well inside the ball is bitwise unchanged."""
    if x.shape[0] < x.shape[1]:
        return clip_singular_values(x.T, radius).T

    def run_pass(x: Array) -> tuple[Array, Array]:
        scaled, scale = _normalize_exponent(x)
        gram = _compute_gram(scaled)
        norm_bound = jnp.sqrt(_bound_largest_eigenvalue(gram))
        target = radius / scale
        threshold = jnp.maximum(target, norm_bound / _MAX_CLIP_RATIO)

        def clip_to_threshold(x: Array) -> Array:
            # Under vmap this also runs for a matrix below the threshold, and must terminate for it.
            threshold_squared = jnp.where(norm_bound > threshold, threshold, 1) ** 2
            shifted = _add_to_diagonal(gram / threshold_squared, -1)
            excess_bound = jnp.where(norm_bound > threshold, norm_bound**2 / threshold_squared - 1, 0)
            shifted_bound = jnp.minimum(jnp.maximum(excess_bound, 1), _compute_frobenius_norm(shifted))
            excess = _compute_positive_part(shifted, shifted_bound)
            return _multiply_by_inverse_root(x, excess, excess_bound)

        return control_flow.cond_any(norm_bound > threshold, clip_to_threshold, x), threshold > target

    y = control_flow.run_do_while(run_pass, jnp.where(radius > 0, x, 0), _MAX_ITERATIONS)
    return tree.fill_nan_unless(tree.all_finite(x), y)


def _run_polar_iteration(x: Array) -> tuple[Array, Array]:
    """Iterates X ← X − X(XᴴX − I) / 2, which moves each singular value above rounding level to 1.

    Returns the result, and whether it is rank deficient.
    """
    tolerance = (_TOLERANCE_ULPS * tree.get_eps(x)) ** 0.5  # the last step squares the error
    max_iterations = 2 * jnp.finfo(x.dtype).nmant  # each multiplies a small singular value by 1.5
    x, _ = _normalize_exponent(x)
    gram = _compute_gram(x)

    # After this scaling, a multiple of an orthonormal matrix (usual in training) starts at the solution, and any other
    # matrix with singular values below √2.
    mean_eigenvalue = jnp.real(jnp.trace(gram)) / len(gram)
    deviation = _add_to_diagonal(gram, -mean_eigenvalue)
    deviation_bound = jnp.minimum(_compute_frobenius_norm(deviation), jnp.max(jnp.sum(abs(deviation), 0)))
    scale_squared = jnp.maximum(mean_eigenvalue, (mean_eigenvalue + deviation_bound) / 2)
    scale_squared = jnp.where(scale_squared == 0, 1, scale_squared)

    def update_iterate(x: Array, residual: Array) -> Array:
        return x - x @ residual / 2

    def exceeds_tolerance(residual: Array) -> Array:
        return _compute_frobenius_norm(residual) > tolerance

    def should_continue(carry: tuple[Array, Array, Array]) -> Array:
        _, residual, iteration = carry
        return exceeds_tolerance(residual) & (iteration < max_iterations)

    def take_step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, residual, iteration = carry
        x = update_iterate(x, residual)
        return x, _add_to_diagonal(_compute_gram(x), -1), iteration + 1

    initial = (x / jnp.sqrt(scale_squared), _add_to_diagonal(gram / scale_squared, -1), jnp.int32(0))
    x, residual, _ = control_flow.while_loop(should_continue, take_step, initial)
    return update_iterate(x, residual), exceeds_tolerance(residual)


def compute_polar_factor(x: Array) -> Array:
    """Returns the nearest matrix with orthonormal columns, or with orthonormal rows if `x` is wide."""
    if x.shape[0] < x.shape[1]:
        return compute_polar_factor(x.T).T

    def run_attempt(carry: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        y, is_rank_deficient = carry
        y = control_flow.cond_any(is_rank_deficient, _complete_rank, y)
        y, is_rank_deficient = _run_polar_iteration(y)
        return (y, is_rank_deficient), is_rank_deficient

    y, is_rank_deficient = control_flow.run_do_while(run_attempt, (x, jnp.array(False)), _MAX_POLAR_ATTEMPTS)
    return tree.fill_nan_unless(~is_rank_deficient, y)


def _complete_rank(y: Array) -> Array:
    """Adds (I − YYᴴ) R (I − YᴴY), for a pseudo-random R, to the partial isometry Y.

    The polar factor of a rank-deficient matrix is arbitrary on its null space.
    """
    completion = _make_pseudorandom_matrix(*y.shape).astype(y.dtype) / len(y) ** 0.5
    completion -= y @ (y.conj().T @ completion)
    return y + completion - completion @ _compute_gram(y)


def _make_pseudorandom_matrix(row_count: int, column_count: int) -> Array:
    """Returns a fixed matrix with entries in [−2, 2]. `jax.random` takes longer to compile than this whole module."""
    bits = jnp.arange(1, row_count * column_count + 1, dtype=jnp.uint32).reshape(row_count, column_count)
    for _ in range(3):
        bits *= jnp.uint32(0x9E3779B1)
        bits ^= bits >> 15
    return bits / 2.0**30 - 2
