"""Problems for `subject_to` in `constrain` and `minimize_stochastic`, which estimate the constraints from batches.

One is a logistic regression with a bound on the demographic parity gap. The others have 12 variables and exact
constraints.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from numpy.testing import assert_allclose
from scipy.special import expit

RNG = np.random.default_rng(0)

IS_IN_GROUP = RNG.random(8000) < 0.4
FEATURES = np.c_[RNG.normal(size=(8000, 7)) + IS_IN_GROUP[:, None] * np.linspace(0, 1, 7), np.ones(8000)]
LABELS = np.sign(FEATURES @ np.r_[np.linspace(-0.3, 0.6, 7), -1] + RNG.logistic(size=8000))
FAIRNESS_DATA = (FEATURES, LABELS, 1.0 * IS_IN_GROUP)
MAX_PARITY_GAP = 0.04

CURVATURES = np.geomspace(0.3, 3, 12)
CENTER = RNG.normal(size=12)
COSTS = RNG.normal(size=12)
CONSTRAINT_MATRIX = RNG.normal(size=(8, 12))
CONSTRAINT_BOUNDS = RNG.normal(size=8) / 2


def compute_logistic_loss(w, batch):
    features, labels, _ = batch
    return jnp.logaddexp(0, -labels * (features @ w))


def compute_parity_gap(w, batch, scale=1.0):
    """Returns `scale` times the difference between the two groups' mean predicted probabilities."""
    features, _, group = batch
    rates = jax.nn.sigmoid(features @ w)
    return scale * (rates @ group / group.sum() - rates @ (1 - group) / (1 - group).sum())


def compute_exact_loss(w):
    return np.logaddexp(0, -LABELS * (FEATURES @ np.float64(w))).mean()


def compute_exact_parity_gap(w):
    rates = expit(FEATURES @ np.float64(w))
    return rates[IS_IN_GROUP].mean() - rates[~IS_IN_GROUP].mean()


@functools.cache
def compute_optimal_loss(max_parity_gap):
    constraint = {"type": "ineq", "fun": lambda w: max_parity_gap - compute_exact_parity_gap(w)}
    return scipy.optimize.minimize(compute_exact_loss, np.zeros(8), constraints=constraint, tol=1e-12).fun


def assert_solves_fairness_problem(w, multiplier):
    assert abs(compute_exact_loss(w) / compute_optimal_loss(MAX_PARITY_GAP) - 1) < 0.005
    assert abs(compute_exact_parity_gap(w) / MAX_PARITY_GAP - 1) < 0.1
    sensitivity = (compute_optimal_loss(MAX_PARITY_GAP - 1e-3) - compute_optimal_loss(MAX_PARITY_GAP + 1e-3)) / 2e-3
    assert_allclose(multiplier, sensitivity, rtol=0.1)
