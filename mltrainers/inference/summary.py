"""A regression table as text, as HTML for notebooks, and as a DataFrame."""

from collections.abc import Hashable, Mapping, Sequence
from html import escape
from textwrap import fill
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mltrainers.array_types import FloatArray

if TYPE_CHECKING:
    from pandas import DataFrame

# An alias is evaluated lazily, so signatures can be inspected without pandas.
type PandasFrame = DataFrame

COLUMNS = ("coef", "std_err", "statistic", "p_value", "conf_low", "conf_high")

# A summary with more parameter rows is long: its notes come first, and categories are abbreviated.
_MAX_SHORT_ROWS = 40
_MAX_UNABBREVIATED_ROWS, _N_ABBREVIATED_ROWS = 10, 5
_MAX_LISTED_NAMES = 10
_MIN_NOTE_WIDTH = 100


class Table(NamedTuple):
    """The results for one target or class."""

    title: str
    #: The label and the formatted value of each statistic of the model.
    statistics: Sequence[tuple[str, str]]
    names: Sequence[str]
    #: A row for each name, with ``COLUMNS`` and optionally the odds ratio and its bounds.
    values: FloatArray
    notes: Sequence[str]


class TableFormat(NamedTuple):
    """What the tables of one summary share."""

    level: float
    #: "t" or "z".
    test: str
    #: The rows of each input column.
    terms: Mapping[str, range]
    #: If the tables need labels in a DataFrame, the name of that index level, and the labels.
    output_name: str | None = None
    output_labels: Sequence[Hashable] = ()


class Summary:
    """What ``summary()`` returns. It displays as text, or as HTML in a notebook.

    With more than 40 rows it shows the notes first, and 5 rows of each larger categorical column.
    """

    def __init__(self, tables: Sequence[Table], table_format: TableFormat) -> None:
        self.tables, self._format = tables, table_format
        self._is_long = sum(len(table.names) for table in tables) > _MAX_SHORT_ROWS

    def as_text(self, *, abbreviate: bool = True) -> str:
        """Return the tables as aligned plain text; with ``abbreviate=False``, with every row."""
        return "\n\n".join(self._format_text(table, abbreviate) for table in self.tables)

    def as_html(self, *, abbreviate: bool = True) -> str:
        """Return the tables as HTML, with all text escaped. See :meth:`as_text`."""
        return "\n".join(self._format_html(table, abbreviate) for table in self.tables)

    def to_frame(self) -> PandasFrame:
        """Return every parameter's row at full precision. This needs pandas.

        Returns
        -------
        frame : pandas.DataFrame
            With the columns ``coef``, ``std_err``, ``statistic``, ``p_value``, ``conf_low`` and
            ``conf_high``. It is indexed by parameter, after the target or class if y has several.
        """
        values = np.vstack([table.values for table in self.tables])
        columns, table_format = dict(zip(COLUMNS, values.T, strict=False)), self._format
        index = {"parameter": self.tables[0].names}
        return make_frame(columns, index, table_format.output_name, table_format.output_labels)

    __repr__ = as_text
    _repr_html_ = as_html

    def _make_rows(self, table: Table, abbreviate: bool) -> list[list[str]]:
        """Return the header and the parameters' rows."""
        test, tail = self._format.test, (1 - self._format.level) / 2
        bounds = [f"[{tail:g}", f"{1 - tail:g}]"]
        header = ["", "coef", "std err", test, f"P>|{test}|", *bounds, "odds ratio", *bounds]
        header = header[: 1 + table.values.shape[1]]
        rows = [
            [name, *(f"{value:.5g}" for value in row)]
            for name, row in zip(table.names, table.values, strict=True)
        ]
        for name, indices in reversed(list(self._format.terms.items())):
            if abbreviate and self._is_long and len(indices) > _MAX_UNABBREVIATED_ROWS:
                hidden = indices[_N_ABBREVIATED_ROWS:]
                label = f"{name}[... {len(hidden):,} more]"
                rows[hidden.start : hidden.stop] = [[label, *[""] * (len(header) - 1)]]
        return [header, *rows]

    def _get_notes(self, table: Table, n_shown: int) -> list[str]:
        note = "Large categorical columns are abbreviated. to_frame() has every row."
        return [*table.notes, *[note] * (n_shown < len(table.names) and table is self.tables[0])]

    def _format_text(self, table: Table, abbreviate: bool) -> str:
        header, *rows = _align_columns(self._make_rows(table, abbreviate), (0,))
        statistics = _align_columns(_make_statistic_rows(table), (0, 2))
        width = max(map(len, [*statistics, header]))
        double_rule, note_width = "=" * width, max(width, _MIN_NOTE_WIDTH)
        notes = [
            fill(note, note_width, subsequent_indent="  ", break_on_hyphens=False)
            for note in self._get_notes(table, len(rows))
        ]
        body = [double_rule, *statistics] if statistics else []
        body += [double_rule, header, "-" * width, *rows, double_rule]
        return "\n".join([table.title, *(notes + body if self._is_long else body + notes)])

    def _format_html(self, table: Table, abbreviate: bool) -> str:
        header, *rows = self._make_rows(table, abbreviate)
        statistics = "".join(_format_html_row(row, (0, 2)) for row in _make_statistic_rows(table))
        notes = "".join(f"<p>{escape(note)}</p>" for note in self._get_notes(table, len(rows)))
        body = (
            f"<table><caption>{escape(table.title)}</caption>{statistics}</table>"
            f"<table><thead>{_format_html_row(header, range(len(header)))}</thead>"
            f"<tbody>{''.join(_format_html_row(row, (0,)) for row in rows)}</tbody></table>"
        )
        return notes + body if self._is_long else body + notes


def format_statistic(value: float) -> str:
    return f"{value:.0f}" if float(value).is_integer() else f"{value:.7g}"


def format_names(names: Sequence[str]) -> str:
    """Join the first names, and count the others."""
    n_more = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {n_more:,} more" if n_more > 0 else "")


def make_frame(
    columns: Mapping[str, ArrayLike],
    index: Mapping[str, Sequence[Hashable]],
    output_name: str | None,
    output_labels: Sequence[Hashable],
) -> PandasFrame:
    """Return a DataFrame. With ``output_name``, ``index`` repeats for each of ``output_labels``."""
    try:
        import pandas as pd
    except ImportError as error:
        raise ImportError("This method returns a pandas DataFrame. Install pandas.") from error
    ((name, labels),) = index.items()
    if output_name is None:
        return pd.DataFrame(columns, pd.Index(labels, name=name))
    levels = pd.MultiIndex.from_product([output_labels, labels], names=[output_name, name])
    return pd.DataFrame(columns, levels)


def _make_statistic_rows(table: Table) -> list[list[str]]:
    """Arrange the labeled model statistics in two columns."""
    statistics = [*table.statistics, ("", "")]
    n_rows = len(statistics) // 2
    return [
        [*left, *right]
        for left, right in zip(statistics[:n_rows], statistics[n_rows:], strict=False)
    ]


def _align_columns(rows: Sequence[Sequence[str]], left_columns: Sequence[int]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "   ".join(
            cell.ljust(width) if index in left_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def _format_html_row(cells: Sequence[str], header_columns: Sequence[int]) -> str:
    tags = ["th" if index in header_columns else "td" for index in range(len(cells))]
    joined = "".join(f"<{t}>{escape(cell)}</{t}>" for t, cell in zip(tags, cells, strict=True))
    return f"<tr>{joined}</tr>"
