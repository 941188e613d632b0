"""Projections, checked against float64 NumPy."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from benchmarks.harness import Benchmark, Call, Case, get_device_scale, make_jitted_call
from jaxgd import sets
from jaxgd._backend.precision import use_full_precision

ProjectionLoader = Callable[[], Callable[..., Any]]  # imports a peer only when it is needed
_CHECKED_ROW_COUNT = 1000


def make_jaxopt_loader(name: str, *parameters: Any, **options: Any) -> ProjectionLoader:
    def load_projection() -> Callable[..., Any]:
        project = getattr(import_module("jaxopt.projection"), f"projection_{name}")
        return lambda x: project(x, *parameters, **options)

    return load_projection


def list_peers(name: str, *parameters: Any) -> dict[str, ProjectionLoader]:
    """Returns optax's and jaxopt's `projection_<name>`. jaxopt takes several parameters as one tuple."""

    def project_with_optax(x: jax.Array) -> jax.Array:
        return getattr(optax.projections, f"projection_{name}")(x, *parameters)

    jaxopt_parameters = parameters if len(parameters) == 1 else (parameters,)
    return {"optax": lambda: project_with_optax, "jaxopt": make_jaxopt_loader(name, *jaxopt_parameters)}


def project_simplex_by_bisection(x: np.ndarray, total: float, cap: float = np.inf) -> np.ndarray:
    # Only the largest entries of a long standard Gaussian vector exceed the threshold.
    is_long = x.ndim == 1 and x.size > 10**5 and x.max() > total
    candidates = np.partition(x, -(10**5))[-(10**5) :] if is_long else x
    low = candidates.min(-1, keepdims=True) - total
    high = candidates.max(-1, keepdims=True)
    for _ in range(50):
        middle = (low + high) / 2
        exceeds_total = np.clip(candidates - middle, 0, cap).sum(-1, keepdims=True) > total
        low = np.where(exceeds_total, middle, low)
        high = np.where(exceeds_total, high, middle)
    assert not is_long or low > candidates.min()
    return np.clip(x - low, 0, cap)


def project_l1_ball_by_bisection(x: np.ndarray) -> np.ndarray:
    return np.sign(x) * project_simplex_by_bisection(abs(x), 1)


def build_projection(
    shape: tuple[int, ...],
    constraint: sets.Set,
    peers: dict[str, ProjectionLoader],
    project_exactly: Callable[[np.ndarray], np.ndarray],
    *,
    by_rows: bool = False,
    total_entries: int = 200_000,
    tolerance: float = 1e-4,
    deviation: float = 1.0,
) -> Benchmark:
    """Small inputs are timed in a compiled loop over different points, which excludes the cost of dispatch."""
    repeat_count = max(1, min(total_entries // math.prod(shape), 2000 // get_device_scale()))
    points = deviation * np.random.default_rng(0).standard_normal((repeat_count, *shape), np.float32)
    checked = slice(_CHECKED_ROW_COUNT if by_rows else None)
    expected = project_exactly(points[0, checked].astype(float))

    def make_call(project: Callable[..., Any]) -> Call:
        if repeat_count == 1:
            return make_jitted_call(project, jnp.asarray(points[0]))
        return make_jitted_call(partial(lax.map, project), jnp.asarray(points))

    def make_peer_call(load: ProjectionLoader) -> Call:
        return make_call(jax.vmap(load()) if by_rows else load())

    def compute_error(output: jax.Array) -> float:
        actual = output if repeat_count == 1 else output[0]
        return np.abs(actual[checked] - expected).max() / np.abs(expected).max()

    contenders = {"jaxgd": partial(make_call, constraint.along(-1) if by_rows else constraint)}
    contenders |= {name: partial(make_peer_call, load) for name, load in peers.items()}
    return Benchmark(contenders, compute_error, tolerance, repeat_count)


def build_threshold(kind: str, shape: tuple[int, ...], is_dense: bool = False) -> Benchmark:
    """With `is_dense`, the entries are so small that about 80% of the result is nonzero."""
    build = partial(build_projection, shape, by_rows=len(shape) > 1, deviation=1 / shape[-1] if is_dense else 1.0)
    if kind == "simplex":
        return build(sets.Simplex(), list_peers("simplex", 1.0), partial(project_simplex_by_bisection, total=1))
    if kind == "l1 ball":
        return build(sets.L1Ball(1), list_peers("l1_ball", 1.0), project_l1_ball_by_bisection)
    size = shape[-1]
    cap = max(0.02, 3 / size)
    peers = {"jaxopt": make_jaxopt_loader("box_section", (jnp.zeros(size), jnp.full(size, cap), jnp.ones(size), 1.0))}
    project_exactly = partial(project_simplex_by_bisection, total=1, cap=cap)
    # jaxopt's bisection stops short of float32's accuracy, so the tolerance is looser.
    return build(sets.Simplex() & sets.Box(0, cap), peers, project_exactly, tolerance=1e-2)


def build_closed_form(kind: str, size: int) -> Benchmark:
    build = partial(build_projection, (size,))
    if kind == "box":
        return build(sets.Box(-1, 1), list_peers("box", -1.0, 1.0), lambda x: x.clip(-1, 1))
    if kind == "l2 ball":
        return build(sets.L2Ball(1), list_peers("l2_ball", 1.0), lambda x: x / np.linalg.norm(x))
    normal = np.random.default_rng(1).normal(size=size)
    offset = -size / 2
    return build(
        sets.Halfspace(normal, offset),
        list_peers("halfspace", jnp.asarray(normal), offset),
        lambda x: x - normal * max(normal @ x - offset, 0) / (normal @ normal),
    )


def build_nuclear_ball(row_count: int, column_count: int) -> Benchmark:
    """No peer has this set, so each one's l1-ball projection is applied to the singular values."""
    radius = float(column_count)

    def load_spectral_projection(load: ProjectionLoader) -> Callable[..., Any]:
        project_l1_ball = load()

        @use_full_precision()
        def project(x: jax.Array) -> jax.Array:
            left, singular_values, right = jnp.linalg.svd(x, full_matrices=False)
            return left * project_l1_ball(singular_values) @ right

        return project

    def project_exactly(x: np.ndarray) -> np.ndarray:
        left, singular_values, right = np.linalg.svd(x, full_matrices=False)
        return left * project_simplex_by_bisection(singular_values, radius) @ right

    peers = {name: partial(load_spectral_projection, load) for name, load in list_peers("l1_ball", radius).items()}
    return build_projection((row_count, column_count), sets.NuclearBall(radius), peers, project_exactly, tolerance=1e-3)


def build_affine(row_count: int, size: int) -> Benchmark:
    rng = np.random.default_rng(1)
    A = rng.normal(size=(row_count, size))
    b = rng.normal(size=row_count)
    return build_projection(
        shape=(size,),
        constraint=sets.Affine(A, b),
        peers={"jaxopt": make_jaxopt_loader("affine_set", (jnp.asarray(A), jnp.asarray(b)))},
        project_exactly=lambda x: x - np.linalg.lstsq(A, A @ x - b)[0],
        total_entries=20 * size,
    )


def project_polyhedron_by_admm(x: np.ndarray, A: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    inverse = np.linalg.inv(np.eye(len(x)) + A.T @ A)
    slacks = np.zeros(len(A))
    multipliers = np.zeros(len(A))
    for _ in range(20_000):
        projected = inverse @ (x + (slacks - multipliers) @ A)
        slacks = np.clip(A @ projected + multipliers, lower, upper)
        multipliers += A @ projected - slacks
    return projected


def build_polyhedron(row_count: int, size: int) -> Benchmark:
    """The first three rows are equalities."""
    rng = np.random.default_rng(1)
    A = rng.normal(size=(row_count, size)) / size**0.5
    upper = rng.uniform(0.1, 1, row_count)
    upper[:3] = 0
    lower = np.where(np.arange(row_count) < 3, upper, -np.inf)
    jaxopt_parameters = tuple(jnp.asarray(part) for part in (A[:3], upper[:3], A[3:], upper[3:]))
    return build_projection(
        shape=(size,),
        constraint=sets.Polyhedron(A, lower, upper),
        peers={"jaxopt": make_jaxopt_loader("polyhedron", jaxopt_parameters, check_feasible=False)},
        project_exactly=partial(project_polyhedron_by_admm, A=A, lower=lower, upper=upper),
        total_entries=4 * size,
        tolerance=1e-2,
    )


def project_birkhoff_by_dual_ascent(x: np.ndarray) -> np.ndarray:
    """Runs accelerated gradient ascent on the columns' multipliers, with each row projected onto the simplex."""
    size = len(x)
    multipliers = np.zeros(size)
    extrapolated = np.zeros(size)
    for step in range(1500):
        descending = -np.sort(extrapolated - x, axis=1)
        thresholds = ((descending.cumsum(1) - 1) / np.arange(1, size + 1)).max(1, keepdims=True)
        projected = np.maximum(x - extrapolated - thresholds, 0)
        previous = multipliers
        multipliers = extrapolated + (projected.sum(0) - 1) / 8
        extrapolated = multipliers + step / (step + 3) * (multipliers - previous)
    return projected


def build_transport(size: int) -> Benchmark:
    return build_projection(
        shape=(size, size),
        constraint=sets.TransportPolytope(),
        peers={"jaxopt": make_jaxopt_loader("birkhoff")},
        project_exactly=project_birkhoff_by_dual_ascent,
        total_entries=1,
        tolerance=1e-2,
    )


def build_interface(interface: str, shape: tuple[int, ...]) -> Benchmark:
    """The simplex by rows, called eagerly or differentiated."""
    x, cotangent = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    expected = project_simplex_by_bisection(x[:_CHECKED_ROW_COUNT].astype(float), 1)
    if interface == "grad":
        support = expected > 0
        restricted = support * cotangent[:_CHECKED_ROW_COUNT]
        expected = restricted - support * restricted.sum(-1, keepdims=True) / support.sum(-1, keepdims=True)

    def make_call(project: Callable[..., Any]) -> Call:
        if interface == "eager":
            return Call(project, (jnp.asarray(x),))
        gradient = jax.grad(lambda x, cotangent: jnp.sum(project(x) * cotangent))
        return make_jitted_call(gradient, *jax.device_put((x, cotangent)))

    def make_peer_call(load: ProjectionLoader) -> Call:
        return make_call(jax.jit(jax.vmap(load())))

    contenders = {"jaxgd": partial(make_call, sets.Simplex().along(-1))}
    contenders |= {name: partial(make_peer_call, load) for name, load in list_peers("simplex", 1.0).items()}
    return Benchmark(contenders, lambda actual: np.abs(actual[:_CHECKED_ROW_COUNT] - expected).max(), 1e-4)


def list_cases(scale: int) -> Iterator[Case]:
    scale *= get_device_scale()
    large_size = 10**6 * scale
    for kind in ("simplex", "l1 ball", "capped simplex"):
        for shape in ((100,), (10**4,), (large_size,), (10**4 * scale, 10), (1000 * scale, 1000)):
            yield Case(f"project {kind} {'x'.join(map(str, shape))}", partial(build_threshold, kind, shape))
    for shape in ((700_000 * scale,), (700 * scale, 900)):
        name = f"project simplex {'x'.join(map(str, shape))}, dense result"
        yield Case(name, partial(build_threshold, "simplex", shape, is_dense=True))
    yield Case("project capped simplex 20000", partial(build_threshold, "capped simplex", (20_000,)))
    for interface in ("eager", "grad"):
        for shape in ((10, 100), (1000 * scale, 1000)):
            name = f"project simplex {shape[0]}x{shape[1]}, {interface}"
            yield Case(name, partial(build_interface, interface, shape))
    for kind in ("box", "l2 ball", "halfspace"):
        for size in (100, 10**4, large_size):
            yield Case(f"project {kind} {size}", partial(build_closed_form, kind, size))
    for name, build, shapes in (
        ("nuclear ball", build_nuclear_ball, ((100, 100), (1000 * scale, 100))),
        ("affine", build_affine, ((10, 100), (200, 2000))),
        ("polyhedron", build_polyhedron, ((20, 50), (200, 30), (100, 500))),
    ):
        for shape in shapes:
            yield Case(f"project {name} {shape[0]}x{shape[1]}", partial(build, *shape))
    for size in (20, 200):
        yield Case(f"project transport {size}x{size}", partial(build_transport, size))
