"""`minimize` on smooth problems: warm time to 1e-6 of the initial error, with the least step limit that reaches it."""

from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

import jax

import jaxgd
from benchmarks import peers, problems
from benchmarks.harness import Benchmark, Call, Case, get_device_scale, make_jitted_call
from benchmarks.peers import LimitedSolver
from benchmarks.problems import Problem
from jaxgd import sets

ACCURACY = 1e-6
_MAX_STEP_LIMIT = 2**13
_PROBE_TIMEOUT_SECONDS = 2
ErrorFunction = Callable[[Any], Any]


def make_jaxgd_solver(problem: Problem, **options: Any) -> LimitedSolver:
    options |= {"constraint": problem.constraint, "penalty": problem.penalty, "convex": True}
    return lambda max_steps, x0, args: jaxgd.minimize(problem.fun, x0, args, max_steps=max_steps, **options).x


def find_step_limit(is_sufficient: Callable[[int], Any]) -> int:
    """Returns the least sufficient step limit to within 3%, or the last one tried if the search gave up."""
    is_sufficient(1)  # compiles, so that the timeout below is of a warm call
    low = 0
    high = 2
    while True:
        start_time = perf_counter()
        if is_sufficient(high):
            break
        if perf_counter() - start_time >= _PROBE_TIMEOUT_SECONDS or high >= _MAX_STEP_LIMIT:
            return high
        low = high
        high *= 2
    while high - low > 1 + high // 30:
        middle = (low + high) // 2
        if is_sufficient(middle):
            high = middle
        else:
            low = middle
    return high


def make_tuned_call(
    make_solver: Callable[[Problem], LimitedSolver],
    problem: Problem,
    compute_error: ErrorFunction,
    accuracy: float,
    mode: str = "jit",
) -> Call:
    """Returns the call with the least step limit that reaches `accuracy`.

    `mode` is "jit", "eager", or "static" for a jitted solver whose step limit cannot be traced.
    """
    solve = make_solver(problem)
    probe = jax.jit(solve) if mode == "jit" else solve
    max_steps = find_step_limit(lambda limit: compute_error(probe(limit, problem.x0, problem.args)) <= accuracy)
    note = f"{max_steps} steps"
    if mode == "eager":
        return Call(partial(solve, max_steps), (problem.x0, problem.args), note)
    return make_jitted_call(partial(solve, max_steps), problem.x0, problem.args, note=note)


def make_error_function(problem: Problem) -> ErrorFunction:
    """Returns x → |F(x) − F*| / (F(x0) − F*). The absolute value exposes a reference F* that is too high."""
    constraint = problem.constraint
    penalty = problem.penalty

    @jax.jit
    def compute_value(x: jax.Array, args: Any) -> jax.Array:
        x = x if constraint is None else constraint(x)
        return problem.fun(x, *args) + (0 if penalty is None else penalty(x))

    reference = jaxgd.minimize(problem.fun, problem.x0, problem.args, constraint=constraint, penalty=penalty, tol=1e-7)
    initial_error = compute_value(problem.x0, problem.args) - reference.value
    return lambda x: abs(compute_value(x, problem.args) - reference.value) / initial_error


def build_smooth(make_problem: Callable[[], Problem]) -> Benchmark:
    problem = make_problem()
    compute_error = make_error_function(problem)
    is_unconstrained = problem.constraint is None and problem.penalty is None
    is_box = isinstance(problem.constraint, sets.Box)
    contenders: dict[str, Callable[[], Call]] = {}

    def add_contender(name: str, make_solver: Callable[[Problem], LimitedSolver], mode: str = "jit") -> None:
        contenders[name] = partial(make_tuned_call, make_solver, problem, compute_error, ACCURACY, mode)

    add_contender("jaxgd", make_jaxgd_solver)
    add_contender("jaxgd, eager", make_jaxgd_solver, "eager")
    add_contender("jaxopt FISTA", partial(peers.make_jaxopt_solver, "FISTA"))
    add_contender("jaxopt gradient", partial(peers.make_jaxopt_solver, "gradient"))
    if is_unconstrained:
        add_contender("jaxopt LBFGS", partial(peers.make_jaxopt_solver, "LBFGS"))
        add_contender("optax.lbfgs", peers.make_optax_lbfgs_solver)
        add_contender("optimistix", peers.make_optimistix_solver, "static")
    if is_box:
        add_contender("jaxopt LBFGSB", partial(peers.make_jaxopt_solver, "LBFGSB"))
    if is_unconstrained or is_box:
        add_contender("SciPy L-BFGS-B", peers.make_scipy_solver, "eager")
    if problem.penalty is not None:
        add_contender("scikit-learn", peers.make_sklearn_lasso_solver, "eager")
        add_contender("jaxgd, tol=0", partial(make_jaxgd_solver, tol=0.0))  # which uses no working sets
    is_small = problem.x0.size <= 500 and problem.args[0].size <= 500_000
    if is_small and problem.fun is not problems.log_wealth_loss:
        contenders["cvxpy"] = partial(peers.make_cvxpy_call, problem)
    return Benchmark(contenders, compute_error, ACCURACY, excluded=("scikit-learn", "cvxpy"))


def list_cases(scale: int) -> Iterator[Case]:
    for name, make_problem in problems.list_smooth_problems(scale * get_device_scale()).items():
        yield Case(f"solve {name}", partial(build_smooth, make_problem), float64=True)
