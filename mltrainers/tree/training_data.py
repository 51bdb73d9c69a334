"""The input of a tree grower: validated data and resolved parameters."""

from dataclasses import dataclass
from math import log2
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mltrainers.array_types import FloatArray, Matrix, SparseMatrix
from mltrainers.targets import apply_class_factors, balance_classes, compute_class_totals
from mltrainers.tree.bootstrap import BootstrapSampler
from mltrainers.tree.params import TreeParams

# The smallest value that rounds to float32 infinity.
_FLOAT32_OVERFLOW = np.float64(2.0**128 - 2.0**103)
_MAX_TREES_PER_BATCH = 25


@dataclass(frozen=True, eq=False)
class TrainingData:
    """All that a backend needs. Every backend rounds ``X`` to float32, as scikit-learn does."""

    #: A float32 or float64 array, or a float32 CSC matrix with sorted indices.
    X: Matrix
    has_missing: bool
    #: Regression targets or class indices, with shape (n_rows, n_outputs).
    targets: FloatArray
    #: For each output; empty for regression.
    n_classes: tuple[int, ...]
    sampler: BootstrapSampler
    #: Whether ``class_weight="balanced_subsample"``: classes are balanced within each tree.
    balanced_subsample: bool
    params: TreeParams

    @property
    def n_outputs(self) -> int:
        return self.targets.shape[1]

    @property
    def rows_per_tree(self) -> int:
        """An upper bound on the distinct rows of a tree."""
        return min(self.sampler.n_draws or self.sampler.n_rows, self.sampler.n_rows)

    @property
    def max_leaves(self) -> int:
        """An upper bound on the leaves of a tree."""
        params = self.params
        row_bound = max(self.rows_per_tree // params.min_samples_leaf, 1)
        depth_bound = 2 ** min(params.max_depth or 31, 31)
        return min(row_bound, depth_bound, params.max_leaf_nodes or row_bound)

    @property
    def work_per_tree(self) -> float:
        """An estimate of the number of values that growing one tree reads."""
        return self.rows_per_tree * (self.params.max_features + 2) * (1 + log2(self.max_leaves))

    def count_trees_for_work(self, work: float) -> int:
        """Return the size of a batch of trees that takes about ``work``."""
        return int(min(max(work / self.work_per_tree, 1), _MAX_TREES_PER_BATCH))

    def compute_tree_weights(self, seed: int) -> NDArray[Any] | None:
        """Return the rows' int64 or float64 weights in a tree, or ``None`` if all are 1."""
        if not self.sampler.n_draws:
            return self.sampler.weights
        counts = self.sampler.draw_counts(seed)
        if not self.balanced_subsample:
            return counts
        outputs = self.targets.T.astype(np.intp)
        factors = [balance_classes(compute_class_totals(classes, counts)) for classes in outputs]
        return apply_class_factors(counts, factors, outputs.T)


def check_feature_values(X: Matrix) -> bool:
    """Reject values that overflow float32, and NaN in sparse input. Return whether X has NaN."""
    values = X if isinstance(X, np.ndarray) else X.data
    minimum, maximum = values.min(initial=0), values.max(initial=0)
    if has_missing := bool(np.isnan(minimum)):
        if sparse.issparse(X):
            raise ValueError(
                "Input X contains NaN. Forests support missing values in dense input only."
            )
        minimum, maximum = np.fmin.reduce(X, None, initial=0), np.fmax.reduce(X, None, initial=0)
    if minimum <= -_FLOAT32_OVERFLOW or maximum >= _FLOAT32_OVERFLOW:
        raise ValueError("Input X contains infinity or a value too large for dtype('float32').")
    return has_missing


def to_float32_sparse(X: SparseMatrix, sparse_class: type[SparseMatrix]) -> SparseMatrix:
    """Convert X to canonical format with float32 values and int32 indices, without modifying it."""
    if max(X.nnz, *X.shape) > np.iinfo(np.int32).max:
        raise ValueError(
            "A forest takes sparse input with fewer than 2**31 stored values, rows and columns; "
            f"got nnz={X.nnz:,} and shape={X.shape}."
        )
    X = sparse_class(X)
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    index_arrays = (np.ascontiguousarray(array, np.int32) for array in (X.indices, X.indptr))
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(X.data, np.float32)
    return sparse_class((values, *index_arrays), shape=X.shape)
