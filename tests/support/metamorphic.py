"""A seeded metamorphic sweep: well-scaled problems with planted solutions, solved in other units and origins.

Each base problem is stated in variables u, and its solution satisfies the KKT conditions by construction. The solver
receives it in x = offset + scale·u, with rescaled rows and a rescaled objective, and with default settings. The result
is mapped back and judged in float64. The cases of a group differ only in their arrays, so they share an executable.

    python -m tests.support.metamorphic PATTERN    runs the matching cases, and prints the failed and the slow ones
"""

import collections
import dataclasses
import enum
import itertools
import re
import sys
import warnings
import zlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxgd import ConvergenceWarning, Status, minimize, penalties, sets

ACCURACY = 1e-3  # of the objective and of each row, relative to their size in the base problem
ROUNDING_ULPS = 8  # a result may be off by this many roundings of each term of the transformed problem
SIZES = (10, 100, 3000)
MAX_DENSE_SIZE = 100
SLOW_STEP_COUNT = 3000


class Verdict(enum.Enum):
    CORRECT = enum.auto()
    UNREPRESENTABLE = enum.auto()  # inconclusive, and the dtype cannot represent the solution to ACCURACY
    INCONCLUSIVE = enum.auto()
    FALSE_STATUS = enum.auto()
    GAP_BELOW_ERROR = enum.auto()


class Group(NamedTuple):
    family: str
    size: int
    bits: int

    def __str__(self):
        return "/".join(map(str, self))


class Outcome(NamedTuple):
    verdict: Verdict
    status: Status
    steps: int
    evaluations: int
    error: float  # of the objective, relative
    violation: float  # relative


def compute_squared_loss(z, xp):
    return xp.mean(z**2) / 2


def compute_logistic_loss(z, xp):
    return xp.mean(xp.logaddexp(z, 0) + xp.logaddexp(-z, 0)) / 2


@dataclasses.dataclass
class BaseProblem:
    """min loss(Mu + m) + cost·u + l1_weights·|u| over lower ≤ u ≤ upper, subject to row_function(Au) ≤ bounds."""

    solution: np.ndarray
    loss: Callable | None = None
    features: np.ndarray | None = None  # M. Its last column is an intercept
    intercepts: np.ndarray | None = None  # m
    cost: np.ndarray | None = None
    l1_weights: np.ndarray | None = None
    lower: np.ndarray | None = None
    upper: np.ndarray | None = None
    rows: scipy.sparse.csr_array | None = None  # A
    bounds: np.ndarray | None = None
    has_exponential_rows: bool = False
    multipliers: np.ndarray | None = None  # of Au
    expected_status: Status = Status.CONVERGED

    def compute_value(self, u):
        value = 0 if self.loss is None else self.loss(self.features @ u + self.intercepts, np)
        value += 0 if self.cost is None else self.cost @ u
        return value + (0 if self.l1_weights is None else self.l1_weights @ abs(u))


def make_regression(rng, size, loss, *, has_box=False, has_l1=False):
    """Corrects each column along the loss's gradient, so that the planted solution is stationary."""
    row_count = 4 * size if size <= MAX_DENSE_SIZE else 150
    solution = rng.normal(size=size)
    gradient = np.zeros(size)
    problem = BaseProblem(solution, loss)
    is_free = (np.arange(size) < min(size // 2, 12)) | (np.arange(size) == size - 1)
    if has_l1:
        problem.l1_weights = np.r_[np.full(size - 1, 0.1), 0]
        solution *= is_free
        gradient = problem.l1_weights * np.where(is_free, -np.sign(solution), rng.uniform(-0.9, 0.9, size))
    elif has_box:
        solution[~is_free] = -rng.uniform(0, 1, np.sum(~is_free)) / size**0.5
        problem.lower = np.where(is_free, -np.inf, solution)
        problem.upper = np.where(is_free, np.inf, solution + 2)
        gradient = np.where(is_free, 0, rng.uniform(0.01, 0.1, size))
    else:
        solution /= size**0.5

    half = rng.normal(size=row_count // 2)
    residuals = np.r_[half, -half]  # both losses are even, so the intercept is stationary
    slopes = (residuals if loss is compute_squared_loss else np.tanh(residuals / 2) / 2) / row_count
    features = rng.normal(size=(row_count, size))
    features += np.outer(slopes, gradient - slopes @ features) / (slopes @ slopes)
    features[:, -1] = 1
    problem.features = features
    problem.intercepts = residuals - features @ solution
    return problem


def make_program(rng, size, *, is_quadratic=False, has_exponential_rows=False, variant="solvable"):
    """A program whose last two rows are opposite, and whose first variable only relaxes its rows as it grows."""
    row_count = size // 2 + 2
    entries_per_row = 4
    columns = (np.arange(row_count)[:, None] * 2 + np.array([0, 1, 3, size // 2 + 1])) % size
    values = rng.choice([-1, 1], columns.shape) * rng.uniform(0.5, 1.5, columns.shape)
    values[:, 1] = 2 + abs(values[:, 1])
    columns[-2:] = np.arange(2, 2 + entries_per_row)
    values[-1] = -values[-2]
    values = np.where(columns == 0, -abs(values), values)
    row_indices = np.repeat(np.arange(row_count), entries_per_row)
    rows = scipy.sparse.csr_array((values.ravel(), (row_indices, columns.ravel())), (row_count, size))

    is_active_row = (rng.uniform(size=row_count) < 0.7) & (np.arange(row_count) < row_count - 2)
    is_basic = np.zeros(size, bool)
    is_basic[columns[is_active_row, 1]] = True
    solution = np.where(is_basic, rng.uniform(0.5, 1.5, size), 0)
    multipliers = np.where(is_active_row, rng.uniform(0.5, 1.5, row_count), 0)
    slacks = np.where(is_active_row, 0, rng.uniform(0.5, 1.5, row_count))
    slacks[-2:] = {"infeasible": -0.1, "nearly_infeasible": 1e-4}.get(variant, slacks[-2:])
    problem = BaseProblem(
        solution,
        cost=np.where(is_basic, 0, rng.uniform(0.5, 1.5, size)) - rows.T @ multipliers,
        lower=np.zeros(size),
        upper=np.where(np.arange(size) % 3 == 1, 5, np.inf),
        rows=rows,
        bounds=rows @ solution + slacks,
        has_exponential_rows=has_exponential_rows,
        multipliers=multipliers,
        expected_status={"infeasible": Status.INFEASIBLE, "unbounded": Status.UNBOUNDED}.get(variant, Status.CONVERGED),
    )
    if variant == "unbounded":
        problem.cost[0] = -1
    if variant == "nearly_unbounded":  # the first variable leaves its rows, and has a small cost and a distant bound
        rows.data[rows.indices == 0] = 0
        problem.cost[0] = -1e-4
        problem.upper[0] = solution[0] = 1e4 * size
    if is_quadratic:
        problem.loss = compute_squared_loss
        problem.features = rng.normal(size=(20, size))
        problem.features[:, 0] = 0
        problem.intercepts = -problem.features @ solution
    return problem


REGRESSIONS = {
    "logistic": lambda rng, size: make_regression(rng, size, compute_logistic_loss),
    "box_squares": lambda rng, size: make_regression(rng, size, compute_squared_loss, has_box=True),
    "lasso": lambda rng, size: make_regression(rng, size, compute_squared_loss, has_l1=True),
}
PROGRAMS = {
    "linear": {},
    "quadratic": {"is_quadratic": True},
    "exponential": {"has_exponential_rows": True},
}
PROGRAM_VARIANTS = ("solvable", "infeasible", "nearly_infeasible", "unbounded", "nearly_unbounded")
GROUPS = [Group(*group) for group in itertools.product([*REGRESSIONS, *PROGRAMS], SIZES, (32, 64))]


class Transformation(NamedTuple):
    """Each field is a number of decades, with None for no change."""

    offset: int | None = None  # of every variable, in its own units
    one_variable: int | None = None
    all_variables: int | None = None  # each scale is log-uniform within this many decades of 1
    one_row: int | None = None
    all_rows: int | None = None
    objective: int | None = None
    column_mean: int | None = None  # of the features, which the intercept absorbs

    def __str__(self):
        return ",".join(f"{name}={value}" for name, value in self._asdict().items() if value is not None) or "identity"


def list_transformations(group):
    large_offset = 4 if group.bits == 32 else 9
    transformations = [
        Transformation(),
        Transformation(offset=2),
        Transformation(offset=large_offset),
        Transformation(one_variable=-6),
        Transformation(one_variable=6),
        Transformation(all_variables=3),
        Transformation(objective=-8),
        Transformation(objective=8),
    ]
    if group.family in PROGRAMS:
        combined = Transformation(offset=1, all_variables=2, all_rows=2, objective=-3)
        return [*transformations, Transformation(one_row=-6), Transformation(all_rows=4), combined]
    combined = Transformation(all_variables=2, objective=3, column_mean=2)
    column_means = (1, 2, 3) if group.bits == 32 else (2, 4, 6)
    return [*transformations, *(Transformation(column_mean=decades) for decades in column_means), combined]


def list_cases(group):
    """Returns (variant, transformation) pairs. A special variant of a program takes every third transformation."""
    transformations = list_transformations(group)
    cases = [("solvable", transformation) for transformation in transformations]
    if group.family in PROGRAMS:
        for index, variant in enumerate(PROGRAM_VARIANTS[1:]):
            cases += [(variant, transformation) for transformation in transformations[index % 3 :: 3]]
    return cases


def sample_scales(rng, size, single_decades, spread_decades, index):
    scales = 10.0 ** (rng.uniform(-1, 1, size) * (spread_decades or 0))
    scales[index] *= 10.0 ** (single_decades or 0)
    return scales


class TransformedProblem:
    """The base problem in x = offset + scale·u, with its data rounded to `dtype`."""

    def __init__(self, base, transformation, rng, dtype):
        self.base = base
        self.dtype = dtype
        size = base.solution.size
        self.scale = sample_scales(rng, size, transformation.one_variable, transformation.all_variables, index=1)
        self.offset = self.scale * (0 if transformation.offset is None else 10.0**transformation.offset)
        if base.l1_weights is not None:  # the penalty fixes the origin of all but the intercept
            self.offset[:-1] = 0
        self.weight = 10.0 ** (transformation.objective or 0)
        self.column_mean = 0 if transformation.column_mean is None else 10.0**transformation.column_mean
        if base.rows is not None:
            active_row = np.argmax(base.multipliers)
            self.row_scales = sample_scales(
                rng, len(base.bounds), transformation.one_row, transformation.all_rows, active_row
            )

    def map_to_base(self, x):
        u = (np.float64(x) - self.offset) / self.scale
        u[-1] += self.column_mean * u[:-1].sum()
        return u

    def get_solution(self):
        u = self.base.solution.copy()
        u[-1] -= self.column_mean * u[:-1].sum()
        return self.offset + self.scale * u

    def get_features(self):
        features = self.base.features.copy()
        features[:, :-1] += self.column_mean
        return features / self.scale

    def solve(self, **options):
        base = self.base
        dtype = self.dtype
        data = {"weight": dtype(self.weight)}
        if base.loss is not None:
            features = self.get_features()
            data |= {"features": dtype(features), "intercepts": dtype(base.intercepts - features @ self.offset)}
        if base.cost is not None:
            data["cost"] = dtype(self.weight * base.cost / self.scale)
        if base.l1_weights is not None:
            options["penalty"] = penalties.L1(dtype(self.weight * base.l1_weights / self.scale))
        if base.lower is not None:
            limits = (dtype(self.offset + self.scale * limit) for limit in (base.lower, base.upper))
            options["constraint"] = sets.Box(*limits)
        if base.rows is not None:
            options["subject_to"] = self.make_constraint()

        def compute_objective(x, data):
            value = data["cost"] @ x if "cost" in data else 0
            if base.loss is not None:
                value += data["weight"] * base.loss(data["features"] @ x + data["intercepts"], jnp)
            return value

        return minimize(compute_objective, dtype(self.offset), (data,), **options)

    def make_constraint(self):
        base = self.base
        dtype = self.dtype
        matrix = base.rows.copy()  # which keeps its explicit zeros, and so its shape as a pytree
        matrix.data = matrix.data / self.scale[matrix.indices]
        bounds = base.bounds + matrix @ self.offset
        if not base.has_exponential_rows:
            matrix.data *= np.repeat(self.row_scales, np.diff(matrix.indptr))
            matrix = matrix.astype(dtype) if matrix.shape[1] > MAX_DENSE_SIZE else dtype(matrix.toarray())
            return sets.AtMost(dtype(self.row_scales * bounds)).of(matrix)

        def compute_rows(x, values, columns, bounds, row_scales):
            return row_scales * jnp.exp((jnp.sum(values * x[columns], 1) - bounds) / 4)

        shape = (len(bounds), -1)
        arrays = (dtype(matrix.data.reshape(shape)), matrix.indices.reshape(shape), dtype(bounds))
        return sets.AtMost(dtype(self.row_scales)).of(compute_rows, *arrays, dtype(self.row_scales))

    def estimate_rounding_errors(self):
        """Returns the effect of one rounding of each term, on the base objective and on each base row."""
        base = self.base
        x_error = np.finfo(self.dtype).eps * abs(self.get_solution())
        value_error = 0.0
        row_errors = 0.0
        if base.loss is not None:
            z_errors = np.linalg.norm(self.get_features() * x_error, axis=1)
            value_error += np.mean(z_errors**2) + np.linalg.norm(z_errors) / len(z_errors)
        if base.rows is not None:
            row_errors = abs(base.rows) @ (x_error / self.scale)
            value_error += base.multipliers @ row_errors + abs(base.cost) @ (x_error / self.scale)
        return value_error, row_errors


def judge_result(problem, result):
    base = problem.base
    status = Status(int(result.status))
    u = problem.map_to_base(result.x)
    optimum = base.compute_value(base.solution)
    value_error, row_errors = problem.estimate_rounding_errors()
    with np.errstate(all="ignore"):
        error = base.compute_value(u) - optimum
        violations = np.zeros(1) if base.rows is None else np.maximum(base.rows @ u - base.bounds, 0)
    is_accurate = abs(error) <= ACCURACY * abs(optimum) + ROUNDING_ULPS * value_error
    # A row has four terms of about 1.
    is_feasible = np.all(violations <= 4 * ACCURACY + ROUNDING_ULPS * row_errors)
    is_representable = value_error <= ACCURACY * abs(optimum) and np.all(row_errors <= ACCURACY)
    is_solvable = base.expected_status == Status.CONVERGED

    if is_solvable and float(result.gap) / problem.weight < error - ROUNDING_ULPS * value_error:
        verdict = Verdict.GAP_BELOW_ERROR
    elif status in (Status.STALLED, Status.OUT_OF_STEPS):
        verdict = Verdict.INCONCLUSIVE if is_representable else Verdict.UNREPRESENTABLE
    elif status == base.expected_status and (not is_solvable or (is_accurate and is_feasible)):
        verdict = Verdict.CORRECT
    else:
        verdict = Verdict.FALSE_STATUS
    counts = (int(result.steps), int(result.evaluations))
    return Outcome(verdict, status, *counts, error=float(error / abs(optimum)), violation=float(violations.max()))


def make_problem(group, variant, transformation, seed=0):
    rng = np.random.default_rng([seed, zlib.crc32(f"{group.family}/{variant}/{transformation}".encode())])
    if group.family in REGRESSIONS:
        base = REGRESSIONS[group.family](rng, group.size)
    else:
        base = make_program(rng, group.size, variant=variant, **PROGRAMS[group.family])
    return TransformedProblem(base, transformation, rng, np.float32 if group.bits == 32 else np.float64)


def run_case(group, variant, transformation, seed=0, **options):
    problem = make_problem(group, variant, transformation, seed)
    with jax.enable_x64(group.bits == 64), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return judge_result(problem, problem.solve(**options))


def print_outcomes(pattern, **options):
    for group in GROUPS:
        verdict_counts = collections.Counter()
        evaluation_count = 0
        for variant, transformation in list_cases(group):
            name = f"{group}/{variant}/{transformation}"
            if not re.search(pattern, name):
                continue
            verdict, status, steps, evaluations, error, violation = run_case(group, variant, transformation, **options)
            verdict_counts[verdict.name] += 1
            evaluation_count += evaluations
            if verdict != Verdict.CORRECT or steps > SLOW_STEP_COUNT:
                print(f"  {name}: {verdict.name}, {status.name}, {steps=}, {error=:.1e}, {violation=:.1e}", flush=True)
        if verdict_counts:
            print(group, dict(verdict_counts), f"{evaluation_count} evaluations", flush=True)


if __name__ == "__main__":
    print_outcomes("".join(sys.argv[1:]))
