"""Parse the values of text and object columns. No result depends on another value."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from numbers import Complex, Real
from typing import Any

import numpy as np
from dateutil import parser
from numpy.typing import ArrayLike, NDArray

from mltrainers.encoding.readers import DATETIME, DURATION, NUMBER, TEXT, UNSUPPORTED, ZONED

#: A kind, and a float, a count of microseconds, stripped text, or ``None`` if it is missing.
type ParsedValue = tuple[str, Any]

MISSING, AMBIGUOUS_DATE = "missing values", "dates with an ambiguous order of day and month"
# Saved models hold these two values.
DAY_FIRST, MONTH_FIRST = "day first", "month first"

#: The text that ``pandas.read_csv`` reads as missing, and its spelling of a missing time.
MISSING_MARKERS = frozenset(
    {"", "NA", "N/A", "n/a", "<NA>", "#NA", "#N/A", "#N/A N/A", "NULL", "null", "None", "NaT"}
    | {sign + text for sign in ("", "-") for text in ("NaN", "nan", "1.#IND", "1.#QNAN")}
)
BOOLEANS = {
    spell(str(flag)): flag for flag in (False, True) for spell in (str, str.lower, str.upper)
}
YEAR_LAST_PATTERN = r"(\d\d?)([-/.])(\d\d?)\2((?:1[6-9]|2[0-2])\d\d)"

# Narrower than ``float``, which also accepts "2019_01".
_NUMERAL = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_YEAR_LAST = re.compile(YEAR_LAST_PATTERN)
# dateutil reads almost any digits as a date, so it gets only text with a year, a month and a day.
_YEAR, _DAY = r"(?:1[6-9]|2[0-2])\d\d", r"\d\d?(?:st|nd|rd|th)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_TIMESTAMP = re.compile(
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?P<date>{_YEAR}[-/. ](?:\d\d?|{_MONTH})[-/. ]\d\d?|\d\d?[-/.]\d\d?[-/.]{_YEAR}"
    rf"|{_DAY}[-/. ]{{0,2}}{_MONTH}[-/, ]{{0,2}}{_YEAR}|{_MONTH}[-/ ]{_DAY}[-/, ]{{1,2}}{_YEAR})"
    r"(?:[T ,]+(?P<time>\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?"
    r"(?: ?(?:Z|UTC|GMT|[-+]\d\d:?\d\d))?))?",
    re.IGNORECASE,
)
_CLOCK_TIME = re.compile(r"(?:(-?\d{1,6}) days? \+?)?(\d\d:\d\d(?::\d\d(?:\.\d+)?)?)")
# Lines that NumPy parses as :func:`parse_value` does, and much faster.
_UNIFORM_LINES = {
    DATETIME: re.compile(r"(?:\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,9})?)?)?\n)++"),
    NUMBER: re.compile(r"(?:-?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?\n)++"),
}
_EPOCH = datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def parse_value(value: Any, date_order: str | None = None) -> ParsedValue:
    """Parse a value that is not null. ``date_order`` applies to dates such as 04/05/2024."""
    if isinstance(value, str):
        return _parse_text(value.strip(), date_order)
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype(f"{value.dtype.kind}8[us]").item()
    if isinstance(value, date):
        return _to_timestamp(value if isinstance(value, datetime) else _to_midnight(value))
    if isinstance(value, timedelta):
        return DURATION, value // _MICROSECOND
    if isinstance(value, time):
        return DURATION, (datetime.combine(_EPOCH, value, None) - _EPOCH) // _MICROSECOND
    if is_number(value):
        return NUMBER, float(value)
    if isinstance(value, Complex):
        return UNSUPPORTED, value
    if isinstance(value, bytes):
        return _parse_text(value.decode(errors="backslashreplace").strip(), date_order)
    return TEXT, str(value)


def parse_uniform_text(values: list[Any]) -> tuple[str, NDArray[Any]] | None:
    """Return the kind and values of text that is all naive ISO dates or all numerals."""
    with suppress(TypeError, ValueError):  # Not text, or an invalid date.
        lines = "\n".join(values) + "\n"
        if _UNIFORM_LINES[DATETIME].fullmatch(lines):
            return DATETIME, np.array(values, "M8[us]").view(np.int64)
        if _UNIFORM_LINES[NUMBER].fullmatch(lines):
            return NUMBER, np.array(values, np.float64)
    return None


def infer_date_order(values: Iterable[object]) -> str | None:
    """Return the order of day and month, if some date proves it and none contradicts it."""
    matches = (_YEAR_LAST.search(value) for value in values if isinstance(value, str))
    orders = {_get_proven_order(match) for match in matches if match} - {None}
    return orders.pop() if len(orders) == 1 else None


def is_missing_marker(value: object) -> bool:
    return isinstance(value, str) and value.strip() in MISSING_MARKERS


def is_number(value: object) -> bool:
    return isinstance(value, Real | Decimal | np.bool_) and not isinstance(value, np.timedelta64)


def to_float32(numbers: ArrayLike) -> NDArray[np.float32]:
    """Round numbers as forests do. Those that are too large become infinite."""
    with np.errstate(over="ignore"):
        return np.array(numbers, np.float64).astype(np.float32)


def _parse_text(text: str, date_order: str | None) -> ParsedValue:
    if text in MISSING_MARKERS:
        return MISSING, None
    if text in BOOLEANS:
        return NUMBER, float(BOOLEANS[text])
    try:
        if _ISO_DATE.match(text):
            with suppress(ValueError):
                return _to_timestamp(datetime.fromisoformat(text))
        if _NUMERAL.fullmatch(text):
            return (NUMBER, number) if (number := float(text)) == number else (TEXT, text)
        if match := _TIMESTAMP.fullmatch(text):
            if (day := _parse_date(match["date"], date_order)) is None:
                return AMBIGUOUS_DATE, text
            return _to_timestamp(datetime.combine(day, _parse_time(match["time"] or "00:00")))
        if match := _CLOCK_TIME.fullmatch(text):
            clock = datetime.combine(_EPOCH, time.fromisoformat(match[2])) - _EPOCH
            return DURATION, (timedelta(int(match[1] or 0)) + clock) // _MICROSECOND
    except ValueError:  # A field is out of range.
        pass
    return TEXT, text


def _get_proven_order(match: re.Match[str]) -> str | None:
    return DAY_FIRST if int(match[1]) > 12 else MONTH_FIRST if int(match[3]) > 12 else None


# dateutil takes 50 µs for each call, but timestamps share their dates and their times of day.
@lru_cache(2**14)
def _parse_date(text: str, date_order: str | None) -> date | None:
    """Return ``None`` if the order of day and month is unknown, or contradicts ``date_order``."""
    if (match := _YEAR_LAST.fullmatch(text)) is None:
        day = parser.parse(text, default=_EPOCH).date()
        # dateutil swaps day and month to make 2024-13-01 valid.
        if (month := re.split(r"\W", text)[1:2]) and text[:4].isdigit() and month[0].isdigit():
            return day.replace(month=int(month[0]))
        return day
    proven_order = _get_proven_order(match)
    orders = {proven_order, date_order} - {None}
    if len(orders) == 1 or int(match[1]) == int(match[3]):
        return parser.parse(text, dayfirst=DAY_FIRST in orders).date()
    return None


@lru_cache(2**14)
def _parse_time(text: str) -> time:
    with suppress(ValueError):
        return time.fromisoformat(text)
    return parser.parse(text.upper(), default=_EPOCH, tzinfos={"UTC": UTC, "GMT": UTC}).timetz()


def _to_midnight(day: date) -> datetime:
    return datetime(day.year, day.month, day.day)


def _to_timestamp(moment: datetime) -> ParsedValue:
    if moment.tzinfo is None:
        return DATETIME, (moment - _EPOCH) // _MICROSECOND
    return ZONED, (moment - _UTC_EPOCH) // _MICROSECOND
