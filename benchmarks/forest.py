"""Time forests against sklearnex, scikit-learn, YDF and onnxruntime, at equal parameters."""

import json
import logging
import pickle
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean, mean

import mltrainers
from benchmarks.backends import check_backend
from benchmarks.forest_cases import Case, iter_real_cases, iter_synthetic_cases
from benchmarks.forest_peers import (
    FOREST_SETTINGS,
    PEERS,
    Array,
    Predictor,
    make_forest,
    make_onnx_predictor,
)
from benchmarks.report import (
    SummaryRow,
    format_milliseconds,
    print_header,
    print_row,
    print_summary,
)
from benchmarks.timing import Timings, make_parser, measure_best_times

#: For each metric, each contender's value.
type CaseResult = dict[str, dict[str, float]]

TASK_TITLES = {"fit": "Fit", "predict": "Predict", "predict_row": "Predict one row"}


def measure_case(case: Case, contenders: Sequence[str], n_threads: int, rounds: int) -> CaseResult:
    dataset = case.load_dataset()
    params = {**case.params, "n_jobs": n_threads, "random_state": 0}
    models = {n: make_forest(n, dataset, params) for n in contenders if n != "onnxruntime"}
    settings = [name for name in models if name in FOREST_SETTINGS]
    for setting in settings:  # Compile the kernels; forest_startup times that.
        models[setting].fit(dataset.X[:300], dataset.y[:300]).predict(dataset.X[:300])
    fits = {name: partial(model.fit, dataset.X, dataset.y) for name, model in models.items()}
    fit_times = measure_best_times(fits, min_rounds=rounds)
    for setting in settings:
        check_backend(models[setting], setting)
    # onedal predicts with the same kernel as auto.
    predictors = {name: model.predict for name, model in models.items() if name != "onedal"}
    if "onnxruntime" in contenders:
        predictors["onnxruntime"] = make_onnx_predictor(models["auto"], dataset, n_threads)
    is_full_depth = set(case.params) == {"n_estimators"}
    pickled = ("auto", "scikit-learn") if is_full_depth and "scikit-learn" in models else ()
    return {
        "fit": fit_times,
        "predict": time_predictors(predictors, dataset.X_test, 0.2),
        "predict_row": time_predictors(predictors, dataset.X_test[:1], 0.02),
        "score": {n: model.score(dataset.X_test, dataset.y_test) for n, model in models.items()},
        "pickle_bytes": {name: len(pickle.dumps(models[name])) for name in pickled},
    }


def time_predictors(predictors: Mapping[str, Predictor], X: Array, min_seconds: float) -> Timings:
    for predict in predictors.values():
        predict(X[:2])
    calls = {name: partial(predict, X) for name, predict in predictors.items()}
    return measure_best_times(calls, min_seconds, min_rounds=2)


def iter_summary_rows(results: Sequence[CaseResult]) -> Iterator[SummaryRow]:
    for task, title in TASK_TITLES.items():
        timings = [result[task] for result in results]
        common = set.intersection(*map(set, timings))
        peers = [peer for peer in PEERS if peer in common]
        for setting in (name for name in FOREST_SETTINGS if name in common):
            for peer in peers:
                speedups = [seconds[peer] / seconds[setting] for seconds in timings]
                accuracy = format_score_difference(results, setting, peer) if task == "fit" else ""
                yield SummaryRow(title, setting, peer, speedups, accuracy)
            if task == "predict" and len(peers) > 1:
                speedups = [min(t[peer] for peer in peers) / t[setting] for t in timings]
                yield SummaryRow(title, setting, "fastest of " + ", ".join(peers), speedups)


def format_score_difference(results: Sequence[CaseResult], setting: str, peer: str) -> str:
    differences = [result["score"][setting] - result["score"][peer] for result in results]
    return f"score {mean(differences):+.4f}, worst {min(differences):+.4f}"


def print_results(results: Mapping[str, CaseResult]) -> None:
    for task in ("predict", "predict_row"):
        contenders = list(next(iter(results.values()))[task])
        print_header(f"{TASK_TITLES[task]}, ms", *contenders)
        for name, result in results.items():
            print_row(name, *(format_milliseconds(result[task][each]) for each in contenders))
    if sizes := [result["pickle_bytes"] for result in results.values() if result["pickle_bytes"]]:
        ratio = geometric_mean(size["auto"] / size["scikit-learn"] for size in sizes)
        print(f"\nA pickled full-depth forest has {ratio:.2f}× the size of scikit-learn's.")
    print_summary(iter_summary_rows(list(results.values())))


def main() -> None:
    # With one round, background load would affect only the slow contenders' best times.
    parser = make_parser(__doc__, rounds=2)
    parser.add_argument("data", nargs="?", type=Path, help="directory of CSV files, target last")
    parser.add_argument("--only", default="", help="run the cases whose name contains this text")
    parser.add_argument("--real-only", action="store_true", help="skip the synthetic cases")
    parser.add_argument("--without", nargs="*", default=[], choices=["onedal", *PEERS])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--json", type=Path, help="save the results here, and resume from them")
    args = parser.parse_args()
    mltrainers.set_config(strict=True)
    logging.getLogger("sklearnex").setLevel(logging.ERROR)
    cases = list(iter_real_cases(args.data, args.scale))
    cases += [] if args.real_only else iter_synthetic_cases(args.scale)
    if not (cases := [case for case in cases if args.only in case.name]):
        parser.error("no case is selected")
    contenders = [name for name in (*FOREST_SETTINGS, *PEERS) if name not in args.without]
    trainers = [name for name in contenders if name != "onnxruntime"]
    results = json.loads(args.json.read_text()) if args.json and args.json.exists() else {}
    print_header("Fit, ms (held-out score)", *trainers)
    for case in cases:
        if case.name not in results:
            results[case.name] = measure_case(case, contenders, args.threads, args.rounds)
            if args.json:
                args.json.write_text(json.dumps(results))
        seconds, scores = results[case.name]["fit"], results[case.name]["score"]
        cells = (f"{format_milliseconds(seconds[name])} ({scores[name]:.3f})" for name in trainers)
        print_row(case.name, *cells)
    print_results({case.name: results[case.name] for case in cases})


if __name__ == "__main__":
    main()
