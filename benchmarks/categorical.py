"""Held-out accuracy of default forests on raw tables, beside other treatments of categories.

The score is R², or the area under the ROC curve. The last quarter of the shuffled rows is held out.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import ensemble
from sklearn.base import BaseEstimator
from sklearn.metrics import r2_score, roc_auc_score

import mltrainers
from benchmarks.report import print_header, print_row
from benchmarks.timing import make_parser, measure_best_times, scale_row_count

_MAX_ROWS = 50_000
# scikit-learn's set splits take no more categories; a larger column keeps its codes.
_MAX_SET_SPLIT_CATEGORIES = 255
_OTHER_DATASETS = ("adult", "diamonds", "weather_aus")


class Table:
    """A dataset as text, as the category dtype and as codes in alphabetical order."""

    def __init__(self, path: Path, scale: float) -> None:
        frame = pd.read_csv(path)
        frame = frame.sample(frac=1, random_state=0)[: scale_row_count(_MAX_ROWS, scale)]
        target, self.n_train = frame.pop("target"), len(frame) * 3 // 4
        self.is_binary = target.nunique() == 2
        self.y = pd.factorize(target, sort=True)[0] if self.is_binary else target.to_numpy(float)
        if "Date" in frame:
            frame["Date"] = pd.to_datetime(frame["Date"]).dt.as_unit("s").astype("int64") / 86_400
        text = frame.select_dtypes(exclude="number")
        seen = {name: sorted(text[name][: self.n_train].dropna().unique()) for name in text}
        known = {name: text[name].where(text[name].isin(seen[name])) for name in text}
        self.text = frame
        self.categories = frame.assign(
            **{name: pd.Categorical(known[name], seen[name]) for name in text}
        )
        self.codes = frame.assign(
            **{name: self.categories[name].cat.codes.replace(-1, np.nan) for name in text}
        )
        self.small_columns = [name for name in text if len(seen[name]) < _MAX_SET_SPLIT_CATEGORIES]

    def make_forest(self, library: object, **params: object) -> BaseEstimator:
        name = "RandomForestClassifier" if self.is_binary else "RandomForestRegressor"
        return getattr(library, name)(**params)

    def fit(self, model: BaseEstimator, X: pd.DataFrame) -> BaseEstimator:
        return model.fit(X[: self.n_train], self.y[: self.n_train])

    def score_model(self, model: BaseEstimator, X: pd.DataFrame) -> float:
        model, X_test = self.fit(model, X), X[self.n_train :]
        return self.score(
            model.predict_proba(X_test)[:, 1] if self.is_binary else model.predict(X_test)
        )

    def score(self, predictions: np.ndarray) -> float:
        return (roc_auc_score if self.is_binary else r2_score)(self.y[self.n_train :], predictions)


def score_ours(table: Table, seed: int, form: str = "text") -> float:
    forest = table.make_forest(mltrainers, random_state=seed, handle_unknown="ignore")
    score = table.score_model(forest, getattr(table, form))
    assert forest.backend_ == "numba"
    return score


def score_sklearn(table: Table, seed: int) -> float:
    options = {"categorical_features": table.small_columns or None, "n_jobs": -1}
    return table.score_model(table.make_forest(ensemble, random_state=seed, **options), table.codes)


def score_ydf(table: Table, seed: int) -> float:
    import ydf

    task = ydf.Task.CLASSIFICATION if table.is_binary else ydf.Task.REGRESSION
    learner = ydf.RandomForestLearner(
        label="target", task=task, num_trees=100, random_seed=seed, compute_oob_performances=False
    )
    frame = table.text.assign(target=table.y)
    frame = frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), object))
    return table.score(
        learner.train(frame[: table.n_train], verbose=0).predict(frame[table.n_train :])
    )


def score_lightgbm(table: Table, seed: int) -> float:
    """Gradient boosting with its defaults."""
    import lightgbm

    model_class = lightgbm.LGBMClassifier if table.is_binary else lightgbm.LGBMRegressor
    return table.score_model(model_class(random_state=seed, verbose=-1), table.categories)


def measure_encoding_overhead(table: Table) -> float:
    """Compare a fit on text with one on the same number of features, already encoded."""
    forest = table.make_forest(mltrainers, random_state=0, handle_unknown="ignore")
    features = table.fit(forest, table.text)._prepare_prediction(
        table.text[: table.n_train], is_training_data=True
    )[1]
    fits = {
        "text": partial(table.fit, forest, table.text),
        "encoded": partial(table.fit, forest, features),
    }
    seconds = measure_best_times(fits, min_seconds=1.0, min_rounds=2)
    return seconds["text"] / seconds["encoded"] - 1


PEERS: dict[str, Callable[[Table, int], float]] = {
    "scikit-learn": score_sklearn,
    "ydf": score_ydf,
    "lightgbm": score_lightgbm,
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--seeds", type=int, default=3, help="of our forests; peers run once")
    parser.add_argument("--without", nargs="*", default=[], choices=PEERS)
    parser.add_argument("--no-timing", action="store_true")
    arguments = parser.parse_args()
    mltrainers.set_config(backend="auto", strict=True)
    paths = sorted(arguments.data_directory.glob("categorical/*.csv.gz"))
    paths += [arguments.data_directory / f"{name}.csv.gz" for name in _OTHER_DATASETS]
    peers = {name: score for name, score in PEERS.items() if name not in arguments.without}
    print_header("Dataset", "Ours", "Alphabetical codes", *peers, "Encoding time")
    for path in paths:
        table = Table(path, arguments.scale)
        scores = [
            np.mean([score_ours(table, seed, form) for seed in range(arguments.seeds)])
            for form in ("text", "codes")
        ]
        scores += [score(table, 0) for score in peers.values()]
        overhead = "" if arguments.no_timing else f"{measure_encoding_overhead(table):+.0%}"
        print_row(path.name.partition(".")[0], *(f"{score:.3f}" for score in scores), overhead)


if __name__ == "__main__":
    main()
