"""Build and compute Dask tasks, and query the resources of the scheduler."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from math import isnan
from typing import Any, NamedTuple
from uuid import uuid4

import dask
import dask.array as da
from dask.base import get_scheduler
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.system import CPU_COUNT
from distributed import Client
from distributed.system import MEMORY_LIMIT

from mltrainers.array_types import LabelArray

# A merge task holds this many results at once, each of which may be a Gram matrix.
_FAN_IN = 8


class ClusterResources(NamedTuple):
    """Of the cluster, or of this machine if there is none."""

    n_threads: int
    #: The bytes and the threads of the worker with the least memory for each thread.
    worker_memory: int
    worker_threads: int


def get_active_client() -> Client | None:
    """Return the client that ``dask.compute`` would use."""
    return getattr(get_scheduler(), "__self__", None)


def get_cluster_resources() -> ClusterResources:
    client = get_active_client()
    workers = client.scheduler_info(n_workers=-1)["workers"].values() if client else []
    sizes = [(worker["memory_limit"] or MEMORY_LIMIT, worker["nthreads"]) for worker in workers]
    sizes = sizes or [(MEMORY_LIMIT, dask.config.get("num_workers", None) or CPU_COUNT)]
    smallest = min(sizes, key=lambda size: size[0] / size[1])
    return ClusterResources(sum(n_threads for _, n_threads in sizes), *smallest)


def make_constant(value: object) -> Delayed:
    """Put an opaque value into the graph once, however many tasks use it."""
    return dask.delayed(value, name=f"{type(value).__name__}-{uuid4().hex}", traverse=False)


def map_delayed(
    name: str, function: Callable[..., object], *arguments: Iterable[object]
) -> list[Delayed]:
    """Like ``map``, but lazy. ``function`` and its bound arguments are sent to each worker once.

    The keys make the tasks one group, which Dask needs in order to queue and balance them.
    """
    group, call = f"{name}-{uuid4().hex}", dask.delayed(_call)
    constant = make_constant(function)
    return [
        call(constant, *task_arguments, dask_key_name=(group, index))
        for index, task_arguments in enumerate(zip(*arguments, strict=True))
    ]


def _call[T](function: Callable[..., T], *arguments: object) -> T:
    return function(*arguments)


def get_array_blocks(array: da.Array) -> list[Delayed]:
    """Return the blocks in row-major order, without optimizing the graph."""
    if hasattr(array, "to_delayed"):
        return array.to_delayed(optimize_graph=False).ravel().tolist()
    # Under ``array.query-planning``, arrays have only the collection protocol.
    layer = f"blocks-{uuid4().hex}"
    graph = HighLevelGraph.from_collections(layer, dict(array.__dask_graph__()))
    return [Delayed(key, graph, layer=layer) for key in flatten(array.__dask_keys__())]


def concatenate_blocks(
    blocks: Sequence[Delayed], lengths: Sequence[float], meta: LabelArray
) -> da.Array:
    """Return the array with these row blocks. A length is NaN if it is unknown."""
    name, column_indices = f"concatenate-{uuid4().hex}", (0,) * (meta.ndim - 1)
    aliases: dict[Any, Any] = {
        (name, index, *column_indices): block.key for index, block in enumerate(blocks)
    }
    graph = HighLevelGraph.from_collections(name, aliases, dependencies=blocks)
    chunks = (tuple(lengths), *((size,) for size in meta.shape[1:]))
    array = da.core.Array(graph, name, chunks, meta=meta)
    # An expression-based array with unknown chunk sizes could not be computed.
    if isinstance(array, da.Array) or any(map(isnan, lengths)):
        return array
    # Under ``array.query-planning``, no public function makes an array from tasks.
    from dask.array._array_expr._collection import from_graph

    return from_graph(graph, meta, chunks, list(aliases), name)


class PartitionPipeline(NamedTuple):
    """Steps to apply to each partition. An empty partition is ``None``, and skips them.

    All steps run in one task. Between tasks, a worker would load more partitions and hold them.
    """

    #: The first step's arguments: a sequence for each, with an item for each partition.
    sources: tuple[Sequence[object], ...]
    steps: tuple[Callable[..., Any], ...] = ()

    def add_step(self, step: Callable[[Any], object]) -> PartitionPipeline:
        return PartitionPipeline(self.sources, (*self.steps, step))

    @property
    def function(self) -> Callable[..., Any]:
        """The composition of the steps, from a partition's sources to its result."""
        return partial(_apply_steps, self.steps)

    def to_delayed(self, name: str) -> list[Delayed]:
        return map_delayed(name, self.function, *self.sources)

    def persist(self) -> PartitionPipeline:
        """Keep the results on the workers, which spill to disk what exceeds their memory."""
        return PartitionPipeline((dask.persist(*self.to_delayed("read")),))


def _apply_steps(steps: Sequence[Callable[..., object]], *values: object) -> object:
    for step in steps:
        if values[0] is not None:
            values = (step(*values),)
    return values[0]


def compute_reduction[T](results: Sequence[Delayed], merge: Callable[[T, T], T]) -> T:
    """Merge in a fixed tree, so that timing cannot change a sum. ``None`` results are skipped."""
    while len(results) > 1:
        groups = [results[start : start + _FAN_IN] for start in range(0, len(results), _FAN_IN)]
        results = map_delayed("merge", partial(_merge_group, merge), groups)
    if (merged := results[0].compute()) is None:
        raise ValueError("Found array with 0 sample(s): every partition of X is empty.")
    return merged


def _merge_group[T](merge: Callable[[T, T], T], results: list[T | None]) -> T | None:
    present = [result for result in results if result is not None]
    return reduce(merge, present) if present else None


def compute_in_order(tasks: Sequence[Delayed]) -> Iterator[Any]:
    """Yield each result when it is ready, and release it on the cluster."""
    if (client := get_active_client()) is None:
        yield from dask.compute(*tasks)
        return
    futures = client.compute(list(tasks))[::-1]
    try:
        while futures:
            yield futures[-1].result()
            futures.pop()
    finally:
        client.cancel(futures)
