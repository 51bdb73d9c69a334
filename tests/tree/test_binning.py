"""Binning against ``numpy.unique`` and ``numpy.searchsorted``."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from mltrainers.kernels.tree.binned_data import MISSING_BIN
from mltrainers.tree import binning
from mltrainers.tree.binning import bin_data


def bin_for_stumps(X, max_bins=MISSING_BIN, n_threads=1):
    return bin_data(X, max_bins, max_leaves=2, n_threads=n_threads)


@pytest.mark.parametrize("max_bins", [2, 148, MISSING_BIN])
@pytest.mark.parametrize("n_samples", [3, 700, 40_000])
def test_bins_are_disjoint_ordered_ranges(n_samples, max_bins):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_samples, 4))
    X[:, 1], X[:, 2] = np.exp(8 * X[:, 1]), np.maximum(X[:, 2], 1)
    X[::3, 3] = np.nan
    binned = bin_for_stumps(X, max_bins)
    for feature, column in enumerate(X.astype(np.float32).T):
        n_bins, bins = binned.n_bins[feature], binned.X_binned[feature]
        minima, maxima = binned.bin_minima[feature, :n_bins], binned.bin_maxima[feature, :n_bins]
        assert n_bins <= max_bins
        expected = np.where(np.isnan(column), MISSING_BIN, maxima.searchsorted(column))
        assert_array_equal(bins, expected)
        assert_array_equal(minima, [column[bins == i].min() for i in range(n_bins)])
        assert_array_equal(maxima, [column[bins == i].max() for i in range(n_bins)])


def test_continuous_feature_has_balanced_bins():
    binned = bin_for_stumps(np.random.default_rng(0).normal(size=(10_000, 1)))
    assert binned.n_bins[0] >= 250
    assert np.bincount(binned.X_binned[0]).max() < 1.3 * 10_000 / MISSING_BIN


@pytest.mark.parametrize("n_samples", [MISSING_BIN, 100_000])
def test_each_of_few_values_has_its_own_bin_however_rare(n_samples):
    column = np.zeros(n_samples)
    column[:MISSING_BIN] = np.random.default_rng(0).permutation(MISSING_BIN) ** 3
    assert_array_equal(bin_for_stumps(column[:, None]).X_binned[0], np.unique_inverse(column)[1])


def test_constant_features_are_listed_last():
    X = np.array([[5, np.nan, 5, 1, 0.0], [5, np.nan, np.nan, 2, -0.0]])
    binned = bin_for_stumps(X)
    assert binned.n_nonconstant == 2
    assert_array_equal(binned.features, [2, 3, 0, 1, 4])


@pytest.mark.parametrize(
    "convert", [np.asfortranarray, np.float64, sparse.csc_array, lambda X: X.repeat(2, 1)[:, ::2]]
)
def test_bins_do_not_depend_on_layout_or_threads(convert):
    X = np.maximum(np.random.default_rng(0).normal(size=(3000, 40)), 0).astype(np.float32)
    expected, actual = bin_for_stumps(X), bin_for_stumps(convert(X), n_threads=3)
    assert_array_equal(actual.X_binned, expected.X_binned)
    assert_array_equal(actual.bin_maxima, expected.bin_maxima)


def test_deep_trees_on_large_data_get_a_row_major_copy(monkeypatch):
    monkeypatch.setattr(binning, "_MAX_VALUES_IN_L2_CACHE", 1000)
    X = np.random.default_rng(0).normal(size=(3000, 5))
    binned = bin_data(X, MISSING_BIN, max_leaves=3000, n_threads=2)
    assert_array_equal(binned.X_binned_row_major, binned.X_binned.T)
    assert bin_for_stumps(X).X_binned_row_major.size == 0


def test_bin_ranges_of_wide_data_are_no_larger_than_x():
    X = np.random.default_rng(0).normal(size=(10, 2000))
    binned = bin_for_stumps(X)
    assert binned.bin_minima.nbytes + binned.bin_maxima.nbytes <= X.nbytes


def test_sparse_index_out_of_range_is_rejected():
    X = sparse.csc_array(np.eye(4, dtype=np.float32))
    X.indices[2] = 4
    with pytest.raises(ValueError, match="ind"):
        bin_for_stumps(X)
    with pytest.raises(ValueError, match="float32 CSC"):
        bin_for_stumps(sparse.csr_array(np.eye(4)))


def test_max_bins_cannot_include_the_missing_bin():
    with pytest.raises(ValueError, match="max_bins"):
        bin_for_stumps(np.eye(4), MISSING_BIN + 1)
