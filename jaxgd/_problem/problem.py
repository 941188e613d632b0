"""The composite problem that a method solves, min f(x) + h(x) over x in S, and the records of its evaluated points.

f is the objective, h the penalty and S the constraint set. All are functions of one flat real vector.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import PyTreeDef

from jaxgd._backend import jit_cache, scalar_packing
from jaxgd._jaxpr.analysis import linearize_gradient
from jaxgd._jaxpr.closure import ClosureConverted
from jaxgd._jaxpr.dependence import may_depend_on_first_input
from jaxgd._problem.constraints import AugmentedObjective
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree

ULP_FACTOR = 8  # units in the last place by which two evaluations of an objective at nearly equal points may differ


class Point(NamedTuple):
    """An evaluated point."""

    x: Array
    value: Array  # f(x) + h(x)
    penalty: Array  # h(x)
    gradient: Array  # ∇f(x)

    @classmethod
    def create_unevaluated(cls, x: Array) -> "Point":
        """Returns a placeholder at `x` with an infinite value, which is worse than any evaluated point."""
        return cls(
            x=x, value=jnp.full((), jnp.inf, x.dtype), penalty=jnp.zeros((), x.dtype), gradient=jnp.zeros_like(x)
        )


class Secant(NamedTuple):
    """Scalars of the secant pair s = x₁ − x₀, y = g₁ − g₀ of two points, where g is ∇f and so excludes the penalty."""

    directional_derivative: Array  # g₀·s
    s_dot_y: Array
    rounding_scale: Array  # Σ (|g₀| + |g₁|)(|x₁| + |s|), which scales the rounding error of the two fields above
    x_l1_norm: Array  # ‖x₁‖₁
    gradient_l1_norm: Array  # ‖g₁‖₁
    value_sensitivity: Array  # ‖g₀ ∘ x₀‖, which scales the effect on f of rounding x
    step_norm: Array  # ‖s‖
    curvature: Array  # s·y / ‖s‖²; NaN if s = 0
    lipschitz_estimate: Array  # ‖y‖ / ‖s‖, with y restricted to the entries where s ≠ 0

    @classmethod
    def from_points(cls, old: Point, new: Point) -> "Secant":
        """Computes the fields in two fused passes: one for dot products and l1 norms, and one for l2 norms."""

        def compute_first_pass_terms(x: Array, g: Array, old_x: Array, old_g: Array) -> tuple[Array, ...]:
            s = x - old_x
            y = g - old_g
            rounding_terms = (abs(old_g) + abs(g)) * (abs(s) + abs(x))
            return old_g * s, y * s, abs(old_g * old_x), rounding_terms, abs(x), abs(g), abs(s), abs(y)

        directional_derivative, s_dot_y, gx_l1, rounding_scale, x_l1, g_l1, s_l1, y_l1 = tree.sum_terms_fused(
            compute_first_pass_terms, new.x, new.gradient, old.x, old.gradient
        )

        def compute_scaled_squares(s: Array, y: Array, gx: Array) -> tuple[Array, ...]:
            # Each vector is divided by its l1 norm, so that the squares stay within the range of a float.
            vectors_and_norms = ((s, s_l1), (jnp.where(s == 0, 0, y), y_l1), (gx, gx_l1))
            return tuple(jnp.where(l1 == 0, 0, vector / l1) ** 2 for vector, l1 in vectors_and_norms)

        s_squares, y_squares, gx_squares = tree.sum_terms_fused(
            compute_scaled_squares, new.x - old.x, new.gradient - old.gradient, old.gradient * old.x
        )
        step_norm = s_l1 * jnp.sqrt(s_squares)
        curvature = jnp.sign(s_dot_y) * (jnp.sqrt(abs(s_dot_y)) / step_norm) ** 2
        lipschitz_estimate = y_l1 * jnp.sqrt(y_squares) / step_norm
        value_sensitivity = gx_l1 * jnp.sqrt(gx_squares)
        value_sensitivity, step_norm, curvature, lipschitz_estimate = scalar_packing.materialize_scalars(
            (value_sensitivity, step_norm, curvature, lipschitz_estimate)
        )
        return cls(
            directional_derivative=directional_derivative,
            s_dot_y=s_dot_y,
            rounding_scale=rounding_scale,
            x_l1_norm=x_l1,
            gradient_l1_norm=g_l1,
            value_sensitivity=value_sensitivity,
            step_norm=step_norm,
            curvature=curvature,
            lipschitz_estimate=lipschitz_estimate,
        )


def estimate_rounding_error(value: Array, value_sensitivity: Array) -> Array:
    """Returns the error of an objective value that results from rounding both the value and x."""
    return ULP_FACTOR * tree.get_eps(value) * (abs(value) + value_sensitivity)


def compute_length_scale(x: Array, initial_iterate: Array) -> Array:
    """Returns a typical norm of x for the problem. It is positive even if the solution or the start is 0."""
    length = jnp.maximum(tree.norm(x), tree.norm(x - initial_iterate) / 100)
    return jnp.where(length > 0, length, 1)


def as_start_point(x0: Tree) -> Tree:
    """Converts `x0` to a pytree of float arrays. Raises ValueError if it has no entries."""
    x0 = tree.convert_to_floats(x0, "x0")
    if not tree.size(x0):
        raise ValueError("x0 has no entries.")
    return x0


def perturb_start_point(x0: Array) -> Array:
    """Returns a point near `x0`, toward the interior of most sets, for use if f or ∇f is not finite at `x0`."""
    positive_direction = (1.5 + jnp.cos(jnp.arange(x0.size, dtype=x0.dtype))) / x0.size
    max_magnitude = jnp.max(abs(x0))
    return 0.999 * x0 + 1e-4 * jnp.where(max_magnitude > 0, max_magnitude, 1) * positive_direction


class Smoothness(enum.Enum):
    """The smoothness class of an objective, as inferred from its jaxpr."""

    SMOOTH = enum.auto()
    PIECEWISE_SMOOTH = enum.auto()  # it has curvature, and may have nonsmooth points
    PIECEWISE_LINEAR = enum.auto()  # its Hessian is 0 wherever it exists
    UNKNOWN = enum.auto()  # the objective has no second derivative, or the projection no first derivative


class Problem(NamedTuple):
    """An objective f with a proximal term, and optionally terms on functions of x, which the methods here exclude."""

    objective: Any  # a callable pytree; its `value_and_grad`, if it has one, replaces autodiff
    geometry: ProxTerm
    constraint_system: Any = None  # a ConstraintSystem, or None

    def make_augmented_problem(self, multipliers: Array, penalty_parameters: Array) -> "Problem":
        """Returns the subproblem whose objective is the augmented Lagrangian, and which has no constraint system."""
        lagrangian = AugmentedObjective(self.objective, self.constraint_system, multipliers, penalty_parameters)
        return Problem(objective=lagrangian, geometry=self.geometry)

    def evaluate(self, x: Array) -> Point:
        value_and_grad = getattr(self.objective, "value_and_grad", jax.value_and_grad(self.objective))
        value, gradient = value_and_grad(x)
        penalty = self.geometry.evaluate_penalty(x)
        return Point(x=x, value=value + penalty, penalty=penalty, gradient=gradient)

    def compute_value(self, x: Array) -> Array:
        """Returns f(x) + h(x)."""
        return self.objective(x) + self.geometry.evaluate_penalty(x)

    def make_hessian_product(self, x: Array) -> Callable[[Array], Array]:
        """Returns v ↦ ∇²f(x)·v. Entries that are not finite, as on the boundary of f's domain, are replaced by 0."""
        _, hessian_product = linearize_gradient(self.objective, x)

        def compute_finite_product(v: Array) -> Array:
            product = hessian_product(v)
            return jnp.where(jnp.isfinite(product), product, 0)

        return compute_finite_product

    def classify_smoothness(self, function: ClosureConverted | AugmentedObjective) -> Smoothness:
        """Returns the smoothness class. `function` is the user's function, from which `objective` is built."""
        if function.is_known_smooth and not self.geometry.is_user_defined:
            return Smoothness.SMOOTH
        leaves, structure = jax.tree.flatten(self)
        return _classify_by_tracing(structure, tuple(map(jax.typeof, leaves)), function.is_known_smooth)


@functools.lru_cache(maxsize=jit_cache.MAX_CACHED_EXECUTABLES)
def _classify_by_tracing(structure: PyTreeDef, abstract_leaves: tuple[Any, ...], is_known_smooth: bool) -> Smoothness:
    """Traces the Hessian product of a flattened problem. If that does not depend on its vector, the Hessian is 0."""

    def compute_hessian_product(v: Array, x: Array, leaves: tuple[Array, ...]) -> Array:
        problem = structure.unflatten(leaves)
        if problem.geometry.is_user_defined:
            jax.linearize(lambda z: problem.geometry.prox(z, 1.0), x)  # raises if it has no derivative
        return jax.vmap(problem.make_hessian_product(x))(v[None])

    layout = structure.unflatten(abstract_leaves).geometry.layout
    x = jax.ShapeDtypeStruct((layout.size,), tree.get_working_dtype(layout.leaves))
    try:
        jaxpr = jax.make_jaxpr(compute_hessian_product)(x, x, abstract_leaves).jaxpr
    except (TypeError, ValueError, NotImplementedError):  # callbacks and some custom rules lack these derivatives
        return Smoothness.UNKNOWN
    if is_known_smooth:
        return Smoothness.SMOOTH
    return Smoothness.PIECEWISE_SMOOTH if may_depend_on_first_input(jaxpr) else Smoothness.PIECEWISE_LINEAR
