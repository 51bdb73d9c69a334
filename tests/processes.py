"""Run code in a child process, which isolates its crashes and its process-wide settings."""

import os
import subprocess
import sys
from pathlib import Path


def run_python(code, **environment):
    """Run ``code`` in the repository's root, and assert that it exits with status 0."""
    process = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert process.returncode == 0, process.stderr
    return process
