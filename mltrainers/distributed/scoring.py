"""Accuracy and R², from sums over the partitions."""

from collections.abc import Callable
from functools import partial

import numpy as np
from sklearn.metrics import accuracy_score, r2_score

from mltrainers.array_types import LabelArray, MatrixLike
from mltrainers.dispatch import SKLEARN
from mltrainers.distributed.backend_settings import BackendSettings
from mltrainers.distributed.graph import compute_reduction
from mltrainers.distributed.partitions import Partition, align_partitions
from mltrainers.solvers.moments import Moments, compute_block_moments, merge_moments
from mltrainers.solvers.row_source import RowBlock
from mltrainers.validation import check_total_weight, validate_targets


def score_partitions(
    predict: Callable[[MatrixLike], LabelArray],
    backend: str | None,
    X: MatrixLike,
    y: MatrixLike,
    sample_weight: MatrixLike,
    *,
    is_classification: bool,
) -> float:
    """Return the accuracy or R² of ``predict``."""
    task = partial(_score_partition, predict, BackendSettings.resolve(backend), is_classification)
    tasks = align_partitions(X, y, sample_weight).add_step(task).to_delayed("score")
    moments = compute_reduction(tasks, merge_moments)
    check_total_weight(moments.weight)
    if is_classification:
        return float(moments.mean[0])
    error_std, target_std = np.split(moments.std, 2)
    rmse = np.hypot(error_std, moments.mean[: len(error_std)])
    # Two samples with the same variance and error leave a constant y to scikit-learn's rules.
    y_true = np.array([target_std, -target_std])
    return r2_score(y_true, y_true + rmse)


def _score_partition(
    predict: Callable[[MatrixLike], LabelArray],
    settings: BackendSettings,
    is_classification: bool,
    partition: Partition,
) -> Moments:
    """Return the moments of the errors and of y; for a classifier, those of the accuracy."""
    X, y, weights = partition
    with settings.apply():
        y_pred = predict(X)
    if is_classification:
        total = len(y_pred) if weights is None else weights.sum()
        accuracy = accuracy_score(y, y_pred, sample_weight=weights) if total else 0.0
        block = RowBlock(np.array([[accuracy]]), np.empty((1, 0)), np.array([total], float))
    else:
        y_pred = y_pred.reshape(len(y_pred), -1)
        y = validate_targets(y, dtype=np.float64).reshape(len(y), -1)
        if y.shape != y_pred.shape:
            raise ValueError(f"y has {y.shape[1]} outputs; the model has {y_pred.shape[1]}.")
        block = RowBlock(y - y_pred, y, weights)
    return compute_block_moments(block, SKLEARN, diagonal=True)
