"""Predictions for variants of each row, in which a group of features has other values.

Permutation importance and partial dependence both consist of these. Both backends return the bits
of an ordinary prediction of the modified rows.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mltrainers import dispatch
from mltrainers.array_types import FloatArray
from mltrainers.kernels import preload_module
from mltrainers.parallel import resolve_n_threads
from mltrainers.tree.predictor import ForestPredictor
from mltrainers.tree.training_data import check_feature_values

#: The limits of one call.
MAX_VARIANTS, MAX_GROUPS, MAX_GRID_POINTS = 16, 64, 255


class Variants(NamedTuple):
    """Variant v of group g replaces ``features[groups == g]`` by their ``values[..., v]``."""

    features: NDArray[np.intp]
    #: Each feature's group, counting from 0.
    groups: NDArray[np.intp]
    #: (n_rows, len(features), n_variants), or with one row for all rows.
    values: NDArray[np.float32]

    @property
    def n_groups(self) -> int:
        return int(self.groups.max()) + 1


def predict_variants(
    predictor: ForestPredictor,
    X: NDArray[np.float32],
    variants: Variants,
    tree_mask: NDArray[np.bool_] | None,
    backend: str | None,
    n_jobs: int | None,
) -> FloatArray:
    """Return the mean leaf values, with shape (n_groups, n_variants, n_rows, n_values).

    With ``tree_mask`` (n_trees, n_rows), a row's mean is over the trees that are true.
    """
    _check_variants(predictor, X, variants, tree_mask, MAX_VARIANTS)

    def run_task(name: str) -> FloatArray:
        if name == dispatch.SKLEARN:
            return _predict_each_variant(predictor, X, variants, tree_mask, n_jobs)
        preload_module("mltrainers.tree.variants_numba")
        from mltrainers.tree.variants_numba import predict_with_kernel

        return predict_with_kernel(
            predictor.table, X, variants, tree_mask, resolve_n_threads(n_jobs)
        )

    return dispatch.run_predict(run_task, backend, prefer_kernel=True)


def predict_grid(
    predictor: ForestPredictor,
    X: NDArray[np.float32],
    feature: int,
    grid: NDArray[np.float32],
    backend: str | None,
    n_jobs: int | None,
) -> FloatArray:
    """Return the mean leaf values for each value of one feature, as (n_points, n_rows, n_values).

    ``grid`` has no NaN.
    """
    variants = Variants(np.array([feature]), np.zeros(1, np.intp), grid[None, None])
    _check_variants(predictor, X, variants, None, MAX_GRID_POINTS)

    def run_task(name: str) -> FloatArray:
        if name == dispatch.SKLEARN:
            return _predict_each_variant(predictor, X, variants, None, n_jobs)[0]
        preload_module("mltrainers.tree.variants_numba")
        from mltrainers.tree.variants_numba import predict_grid_with_kernel

        return predict_grid_with_kernel(
            predictor.table, X, feature, grid, resolve_n_threads(n_jobs)
        )

    return dispatch.run_predict(run_task, backend, prefer_kernel=True)


def _check_variants(
    predictor: ForestPredictor,
    X: NDArray[np.float32],
    variants: Variants,
    tree_mask: NDArray[np.bool_] | None,
    max_variants: int,
) -> None:
    predictor.check_n_features(X)
    features, groups, values = variants
    is_valid = (
        values.shape[0] in (1, len(X))
        and features.shape == groups.shape == values.shape[1:2]
        and 0 < values.shape[2] <= max_variants
        and 0 <= features.min() <= features.max() < X.shape[1]
        and 0 <= groups.min() <= groups.max() < MAX_GROUPS
        and (tree_mask is None or tree_mask.shape == (predictor.table.n_trees, len(X)))
    )
    if not is_valid:
        raise ValueError(f"The variants, of shape {values.shape}, do not match X {X.shape}.")
    check_feature_values(X)
    check_feature_values(values.reshape(len(values), -1))


def _predict_each_variant(
    predictor: ForestPredictor,
    X: NDArray[np.float32],
    variants: Variants,
    tree_mask: NDArray[np.bool_] | None,
    n_jobs: int | None,
) -> FloatArray:
    n_variants = variants.values.shape[2]
    means = np.empty((variants.n_groups, n_variants, len(X), predictor.table.n_values))
    for group in range(variants.n_groups):
        # One call for all variants loads each tree into the cache once.
        stacked, is_member = np.tile(X, (n_variants, 1, 1)), variants.groups == group
        stacked[:, :, variants.features[is_member]] = np.moveaxis(
            variants.values[:, is_member], 2, 0
        )
        rows = stacked.reshape(-1, X.shape[1])
        if tree_mask is None:
            result = predictor.predict_mean(rows, dispatch.SKLEARN, n_jobs)
        else:
            result = predictor.predict_out_of_bag(
                rows, lambda trees: np.tile(tree_mask[trees], n_variants), dispatch.SKLEARN, n_jobs
            )[0]
        means[group] = result.reshape(means.shape[1:])
    return means
