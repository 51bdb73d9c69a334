"""Time the linear models against sklearnex, scikit-learn, statsmodels and MKL."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sklearn.exceptions import ConvergenceWarning

import mltrainers
from benchmarks import linear_cases as cases
from benchmarks.backends import SETTINGS, check_backend
from benchmarks.linear_cases import TALL_SHAPES, Case, Context
from benchmarks.peer_process import start_peer_process
from benchmarks.report import (
    SummaryRow,
    format_milliseconds,
    print_header,
    print_row,
    print_summary,
)
from benchmarks.timing import Timings, make_parser, measure_best_times
from mltrainers.parallel import resolve_n_threads


class Section(NamedTuple):
    title: str
    iter_cases: Callable[[Context], Iterator[Case]]
    error_name: str = ""


class CaseResult(NamedTuple):
    seconds: Timings
    errors: dict[str, float]


def _make_ols_section(
    title: str, shapes: cases.Shapes, contenders: Sequence[str], dtype: str = "float64"
) -> Section:
    iter_cases = partial(cases.iter_ols_cases, shapes=shapes, contenders=contenders, dtype=dtype)
    return Section(title, iter_cases, "gradient")


_OTHER_CONTENDERS = ("onedal", "sklearn", "scikit-learn")
_SMALL_SHAPES = [(100, 5), (1_000, 10), (10_000, 30)]
_BACKEND_SHAPES = [(100_000, 10), (100_000, 50), *TALL_SHAPES[:4]]
_BATCH_SHAPES = [(10_000, 30), *TALL_SHAPES[:2], *TALL_SHAPES[3:]]
_ROW_SHAPES = [(1, 10), (1, 100), (1, 1_000)]
SECTIONS = {
    "ols": _make_ols_section("OLS fit", TALL_SHAPES, ["auto"]),
    "ols-float32": _make_ols_section("OLS fit, float32", TALL_SHAPES, ["auto"], "float32"),
    "ols-small": _make_ols_section("OLS fit, small", _SMALL_SHAPES, ["auto", *_OTHER_CONTENDERS]),
    "ols-backends": _make_ols_section("OLS fit", _BACKEND_SHAPES, _OTHER_CONTENDERS),
    "statsmodels": Section("OLS fit and p-values", cases.iter_statsmodels_cases),
    "logistic": Section(
        "Logistic fit", partial(cases.iter_logistic_cases, contenders=["auto"]), "objective"
    ),
    "logistic-backends": Section(
        "Logistic fit",
        partial(cases.iter_logistic_cases, contenders=_OTHER_CONTENDERS),
        "objective",
    ),
    "logistic-real": Section(
        "Logistic fit, real data", cases.iter_real_logistic_cases, "objective"
    ),
    "logistic-wide": Section("Logistic fit, wide", cases.iter_wide_logistic_cases, "objective"),
    "predict": Section(
        "Predict", partial(cases.iter_prediction_cases, shapes=_BATCH_SHAPES), "difference"
    ),
    "predict-row": Section(
        "Predict one row", partial(cases.iter_prediction_cases, shapes=_ROW_SHAPES), "difference"
    ),
    "sparse-predict": Section("Predict, sparse", cases.iter_sparse_prediction_cases),
    "sparse-fit": Section("OLS fit, sparse", cases.iter_sparse_fit_cases),
    "corners": Section(
        "OLS fit, corner cases", partial(cases.iter_corner_cases, with_statistics=False)
    ),
    "corners-statistics": Section(
        "OLS fit, deferred statistics", partial(cases.iter_corner_cases, with_statistics=True)
    ),
    "interfaces-small": Section(
        "Other inputs, small", partial(cases.iter_interface_cases, n_rows=500, n_features=12)
    ),
    "interfaces": Section(
        "Other inputs", partial(cases.iter_interface_cases, n_rows=150_000, n_features=37)
    ),
}


def measure_case(case: Case, context: Context, min_seconds: float, rounds: int) -> CaseResult:
    contenders = {name: run for name, run in case.contenders.items() if context.uses(name)}
    errors = {}
    for name, run in contenders.items():
        if name in SETTINGS or case.compute_error:
            result = run()  # This also compiles the kernels.
            if hasattr(result, "backend_") and name != "auto":  # auto leaves small fits to NumPy.
                check_backend(result, name)
            if case.compute_error:
                errors[name] = case.compute_error(result)
    return CaseResult(measure_best_times(contenders, min_seconds, rounds, 2_000), errors)


def format_cells(result: CaseResult) -> Iterator[str]:
    for name, seconds in result.seconds.items():
        cell = format_milliseconds(seconds)
        if (error := result.errors.get(name)) is not None:
            cell += f" ({error:.0e})" if error < 1e-3 else f" ({error:.8f})"
        yield cell


def format_accuracy(error_name: str, results: Sequence[CaseResult], setting: str, peer: str) -> str:
    if not error_name:
        return ""
    ours, theirs = ([result.errors[name] for result in results] for name in (setting, peer))
    if error_name == "objective":
        excess = max(own - other for own, other in zip(ours, theirs, strict=True))
        return f"objective {excess:+.0e} at worst"
    if error_name == "difference":  # A peer that fits its own coefficients is not comparable.
        return f"difference {max(ours):.0e}"
    return f"{error_name} {max(ours):.0e}, peer {max(theirs):.0e}"


def iter_summary_rows(section: Section, results: Sequence[CaseResult]) -> Iterator[SummaryRow]:
    peers = [name for name in results[0].seconds if name not in SETTINGS]
    for setting in (name for name in results[0].seconds if name in SETTINGS):
        for peer in peers:
            speedups = [result.seconds[peer] / result.seconds[setting] for result in results]
            accuracy = format_accuracy(section.error_name, results, setting, peer)
            yield SummaryRow(section.title, setting, peer, speedups, accuracy)
        if len(peers) > 1:
            speedups = [min(r.seconds[p] for p in peers) / r.seconds[setting] for r in results]
            yield SummaryRow(section.title, setting, "fastest of " + ", ".join(peers), speedups)


def run_section(name: str, context: Context, min_seconds: float, rounds: int) -> list[SummaryRow]:
    section = SECTIONS[name]
    results: list[CaseResult] = []
    for case in section.iter_cases(context):
        results.append(measure_case(case, context, min_seconds, rounds))
        if len(results) == 1:
            error_label = f" ({section.error_name})" if section.error_name else ""
            print_header(f"{name}, ms{error_label}", *results[0].seconds)
        print_row(case.name, *format_cells(results[-1]))
    return list(iter_summary_rows(section, results))


def main() -> None:
    parser = make_parser(__doc__, rounds=2)
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--data", type=Path, help="directory of public data, for logistic-real")
    parser.add_argument("--seconds", type=float, default=0.4, help="minimum time of a contender")
    parser.add_argument(
        "--without", nargs="*", default=[], choices=["onedal", "sklearnex", "scikit-learn", "MKL"]
    )
    parser.add_argument(
        "--sklearnex-python",
        type=Path,
        help="interpreter of an environment with scikit-learn 1.9, in which sklearnex's "
        "LogisticRegression runs; sklearnex 2026.2 cannot construct it under 1.10",
    )
    args = parser.parse_args()
    mltrainers.set_config(strict=True)
    # scikit-learn stops at max_iter on unscaled data, which its objective shows.
    warnings.filterwarnings("ignore", category=ConvergenceWarning, module="sklearn")
    with (
        start_peer_process(args.sklearnex_python.absolute(), resolve_n_threads(None))
        if args.sklearnex_python
        else nullcontext()
    ) as peer_process:
        context = Context(args.scale, args.without, args.data, peer_process)
        rows = [run_section(name, context, args.seconds, args.rounds) for name in args.sections]
    print_summary(row for section_rows in rows for row in section_rows)


if __name__ == "__main__":
    main()
