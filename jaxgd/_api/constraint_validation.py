"""Rejects a `constraint` function that is not a projection: a solver would converge to one of its fixed points.

The projection P onto any closed set has these properties, which are tested at a few deterministic probe points:

    P(P(x) + t·(x − P(x))) = P(x) for 0 ≤ t ≤ 1,    ‖x − P(x)‖ ≤ ‖x − P(y)‖ for all y.
"""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgd._backend import jit_cache
from jaxgd._jaxpr.closure import ClosureConverted
from jaxgd._problem.path_patterns import resolve_constraint
from jaxgd._problem.problem import as_start_point
from jaxgd._utils import tree
from jaxgd._utils.layout import Layout
from jaxgd._utils.tree import Tree
from jaxgd.sets import Intersection, Product, Projection, Set

_ADVICE = (
    "A function given as constraint= must return the nearest feasible point to x. Write bounds as sets.Box, "
    "linear constraints as sets.Polyhedron(A, lower, upper), a quadratic one as sets.Ellipsoid, and intersect them "
    "with &. For any other g(x) >= 0, pass subject_to=sets.AtLeast(0).of(g)."
)
# The error allowed to an iterative projection, relative to the projection distance or the size of the set.
_RELATIVE_TOLERANCE = 0.01
_ROUNDING_ULPS = 256  # the rounding error allowed, in units in the last place of a point's norm
_PROBE_SCALES = 0.3, -3.0, 30.0  # around x0 and around 0, so that most sets contain some probes and exclude others


def validate_start_and_constraint(x0: Tree, constraint: Tree) -> Tree:
    """Returns `x0` as floats, and raises if a function in `constraint` is not a projection.

    A traced test cannot raise, so then the returned `x0` is NaN, which makes the solve fail.
    """
    x0 = as_start_point(x0)
    if any(map(_is_scipy_constraint, tree.leaves(constraint, _is_scipy_constraint))):
        raise TypeError(f"constraint is in SciPy's format, which jaxgd does not support. {_ADVICE}")
    for function, x in _iterate_user_projections(resolve_constraint(constraint, x0), tree.cast_to_working_dtype(x0)):
        layout = Layout.from_tree(x)
        abstract_x = jax.ShapeDtypeStruct((layout.size,), tree.get_working_dtype(x))
        project = ClosureConverted(functools.partial(_project_vector, function, layout), abstract_x, source=function)
        is_invalid = _violates_projection_properties(*lax.stop_gradient((project, x)))
        if tree.is_traced(is_invalid):
            x0 = tree.fill_nan_unless(~is_invalid, x0)
        elif is_invalid:
            raise ValueError(
                "constraint is not a projection: P(P(x)) differs from P(x), or a feasible point is nearer to x than "
                f"P(x). {_ADVICE}"
            )
    return x0


def _is_scipy_constraint(node: object) -> bool:
    if isinstance(node, dict):
        return isinstance(node.get("type"), str) and "fun" in node
    return hasattr(node, "lb") and hasattr(node, "ub") and not callable(node)


def _iterate_user_projections(constraint: Set, x: Tree) -> Iterator[tuple[Callable[[Tree], Tree], Tree]]:
    """Yields each user-defined projection in `constraint`, with the subtree of `x` that it applies to."""
    if not tree.size(x) or not constraint.has_component(lambda part: isinstance(part, Projection)):
        return
    if isinstance(constraint, Intersection):
        for member in constraint.get_member_sets():
            yield from _iterate_user_projections(member, x)
    elif isinstance(constraint, Product):
        for member, child in zip(constraint.split_by_child(x) or (), tree.flatten_one_level(x)[0], strict=True):
            yield from _iterate_user_projections(member, child)
    elif isinstance(constraint, Projection):
        yield constraint.function, x
    else:
        yield lambda x: tree.cast_floats(constraint, tree.get_working_dtype(x)).apply_prox(x), x


def _project_vector(function: Callable[[Tree], Tree], layout: Layout, vector: Array) -> Array:
    """Applies the user's `function` to a flattened point, and validates the dtypes and shapes of its result."""
    x = layout.unflatten(vector)
    projected = function(x)
    if any(jnp.result_type(leaf) == jnp.bool_ for leaf in tree.leaves(projected)):
        raise ValueError(f"constraint is not a projection: it returns booleans. {_ADVICE}")
    projected = tree.convert_to_floats(projected, "The projection's result")
    expected = tree.map(jnp.shape, x)
    actual = tree.map(jnp.shape, projected)
    if expected != actual:
        raise ValueError(
            f"constraint must preserve the structure and shapes of x, {expected}, but returned {actual}. {_ADVICE}"
        )
    return layout.flatten(projected)


def _make_probe_points(x: Array) -> Array:
    """Returns a matrix whose rows are `x`, points around `x`, and points around 0."""
    direction = jnp.cos(jnp.arange(1, x.size + 1, dtype=x.dtype) ** 2)
    offsets = jnp.outer(jnp.array(_PROBE_SCALES, x.dtype), direction)
    # A function that only rescales x maps sparser probes to nearer feasible points, which exposes it.
    offsets = jnp.concatenate([offsets, offsets * direction**8])
    return jnp.concatenate([x[None], x - jnp.max(abs(x)) * offsets[: len(_PROBE_SCALES)], offsets])


@jit_cache.jit
def _violates_projection_properties(project: ClosureConverted, x0: Tree) -> Array:
    """Returns whether a probe violates one of the module's properties. A NaN result is not a violation."""
    x = Layout.from_tree(x0).flatten(x0)
    points = _make_probe_points(x)

    def project_along_segment(point: Array) -> Array:
        """Returns P(point), P of the midpoint between the two, and P of that result. All three should be equal."""

        def step(previous: Array, fraction: Array) -> tuple[Array, Array]:
            projected = project(previous + fraction * (point - previous))
            return projected, projected

        return lax.scan(step, jnp.zeros_like(point), jnp.array([1, 0.5, 0], x.dtype))[1]

    projected, from_midpoint, reprojected = lax.map(project_along_segment, points).swapaxes(0, 1)
    norm = functools.partial(jnp.linalg.norm, axis=-1)
    distance = norm(points - projected)
    rounding_error = _ROUNDING_ULPS * tree.get_eps(x) * (norm(points) + norm(projected))
    tolerance = _RELATIVE_TOLERANCE * jnp.minimum(distance, jnp.nanmax(norm(projected))) + rounding_error
    # A fixed point need not be feasible, so it is excluded: x / (‖x‖ + 1e-12) maps 0 to itself.
    margin = jnp.where(distance > 0, rounding_error, jnp.inf)
    min_distance = lax.map(lambda point: jnp.nanmin(norm(point - projected) + margin), points)
    errors = jnp.stack([norm(from_midpoint - projected), norm(reprojected - from_midpoint), distance - min_distance])
    return jnp.any(errors > tolerance)
