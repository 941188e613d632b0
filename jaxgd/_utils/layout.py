"""The mapping between the user's pytree and the flat real vector on which the solvers operate."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import PyTreeDef

from jaxgd._utils import tree
from jaxgd._utils.tree import Tree


def _is_complex(leaf: jax.ShapeDtypeStruct) -> bool:
    return leaf.dtype.kind == "c"


@dataclass(frozen=True)
class Layout:
    """The structure, shapes and dtypes of a pytree. A complex leaf is flattened to its real, then imaginary, parts."""

    structure: PyTreeDef
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def from_tree(cls, x: Tree) -> "Layout":
        leaves, structure = jax.tree.flatten(x)
        return cls(structure=structure, leaves=tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves))

    @property
    def abstract_tree(self) -> Tree:
        """The user's pytree, with a `ShapeDtypeStruct` for each leaf."""
        return self.structure.unflatten(self.leaves)

    @property
    def size(self) -> int:
        """The length of the flat vector."""
        return sum(leaf.size * (2 if _is_complex(leaf) else 1) for leaf in self.leaves)

    @property
    def has_low_precision_leaf(self) -> bool:
        """Whether some leaf's dtype is less precise than the working dtype."""
        return any(jnp.finfo(leaf.dtype).eps > tree.get_eps(self.leaves) for leaf in self.leaves)

    def flatten(self, x: Tree) -> Array:
        def convert_to_real(leaf: Array, abstract_leaf: jax.ShapeDtypeStruct) -> Array:
            return jnp.stack([leaf.real, leaf.imag]) if _is_complex(abstract_leaf) else leaf

        x = tree.cast_floats(x, tree.get_working_dtype(self.leaves))
        return tree.ravel(tree.map(convert_to_real, x, self.abstract_tree))

    def unflatten(self, flat: Array) -> Tree:
        """Returns the pytree in the precision of `flat`."""
        real_shapes = [(2, *leaf.shape) if _is_complex(leaf) else leaf.shape for leaf in self.leaves]
        parts = tree.unravel(flat, [jax.ShapeDtypeStruct(shape, flat.dtype) for shape in real_shapes])
        return self.structure.unflatten(
            [lax.complex(*part) if _is_complex(leaf) else part for part, leaf in zip(parts, self.leaves, strict=True)]
        )

    def unflatten_and_cast(self, flat: Array) -> Tree:
        """Returns the pytree in the user's dtypes."""
        return tree.cast_like(self.unflatten(flat), self.abstract_tree)
