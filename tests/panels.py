"""Small panels with each structure that affects a fixed-effects fit."""

import numpy as np


def draw_codes(*n_groups, n_rows=600):
    rng = np.random.default_rng(0)
    return [rng.integers(count, size=n_rows) for count in n_groups]


def make_chain(n_firms):
    """Workers of 4 rows, each of whom moves once, to the next firm."""
    worker = np.arange(4 * n_firms) // 4
    return [worker, worker + np.arange(4 * n_firms) % 2]


def _make_nested():
    worker, year = draw_codes(60, 6)
    return [worker // 6, worker, year]


def _make_disconnected():
    worker, firm = draw_codes(60, 4)
    return [worker, firm + 4 * (worker % 3)]


PANELS = {
    "one": lambda: draw_codes(40),
    "two": lambda: draw_codes(12, 50),
    "three": lambda: draw_codes(50, 12, 5),
    "singletons": lambda: draw_codes(220, 130),
    "nested": _make_nested,
    "disconnected": _make_disconnected,
    "chain": lambda: make_chain(120),
    "chain and years": lambda: [*make_chain(120), *draw_codes(3, n_rows=480)],
}


def make_regression(codes):
    """Return X, y and weights. X is correlated with the effects, and y is heteroskedastic."""
    rng, n_rows = np.random.default_rng(1), len(codes[0])
    effects = sum(rng.normal(size=column.max() + 1)[column] for column in codes)
    X = rng.normal(size=(n_rows, 3)) + np.outer(effects, [0.5, 0.0, -1.0]) + [0.0, 50.0, 1.0]
    y = X @ [1.0, -2.0, 0.5] + effects + rng.normal(size=n_rows) * (1 + np.abs(X[:, 0]))
    return X, y, rng.uniform(0.2, 3.0, n_rows)


def make_indicator_matrix(codes):
    return np.hstack([column[:, None] == np.unique(column) for column in codes]).astype(float)
