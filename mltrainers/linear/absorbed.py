"""Prediction with absorbed effects, and the warning for predictions that are not estimable.

In the encoding, an absorbed column has an indicator for each category, whose coefficient is the
effect. Scoring and the exports therefore see an ordinary linear model. Only ``coef_``,
``encoded_names_``, ``encode`` and the statistics leave those indicators out.
"""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from mltrainers.array_types import FloatArray, Matrix, MatrixLike, SparseMatrix
from mltrainers.base import BaseTrainer, on_snapshot
from mltrainers.encoding.encoder import INDICATORS, Encoding, apply_encoders
from mltrainers.encoding.readers import read_columns
from mltrainers.inference.estimability import NullProbe
from mltrainers.linear.base import DerivedAttribute, LinearModel
from mltrainers.linear.design import drop_columns
from mltrainers.linear.records import require_array
from mltrainers.persistence import NULL_PROBE_KEYS, State, load_fields, require, save_fields
from mltrainers.solvers.group_sums import to_dense
from mltrainers.user_warnings import warn_caller
from mltrainers.validation import check_sparse_structure

_MAX_LISTED_ROWS = 5


class AbsorbingModel(LinearModel):
    """A linear model whose prediction may add the effects of absorbed columns."""

    #: The indices of the absorbed columns in the input.
    _absorbed_columns: Sequence[int] = ()
    #: For each of them, shape (n_categories, n_targets).
    _effects: Sequence[FloatArray] = ()
    #: Over all columns of the encoding; ``None`` if every prediction is estimable.
    _null_probe: NullProbe | None = None

    def _get_absorbed_encoding(self) -> Encoding:
        return Encoding((self._encoding or [])[index] for index in self._absorbed_columns)

    def _get_fixed_effects(self, name: str) -> dict[str, dict[Any, Any]]:
        if not self._effects:
            raise AttributeError(f"{name} requires a fit with absorb.")
        is_1d = np.ndim(self.coef_) == 1
        return {
            column["name"]: dict(
                zip(column["categories"], own[:, 0].tolist() if is_1d else own.copy(), strict=True)
            )
            for column, own in zip(self._get_absorbed_encoding(), self._effects, strict=True)
        }

    fixed_effects_: Any = DerivedAttribute(_get_fixed_effects)

    def _without_effects(self) -> Self:
        """Return the model of the regressors alone: absorbed columns encode to no column."""
        if not self._absorbed_columns:
            return self
        encoding = Encoding(self._encoding or [])
        for index in self._absorbed_columns:
            encoding[index] = encoding[index].copy()
            encoding[index]["n_dropped"] = len(encoding[index]["categories"])
        return self._replace(_encoding=encoding, _absorbed_columns=(), _effects=())

    def _with_indicators(self) -> Self:
        """Return the equivalent model whose ``coef_`` includes the effects."""
        if not self._effects:
            return self
        coef = self._insert_effects(LinearModel._validate_coefficients(self)[0], self._effects)
        coef = coef[:, 0] if np.ndim(self.coef_) == 1 else coef.T
        return self._replace(coef_=coef, _absorbed_columns=(), _effects=())

    def _insert_effects(self, coef: FloatArray, effects: Sequence[FloatArray]) -> FloatArray:
        offsets, blocks, n_inserted, start = (self._encoding or Encoding()).offsets, [], 0, 0
        for index, values in sorted(zip(self._absorbed_columns, effects, strict=True)):
            stop = offsets[index] - n_inserted
            blocks += [coef[start:stop], values]
            start, n_inserted = stop, n_inserted + len(values)
        if len(coef) + n_inserted != offsets[-1] or coef.shape[1:] != effects[0].shape[1:]:
            raise ValueError(f"coef_ of shape {np.shape(self.coef_)} does not match the effects.")
        return np.concatenate([*blocks, coef[start:]])

    def _set_null_probe(self, probe: NullProbe | None) -> None:
        if probe is not None and probe.effects:
            center = self._insert_effects(probe.center, list(map(np.zeros_like, probe.effects)))
            coef = self._insert_effects(probe.coef, probe.effects)
            probe = NullProbe(coef, probe.intercept, center)
        self._null_probe = probe

    @property
    @on_snapshot
    def encoded_names_(self) -> NDArray[np.object_]:
        """The names of the entries of ``coef_``, such as ``cut[Ideal]``."""
        return super(AbsorbingModel, self._without_effects()).encoded_names_

    @on_snapshot
    def encode(self, X: MatrixLike) -> Matrix:
        if self._is_absorbed_sparse(X):
            return drop_columns(X.tocsr(), self._absorbed_columns)
        return BaseTrainer.encode(self._without_effects(), X)

    encode.__doc__ = BaseTrainer.encode.__doc__

    def _validate_coefficients(self) -> tuple[FloatArray, FloatArray]:
        return LinearModel._validate_coefficients(self._with_indicators())

    def _export_to_sklearn[E: BaseEstimator](self, estimator: E, *more_names: str) -> E | Pipeline:
        return LinearModel._export_to_sklearn(self._with_indicators(), estimator, *more_names)

    def _validate_scoring_input(self, X: MatrixLike) -> Matrix:
        if self._absorbed_columns and self._is_absorbed_sparse(X):
            return self._encode_sparse(X)
        return super()._validate_scoring_input(X)

    def _predict_scores(self, X: MatrixLike, *, link: bool = False) -> FloatArray:
        if not (self._effects or self._null_probe):
            return super()._predict_scores(X, link=link)
        X, model = self._validate_scoring_input(X), self._with_indicators()
        scores = model._compute_scores(X, link=link)
        if (probe := self._null_probe) is not None and len(probe.coef) == np.shape(model.coef_)[-1]:
            probe_scores = model._replace(
                coef_=probe.coef, intercept_=probe.intercept
            )._compute_scores(X)
            _warn_if_inestimable(probe.find_inestimable_rows(X, probe_scores[:, 0]), X.shape[0])
        return scores

    def _is_absorbed_sparse(self, X: MatrixLike) -> bool:
        """Return whether X is a sparse matrix whose only categorical columns are absorbed."""
        if not (self._absorbed_columns and sparse.issparse(X)):
            return False
        check_sparse_structure(X)
        n_numeric = sum(encoder.is_identity for encoder in (self._encoding or Encoding()).encoders)
        return X.shape[1:] == (self.n_features_in_,) == (n_numeric + len(self._absorbed_columns),)

    def _encode_sparse(self, X: SparseMatrix) -> sparse.csr_array:
        """Encode as ``Encoding.for_scoring`` does, with a flag for each unknown category."""
        encoding, absorbed = self._encoding or Encoding(), self._get_absorbed_encoding()
        absorbed.encoders = [encoding.encoders[index] for index in self._absorbed_columns]
        columns = read_columns(to_dense(X.tocsr()[:, self._absorbed_columns]))
        categories = apply_encoders(absorbed, columns, self.handle_unknown).values
        entries, offsets, n_rows = X.tocoo(), np.array(encoding.offsets), X.shape[0]
        is_regressor = ~np.isin(entries.col, self._absorbed_columns)
        blocks = [
            (
                entries.data[is_regressor],
                entries.row[is_regressor],
                offsets[entries.col[is_regressor]],
            )
        ]
        for index, own in zip(self._absorbed_columns, categories, strict=True):
            positions = np.where(own >= 0, offsets[index] + own, offsets[-1] + index)
            blocks.append((np.ones(n_rows), np.arange(n_rows), positions))
        values, *indices = map(np.concatenate, zip(*blocks, strict=True))
        return sparse.csr_array((values, indices), (n_rows, offsets[-1] + len(encoding)))

    def _infer_output_meta(self, method: str, args: Sequence[object], kwargs: State) -> Any:
        model = self._without_effects()._replace(_null_probe=None)
        return LinearModel._infer_output_meta(model, method, args, kwargs)

    def _save_records(self) -> State:
        saved = super()._save_records()
        if self._null_probe is not None:
            saved["_null_probe"] = save_fields(self._null_probe, NULL_PROBE_KEYS)
        return saved

    def _load_records(self) -> None:
        if self._null_probe is not None:
            self._null_probe = NullProbe(**load_fields(self._null_probe, NULL_PROBE_KEYS))
        super()._load_records()

    def _check_fitted_attributes(self) -> None:
        columns, encoding = self._absorbed_columns, self._encoding or Encoding()
        is_valid = all(type(index) is int and 0 <= index < len(encoding) for index in columns)
        is_valid = is_valid and len(set(columns)) == len(columns) == len(self._effects)
        require(is_valid, "the absorbed columns do not match the encoding or the effects")
        for column, values in zip(self._get_absorbed_encoding(), self._effects, strict=True):
            has_indicators = column["kind"] == INDICATORS and not column["n_dropped"]
            require(has_indicators, "an absorbed column is not categorical")
            n_targets = len(np.atleast_2d(self.coef_))
            require_array(values, "an effect", len(column["categories"]), n_targets)
        super()._check_fitted_attributes()
        if (probe := self._null_probe) is not None:
            require_array(probe.coef, "the null direction", len(self._validate_coefficients()[0]))
            require_array(probe.center, "the center of the null direction", len(probe.coef))
            is_finite = (
                type(probe.intercept) is float and np.isfinite(probe.coef + probe.intercept).all()
            )
            require(is_finite, "the null direction is not finite")


def _warn_if_inestimable(rows: NDArray[np.intp], n_rows: int) -> None:
    if len(rows):
        warn_caller(
            f"The prediction is not estimable for {len(rows):,} of {n_rows:,} rows, such as those "
            f"at positions {rows[:_MAX_LISTED_ROWS].tolist()}. They break a linear dependency that "
            "held among the columns in training, so the data do not determine their predictions. "
            "See the notes of summary()."
        )
