"""oneDAL's kernels for linear models, on contiguous arrays and CSR matrices."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

type FloatArray = NDArray[np.float64]
type Table = NDArray[np.floating] | sparse.csr_array | sparse.csr_matrix

# Beyond a score of about 34, oneDAL's binary loss saturates while its gradient does not.
MAX_EXACT_SCORE = 30.0


def _convert_table(table: Table) -> Table:
    """daal4py accepts sparse matrices, but not sparse arrays."""
    return table if isinstance(table, np.ndarray) else sparse.csr_matrix(table)


def compute_mean_and_scatter(table: Table) -> tuple[FloatArray, FloatArray]:
    """Return the column means and the centered cross-product matrix, in float64."""
    import daal4py

    method = "defaultDense" if isinstance(table, np.ndarray) else "fastCSR"
    result = daal4py.covariance(fptype="double", method=method).compute(_convert_table(table))
    return result.mean[0], result.covariance * (table.shape[0] - 1)


def compute_logistic_loss(
    table: Table, labels: NDArray[np.int32], parameters: FloatArray
) -> tuple[float, FloatArray]:
    """Return the loss and its gradient, summed over the rows. ``labels`` are class indices.

    ``parameters`` and the gradient have shape (n_features + 1, n_outputs), intercepts last.
    """
    import daal4py

    n_rows, n_outputs = len(labels), parameters.shape[1]
    options = {"numberOfTerms": n_rows, "interceptFlag": True, "resultsToCompute": "gradient|value"}
    if n_outputs == 1:
        loss = daal4py.optimization_solver_logistic_loss(fptype="double", **options)
    else:
        loss = daal4py.optimization_solver_cross_entropy_loss(n_outputs, fptype="double", **options)
    intercepts_first = np.vstack([parameters[-1], parameters[:-1]]).T.reshape(-1, 1)
    label_column = labels.astype(np.float64)[:, None]
    result = loss.compute(_convert_table(table), label_column, intercepts_first)
    gradient = n_rows * result.gradientIdx.reshape(n_outputs, -1).T
    return n_rows * float(result.valueIdx[0, 0]), np.vstack([gradient[1:], gradient[0]])
