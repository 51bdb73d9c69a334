"""A node table as the attributes of ONNX's ``TreeEnsembleRegressor``.

The node ids of each tree number its splits first, then its leaves. The attributes are computed for
a batch of trees at a time and appended to the finished model, so they are in memory only once.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from onnx import AttributeProto, NodeProto, TensorProto

from mltrainers.array_types import FloatArray
from mltrainers.tree.node_table import NodeTable

type Attributes = dict[str, NDArray[np.number]]

# ``Attributes`` holds ``nodes_modes`` as indices into this tuple.
_MODES = (b"LEAF", b"BRANCH_LEQ")
_FLOAT64_WEIGHTS = "target_weights_as_tensor"
# The smallest integers whose protobuf varints take 2, 3, 4 and 5 bytes.
_VARINT_BOUNDS = [2**7, 2**14, 2**21, 2**28]


class TreeEnsemble:
    """The operator returns the sum over the trees of ``(value - offset) / scale``, as float32."""

    def __init__(self, table: NodeTable, *, is_classifier: bool) -> None:
        self.table = table
        self.offset, self.scale = np.zeros(table.n_values), np.ones(table.n_values)
        # Votes add up exactly in float32, which is a few percent faster. Class fractions do not,
        # and their rounding errors would break ties between classes.
        self.sums_in_float64 = is_classifier and any(
            (batch.values != batch.values.round()).any() for batch in table.iter_batches()
        )
        if not is_classifier:
            self.offset, self.scale = _compute_offset_and_scale(table.values)

    def count_bytes(self) -> int:
        """Return the size of the attributes' values in a serialized model."""
        return sum(
            _count_bytes(name, values)
            for make_attributes in (_make_node_attributes, self._make_leaf_attributes)
            for batch, first_tree in self._iter_batches()
            for name, values in make_attributes(batch, first_tree).items()
        )

    def write_attributes(self, node: NodeProto) -> None:
        """Add the ``nodes_*`` and ``target_*`` attributes to ``node``."""
        # One attribute at a time: protobuf grows only its latest allocation in place, and keeps
        # every outgrown copy of the others, which doubles the memory.
        for make_attributes in (_make_node_attributes, self._make_leaf_attributes):
            for name in make_attributes(self.table.slice_trees(0, 1), 0):
                field = node.attribute.add(name=name)
                chunks = (make_attributes(*batch)[name] for batch in self._iter_batches())
                if name == "nodes_modes":  # Each string is an allocation, so append only once.
                    _append_values(field, np.concatenate(list(chunks)))
                for chunk in chunks:
                    _append_values(field, chunk)

    def _iter_batches(self) -> Iterator[tuple[NodeTable, int]]:
        """Yield each batch of trees, and the index of its first tree."""
        first_tree = 0
        for batch in self.table.iter_batches():
            yield batch, first_tree
            first_tree += batch.n_trees

    def _make_leaf_attributes(self, batch: NodeTable, first_tree: int) -> Attributes:
        trees, leaves = batch.enumerate_leaves()
        values = (batch.get_leaf_values(trees, leaves) - self.offset) / self.scale
        is_listed = values != 0
        is_listed[:, 0] |= ~is_listed.any(axis=1)  # Every leaf needs an entry.
        rows, columns = np.nonzero(is_listed)
        return {
            "target_treeids": first_tree + trees[rows],
            "target_nodeids": (leaves + batch.leaf_counts[trees] - 1)[rows],
            "target_ids": columns,
            _FLOAT64_WEIGHTS if self.sums_in_float64 else "target_weights": values[is_listed],
        }


def _compute_offset_and_scale(values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Map each column into [-2, 2], where float32 neither overflows nor loses it to an offset."""
    minimum, maximum = values.min(axis=0), values.max(axis=0)
    offset = np.zeros_like(minimum).clip(minimum, maximum)
    exponents = np.frexp(np.maximum(maximum - offset, offset - minimum))[1]
    return offset, np.ldexp(1.0, exponents - 1)  # Division by a power of two is exact.


def _make_node_attributes(batch: NodeTable, first_tree: int) -> Attributes:
    split_counts, offsets = batch.leaf_counts - 1, batch.node_offsets
    trees = np.repeat(np.arange(batch.n_trees), np.diff(offsets))
    node_ids = np.arange(len(trees)) - offsets[trees]
    is_split = node_ids < split_counts[trees]
    children = batch.renumber_children(np.zeros_like(split_counts), split_counts)

    def expand_to_nodes(split_values: NDArray[np.number]) -> NDArray[np.number]:
        values = np.zeros(len(trees), split_values.dtype)
        values[is_split] = split_values
        return values

    return {
        "nodes_modes": is_split.view(np.uint8),  # First, since writing it needs a temporary list.
        "nodes_values": expand_to_nodes(batch.thresholds),
        "nodes_treeids": first_tree + trees,
        "nodes_nodeids": node_ids,
        "nodes_featureids": expand_to_nodes(batch.features),
        "nodes_missing_value_tracks_true": expand_to_nodes(batch.missing_go_to_left),
        "nodes_truenodeids": expand_to_nodes(children[:, 0]),
        "nodes_falsenodeids": expand_to_nodes(children[:, 1]),
    }


def _append_values(field: AttributeProto, values: NDArray[np.number]) -> None:
    if field.name == "nodes_modes":
        field.type = AttributeProto.STRINGS
        field.strings.extend(map(_MODES.__getitem__, values.tobytes()))
    elif field.name == _FLOAT64_WEIGHTS:
        field.type, field.t.data_type = AttributeProto.TENSOR, TensorProto.DOUBLE
        field.t.double_data.extend(values.tolist())
        field.t.dims[:] = [len(field.t.double_data)]
    elif values.dtype.kind == "f":
        field.type = AttributeProto.FLOATS
        field.floats.extend(values.tolist())
    else:
        field.type = AttributeProto.INTS
        field.ints.extend(values.tolist())


def _count_bytes(name: str, values: NDArray[np.number]) -> int:
    """Outside a tensor, each value has a tag byte, and each string a length byte too."""
    if name == "nodes_modes":
        return sum((2 + len(mode)) * int((values == i).sum()) for i, mode in enumerate(_MODES))
    if name == _FLOAT64_WEIGHTS:
        return 8 * len(values)
    if values.dtype.kind == "f":
        return 5 * len(values)
    return 2 * len(values) + sum(int(np.count_nonzero(values >= b)) for b in _VARINT_BOUNDS)
