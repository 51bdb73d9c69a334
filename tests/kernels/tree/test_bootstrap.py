"""The kernel's bootstraps against NumPy's generator."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.kernels.tree.workspaces import get_node_samples, make_root_workspace, make_training_data


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("n_samples", "n_draws"), [(1, 1), (64, 20), (65, 3000), (2000, 2000)])
def test_root_samples_match_random_state(n_samples, n_draws, is_weighted):
    rng, seed = np.random.default_rng(0), 2**31 - 2
    weights = rng.exponential(size=n_samples) * (np.arange(n_samples) % 3 < 2)
    X, y = np.zeros((n_samples, 1)), rng.normal(size=n_samples)
    data = make_training_data(X, y, weights=weights if is_weighted else None, n_draws=n_draws)
    workspace = make_root_workspace(data, seed)

    p = weights / weights.sum() if is_weighted else None
    expected = np.unique_counts(np.random.RandomState(seed).choice(n_samples, n_draws, p=p))
    samples, counts = get_node_samples(workspace, 0)
    assert_array_equal(samples, np.sort(expected.values))
    assert_array_equal(counts, expected.counts[np.argsort(expected.values)])
    assert workspace.nodes[0]["sum_targets"] == pytest.approx(counts @ y[samples])
