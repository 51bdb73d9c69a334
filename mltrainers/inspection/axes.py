"""Axes and labels that the displays share. They need the ``plot`` extra."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_INCHES_PER_ROW, _MARGIN_INCHES = 0.36, 1.1
_LABEL_WIDTH, _MAX_LABEL_LINES = 34, 2


def make_axes(n_rows: int | None = None) -> Axes:
    """Return the axes of a new figure, with the height for ``n_rows`` labels if that is given."""
    import matplotlib.pyplot as plt

    figsize = None if n_rows is None else (7.2, _MARGIN_INCHES + _INCHES_PER_ROW * n_rows)
    return plt.subplots(layout="constrained", figsize=figsize)[1]


def wrap_label(label: object) -> str:
    """Wrap a long label, and elide its middle if necessary: names often differ only at the end."""
    text, limit = str(label), (_LABEL_WIDTH - 4) * _MAX_LABEL_LINES
    if len(text) > limit:
        text = f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"
    lines = textwrap.wrap(text, _LABEL_WIDTH)
    if len(lines) > _MAX_LABEL_LINES:
        lines = [text[: len(text) // 2], text[len(text) // 2 :]]
    return "\n".join(lines)


def label_rows(ax: Axes, labels: Sequence[object]) -> None:
    """Label the rows at y = 0, 1, ... from the top. Dollar signs stay text."""
    ax.set_yticks(
        range(len(labels)), list(map(wrap_label, labels)), parse_math=False, linespacing=1
    )
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.grid(axis="y", color="0.92")
    ax.set_axisbelow(True)
