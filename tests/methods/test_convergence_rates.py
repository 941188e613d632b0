"""Each named method, compared with its convergence theorem or with a NumPy loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxgd import ConvergenceWarning, Status, methods, minimize, sets

CHAIN_SIZE = 200
RNG = np.random.default_rng(0)
A = RNG.normal(size=(30, 5))
B = RNG.normal(size=30)
SIMPLEX_POINT = RNG.dirichlet(np.ones(CHAIN_SIZE))

# The worst-case quadratic for first-order methods, with a 1-Lipschitz gradient.
CHAIN_HESSIAN = (2 * np.eye(CHAIN_SIZE) - np.eye(CHAIN_SIZE, k=1) - np.eye(CHAIN_SIZE, k=-1)) / 4
CHAIN_SOLUTION = 1 - np.arange(1, CHAIN_SIZE + 1) / (CHAIN_SIZE + 1)
SQUARED_RADIUS = CHAIN_SOLUTION @ CHAIN_SOLUTION
STEP_NUMBERS = np.arange(1, 301)
EXPONENTIATED_STEP_SIZE = (2 * np.log(CHAIN_SIZE) / 300) ** 0.5


def compute_chain_quadratic(x):
    return (x - CHAIN_SOLUTION) @ CHAIN_HESSIAN @ (x - CHAIN_SOLUTION) / 2


def compute_mean_absolute_error(x):
    return abs(A @ x - B).mean()


@pytest.mark.parametrize("ball_radius", [0.1, None])
def test_lipschitz_gd_matches_numpy_loop(ball_radius, float64):
    radius = 1.0
    lipschitz = np.linalg.norm(A, axis=1).mean()
    epsilon = 0.11
    step_count = int(np.ceil(radius**2 * lipschitz**2 / epsilon**2))
    step_size = radius / (lipschitz * np.sqrt(step_count))

    x = np.zeros(5)
    iterates = []
    for _ in range(step_count):
        iterates.append(x)
        x = x - step_size * np.sign(A @ x - B) @ A / 30
        if ball_radius is not None:
            x = x / max(1, np.linalg.norm(x) / ball_radius)

    method = methods.lipschitz_gd(radius=radius, lipschitz=lipschitz, epsilon=epsilon)
    constraint = None if ball_radius is None else sets.L2Ball(ball_radius)
    result = minimize(compute_mean_absolute_error, np.zeros(5), constraint=constraint, method=method, convex=True)
    assert result.steps == step_count
    assert result.evaluations == step_count
    assert result.gap <= epsilon
    assert_allclose(result.x, min(iterates, key=compute_mean_absolute_error), atol=1e-10)


def test_lipschitz_gd_error_decays_as_inverse_square_root_on_worst_case_function(float64):
    def compute_worst_case(x, mu, mask):
        """Each subgradient reveals one of the t unmasked coordinates, so no method gets below 0 in t steps."""
        return x[jnp.argmax(x + mask)] + mu / 2 * x @ x

    step_counts = [16, 64, 256, 1024]
    errors = []
    for step_count in step_counts:
        mu = 1 / step_count**0.5
        mask = np.where(np.arange(1024) < step_count, 0, -np.inf)
        method = methods.lipschitz_gd(radius=1, lipschitz=1 + mu, steps=step_count)
        result = minimize(
            compute_worst_case, np.zeros(1024), (mu, mask), constraint=sets.L2Ball(1), method=method, convex=True
        )
        error = result.value + 1 / (2 * mu * step_count)
        assert method.bound / 3 <= error <= result.gap <= method.bound
        errors.append(error)
    assert_allclose(np.polyfit(np.log(step_counts), np.log(errors), 1)[0], -0.5, atol=0.02)


def test_lipschitz_gd_runs_ten_million_steps_in_constant_memory():
    def solve(step_count):
        method = methods.lipschitz_gd(radius=0.5, lipschitz=1, steps=step_count)
        return minimize(lambda x: abs(x - jnp.array([0.3, -0.4])).max(), np.zeros(2), method=method, convex=True)

    compiled_solve = jax.jit(solve).lower(10**7).compile()
    result = compiled_solve(10**7)
    assert compiled_solve.memory_analysis().temp_size_in_bytes < 10**5
    assert result.steps == 10**7
    assert result.converged
    assert result.value <= result.gap <= 0.5 / 10**3.5


@pytest.mark.exhaustive
def test_lipschitz_gd_detects_violated_assumptions():
    with pytest.raises(ValueError, match="default method"):
        methods.lipschitz_gd(radius=1, lipschitz=1, epsilon=1e-6)
    method = methods.lipschitz_gd(radius=1, lipschitz=1, epsilon=0.1)
    assert method.steps == 100
    assert minimize(lambda x: abs(x - 0.5), 0, method=method).gap == np.inf
    for fun, expected_status in (
        (lambda x: 2 * abs(x - 1), Status.LIPSCHITZ_EXCEEDED),
        (lambda x: abs(x - 50), Status.RADIUS_EXCEEDED),
    ):
        with pytest.warns(ConvergenceWarning):
            result = minimize(fun, 0, method=method, convex=True)
        assert result.status == expected_status
        assert result.gap == np.inf


@pytest.mark.parametrize(
    ("method", "fun", "constraint", "error_bounds"),
    [
        (methods.gradient_descent(1), compute_chain_quadratic, sets.Box(0, 1), SQUARED_RADIUS / (2 * STEP_NUMBERS)),
        (
            methods.accelerated_gradient(1),
            compute_chain_quadratic,
            sets.Box(0, 1),
            4 * SQUARED_RADIUS / STEP_NUMBERS**2,
        ),
        (
            methods.polyak(0),
            lambda x: abs(x - CHAIN_SOLUTION).max(),
            sets.Box(0, 1),
            (SQUARED_RADIUS / STEP_NUMBERS) ** 0.5,
        ),
        (
            methods.frank_wolfe(),
            lambda x: jnp.sum((x - SIMPLEX_POINT) ** 2) / 2,
            sets.Simplex(),
            4 / (STEP_NUMBERS + 1),
        ),
        (
            methods.exponentiated_gradient(EXPONENTIATED_STEP_SIZE),
            lambda x: abs(x - np.eye(CHAIN_SIZE)[0]).sum(),
            sets.Simplex(),
            EXPONENTIATED_STEP_SIZE * (150 / STEP_NUMBERS + 0.5),
        ),
    ],
    ids=["gradient_descent", "accelerated_gradient", "polyak", "frank_wolfe", "exponentiated_gradient"],
)
@pytest.mark.sampled
@pytest.mark.slow
def test_method_meets_its_published_rate(method, fun, constraint, error_bounds, float64):
    result = minimize(
        fun, np.zeros(CHAIN_SIZE), constraint=constraint, method=method, tol=0.0, max_steps=300, history=True
    )
    assert np.all(result.history.best <= error_bounds)
    assert result.value < result.history.value[0] / 1.5


@pytest.mark.slow
def test_accelerated_gradient_outperforms_gradient_descent(float64):
    def compute_final_value(method):
        return minimize(compute_chain_quadratic, np.zeros(CHAIN_SIZE), method=method, tol=0.0, max_steps=600).value

    assert compute_final_value(methods.accelerated_gradient(1)) < compute_final_value(methods.gradient_descent(1)) / 30


@pytest.mark.parametrize(
    ("method", "constraint"),
    [(optax.adam(0.02), sets.Simplex()), (optax.lbfgs(), None), (methods.gradient_descent(0.1), sets.L1Ball(0.2))],
    ids=["adam", "lbfgs", "gradient_descent"],
)
@pytest.mark.sampled
@pytest.mark.slow
def test_method_converges_to_the_default_solution(method, constraint):
    def compute_loss(params):
        return jnp.mean((A @ params["w"] - B) ** 2)

    def solve(method):
        return minimize(compute_loss, {"w": np.zeros(5)}, constraint=constraint, method=method).x["w"]

    assert_allclose(solve(method), solve(None), atol=1e-4)
