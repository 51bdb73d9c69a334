"""The GIL-free LAPACK calls have the bits of SciPy's wrappers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import linalg

from mltrainers.solvers import lapack


@pytest.fixture(params=[1, 7, 150])
def matrix(request, monkeypatch):
    monkeypatch.setattr(lapack, "_MIN_ORDER_WITHOUT_GIL", 0)
    X = np.random.default_rng(0).normal(size=(2 * request.param, request.param))
    return X.T @ X


def test_cholesky_routines_equal_scipy(matrix):
    factor, is_definite = lapack.factor_cholesky(matrix.copy())
    assert is_definite
    assert not lapack.factor_cholesky(-matrix)[1]
    assert_array_equal(factor, linalg.lapack.dpotrf(matrix, lower=True)[0])
    rhs = matrix[:, :3] + 1
    assert_array_equal(lapack.solve_cholesky(factor, rhs), linalg.lapack.dpotrs(factor, rhs, 1)[0])
    half = linalg.blas.dtrmm(1.0, factor, rhs, lower=True)
    expected = linalg.blas.dtrmm(1.0, factor, half, lower=True, trans_a=True)
    assert_array_equal(lapack.multiply_triangular_gram(factor, rhs), expected)
    expected = linalg.lapack.dtrtri(factor, lower=True)[0]
    assert_array_equal(lapack.invert_triangular(factor), expected)


def test_decompositions_equal_scipy(matrix):
    factor, pivots, rank, _ = linalg.lapack.dpstrf(matrix, lower=True)
    tall = np.vstack([matrix, matrix**2, matrix + 1])
    for actual, expected in (
        (lapack.factor_pivoted_cholesky(matrix, -1), (factor[:, :rank], pivots)),
        (lapack.compute_eigh(matrix), linalg.eigh(matrix)),
        (lapack.compute_svd(tall.copy()), linalg.svd(tall, full_matrices=False)),
    ):
        for actual_part, expected_part in zip(actual, expected, strict=True):
            assert_array_equal(actual_part, expected_part)


def test_mismatched_shapes_are_rejected(matrix):
    with pytest.raises(ValueError, match="incompatible"):
        lapack.solve_cholesky(matrix, np.ones((len(matrix) + 1, 1)))
