"""`minimize_path`, on problems with closed-form solutions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

from jaxgd import ConvergenceWarning, Result, Status, minimize_path, penalties, sets
from tests.support.reference import soft_threshold

TARGET = np.array([3.0, -1.0, 0.1])
WEIGHTS = np.array([0.5, 4, 0.25, 2, 0.5])
X0 = np.zeros(3)
L1_PENALTY = penalties.L1(1.0)


def compute_loss(x, target):
    return jnp.sum((x - target) ** 2) / 2


def solve_lasso_path(weights, **options):
    return minimize_path(compute_loss, X0, (TARGET,), penalty=L1_PENALTY, weights=weights, **options)


def compute_exact_path(weights):
    return soft_threshold(TARGET, np.reshape(weights, (-1, 1)))


def test_minimize_path_keeps_weight_order_compiles_once_and_plots(compilations, capsys):
    path = solve_lasso_path(list(WEIGHTS), convex=True, progress=True)
    assert isinstance(path, Result)
    assert path.converged.all()
    assert path.message.startswith("5 of 5 weights")
    assert_allclose(path.x, compute_exact_path(WEIGHTS), atol=1e-5)
    assert_array_equal(path.weights, WEIGHTS)
    assert path.gap.shape == (5,)
    assert np.all(path.gap < 1e-4)
    assert path.steps[4] < path.steps[0]  # The repeated weight is warm-started from its own solution.
    jax.effects_barrier()
    assert "5/5" in capsys.readouterr().err

    compilations.clear()
    assert_allclose(solve_lasso_path([1, 2], convex=True).x, compute_exact_path([1, 2]), atol=1e-5)
    assert not compilations

    axes = path.plot(Figure().subplots())
    assert len(axes.lines) == 2  # The third coefficient is 0 for every weight.
    assert axes.get_xscale() == "log"
    assert [line.get_label() for line in axes.lines] == ["x[0]", "x[1]"]
    sorted_weights = np.sort(WEIGHTS)
    assert_allclose(axes.lines[0].get_data(), [sorted_weights, compute_exact_path(sorted_weights)[:, 0]], atol=1e-5)


def test_minimize_path_under_jit_fails_only_for_invalid_weights():
    path = jax.jit(solve_lasso_path)(jnp.array([0.5, -1, 2, jnp.nan, 0]))
    assert path.converged.tolist() == [True, False, True, False, True]
    assert_allclose(path.x[::2], compute_exact_path([0.5, 2, 0]), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": [1, -1]}, ValueError, r"weights\[1\] is -1"),
        ({"weights": [np.nan]}, ValueError, "nan"),
        ({"weights": [np.inf]}, ValueError, "finite"),
        ({"weights": []}, ValueError, "at least one"),
        ({"weights": 0.5}, ValueError, "sequence"),
        ({"weights": ["a"]}, TypeError, "real numbers"),
        ({"weights": None, "num_weights": 0}, ValueError, "num_weights"),
        ({"penalty": None}, ValueError, "needs a penalty"),
        ({"state": {}}, TypeError, "no state"),
        ({"tolerance": 1}, TypeError, "tolerance"),
    ],
)
def test_minimize_path_raises_descriptive_error_eagerly_and_when_traced(options, error, message):
    def solve(x0):
        return minimize_path(compute_loss, x0, (TARGET,), **{"penalty": L1_PENALTY, "weights": [1.0]} | options)

    with pytest.raises(error, match=message):
        solve(X0)
    with pytest.raises(error, match=message):
        jax.make_jaxpr(solve)(X0)


@pytest.mark.slow
def test_minimize_path_is_differentiable_in_weights():
    gradient = jax.grad(lambda weights: solve_lasso_path(weights).x[:, 0].sum())(jnp.array([0.5, 4.0, 2.0]))
    assert_allclose(gradient, [-1, 0, -1], atol=1e-4)


@pytest.mark.slow
def test_minimize_path_scales_every_penalty_and_forwards_options():
    class HalfSquaredNorm(penalties.Penalty):
        def evaluate(self, x):
            return jnp.sum(x**2) / 2

        def shrink(self, x, step):
            return x / (1 + step)

    def compute_loss_and_aux(x):
        return sum(compute_loss(x[name], TARGET) for name in "abc"), x["a"][0]

    penalty = {"a": penalties.ElasticNet(1.0, 2.0), "b": HalfSquaredNorm(), "c": None}
    options = {"has_aux": True, "history": True, "convex": True, "radius": 6}
    path = minimize_path(compute_loss_and_aux, dict.fromkeys("abc", X0), penalty=penalty, weights=WEIGHTS, **options)
    assert_allclose(path.x["a"], compute_exact_path(WEIGHTS) / (1 + 2 * WEIGHTS[:, None]), atol=1e-4)
    assert_allclose(path.x["b"], TARGET / (1 + WEIGHTS[:, None]), atol=1e-4)
    assert_allclose(path.x["c"], np.tile(TARGET, (5, 1)), atol=1e-4)
    assert_array_equal(path.aux, path.x["a"][:, 0])
    assert_array_equal(np.count_nonzero(path.history.step, axis=1), path.steps)


@pytest.mark.slow
def test_minimize_path_supports_subject_to_and_penalty_on_a_map(float64):
    first_entry_selector = np.eye(3)[:1]
    terms = {"penalty": L1_PENALTY.of(np.eye(3)), "subject_to": sets.AtMost(2.0).of(first_entry_selector)}
    path = minimize_path(compute_loss, X0, (TARGET.copy(),), weights=WEIGHTS, **terms)
    assert_allclose(path.x, np.minimum(compute_exact_path(WEIGHTS), 2), atol=1e-5)
    assert_allclose(path.multipliers[:, 0], np.maximum(1 - WEIGHTS, 0), atol=1e-5)


def test_minimize_path_emits_one_warning_for_all_weights():
    with pytest.warns(ConvergenceWarning, match="2 of 3 weights did not converge. The largest is 2.") as records:
        path = solve_lasso_path([1, 4, 2], convex=True, max_gap=1e-5, max_steps=1)
    assert len(records) == 1
    assert records[0].filename == __file__
    assert path.status.tolist() == [Status.OUT_OF_STEPS, Status.CONVERGED, Status.OUT_OF_STEPS]


def test_default_grid_begins_at_the_least_weight_with_a_zero_solution():
    path = solve_lasso_path(None, convex=True)
    assert_allclose(path.weights, np.geomspace(3, 0.03, 50), rtol=1e-3)
    assert_allclose(path.x, compute_exact_path(np.asarray(path.weights)), atol=1e-5)
    assert not path.x[0].any()


@pytest.mark.parametrize("transform", [lambda solve: solve, jax.jit], ids=["eager", "jit"])
@pytest.mark.slow
def test_default_grid_fits_the_intercept_first(transform):
    rng = np.random.default_rng(0)
    X = rng.normal(2, 1, size=(40, 4))
    y = 50 + X[:, 0] + rng.normal(size=40)

    def solve(y):
        def compute_mean_squared_error(params):
            return jnp.mean((X @ params["w"] + params["b"] - y) ** 2) / 2

        penalty = {"w": penalties.L1(2.0), "b": None}
        return minimize_path(compute_mean_squared_error, {"w": np.ones(4), "b": 0.0}, penalty=penalty, num_weights=20)

    path = transform(solve)(y)
    assert path.converged.all()
    assert path.weights[0] == pytest.approx(abs(X.T @ (y - y.mean())).max() / 40 / 2, rel=1e-3)
    assert np.count_nonzero(path.x["w"], axis=1)[:2].tolist() == [0, 1]


# Each value is a penalty, a constraint, and the least weight whose solution has no penalty, for TARGET.
NULL_WEIGHTS = {
    "elastic net": (penalties.ElasticNet(0.5, 2.0), None, 6),
    "group lasso": (penalties.GroupLasso(groups=[0, 0, 1]), None, 10**0.5),
    "one-sided": (L1_PENALTY, sets.Box(None, 0), 1),
    "total variation": (penalties.TotalVariation(), None, 2.3),  # the largest partial sum of TARGET less its mean
    "sparse group lasso": (L1_PENALTY + penalties.GroupLasso(groups=[0, 0, 1]), None, 1.5),
}


@pytest.mark.parametrize("name", NULL_WEIGHTS)
@pytest.mark.exhaustive
def test_default_grid_supports_each_kind_of_penalty(name):
    penalty, constraint, expected = NULL_WEIGHTS[name]
    path = minimize_path(compute_loss, X0, (TARGET,), penalty=penalty, constraint=constraint, num_weights=2)
    assert_allclose(path.weights, [expected, expected / 100], rtol=1e-3)


@pytest.mark.exhaustive
def test_default_grid_is_constant_under_differentiation():
    def solve_for_least_weight(target):
        penalty = penalties.L1(np.array([1.0, 1.0, 0.0]))
        return minimize_path(lambda x: compute_loss(x, target), X0, penalty=penalty, num_weights=2).x[-1, 0]

    assert_allclose(jax.grad(solve_for_least_weight)(jnp.asarray(TARGET)), [1, 0, 0], atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"penalty": penalties.SquaredL2()},
        {"penalty": L1_PENALTY, "constraint": sets.Box(1, 2)},
        {"penalty": L1_PENALTY.of(np.eye(3))},
        {"penalty": L1_PENALTY, "subject_to": sets.AtMost(2.0).of(np.eye(3))},
    ],
)
def test_minimize_path_raises_if_there_is_no_default_grid(options):
    with pytest.raises(ValueError, match="no default grid.*Pass weights"):
        minimize_path(compute_loss, X0, (TARGET,), **options)
