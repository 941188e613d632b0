"""`subject_to` in `minimize_stochastic` and `minimize_online`."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from jaxgd import ConvergenceWarning, Status, minimize_online, minimize_stochastic, sets
from tests.support.noisy_constraints import (
    CONSTRAINT_BOUNDS,
    FAIRNESS_DATA,
    FEATURES,
    MAX_PARITY_GAP,
    assert_solves_fairness_problem,
    compute_exact_parity_gap,
    compute_logistic_loss,
    compute_parity_gap,
)


def make_parity_constraint():
    return sets.AtMost(MAX_PARITY_GAP).of(compute_parity_gap)


def fit_fair_classifier(data, **options):
    defaults = {"key": 0, "batch_size": 256, "epochs": 60, "subject_to": {"gap": make_parity_constraint()}}
    return minimize_stochastic(compute_logistic_loss, np.zeros(8), data, **defaults | options)


@pytest.mark.slow
def test_minimize_stochastic_solves_fairness_problem_and_reports_violation():
    result = fit_fair_classifier(FAIRNESS_DATA)
    assert_solves_fairness_problem(result.x, result.multipliers["gap"])

    with pytest.warns(ConvergenceWarning, match="subject_to is violated"):
        first_epoch = fit_fair_classifier(FAIRNESS_DATA, epochs=1)
    assert first_epoch.violation > 0.01
    assert_allclose(first_epoch.violation, compute_exact_parity_gap(first_epoch.x) - MAX_PARITY_GAP, atol=1e-6)


@pytest.mark.slow
def test_minimize_stochastic_resumes_with_existing_or_added_constraints():
    uninterrupted = fit_fair_classifier(FAIRNESS_DATA)
    first_half = fit_fair_classifier(FAIRNESS_DATA, epochs=30)
    resumed = fit_fair_classifier(FAIRNESS_DATA, epochs=30, state=first_half.state)
    chex.assert_trees_all_equal(resumed.state, uninterrupted.state)

    unconstrained = fit_fair_classifier(FAIRNESS_DATA, subject_to=None, epochs=1)
    assert unconstrained.multipliers is None
    assert unconstrained.violation is None
    assert not any("duals" in key for key in unconstrained.state)
    constrained = fit_fair_classifier(FAIRNESS_DATA, state=unconstrained.state)
    assert_solves_fairness_problem(constrained.x, constrained.multipliers["gap"])


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["optax", "sparse", "batches", "memmap", "chunked evaluation"])
@pytest.mark.sampled
def test_minimize_stochastic_solves_fairness_problem_with_other_inputs(variant, tmp_path, monkeypatch):
    data = FAIRNESS_DATA
    options = {}
    if variant == "optax":
        options = {"method": optax.adam(optax.cosine_decay_schedule(0.01, 60 * 32)), "constraint": sets.L2Ball(9)}
    elif variant == "sparse":
        data = (scipy.sparse.csr_array(FEATURES), *FAIRNESS_DATA[1:])
    elif variant == "batches":
        boundaries = [250, *range(600, 8000, 250)]  # One batch is longer than the first, and one is shorter.
        data = list(zip(*(np.split(column, boundaries) for column in FAIRNESS_DATA), strict=True))
    elif variant == "memmap":
        np.save(tmp_path / "features.npy", FEATURES)
        data = (np.load(tmp_path / "features.npy", mmap_mode="r"), *FAIRNESS_DATA[1:])
    else:
        monkeypatch.setattr("jaxgd._solvers.stochastic.constraints._MAX_READS_PER_CALL", 2**15)

    result = fit_fair_classifier(data, subject_to=[make_parity_constraint()], **options)
    assert_solves_fairness_problem(result.x, result.multipliers[0])

    with pytest.warns(ConvergenceWarning, match="subject_to is violated"):
        first_epoch = fit_fair_classifier(data, subject_to=[make_parity_constraint()], epochs=1, **options)
    assert first_epoch.violation > 0.01
    assert_allclose(first_epoch.violation, compute_exact_parity_gap(first_epoch.x) - MAX_PARITY_GAP, atol=2e-3)


def test_minimize_stochastic_does_not_converge_by_gap_with_violated_constraint():
    def solve(lower_bound, **options):
        return minimize_stochastic(
            lambda x, y: (x - y) ** 2,
            0.0,
            CONSTRAINT_BOUNDS,
            key=0,
            constraint=sets.Box(-9, 9),
            subject_to=sets.AtLeast(lower_bound).of(lambda x, batch: x),
            convex=True,
            max_gap=1e3,
            **options,
        )

    assert solve(-5.0).converged
    with pytest.warns(ConvergenceWarning, match="above max_violation=0"):
        result = solve(20.0)
    assert result.status == Status.OUT_OF_STEPS
    assert result.violation >= 11
    assert result.multipliers < 0
    assert solve(20.0, max_violation=30.0).converged


def test_minimize_online_meets_average_budget_and_resumes():
    noise = np.random.default_rng(0).normal(size=(2, 4000, 3))
    targets = np.array([2, 1, 0]) + noise[0] / 2
    prices = 1 + noise[1] / 4
    first_half = (targets[:2000], prices[:2000])
    second_half = (targets[2000:], prices[2000:])

    def compute_loss(x, round_data):
        target, _ = round_data
        return jnp.sum((x - target) ** 2) / 2

    def compute_spending(x, round_data):
        _, prices = round_data
        return prices @ x

    budget = sets.AtMost(1.5).of(compute_spending)
    play_rounds = functools.partial(
        minimize_online, compute_loss, np.zeros(3), constraint=sets.Box(0, 2), subject_to=budget
    )
    result = play_rounds(iter([first_half, second_half]))
    assert_allclose(result.x, [1.25, 0.25, 0], atol=0.15)
    assert_allclose(result.multipliers, 0.75, atol=0.15)
    assert result.violation < 0.05  # Three standard errors of the mean over the last rounds.

    resumed = play_rounds(second_half, state=play_rounds(first_half).state)
    assert_array_equal(resumed.x, result.x)


@pytest.mark.exhaustive
def test_minimize_stochastic_from_loss_minimizer_converges_and_is_differentiable():
    def solve(lower_bound):
        subject_to = sets.AtLeast(lower_bound).of(lambda x, batch: x.sum())
        return minimize_stochastic(
            lambda x, y: y * x @ x, np.zeros(2), np.ones(32), key=0, subject_to=subject_to, epochs=60
        ).x

    assert_allclose(solve(2.0), 1, atol=0.01)
    assert_allclose(jax.grad(lambda lower_bound: solve(lower_bound)[0])(2.0), 0.5, atol=0.02)


@pytest.mark.sampled
@pytest.mark.parametrize("source", ["memory", "iterator", "list"])
def test_minimize_stochastic_warns_by_default_only_of_a_clear_violation(source):
    """Of two constraints, the violated one has the smaller scale. Above 1, its bound is outside the box."""
    targets = np.random.default_rng(0).normal(size=(32 * 1500, 2))

    def solve(lower_bound):
        batches = [(batch,) for batch in np.split(targets, 1500)]
        data = {"memory": (targets,), "iterator": iter(batches), "list": batches}[source]
        subject_to = [
            sets.AtLeast(1e-4 * lower_bound).of(lambda x, batch: 1e-4 * x[0]),
            sets.EqualTo(500.0).of(lambda x, batch: 1e3 * (x[1] + batch[0][:, 1].mean())),
        ]
        options = {"constraint": sets.Box(-1, 1), "subject_to": subject_to, "batch_size": 32, "epochs": 1}
        return minimize_stochastic(lambda x, row: jnp.sum((x - row[0]) ** 2), np.zeros(2), data, key=0, **options)

    assert_allclose(solve(0.5).x, 0.5, atol=0.03)  # any ConvergenceWarning is an error
    with pytest.warns(ConvergenceWarning, match="subject_to is violated by"):
        solve(1.5)
