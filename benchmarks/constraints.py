"""`subject_to=` on sparse linear and quadratic programs, and a penalty on a linear map in image deblurring."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgd
from benchmarks.harness import Benchmark, Call, Case, make_jitted_call
from jaxgd import penalties, sets

TOL = 1e-7
MAX_STEPS = 500_000
MAX_OSQP_STEPS = 4000  # each runs conjugate gradients


class Program(NamedTuple):
    """Minimise xᵀPx / 2 + q·x + r with row_lower ≤ Ax ≤ row_upper and lower ≤ x ≤ upper. P is None if linear."""

    P: Any
    q: np.ndarray
    r: float
    A: Any
    row_lower: np.ndarray
    row_upper: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    def compute_value(self, x: Any) -> Any:
        return self.q @ x + self.r + (0 if self.P is None else x @ (self.P @ x) / 2)

    def split_rows(self, include_bounds: bool = False) -> tuple[Any, np.ndarray, Any, np.ndarray]:
        """Returns E, b, G and h, such that the rows are Ex = b and Gx ≥ h."""
        from scipy import sparse

        A, lower, upper = self.stack_bounds() if include_bounds else (self.A, self.row_lower, self.row_upper)
        is_equality = lower == upper
        has_lower = ~is_equality & (lower > -np.inf)
        has_upper = ~is_equality & (upper < np.inf)
        G = sparse.vstack([A[has_lower], -A[has_upper]]).tocsr()
        return A[is_equality], lower[is_equality], G, np.r_[lower[has_lower], -upper[has_upper]]

    def stack_bounds(self) -> tuple[Any, np.ndarray, np.ndarray]:
        """Returns the rows and their limits, with one more row for each bounded variable."""
        from scipy import sparse

        is_bounded = np.isfinite(self.lower) | np.isfinite(self.upper)
        A = sparse.vstack([self.A, sparse.eye(len(self.q), format="csr")[is_bounded]]).tocsr()
        return A, np.r_[self.row_lower, self.lower[is_bounded]], np.r_[self.row_upper, self.upper[is_bounded]]


def _to_bcoo(matrix: Any) -> Any:
    from jax.experimental.sparse import BCOO

    return None if matrix is None else BCOO.from_scipy_sparse(matrix)


def make_jaxgd_call(program: Program) -> Call:
    def compute_value(x: jax.Array, P: Any, q: jax.Array) -> jax.Array:
        return program._replace(P=P, q=q).compute_value(x)

    options = {
        "constraint": sets.Box(program.lower, program.upper),
        "subject_to": sets.Box(program.row_lower, program.row_upper).of(program.A),
        "tol": TOL,
        "max_steps": MAX_STEPS,
    }
    args = (_to_bcoo(program.P), jnp.asarray(program.q))
    return Call(lambda: jaxgd.minimize(compute_value, np.zeros(len(program.q)), args, **options).x)


def make_mpax_call(program: Program, tol: float = TOL, max_steps: int = MAX_STEPS) -> Call:
    import mpax

    E, b, G, h = program.split_rows()
    data = (program.q, _to_bcoo(E), b, _to_bcoo(G), h, program.lower, program.upper)
    options = {"eps_abs": tol, "eps_rel": tol, "iteration_limit": max_steps}

    def solve(P: Any, data: Any) -> jax.Array:
        if P is None:
            return mpax.r2HPDHG(**options).optimize(mpax.create_lp(*data)).primal_solution
        return mpax.raPDHG(**options).optimize(mpax.create_qp(P, *data)).primal_solution

    return make_jitted_call(solve, _to_bcoo(program.P), jax.tree.map(jnp.asarray, data), note=f"tol {tol:.1e}")


def make_osqp_call(program: Program) -> Call:
    import jaxopt

    A, lower, upper = program.stack_bounds()

    def multiply(matrix: Any, x: jax.Array) -> jax.Array:
        return 0 * x if matrix is None else matrix @ x

    def solve(P: Any, A: Any) -> jax.Array:
        solver = jaxopt.BoxOSQP(matvec_Q=multiply, matvec_A=multiply, tol=TOL, maxiter=MAX_OSQP_STEPS)
        return solver.run(None, (P, jnp.asarray(program.q)), A, (lower, upper)).params.primal[0]

    return make_jitted_call(solve, _to_bcoo(program.P), _to_bcoo(A))


def make_highs_call(program: Program) -> Call:
    from scipy.optimize import linprog

    E, b, G, h = program.split_rows()
    return Call(lambda: linprog(program.q, -G, -h, E, b, np.c_[program.lower, program.upper]).x)


def make_clarabel_call(program: Program) -> Call:
    import clarabel
    from scipy import sparse

    E, b, G, h = program.split_rows(include_bounds=True)
    P = sparse.csc_matrix((len(program.q),) * 2) if program.P is None else sparse.triu(program.P).tocsc()
    cones = [clarabel.ZeroConeT(len(b)), clarabel.NonnegativeConeT(len(h))]
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    data = (P, program.q, sparse.vstack([E, -G]).tocsc(), np.r_[b, -h], cones, settings)
    return Call(lambda: np.array(clarabel.DefaultSolver(*data).solve().x))


def make_error_function(program: Program, optimum: float) -> Callable[[Any], float]:
    """Returns x → the larger of the relative error in the value and the relative violation."""
    A, lower, upper = program.stack_bounds()

    def compute_error(x: Any) -> float:
        x = np.asarray(x, float)
        outputs = A @ x
        violation = np.linalg.norm(outputs - outputs.clip(lower, upper)) / (1 + np.linalg.norm(abs(A) @ abs(x)))
        return max(abs(program.compute_value(x) / optimum - 1), violation)

    return compute_error


def generate_network(rng: np.random.Generator, node_count: int) -> tuple[Any, np.ndarray]:
    """Returns the incidence matrix of a random graph with five arcs for each node, and the arcs' capacities."""
    from scipy import sparse

    arc_count = 5 * node_count
    tails = rng.integers(node_count, size=arc_count)
    heads = (tails + rng.integers(1, 50, arc_count)) % node_count
    indices = (np.r_[heads, tails], np.tile(np.arange(arc_count), 2))
    return sparse.csr_matrix((np.repeat([1.0, -1.0], arc_count), indices)), rng.uniform(1, 10, arc_count)


def build_network_flow(node_count: int, is_quadratic: bool) -> Benchmark:
    from scipy import sparse

    rng = np.random.default_rng(0)
    A, capacities = generate_network(rng, node_count)
    arc_count = len(capacities)
    demands = A @ rng.uniform(0, capacities)
    P = sparse.diags(rng.uniform(0, 1, arc_count)).tocsr() if is_quadratic else None
    program = Program(P, rng.uniform(1, 10, arc_count), 0.0, A, demands, demands, np.zeros(arc_count), capacities)
    optimum = program.compute_value(make_clarabel_call(program).function())

    factories = {
        "jaxgd": make_jaxgd_call,
        "MPAX": make_mpax_call,
        "jaxopt OSQP": make_osqp_call,
        "Clarabel": make_clarabel_call,
    }
    if not is_quadratic:
        factories["HiGHS"] = make_highs_call
    contenders = {name: partial(make_call, program) for name, make_call in factories.items()}
    return Benchmark(contenders, make_error_function(program, optimum), 1e-6, excluded=("Clarabel", "HiGHS"))


def _generate_image(size: int) -> np.ndarray:
    rows, columns = np.mgrid[:size, :size] / size
    image = np.where((abs(rows - 0.35) < 0.12) & (abs(columns - 0.5) < 0.3), 0.7, 0.2 * columns)
    image[(rows - 0.7) ** 2 + (columns - 0.4) ** 2 < 0.03] = 1
    return image


def _compute_differences(x: jax.Array) -> jax.Array:
    return jnp.stack([jnp.diff(x, axis=0, append=x[-1:]), jnp.diff(x, axis=1, append=x[:, -1:])])


def build_deblurring(size: int, accuracy: float) -> Benchmark:
    """Condat-Vu gets the best of a grid of step sizes, and only the steps that it needs. It certifies nothing."""
    weight = 0.005
    kernel = np.exp(-(np.fft.fftfreq(size, 1 / size) ** 2) / 8)
    transfer_function = np.fft.rfft2(np.outer(kernel, kernel) / kernel.sum() ** 2)

    def blur(x: Any) -> jax.Array:
        return jnp.fft.irfft2(jnp.fft.rfft2(x) * transfer_function)

    observed = blur(_generate_image(size)) + np.random.default_rng(0).normal(0, 0.02, (size, size))

    def compute_misfit(x: jax.Array) -> jax.Array:
        return jnp.sum((blur(x) - observed) ** 2) / 2

    penalty = penalties.GroupLasso(weight, axis=0).of(_compute_differences)
    solve = partial(jaxgd.minimize, compute_misfit, observed, constraint=sets.Box(0, 1), penalty=penalty, convex=True)

    @cache
    def get_lower_bound() -> jax.Array:
        result = solve(tol=accuracy / 10)
        return result.value - result.gap

    def compute_error(x: jax.Array) -> jax.Array:
        return (compute_misfit(x) + penalty(x)) / get_lower_bound() - 1

    def run_condat_vu(state: Any, dual_step: float, step_count: int) -> Any:
        primal_step = 0.99 / (1 / 2 + 8 * dual_step)  # the blur has norm 1, and the differences √8

        def step(_: int, state: Any) -> Any:
            x, y = state
            gradient = jax.grad(compute_misfit)(x) + jax.linear_transpose(_compute_differences, x)(y)[0]
            new_x = jnp.clip(x - primal_step * gradient, 0, 1)
            y += dual_step * _compute_differences(2 * new_x - x)
            return new_x, y / jnp.maximum(1, jnp.sqrt(y[0] ** 2 + y[1] ** 2) / weight)

        return lax.fori_loop(0, step_count, step, state)

    def make_condat_vu_call() -> Call:
        initial_state = (observed.clip(0, 1), 0 * _compute_differences(observed))
        advance = jax.jit(run_condat_vu)
        states = dict.fromkeys((0.01, 0.03, 0.1, 0.3, 1.0), initial_state)
        step_count = 0
        while min(compute_error(x) for x, _ in states.values()) > accuracy:
            states = {dual_step: advance(state, dual_step, 50) for dual_step, state in states.items()}
            step_count += 50
        dual_step = min(states, key=lambda dual_step: compute_error(states[dual_step][0]))
        note = f"{step_count} steps, σ = {dual_step}"
        return make_jitted_call(lambda state: run_condat_vu(state, dual_step, step_count)[0], initial_state, note=note)

    def make_step_limited_call() -> Call:
        step_count = 64
        result = solve(tol=0.0, max_steps=64)
        while compute_error(result.x) > accuracy:
            step_count += 64
            result = solve(tol=0.0, max_steps=64, state=result.state)
        return Call(lambda: solve(tol=0.0, max_steps=step_count).x, note=f"{step_count} steps")

    def make_certified_call() -> Call:
        return Call(lambda: solve(max_gap=float(0.9 * accuracy * get_lower_bound())).x)

    contenders = {
        "jaxgd": make_step_limited_call,
        "jaxgd, certified": make_certified_call,
        "Condat-Vu": make_condat_vu_call,
    }
    return Benchmark(contenders, compute_error, accuracy)


def list_cases(scale: int) -> Iterator[Case]:
    for is_quadratic, kind in ((False, "linear"), (True, "quadratic")):
        name = f"constraints: {kind} network flow, {10_000 * scale} arcs"
        yield Case(name, partial(build_network_flow, 2000 * scale, is_quadratic), float64=True, quick=not is_quadratic)
    for accuracy in (1e-3, 1e-5):
        name = f"constraints: deblur 128x128 to {accuracy:.0e}"
        yield Case(name, partial(build_deblurring, 128, accuracy), float64=True)
