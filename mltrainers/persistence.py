"""The saved form of a model: its keys, its format version, and the migrations between formats.

A saved model is a dict of parameters, NumPy arrays and built-in containers. Parameters and public
attributes are saved under their documented names. The tables below map every other saved key to
the field that holds it in memory: rename a field on the right, and never a key on the left.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

#: Loaded values have unknown types until the loader of their record has validated them.
type State = dict[str, Any]

FORMAT_VERSION = 2


def _keep_names(*names: str) -> dict[str, str]:
    """Map keys whose field has the same name."""
    return {name: name for name in names}


ESTIMATOR_KEYS = {
    **_keep_names("_encoding", "_table", "_sampler", "_moments", "_notes", "_covariances"),
    **_keep_names("_has_intercept", "_cov_type", "_stale_seeds", "_target_statistics"),
    **_keep_names("_column_labels", "_absorbed_columns", "_effects", "_null_probe"),
    **_keep_names("_feature_means"),
    "_distributions": "_quantile_models",
    "_solved": "_incremental_state",
    "_gram": "_gram",
    "_logistic_statistics": "_logistic_statistics",
}
COLUMN_ENCODING_KEYS = {
    **_keep_names("name", "kind", "origin", "unit", "date_order", "bin_edges"),
    **_keep_names("codes", "is_nominal", "missing_index", "counts"),
    "levels": "categories",
    "first_shown": "n_dropped",
}
TARGET_STATISTICS_KEYS = _keep_names(
    *("n_input_columns", "columns", "offsets", "has_means", "ranks", "means"),
    *("target_center", "target_scale", "directions", "priors"),
)
NODE_TABLE_KEYS = _keep_names(
    *("criterion", "importances", "seeds", "leaf_counts", "value_counts", "splits"),
    *("threshold_excess", "leaf_ids", "leaf_samples", "leaf_weights", "leaf_impurity"),
    *("values", "value_rows", "split_values", "split_impurity"),
)
BOOTSTRAP_SAMPLER_KEYS = _keep_names("n_rows", "n_draws", "weights")
LEAF_DISTRIBUTIONS_KEYS = {"labels": "targets", "starts": "offsets", "entries": "entries"}
QUANTILE_MODEL_KEYS = {"leaves": "distributions", "levels": "calibrated_quantiles"}
MOMENTS_KEYS = _keep_names("n_rows", "weight", "log_weight", "origin", "offset", "scatter")
SPARSE_MOMENTS_KEYS = {
    "diagonal": "diagonal",
    "products": "gram",
    "rest": "mean_offset",
    "with_targets": "target_scatter",
}
INCREMENTAL_STATE_KEYS = {
    **_keep_names("alphas", "squared_errors"),
    "slopes": "coef",
    "least_ranks": "min_ranks",
}
COVARIANCE_KEYS = {
    "root": "root",
    "unknown": "null_space",
    "centre": "center",
    "slack": "tolerance",
    **_keep_names("n_identified", "negative_root", "diagonal"),
}
NULL_PROBE_KEYS = _keep_names("coef", "intercept", "center")
COVARIANCE_GROUP_KEYS = {"matrix": "covariance", "targets": "targets", "factors": "scales"}

LOGISTIC_STATISTICS_KEYS = _keep_names(
    *("estimates", "covariance", "moments", "cov_type", "n_clusters", "is_penalized", "notes"),
    *("log_likelihood", "null_log_likelihood", "n_parameters", "n_null_parameters"),
)


def save_fields(record: object, keys: Mapping[str, str]) -> State:
    """Return the fields of ``record`` under their saved keys."""
    return {key: getattr(record, field) for key, field in keys.items()}


def load_fields(state: object, keys: Mapping[str, str]) -> State:
    """Return a saved record, which must have exactly ``keys``, under the names of its fields."""
    if not isinstance(state, Mapping) or set(state) != set(keys):
        raise make_corruption_error(f"a record does not have the keys {sorted(keys)}")
    return rename_to_fields(state, keys)


def rename_to_fields(state: Mapping[str, object], keys: Mapping[str, str]) -> State:
    """Replace the saved keys that ``keys`` lists by field names."""
    return {keys.get(key, key): value for key, value in state.items()}


def rename_to_keys(fields: Mapping[str, object], keys: Mapping[str, str]) -> State:
    """Replace the field names that ``keys`` lists by saved keys."""
    return rename_to_fields(fields, {field: key for key, field in keys.items()})


def make_corruption_error(problem: str) -> ValueError:
    return ValueError(f"The model's state is corrupt: {problem}.")


def require(condition: object, problem: str) -> None:
    """Raise ``ValueError`` for ``problem`` unless ``condition`` holds."""
    if not condition:
        raise make_corruption_error(problem)


@contextmanager
def report_corruption() -> Iterator[None]:
    """Raise ``ValueError`` where a missing or mistyped saved value causes another exception."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, OverflowError) as error:
        raise make_corruption_error(f"{type(error).__name__}: {error}") from error


def save_attributes(attributes: Mapping[str, object]) -> State:
    """Return an estimator's saved state, from attributes that hold only saved records."""
    return {**rename_to_keys(attributes, ESTIMATOR_KEYS), "format_version": FORMAT_VERSION}


def load_attributes(state: Mapping[str, object]) -> State:
    """Invert :func:`save_attributes` for a state of any format."""
    migrated: State = {key: _detach_arrays(value) for key, value in state.items()}
    version = migrated.pop("format_version", None)
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"The model was saved in format {version!r}, but this release reads formats 1 to "
            f"{FORMAT_VERSION}. Upgrade mltrainers to load it."
        )
    for source_version in range(version, FORMAT_VERSION):
        migrated = _MIGRATIONS[source_version](migrated)
    return rename_to_fields(migrated, ESTIMATOR_KEYS)


def _detach_arrays(value: object) -> object:
    """Copy arrays out of memory maps and pickle buffers, which their owner may overwrite."""
    if isinstance(value, np.ndarray):
        return value if value.flags.owndata else np.array(value)
    if type(value) is dict:
        return {key: _detach_arrays(item) for key, item in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_detach_arrays, value))
    return value


def _migrate_format_1(state: State) -> State:
    """Add the parameters and attributes of scikit-learn 1.10."""
    if encoding := state.get("_encoding"):  # The trees split on codes as on ordered numbers.
        state["_encoding"] = [{**c, "is_nominal": False} if "codes" in c else c for c in encoding]
    if "n_estimators" in state:
        state.pop("_training_print", None)  # The leaves' sample counts identify the training rows.
        fitted = {"is_categorical_": None} if "_table" in state else {}
        return {"categorical_features": None, "handle_unknown": "ignore", **fitted, **state}
    if "cov_type" in state:
        state = {"absorb": None, "max_lags": None, **state}
        if groups := state.get("_covariances"):
            terms = {"n_identified": 0, "negative_root": None, "diagonal": None}
            state["_covariances"] = [{**own, "matrix": own["matrix"] | terms} for own in groups]
    if "C" in state:
        unset = dict.fromkeys(["dual", "intercept_scaling"], "deprecated")
        added = {"alpha": 1.0, "random_state": None, "solver": "auto", "verbose": 0, **unset}
        added["cov_type"] = "auto"
        state = {**added, **({"solver_": "lbfgs"} if "coef_" in state else {}), **state}
    return state


# Each migration takes a state of its format to the next format.
_MIGRATIONS: dict[int, Callable[[State], State]] = {1: _migrate_format_1}
