"""The saved statistics of a logistic fit. Loading validates every shape, dtype and range."""

import numpy as np

from mltrainers.inference.covariance import CovarianceGroup
from mltrainers.inference.logistic_covariance import LOGISTIC_COV_TYPES
from mltrainers.inference.logistic_statistics import LogisticStatistics
from mltrainers.linear import records
from mltrainers.persistence import (
    LOGISTIC_STATISTICS_KEYS,
    State,
    load_fields,
    require,
    save_fields,
)
from mltrainers.solvers.moments import Moments


def save_statistics(statistics: LogisticStatistics) -> State:
    covariance = records.save_covariance_group(CovarianceGroup(statistics.covariance, [0], [1.0]))
    record = save_fields(statistics, LOGISTIC_STATISTICS_KEYS)
    return record | {"covariance": covariance, "moments": records.save_moments(statistics.moments)}


def load_statistics(record: object, n_features: int, n_contrasts: int) -> LogisticStatistics:
    fields = load_fields(record, LOGISTIC_STATISTICS_KEYS)
    records.require_array(estimates := fields["estimates"], "estimates", n_contrasts, None)
    require(estimates.shape[1] - n_features in (0, 1), "estimates and coef_ do not match")
    group = records.load_covariance_group(fields["covariance"], estimates.size, 1)
    moments = records.load_moments(fields["moments"], n_features, 0)
    require(isinstance(moments, Moments) and moments.scatter.ndim == 2, "scatter is not a matrix")
    fields.update(covariance=group.covariance, moments=moments)
    statistics = LogisticStatistics(**fields)
    cov_type, n_clusters, notes = statistics.cov_type, statistics.n_clusters, statistics.notes
    require(isinstance(cov_type, str) and cov_type in LOGISTIC_COV_TYPES, "unknown cov_type")
    require(_is_tuple_of(n_clusters, int), "n_clusters does not hold integers")
    require(_is_tuple_of(notes, str), "the notes are invalid")
    require(type(statistics.is_penalized) is bool, "the penalty flag is not a bool")
    for name in ("log_likelihood", "null_log_likelihood", "n_parameters", "n_null_parameters"):
        require(isinstance(fields[name], float) and np.isfinite(fields[name]), f"{name} is invalid")
    require(statistics.null_log_likelihood < 0, "null_log_likelihood is not negative")
    return statistics


def _is_tuple_of(values: object, item_type: type) -> bool:
    return isinstance(values, tuple) and all(isinstance(value, item_type) for value in values)
