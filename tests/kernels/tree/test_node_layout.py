import numpy as np
from numpy.testing import assert_array_equal

from mltrainers.kernels.tree import node_layout


def test_test_field_round_trips_largest_feature():
    features, flags = np.array([0, 5, 2**30 - 2], np.int32), np.array([1, 0, 1], np.int32)
    tests = node_layout.pack_test(features, flags)
    assert_array_equal(node_layout.get_feature(tests), features)
    assert_array_equal(node_layout.get_missing_go_to_left(tests), flags)


def test_fields_match_saved_format():
    splits = np.array([[7, np.float32(1.5).view(np.int32), 1, -3]], np.int32)
    assert node_layout.get_thresholds(splits).tolist() == [1.5]
    assert node_layout.get_children(splits).tolist() == [[1, -3]]
    assert splits[0, node_layout.get_child_field(np.array([1, 0]))].tolist() == [1, -3]
    assert (node_layout.encode_leaf(2), node_layout.decode_leaf(-3)) == (-3, 2)


def test_root_of_single_leaf_tree_is_leaf():
    assert node_layout.get_root(np.array([1, 2, 9])).tolist() == [node_layout.encode_leaf(0), 0, 0]


def test_renumber_children_matches_where():
    rng = np.random.default_rng(0)
    children = rng.integers(-(2**30), 2**30, 100, np.int32)
    first_split, first_leaf = rng.integers(2**40, size=(2, 100))
    expected = np.where(children >= 0, first_split + children, first_leaf - 1 - children)
    assert_array_equal(node_layout.renumber_children(children, first_split, first_leaf), expected)
