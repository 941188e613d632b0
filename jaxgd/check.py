"""Randomised tests of the assumptions behind the convergence theorems and certificates.

A counterexample proves that an assumption is false. Finding none is evidence, not a proof.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgd._backend import promotion
from jaxgd._backend.precision import use_full_precision
from jaxgd._problem.objective import Objective
from jaxgd._problem.problem import as_start_point
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._utils import input_conversion, tree, validation
from jaxgd._utils.layout import Layout
from jaxgd._utils.tree import Tree

_BATCH_SIZE = 32  # samples evaluated together, which limits memory to a fixed multiple of one evaluation's
_DEFAULT_RADIUS_FACTOR = 10  # the default sampling radius is this times max(1, ‖x0‖)
_MIN_RADIUS_FRACTION = 1e-3  # sampled distances from x0 range from this fraction of the radius to all of it
_MIN_PAIR_FRACTION = 1e-2  # the second point of a pair is moved towards the first, to as little as this fraction
_FUNCTION_ULPS = 64  # the rounding error allowed in a value or a gradient, in units in the last place
_PROJECTION_ULPS = 256  # the same, for a projection
_RANGE_TO_EXCESS_RATIO = 100  # an excess below the range of the values divided by this may be due to cancellation

Trial = Callable[[Array, Array], tuple[Array, dict[str, Array]]]
"""Maps two random points to the violation of an assumption beyond rounding error, and the candidate counterexample."""


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The result of a check. It is truthy if no counterexample was found.

    Attributes:
        reason: The property that failed, or the number of samples that passed.
        counterexample: The points and values that `reason` names, or None.

    Examples:
        >>> from jaxgd import check
        >>> bool(check.Verdict("No counterexample in 1000 samples."))
        True
    """

    reason: str
    counterexample: dict[str, Any] | None = None

    @property
    def passed(self) -> bool:
        return self.counterexample is None

    def __bool__(self) -> bool:
        return self.passed


@functools.partial(jax.jit, static_argnums=4)
def _sample_pairs(key: Array, batch_index: int, center: Array, radius: Array, count: int) -> tuple[Array, Array]:
    """Samples `count` pairs of points around `center`: in dense and sparse directions, at many scales and spacings."""
    size = center.size

    def make_pair(uniforms: Array) -> tuple[Array, Array]:
        x_scale, y_scale, sparsity, closeness = uniforms[:4]
        quantiles, ranks = uniforms[4:].reshape(2, 2, size)
        # Half of the directions are dense. The others keep each entry with a probability between 1 and 1/size, and
        # at least one entry.
        keep_probability = jnp.where(sparsity < 0.5, 1, size ** (1 - 2 * sparsity))
        is_kept = ranks <= jnp.maximum(keep_probability, ranks.min(1, keepdims=True))
        gaussians = lax.erf_inv(2 * quantiles - 1)
        x_direction, y_direction = jax.vmap(tree.normalize)(jnp.where(is_kept, gaussians, 0))
        x = center + radius * _MIN_RADIUS_FRACTION ** (x_scale**3) * x_direction
        y = center + radius * _MIN_RADIUS_FRACTION ** (y_scale**3) * y_direction
        return x, x + _MIN_PAIR_FRACTION ** (closeness**2) * (y - x)

    # A single call supplies all the random numbers, because each call takes about a second to compile.
    eps = tree.get_eps(center)
    batch_key = jax.random.fold_in(key, batch_index)
    return jax.vmap(make_pair)(jax.random.uniform(batch_key, (count, 4 + 4 * size), center.dtype, eps, 1 - eps))


def _search_for_counterexample(
    trials: Mapping[str, Trial], layout: Layout, x0: Tree, radius: ArrayLike | None, samples: int, key: Array | None
) -> Verdict:
    """Runs each trial on the same samples. Returns the worst sample of the first that fails, with its key as reason."""
    center = layout.flatten(x0)
    samples = validation.check_count(samples, "samples")
    if radius is None:
        radius = _DEFAULT_RADIUS_FACTOR * max(1.0, float(tree.norm(center)))
    else:
        radius = validation.check_positive(radius, "radius")
    key = jax.random.key(0) if key is None else key
    batch_size = min(_BATCH_SIZE, samples)
    batch_count = -(-samples // batch_size)

    def sample_batch(batch_index: int) -> tuple[Array, Array]:
        return _sample_pairs(key, batch_index, center, jnp.asarray(radius, center.dtype), batch_size)

    for reason, trial in trials.items():
        run_batch = jax.jit(jax.vmap(trial))
        with use_full_precision():
            violations = np.concatenate([run_batch(*sample_batch(index))[0] for index in range(batch_count)])[:samples]
            if np.isnan(violations).all():
                raise ValueError("The function was not finite at any sampled point. Pass constraint= or radius=.")
            if (violations > 0).any():
                batch_index, sample_index = divmod(int(np.nanargmax(violations)), batch_size)
                _, candidates = run_batch(*sample_batch(batch_index))
                worst = {name: values[sample_index] for name, values in candidates.items()}
                counterexample = {
                    name: layout.unflatten(value) if value.ndim else value for name, value in worst.items()
                }
                return Verdict(reason=reason, counterexample=counterexample)
    return Verdict(reason=f"No counterexample in {samples} samples.")


@promotion.with_standard_rules
def convex(
    fun: Callable[..., Array],
    x0: Tree,
    args: tuple[Any, ...] = (),
    *,
    constraint: Tree = None,
    radius: ArrayLike | None = None,
    samples: int = 1000,
    key: Array | None = None,
) -> Verdict:
    """Tests convexity: searches for points `x`, `y` with f((x + y)/2) > (f(x) + f(y))/2, beyond rounding error.

    Args:
        fun: f, called as `fun(x, *args)`.
        x0: The centre of the samples: an array or a pytree.
        args: Further arguments of `fun`.
        constraint: A set, onto which the samples are projected.
        radius: The maximum distance of a sample from `x0`: by default 10·max(1, ‖x0‖).
        samples: The number of pairs to test.
        key: A JAX random key. The default is a fixed key.

    Raises:
        ValueError: If `radius` or `samples` is not positive, or `fun` is not finite at any sample.

    Examples:
        >>> from jaxgd import check
        >>> check.convex(lambda x: -(x**2), 0.0, samples=8).passed
        False
    """
    x0 = as_start_point(x0)
    objective = Objective(fun, x0, input_conversion.wrap_args(args), False)
    prox_term = ProxTerm(x0, constraint, None)

    def test_midpoint(x: Array, y: Array) -> tuple[Array, dict[str, Array]]:
        x = prox_term.project(x)
        y = prox_term.project(y)
        points = jnp.stack([x, y, x / 2 + y / 2])
        values, gradients = jax.vmap(jax.value_and_grad(objective))(points)
        excess = values[2] - values[0] / 2 - values[1] / 2
        rounding_error = _FUNCTION_ULPS * tree.get_eps(x) * (abs(values).sum() + jnp.nansum(abs(gradients * points)))
        # Cancellation inside `fun` can produce a tiny excess. So unless the gradient is also not monotone, the excess
        # must be significant relative to the range of the values.
        is_nonmonotone = tree.dot(gradients[0] - gradients[1], x - y) < 0
        violation = excess - rounding_error - jnp.where(is_nonmonotone, 0, jnp.ptp(values) / _RANGE_TO_EXCESS_RATIO)
        return violation, {"x": x, "y": y, "excess": excess}

    trials = {"Not convex: at the midpoint of x and y, the function is above the chord by `excess`.": test_midpoint}
    return _search_for_counterexample(trials, prox_term.layout, x0, radius, samples, key)


@promotion.with_standard_rules
def lipschitz(
    fun: Callable[..., Array],
    x0: Tree,
    args: tuple[Any, ...] = (),
    *,
    bound: float,
    constraint: Tree = None,
    radius: ArrayLike | None = None,
    samples: int = 1000,
    key: Array | None = None,
) -> Verdict:
    """Tests a Lipschitz constant: searches for a point `x` whose gradient `norm` exceeds it, beyond rounding error.

    Args:
        fun: The function, called as `fun(x, *args)`.
        x0: The centre of the samples: an array or a pytree.
        args: Further arguments of `fun`.
        bound: The assumed bound on the Euclidean norm of the gradient.
        constraint: A set, onto which the samples are projected.
        radius: The maximum distance of a sample from `x0`: by default 10·max(1, ‖x0‖).
        samples: The number of points to test.
        key: A JAX random key. The default is a fixed key.

    Raises:
        ValueError: If `bound` is negative or not finite, `radius` or `samples` is not positive, or the gradient is NaN
            at every sample.

    Examples:
        >>> from jaxgd import check
        >>> print(check.lipschitz(lambda x: 3 * x, 0.0, bound=2, samples=8).counterexample["norm"])
        3.0
    """
    x0 = as_start_point(x0)
    bound = validation.check_positive(bound, "bound", allow_zero=True)
    objective = Objective(fun, x0, input_conversion.wrap_args(args), False)
    prox_term = ProxTerm(x0, constraint, None)

    def test_gradient_norm(x: Array, _: Array) -> tuple[Array, dict[str, Array]]:
        x = prox_term.project(x)
        norm = tree.norm(jax.grad(objective)(x))
        return norm - bound * (1 + _FUNCTION_ULPS * tree.get_eps(x)), {"x": x, "norm": norm}

    trials = {f"The gradient at x has a norm above {bound}.": test_gradient_norm}
    return _search_for_counterexample(trials, prox_term.layout, x0, radius, samples, key)


@promotion.with_standard_rules
def projection(
    project: Callable[[Tree], Tree],
    x0: Tree,
    *,
    radius: ArrayLike | None = None,
    samples: int = 1000,
    key: Array | None = None,
) -> Verdict:
    """Tests whether `project` is the Euclidean projection onto a convex set.

    P is such a projection if and only if P(P(x)) = P(x) and (x − P(x))·(P(y) − P(x)) ≤ 0 for all x and y.

    Args:
        project: P, the function to test.
        x0: The centre of the samples: an array or a pytree.
        radius: The maximum distance of a sample from `x0`: by default 10·max(1, ‖x0‖).
        samples: The number of pairs to test.
        key: A JAX random key. The default is a fixed key.

    Raises:
        ValueError: If `radius` or `samples` is not positive, or `project` changes the structure or shapes of x.

    Examples:
        >>> from jaxgd import check
        >>> check.projection(lambda x: x / 2, 0.0, samples=8).passed
        False
    """
    x0 = as_start_point(x0)
    prox_term = ProxTerm(x0, project, None)
    relative_tolerance = _PROJECTION_ULPS * tree.get_eps(x0)

    def test_idempotence(x: Array, _: Array) -> tuple[Array, dict[str, Array]]:
        projected = prox_term.project(x)
        distance = tree.norm(prox_term.project(projected) - projected)
        violation = jnp.nan_to_num(distance, nan=jnp.inf) - relative_tolerance * (tree.norm(x) + tree.norm(projected))
        return violation, {"x": x, "moved": distance}

    def test_variational_inequality(x: Array, y: Array) -> tuple[Array, dict[str, Array]]:
        projected_x = prox_term.project(x)
        projected_y = prox_term.project(y)
        product = tree.dot(x - projected_x, projected_y - projected_x)
        position_error = relative_tolerance * (tree.norm(x) + tree.norm(y) + tree.norm(projected_x))
        rounding_error = position_error * (tree.norm(x - projected_x) + tree.norm(projected_y - projected_x))
        return product - rounding_error, {"x": x, "y": y, "product": product}

    trials = {
        "Not a projection: P(P(x)) differs from P(x), or is not finite.": test_idempotence,
        "Not the projection onto a convex set: a point between P(x) and P(y) is nearer to x than P(x) is.": (
            test_variational_inequality
        ),
    }
    return _search_for_counterexample(trials, prox_term.layout, x0, radius, samples, key)
