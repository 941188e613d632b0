"""The user's objective, closure-converted to a function of one real vector."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgd._backend import promotion, sharding
from jaxgd._jaxpr.closure import ClosureConverted
from jaxgd._utils import input_conversion, tree
from jaxgd._utils.layout import Layout
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree

_RESIDUALS_ADVICE = "To minimise the sum of squares of residuals, use jaxgd.least_squares."


def is_dynamic_leaf(leaf: Any) -> bool:
    """Returns whether a leaf of `args` is traced, so that a new value needs no recompilation. Others are static."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OUS"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | float | complex)


class Objective(Node):
    """`fun(x, *extra_args, *args)` as a function of the solver's flat vector and of `extra_args`.

    `example_args` gives the shapes and dtypes of `extra_args`. `source` is the user's function, if `fun` wraps one.
    """

    def __init__(
        self,
        fun: Callable[..., Any],
        x0: Tree,
        args: tuple[Any, ...],
        has_aux: bool,
        *example_args: Tree,
        source: Callable[..., Any] | None = None,
    ) -> None:
        if not callable(fun):
            raise TypeError(f"The objective must be a function, not {fun!r}.")
        sharding.require_shard_invariant(x0, "x0")
        args = input_conversion.map_named_leaves(
            input_conversion.convert_argument, tree.convert_lists_to_arrays(args), "args"
        )
        layout = Layout.from_tree(x0)
        arg_leaves, arg_structure = jax.tree.flatten(args)
        self.dynamic_args = [leaf for leaf in arg_leaves if is_dynamic_leaf(leaf)]

        def evaluate_flat(x: Array, dynamic_args: list[Array], *extra_args: Tree) -> tuple[Array, Tree]:
            remaining = iter(dynamic_args)
            args = arg_structure.unflatten([next(remaining) if is_dynamic_leaf(leaf) else leaf for leaf in arg_leaves])
            point = layout.unflatten(x)
            with promotion.use_caller_rules():
                output = fun(point, *extra_args, *args)
            if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
                raise TypeError("With has_aux=True, the objective must return a pair (value, aux).")
            value, aux = output if has_aux else (output, None)
            sharding.require_shard_invariant(value, "The objective")
            return self._convert_output(value, x.dtype), aux

        abstract_x = jax.ShapeDtypeStruct((layout.size,), tree.get_working_dtype(x0))
        self.function = ClosureConverted(
            evaluate_flat, abstract_x, self.dynamic_args, *example_args, source=source or fun
        )

    def _convert_output(self, value: Any, dtype: np.dtype) -> Array:
        """Validates the output of the user's function while it is traced, and returns it as one array."""
        return _check_real_scalar(value).astype(dtype)

    @property
    def is_known_smooth(self) -> bool:
        return self.function.is_known_smooth

    @property
    def has_forward_mode(self) -> bool:
        return self.function.has_forward_mode

    def evaluate_with_aux(self, x: Array, *extra_args: Tree) -> tuple[Array, Tree]:
        return self.function(x, self.dynamic_args, *extra_args)

    def __call__(self, x: Array, *extra_args: Tree) -> Array:
        return self.evaluate_with_aux(x, *extra_args)[0]


def _check_real_scalar(value: Any) -> Array:
    if isinstance(value, tuple | list | dict) or value is None:
        raise TypeError(
            f"The objective must return a scalar, not a {type(value).__name__}. For (value, aux), pass has_aux=True. "
            + _RESIDUALS_ADVICE
        )
    if jnp.shape(value):
        raise TypeError(
            f"The objective must return a scalar, but returned shape {jnp.shape(value)}. {_RESIDUALS_ADVICE}"
        )
    if jnp.iscomplexobj(value):
        raise TypeError("The objective must return a real value, but returned a complex one.")
    return jnp.asarray(value)
