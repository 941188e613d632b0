"""Small dense quadratic programs with default settings: as layers beside qpax, and in a control loop beside OSQP."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse
from jax import lax

import jaxgd
from benchmarks import problems
from benchmarks.harness import Benchmark, Call, Case, make_jitted_call, select_size
from jaxgd import sets

ACCURACY = 1e-3
MAX_QPAX_STEPS = 30
CONTROL_STEPS = 200
HORIZON = 20


def generate_programs(
    batch_size: int, variable_count: int, row_count: int, bound: float
) -> tuple[tuple[jax.Array, ...], np.ndarray, np.ndarray]:
    """Returns (P, q, G, h) for xᵀPx / 2 + q·x, Gx ≤ h and |x| ≤ bound; the chosen solutions; and ∂(Σx)/∂q."""
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(batch_size, variable_count, variable_count)) / variable_count**0.5
    P = factors @ factors.mT + 0.1 * np.eye(variable_count)
    G = rng.normal(size=(batch_size, row_count, variable_count))
    unclipped = rng.normal(size=(batch_size, variable_count))
    x = unclipped.clip(-bound, bound)
    is_active = rng.uniform(size=(batch_size, row_count)) < 0.5
    multipliers = is_active * rng.uniform(0.1, 1, is_active.shape)
    h = np.matvec(G, x) + ~is_active * rng.uniform(0.1, 1, is_active.shape)
    q = -np.matvec(P, x) - np.vecmat(multipliers, G) - (unclipped - x)

    def compute_gradient(index: int) -> np.ndarray:
        active_rows = np.vstack([G[index, is_active[index]], np.eye(variable_count)[abs(x[index]) == bound]])
        face = scipy.linalg.null_space(active_rows)
        return -face @ np.linalg.solve(face.T @ P[index] @ face, face.sum(0))

    return tuple(map(jnp.asarray, (P, q, G, h))), x, np.stack([compute_gradient(index) for index in range(batch_size)])


def build_layer(
    batch_size: int, bound: float = np.inf, *, differentiates: bool = False, convex: bool = True
) -> Benchmark:
    """The error is relative: the batch's 99th percentile for x, and its 90th for the gradient."""
    arguments, solutions, gradients = generate_programs(batch_size, 36, 24, bound)

    def compute_error(actual: jax.Array, expected: np.ndarray, quantile: float) -> float:
        return np.quantile(abs(actual - expected).max(1) / abs(expected).max(1), quantile)

    def apply_to_batch(solve: Callable[..., jax.Array], differentiates: bool) -> Callable[..., jax.Array]:
        return jax.vmap(jax.grad(lambda *inputs: solve(*inputs).sum(), 1) if differentiates else solve)

    def solve(P: jax.Array, q: jax.Array, G: jax.Array, h: jax.Array) -> jax.Array:
        box = sets.Box(-bound, bound) if bound < np.inf else None
        rows = sets.AtMost(h).of(G)
        return jaxgd.minimize(problems.quadratic_loss, 0 * q, (P, q), constraint=box, subject_to=rows, convex=convex).x

    def make_qpax_call() -> Call:
        import qpax

        def solve_with_qpax(max_steps: Any, P: jax.Array, q: jax.Array, G: jax.Array, h: jax.Array) -> jax.Array:
            if bound < np.inf:
                G = jnp.vstack([G, jnp.eye(len(q)), -jnp.eye(len(q))])
                h = jnp.append(h, jnp.full(2 * len(q), bound))
            with jax.default_matmul_precision("highest"):
                if isinstance(max_steps, int) and differentiates:
                    return qpax.solve_qp_primal(P, q, G[:0], h[:0], G, h, max_iter=max_steps)
                return qpax.solve_qp(P, q, G[:0], h[:0], G, h, max_iter=max_steps)[0]

        probe = jax.jit(lambda limit, *inputs: apply_to_batch(partial(solve_with_qpax, limit), False)(*inputs))
        limits = range(3, MAX_QPAX_STEPS)
        accurate_limits = (
            limit for limit in limits if compute_error(probe(limit, *arguments), solutions, 0.99) <= ACCURACY
        )
        max_steps = next(accurate_limits, MAX_QPAX_STEPS)
        function = apply_to_batch(partial(solve_with_qpax, max_steps), differentiates)
        return make_jitted_call(function, *arguments, note=f"{max_steps} steps")

    contenders = {
        "jaxgd": partial(make_jitted_call, apply_to_batch(solve, differentiates), *arguments),
        "qpax": make_qpax_call,
    }
    if differentiates:  # qpax differentiates a smoothed solution, so any finite gradient counts
        return Benchmark(contenders, partial(compute_error, expected=gradients, quantile=0.9), np.inf)
    return Benchmark(contenders, partial(compute_error, expected=solutions, quantile=0.99), ACCURACY)


def build_control_loop(spectral_radius: float) -> Benchmark:
    """Tracks a reference with 2 states and 2 inputs, under disturbances. The error is that of the applied inputs."""
    rng = np.random.default_rng(0)
    dynamics = spectral_radius * np.array([[np.cos(0.3), np.sin(0.3)], [-np.sin(0.3), np.cos(0.3)]])
    actuation = np.array([[0.5, 0.05], [0.1, 0.5]])
    disturbances = 0.05 * rng.normal(size=(CONTROL_STEPS, 2))
    references = 1.3 * np.sign(np.sin(np.arange(CONTROL_STEPS)[:, None] / np.array([9, 14]) + 1))
    powers = [np.linalg.matrix_power(dynamics, power) for power in range(HORIZON + 1)]
    free_response = np.vstack(powers[1:])
    response = sum(np.kron(np.eye(HORIZON, k=-lag), powers[lag] @ actuation) for lag in range(HORIZON))
    input_weight = 0.1

    def control(free_response: jax.Array, response: jax.Array) -> jax.Array:
        def advance(carry: tuple[jax.Array, ...], step: tuple[jax.Array, jax.Array]) -> tuple[Any, jax.Array]:
            state, inputs, multipliers = carry
            reference, disturbance = step

            def predict(inputs: jax.Array) -> jax.Array:
                return (free_response @ state + response @ inputs).reshape(HORIZON, 2)

            result = jaxgd.minimize(
                lambda inputs: jnp.sum((predict(inputs) - reference) ** 2) + input_weight * inputs @ inputs,
                inputs,
                constraint=sets.Box(-1, 1),
                subject_to=sets.Box(-1, 1).of(predict),
                multipliers=multipliers,
                convex=True,
            )
            state = dynamics @ state + actuation @ result.x[:2] + disturbance
            shifted_multipliers = jnp.vstack([result.multipliers[1:], result.multipliers[-1]])
            return (state, jnp.append(result.x[2:], result.x[-2:]), shifted_multipliers), result.x[:2]

        initial = jnp.zeros(2), jnp.zeros(2 * HORIZON), jnp.zeros((HORIZON, 2))
        return lax.scan(advance, initial, (references, disturbances))[1]

    def make_osqp_loop(tolerance: float) -> Callable[[], np.ndarray]:
        import osqp

        hessian = scipy.sparse.csc_matrix(2 * (response.T @ response + input_weight * np.eye(2 * HORIZON)))
        rows = scipy.sparse.csc_matrix(np.vstack([response, np.eye(2 * HORIZON)]))
        ones = np.ones(4 * HORIZON)
        solver = osqp.OSQP()
        options = {"eps_abs": tolerance, "eps_rel": tolerance, "max_iter": 10**6, "verbose": False}
        solver.setup(hessian, np.zeros(2 * HORIZON), rows, -ones, ones, **options)

        def run_loop() -> np.ndarray:
            state = np.zeros(2)
            applied = []
            for reference, disturbance in zip(references, disturbances, strict=True):
                offsets = np.append(free_response @ state, np.zeros(2 * HORIZON))
                cost = 2 * (offsets[: 2 * HORIZON] - np.tile(reference, HORIZON)) @ response
                solver.update(q=cost, l=-ones - offsets, u=ones - offsets)
                applied.append(solver.solve(raise_error=True).x[:2].copy())
                state = dynamics @ state + actuation @ applied[-1] + disturbance
            return np.array(applied)

        return run_loop

    expected = make_osqp_loop(1e-10)()

    def compute_error(applied: jax.Array) -> float:
        return abs(applied - expected).max()

    def make_osqp_call() -> Call:
        tolerances = (10.0**-digits for digits in range(3, 10))
        tolerance = next(value for value in tolerances if compute_error(make_osqp_loop(value)()) <= ACCURACY)
        return Call(make_osqp_loop(tolerance), note=f"tolerance {tolerance:g}")

    arguments = jnp.asarray(free_response), jnp.asarray(response)
    contenders = {"jaxgd": partial(make_jitted_call, control, *arguments), "OSQP": make_osqp_call}
    return Benchmark(contenders, compute_error, ACCURACY, repeat_count=CONTROL_STEPS)


def list_cases(scale: int) -> Iterator[Case]:
    batch_size = select_size(256, 8192)
    name = f"qp batch of {batch_size}"
    yield Case(name, partial(build_layer, batch_size))
    yield Case(f"{name}, gradient", partial(build_layer, batch_size, differentiates=True))
    yield Case(f"{name}, in a box", partial(build_layer, batch_size, 1.0))
    yield Case(f"{name}, without convex=True", partial(build_layer, batch_size, convex=False))
    yield Case("qp control loop", partial(build_control_loop, 0.98))
    yield Case("qp control loop, unstable", partial(build_control_loop, 1.05))
