"""``predict_shap`` of the forests."""

from typing import ClassVar

import numpy as np
from sklearn.base import ClassifierMixin

from mltrainers.array_types import FloatArray, MatrixLike
from mltrainers.explanation import ShapMixin, ShapOutputs
from mltrainers.forest.fitted import FittedForest
from mltrainers.tree.shap import ForestExplainer


class ForestShapMixin(FittedForest, ShapMixin):
    """With several outputs, a classifier's last axis has the classes of one after another."""

    _caches: ClassVar[tuple[str, ...]] = (*FittedForest._caches, "_explainer")
    _explainer: ForestExplainer | None = None

    def _get_explainer(self) -> ForestExplainer:
        """Return the explainer of the current trees, including edits of ``estimators_``."""
        table, explainer = self._get_predictor().table, self._explainer
        self._check_table(table)
        if explainer is None or explainer.table is not table:
            has_unit_sums = isinstance(self, ClassifierMixin) and self.n_outputs_ == 1
            explainer = ForestExplainer(table, self._get_input_indices(), has_unit_sums)
            self._explainer = explainer
        return explainer

    def _get_shap_outputs(self) -> ShapOutputs:
        expected = self._drop_padding(self._get_explainer().expected_values)
        if not isinstance(self, ClassifierMixin):
            names = [f"y{output}" for output in range(self.n_outputs_)]
            return ShapOutputs(expected, names if self.n_outputs_ > 1 else None)
        if self.n_outputs_ == 1:
            return ShapOutputs(expected, list(map(str, self.classes_)))
        outputs = enumerate(self.classes_)
        return ShapOutputs(expected, [f"y{i}={label}" for i, labels in outputs for label in labels])

    def _compute_shap_values(self, X: MatrixLike, progress_delay: float) -> FloatArray:
        explainer, X = self._get_explainer(), self._prepare_prediction(X)[1]
        return self._drop_padding(
            explainer.compute_shap_values(X, self.backend, self.n_jobs, progress_delay)
        )

    def _drop_padding(self, values: FloatArray) -> FloatArray:
        """The trees pad each output to the largest number of classes."""
        widths = self._output_widths
        if min(widths) == max(widths):
            return values
        return values.compress(np.greater.outer(widths, range(max(widths))).ravel(), axis=-1)
