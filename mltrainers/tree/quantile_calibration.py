"""Fit the leaf distributions of a grown forest, and calibrate its quantiles out of bag."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mltrainers.array_types import FloatArray, Matrix
from mltrainers.kernels.tree.node_layout import TOTAL_MASS
from mltrainers.parallel import parallel_map, resolve_n_threads
from mltrainers.persistence import QUANTILE_MODEL_KEYS, State, load_fields, rename_to_keys, require
from mltrainers.tree.bootstrap import BootstrapSampler
from mltrainers.tree.integrity import load_array
from mltrainers.tree.leaf_distributions import (
    IntArray,
    LeafDistributions,
    RankedTargets,
    concatenate_distributions,
    is_sorted,
)
from mltrainers.tree.node_table import NodeTable
from mltrainers.tree.predictor import ForestPredictor
from mltrainers.tree.training_data import TrainingData

# With this many rows, the coverage of a 90% interval has a standard error of 0.3 points.
_MAX_CALIBRATION_ROWS = 10_000
# Uniform pseudo-observations, which shrink the calibration of small data toward the identity.
_N_PRIOR_OBSERVATIONS = 50
_MAX_TRAVERSALS_PER_BATCH = 2**23
# With fewer rows, NumPy's calls are so short that threads mostly wait for the GIL.
_MIN_ROWS_FOR_THREADS = 8000


class QuantileModel(NamedTuple):
    """What the quantiles of one output need in addition to the trees."""

    distributions: LeafDistributions
    #: Ascending from 0 to 1: the quantiles to evaluate for evenly spaced requested quantiles.
    calibrated_quantiles: FloatArray

    def calibrate(self, quantiles: FloatArray) -> FloatArray:
        """Interpolate ``calibrated_quantiles``. The result is monotonic despite rounding."""
        knots = self.calibrated_quantiles
        positions = quantiles * (len(knots) - 1)
        indices = positions.astype(np.intp)
        low, high = knots[indices], knots.take(indices + 1, mode="clip")
        return np.minimum(low + (positions - indices) * (high - low), high)

    def to_state(self) -> State:
        """Return the saved record."""
        fields = {**self._asdict(), "distributions": self.distributions.to_state()}
        return rename_to_keys(fields, QUANTILE_MODEL_KEYS)

    @classmethod
    def from_state(cls, state: State, n_leaves: int) -> QuantileModel:
        """Invert :meth:`to_state` for trees with ``n_leaves`` leaves, or raise ``ValueError``."""
        fields = load_fields(state, QUANTILE_MODEL_KEYS)
        knots = load_array(fields["calibrated_quantiles"], "calibrated_quantiles", np.float64)
        has_ends = knots.ndim == 1 and len(knots) > 1 and knots[0] == 0 and knots[-1] == 1
        require(has_ends and is_sorted(knots), "calibrated_quantiles does not ascend from 0 to 1")
        return cls(LeafDistributions.from_state(fields["distributions"], n_leaves), knots)


def fit_quantile_models(
    data: TrainingData,
    X: Matrix,
    table: NodeTable,
    seeds: IntArray,
    calibrate: bool,
    backend: str | None,
    n_jobs: int | None,
    *,
    stale_seeds: ArrayLike = (),
) -> list[QuantileModel]:
    """Return a model for each output. ``X`` is ``data.X`` in the form that the predictor takes.

    Trees with ``stale_seeds`` were grown with another sampler. Their out-of-bag rows are unknown,
    so the calibration excludes them.
    """
    sampler, n_rows = data.sampler, data.sampler.n_rows
    is_calibrated = calibrate and sampler.n_draws
    calibration_rows = _select_calibration_rows(sampler) if is_calibrated else np.empty(0, np.int64)
    builders = [_ModelBuilder(y, calibration_rows) for y in data.targets.T]
    n_threads = resolve_n_threads(n_jobs) if n_rows >= _MIN_ROWS_FOR_THREADS else 1
    is_stale = np.isin(seeds, stale_seeds)

    def process_tree(item: tuple[int, NDArray[np.int32]]) -> list[_TreeResult]:
        tree, leaves = item[0], item[1].astype(np.int64)
        weights = data.compute_tree_weights(seeds[tree])
        weights = np.ones(n_rows) if weights is None else weights
        oob_indices = np.flatnonzero((weights[calibration_rows] == 0) & ~is_stale[tree])
        n_leaves = table.leaf_counts[tree]
        return [builder.process(leaves, weights, n_leaves, oob_indices) for builder in builders]

    batch_size = max(_MAX_TRAVERSALS_PER_BATCH // n_rows, n_threads)
    for start in range(0, table.n_trees, batch_size):
        batch = table.slice_trees(start, min(start + batch_size, table.n_trees))
        items = list(enumerate(ForestPredictor(batch).predict_leaves(X, backend, n_jobs), start))
        for results in parallel_map(process_tree, items, n_threads):
            for builder, result in zip(builders, results, strict=True):
                builder.add(result)
    return [builder.build() for builder in builders]


def _select_calibration_rows(sampler: BootstrapSampler) -> IntArray:
    """Draw a stratified sample: one row from each equal interval of the cumulative weight."""
    count = min(sampler.n_rows, _MAX_CALIBRATION_ROWS)
    positions = (np.arange(count) + np.random.default_rng(0).random(count)) / count
    if sampler.weights is None:
        return (positions * sampler.n_rows).astype(np.int64)
    return sampler.cdf.searchsorted(positions, side="right")


class _TreeResult(NamedTuple):
    distributions: LeafDistributions
    #: The indices, among the calibration rows, of those that are out of bag for this tree.
    oob_indices: IntArray
    #: Shape (3, n_oob): the mass of each one's leaf below its target, up to it, and in total.
    masses: IntArray


class _ModelBuilder:
    """Accumulates the trees of one output. Only :meth:`process` may run on several threads."""

    def __init__(self, y: FloatArray, calibration_rows: IntArray) -> None:
        self._ranked, self._calibration_rows = RankedTargets(y), calibration_rows
        self._trees: list[LeafDistributions] = []
        self._masses = np.zeros((3, len(calibration_rows)), np.int64)

    def process(
        self, leaves: IntArray, weights: FloatArray, n_leaves: int, oob_indices: IntArray
    ) -> _TreeResult:
        in_bag = np.flatnonzero(weights > 0)
        tree = self._ranked.compute_distributions(in_bag, leaves[in_bag], weights[in_bag], n_leaves)
        oob_rows = self._calibration_rows[oob_indices]
        oob_leaves, ranks = leaves[oob_rows], self._ranked.ranks[oob_rows]
        below, up_to = tree.compute_cdf(oob_leaves[:, None], np.column_stack([ranks - 1, ranks])).T
        total = TOTAL_MASS * (tree.offsets[oob_leaves + 1] > tree.offsets[oob_leaves])
        # The copy does not retain the cached search keys.
        return _TreeResult(replace(tree), oob_indices, np.array([below, up_to, total]))

    def add(self, result: _TreeResult) -> None:
        self._trees.append(result.distributions)
        self._masses[:, result.oob_indices] += result.masses

    def build(self) -> QuantileModel:
        distributions = concatenate_distributions(self._trees)
        return QuantileModel(distributions, _compute_calibrated_quantiles(*self._masses))


def _compute_calibrated_quantiles(below: IntArray, up_to: IntArray, total: IntArray) -> FloatArray:
    """Return the sorted probability integral transforms of the out-of-bag targets.

    They are uniform for a calibrated model. Otherwise, their own quantile q is the quantile of
    the predicted distribution below which a fraction q of the targets lies.
    """
    if not total.any():
        return np.array([0.0, 1.0])
    # The CDF jumps at a tied target, so its transform is drawn uniformly from the jump.
    jitter = np.random.default_rng(1).random(len(below)) * (up_to - below)
    transforms = (below + jitter)[total > 0] / total[total > 0]
    return np.sort(np.concatenate([transforms, np.linspace(0, 1, _N_PRIOR_OBSERVATIONS)]))
