"""Replay the bootstraps that oneDAL draws but does not report. This does not need daal4py.

The layout of its random stream is undocumented, so callers check the result against the trees.
"""

import numpy as np
from numpy.typing import NDArray

_WORDS_PER_COUNTER = 4
_COUNTERS_PER_CHUNK = 2**14


def get_stream_offsets(n_trees: int, max_features: int) -> NDArray[np.int64]:
    """Return where each tree of one call starts in the stream, in units of ``n_samples`` words."""
    return np.arange(n_trees, dtype=np.int64) * n_trees * (max_features + 1)


def replay_bootstrap(seed: int, offset: int, n_samples: int, n_draws: int) -> NDArray[np.int32]:
    """Return the sample indices drawn by the tree at ``offset`` in the stream of ``seed``."""
    first_counter, n_skipped = divmod(offset * n_samples, _WORDS_PER_COUNTER)
    n_counters = -(-(n_skipped + n_draws) // _WORDS_PER_COUNTER)
    indices = np.empty((n_counters, _WORDS_PER_COUNTER), np.int32)
    for start in range(0, n_counters, _COUNTERS_PER_CHUNK):
        chunk = indices[start : start + _COUNTERS_PER_CHUNK]
        counters = np.arange(len(chunk), dtype=np.uint64) + (first_counter + start)
        for column, words in enumerate(_compute_philox(counters, seed)):
            chunk[:, column] = (words ^ 2**31).astype(np.uint64) * n_samples >> 32
    return indices.ravel()[n_skipped : n_skipped + n_draws]


def _compute_philox(counters: NDArray[np.uint64], seed: int) -> tuple[NDArray[np.integer], ...]:
    """Philox4x32-10 (Salmon et al., 2011) with the key ``(seed, 0)``: four words per counter."""
    a, b = _split_words(counters)
    c = d = np.zeros_like(a)
    for round_index in range(10):
        low_a, high_a = _split_words(a * np.uint64(0xD2511F53))
        low_c, high_c = _split_words(c * np.uint64(0xCD9E8D57))
        a, b = high_c ^ b ^ (seed + round_index * 0x9E3779B9) % 2**32, low_c
        c, d = high_a ^ d ^ (round_index * 0xBB67AE85) % 2**32, low_a
    return a, b, c, d


def _split_words(values: NDArray[np.uint64]) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
    """Return the low and the high 32 bits."""
    words = values.astype("<u8", copy=False).view("<u4")
    return words[::2], words[1::2]
