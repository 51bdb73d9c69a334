"""Inputs on which other forests are wrong, crash or hang."""

import threading
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mltrainers
from tests.forest.datasets import KINDS, make_dataset, make_forest, predict_outputs


def test_heavy_tailed_feature_keeps_resolution(backend):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.lognormal(0, 2, 10_000), rng.normal(size=(10_000, 2))])
    y = np.minimum(X[:, 0], 400) + rng.normal(size=10_000)
    model = make_forest("regression", n_estimators=30).fit(X[:5000], y[:5000])
    assert np.mean((model.predict(X[5000:]) - y[5000:]) ** 2) < 5


def test_class_of_the_largest_values_is_separated(backend):
    X = np.sort(np.random.default_rng(0).normal(size=(5000, 1)), axis=0)
    y = np.arange(5000) >= 4992
    assert_array_equal(make_forest("binary", n_estimators=100).fit(X, y).predict(X), y)


def test_class_weight_applies_with_max_samples(backend):
    X, y = make_dataset("binary", 500)
    model = make_forest("binary", class_weight={0: 1, 1: 3}, max_samples=0.8).fit(X, y)
    assert model.backend_ == backend
    assert y[np.concatenate(model.estimators_samples_)].mean() == pytest.approx(0.75, abs=0.05)


def test_leaves_store_class_probabilities(backend):
    X, y = np.repeat([[0.0], [1.0]], 100, axis=0), np.repeat([1, 0, 1, 0], [30, 70, 70, 30])
    model = make_forest("binary", n_estimators=1, bootstrap=False).fit(X, y)
    for predictor in (model, model.estimators_[0]):
        assert_allclose(predictor.predict_proba([[0], [1]])[:, 1], [0.3, 0.7])


def test_refit_with_fallback_replaces_the_model(backend):
    X, y = make_dataset("regression")
    model = make_forest("regression").fit(X, y)
    assert len(model.estimators_) == len(model.predict(X[:8]))  # Both fill a cache.
    with mltrainers.config_context(strict=False), warnings.catch_warnings(action="ignore"):
        model.set_params(ccp_alpha=0.001).fit(X, y + 100)
    assert model.backend_ == "sklearn"
    assert abs(model.predict(X).mean() - 100) < 1
    assert abs(model.estimators_[0].predict(X).mean() - 100) < 1


@pytest.mark.parametrize("n_rows", [300, 3000])
def test_oob_score_matches_estimators_samples(n_rows, backend):
    X, _ = make_dataset("binary", n_rows)
    y = np.random.default_rng(1).integers(0, 2, n_rows)
    model = make_forest("binary", n_estimators=40, oob_score=True).fit(X, y)
    probability_sums = np.zeros((n_rows, 2))
    for tree, sample_indices in zip(model.estimators_, model.estimators_samples_, strict=True):
        oob_indices = np.setdiff1d(np.arange(n_rows), sample_indices)
        probability_sums[oob_indices] += tree.predict_proba(X[oob_indices])
    assert model.oob_score_ == np.mean(probability_sums.argmax(axis=1) == y)
    assert model.oob_score_ < 0.5 + 1.5 / np.sqrt(n_rows)  # Chance level: no in-bag leakage.


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale", [1e-9, 1e-30, 1e30])
def test_score_is_invariant_to_feature_scale(kind, scale, backend):
    X, y = make_dataset(kind, 2000)
    scores = [
        make_forest(kind, n_estimators=20).fit(X[:1000] * s, y[:1000]).score(X[1000:] * s, y[1000:])
        for s in (1, scale)
    ]
    assert scores[1] == pytest.approx(scores[0], abs=0.01)


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e-200, 0), (1e200, 0), (1, 1e9)])
def test_error_is_invariant_to_target_scale(scale, offset, backend):
    X, y = make_dataset("regression", 2000)
    errors = []
    for factor, shift in [(1, 0), (scale, offset)]:
        model = make_forest("regression", n_estimators=20).fit(X[:1000], factor * y[:1000] + shift)
        errors.append(np.std((model.predict(X[1000:]) - shift) / factor - y[1000:]))
    assert errors[1] == pytest.approx(errors[0], rel=0.03)


@pytest.mark.parametrize("bootstrap", [True, False])
def test_zero_weight_samples_have_no_effect(bootstrap, backend):
    X, y = make_dataset("regression", 1000)
    weights = np.random.default_rng(0).random(1000) * (np.arange(1000) % 3 > 0)
    model = make_forest("regression", bootstrap=bootstrap)
    expected = model.fit(X, y + 100, weights).predict(X)
    assert_array_equal(model.fit(X, np.where(weights, y + 100, -7), weights).predict(X), expected)
    has_weight = weights > 0
    subset_model = make_forest("regression", bootstrap=bootstrap).fit(
        X[has_weight], y[has_weight] + 100, weights[has_weight]
    )
    scores = [m.score(X[~has_weight], y[~has_weight] + 100) for m in (model, subset_model)]
    assert scores[0] == pytest.approx(scores[1], abs=0.07)


@pytest.mark.parametrize("classes", [(-1, 1), ("no", "yes"), (False, True), (-(10**6), 5)])
def test_probabilities_do_not_depend_on_labels(classes, backend):
    X, y = make_dataset("binary")
    model, reference = (
        make_forest("binary").fit(X, labels) for labels in (np.array(classes)[y], y)
    )
    assert_array_equal(predict_outputs(model, X), predict_outputs(reference, X))
    assert_array_equal(model.predict(X), np.array(classes)[reference.predict(X)])


def test_deep_tree_fits_with_small_thread_stack(backend):
    X, y = np.arange(5000.0)[:, None], np.arange(5000) % 2
    model = make_forest("binary", n_estimators=1, bootstrap=False).fit(X[:9], y[:9])
    previous_size = threading.stack_size(512 * 1024)  # Trees grow on threads that each fit starts.
    try:
        model.fit(X, y)
    finally:
        threading.stack_size(previous_size)
    assert_array_equal(model.predict(X), y)
    assert model.estimators_[0].get_n_leaves() == 5000


@pytest.mark.parametrize("kind", KINDS)
def test_row_major_bins_give_the_same_forest(kind, backend, monkeypatch):
    X, y = make_dataset(kind, 6000, missing=0.05)
    column_major = predict_outputs(make_forest(kind).fit(X, y), X)
    monkeypatch.setattr("mltrainers.tree.binning._MAX_VALUES_IN_L2_CACHE", 1000)
    assert_array_equal(predict_outputs(make_forest(kind).fit(X, y), X), column_major)
