"""Permutation importance."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import batched
from numbers import Integral, Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import is_pandas_dataframe
from numpy.typing import ArrayLike, NDArray
from sklearn import inspection
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import check_scoring, get_scorer
from sklearn.utils import Bunch, check_consistent_length, check_random_state, check_scalar
from sklearn.utils.random import sample_without_replacement

from mltrainers.array_types import FloatArray, MatrixLike, RandomStateLike
from mltrainers.base import on_snapshot
from mltrainers.forest.base import BaseForest
from mltrainers.forest.classifier import RandomForestClassifier
from mltrainers.inspection.columns import find_model_columns, get_labels, is_own_forest, to_table
from mltrainers.tree.variants import MAX_GROUPS, MAX_VARIANTS, Variants, predict_variants
from mltrainers.validation import validate_sample_weight

type Scorer = Callable[..., Any]
type Scoring = str | Scorer | Sequence[str] | Mapping[str, str | Scorer] | None
type Score = float | dict[str, float]

# Bounds the predictions that are held at once.
_MAX_BATCH_VALUES = 2**24
# The class of the scorers that use an estimator only through its predictions.
_PREDICTION_SCORER = type(get_scorer("r2"))


def permutation_importance(
    estimator: BaseEstimator,
    X: MatrixLike,
    y: ArrayLike,
    *,
    scoring: Scoring = None,
    n_repeats: int = 5,
    n_jobs: int | None = None,
    random_state: RandomStateLike = None,
    sample_weight: ArrayLike | None = None,
    max_samples: float = 1.0,
    out_of_bag: bool = False,
) -> Bunch | dict[str, Bunch]:
    """Measure how much the score drops when each column is shuffled.

    For a given ``random_state`` the result is that of
    :func:`sklearn.inspection.permutation_importance`. A forest encodes X once, and follows a
    shuffled value only from the split at which it changes a row's path.

    Parameters
    ----------
    estimator : estimator
        A fitted model or Pipeline.
    X : array-like or DataFrame of shape (n_samples, n_features)
        Held-out samples or, with ``out_of_bag``, the training samples in their order.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        The targets.
    scoring : str, callable, list or dict, default=None
        As in scikit-learn. The default is the estimator's ``score``.
    n_repeats : int, default=5
        The number of permutations of each column.
    n_jobs : int, default=None
        For a forest, the number of threads, by default the forest's own. For other estimators,
        the number of joblib workers.
    random_state : int, RandomState instance or None, default=None
        Seeds the permutations.
    sample_weight : array-like of shape (n_samples,), default=None
        Weights for the score.
    max_samples : int or float, default=1.0
        The number or fraction of the samples that are shuffled and scored.
    out_of_bag : bool, default=False
        Predict each training sample from the trees that did not draw it. This needs a forest.

    Returns
    -------
    result : Bunch, or a dict of them for several scorers
        ``importances`` of shape (n_features, n_repeats), ``importances_mean``,
        ``importances_std`` and ``feature_names``, in the order of the columns of X.
    """
    X = to_table(X)
    options: dict[str, Any] = {"scoring": scoring, "n_repeats": n_repeats, "n_jobs": n_jobs}
    options |= {
        "random_state": random_state,
        "sample_weight": sample_weight,
        "max_samples": max_samples,
    }
    if is_own_forest(estimator) and _uses_only_predictions(scoring):
        result = _compute_forest_importance(estimator, X, y, out_of_bag=out_of_bag, **options)
    elif out_of_bag:
        raise ValueError(
            "out_of_bag=True needs one of this package's forests, and scoring given by name or by "
            f"make_scorer; got {type(estimator).__name__} and scoring={scoring!r}."
        )
    else:
        is_supported = isinstance(X, np.ndarray) or is_pandas_dataframe(X)
        table = X if is_supported else nw.from_native(X).to_pandas()
        result = inspection.permutation_importance(estimator, table, y, **options)
    for bunch in [result] if isinstance(result, Bunch) else result.values():
        bunch.feature_names = np.array(list(map(str, get_labels(X))), object)
    return result


def _uses_only_predictions(scoring: Scoring) -> bool:
    scorers = scoring.values() if isinstance(scoring, Mapping) else [scoring]
    return all(not callable(scorer) or isinstance(scorer, _PREDICTION_SCORER) for scorer in scorers)


@on_snapshot
def _compute_forest_importance(
    forest: BaseForest,
    X: MatrixLike,
    y: ArrayLike,
    *,
    scoring: Scoring,
    n_repeats: int,
    n_jobs: int | None,
    random_state: RandomStateLike,
    sample_weight: ArrayLike | None,
    max_samples: float,
    out_of_bag: bool,
) -> Bunch | dict[str, Bunch]:
    check_scalar(n_repeats, "n_repeats", Integral, min_val=1)
    check_consistent_length(X, y)
    features = forest._prepare_prediction(X, is_training_data=out_of_bag)[1]
    with np.errstate(over="ignore"):
        features = np.ascontiguousarray(features, np.float32)
    weights = validate_sample_weight(sample_weight, len(features))
    rows = _Rows(forest, features, np.asarray(y), weights, scoring, n_jobs or forest.n_jobs)
    if out_of_bag:
        rows = rows.restrict_to_oob()
    baseline = unpermuted = rows.score_unpermuted()
    # scikit-learn's random stream, in which every column gets the same permutations.
    rng = np.random.RandomState(check_random_state(random_state).randint(2**31, dtype=np.int64))
    if (n_samples := _count_samples(max_samples, len(rows.X))) < len(rows.X):
        rows = rows.take(sample_without_replacement(len(rows.X), n_samples, random_state=rng))
        unpermuted = rows.score_unpermuted()
    by_column: list[list[Score]] = [[] for _ in range(forest.n_features_in_)]
    for column, score in rows.iter_permuted_scores(_iter_permutations(rng, n_samples, n_repeats)):
        by_column[column].append(score)
    columns = find_model_columns(forest, X)
    scores = [[unpermuted] * n_repeats if index is None else by_column[index] for index in columns]
    if not isinstance(baseline, dict):
        return _summarize(baseline - np.array(scores))
    return {
        name: _summarize(value - np.array([[score[name] for score in own] for own in scores]))  # type: ignore[index]
        for name, value in baseline.items()
    }


def _count_samples(max_samples: float, n_rows: int) -> int:
    is_count = isinstance(max_samples, Integral)
    limit = n_rows if is_count else 1.0
    check_scalar(
        max_samples, "max_samples", Real, min_val=0, max_val=limit, include_boundaries="right"
    )
    return int(max_samples if is_count else max_samples * n_rows)


def _iter_permutations(
    rng: np.random.RandomState, n_rows: int, count: int
) -> Iterator[NDArray[np.intp]]:
    """As in scikit-learn, each repeat shuffles the column that the previous one left."""
    shuffled, permutation = np.arange(n_rows), np.arange(n_rows)
    for _ in range(count):
        rng.shuffle(shuffled)
        permutation = permutation[shuffled]
        yield permutation


def _summarize(importances: FloatArray) -> Bunch:
    mean, std = importances.mean(axis=1), importances.std(axis=1)
    return Bunch(importances_mean=mean, importances_std=std, importances=importances)


class _Rows:
    """Encoded rows with their targets, and the scores of a forest on them."""

    def __init__(
        self,
        forest: BaseForest,
        X: NDArray[np.float32],
        y: NDArray[Any],
        weights: FloatArray | None,
        scoring: Scoring,
        n_jobs: int | None,
        tree_mask: NDArray[np.bool_] | None = None,
    ) -> None:
        self.forest, self.X, self.y, self.weights = forest, X, y, weights
        self.scoring, self.n_jobs, self.tree_mask = scoring, n_jobs, tree_mask
        self._predictor, self._scorer = forest._get_predictor(), check_scoring(forest, scoring)
        # Scorers call this copy with the trees' mean values in place of X.
        self._proxy = forest._copy_without_encoding()
        self._proxy.__dict__["_predict_mean"] = lambda means: means
        if isinstance(forest, RandomForestClassifier):
            self._proxy.__dict__["predict"] = forest._select_classes

    def take(self, indices: NDArray[np.intp]) -> _Rows:
        weights = None if self.weights is None else self.weights[indices]
        mask = None if self.tree_mask is None else self.tree_mask[:, indices]
        return _Rows(
            self.forest, self.X[indices], self.y[indices], weights, self.scoring, self.n_jobs, mask
        )

    def restrict_to_oob(self) -> _Rows:
        self.forest._check_training_rows(self.X)
        self.tree_mask = self.forest._compute_oob_mask(range(self._predictor.table.n_trees))
        return self.take(np.flatnonzero(self.tree_mask.any(axis=0)))

    def score_unpermuted(self) -> Score:
        mask, options = self.tree_mask, (self.forest.backend, self.n_jobs)
        if mask is None:
            return self._call_scorer(self._predictor.predict_mean(self.X, *options))
        return self._call_scorer(
            self._predictor.predict_out_of_bag(self.X, mask.__getitem__, *options)[0]
        )

    def iter_permuted_scores(
        self, permutations: Iterator[NDArray[np.intp]]
    ) -> Iterator[tuple[int, Score]]:
        """Yield an input column's index and its score, for each permutation in order."""
        input_indices = self.forest._get_input_indices()
        n_predictions = max(
            _MAX_BATCH_VALUES // (len(self.X) * (self._predictor.table.n_values + 1)), 1
        )
        for batch in batched(permutations, min(n_predictions, MAX_VARIANTS), strict=False):
            n_groups, sources = (
                min(max(n_predictions // len(batch), 1), MAX_GROUPS),
                np.array(batch).T,
            )
            for first in range(0, self.forest.n_features_in_, n_groups):
                features = np.flatnonzero(
                    (first <= input_indices) & (input_indices < first + n_groups)
                )
                values = self.X[:, features][sources].transpose(0, 2, 1)
                variants = Variants(features, input_indices[features] - first, values)
                means = predict_variants(
                    self._predictor,
                    self.X,
                    variants,
                    self.tree_mask,
                    self.forest.backend,
                    self.n_jobs,
                )
                for column, column_means in enumerate(means, first):
                    yield from ((column, self._score(own)) for own in column_means)

    def _score(self, means: FloatArray) -> Score:
        # ``accuracy_score`` sorts the labels in each call, which takes longer than the prediction.
        if self.scoring in (None, "accuracy") and isinstance(self.forest, ClassifierMixin):
            is_correct = self._proxy.predict(means).reshape(self.y.shape) == self.y
            return np.average(is_correct.reshape(len(means), -1).all(axis=1), weights=self.weights)
        return self._call_scorer(means)

    def _call_scorer(self, means: FloatArray) -> Score:
        options = {} if self.weights is None else {"sample_weight": self.weights}
        return self._scorer(self._proxy, means, self.y, **options)
