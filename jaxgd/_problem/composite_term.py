"""One term h(c(x)) of a problem: a functional constraint c(x) ∈ S, or a penalty on c(x)."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxgd._jaxpr.analysis import infer_polynomial_degree
from jaxgd._jaxpr.closure import ClosureConverted
from jaxgd._linalg.matrix import Matrix
from jaxgd._linalg.randomized import PROBE_COUNT, sample_uniform
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._prox.maps import Composition, InnerMap
from jaxgd._utils import tree
from jaxgd._utils.layout import Layout
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree
from jaxgd.sets._base import FunctionalConstraint


class CompositeTerm(Node):
    """h(c(x)), where `function` is c between flat vectors and `geometry` is h in the space of c's output.

    `name` identifies the term in error messages.
    """

    static = ("name", "is_affine")

    def __init__(self, name: str, composition: Composition, layout: Layout) -> None:
        self.name = name
        x = jax.ShapeDtypeStruct((layout.size,), tree.get_working_dtype(layout.leaves))
        self.function, abstract_output = _flatten_map(composition.map, layout, x)
        self.is_affine = self.has_explicit_jacobian or infer_polynomial_degree(self.function, x) == 1

        output = tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), abstract_output)
        if isinstance(composition, FunctionalConstraint):
            self.geometry = ProxTerm(output, constraint=composition.operator, penalty=None)
        else:
            self.geometry = ProxTerm(output, constraint=None, penalty=composition.operator)
        try:
            _apply_unit_prox.eval_shape(self.geometry, jax.ShapeDtypeStruct((self.size,), x.dtype))
        except ValueError as error:
            shapes = tree.map(jnp.shape, output)
            # The operator's message calls its argument x, which here is the output of the map.
            cause = re.sub(r"\bx(?='s\b| has\b)", "the output", str(error))
            raise ValueError(
                f"In {name}, an output of shape {shapes} is incompatible with {composition!r}: {cause}"
            ) from None

    @property
    def size(self) -> int:
        return self.geometry.layout.size

    @property
    def has_explicit_jacobian(self) -> bool:
        return isinstance(self.function, Matrix)

    def flatten_multipliers(self, multipliers: Tree) -> Array:
        """Returns the user's multipliers for this term as one vector, after checking them against the map's output."""
        layout = self.geometry.layout
        name = self.name.replace("subject_to", "multipliers", 1)
        multipliers = tree.convert_to_floats(multipliers, name)
        actual_shapes = tree.map(jnp.shape, multipliers)
        expected_shapes = tree.map(lambda leaf: leaf.shape, layout.abstract_tree)
        if actual_shapes != expected_shapes:
            raise ValueError(f"{name} must have the shape of its map's output, {expected_shapes}, not {actual_shapes}.")
        vector = layout.flatten(multipliers)
        if not tree.is_traced(vector) and not np.isfinite(vector).all():
            raise ValueError(f"{name} must be finite, but contains NaN or inf.")
        return vector

    def compute_vjp(self, x: Array, cotangent: Array) -> Array:
        if isinstance(self.function, Matrix):
            return self.function.compute_vjp(cotangent)
        _, pullback = jax.vjp(self.function, x)
        return pullback(cotangent)[0]

    def compute_jacobian_norms(self, x: Array, scaling: Array, axis: int, order: float, seed: ArrayLike) -> Array:
        """Returns the row norms of J·diag(scaling) if `axis` is 1, or the column norms of diag(scaling)·J if 0.

        J is the Jacobian at `x`. Unless it is explicit, `order` is ignored, and l2 norms are estimated from products.
        """
        max_scaling = jnp.maximum(jnp.max(scaling), jnp.finfo(x.dtype).tiny)
        if isinstance(self.function, Matrix):
            return max_scaling * self.function.compute_norms(scaling / max_scaling, axis, order)
        compute_vjp = functools.partial(self.compute_vjp, x)

        def compute_jvp(tangent: Array) -> Array:
            # The transpose of the VJP, which unlike jax.jvp also works through a custom_vjp.
            _, pullback = jax.vjp(compute_vjp, jnp.zeros(self.size, x.dtype))
            return pullback(tangent)[0]

        if scaling.size <= PROBE_COUNT:
            probes = jnp.eye(scaling.size, dtype=x.dtype)
        else:
            probes = sample_uniform(seed, (PROBE_COUNT, scaling.size), x.dtype) / PROBE_COUNT**0.5
        products = jax.vmap(compute_jvp if axis == 1 else compute_vjp)(probes * (scaling / max_scaling))
        return max_scaling * jnp.linalg.norm(products, axis=0)


def _flatten_map(
    inner_map: InnerMap, layout: Layout, x: jax.ShapeDtypeStruct
) -> tuple[Matrix | ClosureConverted, Tree]:
    """Returns `inner_map` as a function between flat vectors, and the shapes and dtypes of its output pytree."""
    matrix = inner_map.matrix
    if matrix is not None and matrix.shape[1:] == (x.size,) and not tree.is_complex((matrix, layout.leaves)):
        function = Matrix(matrix, x.dtype)
        output = jax.eval_shape(lambda inner_map, x: inner_map(x), inner_map, layout.abstract_tree)
        return function, jax.ShapeDtypeStruct(output.shape, x.dtype)

    output_layouts = []  # recorded while tracing, to avoid a second trace of the user's function

    def evaluate_flat(x: Array) -> Array:
        output = tree.cast_floats(inner_map(layout.unflatten(x)), x.dtype)
        output_layouts.append(Layout.from_tree(output))
        return output_layouts[0].flatten(output)

    converted = ClosureConverted(evaluate_flat, x, source=inner_map.function or evaluate_flat)
    return converted, output_layouts[0].abstract_tree


@jax.jit
def _apply_unit_prox(geometry: ProxTerm, output: Array) -> Array:
    """Applies `prox`. It is only traced, to check the shape of `output`, and `jit` caches the trace."""
    return geometry.prox(output, 1.0)
