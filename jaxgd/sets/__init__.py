"""Sets: immutable pytrees that project when called, and compose with `&`, `along` and pytrees."""

from jaxgd.sets._affine import Affine, Subspace
from jaxgd.sets._balls import GroupL1Ball, L1Ball, L2Ball, Simplex
from jaxgd.sets._base import Product, Projection, Set
from jaxgd.sets._box import AtLeast, AtMost, Box, EqualTo, LinfBall, NonNegative
from jaxgd.sets._intersection import Intersection
from jaxgd.sets._linear import Halfspace, Hyperplane
from jaxgd.sets._matrix import NuclearBall, PSDCone, Spectrahedron, SpectralBall
from jaxgd.sets._monotone import Monotone
from jaxgd.sets._nonconvex import L1Sphere, L2Sphere, LowRank, Orthonormal, Sparse, SparseSimplex
from jaxgd.sets._polyhedron import Polyhedron
from jaxgd.sets._quadratic import Ellipsoid, SecondOrderCone
from jaxgd.sets._transport import TransportPolytope

__all__ = [
    "Affine", "AtLeast", "AtMost", "Box", "Ellipsoid", "EqualTo", "GroupL1Ball", "Halfspace", "Hyperplane",
    "Intersection", "L1Ball",
    "L1Sphere", "L2Ball", "L2Sphere", "LinfBall", "LowRank", "Monotone", "NonNegative", "NuclearBall",
    "Orthonormal", "PSDCone", "Polyhedron", "Product", "Projection", "SecondOrderCone", "Set", "Simplex",
    "Sparse", "SparseSimplex", "Spectrahedron", "SpectralBall", "Subspace", "TransportPolytope",
]  # fmt: skip
