"""Validate the encoding of a saved model."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from mltrainers.encoding.encoder import CODES, INDICATORS, ColumnEncoding, Encoding
from mltrainers.encoding.parsing import DAY_FIRST, MONTH_FIRST
from mltrainers.encoding.readers import NUMBER, TIMES

# The required and the optional fields of each kind, apart from the name and the kind.
_FIELDS: dict[str, tuple[set[str], set[str]]] = {
    NUMBER: (set(), {"bin_edges"}),
    **dict.fromkeys(TIMES, ({"origin", "unit"}, {"bin_edges", "date_order"})),
    CODES: ({"categories", "codes", "is_nominal"}, {"missing_index"}),
    INDICATORS: ({"categories", "n_dropped"}, {"missing_index", "counts"}),
}
_MAX_INTEGER = 2**63


def _is_integer(value: object, low: int, high: int) -> bool:
    return type(value) is int and low <= value < high


def _is_list_of(values: object, *types: type) -> bool:
    return type(values) is list and set(map(type, values)) <= set(types)


def _are_categories(values: Any) -> bool:
    is_numeric = (
        _is_list_of(values, bool, int, float) and not np.isnan(np.array(values, float)).any()
    )
    return (is_numeric or _is_list_of(values, str)) and len(set(values)) == len(values)


def _are_bin_edges(edges: object) -> bool:
    return (
        isinstance(edges, np.ndarray)
        and (edges.dtype, edges.ndim) == (np.float64, 1)
        and len(edges) > 0
        and bool(np.isfinite(edges).all() and (edges[1:] > edges[:-1]).all())
    )


# Each check gets a field's value and the number of categories.
_CHECKS: dict[str, Callable[[Any, int], object]] = {
    "name": lambda value, n: isinstance(value, str),
    "categories": lambda value, n: _are_categories(value),
    "origin": lambda value, n: _is_integer(value, 1 - _MAX_INTEGER, _MAX_INTEGER),
    "unit": lambda value, n: _is_integer(value, 1, _MAX_INTEGER),
    "date_order": lambda value, n: isinstance(value, str) and value in (DAY_FIRST, MONTH_FIRST),
    "bin_edges": lambda value, n: _are_bin_edges(value),
    "missing_index": lambda value, n: _is_integer(value, 0, n),
    "codes": lambda value, n: (
        _is_list_of(value, float) and len(value) == n and np.isfinite(value).all()
    ),
    "is_nominal": lambda value, n: type(value) is bool,
    "n_dropped": lambda value, n: _is_integer(value, 0, 2),
    "counts": lambda value, n: (
        type(value) is list
        and len(value) == n
        and all(_is_integer(count, 0, _MAX_INTEGER) for count in value)
    ),
}


def load_encoding(columns: object, n_features: int, uses_indicators: bool) -> Encoding:
    """Return the encoding that a saved model holds; raise ``ValueError`` if it is invalid."""
    if not isinstance(columns, list) or len(columns) != n_features:
        raise ValueError("the encoding does not have one record for each column")
    for index, column in enumerate(columns):
        if field := _find_invalid_field(column):
            raise ValueError(f"the encoding of column {index} has an invalid {field!r}")
    if (kind := CODES if uses_indicators else INDICATORS) in {column["kind"] for column in columns}:
        raise ValueError(f"the encoding has {kind}, which this estimator does not use")
    return Encoding(cast(ColumnEncoding, column) for column in columns)


def _find_invalid_field(column: Mapping[str, Any]) -> str | None:
    if not isinstance(kind := column.get("kind"), str) or kind not in _FIELDS:
        return "kind"
    required, optional = _FIELDS[kind]
    for field in (column.keys() - optional) ^ (required | {"name", "kind"}):
        return str(field)
    n_categories = len(column.get("categories", ()))
    for field, check in _CHECKS.items():
        if field in column and not check(column[field], n_categories):
            return field
    if column.get("is_nominal") and column["codes"] != list(range(n_categories)):
        return "codes"
    return None
