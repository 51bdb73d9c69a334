"""Logistic regression with statistics, against statsmodels, and the cost of the statistics."""

import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import statsmodels.api as sm

from benchmarks.linear_data import Array, make_classification
from benchmarks.report import (
    SummaryRow,
    format_milliseconds,
    print_header,
    print_row,
    print_summary,
)
from benchmarks.timing import make_parser, measure_best_times, scale_row_count
from mltrainers import LogisticRegression, config_context


class Case(NamedTuple):
    n_rows: int
    n_features: int
    n_classes: int = 2
    cov_type: str = "nonrobust"


PEER_CASES = [
    Case(100_000, 10),
    Case(100_000, 100),
    Case(300_000, 30, cov_type="HC0"),
    Case(1_000_000, 10),
    Case(1_000_000, 10, cov_type="cluster"),
    Case(5_000_000, 5),
    Case(100_000, 10, 4),
]
DEFAULT_CASES = [
    Case(200, 4),
    Case(150, 4, 3),
    Case(750, 7),
    Case(2_000, 10),
    Case(250, 30),
    Case(700, 10, 3),
    Case(100_000, 10),
    Case(100_000, 100),
    Case(1_000_000, 10),
]
ROWS_PER_CLUSTER = 20


def fit_mltrainers(X: Array, y: Array, cov_type: str, groups: Array | None) -> Array:
    """Return the estimates and their standard errors."""
    model = LogisticRegression(alpha=0, cov_type=cov_type).fit(X, y, groups=groups)
    parameters = np.column_stack([model.intercept_, model.coef_])
    contrasts = parameters if len(parameters) == 1 else parameters[1:] - parameters[0]
    return np.array([contrasts.ravel(), model.standard_errors_.ravel()])


def fit_statsmodels(design: Array, y: Array, cov_type: str, groups: Array | None) -> Array:
    """Skip the rank check, an optional factorization that would flatter the comparison."""
    model = (sm.Logit if y.max() == 1 else sm.MNLogit)(y, design, check_rank=False)
    options = {} if groups is None else {"cov_kwds": {"groups": groups}}
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        result = model.fit(disp=False, cov_type=cov_type, **options)
    return np.array([result.params.ravel("F"), result.bse.ravel("F")])


def make_data(case: Case, scale: float) -> tuple[Array, Array]:
    n_rows = max(scale_row_count(case.n_rows, scale), min(case.n_rows, 20 * case.n_features))
    return make_classification(n_rows, case.n_features, case.n_classes)


def compare_with_statsmodels(scale: float, rounds: int) -> SummaryRow:
    titles = "Rows", "Columns", "Classes", "Covariance", "Ours, ms", "statsmodels, ms", "Speedup"
    print_header(*titles, "Largest difference, in standard errors")
    speedups, differences = [], []
    for case in PEER_CASES:
        (X, y), groups = make_data(case, scale), None
        if case.cov_type == "cluster":
            groups = np.random.default_rng(0).integers(len(y) // ROWS_PER_CLUSTER, size=len(y))
        ours = partial(fit_mltrainers, X, y, case.cov_type, groups)
        peer = partial(fit_statsmodels, sm.add_constant(X), y, case.cov_type, groups)
        actual, expected = ours(), peer()
        differences.append(np.abs((actual - expected) / expected[1]).max())
        times = measure_best_times({"ours": ours, "peer": peer}, scale, rounds)
        speedups.append(times["peer"] / times["ours"])
        milliseconds = map(format_milliseconds, times.values())
        print_row(
            f"{len(y):,}",
            *case[1:],
            *milliseconds,
            f"{speedups[-1]:.1f}×",
            f"{differences[-1]:.0e}",
        )
    accuracy = f"within {max(differences):.0e} standard errors"
    return SummaryRow("Logistic fit with statistics", "auto", "statsmodels", speedups, accuracy)


def measure_statistics_cost(scale: float, rounds: int) -> tuple[list[float], list[float]]:
    """Return the added fractions of a fit's time: by default, and with statistics on request."""
    print_header(
        "Rows",
        "Columns",
        "Classes",
        "No statistics, ms",
        "Default has statistics",
        "Default",
        "On request",
    )
    default_costs, requested_costs = [], []
    for case in DEFAULT_CASES:
        X, y = make_data(case, scale)
        models = {
            str(name): LogisticRegression(cov_type=name) for name in (None, "auto", "nonrobust")
        }
        fits = {name: partial(model.fit, X, y) for name, model in models.items()}
        times = measure_best_times(fits, 0.4 * scale, 3 * rounds)
        default_costs.append(times["auto"] / times["None"] - 1)
        requested_costs.append(times["nonrobust"] / times["None"] - 1)
        costs = f"{default_costs[-1]:+.0%}", f"{requested_costs[-1]:+.0%}"
        has_statistics = "yes" if hasattr(models["auto"], "standard_errors_") else "no"
        print_row(
            f"{len(y):,}", *case[1:3], format_milliseconds(times["None"]), has_statistics, *costs
        )
    return default_costs, requested_costs


def main() -> None:
    arguments = make_parser(__doc__, rounds=2).parse_args()
    with config_context(backend="auto", strict=True):
        summary = compare_with_statsmodels(arguments.scale, arguments.rounds)
        costs = measure_statistics_cost(arguments.scale, arguments.rounds)
    print_summary([summary])
    print_header("Time that statistics add to a default fit", "Median", "Worst")
    for label, fractions in zip(("By default", "On request"), costs, strict=True):
        print_row(label, f"{np.median(fractions):+.0%}", f"{max(fractions):+.0%}")


if __name__ == "__main__":
    main()
