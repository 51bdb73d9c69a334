"""The cases of the linear benchmarks. Each generator yields the cases of one section."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike
from scipy import sparse
from sklearn import linear_model
from sklearn.base import BaseEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.backends import SETTINGS
from benchmarks.linear_data import (
    Array,
    compute_logistic_objective,
    compute_max_difference,
    compute_max_gradient,
    make_classification,
    make_features,
    make_regression,
    make_sparse_regression,
)
from benchmarks.peer_process import PeerProcess
from benchmarks.timing import Contenders, scale_row_count
from mltrainers import LogisticRegression, OLSRegressor
from mltrainers.array_types import Matrix, MatrixLike

type Shapes = Sequence[tuple[int, int]]
type Models = Mapping[str, BaseEstimator]
type Calls = dict[str, Callable[[], object]]

TALL_SHAPES = [(1_000_000, 20), (500_000, 50), (500_000, 100), (100_000, 300), (50_000, 1_000)]
# n_rows, n_features, n_classes.
LOGISTIC_SHAPES = [
    (1_000_000, 20, 2),
    (200_000, 100, 2),
    (50_000, 1_000, 2),
    (10_000, 30, 2),
    (200_000, 50, 5),
    (50_000, 300, 10),
]
# n_rows, n_features, density.
SPARSE_PREDICTION_SHAPES = [
    (500_000, 1_000, 0.02),
    (1_000_000, 100, 0.05),
    (100_000, 500, 0.2),
    (200_000, 20_000, 0.002),
    (50_000, 100_000, 0.001),
]
DEFAULT_CONTENDERS = ("auto", "sklearn", "scikit-learn")


class Case(NamedTuple):
    name: str
    contenders: Contenders
    #: Maps a contender's result to its error; lower is better.
    compute_error: Callable[[Any], float] | None = None


@dataclass(frozen=True)
class Context:
    scale: float
    skipped_peers: Sequence[str]
    data_directory: Path | None
    #: Runs sklearnex's ``LogisticRegression``; ``None`` runs it in this process.
    peer_process: PeerProcess | None

    def scale_rows(self, n_rows: int) -> int:
        return scale_row_count(n_rows, self.scale)

    def uses(self, peer: str) -> bool:
        return peer not in self.skipped_peers


def make_models(estimator_class: type, contenders: Sequence[str], **params: object) -> Models:
    """Return our estimator for each setting, and scikit-learn's equivalent if it is named."""
    models = {n: estimator_class(backend=n, **params) for n in contenders if n in SETTINGS}
    if "scikit-learn" in contenders:
        least_squares = linear_model.Ridge if "alpha" in params else linear_model.LinearRegression
        is_logistic = estimator_class is LogisticRegression
        models["scikit-learn"] = (
            linear_model.LogisticRegression() if is_logistic else least_squares()
        )
    return models


def bind_method(models: Models, method: str, *args: MatrixLike) -> Calls:
    return {name: partial(getattr(model, method), *args) for name, model in models.items()}


def bind_sklearnex(context: Context, X: Array, y: Array, X_test: Array | None = None) -> Calls:
    """Bind ``fit``, or with ``X_test`` the prediction. Integer ``y`` selects the classifier."""
    if not context.uses("sklearnex"):
        return {}
    is_logistic = y.dtype.kind == "i"
    if is_logistic and context.peer_process:
        return {"sklearnex": context.peer_process.prepare((X, y), X_test)}
    from sklearnex import linear_model as accelerated

    model = accelerated.LogisticRegression() if is_logistic else accelerated.LinearRegression()
    if X_test is None:
        return {"sklearnex": partial(model.fit, X, y)}
    method = "predict_proba" if is_logistic else "predict"
    return bind_method({"sklearnex": model.fit(X, y)}, method, X_test)


def format_case_name(X: Matrix, *details: str) -> str:
    return ", ".join([f"{X.shape[0]:,} × {X.shape[1]:,}", *details])


def iter_ols_cases(
    context: Context, shapes: Shapes, contenders: Sequence[str], dtype: DTypeLike = np.float64
) -> Iterator[Case]:
    for n_rows, n_features in shapes:
        X, y = make_regression(context.scale_rows(n_rows), n_features, dtype)
        fits = bind_method(make_models(OLSRegressor, contenders), "fit", X, y)
        fits |= bind_sklearnex(context, X, y)
        yield Case(format_case_name(X), fits, partial(compute_max_gradient, X, y))


def iter_statsmodels_cases(context: Context) -> Iterator[Case]:
    import statsmodels.api as sm

    def run_ours(X: Array, y: Array) -> Array:
        return OLSRegressor(backend="auto").fit(X, y).p_values_

    def run_statsmodels(X: Array, y: Array) -> Array:
        return sm.OLS(y, sm.add_constant(X)).fit().pvalues

    for n_rows, n_features in TALL_SHAPES:
        X, y = make_regression(context.scale_rows(n_rows), n_features)
        calls = {"auto": partial(run_ours, X, y), "statsmodels": partial(run_statsmodels, X, y)}
        yield Case(format_case_name(X), calls)


def _make_logistic_case(
    context: Context, name: str, X: Array, y: Array, contenders: Sequence[str]
) -> Case:
    fits = bind_method(make_models(LogisticRegression, contenders), "fit", X, y)
    fits |= bind_sklearnex(context, X, y)
    return Case(name, fits, partial(compute_logistic_objective, X, y))


def iter_logistic_cases(context: Context, contenders: Sequence[str]) -> Iterator[Case]:
    for n_rows, n_features, n_classes in LOGISTIC_SHAPES:
        X, y = make_classification(context.scale_rows(n_rows), n_features, n_classes)
        name = format_case_name(X, f"{n_classes} classes")
        yield _make_logistic_case(context, name, X, y, contenders)


def iter_real_logistic_cases(context: Context) -> Iterator[Case]:
    if context.data_directory is None:
        raise SystemExit("The section logistic-real requires --data.")
    for name in ("magic", "letter", "adult"):
        frame = pd.read_csv(context.data_directory / f"{name}.csv.gz")
        frame = frame.sample(context.scale_rows(len(frame)), random_state=0).sort_index()
        y = pd.factorize(frame.pop("target"))[0]
        raw = np.ascontiguousarray(pd.get_dummies(frame), np.float64)
        for scaling, X in (("raw", raw), ("standardized", StandardScaler().fit_transform(raw))):
            yield _make_logistic_case(context, f"{name}, {scaling}", X, y, DEFAULT_CONTENDERS)


def _fit_for_prediction(estimator_class: type, X: Matrix, y: Array, **params: object) -> Models:
    """scikit-learn predicts with the coefficients of ``auto``."""
    models = make_models(estimator_class, ("auto", "sklearn"), **params)
    fitted = {name: model.fit(X, y) for name, model in models.items()}
    return fitted | {"scikit-learn": fitted["auto"].to_sklearn()}


def iter_prediction_cases(context: Context, shapes: Shapes) -> Iterator[Case]:
    for method, n_classes in (("predict", 0), ("predict_proba", 2), ("predict_proba", 10)):
        for n_rows, n_features in shapes:
            if n_classes:
                X, y = make_classification(2_000, n_features, n_classes)
            else:
                X, y = make_regression(2_000, n_features)
            models = _fit_for_prediction(LogisticRegression if n_classes else OLSRegressor, X, y)
            X_test = make_features(context.scale_rows(n_rows), n_features)
            calls = bind_method(models, method, X_test) | bind_sklearnex(context, X, y, X_test)
            expected = getattr(models["scikit-learn"], method)(X_test)
            name = format_case_name(X_test, f"{n_classes} classes" if n_classes else "regression")
            yield Case(name, calls, partial(compute_max_difference, expected))


def iter_sparse_prediction_cases(context: Context) -> Iterator[Case]:
    for n_rows, n_features, density in SPARSE_PREDICTION_SHAPES:
        X = make_sparse_regression(context.scale_rows(n_rows), n_features, density)[0]
        for n_outputs in (1, 10):
            y = np.random.default_rng(4).normal(size=(20, n_outputs)).squeeze()
            models = _fit_for_prediction(OLSRegressor, X[:20], y, alpha=1.0)
            calls = bind_method(models, "predict", X)
            if context.uses("MKL"):  # The product only, without an intercept or input validation.
                from sparse_dot_mkl import dot_product_mkl

                coef = np.ascontiguousarray(models["auto"].coef_.T)
                calls["MKL"] = partial(dot_product_mkl, X, coef)
            yield Case(format_case_name(X, f"{density:.1%}", f"{n_outputs} outputs"), calls)


def iter_sparse_fit_cases(context: Context) -> Iterator[Case]:
    X, y = make_sparse_regression(context.scale_rows(500_000), 1_000, 0.02)
    fits = bind_method(make_models(OLSRegressor, ("onedal", *DEFAULT_CONTENDERS)), "fit", X, y)
    if context.uses("MKL"):  # The Gram matrix only.
        from sparse_dot_mkl import gram_matrix_mkl

        fits["MKL"] = partial(gram_matrix_mkl, X, dense=True)
    yield Case(format_case_name(X, "2%"), fits)


def iter_interface_cases(context: Context, n_rows: int, n_features: int) -> Iterator[Case]:
    """Cover the other input formats, and the meta-estimators."""
    X, y = make_regression(context.scale_rows(n_rows), n_features)
    inputs = {
        "F order": np.asfortranarray(X),
        "float32": X.astype(np.float32),
        "DataFrame": pd.DataFrame(X).add_prefix("x"),
        "CSR": sparse.csr_array(X * (X > 1.5)),
        "CSC": sparse.csc_array(X * (X > 1.5)),
    }
    for estimator_class, target, grid in (
        (OLSRegressor, y, {"fit_intercept": [True, False]}),
        (LogisticRegression, y > 0, {"alpha": [10.0, 0.1]}),
    ):
        models, prefix = make_models(estimator_class, DEFAULT_CONTENDERS), estimator_class.__name__
        for input_name, data in inputs.items():
            yield Case(f"{prefix}.fit, {input_name}", bind_method(models, "fit", data, target))
            yield Case(f"{prefix}.predict, {input_name}", bind_method(models, "predict", data))
        pipelines = {name: make_pipeline(StandardScaler(), model) for name, model in models.items()}
        yield Case(f"{prefix}, Pipeline", bind_method(pipelines, "fit", X, target))
        searches = {name: GridSearchCV(model, grid, cv=3) for name, model in models.items()}
        yield Case(f"{prefix}, grid search", bind_method(searches, "fit", X, target))


def _fit_with_statistics(model: BaseEstimator, X: Matrix, y: Array) -> BaseEstimator:
    """Force the statistics that a fit defers. scikit-learn has none."""
    getattr(model.fit(X, y), "standard_errors_", None)
    return model


def iter_corner_cases(context: Context, with_statistics: bool) -> Iterator[Case]:
    """Cover the shapes and options where the statistics or the tighter tolerance cost most."""
    X, y = make_regression(1_000, 10)
    rows, ridge = context.scale_rows, {"alpha": 1.0}
    # Name, training set, parameters, and whether the fit defers its statistics.
    problems: list[tuple[str, tuple[Matrix, Array], Mapping[str, object], bool]] = [
        ("duplicate column", (np.c_[X, X[:, 0]], y), {}, False),
        ("HC3", make_regression(rows(100_000), 20), {"cov_type": "HC3"}, False),
        ("ridge", make_regression(rows(100_000), 20), ridge, False),
        ("ridge", make_regression(rows(1_200), 1_000), ridge, True),
        ("wide", make_regression(rows(300), 3_000), {}, False),
        ("CSR 0.5%", make_sparse_regression(rows(5_000), 2_000, 0.005), {}, True),
        ("CSR 0.5%, ridge", make_sparse_regression(rows(5_000), 2_000, 0.005), ridge, True),
        ("CSR 0.2%, wide", make_sparse_regression(rows(2_000), 20_000, 0.002), {}, False),
        ("CSR 0.1%, iterative", make_sparse_regression(rows(50_000), 8_000, 0.001), {}, False),
    ]
    for name, (X, y), params, is_deferred in problems:
        models = make_models(OLSRegressor, DEFAULT_CONTENDERS, **params)
        if not with_statistics:
            yield Case(format_case_name(X, name), bind_method(models, "fit", X, y))
        elif is_deferred:
            fits = {n: partial(_fit_with_statistics, model, X, y) for n, model in models.items()}
            yield Case(format_case_name(X, name), fits)


def iter_wide_logistic_cases(context: Context) -> Iterator[Case]:
    for n_rows, n_features in ((200, 2_000), (2_000, 500)):
        X, y = make_classification(context.scale_rows(n_rows), n_features, 2)
        fits = bind_method(make_models(LogisticRegression, DEFAULT_CONTENDERS), "fit", X, y)
        yield Case(format_case_name(X), fits, partial(compute_logistic_objective, X, y))
