"""Random numbers: bootstraps that equal NumPy's for the same seed, and feature sampling."""

import numpy as np

from mltrainers.kernels.compiler.jit import inline, kernel
from mltrainers.kernels.compiler.struct import Span
from mltrainers.kernels.tree.workspace import Bootstrap, GrowerWorkspace, Node

# The parameters n and m of MT19937, the generator of ``numpy.random.RandomState``.
MT_STATE_SIZE, _MT_SHIFT = 624, 397
_LCG_MULTIPLIER, _LCG_INCREMENT = 6364136223846793005, 1442695040888963407


@inline
def draw_root_samples(workspace: GrowerWorkspace, seed: int, root: Node) -> None:
    """Assign to ``root`` the samples with a positive weight in the tree, in ascending order."""
    bootstrap, targets, n_outputs = workspace.bootstrap, workspace.targets, workspace.n_outputs
    samples, stats = workspace.sample_indices, workspace.sample_stats
    counts, weights, n_draws = bootstrap.counts, bootstrap.weights, bootstrap.n_draws
    has_weighted_targets = workspace.has_weighted_targets
    if n_draws:
        _draw_counts(bootstrap, seed)
    n_samples = 0
    sum_weights = sum_targets = 0.0
    for sample in range(workspace.data.n_samples):
        weight = float(counts[sample]) if n_draws else weights[sample]
        target = targets[sample * n_outputs] * (weight if has_weighted_targets else 1.0)
        samples[n_samples], stats[2 * n_samples], stats[2 * n_samples + 1] = sample, weight, target
        n_samples += weight > 0
        sum_weights += weight
        sum_targets += target
    root.start, root.n_samples = 0, n_samples
    root.sum_weights, root.sum_targets = sum_weights, sum_targets


@kernel
def draw_counts(bootstrap: Bootstrap, seed: int) -> None:
    """Fill ``bootstrap.counts``, for a caller that needs them before the tree is grown."""
    _draw_counts(bootstrap, seed)


@inline
def _draw_counts(bootstrap: Bootstrap, seed: int) -> None:
    counts, words = bootstrap.counts, bootstrap.random_words
    for sample in range(counts.size):
        counts[sample] = 0
    for i in range(MT_STATE_SIZE):
        bootstrap.mt_state[MT_STATE_SIZE + i] = seed
        seed = (1812433253 * (seed ^ (seed >> 30)) + i + 1) & 0xFFFFFFFF
    n_remaining = bootstrap.n_draws
    while n_remaining > 0:
        _generate_words(bootstrap.mt_state, words)
        if bootstrap.cdf.size:
            n_drawn = _convert_to_weighted_draws(words, bootstrap.cdf, bootstrap.guide_table)
        else:
            n_drawn = _convert_to_uniform_draws(words, counts.size)
        for i in range(min(n_drawn, n_remaining)):
            counts[words[i]] += 1
        n_remaining -= n_drawn


@inline
def _generate_words(state: Span[np.uint32], words: Span[np.uint32]) -> None:
    """Twist the state in the second half of ``state``, and temper it into ``words``."""
    for i in range(MT_STATE_SIZE):
        state[i] = state[MT_STATE_SIZE + i]
    for i in range(MT_STATE_SIZE):
        word = (state[i] & 0x80000000) | (state[i + 1] & 0x7FFFFFFF)
        state[MT_STATE_SIZE + i] = state[i + _MT_SHIFT] ^ (word >> 1) ^ (-(word & 1) & 0x9908B0DF)
    for i in range(MT_STATE_SIZE):
        word = state[MT_STATE_SIZE + i]
        word ^= word >> 11
        word ^= (word << 7) & 0x9D2C5680
        word ^= (word << 15) & 0xEFC60000
        words[i] = word ^ (word >> 18)


@inline
def _convert_to_uniform_draws(words: Span[np.uint32], n_samples: int) -> int:
    """Mask and reject in place, as ``RandomState.randint`` does. Return the number of draws."""
    mask = n_accepted = 0
    while mask < n_samples - 1:
        mask = 2 * mask + 1
    for i in range(MT_STATE_SIZE):
        sample = words[i] & mask
        words[n_accepted] = sample
        n_accepted += sample < n_samples
    return n_accepted


@inline
def _convert_to_weighted_draws(
    words: Span[np.uint32], cdf: Span[np.float64], guide_table: Span[np.int32]
) -> int:
    """Invert ``cdf`` in place, as ``RandomState.choice`` does. Return the number of draws."""
    for i in range(MT_STATE_SIZE // 2):
        uniform = ((words[2 * i] >> 5 << 26) + (words[2 * i + 1] >> 6)) / 2.0**53
        sample = guide_table[int(uniform * guide_table.size)]
        sample += cdf[sample] <= uniform  # The first step is too unpredictable for a branch.
        while cdf[sample] <= uniform:
            sample += 1
        words[i] = sample
    return MT_STATE_SIZE // 2


@inline
def draw_integer(workspace: GrowerWorkspace, stop: int) -> int:
    """Draw from ``range(stop)``, with the upper half of a 64-bit linear congruential generator."""
    state = np.uint64(workspace.random_state) * np.uint64(_LCG_MULTIPLIER)
    state += np.uint64(_LCG_INCREMENT)
    workspace.random_state = state  # type: ignore[assignment]
    return (np.int64(state >> np.uint64(32)) * stop) >> 32  # type: ignore[return-value]
