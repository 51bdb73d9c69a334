"""Call skl2onnx with the graph's inputs and options, and name the inputs and outputs."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial, reduce
from typing import Any

import numpy as np
import skl2onnx
from onnx import GraphProto, ModelProto
from skl2onnx.common.data_types import (
    DoubleTensorType,
    FloatTensorType,
    StringTensorType,
    TensorType,
)
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils.validation import check_is_fitted

from mltrainers.array_types import MatrixLike
from mltrainers.base import BaseTrainer
from mltrainers.encoding.readers import Column, get_column_names, is_frame, read_columns
from mltrainers.encoding.records import is_records
from mltrainers.onnx.composition import find_trainers
from mltrainers.onnx.deferred_trees import convert_with_trees
from mltrainers.onnx.parser import parse_model
from mltrainers.onnx.trainers import register_trainers
from mltrainers.persistence import State
from mltrainers.validation import get_input_names


def convert_model(model: BaseEstimator, X: MatrixLike, arguments: dict[str, Any]) -> ModelProto:
    """``arguments`` are keyword arguments of ``skl2onnx.convert_sklearn``."""
    check_is_fitted(model)
    register_trainers()
    if not find_trainers(model, []):
        return convert_with_trees(partial(skl2onnx.to_onnx, model, X, **arguments))
    return convert_with_trees(partial(_convert_with_columns, model, X, arguments))


class _OpaqueModel:
    """Stands in for the model, whose every property skl2onnx would read, ``estimators_`` too."""


def _convert_with_columns(
    model: BaseEstimator, X: MatrixLike, arguments: dict[str, Any]
) -> ModelProto:
    inputs = _get_input_types(model, X)
    parsers = arguments.get("custom_parsers") or {}
    arguments = arguments | {
        "initial_types": [(f"input_{i}", tensor) for i, tensor in enumerate(inputs.values())],
        "custom_parsers": {_OpaqueModel: partial(parse_model, model), **parsers},
        "options": _normalize_options(model, arguments.get("options") or {}),
    }
    converted = skl2onnx.convert_sklearn(_OpaqueModel(), **arguments)
    outputs = ["label", "probabilities"] if is_classifier(model) else ["variable"]
    if arguments.get("final_types"):
        outputs = [entry.name for entry in converted.graph.output]
    _rename_tensors(converted.graph, list(inputs), outputs)
    return converted


def _normalize_options(model: BaseEstimator, options: Mapping[Any, Any]) -> dict[Any, State]:
    """Key the options by class or ``id``, and drop ``zipmap=False``, which always applies."""
    normalized: defaultdict[Any, State] = defaultdict(dict)
    for key, value in options.items():
        if isinstance(key, str):
            path = key.split("__")
            if not isinstance(value, Mapping):
                value = {path.pop(): value}
            key = id(reduce(_get_named_step, path, model))
        normalized[key].update(value)
    for step_options in normalized.values():
        if zipmap := step_options.pop("zipmap", False):
            raise ValueError(
                f"{zipmap=} is not supported: the output 'probabilities' is a tensor with a column "
                "for each of classes_. Omit the option, or pass zipmap=False."
            )
    return dict(normalized)


def _get_named_step(model: BaseEstimator, name: str) -> BaseEstimator:
    for attribute in ("named_steps", "named_transformers_", "named_transformers"):
        if name in (steps := getattr(model, attribute, {})):
            return steps[name]
    raise ValueError(f"options refers to a step {name!r}, which {type(model).__name__} lacks.")


def _rename_tensors(graph: GraphProto, inputs: list[str], outputs: list[str]) -> None:
    """skl2onnx would alter the name "unit price", and confuse "label" with its own output."""
    renamed = {name: f"{name} (intermediate)" for name in (*inputs, *outputs)}
    outputs = [f"{name} (computed)" if name in inputs else name for name in outputs]
    entries = (*graph.input, *graph.output)
    renamed |= {entry.name: name for entry, name in zip(entries, inputs + outputs, strict=True)}
    for entry in (*entries, *graph.initializer, *graph.value_info):
        entry.name = renamed.get(entry.name, entry.name)
    for node in graph.node:
        for tensors in (node.input, node.output):
            tensors[:] = [renamed.get(name, name) for name in tensors]


def _get_input_types(model: BaseEstimator, X: MatrixLike) -> dict[str, TensorType]:
    names = _get_input_names(model, X)
    # A column that reaches one of our estimators unchanged has the type that the estimator reads.
    types: dict[int | None, type[TensorType]] = {}
    has_encoded_input = False
    for trainer, sources in find_trainers(model, list(range(len(names)))):
        if len(sources) != trainer.n_features_in_:
            raise ValueError(
                f"{type(trainer).__name__} expects {trainer.n_features_in_} columns, but X and the "
                f"get_feature_names_out of any earlier steps give {len(sources)}."
            )
        for source, column in zip(sources, trainer._encoding or [{}] * len(sources), strict=True):
            types[source] = StringTensorType if "categories" in column else DoubleTensorType
            has_encoded_input |= bool(column) and source is not None
    if not (has_encoded_input or is_frame(X) or is_records(X)):
        dtype = X.dtype if hasattr(X, "dtype") else np.asarray(X).dtype
        is_text = dtype.kind in "OUT" and None in types and isinstance(np.asarray(X).flat[0], str)
        number = FloatTensorType if dtype == np.float32 else DoubleTensorType
        return {"X": (StringTensorType if is_text else number)([None, len(names)])}
    if None in types or len(types) < len(names):
        types = _infer_column_types(X, names) | types
    return {name: types[index]([None, 1]) for index, name in enumerate(names)}


def _get_input_names(model: BaseEstimator, X: MatrixLike) -> list[str]:
    if isinstance(model, BaseTrainer):
        model.encode(X)  # Raises if a column of the fit is missing.
        names = get_input_names(model)
    else:
        names = getattr(model, "feature_names_in_", None)
    if names is None and is_frame(X):
        names = list(map(str, get_column_names(X)))
    if names is None:
        n_columns = model.n_features_in_ if is_records(X) else (*np.shape(X), 1)[1]
        names = [f"x{index}" for index in range(n_columns)]
    return [str(name) for name in names]


def _infer_column_types(X: MatrixLike, names: list[str]) -> dict[int | None, type[TensorType]]:
    """Return the type of each input, for the columns that scikit-learn's transformers read."""
    if not is_frame(X):
        return dict(enumerate(map(_infer_column_type, read_columns(np.asarray(X)))))
    columns = dict(zip(map(str, get_column_names(X)), read_columns(X), strict=True))
    if missing := [name for name in names if name not in columns]:
        raise ValueError(f"X lacks the columns {missing}, which the model was fitted with.")
    return {index: _infer_column_type(columns[name]) for index, name in enumerate(names)}


def _infer_column_type(column: Column) -> type[TensorType]:
    if column.labels is None:
        return FloatTensorType if column.values.dtype == np.float32 else DoubleTensorType
    is_text = not column.labels or any(isinstance(label, str) for label in column.labels)
    return StringTensorType if is_text else DoubleTensorType
