"""Selects the layout in which a set and a penalty receive x.

Most operators depend only on the entries of x, and not on its structure or shapes. Those receive one flat vector, so
that their traced code does not grow with the number of leaves.
"""

import jax
import jax.numpy as jnp

from jaxgd._prox.operator import Operator, is_built_in
from jaxgd._utils import tree
from jaxgd._utils.layout import Layout
from jaxgd.penalties._base import PenaltySum
from jaxgd.sets import (
    Affine,
    Ellipsoid,
    Intersection,
    L1Ball,
    L1Sphere,
    L2Ball,
    L2Sphere,
    Polyhedron,
    Simplex,
    Sparse,
    SparseSimplex,
    Subspace,
)
from jaxgd.sets._base import AffineImage

# Operators that couple all entries of x as one vector. Their operands are tested separately.
_VECTOR_OPERATORS = (
    Affine,
    Ellipsoid,
    Intersection,
    L1Ball,
    L1Sphere,
    L2Ball,
    L2Sphere,
    Polyhedron,
    Simplex,
    Sparse,
    SparseSimplex,
    Subspace,
    AffineImage,
    PenaltySum,
)


def _depends_on_shapes(op: Operator) -> bool:
    ignores_shapes = is_built_in(op) and (op.is_entrywise or isinstance(op, _VECTOR_OPERATORS))
    if not ignores_shapes:
        return True
    parameters = [getattr(op, name) for name in op.per_entry if getattr(op, name) is not None]
    has_only_scalars = jax.tree_util.all_leaves(parameters) and not any(map(jnp.ndim, parameters))
    return not has_only_scalars


def select_layout(layout: Layout, *operators: Operator) -> Layout:
    """Returns the layout of the flat vector if `operators` give the same result on it, and otherwise `layout`."""
    if len(layout.leaves) < 2 or tree.is_complex(layout.leaves):
        return layout
    if any(op.has_component(_depends_on_shapes) for op in operators):
        return layout
    return Layout.from_tree(jax.ShapeDtypeStruct((layout.size,), tree.get_working_dtype(layout.leaves)))
