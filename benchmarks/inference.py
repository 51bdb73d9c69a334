"""Time fixed effects against pyfixest, and cluster and HAC errors against statsmodels."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyfixest
import statsmodels.api as sm

from benchmarks.backends import SETTINGS, check_backend
from benchmarks.report import (
    SummaryRow,
    format_milliseconds,
    print_header,
    print_row,
    print_summary,
)
from benchmarks.timing import make_parser, measure_best_times, scale_row_count
from mltrainers import OLSRegressor, config_context

# The fraction of the rows in which a worker changes firms.
_MOVE_PROBABILITY = 0.02


class Case(NamedTuple):
    n_rows: int
    n_features: int
    #: The number of values of each effect, or of each cluster dimension. Empty for HAC.
    n_groups: tuple[int, ...]
    #: "weights", "text" for labels that are strings, or "few moves" for workers and firms.
    variant: str = ""

    def describe(self) -> str:
        groups = " × ".join(f"{count:,}" for count in self.n_groups) or "HAC"
        return f"{self.n_rows:,} × {self.n_features}, {groups}" + f", {self.variant}" * bool(
            self.variant
        )


EFFECT_CASES = [
    Case(100_000, 5, (5_000,)),
    Case(100_000, 20, (2_000, 50), "weights"),
    Case(300_000, 4, (30_000, 2_000), "few moves"),
    Case(500_000, 5, (20_000, 100), "text"),
    Case(1_000_000, 10, (50_000, 500)),
    Case(1_000_000, 3, (100_000, 10_000, 20)),
    Case(5_000_000, 5, (500_000,)),
]
COVARIANCE_CASES = [
    Case(100_000, 5, (1_000,)),
    Case(100_000, 30, ()),
    Case(300_000, 20, (5_000, 50)),
    Case(1_000_000, 10, (50_000,), "weights"),
    Case(1_000_000, 10, ()),
    Case(2_000_000, 3, (), "weights"),
    Case(5_000_000, 5, (100_000,)),
]


class Data(NamedTuple):
    regressors: pd.DataFrame
    groups: pd.DataFrame
    y: pd.Series
    weights: pd.Series | None


#: Our fit, and the peer's, which returns the standard errors of the regressors.
type Fits = tuple[Callable[[], OLSRegressor], Callable[[], np.ndarray]]


def make_data(case: Case, scale: float) -> Data:
    rng, n_rows = np.random.default_rng(0), scale_row_count(case.n_rows, scale)
    counts = [max(count * n_rows // case.n_rows, min(count, 20)) for count in case.n_groups]
    codes = [rng.integers(count, size=n_rows) for count in counts]
    if case.variant == "few moves":
        codes[0].sort()
        starts_job = (np.diff(codes[0], prepend=-1) > 0) | (rng.random(n_rows) < _MOVE_PROBABILITY)
        codes[1] = codes[1][np.cumsum(starts_job) - 1]
    effects = sum((rng.normal(size=own.max() + 1)[own] for own in codes), np.zeros(n_rows))
    X = rng.normal(size=(n_rows, case.n_features)) + 0.5 * effects[:, None]
    y = X @ rng.normal(size=case.n_features) + effects + rng.normal(size=n_rows)
    groups = pd.DataFrame({f"g{index}": own for index, own in enumerate(codes)}, range(n_rows))
    return Data(
        pd.DataFrame(X).add_prefix("x"),
        groups.map("id {}".format) if case.variant == "text" else groups,
        pd.Series(y),
        pd.Series(rng.uniform(0.5, 2.0, n_rows)) if case.variant == "weights" else None,
    )


def make_effect_fits(data: Data) -> Fits:
    """Errors are clustered by the first effect."""
    X, absorb = data.regressors.join(data.groups), list(data.groups)
    table = X.assign(y=data.y, **({} if data.weights is None else {"w": data.weights}))
    formula = f"y ~ {' + '.join(data.regressors)} | {' + '.join(absorb)}"

    def fit_peer() -> np.ndarray:
        weights = None if data.weights is None else "w"
        with warnings.catch_warnings(action="ignore"):  # It warns of singletons.
            fit = pyfixest.feols(formula, table, {"CRV1": "g0"}, weights=weights, lean=True)
        return fit.se().to_numpy()

    model = OLSRegressor(cov_type="cluster", absorb=absorb)
    return lambda: model.fit(X, data.y, data.weights, groups=X["g0"]), fit_peer


def make_covariance_fits(data: Data) -> Fits:
    """statsmodels gets arrays and a ready constant column, its fastest input."""
    X, y = data.regressors.to_numpy(), data.y.to_numpy()
    design, weights = sm.add_constant(X), None if data.weights is None else data.weights.to_numpy()
    groups = data.groups.to_numpy().squeeze() if len(data.groups.columns) else None
    cov_type, cov_kwds = (
        ("HAC", {"maxlags": None}) if groups is None else ("cluster", {"groups": groups})
    )

    def fit_peer() -> np.ndarray:
        peer = sm.OLS(y, design) if weights is None else sm.WLS(y, design, weights)
        return peer.fit(cov_type=cov_type, cov_kwds=cov_kwds).bse[1:]

    model = OLSRegressor(cov_type=cov_type)
    return lambda: model.fit(X, y, weights, groups=groups), fit_peer


def run_case(fits: Fits, setting: str, rounds: int) -> tuple[float, float, float]:
    """Return our time, the peer's, and the largest relative difference of the standard errors."""
    fit_own, fit_peer = fits
    peer_errors = []
    with config_context(backend=setting, strict=True):
        check_backend(model := fit_own(), setting)
        contenders = {"own": fit_own, "peer": lambda: peer_errors.append(fit_peer())}
        timings = measure_best_times(contenders, min_seconds=0.5, min_rounds=rounds)
    own_errors = model.standard_errors_[-len(peer_errors[0]) :]
    return timings["own"], timings["peer"], float(np.abs(own_errors / peer_errors[0] - 1).max())


def main() -> None:
    parser = make_parser(__doc__, rounds=2)
    parser.add_argument("--backend", choices=SETTINGS, default="auto")
    arguments, summary = parser.parse_args(), []
    for task, peer, cases, make_fits in (
        ("Fixed effects with cluster errors", "pyfixest", EFFECT_CASES, make_effect_fits),
        ("Cluster and HAC errors", "statsmodels", COVARIANCE_CASES, make_covariance_fits),
    ):
        print_header(task, "Ours (ms)", f"{peer} (ms)", "Speedup", "Difference of errors")
        speedups, differences = [], []
        for case in cases:
            fits = make_fits(make_data(case, arguments.scale))
            own, other, difference = run_case(fits, arguments.backend, arguments.rounds)
            speedups.append(other / own)
            differences.append(difference)
            times = map(format_milliseconds, (own, other))
            print_row(case.describe(), *times, f"{other / own:.1f}×", f"{difference:.0e}")
        accuracy = f"errors within {max(differences):.0e}"
        summary.append(SummaryRow(task, arguments.backend, peer, speedups, accuracy))
    print_summary(summary)


if __name__ == "__main__":
    main()
