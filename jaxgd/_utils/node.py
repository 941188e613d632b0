"""The base class of sets, penalties and methods: an immutable object that is registered as a pytree."""

from collections.abc import Iterable
from typing import Any, ClassVar, Self

import jax

_MAX_PRINTED_SIZE = 8  # repr abbreviates a larger array to its dtype and shape

# The names of the traced attributes, and the (name, value) pairs of the static ones.
type _AuxData = tuple[tuple[str, ...], tuple[tuple[str, Any], ...]]


def _format_attribute(value: Any) -> str:
    if not hasattr(value, "dtype"):
        return repr(value)
    return f"{value.dtype}{list(value.shape)}" if value.size > _MAX_PRINTED_SIZE else str(value)


class Node:
    """Each attribute is set once. Those named in `static` are compile-time constants; the others are traced."""

    static: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        # register_dataclass would let two classes with the same fields share compiled code.
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[Any], _AuxData]:
        traced = vars(self).copy()
        static_items = tuple([(name, traced.pop(name)) for name in self.static if name in traced])
        return list(traced.values()), (tuple(traced), static_items)

    @classmethod
    def _unflatten(cls, aux_data: _AuxData, children: Iterable[Any]) -> Self:
        traced_names, static_items = aux_data
        node = object.__new__(cls)
        vars(node).update(zip(traced_names, children, strict=True))
        vars(node).update(static_items)
        return node

    def _replace(self, **changes: Any) -> Self:
        """Returns a copy with `changes` applied, without calling `__init__`."""
        node = object.__new__(type(self))
        vars(node).update(vars(self), **changes)
        return node

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise AttributeError(f"{type(self).__name__} is immutable. Create a new instance to change {name}.")
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        arguments = ", ".join(f"{name}={_format_attribute(value)}" for name, value in public.items())
        return f"{type(self).__name__}({arguments})"
