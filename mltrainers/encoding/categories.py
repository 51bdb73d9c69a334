"""Match values with the categories of a fit, in every spelling that has one reading."""

import re
import unicodedata
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mltrainers.encoding.parsing import (
    BOOLEANS,
    MISSING_MARKERS,
    is_number,
    parse_value,
    to_float32,
)
from mltrainers.encoding.readers import (
    DATETIME,
    MAX_EXACT_INTEGER,
    MISSING_INDEX,
    NUMBER,
    TIMES,
    ZONED,
)

type Category = str | float

UNKNOWN_INDEX = -2
MAX_EXACT_FLOAT32_INTEGER = 2**24

_AMBIGUOUS_INDEX = -3
_INTEGER = re.compile(r"[-+]?\d{1,100}")
_INTEGER_AS_FLOAT = re.compile(r"-?(0|[1-9]\d*)\.0")


class ColumnError(ValueError):
    """A column's values cannot be encoded. The message continues "Column 'name' "."""


def to_category(value: Any) -> Category:
    """Return a value as a built-in number, or else as text in Unicode NFC without padding."""
    if type(value) is not str:
        if isinstance(value, bytes):
            value = value.decode(errors="backslashreplace")
        elif is_number(value):
            value = value.item() if isinstance(value, np.generic) else value
            return value if isinstance(value, int | float) else float(value)
    return unicodedata.normalize("NFC", str(value).strip())


def to_text_category(category: Category) -> str:
    """A column of integers becomes float if a value is missing, so "2.0" is the category "2"."""
    text = str(category)
    return text[:-2] if text.endswith(".0") and _INTEGER_AS_FLOAT.fullmatch(text) else text


def _to_key(value: object) -> Hashable:
    """Return a number, a kind with a time, or text, which all spellings of ``value`` share."""
    category = to_category(value)
    if not isinstance(category, str):
        return category
    kind, parsed = parse_value(category)
    if kind == NUMBER:
        return int(category) if _INTEGER.fullmatch(category) else parsed
    return (kind, parsed) if kind in TIMES else category


def _index_unique[K](items: Iterable[tuple[K, int]]) -> dict[K, int]:
    indices: dict[K, int] = {}
    for key, index in items:
        indices[key] = _AMBIGUOUS_INDEX if key in indices else index
    return indices


class CategoryLookup:
    """Hash tables from values to category indices.

    Each table is built on first use and never mutated, so threads can share a lookup.
    """

    def __init__(self, categories: Sequence[Category], missing_index: int = MISSING_INDEX) -> None:
        self._categories, self.missing_index = categories, missing_index
        self._exact: dict[object, int] = {value: index for index, value in enumerate(categories)}
        is_numeric = bool(categories) and not isinstance(categories[0], str)
        magnitude = np.abs(np.array(categories, float)).max() if is_numeric else 0
        # A rounded float may then equal another category than the one that it came from.
        self._has_large_numbers = magnitude >= MAX_EXACT_FLOAT32_INTEGER

    @cached_property
    def _keys(self) -> list[Hashable]:
        return list(map(_to_key, self._categories))

    @cached_property
    def _by_key(self) -> dict[Hashable, int]:
        return _index_unique((key, index) for index, key in enumerate(self._keys))

    @cached_property
    def _numbers(self) -> dict[int, float]:
        return {i: float(key) for i, key in enumerate(self._keys) if isinstance(key, int | float)}

    @cached_property
    def _by_float64(self) -> dict[float, int]:
        return _index_unique(zip(self._numbers.values(), self._numbers, strict=True))

    @cached_property
    def _by_float32(self) -> dict[float, int]:
        rounded = to_float32(list(self._numbers.values())).tolist()
        return _index_unique(zip(rounded, self._numbers, strict=True))

    @cached_property
    def _by_casefold(self) -> dict[str, Category]:
        return {str(category).casefold(): category for category in self._categories}

    @cached_property
    def time_kind(self) -> str | None:
        """The kind of the categories, if all are datetimes of one kind."""
        kinds = {key[0] if isinstance(key, tuple) else None for key in self._keys}
        return kinds.pop() if kinds in ({DATETIME}, {ZONED}) else None

    def find(self, value: object) -> int:
        """Return the index of a value that is not null, ``missing_index`` or ``UNKNOWN_INDEX``."""
        if not self._has_large_numbers and (index := self._exact.get(value)) is not None:
            return index
        index = self._match(value)
        if index == _AMBIGUOUS_INDEX:
            raise ColumnError(
                f"holds {value!r}, which matches several categories. Read the column as text, for "
                "example with pd.read_csv(..., dtype=str)."
            )
        if index == UNKNOWN_INDEX and is_number(value) and self._categories and not self._numbers:
            # These are most likely codes from the user's own encoder.
            raise ColumnError(
                f"held categories such as {self._categories[0]!r} in training, but holds numbers, "
                f"such as {value!r}."
            )
        return index

    def find_all(self, values: Sequence[object]) -> NDArray[np.intp]:
        """Return :meth:`find` of each value, followed by ``missing_index``."""
        if self._has_large_numbers and values and type(values[0]) is not int:
            indices = list(map(self.find, values))
        else:
            indices = list(map(self._exact.get, values, repeat(UNKNOWN_INDEX)))
            if UNKNOWN_INDEX in indices:
                pairs = zip(values, indices, strict=True)
                indices = [self.find(value) if index < 0 else index for value, index in pairs]
        return np.array([*indices, self.missing_index], np.intp)

    def _match(self, value: object) -> int:
        if isinstance(value, str) and value in self._exact:
            return self._exact[value]
        key = _to_key(value)
        if isinstance(key, float):
            return self._match_float(key, isinstance(value, np.float32))
        index = self._by_key.get(key, UNKNOWN_INDEX)
        if index == _AMBIGUOUS_INDEX and isinstance(value, str):
            return self._exact.get(to_category(value), index)
        return self.missing_index if index == UNKNOWN_INDEX and key in MISSING_MARKERS else index

    def _match_float(self, number: float, is_float32: bool) -> int:
        if is_float32 and abs(number) >= MAX_EXACT_FLOAT32_INTEGER:
            return self._by_float32.get(number, UNKNOWN_INDEX)
        if abs(number) >= MAX_EXACT_INTEGER:
            return self._by_float64.get(number, UNKNOWN_INDEX)
        if number.is_integer() or number in self._by_key:
            return self._by_key.get(number, UNKNOWN_INDEX)
        # A fraction loses digits in float32, in JSON and in pandas' CSV parser.
        return self._by_float32.get(to_float32(number).item(), UNKNOWN_INDEX)

    def describe_unknown(self, value: object) -> str:
        """Quote a value, with the category that differs from it only in case."""
        category = to_category(value)
        similar = self._by_casefold.get(category.casefold()) if isinstance(category, str) else None
        return f"{category!r}" if similar is None else f"{category!r} (training had {similar!r})"

    def list_spellings(self) -> dict[str, int]:
        """Return what common writers print for each category, for exports that compare text."""
        spellings = dict.fromkeys(sorted(MISSING_MARKERS), self.missing_index)
        for index, (category, key) in enumerate(zip(self._categories, self._keys, strict=True)):
            spellings |= {text: index for text in _spell(key) if self._match(text) == index}
            spellings[str(category)] = index
        return spellings | {c: i for i, c in enumerate(self._categories) if isinstance(c, str)}


def _spell(key: Hashable) -> Iterator[str]:
    if isinstance(key, str):
        yield from (key, unicodedata.normalize("NFD", key))
    elif isinstance(key, int | float):
        if float(key).is_integer():
            yield from (str(int(key)), str(float(key)), f"{key:.2f}")
            yield from (text for text, flag in BOOLEANS.items() if flag == key)
        else:
            rounded = to_float32(key)[()]
            yield from (str(key), f"{key:.2f}", str(rounded), str(float(rounded)))
    elif isinstance(key, tuple) and key[0] in (DATETIME, ZONED):
        for unit in ("D", "m", "s", "ms", "us", "ns"):
            text = np.datetime_as_string(np.datetime64(key[1], "us"), unit).item()
            for suffix in ("Z", "+00:00", "+0000") if key[0] == ZONED else ("",):
                yield from (text + suffix, text.replace("T", " ") + suffix)
