import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from mltrainers.solvers.grouping import Grouping, factorize_numbers
from mltrainers.solvers.primitives import get_group_primitives

CODES = np.random.default_rng(0).integers(700, size=3000)


@pytest.mark.parametrize(
    "values",
    [
        CODES,
        CODES - 350,
        CODES > 5,
        (CODES % 256 - 128).astype(np.int8),
        CODES * 10**15 - 2**62,
        np.where(CODES % 2, np.iinfo(np.int64).min, np.iinfo(np.int64).max),
        CODES.astype(np.uint64) + np.uint64(2**63),
        CODES.astype(np.float32),
        CODES.astype(">i4")[::-2],
        CODES / 7,
        np.array([0.0, -0.0, 0.5, np.inf, -np.inf, 1e300, 0.5]),
    ],
    ids=lambda values: str(values.dtype),
)
def test_factorize_numbers_equals_unique(values):
    grouping, labels = factorize_numbers(values)
    expected = np.unique(values, return_inverse=True, return_counts=True)
    for actual, reference in zip((labels, *grouping), expected, strict=True):
        assert_array_equal(actual, reference)


def test_nesting_and_intersection():
    fine, coarse, crossed = (factorize_numbers(v)[0] for v in (CODES, CODES // 9, np.sort(CODES)))
    assert fine.is_nested_in(coarse)
    assert fine.is_nested_in(fine)
    assert not coarse.is_nested_in(fine)
    assert not fine.is_nested_in(crossed)
    moved = Grouping.from_codes(np.where(np.arange(len(CODES)) == 5, 99, coarse.codes), 100)
    assert not fine.is_nested_in(moved)
    assert fine.is_nested_in(moved, weights := 1.0 * (moved.codes != 99))
    assert moved.count_weighted_groups(weights) == coarse.n_groups
    assert fine.intersect(crossed).n_groups == len(set(zip(CODES, np.sort(CODES), strict=True)))


def test_drop_empty_groups_keeps_order():
    grouping, present = Grouping.from_codes(np.array([4, 1, 4]), 6).drop_empty_groups()
    assert_array_equal(grouping.codes, [1, 0, 1])
    assert_array_equal(present, [1, 4])


@pytest.fixture(params=["sklearn", "numba"])
def primitives(request):
    return get_group_primitives(request.param)


@pytest.mark.parametrize("n_features", [0, 1, 3, 10])
@pytest.mark.parametrize(("dtype", "order"), [("f8", "C"), ("f8", "F"), ("f4", "C")])
@pytest.mark.parametrize("n_groups", [7, 900])
def test_table_primitives_equal_numpy_expressions(primitives, n_features, dtype, order, n_groups):
    rng = np.random.default_rng(0)
    X, y = (
        np.array(rng.normal(size=(150, n_features)), dtype, order=order),
        rng.normal(size=(150, 2)),
    )
    origin, scales, codes = rng.normal(size=n_features + 2), rng.random(150), CODES[:150] % n_groups
    expected = np.zeros((150, primitives.get_table_width(len(origin))))
    expected[:, : len(origin)] = np.hstack([X, y]) - origin
    assert_array_equal(table := primitives.pack_rows(X, y, origin), expected)
    scaled = expected * scales[:, None]
    sums, expected_sums = np.ones((2, n_groups, table.shape[1]))
    primitives.add_group_sums(table, scales, codes, sums)
    np.add.at(expected_sums, codes, scaled)
    assert_allclose(sums, expected_sums, atol=1e-13)
    for window in (1, 4, 200):
        moving = np.transpose([np.convolve(column, np.ones(window)) for column in scaled.T])
        assert_allclose(primitives.compute_moving_sums(table, scales, window), moving, atol=1e-12)
    primitives.subtract_group_rows(table, codes, sums)
    assert_array_equal(table, expected - sums[codes])


@pytest.mark.parametrize("has_weights", [False, True])
def test_sparse_primitives_equal_scipy(primitives, has_weights):
    rng = np.random.default_rng(0)
    first, second, weights = rng.integers(40, size=500), rng.integers(9, size=500), rng.random(500)
    matrix = primitives.cross_tabulate(first, second, (42, 9), weights if has_weights else None)
    expected = sparse.coo_array((weights**has_weights, (first, second)), (42, 9)).toarray()
    assert matrix.nnz == np.count_nonzero(expected)
    assert_allclose(matrix.toarray(), expected)
    for transpose, dense in ((False, expected), (True, expected.T)):
        table = rng.normal(size=(dense.shape[1], 8))
        assert_allclose(primitives.multiply_sparse(matrix, table, transpose), dense @ table)


def test_components_are_labeled_by_smallest_node(primitives):
    first, second = np.array([3, 1, 2, 0, 3]), np.array([0, 1, 1, 2, 2])
    assert_array_equal(primitives.label_components(first, second, (4, 4)), [0, 1, 1, 0, 0, 1, 0, 7])


@pytest.mark.parametrize("code", [-1, 3])
def test_kernels_reject_codes_out_of_range(code):
    kernels, codes, table = get_group_primitives("numba"), np.array([0, code]), np.zeros((2, 4))
    for call in (
        lambda: kernels.add_group_sums(table, None, codes, np.zeros((3, 4))),
        lambda: kernels.subtract_group_rows(table, codes, np.zeros((3, 4))),
        lambda: kernels.cross_tabulate(codes, codes, (3, 3), None),
        lambda: kernels.label_components(codes, codes, (3, 3)),
    ):
        with pytest.raises(ValueError, match=r"outside range\(3\)"):
            call()
