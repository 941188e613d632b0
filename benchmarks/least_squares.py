"""Nonlinear least squares, beside optimistix and SciPy. optimistix has no bounds, so it solves without them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgd
from benchmarks.harness import Benchmark, Call, Case, get_device_scale, make_jitted_call

ACCURACY = 1e-4  # of the sum of squares, relative to the minimum
POSITIONS = np.linspace(-5, 5, 64)
PEAK_LOWER = np.array([0, -5, 0.1, -np.inf])
PEAK_UPPER = np.array([np.inf, 5, 5, np.inf])
ODE_STEP_SIZE = 0.05
ODE_STEP_COUNT = 200
ODE_OBSERVATION_INTERVAL = 5
Residuals = Callable[[jax.Array, jax.Array], jax.Array]


def compute_peak_residuals(x: jax.Array, y: jax.Array) -> jax.Array:
    amplitude, centre, width, background = x
    positions = POSITIONS.astype(x.dtype)  # a copy, since JAX caches its conversion of an array across precisions
    return amplitude * jnp.exp(-(((positions - centre) / width) ** 2) / 2) + background - y


def generate_peaks(count: int) -> tuple[jax.Array, jax.Array]:
    """Returns the starts, which are estimated from the data, and the data."""
    rng = np.random.default_rng(0)
    parameters = rng.uniform([1, -2, 0.5, 0], [5, 2, 1.5, 1], size=(count, 4))
    data = np.asarray(jax.vmap(compute_peak_residuals)(parameters, rng.normal(0, 0.1, (count, POSITIONS.size))))
    starts = np.column_stack([np.ptp(data, axis=1), POSITIONS[data.argmax(1)], np.ones(count), data.min(1)])
    return jnp.asarray(starts), jnp.asarray(data)


def compute_ode_residuals(x: jax.Array, y: jax.Array) -> jax.Array:
    """Integrates the Lotka-Volterra equations by the classical Runge-Kutta method."""

    def compute_rates(u: jax.Array) -> jax.Array:
        return u * jnp.array([x[0] - x[1] * u[1], x[2] * u[0] - x[3]])

    def take_step(u: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        k1 = compute_rates(u)
        k2 = compute_rates(u + ODE_STEP_SIZE / 2 * k1)
        k3 = compute_rates(u + ODE_STEP_SIZE / 2 * k2)
        k4 = compute_rates(u + ODE_STEP_SIZE * k3)
        u += ODE_STEP_SIZE / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return u, u

    _, trajectory = lax.scan(take_step, jnp.array([1.0, 0.5], x.dtype), length=ODE_STEP_COUNT)
    return trajectory[::ODE_OBSERVATION_INTERVAL].ravel() - y


def compute_chain_residuals(x: jax.Array, y: jax.Array) -> jax.Array:
    """Recovers a smooth signal from a nonlinear sensor. The Jacobian has three entries in each column."""
    return jnp.concatenate([x + 0.3 * x**3 - y, 10 * jnp.diff(x)])


def solve_with_jaxgd(residuals: Residuals, constraint: Any, x0: jax.Array, y: jax.Array) -> jax.Array:
    return jaxgd.least_squares(residuals, x0, (y,), constraint=constraint).x


def solve_with_optimistix(residuals: Residuals, x0: jax.Array, y: jax.Array) -> jax.Array:
    import optimistix

    tolerance = 1e-6 if x0.dtype == np.float64 else 1e-5  # jaxgd's defaults
    solver = optimistix.LevenbergMarquardt(rtol=tolerance, atol=tolerance)
    return optimistix.least_squares(lambda x, y: residuals(x, y), solver, x0, y, throw=False).value


def make_optimistix_call(solve: Callable[..., jax.Array], *arguments: jax.Array) -> Call:
    import optimistix  # noqa: F401  # raises if it is not installed, so that the contender is skipped

    return make_jitted_call(solve, *arguments)


def make_scipy_call(residuals: Residuals, bounds: tuple[Any, Any], x0: jax.Array, y: jax.Array) -> Call:
    from scipy.optimize import least_squares

    function = jax.jit(residuals)
    jacobian = jax.jit(jax.jacfwd(residuals))

    def solve() -> Any:
        return least_squares(
            lambda x: np.array(function(x, y)), np.asarray(x0), lambda x: np.array(jacobian(x, y)), bounds
        )

    return Call(lambda: solve().x, note=f"{solve().njev} Jacobians")


def make_error_function(
    residuals: Residuals, constraint: Any, starts: jax.Array, data: jax.Array
) -> Callable[..., Any]:
    """Returns the largest relative excess of a batch's sums of squares over those of a tight solve in float64."""
    with jax.enable_x64(True):
        starts, data = np.asarray(starts, float), np.asarray(data, float)
        solve = partial(jaxgd.least_squares, residuals, constraint=constraint, tol=1e-9)
        minima = np.asarray(jax.jit(jax.vmap(lambda x0, y: solve(x0, (y,)).value))(starts, data))

    def compute_error(x: jax.Array) -> float:
        x = np.asarray(x, float).reshape(starts.shape)
        with jax.enable_x64(True):
            return np.max(np.sum(np.asarray(jax.vmap(residuals)(x, data)) ** 2, 1) / 2 / minima - 1)

    return compute_error


def build_peak_batch(count: int) -> Benchmark:
    inputs = generate_peaks(count)
    box = jaxgd.sets.Box(PEAK_LOWER, PEAK_UPPER)
    contenders = {
        "jaxgd": partial(make_jitted_call, jax.vmap(partial(solve_with_jaxgd, compute_peak_residuals, box)), *inputs),
        "optimistix": partial(
            make_optimistix_call, jax.vmap(partial(solve_with_optimistix, compute_peak_residuals)), *inputs
        ),
    }
    return Benchmark(contenders, make_error_function(compute_peak_residuals, box, *inputs), ACCURACY)


def build_single_fit(residuals: Residuals, bounds: tuple[Any, Any] | None, x0: jax.Array, y: jax.Array) -> Benchmark:
    box = None if bounds is None else jaxgd.sets.Box(*bounds)

    def make_jaxgd_call() -> Call:
        jacobian_count = jaxgd.least_squares(residuals, x0, (y,), constraint=box).evaluations
        return make_jitted_call(partial(solve_with_jaxgd, residuals, box), x0, y, note=f"{jacobian_count} Jacobians")

    contenders = {
        "jaxgd": make_jaxgd_call,
        "SciPy": partial(make_scipy_call, residuals, bounds or (-np.inf, np.inf), x0, y),
        "optimistix": partial(make_optimistix_call, partial(solve_with_optimistix, residuals), x0, y),
    }
    compute_error = make_error_function(residuals, box, x0[None], y[None])
    return Benchmark(contenders, compute_error, ACCURACY, excluded=("optimistix",))


def build_peak_fit() -> Benchmark:
    starts, data = generate_peaks(1)
    return build_single_fit(compute_peak_residuals, (PEAK_LOWER, PEAK_UPPER), starts[0], data[0])


def build_ode_fit() -> Benchmark:
    noise = np.random.default_rng(0).normal(0, 0.03, 2 * ODE_STEP_COUNT // ODE_OBSERVATION_INTERVAL)
    y = compute_ode_residuals(jnp.array([1.1, 0.9, 0.8, 1.2]), noise)
    return build_single_fit(compute_ode_residuals, None, jnp.ones(4), y)


def build_sparse_fit(size: int) -> Benchmark:
    y = np.sin(np.linspace(0, 6, size)) + np.random.default_rng(0).normal(0, 0.1, size)
    x0 = jnp.zeros(size)

    def make_scipy_sparse_call() -> Call:
        from scipy import sparse
        from scipy.optimize import least_squares

        differences = 10 * (sparse.eye_array(size - 1, size, k=1) - sparse.eye_array(size - 1, size))

        def compute_residuals(x: np.ndarray) -> np.ndarray:
            return np.concatenate([x + 0.3 * x**3 - y, 10 * np.diff(x)])

        def compute_jacobian(x: np.ndarray) -> Any:
            return sparse.vstack([sparse.diags_array(1 + 0.9 * x**2), differences], "csr")

        return Call(lambda: least_squares(compute_residuals, np.zeros(size), compute_jacobian).x)

    solve = partial(solve_with_jaxgd, compute_chain_residuals, None)
    contenders = {"jaxgd": partial(make_jitted_call, solve, x0, jnp.asarray(y)), "SciPy": make_scipy_sparse_call}
    return Benchmark(contenders, make_error_function(compute_chain_residuals, None, x0[None], y[None]), ACCURACY)


def list_cases(scale: int) -> Iterator[Case]:
    count = 4096 * scale * get_device_scale()
    yield Case(f"least squares, {count} bounded peaks", partial(build_peak_batch, count), quick=True)
    yield Case("least squares, one bounded peak", build_peak_fit, float64=True)
    yield Case("least squares, an ODE with 4 parameters", build_ode_fit, float64=True)
    for size in (10_000 * scale, 100_000 * scale):
        yield Case(f"least squares, {size} parameters", partial(build_sparse_fit, size))
