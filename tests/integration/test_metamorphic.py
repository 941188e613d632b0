"""No choice of units or origin gives a false status, and few representable problems stay unsolved."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

from jaxgd import minimize
from tests.support import metamorphic
from tests.support.metamorphic import Group, Verdict

QUICK_GROUPS = [Group("box_squares", 10, 32), Group("exponential", 10, 32)]
SLOW_GROUPS = [Group("lasso", 10, 64)]
DENSE_PROGRAM_GROUPS = [
    group for group in metamorphic.GROUPS if group.family in ("linear", "quadratic") and group.size <= 100
]
# By size. Above 1,024 variables there is no dense Newton method to finish an ill-conditioned problem.
MAX_INCONCLUSIVE_COUNTS = {10: 1, 100: 2, 3000: 6}


def make_group_case(group):
    if group in QUICK_GROUPS:
        return pytest.param(group, id=str(group))
    return pytest.param(
        group, id=str(group), marks=pytest.mark.slow if group in SLOW_GROUPS else pytest.mark.exhaustive
    )


@pytest.mark.parametrize("group", [make_group_case(group) for group in metamorphic.GROUPS])
def test_status_is_true_in_any_units(group, without_interior_point):
    assert_statuses_are_true(group)


@pytest.mark.parametrize("group", [make_group_case(group) for group in DENSE_PROGRAM_GROUPS])
def test_interior_point_status_is_true_in_any_units(group):
    assert_statuses_are_true(group)


def assert_statuses_are_true(group):
    outcomes = {
        f"{variant}/{transformation}": metamorphic.run_case(group, variant, transformation)
        for variant, transformation in metamorphic.list_cases(group)
    }

    def select_outcomes(*verdicts):
        return {name: outcome for name, outcome in outcomes.items() if outcome.verdict in verdicts}

    assert not select_outcomes(Verdict.FALSE_STATUS, Verdict.GAP_BELOW_ERROR)
    inconclusive = select_outcomes(Verdict.INCONCLUSIVE)
    assert len(inconclusive) <= (0 if group in QUICK_GROUPS else MAX_INCONCLUSIVE_COUNTS[group.size]), inconclusive


def compute_peak(parameters, grid, xp):
    amplitude, center, width = parameters
    return amplitude * xp.exp(-(((grid - center) / width) ** 2) / 2)


def compute_peak_loss(parameters, grid, signal):
    return jnp.sum((compute_peak(parameters, grid, jnp) - signal) ** 2)


@pytest.mark.parametrize("amplitude", [1e-9, 1.0, 1e9])
def test_peak_fit_matches_scipy_in_any_units(amplitude):
    rng = np.random.default_rng(0)
    grid = np.linspace(-4, 4, 80)
    for offset, width in [(0, 1), (1e3, 1), (0, 1e-5), (10, 1e5)]:
        signal = compute_peak([1, 0, 1], grid, np) + 0.02 * rng.normal(size=80)
        start = np.array([1.3, rng.uniform(-1.2, 1.2), 1.7])
        expected = scipy.optimize.least_squares(lambda p, y=signal: compute_peak(p, grid, np) - y, start).x

        scales = np.array([amplitude, width, width])
        origin = np.array([0, offset, 0])
        result = minimize(compute_peak_loss, scales * (start + origin), (width * (grid + offset), amplitude * signal))
        assert result.converged, (offset, width)
        np.testing.assert_allclose(abs(result.x / scales - origin), abs(expected), atol=1e-3)
