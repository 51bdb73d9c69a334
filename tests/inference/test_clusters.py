import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from mltrainers.inference.autocorrelation import compute_hac_meat
from mltrainers.inference.clusters import InMemoryClusters, Scores, compute_cluster_meat
from mltrainers.inference.groups import read_groups
from mltrainers.solvers import group_sums
from mltrainers.solvers.row_source import InMemoryRows

FIRM, YEAR = np.random.default_rng(0).integers([[30], [7]], size=(2, 1500))
NAMES = [f"firm {code}" for code in FIRM]


@pytest.fixture(autouse=True)
def use_small_tables(monkeypatch):
    monkeypatch.setattr(group_sums, "_TABLE_VALUES", 1)
    monkeypatch.setattr(group_sums, "_MIN_TABLE_ROWS", 100)


def get_scores(block):
    return Scores(block.X, block.y)


def make_scores(n_outputs):
    rng = np.random.default_rng(1)
    X, residuals = rng.normal(size=(len(FIRM), 4)), rng.normal(size=(len(FIRM), n_outputs))
    design = np.column_stack([X, np.ones(len(X))])
    transform = rng.normal(size=(5 * n_outputs, 3))
    scores = np.hstack([design * column[:, None] for column in residuals.T]) @ transform
    return X, residuals, transform, scores


@pytest.mark.parametrize("to_format", [np.asarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize("n_outputs", [1, 3])
def test_two_way_meat_equals_sum_over_pairs(backend, to_format, n_outputs):
    X, residuals, transform, scores = make_scores(n_outputs)
    groupings = [column.grouping for column in read_groups([FIRM, YEAR], len(X))]
    clusters = InMemoryClusters(InMemoryRows(to_format(X), residuals, None, 2), groupings)
    terms = clusters.sum_scores(get_scores, n_outputs, backend)
    meat = compute_cluster_meat(terms, transform, 2, uses_min_count=True)
    shares_cluster = (FIRM[:, None] == FIRM) | (YEAR[:, None] == YEAR)
    assert meat.n_clusters == (30, 7)
    assert_allclose(meat.matrix, 7 / 6 * scores.T @ shares_cluster @ scores, rtol=1e-10)


@pytest.mark.parametrize("max_lags", [0, 1, 12, 1499])
def test_hac_meat_equals_bartlett_sum_over_pairs(backend, max_lags):
    X, residuals, transform, scores = make_scores(1)
    lags = np.abs(np.subtract.outer(np.arange(len(X)), np.arange(len(X))))
    expected = scores.T @ np.maximum(1 - lags / (max_lags + 1), 0) @ scores
    serial, parallel = (
        compute_hac_meat(
            InMemoryRows(X, residuals, None, n), get_scores, transform, max_lags, backend
        )
        for n in (1, 3)
    )
    assert_allclose(serial, expected, rtol=1e-10)
    assert_array_equal(serial, parallel)


@pytest.mark.parametrize(
    "groups",
    [
        FIRM.tolist(),
        FIRM[:, None],
        FIRM + 2**60,
        (FIRM + 2**60).tolist(),
        FIRM / 3,
        FIRM.astype("M8[D]"),
        NAMES,
        np.array(NAMES),
        np.array(NAMES, "S"),
        [code if code % 2 else str(code + 1) for code in FIRM.tolist()],
        pd.Series(NAMES),
        pd.Index(NAMES),
        pd.Series(FIRM + 2**60, dtype="Int64"),
        pd.Series(list(zip(FIRM // 5, FIRM % 5, strict=True))),
        pd.Categorical(FIRM, range(-5, 40)),
        pd.DataFrame({"firm": NAMES}),
        pl.Series(NAMES),
        pl.DataFrame({"firm": FIRM}),
        pa.array(NAMES),
        pa.chunked_array([FIRM[:9], FIRM[9:]]),
    ],
    ids=lambda groups: type(groups).__name__,
)
def test_groups_of_any_dtype_give_the_same_partition(groups):
    ((grouping, labels),) = read_groups(groups, len(FIRM))
    assert grouping.n_groups == len(labels) == 30
    assert_array_equal(pd.factorize(grouping.codes)[0], pd.factorize(FIRM)[0])


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([1.0, np.nan, 2.0], "1 missing value"),
        (["a", None, "b"], "1 missing value"),
        (np.array([1, "NaT", 2], "M8[D]"), "1 missing value"),
        ([1, 2], "each of the 3 rows"),
        ([{}, {}, {}], "hashable"),
        (np.eye(3), "1 or 2 columns"),
        (np.zeros((3, 1, 1)), "1-D or 2-D"),
        ("abc", "1-D or 2-D"),
        (3, "1-D or 2-D"),
    ],
)
def test_invalid_groups_are_rejected(groups, message):
    with pytest.raises(ValueError, match=message):
        read_groups(groups, 3)
