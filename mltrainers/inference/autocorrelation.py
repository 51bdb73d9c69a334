"""The Newey-West (HAC) covariance of rows that are consecutive in time."""

import numpy as np

from mltrainers.array_types import FloatArray
from mltrainers.inference.clusters import ScoreFunction, pack_design
from mltrainers.parallel import parallel_map
from mltrainers.solvers.group_sums import count_table_rows, iter_row_ranges, to_dense
from mltrainers.solvers.primitives import get_group_primitives
from mltrainers.solvers.row_source import SliceableRows

_MAX_PARTS = 16


def resolve_max_lags(max_lags: int | None, n_rows: int) -> int:
    """The default is Newey and West's (1994) rule, as in statsmodels."""
    if max_lags is None:
        return min(int(4 * (n_rows / 100) ** (2 / 9)), n_rows - 1)
    if max_lags >= n_rows:
        raise ValueError(f"max_lags must be below the number of rows, {n_rows}; got {max_lags}.")
    return int(max_lags)


def compute_hac_meat(
    rows: SliceableRows,
    compute_scores: ScoreFunction,
    transform: FloatArray,
    max_lags: int,
    backend: str,
) -> FloatArray:
    """Return the Bartlett-weighted sum of the autocovariances of ``scores @ transform``.

    Two rows at lag l share ``max_lags + 1 - l`` windows of ``max_lags + 1`` consecutive rows. So
    the result is a Gram matrix of the windows' sums, whose cost does not depend on ``max_lags``.
    """
    primitives, window = get_group_primitives(backend), max_lags + 1
    n_windows, n_columns = rows.n_rows + max_lags, rows.n_features + 1
    chunk_size = max(count_table_rows(2 * n_columns), 4 * window)

    def sum_part(part: slice) -> FloatArray:
        gram = np.zeros((transform.shape[1],) * 2)
        for ends in iter_row_ranges(part.start, part.stop, chunk_size):  # Each window's last row.
            start = max(ends.start - max_lags, 0)
            X, residuals = compute_scores(rows.read_rows(slice(start, min(ends.stop, rows.n_rows))))
            design = pack_design(to_dense(X), backend)
            sums = primitives.compute_moving_sums(design, residuals[:, 0], window)
            scores = sums[ends.start - start : ends.stop - start, :n_columns] @ transform
            gram += scores.T @ scores
        return gram

    part_size = max(chunk_size, -(-n_windows // _MAX_PARTS))
    parts = list(iter_row_ranges(0, n_windows, part_size))
    first, *others = parallel_map(sum_part, parts, rows.n_threads)
    return sum(others, first) / window
