"""The cluster and the Parquet data of the Dask benchmarks."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster
from sklearn.base import BaseEstimator

import mltrainers
from benchmarks.backends import check_backend
from mltrainers.array_types import MatrixLike

N_FEATURES = 50
ROWS_PER_FILE = 50_000
TRUE_COEF = 1 / np.arange(1, N_FEATURES + 1)


@contextmanager
def start_cluster(
    n_workers: int, memory_limit: str, *, set_as_default: bool = True
) -> Iterator[Client]:
    """Start single-threaded worker processes on the loopback interface."""
    cluster = LocalCluster(
        n_workers=n_workers,
        threads_per_worker=1,
        memory_limit=memory_limit,
        host="127.0.0.1",
        dashboard_address=None,
        silence_logs=logging.ERROR,
    )
    with cluster, Client(cluster, set_as_default=set_as_default) as client:
        yield client


def set_shard_count(n_shards: int, n_rows: int) -> AbstractContextManager[object]:
    return dask.config.set({"mltrainers.rows-per-share": ceil(n_rows / n_shards)})


def fit_checked(model: BaseEstimator, X: MatrixLike, y: MatrixLike) -> BaseEstimator:
    """Fit, and verify that every task ran on the configured backend."""
    check_backend(model.fit(X, y), mltrainers.get_config()["backend"] or "sklearn")
    return model


def make_frame(seed: int, n_rows: int) -> pd.DataFrame:
    """Draw normal features, and a column ``y`` that is linear in them with unit noise."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(N_FEATURES, n_rows)).T
    return pd.DataFrame(X).add_prefix("x").assign(y=X @ TRUE_COEF + rng.normal(size=n_rows))


@contextmanager
def write_parquet_files(n_files: int, rows_per_file: int) -> Iterator[Path]:
    with TemporaryDirectory() as directory:
        for index in range(n_files):
            path = Path(directory, f"{index:05}.parquet")
            frame = make_frame(index, rows_per_file)
            frame.to_parquet(path, compression=None, use_dictionary=False)
        yield Path(directory)


def read_parquet_files(directory: Path) -> tuple[dd.DataFrame, dd.Series]:
    frame = dd.read_parquet(directory)
    return frame.drop(columns="y"), frame["y"]
