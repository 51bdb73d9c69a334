"""scikit-learn's partial dependence plots, for raw columns. They need the ``plot`` extra."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn import inspection
from sklearn.base import BaseEstimator, is_classifier

from mltrainers.array_types import MatrixLike, RandomStateLike
from mltrainers.inspection.axes import wrap_label
from mltrainers.inspection.columns import get_labels, to_table
from mltrainers.inspection.dependence import (
    Features,
    find_columns,
    partial_dependence,
    read_features,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PLOT_OPTIONS = frozenset(
    (
        "n_cols",
        "line_kw",
        "ice_lines_kw",
        "pd_line_kw",
        "contour_kw",
        "bar_kw",
        "heatmap_kw",
        "pdp_lim",
        "centered",
    )
)
_DECILES = [index / 10 for index in range(1, 10)]
_PANEL_INCHES = 3.6


class PartialDependenceDisplay(inspection.PartialDependenceDisplay):
    """scikit-learn's display, with results from :func:`mltrainers.partial_dependence`."""

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        X: MatrixLike,
        features: Sequence[Features],
        *,
        categorical_features: Features | None = None,
        feature_names: Sequence[str] | None = None,
        target: object = None,
        kind: str | Sequence[str] = "average",
        subsample: float | None = 1000,
        random_state: RandomStateLike = None,
        ax: Axes | Sequence[Axes] | None = None,
        **options: Any,
    ) -> Self:
        """Compute and plot partial dependence, with a panel for each item of ``features``.

        Parameters
        ----------
        estimator : estimator
            A fitted regressor or classifier, or a Pipeline.
        X : array-like or DataFrame of shape (n_samples, n_features)
            The samples.
        features : list of int, str or pairs of them
            A pair gives a two-way plot; both its columns are categorical, or neither.
        categorical_features, feature_names
            As in :func:`mltrainers.partial_dependence`.
        target : class label or int, default=None
            The class or output to show, if there are several.
        kind : {"average", "individual", "both"} or a list of them, default="average"
            Categorical columns and pairs show the average only.
        subsample : int, float or None, default=1000
            The number or fraction of individual curves to draw.
        random_state : int, RandomState instance or None, default=None
            Selects those curves.
        ax : matplotlib Axes or a sequence of them, default=None
            By default, those of a new figure.
        **options
            Passed to ``plot`` if it has such a parameter, and else to ``partial_dependence``.

        Returns
        -------
        display : PartialDependenceDisplay
        """
        X = to_table(X)
        labels = get_labels(X) if feature_names is None else list(feature_names)
        panels = [tuple(find_columns(item, labels)) for item in features]
        columns = [
            read_features(estimator, X, panel, categorical_features, labels) for panel in panels
        ]
        is_categorical = [tuple(column.is_categorical for column in own) for own in columns]
        if any(len(flags) > 2 or len(set(flags)) > 1 for flags in is_categorical):
            raise ValueError("Each item of features must be one column, or two of the same kind.")
        requested = [kind] * len(panels) if isinstance(kind, str) else kind
        kinds = [
            own if flags == (False,) else "average"
            for own, flags in zip(requested, is_categorical, strict=True)
        ]
        plot_options = {name: options.pop(name) for name in _PLOT_OPTIONS & set(options)}
        options |= {"categorical_features": categorical_features, "feature_names": feature_names}
        results = [
            partial_dependence(estimator, X, panel, kind=own, **options)
            for panel, own in zip(panels, kinds, strict=True)
        ]
        deciles = {
            index: _to_axis_units(column.compute_quantiles(_DECILES))
            for panel, own in zip(panels, columns, strict=True)
            for index, column in zip(panel, own, strict=True)
            if not column.is_categorical
        }
        date_axes = [[axis.dtype.kind == "M" for axis in result.grid_values] for result in results]
        names = list(map(wrap_label, labels))
        for panel, result, flags in zip(panels, results, is_categorical, strict=True):
            for index, axis in zip(panel, result.grid_values, strict=True):
                names[index] = wrap_label(labels[index]) + (
                    " (days)" if axis.dtype.kind == "m" else ""
                )
            result.grid_values = list(
                map(_to_tick_labels if flags[0] else _to_axis_units, result.grid_values)
            )
        n_outputs = len(results[0].get("average", results[0].get("individual")))
        display = cls(
            results,
            features=panels,
            feature_names=names,
            target_idx=_find_target(estimator, target, n_outputs),
            deciles=deciles,
            kind=kinds,
            subsample=subsample,
            random_state=random_state,
            is_categorical=is_categorical,
        )
        display._date_axes = date_axes
        return display.plot(ax=ax, **plot_options)

    def plot(
        self, *, ax: Axes | Sequence[Axes] | None = None, n_cols: int = 3, **options: Any
    ) -> Self:
        """Draw the panels. The parameters are those of scikit-learn's ``plot``."""
        from matplotlib import dates, pyplot
        from matplotlib.text import Text

        if ax is None:
            n_cols = min(n_cols, len(self.features))
            figsize = 1 + _PANEL_INCHES * n_cols, _PANEL_INCHES * -(-len(self.features) // n_cols)
            ax = pyplot.subplots(layout="constrained", figsize=figsize)[1]
        super().plot(ax=ax, n_cols=n_cols, **options)
        for panel, flags in zip(self.axes_.ravel(), getattr(self, "_date_axes", ()), strict=False):
            for axis, is_date in zip((panel.xaxis, panel.yaxis), flags, strict=False):
                if is_date:
                    axis.set_major_locator(locator := dates.AutoDateLocator(maxticks=7, minticks=3))
                    axis.set_major_formatter(dates.ConciseDateFormatter(locator))
        for panel in filter(None, self.axes_.ravel()):
            for text in panel.findobj(Text):
                text.set_parse_math(False)
        return self


def _to_axis_units(values: ArrayLike) -> NDArray[np.float64]:
    """matplotlib measures dates in days; durations use the same unit."""
    from matplotlib.dates import date2num

    array = np.asarray(values)
    if array.dtype.kind == "m":
        return array / np.timedelta64(1, "D")
    return date2num(array) if array.dtype.kind == "M" else array.astype(float)


def _to_tick_labels(categories: NDArray[np.generic]) -> NDArray[np.object_]:
    """As text, numeric categories are evenly spaced. Categories with equal labels would merge."""
    labels = list(map(wrap_label, categories))
    return np.array(
        labels if len(set(labels)) == len(labels) else list(map(str, categories)), np.object_
    )


def _find_target(estimator: BaseEstimator, target: object, n_outputs: int) -> int:
    if n_outputs == 1:
        return 0
    choices = estimator.classes_.tolist() if is_classifier(estimator) else list(range(n_outputs))
    if target not in choices:
        raise ValueError(f"target must be one of {choices}; got {target!r}.")
    return choices.index(target)
