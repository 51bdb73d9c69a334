"""Time and score DataFrame input against scikit-learn, and measure the latency of Ctrl-C."""

import signal
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from sklearn import ensemble, linear_model
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

import mltrainers
from benchmarks.backends import SETTINGS
from benchmarks.report import (
    SummaryRow,
    format_milliseconds,
    print_header,
    print_row,
    print_summary,
)
from benchmarks.timing import make_parser, measure_best_times, scale_row_count

FOREST_CLASS_NAMES = {
    "adult": "RandomForestClassifier",
    "diamonds": "RandomForestRegressor",
    "weather_aus": "RandomForestClassifier",
}


def make_numeric_frame(n_rows: int, n_features: int) -> tuple[pd.DataFrame, pd.Series]:
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(n_rows, n_features))).add_prefix("x")
    return X, X["x0"] + X["x1"] ** 2


def iter_real_frames(data_directory: Path) -> Iterator[tuple[str, pd.DataFrame, pd.Series]]:
    for name in FOREST_CLASS_NAMES:
        X = pd.read_csv(data_directory / f"{name}.csv.gz")
        y = X.pop("target")
        yield name, X, y


def make_ordinal_encoder() -> ColumnTransformer:
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)
    text_columns = make_column_selector(dtype_exclude="number")
    return make_column_transformer((encoder, text_columns), remainder="passthrough")


def time_numeric_frames(setting: str) -> None:
    """Time small tasks, where reading the frame is a large fraction of the work."""
    X, target = make_numeric_frame(300, 20)
    y, rows = target.to_numpy(), {"pandas": X[:1], "polars": pl.from_pandas(X[:1])}
    pairs = [
        (mltrainers.OLSRegressor(), linear_model.Ridge(), {"alpha": [0.1, 1, 10]}),
        (
            mltrainers.RandomForestRegressor(30),
            ensemble.RandomForestRegressor(30),
            {"max_depth": [3, 9]},
        ),
    ]
    print_header("300 × 20 numeric frame, ms", "mltrainers", "scikit-learn")
    speedups = []
    for ours, peer, grid in pairs:
        models = {"ours": ours.fit(X, y), "peer": peer.fit(X, y)}
        ours.predict(X[:1])  # Load the kernels.
        tasks = {
            f"one {library} row": {name: partial(m.predict, row) for name, m in models.items()}
            for library, row in rows.items()
        }
        tasks["grid search"] = {
            name: partial(GridSearchCV(model, grid, cv=3).fit, X, y)
            for name, model in models.items()
        }
        for task, contenders in tasks.items():
            seconds = measure_best_times(contenders, 0.5)
            speedups.append(seconds["peer"] / seconds["ours"])
            print_row(f"{type(ours).__name__}, {task}", *map(format_milliseconds, seconds.values()))
    print_summary([SummaryRow("Small numeric frames", setting, "scikit-learn", speedups)])


def time_encoding(data_directory: Path, setting: str, scale: float) -> None:
    references = {"pandas": "peer", "polars": "peer", "one row": "peer, one row"}
    print_header("Encoding, ms", *references, "OrdinalEncoder", "OrdinalEncoder, one row")
    speedups = defaultdict(list)
    for name, frame, _ in iter_real_frames(data_directory):
        X = frame[: scale_row_count(len(frame), scale)]
        ours = mltrainers.RandomForestRegressor(1, max_depth=1).fit(X, np.zeros(len(X)))
        peer = make_ordinal_encoder().fit(X)
        contenders = {
            "pandas": partial(ours.encode, X),
            "polars": partial(ours.encode, pl.from_pandas(X)),
            "one row": partial(ours.encode, X[:1]),
            "peer": partial(peer.transform, X),
            "peer, one row": partial(peer.transform, X[:1]),
        }
        seconds = measure_best_times(contenders, 0.3)
        print_row(f"{name}, {len(X):,} rows", *map(format_milliseconds, seconds.values()))
        for task, reference in references.items():
            speedups[task].append(seconds[reference] / seconds[task])
    print_summary(
        SummaryRow(f"Encode, {task}", setting, "OrdinalEncoder", values)
        for task, values in speedups.items()
    )


def compare_accuracy(data_directory: Path, scale: float) -> None:
    """Average over 3 seeds, each with 20,000 training rows and 20,000 held-out rows."""
    n_rows = scale_row_count(20_000, scale)
    print_header("Accuracy or R²", "mltrainers", "scikit-learn with OrdinalEncoder")
    for name, X, y in iter_real_frames(data_directory):
        scores = []
        for seed in range(3):
            X_train, X_test, y_train, y_test = train_test_split(
                X, y, train_size=n_rows, test_size=n_rows, random_state=seed
            )
            ours = getattr(mltrainers, FOREST_CLASS_NAMES[name])(random_state=seed)
            peer = getattr(ensemble, FOREST_CLASS_NAMES[name])(random_state=seed, n_jobs=-1)
            models = ours, make_pipeline(make_ordinal_encoder(), peer)
            scores.append([model.fit(X_train, y_train).score(X_test, y_test) for model in models])
        print_row(name, *(f"{score:.4f}" for score in np.mean(scores, axis=0)))


def measure_interrupt_latency(
    model: BaseEstimator, X: pd.DataFrame, y: pd.Series, delay: float
) -> float:
    """Send SIGINT ``delay`` seconds into a fit, and return how long the fit takes to raise."""
    timer = threading.Timer(delay, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    timer.start()
    start = time.perf_counter()
    try:
        model.fit(X, y)
    except KeyboardInterrupt:
        return time.perf_counter() - start - delay
    timer.cancel()
    raise RuntimeError(f"The fit ended before the interrupt at delay={delay} s.")


def time_interrupts(scale: float) -> None:
    X, target = make_numeric_frame(scale_row_count(1_000_000, scale), 20)
    y = target > 1
    print_header(f"1,000 trees on {len(X):,} × 20", "Maximum latency of Ctrl-C, ms")
    # sklearn is last: the trees in progress at an interrupt occupy the cores until they finish.
    for backend in ("numba", "onedal", "sklearn"):
        model = mltrainers.RandomForestClassifier(1000, backend=backend).fit(X[:99], y[:99])
        latencies = [measure_interrupt_latency(model, X, y, delay) for delay in (0.05, 0.2, 1)]
        print_row(f"`{backend}`", format_milliseconds(max(latencies)))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("section", choices=["numeric", "encoding", "accuracy", "interrupt"])
    parser.add_argument("--data", type=Path, help=f"directory with {list(FOREST_CLASS_NAMES)}")
    parser.add_argument("--backend", default="auto", choices=SETTINGS)
    args = parser.parse_args()
    mltrainers.set_config(backend=args.backend, strict=True)
    match args.section:
        case "numeric":
            time_numeric_frames(args.backend)
        case "interrupt":
            time_interrupts(args.scale)
        case _ if args.data is None:
            parser.error(f"the section {args.section} requires --data")
        case "encoding":
            time_encoding(args.data, args.backend, args.scale)
        case "accuracy":
            compare_accuracy(args.data, args.scale)


if __name__ == "__main__":
    main()
