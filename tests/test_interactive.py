"""The progress bar, Ctrl-C, and the HTML representation of a model."""

import os
import re
import signal
import threading
import time

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import mltrainers
from mltrainers.parallel import parallel_imap
from mltrainers.tree import training
from mltrainers.tree.bootstrap import BootstrapSampler
from tests.conftest import needs_signals
from tests.forest.datasets import make_dataset, make_forest, predict_outputs
from tests.frames import ESTIMATORS, FORESTS, fit_estimator, make_estimator, make_frame
from tests.processes import run_python


@pytest.mark.parametrize("name", FORESTS)
def test_verbose_shows_progress_bar(name, backend, capsys):
    X, y = make_frame()
    quiet = fit_estimator(name, X, y, backend, n_estimators=40)
    assert "Growing" not in capsys.readouterr().err
    model = fit_estimator(name, X, y, backend, n_estimators=40, verbose=1)
    captured = capsys.readouterr()
    assert re.search(r"Growing: 100%.* 40/40 \[\d\d:\d\d<00:00", captured.err)
    assert_array_equal(predict_outputs(model, X), predict_outputs(quiet, X))
    assert captured.out + capsys.readouterr().err == ""


@needs_signals
@pytest.mark.usefixtures("default_sigint_handler")
@pytest.mark.parametrize("kind", ["regression", "binary"])
def test_sigint_cancels_remaining_trees_and_keeps_fitted_state(kind, backend, monkeypatch):
    X, y = make_dataset(kind, 5000)
    model = make_forest(kind, n_jobs=2).fit(X, y)
    expected = predict_outputs(model, X)
    grower_class, started_seeds = training._get_grower_class(backend), []
    grow = grower_class.grow

    def grow_and_interrupt(grower, seeds, **kwargs):
        started_seeds.extend(seeds)
        if seeds[0] == model.estimators_[0].random_state:
            os.kill(os.getpid(), signal.SIGINT)
        return grow(grower, seeds, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(grower_class, "grow", grow_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.set_params(n_estimators=1000).fit(X[::-1], y)
    assert_array_equal(predict_outputs(model, X), expected)
    model.set_params(n_estimators=8).fit(X, y)
    assert model.backend_ == backend
    assert_array_equal(predict_outputs(model, X), expected)
    assert len(started_seeds) < 500


@needs_signals
@pytest.mark.usefixtures("default_sigint_handler")
def test_sigint_ends_the_wait_when_system_calls_restart():
    """Importing polars installs a SIGINT handler with ``SA_RESTART``."""
    release, finished = threading.Event(), []

    def task(item):
        time.sleep(0.05)  # Let the caller begin to wait.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        finished.append(release.wait(30))

    signal.siginterrupt(signal.SIGINT, False)
    try:
        with pytest.raises(KeyboardInterrupt), parallel_imap(task, [1], 1) as results:
            list(results)
        assert not finished
    finally:
        release.set()
        signal.siginterrupt(signal.SIGINT, True)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_html_shows_the_backend(name, backend):
    assert "Trained on" not in make_estimator(name)._repr_html_()
    model = fit_estimator(name, *make_frame(), backend)
    html = model._repr_mimebundle_()["text/html"]
    assert f"Trained on the <b>{backend}</b> backend" in html
    assert "encoded_names_" in html
    with sklearn.config_context(display="text"):
        assert model._repr_mimebundle_() == {"text/plain": repr(model)}


def test_html_shows_fallback_reason_of_nested_estimator():
    model = make_forest("regression", backend="numba", ccp_alpha=0.01)
    search = GridSearchCV(make_pipeline(model), {"randomforestregressor__max_depth": [2]}, cv=2)
    with pytest.warns(mltrainers.BackendFallbackWarning):
        search.fit(*make_frame())
    for estimator in (search, search.best_estimator_, search.best_estimator_[-1]):
        assert re.search(r"not used because it does not \w+ ccp_alpha", estimator._repr_html_())


@pytest.mark.parametrize("name", FORESTS)
def test_html_builds_no_trees_and_draws_no_samples(name, monkeypatch):
    model, drawn_seeds = fit_estimator(name, *make_frame()), []
    monkeypatch.setattr(
        BootstrapSampler, "draw_indices", lambda sampler, seed: drawn_seeds.append(seed)
    )
    for estimator in (model, make_pipeline(model)):
        assert "Fitted attributes" in estimator._repr_html_()
    assert "_tree_list" not in vars(model)
    assert not drawn_seeds


def test_html_of_assembled_forest_omits_the_backend():
    model, other = make_forest("regression"), make_forest("regression")
    other.fit(*make_dataset("regression"))
    model.estimators_, model.n_features_in_, model.n_outputs_ = other.estimators_, 6, 1
    assert "Trained on" not in model._repr_html_()


@pytest.mark.parametrize("name", ESTIMATORS)
def test_html_escapes_user_text(name):
    tag = "<img src=x>"
    X = pd.DataFrame({tag: [tag, "b", "c"] * 10})
    y = np.arange(30) if name.endswith("Regressor") else X[tag]
    model = make_estimator(name).fit(X, y)
    model.fallback_reason_ = tag
    pages = [model._repr_html_(), *([model.summary().as_html()] if name == "OLSRegressor" else [])]
    for html in pages:
        assert "<img" not in html
        assert "&lt;img src=x&gt;" in html


def test_import_loads_no_optional_library():
    optional = {"numba", "daal4py", "matplotlib", "skl2onnx", "onnx", "polars", "tqdm"}
    script = "import sys, mltrainers; print(*sys.modules)"
    assert optional.isdisjoint(run_python(script).stdout.split())
