"""Each entry point rejects the arguments that would make its kernel access invalid memory."""

import inspect

import numpy as np
import pytest
from scipy import sparse

from mltrainers.kernels import linear

X = np.ones((4, 3))


def replace_csr_array(name, values, dtype):
    matrix = sparse.csr_array(X)
    setattr(matrix, name, np.array(values, dtype))
    return matrix


def make_valid_arguments():
    return {
        "X": X,
        "y": np.ones((4, 1)),
        "weights": np.ones(4),
        "origin": np.ones(4),
        "labels": np.int32([0, 1, 2, 0]),
        "parameters": np.ones((4, 3)),
        "rows": slice(0, 2),
        "coefficients": np.ones((3, 1)),
        "intercepts": np.ones(1),
        "link": True,
        "out": np.zeros((4, 2)),
    }


INVALID_ARGUMENTS = [
    ("X", np.ones(4), "X has shape"),
    ("X", X.astype(np.int64), "X has dtype int64"),
    ("X", X.astype(X.dtype.newbyteorder()), "X has dtype"),
    ("X", sparse.coo_array(X), "sparse format 'coo'"),
    ("X", replace_csr_array("indptr", [0, 3], np.int32), "X.indptr has shape"),
    ("X", replace_csr_array("indptr", [0, 3, 6, 9, 13], np.int32), "X.indptr ends at 13"),
    ("X", replace_csr_array("indices", [0, 1], np.int32), "X.indices has shape"),
    ("X", replace_csr_array("indices", [0, 1, 2] * 4, float), "X.indices has dtype"),
    ("y", np.ones((3, 1)), "y has shape"),
    ("y", np.ones(4), "y has shape"),
    ("weights", np.ones(3), "weights has shape"),
    ("weights", np.ones(0), "weights has shape"),
    ("weights", np.ones(4, complex), "weights has dtype"),
    ("origin", np.ones(3), "origin has shape"),
    ("labels", np.int32([0, 1, 2]), "labels has shape"),
    ("labels", np.int64([0, 1, 2, 0]), "labels has dtype"),
    ("labels", np.int32([0, 1, 3, 0]), "labels range from 0 to 3, expected 0 to 2"),
    ("labels", np.int32([0, -1, 2, 0]), "labels range from -1 to 2"),
    ("parameters", np.ones((3, 3)), "parameters has shape"),
    ("parameters", np.ones((4, 1)), "expected 0 to 1"),
    ("rows", slice(0, 5), "not a contiguous range"),
    ("rows", slice(-1, 2), "not a contiguous range"),
    ("rows", slice(3, 2), "not a contiguous range"),
    ("rows", slice(0, 4, 2), "not a contiguous range"),
    ("coefficients", np.ones((2, 1)), "coefficients has shape"),
    ("coefficients", np.ones((3, 0)), "coefficients has shape"),
    ("coefficients", np.ones(3), "coefficients has shape"),
    ("coefficients", np.ones((3, 1), object), "coefficients has dtype"),
    ("intercepts", np.ones(0), "intercepts has shape"),
    ("out", np.zeros((4, 1)), "out has shape"),
    ("out", np.zeros((1, 2)), "out has shape"),
    ("out", np.zeros((4, 2), np.float32), "out has dtype"),
    ("out", np.zeros((4, 2), order="F"), "out must be C-contiguous"),
    ("out", np.frombuffer(bytes(64)).reshape(4, 2), "writeable"),
]


def call_entry_point(function, **replacements):
    arguments = make_valid_arguments() | replacements
    return function(*(arguments[name] for name in inspect.signature(function).parameters))


@pytest.mark.parametrize(("name", "value", "message"), INVALID_ARGUMENTS)
def test_invalid_argument_raises_in_every_entry_point(name, value, message):
    functions = [getattr(linear, function_name) for function_name in linear.__all__]
    affected = [f for f in functions if name in inspect.signature(f).parameters]
    assert affected
    for function in affected:
        with pytest.raises(ValueError, match=message):
            call_entry_point(function, **{name: value})


def test_gram_rejects_nonzero_origin_for_sparse_features():
    with pytest.raises(ValueError, match="must be 0 for sparse X"):
        call_entry_point(linear.compute_gram, X=sparse.csr_array(X))


def test_training_entry_points_reject_csc():
    for function in (linear.compute_gram, linear.compute_loss_gradient):
        with pytest.raises(ValueError, match="sparse format 'csc'"):
            call_entry_point(function, X=sparse.csc_array(X))


def test_row_range_of_unsorted_csc_is_rejected():
    unsorted = sparse.csc_array((np.ones(12), [3, 2, 1, 0] * 3, [0, 4, 8, 12]), X.shape)
    with pytest.raises(ValueError, match="unsorted indices"):
        call_entry_point(linear.write_scores, X=unsorted)
