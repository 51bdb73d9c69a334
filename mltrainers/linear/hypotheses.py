"""The hypothesis tests that least squares and logistic regression share."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mltrainers.array_types import FloatArray
from mltrainers.base import on_snapshot
from mltrainers.encoding.encoder import count_encoded_columns
from mltrainers.inference.collinearity import compute_vif
from mltrainers.inference.restrictions import Restrictions, drop_redundant, make_restrictions
from mltrainers.inference.summary import PandasFrame, make_frame
from mltrainers.inference.wald import ParameterEstimates, WaldTestResult
from mltrainers.linear.base import DerivedAttribute, LinearModel
from mltrainers.solvers.interruption import estimate_flops, run_cancellable
from mltrainers.solvers.moments import Moments
from mltrainers.solvers.row_source import single_threaded_blas
from mltrainers.user_warnings import warn_caller

_UNTESTABLE_MESSAGE = (
    "The Wald statistic is NaN: a restriction is not estimable (see the notes of summary()), or "
    "the restrictions' covariance is singular, as with fewer clusters than restrictions."
)


class HypothesisTests(LinearModel):
    """The methods that need only the parameters, their covariance and the moments of X."""

    def _get_joint_estimates(self) -> list[ParameterEstimates]:
        """Return an entry for each target. It holds the parameters of all classes, by class."""
        raise NotImplementedError

    def _get_feature_moments(self) -> Moments:
        """Return moments whose first columns are the encoded columns."""
        raise NotImplementedError

    def _count_intercepts(self) -> int:
        """Return 1 if the parameters start with an intercept; raise if there are no statistics."""
        raise NotImplementedError

    def _has_target_axis(self) -> bool:
        return False

    def _get_contrast_labels(self) -> Sequence[Hashable]:
        """Return the classes that have their own parameters, if there are several."""
        return ()

    def _get_parameter_names(self, name: str = "") -> NDArray[np.object_]:
        return np.array([*["intercept"] * self._count_intercepts(), *self.encoded_names_], object)

    def _compute_vif(self, name: str) -> FloatArray:
        moments, n_features = self._get_feature_moments(), len(self.encoded_names_)
        if moments.scatter.ndim == 1:
            raise AttributeError("vif_ is unavailable, because the fit formed no Gram matrix of X.")
        with single_threaded_blas:
            n_flops = estimate_flops(0, n_features, 0)
            return run_cancellable(lambda: compute_vif(moments, n_features), n_flops)

    parameter_names_: Any = DerivedAttribute(_get_parameter_names)
    vif_: Any = DerivedAttribute(_compute_vif)

    @on_snapshot
    def cov_params(self) -> FloatArray:
        """Return the covariance matrix of the parameters, in the order of ``parameter_names_``.

        Returns
        -------
        covariance : ndarray of shape (n_parameters, n_parameters)
            NaN for parameters without a standard error. A 2-D y adds a leading target axis. A
            multinomial model has one matrix, with a block for each class but the first.
        """
        with single_threaded_blas:
            matrices = [entry.compute_covariance() for entry in self._get_joint_estimates()]
        return np.stack(matrices) if self._has_target_axis() else matrices[0]

    @on_snapshot
    def wald_test(
        self, hypothesis: str | ArrayLike, values: ArrayLike | None = None
    ) -> WaldTestResult:
        """Test linear restrictions on the parameters jointly, with the covariance of ``cov_type``.

        Parameters
        ----------
        hypothesis : str, list of str, or array-like of shape (n_restrictions, n_parameters)
            Equations in ``parameter_names_``, such as ``"a = b, 2 * cut[Ideal] = 1"``, or the
            matrix R of ``R @ parameters == values``. Backticks quote an ambiguous name. In a
            multinomial model a restriction applies to each class, unless its names have the form
            ``class:name``, or R has a column for each row of :meth:`cov_params`.
        values : array-like of shape (n_restrictions,), default=None
            The right-hand side for a matrix; ``None`` means 0.

        Returns
        -------
        result : WaldTestResult
            With ``statistic``, ``p_value``, ``df_num``, ``df_denom`` and ``distribution``. It is an
            F test where :meth:`summary` has t tests, and otherwise a chi-squared test.
        """
        estimates = self._get_joint_estimates()
        with single_threaded_blas:
            restrictions = drop_redundant(self._read_hypothesis(hypothesis, values))
            results = [entry.test_restrictions(restrictions) for entry in estimates]
        if any(np.isnan(result.statistic) for result in results):
            warn_caller(_UNTESTABLE_MESSAGE)
        if not self._has_target_axis():
            return results[0]
        *numbers, distributions = zip(*results, strict=True)
        statistic, p_value, df_num, df_denom = map(np.array, numbers)
        return WaldTestResult(statistic, p_value, df_num, df_denom, distributions[0])

    @on_snapshot
    def wald_test_terms(self, terms: Mapping[Any, Sequence[int]] | None = None) -> PandasFrame:
        """Test for each input column that all its coefficients are 0. This needs pandas.

        Parameters
        ----------
        terms : mapping, default=None
            Other groups to test, each as indices into ``encoded_names_``; for example formulaic's
            ``X.model_spec.term_indices``.

        Returns
        -------
        tests : pandas.DataFrame
            Indexed by term, with the fields of :meth:`wald_test`'s result as columns. Of collinear
            coefficients, only the estimable combinations are tested and counted in ``df_num``.
        """
        estimates, n_parameters = self._get_joint_estimates(), len(self.parameter_names_)
        rows = self._get_term_rows() if terms is None else self._read_terms(terms)
        offsets = range(0, len(estimates[0].values), n_parameters)
        indices = [[offset + row for offset in offsets for row in term] for term in rows.values()]
        with single_threaded_blas:
            results = [result for entry in estimates for result in entry.test_terms(indices)]
        columns = {name: [getattr(r, name) for r in results] for name in WaldTestResult._fields}
        output_name = "target" if self._has_target_axis() else None
        return make_frame(columns, {"term": list(rows)}, output_name, range(len(estimates)))

    def _get_term_rows(self) -> dict[str, range]:
        """Return the indices into ``parameter_names_`` of each input column that has any."""
        widths = [(str(name), 1) for name in self.encoded_names_]
        if self._encoding is not None:
            widths = [
                (column["name"], count_encoded_columns([column])) for column in self._encoding
            ]
        rows, start = {}, self._count_intercepts()
        for name, width in widths:
            rows[name], start = range(start, start + width), start + width
        return {name: indices for name, indices in rows.items() if indices}

    def _read_terms(self, terms: Mapping[Any, Sequence[int]]) -> dict[str, list[int]]:
        n_features, start = len(self.encoded_names_), self._count_intercepts()
        for name, indices in terms.items():
            if not all(isinstance(i, Integral) and 0 <= i < n_features for i in indices):
                raise ValueError(
                    f"terms[{name!r}] must hold indices from 0 to {n_features - 1}; got {indices}."
                )
        return {str(name): sorted({start + i for i in indices}) for name, indices in terms.items()}

    def _read_hypothesis(
        self, hypothesis: str | ArrayLike, values: ArrayLike | None
    ) -> Restrictions:
        names, labels = list(map(str, self.parameter_names_)), self._get_contrast_labels()
        return make_restrictions(hypothesis, values, names, list(map(str, labels)))
