"""The base class of the forests: the steps of a fit."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.base import ClassifierMixin
from sklearn.utils import check_consistent_length

from mltrainers.array_types import FloatArray, MatrixLike
from mltrainers.base import atomic_fit
from mltrainers.dispatch import DispatchResult
from mltrainers.distributed import is_joblib_on_dask
from mltrainers.encoding.target_statistics import count_nominal_categories
from mltrainers.encoding.target_statistics_fit import TargetStatisticsFitter
from mltrainers.forest.fitted import FEATURE_DTYPES, UNKNOWN_SAMPLER, to_row_major
from mltrainers.forest.out_of_bag import OutOfBagForest
from mltrainers.forest.shap import ForestShapMixin
from mltrainers.forest.targets import validate_forest_targets
from mltrainers.parallel import resolve_n_threads
from mltrainers.targets import TargetSummary, apply_class_factors, summarize_targets
from mltrainers.tree.bootstrap import BootstrapSampler, check_row_count, draw_seeds, make_sampler
from mltrainers.tree.grower_sklearn import check_monotonic_constraints
from mltrainers.tree.node_table import NodeTable
from mltrainers.tree.params import resolve_tree_params
from mltrainers.tree.predictor import ForestPredictor
from mltrainers.tree.sklearn_tree import concatenate_mixed_tables
from mltrainers.tree.training import train_forest
from mltrainers.tree.training_data import TrainingData, check_feature_values, to_float32_sparse
from mltrainers.user_warnings import warn_caller
from mltrainers.validation import (
    check_total_weight,
    is_dask,
    validate_features,
    validate_sample_weight,
)

type TrainFunction = Callable[[NDArray[np.int64], str | None, bool], DispatchResult[NodeTable]]


class ClassWeighting(NamedTuple):
    """The resolved ``class_weight``."""

    #: For each output, a factor for each class; empty for no weighting.
    factors: Sequence[FloatArray] = ()
    balanced_subsample: bool = False


class BaseForest(OutOfBagForest, ForestShapMixin):
    """Base class of the forests. It precedes scikit-learn's forest class among their bases."""

    def _store_params(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's ``locals()``. scikit-learn's would add a tree to the state."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    @abstractmethod
    def _fit_targets(self, summaries: Sequence[TargetSummary], resume: bool) -> ClassWeighting:
        """Validate the outputs, and set the attributes that describe them."""

    @atomic_fit
    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Grow the forest. If the fit fails or is interrupted, the previous model is kept.

        Parameters
        ----------
        X : array-like, DataFrame, sparse matrix or Dask collection
            Samples, of shape (n_samples, n_features). Values are rounded to float32. In dense
            input, NaN is a missing value.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Class labels or regression targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Relative probabilities of being drawn; without ``bootstrap``, weights in each tree.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        if self.oob_score and not self.bootstrap:
            raise ValueError("Out of bag estimation only available if bootstrap=True")
        previous = self._get_predictor().table if self.warm_start and self._has_trees() else None
        if previous is None:
            self._clear_fitted_state()
        self._clear_caches()
        for name in ("oob_score_", "oob_prediction_", "oob_decision_function_"):
            self.__dict__.pop(name, None)  # After a warm start they would describe fewer trees.
        if is_dask(X):
            self._fit_on_dask(X, y, sample_weight, previous)
        else:
            data = self._make_training_data(X, y, sample_weight, resume=previous is not None)
            self._grow(partial(self._train, data), data.sampler, previous)
            self._finish_fit(data)
        is_nominal = [column.get("is_nominal", False) for column in self._encoding or ()]
        is_requested = self.categorical_features is not None and any(is_nominal)
        self.is_categorical_ = np.array(is_nominal) if is_requested else None
        return self

    def _fit_on_dask(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        previous: NodeTable | None,
    ) -> None:
        from mltrainers.distributed.forest import fit_target_statistics, plan_sharded_training

        if self.oob_score:
            raise ValueError(
                "oob_score cannot be used with Dask input: it would gather a prediction for every "
                "row. Call score() on held-out rows instead."
            )
        validate_y = partial(
            validate_forest_targets, type(self).__name__, isinstance(self, ClassifierMixin)
        )
        resume = previous is not None
        dataset, schema = self._read_dask_dataset(X, y, sample_weight, validate_y, reset=not resume)
        weighting = self._fit_outputs(dataset.summary.targets, resume)
        fitter = self._make_statistics_fitter(dataset.summary.targets, resume)
        cross_fitting = None if fitter is None else fit_target_statistics(dataset, schema, fitter)
        if cross_fitting:
            self._target_statistics = cross_fitting.statistics
        data = plan_sharded_training(
            dataset, schema, cross_fitting, self._get_tree_params(), *weighting
        )
        self.n_shares_ = data.n_shards
        self._grow(data.train, UNKNOWN_SAMPLER, previous)

    def _make_training_data(
        self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None, resume: bool
    ) -> TrainingData:
        if not is_dask(y):  # Before anything is copied; Dask may not know the length.
            check_row_count(max(getattr(y, "shape", ()), default=0))
        is_classification = isinstance(self, ClassifierMixin)
        y = validate_forest_targets(type(self).__name__, is_classification, y)
        X = validate_features(
            self, X, reset=not resume, dtype=FEATURE_DTYPES, accept_sparse=("csc", "csr")
        )
        check_consistent_length(X, y)
        weights = validate_sample_weight(sample_weight, len(y))
        targets, summaries = summarize_targets(y, weights, is_classification=is_classification)
        factors, balanced_subsample = self._fit_outputs(summaries, resume)
        if (fitter := self._make_statistics_fitter(summaries, resume)) is not None:
            self._target_statistics = fitter.fit(fitter.compute_sums(X, targets, weights, 0))
            X = self._apply_target_statistics(X, 0)
        params = resolve_tree_params(self._get_tree_params(), *X.shape)
        if (weights := apply_class_factors(weights, factors, targets)) is not None:
            check_total_weight(weights.sum())
        sampler = make_sampler(len(y), weights, self.bootstrap, self.max_samples)
        X = to_float32_sparse(X, sparse.csc_array) if sparse.issparse(X) else X
        n_classes = self._output_widths if is_classification else ()
        has_missing = check_feature_values(X)
        data = TrainingData(X, has_missing, targets, n_classes, sampler, balanced_subsample, params)
        check_monotonic_constraints(data)
        return data

    def _fit_outputs(self, summaries: Sequence[TargetSummary], resume: bool) -> ClassWeighting:
        if resume and len(summaries) != self.n_outputs_:
            raise ValueError(
                f"warm_start requires {self.n_outputs_} outputs; got {len(summaries)}."
            )
        self.n_outputs_ = len(summaries)
        return self._fit_targets(summaries, resume)

    def _make_statistics_fitter(
        self, summaries: Sequence[TargetSummary], resume: bool
    ) -> TargetStatisticsFitter | None:
        """Return ``None`` if no column needs target statistics."""
        is_classification = isinstance(self, ClassifierMixin)
        n_classes = self._output_widths if is_classification else ()
        total_weight = float(summaries[0].weights.sum())
        if resume:
            if (previous := self._target_statistics) is None:
                return None
            return TargetStatisticsFitter.resume(previous, n_classes, total_weight)
        n_categories = count_nominal_categories(self._encoding)
        if self.monotonic_cst is not None:  # A constraint refers to the categories' sorted order.
            for index in np.flatnonzero(self.monotonic_cst).tolist():
                n_categories.pop(index, None)
        if not n_categories:
            return None
        ranges = None if is_classification else np.array([summary.values for summary in summaries])
        return TargetStatisticsFitter.create(
            self.n_features_in_, n_categories, n_classes, ranges, total_weight
        )

    def _train(
        self, data: TrainingData, seeds: NDArray[np.int64], backend: str | None, verbose: bool
    ) -> DispatchResult[NodeTable]:
        if self.n_jobs != 1 and is_joblib_on_dask():
            from mltrainers.distributed.tree_tasks import train_on_joblib_cluster

            return train_on_joblib_cluster(data, seeds, backend, verbose)
        return train_forest(data, seeds, backend, resolve_n_threads(self.n_jobs), verbose)

    def _grow(
        self, train: TrainFunction, sampler: BootstrapSampler, previous: NodeTable | None
    ) -> None:
        n_previous = previous.n_trees if previous else 0
        if self.n_estimators < n_previous:
            raise ValueError(
                f"n_estimators={self.n_estimators} must be larger or equal to "
                f"len(estimators_)={n_previous} when warm_start==True"
            )
        tables = []
        if previous:
            self._check_table(previous)
            tables.append(previous)
            if not sampler.draws_like(self._sampler):
                self._stale_seeds = previous.seeds
        if self.n_estimators == n_previous:
            warn_caller(
                "Warm-start fitting without increasing n_estimators does not fit new trees."
            )
        else:
            seeds = draw_seeds(self.random_state, self.n_estimators)[n_previous:]
            result = train(seeds, self.backend, bool(self.verbose))
            self._record_backend(result)
            tables.append(result.value)
        self._sampler, self._table = sampler, concatenate_mixed_tables(tables, self.n_outputs_)
        self._predictor = ForestPredictor(self._table)

    def _finish_fit(self, data: TrainingData) -> None:
        """Compute the results that need both the trees and the training rows."""
        if self.oob_score:
            self._fit_oob_results(to_row_major(data.X), data.targets)
