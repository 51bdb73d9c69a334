"""The random forest regressor."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn import ensemble
from sklearn.metrics import r2_score

from mltrainers.array_types import FloatArray, LabelArray, MatrixLike, RandomStateLike
from mltrainers.base import partitionwise_score, rowwise
from mltrainers.forest.base import BaseForest, ClassWeighting
from mltrainers.forest.docstrings import add_forest_docs
from mltrainers.targets import TargetSummary
from mltrainers.user_warnings import warn_caller


@add_forest_docs
class RandomForestRegressor(BaseForest, ensemble.RandomForestRegressor):
    """A random forest regressor, with the interface and defaults of scikit-learn's.

    Parameters
    ----------
    %(parameters)s
    criterion : {"squared_error", "poisson", "absolute_error"}, default="squared_error"
        The impurity that splits reduce.
    min_samples_leaf : int or float, default=1
        The minimum number of samples in a leaf; a float is a fraction.
    max_features : {"sqrt", "log2"}, int, float or None, default=1.0
        The number of features that each split considers; a float is a fraction.

    Attributes
    ----------
    %(attributes)s
    oob_prediction_ : ndarray of shape (n_samples,) or (n_samples, n_outputs)
        With ``oob_score``; NaN for a sample that every tree drew.
    """

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "squared_error",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = 1.0,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = True,
        oob_score: bool | Callable[..., float] = False,
        n_jobs: int | None = None,
        random_state: RandomStateLike = None,
        verbose: int = 0,
        warm_start: bool = False,
        ccp_alpha: float = 0.0,
        max_samples: float | None = None,
        monotonic_cst: ArrayLike | None = None,
        categorical_features: ArrayLike | str | None = None,
        handle_unknown: str = "warn",
        backend: str | None = None,
    ) -> None:
        if isinstance(criterion, str) and criterion == "friedman_mse":
            criterion = "squared_error"
            warn_caller(
                'Value `"friedman_mse"` for `criterion` is deprecated in scikit-learn. '
                'Use `"squared_error"`, which grows the same trees.',
                FutureWarning,
            )
        self._store_params(locals())

    score = partitionwise_score(ensemble.RandomForestRegressor.score)

    @rowwise
    def predict(self, X: MatrixLike) -> FloatArray:
        """Predict the mean of the trees' predictions.

        Parameters
        ----------
        X : array-like, DataFrame, sparse matrix or Dask collection
            Samples, of shape (n_samples, n_features).

        Returns
        -------
        y : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            Predicted values.
        """
        means = self._predict_mean(X)
        return means[:, 0] if self.n_outputs_ == 1 else means

    def _fit_targets(self, summaries: Sequence[TargetSummary], resume: bool) -> ClassWeighting:
        if self.criterion == "poisson":
            extremes = np.concatenate([summary.values for summary in summaries])
            if extremes.min() < 0:
                raise ValueError(
                    "Some value(s) of y are negative which is not allowed for Poisson regression."
                )
            if extremes.max() == 0:
                raise ValueError(
                    "Sum of y is not strictly positive which is necessary for Poisson regression."
                )
        return ClassWeighting()

    def _set_oob_results(
        self, means: FloatArray, targets: FloatArray, is_oob: NDArray[np.bool_]
    ) -> None:
        self.oob_prediction_ = means[:, 0] if self.n_outputs_ == 1 else means
        self.oob_score_ = self._make_oob_scorer(targets)(means)

    def _make_oob_scorer(self, y: LabelArray) -> Callable[[FloatArray], float]:
        with np.errstate(over="ignore"):
            total_squares = len(y) * y.var(axis=0)

        def score(y_pred: FloatArray) -> float:
            y_true, denominators = y, total_squares
            if (is_missing := np.isnan(y_pred[:, 0])).all():
                return np.nan
            if is_missing.any():
                y_true, y_pred = (
                    y.compress(~is_missing, axis=0),
                    y_pred.compress(~is_missing, axis=0),
                )
                denominators = len(y_true) * y_true.var(axis=0)
            # ``r2_score`` has the rules for a constant y, but takes longer than a tree's traversal.
            if callable(self.oob_score) or not denominators.all():
                metric = self.oob_score if callable(self.oob_score) else r2_score
                return metric(y_true, y_pred[:, 0] if self.n_outputs_ == 1 else y_pred)
            errors = y_true - y_pred
            return float(np.mean(1 - np.einsum("ij,ij->j", errors, errors) / denominators))

        return score
