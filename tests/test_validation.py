"""Validation of X, y and ``sample_weight`` that does not depend on the encoding."""

from contextlib import nullcontext

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.utils import estimator_checks

from mltrainers import OLSRegressor, RandomForestRegressor
from tests.frames import ESTIMATORS, make_estimator, make_frame, make_target

GROUPS = np.arange(200) % 4
REGRESSORS = [OLSRegressor, RandomForestRegressor]


@pytest.mark.parametrize("name", ESTIMATORS)
def test_index_in_another_order_is_rejected(name):
    X, y = make_frame()
    y, shuffled = pd.Series(make_target(name, y)), X.sort_values("size")
    model, aligned = make_estimator(name), y.loc[shuffled.index]
    assert model.fit(shuffled, aligned).score(X, y) > 0.8
    message = r"Pass y.loc\[X.index\] to pair them by label, or y.to_numpy\(\)"
    for method in (model.fit, model.score, getattr(model, "partial_fit", model.fit)):
        with pytest.raises(ValueError, match=message):
            method(shuffled, y)
    with pytest.raises(ValueError, match="X and sample_weight have the same index labels"):
        model.fit(X=shuffled, y=aligned, sample_weight=pd.Series(np.ones(len(X))))
    with pytest.raises(ValueError, match=message):
        model.fit(dd.from_pandas(shuffled, 1, sort=False), dd.from_pandas(y, 1))


def test_other_index_labels_pair_by_position():
    X, y = make_frame()
    model = OLSRegressor().fit(X[100:], pd.Series(y[100:]))
    assert_allclose(model.coef_, OLSRegressor().fit(X[100:], y[100:]).coef_)


@pytest.mark.parametrize("regressor", REGRESSORS)
@pytest.mark.parametrize("container", [np.asarray, pd.Series])
def test_nat_in_y_is_rejected(regressor, container):
    durations = GROUPS.astype("m8[s]")
    durations[7] = np.timedelta64("NaT", "s")
    with pytest.raises(ValueError, match="y contains NaT"):
        regressor().fit(GROUPS[:, None], container(durations))


def test_nat_in_an_array_is_missing():
    days = GROUPS.astype("M8[D]")[:, None]
    days[7] = np.datetime64("NaT", "D")
    with pytest.raises(ValueError, match="NaN"):
        OLSRegressor().fit(days, GROUPS)


@pytest.mark.parametrize("regressor", REGRESSORS)
def test_overflowing_weights_are_rejected(regressor):
    with pytest.raises(ValueError, match="overflows float64"):
        regressor().fit(GROUPS[:, None], GROUPS, np.full(200, 1e307))


@pytest.mark.parametrize("name", ESTIMATORS)
def test_sklearn_feature_name_check_passes_but_for_column_order(name, monkeypatch):
    """The check's first invalid frame has reordered columns, which are matched by label here."""
    raises, messages = estimator_checks.raises, []

    def raises_unless_reordered(error_type, match, **options):
        messages.append(match)
        return nullcontext() if "order" in match else raises(error_type, match=match, **options)

    monkeypatch.setattr(estimator_checks, "raises", raises_unless_reordered)
    estimator_checks.check_dataframe_column_names_consistency(name, make_estimator(name))
    assert len(set(messages)) == 3
