"""The vectorizable elementary functions against NumPy and SciPy."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal, assert_array_max_ulp
from scipy.special import expit

from mltrainers.kernels.compiler.jit import kernel
from mltrainers.kernels.linear.link import (
    compute_binary_probabilities,
    exp_nonpositive,
    log_positive,
)


@kernel
def write_function_values(x, out):
    for index in range(len(x)):
        out[0, index] = exp_nonpositive(x[index])
        out[1, index] = log_positive(x[index])
        out[2, index], out[3, index] = compute_binary_probabilities(x[index])


def evaluate_functions(x):
    out = np.empty((4, len(x)))
    write_function_values(np.array(x, float), out)
    return {"exp": out[0], "log": out[1], "probabilities": out[2:]}


def test_exp_is_within_2_ulp():
    x = -np.r_[np.linspace(0, 708, 100_001), np.logspace(-300, 0, 1000)]
    assert_array_max_ulp(evaluate_functions(x)["exp"], np.exp(x), 2)


def test_exp_underflows_to_zero_and_propagates_nan():
    x = [-708.5, -1e4, -1e300, -np.inf, np.nan]
    assert_array_equal(evaluate_functions(x)["exp"], [0, 0, 0, 0, np.nan])


def test_log_is_within_4_ulp():
    x = np.r_[np.linspace(1, 2, 100_001), 1 + np.logspace(-16, 0, 1000), np.logspace(0, 9, 1000)]
    assert_array_max_ulp(evaluate_functions(x)["log"], np.log(x), 4)


def test_both_probabilities_have_small_relative_error():
    scores = np.r_[np.linspace(-700, 700, 10_001), -np.inf, np.inf]
    expected = [expit(-scores), expit(scores)]
    assert_allclose(evaluate_functions(scores)["probabilities"], expected, rtol=2e-15)
