"""The random forest classifier."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn import ensemble
from sklearn.tree import BaseDecisionTree

from mltrainers.array_types import FloatArray, LabelArray, MatrixLike, RandomStateLike
from mltrainers.base import partitionwise_score, rowwise
from mltrainers.forest.base import BaseForest, ClassWeighting
from mltrainers.forest.docstrings import add_forest_docs
from mltrainers.targets import ClassWeight, TargetSummary, compute_class_factors, summarize_targets
from mltrainers.tree.node_table import NodeTable
from mltrainers.user_warnings import warn_caller

MAX_CLASSES = 2**16
# Bounds the probabilities that ``predict`` holds at once.
_MAX_BLOCK_VALUES = 2**23


@add_forest_docs
class RandomForestClassifier(BaseForest, ensemble.RandomForestClassifier):
    """A random forest classifier, with the interface and defaults of scikit-learn's.

    Parameters
    ----------
    %(parameters)s
    criterion : {"gini", "entropy", "log_loss"}, default="gini"
        The impurity that splits reduce.
    min_samples_leaf : int or float, default=1
        The minimum number of samples in a leaf; a float is a fraction.
    max_features : {"sqrt", "log2"}, int, float or None, default="sqrt"
        The number of features that each split considers; a float is a fraction.
    class_weight : dict, list of dicts, "balanced" or "balanced_subsample", default=None
        Factors for the sample weights of each class.

    Attributes
    ----------
    %(attributes)s
    classes_, n_classes_
        The class labels and their number; with several outputs, a list of each.
    oob_decision_function_ : ndarray of shape (n_samples, n_classes)
        With ``oob_score``; NaN for a sample that every tree drew.
    """

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "gini",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = "sqrt",
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = True,
        oob_score: bool | Callable[..., float] = False,
        n_jobs: int | None = None,
        random_state: RandomStateLike = None,
        verbose: int = 0,
        warm_start: bool = False,
        class_weight: ClassWeight | Sequence[ClassWeight] | None = None,
        ccp_alpha: float = 0.0,
        max_samples: float | None = None,
        monotonic_cst: ArrayLike | None = None,
        categorical_features: ArrayLike | str | None = None,
        handle_unknown: str = "warn",
        backend: str | None = None,
    ) -> None:
        self._store_params(locals())

    score = partitionwise_score(ensemble.RandomForestClassifier.score)

    @rowwise
    def predict(self, X: MatrixLike) -> LabelArray:
        """Predict the class with the highest mean probability.

        Parameters
        ----------
        X : array-like, DataFrame, sparse matrix or Dask collection
            Samples, of shape (n_samples, n_features).

        Returns
        -------
        y : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            Class labels.
        """
        predictor, X = self._prepare_prediction(X)
        options, step = (
            (self.backend, self.n_jobs),
            _MAX_BLOCK_VALUES // predictor.table.n_values + 1,
        )
        if X.shape[0] <= step:
            return self._select_classes(predictor.predict_mean(X, *options))
        blocks = (X[start : start + step] for start in range(0, X.shape[0], step))
        return np.concatenate(
            [self._select_classes(predictor.predict_mean(block, *options)) for block in blocks]
        )

    def _select_classes(self, probabilities: FloatArray) -> LabelArray:
        if self.n_outputs_ == 1:
            return self.classes_.take(probabilities.argmax(axis=1))
        indices = probabilities.reshape(len(probabilities), self.n_outputs_, -1).argmax(axis=2)
        return np.column_stack(list(map(np.take, self.classes_, indices.T, strict=True)))

    @rowwise
    def predict_proba(self, X: MatrixLike) -> FloatArray | list[FloatArray]:
        """Predict the mean of the trees' class probabilities.

        Parameters
        ----------
        X : array-like, DataFrame, sparse matrix or Dask collection
            Samples, of shape (n_samples, n_features).

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            In the order of ``classes_``. With several outputs, a list of such arrays.
        """
        probabilities = self._predict_mean(X)
        if self.n_outputs_ == 1:
            return probabilities
        by_output = probabilities.reshape(len(probabilities), self.n_outputs_, -1)
        return [by_output[:, i, :count].copy() for i, count in enumerate(self.n_classes_)]

    predict_log_proba = rowwise(ensemble.RandomForestClassifier.predict_log_proba)

    @property
    def _output_widths(self) -> tuple[int, ...]:
        n_classes = self.n_classes_
        return tuple(n_classes) if isinstance(n_classes, (list, np.ndarray)) else (n_classes,)

    def _list_classes(self) -> list[LabelArray]:
        return [self.classes_] if self.n_outputs_ == 1 else self.classes_

    def _check_table(self, table: NodeTable) -> None:
        super()._check_table(table)
        if self.n_outputs_ == 1:
            is_valid = getattr(self.classes_, "shape", None) == (table.n_values,)
        else:
            shapes = [getattr(classes, "shape", None) for classes in self.classes_]
            expected = [(n_classes,) for n_classes in self._output_widths]
            is_valid = len(shapes) == self.n_outputs_ and shapes == expected
        if not is_valid:
            raise ValueError(f"classes_ must be arrays that match n_classes_={self.n_classes_}.")

    def _fit_targets(self, summaries: Sequence[TargetSummary], resume: bool) -> ClassWeighting:
        classes = [summary.values for summary in summaries]
        counts = list(map(len, classes))
        if max(counts) > MAX_CLASSES:
            raise ValueError(
                f"A forest takes at most {MAX_CLASSES:,} classes; got {max(counts):,}."
            )
        if resume and not all(map(np.array_equal, classes, self._list_classes(), strict=True)):
            raise ValueError(f"warm_start requires the classes of the first fit: {self.classes_}.")
        if self.oob_score and len(counts) > 1 and max(counts) > 2:
            raise ValueError(
                "The type of target cannot be used to compute OOB estimates: "
                "with several outputs, each must have two classes."
            )
        # As in scikit-learn, their types depend on the number of outputs.
        self.classes_: Any = classes[0] if self.n_outputs_ == 1 else classes
        self.n_classes_: Any = counts[0] if self.n_outputs_ == 1 else counts
        if isinstance(self.class_weight, str) and self.warm_start:
            warn_caller(
                f"class_weight={self.class_weight!r} is recomputed from the data of each "
                "warm_start fit. If the data differs between fits, pass the weights as a dict."
            )
        if self.class_weight == "balanced_subsample" and self.bootstrap:
            return ClassWeighting(balanced_subsample=True)
        return ClassWeighting(compute_class_factors(self.class_weight, summaries))

    def _set_oob_results(
        self, means: FloatArray, targets: FloatArray, is_oob: NDArray[np.bool_]
    ) -> None:
        if self.n_outputs_ > 1:
            means = means.reshape(len(means), self.n_outputs_, -1).transpose(0, 2, 1)
        self.oob_decision_function_ = means
        indices = np.where(is_oob[:, None], means.argmax(axis=1).reshape(targets.shape), np.nan)
        self.oob_score_ = self._score_oob_indices(targets, indices)
        if absent := self._find_absent_classes(targets[is_oob]):
            warn_caller(
                f"oob_score_ is NaN: no sample of the classes {absent} is out of bag for any "
                "tree. class_weight and sample_weight make rare samples more likely to be drawn; "
                'use class_weight="balanced_subsample" or a smaller max_samples.'
            )

    def _make_oob_scorer(self, y: LabelArray) -> Callable[[FloatArray], float]:
        targets, summaries = summarize_targets(y, None, is_classification=True)
        classes = (summary.values for summary in summaries)
        if not all(map(np.array_equal, classes, self._list_classes(), strict=True)):
            raise ValueError(f"y must have the classes of the fit: {self.classes_}.")
        return partial(self._score_oob_indices, targets)

    def _score_oob_indices(self, y_true: FloatArray, y_pred: FloatArray) -> float:
        if (is_missing := np.isnan(y_pred[:, 0])).any():
            y_true, y_pred = y_true[~is_missing], y_pred[~is_missing]
            if self._find_absent_classes(y_true):
                return np.nan
        if callable(self.oob_score):
            indices = y_pred.astype(np.intp)
            return self.oob_score(y_true, indices[:, 0] if self.n_outputs_ == 1 else indices)
        return np.count_nonzero((y_true == y_pred).all(axis=1)) / len(y_true)

    def _find_absent_classes(self, targets: FloatArray) -> list[object]:
        outputs = zip(self._list_classes(), targets.T.astype(np.intp), strict=True)
        return [
            label
            for classes, y in outputs
            for label in classes[np.bincount(y, minlength=len(classes)) == 0].tolist()
        ]

    def _make_tree_template(self) -> BaseDecisionTree:
        tree = super()._make_tree_template()
        counts = np.array(self._output_widths, np.intp)
        classes = [np.arange(count, dtype=np.float64) for count in counts]
        tree.classes_ = classes[0] if self.n_outputs_ == 1 else classes
        tree.n_classes_ = counts[0] if self.n_outputs_ == 1 else counts
        return tree
