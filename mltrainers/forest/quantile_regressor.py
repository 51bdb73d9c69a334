"""The quantile regression forest."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mltrainers.array_types import FloatArray, Matrix, MatrixLike, RandomStateLike
from mltrainers.base import on_snapshot, rowwise
from mltrainers.forest.docstrings import add_forest_docs
from mltrainers.forest.fitted import to_row_major
from mltrainers.forest.regressor import RandomForestRegressor
from mltrainers.persistence import State, require
from mltrainers.tree.leaf_distributions import NO_LEAF
from mltrainers.tree.quantile_calibration import QuantileModel, fit_quantile_models
from mltrainers.tree.quantile_search import find_quantiles
from mltrainers.tree.training_data import TrainingData
from mltrainers.user_warnings import warn_caller

# Bounds the (rows, trees) array of leaf indices.
_MAX_LEAVES_PER_BLOCK = 2**21


@add_forest_docs
class RandomForestQuantileRegressor(RandomForestRegressor):
    """A random forest regressor that also predicts quantiles of the target.

    Each leaf stores the targets of the rows that its tree drew, so **the model contains the
    training targets**. A sample's distribution is the mean of its leaves' distributions.
    ``predict(X)`` and exported models return the mean, as :class:`RandomForestRegressor` does.

    Parameters
    ----------
    %(parameters)s
    criterion : {"squared_error", "poisson", "absolute_error"}, default="squared_error"
        The impurity that splits reduce.
    min_samples_leaf : int or float, default=5
        The minimum number of samples in a leaf; a float is a fraction.
    max_features : {"sqrt", "log2"}, int, float or None, default=1.0
        The number of features that each split considers; a float is a fraction.
    calibrate : bool, default=True
        Whether to adjust the quantiles so that a fraction q of the out-of-bag targets lies below
        the quantile q. It has no effect without ``bootstrap``.

    Attributes
    ----------
    %(attributes)s
    oob_prediction_ : ndarray of shape (n_samples,) or (n_samples, n_outputs)
        With ``oob_score``; NaN for a sample that every tree drew.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **RandomForestRegressor._parameter_constraints,
        "calibrate": ["boolean"],
    }

    # One for each output, for the trees of ``_table``. ``None`` if those were assigned by the user.
    _quantile_models: list[QuantileModel] | None = None

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "squared_error",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 5,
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
        calibrate: bool = True,
        handle_unknown: str = "warn",
        backend: str | None = None,
    ) -> None:
        self._store_params(locals())

    @rowwise
    def predict(self, X: MatrixLike, quantiles: ArrayLike | None = None) -> FloatArray:
        """Predict the mean or, if ``quantiles`` is given, quantiles, which never cross.

        Parameters
        ----------
        X : array-like, DataFrame, sparse matrix or Dask collection
            Samples, of shape (n_samples, n_features).
        quantiles : float or array-like of floats, default=None
            Values from 0 to 1.

        Returns
        -------
        y : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            An array of quantiles adds a last axis, in its order.
        """
        if quantiles is None:
            return super().predict(X)
        models, X = self._prepare_quantiles(X)
        return self._predict_quantiles(models, X, _validate_quantiles(quantiles))

    @on_snapshot
    def predict_out_of_bag(self, X: MatrixLike, quantiles: ArrayLike) -> FloatArray:
        """Predict quantiles of each training sample from the trees that did not draw it.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix of shape (n_samples, n_features)
            The training samples, in their order.
        quantiles : float or array-like of floats
            Values from 0 to 1.

        Returns
        -------
        y : ndarray
            Shaped as by :meth:`predict`; NaN for a sample that every tree drew.
        """
        models, X = self._prepare_quantiles(X, is_training_data=True)
        quantiles = _validate_quantiles(quantiles)
        self._check_training_rows(X)
        oob_mask = self._compute_oob_mask(range(self._table.n_trees))
        predictions = self._predict_quantiles(models, X, quantiles, oob_mask)
        if np.isnan(predictions).any():
            warn_caller(
                "Some samples are not out of bag for any tree, so their quantiles are NaN. "
                "Increase n_estimators."
            )
        return predictions

    def _get_quantile_models(self) -> list[QuantileModel] | None:
        is_unedited = self._get_predictor() is vars(self).get("_predictor")
        return self._quantile_models if is_unedited else None

    def _prepare_quantiles(
        self, X: MatrixLike, *, is_training_data: bool = False
    ) -> tuple[list[QuantileModel], Matrix]:
        if (models := self._get_quantile_models()) is None:
            raise ValueError(
                "estimators_ was changed, and the leaves of the new trees store no targets. "
                "Fit again to predict quantiles."
            )
        return models, self._prepare_prediction(X, is_training_data=is_training_data)[1]

    def _predict_quantiles(
        self,
        models: list[QuantileModel],
        X: Matrix,
        quantiles: FloatArray,
        oob_mask: NDArray[np.bool_] | None = None,
    ) -> FloatArray:
        n_rows, leaf_offsets = X.shape[0], self._table.offsets["leaf"][:-1]
        predictions = np.empty((n_rows, len(models), quantiles.size))
        block_size = max(_MAX_LEAVES_PER_BLOCK // len(leaf_offsets), 1)
        for start in range(0, n_rows, block_size):
            rows = slice(start, start + block_size)
            local_leaves = self._predictor.predict_leaves(X[rows], self.backend, self.n_jobs)
            leaves = np.add(local_leaves.T, leaf_offsets, order="C")
            if oob_mask is not None:
                leaves[~oob_mask[:, rows].T] = NO_LEAF
            for output, model in enumerate(models):
                calibrated = model.calibrate(quantiles.ravel())
                predictions[rows, output] = find_quantiles(
                    model.distributions, leaves, calibrated, self.backend, self.n_jobs
                )
        output_axis = [len(models)] if len(models) > 1 else []
        return predictions.reshape(n_rows, *output_axis, *quantiles.shape)

    def _fit_on_dask(self, *arguments: object) -> None:
        raise ValueError(
            "A quantile forest stores its training targets, so a fit on Dask input would gather "
            "them. Fit it on a sample in memory; predict accepts Dask input."
        )

    def _finish_fit(self, data: TrainingData) -> None:
        super()._finish_fit(data)
        X, table = to_row_major(data.X), self._table
        self._quantile_models = fit_quantile_models(
            data,
            X,
            table,
            table.seeds,
            self.calibrate,
            self.backend,
            self.n_jobs,
            stale_seeds=self._stale_seeds,
        )

    def _save_records(self) -> State:
        records = super()._save_records()
        if self._has_trees():
            models = self._get_quantile_models()
            records["_quantile_models"] = models and [model.to_state() for model in models]
        return records

    def _load_records(self) -> None:
        super()._load_records()
        if (states := vars(self).get("_quantile_models")) is not None:
            require(len(states) == self.n_outputs_, "the number of quantile models is wrong")
            n_leaves = self._table.offsets["leaf"][-1]
            self._quantile_models = [QuantileModel.from_state(state, n_leaves) for state in states]


def _validate_quantiles(quantiles: ArrayLike) -> FloatArray:
    values = np.asarray(quantiles)
    is_numeric = values.dtype.kind in "iuf" and values.ndim <= 1 and values.size
    if not (is_numeric and ((values >= 0) & (values <= 1)).all()):
        raise ValueError(
            f"quantiles must be a number from 0 to 1, or a list of them; got {quantiles!r}."
        )
    return values.astype(np.float64)
