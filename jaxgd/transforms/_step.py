"""One step of `constrain`, for a group of parameters that a set or a penalty couples.

With the optimizer's update u, the normal n and the gain τ = ‖u‖₁ / ‖gradient + n‖₁:

    z = x + u + τ·n,    x⁺ = prox_τ(z),    n⁺ = (z − x⁺) / τ.

Without a normal, the step is the projection of x + u.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgd._backend import sharding
from jaxgd._backend.opaque_call import make_opaque
from jaxgd._backend.precision import with_library_config
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.penalties._base import ZeroPenalty
from jaxgd.penalties._constrained import ConstrainedPenalty
from jaxgd.sets._base import Set
from jaxgd.sets._intersection import Intersection, extract_box

_PENALTY_TIME_CONSTANT = 100  # steps over which a penalty's subgradient averages the gradient noise
_SGD_MATCH_RATIO = 64  # an update counts as plain SGD if it equals −τ·(gradient + n) to one part in this many
_MIN_UPDATE_ULPS = 16  # a smaller update is dominated by rounding in x, so it gives no estimate of the normal
_MAX_NORMAL_GROWTH = 4  # ‖n⁺‖₁ is at most this times ‖n‖₁ + ‖gradient + n‖₁
_SPACING_FACTOR = 0.75  # this times eps·|v| is 0.75 to 1.5 units in the last place of v, so it rounds to a neighbour


class NormalInputs(NamedTuple):
    """The additional inputs of a step, for parameters that have a normal."""

    direction: Tree  # gradient + normal
    normal: Tree
    time_constant: float  # the approximate number of steps in which the normal adapts to a change


def project_update(constraint: Set, x: Tree, update: Tree) -> Tree:
    """Returns the update that takes `x` to the projection of `x + update`."""
    return compute_constrained_step(ConstrainedPenalty(ZeroPenalty(), constraint), x, update, None)[0]


@jax.jit
@with_library_config
def compute_constrained_step(
    operator: ConstrainedPenalty, x: Tree, update: Tree, normal_inputs: NormalInputs | None
) -> tuple[Tree, Tree]:
    """Returns x⁺ − x in the dtypes of `x`, and the new normal, which is None without `normal_inputs`."""

    def step(
        operator: ConstrainedPenalty, stored_x: Tree, update: Tree, normal_inputs: NormalInputs | None
    ) -> tuple[Tree, Tree]:
        dtype = tree.get_working_dtype(stored_x)
        operator, x, update, normal_inputs = tree.cast_floats((operator, stored_x, update, normal_inputs), dtype)
        if normal_inputs is None:
            new_x = operator.apply_prox(tree.add(x, update))
            new_normal = None
        else:
            new_x, new_normal = _step_with_normal(operator, x, update, normal_inputs)
        box = extract_box(operator.constraint, x)
        if box is None:
            return tree.cast_like(tree.subtract(new_x, x), stored_x), new_normal
        return tree.map(_round_update_into_bounds, stored_x, box.project(new_x), *box.broadcast_bounds(x)), new_normal

    normal = None if normal_inputs is None else normal_inputs.normal
    return sharding.call_with_auto_axes(make_opaque(step), operator, x, update, normal_inputs, sharded_like=(x, normal))


def _find_slice_axes(operator: ConstrainedPenalty) -> tuple[int, ...] | None:
    """Returns the axes along which `operator` acts, if it treats each slice independently, and otherwise None."""
    constraint = operator.constraint
    members = constraint.members if isinstance(constraint, Intersection) else [constraint]
    axes = {getattr(member, "axes", None) for member in members if not member.is_entrywise}
    return axes.pop() if len(axes) == 1 and isinstance(operator.penalty, ZeroPenalty) else None


def _step_with_normal(operator: ConstrainedPenalty, x: Tree, update: Tree, inputs: NormalInputs) -> tuple[Tree, Tree]:
    """Returns x⁺ and n⁺ of the module's formula."""
    direction, normal, time_constant = inputs
    # A differentially private optimizer takes per-example gradients, along an additional leading axis.
    direction = tree.map(lambda leaf, x: leaf.mean(0) if leaf.ndim > x.ndim else leaf, direction, x)
    axes = _find_slice_axes(operator) if isinstance(x, jax.Array) else None

    def compute_l1_norms(*trees: Tree) -> tuple[Array, ...]:
        # Each independent slice has its own norm, because the slices' gradients may differ in scale.
        if axes is None:
            return tree.sum_terms_fused(lambda *leaves: tuple(abs(leaf) for leaf in leaves), *trees)
        return tuple(jnp.sum(abs(array), axes, keepdims=True) for array in trees)

    x_norm, update_norm, direction_norm, normal_norm = compute_l1_norms(x, update, direction, normal)
    gain = jnp.where(direction_norm > 0, update_norm, 0) / jnp.where(direction_norm > 0, direction_norm, 1)
    if not isinstance(operator.penalty, ZeroPenalty):
        # A larger gain averages the normal over more steps, so that noise does not move entries away from zero.
        # Plain SGD keeps its own gain, so that its iterates are those of proximal gradient descent.
        (deviation_from_sgd,) = compute_l1_norms(tree.add(update, direction, gain))
        is_preconditioned = deviation_from_sgd > update_norm / _SGD_MATCH_RATIO
        time_constant = jnp.where(is_preconditioned, _PENALTY_TIME_CONSTANT, 1)
    gain *= time_constant
    z = tree.add(tree.add(x, update), normal, gain)
    new_x = operator.apply_prox(z, gain if axes is None else 1.0)

    can_estimate = (update_norm > _MIN_UPDATE_ULPS * tree.get_eps(x) * x_norm) & (direction_norm > 0)
    estimate = tree.scale(tree.subtract(z, new_x), 1 / jnp.where(can_estimate, gain, 1))
    # Without this limit, a start far outside the set would act as a huge gradient and persist in the optimizer's state.
    max_norm = jnp.where(can_estimate, _MAX_NORMAL_GROWTH * (normal_norm + direction_norm), 1)
    (estimate_norm,) = compute_l1_norms(estimate)
    estimate = tree.scale(estimate, max_norm / jnp.maximum(max_norm, estimate_norm))
    return new_x, tree.where(can_estimate, estimate, normal)


def _round_update_into_bounds(x: Array, new_x: Array, lower: Array, upper: Array) -> Array:
    """Returns `new_x - x` in the dtype of `x`, adjusted so that adding it to `x` rounds to within the bounds."""
    info = jnp.finfo(x.dtype)
    is_low_precision = x.dtype != new_x.dtype
    has_narrower_range = info.nexp < jnp.finfo(new_x.dtype).nexp
    subnormal_spacing = float(info.smallest_subnormal) if has_narrower_range else 0.0

    def reduce_precision(value: Array) -> Array:
        # XLA may keep excess precision through a cast, but not through this operation.
        return lax.reduce_precision(value, info.nexp, info.nmant) if is_low_precision else value

    def round_to_dtype(value: Array) -> Array:
        if not subnormal_spacing:
            return reduce_precision(value)
        # reduce_precision flushes subnormal numbers to zero, and those of float16 are as large as ordinary updates.
        is_subnormal = abs(value) < float(info.tiny)
        subnormal = jnp.round(value / subnormal_spacing) * subnormal_spacing
        return jnp.where(is_subnormal, subnormal, reduce_precision(value))

    def shift_inward(value: Array, resulting_x: Array) -> Array:
        """Moves `value` to the adjacent float in the feasible direction, where `resulting_x` violates a bound."""
        spacing = abs(value) * (_SPACING_FACTOR * float(info.eps))
        sign = jnp.where(resulting_x < lower, 1, jnp.where(resulting_x > upper, -1, 0))
        shift = sign * (jnp.maximum(spacing, subnormal_spacing) if subnormal_spacing else spacing)
        return round_to_dtype(value + shift * (lower < upper))

    working_x = x.astype(new_x.dtype)
    if is_low_precision:
        new_x = shift_inward(round_to_dtype(new_x), round_to_dtype(new_x))
    update = round_to_dtype(new_x - working_x)
    return shift_inward(update, round_to_dtype(working_x + update)).astype(x.dtype)
