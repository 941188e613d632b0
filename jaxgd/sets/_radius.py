"""Base classes of balls and spheres, which hold a radius and optionally a centre."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from jaxgd._prox.operator import ParameterCheck, make_finite_check
from jaxgd._utils import tree, validation
from jaxgd._utils.tree import Tree
from jaxgd.sets._base import Set


class SetWithRadius(Set):
    """A set with a non-negative radius, which may be infinite."""

    per_slice: ClassVar[tuple[str, ...]] = ("radius",)

    def __init__(self, radius: ArrayLike = 1.0) -> None:
        self.radius = validation.check_parameter(radius, "radius")
        self._validate_parameters()

    def _conditions(self) -> list[ParameterCheck]:
        return [(tree.map(lambda radius: radius >= 0, self.radius), "radius must be at least 0")]

    def compute_diameter(self, x: Tree) -> Array:
        return jnp.asarray(2 * self.radius, tree.get_working_dtype(x))


class SetWithCenter(SetWithRadius):
    """A set with a radius and a centre. A `center` of None is the origin."""

    per_entry: ClassVar[tuple[str, ...]] = ("center",)

    def __init__(self, radius: ArrayLike = 1.0, center: Tree = None) -> None:
        self.center = None if center is None else validation.check_parameter(center, "center")
        super().__init__(radius)

    def _conditions(self) -> list[ParameterCheck]:
        return [*super()._conditions(), make_finite_check(self.center, "center")]

    def _broadcast_center(self, x: Tree) -> Tree:
        return tree.broadcast_parameter(self.center, x, "center")

    def subtract_center(self, x: Tree) -> Tree:
        return x if self.center is None else tree.subtract(x, self._broadcast_center(x))

    def add_center(self, x: Tree) -> Tree:
        return x if self.center is None else tree.add(x, self._broadcast_center(x))

    def compute_offset_norm(self, x: Tree) -> Array | float:
        return 0.0 if self.center is None else tree.norm(self._broadcast_center(x))
