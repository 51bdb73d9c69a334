"""Class labels, class weights and summaries of y, as pure functions for memory and Dask alike."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import NamedTuple, Self

import numpy as np
from narwhals.dependencies import is_pandas_dataframe
from numpy.typing import NDArray
from sklearn.utils import assert_all_finite
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from mltrainers.array_types import FloatArray, LabelArray, MatrixLike
from mltrainers.encoding.readers import is_missing

type ClassWeight = Mapping[object, float] | str
type EncodedClasses = tuple[LabelArray, NDArray[np.int32]]

_MAX_COUNTED_LABEL = 2**16


class TargetSummary(NamedTuple):
    """What a fit needs to know about one output before it trains on the rows."""

    #: The sorted classes; for regression, the minimum and the maximum.
    values: LabelArray
    #: The total sample weight of each class; for regression, one total.
    weights: FloatArray

    def merge(self, other: Self, *, is_classification: bool) -> TargetSummary:
        """Return the summary of the rows of both."""
        values = np.concatenate([self.values, other.values])
        if not is_classification:
            return TargetSummary(
                np.array([values.min(), values.max()]), self.weights + other.weights
            )
        classes, indices = np.unique(values, return_inverse=True)
        weights = np.concatenate([self.weights, other.weights])
        return TargetSummary(classes, compute_class_totals(indices, weights))


def to_label_array(y: MatrixLike) -> MatrixLike:
    """Convert integers and booleans of nullable, category or object dtype to their NumPy dtype.

    scikit-learn would cast them to float, or reject them. Any other ``y`` is returned as it is.
    """
    if is_pandas_dataframe(y):
        columns = [np.asarray(to_label_array(column)) for _, column in y.items()]
        return np.column_stack(columns) if len({c.dtype.kind for c in columns}) == 1 else y
    dtype = getattr(y, "dtype", None)
    if not hasattr(dtype, "kind") or hasattr(y, "dask"):
        return y
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return y
    values = np.asarray(y)
    if values.dtype == object and values.size and isinstance(values.flat[0], Integral | np.bool_):
        converted = np.array(values.tolist())
        values = converted if converted.dtype.kind in "biu" else values
    return values if values.dtype.kind in "biuO" else y


def summarize_targets(
    y: LabelArray, weights: FloatArray | None, *, is_classification: bool
) -> tuple[FloatArray, list[TargetSummary]]:
    """Return 2-D ``y`` as float64 values or class indices, and a summary of each output."""
    if not is_classification:
        total = np.array([len(y) if weights is None else weights.sum()], np.float64)
        summaries = [TargetSummary(np.array([own.min(), own.max()]), total) for own in y.T]
        return np.ascontiguousarray(y, np.float64), summaries
    targets, summaries = np.empty(y.shape), []
    for output, labels in enumerate(y.T):
        classes, indices = encode_classes(labels)
        targets[:, output] = indices
        summaries.append(TargetSummary(classes, compute_class_totals(indices, weights)))
    return targets, summaries


def encode_classes(labels: LabelArray) -> EncodedClasses:
    """Return the sorted classes of 1-D ``labels``, and each label's index among them."""
    # Counting and hashing are many times faster than sorting.
    encoded = _encode_strings(labels) if labels.dtype == object else _encode_small_integers(labels)
    # scikit-learn warns of labels that are mostly distinct, as a regression target would be.
    if encoded is not None and 2 * len(encoded[0]) <= len(labels):
        return encoded
    assert_all_finite(labels, input_name="y")
    check_classification_targets(labels)
    classes = np.unique(labels)
    return classes, np.searchsorted(classes, labels).astype(np.int32)


def _encode_small_integers(labels: LabelArray) -> EncodedClasses | None:
    if labels.dtype.kind not in "biuf" or not len(labels):
        return None
    if not 0 <= float(labels.min()) <= float(labels.max()) < _MAX_COUNTED_LABEL:
        return None
    indices = labels.astype(np.int32)
    if labels.dtype.kind == "f" and not np.array_equal(indices, labels):
        return None
    is_present = np.bincount(indices) > 0
    if not is_present.all():
        indices = (np.cumsum(is_present, dtype=np.int32) - 1)[indices]
    return np.flatnonzero(is_present).astype(labels.dtype), indices


def _encode_strings(labels: NDArray[np.object_]) -> EncodedClasses | None:
    values = labels.tolist()
    if set(map(type, values)) != {str}:
        if any(map(is_missing, values)):
            raise ValueError("Input y contains NaN or None. Drop the samples without a label.")
        return None
    index = {label: number for number, label in enumerate(sorted(set(values)))}
    return np.array(list(index), object), np.fromiter(map(index.get, values), np.int32, len(values))


def get_class_indices(classes: LabelArray, labels: LabelArray) -> NDArray[np.int32]:
    """Return each label's index in ``classes``, which are sorted and include all of them."""
    present_classes, indices = encode_classes(labels)
    return np.searchsorted(classes, present_classes).astype(np.int32)[indices]


def compute_class_totals(
    indices: NDArray[np.integer], weights: NDArray[np.number] | None
) -> FloatArray:
    """Return the total weight of each class."""
    return np.bincount(indices, weights).astype(np.float64, copy=False)  # type: ignore[arg-type]


def balance_classes(class_totals: FloatArray) -> FloatArray:
    """Return factors that give all classes the same total weight; 0 for a class of weight 0."""
    divisors = np.count_nonzero(class_totals) * np.where(class_totals, class_totals, np.inf)
    return class_totals.sum() / divisors


def compute_class_factors(
    class_weight: ClassWeight | Sequence[ClassWeight] | None, summaries: Sequence[TargetSummary]
) -> list[FloatArray]:
    """Resolve ``class_weight`` to a factor for each class of each output; none for ``None``."""
    if class_weight is None:
        return []
    if isinstance(class_weight, str):
        return [balance_classes(summary.weights) for summary in summaries]
    if len(summaries) == 1:
        return [_look_up_class_factors(class_weight, summaries[0].values)]
    if isinstance(class_weight, Mapping):
        raise ValueError(
            "For multi-output, class_weight should be a list of dicts, or the string 'balanced'."
        )
    if len(class_weight) != len(summaries):
        raise ValueError(
            "For multi-output, number of elements in class_weight should match number of "
            f"outputs; got {len(class_weight)} for {len(summaries)} outputs."
        )
    pairs = zip(class_weight, summaries, strict=True)
    return [_look_up_class_factors(mapping, summary.values) for mapping, summary in pairs]


def _look_up_class_factors(class_weight: object, classes: LabelArray) -> FloatArray:
    factors = compute_class_weight(class_weight, classes=classes, y=classes)
    if not np.all(np.isfinite(factors) & (factors >= 0)):
        raise ValueError(f"class_weight must be finite and non-negative; got {class_weight!r}.")
    return factors


def apply_class_factors(
    weights: NDArray[np.number] | None, factors: Sequence[FloatArray], indices: NDArray[np.number]
) -> FloatArray | None:
    """Multiply sample weights by the factors of each sample's classes, one for each output."""
    if not factors:
        return weights  # type: ignore[return-value]
    columns = indices.reshape(len(indices), -1).T
    product = factors[0][columns[0].astype(np.intp, copy=False)]
    for output_factors, column in zip(factors[1:], columns[1:], strict=True):
        product *= output_factors[column.astype(np.intp, copy=False)]
    return product if weights is None else product * weights
