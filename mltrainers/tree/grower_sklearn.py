"""The sklearn backend: grow scikit-learn's trees and convert them to a node table."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn import config_context
from sklearn.tree import BaseDecisionTree, DecisionTreeClassifier, DecisionTreeRegressor

from mltrainers.parallel import raise_if_cancelled
from mltrainers.sklearn_private import fit_tree
from mltrainers.tree.bootstrap import get_seeded_generator
from mltrainers.tree.node_table import DERIVED_CRITERIA, STORED, NodeTable, concatenate_tables
from mltrainers.tree.scaling import scale_features, unscale_thresholds
from mltrainers.tree.sklearn_tree import convert_sklearn_tree
from mltrainers.tree.training_data import TrainingData

_WORK_PER_BATCH = 1e5


class SklearnGrower:
    """Grows the trees that scikit-learn's forest grows from the same seeds."""

    def __init__(self, data: TrainingData, n_threads: int) -> None:
        self.data = data
        X = data.X if sparse.issparse(data.X) else data.X.astype(np.float32, copy=False)
        self.missing_mask = np.isnan(X.min(axis=0)) if data.has_missing else None
        self.X, self.feature_scales = scale_features(X)
        params = data.params
        is_derived = params.criterion in DERIVED_CRITERIA and params.monotonic_cst is None
        self.criterion = params.criterion if is_derived else STORED

    @staticmethod
    def get_batch_size(data: TrainingData, n_trees: int) -> int:
        return data.count_trees_for_work(_WORK_PER_BATCH)

    def grow(self, seeds: NDArray[np.int64], n_threads: int) -> NodeTable:
        with config_context(assume_finite=True):  # Otherwise each tree checks y and the weights.
            table = concatenate_tables(map(self._grow_tree, seeds.tolist()))
        scales = self.feature_scales
        return table if scales is None else unscale_thresholds(table, scales)

    def stop(self) -> None:
        """Do nothing: scikit-learn's tree builder cannot be interrupted."""

    def _grow_tree(self, seed: int) -> NodeTable:
        raise_if_cancelled()
        data = self.data
        weights = data.compute_tree_weights(seed)  # First, since it reseeds the same generator.
        tree = _get_tree_class(data)(**vars(data.params), random_state=get_seeded_generator(seed))
        fit_tree(tree, self.X, data.targets, weights, self.missing_mask)
        return convert_sklearn_tree(tree.tree_, self.criterion, seed)


def _get_tree_class(data: TrainingData) -> type[BaseDecisionTree]:
    return DecisionTreeClassifier if data.n_classes else DecisionTreeRegressor


def check_monotonic_constraints(data: TrainingData) -> None:
    """Raise scikit-learn's error for an invalid ``monotonic_cst``, by a fit on at most 3 rows."""
    if data.params.monotonic_cst is not None:
        labels = np.arange(min(max(data.n_classes, default=1), 3))
        tree = _get_tree_class(data)(monotonic_cst=data.params.monotonic_cst)
        tree.fit(np.zeros((len(labels), data.X.shape[1])), np.tile(labels, (data.n_outputs, 1)).T)
