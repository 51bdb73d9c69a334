"""Convert columns to numbers, by an encoding that consists of built-in containers and arrays."""

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy import sparse

from mltrainers.array_types import FloatArray, Matrix
from mltrainers.encoding.categories import UNKNOWN_INDEX, Category, CategoryLookup, ColumnError
from mltrainers.encoding.parsing import MISSING, parse_uniform_text, parse_value
from mltrainers.encoding.readers import (
    MISSING_INDEX,
    NUMBER,
    TIMES,
    UNSUPPORTED,
    Column,
    is_missing,
    to_labeled,
)
from mltrainers.user_warnings import warn_caller

# Saved models hold these two values.
CODES, INDICATORS = "codes", "indicators"
#: A ``handle_unknown`` for later batches of a linear fit, which the average effect would bias.
REJECT_IN_TRAINING = "error in training"

_MAX_DENSE_INDICATORS = 128
_MAX_EXAMPLES = 3
_MAX_LISTED_COLUMNS = 100


class ColumnEncoding(TypedDict):
    """How one column becomes numbers. ``kind`` is NUMBER, one of TIMES, CODES or INDICATORS."""

    name: str
    kind: str
    #: A time becomes ``(time - origin) / unit``, all in microseconds.
    origin: NotRequired[int]
    unit: NotRequired[int]
    #: DAY_FIRST or MONTH_FIRST, if the training dates were text such as 24/04/2024.
    date_order: NotRequired[str]
    #: If float32 would merge numbers or times, each becomes the count of the edges below it.
    bin_edges: NotRequired[FloatArray]
    #: All text, or all numbers.
    categories: NotRequired[list[Any]]
    #: The category, such as "None", that a CSV reader would have turned into a missing value.
    missing_index: NotRequired[int]
    #: The number that represents each category.
    codes: NotRequired[list[float]]
    #: Whether the categories have no order. The codes are then 0 to n - 1.
    is_nominal: NotRequired[bool]
    #: The number of leading categories, 0 or 1, that have no indicator column.
    n_dropped: NotRequired[int]
    #: The training rows of each category, by which an unknown one averages the indicators.
    counts: NotRequired[list[int]]


class Encoding(list[ColumnEncoding]):
    """The encoding of each column, with caches that are derived from it. It is never mutated."""

    #: Whether a sparse matrix with unknown categories ends in a flag for each input column.
    flags_unknown = False

    def __reduce__(self) -> tuple[type[Encoding], tuple[list[ColumnEncoding]]]:
        return Encoding, (list(self),)

    @cached_property
    def encoders(self) -> list[ColumnEncoder]:
        return list(map(ColumnEncoder, self))

    @cached_property
    def offsets(self) -> list[int]:
        """The first output column of each input column, then the number of output columns."""
        return [0, *accumulate(map(_count_outputs, self))]

    @cached_property
    def is_one_to_one(self) -> bool:
        return self.offsets == list(range(len(self) + 1))

    @cached_property
    def is_sparse(self) -> bool:
        indicators = (column for column in self if column["kind"] == INDICATORS)
        return count_encoded_columns(indicators) > _MAX_DENSE_INDICATORS

    @cached_property
    def for_scoring(self) -> Encoding:
        """The same encoding with ``flags_unknown``: the means would fill the rows of a matrix."""
        encoding = Encoding(self)
        encoding.encoders, encoding.flags_unknown = self.encoders, True
        return encoding

    @cached_property
    def unknown_means(self) -> sparse.csr_array:
        """For each input column, the output row of an unknown category."""
        blocks = [
            np.zeros(_count_outputs(encoder.encoding))
            if encoder.frequencies is None
            else encoder.frequencies
            for encoder in self.encoders
        ]
        entries = np.concatenate(blocks), np.arange(self.offsets[-1]), self.offsets
        means = sparse.csr_array(entries, (len(self), self.offsets[-1]))
        means.eliminate_zeros()
        return means


@lru_cache(32)
def make_numeric_encoding(names: tuple[str, ...]) -> Encoding:
    return Encoding(ColumnEncoding(name=name, kind=NUMBER) for name in names)


def get_encoded_names(encoding: Encoding) -> list[str]:
    """Return the names of the columns of :func:`encode_columns`."""
    return [name for column in encoding for name in _get_output_names(column)]


def _get_output_names(column: ColumnEncoding) -> list[str]:
    if column["kind"] != INDICATORS:
        return [column["name"]]
    return [f"{column['name']}[{value}]" for value in column["categories"][column["n_dropped"] :]]


def _count_outputs(column: ColumnEncoding) -> int:
    if column["kind"] != INDICATORS:
        return 1
    return max(len(column["categories"]) - column["n_dropped"], 0)


def count_encoded_columns(encoding: Iterable[ColumnEncoding]) -> int:
    return sum(map(_count_outputs, encoding))


class UnknownCategories(NamedTuple):
    """The values of one column that match no category."""

    rows: NDArray[np.intp]
    description: str


class ColumnEncoder:
    """Applies the encoding of one column."""

    def __init__(self, encoding: ColumnEncoding) -> None:
        self.encoding, self.name, self.kind = encoding, encoding["name"], encoding["kind"]
        self.is_categorical = "categories" in encoding
        self.is_identity = self.kind == NUMBER and "bin_edges" not in encoding

    @cached_property
    def lookup(self) -> CategoryLookup:
        missing_index = self.encoding.get("missing_index", MISSING_INDEX)
        return CategoryLookup(self.encoding["categories"], missing_index)

    @cached_property
    def frequencies(self) -> FloatArray | None:
        """The training mean of each indicator column; ``None`` in a model of format 1."""
        if not (total := sum(self.encoding.get("counts", ()))):
            return None
        return np.array(self.encoding["counts"][self.encoding["n_dropped"] :]) / total

    @cached_property
    def _codes(self) -> FloatArray:
        """UNKNOWN_INDEX and MISSING_INDEX select the last two entries."""
        return np.array([*self.encoding["codes"], np.nan, np.nan])

    def encode(self, column: Column) -> tuple[NDArray[Any], UnknownCategories | None]:
        """Return a number for each row; for INDICATORS, the index of its category."""
        if column.kind == UNSUPPORTED:
            raise ColumnError(describe_unsupported(column.labels or []))
        if not self.is_categorical:
            if column.labels is not None:
                return self._scale(self._parse_labels(column)).take(column.values), None
            if column.kind == self.kind:
                return self._scale(column.values), None
            # A reader guesses the type of a column without values, so any type is accepted.
            if not np.isnan(column.values).all():
                raise ColumnError(f"held {self.kind} in training, but holds {column.kind}.")
            return np.full(len(column.values), np.nan), None
        column = to_labeled(column)
        indices = self.lookup.find_all(column.labels or [])
        table = self._codes[indices] if self.kind == CODES else indices
        return table.take(column.values), self._find_unknown(column, indices)

    def encode_value(self, value: object) -> float | None:
        """Like :meth:`encode` for one value; ``None`` if it may need an error or a warning."""
        if not isinstance(value, Hashable):
            return None
        is_null = value is None or (type(value) is not str and is_missing(value))
        if self.is_categorical:
            index = self.lookup.missing_index if is_null else self.lookup.find(value)
            if self.kind == INDICATORS:
                return index if index >= 0 else None
            return None if index == UNKNOWN_INDEX else self._codes[index]
        if is_null:
            return np.nan
        kind, number = parse_value(value, self.encoding.get("date_order"))
        if kind != self.kind:
            return np.nan if kind == MISSING else None
        if kind != NUMBER:
            number = float(number - self.encoding["origin"]) / self.encoding["unit"]
        return self._rank(np.float64(number)) if "bin_edges" in self.encoding else number

    def _scale(self, values: NDArray[Any]) -> NDArray[Any]:
        if self.kind in TIMES:
            values = scale_times(values, self.encoding["origin"], self.encoding["unit"])
        return self._rank(values) if "bin_edges" in self.encoding else values

    def _rank(self, values: Any) -> Any:
        return np.where(
            np.isfinite(values), self.encoding["bin_edges"].searchsorted(values), values
        )

    def _parse_labels(self, column: Column) -> NDArray[Any]:
        """Return the number or time of each label, followed by a missing value."""
        dtype, labels = np.dtype(float if self.kind == NUMBER else "m8[us]"), column.labels or []
        if (uniform := parse_uniform_text(labels)) and uniform[0] == self.kind:
            return np.append(uniform[1].astype(dtype), np.array(None, dtype))
        values = []
        for index, label in enumerate(labels):
            kind, value = parse_value(label, self.encoding.get("date_order"))
            # A category dtype may declare labels that no row has.
            if kind not in (self.kind, MISSING) and index in column.values:
                order = f" ({self.encoding['date_order']})" if "date_order" in self.encoding else ""
                raise ColumnError(
                    f"held {self.kind}{order} in training, but holds {kind}, such as {label!r}."
                )
            values.append(value if kind == self.kind else None)
        return np.array([*values, None], dtype)

    def _find_unknown(self, column: Column, indices: NDArray[np.intp]) -> UnknownCategories | None:
        if indices.min() > UNKNOWN_INDEX:
            return None
        rows = np.flatnonzero((indices == UNKNOWN_INDEX).take(column.values))
        if not len(rows):
            return None
        labels, distinct = column.labels or [], list(dict.fromkeys(column.values[rows].tolist()))
        examples = [self.lookup.describe_unknown(labels[i]) for i in distinct[:_MAX_EXAMPLES]]
        description = (
            f"Column {self.name!r} has categories that were not seen in training in "
            f"{len(rows):,} of {len(column.values):,} rows, such as {', '.join(examples)}."
        )
        return UnknownCategories(rows, description)


def scale_times(times: NDArray[np.timedelta64], origin: int, unit: int) -> FloatArray:
    return (times - np.timedelta64(origin, "us")) / np.timedelta64(unit, "us")


def describe_unsupported(labels: Iterable[Category]) -> str:
    return f"must hold numbers, text, categories or times, but holds {next(iter(labels))}."


def describe_missing_values(names: Sequence[str]) -> str:
    clauses = ", and ".join(f"column {n!r} has missing values" for n in names[:_MAX_LISTED_COLUMNS])
    if len(names) > _MAX_LISTED_COLUMNS:
        clauses += f", as do {len(names) - _MAX_LISTED_COLUMNS:,} more"
    return (
        f"Input X contains NaN: {clauses}. A linear model needs complete rows. Fill them with "
        f"X[{names[0]!r}].fillna(...), or pass missing='drop' to leave them out of a fit. Text "
        "such as 'NA' or 'None' is missing unless the column has a category dtype."
    )


class EncodedColumns(NamedTuple):
    """The result of each :meth:`ColumnEncoder.encode`."""

    values: list[NDArray[Any]]
    #: By column index.
    unknown: dict[int, UnknownCategories]


def apply_encoders(
    encoding: Encoding, columns: Sequence[Column], handle_unknown: str
) -> EncodedColumns:
    """Raise one error, or issue one warning, for all the columns that need it."""
    result, problems, incomplete = EncodedColumns([], {}), [], []
    for index, (encoder, column) in enumerate(zip(encoding.encoders, columns, strict=True)):
        try:
            values, unknown = encoder.encode(column)
        except ColumnError as error:
            problems.append(f"Column {encoder.name!r} {error}")
            continue
        result.values.append(values)
        has_indicators = encoder.kind == INDICATORS
        if has_indicators and MISSING_INDEX in values:
            incomplete.append(encoder.name)
        if unknown is None:
            continue
        result.unknown[index] = unknown
        is_rejected = handle_unknown in ("error", REJECT_IN_TRAINING)
        if is_rejected or (has_indicators and encoder.frequencies is None):
            problems.append(
                f"{unknown.description} To continue a fit with more categories, declare them all "
                "from the first batch on, with a category dtype."
                if handle_unknown == REJECT_IN_TRAINING
                else unknown.description
            )
    if incomplete:
        problems.append(describe_missing_values(incomplete))
    if problems:
        is_type_error = any(column.kind == UNSUPPORTED for column in columns)
        raise (TypeError if is_type_error else ValueError)("\n".join(problems))
    if result.unknown and handle_unknown == "warn":
        has_indicators = encoding[next(iter(result.unknown))]["kind"] == INDICATORS
        effect = "get the average effect" if has_indicators else "are treated as missing"
        warn_caller(
            " ".join(unknown.description for unknown in result.unknown.values())
            + f" They {effect}. Set handle_unknown to 'ignore' or 'error' to change this warning."
        )
    return result


def encode_columns(
    encoding: Encoding, columns: Sequence[Column], dtype: DTypeLike, handle_unknown: str = "warn"
) -> Matrix:
    """Return an array with NaN for missing values; with many indicators, a CSR array."""
    return assemble_matrix(encoding, apply_encoders(encoding, columns, handle_unknown), dtype)


@np.errstate(over="ignore")  # A value too large for float32 becomes inf, which callers reject.
def assemble_matrix(encoding: Encoding, encoded: EncodedColumns, dtype: DTypeLike) -> Matrix:
    """A row with an unknown category gets the training means of that column's indicators."""
    if encoding.is_sparse:
        return _assemble_sparse(encoding, encoded).astype(dtype, copy=False)
    offsets = encoding.offsets
    X = np.zeros((len(encoded.values[0]), offsets[-1]), dtype, order="F")
    for index, (column, values) in enumerate(zip(encoding, encoded.values, strict=True)):
        start, stop = offsets[index : index + 2]
        if column["kind"] != INDICATORS:
            X[:, start] = values
            continue
        rows = np.flatnonzero(values >= column["n_dropped"])
        X[rows, values[rows] + (start - column["n_dropped"])] = 1
        if index in encoded.unknown:
            X[encoded.unknown[index].rows, start:stop] = encoding.encoders[index].frequencies
    return X


def _assemble_sparse(encoding: Encoding, encoded: EncodedColumns) -> sparse.csr_array:
    """Store one entry for each row and input column, and then remove the zeros."""
    n_rows, offsets = len(encoded.values[0]), encoding.offsets
    index_dtype = sparse.get_index_dtype(maxval=max(n_rows * len(encoding), offsets[-1]))
    data, indices = (
        np.empty((n_rows, len(encoding))),
        np.empty((n_rows, len(encoding)), index_dtype),
    )
    for index, (column, values) in enumerate(zip(encoding, encoded.values, strict=True)):
        if column["kind"] == INDICATORS:
            data[:, index] = has_indicator = values >= column["n_dropped"]
            indices[:, index] = has_indicator * (values + (offsets[index] - column["n_dropped"]))
        else:
            data[:, index], indices[:, index] = values, offsets[index]
    row_offsets = np.arange(n_rows + 1, dtype=index_dtype) * len(encoding)
    X = sparse.csr_array((data.ravel(), indices.ravel(), row_offsets), (n_rows, offsets[-1]))
    X.eliminate_zeros()
    if not encoded.unknown:
        return X
    is_unknown = np.zeros((n_rows, len(encoding)), bool)
    for index, unknown in encoded.unknown.items():
        is_unknown[unknown.rows, index] = True
    flags = sparse.csr_array(is_unknown, dtype=np.float64)
    if encoding.flags_unknown:
        return sparse.hstack([X, flags], "csr")
    return (X + flags @ encoding.unknown_means).sorted_indices()


def encode_rows(encoding: Encoding, rows: Sequence[Sequence[Any]]) -> Matrix | None:
    """Encode a few rows without NumPy's cost for each column.

    Return ``None`` if a value may need an error or a warning from :func:`encode_columns`.
    """
    data: list[float] = []
    indices: list[int] = []
    for row in rows:
        for encoder, index, value in zip(encoding.encoders, encoding.offsets, row, strict=False):
            if not (encoder.is_identity and type(value) in (float, int)):
                try:
                    value = encoder.encode_value(value)
                except ColumnError, TypeError, ValueError:
                    return None
                if value is None:
                    return None
                if encoder.kind == INDICATORS:
                    position = int(value) - encoder.encoding["n_dropped"]
                    index, value = (index + position, 1.0) if position >= 0 else (-1, 0.0)
            data.append(value)
            indices.append(index)
    shape = len(rows), encoding.offsets[-1]
    if encoding.is_sparse:
        row_offsets = np.arange(len(rows) + 1, dtype=np.int32) * len(encoding)
        columns = np.maximum(np.array(indices, np.int32), 0)
        X = sparse.csr_array((np.array(data, float), columns, row_offsets), shape)
        X.eliminate_zeros()
        return X
    # The extra column receives the zeros of reference categories.
    dense = np.zeros((shape[0], shape[1] + 1))
    dense[np.arange(shape[0]).repeat(len(encoding)), indices] = data
    return np.ascontiguousarray(dense[:, :-1])


def add_category_counts(encoding: Encoding, encoded: EncodedColumns) -> Encoding:
    """Return the encoding with the category counts of further training rows added."""
    updated = Encoding(column.copy() for column in encoding)
    for column, indices in zip(updated, encoded.values, strict=True):
        if "counts" in column:
            counts = np.bincount(indices, minlength=len(column["counts"]))
            column["counts"] = (counts + column["counts"]).tolist()
    return updated
