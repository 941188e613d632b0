"""Conversion of NumPy, pandas and SciPy input."""

import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from jaxgd import methods, minimize, minimize_online, minimize_stochastic, sets
from jaxgd._utils.input_conversion import convert_data
from tests.support.marks import make_exhaustive_case

METHOD = methods.gradient_descent(0.05)
# The entries are unsorted, with a duplicate, an explicit zero and two empty rows.
COO_MATRIX = scipy.sparse.coo_matrix(([1.0, 2, -1, 0.5, 0, 1], ([3, 0, 3, 0, 1, 3], [1, 2, 0, 2, 1, 2])), shape=(5, 3))
DENSE_MATRIX = COO_MATRIX.toarray()
Y = np.arange(5.0)
DATA_FORMATS = {
    "coo": (COO_MATRIX, Y),
    "csc": (scipy.sparse.csc_array(COO_MATRIX), Y),
    "dok": (COO_MATRIX.copy().todok(), Y),
    "DataFrame": (pd.DataFrame(DENSE_MATRIX, index=[4, 2, 0, 9, 7]), pd.Series(Y)),
    "nullable dtypes": (pd.DataFrame(DENSE_MATRIX).astype({0: "Int64", 1: bool}), pd.Series(Y, dtype="Float64")),
    "sparse DataFrame": (pd.DataFrame(DENSE_MATRIX).astype(pd.SparseDtype(float, 0)), Y),
    "np.matrix": (COO_MATRIX.todense(), np.ma.array(Y)),
}


def compute_mean_loss(w, X, y):
    return ((X @ w - y) ** 2).mean()


def compute_example_loss(w, example):
    features, target = example
    return (features @ w - target) ** 2


# Each key is the name of the parameter that receives the data.
SOLVERS = {
    "args": lambda X, y: minimize(compute_mean_loss, np.ones(3), (X, y), method=METHOD, tol=0.0, max_steps=9),
    "data": lambda X, y: minimize_stochastic(compute_example_loss, np.ones(3), (X, y), key=0, method=METHOD, epochs=2),
    "rounds": lambda X, y: minimize_online(compute_example_loss, np.ones(3), (X, y), method=METHOD),
}
PARAMETER_NAME_CASES = ["args", make_exhaustive_case("data"), "rounds"]


@pytest.mark.parametrize("parameter_name", PARAMETER_NAME_CASES)
@pytest.mark.slow
def test_every_data_format_gives_the_dense_solution(parameter_name):
    solve = SOLVERS[parameter_name]
    expected = solve(DENSE_MATRIX, Y).x
    for format_name, data in DATA_FORMATS.items():
        assert_allclose(solve(*data).x, expected, rtol=1e-5, err_msg=format_name)
    assert COO_MATRIX.nnz == 6  # The input was not canonicalised in place.


@pytest.mark.exhaustive
@pytest.mark.parametrize("parameter_name", PARAMETER_NAME_CASES)
def test_sparse_matrix_without_nonzeros_is_accepted(parameter_name):
    assert_allclose(SOLVERS[parameter_name](scipy.sparse.csr_matrix((5, 3)), Y).x, 1)


def test_sparse_matrix_is_not_densified():
    X = scipy.sparse.eye(10**5, format="csr")

    def solve():
        return minimize(lambda w, X: ((X @ w - 1) ** 2).sum(), np.zeros(10**5), (X,), method=METHOD).x

    assert "100000,100000" not in str(jax.make_jaxpr(solve)())


@pytest.mark.parametrize("parameter_name", SOLVERS)
@pytest.mark.parametrize(
    ("y", "cause"),
    [
        (np.arange(5) * 2**30, "integers beyond int32"),
        (np.full(5, 2**32, np.uint64), "integers beyond uint32"),
        (pd.Series([-(2**40)] * 5), "integers beyond"),
        ([2**31] * 5, "integers beyond"),
        (np.ma.masked_equal(Y, 2), "masked"),
        (pd.Series(list("abcde")), "text"),
        (pd.DataFrame({"a": [1, None, 2, 3, 4], "b": True}).convert_dtypes(), "missing"),
        (pd.Series(pd.date_range("2020", periods=5)), "dates"),
    ],
)
def test_lossy_conversion_raises_and_names_the_parameter(parameter_name, y, cause):
    with pytest.raises((TypeError, ValueError), match=rf"{parameter_name}\[1\].*{cause}"):
        SOLVERS[parameter_name](DENSE_MATRIX, y)


def test_x0_and_set_parameters_reject_masks_and_accept_large_integers():
    masked_array = np.ma.masked_equal(Y, 2)
    with pytest.raises(ValueError, match="x0 has masked"):
        minimize(sum, masked_array)
    with pytest.raises(ValueError, match="lower has masked"):
        sets.Box(masked_array, None)
    assert_allclose(sets.Box(pd.Series([3 * 10**9]), None)(np.array([2**31])), [3e9])


@pytest.mark.parametrize("dtype", [float, "Float64"])
def test_frame_with_boolean_columns_is_converted_without_boxing(dtype):
    values = np.random.default_rng(0).normal(size=(20_000, 10))
    frame = pd.DataFrame(values).astype(dtype).assign(indicator=values[:, 0] > 0)
    tracemalloc.start()
    array = convert_data(frame, "X")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_allclose(array, np.c_[values, values[:, 0] > 0])
    assert peak_bytes < 2 * array.nbytes  # A boxed float takes four times the bytes of an unboxed one.


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(["1.5", "2"]),
        pd.Series(["1.5", 2], dtype=object),
        pd.Series(["1", "2"], dtype="category"),
        pd.Series([1.5, None], dtype="Float64"),
        pd.Series([True, None], dtype="boolean"),
        pd.Series(pd.date_range("2020", periods=2)),
    ],
)
def test_mixed_frame_with_a_non_numeric_column_raises(column):
    with pytest.raises(TypeError, match="X contains text or missing values"):
        convert_data(pd.DataFrame({"a": column, "b": True, "c": 1.0}), "X")
