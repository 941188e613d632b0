"""Linear models on sparse rows, for which a step reads only the nonzeros."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from jax.test_util import check_grads
from numpy.testing import assert_allclose

from jaxgd import methods, minimize_stochastic, sets
from jaxgd._data.batch_loss import ExampleLoss, MeanLoss, SparseLinearLoss
from jaxgd._data.dataset import Dataset
from jaxgd._utils import tree

pytestmark = pytest.mark.usefixtures("float64")

RNG = np.random.default_rng(0)
ROW_DENSITIES = np.linspace(0, 1, 23)
X = RNG.normal(size=(23, 7)) * (RNG.uniform(size=(23, 7)) < ROW_DENSITIES[:, None])
Y = RNG.normal(size=23)
WEIGHT_VECTOR = RNG.normal(size=7)
WEIGHT_MATRIX = RNG.normal(size=(7, 3))


class LossCase(NamedTuple):
    x0: Any
    compute_loss: Callable  # (x, row) -> loss, where row is (features, target)
    is_linear_model: bool


def multiply_residuals(w, row):
    """Returns the squared residual, from two separate products of the row with `w`."""
    return (row[0] @ w - row[1]) * (row[0] @ w - row[1])


LOSSES = {
    "intercept and ridge": LossCase(
        {"a": 0.5, "w": WEIGHT_VECTOR, "z": np.ones(2)},
        lambda x, row: (row[0] @ x["w"] + x["a"] * x["z"][1] - row[1]) ** 2 + x["w"] @ x["w"],
        is_linear_model=True,
    ),
    "multiclass": LossCase(
        (np.ones(3), WEIGHT_MATRIX),
        lambda x, row: jax.nn.logsumexp(row[0] @ x[1] + x[0] * row[1]),
        is_linear_model=True,
    ),
    "weights on the left": LossCase(
        WEIGHT_VECTOR, lambda w, row: jnp.log(jnp.cosh(w @ row[0] - row[1])), is_linear_model=True
    ),
    "repeated product of a slice": LossCase(
        np.r_[1, WEIGHT_VECTOR, 2], lambda w, row: multiply_residuals(w[1:8], row) * w[-1] / 4, is_linear_model=True
    ),
    "transposed multiclass": LossCase(
        WEIGHT_MATRIX.T, lambda w, row: jax.nn.logsumexp(w @ row[0]), is_linear_model=False
    ),
    "two products": LossCase(
        (WEIGHT_VECTOR, -WEIGHT_VECTOR / 2),
        lambda x, row: (row[0] @ x[0] - row[1]) ** 2 + (row[0] @ x[1]) ** 2,
        is_linear_model=False,
    ),
    "nonlinear weights": LossCase(
        WEIGHT_VECTOR, lambda w, row: multiply_residuals(jnp.tanh(w), row), is_linear_model=False
    ),
    "second use of the row": LossCase(
        WEIGHT_VECTOR,
        lambda w, row: multiply_residuals(w, row) / (1 + row[0] @ jnp.arange(7.0)) ** 2,
        is_linear_model=False,
    ),
}


class HalvedGradientDescent(methods.gradient_descent):
    """Overrides `step`, so its steps differ from plain SGD."""

    def step(self, state, point, context):
        return super().step(state, point._replace(gradient=point.gradient / 2), context)


def make_loss_and_dataset(compute_loss, x0, data):
    dataset = Dataset(data)
    return ExampleLoss(compute_loss, tree.convert_to_floats(x0), dataset.get_example_shapes(), (), False), dataset


@pytest.mark.parametrize("name", LOSSES)
def test_example_loss_specializes_only_linear_models_on_cpu(name):
    case = LOSSES[name]
    example_loss, dataset = make_loss_and_dataset(case.compute_loss, case.x0, (scipy.sparse.csr_array(X), Y))
    expected = case.is_linear_model and jax.default_backend() == "cpu"
    assert isinstance(example_loss.specialize_for(dataset), SparseLinearLoss) == expected


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [
        {"method": methods.gradient_descent(0.02), "batch_size": 1},
        {"method": methods.strongly_convex_gd(60.0), "batch_size": 5, "average": True},
        {"method": methods.gradient_descent(0.02), "batch_size": 4, "constraint": sets.Box(-0.5, 0.5)},
        {"method": HalvedGradientDescent(0.02), "batch_size": 1},
        {"method": methods.svrg(), "batch_size": 4},
    ],
    ids=["single row", "averaged", "box", "subclass", "svrg"],
)
@pytest.mark.parametrize("name", [name for name, case in LOSSES.items() if case.is_linear_model])
def test_sparse_rows_give_the_same_steps_as_dense_rows(name, options):
    case = LOSSES[name]

    def compute_solution_leaves(features):
        result = minimize_stochastic(case.compute_loss, case.x0, (features, Y), key=3, epochs=2, **options)
        return jax.tree.leaves((result.x, result.value))

    sparse_leaves = compute_solution_leaves(scipy.sparse.csr_array(X))
    dense_leaves = compute_solution_leaves(X)
    for actual, expected in zip(sparse_leaves, dense_leaves, strict=True):
        assert_allclose(actual, expected, rtol=1e-8, atol=1e-10)


@pytest.mark.exhaustive
def test_padded_integer_rows_match_dense_rows_under_vmap():
    case = LOSSES["intercept and ridge"]
    counts = np.round(2 * X).astype(np.int32)
    options = {"method": methods.gradient_descent(0.01), "batch_size": 1, "epochs": 1}

    def solve(features, key):
        return minimize_stochastic(case.compute_loss, case.x0, (features, Y), key=key, **options).x["w"]

    solve_batch = jax.jit(jax.vmap(solve, (None, 0)))
    keys = jax.random.split(jax.random.key(0), 3)
    assert_allclose(solve_batch(BCOO.fromdense(counts, n_batch=1), keys), solve_batch(counts, keys), rtol=1e-10)


@pytest.mark.slow
def test_mean_loss_is_twice_differentiable_in_x_and_in_the_nonzeros():
    case = LOSSES["multiclass"]
    rows = BCOO.fromdense(X, n_batch=1)

    @jax.jit
    def compute_mean_loss(x, nonzeros):
        features = BCOO((nonzeros, rows.indices), shape=X.shape)
        return MeanLoss(*make_loss_and_dataset(case.compute_loss, case.x0, (features, Y)))(x)

    check_grads(compute_mean_loss, (jnp.linspace(-1, 1, 24), rows.data), order=2)


def test_dataset_densifies_sparse_labels():
    assert_allclose(Dataset(scipy.sparse.coo_array(X[:, 0])).columns, X[:, 0])


@pytest.mark.parametrize("index_kind", ["int8", "negative", "empty"])
def test_mean_loss_interprets_bcoo_indices_as_jax_does(index_kind):
    rng = np.random.default_rng(1)
    row_length = 0 if index_kind == "empty" else 4
    if index_kind == "int8":
        indices = rng.integers(101, size=(5, row_length, 1))
    else:
        indices = -rng.integers(1, 101, size=(5, row_length, 1))
    rows = BCOO((rng.normal(size=(5, row_length)), np.int8(indices)), shape=(5, 100))
    x = rng.normal(size=(100, 3))
    mean_loss = MeanLoss(*make_loss_and_dataset(lambda w, row: jnp.sum(jnp.cos(row @ w)), x, rows))
    assert_allclose(jax.jit(MeanLoss.__call__)(mean_loss, x.ravel()), np.cos(rows.todense() @ x).sum(1).mean())
