"""Penalties: convex terms that the solvers handle exactly, through their proximal maps."""

from jaxgd.penalties._base import Penalty, PerPart
from jaxgd.penalties._norms import L1, ElasticNet, GroupLasso, NuclearNorm, SquaredL2, TotalVariation

__all__ = ["L1", "ElasticNet", "GroupLasso", "NuclearNorm", "Penalty", "PerPart", "SquaredL2", "TotalVariation"]
