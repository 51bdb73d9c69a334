"""The cubic-cost LAPACK routines of the solvers, called without the GIL.

``scipy.linalg``'s wrappers hold the GIL, which blocks Ctrl-C and all other threads for seconds on
a large matrix. These functions call the same routines through ``scipy.linalg.cython_lapack``, so
their results have the same bits. Triangular matrices are lower triangular.
"""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cython_blas, cython_lapack, lapack

from mltrainers.array_types import FloatArray
from mltrainers.parallel import raise_if_cancelled

type _Argument = str | int | float | NDArray[np.float64] | NDArray[np.intc]

# A smaller factorization takes milliseconds, and SciPy's wrapper has less overhead than ctypes.
_MIN_ORDER_WITHOUT_GIL = 512


def factor_cholesky(matrix: FloatArray) -> tuple[FloatArray, bool]:
    """Return the Cholesky factor and whether it exists. Overwrites a Fortran-ordered matrix."""
    if (order := len(matrix)) < _MIN_ORDER_WITHOUT_GIL:
        factor, info = lapack.dpotrf(matrix, lower=True, overwrite_a=True)
        return factor, info == 0
    factor = _to_fortran(matrix)
    info = _call_lapack("dpotrf", "L", order, factor, order)
    _call("dlaset", "U", order - 1, order - 1, 0.0, 0.0, factor[:, 1:], order)
    return factor, info == 0


def invert_triangular(factor: FloatArray) -> FloatArray:
    """Return the inverse of a nonsingular ``factor``. Overwrites a Fortran-ordered matrix."""
    if (order := len(factor)) < _MIN_ORDER_WITHOUT_GIL:
        return lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
    inverse = _to_fortran(factor)
    _call_lapack("dtrtri", "L", "N", order, inverse, order)
    return inverse


def solve_cholesky(factor: FloatArray, rhs: FloatArray) -> FloatArray:
    """Solve ``factor @ factor.T @ solution = rhs`` for a 2-D ``rhs``."""
    solution, order = _copy_operand(factor, rhs), len(factor)
    _call_lapack("dpotrs", "L", order, rhs.shape[1], _to_fortran(factor), order, solution, order)
    return solution


def multiply_triangular_gram(factor: FloatArray, rhs: FloatArray) -> FloatArray:
    """Return ``factor.T @ factor @ rhs`` for a 2-D ``rhs``."""
    product, order, factor = _copy_operand(factor, rhs), len(factor), _to_fortran(factor)
    for transpose in "NT":
        _call("dtrmm", "L", "L", transpose, "N", *rhs.shape, 1.0, factor, order, product, order)
    return product


def factor_pivoted_cholesky(matrix: FloatArray, tol: float) -> tuple[FloatArray, NDArray[np.intc]]:
    """Return the first ``rank`` columns of the factor, with an undefined upper triangle, and the
    1-based pivots. A negative ``tol`` selects LAPACK's default."""
    factor, order = _copy_operand(matrix, matrix), len(matrix)
    pivots, rank, work = np.zeros(order, np.intc), np.zeros(1, np.intc), np.empty(2 * order)
    _call_lapack("dpstrf", "L", order, factor, order, pivots, rank, float(tol), work)
    return factor[:, : rank[0]], pivots


def compute_svd(matrix: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the thin ``U, s, Vt``. Overwrites a Fortran-ordered matrix."""
    (m, n), k = matrix.shape, min(matrix.shape)
    U, values, Vt = np.empty((m, k), order="F"), np.empty(k), np.empty((k, n), order="F")
    arguments = "S", m, n, _to_fortran(matrix), m, values, U, m, Vt, k
    size, iwork = np.empty(1), np.empty(8 * k, np.intc)
    _call_lapack("dgesdd", *arguments, size, -1, iwork)
    if _call_lapack("dgesdd", *arguments, np.empty(int(size[0])), int(size[0]), iwork):
        raise np.linalg.LinAlgError("The SVD did not converge.")
    return U, values, Vt


def compute_eigh(matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the ascending eigenvalues and the eigenvectors of a symmetric matrix."""
    order, copy = len(matrix), _copy_operand(matrix, np.asarray_chkfinite(matrix))
    values, vectors = np.empty(order), np.empty((order, order), order="F")
    n_found, support = np.zeros(1, np.intc), np.empty(2 * order, np.intc)
    lwork, liwork = map(int, lapack.dsyevr_lwork(order, lower=True)[:2])
    inputs = "V", "A", "L", order, copy, order, 0.0, 1.0, 1, order, 0.0
    workspace = np.empty(lwork), lwork, np.empty(liwork, np.intc), liwork
    if _call_lapack("dsyevr", *inputs, n_found, values, vectors, order, support, *workspace):
        raise np.linalg.LinAlgError("The eigendecomposition did not converge.")
    return values, vectors


def _to_fortran(matrix: FloatArray) -> FloatArray:
    return np.require(matrix, np.float64, ["F", "A", "W"])


def _copy_operand(matrix: FloatArray, operand: FloatArray) -> FloatArray:
    """LAPACK cannot check the shapes of its arguments."""
    if operand.ndim != 2 or matrix.shape != (len(operand),) * 2:
        raise ValueError(f"The shapes {matrix.shape} and {operand.shape} are incompatible.")
    return np.array(operand, np.float64, order="F")


def _call_lapack(name: str, *arguments: _Argument) -> int:
    """Call a routine whose last argument is ``info``, and return that."""
    info = np.zeros(1, np.intc)
    _call(name, *arguments, info)
    return int(info[0])


def _call(name: str, *arguments: _Argument) -> None:
    raise_if_cancelled()
    _load_routine(name)(*map(_to_pointer, arguments))
    raise_if_cancelled()


def _to_pointer(argument: _Argument) -> object:
    if isinstance(argument, np.ndarray):
        return ctypes.c_void_p(argument.ctypes.data)
    if isinstance(argument, str):
        return argument.encode()
    is_float = isinstance(argument, float)
    return ctypes.byref(ctypes.c_double(argument) if is_float else ctypes.c_int(int(argument)))


@cache
def _load_routine(name: str) -> Callable[..., None]:
    """ctypes releases the GIL during a call of a ``CFUNCTYPE``."""
    capsule = (cython_lapack.__pyx_capi__ | cython_blas.__pyx_capi__)[name]
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
    return ctypes.CFUNCTYPE(None)(address)
