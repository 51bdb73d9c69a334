"""Target statistics: numeric features for trees, from the mean target of each category.

This is a second stage after the encoder, which gives a nominal column its category indices. With
many rows for each category, the indices are replaced by ranks of the mean target. With few, that
order would leak each row's own target. The indices are then ranked by frequency, and a column of
shrunken means is appended, in which a training row's value comes from the other folds only.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mltrainers.encoding.encoder import Encoding

N_FOLDS = 5

# Bounds the temporaries of ``transform``, in values.
_BLOCK_SIZE = 2**17
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def count_nominal_categories(encoding: Encoding | None) -> dict[int, int]:
    """Return the number of categories of each column whose order matters: three or more."""
    counts = {i: len(c["categories"]) for i, c in enumerate(encoding or ()) if c.get("is_nominal")}
    return {index: count for index, count in counts.items() if count > 2}


def hash_rows(first_row: int, n_rows: int) -> NDArray[np.uint64]:
    """Hash row indices with SplitMix64, so that folds follow no period of the data."""
    hashes = np.arange(first_row + 1, first_row + n_rows + 1, dtype=np.uint64) * _GOLDEN_RATIO
    hashes = (hashes ^ hashes >> 30) * 0xBF58476D1CE4E5B9
    hashes = (hashes ^ hashes >> 27) * 0x94D049BB133111EB
    return (hashes ^ hashes >> 31).astype(np.uint64, copy=False)


def assign_folds(row_hashes: NDArray[np.uint64], column: int) -> NDArray[np.int64]:
    """Each column has its own folds, so that one column's values do not reveal another's fold."""
    multiplier = np.uint64((2 * int(column) + 1) * _GOLDEN_RATIO % 2**64)
    return ((row_hashes * multiplier >> 32) * N_FOLDS >> 32).view(np.int64)


@dataclass(frozen=True, eq=False)
class TargetStatistics:
    """Lookup tables of all nominal columns, concatenated.

    A column's segment has an entry for each category, and then one for missing values.
    """

    n_input_columns: int
    #: The indices of the nominal columns, ascending.
    columns: NDArray[np.int64]
    #: The start of each column's segment, then the end of the last.
    offsets: NDArray[np.int64]
    #: Whether a column of means is appended for each column.
    has_means: NDArray[np.bool_]
    #: The value that replaces each category's index.
    ranks: NDArray[np.float32]
    #: (N_FOLDS + 1, entries): the means without each fold, then those of all rows.
    means: NDArray[np.float32]
    #: A column's scalar target is ``(Y - target_center) / target_scale @ direction - prior``. A
    #: warm start needs these to put its means on the scale that the earlier trees split on.
    target_center: NDArray[np.float64]
    target_scale: float
    directions: NDArray[np.float64]
    priors: NDArray[np.float64]

    @cached_property
    def input_indices(self) -> NDArray[np.int64]:
        """The input column of each output column."""
        return np.concatenate([np.arange(self.n_input_columns), self.columns[self.has_means]])

    @cached_property
    def _n_categories(self) -> NDArray[np.float32]:
        return (np.diff(self.offsets) - 1).astype(np.float32)[:, None]

    def get_output_names(self, input_names: Sequence[str]) -> list[str]:
        sources = self.columns[self.has_means]
        return [*input_names, *(f"{input_names[column]}[target mean]" for column in sources)]

    def get_segment(self, position: int) -> slice:
        """Return the entries of the column at ``position`` in ``columns``."""
        return slice(self.offsets[position], self.offsets[position + 1])

    @np.errstate(over="ignore")  # A value too large for float32 becomes inf, which callers reject.
    def transform(
        self, X: NDArray[np.floating], first_row: int | None = None
    ) -> NDArray[np.float32]:
        """Apply the tables to the encoder's output.

        For training rows, ``first_row`` is the index of the first, and the means are cross-fitted.
        """
        if X.shape[1] != self.n_input_columns:
            raise ValueError(f"X has {X.shape[1]} features; expected {self.n_input_columns}.")
        result = np.empty((len(self.input_indices), len(X)), np.float32)
        step = max(_BLOCK_SIZE // len(self.columns), 1024)
        for start in range(0, len(X), step):
            block = result[:, start : start + step]
            block[: self.n_input_columns] = X[start : start + step].T
            self._transform_block(block, None if first_row is None else first_row + start)
        return result.T

    def _transform_block(self, block: NDArray[np.float32], first_row: int | None) -> None:
        # ``fmin`` maps NaN to the entry of missing values.
        entries = np.fmin(block[self.columns], self._n_categories).astype(np.intp)
        entries += self.offsets[:-1, None]
        block[self.columns] = self.ranks.take(entries)
        if first_row is None:
            block[self.n_input_columns :] = self.means[-1].take(entries[self.has_means])
            return
        row_hashes = hash_rows(first_row, block.shape[1])
        for output, position in enumerate(np.flatnonzero(self.has_means), self.n_input_columns):
            folds = assign_folds(row_hashes, self.columns[position])
            block[output] = self.means.take(folds * self.means.shape[1] + entries[position])

    def is_consistent(self, encoding: Encoding | None) -> bool:
        """Return whether loaded tables have the right types and shapes for ``encoding``."""
        counts = count_nominal_categories(encoding)
        n_columns, n_entries = len(self.columns), self.offsets[-1]
        expected = (
            (self.columns, np.int64, (n_columns,)),
            (self.offsets, np.int64, (n_columns + 1,)),
            (self.has_means, np.bool_, (n_columns,)),
            (self.ranks, np.float32, (n_entries,)),
            (self.means, np.float32, (N_FOLDS + 1, n_entries)),
            (self.target_center, np.float64, self.directions.shape[1:]),
            (self.directions, np.float64, (n_columns, len(self.target_center))),
            (self.priors, np.float64, (n_columns,)),
        )
        return (
            all(array.dtype == dtype and array.shape == shape for array, dtype, shape in expected)
            and type(self.n_input_columns) is int
            and self.n_input_columns == len(encoding or ())
            and n_columns > 0
            and self.offsets[0] == 0
            and [counts.get(c) for c in self.columns.tolist()]
            == (np.diff(self.offsets) - 1).tolist()
            and isinstance(self.target_scale, float)
            and 0 < self.target_scale < np.inf
            and not np.isinf(self.ranks).any()
            and all(np.isfinite(array).all() for array, _, _ in expected[4:])
        )
