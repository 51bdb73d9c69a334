"""Train a forest on Dask collections: each tree is grown on one shard of the rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mltrainers.array_types import FloatArray, LabelArray
from mltrainers.dispatch import DispatchResult
from mltrainers.distributed import sharding, tree_tasks
from mltrainers.distributed.backend_settings import BackendSettings
from mltrainers.distributed.dataset import DaskDataset, DatasetSummary
from mltrainers.distributed.graph import (
    ClusterResources,
    PartitionPipeline,
    compute_in_order,
    compute_reduction,
    get_cluster_resources,
    map_delayed,
)
from mltrainers.distributed.partitions import Partition
from mltrainers.distributed.sharding import Shard
from mltrainers.distributed.tree_tasks import Seeds, TreeBatch
from mltrainers.encoding.target_statistics import TargetStatistics
from mltrainers.encoding.target_statistics_fit import CategorySums, TargetStatisticsFitter
from mltrainers.targets import apply_class_factors, get_class_indices
from mltrainers.tree.bootstrap import MAX_ROWS, BootstrapSampler, count_draws
from mltrainers.tree.grower_sklearn import check_monotonic_constraints
from mltrainers.tree.node_table import NodeTable
from mltrainers.tree.params import resolve_tree_params
from mltrainers.tree.training_data import TrainingData, check_feature_values, to_float32_sparse
from mltrainers.user_warnings import warn_caller
from mltrainers.validation import FeatureSchema, check_total_weight

# The fraction of a thread's memory that the trees of one task may take.
_TREE_MEMORY_FRACTION = 0.1
_BYTES_PER_LEAF = 40


class CrossFitting(NamedTuple):
    statistics: TargetStatistics
    #: The index of each partition's first row.
    row_offsets: list[int]


@dataclass(frozen=True)
class ShardedTrainingData:
    """A forest's training data, which is still in the user's partitions."""

    partitions: PartitionPipeline
    #: The training data of a shard of mean size. Its arrays have shapes, but no memory.
    template: TrainingData
    n_shards: int
    resources: ClusterResources

    def train(self, seeds: Seeds, backend: str | None, verbose: bool) -> DispatchResult[NodeTable]:
        settings = BackendSettings.resolve(backend)
        if len(seeds) < self.n_shards:
            warn_caller(
                f"The data is split into {self.n_shards} shards and each tree is grown on one, so "
                f"{len(seeds)} trees leave rows unused. Increase n_estimators or the worker memory."
            )
        seeds_by_shard = np.array_split(seeds, min(self.n_shards, len(seeds)))
        shards = self._make_shards(len(seeds_by_shard), seeds[0])
        tasks_per_shard = ceil(self._count_tasks(len(seeds)) / len(seeds_by_shard))
        arguments = [
            (shard, batch, len(shard_seeds))
            for shard, shard_seeds in zip(shards.sources[0], seeds_by_shard, strict=True)
            for batch in tree_tasks.split_seeds(
                self.template, shard_seeds, tasks_per_shard, settings
            )
        ]
        grow = partial(_grow_on_shard, settings, shards.function)
        tasks = map_delayed("grow", grow, *zip(*arguments, strict=True))
        return tree_tasks.concatenate_batches(compute_in_order(tasks), len(seeds), verbose)

    def _make_shards(self, n_used: int, seed: int) -> PartitionPipeline:
        # Pickling would materialize the template's arrays.
        template = replace(self.template, X=self.template.X[:0], targets=self.template.targets[:0])
        convert = partial(_to_training_data, template)
        if self.n_shards == 1:
            # The conversion is a task of its own, so that a worker's threads share its result.
            gathered = sharding.gather_into_shard(self.partitions).add_step(convert)
            return PartitionPipeline((gathered.to_delayed("gather"),))
        stratify = bool(template.n_classes)
        shards = sharding.shuffle_into_shards(
            self.partitions, self.n_shards, n_used, seed, stratify
        )
        return shards.add_step(convert)

    def _count_tasks(self, n_trees: int) -> int:
        n_threads, memory, worker_threads = self.resources
        leaf_bytes = _BYTES_PER_LEAF + 8 * self.template.n_outputs
        memory_fraction = n_trees * self.template.max_leaves * leaf_bytes * worker_threads / memory
        min_tasks = tree_tasks.TASKS_PER_THREAD * n_threads
        return max(min_tasks, ceil(memory_fraction / _TREE_MEMORY_FRACTION))


def _grow_on_shard(
    settings: BackendSettings,
    convert: Callable[[object], TrainingData],
    shard: object,
    seeds: Seeds,
    n_trees: int,
) -> TreeBatch:
    return tree_tasks.grow_batch(settings, convert(shard), seeds, n_trees)


def plan_sharded_training(
    dataset: DaskDataset,
    schema: FeatureSchema,
    cross_fitting: CrossFitting | None,
    forest_params: Mapping[str, Any],
    class_factors: Sequence[FloatArray],
    balanced_subsample: bool,
) -> ShardedTrainingData:
    """Derive the shards and the tree parameters from the dataset's summary."""
    summary, resources = dataset.summary, get_cluster_resources()
    n_features = len(cross_fitting.statistics.input_indices) if cross_fitting else schema.n_features
    n_values = summary.n_values + summary.n_rows * (n_features - schema.n_features)
    n_shards = sharding.count_shards(summary.n_rows, n_features, n_values, resources)
    n_shards = max(n_shards, ceil(summary.n_rows / (MAX_ROWS / 2)))
    classes = _get_classes(dataset)
    weights = (
        _get_total_weights(summary, class_factors) if dataset.has_weights or class_factors else None
    )
    bootstrap, max_samples = forest_params["bootstrap"], forest_params["max_samples"]
    n_requested = count_draws(summary.n_rows, weights, bootstrap, max_samples)
    n_rows = ceil(summary.n_rows / n_shards)
    n_draws = n_requested if n_shards == 1 else min(n_requested, n_rows)
    # A tree that draws fewer rows than requested scales its fractional limits by the same ratio.
    fraction = n_draws / n_requested if n_requested else 1 / n_shards
    template = TrainingData(
        np.broadcast_to(np.float32(0), (n_rows, n_features)),
        False,
        np.broadcast_to(0.0, (n_rows, len(summary.targets))),
        tuple(map(len, classes)),
        BootstrapSampler(n_rows, n_draws, None if weights is None else np.empty(0)),
        balanced_subsample,
        resolve_tree_params(forest_params, ceil(fraction * summary.n_rows), n_features),
    )
    check_monotonic_constraints(template)
    partitions = dataset.partitions.add_step(
        partial(_encode_partition, schema, classes, class_factors)
    )
    if cross_fitting:
        transform = partial(_cross_fit_shard, cross_fitting.statistics)
        partitions = _add_indexed_step(partitions, cross_fitting.row_offsets, transform)
    return ShardedTrainingData(partitions, template, n_shards, resources)


def fit_target_statistics(
    dataset: DaskDataset, schema: FeatureSchema, fitter: TargetStatisticsFitter
) -> CrossFitting:
    """Count the rows of each partition, then sum the targets by category."""
    partitions_of_X = dataset.partitions.sources[0]
    row_offsets = [0, *accumulate(compute_in_order(map_delayed("count", len, partitions_of_X)))][
        :-1
    ]
    shards = dataset.partitions.add_step(
        partial(_encode_partition, schema, _get_classes(dataset), ())
    )
    sums = _add_indexed_step(shards, row_offsets, partial(_sum_shard, fitter))
    statistics = fitter.fit(compute_reduction(sums.to_delayed("sum"), CategorySums.merge))
    return CrossFitting(statistics, row_offsets)


def _add_indexed_step(
    shards: PartitionPipeline, row_offsets: Sequence[int], step: Callable[[int, Shard], object]
) -> PartitionPipeline:
    """Add a step that also takes the index of its first row, on which the rows' folds depend."""
    sources = row_offsets, *shards.sources
    return PartitionPipeline(sources, (partial(_run_indexed_step, shards.function, step),))


def _run_indexed_step(
    read: Callable[..., Shard | None],
    step: Callable[[int, Shard], object],
    first_row: int,
    *sources: object,
) -> object:
    shard = read(*sources)
    return None if shard is None else step(first_row, shard)


def _sum_shard(fitter: TargetStatisticsFitter, first_row: int, shard: Shard) -> CategorySums:
    return fitter.compute_sums(*shard, first_row)


def _cross_fit_shard(statistics: TargetStatistics, first_row: int, shard: Shard) -> Shard:
    return shard._replace(X=np.ascontiguousarray(statistics.transform(shard.X, first_row)))


def _get_classes(dataset: DaskDataset) -> list[LabelArray]:
    return (
        [target.values for target in dataset.summary.targets] if dataset.is_classification else []
    )


def _get_total_weights(summary: DatasetSummary, class_factors: Sequence[FloatArray]) -> FloatArray:
    if len(class_factors) > 1:  # The total would depend on the joint distribution of the outputs.
        raise ValueError("With Dask input, class_weight cannot be used with several outputs.")
    totals = summary.targets[0].weights * (class_factors[0] if class_factors else 1.0)
    check_total_weight(totals.sum())
    return totals


def _encode_partition(
    schema: FeatureSchema,
    classes: Sequence[LabelArray],
    class_factors: Sequence[FloatArray],
    partition: Partition,
) -> Shard:
    X, y = schema.convert(partition.X, (np.float32, np.float64)), partition.y
    X = to_float32_sparse(X, sparse.csr_array) if sparse.issparse(X) else X
    check_feature_values(X)
    X = X if sparse.issparse(X) else np.ascontiguousarray(X, np.float32)
    if classes:
        y = np.column_stack(list(map(get_class_indices, classes, y.T, strict=True)))
    weights = apply_class_factors(partition.weights, class_factors, y)
    return Shard(X, np.ascontiguousarray(y, np.float64), weights)


def _to_training_data(template: TrainingData, shard: Shard) -> TrainingData:
    n_rows = len(shard.targets)
    if n_rows == 0 or (shard.weights is not None and not shard.weights.any()):
        raise ValueError(
            "Too few rows have a positive weight for each shard to get one. Drop the rows of "
            f"weight 0, or increase the Dask setting {sharding.ROWS_PER_SHARD_SETTING}."
        )
    X, targets, weights = _pad_absent_classes(shard, template.n_classes)
    X = to_float32_sparse(X, sparse.csc_array) if sparse.issparse(X) else X
    draws_all_rows = template.sampler.n_draws == template.sampler.n_rows
    n_draws = n_rows if draws_all_rows else template.sampler.n_draws
    sampler = BootstrapSampler(len(targets), n_draws, weights)
    return replace(
        template, X=X, has_missing=check_feature_values(X), targets=targets, sampler=sampler
    )


def _pad_absent_classes(shard: Shard, n_classes: tuple[int, ...]) -> Shard:
    """Add rows of weight 0 if a class is absent, so that all trees index the classes alike."""
    outputs = zip(shard.targets.T.astype(np.intp), n_classes, strict=False)
    if all(np.bincount(y, minlength=count).all() for y, count in outputs):
        return shard
    n_added = max(n_classes)
    targets = np.column_stack([np.arange(n_added, dtype=float) % count for count in n_classes])
    padding = Shard(shard.X[np.zeros(n_added, np.intp)], targets, np.zeros(n_added))
    weights = np.ones(len(shard.targets)) if shard.weights is None else shard.weights
    return sharding.concatenate_shards([shard._replace(weights=weights), padding])
