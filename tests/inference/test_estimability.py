import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from mltrainers import OLSRegressor
from mltrainers.linear import design

pytestmark = pytest.mark.filterwarnings("error:The prediction is not estimable")


def make_trial(unit=1.0):
    """The dose is a function of the site."""
    rng = np.random.default_rng(0)
    site = rng.integers(4, size=200)
    X = pd.DataFrame({"age": rng.normal(50, 9, 200), "dose": unit * (10.1 + 5.3 * site**2)})
    return X.assign(site=np.array(list("abcd"))[site]), rng.normal(size=200) + site


@pytest.mark.parametrize("unit", [1.0, 1e-3, 1e-12, 1e9])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("is_eliminated", [False, True])
def test_row_that_breaks_a_dependency_warns(
    backend, unit, fit_intercept, is_eliminated, monkeypatch
):
    if is_eliminated:
        monkeypatch.setattr(design, "_select_eliminated", lambda *_: [2])
    X, y = make_trial(unit)
    model = pickle.loads(pickle.dumps(OLSRegressor(fit_intercept=fit_intercept).fit(X, y)))
    model.predict(X.assign(age=1e6))
    X.loc[[3, 8], "dose"] *= 1.001
    with pytest.warns(UserWarning, match=r"not estimable for 2 of 200 rows.*\[3, 8\]"):
        model.predict(X)


@pytest.mark.parametrize("to_format", [np.float32, sparse.csc_array, da.from_array])
def test_estimable_rows_in_other_formats_do_not_warn(to_format):
    X, y = make_trial()
    encoded = OLSRegressor().fit(X, y).encode(X) + np.array([0, 1e4, 0, 0, 0])
    model = OLSRegressor().fit(encoded, y)
    assert np.asarray(model.predict(to_format(encoded))) == pytest.approx(
        model.predict(encoded), abs=1e-3
    )


@pytest.mark.parametrize("n_features", [3, 150])
@pytest.mark.parametrize("constant", [0.0, 0.1])
def test_constant_column_that_varies_warns(n_features, constant):
    X = np.random.default_rng(0).normal(size=(400, n_features))
    X[:, 1] = constant
    model = OLSRegressor().fit(X, X[:, 0] ** 2)
    model.predict(X)
    with pytest.warns(UserWarning, match="not estimable for 400 of 400 rows"):
        model.predict(X + 0.01)


def test_penalty_or_further_rows_make_predictions_estimable():
    X, y = make_trial()
    broken = X.assign(dose=X["age"] ** 2)
    assert np.isfinite(OLSRegressor(1.0).fit(X, y).predict(broken)).all()
    assert np.isfinite(OLSRegressor().fit(X, y).partial_fit(broken, y).predict(broken)).all()


@pytest.mark.parametrize("is_collinear", [False, True])
def test_one_row_category_has_leverage_note_and_is_not_called_collinear(is_collinear):
    X, y = make_trial()
    X = X.assign(site=["z", *X["site"][1:]], dose=2 * X["age"] if is_collinear else X["age"] ** 2)
    model = pickle.loads(pickle.dumps(OLSRegressor(cov_type="HC3").fit(X, y)))
    text = " ".join(model.summary().as_text().split())
    assert np.isnan(model.standard_errors_[-1])
    assert "leverage 1" in text
    assert ("constant columns): age, dose." in text) if is_collinear else "collinear" not in text
    assert np.isfinite(model.predict(X)).all()
