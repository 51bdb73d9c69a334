"""The training features as kernels see them: raw values, and a one-byte bin index for each."""

from dataclasses import dataclass

import numpy as np

from mltrainers.kernels.compiler.jit import inline
from mltrainers.kernels.compiler.struct import Span, Struct
from mltrainers.kernels.dense import DenseMatrix

#: The number of bin indices, the last of which is reserved for missing values.
MAX_BINS = 256
MISSING_BIN = MAX_BINS - 1

# A node with under 1/24 of the samples would load a cache line for each item of a column.
_ROW_MAJOR_RATIO = 24


@dataclass(kw_only=True)
class BinnedData(Struct):
    """The binned features. All threads share one instance, and none writes to it."""

    n_samples: int
    n_features: int
    #: The raw values. For sparse input: ``data`` of a CSC matrix, beside its two index arrays.
    X: DenseMatrix
    sparse_indices: Span[np.int32]
    sparse_indptr: Span[np.int32]
    #: Bin indices, of shape (n_features, n_samples).
    X_binned: Span[np.uint8]
    #: The transpose of ``X_binned``, for nodes whose samples lie far apart. May be empty.
    X_binned_row_major: Span[np.uint8]
    #: For each feature, the number of bins for values that are not missing.
    n_bins: Span[np.int32]
    #: The smallest and the largest value in each bin, of shape (n_features, bin_stride).
    bin_minima: Span[np.float32]
    bin_maxima: Span[np.float32]
    bin_stride: int
    #: All feature indices. The first ``n_nonconstant`` are those that are not constant.
    features: Span[np.int32]
    n_nonconstant: int


@inline
def select_binned_layout(data: BinnedData, n_node_samples: int) -> tuple[Span[np.uint8], int, int]:
    """Return the copy of ``X_binned`` that suits a node, its sample stride and feature stride."""
    if data.X_binned_row_major.size and n_node_samples * _ROW_MAJOR_RATIO < data.n_samples:
        return data.X_binned_row_major, data.n_features, 1
    return data.X_binned, 1, data.n_samples


@inline
def get_dense_value(X: DenseMatrix, sample: int, feature: int) -> np.float32:
    index = sample * X.row_stride + feature * X.column_stride
    return X.values[index] if X.values.size else np.float32(X.float64_values[index])


@inline
def get_raw_value(data: BinnedData, sample: int, feature: int) -> np.float32:
    if data.sparse_indptr.size:
        return _get_sparse_value(data, sample, feature)
    return get_dense_value(data.X, sample, feature)


@inline(forceinline=False)
def _get_sparse_value(data: BinnedData, sample: int, feature: int) -> np.float32:
    """Search the column by bisection, unless the sample's bin holds a single value."""
    index = feature * data.bin_stride + data.X_binned[feature * data.n_samples + sample]
    if data.bin_minima[index] == data.bin_maxima[index]:
        return data.bin_minima[index]
    start, stop = data.sparse_indptr[feature], data.sparse_indptr[feature + 1]
    while start < stop:
        middle = (start + stop) >> 1
        if data.sparse_indices[middle] == sample:
            return data.X.values[middle]
        if data.sparse_indices[middle] < sample:
            start = middle + 1
        else:
            stop = middle
    return np.float32(0)
