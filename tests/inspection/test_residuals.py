import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse

from mltrainers import LogisticRegression, OLSRegressor, ResidualDiagnosticsDisplay
from tests.inference.logistic_data import make_classes, make_table


@pytest.fixture(autouse=True)
def close_figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def test_weighted_diagnostics_equal_statsmodels(backend):
    X, y, _ = make_table(200)
    X.index, weights = [f"row ${index}^$" for index in range(200)], np.arange(200) % 4
    model, kept = OLSRegressor().fit(X, y.rename("$_$"), weights), weights > 0
    display = ResidualDiagnosticsDisplay.from_estimator(
        model, X, y.rename("$_$"), sample_weight=weights
    )
    design, roots = sm.add_constant(model.encode(X))[kept], np.sqrt(weights[kept])
    expected = sm.OLS(y[kept].to_numpy() * roots, design * roots[:, None]).fit().get_influence()
    assert_allclose(display.points_[0].get_xydata().T, [model.predict(X[kept]), expected.resid])
    assert_allclose(display.points_[1].get_ydata(), np.sort(expected.resid_studentized_internal))
    assert_allclose(display.points_[2].get_xdata(), expected.hat_matrix_diag)
    assert_allclose(display.cooks_distance, expected.cooks_distance[0])
    largest = X.index[kept][np.argsort(-expected.cooks_distance[0])[:3]]
    assert [text.get_text() for text in display.ax_[2].texts] == list(largest)
    display.figure_.canvas.draw()  # Math text such as "$_$" would raise.


def test_leverage_of_sparse_ridge_target_is_the_hat_diagonal():
    X, y = make_classes(n_rows=50)
    Y = np.column_stack([y, X[:, 0] + y])
    model = OLSRegressor([0, 3], fit_intercept=False).fit(X, Y)
    axes = plt.subplots(3)[1]
    display = ResidualDiagnosticsDisplay.from_estimator(
        model, sparse.csr_array(X), Y, target=1, ax=axes, ms=9
    )
    assert_allclose(display.leverage, np.diag(X @ np.linalg.solve(X.T @ X + 3 * np.eye(4), X.T)))
    assert display.points_[2].axes is axes[2]
    assert display.points_[0].get_markersize() == 9
    with pytest.raises(ValueError, match="target must be an index from 0 to 1"):
        ResidualDiagnosticsDisplay.from_estimator(model, X, Y)


def test_dropped_rows_and_rows_of_leverage_one_are_left_out():
    X, y, _ = make_table(60)
    X.loc[3, "a"], X.loc[5, "cut"] = np.nan, "Rare"
    model = OLSRegressor(missing="drop").fit(X, y)
    display = ResidualDiagnosticsDisplay.from_estimator(model, X, y)
    assert display.row_labels[:5].tolist() == [0, 1, 2, 4, 5]
    assert np.flatnonzero(np.isnan(display.cooks_distance)).tolist() == [4]
    assert "1 of leverage 1" in display.ax_[2].get_xlabel()


def test_unsupported_input_is_rejected():
    X, y = make_classes(n_rows=50)
    model, plot = OLSRegressor().fit(X, y), ResidualDiagnosticsDisplay.from_estimator
    for other_X, other_y in [(X[:40], y[:40]), (X, y[::-1])]:
        with pytest.raises(ValueError, match="must be the training data"):
            plot(model, other_X, other_y)
    with pytest.raises(TypeError, match="in memory"):
        plot(model, da.from_array(X), y)
    with pytest.raises(TypeError, match="must be an OLSRegressor"):
        plot(LogisticRegression().fit(X, y), X, y)
    with pytest.raises(ValueError, match="no residual variance"):
        plot(OLSRegressor().fit(X[:5], y[:5]), X[:5], y[:5])
