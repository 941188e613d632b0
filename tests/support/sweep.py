"""Realistic regression problems, solved with default settings and compared with Clarabel's optimum.

`python -m tests.support.sweep PATTERN` runs the cases whose id, size/bits/term/loss/data, matches the regular
expression. The id seeds the random generator, so renaming a term, loss or dataset changes its problems.
"""

import functools
import itertools
import re
import sys
import warnings
import zlib
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
from sklearn import datasets

import jaxgd
from jaxgd import penalties, sets
from tests.support.reference import round_to_float32


class SweepLoss(NamedTuple):
    compute_value: Callable  # (numpy or jax.numpy, predictions, targets) -> scalar
    make_model: Callable  # (cvxpy predictions, targets) -> cvxpy expression


LOSSES = {
    "squares": SweepLoss(lambda xp, p, y: ((p - y) ** 2).mean(), lambda p, y: cp.sum_squares(p - y) / len(y)),
    "huber": SweepLoss(
        lambda xp, p, y: xp.where(abs(p - y) < 1, (p - y) ** 2, 2 * abs(p - y) - 1).mean(),
        lambda p, y: cp.mean(cp.huber(p - y)),
    ),
    "logistic": SweepLoss(
        lambda xp, p, y: xp.logaddexp(0, -y * p).mean(), lambda p, y: cp.mean(cp.logistic(-cp.multiply(y, p)))
    ),
    "hinge2": SweepLoss(
        lambda xp, p, y: (xp.maximum(0, 1 - y * p) ** 2).mean(),
        lambda p, y: cp.sum_squares(cp.pos(1 - cp.multiply(y, p))) / len(y),
    ),
    "rms": SweepLoss(lambda xp, p, y: xp.sqrt(((p - y) ** 2).mean()), lambda p, y: cp.norm(p - y) / len(y) ** 0.5),
    "pinball": SweepLoss(
        lambda xp, p, y: xp.maximum(0.8 * (y - p), 0.2 * (p - y)).mean(),
        lambda p, y: cp.mean(cp.maximum(0.8 * (y - p), 0.2 * (p - y))),
    ),
    "hinge": SweepLoss(
        lambda xp, p, y: xp.maximum(0, 1 - y * p).mean(), lambda p, y: cp.mean(cp.pos(1 - cp.multiply(y, p)))
    ),
    "absolute": SweepLoss(lambda xp, p, y: abs(p - y).mean(), lambda p, y: cp.norm1(p - y) / len(y)),
    "minimax": SweepLoss(lambda xp, p, y: abs(p - y).max(), lambda p, y: cp.norm_inf(p - y)),
}
CLASSIFICATION_LOSSES = ("logistic", "hinge2", "hinge")
TERMS = ("free", "box", "monotone", "ellipsoid", "plane", "polyhedron", "l1", "ridge", "group", "variation")
DATASETS = ("diabetes", "cancer", "wine", "years", "timestamps", "uncentred", "duplicates", "offset", "small")
SKLEARN_LOADERS = {
    "diabetes": functools.partial(datasets.load_diabetes, scaled=False),
    "cancer": datasets.load_breast_cancer,
    "wine": datasets.load_wine,
}
SIZES = (11, 40, 1030)

# Verdicts. A run that reports its own failure has the name of its status instead.
CORRECT = "correct"
FALSE_SUCCESS = "false success"
GAP_BELOW_ERROR = "gap below error"
NO_REFERENCE = "no reference"

CASES_BETWEEN_CACHE_CLEARS = 180  # Each compiled program holds memory maps.


class SweepCase(NamedTuple):
    size: int
    bits: int
    term: str
    loss: str
    dataset: str

    def __str__(self):
        return "/".join(map(str, self))


class SweepTerm(NamedTuple):
    """A constraint or a penalty, as keyword arguments of `minimize` and as functions of a cvxpy expression."""

    options: dict
    make_constraints: Callable
    make_penalty: Callable


class SweepProblem(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    least_squares_fit: np.ndarray
    term: SweepTerm


class SweepOutcome(NamedTuple):
    verdict: str
    summary: str


def make_dataset(name, size, rng):
    """Returns a feature matrix with `size` columns, of which the first is all ones, and the targets."""
    row_count = max(150, 2 * size)
    features = rng.normal(size=(row_count, size - 1))
    y = features @ rng.normal(size=size - 1) * (10 / size) ** 0.5 + rng.normal(size=row_count)
    if name in SKLEARN_LOADERS:
        raw_features, raw_targets = SKLEARN_LOADERS[name](return_X_y=True)
        indices = rng.choice(len(raw_features), row_count, replace=row_count > len(raw_features))
        raw_features = raw_features[:, : size - 1]
        features[:, : raw_features.shape[1]] = raw_features[indices]
        y = raw_targets[indices] + 0.3 * rng.normal(size=row_count)
    elif name == "years":
        features[:, 0] = np.round(2010 + 5 * features[:, 0])
    elif name == "timestamps":
        features[:, 0] = 1.7e9 + 2e7 * features[:, 0]
    elif name == "uncentred":
        features += 10 ** rng.uniform(1, 3, size - 1)
    elif name == "duplicates":
        features[:, 1] = features[:, 0] + 1e-3 * features[:, 1]
    elif name == "offset":
        y = y + 1e4
    elif name == "small":
        y = y * 1e-3
    return round_to_float32(np.c_[np.ones(row_count), features]), round_to_float32(y)


def make_constraint_term(constraint, make_constraints):
    return SweepTerm(
        options={"constraint": constraint}, make_constraints=make_constraints, make_penalty=lambda w: cp.Constant(0)
    )


def make_penalty_term(penalty, make_penalty):
    return SweepTerm(options={"penalty": penalty}, make_constraints=lambda w: [], make_penalty=make_penalty)


def make_term(name, unconstrained_fit, weight, rng):
    """Returns the named term. A set is sized to exclude `unconstrained_fit`, so that it is active at the optimum."""
    size = len(unconstrained_fit)
    median_magnitude = float(round_to_float32(np.median(abs(unconstrained_fit))))
    non_intercept_mask = np.r_[0, np.ones(size - 1)]
    A = round_to_float32(rng.normal(size=(5, size)))
    factor = np.eye(size) + rng.normal(size=(size, size)) / 3 / size**0.5
    match name:
        case "free":
            return make_constraint_term(None, lambda w: [])
        case "box":
            intercept_bound = round_to_float32(1e3 * abs(unconstrained_fit).max())
            bound = np.where(non_intercept_mask, median_magnitude, intercept_bound)
            return make_constraint_term(sets.Box(-bound, bound), lambda w: [w >= -bound, w <= bound])
        case "monotone":
            return make_constraint_term(sets.Monotone(), lambda w: [cp.diff(w) >= 0])
        case "ellipsoid":
            matrix = round_to_float32(factor.T @ factor)
            radius = float(round_to_float32(np.linalg.norm(factor @ unconstrained_fit) / 2))
            ellipsoid = sets.Ellipsoid(matrix, radius=radius)
            return make_constraint_term(ellipsoid, lambda w: [cp.norm(np.linalg.cholesky(matrix).T @ w) <= radius])
        case "plane":
            hyperplane = sets.Hyperplane(A[0], median_magnitude)
            return make_constraint_term(hyperplane, lambda w: [A[0] @ w == median_magnitude])
        case "polyhedron":
            polyhedron = sets.Polyhedron(A, upper=median_magnitude)
            return make_constraint_term(polyhedron, lambda w: [A @ w <= median_magnitude])
        case "l1":
            return make_penalty_term(penalties.L1(weight * non_intercept_mask), lambda w: weight * cp.norm1(w[1:]))
        case "ridge":
            ridge = penalties.SquaredL2(weight * non_intercept_mask)
            return make_penalty_term(ridge, lambda w: weight * cp.sum_squares(w[1:]) / 2)
        case "group":
            return make_penalty_term(
                penalties.GroupLasso(weight, np.arange(size) // 3),
                lambda w: weight * sum(cp.norm(w[start : start + 3]) for start in range(0, size, 3)),
            )
        case "variation":
            return make_penalty_term(penalties.TotalVariation(weight), lambda w: weight * cp.norm1(cp.diff(w)))
    raise ValueError(f"name must be one of {TERMS}, but is {name!r}.")


def make_problem(case):
    """Generates the same data for both precisions. The set or penalty takes the precision that is enabled."""
    rng = np.random.default_rng(zlib.crc32(str(case._replace(bits=0)).encode()))
    X, y = make_dataset(case.dataset, case.size, rng)
    if case.loss in CLASSIFICATION_LOSSES:
        keeps_label = rng.uniform(size=len(y)) > 0.1
        y = np.where((y > np.median(y)) == keeps_label, 1.0, -1.0)
    column_norms = np.linalg.norm(X, axis=0)
    fit = np.linalg.lstsq(X / column_norms, y)[0] / column_norms
    weight = 2**-6 * (2**-10 if y.std() < 0.1 else 1)
    return SweepProblem(X=X, y=y, least_squares_fit=fit, term=make_term(case.term, fit, weight, rng))


def evaluate_objective(case, w):
    """Returns the loss plus the penalty at `w`, in float64."""
    problem = make_problem(case)
    loss = LOSSES[case.loss].compute_value(np, problem.X @ w, problem.y)
    return loss + problem.term.make_penalty(cp.Constant(w)).value


@functools.cache
def solve_with_clarabel(case):
    """Returns the minimiser, found in coordinates in which the columns are orthonormal, or None if Clarabel fails."""
    X, y, fit, term = make_problem(case)
    Q, R = np.linalg.qr(X)
    step = y.std() * len(y) ** 0.5 * cp.Variable(case.size)
    w = fit + np.linalg.inv(R) @ step
    objective = LOSSES[case.loss].make_model(X @ fit + Q @ step, y) + term.make_penalty(w)
    problem = cp.Problem(cp.Minimize(objective / evaluate_objective(case, fit)), term.make_constraints(w))
    try:
        problem.solve(cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)
    except cp.SolverError:
        return None
    return w.value if problem.status in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE) else None


def run_case(case):
    """Solves the case with `minimize`, and classifies the result against Clarabel's."""
    with warnings.catch_warnings(action="ignore"):
        minimizer = solve_with_clarabel(case._replace(bits=0))
    if minimizer is None:
        return SweepOutcome(NO_REFERENCE, "")

    def compute_loss(w, X, y):
        return LOSSES[case.loss].compute_value(jnp, X @ w, y)

    with jax.enable_x64(case.bits == 64), warnings.catch_warnings(action="ignore"):
        X, y, _, term = make_problem(case)
        x0 = np.zeros(case.size)
        constraint = term.options.get("constraint")
        initial_iterate = x0 if constraint is None else constraint(x0)
        radius = 10 * np.linalg.norm(minimizer) + 1
        result = jaxgd.minimize(compute_loss, x0, (X, y), convex=True, radius=radius, **term.options)
        x = np.asarray(result.x, float)
        minimum = evaluate_objective(case, minimizer)
        eps = np.finfo(result.x.dtype).eps

    error = evaluate_objective(case, x) - minimum
    scale = min(abs(minimum), evaluate_objective(case, np.asarray(initial_iterate, float)) - minimum)
    summary = f"steps {result.steps}, error {error / max(scale, 1e-300):.1e} of {scale:.2g}, gap {result.gap:.1e}"

    # The objective's change when the minimiser is perturbed by one rounding error in each entry.
    sign_vectors = np.random.default_rng(0).choice([-1, 1], (4, case.size))
    rounding_error = max(
        abs(evaluate_objective(case, minimizer * (1 + eps * signs)) - minimum) for signs in sign_vectors
    )
    clarabel_error = 1e-7 * abs(minimum) + 1e-9 * y.var()

    if error > float(result.gap) + 2 * rounding_error + clarabel_error:
        return SweepOutcome(GAP_BELOW_ERROR, summary)
    if not result.converged:
        return SweepOutcome(jaxgd.Status(int(result.status)).name.lower(), summary)
    if error > 1e-3 * scale + 2 * rounding_error + clarabel_error:
        return SweepOutcome(FALSE_SUCCESS, summary)
    return SweepOutcome(CORRECT, summary)


def list_cases(size, stride=1):
    """Returns every `stride`-th pair of a term and a loss, on all datasets. A pair compiles once for each precision."""
    pairs = list(itertools.product(TERMS, LOSSES))[::stride]
    return [
        SweepCase(size=size, bits=bits, term=term, loss=loss, dataset=dataset)
        for term, loss in pairs
        for bits in (32, 64)
        for dataset in DATASETS
    ]


def main():
    pattern = sys.argv[1]
    cases = [case for size in SIZES for case in list_cases(size) if re.search(pattern, str(case))]
    verdict_counts = Counter()
    for index, case in enumerate(cases):
        if index % CASES_BETWEEN_CACHE_CLEARS == 0:
            jax.clear_caches()
        outcome = run_case(case)
        verdict_counts[case.bits, outcome.verdict] += 1
        print(case, outcome.verdict, outcome.summary, flush=True)
    print(*sorted(verdict_counts.items()), sep="\n")


if __name__ == "__main__":
    main()
