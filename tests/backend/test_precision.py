"""Every matrix product requests full precision on an accelerator, and nothing relies on implicit promotion."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxgd import constrain, methods, minimize, minimize_online, minimize_stochastic, penalties, sets
from jaxgd._solvers import selection
from tests.support.catalogue import PENALTIES, SETS, make_points
from tests.support.marks import sample_cases

RNG = np.random.default_rng(0)
X = np.float32(RNG.normal(size=(12, 6)))
Y = np.float32(RNG.normal(size=12))
POLYHEDRON = sets.Polyhedron(RNG.normal(size=(3, 6)), -1, 1)
FIXED_STEP_OPTIONS = {"constraint": POLYHEDRON, "method": methods.gradient_descent(0.01)}


def compute_loss(w, data):
    features, targets = data
    return jnp.mean((features @ w - targets) ** 2)


def make_data(offset):
    return X + offset[None], Y


def compute_constrained_update(x, p):
    optimizer = constrain(optax.adam(0.1), sets.SpectralBall(p), penalty=penalties.NuclearNorm(p))
    return optimizer.update(x, optimizer.init(x), x)[0]


def make_set_case(entry):
    return lambda x, p: entry.make_operator(p)(x), entry.shape


def make_penalty_case(entry):
    return lambda x, p: entry.make_operator(p).prox(x) * entry.make_operator(p)(x), entry.shape


# Each value is a function of an array x and a scalar parameter p, and the shape of x.
OPERATOR_CASES = {
    **{name: make_set_case(entry) for name, entry in SETS.items()},
    **{f"{name} penalty": make_penalty_case(entry) for name, entry in PENALTIES.items()},
    "l1 sphere": (lambda x, p: sets.L1Sphere(p)(x), (6,)),
    "l2 sphere": (lambda x, p: sets.L2Sphere(p)(x), (6,)),
    "sparse simplex": (lambda x, p: sets.SparseSimplex(2, p)(x), (6,)),
    "low rank": (lambda x, p: sets.LowRank(2)(x), (16, 8)),
    "orthonormal": (lambda x, p: sets.Orthonormal()(x), (4, 3)),
    "constrain": (compute_constrained_update, (4, 3)),
}
SOLVERS = {
    "minimizer": lambda x, p: minimize(compute_loss, 0 * x, (make_data(x),), constraint=sets.L1Ball(p)).x,
    "minimum": lambda x, p: minimize(compute_loss, 0 * x, (make_data(x),), constraint=POLYHEDRON).value,
    "multipliers": lambda x, p: (
        minimize(compute_loss, 0 * x, (make_data(x),), subject_to=sets.AtMost(p).of(X)).multipliers
    ),
    "interior point": lambda x, p: (
        minimize(compute_loss, 0 * x, (make_data(x),), constraint=sets.AtMost(p), method=methods.interior_point()).x
    ),
    "linear program": lambda x, p: minimize(jnp.sum, np.zeros(72), subject_to=sets.AtLeast(x).of(np.ones((6, 72)))).x,
    "unrolled": lambda x, p: minimize(compute_loss, x, (make_data(x),), max_steps=3, tol=0.0, **FIXED_STEP_OPTIONS).x,
    "stochastic": lambda x, p: (
        minimize_stochastic(compute_loss, x, make_data(x), key=0, epochs=1, **FIXED_STEP_OPTIONS).x
    ),
    "online": lambda x, p: minimize_online(compute_loss, x, make_data(x), **FIXED_STEP_OPTIONS).x,
}
ALL_CASES = OPERATOR_CASES | {name: (solve, (6,)) for name, solve in SOLVERS.items()}


@pytest.mark.parametrize(
    "name", sample_cases(ALL_CASES, "polyhedron", "ellipsoid", "spectral", "minimizer", "multipliers", "online")
)
def test_every_matmul_in_derivatives_has_highest_precision(name, monkeypatch):
    monkeypatch.setattr(selection, "_MAX_DEFAULT_INTERIOR_POINT_SIZE", 0)  # so that the other cases reach other solvers
    function, shape = ALL_CASES[name]

    def compute_scalar(arguments):
        return jnp.sum(function(*arguments) ** 3)

    def differentiate_twice(arguments):
        """Forward over reverse mode, so that the program contains the function and every rule in both modes."""
        return jax.jvp(jax.value_and_grad(compute_scalar), (arguments,), (arguments,))

    with jax.default_matmul_precision("bfloat16"):
        traced = jax.jit(differentiate_twice).trace((jnp.ones(shape), 1.0))
        stablehlo = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", stablehlo)
    assert not [line for line in products if "HIGHEST" not in line]


def test_one_trace_requests_highest_precision_on_cuda_but_not_on_cpu():
    def solve(A):
        options = {"method": methods.gradient_descent(0.1), "tol": 0.0, "max_steps": 4}
        return minimize(lambda x: jnp.sum((A @ x - 1) ** 2), jnp.zeros(3), **options).x.sum()

    traced = jax.jit(solve).trace(jnp.ones((5, 3)))
    for platform, expects_highest in (("cuda", True), ("cpu", False)):
        lines = traced.lower(lowering_platforms=(platform,)).as_text().splitlines()
        assert {"HIGHEST" in line for line in lines if "stablehlo.dot_general" in line} == {expects_highest}


@pytest.mark.parametrize(
    "name", sample_cases(OPERATOR_CASES, "three sets", "transport", "nuclear", "monotone", "constrain")
)
def test_operator_gradient_traces_under_strict_promotion(name):
    function, shape = OPERATOR_CASES[name]
    x = jnp.asarray(make_points(shape)[1])
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        jax.eval_shape(jax.grad(lambda x, p: jnp.sum(function(x, p)), (0, 1)), x, 1.0)


def test_complex_projection_derivative_is_correct_under_strict_promotion():
    with jax.numpy_dtype_promotion("strict"):
        tangent = jax.jvp(sets.L2Ball(1), (jnp.array([2j, 0]),), (jnp.array([1j, 1]),))[1]
    assert_allclose(tangent, [0, 0.5], atol=1e-6)
