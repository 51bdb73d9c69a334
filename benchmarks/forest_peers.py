"""Each contender's forest behind scikit-learn's interface."""

from collections.abc import Callable
from importlib import import_module
from typing import Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.metrics import accuracy_score, r2_score

import mltrainers
from benchmarks.forest_cases import Dataset, Params

type Array = NDArray[np.number]
type Predictor = Callable[[Array], Array]

FOREST_SETTINGS = ("auto", "onedal")
PEERS = ("sklearnex", "scikit-learn", "ydf", "onnxruntime")
_PEER_MODULES = {"sklearnex": "sklearnex.ensemble", "scikit-learn": "sklearn.ensemble"}
# YDF's fast inference engines reject larger trees.
_YDF_MAX_FAST_NODES = 2**16


def make_forest(contender: str, dataset: Dataset, params: Params) -> BaseEstimator:
    class_name = "RandomForestClassifier" if dataset.is_classification else "RandomForestRegressor"
    if contender == "ydf":
        return YDFForest(dataset.is_classification, params)
    if contender in _PEER_MODULES:
        return getattr(import_module(_PEER_MODULES[contender]), class_name)(**params)
    return getattr(mltrainers, class_name)(**params, backend=contender)


class YDFForest:
    """YDF with our depth, leaf size and probability averaging, and no out-of-bag evaluation."""

    def __init__(self, is_classification: bool, params: Params) -> None:
        import ydf

        self.is_classification, self.n_threads = is_classification, params["n_jobs"]
        options: dict[str, object] = {}
        if feature_fraction := params.get("max_features", None if is_classification else 1.0):
            options["num_candidate_attributes_ratio"] = feature_fraction
        if max_leaf_nodes := params.get("max_leaf_nodes"):
            options |= {"growing_strategy": "BEST_FIRST_GLOBAL", "max_num_nodes": max_leaf_nodes}
        max_depth = params.get("max_depth")
        self.learner = ydf.RandomForestLearner(
            label="label",
            task=ydf.Task.CLASSIFICATION if is_classification else ydf.Task.REGRESSION,
            num_trees=params["n_estimators"],
            max_depth=max_depth + 1 if max_depth else -1,  # In YDF the root has depth 1.
            min_examples=params.get("min_samples_leaf", 1),
            winner_take_all=False,
            compute_oob_performances=False,
            num_threads=self.n_threads,
            **options,
        )

    def fit(self, X: Array, y: Array) -> Self:
        self.model = self.learner.train({"X": X.astype(np.float32), "label": y}, verbose=0)
        self.use_slow_engine = self.model.num_nodes() > _YDF_MAX_FAST_NODES * self.model.num_trees()
        return self

    def predict(self, X: Array) -> Array:
        outputs = self.model.predict(
            {"X": X.astype(np.float32)},
            num_threads=self.n_threads,
            use_slow_engine=self.use_slow_engine,
        )
        if not self.is_classification:
            return outputs
        class_indices = outputs.argmax(axis=1) if outputs.ndim == 2 else (outputs > 0.5).astype(int)
        return np.array(self.model.label_classes(), int)[class_indices]

    def score(self, X: Array, y: Array) -> float:
        return (accuracy_score if self.is_classification else r2_score)(y, self.predict(X))


def _serialize_forest(forest: BaseEstimator) -> bytes:
    """Build the ONNX operator directly, since skl2onnx takes minutes on the larger forests."""
    from onnx import TensorProto, helper

    trees = [estimator.tree_ for estimator in forest.estimators_]

    def concatenate_field(name: str) -> Array:
        return np.concatenate([getattr(tree, name) for tree in trees])

    tree_ids = np.repeat(np.arange(len(trees)), [tree.node_count for tree in trees])
    node_ids = np.concatenate([np.arange(tree.node_count) for tree in trees])
    is_leaf, values = concatenate_field("children_left") < 0, concatenate_field("value")[:, 0]
    if values.shape[1] == 2:  # The positive class's probability determines the other.
        values = values[:, 1:]
    leaf_indices, target_ids = np.nonzero(values * is_leaf[:, None])
    attributes: dict[str, NDArray[np.generic]] = {
        "nodes_treeids": tree_ids,
        "nodes_nodeids": node_ids,
        "nodes_featureids": concatenate_field("feature").clip(0),
        "nodes_values": concatenate_field("threshold") * ~is_leaf,
        "nodes_modes": np.where(is_leaf, b"LEAF", b"BRANCH_LEQ"),
        "nodes_truenodeids": concatenate_field("children_left").clip(0),
        "nodes_falsenodeids": concatenate_field("children_right").clip(0),
        "target_treeids": tree_ids[leaf_indices],
        "target_nodeids": node_ids[leaf_indices],
        "target_ids": target_ids,
        "target_weights": values[leaf_indices, target_ids] / len(trees),
    }
    operator = helper.make_node("TreeEnsembleRegressor", ["X"], ["Y"], domain="ai.onnx.ml")
    operator.attribute.append(helper.make_attribute("n_targets", values.shape[1]))
    for name, array in attributes.items():
        field = {"i": "ints", "f": "floats", "S": "strings"}[array.dtype.kind]
        operator.attribute.add(name=name, type=field.upper(), **{field: array.tolist()})
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None])] for name in "XY"
    )
    return helper.make_model(
        helper.make_graph([operator], "forest", inputs, outputs),
        opset_imports=[helper.make_opsetid("ai.onnx.ml", 1), helper.make_opsetid("", 15)],
        ir_version=8,
    ).SerializeToString()


def make_onnx_predictor(forest: BaseEstimator, dataset: Dataset, n_threads: int) -> Predictor:
    """Run the trees of ``forest`` in onnxruntime in float32, its fastest configuration."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = n_threads
    # Spinning threads would take a core from the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(_serialize_forest(forest), options)

    def predict(X: Array) -> Array:
        return session.run(None, {"X": X.astype(np.float32)})[0]

    X = dataset.X_test[:200]
    actual, expected = predict(X), getattr(forest, "predict_proba", forest.predict)(X)
    expected = expected.reshape(len(X), -1)[:, -actual.shape[1] :]
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
    return predict
