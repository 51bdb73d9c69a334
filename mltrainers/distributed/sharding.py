"""Shuffle the rows into shards: stratified samples of the data that each fit on a worker."""

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from math import ceil
from typing import NamedTuple

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse

from mltrainers.array_types import FloatArray, Matrix
from mltrainers.distributed.graph import ClusterResources, PartitionPipeline, map_delayed

ROWS_PER_SHARD_SETTING = "mltrainers.rows-per-share"

# The memory of Python and the libraries. Of the rest, a part is left for trees and transfers.
_IDLE_WORKER_BYTES, _USABLE_MEMORY_FRACTION = 500e6, 0.55
# Each thread holds two copies of the binned columns, and targets, weights and row indices.
_BYTES_PER_BINNED_VALUE, _BYTES_PER_ROW = 2, 150
_BYTES_PER_VALUE = 4


class Shard(NamedTuple):
    """Encoded rows."""

    X: Matrix  # float32, dense or CSR.
    targets: FloatArray
    weights: FloatArray | None

    def take(self, indices: NDArray[np.intp]) -> Shard:
        weights = None if self.weights is None else self.weights[indices]
        return Shard(self.X[indices], self.targets[indices], weights)


def concatenate_shards(shards: Sequence[Shard | None]) -> Shard:
    X, targets, weights = zip(*filter(None, shards), strict=True)
    return Shard(
        sparse.vstack(X, "csr") if sparse.issparse(X[0]) else np.concatenate(X),
        np.concatenate(targets),
        None if weights[0] is None else np.concatenate(weights),
    )


def count_shards(n_rows: int, n_columns: int, n_values: int, resources: ClusterResources) -> int:
    """Return 1 if all rows fit on a worker; otherwise each thread needs memory for one shard."""
    if (max_rows := dask.config.get(ROWS_PER_SHARD_SETTING, None)) is not None:
        if not (isinstance(max_rows, int) and max_rows > 0):
            raise ValueError(
                f"{ROWS_PER_SHARD_SETTING} must be a positive integer; got {max_rows!r}."
            )
        return ceil(n_rows / max_rows)
    _, memory, n_threads = resources
    budget = _USABLE_MEMORY_FRACTION * max(memory - _IDLE_WORKER_BYTES, memory / 5)
    # A sparse value has an index of the same size.
    data_bytes = _BYTES_PER_VALUE * min(2 * n_values, n_rows * n_columns)
    workspace_bytes = n_rows * (_BYTES_PER_BINNED_VALUE * n_columns + _BYTES_PER_ROW)
    if 2 * data_bytes + n_threads * workspace_bytes <= budget:
        return 1
    # A shard is held serialized, in pieces and concatenated, while the next is being transferred.
    return min(ceil(n_threads * (5 * data_bytes + workspace_bytes) / budget), n_rows)


def gather_into_shard(partitions: PartitionPipeline) -> PartitionPipeline:
    """Return one shard with all rows, in their order."""
    return PartitionPipeline(([partitions.to_delayed("read")],), (concatenate_shards,))


def shuffle_into_shards(
    partitions: PartitionPipeline, n_shards: int, n_used: int, seed: int, stratify: bool
) -> PartitionPipeline:
    """Return the first ``n_used`` shards. Their rows and the row order depend only on ``seed``."""
    split = partial(_split_partition, n_shards, n_used, seed, stratify, partitions.function)
    pieces = map_delayed("split", split, range(len(partitions.sources[0])), *partitions.sources)
    # Dask's shuffle spills to disk, so it handles more data than fits in memory.
    frame = dd.from_delayed(pieces, meta=_make_piece_frame([], 0), verify_meta=False)
    frame = frame.set_index("shard", divisions=list(range(n_used + 1)))
    return PartitionPipeline((frame.to_delayed(),), (_deserialize_shard,))


def _split_partition(
    n_shards: int,
    n_used: int,
    seed: int,
    stratify: bool,
    read: Callable[..., Shard | None],
    partition_index: int,
    *sources: object,
) -> pd.DataFrame:
    """Assign samples to shards round-robin, stratified by class and ``sample_weight``."""
    if (rows := read(*sources)) is None:
        return _make_piece_frame([], partition_index)
    rng = np.random.default_rng([seed, partition_index])
    order = rng.permutation(len(rows.targets))
    classes = rows.targets[:, 0] if stratify else None
    if keys := [key[order] for key in (rows.weights, classes) if key is not None]:
        order = order[np.lexsort(keys)]
    offsets = rng.permutation(n_shards)[:n_used]
    pieces = (rows.take(np.sort(order[offset::n_shards])) for offset in offsets)
    serialized = [pickle.dumps(piece, pickle.HIGHEST_PROTOCOL) for piece in pieces]
    return _make_piece_frame(serialized, partition_index)


def _make_piece_frame(pieces: list[bytes], partition_index: int) -> pd.DataFrame:
    """One record for each shard. Serialized rows keep their layout, sparse too, in the shuffle."""
    data = pd.arrays.ArrowExtensionArray(pa.array(pieces, pa.large_binary()))
    return pd.DataFrame(
        {"shard": np.arange(len(pieces)), "partition": partition_index, "data": data}
    )


def _deserialize_shard(pieces: pd.DataFrame) -> Shard:
    data = pa.array(pieces["data"])
    order = np.argsort(pieces["partition"].to_numpy())
    return concatenate_shards([pickle.loads(data[index].as_buffer()) for index in order])
