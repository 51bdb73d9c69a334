"""A forest's trees as scikit-learn estimators: ``estimators_`` and ``to_sklearn()``."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import NDArray
from sklearn import ensemble
from sklearn.base import BaseEstimator, is_classifier
from sklearn.tree import BaseDecisionTree

from mltrainers import sklearn_private
from mltrainers.base import is_fitted_attribute
from mltrainers.parallel import parallel_map
from mltrainers.tree.bootstrap import BootstrapSampler, is_numpy_seed
from mltrainers.tree.node_table import STORED, concatenate_tables
from mltrainers.tree.predictor import ForestPredictor
from mltrainers.tree.sklearn_tree import from_sklearn_tree, to_sklearn_trees

_UNCOPIED_ATTRIBUTES = ("backend_", "fallback_reason_")
# scikit-learn derives a tree's out-of-bag rows from its ``random_state``. Where that would give
# wrong rows, this value makes it raise an error that quotes the reason.
_UNREPLAYABLE_SEED = "(scikit-learn cannot reproduce this tree's bootstrap sample)"


class TreeList:
    """The list ``estimators_``, which the user may edit, and the predictor of its contents."""

    def __init__(
        self, trees: list[BaseDecisionTree], predictor: ForestPredictor | None = None
    ) -> None:
        self.trees = trees
        # One attribute, so that no thread pairs the trees of one edit with another's predictor.
        self._converted = None if predictor is None else (list(trees), predictor)

    @classmethod
    def from_predictor(
        cls,
        predictor: ForestPredictor,
        template: BaseDecisionTree,
        output_widths: Sequence[int],
        n_threads: int,
        for_float64: bool,
    ) -> Self:
        """Build a copy of ``template`` for each tree of the predictor's table."""
        batches = list(predictor.table.iter_batches())
        built = parallel_map(
            lambda batch: to_sklearn_trees(batch, output_widths, for_float64=for_float64),
            batches,
            n_threads,
        )
        estimators = []
        for tree, seed in zip(chain(*built), predictor.table.seeds.tolist(), strict=True):
            estimator = object.__new__(type(template))
            vars(estimator).update(vars(template), tree_=tree, random_state=seed % 2**31)
            if not is_numpy_seed(seed):
                estimator._bootstrap_seed = seed
            estimators.append(estimator)
        return cls(estimators, predictor)

    def get_predictor(self, n_features: int, output_widths: tuple[int, ...]) -> ForestPredictor:
        """Return the predictor, which is rebuilt if the list has changed."""
        converted, trees = self._converted, list(self.trees)
        if converted is None or converted[0] != trees:
            if not trees:
                raise ValueError("estimators_ is empty; a forest needs at least one tree.")
            shapes = {(tree.tree_.n_features, tuple(tree.tree_.n_classes)) for tree in trees}
            if shapes != {(n_features, output_widths)}:
                raise ValueError("estimators_ has trees with other features, outputs or classes.")
            tables = (from_sklearn_tree(tree.tree_, STORED, _get_seed(tree)) for tree in trees)
            converted = self._converted = trees, ForestPredictor(concatenate_tables(tables))
        return converted[1]


def _get_seed(tree: BaseDecisionTree) -> int:
    seed = tree.random_state if isinstance(tree.random_state, int) else 0
    return getattr(tree, "_bootstrap_seed", seed)


def to_sklearn_forest(
    forest: BaseEstimator,
    trees: list[BaseDecisionTree],
    sampler: BootstrapSampler,
    is_replayable: NDArray[np.bool_],
) -> BaseEstimator:
    """Return scikit-learn's forest of ``trees``, with copies of the other attributes.

    ``is_replayable`` marks the trees whose rows ``sampler`` can draw again.
    """
    is_classification = is_classifier(forest)
    converted = (
        ensemble.RandomForestClassifier if is_classification else ensemble.RandomForestRegressor
    )()
    converted.set_params(
        **{name: deepcopy(getattr(forest, name)) for name in converted.get_params()}
    )
    for name, value in vars(forest).copy().items():
        if is_fitted_attribute(name) and name not in _UNCOPIED_ATTRIBUTES:
            setattr(converted, name, deepcopy(value))
    # The trees have numeric splits only.
    converted.categorical_features = converted.is_categorical_ = None
    converted.estimator_, converted.estimators_ = forest.estimator_, trees
    # Our ``verbose`` shows a progress bar during the fit; scikit-learn's logs every prediction.
    converted.n_estimators, converted.verbose = len(trees), 0
    is_replayable = is_replayable & [is_numpy_seed(_get_seed(tree)) for tree in trees]
    if is_replayable.all():
        weights = None if sampler.weights is None or not sampler.n_draws else sampler.weights.copy()
        sklearn_private.set_bootstrap(converted, sampler.n_rows, sampler.n_draws, weights)
    for index in np.flatnonzero(~is_replayable):
        trees[index].random_state = _UNREPLAYABLE_SEED
    return converted
