"""Lazy prediction, one partition at a time."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter

import dask.array as da
import numpy as np

from mltrainers.array_types import LabelArray, MatrixLike
from mltrainers.distributed.backend_settings import BackendSettings
from mltrainers.distributed.graph import concatenate_blocks, map_delayed
from mltrainers.distributed.partitions import get_known_lengths, get_row_partitions

#: An array with an item for each row, or one such array for each output.
type Prediction = LabelArray | list[LabelArray]


def predict_partitions(
    predict: Callable[[MatrixLike], Prediction],
    backend: str | None,
    X: MatrixLike,
    meta: Prediction,
    *,
    name: str,
) -> da.Array | list[da.Array]:
    """Map ``predict`` over the partitions of X. ``meta`` is its result for no rows."""
    task = partial(_predict_partition, predict, BackendSettings.resolve(backend), meta)
    results = map_delayed(name, task, get_row_partitions(X))
    lengths = get_known_lengths(X) or [np.nan] * len(results)
    if not isinstance(meta, list):
        return concatenate_blocks(results, lengths, meta)
    return [
        concatenate_blocks(map_delayed("output", itemgetter(output), results), lengths, output_meta)
        for output, output_meta in enumerate(meta)
    ]


def _predict_partition(
    predict: Callable[[MatrixLike], Prediction],
    settings: BackendSettings,
    meta: Prediction,
    X: MatrixLike,
) -> Prediction:
    with settings.apply():
        return predict(X) if X.shape[0] else meta
