"""Random sequences of operations on one model, while another thread predicts with it.

The oracle is a second estimator that receives only the operations that should change a model.
For a long run, set ``MLTRAINERS_EXAMPLES`` and ``NUMBA_BOUNDSCHECK=1``.
"""

import copy
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import joblib
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from numpy.testing import assert_array_equal
from sklearn.base import clone

from mltrainers import dispatch
from tests import strategies
from tests.estimators import (
    FOREST_NAMES,
    NAMES,
    add_text_column,
    collect_results,
    make_dataset_for,
    make_estimator,
)
from tests.forest.datasets import predict_outputs

PARAMETER_VALUES = {
    "n_jobs": [1, 2, None],
    "alpha": [0.5, 3.0],
    "fit_intercept": [False, True],
    "cov_type": ["nonrobust", "HC3"],
    "max_depth": [1, 4, None],
    "min_samples_leaf": [1, 6],
    "max_samples": [None, 50],
    "max_features": [1, None],
    "oob_score": [False, True],
    "class_weight": [None, "balanced"],
    "random_state": [0, 1],
    "calibrate": [False, True],
}
ATTRIBUTE_EDITS = {
    "n_features_in_": lambda count: count + 1,
    "n_outputs_": lambda count: count + 1,
    "n_classes_": lambda count: count - 1,
    "classes_": lambda classes: classes[:1],
    "coef_": lambda coef: coef[..., :-1],
    "intercept_": lambda intercept: np.zeros(np.size(intercept) + 1),
}


def reload_with_joblib(model):
    joblib.dump(model, file := io.BytesIO())
    return joblib.load(io.BytesIO(file.getvalue()))


COPY_FUNCTIONS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "joblib": reload_with_joblib,
}
dataset_specs = st.tuples(
    st.sampled_from([40, 300]), st.sampled_from([2, 7]), st.integers(0, 2), st.booleans()
)


def predict_or_reject(model, X):
    try:
        return predict_outputs(model, X).tobytes()
    except ValueError:  # X has the columns of another fit.
        return None


def is_forest(machine):
    return machine.name in FOREST_NAMES


class Lifecycle(RuleBasedStateMachine):
    def __init__(self, name, backend):
        super().__init__()
        self.name, self.backend, self.copies = name, backend, []
        self.model, self.oracle = (make_estimator(name, backend=backend) for _ in range(2))
        if is_forest(self):
            self.apply_to_both(lambda model: model.set_params(n_estimators=3))

    def apply_to_both(self, operation):
        operation(self.model), operation(self.oracle)

    def make_data(self, n_rows, n_features, seed, has_text):
        X, y = make_dataset_for(self.name, n_rows, n_features, seed)
        categories = list("abcd"[: 2 + seed])
        return add_text_column(X, categories) if has_text else X, np.minimum(y, 1 + seed)

    @contextmanager
    def predict_concurrently(self):
        """Assert that each prediction during the block is that of the old or of the new model."""
        X, is_done = self.X, threading.Event()
        old, predictions = predict_or_reject(self.oracle, X), set()

        def predict_until_done():
            while not is_done.wait(1e-4):
                predictions.add(predict_or_reject(self.model, X))

        with ThreadPoolExecutor(1) as executor:
            reader = executor.submit(predict_until_done)
            try:
                yield
            finally:
                is_done.set()
            reader.result()
        assert predictions <= {old, predict_or_reject(self.oracle, X)}

    @initialize(spec=dataset_specs)
    def fit_first(self, spec):
        self.X, self.y = self.make_data(*spec)
        self.apply_to_both(lambda model: model.fit(self.X, self.y))

    @rule(spec=dataset_specs, has_weights=st.booleans())
    def refit(self, spec, has_weights):
        X, y = self.make_data(*spec)
        weights = np.linspace(1, 2, len(y)) if has_weights else None
        with self.predict_concurrently():
            self.oracle = clone(self.oracle).fit(X, y, weights)  # A refit forgets the old model.
            self.model.fit(X, y, weights)
        self.X, self.y = X, y

    @rule(spec=dataset_specs, fault=st.sampled_from(["X", "y", "weights", "interrupt"]))
    def fail_fit(self, spec, fault):
        X, y = self.make_data(*spec)
        X = np.full(X.shape, np.inf) if fault == "X" else X
        weights = -np.ones(len(y)) if fault == "weights" else None

        def interrupt(*arguments):
            raise KeyboardInterrupt

        with self.predict_concurrently(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(type(self.model), "_record_backend", interrupt)
            with pytest.raises(KeyboardInterrupt if fault == "interrupt" else ValueError):
                self.model.fit(X, y[1:] if fault == "y" else y, weights)

    @precondition(lambda self: hasattr(self.model, "partial_fit"))
    @rule(n_rows=st.sampled_from([1, 50]))
    def partial_fit(self, n_rows):
        with self.predict_concurrently():
            self.apply_to_both(
                lambda model: model.partial_fit(self.X[:n_rows], self.y[:n_rows] + 1)
            )

    @precondition(lambda self: hasattr(self.model, "warm_start"))
    @rule(has_weights=st.booleans())
    def warm_start(self, has_weights):
        weights = np.linspace(1, 3, len(self.y)) if has_weights else None

        def continue_fit(model):
            if is_forest(self):
                model.set_params(n_estimators=len(model) + 2)
            model.set_params(warm_start=True).fit(self.X, self.y, weights)
            model.set_params(warm_start=False)

        with self.predict_concurrently():
            self.apply_to_both(continue_fit)

    @rule(data=st.data())
    def set_params(self, data):
        name = data.draw(st.sampled_from(sorted(PARAMETER_VALUES.keys() & self.model.get_params())))
        value = data.draw(st.sampled_from(PARAMETER_VALUES[name]))
        expected = collect_results(self.model, self.X)
        self.apply_to_both(lambda model: model.set_params(**{name: value}))
        assert_array_equal(collect_results(self.model, self.X), expected)

    @rule(data=st.data())
    def assign_inconsistent_attribute(self, data):
        name = data.draw(
            st.sampled_from([own for own in ATTRIBUTE_EDITS if own in vars(self.model)])
        )
        original = getattr(self.model, name)
        setattr(self.model, name, ATTRIBUTE_EDITS[name](original))
        with suppress(ValueError):  # A call that does not read the attribute stays correct.
            assert_array_equal(self.model.predict(self.X), self.oracle.predict(self.X))
        saved = None
        with suppress(ValueError):
            saved = pickle.dumps(self.model)
        assert saved is None or type(pickle.loads(saved)) is type(self.model)
        setattr(self.model, name, original)

    @precondition(lambda self: self.name in ("classifier", "regressor") and len(self.model) > 1)
    @rule()
    def remove_tree(self):
        with self.predict_concurrently():
            self.apply_to_both(lambda model: model.estimators_.pop(0))

    @precondition(is_forest)
    @rule()
    def read_trees(self):
        assert len(self.model.estimators_) == len(self.oracle)

    @rule(method=st.sampled_from(list(COPY_FUNCTIONS)), continue_with_copy=st.booleans())
    def copy_model(self, method, continue_with_copy):
        other = COPY_FUNCTIONS[method](self.model)
        if continue_with_copy:
            self.model, other = other, self.model
        self.copies = [(other, self.X, collect_results(self.oracle, self.X))]

    @invariant()
    def check_results(self):
        expected = collect_results(self.oracle, self.X)
        for model, X, results in [(self.model, self.X, expected), *self.copies]:
            assert_array_equal(collect_results(model, X), results)
        assert self.model.backend_ == self.backend
        assert not dispatch.has_failures()


@pytest.mark.filterwarnings("ignore::UserWarning:mltrainers", f"ignore::UserWarning:{__name__}")
@pytest.mark.parametrize("name", NAMES)
def test_operation_sequences_match_the_oracle(name, backend):
    n_examples = strategies.examples.max_examples // 20
    run_state_machine_as_test(
        lambda: Lifecycle(name, backend),
        settings=settings(strategies.examples, max_examples=n_examples, stateful_step_count=12),
    )
