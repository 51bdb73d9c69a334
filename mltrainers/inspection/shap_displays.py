"""Displays of SHAP values, labeled with the values of X. They need the ``plot`` extra."""

from collections import Counter
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata
from sklearn.utils import check_scalar

from mltrainers.array_types import FloatArray, MatrixLike
from mltrainers.explanation import ShapMixin, ShapValues, read_plot_values
from mltrainers.inspection.axes import label_rows, make_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.collections import PathCollection
    from matplotlib.colors import Colormap

_LOW_COLOR, _HIGH_COLOR, _MISSING_COLOR = "#1f77d0", "#e0304e", "#b0b0b0"
_CATEGORY_COLORS, _OTHER_CATEGORY_COLOR = ("#009e73", "#e69f00", "#222222"), "#a9d6dc"
_MAX_CATEGORY_LENGTH = 20
_N_SWARM_BINS, _SWARM_HALF_HEIGHT = 100, 0.38
# How a column of text spells a missing value in the labels of a ``ShapValues``.
_MISSING_TEXT = "nan"


class ShapSummaryDisplay:
    """A beeswarm of each column's SHAP values, in order of their mean absolute value.

    Numbers, times and ordered categories are colored by rank. Of other categories, the three with
    the largest total absolute SHAP value are colored and named. Missing values are gray.

    Parameters
    ----------
    shap_values : ShapValues
        The result of ``predict_shap``.
    output : label or int, default=None
        The class, or the index of the output. By default, the second of two.

    Attributes
    ----------
    points_ : list of matplotlib PathCollection
        One for each column shown, from the top.
    ax_, figure_ : matplotlib Axes and Figure
    """

    def __init__(self, *, shap_values: ShapValues, output: object = None) -> None:
        self.shap_values, self.output = shap_values.compute(), output

    @classmethod
    def from_estimator(
        cls,
        estimator: ShapMixin,
        X: MatrixLike,
        *,
        output: object = None,
        max_display: int = 20,
        ax: Axes | None = None,
        **style: Any,
    ) -> Self:
        """Compute and plot the SHAP values of X.

        Parameters
        ----------
        estimator : estimator
            A fitted model with ``predict_shap``.
        X : array-like, DataFrame or sparse matrix of shape (n_samples, n_features)
            Samples.
        output : label or int, default=None
            The class, or the index of the output. By default, the second of two.
        max_display : int, default=20
            The number of columns to show.
        ax : matplotlib Axes, default=None
            By default, those of a new figure.
        **style
            Passed to ``Axes.scatter``.

        Returns
        -------
        display : ShapSummaryDisplay
        """
        display = cls(shap_values=estimator.predict_shap(X), output=output)
        return display.plot(ax, max_display=max_display, **style)

    def plot(self, ax: Axes | None = None, *, max_display: int = 20, **style: Any) -> Self:
        """Draw the points.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            By default, those of a new figure.
        max_display : int, default=20
            The number of columns to show.
        **style
            Passed to ``Axes.scatter``.

        Returns
        -------
        display : ShapSummaryDisplay
        """
        from matplotlib.colors import LinearSegmentedColormap, to_rgba

        check_scalar(max_display, "max_display", int, min_val=1)
        result = self.shap_values
        values, _, suffix = _select_output(result, self.output)
        data = read_plot_values(result._X, result.feature_names)[0]
        order = np.argsort(-np.abs(values).mean(axis=0), stable=True)[:max_display]
        ax = ax or make_axes(len(order) + 1)
        gradient = LinearSegmentedColormap.from_list("rank", [_LOW_COLOR, _HIGH_COLOR])
        colormap = gradient.with_extremes(bad=_MISSING_COLOR)
        ax.axvline(0, color="0.6", linewidth=1, zorder=1)
        self.points_ = []
        for row, index in enumerate(order):
            x, column = values[:, index], data[:, index]
            if isinstance(column[0], str):
                colors = _color_categories(ax, row, column, x)
                # Draw the named categories last, so that the others do not cover them.
                is_named = (colors != to_rgba(_OTHER_CATEGORY_COLOR)).any(axis=1)
                draw_order = np.argsort(is_named, stable=True)
                x, colors = x[draw_order], colors[draw_order]
            else:
                colors = _color_ranks(column.astype(float), colormap)
            y = row + _compute_swarm_offsets(x)
            self.points_.append(ax.scatter(x, y, **{"c": colors, "s": 9, "lw": 0, **style}))
        _add_color_legend(ax, self.points_)
        label_rows(ax, [result.feature_names[index] for index in order])
        ax.set_xlabel(f"SHAP value{suffix}", parse_math=False)
        self.ax_, self.figure_ = ax, ax.figure
        return self


def _compute_swarm_offsets(x: FloatArray) -> FloatArray:
    """Spread the points of each histogram bin evenly around 0, in a fixed random order."""
    bins = ((x - x.min()) / (np.ptp(x) or 1.0) * _N_SWARM_BINS).astype(int)
    shuffled = np.random.default_rng(0).permutation(len(x))
    positions = np.empty(len(x))
    positions[shuffled] = rankdata(bins[shuffled], "ordinal") - rankdata(bins[shuffled], "average")
    # Points in sparse bins stay close together.
    return positions * _SWARM_HALF_HEIGHT / max(positions.max(), 5)


def _color_ranks(column: FloatArray, colormap: Colormap) -> FloatArray:
    """Return RGBA colors. Unlike the values, their ranks are insensitive to outliers."""
    ranks = rankdata(column, nan_policy="omit")
    lowest, highest = np.fmin.reduce(ranks), np.fmax.reduce(ranks)
    return colormap((ranks - lowest) / (highest - lowest) if highest > lowest else ranks * 0 + 0.5)


def _color_categories(ax: Axes, row: int, column: NDArray[np.object_], x: FloatArray) -> FloatArray:
    """Return RGBA colors, and name the colored categories to the right of the row."""
    from matplotlib.colors import to_rgba_array

    totals: Counter[str] = Counter()
    for category, value in zip(column, np.abs(x), strict=True):
        totals[category] += value
    del totals[_MISSING_TEXT]
    largest = totals.most_common(len(_CATEGORY_COLORS))
    colors = {_MISSING_TEXT: _MISSING_COLOR}
    for line, (category, _) in enumerate(largest):
        colors[category] = _CATEGORY_COLORS[line]
        text = " ".join(category.split())
        if len(text) > _MAX_CATEGORY_LENGTH:
            text = f"{text[: _MAX_CATEGORY_LENGTH - 8]}…{text[-7:]}"
        ax.annotate(
            f"● {text}",
            (1, row),
            (4, 8 * ((len(largest) - 1) / 2 - line)),
            ax.get_yaxis_transform(),
            "offset points",
            color=colors[category],
            fontsize=7.5,
            va="center",
            parse_math=False,
        )
    return to_rgba_array([colors.get(category, _OTHER_CATEGORY_COLOR) for category in column])


def _add_color_legend(ax: Axes, points: list[PathCollection]) -> None:
    """List, above the axes, those of the shared colors that occur."""
    from matplotlib.colors import to_rgba
    from matplotlib.lines import Line2D

    entries = {
        "Low value": _LOW_COLOR,
        "High value": _HIGH_COLOR,
        "Other category": _OTHER_CATEGORY_COLOR,
        "Missing": _MISSING_COLOR,
    }
    used = np.concatenate([collection.get_facecolor() for collection in points])[:, :3]
    handles = [
        Line2D([], [], color=color, marker="o", markersize=4, linestyle="", label=label)
        for label, color in entries.items()
        if np.isclose(used, to_rgba(color)[:3]).all(axis=1).any()
    ]
    if handles:
        options = {"frameon": False, "fontsize": "small", "handletextpad": 0, "columnspacing": 1}
        ax.legend(handles=handles, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, **options)


class ShapWaterfallDisplay:
    """One row's SHAP values as bars that lead from the expected value up to the prediction.

    Parameters
    ----------
    shap_values : ShapValues
        The result of ``predict_shap``.
    row : int, default=0
        The position of the row in ``shap_values``.
    output : label or int, default=None
        The class, or the index of the output. By default, the second of two.

    Attributes
    ----------
    bars_ : matplotlib BarContainer
        From the top, in order of absolute value.
    ax_, figure_ : matplotlib Axes and Figure
    """

    def __init__(self, *, shap_values: ShapValues, row: int = 0, output: object = None) -> None:
        self.shap_values, self.row, self.output = shap_values.compute(), row, output

    @classmethod
    def from_estimator(
        cls,
        estimator: ShapMixin,
        X: MatrixLike,
        *,
        row: int = 0,
        output: object = None,
        max_display: int = 10,
        ax: Axes | None = None,
        **style: Any,
    ) -> Self:
        """Compute and plot the SHAP values of one row.

        Parameters
        ----------
        estimator : estimator
            A fitted model with ``predict_shap``.
        X : dict, array-like, DataFrame or sparse matrix
            One record, or samples of shape (n_samples, n_features), which are all explained.
        row : int, default=0
            The position of the row in X.
        output : label or int, default=None
            The class, or the index of the output. By default, the second of two.
        max_display : int, default=10
            The number of columns to show. One more bar has the sum of the others.
        ax : matplotlib Axes, default=None
            By default, those of a new figure.
        **style
            Passed to ``Axes.barh``.

        Returns
        -------
        display : ShapWaterfallDisplay
        """
        display = cls(shap_values=estimator.predict_shap(X), row=row, output=output)
        return display.plot(ax, max_display=max_display, **style)

    def plot(self, ax: Axes | None = None, *, max_display: int = 10, **style: Any) -> Self:
        """Draw the bars.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            By default, those of a new figure.
        max_display : int, default=10
            The number of columns to show. One more bar has the sum of the others.
        **style
            Passed to ``Axes.barh``.

        Returns
        -------
        display : ShapWaterfallDisplay
        """
        check_scalar(max_display, "max_display", int, min_val=1)
        values, base_values, suffix = _select_output(self.shap_values, self.output)
        check_scalar(self.row, "row", Integral, min_val=-len(values), max_val=len(values) - 1)
        widths, labels = self._list_bars(values[self.row], max_display)
        expected = base_values[self.row]
        ends = expected + np.cumsum(widths[::-1])[::-1]
        ax = ax or make_axes(len(widths) + 1)
        ax.use_sticky_edges = False  # Keep a margin beside the outermost bars.
        colors = [_HIGH_COLOR if width > 0 else _LOW_COLOR for width in widths]
        rows, style = np.arange(len(widths)), {"color": colors, "height": 0.7, **style}
        self.bars_ = ax.barh(rows, widths, left=ends - widths, **style)
        ax.vlines(ends[1:], rows[1:] - 1, rows[1:], color="0.5", linewidth=0.7, zorder=0.9)
        for name, value, linestyle in (("Expected", expected, ":"), ("Output", ends[0], "--")):
            ax.axvline(value, color="0.4", lw=1, ls=linestyle, label=f"{name}: {value:.5g}")
        # Outside the axes, where no bar or line can cover them.
        ax.secondary_yaxis("right").set_ticks(rows, [f"{width:+.3g}" for width in widths])
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
        label_rows(ax, labels)
        ax.set_xlabel(f"Model output{suffix}", parse_math=False)
        self.ax_, self.figure_ = ax, ax.figure
        return self

    def _list_bars(self, values: FloatArray, max_display: int) -> tuple[FloatArray, list[str]]:
        names = self.shap_values.feature_names
        data, display_data = read_plot_values(self.shap_values._X, names)
        record = (data if display_data is None else display_data)[self.row]
        shown, others = np.split(np.argsort(-np.abs(values), stable=True), [max_display])
        labels = [f"{names[index]} = {_format_value(record[index])}" for index in shown]
        if not len(others):
            return values[shown], labels
        label = f"{len(others)} other column{'s' * (len(others) > 1)}"
        return np.append(values[shown], values[others].sum()), [*labels, label]


def _format_value(value: float | str) -> str:
    if isinstance(value, str):
        return "missing" if value in (_MISSING_TEXT, "NaT") else value
    if np.isnan(value):
        return "missing"
    return f"{value:.15g}" if value.is_integer() else f"{value:.6g}"


def _select_output(result: ShapValues, output: object) -> tuple[FloatArray, FloatArray, str]:
    """Return one output's values and base values, and a suffix that names it in a label."""
    names = result.output_names
    if names is None:
        if output not in (None, 0):
            raise ValueError(f"{output=} is invalid: these SHAP values have a single output.")
        return result.values, result.base_values, ""
    # An integer is an index only where it cannot be mistaken for a class.
    is_index = isinstance(output, Integral) and not any(n.lstrip("-")[:1].isdigit() for n in names)
    if output is None and len(names) <= 2:
        index = len(names) - 1
    elif output is not None and str(output) in names:
        index = names.index(str(output))
    elif is_index and output in range(len(names)):
        index = int(str(output))
    else:
        raise ValueError(f"output must be one of {names}; got {output!r}.")
    return result.values[..., index], result.base_values[:, index], f" for {names[index]}"
