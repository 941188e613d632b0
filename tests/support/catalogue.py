"""Every convex set and penalty, each with its definition in cvxpy.

Each entry depends on a scalar parameter `p`, near 1, with respect to which the tests differentiate.
"""

from collections.abc import Callable
from typing import NamedTuple

import cvxpy as cp
import jax.numpy as jnp
import numpy as np

from jaxgd import penalties, sets

DIMENSION = 6
GROUP_LABELS = np.array([0, 2, 0, 1, 1, 2])
ROW_SUMS = np.array([0.2, 0.3, 0.5])
COLUMN_SUMS = np.array([0.1, 0.2, 0.3, 0.4])

RNG = np.random.default_rng(0)
NORMAL = RNG.normal(size=DIMENSION)
CENTER = 0.2 * RNG.normal(size=DIMENSION)
WIDE_MATRIX = RNG.normal(size=(2, DIMENSION))
BASIS = RNG.normal(size=(DIMENSION, 3))
TALL_MATRIX = RNG.normal(size=(30, DIMENSION))
ELLIPSOID_FACTOR = RNG.normal(size=(DIMENSION, DIMENSION)) + 3 * np.eye(DIMENSION)
WEIGHTS = RNG.uniform(0.2, 1, size=DIMENSION)


class CatalogueEntry(NamedTuple):
    make_operator: Callable  # p -> the jaxgd set or penalty
    make_model: Callable  # (cvxpy variable, p) -> a set's list of constraints, or a penalty's expression
    shape: tuple = (DIMENSION,)
    is_bounded: bool = True


def make_simplex_constraints(x, total):
    return [x >= 0, cp.sum(x) == total]


def sum_group_norms(x):
    return sum(cp.norm(x[np.flatnonzero(label == GROUP_LABELS)]) for label in range(3))


def make_points(shape, scales=(0.05, 1, 1, 3)):
    """Returns one Gaussian point for each standard deviation in `scales`, from a fixed seed."""
    rng = np.random.default_rng(1)
    return [scale * rng.normal(size=shape) for scale in scales]


SETS = {
    "box": CatalogueEntry(lambda p: sets.Box(-WEIGHTS, p), lambda x, p: [x >= -WEIGHTS, x <= p]),
    "nonnegative": CatalogueEntry(lambda p: sets.NonNegative() - p, lambda x, p: [x >= -p], is_bounded=False),
    "l1": CatalogueEntry(sets.L1Ball, lambda x, p: [cp.norm1(x) <= p]),
    "l2": CatalogueEntry(lambda p: sets.L2Ball(p, p * CENTER), lambda x, p: [cp.norm(x - p * CENTER) <= p]),
    "linf": CatalogueEntry(sets.LinfBall, lambda x, p: [cp.abs(x) <= p]),
    "centred l1": CatalogueEntry(lambda p: sets.L1Ball(p, p * CENTER), lambda x, p: [cp.norm1(x - p * CENTER) <= p]),
    "centred linf": CatalogueEntry(lambda p: sets.LinfBall(p, p * CENTER), lambda x, p: [cp.abs(x - p * CENTER) <= p]),
    "simplex": CatalogueEntry(sets.Simplex, make_simplex_constraints),
    "halfspace": CatalogueEntry(
        lambda p: sets.Halfspace(NORMAL + p, -p), lambda x, p: [(NORMAL + p) @ x <= -p], is_bounded=False
    ),
    "hyperplane": CatalogueEntry(
        lambda p: sets.Hyperplane(NORMAL + p, p), lambda x, p: [(NORMAL + p) @ x == p], is_bounded=False
    ),
    "affine": CatalogueEntry(
        lambda p: sets.Affine(WIDE_MATRIX + p, p), lambda x, p: [(WIDE_MATRIX + p) @ x == p], is_bounded=False
    ),
    "subspace": CatalogueEntry(
        lambda p: sets.Subspace(BASIS + p), lambda x, p: [x == (BASIS + p) @ cp.Variable(3)], is_bounded=False
    ),
    "polyhedron": CatalogueEntry(
        lambda p: sets.Polyhedron(TALL_MATRIX + p / 4, -2.0, p),
        lambda x, p: [(TALL_MATRIX + p / 4) @ x >= -2, (TALL_MATRIX + p / 4) @ x <= p],
        is_bounded=False,
    ),
    "ellipsoid": CatalogueEntry(
        lambda p: sets.Ellipsoid(sum(row[:, None] * row[None] for row in ELLIPSOID_FACTOR + p), CENTER, p),
        lambda x, p: [cp.norm((ELLIPSOID_FACTOR + p) @ (x - CENTER)) <= p],
    ),
    "cone": CatalogueEntry(
        lambda p: sets.SecondOrderCone() + p, lambda x, p: [cp.SOC(x[-1] - p, x[:-1] - p)], is_bounded=False
    ),
    "group l1": CatalogueEntry(lambda p: sets.GroupL1Ball(p, GROUP_LABELS), lambda x, p: [sum_group_norms(x) <= p]),
    "monotone": CatalogueEntry(
        lambda p: sets.Monotone() + p * CENTER, lambda x, p: [cp.diff(x - p * CENTER) >= 0], is_bounded=False
    ),
    "transport": CatalogueEntry(
        lambda p: sets.TransportPolytope(p * ROW_SUMS, p * COLUMN_SUMS),
        lambda x, p: [x >= 0, cp.sum(x, 1) == p * ROW_SUMS, cp.sum(x, 0) == p * COLUMN_SUMS],
        shape=(3, 4),
    ),
    "spectral": CatalogueEntry(sets.SpectralBall, lambda x, p: [cp.sigma_max(x) <= p], shape=(4, 3)),
    "nuclear": CatalogueEntry(lambda p: sets.NuclearBall(2 * p), lambda x, p: [cp.normNuc(x) <= 2 * p], shape=(3, 4)),
    "psd": CatalogueEntry(
        lambda p: sets.PSDCone() + p, lambda x, p: [x - p >> 0, x == x.T], shape=(3, 3), is_bounded=False
    ),
    "spectrahedron": CatalogueEntry(
        sets.Spectrahedron, lambda x, p: [x >> 0, x == x.T, cp.trace(x) == p], shape=(3, 3)
    ),
    "simplex columns": CatalogueEntry(
        lambda p: sets.Simplex(p * COLUMN_SUMS).along(0),
        lambda x, p: [x >= 0, cp.sum(x, 0) == p * COLUMN_SUMS],
        shape=(3, 4),
    ),
    "affine image": CatalogueEntry(
        lambda p: -2 * p * sets.Simplex() + CENTER, lambda x, p: make_simplex_constraints(CENTER - x, 2 * p)
    ),
    "capped simplex": CatalogueEntry(
        lambda p: sets.Simplex() & sets.Box(0, 0.3 * p), lambda x, p: [*make_simplex_constraints(x, 1), x <= 0.3 * p]
    ),
    "capped rows": CatalogueEntry(
        lambda p: sets.Simplex().along(-1) & sets.Box(0, p * (COLUMN_SUMS + 0.19)),
        lambda x, p: [x >= 0, cp.sum(x, 1) == 1, x <= p * (COLUMN_SUMS + 0.19)[None]],
        shape=(3, 4),
    ),
    "box & halfspace": CatalogueEntry(
        lambda p: sets.Box(-1, 1) & sets.Halfspace(NORMAL, -p), lambda x, p: [cp.abs(x) <= 1, NORMAL @ x <= -p]
    ),
    "simplex & hyperplane": CatalogueEntry(
        lambda p: sets.Simplex() & sets.Hyperplane(NORMAL, 0.1 * p),
        lambda x, p: [*make_simplex_constraints(x, 1), NORMAL @ x == 0.1 * p],
    ),
    "ball & affine": CatalogueEntry(
        lambda p: sets.L2Ball(p, CENTER) & sets.Affine(WIDE_MATRIX, 0.3 * p),
        lambda x, p: [cp.norm(x - CENTER) <= p, WIDE_MATRIX @ x == 0.3 * p],
    ),
    "ball & simplex": CatalogueEntry(
        lambda p: sets.L2Ball(0.6 * p) & sets.Simplex(),
        lambda x, p: [cp.norm(x) <= 0.6 * p, *make_simplex_constraints(x, 1)],
    ),
    "l1 & box": CatalogueEntry(
        lambda p: (sets.L1Ball(p) + CENTER) & sets.Box(-0.3, WEIGHTS - 0.1),
        lambda x, p: [cp.norm1(x - CENTER) <= p, x >= -0.3, x <= WEIGHTS - 0.1],
    ),
    "polyhedron & box": CatalogueEntry(
        lambda p: sets.Polyhedron(WIDE_MATRIX, [-0.5, 0.2], [0.1, 0.2]) & sets.Box(-0.5 * p, 1),
        lambda x, p: [WIDE_MATRIX @ x >= [-0.5, 0.2], WIDE_MATRIX @ x <= [0.1, 0.2], x >= -0.5 * p, x <= 1],
    ),
    "monotone & box": CatalogueEntry(
        lambda p: sets.Monotone(False) & sets.Box(-0.2, p), lambda x, p: [cp.diff(x) <= 0, x >= -0.2, x <= p]
    ),
    "correlation": CatalogueEntry(
        lambda p: sets.PSDCone() & sets.Affine(np.eye(9)[::4], p),
        lambda x, p: [x >> 0, x == x.T, cp.diag(x) == p],
        shape=(3, 3),
        is_bounded=False,
    ),
    "three sets": CatalogueEntry(
        lambda p: sets.GroupL1Ball(p, GROUP_LABELS) & sets.L1Ball(1.2) & sets.Box(-0.4, 0.5),
        lambda x, p: [sum_group_norms(x) <= p, cp.norm1(x) <= 1.2, x >= -0.4, x <= 0.5],
    ),
    "function & ball": CatalogueEntry(
        lambda p: (lambda x: jnp.minimum(x, 0.3 * p)) & sets.L1Ball(1.0),
        lambda x, p: [x <= 0.3 * p, cp.norm1(x) <= 1],
    ),
}

PENALTIES = {
    "l1": CatalogueEntry(lambda p: penalties.L1(0.5 * p * WEIGHTS), lambda x, p: 0.5 * p * WEIGHTS @ cp.abs(x)),
    "squared l2": CatalogueEntry(penalties.SquaredL2, lambda x, p: p * cp.sum_squares(x) / 2),
    "elastic net": CatalogueEntry(
        lambda p: penalties.ElasticNet(0.3 * p, p), lambda x, p: 0.3 * p * cp.norm1(x) + p * cp.sum_squares(x) / 2
    ),
    "group lasso": CatalogueEntry(
        lambda p: penalties.GroupLasso(0.7 * p, GROUP_LABELS), lambda x, p: 0.7 * p * sum_group_norms(x)
    ),
    "nuclear": CatalogueEntry(penalties.NuclearNorm, lambda x, p: p * cp.normNuc(x), shape=(4, 3)),
    "total variation": CatalogueEntry(lambda p: penalties.TotalVariation(0.3 * p), lambda x, p: 0.3 * p * cp.tv(x)),
    "fused lasso": CatalogueEntry(
        lambda p: penalties.L1(0.2) + penalties.TotalVariation(0.3 * p),
        lambda x, p: 0.2 * cp.norm1(x) + 0.3 * p * cp.tv(x),
    ),
}

SETS_AND_PENALTIES = SETS | {f"{name} penalty": entry for name, entry in PENALTIES.items()}
