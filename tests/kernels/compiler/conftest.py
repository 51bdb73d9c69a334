import pytest

from tests.kernels.compiler.processes import Installation


@pytest.fixture
def installation(tmp_path):
    installation = Installation(tmp_path)
    yield installation
    installation.kill_processes()
