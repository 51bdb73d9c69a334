"""The entry points against NumPy, for the dtypes, memory layouts and row ranges that they take.

tests/solvers/test_primitives.py covers the sizes around each tile, for contiguous float64 input.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import log_softmax

from mltrainers.kernels import linear

N_ROWS, N_FEATURES = 531, 11


def embed_in_nan(X, order):
    """Return X as a view inside a larger array, so that any read outside of it gives NaN."""
    return np.pad(X, 3, constant_values=np.nan).copy(order)[3:-3, 3:-3]


def make_unsorted_csr(X):
    flipped = sparse.csr_array(X[:, ::-1])
    arrays = flipped.data, X.shape[1] - 1 - flipped.indices, flipped.indptr
    return sparse.csr_array(arrays, X.shape)


LAYOUTS = {
    "float32": lambda X: X.astype(np.float32),
    "row-major view": lambda X: embed_in_nan(X, "C"),
    "column-major view": lambda X: embed_in_nan(X, "F"),
    "negative strides": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "unsorted CSR": make_unsorted_csr,
}
all_layouts = pytest.mark.parametrize("convert", LAYOUTS.values(), ids=LAYOUTS)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def X(rng):
    """Values that float32 represents exactly. Half of them are 0, and so is one row."""
    values = rng.normal(size=(N_ROWS, N_FEATURES)).astype(np.float32).astype(float)
    values[5] = 0
    return values * (rng.random(values.shape) < 0.5)


@all_layouts
def test_gram_matches_numpy(X, rng, convert):
    y, weights = rng.normal(size=(2, N_ROWS)).T, rng.random(2 * N_ROWS)[::2]
    origin = np.r_[np.zeros(N_FEATURES), 1.0, -2.0]
    Z = np.c_[np.c_[X, y] - origin, np.ones(N_ROWS)]
    expected = Z.T * weights @ Z
    gram = linear.compute_gram(convert(X), y, weights, origin)
    assert_allclose(gram, expected, rtol=1e-12, atol=1e-12)
    assert_array_equal(gram, gram.T)
    diagonal = linear.compute_gram_diagonal(convert(X), y, weights, origin)
    assert_allclose(diagonal, [expected.diagonal(), expected[-1]], rtol=1e-12, atol=1e-12)


@all_layouts
@pytest.mark.parametrize("n_outputs", [1, 3])
def test_loss_gradient_matches_numpy(X, rng, convert, n_outputs):
    parameters, n_classes = rng.normal(size=(n_outputs, N_FEATURES + 1)).T, max(n_outputs, 2)
    labels = rng.integers(n_classes, size=2 * N_ROWS, dtype=np.int32)[::2]
    weights, design = rng.random(2 * N_ROWS)[::2], np.c_[X, np.ones(N_ROWS)]
    log_probabilities = log_softmax(np.c_[np.zeros(N_ROWS), design @ parameters][:, -n_classes:], 1)
    indicators = np.eye(n_classes)[labels]
    residuals = (np.exp(log_probabilities) - indicators)[:, -n_outputs:]
    loss, gradient = linear.compute_loss_gradient(convert(X), labels, weights, parameters)
    assert loss == pytest.approx(-weights @ (log_probabilities * indicators).sum(1), rel=1e-13)
    assert_allclose(gradient, design.T * weights @ residuals, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("convert", [*LAYOUTS.values(), sparse.csc_array], ids=[*LAYOUTS, "CSC"])
@pytest.mark.parametrize("n_outputs", [1, 3])
def test_write_scores_changes_only_the_given_rows(X, rng, convert, n_outputs):
    coefficients, intercepts = rng.normal(size=(N_FEATURES, n_outputs)), rng.normal(size=n_outputs)
    for rows in (slice(0, 1), slice(3, 529), slice(520, N_ROWS), slice(7, 7)):
        out, expected = np.full((2, N_ROWS, n_outputs), -7.0)
        expected[rows] = X[rows] @ coefficients + intercepts
        assert linear.write_scores(convert(X), rows, coefficients, intercepts, False, out)
        assert_allclose(out, expected, rtol=0, atol=1e-13)
