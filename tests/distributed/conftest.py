import pytest
from distributed import Client, LocalCluster


@pytest.fixture(scope="package")
def cluster():
    """Two worker processes. The client is not the default, so it affects no other test."""
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, memory_limit="2GB", **options
        ) as local_cluster,
        Client(local_cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def client(cluster):
    cluster.wait_for_workers(2, timeout=60)
    with cluster.as_current():
        yield cluster
