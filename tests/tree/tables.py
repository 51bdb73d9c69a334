"""Node tables, and a traversal of them in plain Python."""

import numpy as np

from tests.forest.datasets import make_dataset, make_forest


def make_table(kind, missing=0.0, **parameters):
    X, y = make_dataset(kind, missing=missing)
    return make_forest(kind, backend="sklearn", **parameters).fit(X, y)._table


def find_leaves(table, X):
    """Return shape (n_trees, n_rows), decoding the saved format independently of node_layout."""
    leaves, X = np.empty((table.n_trees, len(X)), int), X.astype(np.float32)
    for tree in range(table.n_trees):
        splits = table.slice_trees(tree, tree + 1).splits
        records = list(zip(splits.tolist(), splits[:, 1].view(np.float32).tolist(), strict=True))
        for row, values in enumerate(X.tolist()):
            node = 0 if records else -1
            while node >= 0:
                (test, _, left, right), threshold = records[node]
                value = values[test // 2]
                node = left if (test % 2 if value != value else value <= threshold) else right
            leaves[tree, row] = -1 - node
    return leaves
