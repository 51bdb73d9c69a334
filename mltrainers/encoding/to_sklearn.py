"""Rebuild a model's encoding from scikit-learn's transformers, and NumPy and pandas functions.

Nothing in the result refers to mltrainers, so it loads where mltrainers is not installed.
"""

from collections.abc import Callable
from functools import partial
from itertools import groupby

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder
from sklearn.utils import check_array
from sklearn.utils.extmath import safe_sparse_dot

from mltrainers.array_types import FloatArray
from mltrainers.encoding.encoder import (
    INDICATORS,
    ColumnEncoder,
    ColumnEncoding,
    Encoding,
    count_encoded_columns,
)
from mltrainers.encoding.parsing import (
    BOOLEANS,
    DAY_FIRST,
    MISSING_MARKERS,
    MONTH_FIRST,
    YEAR_LAST_PATTERN,
)
from mltrainers.encoding.readers import DURATION, MISSING_INDEX, NUMBER, TIMES, ZONED

# Substitutions for YEAR_LAST_PATTERN. Without an order, pandas must not guess one.
_TO_YEAR_FIRST = {DAY_FIRST: r"\4-\3-\1", MONTH_FIRST: r"\4-\1-\3", None: r"ambiguous \g<0>"}
# No category has this text, since categories are stripped.
_UNKNOWN, _MISSING = " unknown", " missing"


def prepend_encoder[E: BaseEstimator](
    estimator: E, encoding: Encoding | None, handle_unknown: str = "warn"
) -> E | Pipeline:
    """Return a Pipeline that encodes the columns for a fitted estimator, if they need it."""
    if encoding is None:
        return estimator
    import pandas as pd

    names: list[str] | list[int] = [column["name"] for column in encoding]
    steps = []
    if vars(estimator).pop("feature_names_in_", None) is None:
        if names == [f"x{index}" for index in range(len(names))]:  # The fit was on an array.
            names = list(range(len(names)))
        else:  # ColumnTransformer matches only string labels.
            steps.append(("to_frame", FunctionTransformer(pd.DataFrame)))
            rename = FunctionTransformer(pd.DataFrame.rename, kw_args={"columns": str})
            steps.append(("rename", rename))
    transformer = _make_column_transformer(encoding, list(names), handle_unknown != "error")
    # The transformers are fully specified, so any valid row fits them.
    transformer.fit(pd.DataFrame([list(map(_make_valid_value, encoding))], columns=names))
    _restore_feature_names(transformer)
    estimator.n_features_in_ = count_encoded_columns(encoding)
    return Pipeline([*steps, ("encode", transformer), ("model", estimator)])


def _make_column_transformer(
    encoding: Encoding, names: list[str | int], accepts_unknown: bool
) -> ColumnTransformer:
    transformers: list[tuple[str, Pipeline | str, list[str | int]]] = []
    pairs = zip(encoding.encoders, names, strict=True)
    # Adjacent numeric columns share a transformer.
    for _, group in groupby(pairs, lambda pair: pair[0].is_identity or id(pair[0])):
        (encoder, *_), columns = zip(*group, strict=True)
        if not count_encoded_columns([encoder.encoding]):
            transformer = "drop"
        elif encoder.is_categorical:
            transformer = make_pipeline(*_make_category_steps(encoder, accepts_unknown))
        else:
            transformer = make_pipeline(*_make_numeric_steps(encoder.encoding))
        name = f"{encoder.kind.split()[0]}_{len(transformers)}"
        transformers.append((name, transformer, list(columns)))
    return ColumnTransformer(
        transformers, sparse_threshold=float(encoding.is_sparse), verbose_feature_names_out=False
    )


def _restore_feature_names(transformer: ColumnTransformer) -> None:
    """A frame that is built from an array has default names, which later steps have recorded."""
    for _, pipeline, columns in transformer.transformers_:
        names = [name if isinstance(name, str) else f"x{name}" for name in columns]
        for _, step in getattr(pipeline, "steps", ()):
            if not isinstance(step, FunctionTransformer):
                break
            step.feature_names_in_ = np.array(names, object)


def _make_valid_value(column: ColumnEncoding) -> object:
    if column["kind"] in TIMES:
        return np.timedelta64(0, "us") if column["kind"] == DURATION else np.datetime64(0, "us")
    return column["categories"][0] if column.get("categories") else np.nan


def _make_step(function: Callable[..., object], /, **arguments: object) -> FunctionTransformer:
    return FunctionTransformer(function, kw_args=arguments, feature_names_out="one-to-one")


def _make_frame_steps(replacements: dict[str, str]) -> list[TransformerMixin]:
    """Convert the columns of any library to pandas, with NaN for missing-value markers."""
    import pandas as pd

    to_replace = dict.fromkeys(sorted(MISSING_MARKERS), np.nan) | replacements
    replace = _make_step(pd.DataFrame.replace, to_replace=to_replace)
    fill = _make_step(pd.DataFrame.fillna, value=np.nan)
    return [_make_step(np.asarray), _make_step(pd.DataFrame), replace, fill]


def _make_numeric_steps(column: ColumnEncoding) -> list[TransformerMixin]:
    import pandas as pd

    booleans = BOOLEANS if column["kind"] == NUMBER else {}
    replacements = {text: str(int(flag)) for text, flag in booleans.items()}
    steps = _make_frame_steps(replacements)
    if column["kind"] in TIMES:
        origin, unit = (pd.Timedelta(column[key], "us") for key in ("origin", "unit"))
        if column["kind"] == DURATION:
            # pd.to_timedelta needs seconds, and takes no datetime.time.
            steps += [
                _make_step(pd.DataFrame.astype, dtype="str"),
                _make_step(pd.DataFrame.replace, regex={r"^\s*(\d\d:\d\d)\s*$": r"\1:00"}),
                _make_step(pd.DataFrame.apply, func=pd.to_timedelta),
            ]
        else:
            steps += _make_datetime_steps(column.get("date_order"), utc=True)
            origin = pd.Timestamp(np.datetime64(column["origin"], "us"), tz="UTC")
        steps.append(_make_step(pd.DataFrame.sub, other=origin))
        steps.append(_make_step(pd.DataFrame.div, other=unit))
    steps.append(_make_step(check_array, dtype=np.float64, ensure_all_finite=False))
    if "bin_edges" in column:
        steps.append(_make_rank_step(column["bin_edges"]))
    return steps


def _make_datetime_steps(date_order: str | None, **arguments: object) -> list[TransformerMixin]:
    import pandas as pd

    substitution = {rf"(?<![\d.:]){YEAR_LAST_PATTERN}": _TO_YEAR_FIRST[date_order]}
    return [
        # As text, a number is rejected and not read as nanoseconds.
        _make_step(pd.DataFrame.astype, dtype="str"),
        _make_step(pd.DataFrame.replace, regex=substitution),
        _make_step(pd.DataFrame.apply, func=pd.to_datetime, format="mixed", **arguments),
    ]


def _make_rank_step(edges: FloatArray) -> FunctionTransformer:
    """Unlike ``np.searchsorted``, ``np.interp`` passes NaN through."""
    knots = np.column_stack([edges, np.nextafter(edges, np.inf)]).ravel()
    return _make_step(np.interp, xp=knots, fp=np.arange(1, len(knots) + 1) // 2)


def _make_category_steps(encoder: ColumnEncoder, accepts_unknown: bool) -> list[TransformerMixin]:
    """Convert the values to text, and look that up among the spellings of the categories."""
    column, lookup = encoder.encoding, encoder.lookup
    spellings, steps = lookup.list_spellings(), []
    if lookup.time_kind:
        errors = "coerce" if accepts_unknown else "raise"
        steps += _make_frame_steps({})
        steps += _make_datetime_steps(None, utc=lookup.time_kind == ZONED, errors=errors)
    steps += [_make_step(np.asarray, dtype=object), _make_step(np.asarray, dtype=str)]
    if all(text == text.strip() for text in spellings):  # Format 1 kept the padding.
        steps.append(_make_step(np.char.strip))
    accepts_unknown &= column["kind"] != INDICATORS or encoder.frequencies is not None
    options = {"handle_unknown": "use_encoded_value", "unknown_value": len(spellings)}
    steps.append(
        OrdinalEncoder(
            categories=[list(spellings)], dtype=np.intp, **(options if accepts_unknown else {})
        )
    )
    indices = [*spellings.values(), len(column["categories"])]
    if column["kind"] != INDICATORS:
        codes = np.array([*column["codes"], np.nan, np.nan])
        return [*steps, _make_step(partial(np.take, codes[indices]))]
    names = np.array([*map(str, column["categories"]), _UNKNOWN, _MISSING], object)
    steps.append(_make_step(partial(np.take, names[indices])))
    return steps + _make_indicator_steps(encoder, names[:MISSING_INDEX].tolist())


def _make_indicator_steps(encoder: ColumnEncoder, names: list[str]) -> list[TransformerMixin]:
    """The indicator of unknown values, which is last, is replaced by the means of the others."""
    drop = "first" if encoder.encoding["n_dropped"] else None
    width = count_encoded_columns([encoder.encoding])
    means = np.zeros(width) if encoder.frequencies is None else encoder.frequencies
    weights = sparse.vstack([sparse.eye_array(width, width + 1), [np.append(means, 0)]], "csr")
    select = ColumnTransformer(
        [("known", "passthrough", slice(width))],
        sparse_threshold=1,
        verbose_feature_names_out=False,
    )
    one_hot = OneHotEncoder(categories=[names], drop=drop)
    return [one_hot, _make_step(safe_sparse_dot, b=weights), select]
