"""The node table: a fitted forest as NumPy arrays, in the same form for every backend."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mltrainers.array_types import FloatArray
from mltrainers.kernels.tree import node_layout
from mltrainers.persistence import NODE_TABLE_KEYS, State, save_fields

#: Statistics in the smallest numeric dtype that holds them exactly; see :func:`downcast_lossless`.
type CompactArray = NDArray[Any]

#: The criteria for which the statistics of a split can be computed from those of its leaves.
DERIVED_CRITERIA = ("gini", "entropy", "squared_error", "poisson")
STORED = "stored"

#: Each array has one item per tree, split, leaf or value row.
ARRAY_UNITS = {
    **dict.fromkeys(["seeds", "leaf_counts", "value_counts"], "tree"),
    **dict.fromkeys(["splits", "threshold_excess", "split_values", "split_impurity"], "split"),
    **dict.fromkeys(["leaf_ids", "leaf_samples", "leaf_weights", "leaf_impurity"], "leaf"),
    "value_rows": "leaf",
    "values": "value",
}

# A batch stays in the CPU cache, even when its leaves are expanded to one value per class.
_MAX_LEAVES_PER_BATCH = 2**14
_MAX_VALUES_PER_BATCH = 2**19
# Later trees may be this much larger than the earlier ones without a reallocation.
_CAPACITY_MARGIN = 1.05


@dataclass(frozen=True, eq=False)
class NodeTable:
    """The concatenated arrays of a forest's trees. Indices are relative to their own tree.

    ``node_layout`` defines the records of ``splits`` and the references in ``value_rows``.

    The statistics of splits are derived from those of the leaves, according to ``criterion``.
    Where that is impossible (medians, clipped values, custom criteria), ``criterion`` is
    ``STORED`` and ``split_values`` and ``split_impurity`` hold them.

    A table is never modified. Threads that race to fill a cached property compute equal values.
    """

    criterion: str
    #: The sum over the trees of each feature's fraction of the tree's impurity decrease.
    importances: FloatArray
    #: The argument of ``BootstrapSampler.draw_indices`` for each tree.
    seeds: NDArray[np.int64]
    leaf_counts: NDArray[np.int64]
    value_counts: NDArray[np.int64]
    splits: NDArray[np.int32]
    #: scikit-learn's float64 threshold minus the float32 one, which partitions the rows alike.
    threshold_excess: CompactArray
    #: Node indices in ``estimators_``. The splits take the remaining indices, in order.
    leaf_ids: NDArray[np.int32]
    leaf_samples: CompactArray
    leaf_weights: CompactArray
    leaf_impurity: CompactArray
    #: Means or class fractions of all outputs. Without ``value_rows``, one row per leaf.
    values: FloatArray
    #: Each leaf's value reference, or empty; see :func:`uses_value_rows`.
    value_rows: NDArray[np.int32]
    split_values: CompactArray = field(default_factory=partial(np.empty, 0, np.uint8))
    split_impurity: CompactArray = field(default_factory=partial(np.empty, 0, np.uint8))

    @property
    def n_trees(self) -> int:
        return len(self.leaf_counts)

    @property
    def n_features(self) -> int:
        return len(self.importances)

    @property
    def n_values(self) -> int:
        return self.values.shape[1]

    @property
    def features(self) -> NDArray[np.integer]:
        return node_layout.get_feature(self.splits[:, node_layout.TEST])

    @property
    def missing_go_to_left(self) -> NDArray[np.integer]:
        return node_layout.get_missing_go_to_left(self.splits[:, node_layout.TEST])

    @property
    def thresholds(self) -> NDArray[np.float32]:
        return node_layout.get_thresholds(self.splits)

    @property
    def children(self) -> NDArray[np.int32]:
        return node_layout.get_children(self.splits)

    @cached_property
    def offsets(self) -> dict[str, NDArray[np.int64]]:
        """For each unit of ``ARRAY_UNITS``: the offset of each tree, then the total count."""
        trees = np.arange(self.n_trees + 1)
        leaves = np.concatenate(([0], np.cumsum(self.leaf_counts)))
        values = np.concatenate(([0], np.cumsum(self.value_counts)))
        return {"tree": trees, "split": leaves - trees, "leaf": leaves, "value": values}

    @property
    def node_offsets(self) -> NDArray[np.int64]:
        """Like ``offsets``, counting both splits and leaves."""
        return self.offsets["split"] + self.offsets["leaf"]

    def slice_trees(self, start: int, stop: int) -> NodeTable:
        """View a non-empty range of trees. ``importances`` remains that of the whole table."""
        if not 0 <= start < stop <= self.n_trees:
            raise ValueError(f"{start=} and {stop=} are not a range of {self.n_trees} trees.")
        if stop - start == self.n_trees:
            return self
        slices = {unit: slice(ends[start], ends[stop]) for unit, ends in self.offsets.items()}
        views = {name: getattr(self, name)[slices[unit]] for name, unit in ARRAY_UNITS.items()}
        return NodeTable(self.criterion, self.importances, **views)

    def iter_batches(self) -> Iterator[NodeTable]:
        """View all trees, in batches that bound the size of temporary arrays."""
        n_leaves = max(min(_MAX_LEAVES_PER_BATCH, _MAX_VALUES_PER_BATCH // self.n_values), 1)
        starts = np.flatnonzero(np.diff(self.offsets["leaf"][:-1] // n_leaves, prepend=-1))
        for start, stop in pairwise([*starts, self.n_trees]):
            yield self.slice_trees(start, stop)

    def enumerate_leaves(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the tree of every leaf, and its index in that tree."""
        trees = np.repeat(np.arange(self.n_trees), self.leaf_counts)
        return trees, np.arange(len(trees)) - self.offsets["leaf"][trees]

    def get_leaf_values(
        self, trees: int | NDArray[np.integer], leaves: NDArray[np.integer]
    ) -> FloatArray:
        """Return shape (*leaves.shape, n_values); ``trees`` broadcasts against ``leaves``."""
        leaves = leaves + self.offsets["leaf"][trees]
        if not len(self.value_rows):
            return self.values.take(leaves, axis=0)
        references = self.value_rows.take(leaves)
        values = np.zeros((*references.shape, self.n_values))
        is_mixed = node_layout.is_value_row(references)
        pure = np.flatnonzero(~is_mixed)
        classes = node_layout.decode_pure_class(references.take(pure))
        values.reshape(-1)[pure * self.n_values + classes] = 1.0
        values[is_mixed] = self.values[(references + self.offsets["value"][trees])[is_mixed]]
        return values

    def renumber_children(
        self, first_splits: NDArray[np.integer], first_leaves: NDArray[np.integer]
    ) -> NDArray[np.integer]:
        """Return ``children`` as node indices, given those of each tree's first split and leaf."""
        counts = 2 * (self.leaf_counts - 1)
        firsts = np.repeat(first_splits, counts), np.repeat(first_leaves, counts)
        return node_layout.renumber_children(self.children.ravel(), *firsts).reshape(-1, 2)

    def to_state(self) -> State:
        """Return the saved record, which ``integrity.load_table`` loads."""
        return save_fields(self, NODE_TABLE_KEYS)


def uses_value_rows(n_classes: tuple[int, ...]) -> bool:
    """Return whether pure leaves store only their class. With two classes that saves little."""
    return len(n_classes) == 1 and n_classes[0] > 2


def downcast_lossless(values: NDArray[np.number]) -> CompactArray:
    """Copy statistics into the smallest dtype that holds them exactly; most are small integers."""
    with np.errstate(invalid="ignore", over="ignore"):
        for dtype in (np.uint8, np.float32):
            downcast = values.astype(dtype)
            if (downcast == values).all():
                return downcast
    return values.copy()


def store_thresholds(splits: NDArray[np.int32], thresholds: FloatArray) -> CompactArray:
    """Round ``thresholds`` down to float32 and write them to ``splits``. Return the excess."""
    rounded = thresholds.astype(np.float32)
    np.nextafter(rounded, np.float32(-np.inf), out=rounded, where=rounded > thresholds)
    node_layout.get_thresholds(splits)[:] = rounded
    excess = np.zeros(len(thresholds))
    np.subtract(thresholds, rounded, out=excess, where=np.isfinite(thresholds))
    return downcast_lossless(excess)


def concatenate_tables(tables: Iterable[NodeTable], n_trees: int = 0) -> NodeTable:
    """Concatenate tables that have the same criterion, features and form of values.

    The arrays are filled as tables arrive, so a forest is never in memory twice. ``n_trees`` is
    the expected total, if known, from which their final size is extrapolated.
    """
    tables = iter(tables)
    first = next(tables)
    second = next(tables, None)
    if second is None:
        return first
    importances, layout, n_appended = np.zeros(first.n_features), _get_layout(first), 0
    builders = {name: _ArrayBuilder(getattr(first, name)) for name in ARRAY_UNITS}
    for table in chain([first, second], tables):
        if _get_layout(table) != layout:
            raise ValueError(
                "Cannot concatenate trees whose (criterion, n_features, n_values, value_rows) "
                f"differ: {layout} and {_get_layout(table)}."
            )
        importances = importances + table.importances
        n_appended += table.n_trees
        growth_factor = 1 + _CAPACITY_MARGIN * max(n_trees - n_appended, 0) / n_appended
        for name, builder in builders.items():
            builder.append(getattr(table, name), growth_factor)
    arrays = {name: builder.finalize() for name, builder in builders.items()}
    return NodeTable(first.criterion, importances, **arrays)


def _get_layout(table: NodeTable) -> tuple[str, int, int, bool]:
    return table.criterion, table.n_features, table.n_values, bool(len(table.value_rows))


class _ArrayBuilder:
    """An array with spare capacity. Resizing it for each table could copy it each time."""

    def __init__(self, first_items: CompactArray) -> None:
        self._array = np.empty((0, *first_items.shape[1:]), first_items.dtype)
        self._length = 0

    def append(self, items: CompactArray, growth_factor: float) -> None:
        """If ``items`` do not fit, reserve ``growth_factor`` times the new length."""
        if not len(items):
            return
        array, start, stop = self._array, self._length, self._length + len(items)
        capacity = len(array) if stop <= len(array) else int(stop * growth_factor)
        shape, dtype = (capacity, *items.shape[1:]), np.promote_types(array.dtype, items.dtype)
        if dtype != array.dtype or not start:
            self._array = np.empty(shape, dtype)
            self._array[:start] = array[:start]
        elif capacity > len(array):
            array.resize(shape, refcheck=False)
        self._array[start:stop], self._length = items, stop

    def finalize(self) -> CompactArray:
        self._array.resize((self._length, *self._array.shape[1:]), refcheck=False)
        return self._array
