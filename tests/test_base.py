"""A fit is published atomically, and no assignable attribute can mislead a kernel."""

import copy
import inspect
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.base import BaseEstimator

from mltrainers import dispatch
from tests.estimators import NAMES, add_text_column, make_dataset_for, make_estimator
from tests.forest.datasets import predict_outputs

MUTATORS = ("fit", "partial_fit", "set_")
SPECIAL_METHODS = ["__getstate__", "__len__", "__iter__", "__getitem__"]


def make_small_estimator(name):
    model = make_estimator(name)
    return model.set_params(n_estimators=2, max_depth=3) if hasattr(model, "apply") else model


def make_refit_data(name, change):
    """Return the datasets of two fits. The second has other targets, and one more class."""
    (X, y), (X_new, y_new) = make_dataset_for(name), make_dataset_for(name, seed=1)
    y_new = np.where(X_new[:, 3] > 1, -1, y_new) + 10
    if change == "categories":
        return (add_text_column(X), y), (add_text_column(X_new, ("0", "a", "b", "c")), y_new)
    return (X, y), (X_new[:, :2] if change == "columns" else X_new, y_new)


def to_builtins(value):
    """Convert a result to nested lists and strings, which compare by value."""
    if isinstance(value, pd.DataFrame | pd.Series | np.ndarray) or sparse.issparse(value):
        array = value.toarray() if sparse.issparse(value) else np.asarray(value)
        return str(array.tolist()) if array.dtype == object else (array.shape, array.tobytes())
    if isinstance(value, dict):
        return to_builtins(sorted(value.items(), key=lambda item: str(item[0])))
    if isinstance(value, list | tuple) or hasattr(value, "__next__"):
        return list(map(to_builtins, value))
    if hasattr(value, "tree_"):
        return to_builtins([value.tree_.threshold, value.tree_.value, value.n_features_in_])
    if hasattr(value, "__dict__") and not callable(value):
        return to_builtins(vars(value))
    return type(value).__name__ if callable(value) else repr(value)


def get_outcome(call):
    try:
        return to_builtins(call())
    except (ValueError, AttributeError) as error:
        return repr(error)


def list_readers(model):
    """Return the public methods and properties, except scikit-learn's that read no model."""
    names = {name for name in dir(type(model)) if not name.startswith(("_", *MUTATORS))}
    names |= {name for name in SPECIAL_METHODS if hasattr(model, name)}
    return sorted(names - set(dir(BaseEstimator)) | {"__getstate__"})


def read_member(model, name, X, y):
    member = getattr(model, name)
    if not inspect.ismethod(member):
        return member
    arguments = {"X": X, "y": y, "quantiles": [0.2, 0.8], "index": 0}
    required = [
        arguments.get(parameter.name, "x0 = 0")  # Any other is a hypothesis.
        for parameter in inspect.signature(member).parameters.values()
        if parameter.default is parameter.empty or parameter.name == "quantiles"
    ]
    return member(*required)


def make_swapping_model(old, new, n_reads):
    """Return ``old``, with ``new`` published after that number of attribute reads."""
    reads = []

    def read_and_swap(self, name):
        if self is model:
            reads.append(name)
            if len(reads) == n_reads + 1:
                self.__dict__ = vars(new).copy()
        return object.__getattribute__(self, name)

    namespace = {"__getattribute__": read_and_swap}
    model = object.__new__(type(type(old).__name__, (type(old),), namespace))
    model.__dict__ = vars(old).copy()
    return model, reads


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("change", ["targets", "columns", "categories"])
@pytest.mark.parametrize("name", NAMES)
def test_every_method_and_property_reads_one_model(name, change):
    """Publish another model between each two reads of an attribute, as a thread could."""
    datasets = make_refit_data(name, change)
    old, new = (make_small_estimator(name).fit(*data) for data in datasets)
    inconsistent = set()
    for member in list_readers(old):
        read = partial(read_member, name=member, X=datasets[0][0], y=datasets[0][1])
        expected = [get_outcome(partial(read, copy.copy(model))) for model in (old, new)]
        for n_reads in count():
            model, reads = make_swapping_model(old, new, n_reads)
            outcome = get_outcome(partial(read, model))
            if outcome not in expected:
                inconsistent.add(member)
            if len(reads) <= n_reads:
                break
            if get_outcome(partial(read, model)) != expected[1]:
                inconsistent.add(f"cache of {member}")
    assert not inconsistent


@pytest.fixture
def frequent_thread_switches():
    previous = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(previous)


@pytest.mark.usefixtures("frequent_thread_switches")
@pytest.mark.parametrize("change", ["targets", "columns"])
@pytest.mark.parametrize("name", NAMES)
def test_prediction_during_refit_is_that_of_the_old_or_new_model(name, change, backend):
    datasets, model = make_refit_data(name, change), make_small_estimator(name)
    predict = partial(get_outcome, lambda: model.predict(datasets[0][0]))
    model.set_params(backend=backend)
    expected = [model.fit(*data).backend_ and predict() for data in datasets]
    is_done = threading.Event()

    def count_inconsistent():
        return sum(predict() not in expected for _ in iter(is_done.is_set, True))

    with ThreadPoolExecutor(1) as executor:
        reader = executor.submit(count_inconsistent)
        try:
            for index in [0, 1] * 5:
                assert model.fit(*datasets[index]).backend_ == backend
                assert predict() == expected[index]
        finally:
            is_done.set()
        assert reader.result() == 0


@pytest.mark.usefixtures("frequent_thread_switches")
def test_concurrent_partial_fits_lose_no_rows(backend):
    (X, y), model = make_dataset_for("ols"), make_estimator("ols", backend=backend)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(model.partial_fit, np.split(X, 10), np.split(y, 10)))
    assert (model.backend_, model.n_samples_seen_) == (backend, len(y))


@pytest.mark.parametrize("name", NAMES)
def test_parameter_set_during_a_fit_is_kept(name, inject_into_backend):
    model = make_estimator(name, backend="numba")
    inject_into_backend(lambda: model.set_params(n_jobs=3))
    assert model.fit(*make_dataset_for(name)).n_jobs == 3


@pytest.mark.parametrize("n_features", [5, 300])
@pytest.mark.parametrize("name", NAMES)
def test_assigned_n_features_in_raises(name, n_features, backend):
    model = make_small_estimator(name).fit(*make_dataset_for(name, 400, 100))
    model.n_features_in_ = n_features
    X, y = make_dataset_for(name, 400, n_features)
    methods = ["predict", "predict_proba", "predict_interval", "apply", "decision_path"]
    for method in filter(partial(hasattr, model), methods):
        for features in (X, X[:1], sparse.csr_array(X)):
            with pytest.raises(ValueError, match="features"):
                read_member(model, method, features, y)
    if hasattr(model, "partial_fit"):
        with pytest.raises(ValueError, match=r"features|target"):
            model.partial_fit(X, y)
    assert not dispatch.has_failures()


@pytest.mark.parametrize("sparse_class", [sparse.csr_array, sparse.csc_matrix])
@pytest.mark.parametrize(
    ("field", "index", "value"),
    [("indices", 3, 10**6), ("indices", 3, -1), ("indptr", 2, 10**6), ("indptr", -1, 10**6)],
)
@pytest.mark.parametrize("name", NAMES)
def test_out_of_range_sparse_indices_raise(name, field, index, value, sparse_class, backend):
    (X, y), model = make_dataset_for(name), make_small_estimator(name)
    expected = predict_outputs(model.fit(X, y), X)
    X_invalid = sparse_class(X)
    getattr(X_invalid, field)[index] = value
    methods = ["fit", "partial_fit", "predict", "predict_interval", "score", "decision_path"]
    for method in filter(partial(hasattr, model), methods):
        with pytest.raises(ValueError, match=r"(?i)ind(ex|ices|ptr)"):
            read_member(model, method, X_invalid, y)
    assert_array_equal(predict_outputs(model, X), expected)
