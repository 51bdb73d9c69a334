"""The layout of a split record, shared by the kernels and by ``NodeTable``.

A split is ``SPLIT_SIZE`` int32 fields. A child reference is the index of a later split of the same
tree, or ``~leaf_index``. A value reference is a row of the tree's values, or ``~class_index`` for
a pure leaf. The generic functions take scalars or arrays, and kernels compile them with
``inline``; this module itself does not import Numba.
"""

from typing import overload

import numpy as np
from numpy.typing import NDArray

#: ``TEST`` packs the feature and ``missing_go_to_left``; ``THRESHOLD`` is the bits of a float32.
TEST, THRESHOLD, LEFT_CHILD, RIGHT_CHILD = range(4)
SPLIT_SIZE = 4

#: An entry of a leaf's target distribution is ``rank << RANK_SHIFT | cumulative_mass``.
RANK_SHIFT = 32
MASS_MASK = 2**RANK_SHIFT - 1
#: The fixed-point probability 1: the cumulative mass of a leaf's last entry.
TOTAL_MASS = 2**31


def pack_test[T: (int, NDArray[np.integer])](feature: T, missing_go_to_left: T) -> T:
    return 2 * feature + missing_go_to_left


def get_feature[T: (int, NDArray[np.integer])](test: T) -> T:
    return test >> 1


def get_missing_go_to_left[T: (int, NDArray[np.integer])](test: T) -> T:
    return test & 1


def encode_leaf[T: (int, NDArray[np.integer])](leaf_index: T) -> T:
    """Return the child reference of a leaf."""
    return ~leaf_index


def decode_leaf[T: (int, NDArray[np.integer])](child: T) -> T:
    """Return the leaf index of a child reference that is not a split."""
    return ~child


@overload
def is_split(child: int) -> bool: ...
@overload
def is_split(child: NDArray[np.integer]) -> NDArray[np.bool_]: ...
def is_split(child: int | NDArray[np.integer]) -> bool | NDArray[np.bool_]:
    return child >= 0


# Value references use the encoding of child references.
encode_pure_class, decode_pure_class, is_value_row = encode_leaf, decode_leaf, is_split


def get_root[T: (int, NDArray[np.integer])](n_leaves: T) -> T:
    """Return the reference of a tree's root: split 0, or leaf 0 if there is no split."""
    return (n_leaves > 1) * 1 - 1


def get_split_offset(split_index: int) -> int:
    """Return the index of a split's first field in the flattened records."""
    return SPLIT_SIZE * split_index


def get_child_field[T: (int, NDArray[np.integer])](goes_left: T) -> T:
    """Return ``LEFT_CHILD`` for 1 and ``RIGHT_CHILD`` for 0, without a branch."""
    return RIGHT_CHILD - goes_left


def get_children(splits: NDArray[np.int32]) -> NDArray[np.int32]:
    """View the left and right child references, with shape (n_splits, 2)."""
    return splits[:, LEFT_CHILD : RIGHT_CHILD + 1]


def get_thresholds(splits: NDArray[np.int32]) -> NDArray[np.float32]:
    """View the thresholds. A value less than or equal to its threshold goes left."""
    return splits.view(np.float32)[:, THRESHOLD]


def renumber_children(
    children: NDArray[np.integer],
    first_split: int | NDArray[np.integer],
    first_leaf: int | NDArray[np.integer],
) -> NDArray[np.integer]:
    """Convert child references to node indices.

    Split i becomes ``first_split + i`` and leaf i ``first_leaf + i``. The arguments broadcast.
    """
    leaf_mask = children >> 31  # All ones for a leaf; ``np.where`` is several times slower.
    return (children ^ leaf_mask) + first_split + (leaf_mask & (first_leaf - first_split))
