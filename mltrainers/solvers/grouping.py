"""Partitions of the rows into groups, such as clusters or the categories of a fixed effect."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mltrainers.array_types import FloatArray, IndexArray

# Integers whose range is at most this many times their number index a table directly.
_MAX_RANGE_FACTOR = 4
# With 2**3 slots for each key, about 6% of the keys collide.
_EXTRA_HASH_BITS = 3
_FIBONACCI_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_NESTING_SAMPLE_ROWS = 2**14


class Grouping(NamedTuple):
    """The group of each row, in ``range(n_groups)``, and the number of rows in each group."""

    codes: IndexArray
    counts: IndexArray

    @classmethod
    def from_codes(cls, codes: NDArray[np.integer], n_groups: int) -> Grouping:
        """Count the rows of non-negative ``codes``. Groups may be empty."""
        contiguous = np.ascontiguousarray(codes, np.intp)
        return cls(contiguous, np.bincount(contiguous, minlength=n_groups))

    @property
    def n_groups(self) -> int:
        return len(self.counts)

    def sum_weights(self, weights: FloatArray | None) -> FloatArray:
        """Return each group's total weight."""
        if weights is None:
            return self.counts.astype(np.float64)
        return np.bincount(self.codes, weights, self.n_groups).astype(np.float64, copy=False)

    def select_rows(self, rows: NDArray[np.bool_] | IndexArray) -> Grouping:
        """Return the grouping of a subset of the rows, with the same group numbers."""
        return Grouping.from_codes(self.codes[rows], self.n_groups)

    def drop_empty_groups(self) -> tuple[Grouping, IndexArray]:
        """Renumber the non-empty groups. Also return their previous numbers."""
        present = np.flatnonzero(self.counts)
        if len(present) == self.n_groups:
            return self, present
        new_codes = np.cumsum(self.counts > 0) - 1
        return Grouping(new_codes.take(self.codes), self.counts[present]), present

    def intersect(self, other: Grouping) -> Grouping:
        """Return the grouping by the pairs of groups that occur."""
        return factorize_numbers(self.codes * other.n_groups + other.codes)[0]

    def is_nested_in(self, other: Grouping, weights: FloatArray | None = None) -> bool:
        """Return whether each group's rows of positive weight lie in one group of ``other``."""
        if np.array_equal(self.codes, other.codes):
            return True
        parents = np.empty(self.n_groups, np.intp)
        # The first rows nearly always reveal groupings that are crossed.
        for rows in (slice(_NESTING_SAMPLE_ROWS), slice(None)):
            codes, other_codes = self.codes[rows], other.codes[rows]
            if weights is not None:
                codes, other_codes = codes[weights[rows] > 0], other_codes[weights[rows] > 0]
            parents[codes] = other_codes
            if not np.array_equal(parents.take(codes), other_codes):
                return False
        return True

    def count_weighted_groups(self, weights: FloatArray | None) -> int:
        """Return the number of groups that have a row of positive weight."""
        if weights is None:
            return int(np.count_nonzero(self.counts))
        n_excluded = np.bincount(self.codes[weights == 0], minlength=self.n_groups)
        return int(np.count_nonzero(self.counts > n_excluded))


def factorize_numbers(values: NDArray[Any]) -> tuple[Grouping, NDArray[Any]]:
    """Group a non-empty 1-D array of booleans, integers or floats other than NaN.

    Also return the distinct values in ascending order; a group's number is its value's index. The
    result is that of ``np.unique(values, return_inverse=True)``, without its argsort.
    """
    if (integers := _to_exact_integers(values)) is not None:
        low, high = int(integers.min()), int(integers.max())
        if high - low <= _MAX_RANGE_FACTOR * len(values):
            offsets = integers - low if low else integers
            grouping, present = Grouping.from_codes(offsets, 0).drop_empty_groups()
            return grouping, (present + low).astype(values.dtype)
    distinct = np.sort(values)
    distinct = distinct[np.append(True, distinct[1:] != distinct[:-1])]
    return Grouping.from_codes(_find_indices(distinct, values), len(distinct)), distinct


def _to_exact_integers(values: NDArray[Any]) -> NDArray[np.int64] | None:
    if np.can_cast(values.dtype, np.int64):
        return np.ascontiguousarray(values, np.int64)
    values = np.ascontiguousarray(values)
    if not -(2.0**62) < float(values.min()) <= float(values.max()) < 2.0**62:
        return None
    integers = values.astype(np.int64)
    return integers if np.array_equal(integers, values) else None


def _find_indices(distinct: NDArray[Any], values: NDArray[Any]) -> IndexArray:
    """Look the values up in a hash table; only collisions take a binary search."""
    n_bits = len(distinct).bit_length() + _EXTRA_HASH_BITS

    def compute_slots(keys: NDArray[Any]) -> NDArray[np.int64]:
        words = keys.astype(np.float64 if keys.dtype.kind == "f" else np.int64).view(np.uint64)
        words *= _FIBONACCI_MULTIPLIER
        words >>= np.uint64(64 - n_bits)
        return words.view(np.int64)

    table = np.zeros(2**n_bits, np.min_scalar_type(len(distinct)))
    table[compute_slots(distinct)] = np.arange(len(distinct))
    indices = table.take(compute_slots(values)).astype(np.intp)
    collisions = np.flatnonzero(distinct.take(indices) != values)
    indices[collisions] = np.searchsorted(distinct, values[collisions])
    return indices
