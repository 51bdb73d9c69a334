"""Coefficient and quantile plots, as scikit-learn ``Display`` classes. Need the ``plot`` extra."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted

from mltrainers.array_types import MatrixLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.collections import PathCollection

    from mltrainers.forest.quantile_regressor import RandomForestQuantileRegressor
    from mltrainers.linear.results import RegressionResults

_INCHES_PER_COEFFICIENT = 0.3


class CoefficientDisplay:
    """Coefficients with their confidence intervals. Create it with :meth:`from_estimator`.

    Parameters
    ----------
    names : sequence of str
        The label of each coefficient.
    coefficients : array of shape (n_coefficients,)
        The estimates.
    bounds : array of shape (n_coefficients, 2)
        The confidence intervals; NaN where a coefficient is not estimable.
    level : float
        The intervals' confidence level, for the axis label.

    Attributes
    ----------
    points_, intervals_ : matplotlib artists
    ax_, figure_ : matplotlib Axes and Figure
    """

    def __init__(
        self, *, names: Sequence[str], coefficients: ArrayLike, bounds: ArrayLike, level: float
    ) -> None:
        self.names = list(names)
        self.coefficients = np.asarray(coefficients, float)
        self.bounds = np.asarray(bounds, float)
        self.level = level

    @classmethod
    def from_estimator(
        cls,
        estimator: RegressionResults,
        *,
        level: float = 0.95,
        names: Sequence[str] | None = None,
        target: int | None = None,
        ax: Axes | None = None,
        **style: Any,
    ) -> Self:
        """Plot the coefficients of a fitted :class:`~mltrainers.OLSRegressor`.

        Parameters
        ----------
        estimator : OLSRegressor
            The fitted model.
        level : float, default=0.95
            The confidence level.
        names : sequence of str, default=None
            The ``encoded_names_`` to show, from top to bottom. ``None`` shows all.
        target : int, default=None
            The index of the target to show, if there are several.
        ax : matplotlib Axes, default=None
            The axes to draw on. ``None`` creates a figure.
        **style
            Passed to :meth:`plot`.

        Returns
        -------
        display : object
            It holds the plotted values and the artists.
        """
        if not hasattr(estimator, "conf_int"):
            raise TypeError(f"{type(estimator).__name__} has no confidence intervals to plot.")
        check_is_fitted(estimator)
        if len(getattr(estimator, "classes_", ())) > 2:
            raise TypeError("A multinomial coef_ has no confidence intervals. Use summary().")
        coef = np.atleast_2d(estimator.coef_)
        if target is None and len(coef) > 1:
            raise ValueError(f"The model has {len(coef)} targets. Pass target, the index of one.")
        # The intercept's bounds come first, if there is one.
        bounds = estimator.conf_int(level).reshape(len(coef), -1, 2)[:, -coef.shape[1] :]
        all_names = list(estimator.encoded_names_)
        indices = list(range(len(all_names))) if names is None else _get_indices(names, all_names)
        display = cls(
            names=[all_names[index] for index in indices],
            coefficients=coef[target or 0, indices],
            bounds=bounds[target or 0, indices],
            level=level,
        )
        return display.plot(ax, **style)

    def plot(self, ax: Axes | None = None, **style: Any) -> Self:
        """Draw the plot.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            The axes to draw on. ``None`` creates a figure.
        **style
            Passed to ``Axes.plot`` for the points.

        Returns
        -------
        self : object
            The display, with its artists.
        """
        ax = ax or _create_axes(figsize=(6.4, 1.2 + _INCHES_PER_COEFFICIENT * len(self.names)))
        rows, is_estimable = np.arange(len(self.names)), ~np.isnan(self.bounds).any(axis=1)
        ax.axvline(0, color="0.6", linewidth=1)
        style = {"marker": "o", "markersize": 4, "linestyle": "none", **style}
        (self.points_,) = ax.plot(self.coefficients[is_estimable], rows[is_estimable], **style)
        lower, upper = self.bounds[is_estimable].T
        self.intervals_ = ax.hlines(
            rows[is_estimable], lower, upper, color=self.points_.get_color()
        )
        labels = [
            name if has_interval else f"{name} (not estimable)"
            for name, has_interval in zip(self.names, is_estimable, strict=True)
        ]
        ax.set_yticks(rows, labels, parse_math=False)
        ax.set_ylim(len(rows) - 0.5, -0.5)
        ax.set_xlabel(f"Coefficient, with {self.level * 100:g}% confidence interval")
        ax.grid(axis="y", color="0.92")
        ax.set_axisbelow(True)
        self.ax_, self.figure_ = ax, ax.figure
        return self


class QuantileBandDisplay:
    """A band between two predicted quantiles, around the median, with the observed values.

    Create it with :meth:`from_estimator`, or from any model's predictions with the constructor
    and :meth:`plot`.

    Parameters
    ----------
    lower, median, upper : arrays of shape (n_samples,)
        The predicted quantiles.
    level : float
        The nominal coverage of the band, for the legend.
    y : array of shape (n_samples,), default=None
        The observed values.
    x : array of shape (n_samples,), default=None
        The horizontal coordinates. ``None`` uses the rank of the median.
    x_label : str, default=None
        The label of the horizontal axis.

    Attributes
    ----------
    coverage_ : float or None
        The fraction of ``y`` inside the band.
    band_, line_, scatter_ : matplotlib artists
        ``scatter_`` is ``None`` without ``y``.
    ax_, figure_ : matplotlib Axes and Figure
    """

    def __init__(
        self,
        *,
        lower: ArrayLike,
        median: ArrayLike,
        upper: ArrayLike,
        level: float,
        y: ArrayLike | None = None,
        x: ArrayLike | None = None,
        x_label: str | None = None,
    ) -> None:
        check_consistent_length(lower, median, upper, y, x)
        self.lower, self.median, self.upper = map(column_or_1d, (lower, median, upper))
        self.y = None if y is None else column_or_1d(y, dtype=float)
        self.x = None if x is None else np.asarray(x)
        self.level, self.x_label = level, x_label

    @classmethod
    def from_estimator(
        cls,
        estimator: RandomForestQuantileRegressor,
        X: MatrixLike,
        y: ArrayLike | None = None,
        *,
        level: float = 0.9,
        x: ArrayLike | None = None,
        ax: Axes | None = None,
        **style: Any,
    ) -> Self:
        """Plot the central band of a fitted :class:`~mltrainers.RandomForestQuantileRegressor`.

        Parameters
        ----------
        estimator : RandomForestQuantileRegressor
            The fitted model.
        X : array or DataFrame of shape (n_samples, n_features)
            Samples.
        y : array of shape (n_samples,), default=None
            Held-out targets, which are drawn and give ``coverage_``.
        level : float, default=0.9
            0.9 draws the band from the 5% to the 95% quantile.
        x : array or Series of shape (n_samples,), default=None
            The horizontal coordinates, such as a column of X. ``None`` uses the median's rank.
        ax : matplotlib Axes, default=None
            The axes to draw on. ``None`` creates a figure.
        **style
            Passed to :meth:`plot`.

        Returns
        -------
        display : object
            It holds the plotted values and the artists.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1; got {level!r}.")
        tail = round((1 - level) / 2, 12)  # level=0.9 must give exactly 0.05.
        lower, median, upper = estimator.predict(X, quantiles=[tail, 0.5, 1 - tail]).T
        name = getattr(x, "name", None)
        display = cls(lower=lower, median=median, upper=upper, level=level, y=y, x=x, x_label=name)
        return display.plot(ax, **style)

    def plot(self, ax: Axes | None = None, **style: Any) -> Self:
        """Draw the plot.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            The axes to draw on. ``None`` creates a figure.
        **style
            Passed to ``Axes.plot`` for the median.

        Returns
        -------
        self : object
            The display, with its artists.
        """
        ax = ax or _create_axes()
        order = np.argsort(self.median if self.x is None else self.x, kind="stable")
        x = np.arange(len(order)) if self.x is None else self.x[order]
        (self.line_,) = ax.plot(x, self.median[order], **{"label": "Median", **style})
        label = f"{self.level * 100:g}% band"
        self.coverage_: float | None = None
        self.scatter_: PathCollection | None = None
        if self.y is not None:
            self.coverage_ = float(np.mean((self.lower <= self.y) & (self.y <= self.upper)))
            label += f" (covers {self.coverage_:.0%})"
            self.scatter_ = ax.scatter(x, self.y[order], s=6, color="0.25", label="Observed")
        band_style: dict[str, Any] = {
            "color": self.line_.get_color(),
            "alpha": 0.3,
            "linewidth": 0,
            "zorder": 0.5,
        }
        self.band_ = ax.fill_between(
            x, self.lower[order], self.upper[order], label=label, **band_style
        )
        default_label = "Rows, in order of predicted median" if self.x is None else ""
        ax.set_xlabel(self.x_label or default_label, parse_math=False)
        ax.set_ylabel("Target")
        ax.legend(loc="upper left")
        self.ax_, self.figure_ = ax, ax.figure
        return self


def _create_axes(figsize: tuple[float, float] | None = None) -> Axes:
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained", figsize=figsize)[1]


def _get_indices(names: Sequence[str], all_names: list[str]) -> list[int]:
    if unknown := [name for name in names if name not in all_names]:
        raise ValueError(f"names has {unknown}, which are not in encoded_names_: {all_names}.")
    return list(map(all_names.index, names))
