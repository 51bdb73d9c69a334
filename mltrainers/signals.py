"""Tell an exception of the caller's signal handler from one of the code that it interrupted."""

import signal
import traceback
from functools import partial
from itertools import pairwise
from types import CodeType, FrameType


def reraise_signal_exception(error: BaseException, outer: BaseException | None) -> None:
    """Raise the exception of a signal handler if ``error`` is one, or was raised because of one.

    A handler runs inside whichever Python code is executing, so ``except Exception`` around a
    backend also catches the caller's own timeout. ``outer`` is the exception that the caller was
    already handling, at which the search through the exception chain ends.
    """
    handler_codes = {_get_code(signal.getsignal(number)) for number in signal.valid_signals()}
    visited = {id(outer)}
    while id(error) not in visited:
        visited.add(id(error))
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        for caller, callee in pairwise(frames):
            if callee.f_code in handler_codes or _receives_frame(callee, caller):
                raise error
        error = error.__cause__ or error.__context__ or error


def _get_code(handler: object) -> CodeType | None:
    while isinstance(handler, partial):
        handler = handler.func
    if not callable(handler):  # SIG_DFL, SIG_IGN or None.
        return None
    function = handler if hasattr(handler, "__code__") else type(handler).__call__
    return getattr(function, "__code__", None)


def _receives_frame(callee: FrameType, caller: FrameType) -> bool:
    """A handler gets the interrupted frame as an argument, even if it then uninstalls itself."""
    arguments = [
        item
        for value in callee.f_locals.values()
        for item in (value if type(value) is tuple else (value,))
    ]
    return any(argument is caller for argument in arguments)
