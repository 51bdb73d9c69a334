"""Follow the input columns through scikit-learn's meta-estimators to our estimators.

skl2onnx merges the output of each step into one tensor, which cannot hold both text and numbers.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer

from mltrainers.base import BaseTrainer

type Step = BaseEstimator | str | None


class ColumnOperations[Column](Protocol):
    """The steps that compute new columns, for some representation of a column."""

    def transform(self, transformer: BaseEstimator, columns: list[Column]) -> list[Column]: ...

    def multiply(self, columns: list[Column], weight: float) -> list[Column]: ...


def apply_preprocessing[Column](
    model: BaseEstimator, columns: list[Column], operations: ColumnOperations[Column]
) -> tuple[BaseEstimator, list[Column]]:
    """Return the predictor inside any pipelines and searches, and its input columns."""
    model = _unwrap(model)
    if not isinstance(model, Pipeline):
        return model, columns
    for _, step in model.steps[:-1]:
        columns = _apply_step(step, columns, operations)
    return apply_preprocessing(model.steps[-1][1], columns, operations)


def _unwrap(model: Step) -> Step:
    if isinstance(model, FrozenEstimator):
        return _unwrap(model.estimator)
    best_estimator = getattr(model, "best_estimator_", None)
    return model if best_estimator is None else _unwrap(best_estimator)


def _apply_step[Column](
    step: Step, columns: list[Column], operations: ColumnOperations[Column]
) -> list[Column]:
    step = _unwrap(step)
    if step == "drop" or not columns:
        return []
    if step in (None, "passthrough") or (isinstance(step, FunctionTransformer) and not step.func):
        return columns
    if isinstance(step, Pipeline):
        for _, inner_step in step.steps:
            columns = _apply_step(inner_step, columns, operations)
        return columns
    if not isinstance(step, ColumnTransformer | FeatureUnion):
        return operations.transform(step, columns)
    outputs, weights = [], step.transformer_weights or {}
    for name, transformer, indices in _iter_branches(step, len(columns)):
        branch = _apply_step(transformer, [columns[index] for index in indices], operations)
        is_weighted = branch and name in weights
        outputs += operations.multiply(branch, weights[name]) if is_weighted else branch
    return outputs


def _iter_branches(
    step: ColumnTransformer | FeatureUnion, n_columns: int
) -> Iterator[tuple[str, Step, Sequence[int]]]:
    """Yield each branch's name, its transformer, and the indices of its input columns."""
    if isinstance(step, FeatureUnion):
        for name, transformer in step.transformer_list:
            yield name, transformer, range(n_columns)
        return
    positions = {name: index for index, name in enumerate(getattr(step, "feature_names_in_", ()))}
    for name, transformer, key in step.transformers_:
        if isinstance(key, slice):
            # A slice of names includes its stop.
            stop = positions[key.stop] + 1 if key.stop in positions else key.stop
            key = slice(positions.get(key.start, key.start), stop, key.step)
        else:
            key = [positions.get(item, item) for item in np.atleast_1d(key).tolist()]
        yield name, transformer, np.arange(n_columns)[key].tolist()


def count_outputs(transformer: BaseEstimator, n_inputs: int) -> int:
    """Return the number of output columns; ``n_inputs`` for a transformer that names none."""
    has_names = hasattr(transformer, "get_feature_names_out")
    return len(transformer.get_feature_names_out()) if has_names else n_inputs


class _SourceTracer:
    """Represents a column by its index in the input, or by ``None`` once it is transformed."""

    def transform(self, transformer: BaseEstimator, columns: list[int | None]) -> list[int | None]:
        return [None] * count_outputs(transformer, len(columns))

    def multiply(self, columns: list[int | None], weight: float) -> list[int | None]:
        return [None] * len(columns)


def find_trainers(
    model: BaseEstimator, sources: list[int | None]
) -> list[tuple[BaseTrainer, list[int | None]]]:
    """Return our estimators that predict for ``model``, each with the sources of its columns."""
    model, sources = apply_preprocessing(model, sources, _SourceTracer())
    if isinstance(model, CalibratedClassifierCV):
        folds = model.calibrated_classifiers_
        return [found for fold in folds for found in find_trainers(fold.estimator, sources)]
    return [(model, sources)] if isinstance(model, BaseTrainer) else []
