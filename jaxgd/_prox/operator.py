"""The protocol that sets and penalties share: a function h with the proximal map argmin step · h(y) + ‖y − x‖² / 2.

The proximal map of a block-separable function applies block by block. `SliceOperator` does that for the slices of an
array, and `TreeOperator` for the parts of a pytree.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgd._backend import sharding
from jaxgd._backend.precision import with_library_config
from jaxgd._utils import tree, validation
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree

ParameterCheck = tuple[Tree, str]
"""A pytree of booleans that must all be true, and the requirement as an error message states it."""

ParameterMap = Callable[[Tree, str], Tree]
"""Maps a parameter's value and name to its new value."""

# The methods by which a class can define its proximal map.
_PROX_METHOD_NAMES = frozenset({"_compute_diagonal_prox", "_compute_prox", "project", "shrink"})


def make_finite_check(parameter: Tree, name: str) -> ParameterCheck:
    return tree.map(lambda leaf: abs(leaf) < jnp.inf, parameter), f"{name} must be finite"


def make_non_negative_check(parameter: Tree, name: str) -> ParameterCheck:
    return tree.map(lambda leaf: (leaf >= 0) & (leaf < jnp.inf), parameter), f"{name} must be finite and at least 0"


def compute_reference_step(steps: Tree) -> Array:
    """Returns √(max · min) of `steps`. Dividing by it keeps them far from both overflow and underflow."""
    steps = lax.stop_gradient(steps)
    return jnp.sqrt(tree.find_max(steps)) * jnp.sqrt(-tree.find_max(tree.scale(steps, -1)))


def is_built_in(op: "Operator") -> bool:
    """Returns whether jaxgd defines the class of `op`. A user's subclass may override any behaviour."""
    return type(op).__module__.startswith("jaxgd.")


def _is_operator(node: Any) -> bool:
    return isinstance(node, Operator)


class Operator(Node):
    """A function h, defined by its proximal map. For a set, h is the indicator function: 0 inside, infinite outside."""

    per_slice: ClassVar[tuple[str, ...]] = ()
    """Names of the scalar parameters. Under `along`, an array gives one value for each slice."""
    per_entry: ClassVar[tuple[str, ...]] = ()
    """Names of the parameters that are shaped like x."""
    supports_complex: ClassVar[bool] = True
    requires_entries: ClassVar[bool] = False  # the domain of h is empty if x has no entries
    is_leafwise: ClassVar[bool] = False  # h is separable over the arrays of a pytree
    is_entrywise: ClassVar[bool] = False  # h is separable over the entries too

    def apply_prox(self, x: Tree, step: ArrayLike = 1.0, steps: Tree = None) -> Tree:
        """Returns argmin h(y) + Σ (yᵢ − xᵢ)² / (2·step) in x's precision, or NaN if a parameter is invalid.

        `steps`, positive and shaped like x, replaces `step` by one step size for each entry: a diagonal metric.
        """
        self.validate_point(x)
        if not tree.size(x):
            self.validate_empty_point(x)
            return x
        y = self._compute_prox(x, step) if steps is None else self._compute_diagonal_prox(x, steps)
        return self.fill_nan_if_invalid(y)

    def _compute_prox(self, x: Tree, step: ArrayLike) -> Tree:
        raise NotImplementedError

    def _compute_diagonal_prox(self, x: Tree, steps: Tree) -> Tree:
        raise NotImplementedError(f"{self!r} has no proximal map in a diagonal metric.")

    def supports_diagonal_metric(self, x: Tree) -> bool:
        """Returns whether `apply_prox` accepts `steps`, for real points with the structure of `x`."""
        # A subclass that overrides the Euclidean map does not inherit the diagonal one.
        defining_class = next(cls for cls in type(self).__mro__ if _PROX_METHOD_NAMES & vars(cls).keys())
        if "_compute_diagonal_prox" not in vars(defining_class):
            return False
        return all(operand.supports_diagonal_metric(x) for operand in self.get_operands())

    def get_max_scaling_ratio(self, x: Tree) -> Tree:
        """Returns for each entry the largest √(stepsᵢ / min(steps)) at which `apply_prox` stays accurate."""
        return tree.map(lambda leaf: jnp.full_like(leaf, jnp.inf), x)

    def compute_value(self, x: Tree) -> Array:
        """Returns h(x) for a feasible `x`."""
        return jnp.zeros((), tree.get_working_dtype(x))

    def _conditions(self) -> list[ParameterCheck]:
        """Returns the checks on the parameters. They must evaluate on both NumPy arrays and tracers."""
        return []

    def _validate_parameters(self) -> None:
        """Raises ValueError for the first check that fails, unless a parameter is traced."""
        if tree.is_traced(self):
            return
        for holds, requirement in tree.map(np.asarray, self)._conditions():
            if not all(np.all(leaf) for leaf in tree.leaves(holds)):
                raise ValueError(f"{type(self).__name__}: {requirement}, but got {self!r}.")

    def fill_nan_if_invalid(self, y: Tree) -> Tree:
        """Returns `y`, or NaN if a parameter check fails. Traced parameters cannot raise an error."""
        checks = [jnp.all(leaf) for holds, _ in self._conditions() for leaf in tree.leaves(holds)]
        return tree.fill_nan_unless(functools.reduce(operator.and_, checks), y) if checks else y

    def validate_point(self, x: Tree) -> None:
        """Raises if complex values are unsupported and present, or a `per_slice` parameter is not a scalar."""
        class_name = type(self).__name__
        if not self.supports_complex and tree.is_complex((x, self)):
            raise TypeError(f"{class_name} requires real values, but x or a parameter is complex.")
        for name in self.per_slice:
            value = getattr(self, name)
            if not jax.tree_util.all_leaves([value]) or jnp.ndim(value):
                raise ValueError(f"{class_name}: {name} must be a scalar. For one per slice, use .along(axis).")

    def validate_empty_point(self, x: Tree) -> None:
        """Raises ValueError unless `x`, which has no entries, is in the domain of h."""
        if self.requires_entries:
            raise ValueError(f"{type(self).__name__} is empty, because x has no entries.")
        for operand in self.get_operands():
            operand.validate_empty_point(x)

    def get_operands(self) -> list["Operator"]:
        """Returns the operators that this one is directly composed of."""
        nodes = tree.leaves(list(vars(self).values()), is_leaf=_is_operator)
        return [node for node in nodes if _is_operator(node)]

    def has_component(self, predicate: Callable[[Any], bool]) -> bool:
        """Returns whether `predicate` holds for this operator or for any that is nested in it."""
        return predicate(self) or any(operand.has_component(predicate) for operand in self.get_operands())

    def split_by_child(self, x: Tree) -> list[Any] | None:
        """Returns an operator for each child of the pytree `x`, or None if this operator couples the children."""
        if not self.is_leafwise:
            return None
        child_values = {}
        for name in self.per_entry:
            value = getattr(self, name)
            if value is not None and not jax.tree_util.all_leaves([value]):
                child_values[name], _ = tree.flatten_one_level(tree.broadcast_parameter(value, x, name))
        children, _ = tree.flatten_one_level(x)
        return [
            self._replace(**{name: values[index] for name, values in child_values.items()})
            for index in range(len(children))
        ]

    def map_parameters(self, map_per_slice: ParameterMap, map_per_entry: ParameterMap) -> Self:
        """Returns a copy with the `per_slice` and the `per_entry` parameters mapped by the respective function."""
        changes = {name: map_per_slice(getattr(self, name), name) for name in self.per_slice}
        changes |= {name: map_per_entry(getattr(self, name), name) for name in self.per_entry}
        return self._replace(**changes)


def call_in_working_precision(
    function: Callable[..., Tree], op: Operator, x: Tree, *args: Tree, shaped_like_x: bool = True
) -> Tree:
    """Calls `function(op, x, *args)` for a public entry point, with all floats in one precision of at least float32.

    With `shaped_like_x`, the result gets the dtypes and the sharding of `x`.
    """

    @with_library_config
    def call(op: Operator, x: Tree, *args: Tree) -> Tree:
        result = function(*tree.cast_floats((op, x, *args), tree.get_working_dtype(x)))
        return tree.cast_like(result, x) if shaped_like_x else result

    return sharding.call_with_auto_axes(call, op, x, *args, sharded_like=x if shaped_like_x else None)


class _BatchedParameter:
    """Marks a parameter whose leading axes index the slices. It is not a pytree, so it flattens as one leaf."""

    def __init__(self, value: Array) -> None:
        self.value = value


class SliceOperator(Operator):
    """The sum of the operator `inner` over the slices along `axis`, in each array of x."""

    static = ("axes",)
    is_leafwise = True

    def __init__(self, inner: Any, axis: int | tuple[int, ...]) -> None:
        self.inner = inner
        self.axes = validation.check_axes(axis)

    def map_parts(self, function: Callable[..., Any], *trees: Tree, shaped_like_x: bool = True) -> Tree:
        """Applies `function(inner, *slices)` to each slice of each leaf, with that slice's parameters in `inner`."""
        return tree.map(functools.partial(self._map_slices, function, shaped_like_x), *trees)

    def sum_parts(self, function: Callable[..., Array], *trees: Tree) -> Array:
        return tree.sum_terms(lambda values: values, self.map_parts(function, *trees, shaped_like_x=False))

    def _map_slices(self, function: Callable[..., Any], shaped_like_x: bool, *arrays: Array) -> Array:
        """Moves the slice axes last, and vmaps `function` over the others, which are the batch axes."""
        x = arrays[0]
        axes = validation.resolve_axes(self.axes, x.shape)
        trailing_axes = tuple(range(x.ndim - len(axes), x.ndim))
        batch_shape = _get_batch_shape(x, axes)

        def batch_per_slice(value: Tree, name: str) -> Array | _BatchedParameter:
            value = jnp.asarray(value)
            has_keepdims_shape = value.ndim == x.ndim and all(value.shape[axis] == 1 for axis in axes)
            if has_keepdims_shape:
                value = jnp.squeeze(value, axes)
            if not value.ndim:
                return value
            return _BatchedParameter(tree.broadcast_parameter(value, jnp.empty(batch_shape), f"{name} (one per slice)"))

        def batch_per_entry(value: Tree, name: str) -> Tree:
            if not isinstance(value, jax.Array) or value.ndim <= len(axes):
                return value
            return _BatchedParameter(jnp.moveaxis(tree.broadcast_parameter(value, x, name), axes, trailing_axes))

        leaves, structure = jax.tree.flatten(self.inner.map_parameters(batch_per_slice, batch_per_entry))
        parameter_axes = [0 if isinstance(leaf, _BatchedParameter) else None for leaf in leaves]
        parameters = [leaf.value if isinstance(leaf, _BatchedParameter) else leaf for leaf in leaves]

        def apply_to_slice(parameters: list[Array], slices: list[Array]) -> Array:
            return function(structure.unflatten(parameters), *slices)

        apply_to_batch = apply_to_slice
        for _ in batch_shape:
            apply_to_batch = jax.vmap(apply_to_batch, (parameter_axes, 0))
        result = apply_to_batch(parameters, [jnp.moveaxis(array, axes, trailing_axes) for array in arrays])
        return jnp.moveaxis(result, trailing_axes, axes) if shaped_like_x else result

    def _compute_prox(self, x: Tree, step: ArrayLike) -> Tree:
        return self.map_parts(lambda op, part: op.apply_prox(part, step), x)

    def _compute_diagonal_prox(self, x: Tree, steps: Tree) -> Tree:
        return self.map_parts(lambda op, part, part_steps: op.apply_prox(part, steps=part_steps), x, steps)

    def validate_empty_point(self, x: Tree) -> None:
        for leaf in tree.leaves(x):
            has_slices = all(_get_batch_shape(leaf, validation.resolve_axes(self.axes, leaf.shape)))
            if has_slices:
                self.inner.validate_empty_point(leaf)

    def supports_diagonal_metric(self, x: Tree) -> bool:
        return all(self.inner.supports_diagonal_metric(leaf) for leaf in tree.leaves(x))

    def get_max_scaling_ratio(self, x: Tree) -> Tree:
        return self.map_parts(lambda op, part: op.get_max_scaling_ratio(part), x)


def _get_batch_shape(x: Array, slice_axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for axis, length in enumerate(x.shape) if axis not in slice_axes)


class TreeOperator(Operator):
    """The sum of the operators in `parts`, a pytree prefix of x. Each acts on its own part of x."""

    def __init__(self, parts: Tree) -> None:
        self.parts = parts

    def map_parts(self, function: Callable[..., Any], *trees: Tree) -> Tree:
        """Applies `function(op, *subtrees)` to each operator and its part of each tree."""
        operators, structure = jax.tree.flatten(self.parts, is_leaf=_is_operator)
        try:
            subtrees = [structure.flatten_up_to(item) for item in trees]
        except ValueError as error:
            raise ValueError(
                f"The pytree {self.parts!r} does not match x, which is {jax.tree.structure(trees[0])}. "
                "Give every part of x an entry, with None for a part that has no set or penalty."
            ) from error
        return structure.unflatten([function(*arguments) for arguments in zip(operators, *subtrees, strict=True)])

    def sum_parts(self, function: Callable[..., Array], *trees: Tree) -> Array:
        def apply_unless_empty(op: Operator, *subtrees: Tree) -> Array | None:
            return function(op, *subtrees) if tree.size(subtrees) else None

        return tree.sum_terms(lambda value: value, self.map_parts(apply_unless_empty, *trees))

    def _compute_prox(self, x: Tree, step: ArrayLike) -> Tree:
        return self.map_parts(lambda op, part: op.apply_prox(part, step), x)

    def _compute_diagonal_prox(self, x: Tree, steps: Tree) -> Tree:
        return self.map_parts(lambda op, part, part_steps: op.apply_prox(part, steps=part_steps), x, steps)

    def validate_empty_point(self, x: Tree) -> None:
        self.map_parts(lambda op, part: op.validate_empty_point(part), x)

    def supports_diagonal_metric(self, x: Tree) -> bool:
        return all(tree.leaves(self.map_parts(lambda op, part: op.supports_diagonal_metric(part), x)))

    def get_max_scaling_ratio(self, x: Tree) -> Tree:
        return self.map_parts(lambda op, part: op.get_max_scaling_ratio(part), x)

    def split_by_child(self, x: Tree) -> list[Any] | None:
        self.map_parts(lambda op, part: None, x)  # raises if `parts` does not match x
        children, _ = tree.flatten_one_level(self.parts)
        return [child if _is_operator(child) else self._replace(parts=child) for child in children]


class MatrixOperator(Operator):
    """An operator on matrices. It accepts stacks of them, with one parameter value for all or one for each."""

    is_leafwise = True

    @property
    def _per_matrix(self) -> SliceOperator:
        return SliceOperator(self, (-2, -1))

    def validate_point(self, x: Tree) -> None:
        for leaf in tree.leaves(x):
            if leaf.ndim < 2:
                raise ValueError(f"{type(self).__name__} needs matrices, but x has an array of shape {leaf.shape}.")
        # A `per_slice` parameter may be an array here, so a placeholder scalar exempts it from the base check.
        Operator.validate_point(self.map_parameters(lambda value, name: 0.0, lambda value, name: value), x)


def combine_blockwise(operators: list[Any], x: Tree, combine: Callable[..., Operator]) -> Operator | None:
    """Returns the operator that applies `combine(*operators)` to each block of `x`.

    The blocks are the children of a pytree, or the slices of an array. Returns None unless all `operators` are
    separable over the same blocks.
    """
    if not jax.tree_util.all_leaves([x]):
        splits = [op.split_by_child(x) for op in operators]
        if any(split is None for split in splits):
            return None
        _, structure = tree.flatten_one_level(x)
        return TreeOperator(structure.unflatten([combine(*child_ops) for child_ops in zip(*splits, strict=True)]))

    coupling = [op for op in operators if not op.is_entrywise]
    if not coupling or not all(isinstance(op, SliceOperator) for op in coupling):
        return None
    if len({validation.resolve_axes(op.axes, x.shape) for op in coupling}) > 1:
        return None

    def broadcast_unless_scalar(value: Tree, name: str) -> Tree:
        if value is None or not jnp.asarray(value).ndim:
            return value
        return tree.broadcast_parameter(jnp.asarray(value), x, name)

    inner_operators = [
        op.map_parameters(lambda value, name: value, broadcast_unless_scalar) if op.is_entrywise else op.inner
        for op in operators
    ]
    return SliceOperator(combine(*inner_operators), coupling[0].axes)
