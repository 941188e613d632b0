"""The general constraints of `constrain`.

`init` has no batch on which to call the maps, so the shapes of the multipliers are inferred from the sets' bounds.
"""

import contextlib
import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxgd._backend import sharding
from jaxgd._backend.precision import use_full_precision
from jaxgd._prox.operator import Operator, TreeOperator
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.transforms._multipliers import MultiplierState, TargetSets, parse_convex_constraints, update_multipliers
from jaxgd.transforms._paths import select_trainable


class TransformConstraints:
    """The constraints map(params, batch) ∈ S that `subject_to` specifies."""

    def __init__(self, subject_to: Tree) -> None:
        self.by_name, self.structure = parse_convex_constraints(subject_to)
        self.bound_shapes = [_infer_bound_shapes(constraint.operator) for constraint in self.by_name.values()]

    @property
    def is_empty(self) -> bool:
        return not self.by_name

    def create_state(self, params: Tree) -> MultiplierState:
        float_leaves = [leaf for leaf in tree.leaves(tree.map(jnp.asarray, params)) if tree.is_float(leaf)]
        dtype = tree.get_working_dtype(float_leaves)
        return self._make_target_sets(dtype).create_initial_state(self.bound_shapes, dtype)

    def update_multipliers(
        self, state: MultiplierState, params: Tree, gradients: Tree, batch: Tree | None
    ) -> tuple[Tree, MultiplierState]:
        """Returns Jᵀλ for the parameters that have a gradient, and the new state."""

        def evaluate_maps(trainable: Tree) -> list[Tree]:
            all_params = tree.map(
                lambda leaf, frozen: frozen if leaf is None else leaf,
                trainable,
                params,
                is_leaf=lambda leaf: leaf is None,
            )
            return sharding.call_with_auto_axes(lambda outputs: outputs, self._evaluate_maps(all_params, batch))

        trainable = tree.map(jnp.asarray, select_trainable(params, gradients))
        targets = self._make_target_sets(state.controller.last.dtype)
        constraint_gradient, state = update_multipliers(targets, state, evaluate_maps, trainable, gradients)
        return tree.map(jnp.conj, constraint_gradient), state  # optax expects the conjugate of JAX's gradient

    def _make_target_sets(self, dtype: DTypeLike) -> TargetSets:
        outputs = tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype), self.bound_shapes)
        return TargetSets([constraint.operator for constraint in self.by_name.values()], outputs, self.structure)

    def _evaluate_maps(self, params: Tree, batch: Tree | None) -> list[Tree]:
        """Returns the output of each map, after validating it against the shape of its bound."""
        outputs = []
        for (name, constraint), bound_shapes in zip(self.by_name.items(), self.bound_shapes, strict=True):
            # A function is part of the user's model, so it keeps the matmul precision that the user chose.
            with use_full_precision() if constraint.map.function is None else contextlib.nullcontext():
                output = constraint.map(params) if batch is None else constraint.map(params, batch)
            actual, expected = tree.map(jnp.shape, (output, bound_shapes))
            if actual != expected:
                raise ValueError(
                    f"The map of {name} returns shape {actual}, but its bound has shape {expected}, which is also the "
                    "shape of its multipliers. Give the bound the output's shape, as in AtMost(jnp.full(shape, b)), "
                    "or use S + jnp.zeros(shape) for a set without bounds."
                )
            if tree.is_complex(output):
                raise TypeError(f"The map of {name} must be real. Return its real and imaginary parts.")
            outputs.append(output)
        return outputs


def _infer_bound_shapes(operator: Operator) -> Tree:
    """Returns the broadcast shapes of a set's per-entry parameters: its bounds, centre or offset."""
    if isinstance(operator, TreeOperator):
        return tree.map(_infer_bound_shapes, operator.parts, is_leaf=lambda node: hasattr(node, "per_entry"))
    parameters = [getattr(operator, name) for name in operator.per_entry if getattr(operator, name) is not None]
    operand_shapes = map(_infer_bound_shapes, operator.get_operands())
    scalar = jax.ShapeDtypeStruct((), jnp.float32)
    return functools.reduce(_broadcast_shape_trees, [*parameters, *operand_shapes], scalar)


def _broadcast_shape_trees(first: Tree, second: Tree) -> Tree:
    """Returns the broadcast shapes of two pytrees, one of which is a prefix of the other."""

    def broadcast_leaves(a: Tree, b: Tree) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(jnp.broadcast_shapes(jnp.shape(a), jnp.shape(b)), jnp.float32)

    prefix, full = sorted((first, second), key=lambda shapes: jax.tree.structure(shapes).num_nodes)
    return tree.map(broadcast_leaves, jax.tree.broadcast(prefix, full), full)
