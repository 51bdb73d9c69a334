"""Every private part of scikit-learn in use here. ``tests/test_sklearn_private.py`` pins them."""

from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.tree._classes import CRITERIA_CLF, CRITERIA_REG
from sklearn.tree._tree import NODE_DTYPE, Tree
from sklearn.utils._param_validation import Hidden, Interval, StrOptions

from mltrainers.array_types import FloatArray, Matrix, MatrixLike

__all__ = [
    "CRITERION_NAMES",
    "NODE_DTYPE",
    "Hidden",
    "Hooks",
    "Interval",
    "StrOptions",
    "Tree",
    "check_parameters",
    "fit_tree",
    "mark_features_numeric",
    "set_bootstrap",
]


#: The name of each built-in ``Criterion`` class. "log_loss" is an alias of "entropy".
CRITERION_NAMES: dict[type, str] = {
    cls: name for name, cls in (CRITERIA_CLF | CRITERIA_REG).items() if name != "log_loss"
}


def check_parameters(estimator: BaseEstimator) -> None:
    """Validate the parameters against the class's ``_parameter_constraints``."""
    estimator._validate_params()


def fit_tree(
    tree: BaseEstimator,
    X: Matrix,
    y: FloatArray,
    weights: NDArray[np.number] | None,
    missing_mask: NDArray[np.bool_] | None,
) -> None:
    """Fit on validated input. The public ``fit`` would search all of X for NaN for each tree."""
    tree._fit(X, y, weights, check_input=False, missing_values_in_feature_mask=missing_mask)


def mark_features_numeric(tree: BaseEstimator) -> None:
    """Set the attributes that a tree has after a fit without ``categorical_features``."""
    tree.is_categorical_ = tree._categorical_counts = None
    tree._categorical_encoder = tree._preprocessor = None


def set_bootstrap(
    forest: BaseEstimator, n_rows: int, n_draws: int, weights: FloatArray | None
) -> None:
    """Set the attributes from which a scikit-learn forest computes ``estimators_samples_``."""
    forest._n_samples, forest._n_samples_bootstrap = n_rows, n_draws or None
    forest._sample_weight = weights


class Hooks:
    """The private methods that scikit-learn calls on an estimator, forwarded to ours."""

    def _get_fitted_display(self) -> tuple[str, dict[str, object]]:
        """Return an HTML note, and the fitted attributes to list under it."""
        raise NotImplementedError

    def _encode_grid(self, grid: MatrixLike, features: Sequence[int]) -> Matrix:
        """Encode a grid of values of the given columns."""
        raise NotImplementedError

    @classmethod
    @cache
    def _get_param_names(cls) -> list[str]:
        # scikit-learn inspects the constructor in each call, which is a tenth of a small fit.
        return BaseEstimator._get_param_names.__func__(cls)

    def _get_fitted_attr_html(self, doc_link: str = "") -> object:
        # scikit-learn's own method reads every property, which would build all of a forest's trees.
        note, attributes = self._get_fitted_display()
        table = BaseEstimator._get_fitted_attr_html(SimpleNamespace(**attributes))
        html = note + table._repr_html_inner()
        table._repr_html_inner = lambda: html
        return table

    def _compute_partial_dependence_recursion(
        self, grid: MatrixLike, target_features: Sequence[int]
    ) -> FloatArray:
        sklearn_forest: Any = super()
        grid = self._encode_grid(grid, target_features)
        return sklearn_forest._compute_partial_dependence_recursion(grid, target_features)
