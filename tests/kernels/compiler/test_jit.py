"""The ``kernel`` and ``inline`` decorators."""

import sys

import pytest
from numba.core.errors import TypingError

from mltrainers.kernels.compiler.jit import inline, kernel


@inline(forceinline=False)
def add(left, right):
    return left + right


@inline
def add_constants(value):
    return add(add(value, 1), 2)


@kernel
def add_three(value):
    return add_constants(value)


def test_literal_arguments_share_one_specialization():
    function = add_constants  # A closure is compiled whatever the cache holds.
    assert kernel(lambda value: function(value))(4) == 7
    assert len(add.signatures) == 1


def test_loaded_kernel_runs_no_python_code():
    assert add_three(1) == 4
    events = []
    sys.setprofile(lambda frame, event, argument: events.append((event, frame.f_code.co_name)))
    try:
        add_three(2)
    finally:
        sys.setprofile(None)
    assert {name for event, name in events if event == "call"} <= {"add_three"}


def test_typing_error_reaches_the_caller_and_kernel_stays_usable():
    with pytest.raises(TypingError):
        add_three(None)
    assert add_three(1) == 4


def test_inline_function_cannot_be_called_from_python():
    with pytest.raises(TypeError, match="only kernels can call it"):
        add(1, 2)
