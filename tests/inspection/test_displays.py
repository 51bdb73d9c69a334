import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

from mltrainers import (
    ImportanceDisplay,
    OOBCurveDisplay,
    PartialDependenceDisplay,
    RandomForestClassifier,
    RandomForestRegressor,
    partial_dependence,
    permutation_importance,
)
from tests.frames import CUTS, make_frame

# As math text, this name would fail to render.
NAME = r"price in $\frac$ " + "of a long description " * 5


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def fitted():
    X, y = make_frame(missing_fraction=0.05)
    X = X.rename(columns={"size": NAME}).replace({"town": {"Oslo": r"$\frac$"}})
    return RandomForestRegressor(12, random_state=0, backend="numba").fit(X, y), X, y


def test_importances_are_sorted_and_truncated(fitted):
    options = {"out_of_bag": True, "random_state": 0}
    display = ImportanceDisplay.from_estimator(*fitted, max_display=4, **options)
    display.figure_.canvas.draw()
    expected = np.sort(permutation_importance(*fitted, **options).importances_mean)[::-1][:4]
    assert_allclose([bar.get_width() for bar in display.bars_], expected)
    assert "out-of-bag R²" in display.ax_.get_xlabel()
    assert display.ax_.get_position().width > 0.55


def test_oob_curve_starts_at_one_tree(fitted):
    forest, X, y = fitted
    counts, scores = OOBCurveDisplay.from_estimator(forest, X, y).line_.get_data()
    assert list(counts) == list(range(1, 13))
    assert_allclose(scores, forest.compute_oob_curve(X, y))


def test_partial_dependence_of_each_column_kind(fitted):
    forest, X, _ = fitted
    features = [NAME, "sold", "cut", "town", ("wait", "sold"), ("town", "doors")]
    display = PartialDependenceDisplay.from_estimator(
        forest, X, features, kind="both", grid_resolution=8, subsample=5, n_cols=2
    )
    display.figure_.canvas.draw()
    expected = partial_dependence(forest, X, "sold", grid_resolution=8, method="brute").average[0]
    assert_allclose(display.lines_[0, 1, -1].get_ydata(), expected)
    assert "Mar" in [label.get_text() for label in display.axes_[0, 1].get_xticklabels()]
    assert [label.get_text() for label in display.axes_[1, 0].get_xticklabels()] == CUTS
    with pytest.raises(ValueError, match="same kind"):
        PartialDependenceDisplay.from_estimator(forest, X, [("town", "sold")])


def test_partial_dependence_needs_a_target_class():
    X, y = make_frame()
    forest = RandomForestClassifier(3).fit(X, np.array(["a", "b", "c"])[np.digitize(y, [3, 4])])
    display = PartialDependenceDisplay.from_estimator(forest, X, ["count"], target="c")
    expected = partial_dependence(forest, X, "count").average[2]
    assert_allclose(display.lines_[0, 0].get_ydata(), expected)
    with pytest.raises(ValueError, match="target must be one of"):
        PartialDependenceDisplay.from_estimator(forest, X, ["count"])
