"""ONNX export."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from sklearn.base import BaseEstimator

from mltrainers.array_types import MatrixLike

if TYPE_CHECKING:
    from onnx import ModelProto


def to_onnx(model: BaseEstimator, X: MatrixLike, **options: object) -> ModelProto:
    """Convert a fitted model to ONNX. Needs the ``onnx`` extra.

    Parameters
    ----------
    model : estimator
        The fitted model, alone or inside any nesting of ``Pipeline``, ``CalibratedClassifierCV``,
        ``FrozenEstimator`` and parameter searches.
    X : array or DataFrame
        One or more rows, which determine the graph's inputs. A numeric array gives one input,
        ``X``, of its float type. Otherwise each column of the fit is an input of shape
        (n_samples, 1): strings for categories, and float64 for the others, with times in seconds
        (for datetimes, since 1970 in UTC). A float32 column that only transformers read is float32.
    **options
        Passed to :func:`skl2onnx.convert_sklearn`, for example ``target_opset``.

    Returns
    -------
    onnx.ModelProto
        Its outputs are ``variable`` for a regressor, and ``label`` and ``probabilities`` for a
        classifier.

    Raises
    ------
    ValueError
        If the model would exceed protobuf's limit of 2 GiB.
    """
    with warnings.catch_warnings():
        # skl2onnx imports a module that scikit-learn has made obsolete.
        warnings.filterwarnings("ignore", module=r"sklearn\.experimental")
        from mltrainers.onnx.converter import convert_model

    return convert_model(model, X, options)
