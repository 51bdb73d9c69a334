"""Validation of a forest's targets."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import check_array

from mltrainers.array_types import LabelArray
from mltrainers.user_warnings import warn_caller
from mltrainers.validation import check_y_given, validate_targets


def validate_forest_targets(
    estimator_name: str, is_classification: bool, y: ArrayLike
) -> LabelArray:
    """Return y with shape (n_samples, n_outputs)."""
    check_y_given(estimator_name, y)
    if sparse.issparse(y):
        raise ValueError("sparse multilabel-indicator for y is not supported.")
    if is_classification:  # ``encode_classes`` rejects missing labels, None and pandas' NA too.
        values = check_array(
            y, ensure_2d=False, input_name="y", dtype=None, ensure_all_finite=False
        )
    else:
        values = validate_targets(y, dtype=np.float64, estimator=estimator_name)
    if values.ndim == 2 and values.shape[1] == 1:
        warn_caller(
            "A column-vector y was passed when a 1d array was expected. Give y the shape "
            "(n_samples,), for example with ravel().",
            DataConversionWarning,
        )
    return values.reshape(len(values), -1)
