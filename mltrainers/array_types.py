"""Type aliases of arrays and user input."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

type FloatArray = NDArray[np.float64]
type IndexArray = NDArray[np.intp]
type SparseMatrix = sparse.csr_array | sparse.csc_array | sparse.csr_matrix | sparse.csc_matrix
#: Validated features: a 2-D float32 or float64 array, or a compressed sparse matrix.
type Matrix = NDArray[np.floating] | SparseMatrix
#: Unvalidated input: an array-like, a sparse matrix, a DataFrame of any library or a Dask
#: collection. These share no protocol, and most of their libraries are optional.
type MatrixLike = Any
#: Class labels, of any dtype.
type LabelArray = NDArray[Any]
type RandomStateLike = int | np.random.RandomState | None
