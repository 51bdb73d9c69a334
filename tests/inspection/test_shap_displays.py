import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from mltrainers import ShapSummaryDisplay, ShapWaterfallDisplay
from tests.frames import CUTS, make_estimator, make_frame
from tests.inspection.test_displays import NAME, close_figures  # noqa: F401

DISPLAYS = [ShapSummaryDisplay, ShapWaterfallDisplay]
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def fitted():
    X, y = make_frame(120, missing_fraction=0.1)
    X = X.rename(columns={"size": NAME}).replace({"town": {"Oslo": r"$\frac$"}})
    return make_estimator("RandomForestRegressor", max_depth=5).fit(X, y), X


def get_row_labels(display):
    return [label.get_text() for label in display.ax_.get_yticklabels()]


def get_bar_end(bar):
    return bar.get_x() + bar.get_width()


def test_summary_shows_the_largest_columns_without_overlap(fitted):
    result = fitted[0].predict_shap(fitted[1])
    display = ShapSummaryDisplay(shap_values=result).plot(max_display=5)
    order = np.argsort(-np.abs(result.values).mean(axis=0))[:5]
    for row, (index, points) in enumerate(zip(order, display.points_, strict=True)):
        x, y = points.get_offsets().T
        assert_array_equal(x, result.values[:, index])
        assert np.abs(y - row).max() < 0.5
        assert len(set(zip(x, y, strict=True))) == len(x)
        assert get_row_labels(display)[row][:4] == result.feature_names[index][:4]


def test_summary_colors_follow_the_raw_values(fitted):
    model, X = fitted
    display = ShapSummaryDisplay.from_estimator(model, X[X.columns[::-1]])
    display.figure_.canvas.draw()
    colors = {
        label: points.get_facecolor()[:, :3]
        for label, points in zip(get_row_labels(display), display.points_, strict=True)
    }
    for name in ("count", "cut", "sold", "wait", "town"):
        assert_array_equal(
            np.ptp(colors[name], axis=1) == 0,
            X[name].isna()
            | (
                colors[name].max(axis=1) < 0.2  # The third category is black.
            ),
        )
    for name in ("count", "cut", "sold", "wait"):
        red = colors[name][X[name].dropna().sort_values().index, 0]
        assert (np.diff(red) >= 0).all()
        assert red[0] < red[-1]
    for text in display.ax_.texts:
        rows = (X["town"] == text.get_text()[2:]).to_numpy()
        assert {plt.matplotlib.colors.to_hex(c) for c in colors["town"][rows]} == {text.get_color()}
    assert len(display.ax_.texts) == 3
    legend = [text.get_text() for text in display.ax_.get_legend().get_texts()]
    assert legend == ["Low value", "High value", "Missing"]


def test_summary_draws_the_most_influential_categories_on_top():
    X = pd.DataFrame({"shop": list("abcdefgh") * 5})
    model = make_estimator("OLSRegressor").fit(X, [9, -8, 0, 0, 7, 0, 1, 0] * 5)
    display = ShapSummaryDisplay.from_estimator(model, X)
    assert {text.get_text()[2:] for text in display.ax_.texts} == set("abe")
    assert_array_equal(np.abs(display.points_[0].get_offsets()[:, 0]) > 5, np.arange(40) >= 25)


@pytest.mark.parametrize("max_display", [3, 8])
def test_waterfall_leads_from_the_expected_value_to_the_prediction(fitted, max_display):
    model, X = fitted
    display = ShapWaterfallDisplay.from_estimator(model, X[:9], row=7, max_display=max_display)
    display.figure_.canvas.draw()
    starts, ends = np.array([(bar.get_x(), get_bar_end(bar)) for bar in display.bars_]).T
    assert_allclose(starts, [*ends[1:], model.predict_shap(X[:1]).base_values[0]])
    assert ends[0] == pytest.approx(model.predict(X)[7])
    assert (np.diff(np.abs(ends - starts)[:max_display]) <= 0).all()
    assert ("5 other columns" in get_row_labels(display)) == (max_display == 3)


def test_waterfall_labels_a_record_with_its_values(fitted):
    model, X = fitted
    values = {"count": 1234567, "town": None, "cut": CUTS[2], "sold": "2024-03-01", "doors": np.nan}
    display = ShapWaterfallDisplay.from_estimator(model, X.iloc[0].to_dict() | values)
    assert set(get_row_labels(display)) >= {
        *("count = 1234567", "town = missing", "cut = Very Good"),
        *("sold = 2024-03-01", "doors = missing"),
    }


@pytest.mark.parametrize(
    ("classes", "output", "index"),
    [(["a", "b"], None, 1), (["a", "b", "c"], "c", 2), (["a", "b", "c"], 1, 1), ([1, 2, 3], 1, 0)],
)
def test_output_selects_a_class(classes, output, index):
    X = make_frame(60)[0]
    model = make_estimator("RandomForestClassifier").fit(X, np.resize(classes, len(X)))
    display = ShapWaterfallDisplay.from_estimator(model, X[:1], output=output)
    assert get_bar_end(display.bars_[0]) == pytest.approx(model.predict_proba(X)[0, index])
    assert display.ax_.get_xlabel().endswith(f"for {classes[index]}")


@pytest.mark.parametrize("display_type", DISPLAYS)
def test_invalid_arguments_are_rejected_before_a_figure_opens(display_type, fitted):
    model, X = fitted
    classifier = make_estimator("RandomForestClassifier").fit(X, np.resize([1, 2, 3], len(X)))
    for estimator, options, message in [
        (classifier, {}, "output must be one of"),
        (classifier, {"output": 0}, "output must be one of"),
        (model, {"output": 1}, "single output"),
        (model, {"max_display": 0}, "max_display"),
    ]:
        with pytest.raises(ValueError, match=message):
            display_type.from_estimator(estimator, X[:2], **options)
    assert not plt.get_fignums()


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, pd.DataFrame])
@pytest.mark.parametrize("display_type", DISPLAYS)
def test_constant_and_missing_columns_are_drawn_on_given_axes(display_type, convert):
    X = np.c_[np.arange(20.0), np.ones(20), np.arange(20) % 2]
    model, ax = make_estimator("RandomForestRegressor").fit(convert(X), X[:, 0]), plt.subplots()[1]
    X[:, 2] = 0 if convert is sparse.csr_array else np.nan
    for rows in (X, X[:1]):
        display = display_type.from_estimator(model, convert(rows), ax=ax)
        display.figure_.canvas.draw()
        assert display.ax_ is ax
        assert len(get_row_labels(display)) == 3
