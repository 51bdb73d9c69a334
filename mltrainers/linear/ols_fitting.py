"""Fitting a least-squares estimator: validation, the choice of solver, and storing the result."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.linalg import LinAlgWarning
from sklearn.exceptions import ConvergenceWarning

from mltrainers.array_types import FloatArray, Matrix, MatrixLike
from mltrainers.dispatch import DispatchResult
from mltrainers.inference.absorbed import Estimate, make_absorbed_estimate
from mltrainers.inference.covariance import CovarianceSpec
from mltrainers.inference.estimability import make_null_probe
from mltrainers.inference.groups import read_groups, split_groups
from mltrainers.inference.indicators import make_indicator_estimate
from mltrainers.inference.statistics import TargetStatistics, compute_statistics
from mltrainers.linear.base import check_lengths
from mltrainers.linear.design import Design, read_absorbed_design, read_indicator_design
from mltrainers.linear.results import RegressionResults, stack_targets
from mltrainers.linear.shap import LinearShapMixin
from mltrainers.parallel import resolve_n_threads
from mltrainers.solvers.least_squares.direct import solve_rank_revealing
from mltrainers.solvers.least_squares.fixed_effects import solve_fixed_effects
from mltrainers.solvers.least_squares.result import (
    MIN_SIGNIFICANT_DIGITS,
    LeastSquaresParams,
    LeastSquaresResult,
    PreviousFit,
    Solver,
)
from mltrainers.solvers.least_squares.select_solver import (
    MAX_GRAM_ORDER,
    check_gram_order,
    is_iterative,
    select_solver,
)
from mltrainers.solvers.least_squares.solve import LeastSquaresProblem
from mltrainers.solvers.moments import compute_moments, merge_moments
from mltrainers.solvers.row_source import InMemoryRows, RowSource
from mltrainers.user_warnings import warn_caller
from mltrainers.validation import (
    FLOAT_DTYPES,
    check_total_weight,
    check_y_given,
    validate_features,
    validate_sample_weight,
    validate_targets,
)

# As formulaic, patsy, statsmodels and R name a column of ones. Any other constant column may vary
# in new data, so it gets the coefficient 0.
_INTERCEPT_NAMES = frozenset({"Intercept", "intercept", "(Intercept)", "const"})
_ITERATIVE_REASON = "sparse X of this size is solved by SciPy's LSMR"


class FitSpec(NamedTuple):
    """The resolved parameters of a fit, and the form of its input."""

    params: LeastSquaresParams
    is_y_1d: bool
    x_dtype: np.dtype


class LeastSquaresFitting(RegressionResults, LinearShapMixin):
    """The private steps of ``OLSRegressor.fit`` and ``partial_fit``."""

    alpha: ArrayLike
    fit_intercept: bool
    cov_type: str
    # The defaults for estimators without these parameters.
    absorb: Sequence[Hashable] | Hashable | None = None
    max_lags: int | None = None
    _checks_estimability: ClassVar[bool] = True

    def _get_absorb(self) -> list[Any]:
        if isinstance(self.absorb, Iterable) and not isinstance(self.absorb, str):
            return list(self.absorb)
        return [] if self.absorb is None else [self.absorb]

    def _check_params(self) -> None:
        super()._check_params()
        if self._get_absorb() and self.cov_type in ("HC2", "HC3"):
            raise ValueError(
                f"cov_type={self.cov_type!r} needs the leverage of the effects, so it does not "
                "support absorb. Use 'HC1', or give the column a category dtype and omit absorb."
            )

    def _fit_in_memory(
        self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None, groups: MatrixLike
    ) -> None:
        check_y_given(type(self).__name__, y)
        parts = [] if groups is None else split_groups(groups)
        X, (y, sample_weight, *parts), dropped = self._drop_incomplete_rows(
            X, y, sample_weight, *parts
        )
        if absorb := self._get_absorb():
            y, weights = _validate_y_and_weights(y, sample_weight)
            kept_rows = _find_kept_rows(weights)
            design = read_absorbed_design(self, X, dropped, absorb, kept_rows)
            self._absorbed_columns = design.absorbed
        else:
            if self._is_penalized():
                design = Design(validate_features(self, X, reset=True, dropped=dropped))
            else:
                design = read_indicator_design(self, X, dropped, self.cov_type)
            y, weights = _validate_y_and_weights(y, sample_weight, design.X)
            # A row of weight 0 must not count as a time step.
            kept_rows = _find_kept_rows(weights) if self.cov_type == "HAC" else None
            if kept_rows is not None:
                groupings = [grouping.select_rows(kept_rows) for grouping in design.groupings]
                design = design._replace(X=design.X[kept_rows], groupings=groupings)
        clusters = [own.grouping for own in read_groups(parts, len(y), kept_rows)] if parts else []
        if kept_rows is not None and weights is not None:
            y, weights = y[kept_rows], weights[kept_rows]
        check_lengths(design.X, y)
        rows, spec = self._make_rows(design, y, weights)
        covariance = CovarianceSpec(self.cov_type, groupings=clusters, max_lags=self.max_lags)
        solve = self._solve_with_effects if design.groupings else self._solve
        self._store_estimate(solve(design, rows, spec.params, covariance), spec)

    def _solve(
        self, design: Design, rows: InMemoryRows, params: LeastSquaresParams, spec: CovarianceSpec
    ) -> DispatchResult[Estimate]:
        X, n_targets = rows.all_rows.X, len(params.alphas)
        plan = select_solver(X, n_targets, can_defer_statistics=self.cov_type == "nonrobust")
        task = self._make_task(
            lambda backend: LeastSquaresProblem(rows, params, backend).run_plan(plan), params, spec
        )
        reason = _ITERATIVE_REASON if is_iterative(X) else None
        return self._run_solver(task, rows, lambda backend: reason, n_outputs=n_targets)

    def _solve_with_effects(
        self, design: Design, rows: InMemoryRows, params: LeastSquaresParams, spec: CovarianceSpec
    ) -> DispatchResult[Estimate]:
        layout, n_columns = design.layout, rows.n_features + len(params.alphas)
        if design.absorbed and not 0 < rows.n_features < n_columns <= MAX_GRAM_ORDER:
            raise ValueError(
                f"With absorb, X and y must have at most {MAX_GRAM_ORDER:,} other encoded columns, "
                f"and X at least 1; got {rows.n_features:,} in X."
            )

        def solve(backend: str) -> Estimate:
            fit = solve_fixed_effects(
                rows, design.groupings, params.alphas, backend, drop_singletons=layout is None
            )
            own_spec = spec._replace(backend=backend)
            if layout is None:
                return make_absorbed_estimate(fit, own_spec, params.fit_intercept)
            return make_indicator_estimate(
                fit, rows, layout._replace(has_intercept=params.fit_intercept), own_spec
            )

        return self._run_solver(solve, rows, n_outputs=len(params.alphas))

    def _fit_on_dask(
        self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None, groups: MatrixLike
    ) -> None:
        from mltrainers.distributed.linear import make_regression_rows

        if setting := self._describe_in_memory_setting(("HAC",)):
            raise ValueError(
                f"{setting} does not support Dask input. If X fits in memory, pass X.compute()."
            )
        dataset, schema = self._read_dask_dataset(X, y, sample_weight, _validate_y, summarize=False)
        y_shape = y.shape if hasattr(y, "shape") else np.shape(y)  # NumPy would compute a lazy y.
        rows, is_y_1d = make_regression_rows(dataset, schema, self.backend), len(y_shape) == 1
        n_targets = 1 if is_y_1d else y_shape[1]
        params = self._resolve_params(n_targets)
        # The other solvers need all rows in one process.
        check_gram_order(rows.n_features + n_targets - 1)
        if groups is not None:
            rows.set_groups(dataset, groups)
        solve = partial(_solve_from_moments, rows, params, None)
        task = self._make_task(solve, params, CovarianceSpec(self.cov_type))
        spec = FitSpec(params, is_y_1d, X.dtype if hasattr(type(X), "dtype") else np.dtype(float))
        self._store_estimate(self._run_solver(task, rows, n_outputs=n_targets), spec)

    def _fit_incrementally(
        self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None
    ) -> None:
        if setting := self._describe_in_memory_setting(("HAC", "cluster")):
            raise ValueError(
                f"partial_fit does not support {setting}, which needs all rows. Call fit."
            )
        is_first = "coef_" not in vars(self)
        rows, spec = self._validate_rows(X, y, sample_weight, reset=is_first, is_stream=True)
        n_targets, previous = len(spec.params.alphas), None
        check_gram_order(rows.n_features + n_targets - 1)
        if not is_first:
            previous = self._resume_fit(rows.n_features, n_targets)
            spec = spec._replace(is_y_1d=np.ndim(self.coef_) == 1)
        self._clear_caches()
        for name in ("n_clusters_", "max_lags_"):
            self.__dict__.pop(name, None)
        solve = partial(_solve_from_moments, rows, spec.params, previous)
        task = self._make_task(solve, spec.params, CovarianceSpec(self.cov_type))
        outcome = self._run_solver(task, rows, n_outputs=n_targets, gram_order=rows.n_features)
        self._store_estimate(outcome, spec)
        self._warn_if_imprecise(outcome.value.result, outcome.value.statistics)

    def _describe_in_memory_setting(self, cov_types: Sequence[str]) -> str | None:
        """Name ``absorb`` if the fit has it, or else ``cov_type`` if it is in ``cov_types``."""
        if self._get_absorb() or self._absorbed_columns:
            return "absorb"
        return f"cov_type={self.cov_type!r}" if self.cov_type in cov_types else None

    def _validate_rows(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        *,
        reset: bool = True,
        is_stream: bool = False,
    ) -> tuple[InMemoryRows, FitSpec]:
        """Validate all but the finiteness of X and y, which the moments reveal."""
        check_y_given(type(self).__name__, y)
        X, y, sample_weight = self._validate_training_features(
            X, y, sample_weight, reset=reset, is_stream=is_stream
        )
        y, weights = _validate_y_and_weights(y, sample_weight, X, allow_all_zero=not reset)
        return self._make_rows(Design(X), y, weights)

    def _make_rows(
        self, design: Design, y: NDArray[np.floating], weights: FloatArray | None
    ) -> tuple[InMemoryRows, FitSpec]:
        targets = y.reshape(len(y), -1)
        params = self._resolve_params(targets.shape[1])
        if self._has_intercept_column(design):
            params = params._replace(fit_intercept=False)
        rows = InMemoryRows(design.X, targets, weights, resolve_n_threads(self.n_jobs))
        return rows, FitSpec(params, y.ndim == 1, design.X.dtype)

    def _is_penalized(self) -> bool:
        return bool(np.any(self.alpha))

    def _has_intercept_column(self, design: Design) -> bool:
        """Return whether X is a design matrix with its own unpenalized intercept."""
        if (
            _INTERCEPT_NAMES.isdisjoint(vars(self).get("feature_names_in_", ()))
            or self._is_penalized()
            or design.absorbed
        ):
            return False
        X, names = design.X, self.encoded_names_
        names = names if design.layout is None else names[design.layout.other_columns]
        columns = [index for index, name in enumerate(names) if name in _INTERCEPT_NAMES]
        return any((X[:, [index]] == 1).sum() == X.shape[0] for index in columns)

    def _resolve_params(self, n_targets: int) -> LeastSquaresParams:
        alphas = np.asarray(self.alpha, np.float64).ravel()
        if len(alphas) not in (1, n_targets):
            raise ValueError(
                "Number of targets and number of penalties do not correspond: "
                f"{len(alphas)} != {n_targets}. Give alpha one value, or one for each target."
            )
        if not all(0 <= alpha < np.inf for alpha in alphas.tolist()):
            raise ValueError(f"alpha must be finite and non-negative; got {self.alpha!r}.")
        return LeastSquaresParams(alphas.repeat(n_targets // len(alphas)), bool(self.fit_intercept))

    def _resume_fit(self, n_features: int, n_targets: int) -> PreviousFit:
        previous = self._get_previous_fit() if "_moments" in vars(self) else None
        if previous is None or previous.moments.scatter.ndim == 1:
            raise ValueError(
                "partial_fit cannot continue this model, which has no Gram matrix: X or y was too "
                "wide, or coef_ is not a least-squares fit. Use partial_fit from the first batch."
            )
        if (shape := previous.state.coef.shape) != (n_features, n_targets):
            raise ValueError(
                f"X and y must have {shape[0]} feature(s) and {shape[1]} target(s), as in earlier "
                f"calls; got {n_features} and {n_targets}."
            )
        self._check_coef_shape()
        return previous

    def _make_task(
        self,
        solve: Callable[[str], LeastSquaresResult],
        params: LeastSquaresParams,
        spec: CovarianceSpec,
    ) -> Callable[[str], Estimate]:
        def estimate(backend: str) -> Estimate:
            result = solve(backend)
            probe = make_null_probe(result, params) if self._checks_estimability else None
            return Estimate(
                result, compute_statistics(result, spec._replace(backend=backend)), probe
            )

        return estimate

    def _store_estimate(self, outcome: DispatchResult[Estimate], spec: FitSpec) -> None:
        (result, statistics, probe, effects, vif), alphas = outcome.value, spec.params.alphas
        self._has_intercept = spec.params.fit_intercept and effects is None
        self._cov_type, self._moments = self.cov_type, result.moments
        self._incremental_state = result.make_incremental_state(alphas)
        self.n_samples_seen_, self.rank_ = result.moments.n_rows, result.fits[alphas.argmin()].rank
        self._store_coefficients(result, spec)
        if effects is not None:
            self._effects, self.n_singletons_, self.n_components_, means = effects
            self._feature_means = self._insert_effects(means[0], means[1:]).ravel()
        if vif is not None:
            self.vif_ = vif
        self._set_null_probe(probe if self._checks_estimability else None)
        if statistics is not None:
            self._store_statistics(statistics)
        self._record_backend(outcome)
        self._warn_if_incomplete(result)

    def _warn_if_incomplete(self, result: LeastSquaresResult) -> None:
        has_effects = result.solver is Solver.FIXED_EFFECTS
        if n_iters := [fit.n_iter for fit in result.fits if not fit.has_converged]:
            message = (
                f"The fixed effects did not converge in {max(n_iters)} iterations: the categories "
                "are poorly connected, or sample_weight spans many orders of magnitude."
                if has_effects
                else f"LSMR did not converge in {max(n_iters)} iterations. Increase alpha."
            )
            warn_caller(message, ConvergenceWarning)
        if self.cov_type != "nonrobust" and not (has_effects or result.factorizations):
            warn_caller(f"cov_type={self.cov_type!r} has no effect. {self._notes[0][0]}")

    def _store_coefficients(self, result: LeastSquaresResult, spec: FitSpec) -> None:
        self.coef_ = stack_targets(result.fits, "coef", spec.is_y_1d)
        self.intercept_ = stack_targets(result.fits, "intercept", spec.is_y_1d)

    def _warn_if_imprecise(
        self, result: LeastSquaresResult, statistics: list[TargetStatistics] | None
    ) -> None:
        if (n_digits := min(fit.n_digits for fit in result.fits)) < MIN_SIGNIFICANT_DIGITS:
            warn_caller(
                f"X is ill-conditioned: coef_ has about {n_digits} significant digits. Call fit, "
                f"which also accepts a memory map, or increase alpha={self.alpha!r}.",
                LinAlgWarning,
            )
        elif any(np.isnan(s.residual_variance) and s.df_resid >= 1 for s in statistics or ()):
            warn_caller(
                "The residuals are so small that their variance needs the earlier rows, so the "
                "statistics are NaN. Call fit instead of partial_fit.",
                LinAlgWarning,
            )


def _solve_from_moments(
    rows: RowSource, params: LeastSquaresParams, previous: PreviousFit | None, backend: str
) -> LeastSquaresResult:
    moments = compute_moments(rows, backend)
    if previous is not None:
        moments = merge_moments(previous.moments, moments)
    check_total_weight(moments.weight)
    return solve_rank_revealing(moments, rows, params, previous)


def _validate_y(y: ArrayLike) -> NDArray[np.floating]:
    if type(y) is np.ndarray and y.dtype in FLOAT_DTYPES and y.ndim in (1, 2) and y.size:
        return y
    return validate_targets(y, dtype=FLOAT_DTYPES, ensure_all_finite=False)


def _validate_y_and_weights(
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    X: Matrix | None = None,
    *,
    allow_all_zero: bool = False,
) -> tuple[NDArray[np.floating], FloatArray | None]:
    targets = _validate_y(y)
    if X is not None:
        check_lengths(X, targets)
    return targets, validate_sample_weight(
        sample_weight, len(targets), allow_all_zero=allow_all_zero
    )


def _find_kept_rows(weights: FloatArray | None) -> NDArray[np.bool_] | None:
    return None if weights is None or weights.all() else weights > 0
