"""The composition h(c(x)) of a set or a penalty h with a function or a matrix c, which `h.of(c)` creates."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgd._backend import promotion
from jaxgd._utils import input_conversion, tree
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree


class InnerMap(Node):
    """The map c: `function(x, *args)`, or `matrix @ x`. The other of those two attributes is None."""

    matrix: Any  # an Array or a BCOO

    def __init__(self, source: Any, args: tuple[Any, ...]) -> None:
        self.args = input_conversion.map_named_leaves(
            input_conversion.convert_argument, tree.convert_lists_to_arrays(args), "The map's args"
        )
        if callable(source):
            # Partial makes a plain function a pytree with no leaves, which can be an argument of `jit`.
            self.function = jax.tree_util.Partial(source) if jax.tree_util.all_leaves([source]) else source
            self.matrix = None
        else:
            self.function = None
            self.matrix = _convert_to_matrix(source)
            if args:
                raise TypeError(f"map is a matrix, so it takes no args, but got {len(args)}.")

    def __call__(self, x: Tree, *extra_args: Tree) -> Tree:
        """Returns c(x) as floats. A function receives `extra_args` before its own `args`; a matrix ignores them."""
        if self.function is None:
            return tree.cast_floats(self.matrix, tree.get_working_dtype(x)) @ self._as_matrix_operand(x)
        with promotion.use_caller_rules():
            output = self.function(x, *extra_args, *tree.map(_convert_numpy_array, self.args))
        if output is None:
            raise TypeError("map must return an array or a pytree of arrays, but returned None.")
        if any(jnp.result_type(leaf) == jnp.bool_ for leaf in tree.leaves(output)):
            raise TypeError("map returned booleans, which have no gradient. For g(x) <= b, write sets.AtMost(b).of(g).")
        if _is_scalar_sequence(output):
            output = jnp.stack([jnp.asarray(item) for item in output])
        return tree.convert_to_floats(output, "A map's output")

    def _as_matrix_operand(self, x: Tree) -> Array:
        """Returns `x` if it is a matrix with a matching number of rows, and otherwise all its entries as a vector."""
        column_count = self.matrix.shape[-1]
        if isinstance(x, jax.Array) and x.ndim == 2 and len(x) == column_count:
            return x
        if tree.size(x) != column_count:
            raise ValueError(
                f"A matrix of shape {self.matrix.shape} cannot multiply x of shape {tree.map(jnp.shape, x)}."
            )
        return tree.ravel(x)


def _convert_numpy_array(leaf: Any) -> Any:
    is_numeric_array = isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OUS"
    return jnp.asarray(leaf) if is_numeric_array else leaf


def _is_scalar_sequence(output: Tree) -> bool:
    if not isinstance(output, list | tuple) or not output:
        return False
    return all(jnp.ndim(leaf) == 0 for leaf in tree.leaves(output)) and jax.tree_util.all_leaves(output)


def _convert_to_matrix(source: Any) -> Any:
    """Returns `source` as a BCOO or a float array, with one or two axes."""
    matrix = input_conversion.convert_argument(source, "The map")
    if hasattr(matrix, "to_bcoo"):
        matrix = matrix.to_bcoo()
    if not hasattr(matrix, "indices"):
        with jax.ensure_compile_time_eval():
            matrix = tree.convert_to_floats(matrix, "A map that is not a function")
    if getattr(matrix, "ndim", None) not in (1, 2):
        raise TypeError(f"map must be a function or a matrix, but got {source!r}.")
    return matrix


class Composition(Node):
    """`operator`, a set or a penalty, applied to `map(x)`."""

    def __init__(self, operator: Any, source: Any, args: tuple[Any, ...]) -> None:
        self.operator = operator
        self.map = InnerMap(source, args)

    def __repr__(self) -> str:
        return f"{self.operator!r}.of({'a matrix' if self.map.function is None else 'a function'})"
