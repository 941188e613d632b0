"""Detection of the form f(x) = g(Aw, x) in an objective's jaxpr, for the working-set solver.

A is a dense or sparse matrix that is independent of x, and w is a part of x. Of all such products, Aw is the most
expensive one. The outer function g is the remainder of the objective.
"""

import dataclasses
import functools
import math

import jax
import jax.extend.core as core
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from jaxgd._backend import jit_cache
from jaxgd._backend.column_storage import COOColumnStorage, CSCColumnStorage, DenseColumnStorage, make_sparse_storage
from jaxgd._backend.opaque_call import replace_jaxpr_inputs
from jaxgd._jaxpr.analysis import estimate_read_count
from jaxgd._jaxpr.traversal import Atom, IndexMap, make_inlined_jaxpr, partition_equations
from jaxgd._utils import tree
from jaxgd._utils.layout import Layout
from jaxgd._utils.tree import Tree

READS_PER_SPARSE_ENTRY = 4  # the value, its two indices, and the operand entry that they select
_PRODUCT_PRIMITIVES = ("dot_general", "bcoo_dot_general", "bcsr_dot_general")


@dataclasses.dataclass(frozen=True)
class FeatureSlices:
    """The location of w in x: `count` consecutive slices of one leaf, from index `start` along `axis`.

    Each slice is one feature, and multiplies `columns_per_feature` columns of A.
    """

    leaf_index: int
    axis: int
    start: int
    count: int
    columns_per_feature: int


@dataclasses.dataclass(frozen=True, eq=False)
class LinearComposite:
    """An objective in the form g(z, x), with z = Aw. z has a row for each row of A."""

    features: FeatureSlices
    matrix_shape: tuple[int, int]
    stored_entry_count: int
    outer_read_count: int  # array entries that one evaluation of g reads
    product_eqn: core.JaxprEqn
    matrix_position: int  # 0 if A is the left operand of the product, and 1 if it is the right
    setup_jaxpr: core.Jaxpr  # (setup_constants, the objective's leaves) ↦ (the arrays of A, the constants of g)
    setup_constants: list[Array]
    outer_jaxpr: core.Jaxpr  # (the constants of g, x, the product's result) ↦ the objective's value

    @property
    def is_sparse(self) -> bool:
        return not _is_dense_product(self.product_eqn)

    @property
    def product_read_count(self) -> int:
        return self.stored_entry_count * (READS_PER_SPARSE_ENTRY if self.is_sparse else 1)

    def extract_arrays(
        self, objective: Tree
    ) -> tuple[DenseColumnStorage | CSCColumnStorage | COOColumnStorage, list[Array]]:
        """Returns A, and the constants for `evaluate_outer`."""
        results = jax.core.eval_jaxpr(self.setup_jaxpr, [], *self.setup_constants, *tree.leaves(objective))
        matrix_array_count = len(self.product_eqn.invars) - 1
        values, *index_arrays = results[:matrix_array_count]
        constants = results[matrix_array_count:]
        column_axis = _get_contracted_axis(self.product_eqn, self.matrix_position)
        if _is_dense_product(self.product_eqn):
            return DenseColumnStorage(matrix=jnp.asarray(values if column_axis == 1 else values.T)), constants
        if self.product_eqn.primitive.name == "bcoo_dot_general":
            coordinates = index_arrays[0].T
        else:
            column_indices, row_pointers = index_arrays
            coordinates = (_expand_row_pointers(row_pointers, len(values)), column_indices)
        rows = coordinates[1 - column_axis]
        columns = coordinates[column_axis]
        return make_sparse_storage(values, rows, columns, self.matrix_shape), constants

    def evaluate_outer(self, constants: list[Array], z: Array, x: Array) -> Array:
        product_type = self.product_eqn.outvars[0].aval
        product = (z.T if self.matrix_position == 1 else z).reshape(product_type.shape).astype(product_type.dtype)
        return jax.core.eval_jaxpr(self.outer_jaxpr, [], *constants, x, product)[0]


def _expand_row_pointers(row_pointers: Array, entry_count: int) -> Array:
    """Returns the row index of each entry of a CSR matrix."""
    entries = jnp.arange(entry_count, dtype=jnp.int32)
    return jnp.cumsum(jnp.zeros_like(entries).at[row_pointers[1:]].add(1), dtype=jnp.int32)


def find_linear_composite(objective: Tree, layout: Layout) -> LinearComposite | None:
    """Returns the decomposition of `objective`, a callable pytree, or None if it has no suitable product."""
    leaves, structure = jax.tree.flatten(objective)
    return _find_composite_from_types(structure, tuple(map(jax.typeof, leaves)), layout)


@functools.lru_cache(maxsize=jit_cache.MAX_CACHED_EXECUTABLES)
def _find_composite_from_types(
    structure: PyTreeDef, leaf_types: tuple[Tree, ...], layout: Layout
) -> LinearComposite | None:
    abstract_x = jax.ShapeDtypeStruct((layout.size,), tree.get_working_dtype(layout.leaves))
    closed_jaxpr, _ = make_inlined_jaxpr(lambda x, *leaves: structure.unflatten(leaves)(x), abstract_x, *leaf_types)
    jaxpr = closed_jaxpr.jaxpr
    x, *leaf_vars = jaxpr.invars
    dependent_eqns, independent_eqns, index_map = partition_equations(jaxpr)
    products = [eqn for eqn in dependent_eqns if _is_matrix_product(eqn, index_map)]
    if jaxpr.effects or not products:
        return None

    product_eqn = max(products, key=lambda eqn: estimate_read_count(jaxpr.replace(eqns=[eqn])))
    matrix_position = _get_matrix_position(product_eqn, index_map)
    matrix_vars, w = _split_operands(product_eqn, matrix_position)
    w_indices = np.moveaxis(index_map[w], _get_contracted_axis(product_eqn, 1 - matrix_position), 0)
    column_count = len(w_indices)
    features = _find_feature_slices(w_indices.reshape(column_count, -1), layout)
    if features is None or w.aval.dtype != x.aval.dtype:
        return None

    z = product_eqn.outvars[0]
    outer_eqns = _remove_product(product_eqn, products, dependent_eqns)
    outer_atoms = [*(atom for eqn in outer_eqns for atom in eqn.invars), *jaxpr.outvars]
    outer_constants = list(
        dict.fromkeys(atom for atom in outer_atoms if not isinstance(atom, core.Literal) and atom not in index_map)
    )
    setup_jaxpr = replace_jaxpr_inputs(jaxpr, [*jaxpr.constvars, *leaf_vars]).replace(
        eqns=independent_eqns, outvars=[*matrix_vars, *outer_constants]
    )
    outer_jaxpr = replace_jaxpr_inputs(jaxpr, [*outer_constants, x, z]).replace(eqns=outer_eqns, outvars=jaxpr.outvars)
    # Rearrangements of x do not count towards the cost of g.
    arithmetic_eqns = [eqn for eqn in outer_eqns if index_map[eqn.outvars[0]] is None]
    row_count = z.aval.size * column_count // w_indices.size
    return LinearComposite(
        features=features,
        matrix_shape=(row_count, column_count),
        stored_entry_count=math.prod(matrix_vars[0].aval.shape),
        outer_read_count=estimate_read_count(outer_jaxpr.replace(eqns=arithmetic_eqns)),
        product_eqn=product_eqn,
        matrix_position=matrix_position,
        setup_jaxpr=setup_jaxpr,
        setup_constants=closed_jaxpr.consts,
        outer_jaxpr=outer_jaxpr,
    )


def _is_dense_product(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == "dot_general"


def _get_contracted_axis(eqn: core.JaxprEqn, position: int) -> int:
    contracted_axes, _ = eqn.params["dimension_numbers"]
    return contracted_axes[position][0]


def _get_matrix_position(eqn: core.JaxprEqn, index_map: IndexMap) -> int:
    """Returns 1 for a dense product whose left operand depends on x, and otherwise 0. A sparse A is always left."""
    return 1 if _is_dense_product(eqn) and eqn.invars[0] in index_map else 0


def _split_operands(eqn: core.JaxprEqn, matrix_position: int) -> tuple[list[core.Var], core.Var]:
    """Returns the variables of A (the values, then any index arrays) and the variable of w."""
    if matrix_position == 1:
        return eqn.invars[1:], eqn.invars[0]
    return eqn.invars[:-1], eqn.invars[-1]


def _is_matrix_product(eqn: core.JaxprEqn, index_map: IndexMap) -> bool:
    """Returns whether `eqn` multiplies a matrix that is independent of x by a vector or matrix of entries of x."""
    if eqn.primitive.name not in _PRODUCT_PRIMITIVES or any(isinstance(atom, core.Literal) for atom in eqn.invars):
        return False
    matrix_vars, w = _split_operands(eqn, _get_matrix_position(eqn, index_map))
    output = eqn.outvars[0].aval
    if index_map.get(w) is None or any(var in index_map for var in matrix_vars) or not output.size:
        return False
    if _is_dense_product(eqn):
        is_matrix = matrix_vars[0].aval.ndim == 2
    else:
        is_matrix = matrix_vars[0].aval.ndim == 1 and len(eqn.params["lhs_spinfo"].shape) == 2
    (contracted_axes, _), (batch_axes, _) = eqn.params["dimension_numbers"]
    is_matmul = len(contracted_axes) == 1 and not batch_axes and w.aval.ndim <= 2
    return is_matrix and is_matmul and output.dtype == w.aval.dtype


def _is_same_product(eqn: core.JaxprEqn, other: core.JaxprEqn) -> bool:
    return (
        eqn.primitive is other.primitive
        and eqn.params["dimension_numbers"] == other.params["dimension_numbers"]
        and all(atom is other_atom for atom, other_atom in zip(eqn.invars, other.invars, strict=True))
    )


def _remove_product(
    product_eqn: core.JaxprEqn, products: list[core.JaxprEqn], eqns: list[core.JaxprEqn]
) -> list[core.JaxprEqn]:
    """Returns `eqns` without `product_eqn` and its duplicates in `products`, whose uses read its result instead.

    A loss such as (Xw − y) @ (Xw − y) traces the same product twice.
    """
    z = product_eqn.outvars[0]
    removed_results = {id(eqn): eqn.outvars[0] for eqn in products if _is_same_product(eqn, product_eqn)}

    def substitute_result(atom: Atom) -> Atom:
        return z if any(atom is result for result in removed_results.values()) else atom

    return [
        eqn.replace(invars=list(map(substitute_result, eqn.invars))) for eqn in eqns if id(eqn) not in removed_results
    ]


def _find_feature_slices(w_indices: np.ndarray, layout: Layout) -> FeatureSlices | None:
    """Matches w with consecutive slices of one leaf. Row j of `w_indices` holds the indices in x for column j of A."""
    column_count = len(w_indices)
    leaf_ends = np.cumsum([leaf.size for leaf in layout.leaves])
    leaf_index = int(np.searchsorted(leaf_ends, w_indices[0, 0], "right"))
    leaf = layout.leaves[leaf_index]
    entry_indices = np.arange(leaf_ends[leaf_index] - leaf.size, leaf_ends[leaf_index]).reshape(leaf.shape)
    for axis, length in enumerate(leaf.shape):
        slices = np.moveaxis(entry_indices, axis, 0).reshape(length, -1)
        start = int(np.argmax(slices[:, 0] == w_indices[0, 0]))
        count = w_indices.size // slices.shape[1]
        divides_columns = count > 0 and column_count % count == 0
        if divides_columns and np.array_equal(slices[start : start + count].ravel(), w_indices.ravel()):
            return FeatureSlices(
                leaf_index=leaf_index, axis=axis, start=start, count=count, columns_per_feature=column_count // count
            )
    return None
