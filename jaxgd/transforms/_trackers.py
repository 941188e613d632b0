"""The subgradient method's step size, and trackers of the best iterate, the mean iterate and the certified gap.

The trackers pass the updates through unchanged. Put them first in a chain, where the updates are still the gradients,
and read their fields with `optax.tree.get(state, name)`. The field names are keys in users' checkpoints.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxgd._backend.precision import use_full_precision
from jaxgd._certificate.minorant import AffineMinorant, Assumptions, MinorantAverage, compute_certified_gap
from jaxgd._problem.problem import Point
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._utils import tree, validation
from jaxgd._utils.tree import Tree
from jaxgd.methods._gradient import compute_lipschitz_step_size


def lipschitz_sgd(
    *, radius: ArrayLike, lipschitz: ArrayLike, steps: ArrayLike | None = None
) -> optax.GradientTransformation:
    """Returns SGD with the step size R/(G√t) of the subgradient method. Wrap it in `constrain` to project.

    Args:
        radius: R, a bound on the distance from the initial point to an optimum.
        lipschitz: G, a bound on the gradient norm.
        steps: t, the total number of steps. By default t is the number of the current step, counted from 1.

    Raises:
        ValueError: If an argument is not finite and positive.

    Examples:
        >>> from jaxgd import transforms
        >>> tx = transforms.lipschitz_sgd(radius=1, lipschitz=2, steps=4)
        >>> print(tx.update(1.0, tx.init(0.0))[0])
        -0.25

    References:
        Bubeck, "Convex optimization: algorithms and complexity", Foundations and Trends in Machine Learning, 2015,
        Theorem 3.2.
    """
    radius = validation.check_positive(radius, "radius")
    lipschitz = validation.check_positive(lipschitz, "lipschitz")
    if steps is None:
        return optax.sgd(lambda count: compute_lipschitz_step_size(radius, lipschitz, count + 1))
    return optax.sgd(compute_lipschitz_step_size(radius, lipschitz, validation.check_positive(steps, "steps")))


def _require_arguments(tracker_name: str, **arguments: object) -> None:
    missing = [name for name, value in arguments.items() if value is None]
    if missing:
        raise ValueError(
            f"{tracker_name} needs {' and '.join(missing)}: call update(grads, state, params, value=loss)."
        )


class BestState(NamedTuple):
    best_params: Tree
    best_value: Array


def track_best() -> optax.GradientTransformationExtraArgs:
    """Tracks the lowest loss, `best_value`, and its `best_params`. Pass the loss at `params` to `update` as `value`.

    Raises:
        ValueError: From `update`, if `params` or `value` is missing.

    Examples:
        >>> import jax.numpy as jnp, jaxgd
        >>> tx = jaxgd.transforms.track_best()
        >>> state = tx.init(jnp.array(2.0))
        >>> for x in jnp.array([2.0, 1.0, 3.0]):
        ...     _, state = tx.update(2 * x, state, x, value=x**2)
        >>> print(state.best_params)
        1.0
    """

    def init(params: Tree) -> BestState:
        params = tree.map(jnp.asarray, params)
        dtype = tree.get_working_dtype(params)
        return BestState(best_params=tree.map(jnp.copy, params), best_value=jnp.full((), jnp.inf, dtype))

    def update(
        updates: Tree, state: BestState, params: Tree = None, *, value: ArrayLike | None = None, **_: Any
    ) -> tuple[Tree, BestState]:
        _require_arguments("track_best", params=params, value=value)
        current = BestState(best_params=params, best_value=jnp.asarray(value, state.best_value.dtype))
        return updates, tree.where(current.best_value < state.best_value, current, state)

    return optax.GradientTransformationExtraArgs(init, update)


class AverageState(NamedTuple):
    average_params: Tree
    rounding: Tree  # the error term of the compensated sum that forms `average_params`
    averaged: Array  # the number of iterates in the mean


def track_average() -> optax.GradientTransformationExtraArgs:
    """Tracks `average_params`, the mean of the parameters passed to `update`, in at least float32.

    Raises:
        ValueError: From `update`, if `params` is missing.

    Examples:
        >>> import jax.numpy as jnp, jaxgd
        >>> tx = jaxgd.transforms.track_average()
        >>> state = tx.init(jnp.array(1.0))
        >>> for x in jnp.array([1.0, 3.0]):
        ...     _, state = tx.update(2 * x, state, x)
        >>> print(state.average_params)
        2.0
    """

    def init(params: Tree) -> AverageState:
        def make_zeros() -> Tree:
            return tree.map(jnp.zeros_like, tree.cast_to_working_dtype(tree.map(jnp.asarray, params)))

        return AverageState(average_params=make_zeros(), rounding=make_zeros(), averaged=jnp.zeros((), jnp.int32))

    def update(updates: Tree, state: AverageState, params: Tree = None, **_: Any) -> tuple[Tree, AverageState]:
        _require_arguments("track_average", params=params)
        count = optax.safe_increment(state.averaged)
        increment = tree.map(lambda x, mean: (x - mean) / count.astype(mean.dtype), params, state.average_params)
        mean, rounding_error = tree.add_compensated(state.average_params, state.rounding, increment)
        return updates, AverageState(average_params=mean, rounding=rounding_error, averaged=count)

    return optax.GradientTransformationExtraArgs(init, update)


class GapState(NamedTuple):
    gap: Array  # a certified bound on `lowest` minus the optimal value
    lowest: Array  # the lowest loss so far
    center: Array  # the initial parameters as a vector, from which `radius` is measured
    planes: MinorantAverage  # of the tangent planes at all iterates


def track_gap(
    constraint: Tree = None, *, radius: ArrayLike | None = None, strong_convexity: ArrayLike | None = None
) -> optax.GradientTransformationExtraArgs:
    """Tracks `gap`, a certified bound on the lowest `value` so far minus the optimal value.

    Each tangent plane of a convex loss is a minorant of it, and so is their mean. Their minima over the set are
    therefore lower bounds on the optimal value. The certificate assumes that the loss is convex, and needs exact (not
    minibatch) values and gradients.

    Args:
        constraint: The set, specified as in `constrain`.
        radius: A bound on the distance from the parameters passed to `init` to an optimum.
        strong_convexity: The strong convexity modulus of the loss.

    Raises:
        ValueError: From `init`, if the set is not convex, or is unbounded and neither other argument is given. From
            `update`, if `params` or `value` is missing.

    Examples:
        >>> import jax.numpy as jnp, jaxgd
        >>> tx, x = jaxgd.transforms.track_gap(jaxgd.sets.Box(0, 1)), jnp.array(0.5)
        >>> print(f"{tx.update(2 * x, tx.init(x), x, value=x**2)[1].gap:.3f}")
        0.500
    """

    def parse_arguments(params: Tree) -> tuple[ProxTerm, Assumptions]:
        prox_term = ProxTerm(params, constraint, None)
        assumptions = Assumptions(prox_term, True, radius, strong_convexity)
        if not assumptions.can_certify(prox_term):
            raise ValueError(
                "track_gap needs a certificate, which needs one of: a bounded constraint, radius= (a bound on the "
                "distance from the initial parameters to an optimum), or strong_convexity=."
            )
        return prox_term, assumptions

    def init(params: Tree) -> GapState:
        prox_term, _ = parse_arguments(params)
        x = prox_term.layout.flatten(params)
        return GapState(
            gap=jnp.full((), jnp.inf, x.dtype),
            lowest=jnp.full((), jnp.inf, x.dtype),
            center=jnp.copy(x),
            planes=MinorantAverage.create_empty(x),
        )

    def update(
        updates: Tree, state: GapState, params: Tree = None, *, value: ArrayLike | None = None, **_: Any
    ) -> tuple[Tree, GapState]:
        _require_arguments("track_gap", params=params, value=value)
        prox_term, assumptions = parse_arguments(params)
        return updates, _tighten_gap(prox_term, assumptions, state, params, value, updates)

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def _tighten_gap(
    prox_term: ProxTerm, assumptions: Assumptions, state: GapState, params: Tree, value: Array, gradient: Tree
) -> GapState:
    """Updates the gap to the least of three bounds: the previous one, the new tangent's, and the mean tangent's."""
    layout = prox_term.layout
    x0 = state.center
    value = jnp.asarray(value, state.gap.dtype)
    point = Point(
        x=layout.flatten(params), value=value, penalty=jnp.zeros_like(value), gradient=layout.flatten(gradient)
    )
    minorants = state.planes.add_tangent(point, x0, 1.0)
    lowest_value = jnp.fmin(state.lowest, value)
    with use_full_precision():
        assumptions = tree.cast_floats(assumptions, value.dtype)
        tangent = AffineMinorant(point.gradient)
        tangent_gap = compute_certified_gap(prox_term, assumptions, point, tangent, x0, is_tangent=True)
        mean_gap = compute_certified_gap(prox_term, assumptions, point, minorants.get_minorant(point, x0), x0)

    def shift_to_lowest(gap: Array, value: Array) -> Array:
        """Converts a gap of `value` to a gap of `lowest_value`, with a margin for the rounding of the difference."""
        return gap + jnp.where(value == lowest_value, 0, lowest_value - value + 2 * tree.get_eps(value) * abs(value))

    previous_gap = shift_to_lowest(state.gap, state.lowest)
    current_gap = shift_to_lowest(jnp.minimum(tangent_gap, mean_gap), value)
    gap = jnp.fmin(previous_gap, current_gap)
    gap = jnp.where(jnp.isnan(gap), jnp.inf, jnp.maximum(gap, 0))
    return GapState(gap=gap, lowest=lowest_value, center=x0, planes=minorants)
