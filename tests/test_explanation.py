"""The result of ``predict_shap``, on every estimator: raw columns, shap's plots and Dask."""

import dask.array as da
import dask.dataframe as dd
import matplotlib.pyplot as plt
import polars as pl
import pytest
import shap
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError

from tests import estimators, frames
from tests.processes import run_python


def predict_explained_output(model, X):
    methods = (getattr(model, name, None) for name in ("decision_function", "predict_proba"))
    return next(filter(None, methods), model.predict)(X)


def fit_on_frame(name):
    X, y = frames.make_frame(150, frames.get_missing_fraction(name))
    return frames.fit_estimator(name, X, y), X


@pytest.mark.parametrize("name", estimators.NAMES)
def test_values_add_up_to_the_output(name):
    X, y = estimators.make_dataset_for(name)
    model = estimators.make_estimator(name)
    with pytest.raises(NotFittedError):
        model.predict_shap(X)
    result = model.fit(X, y).predict_shap(X[:7])
    expected = predict_explained_output(model, X[:7])
    assert_allclose(result.base_values + result.values.sum(axis=1), expected, 0, 1e-9, strict=True)
    assert result.feature_names == [f"x{index}" for index in range(6)]
    assert_array_equal(result.to_explanation().data, X[:7])
    assert_array_equal(model.predict_shap(sparse.csr_array(X[:7])).to_explanation().data, X[:7])


@pytest.mark.parametrize("name", frames.ESTIMATORS)
def test_each_input_column_has_one_value_in_the_order_of_the_fit(name):
    model, X = fit_on_frame(name)
    result = model.predict_shap(X)
    assert result.feature_names == list(X)
    total = result.base_values + result.values.sum(axis=1)
    assert_allclose(total, predict_explained_output(model, X), 0, 1e-9)
    labels = result.to_explanation().display_data.astype(str)
    reordered = X[X.columns[::-1]].assign(extra=1)
    for other in (reordered, pl.from_pandas(reordered.astype({"doors": float}))):
        other_result = model.predict_shap(other)
        assert_array_equal(other_result.values, result.values)
        assert_array_equal(other_result.to_explanation().display_data.astype(str), labels)
    row = X.dropna().index[0]
    record = model.predict_shap(reordered.loc[[row]].to_dict("records")).to_explanation()
    assert_allclose(record.values[0], result.values[row], 0, 1e-12)
    assert record.display_data[0, 2] == X["town"][row]


@pytest.mark.parametrize("name", ["RandomForestRegressor", "RandomForestClassifier"])
def test_shap_plots_show_raw_values(name):
    plt.switch_backend("agg")
    model, X = fit_on_frame(name)
    explanation = model.predict_shap(X).to_explanation()
    if name == "RandomForestClassifier":
        assert explanation.output_names == ["cheap", "dear"]
        explanation = explanation[:, :, "dear"]
    row = X.dropna().index[0]
    shap.plots.waterfall(explanation[int(row)], show=False)
    text = " ".join(label.get_text() for ax in plt.gcf().axes for label in ax.get_yticklabels())
    for expected in (f"{X['town'][row]} = town", f"{X['cut'][row]} = cut", f"{X['sold'][row]:%F}"):
        assert expected in text
    plt.close("all")
    ax = shap.plots.scatter(explanation[:, "town"], color=explanation, show=False)
    assert {"Oslo", "Bern"} < {label.get_text() for label in ax.get_xticklabels()}
    for plot in (shap.plots.beeswarm, shap.plots.bar):
        plt.close("all")
        ax = plot(explanation, show=False)
        assert set(X) <= {label.get_text() for label in ax.get_yticklabels()}
    plt.close("all")


@pytest.mark.parametrize("name", frames.ESTIMATORS)
def test_dask_frame_is_explained_lazily(name):
    model, X = fit_on_frame(name)
    expected, reads = model.predict_shap(X), []

    def read_partition(index):
        reads.append(index)
        return X[[slice(100), slice(0), slice(100, None)][index]]

    result = model.predict_shap(dd.from_map(read_partition, range(3), meta=X[:0]))
    assert isinstance(result.values, da.Array)
    assert not reads
    explanation = result.to_explanation()
    assert_allclose(explanation.values, expected.values, 0, 1e-12, strict=True)
    assert_array_equal(explanation.base_values, expected.base_values, strict=True)
    assert_array_equal(explanation.display_data[:, 2], X["town"].fillna("nan"))


def test_dask_array_keeps_its_row_chunks():
    model, (X, _) = estimators.make_fitted("classifier"), estimators.make_dataset_for("classifier")
    result = model.predict_shap(da.from_array(X[:50], (30, 2)))
    assert result.values.chunks[0] == result.base_values.chunks[0] == (30, 20)
    assert_array_equal(result.compute().values, model.predict_shap(X[:50]).values, strict=True)


def test_sklearn_backend_imports_neither_numba_nor_shap():
    script = """
import sys, numpy as np, mltrainers
X = np.random.default_rng(0).normal(size=(200, 3))
mltrainers.RandomForestRegressor(3).fit(X, X[:, 0]).predict_shap(X)
print(sorted({"numba", "shap", "daal4py"} & set(sys.modules)))
"""
    assert run_python(script).stdout.strip() == "[]"
