"""A dense matrix as kernels take it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from mltrainers.kernels.compiler.struct import Span, Struct

_EMPTY_FLOAT32, _EMPTY_FLOAT64 = np.empty(0, np.float32), np.empty(0)


@dataclass
class DenseMatrix(Struct):
    """Strides count items, and one of them is 1. C and Fortran order share one compilation."""

    values: Span[np.floating]
    #: Empty, unless ``from_array_any_dtype`` was given float64 data. Then ``values`` is empty.
    float64_values: Span[np.float64]
    n_rows: int
    n_columns: int
    row_stride: int
    column_stride: int

    @classmethod
    def from_array(cls, X: NDArray[np.floating]) -> Self:
        """Wrap X for a kernel that is compiled per dtype. Copy only if no axis is contiguous."""
        n_rows, n_columns = X.shape
        if X.flags.aligned and X.flags.c_contiguous:
            return cls(X.ravel(), _EMPTY_FLOAT64, n_rows, n_columns, n_columns, 1)
        if not X.flags.aligned or min(X.strides) != X.itemsize or max(X.strides) % X.itemsize:
            return cls.from_array(np.array(X, order="C"))
        row_stride, column_stride = (stride // X.itemsize for stride in X.strides)
        extent = (n_rows - 1) * row_stride + (n_columns - 1) * column_stride + 1
        values = as_strided(X, (extent,), (X.itemsize,), writeable=False)
        return cls(values, _EMPTY_FLOAT64, n_rows, n_columns, row_stride, column_stride)

    @classmethod
    def from_array_any_dtype(cls, X: NDArray[np.floating]) -> Self:
        """Wrap X for a kernel that rounds to float32, and is compiled once for both dtypes.

        The result is contiguous. X is copied only if it is not.
        """
        if not (X.flags.forc and X.flags.aligned and X.dtype in (np.float32, np.float64)):
            with np.errstate(over="ignore"):
                X = np.array(X, np.float32, order="C")
        n_rows, n_columns = X.shape
        strides = (n_columns, 1) if X.flags.c_contiguous else (1, n_rows)
        if X.dtype == np.float32:
            return cls(X.ravel("K"), _EMPTY_FLOAT64, n_rows, n_columns, *strides)
        return cls(_EMPTY_FLOAT32, X.ravel("K").view(np.float64), n_rows, n_columns, *strides)
