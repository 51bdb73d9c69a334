"""The fitted state of a forest, the methods that read it, and its saved form."""

from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn import ensemble
from sklearn.base import ClassifierMixin
from sklearn.pipeline import Pipeline
from sklearn.tree import BaseDecisionTree, DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.validation import check_is_fitted

from mltrainers.array_types import FloatArray, Matrix, MatrixLike
from mltrainers.base import BaseTrainer, is_fitted_attribute, on_snapshot, rowwise
from mltrainers.encoding.target_statistics import TargetStatistics
from mltrainers.encoding.target_statistics_export import find_misread_columns, to_column_transformer
from mltrainers.encoding.to_sklearn import prepend_encoder
from mltrainers.forest.sklearn_estimators import TreeList, to_sklearn_forest
from mltrainers.parallel import parallel_map, resolve_n_threads
from mltrainers.persistence import TARGET_STATISTICS_KEYS, State, load_fields, require, save_fields
from mltrainers.sklearn_private import mark_features_numeric
from mltrainers.tree.bootstrap import BootstrapSampler
from mltrainers.tree.integrity import load_table
from mltrainers.tree.node_table import NodeTable
from mltrainers.tree.params import TreeParams, resolve_max_features
from mltrainers.tree.predictor import ForestPredictor
from mltrainers.tree.training_data import check_feature_values, to_float32_sparse
from mltrainers.validation import (
    validate_features,
)

type SklearnForest = ensemble.RandomForestClassifier | ensemble.RandomForestRegressor

FEATURE_DTYPES = (np.float32, np.float64)
_MIN_ROWS_FOR_PARALLEL_PATHS = 1000
# Of a forest that was fitted on Dask input, or assembled from trees.
UNKNOWN_SAMPLER = BootstrapSampler(0, 0, None)


def to_row_major(X: Matrix) -> Matrix:
    """Return X as the predictor takes it: dense, or float32 CSR."""
    return X if isinstance(X, np.ndarray) else to_float32_sparse(X, sparse.csr_array)


class FittedForest(BaseTrainer):
    """The model is a node table, with each tree's seed, and the sampler that drew the rows.

    The trees' features are the encoder's output, after the target statistics if there are any.
    """

    estimator_params = (*TreeParams.__annotations__, "random_state")
    _caches: ClassVar[tuple[str, ...]] = ("_predictor", "_tree_list", "_misread_columns")
    _uses_indicators = False

    n_outputs_: int
    _table: NodeTable
    _predictor: ForestPredictor
    _tree_list: TreeList | None = None
    _sampler = UNKNOWN_SAMPLER
    # The seeds of trees that an earlier warm start grew with another sampler.
    _stale_seeds: NDArray[np.int64] = np.empty(0, np.int64)
    _target_statistics: TargetStatistics | None = None

    @property
    def _output_widths(self) -> tuple[int, ...]:
        """The number of values that a leaf has for each output."""
        return (1,) * self.n_outputs_

    @property
    def _n_tree_features(self) -> int:
        statistics = self._target_statistics
        return self.n_features_in_ if statistics is None else len(statistics.input_indices)

    @property
    @on_snapshot
    def encoded_names_(self) -> NDArray[np.object_]:
        """The names of the trees' features, such as ``shop[target mean]``."""
        names, statistics = super().encoded_names_, self._target_statistics
        if statistics is None:
            return names
        return np.array(statistics.get_output_names(names.tolist()), np.object_)

    def _apply_target_statistics(self, X: Matrix, first_row: int | None = None) -> Matrix:
        statistics = self._target_statistics
        return X if statistics is None else statistics.transform(X, first_row)

    @on_snapshot
    def encode(self, X: MatrixLike) -> Matrix:
        return self._apply_target_statistics(super().encode(X))

    def _get_tree_params(self) -> State:
        """Return the parameters, with those that refer to columns extended to all features."""
        params = vars(self).copy()
        if n_appended := self._n_tree_features - self.n_features_in_:
            if isinstance(self.max_features, Integral) and self.max_features >= self.n_features_in_:
                params["max_features"] = None
            if self.monotonic_cst is not None:
                params["monotonic_cst"] = np.pad(self.monotonic_cst, (0, n_appended))
        return params

    def _copy_without_encoding(self) -> Self:
        """Return a shallow copy that takes the trees' features as its input."""
        model = object.__new__(type(self))
        model.__dict__.update(vars(self), _encoding=None, _target_statistics=None)
        model.__dict__.pop("feature_names_in_", None)
        model.n_features_in_, model.categorical_features = self._n_tree_features, None
        return model

    def _infer_output_meta(self, method: str, args: Sequence[object], kwargs: State) -> object:
        return BaseTrainer._infer_output_meta(self._copy_without_encoding(), method, args, kwargs)

    def _has_trees(self) -> bool:
        return "_predictor" in vars(self) or self._tree_list is not None

    def _get_predictor(self) -> ForestPredictor:
        """Return the predictor of the current trees, including edits of ``estimators_``."""
        if (tree_list := self._tree_list) is not None:
            return tree_list.get_predictor(self._n_tree_features, self._output_widths)
        if "_predictor" not in vars(self):
            check_is_fitted(self, "_predictor")
        return self._predictor

    def _check_table(self, table: NodeTable) -> None:
        """Compare the attributes that a user can assign with the trees."""
        shape = self._n_tree_features, self.n_outputs_ * max(self._output_widths)
        if shape != (table.n_features, table.n_values):
            raise ValueError(
                f"The trees have {table.n_features} features and {table.n_values} values for each "
                f"leaf, but the fitted attributes describe {shape[0]} and {shape[1]}."
            )

    def _prepare_prediction(
        self, X: MatrixLike, *, is_training_data: bool = False
    ) -> tuple[ForestPredictor, Matrix]:
        """Return the predictor and its input. Training rows get their cross-fitted means."""
        predictor = self._get_predictor()
        self._check_table(predictor.table)
        X = validate_features(self, X, reset=False, dtype=FEATURE_DTYPES)
        return predictor, to_row_major(
            self._apply_target_statistics(X, 0 if is_training_data else None)
        )

    def _predict_mean(self, X: MatrixLike) -> FloatArray:
        predictor, X = self._prepare_prediction(X)
        return predictor.predict_mean(X, self.backend, self.n_jobs)

    @rowwise
    def apply(self, X: MatrixLike) -> NDArray[np.intp]:
        """Return the leaf that each sample reaches in each tree.

        Parameters
        ----------
        X : array-like, DataFrame, sparse matrix or Dask collection
            Samples, of shape (n_samples, n_features).

        Returns
        -------
        node_ids : ndarray of shape (n_samples, n_estimators)
            Node indices in the trees of ``estimators_``.
        """
        predictor, X = self._prepare_prediction(X)
        leaves, table = predictor.predict_leaves(X, self.backend, self.n_jobs), predictor.table
        node_ids = np.empty(leaves.shape, np.intp)
        for tree, offset in enumerate(table.offsets["leaf"][:-1]):
            node_ids[tree] = table.leaf_ids[offset:].take(leaves[tree])
        return node_ids.T

    @on_snapshot
    def decision_path(self, X: MatrixLike) -> tuple[sparse.csr_matrix, NDArray[np.int64]]:
        """Return the nodes that each sample passes through.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix of shape (n_samples, n_features)
            Samples.

        Returns
        -------
        indicator : sparse matrix of shape (n_samples, n_nodes)
            Nonzero where a sample passes through a node.
        n_nodes_ptr : ndarray of shape (n_estimators + 1,)
            The first column of each tree, then the number of columns.
        """
        predictor, X = self._prepare_prediction(X)
        predictor.check_n_features(X)
        check_feature_values(X)
        X = X.astype(np.float32, copy=False)
        is_large = X.shape[0] > _MIN_ROWS_FOR_PARALLEL_PATHS
        n_threads = resolve_n_threads(self.n_jobs) if is_large else 1
        paths = parallel_map(
            lambda tree: tree.tree_.decision_path(X), self._get_tree_list().trees, n_threads
        )
        return sparse.hstack(paths, "csr"), np.cumsum([0, *(path.shape[1] for path in paths)])

    @on_snapshot
    def to_sklearn(self) -> SklearnForest | Pipeline:
        """Convert the model to scikit-learn objects that share no memory with it.

        Returns
        -------
        model : scikit-learn forest or Pipeline
            It has the same predictions. It is a Pipeline if columns are encoded.
        """
        predictor = self._get_predictor()
        is_replayable = ~np.isin(predictor.table.seeds, self._stale_seeds) & bool(
            self._sampler.n_rows
        )
        trees = self._make_tree_list(predictor, for_float64=False).trees
        forest = to_sklearn_forest(self, trees, self._sampler, is_replayable)
        model = prepend_encoder(forest, self._encoding, self.handle_unknown)
        if self._target_statistics is not None:
            model.steps.insert(
                -1, ("target_statistics", to_column_transformer(self._target_statistics))
            )
            forest.n_features_in_ = self._n_tree_features
        return model

    @on_snapshot
    def _compute_partial_dependence_recursion(
        self, grid: MatrixLike, target_features: Sequence[int]
    ) -> FloatArray:
        features, grid = self._encode_feature_grid(grid, target_features)
        self._get_tree_list()  # The copy shares the cached trees.
        model = self._copy_without_encoding()
        return super(FittedForest, model)._compute_partial_dependence_recursion(
            grid, features.tolist()
        )

    def _encode_feature_grid(
        self, grid: MatrixLike, columns: Sequence[int]
    ) -> tuple[NDArray[np.intp], Matrix]:
        """Return the trees' features that derive from input ``columns``, and their values."""
        X = np.full((len(grid), self.n_features_in_), np.nan)
        X[:, columns] = self._encode_grid(grid, columns)
        features = np.flatnonzero(np.isin(self._get_input_indices(), columns))
        return features, self._apply_target_statistics(X)[:, features]

    def _get_input_indices(self) -> NDArray[np.int64]:
        """Return the input column of each of the trees' features."""
        statistics = self._target_statistics
        return np.arange(self.n_features_in_) if statistics is None else statistics.input_indices

    @property
    def estimator(self) -> BaseDecisionTree:
        """An unfitted tree of the class that ``estimators_`` holds."""
        return (
            DecisionTreeClassifier()
            if isinstance(self, ClassifierMixin)
            else DecisionTreeRegressor()
        )

    @property
    def estimator_(self) -> BaseDecisionTree:
        """An unfitted tree of the class that ``estimators_`` holds."""
        check_is_fitted(self)
        return self.estimator

    @property
    @on_snapshot
    def estimators_(self) -> list[BaseDecisionTree]:
        """The trees as scikit-learn estimators. They are built on first access and not saved."""
        # Not an AttributeError, whose message tools replace by their own.
        if self._misread_columns:
            raise ValueError(
                "estimators_ is unavailable: the trees split on an encoding of the columns "
                f"{self._misread_columns}, whose raw values a tool that reads the trees would "
                "silently cast to float. Use forest.to_sklearn()[-1] for the trees, with "
                "forest.encode(X) as their input."
            )
        return self._get_tree_list().trees

    @estimators_.setter
    def estimators_(self, trees: list[BaseDecisionTree]) -> None:
        self._tree_list = TreeList(trees)

    @cached_property
    def _misread_columns(self) -> list[str]:
        return find_misread_columns(self._encoding, self._target_statistics)

    def _get_tree_list(self) -> TreeList:
        if self._tree_list is not None:
            return self._tree_list
        # Threads that build the list at the same time all get the first one.
        return self.__dict__.setdefault("_tree_list", self._make_tree_list(self._get_predictor()))

    def _make_tree_list(self, predictor: ForestPredictor, for_float64: bool = True) -> TreeList:
        self._check_table(predictor.table)
        template, n_threads = self._make_tree_template(), resolve_n_threads(self.n_jobs)
        return TreeList.from_predictor(
            predictor, template, self._output_widths, n_threads, for_float64
        )

    def _make_tree_template(self) -> BaseDecisionTree:
        """Return a tree with all fitted attributes but ``tree_``."""
        params = self._get_tree_params()
        tree = type(self.estimator)(**{name: params[name] for name in self.estimator_params})
        tree.n_features_in_, tree.n_outputs_ = self._n_tree_features, self.n_outputs_
        tree.max_features_ = resolve_max_features(params["max_features"], self._n_tree_features)
        mark_features_numeric(tree)
        return tree

    @property
    @on_snapshot
    def estimators_samples_(self) -> list[NDArray[np.int32]]:
        """The row indices that each tree drew, with repeats. Each access draws them again."""
        seeds = self._get_predictor().table.seeds
        if not self._sampler.n_rows or np.isin(seeds, self._stale_seeds).any():
            raise AttributeError(
                "estimators_samples_ is unavailable for a forest that was fitted on Dask input, "
                "assembled from trees, or warm-started with other rows, weights or max_samples."
            )
        return [self._sampler.draw_indices(seed) for seed in seeds]

    @property
    @on_snapshot
    def feature_importances_(self) -> FloatArray:
        """Each input column's fraction of the total impurity decrease."""
        importances = self._get_predictor().table.importances
        importances = np.bincount(self._get_input_indices(), importances)
        return importances / (importances.sum() or 1.0)

    @on_snapshot
    def __len__(self) -> int:
        return self._get_predictor().table.n_trees

    def __dir__(self) -> list[str]:
        # scikit-learn's method evaluates every property, which would build all the trees.
        is_fitted = self._has_trees()
        return [name for name in object.__dir__(self) if is_fitted or not is_fitted_attribute(name)]

    def _save_records(self) -> State:
        records = super()._save_records()
        if not self._has_trees():
            return records
        table = self._get_predictor().table
        self._check_table(table)
        if self._target_statistics is not None:
            records["_target_statistics"] = save_fields(
                self._target_statistics, TARGET_STATISTICS_KEYS
            )
        return records | {"_table": table.to_state(), "_sampler": self._sampler.to_state()}

    def _load_records(self) -> None:
        super()._load_records()
        if "_table" not in vars(self):
            return
        if (state := vars(self).get("_target_statistics")) is not None:
            statistics = TargetStatistics(**load_fields(state, TARGET_STATISTICS_KEYS))
            require(
                statistics.is_consistent(self._encoding), "the target statistics are inconsistent"
            )
            self._target_statistics = statistics
        n_saved_values = np.size(vars(self)["_table"]["values"], -1)
        require(0 < self.n_outputs_ <= n_saved_values, f"n_outputs_ is {self.n_outputs_}")
        n_values = self.n_outputs_ * max(self._output_widths)
        self._table = load_table(vars(self)["_table"], self._n_tree_features, n_values)
        self._check_table(self._table)
        self._sampler = BootstrapSampler.from_state(vars(self)["_sampler"])
        self._predictor = ForestPredictor(self._table)
        is_valid = self._stale_seeds.dtype == np.int64 and self._stale_seeds.ndim == 1
        require(is_valid, "the seeds of warm-started trees are not a 1-D int64 array")
