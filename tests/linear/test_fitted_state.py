"""Assigned attributes, saved state and invalid sparse input give an error or right results."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from mltrainers import LinearRegression, LogisticRegression, OLSRegressor, Ridge
from mltrainers.linear import results
from mltrainers.solvers.least_squares import conjugate_gradient
from tests.linear.data import make_classification, make_regression


def test_model_built_from_coefficients_predicts_and_loads(backend):
    X, model = make_regression()[0], OLSRegressor()
    model.coef_, model.intercept_ = [[1, 2, 3, 4, 5], [0, 0, 0, 0, 1]], 2
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(X), X @ np.transpose(model.coef_) + 2)
    assert not hasattr(model, "p_values_")
    with pytest.raises(ValueError, match="cannot continue"):
        model.partial_fit(X, X[:, :2])


@pytest.mark.parametrize("estimator_class", [OLSRegressor, LogisticRegression])
@pytest.mark.parametrize("name", ["coef_", "intercept_", "n_features_in_"])
@pytest.mark.parametrize("value", [np.ones(9), np.ones((2, 2, 2)), [], "text", None, 1j])
def test_invalid_attribute_is_rejected(backend, estimator_class, name, value):
    X, y, _ = make_classification(n_classes=3)
    model = estimator_class().fit(X, y)
    setattr(model, name, value)
    with pytest.raises(ValueError, match=name):
        pickle.dumps(model)
    if name != "n_features_in_":
        with pytest.raises(ValueError, match=name):
            model.predict(X)


def iter_corrupted(value):
    """Yield copies of a saved state in which one array or record is changed."""
    if isinstance(value, np.ndarray) and value.size:
        yield from (value[1:], value[..., None], value.astype(str), value.astype(np.float32))
        yield from (value + 10**6, -1 - value) if value.dtype.kind == "i" else ()
    elif isinstance(value, dict):
        for key, item in value.items():
            is_parameter = key in OLSRegressor().get_params()
            changes = () if is_parameter else iter_corrupted(item)
            yield from (value | {key: changed} for changed in changes)
    elif isinstance(value, list | tuple) and value:
        yield value[1:]
        for index, item in enumerate(value):
            yield from ([*value[:index], c, *value[index + 1 :]] for c in iter_corrupted(item))
    else:
        yield from (None, np.ones(7))


@pytest.mark.parametrize(
    "shape", [(60, 4), (400, 130), (400, 131)], ids=["eager", "dense", "sparse"]
)
def test_corrupted_state_is_rejected_or_works(monkeypatch, shape):
    monkeypatch.setattr(conjugate_gradient, "_QUADRATIC_COST", 500)
    X, y, _ = make_regression(*shape)
    if shape[1] == 131:
        X = sparse.random_array(shape, density=0.03, format="csr", rng=0)
    model, Y, n_rejected = OLSRegressor().fit(X, np.c_[y, y**2]), np.ones((9, 2)), 0
    for state in iter_corrupted(model.__getstate__()):
        loaded = OLSRegressor()
        try:
            loaded.__setstate__(copy.deepcopy(state))
        except ValueError:
            n_rejected += 1
            continue
        assert loaded.predict_interval(X[:9]).shape == (9, 2, 2)
        assert len(loaded.summary().tables) == 2
        assert loaded.partial_fit(X[:9], Y).n_samples_seen_ == len(y) + 9
    assert n_rejected > 40


def test_refit_during_lazy_statistics_does_not_mix_models(monkeypatch):
    X, y, _ = make_regression(400, 130)
    model, compute = OLSRegressor().fit(X, y), results.compute_deferred_statistics
    expected = [OLSRegressor().fit(X, target).conf_int() for target in (y, y**2)]

    def refit_and_compute(previous):
        monkeypatch.undo()
        model.fit(X, y**2)
        return compute(previous)

    monkeypatch.setattr(results, "compute_deferred_statistics", refit_and_compute)
    assert_array_equal([model.conf_int(), model.conf_int()], expected)


def test_partial_fit_leaves_shallow_copies_unchanged():
    X, y, _ = make_regression(400, 130)
    model = OLSRegressor().fit(X, y)
    shallow, saved, aic = copy.copy(model), pickle.dumps(model), model.aic_
    assert model.partial_fit(X, y).aic_ != aic
    assert (pickle.dumps(shallow), shallow.aic_) == (saved, aic)


@pytest.mark.parametrize(
    "estimator_class", [OLSRegressor, LinearRegression, Ridge, LogisticRegression]
)
@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "bsr", "lil", "dok"])
@pytest.mark.parametrize("index", [-1, 10**6])
def test_out_of_bounds_sparse_index_is_rejected(backend, estimator_class, sparse_format, index):
    X, y, _ = make_classification(40)
    model, invalid = estimator_class().fit(X, y), sparse.csr_array(X).asformat(sparse_format)
    if sparse_format == "lil":
        invalid.rows[0][-1] = index
    elif sparse_format == "dok":
        invalid._dict[0, index] = 1.0
    else:
        (invalid.col if sparse_format == "coo" else invalid.indices)[-1] = index
    for method, arguments in (("fit", [y]), ("predict", []), ("partial_fit", [y])):
        if hasattr(model, method):
            with pytest.raises(ValueError, match=r"ind(ex|ices)"):
                getattr(model, method)(invalid, *arguments)
