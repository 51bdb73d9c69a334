"""Argument checks for the entry points. Kernels index memory without bounds checks."""

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]

_NO_WEIGHTS = np.empty(0)


def check_shape(name: str, array: NDArray[np.generic], shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, expected {shape}.")


def check_dtype(name: str, array: NDArray[np.generic], *dtypes: type[np.generic]) -> None:
    if array.dtype not in dtypes:
        expected = " or ".join(dtype.__name__ for dtype in dtypes)
        raise ValueError(f"{name} has dtype {array.dtype}, expected {expected}.")


def count_columns(name: str, array: NDArray[np.generic], n_rows: int) -> int:
    """Return the number of columns of ``array``, which must be 2-D with ``n_rows`` rows."""
    if array.ndim != 2 or len(array) != n_rows:
        raise ValueError(f"{name} has shape {array.shape}, expected 2-D with {n_rows} rows.")
    return array.shape[1]


def check_real(name: str, array: NDArray[np.generic]) -> None:
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{name} has dtype {array.dtype}, expected real numbers.")


def convert_to_float64(name: str, array: NDArray[np.generic], shape: tuple[int, ...]) -> FloatArray:
    """Check ``array``, and return it as C-contiguous float64. It is copied only if necessary."""
    if array.shape != shape or array.dtype.kind != "f":  # The usual case skips two calls.
        check_shape(name, array, shape)
        check_real(name, array)
    return np.ascontiguousarray(array, np.float64)


def convert_weights(weights: FloatArray | None, n_rows: int) -> FloatArray:
    """Return the sample weights as kernels take them: None becomes an empty array."""
    return _NO_WEIGHTS if weights is None else convert_to_float64("weights", weights, (n_rows,))
