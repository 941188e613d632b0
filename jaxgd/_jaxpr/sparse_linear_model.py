"""Recognises a loss that uses a sparse row only in a product with a block of x.

Such a loss is `outer(z, slices)`, where z = row @ x[block] and `slices` are the other contiguous ranges of x that the
loss reads, such as an intercept. It can be evaluated and differentiated in time proportional to the row's nonzeros.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core as core
import numpy as np
from jax import Array, lax
from jax.interpreters.partial_eval import dce_jaxpr
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

from jaxgd._backend.opaque_call import replace_jaxpr_inputs
from jaxgd._backend.sparse_rows import OperandBlock
from jaxgd._jaxpr.traversal import make_inlined_jaxpr, partition_equations
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree


@dataclasses.dataclass(frozen=True, eq=False)
class SparseLinearModel:
    """The decomposition of a loss as `outer(z, slices)`."""

    row_index: int  # which of the example's sparse rows is in the product
    block: OperandBlock
    slice_specs: list[tuple[int, tuple[int, ...]]]  # each slice's start index in x, and its shape
    product_shapes: list[tuple[int, ...]]  # the shape of z in each occurrence of the product
    outer_jaxpr: core.Jaxpr
    constants: list[Array]
    output_structure: PyTreeDef

    def get_slices(self, x: Array) -> list[Array]:
        return [x[start : start + int(np.prod(shape))].reshape(shape) for start, shape in self.slice_specs]

    def add_to_slices(self, x: Array, updates: list[Array]) -> Array:
        for (start, _), update in zip(self.slice_specs, updates, strict=True):
            x = lax.dynamic_update_slice_in_dim(x, x[start : start + update.size] + update.ravel(), start, 0)
        return x

    def evaluate_outer(self, z: Array, slices: list[Array], *inputs: Tree) -> Tree:
        """Evaluates the loss from z and the slices. The leaves of `inputs` are the loss's arguments after x."""
        products = [z.reshape(shape) for shape in self.product_shapes]
        outputs = jax.core.eval_jaxpr(self.outer_jaxpr, [], *self.constants, *tree.leaves(inputs), *products, *slices)
        return self.output_structure.unflatten(outputs)


def decompose_loss(
    loss: Callable[..., Tree], arguments: Sequence[Any], candidate_rows: dict[int, tuple[int, int]]
) -> SparseLinearModel | None:
    """Returns the decomposition of `loss(*arguments)`, or None if it has none.

    `arguments` are abstract arrays, of which the first is x. `candidate_rows` maps the index of each sparse row to the
    positions in `arguments` of its values and its indices.
    """
    closed_jaxpr, output_structure = make_inlined_jaxpr(loss, *arguments)
    jaxpr = closed_jaxpr.jaxpr
    dependent, independent, x_indices = partition_equations(jaxpr)
    if jaxpr.effects:
        return None
    dtype = arguments[0].dtype
    cast_sources = {eqn.outvars[0]: eqn.invars[0] for eqn in independent if _is_cast_to(eqn, dtype)}

    def get_x_indices(atom: core.Var | core.Literal) -> np.ndarray | None:
        return None if isinstance(atom, core.Literal) else x_indices.get(atom)

    for row_index, (values_position, indices_position) in candidate_rows.items():
        row_values = jaxpr.invars[values_position]
        row_indices = jaxpr.invars[indices_position]
        products = [
            eqn
            for eqn in dependent
            if eqn.primitive.name == "bcoo_dot_general"
            and cast_sources.get(eqn.invars[0], eqn.invars[0]) is row_values
            and eqn.invars[1] is row_indices
        ]
        blocks = {_locate_dense_operand(eqn, get_x_indices(eqn.invars[2]), dtype) for eqn in products}
        block = blocks.pop() if len(blocks) == 1 else None
        if block is None:
            continue

        # Equations that only rearrange x are dropped. Their results become inputs of the outer jaxpr.
        outer_equations = [
            eqn
            for eqn in dependent
            if x_indices[eqn.outvars[0]] is None and not any(eqn is product for product in products)
        ]
        operands = [*(atom for eqn in outer_equations for atom in eqn.invars), *jaxpr.outvars]
        slice_vars = list(dict.fromkeys(atom for atom in operands if get_x_indices(atom) is not None))
        product_vars = [eqn.outvars[0] for eqn in products]
        inputs = [*jaxpr.constvars, *jaxpr.invars[1:], *product_vars, *slice_vars]
        outer_jaxpr = replace_jaxpr_inputs(jaxpr, inputs).replace(eqns=independent + outer_equations)

        _, used_inputs = dce_jaxpr(outer_jaxpr, [True] * len(outer_jaxpr.outvars))
        is_used = dict(zip(inputs, used_inputs, strict=True))
        outer_reads_row = is_used[row_values] or is_used[row_indices]
        if not outer_reads_row and all(_is_contiguous(x_indices[var]) for var in slice_vars):
            return SparseLinearModel(
                row_index=row_index,
                block=block,
                slice_specs=[(int(x_indices[var].flat[0]), var.aval.shape) for var in slice_vars],
                product_shapes=[var.aval.shape for var in product_vars],
                outer_jaxpr=outer_jaxpr,
                constants=closed_jaxpr.consts,
                output_structure=output_structure,
            )
    return None


def _is_cast_to(eqn: core.JaxprEqn, dtype: DTypeLike) -> bool:
    return eqn.primitive.name == "convert_element_type" and eqn.outvars[0].aval.dtype == dtype


def _is_contiguous(indices: np.ndarray) -> bool:
    return indices.size > 0 and bool(np.all(np.diff(indices.ravel()) == 1))


def _locate_dense_operand(
    product: core.JaxprEqn, x_indices: np.ndarray | None, dtype: DTypeLike
) -> OperandBlock | None:
    """Returns the block of x that is the dense operand, if it is contiguous with the contracted axis first."""
    (sparse_axes, dense_axes), (batch_axes, _) = product.params["dimension_numbers"]
    has_working_dtype = product.outvars[0].aval.dtype == product.invars[2].aval.dtype == dtype
    has_entries = product.invars[0].aval.size > 0
    is_plain_product = len(sparse_axes) == 1 and not batch_axes
    if x_indices is None or not (has_working_dtype and has_entries and is_plain_product):
        return None
    x_indices = np.moveaxis(x_indices, dense_axes[0], 0)
    if not _is_contiguous(x_indices):
        return None
    return OperandBlock(int(x_indices.flat[0]), x_indices.size // len(x_indices))
