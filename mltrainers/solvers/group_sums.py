"""Sums of rows by group, whose bits do not depend on the number of threads."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mltrainers.array_types import FloatArray, Matrix
from mltrainers.parallel import parallel_map, raise_if_cancelled
from mltrainers.solvers.grouping import Grouping
from mltrainers.solvers.primitives import get_group_primitives

# A table of this many values stays in the CPU cache, and amortizes the calls that process it.
_TABLE_VALUES, _MIN_TABLE_ROWS = 2**18, 512
_MAX_PARTS = 8
# Each part has sums of its own to clear and to merge, so it needs this many rows for each group.
_MIN_ROWS_PER_GROUP = 4


class ScaledRows(NamedTuple):
    """A table of :class:`~mltrainers.solvers.primitives.GroupPrimitives`, and a factor per row."""

    table: FloatArray
    scales: FloatArray | None


def count_table_rows(n_columns: int) -> int:
    """Return the number of rows to process at a time."""
    return max(_MIN_TABLE_ROWS, _TABLE_VALUES // n_columns)


def iter_row_ranges(start: int, stop: int, size: int) -> Iterator[slice]:
    """Yield consecutive ranges of at most ``size`` rows. Each is a cancellation point."""
    for first in range(start, stop, size):
        raise_if_cancelled()
        yield slice(first, min(first + size, stop))


def to_dense(X: Matrix) -> np.ndarray:
    return X if isinstance(X, np.ndarray) else X.toarray()


def sum_by_groups(
    read_rows: Callable[[slice], ScaledRows],
    groupings: Sequence[Grouping],
    n_columns: int,
    backend: str,
    n_threads: int,
) -> list[FloatArray]:
    """Return for each grouping a table with the sum of each group's scaled rows."""
    primitives, n_rows = get_group_primitives(backend), len(groupings[0].codes)
    width, table_rows = primitives.get_table_width(n_columns), count_table_rows(n_columns)

    def sum_part(bounds: tuple[int, int]) -> list[FloatArray]:
        sums = [np.zeros((grouping.n_groups, width)) for grouping in groupings]
        for rows in iter_row_ranges(*bounds, table_rows):
            table, scales = read_rows(rows)
            for grouping, out in zip(groupings, sums, strict=True):
                primitives.add_group_sums(table, scales, grouping.codes[rows], out)
        return sums

    min_part_rows = max(table_rows, _MIN_ROWS_PER_GROUP * sum(g.n_groups for g in groupings))
    n_parts = min(_MAX_PARTS, 2 ** (max(n_rows // min_part_rows, 1).bit_length() - 1))
    part_bounds = list(pairwise(n_rows * part // n_parts for part in range(n_parts + 1)))
    totals, *others = parallel_map(sum_part, part_bounds, n_threads)
    for sums in others:
        for total, part_sums in zip(totals, sums, strict=True):
            total += part_sums
    return totals
