import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mltrainers.kernels.tree.quantiles import QuantileSearch, find_ranks
from mltrainers.tree.leaf_distributions import NO_LEAF, RankedTargets
from mltrainers.tree.quantile_search import find_quantiles

QUANTILES = np.array([0, 0.1237, 0.5003, 0.9491, 1])


def make_leaves(n_distinct):
    """Return 9 distributions, of which the last is empty, with each row's rank, leaf and weight."""
    rng = np.random.default_rng(0)
    ranked = RankedTargets(rng.integers(n_distinct, size=2000).astype(float))
    leaves, weights = rng.integers(8, size=2000), rng.uniform(1, 2, 2000)
    distributions = ranked.compute_distributions(np.arange(2000), leaves, weights, 9)
    return distributions, ranked.ranks, leaves, weights


@pytest.mark.parametrize("max_merged", [0, 10**6], ids=["bisect", "merge"])
@pytest.mark.parametrize("n_distinct", [1, 7, 10**6])
def test_ranks_match_numpy_weighted_quantile(n_distinct, max_merged):
    distributions, ranks, row_leaves, weights = make_leaves(n_distinct)
    leaves = np.array([[0, 1, 2], [7, NO_LEAF, 8], [3, 3, 5], [8, NO_LEAF, NO_LEAF]])
    search = QuantileSearch.allocate(
        distributions.offsets, distributions.entries, leaves, QUANTILES, max_merged
    )
    find_ranks(search)
    probabilities = weights / np.bincount(row_leaves, weights)[row_leaves]
    for mixture, actual in zip(leaves[:-1], search.ranks, strict=False):
        masses = (row_leaves[:, None] == mixture).sum(axis=1) * probabilities
        rows = masses > 0
        expected = np.quantile(ranks[rows], QUANTILES, weights=masses[rows], method="inverted_cdf")
        assert_array_equal(actual, expected)
    assert_array_equal(search.ranks[-1], -1)


@pytest.mark.parametrize(
    ("leaves", "quantile"),
    [([[9]], 0.5), ([[-2]], 0.5), ([0], 0.5), ([[]], 0.5), ([[0]], 1.5), ([[0]], np.nan)],
)
def test_invalid_request_raises(backend, leaves, quantile):
    with pytest.raises(ValueError, match=r"^(leaves|quantiles) "):
        find_quantiles(make_leaves(7)[0], np.array(leaves, int), np.array([quantile]), None, 1)
