"""Displays of feature importances and of the out-of-bag curve. They need the ``plot`` extra."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import check_consistent_length, check_scalar

from mltrainers.array_types import MatrixLike
from mltrainers.forest.base import BaseForest
from mltrainers.inspection.axes import label_rows, make_axes
from mltrainers.inspection.permutation import permutation_importance

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class ImportanceDisplay:
    """Feature importances as bars, largest first, with the standard deviation over repeats.

    Parameters
    ----------
    importances : array-like of shape (n_features,) or (n_features, n_repeats)
        For example ``feature_importances_``, or those of a permutation importance.
    feature_names : sequence of str
        The label of each feature.
    label : str, default="Importance"
        The label of the horizontal axis.

    Attributes
    ----------
    bars_ : matplotlib BarContainer
    ax_, figure_ : matplotlib Axes and Figure
    """

    def __init__(
        self, *, importances: ArrayLike, feature_names: Sequence[str], label: str = "Importance"
    ) -> None:
        check_consistent_length(importances, feature_names)
        self.importances = np.asarray(importances, float).reshape(len(feature_names), -1)
        self.feature_names, self.label = list(feature_names), label

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        X: MatrixLike,
        y: ArrayLike,
        *,
        max_display: int = 20,
        ax: Axes | None = None,
        **options: Any,
    ) -> Self:
        """Compute and plot permutation importances.

        Parameters
        ----------
        estimator : estimator
            A fitted model or Pipeline.
        X : array-like or DataFrame of shape (n_samples, n_features)
            Held-out samples or, with ``out_of_bag=True``, the training samples.
        y : array-like of shape (n_samples,)
            The targets.
        max_display : int, default=20
            The number of features to show.
        ax : matplotlib Axes, default=None
            By default, those of a new figure.
        **options
            Passed to :func:`mltrainers.permutation_importance`, with a single scorer.

        Returns
        -------
        display : ImportanceDisplay
        """
        scoring = options.get("scoring") or ("accuracy" if is_classifier(estimator) else "R²")
        if not (isinstance(scoring, str) or callable(scoring)):
            raise ValueError(f"scoring must be a single scorer; got {scoring!r}.")
        result: Any = permutation_importance(estimator, X, y, **options)
        score = scoring if isinstance(scoring, str) else "score"
        label = (
            f"Decrease in {'out-of-bag ' if options.get('out_of_bag') else ''}{score} when shuffled"
        )
        display = cls(
            importances=result.importances, feature_names=result.feature_names, label=label
        )
        return display.plot(ax, max_display=max_display)

    def plot(self, ax: Axes | None = None, *, max_display: int = 20, **style: Any) -> Self:
        """Draw the bars.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            By default, those of a new figure.
        max_display : int, default=20
            The number of features to show.
        **style
            Passed to ``Axes.barh``.

        Returns
        -------
        display : ImportanceDisplay
        """
        check_scalar(max_display, "max_display", int, min_val=1)
        order = np.argsort(-self.importances.mean(axis=1), stable=True)[:max_display]
        shown, ax = self.importances[order], ax or make_axes(len(order))
        errors = shown.std(axis=1) if shown.shape[1] > 1 else None
        self.bars_ = ax.barh(
            np.arange(len(order)), shown.mean(axis=1), **{"xerr": errors, "height": 0.7, **style}
        )
        ax.axvline(0, color="0.6", linewidth=1)
        label_rows(ax, [self.feature_names[index] for index in order])
        ax.set_xlabel(self.label, parse_math=False)
        self.ax_, self.figure_ = ax, ax.figure
        return self


class OOBCurveDisplay:
    """The out-of-bag score against the number of trees.

    Parameters
    ----------
    scores : array-like of shape (n_estimators,)
        The result of ``compute_oob_curve``.
    score_name : str, default="score"
        For the label of the vertical axis.

    Attributes
    ----------
    line_ : matplotlib Line2D
    ax_, figure_ : matplotlib Axes and Figure
    """

    def __init__(self, *, scores: ArrayLike, score_name: str = "score") -> None:
        self.scores, self.score_name = np.asarray(scores, float), score_name

    @classmethod
    def from_estimator(
        cls,
        forest: BaseForest,
        X: MatrixLike,
        y: ArrayLike,
        *,
        ax: Axes | None = None,
        **style: Any,
    ) -> Self:
        """Compute and plot the curve.

        Parameters
        ----------
        forest : a fitted forest
            Fitted with ``bootstrap=True``.
        X : array-like, DataFrame or sparse matrix of shape (n_samples, n_features)
            The training samples, in their order.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The training targets.
        ax : matplotlib Axes, default=None
            By default, those of a new figure.
        **style
            Passed to :meth:`plot`.

        Returns
        -------
        display : OOBCurveDisplay
        """
        name = "accuracy" if is_classifier(forest) else "R²"
        if callable(forest.oob_score):
            name = getattr(forest.oob_score, "__name__", "score")
        return cls(scores=forest.compute_oob_curve(X, y), score_name=name).plot(ax, **style)

    def plot(self, ax: Axes | None = None, **style: Any) -> Self:
        """Draw the curve.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            By default, those of a new figure.
        **style
            Passed to ``Axes.plot``.

        Returns
        -------
        display : OOBCurveDisplay
        """
        ax = ax or make_axes()
        (self.line_,) = ax.plot(np.arange(1, len(self.scores) + 1), self.scores, **style)
        ax.set_xlabel("Number of trees")
        ax.set_ylabel(f"Out-of-bag {self.score_name}", parse_math=False)
        ax.locator_params(axis="x", integer=True)
        ax.grid(color="0.92")
        self.ax_, self.figure_ = ax, ax.figure
        return self
