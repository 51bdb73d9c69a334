"""Keep the trees out of the graph until skl2onnx, which copies it several times, has finished."""

from collections.abc import Callable
from contextvars import ContextVar

from onnx import ModelProto, NodeProto

from mltrainers.onnx.tree_attributes import TreeEnsemble

#: The largest message that protobuf serializes.
MAX_MODEL_BYTES = 2**31 - 1
# An upper bound on the names and headers of one operator's attributes.
_ATTRIBUTE_HEADER_BYTES = 512

_deferred: ContextVar[dict[str, TreeEnsemble]] = ContextVar("deferred_trees")


def attach_trees(node: NodeProto, ensemble: TreeEnsemble) -> None:
    """Give ``node`` its trees: at the end of :func:`convert_with_trees`, or else at once."""
    if (ensembles := _deferred.get(None)) is None:
        ensemble.write_attributes(node)
    else:
        ensembles[node.name] = ensemble


def convert_with_trees(convert: Callable[[], ModelProto]) -> ModelProto:
    """Call ``convert``, check the model's final size, and write the attached trees."""
    ensembles: dict[str, TreeEnsemble] = {}
    with _deferred.set(ensembles):
        model = convert()
    n_bytes = model.ByteSize()
    n_bytes += sum(e.count_bytes() + _ATTRIBUTE_HEADER_BYTES for e in ensembles.values())
    if n_bytes > MAX_MODEL_BYTES:
        n_nodes = sum(int(ensemble.table.node_offsets[-1]) for ensemble in ensembles.values())
        raise ValueError(
            f"The ONNX model would take {n_bytes / 2**30:.2f} GiB for {n_nodes:,} tree nodes, but "
            f"protobuf's limit is 2 GiB, or about {n_nodes * MAX_MODEL_BYTES // n_bytes:,} nodes. "
            "Refit with a larger min_samples_leaf, or a smaller n_estimators, max_leaf_nodes or "
            "max_samples. pickle and joblib have no such limit."
        )
    for node in model.graph.node:
        if node.name in ensembles:
            ensembles[node.name].write_attributes(node)
    return model
