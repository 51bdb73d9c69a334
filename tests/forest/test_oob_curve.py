import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics import balanced_accuracy_score, mean_absolute_error

from mltrainers import RandomForestRegressor
from mltrainers.tree import staged
from tests.forest.datasets import make_dataset, make_forest
from tests.frames import make_frame

pytestmark = pytest.mark.filterwarnings("ignore:Some inputs do not have OOB scores")


@pytest.mark.parametrize(
    ("kind", "metric"),
    [
        ("regression", True),
        ("regression", mean_absolute_error),
        ("two targets", True),
        ("binary", True),
        ("multiclass", balanced_accuracy_score),
    ],
)
@pytest.mark.parametrize("name", ["sklearn", "numba"])
def test_each_point_is_the_score_of_a_shorter_forest(kind, metric, name, monkeypatch):
    monkeypatch.setattr(staged, "_MAX_BATCH_VALUES", 1)
    X, y = make_dataset(kind, missing=0.05)
    model = make_forest(kind, n_estimators=20, oob_score=metric, backend=name, min_samples_leaf=2)
    curve = model.fit(X, y).compute_oob_curve(X, y)
    assert model.backend_ == name
    counts = [1, 2, 9, 20]
    expected = [model.set_params(n_estimators=count).fit(X, y).oob_score_ for count in counts]
    assert_allclose(curve[np.subtract(counts, 1)], expected, rtol=1e-12)


def test_raw_columns_and_weights(backend):
    X, y = make_frame(missing_fraction=0.1)
    model = RandomForestRegressor(12, oob_score=True).fit(X, y, np.linspace(1, 2, len(y)))
    assert model.backend_ == backend
    assert model.compute_oob_curve(X, y)[-1] == pytest.approx(model.oob_score_)


def test_sparse_input_and_text_labels():
    X, y = make_dataset("multiclass")
    labels = np.array(list("dcba"))[y]
    model = make_forest("multiclass").fit(X, labels)
    assert_array_equal(
        model.compute_oob_curve(sparse.csr_array(X), labels), model.compute_oob_curve(X, labels)
    )
    with pytest.raises(ValueError, match="classes of the fit"):
        model.compute_oob_curve(X, y)


def test_other_rows_are_rejected(backend):
    X, y = make_dataset("regression", 3000)
    model = make_forest("regression", max_depth=3).fit(X, y)
    assert np.isfinite(model.compute_oob_curve(X, y)).all()
    for rows in (slice(None, None, -1), slice(100)):
        with pytest.raises(ValueError, match="3,000 training rows"):
            model.compute_oob_curve(X[rows], y[rows])
