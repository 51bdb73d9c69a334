"""Partial dependence and individual conditional expectation."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import product
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn import inspection
from sklearn.base import BaseEstimator, is_classifier, is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils import Bunch, check_scalar
from sklearn.utils.validation import check_is_fitted

from mltrainers.array_types import FloatArray, MatrixLike
from mltrainers.base import BaseTrainer, on_snapshot
from mltrainers.forest.base import BaseForest
from mltrainers.inspection.columns import (
    fill_columns,
    find_model_columns,
    get_labels,
    is_own_forest,
    to_table,
)
from mltrainers.inspection.grid import ColumnValues, read_column_values
from mltrainers.tree.variants import (
    MAX_GRID_POINTS,
    MAX_VARIANTS,
    Variants,
    predict_grid,
    predict_variants,
)
from mltrainers.validation import validate_sample_weight

type Features = Hashable | Sequence[Hashable]

# Bounds the predictions that are held at once.
_MAX_BATCH_VALUES = 2**24
_MAX_STACKED_VALUES = 2**20
_CHOICES = {
    "response_method": ("auto", "predict_proba", "decision_function"),
    "method": ("auto", "recursion", "brute"),
    "kind": ("average", "individual", "both"),
}


def partial_dependence(
    estimator: BaseEstimator,
    X: MatrixLike,
    features: Features,
    *,
    sample_weight: ArrayLike | None = None,
    categorical_features: Features | None = None,
    feature_names: Sequence[str] | None = None,
    response_method: str = "auto",
    percentiles: Sequence[float] = (0.05, 0.95),
    grid_resolution: int = 100,
    custom_values: Mapping[Hashable, ArrayLike] | None = None,
    method: str = "auto",
    kind: str = "average",
) -> Bunch:
    """Compute the model's response while one or two columns take each value of a grid.

    The parameters and results are those of :func:`sklearn.inspection.partial_dependence`. Columns
    may also hold text, times, integers and missing values; the grid has no missing value.

    Parameters
    ----------
    estimator : estimator
        A fitted regressor or classifier, or a Pipeline.
    X : array-like or DataFrame of shape (n_samples, n_features)
        The samples from which the grid is built, and over which responses are averaged.
    features : int, str or a sequence of them
        The columns to vary, by position or name.
    sample_weight : array-like of shape (n_samples,), default=None
        Weights of the average.
    categorical_features : array-like of bool, int or str, default=None
        Numeric columns whose grid is their distinct values. That of text and categories always is.
    feature_names : array-like of str, default=None
        The column names of an array.
    response_method : {"auto", "predict_proba", "decision_function"}, default="auto"
        A classifier's response. ``"auto"`` prefers probabilities.
    percentiles : pair of floats, default=(0.05, 0.95)
        The ends of a numeric or time grid.
    grid_resolution : int, default=100
        The number of grid points of such a column.
    custom_values : dict, default=None
        Grids by feature, which replace the computed ones.
    method : {"auto", "recursion", "brute"}, default="auto"
        ``"brute"`` averages over X. ``"recursion"`` weights branches by the training samples, and
        is the default for the unweighted average of a regression forest.
    kind : {"average", "individual", "both"}, default="average"
        Whether to return the average, a curve for each sample, or both.

    Returns
    -------
    result : Bunch
        ``grid_values``, with an array for each feature; ``average``, of shape (n_outputs, *grid);
        and ``individual``, of shape (n_outputs, n_samples, *grid).
    """
    check_is_fitted(estimator)
    _check_options(
        estimator, percentiles, response_method=response_method, method=method, kind=kind
    )
    check_scalar(grid_resolution, "grid_resolution", Integral, min_val=2)
    X = to_table(X)
    labels = get_labels(X) if feature_names is None else list(feature_names)
    indices = find_columns(features, labels)
    columns = read_features(estimator, X, indices, categorical_features, labels)
    custom = {find_columns(key, labels)[0]: values for key, values in (custom_values or {}).items()}
    axes = [
        _read_custom_axis(custom[i])
        if i in custom
        else column.make_axis(percentiles, grid_resolution)
        for i, column in zip(indices, columns, strict=True)
    ]
    if not isinstance(estimator, BaseTrainer | Pipeline):  # It may have its own recursion.
        options = {
            "sample_weight": sample_weight,
            "response_method": response_method,
            "method": method,
        }
        custom_axes = dict(zip(indices, axes, strict=True))
        return inspection.partial_dependence(
            estimator, X, indices, custom_values=custom_axes, kind=kind, **options
        )
    grid = np.array(
        list(product(*map(ColumnValues.to_scalars, columns, axes, strict=True))), object
    )
    weights, shape = validate_sample_weight(sample_weight, X.shape[0]), tuple(map(len, axes))
    positions = _find_forest_columns(estimator, X, indices)
    is_forest = len(positions) == len(indices)
    can_recurse = is_forest and is_regressor(estimator) and kind == "average" and weights is None
    if method == "recursion" and not can_recurse:
        raise ValueError(
            'method="recursion" needs a regression forest, kind="average" and no sample_weight.'
        )
    if can_recurse and method != "brute" and estimator.n_outputs_ == 1:
        average = estimator._compute_partial_dependence_recursion(grid, positions)
        return Bunch(grid_values=axes, average=average.reshape(1, *shape))
    if is_forest:
        responses = _predict_forest(estimator, X, positions, grid, shape[-1])
    else:
        responses = _predict_each_point(estimator, X, indices, grid, response_method)
    return _collect_responses(responses, is_classifier(estimator), weights, kind, axes)


def _check_options(estimator: BaseEstimator, percentiles: Sequence[float], **options: str) -> None:
    for name, value in options.items():
        if value not in _CHOICES[name]:
            raise ValueError(f"{name} must be one of {_CHOICES[name]}; got {value!r}.")
    if len(percentiles) != 2 or not 0 <= percentiles[0] < percentiles[1] <= 1:
        raise ValueError(
            f"percentiles must be two increasing values from 0 to 1; got {percentiles}."
        )
    if is_classifier(estimator) and isinstance(estimator.classes_, list):
        raise ValueError("Partial dependence does not support a classifier with several outputs.")
    response_method = options["response_method"]
    if response_method != "auto" and not hasattr(estimator, response_method):
        raise ValueError(f"{type(estimator).__name__} has no response_method={response_method!r}.")


def find_columns(features: Features, labels: Sequence[Hashable]) -> list[int]:
    """Return the positions of columns that are given by position, name or a boolean mask."""
    keys = np.array(features, object).ravel().tolist()
    if keys and all(isinstance(key, bool | np.bool_) for key in keys):
        if len(keys) != len(labels):
            raise ValueError(f"A mask of columns must have {len(labels)} items; got {len(keys)}.")
        return np.flatnonzero(keys).tolist()
    for key in keys:
        if not (0 <= key < len(labels) if isinstance(key, Integral) else key in labels):  # type: ignore[operator]
            raise ValueError(f"{key!r} is neither a position nor a name of the columns {labels}.")
    return [int(key) if isinstance(key, Integral) else labels.index(key) for key in keys]


def read_features(
    estimator: BaseEstimator,
    X: MatrixLike,
    indices: Sequence[int],
    categorical_features: Features | None,
    labels: Sequence[Hashable],
) -> list[ColumnValues]:
    """Read the columns at ``indices``, which must be distinct."""
    if not indices or len(set(indices)) < len(indices):
        raise ValueError(f"features must name distinct columns; got the positions {indices}.")
    marked = [] if categorical_features is None else find_columns(categorical_features, labels)
    columns = {index: read_column_values(estimator, X, index) for index in indices}
    return [own._replace(is_categorical=True) if i in marked else own for i, own in columns.items()]


def _find_forest_columns(
    estimator: BaseEstimator, X: MatrixLike, indices: Sequence[int]
) -> list[int]:
    """Return a forest's indices of the columns that it uses; none for another estimator."""
    if not is_own_forest(estimator):
        return []
    positions = find_model_columns(estimator, X)
    return [position for index in indices if (position := positions[index]) is not None]


def _read_custom_axis(values: ArrayLike) -> NDArray[np.generic]:
    axis = np.asarray(values)
    if axis.ndim != 1 or not len(axis):
        raise ValueError(f"Each of custom_values must be a non-empty 1-D array; got {values!r}.")
    return np.array(values, object) if axis.dtype.kind == "U" else axis


def _predict_each_point(
    estimator: BaseEstimator,
    X: MatrixLike,
    indices: Sequence[int],
    grid: NDArray[np.object_],
    response_method: str,
) -> Iterator[FloatArray]:
    if response_method == "auto":
        preferred = (
            ("predict_proba", "decision_function") if is_classifier(estimator) else ("predict",)
        )
        response_method = next(name for name in preferred if hasattr(estimator, name))
    for point in grid:
        response = getattr(estimator, response_method)(fill_columns(X, indices, point))
        yield response.reshape(1, len(response), -1)


@on_snapshot
def _predict_forest(
    forest: BaseForest,
    X: MatrixLike,
    positions: Sequence[int],
    grid: NDArray[np.object_],
    n_inner_points: int,
) -> Iterator[FloatArray]:
    """Yield the responses of consecutive grid points, with shape (points, samples, outputs)."""
    features, values = forest._encode_feature_grid(grid, positions)
    predictor, encoded = forest._prepare_prediction(X)
    with np.errstate(over="ignore"):
        rows, values = np.array(encoded, np.float32, order="C"), values.astype(np.float32)
    max_points = max(_MAX_BATCH_VALUES // (len(rows) * predictor.table.n_values), 1)
    options = forest.backend, forest.n_jobs
    (inner,) = np.nonzero(forest._get_input_indices()[features] == positions[-1])
    if n_inner_points > MAX_VARIANTS and len(inner) == 1 and not np.isnan(values[:, inner]).any():
        batch_size = min(max_points, MAX_GRID_POINTS)
        batches = _split_points(values[:n_inner_points, inner[0]], batch_size)
        # One call for several points of the outer axis loads each tree into the cache once.
        max_lines = min(max_points // n_inner_points, _MAX_STACKED_VALUES // rows.size)
        max_lines = max(max_lines, 1) if len(batches) == 1 else 1
        for outer_points in _split_points(values[::n_inner_points], max_lines):
            stacked = np.repeat(rows[:, None], len(outer_points), axis=1)
            stacked[:, :, features] = outer_points
            stacked_rows = stacked.reshape(-1, rows.shape[1])
            for points in batches:
                means = predict_grid(
                    predictor, stacked_rows, int(features[inner[0]]), points, *options
                )
                yield from np.moveaxis(means.reshape(len(points), *stacked.shape[:2], -1), 2, 0)
        return
    for points in _split_points(values, min(max_points, MAX_VARIANTS)):
        rows[:, features] = points[0]  # Many variants then share the path of their row.
        variants = Variants(features, np.zeros_like(features), points.T[None])
        yield predict_variants(predictor, rows, variants, None, *options)[0]


def _split_points(points: NDArray[np.float32], size: int) -> list[NDArray[np.float32]]:
    return np.split(points, range(size, len(points), size))


def _collect_responses(
    responses: Iterator[FloatArray],
    is_classification: bool,
    weights: FloatArray | None,
    kind: str,
    axes: list[NDArray[np.generic]],
) -> Bunch:
    averages, individuals, shape = [], [], tuple(map(len, axes))
    for batch in responses:
        # Of two classes, only the second is reported.
        outputs = batch[..., 1:] if is_classification and batch.shape[2] == 2 else batch
        averages.append(np.average(outputs, axis=1, weights=weights))
        if kind != "average":
            individuals.append(outputs)
    result = Bunch(grid_values=axes)
    if kind != "individual":
        result.average = np.concatenate(averages).T.reshape(-1, *shape)
    if kind != "average":
        individual = np.concatenate(individuals).T
        result.individual = individual.reshape(*individual.shape[:2], *shape)
    return result
