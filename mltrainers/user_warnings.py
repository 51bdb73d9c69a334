"""Warnings that point at the user's own line, however deep in the package they arise."""

import os
import warnings

_PACKAGE_PREFIXES = (os.path.dirname(__file__) + os.sep,)


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning for the first frame outside this package."""
    warnings.warn(message, category, stacklevel=2, skip_file_prefixes=_PACKAGE_PREFIXES)
