"""Bin the features, once per fit, for the backends that grow trees from histograms."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mltrainers.kernels.compiler.simd import LANES_32BIT
from mltrainers.kernels.compiler.struct import aligned_zeros
from mltrainers.kernels.dense import DenseMatrix
from mltrainers.kernels.tree.binned_data import MAX_BINS, MISSING_BIN, BinnedData
from mltrainers.kernels.tree.binning import BinningTask, bin_features
from mltrainers.parallel import parallel_map

_SUBSAMPLE_SIZE = 2**14
_FEATURES_PER_TASK = 16
_MIN_VALUES_PER_TASK = 2**15
# A task converts its columns of a sparse matrix to a dense array.
_MAX_VALUES_PER_SPARSE_TASK = 2**21
# With more values and more leaves than these, each read from a column would miss the L2 cache.
_MAX_VALUES_IN_L2_CACHE, _DEEP_TREE_LEAVES = 2**20, 1024
# The same for the last-level cache.
_MAX_VALUES_IN_L3_CACHE, _SHALLOW_TREE_LEAVES = 2**24, 100

type _Matrix = NDArray[np.floating] | sparse.csc_array


def bin_data(X: _Matrix, max_bins: int, max_leaves: int, n_threads: int) -> BinnedData:
    """Give each feature at most ``max_bins`` bins: one per value if it has no more than that.

    ``max_leaves`` bounds the size of the trees, and selects only the memory layout.
    """
    if not 1 <= max_bins <= MISSING_BIN:
        raise ValueError(f"max_bins must be between 1 and {MISSING_BIN}; got {max_bins}.")
    n_samples, n_features = X.shape
    n_values = n_samples * n_features
    is_deep = max_leaves > _DEEP_TREE_LEAVES and n_values > _MAX_VALUES_IN_L2_CACHE
    is_large = max_leaves > _SHALLOW_TREE_LEAVES and n_values > _MAX_VALUES_IN_L3_CACHE
    if isinstance(X, np.ndarray):
        is_usable = X.flags.aligned and (X.flags.c_contiguous if is_deep else X.flags.forc)
        X = values = X if is_usable else np.array(X, np.float32, order="C")
        indices = indptr = np.empty(0, np.int32)
    else:
        _check_sparse_format(X)
        values, indices, indptr = X.data[:, None], X.indices, X.indptr

    mapper = _BinMapper(X, max_bins)
    parallel_map(mapper.bin_feature_range, _split_features(X, n_threads), n_threads)
    is_nonconstant = mapper.find_nonconstant_features()
    row_major = _transpose(mapper.X_binned, n_threads) if is_deep or is_large else None
    return BinnedData(
        n_samples=n_samples,
        n_features=n_features,
        X=DenseMatrix.from_array_any_dtype(values),
        sparse_indices=indices,
        sparse_indptr=indptr,
        X_binned=mapper.X_binned,
        X_binned_row_major=np.empty(0, np.uint8) if row_major is None else row_major,
        n_bins=mapper.n_bins,
        bin_minima=mapper.bin_minima,
        bin_maxima=mapper.bin_maxima,
        bin_stride=mapper.bin_minima.shape[1],
        features=np.argsort(~is_nonconstant, kind="stable").astype(np.int32),
        n_nonconstant=int(is_nonconstant.sum()),
    )


def _check_sparse_format(X: sparse.csc_array) -> None:
    """Neither SciPy's slicing nor the kernels check an index."""
    if X.format != "csc" or X.dtype != np.float32:
        raise ValueError(f"Sparse X must be float32 CSC; got {X.dtype} {X.format.upper()}.")
    type(X)(X).check_format(full_check=True)  # On a shallow copy: it may replace the arrays.


class _BinMapper:
    """The result arrays of binning, which threads fill for disjoint ranges of features."""

    def __init__(self, X: _Matrix, max_bins: int) -> None:
        self.X, self.max_bins = X, max_bins
        n_samples, n_features = X.shape
        self.X_binned = np.empty((n_features, n_samples), np.uint8)
        self.n_bins = np.empty(n_features, np.int32)
        # A feature has no more bins than samples, which matters for wide data.
        self.bin_minima = np.empty((n_features, min(n_samples, MAX_BINS)), np.float32)
        self.bin_maxima = np.empty_like(self.bin_minima)
        self.has_missing = np.zeros(n_features, np.uint8)
        self.subsample_indices = _draw_subsample(n_samples)

    def bin_feature_range(self, features: range) -> None:
        X, first_column = self.X, features.start
        if not isinstance(X, np.ndarray):
            X, first_column = X[:, features.start : features.stop].toarray(order="F"), 0
        subsample = self._run_kernel(X, first_column, features, self.subsample_indices)
        if isinstance(self.subsample_indices, slice):
            return
        # Where the subsample missed rare values that could have their own bins, use all samples.
        has_few_values = (subsample[:, 1:] > subsample[:, :-1]).sum(axis=1) < self.max_bins
        has_merged_values = (self.bin_minima[features] < self.bin_maxima[features]).any(axis=1)
        for i in np.flatnonzero(has_few_values & has_merged_values).tolist():
            self._run_kernel(X, first_column + i, features[i : i + 1], slice(None))

    def find_nonconstant_features(self) -> NDArray[np.bool_]:
        minimum, maximum = self.bin_minima[:, 0], self.bin_maxima[:, 0]
        is_partly_missing = (self.has_missing > 0) & (minimum < np.inf)
        return (self.n_bins > 1) | (minimum < maximum) | is_partly_missing

    def _run_kernel(
        self,
        X: NDArray[np.floating],
        first_column: int,
        features: range,
        subsample_indices: NDArray[np.intp] | slice,
    ) -> NDArray[np.float32]:
        """Bin ``features``, which start at ``first_column`` of X. Return the sorted subsample."""
        columns = slice(first_column, first_column + len(features))
        subsample = np.array(X[subsample_indices, columns].T, np.float32, order="C")
        subsample.sort()
        rows = slice(features.start, features.stop)
        self.bin_minima[rows], self.bin_maxima[rows] = np.inf, -np.inf
        task = BinningTask(
            X=DenseMatrix.from_array_any_dtype(X),
            first_column=first_column,
            n_features=len(features),
            max_bins=self.max_bins,
            subsample=subsample,
            subsample_size=subsample.shape[1],
            edges=np.full((len(features), MAX_BINS), np.inf, np.float32),
            coarse_edges=aligned_zeros(len(features) * LANES_32BIT, np.float32),
            X_binned=self.X_binned[rows],
            n_bins=self.n_bins[rows],
            bin_minima=self.bin_minima[rows],
            bin_maxima=self.bin_maxima[rows],
            bin_stride=self.bin_minima.shape[1],
            has_missing=self.has_missing[rows],
        )
        bin_features(task)
        return subsample


def _draw_subsample(n_samples: int) -> NDArray[np.intp] | slice:
    """Draw one sample from each of equal strata. A fixed stride could alias with periodic data."""
    if n_samples <= _SUBSAMPLE_SIZE:
        return slice(None)
    jitter = np.random.default_rng(0).random(_SUBSAMPLE_SIZE)
    positions = (np.arange(_SUBSAMPLE_SIZE) + jitter) * (n_samples / _SUBSAMPLE_SIZE)
    return np.minimum(positions.astype(np.intp), n_samples - 1)


def _split_features(X: _Matrix, n_threads: int) -> list[range]:
    """Return one range of features for each task."""
    n_samples, n_features = X.shape
    n_tasks = -(-n_features // (_FEATURES_PER_TASK * n_threads)) * n_threads
    length = max(-(-n_features // n_tasks), _MIN_VALUES_PER_TASK // n_samples)
    if sparse.issparse(X):
        length = max(min(length, _MAX_VALUES_PER_SPARSE_TASK // n_samples), 1)
    return [range(n_features)[start : start + length] for start in range(0, n_features, length)]


def _transpose(X_binned: NDArray[np.uint8], n_threads: int) -> NDArray[np.uint8]:
    row_major = np.empty(X_binned.shape[::-1], np.uint8)
    block_size = max(_MAX_VALUES_IN_L2_CACHE // 4 // len(X_binned), 64)

    def copy_block(start: int) -> None:
        row_major[start : start + block_size] = X_binned[:, start : start + block_size].T

    parallel_map(copy_block, range(0, len(row_major), block_size), n_threads)
    return row_major
