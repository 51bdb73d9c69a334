"""The design matrix X, and the sample weights, as the linear kernels read them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mltrainers.kernels.compiler.jit import inline
from mltrainers.kernels.compiler.struct import Span, Struct
from mltrainers.kernels.dense import DenseMatrix
from mltrainers.kernels.linear.checks import check_dtype, check_shape

#: How many items ahead kernels prefetch dense X. The hardware prefetcher lags on short rows.
PREFETCH_DISTANCE = 1024

type SparseMatrix = sparse.sparray | sparse.spmatrix
type MatrixLike = NDArray[np.floating] | SparseMatrix
type Matrix = DenseMatrix | CSRMatrix | CSCMatrix


@dataclass
class _CompressedMatrix(Struct):
    values: Span[np.floating]
    indices: Span[np.unsignedinteger]  # Unsigned indices load without a sign extension.
    indptr: Span[np.signedinteger]
    n_rows: int
    n_columns: int


class CSRMatrix(_CompressedMatrix):
    """The column indices of a row may be unsorted."""


class CSCMatrix(_CompressedMatrix):
    """The row indices of a column must be sorted, unless a kernel reads all rows at once."""


def wrap_matrix(X: MatrixLike) -> DenseMatrix | CSRMatrix:
    """Check dense or CSR X in constant time, and wrap it for a kernel.

    The caller guarantees that the values in the index arrays of sparse X are in range.
    """
    _check_matrix(X)
    if isinstance(X, np.ndarray):
        return DenseMatrix.from_array(X)
    if X.format != "csr":
        raise ValueError(f"X has the unsupported sparse format {X.format!r}. Convert it to CSR.")
    return _wrap_compressed_matrix(CSRMatrix, X, major_axis=0)


def wrap_csc_matrix(X: SparseMatrix) -> CSCMatrix:
    """Like :func:`wrap_matrix`, for X in CSC format."""
    _check_matrix(X)
    return _wrap_compressed_matrix(CSCMatrix, X, major_axis=1)


def _check_matrix(X: MatrixLike) -> None:
    if X.ndim != 2:
        raise ValueError(f"X has shape {X.shape}, expected 2-D.")
    check_dtype("X", X, np.float64, np.float32)


def _wrap_compressed_matrix[T: _CompressedMatrix](
    matrix_class: type[T], X: SparseMatrix, major_axis: int
) -> T:
    check_dtype("X.indices", X.indices, np.int32, np.int64)
    check_shape("X.indices", X.indices, X.data.shape)
    check_shape("X.indptr", X.indptr, (X.shape[major_axis] + 1,))
    if X.indptr[-1] > X.data.size:
        raise ValueError(f"X.indptr ends at {X.indptr[-1]}, but X.data has size {X.data.size}.")
    indices = np.ascontiguousarray(X.indices).view(f"u{X.indices.itemsize}")
    indptr = np.ascontiguousarray(X.indptr, X.indices.dtype)
    return matrix_class(np.ascontiguousarray(X.data), indices, indptr, *X.shape)


@inline
def get_weight(weights: Span[np.float64], row: int) -> float:
    """Return ``weights[row]``, or 1 if ``weights`` is empty."""
    return weights[row] if weights.size else 1.0
