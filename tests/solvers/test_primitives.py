"""Each backend's primitives against their definitions, at sizes on both sides of every tile."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import log_softmax, softmax

from mltrainers.solvers.prediction import compute_scores
from mltrainers.solvers.primitives import get_primitives
from tests.linear.data import with_duplicates

ROW_FORMS = [np.asarray, np.asfortranarray, sparse.csr_array]
shapes = st.tuples(st.sampled_from([1, 2, 7, 9, 129, 515]), st.integers(1, 42))


def make_matrix(shape):
    random = np.random.default_rng(shape)
    return random, random.normal(size=shape) * (random.random(shape) < 0.7)


def prepend_reference_class(scores):
    return np.c_[np.zeros(len(scores)), scores] if scores.shape[1] == 1 else scores


@settings(max_examples=60)
@given(shapes, st.integers(0, 3), st.booleans(), st.sampled_from(ROW_FORMS))
def test_gram_and_gram_diagonal(backend, shape, n_targets, is_weighted, form):
    random, X = make_matrix(shape)
    y, weights = random.normal(size=(len(X), n_targets)), random.random(len(X))
    origin = random.normal(size=shape[1] + n_targets)
    origin[: shape[1]] *= form is not sparse.csr_array
    columns = np.c_[np.c_[X, y] - origin, np.ones(len(X))]
    expected = columns.T * (weights if is_weighted else 1) @ columns
    arguments = form(X), y, weights if is_weighted else None, origin
    assert_allclose(get_primitives(backend).compute_gram(*arguments), expected, atol=1e-11)
    expected_rows = [expected.diagonal(), expected[-1]]
    assert_allclose(
        get_primitives(backend).compute_gram_diagonal(*arguments), expected_rows, atol=1e-11
    )


@settings(max_examples=60)
@given(shapes, st.sampled_from([1, 3, 8, 9, 26]), st.booleans(), st.sampled_from(ROW_FORMS))
def test_loss_and_gradient(backend, shape, n_outputs, is_weighted, form):
    random, X = make_matrix(shape)
    parameters = random.normal(size=(shape[1] + 1, n_outputs)) * random.choice([0.1, 1, 300])
    labels = random.integers(max(2, n_outputs), size=len(X), dtype=np.int32)
    weights = random.random(len(X)) if is_weighted else np.ones(len(X))
    design = np.c_[X, np.ones(len(X))]
    logs = log_softmax(prepend_reference_class(design @ parameters), axis=1)
    errors = np.exp(logs) - np.eye(logs.shape[1])[labels]
    loss, gradient = get_primitives(backend).compute_loss_gradient(
        form(X), labels, weights if is_weighted else None, parameters
    )
    assert loss == pytest.approx(-weights @ logs[np.arange(len(X)), labels], rel=1e-11)
    assert_allclose(gradient, design.T * weights @ errors[:, -n_outputs:], atol=1e-10)


@settings(max_examples=60)
@given(shapes, st.sampled_from([1, 2, 8, 9, 26]), st.sampled_from([*ROW_FORMS, sparse.csc_array]))
def test_scores_and_links(backend, shape, n_outputs, form):
    random, X = make_matrix(shape)
    coefficients = random.normal(size=(shape[1], n_outputs)) * random.choice([1, 300])
    intercepts = random.normal(size=n_outputs)
    scores = compute_scores(form(X), coefficients, intercepts)
    assert_allclose(scores, X @ coefficients + intercepts, atol=1e-10)
    probabilities = compute_scores(form(X), coefficients, intercepts, link=True)
    assert_allclose(probabilities, softmax(prepend_reference_class(scores), 1), 1e-10, 1e-300)


@pytest.mark.parametrize("n_outputs", [1, 3])
@pytest.mark.parametrize("form", [*ROW_FORMS, sparse.csc_array])
def test_scores_are_independent_of_thread_count(backend, n_outputs, form):
    random, X = make_matrix((30_001, 29))
    model = random.normal(size=(29, n_outputs)), random.normal(size=n_outputs)
    one, three = (compute_scores(form(X), *model, n_jobs=n_jobs) for n_jobs in (1, 3))
    assert_array_equal(one, three)
    assert_allclose(one, X @ model[0] + model[1], atol=1e-12)


@pytest.mark.parametrize("n_outputs", [1, 3])
@pytest.mark.parametrize("form", [*ROW_FORMS, sparse.csc_array])
def test_a_kernel_scores_a_row_the_same_in_any_batch(n_outputs, form):
    random, X = make_matrix((700, 29))
    model = random.normal(size=(29, n_outputs)), random.normal(size=n_outputs)
    whole = compute_scores(form(X), *model, link=True, backend="numba")
    for rows in (slice(5, 6), slice(3, 20), slice(690, 700)):
        assert_array_equal(
            compute_scores(form(X[rows]), *model, link=True, backend="numba"), whole[rows]
        )


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("n_rows", [3, 20_000])
@pytest.mark.parametrize("form", [*ROW_FORMS, sparse.csc_array])
def test_non_finite_value_is_rejected_with_zero_coefficient(backend, value, n_rows, form):
    X = np.ones((n_rows, 30))
    X[-1, -1] = value
    for n_outputs in (1, 3):
        with pytest.raises(ValueError, match="Input X contains"):
            compute_scores(form(X), np.eye(30, n_outputs), np.zeros(n_outputs), link=True)


def test_an_overflow_is_an_error(backend):
    with pytest.raises(ValueError, match="overflows"):
        compute_scores(np.full((2, 2), 1e300), np.full((2, 1), 1e300), np.zeros(1))


def test_unsorted_columns_are_scored_right(backend):
    random, X = make_matrix((30_001, 29))
    unsorted, coefficients = with_duplicates(X.T).T, random.normal(size=(29, 1))
    assert unsorted.format == "csc"
    assert_allclose(
        compute_scores(unsorted, coefficients, np.zeros(1)), X @ coefficients, atol=1e-12
    )
