"""``predict_shap`` of the linear models: each column's term, minus its mean in training."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import ClassifierMixin
from sklearn.utils import assert_all_finite, gen_batches

from mltrainers.array_types import FloatArray, Matrix, MatrixLike
from mltrainers.explanation import ShapMixin, ShapOutputs
from mltrainers.linear.base import LinearModel
from mltrainers.linear.records import require_array
from mltrainers.solvers.least_squares.result import SparseMoments
from mltrainers.validation import MissingColumnReporter

_MAX_BLOCK_VALUES = 2**16


class LinearShapMixin(LinearModel, ShapMixin):
    """The values are in the units of the scores, which for a classifier are log-odds."""

    #: The weighted mean of each encoded column, unless the fit has left its moments.
    _feature_means: FloatArray | None = None

    def _get_feature_means(self, n_columns: int) -> FloatArray:
        means, moments = self._feature_means, vars(self).get("_moments")
        if means is None and moments is not None:
            moments = moments.diagonal if isinstance(moments, SparseMoments) else moments
            means = moments.mean[: len(vars(self)["_incremental_state"].coef)]
        if means is None or len(means) != n_columns:
            raise ValueError(
                "predict_shap needs the training mean of each column, which this model lacks: it "
                "was saved by an earlier release, or coef_ was assigned. Refit it."
            )
        return means

    def _get_shap_outputs(self) -> ShapOutputs:
        self._require_fitted()
        self._check_fitted_attributes()
        coef, intercept = self._validate_coefficients()
        expected = intercept + self._get_feature_means(len(coef)) @ coef
        if isinstance(self, ClassifierMixin):
            return ShapOutputs(
                expected, list(map(str, self.classes_)) if len(expected) > 1 else None
            )
        names = [f"y{output}" for output in range(len(expected))]
        return ShapOutputs(expected, names if np.ndim(self.coef_) == 2 else None)

    def _compute_shap_values(self, X: MatrixLike, progress_delay: float) -> FloatArray:
        X, encoding = self._validate_scoring_input(X), self._encoding
        coef = self._validate_coefficients()[0]
        means, n_inputs = self._get_feature_means(len(coef)), self.n_features_in_
        inputs = np.arange(n_inputs)
        if encoding is not None:
            inputs = inputs.repeat(np.diff(encoding.offsets))
            if X.shape[1] > len(coef):  # Each input column has a flag for unknown categories.
                coef = np.vstack([coef, encoding.unknown_means @ coef])
                means, inputs = np.pad(means, (0, n_inputs)), np.r_[inputs, :n_inputs]
        with MissingColumnReporter(self, X):
            return _sum_centered_terms(X, means, coef, inputs, n_inputs)

    def _check_fitted_attributes(self) -> None:
        super()._check_fitted_attributes()
        if self._feature_means is not None:
            require_array(self._feature_means, "the training means", None)


def compute_feature_means(X: Matrix, weights: FloatArray | None) -> FloatArray:
    """For a fit that computes no moments."""
    weights = np.ones(X.shape[0]) if weights is None else weights
    # Unlike a matrix product, einsum converts float32 without copying X.
    sums = np.einsum("r,rc->c", weights, X) if isinstance(X, np.ndarray) else weights @ X
    return sums / weights.sum()


def _sum_centered_terms(
    X: Matrix, means: FloatArray, coef: FloatArray, inputs: NDArray[np.intp], n_inputs: int
) -> FloatArray:
    """Return shape (n_rows, n_inputs, n_outputs). ``inputs`` has the input of each column of X."""
    n_columns, n_outputs = coef.shape
    targets = inputs[:, None] * n_outputs + np.arange(n_outputs)
    arrays = coef.ravel(), targets.ravel(), np.arange(n_columns + 1) * n_outputs
    terms = sparse.csr_array(arrays, shape=(n_columns, n_inputs * n_outputs))
    values = np.empty((X.shape[0], terms.shape[1]))
    is_dense = isinstance(X, np.ndarray)
    X, offsets = (X, 0.0) if isinstance(X, np.ndarray) else (X.tocsr(), means @ terms)
    row_size = max(terms.shape) if is_dense else terms.shape[1]
    for rows in gen_batches(X.shape[0], max(_MAX_BLOCK_VALUES // row_size, 1)):
        block = X[rows]
        assert_all_finite(block, input_name="X")
        if isinstance(block, np.ndarray):  # Centering first keeps the digits of large values.
            values[rows] = (block - means) @ terms
        else:
            values[rows] = (block @ terms).toarray() - offsets
    return values.reshape(len(values), n_inputs, n_outputs)
