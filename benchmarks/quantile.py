"""Time and score quantile forests against the quantile-forest package, at equal leaf size."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import quantile_forest
from sklearn.base import BaseEstimator
from sklearn.metrics import mean_pinball_loss

import mltrainers
from benchmarks.backends import SETTINGS, check_backend
from benchmarks.forest_cases import Dataset, read_csv, split_dataset
from benchmarks.report import SummaryRow, print_header, print_row, print_summary
from benchmarks.timing import make_parser, measure_best_times, scale_row_count
from mltrainers.parallel import resolve_n_threads

QUANTILES = [0.05, 0.5, 0.95]
REAL_DATASETS = ["california_housing", "diamonds", "protein"]
PEER = "quantile-forest"


class Result(NamedTuple):
    seconds: float
    pinball_loss: float
    coverage: float


def make_heteroscedastic_dataset(n_rows: int, n_features: int, scale: float) -> Dataset:
    rng, n_train = np.random.default_rng(0), scale_row_count(n_rows, scale)
    X = rng.random((n_train + scale_row_count(10_000, scale), n_features))
    y = 5 * X[:, 0] + (0.2 + 2 * X[:, 1]) * rng.normal(size=len(X))
    return split_dataset(X, y, n_train, is_classification=False)


def iter_datasets(data_directory: Path | None, scale: float) -> Iterator[tuple[str, Dataset]]:
    for n_rows, n_features in ((2_000, 2), (10_000, 5)):
        dataset = make_heteroscedastic_dataset(n_rows, n_features, scale)
        yield f"synthetic, {len(dataset.y):,} × {n_features}", dataset
    if data_directory:
        for name in REAL_DATASETS:
            yield name, read_csv(data_directory / f"{name}.csv.gz", scale=scale)


def make_models(settings: Sequence[str], **params: int) -> dict[str, BaseEstimator]:
    params |= {"n_jobs": resolve_n_threads(None), "random_state": 0}
    ours = partial(mltrainers.RandomForestQuantileRegressor, **params)
    peer = partial(quantile_forest.RandomForestQuantileRegressor, **params)
    models = {setting: ours(backend=setting) for setting in settings}
    return models | {PEER: peer(), f"{PEER}, all targets": peer(max_samples_leaf=None)}


def measure_dataset(
    dataset: Dataset, models: Mapping[str, BaseEstimator], rounds: int
) -> dict[str, Result]:
    predictions = {}

    def fit_and_predict(name: str) -> None:
        model = models[name].fit(dataset.X, dataset.y)
        predictions[name] = model.predict(dataset.X_test, quantiles=QUANTILES).T

    calls = {name: partial(fit_and_predict, name) for name in models}
    results, y = {}, dataset.y_test
    for name, seconds in measure_best_times(calls, min_rounds=rounds).items():
        if name in SETTINGS:
            check_backend(models[name], name)
        pairs = zip(QUANTILES, predictions[name], strict=True)
        loss = np.mean([mean_pinball_loss(y, values, alpha=quantile) for quantile, values in pairs])
        lower, _, upper = predictions[name]
        results[name] = Result(seconds, float(loss), float(np.mean((lower <= y) & (y <= upper))))
    return results


def summarize_setting(setting: str, results: Sequence[Mapping[str, Result]]) -> SummaryRow:
    """Compare with the faster of the peer's configurations, and with its lower loss."""
    speedups, loss_ratios = [], []
    for result in results:
        peers = [value for name, value in result.items() if name not in SETTINGS]
        speedups.append(min(peer.seconds for peer in peers) / result[setting].seconds)
        loss_ratios.append(result[setting].pinball_loss / min(peer.pinball_loss for peer in peers))
    coverages = [result[setting].coverage for result in results]
    accuracy = (
        f"pinball loss {geometric_mean(loss_ratios):.3f}×; "
        f"90% intervals cover {min(coverages):.1%} to {max(coverages):.1%}"
    )
    return SummaryRow("Fit and predict quantiles", setting, PEER, speedups, accuracy)


def main() -> None:
    parser = make_parser(__doc__, rounds=1)
    parser.add_argument("--data", type=Path, help=f"directory with {REAL_DATASETS} as .csv.gz")
    parser.add_argument(
        "--backends", nargs="+", default=["auto", "onedal", "sklearn"], choices=SETTINGS
    )
    parser.add_argument("--leaf", type=int, default=5, help="min_samples_leaf")
    parser.add_argument("--trees", type=int, default=100, help="n_estimators")
    args = parser.parse_args()
    mltrainers.set_config(strict=True)
    models = make_models(args.backends, min_samples_leaf=args.leaf, n_estimators=args.trees)
    warm_up = make_heteroscedastic_dataset(2_000, 2, args.scale)
    for setting in args.backends:
        models[setting].fit(warm_up.X, warm_up.y).predict(warm_up.X, QUANTILES)
    print_header("Data", "Model", "Fit and predict, s", "Pinball loss", "Coverage", "Pickle, MB")
    results = []
    for dataset_name, dataset in iter_datasets(args.data, args.scale):
        results.append(measure_dataset(dataset, models, args.rounds))
        for name, (seconds, loss, coverage) in results[-1].items():
            megabytes = len(pickle.dumps(models[name])) / 1e6
            cells = f"{seconds:.2f}", f"{loss:.4g}", f"{coverage:.1%}", f"{megabytes:.0f}"
            print_row(dataset_name, name, *cells)
    print_summary(summarize_setting(setting, results) for setting in args.backends)


if __name__ == "__main__":
    main()
