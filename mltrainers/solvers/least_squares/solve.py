"""Run a plan of least-squares solvers."""

from dataclasses import dataclass
from functools import cached_property

from mltrainers.solvers.least_squares import conjugate_gradient, direct, iterative, wide
from mltrainers.solvers.least_squares.design import DesignOperator
from mltrainers.solvers.least_squares.result import (
    LeastSquaresParams,
    LeastSquaresResult,
    Outcome,
    Rejection,
    Solver,
)
from mltrainers.solvers.least_squares.select_solver import SolverPlan, get_target_batch_size
from mltrainers.solvers.moments import Moments, compute_moments
from mltrainers.solvers.row_source import InMemoryRows


@dataclass
class LeastSquaresProblem:
    """A problem in memory. Its solvers share the passes over the rows."""

    rows: InMemoryRows
    params: LeastSquaresParams
    backend: str

    @cached_property
    def _moments(self) -> Moments:
        return compute_moments(self.rows, self.backend)

    @cached_property
    def _design(self) -> DesignOperator:
        return DesignOperator(self.rows, self.params, self.backend)

    def run_plan(self, plan: SolverPlan) -> LeastSquaresResult:
        """Return the result of the first solver that does not reject the problem."""
        reasons = {}
        for solver in plan:
            if not isinstance(outcome := self.run_solver(solver), Rejection):
                return outcome
            reasons[solver.value] = outcome.reason
        raise ValueError(f"Every solver of the plan rejected the problem: {reasons}.")

    def run_solver(self, solver: Solver) -> Outcome:
        match solver:
            case Solver.RANK_REVEALING:
                return direct.solve_rank_revealing(self._moments, self.rows, self.params)
            case Solver.TARGET_BATCHES:
                return self._solve_target_batches()
            case Solver.CHOLESKY:
                return direct.solve_cholesky(self._moments, self.rows, self.params)
            case Solver.CONJUGATE_GRADIENT:
                return conjugate_gradient.solve_conjugate_gradient(
                    self._design, self.rows.all_rows.X
                )
            case Solver.DUAL:
                return wide.solve_dual(self._design)
            case Solver.SVD:
                return wide.solve_svd(self._design)
            case Solver.LSMR:
                return iterative.solve_lsmr(self._design)
            case Solver.SCALED_LSMR:
                return iterative.solve_scaled_lsmr(self._design)
            case Solver.FIXED_EFFECTS:
                return Rejection("the problem has no groups; call solve_fixed_effects")

    def _solve_target_batches(self) -> LeastSquaresResult:
        X, y, weights = self.rows.all_rows
        batch_size, fits, factorizations = get_target_batch_size(X.shape[1]), [], []
        for start in range(0, y.shape[1], batch_size):
            batch = slice(start, start + batch_size)
            rows = InMemoryRows(X, y[:, batch], weights, self.rows.n_threads)
            params = self.params._replace(alphas=self.params.alphas[batch])
            moments = compute_moments(rows, self.backend)
            result = direct.solve_rank_revealing(moments, rows, params)
            fits += result.fits
            factorizations += [
                factorization._replace(targets=factorization.targets + start)
                for factorization in result.factorizations
            ]
        diagonal = moments._replace(scatter=moments.sum_squares.copy())
        gram = factorizations[-1].equations.gram.copy()
        return LeastSquaresResult(Solver.TARGET_BATCHES, fits, diagonal, factorizations, gram=gram)
