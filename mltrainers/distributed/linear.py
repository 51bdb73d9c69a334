"""Dask partitions as a row source for the linear solvers, which run on the client."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from dask.delayed import Delayed

from mltrainers import dispatch
from mltrainers.array_types import FloatArray, LabelArray, MatrixLike
from mltrainers.dispatch import AUTO, NUMBA, SKLEARN, BackendError, DispatchResult
from mltrainers.distributed.backend_settings import BackendReport, BackendSettings, merge_reports
from mltrainers.distributed.clusters import CellSums, make_cluster_sums, merge_cells, sum_cells
from mltrainers.distributed.dataset import DaskDataset
from mltrainers.distributed.graph import (
    PartitionPipeline,
    compute_reduction,
    get_active_client,
    map_delayed,
)
from mltrainers.distributed.partitions import Partition
from mltrainers.inference.clusters import ClusterSums, ScoreFunction
from mltrainers.inference.groups import check_dimensions, split_groups
from mltrainers.solvers.primitives import force_numpy
from mltrainers.solvers.row_source import InMemoryRows, RowBlock, single_threaded_blas
from mltrainers.targets import apply_class_factors, get_class_indices
from mltrainers.validation import FeatureSchema, MissingColumnReporter

type ReportedResult[T] = tuple[T, Counter[BackendReport]]


class DaskRows:
    """A ``RowSource`` whose blocks stay on the workers; with groups, also a ``ClusterSource``."""

    n_threads = 1

    def __init__(
        self,
        blocks: PartitionPipeline,
        schema: FeatureSchema,
        backend: str | None,
        n_values: int = 0,
    ) -> None:
        self.n_features, self.n_values = len(schema.encoded_names), n_values
        self._blocks, self._schema = blocks, schema
        self._settings = BackendSettings.resolve(backend)
        self._unsupported_reason: str | None = None
        self._reports: Counter[BackendReport] = Counter()
        self._groups: list[list[MatrixLike]] = []

    def set_groups(self, dataset: DaskDataset, groups: MatrixLike) -> None:
        """Align the ``groups`` argument of ``fit`` with the partitions of ``dataset``."""
        parts = split_groups(groups)
        shapes = [part.shape if hasattr(part, "shape") else np.shape(part) for part in parts]
        if not all(len(shape) in (1, 2) for shape in shapes):
            raise ValueError(f"groups must be 1-D or 2-D; got shape {shapes[0]}.")
        check_dimensions(sum(shape[1] if len(shape) == 2 else 1 for shape in shapes))
        self._groups = dataset.align_columns(parts, "groups")

    def run_fit[T](
        self,
        task: Callable[[str], T],
        get_unsupported_reason: Callable[[str], str | None] = lambda name: None,
    ) -> DispatchResult[T]:
        """The counterpart of ``dispatch.run_fit``. Only the workers need the backend."""
        name = NUMBA if self._settings.backend == AUTO else self._settings.backend
        self._unsupported_reason = get_unsupported_reason(name)
        with single_threaded_blas:
            return merge_reports(task(name), self._reports)

    def reduce[T](self, function: Callable[[RowBlock], T], merge: Callable[[T, T], T]) -> T:
        reduce_block = partial(
            _reduce_block, self._schema, self._settings, self._unsupported_reason, function, merge
        )
        return self._merge_results(self._blocks.add_step(reduce_block).to_delayed("reduce"), merge)

    def sum_scores(
        self, compute_scores: ScoreFunction, n_outputs: int, backend: str
    ) -> list[ClusterSums]:
        """Each worker selects its backend itself, so ``backend`` is ignored."""
        sum_block = partial(sum_cells, compute_scores=compute_scores, n_outputs=n_outputs)
        n_sources, reason = len(self._blocks.sources), self._unsupported_reason
        task = partial(
            _sum_partition, self._settings, reason, self._blocks.function, n_sources, sum_block
        )
        tasks = map_delayed("clusters", task, *self._blocks.sources, *self._groups)
        return make_cluster_sums(self._merge_results(tasks, merge_cells))

    def _merge_results[T](self, tasks: Sequence[Delayed], merge: Callable[[T, T], T]) -> T:
        merged, reports = compute_reduction(tasks, partial(_merge_reported, merge))
        self._reports += reports
        return merged


def _reduce_block[T](
    schema: FeatureSchema,
    settings: BackendSettings,
    unsupported_reason: str | None,
    function: Callable[[RowBlock], T],
    merge: Callable[[T, T], T],
    block: RowBlock,
) -> ReportedResult[T]:
    rows = InMemoryRows(*block, n_threads=1)

    def reduce_on(name: str) -> T:
        with force_numpy(name == SKLEARN):
            value = rows.reduce(function, merge)
        # Invalid input makes NumPy's result non-finite too; the solver reports it.
        if name != SKLEARN and not _is_finite(value) and _is_finite(reduce_on(SKLEARN)):
            raise BackendError("its sums are not finite")
        return value

    with MissingColumnReporter(schema, block.X):
        return _run_on_worker(reduce_on, settings, unsupported_reason)


def _sum_partition(
    settings: BackendSettings,
    unsupported_reason: str | None,
    read_block: Callable[..., RowBlock | None],
    n_sources: int,
    sum_block: Callable[..., CellSums],
    *parts: MatrixLike,
) -> ReportedResult[CellSums] | None:
    """``parts`` are the arguments of ``read_block``, and then the partition's groups."""
    if (block := read_block(*parts[:n_sources])) is None:
        return None
    groups = list(parts[n_sources:])
    return _run_on_worker(
        lambda name: sum_block(block, groups, backend=name), settings, unsupported_reason
    )


def _run_on_worker[T](
    task: Callable[[str], T], settings: BackendSettings, unsupported_reason: str | None
) -> ReportedResult[T]:
    with settings.apply(), single_threaded_blas:
        result = dispatch.run_fit(
            task, None, auto_backend=NUMBA, get_unsupported_reason=lambda _: unsupported_reason
        )
    return result.value, settings.make_report(result)


def _is_finite(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_finite, value))
    return bool(np.isfinite(np.asarray(value)).all())


def _merge_reported[T](
    merge: Callable[[T, T], T], first: ReportedResult[T], second: ReportedResult[T]
) -> ReportedResult[T]:
    return merge(first[0], second[0]), first[1] + second[1]


def make_regression_rows(
    dataset: DaskDataset, schema: FeatureSchema, backend: str | None
) -> DaskRows:
    """Return a row source that reads the partitions again in each pass."""
    blocks = dataset.partitions.add_step(partial(_to_regression_block, schema))
    return DaskRows(blocks, schema, backend)


def _to_regression_block(schema: FeatureSchema, partition: Partition) -> RowBlock:
    return RowBlock(schema.convert(partition.X), partition.y, partition.weights)


def make_classification_rows(
    dataset: DaskDataset,
    schema: FeatureSchema,
    class_factors: Sequence[FloatArray],
    backend: str | None,
) -> DaskRows:
    """Return a row source with class indices as targets, and ``class_factors`` in its weights."""
    classes = dataset.summary.targets[0].values
    blocks = dataset.partitions.add_step(partial(_to_class_block, schema, classes, class_factors))
    # The optimizer makes many passes. Workers spill to disk; the local scheduler cannot.
    if get_active_client():
        blocks = blocks.persist()
    return DaskRows(blocks, schema, backend, dataset.summary.n_values)


def _to_class_block(
    schema: FeatureSchema,
    classes: LabelArray,
    class_factors: Sequence[FloatArray],
    partition: Partition,
) -> RowBlock:
    indices = get_class_indices(classes, partition.y[:, 0])
    weights = apply_class_factors(partition.weights, class_factors, indices)
    return RowBlock(schema.convert(partition.X), indices, weights)
