"""Residual diagnostics of a least-squares fit. The display needs the ``plot`` extra."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from sklearn.utils import check_consistent_length, column_or_1d

from mltrainers.array_types import FloatArray, MatrixLike
from mltrainers.inspection.axes import wrap_label
from mltrainers.linear import OLSRegressor
from mltrainers.linear.influence import compute_influence

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

_COOKS_DISTANCE_CONTOURS = {0.5: "--", 1.0: ":"}
_N_TREND_BINS, _MIN_BIN_ROWS = 20, 10
# More points are drawn small, translucent and rasterized, which keeps vector files small.
_MAX_VECTOR_POINTS = 2000
_MAX_ROW_LABEL_LENGTH = 20
_LEGEND_STYLE: dict[str, Any] = {"fontsize": "small", "frameon": False}
_REFERENCE_STYLE: dict[str, Any] = {"color": "0.5", "linewidth": 1, "zorder": 1}


class ResidualDiagnosticsDisplay:
    """Residuals against fitted values, a normal Q-Q plot, and leverage with Cook's distance.

    Parameters
    ----------
    fitted, residuals : array-like of shape (n_samples,)
        The predictions, and the residuals times the square roots of any weights.
    standardized_residuals : array-like of shape (n_samples,)
        Internally studentized residuals; NaN for rows of leverage 1.
    leverage : array-like of shape (n_samples,)
        The diagonal of the hat matrix.
    row_labels : sequence, default=None
        The labels of the rows. By default their positions.
    target_name : str, default=None

    Attributes
    ----------
    cooks_distance : ndarray of shape (n_samples,)
    points_ : list of three matplotlib Line2D
    ax_ : ndarray of three matplotlib Axes
    figure_ : matplotlib Figure
    """

    def __init__(
        self,
        *,
        fitted: ArrayLike,
        residuals: ArrayLike,
        standardized_residuals: ArrayLike,
        leverage: ArrayLike,
        row_labels: ArrayLike | None = None,
        target_name: str | None = None,
    ) -> None:
        arrays = fitted, residuals, standardized_residuals, leverage
        check_consistent_length(*arrays, row_labels)
        self.fitted, self.residuals, self.standardized_residuals, self.leverage = (
            column_or_1d(values, dtype=np.float64) for values in arrays
        )
        self.row_labels = (
            np.arange(len(self.fitted)) if row_labels is None else np.asarray(row_labels)
        )
        self.target_name = target_name
        with np.errstate(divide="ignore", invalid="ignore"):
            odds = self.leverage / (1 - self.leverage)
            self.cooks_distance = self.standardized_residuals**2 * odds / self.leverage.sum()

    @classmethod
    def from_estimator(
        cls,
        estimator: OLSRegressor,
        X: MatrixLike,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        target: int | None = None,
        n_labels: int = 3,
        ax: Sequence[Axes] | None = None,
        **style: Any,
    ) -> Self:
        """Plot the diagnostics of a fitted model on its training data.

        Parameters
        ----------
        estimator : OLSRegressor
            A fitted model.
        X : array-like, DataFrame or sparse matrix of shape (n_samples, n_features)
            The training samples, which the model does not keep.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The training targets.
        sample_weight : array-like of shape (n_samples,), default=None
            The training weights. Rows of weight 0 are left out.
        target : int, default=None
            The target to show, if there are several.
        n_labels, ax, **style
            Passed to :meth:`plot`.

        Returns
        -------
        display : ResidualDiagnosticsDisplay
        """
        if not isinstance(estimator, OLSRegressor):
            raise TypeError(f"estimator must be an OLSRegressor; got {type(estimator).__name__}.")
        influence = compute_influence(estimator, X, y, sample_weight, target)
        index = np.asarray(X.index) if hasattr(X, "iloc") else np.arange(np.shape(y)[0])
        names = list(getattr(y, "columns", ()))
        display = cls(
            fitted=influence.fitted,
            residuals=influence.residuals,
            standardized_residuals=influence.standardized_residuals,
            leverage=influence.leverage,
            row_labels=index[influence.rows],
            target_name=names[target or 0] if names else getattr(y, "name", None),
        )
        return display.plot(ax, n_labels=n_labels, **style)

    def plot(self, ax: Sequence[Axes] | None = None, *, n_labels: int = 3, **style: Any) -> Self:
        """Draw the three panels.

        Parameters
        ----------
        ax : sequence of three matplotlib Axes, default=None
            By default, those of a new figure.
        n_labels : int, default=3
            The number of rows to label, by largest Cook's distance.
        **style
            Passed to ``Axes.plot`` for the points.

        Returns
        -------
        display : ResidualDiagnosticsDisplay
        """
        import matplotlib.pyplot as plt
        from matplotlib.cbook import normalize_kwargs
        from matplotlib.lines import Line2D

        if n_labels < 0:
            raise ValueError(f"n_labels must be at least 0; got {n_labels}.")
        if ax is None:
            ax = plt.subplots(1, 3, figsize=(12.5, 4.2), layout="constrained")[1]
        self.ax_ = np.array(ax, object).ravel()
        if len(self.ax_) != 3:
            raise ValueError(f"ax must hold 3 Axes; got {len(self.ax_)}.")
        defaults: dict[str, Any] = {"marker": "o", "linestyle": "none", "markeredgewidth": 0}
        is_large = len(self.fitted) > _MAX_VECTOR_POINTS
        defaults |= {"markersize": 2.5 if is_large else 4.5, "alpha": 0.4 if is_large else 0.65}
        style = defaults | {"rasterized": is_large} | normalize_kwargs(style, Line2D)
        self.points_ = [
            self._plot_residuals(self.ax_[0], style),
            self._plot_quantiles(self.ax_[1], style),
            self._plot_leverage(self.ax_[2], style),
        ]
        self._label_influential_rows(self.ax_[2], n_labels)
        self.figure_ = self.ax_[0].figure
        return self

    def _plot_residuals(self, ax: Axes, style: dict[str, Any]) -> Line2D:
        ax.axhline(0, **_REFERENCE_STYLE)
        (points,) = ax.plot(self.fitted, self.residuals, **style)
        if (n_bins := min(_N_TREND_BINS, len(self.fitted) // _MIN_BIN_ROWS)) > 2:
            ax.plot(
                *_compute_bin_means(self.fitted, self.residuals, n_bins), "C3", label="Binned mean"
            )
            ax.set_ymargin(0.16)  # Space for the legend.
            ax.legend(loc="upper left", **_LEGEND_STYLE)
        name = self.target_name
        ax.set_xlabel(
            "Fitted value" if name in (None, "") else f"Fitted {wrap_label(name)}", parse_math=False
        )
        ax.set(title="Residuals against fitted values", ylabel="Residual")
        return points

    def _plot_quantiles(self, ax: Axes, style: dict[str, Any]) -> Line2D:
        observed = np.sort(self.standardized_residuals[~np.isnan(self.standardized_residuals)])
        expected = special.ndtri((np.arange(len(observed)) + 0.5) / max(len(observed), 1))
        ax.axline((0, 0), slope=1, **_REFERENCE_STYLE)
        (points,) = ax.plot(expected, observed, **style)
        ax.set(title="Normal Q-Q plot", xlabel="Normal quantile", ylabel="Standardized residual")
        return points

    def _plot_leverage(self, ax: Axes, style: dict[str, Any]) -> Line2D:
        ax.axhline(0, **_REFERENCE_STYLE)
        (points,) = ax.plot(self.leverage, self.standardized_residuals, **style)
        ax.margins(0.1, 0.2)
        limits = {"xlim": (-0.03 * ax.get_xlim()[1], ax.get_xlim()[1]), "ylim": ax.get_ylim()}
        leverage = np.linspace(0, min(limits["xlim"][1], 1.0), 201)[1:]
        for distance, linestyle in _COOKS_DISTANCE_CONTOURS.items():
            bound = np.sqrt(distance * self.leverage.sum() * (1 - leverage) / leverage)
            if bound[-1] < max(map(abs, limits["ylim"])):
                x, y = np.r_[leverage, np.nan, leverage], np.r_[bound, np.nan, -bound]
                ax.plot(x, y, "C3", linestyle=linestyle, label=f"Cook's distance {distance:g}")
        if ax.get_legend_handles_labels()[0]:
            ax.legend(loc="upper right", **_LEGEND_STYLE)
        xlabel, is_defined = "Leverage", ~np.isnan(self.cooks_distance)
        if n_undefined := np.count_nonzero(~is_defined):
            xlabel += f" ({n_undefined:,} of leverage 1 not shown)"
        max_distance = self.cooks_distance[is_defined].max(initial=0)
        title = f"Leverage (largest Cook's distance: {max_distance:.2g})"
        ax.set(title=title, xlabel=xlabel, ylabel="Standardized residual", **limits)
        ax.locator_params(axis="x", nbins=5)
        return points

    def _label_influential_rows(self, ax: Axes, n_labels: int) -> None:
        """Labels point toward the middle, so that long ones stay within the axes."""
        distances = self.cooks_distance
        for row in np.argsort(-distances)[: min(n_labels, np.count_nonzero(~np.isnan(distances)))]:
            label, is_right = str(self.row_labels[row]), self.leverage[row] > ax.get_xlim()[1] / 2
            if len(label) > _MAX_ROW_LABEL_LENGTH:
                half = _MAX_ROW_LABEL_LENGTH // 2
                label = f"{label[: half - 1]}…{label[-half:]}"
            position = self.leverage[row], self.standardized_residuals[row]
            ax.plot(*position, "o", color="0.15", markerfacecolor="none")
            ax.annotate(
                label,
                position,
                (-6 if is_right else 6, 2),
                textcoords="offset points",
                horizontalalignment="right" if is_right else "left",
                fontsize="small",
                parse_math=False,
            )


def _compute_bin_means(x: FloatArray, y: FloatArray, n_bins: int) -> tuple[FloatArray, FloatArray]:
    """Bin by quantiles of x. Equal values share a bin, so the order of the rows has no effect."""
    bins = np.searchsorted(np.quantile(x, np.arange(1, n_bins) / n_bins), x)
    counts = np.bincount(bins)
    is_used = counts > 0
    return np.bincount(bins, x)[is_used] / counts[is_used], np.bincount(bins, y)[is_used] / counts[
        is_used
    ]
