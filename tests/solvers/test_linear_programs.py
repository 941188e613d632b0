"""Linear programs and similar problems, for which `minimize` selects PDHG, compared with HiGHS or a known solution."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR
from numpy.testing import assert_allclose
from scipy.optimize import linprog

from jaxgd import ConvergenceWarning, minimize, penalties, sets
from jaxgd.sets import AtLeast, AtMost, Box, EqualTo

pytestmark = pytest.mark.usefixtures("without_interior_point")

VARIABLE_COUNT = 80  # Enough to select PDHG.
ROW_COUNT = 30


class HighsSolution(NamedTuple):
    value: float
    x: np.ndarray
    multipliers: np.ndarray


def make_linear_program():
    """Returns c, A, lower and upper, with equality and range rows whose scales differ by up to 1e6."""
    rng = np.random.default_rng(0)
    A = scipy.sparse.random(ROW_COUNT, VARIABLE_COUNT, 0.2, random_state=rng, data_rvs=rng.standard_normal).toarray()
    A *= 10.0 ** rng.integers(-3, 4, (ROW_COUNT, 1))
    midpoints = A @ rng.uniform(0, 1, VARIABLE_COUNT)
    half_widths = abs(A).sum(1) / 50 * (np.arange(ROW_COUNT) > 5)
    return rng.normal(size=VARIABLE_COUNT), A, midpoints - half_widths, midpoints + half_widths


def solve_with_highs(c, A, lower, upper):
    """Minimises c·x subject to lower <= A x <= upper and 0 <= x <= 1."""
    result = linprog(c, np.r_[A, -A], np.r_[upper, -lower], bounds=(0, 1))
    marginals = result.ineqlin.marginals
    return HighsSolution(value=result.fun, x=result.x, multipliers=marginals[ROW_COUNT:] - marginals[:ROW_COUNT])


def solve_with_jaxgd(c, A, lower, upper, **options):
    subject_to = Box(lower, upper).of(A)
    return minimize(
        jnp.dot, np.zeros(VARIABLE_COUNT), c, constraint=Box(0, 1), subject_to=subject_to, convex=True, **options
    )


@pytest.mark.parametrize("use_float64", [False, True])
@pytest.mark.slow
def test_sparse_linear_program_matches_highs_and_resumes(use_float64):
    c, A, lower, upper = make_linear_program()
    expected = solve_with_highs(c, A, lower, upper)
    accuracy = 1e-7 if use_float64 else 2e-3
    row_scales = abs(A).max(1)
    with jax.enable_x64(use_float64):
        for matrix in (scipy.sparse.csr_array(A), scipy.sparse.coo_matrix(A), BCOO.fromdense(A), BCSR.fromdense(A)):
            result = solve_with_jaxgd(c, matrix, lower, upper)
            assert_allclose(result.x, expected.x, atol=accuracy)
            assert_allclose(result.multipliers * row_scales, expected.multipliers * row_scales, atol=10 * accuracy)
            assert float(result.value - result.gap) <= expected.value + (0 if use_float64 else 1e-6)
            assert result.gap < accuracy
            outputs = A @ np.asarray(result.x, float)
            assert_allclose(result.violation, abs(outputs - outputs.clip(lower, upper)).max(), atol=accuracy)

        with pytest.warns(ConvergenceWarning):
            unfinished = solve_with_jaxgd(c, matrix, lower, upper, max_steps=100)
        resumed = solve_with_jaxgd(c, matrix, lower, upper, state=unfinished.state)
        assert_allclose(resumed.x, expected.x, atol=accuracy)

        if use_float64:  # The unversioned keys alone are enough for a warm start.
            core_state = {key: value for key, value in result.state.items() if ".v1." not in key}
            warm_started = solve_with_jaxgd(c, matrix, lower, upper, state=core_state)
            assert warm_started.steps - result.steps < result.steps / 4


@pytest.mark.exhaustive
def test_linear_program_supports_vmap_and_jvp(float64):
    c, A, lower, upper = make_linear_program()
    cost_vectors = np.stack([c, -c, c**2 - 1])
    results = jax.jit(jax.vmap(lambda costs: solve_with_jaxgd(costs, A, lower, upper)))(cost_vectors)
    assert results.converged.all()
    assert_allclose(
        results.value, [solve_with_highs(costs, A, lower, upper).value for costs in cost_vectors], rtol=1e-7
    )

    def solve_shifted(shift):
        result = solve_with_jaxgd(c, scipy.sparse.csr_array(A), lower + shift, upper + shift)
        return result.value, result.x

    direction = abs(A).max(1)
    _, (value_tangent, x_tangent) = jax.jvp(solve_shifted, (np.zeros(ROW_COUNT),), (direction,))
    h = 1e-6
    shifted = solve_with_highs(c, A, lower + h * direction, upper + h * direction)
    unshifted = solve_with_highs(c, A, lower, upper)
    assert_allclose(value_tangent, -unshifted.multipliers @ direction, rtol=1e-6)
    assert_allclose(x_tangent, (shifted.x - unshifted.x) / h, atol=1e-4)


@pytest.mark.exhaustive
def test_basis_pursuit_recovers_sparse_vector(float64):
    rng = np.random.default_rng(0)
    nonzeros = rng.normal(size=12)
    rows = rng.choice(512, 128, replace=False)
    support = rng.choice(512, 12, replace=False)
    signal = np.zeros(512)
    signal[support] = nonzeros

    def measure_signal(x):
        return jax.scipy.fft.dct(x, norm="ortho")[rows]

    subject_to = EqualTo(measure_signal(signal)).of(measure_signal)
    result = minimize(lambda x: 0.0, 0 * signal, penalty=penalties.L1(), subject_to=subject_to)
    assert_allclose(result.x, signal, atol=1e-7)


@pytest.mark.exhaustive
def test_matrix_game_multipliers_are_the_opponent_strategy():
    payoffs = np.random.default_rng(0).normal(size=(70, 90))
    result = minimize(
        lambda x: x["loss"],
        {"strategy": np.ones(70), "loss": 0},
        constraint={"strategy": sets.Simplex(), "loss": None},
        subject_to=AtMost(0).of(lambda x: x["strategy"] @ payoffs - x["loss"]),
    )
    assert result.multipliers.min() >= 0
    assert abs(result.multipliers.sum() - 1) < 1e-4
    assert abs((result.x["strategy"] @ payoffs).max() - (payoffs @ result.multipliers).min()) < 1e-4


@pytest.mark.exhaustive
def test_pdhg_handles_huge_cost_and_falls_back_on_concave_objective():
    sum_is_one = EqualTo(1).of(np.ones((1, VARIABLE_COUNT)))
    costs = np.r_[1:VARIABLE_COUNT, 1e12]
    result = minimize(jnp.dot, np.ones(VARIABLE_COUNT), costs, constraint=sets.NonNegative(), subject_to=sum_is_one)
    assert_allclose(result.x, np.eye(VARIABLE_COUNT)[0], atol=1e-3)

    result = minimize(
        lambda x: -x @ x, np.zeros(VARIABLE_COUNT), constraint=Box(0, 1), subject_to=AtMost(3).of(jnp.sum)
    )
    assert_allclose(result.value, -3, rtol=1e-4)


@pytest.mark.slow
def test_linear_program_falls_back_to_newton_when_pdhg_stalls(float64):
    rng = np.random.default_rng(0)
    A = rng.random((80, 200)) * (rng.random((80, 200)) < 0.2)
    row_scales = 10 ** rng.uniform(-2, 3, 80)
    column_scales = 10 ** rng.uniform(-2, 3, 200)
    demands = A @ rng.random(200) * row_scales
    A = A * row_scales[:, None] / column_scales
    costs = 100 * rng.random(200) / column_scales

    # The first 80 variables are expensive slacks, one for each row.
    A[:, :80] = np.eye(80)
    costs[:80] = 1e4
    result = minimize(jnp.dot, np.zeros(200), costs, constraint=sets.NonNegative(), subject_to=AtLeast(demands).of(A))
    assert_allclose(result.value, linprog(costs, -A, -demands).fun, rtol=1e-7)
