"""Seeded data and comparisons that the linear tests share."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import sparse

STATISTICS = (
    "coef_",
    "intercept_",
    "standard_errors_",
    "t_values_",
    "r_squared_",
    "adjusted_r_squared_",
    "f_value_",
    "aic_",
    "bic_",
    "df_resid_",
    "rank_",
)


def make_regression(n_rows=300, n_features=5, seed=0):
    """Correlated, shifted columns; noise whose variance depends on the first; weights."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, n_features)) + 0.5 * random.normal(size=(n_rows, 1)) + 1
    noise = random.normal(size=n_rows) * (1 + np.abs(X[:, 0]))
    y = X @ random.uniform(0.3, 1, n_features) + 2 + noise
    return X, y, random.uniform(0.2, 3, n_rows)


def make_classification(n_rows=400, n_features=5, n_classes=2, seed=0):
    X, _, weights = make_regression(n_rows, n_features, seed)
    random = np.random.default_rng(seed + 1)
    scores = (X - 1) @ random.normal(size=(n_features, n_classes)) * 2 / n_features**0.5
    return X, (scores + random.gumbel(size=scores.shape)).argmax(axis=1), weights


def with_long_indices(X):
    X = X.copy()
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    return X


def with_duplicates(X):
    """CSR whose rows are unsorted and hold each value as two halves."""
    X = sparse.csr_array(X)
    order = np.argsort(np.tile(np.repeat(np.arange(X.shape[0]), np.diff(X.indptr)), 2), stable=True)
    halves = np.tile(X.data / 2, 2)[order], np.tile(X.indices, 2)[order], X.indptr * 2
    return sparse.csr_array(halves, X.shape)


def make_read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


def make_unaligned(X):
    buffer = np.zeros(X.nbytes + 1, np.uint8)[1:].view(X.dtype).reshape(X.shape)
    buffer[...] = X
    return buffer


# Each keeps small integers as they are.
FORMS = {
    "fortran": np.asfortranarray,
    "float32": lambda X: X.astype(np.float32),
    "fortran-float32": lambda X: np.asfortranarray(X, np.float32),
    "int16": lambda X: X.astype(np.int16),
    "big-endian": lambda X: X.astype(">f8"),
    "every-other-row": lambda X: X.repeat(2, axis=0)[::2],
    "every-other-column": lambda X: X.repeat(2, axis=1)[:, ::2],
    "reversed": lambda X: X[::-1].copy()[::-1],
    "read-only": make_read_only,
    "unaligned": make_unaligned,
    "list": np.ndarray.tolist,
    "csr-matrix": sparse.csr_matrix,
    "csc-array": sparse.csc_array,
    "coo": sparse.coo_array,
    "csr-float32-int64": lambda X: with_long_indices(sparse.csr_array(X, dtype=np.float32)),
    "csr-duplicates": with_duplicates,
}


def assert_same_fit(model, expected, rtol=1e-9, names=STATISTICS):
    for name in names:
        assert_allclose(getattr(model, name), getattr(expected, name), rtol=rtol, err_msg=name)


def fit_in_batches(model, size, X, y, weights=None):
    for start in range(0, len(y), size):
        rows = slice(start, start + size)
        model.partial_fit(X[rows], y[rows], None if weights is None else weights[rows])
    return model
