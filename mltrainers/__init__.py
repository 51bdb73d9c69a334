"""Fast, scikit-learn compatible least squares, logistic regression and random forests."""

from mltrainers.config import config_context, get_config, set_config
from mltrainers.dispatch import BackendError, BackendFallbackWarning, reset_backends
from mltrainers.explanation import ShapValues
from mltrainers.forest.classifier import RandomForestClassifier
from mltrainers.forest.quantile_regressor import RandomForestQuantileRegressor
from mltrainers.forest.regressor import RandomForestRegressor
from mltrainers.inference.separation import SeparationWarning
from mltrainers.inspection.dependence import partial_dependence
from mltrainers.inspection.dependence_display import PartialDependenceDisplay
from mltrainers.inspection.displays import ImportanceDisplay, OOBCurveDisplay
from mltrainers.inspection.permutation import permutation_importance
from mltrainers.inspection.residuals import ResidualDiagnosticsDisplay
from mltrainers.inspection.shap_displays import ShapSummaryDisplay, ShapWaterfallDisplay
from mltrainers.linear import LinearRegression, LogisticRegression, OLSRegressor, Ridge
from mltrainers.onnx import to_onnx
from mltrainers.plotting import CoefficientDisplay, QuantileBandDisplay

__all__ = [
    "BackendError",
    "BackendFallbackWarning",
    "CoefficientDisplay",
    "ImportanceDisplay",
    "LinearRegression",
    "LogisticRegression",
    "OLSRegressor",
    "OOBCurveDisplay",
    "PartialDependenceDisplay",
    "QuantileBandDisplay",
    "RandomForestClassifier",
    "RandomForestQuantileRegressor",
    "RandomForestRegressor",
    "ResidualDiagnosticsDisplay",
    "Ridge",
    "SeparationWarning",
    "ShapSummaryDisplay",
    "ShapValues",
    "ShapWaterfallDisplay",
    "config_context",
    "get_config",
    "partial_dependence",
    "permutation_importance",
    "reset_backends",
    "set_config",
    "to_onnx",
]
