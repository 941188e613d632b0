"""The accelerator form of the code: lowered for CUDA and TPU, and executed on a CPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from jax.extend.core import jaxprs_in_params
from numpy.testing import assert_allclose

from jaxgd import constrain, methods, minimize, minimize_online, minimize_path, minimize_stochastic, penalties, sets
from jaxgd._backend import control_flow
from jaxgd._solvers.working_set.solver import WorkingSet
from tests.support.catalogue import SETS
from tests.support.platforms import force_accelerator_form

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(60, 40))
TARGETS = RNG.normal(size=60)
X0 = jnp.asarray(RNG.normal(size=40))
DATA = (FEATURES, TARGETS)
SIMPLEX_OPTIONS = {"constraint": sets.Simplex(), "convex": True}
CONSTRAINED_ADAM = constrain(optax.adam(0.1), sets.L1Ball(1))
PATH_WEIGHTS = [0.5, 0.1]


def compute_loss(w, data):
    features, targets = data
    return jnp.mean((features @ w - targets) ** 2)


def run_minimize(x0, **options):
    return minimize(compute_loss, x0, (DATA,), **options).x


def run_online(x0, **options):
    return minimize_online(compute_loss, x0, DATA, **options).x


def run_stochastic(x0, **options):
    return minimize_stochastic(compute_loss, x0, DATA, key=0, **options).x


def project_onto_every_set(x):
    return [entry.make_operator(1.0)(x[: np.prod(entry.shape)].reshape(entry.shape)) for entry in SETS.values()]


def compute_first_lasso_weight(x):
    return minimize(compute_loss, x, ((FEATURES + x, TARGETS),), penalty=penalties.L1(0.1)).x[0]


# Each function, with the expected nesting depth of its while loops. The innermost loop contains a scan of steps, and
# the outermost loop of a solve iterates once for each stage exit.
LOOP_DEPTH_CASES = {
    "simplex": (sets.Simplex(), 0),
    "l1 rows": (lambda x: sets.L1Ball(1).along(-1)(x.reshape(4, 10)), 0),
    "constrain": (lambda x: CONSTRAINED_ADAM.update(x, CONSTRAINED_ADAM.init(x), x)[0], 0),
    "online": (lambda x: run_online(x, method=methods.gradient_descent(0.01), **SIMPLEX_OPTIONS), 0),
    "capped simplex": (sets.Simplex() & sets.Box(0, 0.1), 1),
    "adaptive online": (lambda x: run_online(x, **SIMPLEX_OPTIONS), 2),
    "spectral_gradient": (
        lambda x: run_minimize(x, method=methods.spectral_gradient(), max_gap=1e-4, **SIMPLEX_OPTIONS),
        2,
    ),
    "quasi_newton": (
        lambda x: run_minimize(x, method=methods.quasi_newton(), penalty=penalties.L1(0.1), tol=0.0, max_steps=60),
        2,
    ),
    "gradient_descent": (
        lambda x: run_minimize(x, method=methods.gradient_descent(0.1), max_gap=1e-4, **SIMPLEX_OPTIONS),
        2,
    ),
    "sgd": (lambda x: run_stochastic(x, method=optax.sgd(0.01), **SIMPLEX_OPTIONS), 2),
}
ENTRY_POINTS = {name: function for name, (function, _) in LOOP_DEPTH_CASES.items()} | {
    "nonsmooth": lambda x: minimize(lambda w: abs(FEATURES @ w).sum(), x, **SIMPLEX_OPTIONS).x,
    "subject_to": lambda x: minimize(jnp.sum, np.zeros(80), subject_to=sets.AtLeast(x).of(np.ones((40, 80)))).x,
    "svrg": lambda x: run_stochastic(x, **SIMPLEX_OPTIONS),
    "adaptive stochastic": run_stochastic,
    "implicit derivative": jax.grad(compute_first_lasso_weight),
    "every set": project_onto_every_set,
    "minimize_path": lambda x: minimize_path(compute_loss, x, (DATA,), penalty=penalties.L1(), weights=PATH_WEIGHTS).x,
}


def check_accelerator_lowering(monkeypatch, function, *arguments, has_bcoo_product=False):
    """Asserts that, on CUDA and TPU, `function` has no host callback and only matmuls of the highest precision."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    jax.clear_caches()
    with jax.default_matmul_precision("bfloat16"):
        traced = jax.jit(function).trace(*arguments)
    jax.clear_caches()
    for platform in ("cuda", "tpu"):
        stablehlo = traced.lower(lowering_platforms=(platform,)).as_text()
        assert not re.search(r"custom_call.*callback|stablehlo\.(send|recv)", stablehlo)
        products = [line for line in stablehlo.splitlines() if "stablehlo.dot_general" in line]
        if has_bcoo_product:
            # JAX lowers a BCOO product to an elementwise dot_general, whose precision the caller cannot set.
            products = [line for line in products if "contracting_dims = [] x []" not in line]
        assert all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("name", ENTRY_POINTS)
@pytest.mark.sampled
def test_entry_point_lowers_without_callbacks_and_with_highest_precision(name, monkeypatch):
    check_accelerator_lowering(monkeypatch, ENTRY_POINTS[name], X0)


@pytest.mark.parametrize(
    ("solver_name", "matrix_format"),
    [("minimize", "dense"), ("minimize", "BCOO"), ("minimize_path", "BCOO"), ("minimize_path", "dense")],
)
@pytest.mark.sampled
def test_working_sets_lower_without_callbacks_and_with_highest_precision(solver_name, matrix_format, monkeypatch):
    # The problem is large enough for working sets to be selected. The spy confirms that they are.
    advanced_solvers = []
    advance = WorkingSet.advance

    def record_advance(solver, *arguments):
        advanced_solvers.append(solver)
        return advance(solver, *arguments)

    def solve(data):
        x0 = np.zeros(2000)
        if solver_name == "minimize":
            return minimize(compute_loss, x0, (data,), penalty=penalties.L1(0.1), convex=True).x
        return minimize_path(compute_loss, x0, (data,), penalty=penalties.L1(), weights=PATH_WEIGHTS, convex=True).x

    features = np.ones((400, 2000), np.float32)
    if matrix_format == "BCOO":
        features = BCOO.from_scipy_sparse(scipy.sparse.random(400, 2000, 0.2, "csr", np.float32, random_state=0))
    monkeypatch.setattr(WorkingSet, "advance", record_advance)
    data = (features, np.ones(400, np.float32))
    check_accelerator_lowering(monkeypatch, solve, data, has_bcoo_product=matrix_format == "BCOO")
    assert advanced_solvers


def get_while_loop_depth(jaxpr):
    depth = 0
    for equation in jaxpr.eqns:
        inner_depth = max(map(get_while_loop_depth, jaxprs_in_params(equation.params)), default=0)
        depth = max(depth, inner_depth + (equation.primitive.name == "while"))
    return depth


@pytest.mark.parametrize(
    ("length", "is_large"), [(30, False), (1500, False), (4000, False), (4000, True), (100_000, False), (20_000, True)]
)
def test_threshold_search_accelerator_form_matches_cpu_form(is_large, length, monkeypatch):
    def project_rows(rows):
        return [constraint.along(-1)(rows) for constraint in (sets.Simplex(), sets.L1Ball(1))]

    ramp = np.geomspace(1, 1e-9, length)
    inside_ball = ramp / ramp.sum() / 2
    spike = np.r_[1, np.full(length - 1, 1e-7)]
    rows = np.stack([RNG.normal(size=length) + 2e3, ramp, 1 - ramp, inside_ball, spike]).astype("f4")
    expected_simplex, expected_ball = project_rows(rows)

    force_accelerator_form(monkeypatch)
    # One row never reaches this size. The whole batch does if `is_large`.
    monkeypatch.setattr(control_flow, "LARGE_ARRAY_SIZE", 5 * length + (0 if is_large else 1))
    jax.clear_caches()
    assert get_while_loop_depth(jax.make_jaxpr(project_rows)(rows).jaxpr) == (1 if is_large else 0)
    actual_simplex, actual_ball = project_rows(rows)
    jax.clear_caches()

    assert_allclose(actual_simplex, expected_simplex, atol=2e-7)
    assert_allclose(actual_ball, expected_ball, atol=2e-7)
    assert_allclose(np.sum(actual_simplex, 1, dtype=float), 1, atol=1e-5)
    assert np.sum(np.abs([actual_ball, expected_ball]), -1, dtype=float).max() < 1 + 1e-5
    assert np.array_equal(actual_ball[3], rows[3])


@pytest.mark.parametrize("length", [5, 5000])
def test_threshold_search_accelerator_form_matches_cpu_form_on_extreme_input(length, monkeypatch):
    rows = np.tile(RNG.normal(size=length), (7, 1)) * np.c_[[1, 1, 1, 1e30, 1e-30, 0, 1]]
    rows[0, 0] = -np.inf
    rows[1, 0] = np.nan
    rows[2] = rows[2].round()

    def project_rows():
        onto_simplices = [sets.Simplex(total).along(-1)(rows) for total in (0.0, 1e-30, 1.0)]
        onto_balls = [sets.L1Ball(radius).along(-1)(rows[2:]) for radius in (0.0, 1e-30, 1.0, np.inf)]
        return onto_simplices + onto_balls

    cpu_projections = project_rows()
    force_accelerator_form(monkeypatch)
    jax.clear_caches()
    accelerator_projections = project_rows()
    jax.clear_caches()
    for actual, expected in zip(accelerator_projections, cpu_projections, strict=True):
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-6 * np.nanmax(abs(expected)))


@pytest.mark.parametrize("name", LOOP_DEPTH_CASES)
@pytest.mark.sampled
def test_accelerator_form_matches_cpu_form_and_has_expected_loop_depth(name, monkeypatch):
    function, expected_depth = LOOP_DEPTH_CASES[name]
    expected = function(X0)
    force_accelerator_form(monkeypatch)
    jax.clear_caches()
    traced = jax.jit(lambda x: function(x)).trace(X0)
    actual = traced.lower().compile()(X0)
    jax.clear_caches()
    assert get_while_loop_depth(traced.jaxpr.jaxpr) == expected_depth
    assert_allclose(actual, expected, atol=1e-4)
