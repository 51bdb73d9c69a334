"""Infer the encoding of each column from the statistics of the training rows."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mltrainers.array_types import FloatArray
from mltrainers.encoding.categories import Category, ColumnError, to_category, to_text_category
from mltrainers.encoding.column_statistics import ColumnStatistics, EncodingOptions, find_distinct
from mltrainers.encoding.encoder import (
    CODES,
    INDICATORS,
    ColumnEncoding,
    Encoding,
    describe_missing_values,
    describe_unsupported,
    scale_times,
)
from mltrainers.encoding.parsing import (
    AMBIGUOUS_DATE,
    BOOLEANS,
    MISSING_MARKERS,
    infer_date_order,
    is_missing_marker,
    parse_uniform_text,
    parse_value,
    to_float32,
)
from mltrainers.encoding.readers import (
    CATEGORY,
    DATETIME,
    DECLARED,
    DURATION,
    NUMBER,
    ORDERED,
    TEXT,
    UNSUPPORTED,
    ZONED,
)
from mltrainers.user_warnings import warn_caller

# Up to this many distinct values, text such as "1", "2", "3+" or "10-19" is categorical.
_MAX_UNCHECKED_TEXT_VALUES = 20
# A category dtype is accepted without a warning up to this many.
_MAX_UNCHECKED_CATEGORIES = 100
_MAX_RARE_FRACTION = 0.02
_MAX_DISTINCT_FRACTION = 0.9
# The fraction of the distinct numbers that float32 may merge. Close fractions merge harmlessly.
_MAX_MERGED_INTEGERS, _MAX_MERGED_FLOATS = 0.01, 0.1
_SECOND, _DAY = 10**6, 86_400 * 10**6

_DATE_WORD = (
    r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}"
    r"|[ap]m|utc|gmt|[cemp][sd]t|ces?t|(?<=\d)(?:st|nd|rd|th|t(?=\d))|(?<=:\d\d)z"
)
# Digits with punctuation and the words of a date, or a number with a unit.
_FORMATTED = re.compile(
    rf"(?=.*\d)(?:[\d\W_]|{_DATE_WORD})++|\W?\d++(?:[.,]\d++ ?| )[a-z/]{{1,5}}", re.IGNORECASE
)
# Lines that start with a letter, have no padding, and are no date, boolean, infinity or NaN.
_WORD_LINES = re.compile(
    rf"(?:(?!(?:{_DATE_WORD}).*\d|(?:true|false|nan|inf(?:inity)?)\n)[^\W\d_].*+(?<!\s)\n)++",
    re.IGNORECASE,
)
_SHORT_DATE = re.compile(r"\d\d?/\d\d?/\d\d( \d\d?:\d\d.*)?")
_PLACEHOLDER = re.compile(r"\W+|n/?a|nan|null|none|missing", re.IGNORECASE)
_DIGITS = re.compile(r"\d+")

# For pandas and for polars.
_CONVERSIONS = {
    NUMBER: ("pd.to_numeric(X[{0!r}], errors='coerce')", "cast(pl.Float64, strict=False)"),
    DATETIME: (
        "pd.to_datetime(X[{0!r}], format=..., errors='coerce')",
        "str.to_datetime(format=..., strict=False)",
    ),
    ZONED: (
        "pd.to_datetime(X[{0!r}], format=..., errors='coerce', utc=True)",
        "str.to_datetime(format=..., strict=False, time_zone='UTC')",
    ),
    DURATION: ("pd.to_timedelta(X[{0!r}], errors='coerce')", "str.to_time(strict=False)"),
    CATEGORY: ("X[{0!r}].astype('category')", "cast(pl.Categorical)"),
}
_DROP = "drop"


class _AmbiguousColumnError(ColumnError):
    def __init__(self, problem: str, *remedies: str) -> None:
        super().__init__(problem)
        #: Keys of ``_CONVERSIONS``, or ``_DROP``.
        self.remedies = remedies


def infer_encoding(
    labels: Sequence[Hashable], statistics: Sequence[ColumnStatistics], options: EncodingOptions
) -> Encoding:
    """Return the encoding of each column, or raise one error that lists every unusable one."""
    encoding, problems, incomplete, has_constant = Encoding(), [], [], False
    for index, (label, own) in enumerate(zip(labels, statistics, strict=True)):
        try:
            column, own = _infer_column(index, str(label), own, options)
        except _AmbiguousColumnError as error:
            remedies = (_format_remedy(key, label, options.is_polars) for key in error.remedies)
            problems.append(f"Column {label!r} {error} Use {' or '.join(remedies)}.")
            continue
        encoding.append(column)
        if options.indicators and own.n_missing:
            incomplete.append(column["name"])
        if own.distinct is not None and len(own.distinct) == 1 and own.distinct[0]:
            has_constant = True
    if incomplete:
        problems.append(describe_missing_values(incomplete))
    if problems:
        is_type_error = len(problems) == sum(own.kind == UNSUPPORTED for own in statistics)
        raise (TypeError if is_type_error else ValueError)("\n".join(problems))
    if not (options.has_intercept or has_constant):
        for column in [column for column in encoding if column["kind"] == INDICATORS][:1]:
            column["n_dropped"] = 0
    return encoding


def _format_remedy(key: str, label: Hashable, is_polars: bool) -> str:
    if key == _DROP:
        return f"X = X.drop({label!r})" if is_polars else f"X = X.drop(columns=[{label!r}])"
    if is_polars:
        return f"X = X.with_columns(pl.col({label!r}).{_CONVERSIONS[key][1]})"
    return f"X[{label!r}] = {_CONVERSIONS[key][0].format(label)}"


def _infer_column(
    index: int, name: str, statistics: ColumnStatistics, options: EncodingOptions
) -> tuple[ColumnEncoding, ColumnStatistics]:
    """Return the encoding, and the statistics of the parsed values."""
    if statistics.counts is None:
        return _make_numeric_column(name, statistics, options), statistics
    if statistics.kind == UNSUPPORTED:
        raise _AmbiguousColumnError(describe_unsupported(statistics.counts), _DROP)
    counts = {label: n for label, n in statistics.counts.items() if n or options.is_stream}
    # Parsing each label of such a column would take a fifth of a forest's fit.
    are_words = _are_words(counts) and not _is_identifier(counts)
    n_markers = _remove_missing_markers(counts) if statistics.kind == TEXT and not are_words else 0
    statistics = statistics._replace(counts=counts, n_missing=statistics.n_missing + n_markers)
    if index in options.nominal_columns or (options.ignores_order and statistics.kind == ORDERED):
        statistics = statistics._replace(kind=CATEGORY)
    elif are_words:
        pass
    elif statistics.kind != TEXT:
        _warn_if_not_categorical(name, counts)
    elif parsed := _parse_text_column(counts):
        kind, values, date_order = parsed
        has_markers = bool(n_markers) or index in options.marker_columns
        if kind != NUMBER or not _are_codes(counts, values, options, has_markers):
            distinct = find_distinct(kind, values, options)
            statistics = statistics._replace(kind=kind, counts=None, distinct=distinct)
            column = _make_numeric_column(name, statistics, options)
            if date_order:
                column["date_order"] = date_order
            return column, statistics
    counts = counts if are_words else _count_categories(counts)
    return _make_categorical_column(name, statistics._replace(counts=counts), options), statistics


def _are_words(labels: Collection[Any]) -> bool:
    """Return whether all labels are text that parsing and normalization leave unchanged."""
    if set(map(type, labels)) != {str} or not MISSING_MARKERS.isdisjoint(labels):
        return False
    lines = "\n".join(labels) + "\n"
    is_normalized = lines.count("\n") == len(labels) and unicodedata.is_normalized("NFC", lines)
    return is_normalized and bool(_WORD_LINES.fullmatch(lines))


def _is_identifier(counts: dict[Any, int]) -> bool:
    n_distinct, n_rows = sum(map(bool, counts.values())), sum(counts.values())
    return n_distinct > max(_MAX_UNCHECKED_TEXT_VALUES, _MAX_DISTINCT_FRACTION * n_rows)


def _remove_missing_markers(counts: dict[Any, int]) -> int:
    """Return the number of rows that hold one."""
    return sum(map(counts.pop, list(filter(is_missing_marker, counts))))


def _parse_text_column(counts: dict[Any, int]) -> tuple[str, NDArray[Any], str | None] | None:
    """Return the kind, values and date order of numbers or times; ``None`` for categories."""
    if uniform := parse_uniform_text(list(counts)):
        return *uniform, None
    date_order = infer_date_order(counts)
    parsed = [parse_value(label, date_order) for label in counts]
    kinds = {kind for kind, _ in parsed}
    if len(kinds) == 1 and kinds <= {NUMBER, DATETIME, ZONED, DURATION}:
        return kinds.pop(), np.array([value for _, value in parsed]), date_order
    _check_categorical(counts, parsed)
    return None


def _are_codes(
    labels: Iterable[object], values: FloatArray, options: EncodingOptions, has_markers: bool
) -> bool:
    """Return whether numerals are categories; raise if that cannot be decided."""
    if not all(isinstance(label, str) and _DIGITS.fullmatch(label.strip()) for label in labels):
        return False
    if any(len(text := str(label).strip()) > 1 and text[0] == "0" for label in labels):
        return True
    # Every reader types digits as numbers unless a marker is among them, so the user chose text.
    if has_markers:
        return False
    distinct = np.unique(values)
    merges = _count_merged(distinct) > _MAX_MERGED_FLOATS * len(distinct)
    if options.indicators or merges:
        raise _AmbiguousColumnError(
            f"holds numbers as text{', which float32 would merge' * merges}. They may be amounts "
            "or codes.",
            NUMBER,
            CATEGORY,
        )
    return False


def _warn_if_not_categorical(name: str, counts: dict[Any, int]) -> None:
    if len(counts) > _MAX_UNCHECKED_CATEGORIES:
        try:
            _check_categorical(counts, list(map(parse_value, counts)))
        except _AmbiguousColumnError as error:
            warn_caller(f"Column {name!r} {error} It is used as {len(counts):,} categories.")


def _check_categorical(counts: dict[Any, int], parsed: Sequence[tuple[str, Any]]) -> None:
    """Raise if the labels look like malformed numbers or times, or like identifiers."""
    if not (n_rows := sum(counts.values())):
        return
    labels_by_kind: dict[str, list[Any]] = {}
    for label, (kind, _) in zip(counts, parsed, strict=True):
        labels_by_kind.setdefault(TEXT if label in BOOLEANS else kind, []).append(label)
    if UNSUPPORTED in labels_by_kind:
        raise _AmbiguousColumnError(describe_unsupported(labels_by_kind[UNSUPPORTED]), _DROP)
    if len(labels_by_kind) > 1:
        _check_mixed_types(counts, labels_by_kind, n_rows)
    texts = [str(label).strip() for label in labels_by_kind.get(TEXT, ())]
    dates = labels_by_kind.get(AMBIGUOUS_DATE, []) + list(filter(_SHORT_DATE.fullmatch, texts))
    if dates and 2 * (len(dates) + len(labels_by_kind.get(DATETIME, ()))) > len(counts):
        problem = f"holds dates in a format that is ambiguous, such as {dates[0]!r}."
        raise _AmbiguousColumnError(problem, DATETIME, CATEGORY)
    formatted = list(filter(_FORMATTED.fullmatch, texts))
    if len(formatted) > max(_MAX_UNCHECKED_TEXT_VALUES, len(texts) / 2):
        problem = f"holds numbers or dates in a format that is ambiguous, such as {formatted[0]!r}."
        raise _AmbiguousColumnError(problem, NUMBER, DATETIME, CATEGORY)
    if _is_identifier(counts):
        n_distinct = sum(map(bool, counts.values()))
        problem = f"has {n_distinct:,} distinct values in {n_rows:,} rows, like an identifier."
        raise _AmbiguousColumnError(problem, _DROP, CATEGORY)


def _check_mixed_types(
    counts: dict[Any, int], labels_by_kind: dict[str, list[Any]], n_rows: int
) -> None:
    rows = Counter(
        {kind: sum(map(counts.__getitem__, own)) for kind, own in labels_by_kind.items()}
    )
    for kind in (NUMBER, DATETIME, ZONED, DURATION):
        n_labels, n_other_rows = len(labels_by_kind.get(kind, ())), n_rows - rows[kind]
        others = [x for k, own in labels_by_kind.items() if k != kind for x in own if n_labels]
        if not others or (kind != NUMBER and AMBIGUOUS_DATE in rows):
            continue
        is_majority = kind == rows.most_common(1)[0][0]
        are_rare = n_other_rows <= max(1, _MAX_RARE_FRACTION * n_rows)
        if (
            (are_rare and rows[kind] > 2 * n_other_rows)
            or (is_majority and n_labels > _MAX_UNCHECKED_TEXT_VALUES)
            or (is_majority and kind in (DATETIME, ZONED))
            or n_labels > 10 * len(others)
            or (n_labels > 1 and all(_PLACEHOLDER.fullmatch(str(x).strip()) for x in others))
        ):
            raise _AmbiguousColumnError(
                f"has mixed types: {n_other_rows:,} of {n_rows:,} values are not {kind}, such as "
                f"{others[0]!r}.",
                kind,
                CATEGORY,
            )


def _make_numeric_column(
    name: str, statistics: ColumnStatistics, options: EncodingOptions
) -> ColumnEncoding:
    column, distinct = ColumnEncoding(name=name, kind=statistics.kind), statistics.distinct
    if statistics.kind != NUMBER:
        column["origin"], column["unit"] = 0, _DAY if options.indicators else _SECOND
    if options.indicators or distinct is None or not len(distinct):
        return column
    if statistics.kind == NUMBER:
        are_integers = np.array_equal(distinct, np.rint(distinct))
        max_merged = len(distinct) * (_MAX_MERGED_INTEGERS if are_integers else _MAX_MERGED_FLOATS)
    else:
        # float32 is finest near 0, and a placeholder date does not move this median.
        if statistics.kind != DURATION:
            column["origin"] = int(distinct[len(distinct) // 2])
        distinct, max_merged = scale_times(distinct.view("m8[us]"), column["origin"], _SECOND), 0
    if _count_merged(distinct) > max_merged and np.isfinite(to_float32(distinct[[0, -1]])).all():
        column["bin_edges"] = np.unique(distinct[:-1] + np.diff(distinct) / 2)
    return column


def _count_merged(distinct: Sequence[float] | FloatArray) -> int:
    """Return how many of the sorted numbers equal their predecessor in float32."""
    rounded = to_float32(distinct)
    return int(np.count_nonzero(rounded[1:] == rounded[:-1]))


def _make_categorical_column(
    name: str, statistics: ColumnStatistics, options: EncodingOptions
) -> ColumnEncoding:
    kind, counts, n_missing = statistics.kind, statistics.counts or {}, statistics.n_missing
    keeps_order = kind == ORDERED or (kind == DECLARED and options.indicators)
    categories: list[Any] = list(counts) if keeps_order else sorted(counts)
    is_text = bool(categories) and isinstance(categories[0], str)
    column = ColumnEncoding(name=name, kind=CODES, categories=categories)
    if is_text:
        _warn_of_case_variants(name, categories)
        markers = MISSING_MARKERS & counts.keys()
        if len(markers) == 1 and not n_missing:
            column["missing_index"] = categories.index(min(markers))
    if options.indicators:
        column["kind"], column["n_dropped"] = INDICATORS, int(not options.is_penalized)
        column["counts"] = [counts[category] for category in categories]
        return column
    column["is_nominal"] = kind != ORDERED
    # Ascending numbers are their own codes, so that tools which read X directly stay correct.
    are_codes = not (is_text or column["is_nominal"]) and categories == sorted(categories)
    are_codes = are_codes and not _count_merged([-np.inf, *categories, np.inf])
    column["codes"] = list(map(float, categories if are_codes else range(len(categories))))
    return column


def _count_categories(label_counts: dict[Any, int]) -> dict[Any, int]:
    """Merge the labels that are spellings of one category."""
    categories: Iterable[Category] = list(map(to_category, label_counts))
    if str in set(map(type, categories)):
        categories = map(to_text_category, categories)
    counts: dict[Category, int] = {}
    for category, count in zip(categories, label_counts.values(), strict=True):
        counts[category] = counts.get(category, 0) + count
    return counts


def _warn_of_case_variants(name: str, categories: Sequence[str]) -> None:
    by_casefold = dict(zip(map(str.casefold, categories), categories, strict=True))
    if n_variants := len(categories) - len(by_casefold):
        variant = next(text for text in categories if by_casefold[text.casefold()] != text)
        warn_caller(
            f"Column {name!r} has categories that differ only in case, such as {variant!r} and "
            f"{by_casefold[variant.casefold()]!r} ({n_variants:,} in all). They are kept apart; to "
            f"merge them, use X[{name!r}] = X[{name!r}].str.lower()."
        )
