"""Hypothesis strategies for badly scaled, tied and degenerate data."""

import os

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

# A long run sets this, and gives each process its own --hypothesis-seed.
_N_EXAMPLES = os.environ.get("MLTRAINERS_EXAMPLES")
examples = settings(max_examples=int(_N_EXAMPLES or 60), derandomize=not _N_EXAMPLES)

seeds = st.integers(0, 2**32 - 1)
scales = st.sampled_from([1.0, 1.0, 1e-12, 1e-6, 1e-3, 1e3, 1e12])
offsets = st.sampled_from([0.0, 0.0, 0.0, 5.0, -1e4])

_COLUMNS = {
    "normal": lambda rng, X: rng.normal(size=len(X)),
    "heavy-tailed": lambda rng, X: rng.lognormal(0, 3, len(X)),
    "low cardinality": lambda rng, X: rng.integers(-2, 3, len(X)),
    "medium cardinality": lambda rng, X: rng.integers(0, 40, len(X)),
    "rare indicator": lambda rng, X: rng.random(len(X)) < 0.03,
    "sparse": lambda rng, X: rng.normal(size=len(X)) * (rng.random(len(X)) < 0.3),
    "constant": lambda rng, X: 3.0,
    "duplicate": lambda rng, X: X[:, 0],
}
_LAYOUTS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": lambda X: X[::-1].copy()[::-1],
    "big-endian": lambda X: X.astype(X.dtype.newbyteorder(">")),
}
_WEIGHTS = {
    "none": lambda rng, n: None,
    "whole": lambda rng, n: rng.integers(1, 4, n),
    "uneven": lambda rng, n: rng.uniform(0.1, 3, n),
    "some zero": lambda rng, n: np.append(rng.random(n - 1) * (rng.random(n - 1) < 0.6), 1.0),
    "extreme": lambda rng, n: 10 ** rng.uniform(-8, 8, n),
    "tiny": lambda rng, n: rng.uniform(1, 2, n) * 1e-150,
    "huge": lambda rng, n: rng.uniform(1, 2, n) * 1e150,
}
weight_kinds = st.sampled_from(["none", "none", *_WEIGHTS])


def make_weights(kind, rng, n_rows):
    return _WEIGHTS[kind](rng, n_rows)


@st.composite
def draw_features(draw, rng, n_rows, missing_fraction=0.0):
    """Return read-only X of any dtype and memory layout, and a noisy function of its columns."""
    kinds = draw(st.lists(st.sampled_from(list(_COLUMNS)), min_size=1, max_size=9))
    X = np.zeros((n_rows, len(kinds)))
    for index, kind in enumerate(kinds):
        X[:, index] = _COLUMNS[kind](rng, X)
    signal = np.tanh(X) @ rng.normal(size=len(kinds)) + 0.3 * rng.normal(size=n_rows)
    dtype = draw(st.sampled_from([np.float64, np.float64, np.float32, np.int32]))
    if dtype == np.int32 and not missing_fraction:
        X = np.clip(3 * X, -1e6, 1e6).astype(dtype)
    else:
        X = (X + [draw(offsets) for _ in kinds]) * [draw(scales) for _ in kinds]
        is_missing = rng.random(X.shape) < missing_fraction * rng.integers(0, 2, len(kinds))
        X = np.where(is_missing, np.nan, X)
        X = X.astype(np.float32 if dtype == np.float32 else float)
    X = _LAYOUTS[draw(st.sampled_from(list(_LAYOUTS)))](X)
    X.flags.writeable = False
    return X, signal
