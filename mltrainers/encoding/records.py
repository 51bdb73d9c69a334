"""Match columns by label, and read records: a dict, a list of dicts, or a dict of columns."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from mltrainers.encoding.readers import Column, read_column

type Record = Mapping[Hashable, Any]
type Records = Record | Sequence[Record]

_MAX_LISTED_LABELS = 20
_SCALAR_TYPES = frozenset({str, float, int, bool, type(None)})


def is_records(X: object) -> bool:
    if isinstance(X, list | tuple):
        return bool(X) and isinstance(X[0], Mapping)
    return isinstance(X, Mapping) and not hasattr(X, "nnz")  # SciPy's DOK matrix is a dict.


def get_record_labels(records: Records) -> list[Hashable]:
    if isinstance(records, Mapping):
        return list(records)
    return list(dict.fromkeys(label for record in records for label in _check_record(record)))


def _check_record(record: object) -> Record:
    if not isinstance(record, Mapping):
        raise TypeError(f"Every item of X must be a dict; got {type(record).__name__}.")
    return record


def match_labels(labels: Sequence[Hashable], expected: Sequence[str]) -> list[int]:
    """Return the index in ``labels`` of each expected column.

    Labels are compared as text, which is how file formats store them.
    """
    names = list(map(str, labels))
    indices = {name: index for index, name in enumerate(names)}
    if len(indices) < len(names):
        check_unique_labels(filter(set(expected).__contains__, names))
    if missing := set(expected) - indices.keys():
        # The estimator checks of scikit-learn expect its wording.
        raise ValueError(
            "The feature names should match those that were passed during fit.\n"
            + _format_labels("Feature names unseen at fit time", indices.keys() - set(expected))
            + _format_labels("Feature names seen at fit time, yet now missing", missing)
        )
    return [indices[name] for name in expected]


def _format_labels(title: str, names: Collection[str]) -> str:
    listed = sorted(names)[:_MAX_LISTED_LABELS] + ["..."] * (len(names) > _MAX_LISTED_LABELS)
    return f"{title}:\n" + "".join(f"- {name}\n" for name in listed) if names else ""


def check_unique_labels(names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"Expected unique column names, but X repeats {repeated}.")


def select_values(record: Record, names: Sequence[str]) -> list[Any]:
    """Return the values of a dict in the order of ``names``."""
    if type(record) is dict:  # A subclass may invent a value for a missing key.
        try:
            return [record[name] for name in names]
        except KeyError:
            pass
    values = list(_check_record(record).values())
    return [values[index] for index in match_labels(list(record), names)]


def is_scalar(value: object) -> bool:
    if type(value) in _SCALAR_TYPES or isinstance(value, str | bytes):
        return True
    return not hasattr(value, "__len__")


def read_records(records: Records, names: Sequence[str], *, keep_declared: bool) -> list[Column]:
    """Return the columns in the order of ``names``."""
    if not isinstance(records, Mapping):
        rows = [select_values(record, names) for record in records]
        return list(map(read_column, zip(*rows, strict=True)))
    values = select_values(records, names)
    if all(map(is_scalar, values)):
        return [read_column([value]) for value in values]
    lengths = ["a scalar" if is_scalar(column) else len(column) for column in values]
    for name, column, length in zip(names, values, lengths, strict=True):
        if isinstance(column, Mapping):
            raise TypeError(f"Column {name!r} is a dict; expected a scalar, a list or an array.")
        if length != lengths[0]:
            raise ValueError(
                f"The columns of X differ in length: {lengths[0]} for {names[0]!r}, and {length} "
                f"for {name!r}."
            )
    if not lengths[0]:
        raise ValueError("Found X with 0 sample(s) while a minimum of 1 is required.")
    return [read_column(column, keep_declared=keep_declared) for column in values]
