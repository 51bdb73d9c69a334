"""Dask's expression-based arrays. The setting is read on import, so it needs a new process."""

import dask.array as da
import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from sklearn.base import clone

from tests.conftest import INSTALLED_BACKENDS
from tests.distributed.data import (
    get_class_name,
    limit_shard_rows,
    make_arrays,
    make_models,
    make_target,
    to_dask_array,
    to_dask_frame,
)
from tests.forest.datasets import predict_outputs
from tests.processes import run_python


def check_expression_arrays(model):
    X, y = make_arrays()
    y = make_target(model, y)
    lazy_X, weights = da.from_array(X, chunks=(300, 2)) + 0, np.linspace(1, 2, len(y))
    assert hasattr(lazy_X, "expr")
    expected = clone(model).fit(X, y, weights)
    frame, series = to_dask_frame(pd.DataFrame(X)), to_dask_frame(pd.Series(y))
    for features, target in [(lazy_X, to_dask_array(y)), (frame, y), (lazy_X, series)]:
        model.fit(features, target, weights)
        assert model.backend_ == expected.backend_
        lazy = predict_outputs(model, features)
        assert isinstance(lazy, da.core.Array if features is frame else da.Array)
        assert_allclose(lazy.compute(), predict_outputs(expected, X), atol=1e-6)
        assert_allclose(model.score(features, target), expected.score(X, y), rtol=1e-6)
    with limit_shard_rows(500):
        assert model.fit(lazy_X, y).score(lazy_X, y) > 0.6, get_class_name(model)


def check_all_models():
    for backend in INSTALLED_BACKENDS:
        for model in make_models(backend=backend):
            check_expression_arrays(model)


def test_fit_predict_and_score_with_array_query_planning():
    run_python(
        f"from {__name__} import check_all_models; check_all_models()",
        DASK_ARRAY__QUERY_PLANNING="True",
        MLNET_STRICT="1",
    )
