"""Shapley values by enumeration of all coalitions."""

from itertools import product
from math import comb

import numpy as np


def compute_shapley_values(compute_value, n_players):
    """``compute_value`` takes a boolean mask of players. Players are the first axis."""
    values = {
        mask: compute_value(np.array(mask)) for mask in product([False, True], repeat=n_players)
    }
    return np.array(
        [
            sum(
                (values[*mask[:player], True, *mask[player + 1 :]] - value)
                / (n_players * comb(n_players - 1, sum(mask)))
                for mask, value in values.items()
                if not mask[player]
            )
            for player in range(n_players)
        ]
    )


def compute_conditional_mean(tree, X, is_known, node=0):
    """Follow the splits on known features, and average the others by weight."""
    left, right = tree.children_left[node], tree.children_right[node]
    if left < 0:
        return np.tile(tree.value[node].ravel(), (len(X), 1))
    column, weights = X[:, [tree.feature[node]]], tree.weighted_n_node_samples
    fraction = weights[left] / weights[node]
    if is_known[tree.feature[node]]:
        goes_left = column.astype(np.float64) <= tree.threshold[node]
        fraction = np.where(np.isnan(column), tree.missing_go_to_left[node], goes_left)
    means = [compute_conditional_mean(tree, X, is_known, child) for child in (left, right)]
    return fraction * means[0] + (1 - fraction) * means[1]


def enumerate_forest_values(trees, X, feature_players):
    """Return shape (n_rows, n_players, n_values), for float32 X."""

    def compute_value(mask):
        means = [compute_conditional_mean(tree.tree_, X, mask[feature_players]) for tree in trees]
        return np.mean(means, axis=0)

    return compute_shapley_values(compute_value, max(feature_players) + 1).swapaxes(0, 1)
