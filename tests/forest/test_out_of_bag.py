"""Out-of-bag results use only the samples that a tree did not draw."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import accuracy_score, balanced_accuracy_score, r2_score

from tests.estimators import FOREST_NAMES, make_dataset_for, make_estimator
from tests.forest.datasets import make_dataset, make_forest


def get_oob_outputs(model):
    return model.oob_decision_function_ if hasattr(model, "classes_") else model.oob_prediction_


@pytest.mark.parametrize("name", FOREST_NAMES)
def test_samples_that_every_tree_drew_are_nan_and_not_scored(name, backend):
    X, y = make_dataset_for(name)
    with pytest.warns(UserWarning, match="not out of bag for any tree"):
        model = make_estimator(name, n_estimators=3, oob_score=True).fit(X, y)
    assert model.backend_ == backend
    is_oob = ~np.all([np.isin(range(len(y)), drawn) for drawn in model.estimators_samples_], axis=0)
    outputs = get_oob_outputs(model)
    assert np.isnan(outputs[~is_oob]).all()
    assert np.isfinite(outputs[is_oob]).all()
    if name == "classifier":
        assert model.oob_score_ == accuracy_score(y[is_oob], outputs[is_oob].argmax(axis=1))
    else:
        assert_allclose(model.oob_score_, r2_score(y[is_oob], outputs[is_oob]))


@pytest.mark.filterwarnings("ignore:Some inputs do not have OOB scores")
def test_class_without_oob_samples_gives_nan_score_and_warning(backend):
    X, _ = make_dataset("binary", 2000)
    y = X[:, 0] > np.quantile(X[:, 0], 0.98)
    model = make_forest("binary", class_weight="balanced", oob_score=balanced_accuracy_score)
    with pytest.warns(UserWarning, match=r"oob_score_ is NaN.*\[True\].*class_weight"):
        model.fit(X, y)
    assert model.backend_ == backend
    assert np.isnan(model.oob_score_)
    assert np.isnan(model.oob_decision_function_[y]).all()
    model.set_params(class_weight="balanced_subsample", n_estimators=30).fit(X, y)
    assert model.oob_score_ > 0.9


@pytest.mark.parametrize("name", FOREST_NAMES)
def test_warm_start_of_converted_forest_gives_true_oob_score_or_raises(name, backend):
    X, y = make_dataset_for(name, 3000, 12)
    model = make_estimator(name, oob_score=True, min_samples_leaf=10, max_features=3).fit(X, y)
    converted = model.to_sklearn().set_params(warm_start=True, n_estimators=31)
    if backend == "onedal":
        with pytest.raises(ValueError, match="cannot reproduce this tree's bootstrap"):
            converted.fit(X, y)
    else:
        assert_array_equal(converted.estimators_samples_, model.estimators_samples_)
        assert converted.fit(X, y).oob_score_ == pytest.approx(model.oob_score_, abs=0.02)


@pytest.mark.filterwarnings("ignore:Some inputs do not have OOB scores")
@pytest.mark.parametrize("change", ["rows", "weights", "max_samples", "bootstrap"])
def test_warm_start_with_another_sampler_does_not_leak_targets(change, backend):
    X, _ = make_dataset("regression", 600)
    y = np.random.default_rng(1).normal(size=len(X))
    model = make_forest("regression", n_estimators=30, warm_start=True)
    model.set_params(
        bootstrap=change != "bootstrap", max_samples=2.0 if change == "max_samples" else None
    )
    rows = slice(500 if change == "rows" else None)
    model.fit(X[rows], y[rows], np.linspace(1, 2, len(y)) if change == "weights" else None)
    model.set_params(n_estimators=40, oob_score=True, bootstrap=True, max_samples=None).fit(X, y)
    assert model.oob_score_ < 0  # y is noise.
