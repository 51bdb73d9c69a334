"""The saved records of a least-squares fit. Loading validates every shape, dtype and index."""

from numbers import Integral, Real

import numpy as np
from scipy import sparse

from mltrainers.inference.covariance import Covariance, CovarianceGroup
from mltrainers.persistence import (
    COVARIANCE_GROUP_KEYS,
    COVARIANCE_KEYS,
    INCREMENTAL_STATE_KEYS,
    MOMENTS_KEYS,
    SPARSE_MOMENTS_KEYS,
    State,
    load_fields,
    require,
    save_fields,
)
from mltrainers.solvers.least_squares.result import IncrementalState, SparseMoments
from mltrainers.solvers.moments import Moments
from mltrainers.validation import check_sparse_structure


def require_array(value: object, name: str, *shape: int | None) -> None:
    """Require a float64 array. ``None`` in ``shape`` matches any length."""
    is_valid = (
        isinstance(value, np.ndarray | np.float64)
        and value.dtype == np.float64
        and value.ndim == len(shape)
        and all(length in (None, n) for length, n in zip(shape, value.shape, strict=True))
    )
    require(is_valid, f"{name} is not a float64 array of shape {shape}")


def load_incremental_state(record: object) -> IncrementalState:
    state = IncrementalState(**load_fields(record, INCREMENTAL_STATE_KEYS))
    require_array(state.coef, "the solver's coef", None, None)
    for name in ("alphas", "squared_errors", "min_ranks"):
        require_array(getattr(state, name), name, state.coef.shape[1])
    bounded = np.concatenate([state.alphas, state.min_ranks])
    require(np.all((bounded >= 0) & (bounded < np.inf)), "alphas or min_ranks are out of range")
    return state


def save_moments(moments: Moments | SparseMoments) -> State:
    if isinstance(moments, Moments):
        return save_fields(moments, MOMENTS_KEYS)
    gram, record = moments.gram, save_fields(moments, SPARSE_MOMENTS_KEYS)
    arrays = gram.data, gram.indices, gram.indptr
    return record | {"diagonal": save_moments(moments.diagonal), "products": arrays}


def load_moments(record: State, n_features: int, n_targets: int) -> Moments | SparseMoments:
    if "diagonal" not in record:
        return _load_dense_moments(record, n_features, n_targets)
    fields, n_columns = load_fields(record, SPARSE_MOMENTS_KEYS), n_features + n_targets
    diagonal = _load_dense_moments(fields["diagonal"], n_features, n_targets)
    require_array(diagonal.scatter, "the diagonal of scatter", n_columns)
    require_array(fields["mean_offset"], "mean_offset", n_features)
    require_array(fields["target_scatter"], "target_scatter", n_columns, n_targets)
    values, indices, indptr = fields["gram"]
    require_array(values, "the sparse Gram matrix", None)
    require(indices.dtype.kind == indptr.dtype.kind == "i", "sparse indices are not integers")
    gram = sparse.csr_array((values, indices, indptr), (n_features, n_features))
    check_sparse_structure(gram)
    fields.update(diagonal=diagonal, gram=gram)
    return SparseMoments(**fields)


def _load_dense_moments(record: object, n_features: int, n_targets: int) -> Moments:
    moments = Moments(**load_fields(record, MOMENTS_KEYS))
    require(isinstance(moments.n_rows, Integral) and moments.n_rows > 0, "n_rows is not positive")
    require(isinstance(moments.weight, Real) and moments.weight > 0, "weight is not positive")
    require(isinstance(moments.log_weight, Real), "log_weight is not a number")
    n_columns = n_features + n_targets
    if moments.scatter.ndim == 1:  # After batches of targets it covers only the last batch.
        n_columns = min(max(len(moments.scatter), n_features + 1), n_columns)
        require_array(moments.scatter, "scatter", n_columns)
    else:
        require_array(moments.scatter, "scatter", n_columns, n_columns)
    require_array(moments.origin, "origin", n_columns)
    require_array(moments.offset, "offset", n_columns)
    return moments


def save_covariance_group(group: CovarianceGroup) -> State:
    record = save_fields(group, COVARIANCE_GROUP_KEYS)
    return record | {"matrix": save_fields(group.covariance, COVARIANCE_KEYS)}


def load_covariance_group(record: object, n_features: int, n_targets: int) -> CovarianceGroup:
    fields = load_fields(record, COVARIANCE_GROUP_KEYS)
    covariance = Covariance(**load_fields(fields["covariance"], COVARIANCE_KEYS))
    require_array(covariance.root, "a covariance root", n_features + 1, None)
    require_array(covariance.null_space, "null_space", n_features + 1, None)
    require_array(covariance.center, "center", n_features)
    require_array(covariance.tolerance, "tolerance", covariance.null_space.shape[1])
    n_identified, n_directions = covariance.n_identified, len(covariance.tolerance)
    is_valid = type(n_identified) is int and 0 <= n_identified <= n_directions
    require(is_valid, "n_identified is out of range")
    if covariance.negative_root is not None:
        require_array(covariance.negative_root, "a negative root", n_features + 1, None)
    if covariance.diagonal is not None:
        require_array(covariance.diagonal, "a covariance's diagonal", n_features)
    targets, scales = list(fields["targets"]), list(fields["scales"])
    is_valid = all(type(target) is int and 0 <= target < n_targets for target in targets)
    require(targets and is_valid, "a covariance's targets are out of range")
    require_array(np.array(scales), "a covariance's scales", len(targets))
    return CovarianceGroup(covariance, targets, scales)
