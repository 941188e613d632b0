"""Reference solutions in float64, computed without jaxgd."""

from typing import NamedTuple

import cvxpy as cp
import numpy as np


class ReferenceSolution(NamedTuple):
    x: np.ndarray
    value: float


def round_to_float32(array):
    """Returns float64 values that float32 represents exactly, so that both precisions solve the same problem."""
    return np.asarray(np.float32(array), float)


def solve_with_cvxpy(make_objective, make_constraints, shape):
    """Minimises with Clarabel. `make_objective` and `make_constraints` take a cvxpy variable of the given shape."""
    x = cp.Variable(shape)
    problem = cp.Problem(cp.Minimize(make_objective(x)), make_constraints(x))
    problem.solve(cp.CLARABEL, tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)
    return ReferenceSolution(x=x.value, value=problem.value)


def project_with_cvxpy(entry, point):
    """Projects `point` onto the set of a catalogue entry, with parameter 1."""
    return solve_with_cvxpy(lambda x: cp.sum_squares(x - point), lambda x: entry.make_model(x, 1.0), entry.shape).x


def soft_threshold(x, threshold):
    return np.sign(x) * np.maximum(abs(x) - threshold, 0)
