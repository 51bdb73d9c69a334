"""A forest's results on the training rows that each tree did not draw."""

from abc import abstractmethod
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils import check_consistent_length

from mltrainers.array_types import FloatArray, LabelArray, Matrix, MatrixLike
from mltrainers.base import on_snapshot
from mltrainers.forest.fitted import FittedForest
from mltrainers.forest.targets import validate_forest_targets
from mltrainers.parallel import parallel_map, resolve_n_threads
from mltrainers.tree.node_table import NodeTable
from mltrainers.tree.predictor import ForestPredictor
from mltrainers.tree.staged import iter_staged_oob_predictions
from mltrainers.user_warnings import warn_caller

_N_CHECKED_TREES = 3


class OutOfBagForest(FittedForest):
    """Adds ``oob_score_``, the out-of-bag curve, and the masks behind them."""

    @abstractmethod
    def _set_oob_results(
        self, means: FloatArray, targets: FloatArray, is_oob: NDArray[np.bool_]
    ) -> None:
        """Set ``oob_score_`` and the predictions. ``means`` is NaN outside ``is_oob``."""

    @abstractmethod
    def _make_oob_scorer(self, y: LabelArray) -> Callable[[FloatArray], float]:
        """Return the metric for predictions of shape (rows, outputs), which skips rows of NaN."""

    def _fit_oob_results(self, X: Matrix, targets: FloatArray) -> None:
        means, oob_counts = self._predictor.predict_out_of_bag(
            X, self._compute_oob_mask, self.backend, self.n_jobs
        )
        is_oob = oob_counts > 0
        if not is_oob.all():
            means[~is_oob] = np.nan
            warn_caller(
                f"Some inputs do not have OOB scores: {np.count_nonzero(~is_oob):,} of "
                f"{len(is_oob):,} samples are not out of bag for any tree. Their predictions are "
                "NaN and oob_score_ excludes them. Increase n_estimators or reduce max_samples."
            )
        self._set_oob_results(means, targets, is_oob)

    @on_snapshot
    def compute_oob_curve(self, X: MatrixLike, y: ArrayLike) -> FloatArray:
        """Compute the out-of-bag score after each tree, to choose ``n_estimators`` from one fit.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix of shape (n_samples, n_features)
            The training samples, in their order.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The training targets.

        Returns
        -------
        scores : ndarray of shape (n_estimators,)
            Item i is the ``oob_score_`` of the first i + 1 trees: accuracy, R², or the metric that
            ``oob_score`` names. It is NaN while no sample of some class has been out of bag.
        """
        is_classification = isinstance(self, ClassifierMixin)
        predictor, X = self._prepare_prediction(X, is_training_data=True)
        y = validate_forest_targets(type(self).__name__, is_classification, y)
        check_consistent_length(X, y)
        if y.shape[1] != self.n_outputs_:
            raise ValueError(f"y has {y.shape[1]} outputs; expected {self.n_outputs_}.")
        self._check_training_rows(X)
        stages = iter_staged_oob_predictions(
            predictor.table,
            X,
            self._compute_oob_mask,
            self.n_outputs_,
            is_classification,
            self.backend,
            self.n_jobs,
        )
        return np.fromiter(map(self._make_oob_scorer(y), stages), np.float64)

    def _compute_oob_mask(self, trees: range) -> NDArray[np.bool_]:
        """Return (trees, rows): whether a tree is known not to have drawn a row."""
        seeds = self._get_predictor().table.seeds[trees.start : trees.stop]
        oob_mask = np.ones((len(trees), self._sampler.n_rows), bool)
        oob_mask[np.isin(seeds, self._stale_seeds)] = False

        def clear_drawn_rows(index: int) -> None:
            oob_mask[index, self._sampler.draw_indices(seeds[index])] = False

        parallel_map(clear_drawn_rows, range(len(trees)), resolve_n_threads(self.n_jobs))
        return oob_mask

    def _check_training_rows(self, X: Matrix) -> None:
        """Recognize the training rows: those that a tree drew give its leaves their counts."""
        table, sampler = self._get_predictor().table, self._sampler
        replayable = np.flatnonzero(~np.isin(table.seeds, self._stale_seeds))
        if not sampler.n_draws or not len(replayable):
            raise ValueError(
                "Out-of-bag results need a forest fitted in memory with bootstrap=True."
            )

        def has_same_counts(tree: NodeTable) -> bool:
            leaves = ForestPredictor(tree).predict_leaves(X, self.backend, self.n_jobs)[0]
            drawn = leaves[sampler.draw_counts(tree.seeds[0]) > 0]
            counts = np.bincount(drawn, minlength=len(tree.leaf_samples))
            return np.array_equal(counts, tree.leaf_samples)

        trees = (table.slice_trees(index, index + 1) for index in replayable[-_N_CHECKED_TREES:])
        if X.shape[0] == sampler.n_rows and all(map(has_same_counts, trees)):
            return
        raise ValueError(
            f"Out-of-bag results need the {sampler.n_rows:,} training rows, in the order in which "
            "they were passed to fit."
        )
