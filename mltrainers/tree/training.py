"""Select the backend of a forest's fit, and grow the trees on it in parallel batches."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

import onedal_bridge
from mltrainers import dispatch
from mltrainers.dispatch import NUMBA, ONEDAL, SKLEARN, BackendError, DispatchResult
from mltrainers.kernels import preload_module
from mltrainers.parallel import parallel_imap
from mltrainers.tree.grower_sklearn import SklearnGrower
from mltrainers.tree.integrity import find_nonfinite_array
from mltrainers.tree.node_table import DERIVED_CRITERIA, NodeTable, concatenate_tables
from mltrainers.tree.params import CLASSIFICATION_CRITERIA, REGRESSION_CRITERIA
from mltrainers.tree.scaling import TargetScaling
from mltrainers.tree.training_data import TrainingData

# Work is in the unit of ``TrainingData.work_per_tree``.
# Below this, scikit-learn's trees hold the GIL most of the time, and threads slow them down.
_MIN_SKLEARN_WORK_FOR_THREADS = 2e4
# Binned sparse input is dense, with one byte per element.
_MAX_SPARSE_ELEMENTS = 2**31
# At the first density, scikit-learn's sparse splitter is as fast as a dense one. Its cost grows
# with the density, and equals that of dense input at the second.
_BREAK_EVEN_DENSITY, _SATURATION_DENSITY = 0.01, 0.5
_BINNING_WORK_PER_ELEMENT = 12
# The kernels are faster at every size, but take half a second to load. AUTO does not use them
# below this work, which is ten trees on 100 rows: 3 ms on the sklearn backend.
_MIN_WORK_FOR_KERNELS = 5e4

_SUPPORTED_CRITERIA = {NUMBA: DERIVED_CRITERIA, ONEDAL: ("gini", "squared_error")}


class Grower(Protocol):
    """A backend's tree builder. Each fit constructs one."""

    def __init__(self, data: TrainingData, n_threads: int, /) -> None: ...

    @staticmethod
    def get_batch_size(data: TrainingData, n_trees: int, /) -> int:
        """Return the trees per call of ``grow``. It affects results, so it ignores threads."""

    def grow(self, seeds: NDArray[np.int64], n_threads: int) -> NodeTable:
        """Grow one tree for each seed. Several threads call this concurrently."""

    def stop(self) -> None:
        """Cancel the running calls of ``grow``, whose results will be discarded."""


def train_forest(
    data: TrainingData,
    seeds: NDArray[np.int64],
    backend: str | None,
    n_threads: int,
    verbose: bool,
    n_trees: int | None = None,
) -> DispatchResult[NodeTable]:
    """Grow one tree for each seed, on the backend that the dispatch rules select.

    If ``seeds`` is a part of a forest, ``n_trees`` is the size of the whole forest.
    """
    n_trees = n_trees or len(seeds)
    _check_criterion(data)
    scaling = TargetScaling.from_data(data)
    data = scaling.transform(data)
    result = dispatch.run_fit(
        partial(_grow_forest, data, seeds, n_trees, n_threads, verbose),
        backend,
        auto_backend=_select_auto_backend(data, n_trees),
        get_unsupported_reason=partial(_get_unsupported_reason, data),
    )
    return result._replace(value=scaling.inverse_transform(result.value))


def get_batch_alignment(data: TrainingData, n_trees: int, backend: str) -> int:
    """Return a number of trees at whose multiples splitting the seeds changes no tree."""
    return _get_grower_class(backend).get_batch_size(data, n_trees) if backend == ONEDAL else 1


def _check_criterion(data: TrainingData) -> None:
    """Parameter validation accepts any ``Criterion`` instance, for any task and targets."""
    criterion = data.params.criterion
    if criterion in (REGRESSION_CRITERIA if data.n_classes else CLASSIFICATION_CRITERIA):
        task = "classification" if data.n_classes else "regression"
        raise ValueError(f"criterion={criterion!r} cannot be used for {task}.")
    if criterion == "poisson" and (minimum := data.targets.min()) < 0:
        raise ValueError(f"criterion='poisson' requires y >= 0; got {minimum}.")


def _grow_forest(
    data: TrainingData,
    seeds: NDArray[np.int64],
    n_trees: int,
    n_threads: int,
    verbose: bool,
    backend: str,
) -> NodeTable:
    if backend == SKLEARN and data.work_per_tree < _MIN_SKLEARN_WORK_FOR_THREADS:
        n_threads = 1
    grower = _get_grower_class(backend)(data, n_threads)
    batch_size = grower.get_batch_size(data, n_trees)
    batches = [seeds[start : start + batch_size] for start in range(0, len(seeds), batch_size)]
    grow = partial(grower.grow, n_threads=max(n_threads // len(batches), 1))
    try:
        with parallel_imap(grow, batches, n_threads, daemon=backend == SKLEARN) as tables:
            reported = report_progress(tables, len(seeds)) if verbose else tables
            table = concatenate_tables(reported, len(seeds))
    finally:
        grower.stop()
    _check_result(table, len(seeds), backend)
    return table


def _check_result(table: NodeTable, n_trees: int, backend: str) -> None:
    """Reject trees that would not load. On the sklearn backend, the input is the cause."""
    if table.n_trees != n_trees:
        raise BackendError(f"it returned {table.n_trees} trees; expected {n_trees}")
    if (name := find_nonfinite_array(table)) is None:
        return
    if backend != SKLEARN:
        raise BackendError(f"the {name} of its trees are not finite")
    raise ValueError(f"The {name} of the trees are not finite. Rescale y or sample_weight.")


def _get_grower_class(backend: str) -> type[Grower]:
    if backend == SKLEARN:
        return SklearnGrower
    if backend == ONEDAL:
        preload_module("mltrainers.tree.grower_onedal")
        from mltrainers.tree.grower_onedal import OneDALGrower

        return OneDALGrower
    preload_module("mltrainers.tree.grower_numba")
    from mltrainers.tree.grower_numba import NumbaGrower

    return NumbaGrower


def report_progress(tables: Iterable[NodeTable], n_trees: int) -> Iterator[NodeTable]:
    """Yield ``tables``, and count their trees in a progress bar."""
    # The text bar works in Jupyter too; tqdm.auto warns there unless ipywidgets is installed.
    from tqdm import tqdm

    with tqdm(total=n_trees, unit="tree", desc="Growing") as progress_bar:
        for table in tables:
            progress_bar.update(table.n_trees)
            yield table


def _get_unsupported_reason(data: TrainingData, backend: str) -> str | None:
    params, is_sparse = data.params, sparse.issparse(data.X)
    if params.monotonic_cst is not None:
        return "it does not support monotonic_cst"
    if params.ccp_alpha:
        return "it does not support ccp_alpha"
    if not isinstance(params.criterion, str):  # Its repr would make each warning a new one.
        return f"it does not support a criterion of type {type(params.criterion).__name__}"
    if params.criterion not in _SUPPORTED_CRITERIA[backend]:
        return f"it does not support criterion={params.criterion!r}"
    if backend == ONEDAL and data.n_outputs > 1:
        return "it does not support several outputs"
    if backend == ONEDAL and max(data.n_classes, default=0) > onedal_bridge.MAX_CLASSES:
        return f"it does not support more than {onedal_bridge.MAX_CLASSES:,} classes"
    if backend == ONEDAL and is_sparse:
        return "it does not support sparse input"
    if is_sparse and data.X.shape[0] * data.X.shape[1] > _MAX_SPARSE_ELEMENTS:
        return f"it does not support sparse input of more than {_MAX_SPARSE_ELEMENTS:,} elements"
    return None


def _select_auto_backend(data: TrainingData, n_trees: int) -> str:
    X, work = data.X, n_trees * data.work_per_tree
    n_elements = X.shape[0] * X.shape[1]
    density = min(X.size / n_elements, _SATURATION_DENSITY)  # The size of sparse X is its nnz.
    saved_work = work * (density / _BREAK_EVEN_DENSITY - 1)
    amortizes_binning = saved_work > _BINNING_WORK_PER_ELEMENT * n_elements
    return NUMBA if amortizes_binning and work >= _MIN_WORK_FOR_KERNELS else SKLEARN
