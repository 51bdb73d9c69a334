"""The displays plot the models' estimates."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.exceptions import NotFittedError

import mltrainers
from mltrainers import CoefficientDisplay, OLSRegressor, QuantileBandDisplay
from tests.frames import fit_estimator, make_frame


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def get_tick_labels(display):
    return [label.get_text() for label in display.ax_.get_yticklabels()]


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_coefficient_display_plots_estimates_and_intervals(fit_intercept, backend):
    model = fit_estimator("OLSRegressor", *make_frame(), backend, fit_intercept=fit_intercept)
    display = CoefficientDisplay.from_estimator(model, level=0.8)
    assert get_tick_labels(display) == list(model.encoded_names_)
    assert_array_equal(display.points_.get_xdata(), model.coef_)
    bounds = np.array(display.intervals_.get_segments())[:, :, 0]
    assert_array_equal(bounds, model.conf_int(0.8)[int(fit_intercept) :])
    assert "80%" in display.ax_.get_xlabel()


def test_coefficient_display_takes_names_target_and_style():
    X, y = make_frame()
    model, ax = OLSRegressor().fit(X, np.column_stack([y, -y])), plt.subplots()[1]
    display = CoefficientDisplay.from_estimator(
        model, names=["count", "size"], target=1, ax=ax, color="red"
    )
    assert (display.ax_, display.points_.get_color()) == (ax, "red")
    assert_array_equal(display.points_.get_xdata(), model.coef_[1, [1, 0]])
    with pytest.raises(ValueError, match="2 targets"):
        CoefficientDisplay.from_estimator(model)
    with pytest.raises(ValueError, match=r"\['cut'\], which are not in"):
        CoefficientDisplay.from_estimator(model, names=["cut"], target=0)


def test_inestimable_coefficients_are_omitted_and_labels_are_not_parsed():
    X, y = make_frame()
    X = X[["size", "count"]].assign(**{r"$\bad$": X["size"]})
    display = CoefficientDisplay.from_estimator(OLSRegressor().fit(X, y))
    assert get_tick_labels(display) == ["size (not estimable)", "count", r"$\bad$ (not estimable)"]
    assert list(display.points_.get_ydata()) == [1]
    display.figure_.canvas.draw()


def test_coefficient_display_requires_fitted_confidence_intervals():
    with pytest.raises(NotFittedError):
        CoefficientDisplay.from_estimator(OLSRegressor())
    with pytest.raises(TypeError, match="no confidence intervals"):
        CoefficientDisplay.from_estimator(fit_estimator("RandomForestRegressor", *make_frame()))


def test_band_display_from_arrays():
    bands = {"lower": [2, 0], "median": [3, 1], "upper": [4, 2], "level": 0.5}
    display = QuantileBandDisplay(**bands, y=[4, 9]).plot()
    assert display.coverage_ == 0.5
    assert_array_equal(display.scatter_.get_offsets(), [[0, 9], [1, 4]])
    assert set(map(tuple, display.band_.get_paths()[0].vertices)) == {
        (0, 0),
        (0, 2),
        (1, 2),
        (1, 4),
    }
    assert QuantileBandDisplay(**bands).plot().scatter_ is None
    with pytest.raises(ValueError, match="inconsistent numbers"):
        QuantileBandDisplay(**bands, y=[1])


@pytest.mark.parametrize("x_column", [None, "size", "sold"])
def test_band_display_from_quantile_forest(x_column, backend):
    model = mltrainers.RandomForestQuantileRegressor(20, random_state=0).fit(*make_frame())
    assert model.backend_ == backend
    X, y = make_frame(100, seed=1)
    display = QuantileBandDisplay.from_estimator(model, X, y, x=x_column and X[x_column])
    lower, median, upper = model.predict(X, quantiles=[0.05, 0.5, 0.95]).T
    order = np.argsort(X[x_column].to_numpy() if x_column else median, kind="stable")
    assert_array_equal(display.line_.get_ydata(), median[order])
    assert display.coverage_ == np.mean((lower <= y) & (y <= upper))
    assert display.ax_.get_xlabel() == (x_column or "Rows, in order of predicted median")
    with pytest.raises(ValueError, match="level must be"):
        QuantileBandDisplay.from_estimator(model, X, level=90)
