"""``link(X @ coef + intercept)``: the computation behind every linear prediction."""

from functools import partial

import numpy as np
from sklearn.utils import assert_all_finite

from mltrainers import dispatch
from mltrainers.array_types import FloatArray, Matrix
from mltrainers.parallel import parallel_map, resolve_n_threads
from mltrainers.solvers import backend_numpy
from mltrainers.solvers.primitives import get_primitives
from mltrainers.solvers.row_source import single_threaded_blas, split_rows

# With fewer values, NumPy finishes within a kernel's call overhead.
_MIN_KERNEL_VALUES = 2**15
# With fewer values, one thread finishes before another has woken.
_MIN_PARALLEL_VALUES = 2**19
_PART_VALUES = 2**22


def compute_scores(
    X: Matrix,
    coef: FloatArray,
    intercept: FloatArray,
    *,
    link: bool = False,
    backend: str | None = None,
    n_jobs: int | None = None,
) -> FloatArray:
    """Return float64 scores of shape (n_rows, n_outputs). NaN or inf in X raises ``ValueError``.

    ``coef`` has shape (n_features, n_outputs). With ``link`` the result is class probabilities:
    the softmax, or for one output the sigmoid, with a column for each of the two classes.
    """
    task = partial(_compute_on_backend, X, coef, intercept, link, n_jobs)
    cost = X.size + X.shape[0] * coef.shape[1] * (32 if link else 4)
    return dispatch.run_predict(task, backend, prefer_kernel=cost >= _MIN_KERNEL_VALUES)


def _compute_on_backend(
    X: Matrix, coef: FloatArray, intercept: FloatArray, link: bool, n_jobs: int | None, backend: str
) -> FloatArray:
    n_outputs = coef.shape[1]
    out = np.empty((X.shape[0], max(n_outputs, 2) if link else n_outputs))
    if backend == dispatch.SKLEARN and X.size < _MIN_KERNEL_VALUES:
        is_finite = backend_numpy.write_chunk_scores(X, coef, intercept, link, out)
    else:
        is_finite = _write_in_parts(X, coef, intercept, link, out, n_jobs, backend)
    # NaN and inf propagate to the score, unless BLAS skips a column whose coefficient is 0.
    may_skip_columns = backend == dispatch.SKLEARN and np.count_nonzero(coef) < coef.size
    if may_skip_columns or not is_finite:
        assert_all_finite(X, input_name="X")
    if is_finite:
        return out
    if backend != dispatch.SKLEARN:
        # If NumPy's scores are not finite either, this raises the ValueError.
        _compute_on_backend(X, coef, intercept, link, n_jobs, dispatch.SKLEARN)
        raise dispatch.BackendError("the scores are not finite")
    assert_all_finite(coef, input_name="coef_")
    raise ValueError("Input X contains values too large for this model: a score overflows.")


def _write_in_parts(
    X: Matrix,
    coef: FloatArray,
    intercept: FloatArray,
    link: bool,
    out: FloatArray,
    n_jobs: int | None,
    backend: str,
) -> bool:
    cost = (X.size + 4 * out.size) * (1 if isinstance(X, np.ndarray) else 4)
    n_threads = resolve_n_threads(n_jobs) if cost >= _MIN_PARALLEL_VALUES else 1
    write_scores = get_primitives(backend).write_scores

    def write_part(rows: slice) -> bool:
        return write_scores(X, rows, coef, intercept, link, out)

    if backend == dispatch.NUMBA:
        n_parts = _count_kernel_parts(X, cost // (_PART_VALUES + 50 * coef.size), n_threads)
        return all(parallel_map(write_part, split_rows(X, n_parts), n_threads))
    with single_threaded_blas:
        return all(parallel_map(write_part, split_rows(X, _count_numpy_parts(X)), n_threads))


def _count_kernel_parts(X: Matrix, max_parts: int, n_threads: int) -> int:
    """More parts than threads balance the load, but each part packs the coefficients again."""
    if n_threads > 1 and not isinstance(X, np.ndarray) and X.format == "csc":
        return n_threads if X.has_sorted_indices else 1  # Each part searches every column.
    return n_threads * (1 if n_threads == 1 else min(max(max_parts // n_threads, 1), 4))


def _count_numpy_parts(X: Matrix) -> int:
    """BLAS's rounding depends on a row's index in the batch, so ``n_threads`` must not matter."""
    if X.size < _MIN_PARALLEL_VALUES or getattr(X, "format", None) == "csc":
        return 1
    return 2 ** (1 + (X.size // _PART_VALUES).bit_length())
