"""Certified optimality gaps for min F = f + h, from an affine minorant of the convex loss f.

The minimum of the minorant plus h, over a region that contains an optimum, is a lower bound on the optimal value, and
the gap is F(x) less that bound. The region is a bounded constraint set, a ball of `radius` around x0, or the ball that
`strong_convexity` implies. Every bound includes a first-order estimate of its own rounding error.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._problem.problem import Point, Secant
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._utils import tree, validation
from jaxgd._utils.node import Node
from jaxgd.sets._base import WholeSpace

NO_CERTIFICATE_MESSAGE = (
    "max_gap requires a certified gap, which requires convex=True and one of: a bounded constraint, radius= (an upper "
    "bound on the distance from x0 to an optimum), or strong_convexity=. For minimize, a norm or squared penalty "
    "is also sufficient."
)

# The ball is enlarged to this multiple of ‖x − x0‖. A larger ball is valid too, and a point on the boundary of the
# user's ball then cannot appear optimal.
_MIN_RADIUS_FACTOR = 1.25
# The rounding error of a proximal map, in multiples of eps: in general, and with a projection that can fail.
_PROX_ULPS = 2
_ITERATIVE_PROX_ULPS = 16


class AffineMinorant(NamedTuple):
    """For all y, f(y) ≥ f(x) − linearization_error + subgradient·(y − x) − error_bound·‖y − x‖.

    x is the point whose gap is certified.
    """

    subgradient: Array
    linearization_error: ArrayLike = 0.0
    error_bound: ArrayLike = 0.0  # on the rounding error of `subgradient`


class Assumptions(Node):
    """What the user asserts about the problem. A certificate is valid only if these hold."""

    static = ("convex", "uses_coercive_bound")
    uses_coercive_bound = False  # only the penalty bounds x, so the gap comes from `coercive`
    # On f. If it is set, the coercive gap is only an estimate, to guide a search whose result is certified afterwards.
    approximate_lower_bound: ArrayLike | None = None

    def __init__(
        self, geometry: ProxTerm, convex: bool | None, radius: ArrayLike | None, strong_convexity: ArrayLike | None
    ) -> None:
        self.convex = bool(convex)
        self.radius = None if radius is None else validation.check_positive(radius, "radius")
        self.strong_convexity = (
            None if strong_convexity is None else validation.check_positive(strong_convexity, "strong_convexity")
        )
        if self.convex and not geometry.constraint.convex:
            raise ValueError(f"convex=True, but the constraint {geometry.constraint!r} is not convex.")

    @property
    def bounds_optimum(self) -> bool:
        """Whether the optimum is bounded by something other than the constraint set."""
        return self.uses_coercive_bound or self.radius is not None or self.strong_convexity is not None

    def can_certify(self, geometry: ProxTerm) -> bool:
        """Returns whether a finite gap is possible."""
        return self.convex and (geometry.is_bounded or self.bounds_optimum)

    def with_coercive_bound(self, geometry: ProxTerm) -> "Assumptions":
        """Enables the coercive bound if no other applies. The solver must be able to evaluate f at any point."""
        is_needed = self.convex and not self.can_certify(geometry) and geometry.has_coercive_penalty
        return self._replace(uses_coercive_bound=True) if is_needed else self


class _CompositeMinorant(NamedTuple):
    """For all feasible y, F(y) ≥ F(x) − offset + residual·(y − base) − error_bound·‖y − base‖."""

    base: Array
    residual: Array
    offset: Array
    error_bound: Array


def compute_certified_gap(
    geometry: ProxTerm,
    assumptions: Assumptions,
    point: Point,
    minorant: AffineMinorant,
    x0: Array,
    *,
    is_tangent: bool = False,
    step_size_sum: Array | None = None,
) -> Array:
    """Returns an upper bound on `point.value` less the optimum: the least of those that the assumptions allow.

    The result can be negative if an assumption is false. `is_tangent` says that the minorant touches f at `point`.
    `step_size_sum` is given if the minorant is the average over a run from `x0`, weighted by its step sizes.
    """
    x = point.x
    eps = tree.get_eps(x)
    radius = assumptions.radius
    modulus = assumptions.strong_convexity
    gaps = []
    diameter = geometry.compute_diameter(x) if geometry.is_bounded else jnp.inf
    if geometry.is_bounded and geometry.constraint.has_exact_linear_minimizer and not geometry.has_penalty:
        frank_wolfe_gap = minorant.linearization_error - geometry.compute_linear_lower_bound(minorant.subgradient, x)
        gaps.append(frank_wolfe_gap + (0 if is_tangent else minorant.error_bound * diameter))
        if radius is None and modulus is None:
            return replace_nan_with_inf(gaps[0])

    gradient_norm = tree.norm(minorant.subgradient)
    if radius is not None and step_size_sum is None:
        radius = jnp.maximum(radius, _MIN_RADIUS_FACTOR * tree.norm(x - x0))
    if geometry.is_unconstrained:
        composite = _CompositeMinorant(
            base=x, residual=minorant.subgradient, offset=minorant.linearization_error, error_bound=minorant.error_bound
        )
    else:
        distance = jnp.minimum(diameter, jnp.inf if radius is None else radius)
        if modulus is not None:
            distance = jnp.minimum(distance, gradient_norm / modulus)
        distance = jnp.where((distance > 0) & (distance < jnp.inf), distance, 1)
        if step_size_sum is None:  # a step as long as the bound on the distance to an optimum
            step_size = distance / jnp.maximum(gradient_norm, eps**4)
            composite = _add_prox_term(geometry, point, minorant, gradient_norm, x, step_size)
        else:
            composite = _add_prox_term(geometry, point, minorant, gradient_norm, x0, step_size_sum)

    base, residual, offset, error_bound = composite
    residual_norm = tree.norm(residual) * (1 + 4 * eps) + error_bound
    if geometry.is_bounded and not isinstance(geometry.constraint, WholeSpace):
        gaps.append(offset - geometry.compute_linear_lower_bound(residual, base) + error_bound * diameter)
    if radius is not None:
        gaps.append(offset + tree.dot(residual, base - x0) + (residual_norm + error_bound) * radius)
    if modulus is not None:
        offset_at_x = offset + tree.dot(residual, base - x)
        scaled_norm = residual_norm / jnp.sqrt(2 * modulus)
        if is_tangent and not geometry.has_penalty:  # the tangent plus modulus·‖y − x‖²/2 is a minorant too
            gaps.append(offset_at_x + scaled_norm**2)
        else:  # the optimum lies within √(2·gap/modulus) of x, which gives a quadratic inequality in √gap
            gaps.append((scaled_norm + jnp.sqrt(scaled_norm**2 + jnp.maximum(offset_at_x, 0))) ** 2)
    return jnp.min(replace_nan_with_inf(jnp.stack(gaps)))


def _add_prox_term(
    geometry: ProxTerm, point: Point, minorant: AffineMinorant, gradient_norm: Array, start: Array, step_size: Array
) -> _CompositeMinorant:
    """Extends a minorant of f to one of f + h, by a proximal gradient step from `start`.

    For z = start − step_size·g, (z − prox(z)) / step_size is a subgradient of h at prox(z), and cancels most of g.
    """
    x = point.x
    base = geometry.prox(start - step_size * minorant.subgradient, step_size)
    residual = (start - base) / step_size
    is_iterative = geometry.constraint.has_component(lambda component: component.projection_can_fail)
    relative_error = tree.get_eps(x) * (_ITERATIVE_PROX_ULPS if is_iterative else _PROX_ULPS)
    base_norm = tree.norm(base)
    error_bound = minorant.error_bound + relative_error * (gradient_norm + base_norm / step_size)
    offset = minorant.linearization_error - tree.dot(minorant.subgradient, base - x)
    offset += point.penalty - geometry.evaluate_penalty(base)
    offset += relative_error * (gradient_norm * base_norm + point.penalty) + error_bound * tree.norm(base - x)
    return _CompositeMinorant(base=base, residual=residual, offset=offset, error_bound=error_bound)


def replace_nan_with_inf(gap: Array) -> Array:
    return jnp.where(jnp.isnan(gap), jnp.inf, gap)


class MinorantAverage(NamedTuple):
    """A weighted average of tangents of f, which is a minorant too. The fields are in users' optax checkpoints.

    Attributes:
        sums: The weighted sums of the gradients, and of [the tangent's value at `origin`, ‖gradient‖, 1].
        errors: Their compensation terms, for compensated summation.
    """

    sums: tuple[Array, Array]
    errors: tuple[Array, Array]

    @classmethod
    def create_empty(cls, x: Array) -> "MinorantAverage":
        def create_zeros() -> tuple[Array, Array]:
            return jnp.zeros_like(x), jnp.zeros(3, x.dtype)

        return cls(sums=create_zeros(), errors=create_zeros())

    @property
    def total_weight(self) -> Array:
        return self.sums[1][2]

    def add_tangent(self, point: Point, origin: Array, weight: ArrayLike) -> "MinorantAverage":
        """Adds the tangent at `point`, or at each of a stack of points."""

        def compute_terms(gradient: Array, displacement: Array) -> tuple[Array, Array]:
            rounded_down = gradient * displacement - 2 * tree.get_eps(gradient) * abs(gradient * displacement)
            return rounded_down, gradient * gradient

        def encode_tangent(point: Point) -> tuple[Array, Array]:
            change, squared_norm = tree.sum_terms_fused(compute_terms, point.gradient, origin - point.x)
            value_at_origin = point.value - point.penalty + change
            return point.gradient, jnp.stack([value_at_origin, jnp.sqrt(squared_norm), jnp.ones_like(change)])

        if point.x.ndim == 1:
            increment = encode_tangent(point)
        else:
            increment = tree.map(lambda stacked: stacked.sum(0), jax.vmap(encode_tangent)(point))
        sums, errors = tree.add_compensated(self.sums, self.errors, tree.scale(increment, weight))
        return MinorantAverage(sums=sums, errors=errors)

    def get_minorant(self, point: Point, origin: Array) -> AffineMinorant:
        """Returns the average, expressed relative to `point`."""
        subgradient, (value_at_origin, mean_gradient_norm, _) = tree.scale(self.sums, 1 / self.total_weight)
        eps = tree.get_eps(subgradient)
        loss = point.value - point.penalty
        linearization_error = loss - value_at_origin - tree.dot(subgradient, point.x - origin)
        error_bound = 2 * eps * mean_gradient_norm
        linearization_error += 2 * eps * (abs(loss) + abs(value_at_origin))
        linearization_error += error_bound * tree.norm(point.x - origin)
        return AffineMinorant(subgradient=subgradient, linearization_error=linearization_error, error_bound=error_bound)


def contradicts_convexity(before: Point, after: Point, secant: Secant, total_decrease: Array) -> Array:
    """Tests the step s from `before` to `after` against g_before·s ≤ f(after) − f(before) ≤ g_after·s.

    The violation must exceed √eps times the size of the terms if the gradients confirm it by sᵀy < 0. Otherwise it
    must exceed eps^¼ times that size, because cancellation inside f can cause a small violation in the values alone.
    """
    sqrt_eps = tree.get_eps(after.x) ** 0.5
    increase = (after.value - after.penalty) - (before.value - before.penalty)
    margin = sqrt_eps * (abs(before.value) + abs(after.value) + secant.rounding_scale + abs(total_decrease))
    derivative = secant.directional_derivative
    violation = jnp.maximum(derivative - increase, increase - (derivative + secant.s_dot_y))
    exceeds_margin = jnp.isfinite(increase) & (violation > margin)
    return exceeds_margin & ((secant.s_dot_y < 0) | (violation > margin / sqrt_eps**0.5))
