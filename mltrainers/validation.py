"""Convert user input to validated arrays, once, before any backend sees it."""

from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from narwhals.dependencies import is_pandas_dataframe, is_pandas_series, is_polars_dataframe
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from mltrainers.array_types import FloatArray, Matrix, MatrixLike, SparseMatrix
from mltrainers.encoding.column_statistics import EncodingOptions
from mltrainers.encoding.encoder import (
    REJECT_IN_TRAINING,
    Encoding,
    add_category_counts,
    apply_encoders,
    assemble_matrix,
    describe_missing_values,
)
from mltrainers.encoding.incomplete_rows import DroppedRows
from mltrainers.encoding.readers import FloatDtypes, get_column_names, is_frame, is_sparse_frame
from mltrainers.encoding.records import check_unique_labels, get_record_labels, is_records
from mltrainers.encoding.tables import (
    align_columns,
    encode_frame,
    encode_raw_rows,
    fit_table,
    read_table,
)

FLOAT_DTYPES: FloatDtypes = (np.float64, np.float32)
_SPARSE_FORMATS = ("csr", "csc")
_NAT_AS_FLOAT = -(2.0**63)
SPARSE_CATEGORIES_MESSAGE = (
    "categorical_features cannot be used with sparse X. Pass X.toarray(), or a dense DataFrame."
)


def is_dask(X: object) -> bool:
    """Recognize a Dask collection without importing Dask."""
    return hasattr(type(X), "__dask_keys__") or hasattr(type(X), "__dask_graph__")


def validate_features(
    estimator: BaseEstimator,
    X: MatrixLike,
    *,
    reset: bool,
    dtype: FloatDtypes = FLOAT_DTYPES,
    accept_sparse: tuple[str, ...] = _SPARSE_FORMATS,
    is_stream: bool = False,
    dropped: DroppedRows | None = None,
    for_scoring: bool = False,
) -> Matrix:
    """Return X as a 2-D float array or sparse matrix; with ``reset``, record its columns.

    float32 and float64 arrays are not copied, in any memory order; other input is converted to the
    first ``dtype``. Columns are matched by label. Text, categories and times are encoded, which for
    a linear model changes the number of columns. ``is_stream`` states that X is one of several
    batches of training rows. Finiteness is left to the caller, which reads every value anyway.
    ``dropped`` describes rows that were removed from X. ``for_scoring`` selects
    ``Encoding.for_scoring``.
    """
    if not reset and type(X) is np.ndarray and _matches_fit(estimator, X):
        return X
    if sparse.issparse(X):
        check_sparse_structure(X)
        if not reset and X.format in accept_sparse and _matches_fit(estimator, X):
            return X
    if is_dask(X):
        raise TypeError(
            "This method would gather the Dask collection X in one process. "
            "If it fits in memory, pass X.compute()."
        )
    if reset:
        encoded = _validate_first_fit(estimator, X, dtype, is_stream, dropped)
    else:
        encoded = _validate_against_fit(estimator, X, dtype, is_stream, for_scoring)
    if encoded is not None:
        return encoded
    return validate_data(
        estimator,
        _convert_times(X),
        reset=reset,
        dtype=dtype,
        accept_sparse=accept_sparse,
        ensure_all_finite=False,
    )


def _validate_first_fit(
    estimator: BaseEstimator,
    X: MatrixLike,
    dtypes: FloatDtypes,
    is_stream: bool,
    dropped: DroppedRows | None,
) -> Matrix | None:
    """Return ``None`` for numeric arrays and sparse matrices that scikit-learn must convert."""
    estimator._encoding = None
    is_marked = _has_categorical_features(estimator)
    if type(X) is np.ndarray and X.ndim == 2 and X.size and not is_marked:
        estimator.n_features_in_ = X.shape[1]
        if dtypes is FLOAT_DTYPES and _matches_fit(estimator, X):
            return X
    if not (is_records(X) or is_frame(X)):
        if sparse.issparse(X) or not (is_marked or _is_time_array(X)):
            if is_marked and _resolve_nominal(estimator, range(X.shape[-1])):
                raise TypeError(SPARSE_CATEGORIES_MESSAGE)
            return None
        X = _validate_raw_array(estimator, X, reset=True)
    labels = record_columns(estimator, X)
    _check_has_rows(X)
    options = make_encoding_options(estimator, X, labels, dropped, is_stream=is_stream)
    if options.nominal_columns and is_sparse_frame(X):
        raise TypeError(SPARSE_CATEGORIES_MESSAGE)
    estimator._encoding, encoded = fit_table(X, labels, options, dtypes)
    return encoded


def _validate_against_fit(
    estimator: BaseEstimator, X: MatrixLike, dtypes: FloatDtypes, is_stream: bool, for_scoring: bool
) -> Matrix | None:
    """Return ``None`` for numeric arrays and sparse matrices that scikit-learn must convert."""
    encoding, names = estimator._encoding, get_input_names(estimator)
    if for_scoring and encoding is not None:
        encoding = encoding.for_scoring
    if is_records(X):
        if names is None:
            raise ValueError(
                "X holds records, but the model was fitted without column labels. Pass an array, "
                "or fit on a DataFrame."
            )
    elif is_frame(X):
        X = match_columns(estimator, X)
        _check_has_rows(X)
        if not (is_stream and encoding):
            return encode_frame(X, encoding, dtypes, estimator.handle_unknown)
    elif encoding is not None or (names and isinstance(X, np.ndarray) and X.dtype == object):
        # Nullable columns give an object array, whose NA scikit-learn cannot read.
        X = _validate_raw_array(estimator, X, reset=False)
    else:
        return None
    if not (is_stream and encoding):
        return encode_raw_rows(X, names or (), encoding, estimator.handle_unknown)
    columns = read_table(X, names or (), keep_declared=False)
    encoded = apply_encoders(encoding, columns, REJECT_IN_TRAINING)
    estimator._encoding = add_category_counts(encoding, encoded)
    return assemble_matrix(encoding, encoded, dtypes[0])


def _validate_raw_array(estimator: BaseEstimator, X: MatrixLike, *, reset: bool) -> NDArray[Any]:
    # NumPy would convert the numbers in a list of mixed rows to text.
    X = np.array(X, object) if isinstance(X, list | tuple) else X
    is_valid = type(X) is np.ndarray and X.ndim == 2 and X.size > 0 and X.dtype.kind != "c"
    is_positional = not (reset or hasattr(estimator, "feature_names_in_"))
    if is_valid and is_positional and X.shape[1] == estimator.n_features_in_:
        return X
    return validate_data(
        estimator, X, reset=reset, skip_check_array=is_valid, dtype=None, ensure_all_finite=False
    )


def _check_has_rows(X: MatrixLike) -> None:
    if hasattr(X, "shape") and not X.shape[0]:
        raise ValueError(f"Found X with 0 sample(s) (shape={X.shape}); a minimum of 1 is required.")


def get_input_names(estimator: BaseEstimator) -> list[str] | None:
    """Return the column labels of the fit as text; ``None`` if it was on an array."""
    if (names := vars(estimator).get("feature_names_in_")) is not None:
        return names.tolist() if isinstance(names, np.ndarray) else list(names)
    return estimator._column_labels


def record_columns(estimator: BaseEstimator, X: MatrixLike) -> list[Hashable]:
    """Set the attributes that describe the columns of training data, and return their labels."""
    for name in ("feature_names_in_", "_column_labels"):
        vars(estimator).pop(name, None)
    if isinstance(X, np.ndarray):
        estimator.n_features_in_ = X.shape[1]
        return [f"x{index}" for index in range(X.shape[1])]
    labels = get_record_labels(X) if is_records(X) else get_column_names(X)
    if not labels:
        raise ValueError("Found X with 0 feature(s) while a minimum of 1 is required.")
    names = list(map(str, labels))
    check_unique_labels(names)
    estimator.n_features_in_ = len(names)
    if all(isinstance(label, str) for label in labels):
        estimator.feature_names_in_ = np.array(names, object)
    else:  # scikit-learn reserves feature_names_in_ for strings.
        estimator._column_labels = names
    return labels


def match_columns(estimator: BaseEstimator, X: MatrixLike) -> MatrixLike:
    """Return the columns of the fit, by label. Unlabeled columns are matched by position."""
    names = get_input_names(estimator)
    if names is not None and not isinstance(X, np.ndarray):
        labels = get_column_names(X)
        if labels == names:
            return X
        if not _is_unlabeled(labels, names):
            return align_columns(X, names)
    validate_data(estimator, X, reset=False, skip_check_array=True)
    return X


def _is_unlabeled(labels: list[Hashable], names: list[str]) -> bool:
    """Return whether a frame has pandas' default labels, of which the fit had none."""
    return labels == list(range(len(labels))) and set(names).isdisjoint(map(str, labels))


def _has_categorical_features(estimator: BaseEstimator) -> bool:
    value = getattr(estimator, "categorical_features", None)
    return value is not None and not isinstance(value, str)


def make_encoding_options(
    estimator: BaseEstimator,
    X: MatrixLike,
    labels: Sequence[Hashable],
    dropped: DroppedRows | None,
    *,
    is_stream: bool = False,
) -> EncodingOptions:
    """Return what the estimator's parameters require of the encoding."""
    is_marked = _has_categorical_features(estimator)
    if is_marked and isinstance(X, np.ndarray):
        labels = range(len(labels))
    return EncodingOptions(
        indicators=estimator._uses_indicators,
        has_intercept=getattr(estimator, "fit_intercept", True),
        is_penalized=estimator._is_penalized(),
        is_stream=is_stream,
        nominal_columns=_resolve_nominal(estimator, labels) if is_marked else frozenset(),
        ignores_order=isinstance(getattr(estimator, "categorical_features", None), str),
        marker_columns=(dropped or DroppedRows()).marker_columns,
        is_polars=is_polars_dataframe(X),
    )


def _resolve_nominal(estimator: BaseEstimator, labels: Sequence[Hashable]) -> frozenset[int]:
    """Return the indices of ``categorical_features``: a mask, indices or names."""
    values = np.asarray(estimator.categorical_features, object).ravel().tolist()
    if values and all(isinstance(value, bool | np.bool_) for value in values):
        if len(values) != len(labels):
            raise ValueError(
                "categorical_features set as a boolean mask must have shape (n_features,), which "
                f"is ({len(labels)},); got ({len(values)},)."
            )
        return frozenset(np.flatnonzero(values).tolist())
    if all(isinstance(value, int | np.integer) for value in values):
        if not all(0 <= value < len(labels) for value in values):
            raise ValueError(
                "categorical_features set as integer indices must be in [0, n_features - 1], "
                f"which is [0, {len(labels) - 1}]; got {values}."
            )
        return frozenset(map(int, values))
    if not all(isinstance(value, str) for value in values):
        raise ValueError(
            f"categorical_features must be an array-like of bool, int or str; got {values}."
        )
    if unknown := [value for value in values if value not in labels]:
        raise ValueError(
            f"categorical_features names {unknown}, which are not columns of X. For data without "
            "feature names, pass indices or a boolean mask."
        )
    return frozenset(map(labels.index, values))


def _matches_fit(estimator: BaseEstimator, X: Matrix) -> bool:
    """scikit-learn's checks cost more than predicting a row, and such matrices need none."""
    return (
        X.ndim == 2
        and X.dtype in FLOAT_DTYPES
        and X.shape[0] > 0
        and X.shape[1] == estimator.n_features_in_
        and not hasattr(estimator, "feature_names_in_")
        and estimator._encoding is None
    )


def _is_time_array(X: object) -> bool:
    return isinstance(X, np.ndarray) and X.dtype.kind in "mM"


def _convert_times(X: MatrixLike) -> MatrixLike:
    """A model of format 1 that was fitted on an array of times took them in the array's unit."""
    return np.where(np.isnat(X), np.nan, X.astype(float)) if _is_time_array(X) else X


class FeatureSchema(NamedTuple):
    """The columns of a fit, for converting further blocks of the same table without the model."""

    n_features: int
    #: ``None`` if the blocks are matched by position.
    feature_names: list[str] | None
    encoding: Encoding | None
    encoded_names: NDArray[np.object_]
    handle_unknown: str = "warn"

    def convert(self, X: MatrixLike, dtype: FloatDtypes = FLOAT_DTYPES) -> Matrix:
        """Return a block as :func:`validate_features` would."""
        if (has_labels := is_frame(X)) and self.feature_names is not None:
            X = align_columns(X, self.feature_names)
        if X.shape[1] != self.n_features:
            raise ValueError(
                f"A partition of X has {X.shape[1]} columns; expected {self.n_features}."
            )
        if has_labels:
            return encode_frame(X, self.encoding, dtype, self.handle_unknown)
        if sparse.issparse(X):
            check_sparse_structure(X)
        elif self.encoding is not None:
            return encode_raw_rows(np.asarray(X), (), self.encoding, self.handle_unknown)
        X = _convert_times(X)
        return check_array(X, _SPARSE_FORMATS, dtype=dtype, ensure_all_finite=False, input_name="X")


def check_alignment(X: object, **columns: object) -> None:
    """Reject pandas arguments whose index has the labels of X's index in another order."""
    if not is_pandas_dataframe(X):
        return
    for name, column in columns.items():
        if not (is_pandas_series(column) or is_pandas_dataframe(column)):
            continue
        index = column.index
        if len(index) != len(X) or index.equals(X.index) or index.nlevels != X.index.nlevels:
            continue
        if index.isin(X.index).all() and X.index.isin(index).all():
            raise ValueError(
                f"X and {name} have the same index labels in a different order, and rows are "
                f"paired by position. Pass {name}.loc[X.index] to pair them by label, or "
                f"{name}.to_numpy() to pair them by position."
            )


def check_sparse_structure(X: SparseMatrix) -> None:
    """Reject index arrays that SciPy's conversions or a kernel would follow out of bounds."""
    if X.ndim != 2 or X.format in ("dok", "dia"):
        return  # DOK validates its keys in every conversion, and DIA ignores what is outside.
    if X.format == "lil":
        lengths = list(map(len, X.rows))
        is_valid = len(lengths) == X.shape[0] and lengths == list(map(len, X.data))
        is_valid = is_valid and _are_indices_below(
            np.fromiter(chain(*X.rows), np.int64), X.shape[1]
        )
    elif X.format == "coo":
        is_valid = all(
            indices.shape == X.data.shape and _are_indices_below(indices, size)
            for indices, size in zip(X.coords, X.shape, strict=True)
        )
    else:
        block_height, block_width = getattr(X, "blocksize", (1, 1))
        shape = X.shape[0] // block_height, X.shape[1] // block_width
        n_major, n_minor = shape[::-1] if X.format == "csc" else shape
        offsets = X.indptr
        is_valid = (
            offsets.shape == (n_major + 1,)
            and offsets.dtype.kind == "i"
            and X.indices.shape == X.data.shape[:1]
            and offsets[0] == 0
            and offsets[-1] <= len(X.indices)
            and not np.count_nonzero(offsets[1:] < offsets[:-1])
            and _are_indices_below(X.indices[: offsets[-1]], n_minor)
        )
    if not is_valid:
        raise ValueError(
            f"X is not a valid {X.format.upper()} matrix: its indices are inconsistent with its "
            f"data or out of bounds for its shape {X.shape}."
        )


def _are_indices_below(indices: NDArray[np.integer], size: int) -> bool:
    if indices.dtype.kind != "i" or not indices.dtype.isnative:
        return False
    # As unsigned, a negative index is too large, so one pass checks both bounds.
    unsigned = indices.view(f"u{indices.itemsize}")
    limit = min(size, 2 ** (8 * indices.itemsize - 1))
    return not indices.size or int(unsigned.max()) < limit


class MissingColumnReporter:
    """If a block raises ``ValueError`` and X contains NaN, raise an error that names the column.

    X is searched only then, so valid data costs nothing.
    """

    def __init__(self, source: BaseEstimator | FeatureSchema, X: Matrix) -> None:
        self._source, self._X = source, X

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, ValueError) and len(columns := _find_missing_columns(self._X)):
            source = self._source
            is_schema = isinstance(source, FeatureSchema)
            names = source.encoded_names if is_schema else source.encoded_names_  # type: ignore[union-attr]
            raise ValueError(describe_missing_values(names[columns].tolist())) from None


def _find_missing_columns(X: Matrix) -> NDArray[np.intp]:
    if isinstance(X, np.ndarray):
        return np.flatnonzero(np.isnan(X.min(axis=0)))
    entries = X.tocoo()
    return np.unique(entries.col[np.isnan(entries.data)])


def check_y_given(estimator_name: str, y: object) -> None:
    """Reject ``y=None``, with the message that scikit-learn's estimator checks expect."""
    if y is None:
        raise ValueError(f"{estimator_name} requires y to be passed, but the target y is None.")


def validate_targets(y: ArrayLike, **check_params: Any) -> NDArray[np.floating]:
    """Return a regression target as floats. ``check_params`` go to ``check_array``."""
    targets = check_array(y, ensure_2d=False, input_name="y", **check_params)
    if targets is not y and (targets == _NAT_AS_FLOAT).any():
        raise ValueError("Input y contains NaT, a missing time.")
    return targets


def validate_sample_weight(
    sample_weight: ArrayLike | None, n_rows: int, *, allow_all_zero: bool = False
) -> FloatArray | None:
    """Return one finite, non-negative float64 weight for each row, or ``None`` for no weights."""
    if sample_weight is None:
        return None
    if np.isscalar(sample_weight):
        sample_weight = np.full(n_rows, sample_weight)
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, order="C", input_name="sample_weight"
    )
    if weights.ndim != 1:
        raise ValueError(f"Sample weights must be 1D array or scalar; got shape {weights.shape}.")
    if len(weights) != n_rows:
        raise ValueError(f"sample_weight.shape == {weights.shape}, expected {(n_rows,)}.")
    if weights.min() < 0:
        raise ValueError("Negative values in data passed to `sample_weight`.")
    with np.errstate(over="ignore"):
        total = weights.sum()
    if total or not allow_all_zero:
        check_total_weight(total)
    return weights


def check_total_weight(total: float) -> None:
    """Reject sample weights that are all zero, or whose sum overflows."""
    if total == np.inf:
        raise ValueError("The sum of `sample_weight` overflows float64. Rescale the weights.")
    if not total:
        raise ValueError("Sample weights must contain at least one non-zero number.")
