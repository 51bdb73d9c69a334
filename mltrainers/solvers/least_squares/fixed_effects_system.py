"""The normal equations of the indicators of several fixed effects, for many right-hand sides.

The block of the effect with the most groups is diagonal, and is eliminated exactly. Conjugate
gradients solve the Schur complement, which is singular but consistent. They converge in a few
iterations if the groups are well connected. If they are not, as with workers who rarely change
firms, the Schur complement is very sparse, and is formed and if possible factorized.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations, pairwise, starmap
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import splu

from mltrainers.array_types import FloatArray
from mltrainers.parallel import parallel_map, raise_if_cancelled
from mltrainers.solvers.grouping import Grouping
from mltrainers.solvers.primitives import get_group_primitives
from mltrainers.solvers.row_source import slice_rows, split_rows

type Operator = Callable[[FloatArray], FloatArray]

MAX_ITER = 10_000
# The first stage ends once its rate of convergence implies more iterations than this.
_MAX_IMPLICIT_ITER, _MIN_ITER_FOR_RATE = 60, 6
# The products that form the Schur complement, for each entry of the cross-tabulation.
_MAX_PRODUCTS_PER_ENTRY = 100
# A factorization may cost as much as this many iterations.
_MAX_FACTORIZATION_ITER = 2_000
# Relative to a group's weight: it dominates rounding error, and makes the matrix definite.
_RIDGE = 1e-10
# A smaller diagonal entry, relative to the group's weight, is rounding error.
_MIN_DIAGONAL = 1e-13
_MIN_PART_ENTRIES, _MAX_PARTS = 2**16, 8


class EffectsSolution(NamedTuple):
    #: For each effect, a table with a row for each group.
    effects: list[FloatArray]
    n_iter: int
    has_converged: bool


class EffectsSystem:
    """``D.T @ diag(weights) @ D``, where D holds the indicators of all groupings."""

    def __init__(
        self,
        groupings: Sequence[Grouping],
        weights: FloatArray | None,
        backend: str,
        n_threads: int,
    ) -> None:
        self._primitives, self._n_threads = get_group_primitives(backend), n_threads
        self.group_weights = [grouping.sum_weights(weights) for grouping in groupings]
        self._first = int(np.argmax([grouping.n_groups for grouping in groupings]))
        self._others = [index for index in range(len(groupings)) if index != self._first]
        self._first_inverse = _invert_positive(self.group_weights[self._first])[:, None]
        if self._others:
            self._build_blocks(groupings, weights)

    def _build_blocks(self, groupings: Sequence[Grouping], weights: FloatArray | None) -> None:
        def cross_tabulate(pair: tuple[int, int]) -> sparse.csr_array:
            row, column = groupings[pair[0]], groupings[pair[1]]
            shape = row.n_groups, column.n_groups
            return self._primitives.cross_tabulate(row.codes, column.codes, shape, weights)

        others = self._others
        pairs = [*((self._first, other) for other in others), *combinations(others, 2)]
        blocks = parallel_map(cross_tabulate, pairs, self._n_threads)
        self._diagonal = np.concatenate([self.group_weights[other] for other in others])
        self._offsets = np.cumsum([0] + [groupings[other].n_groups for other in others]).tolist()
        ranges = dict(zip(others, starmap(slice, pairwise(self._offsets)), strict=True))
        self._upper_blocks = [
            (ranges[row], ranges[column], block)
            for (row, column), block in zip(pairs, blocks, strict=True)
            if row != self._first
        ]
        coupling = sparse.hstack(blocks[: len(others)], "csr") if len(others) > 1 else blocks[0]
        # Each part returns a table to merge, so it needs several entries for each of its rows.
        max_parts = coupling.nnz // (_MIN_PART_ENTRIES + 4 * coupling.shape[1])
        n_parts = min(_MAX_PARTS, 2 ** (max(max_parts, 1).bit_length() - 1))
        self._coupling = coupling
        self._parts = [(rows, slice_rows(coupling, rows)) for rows in split_rows(coupling, n_parts)]
        self._operators: tuple[Operator, Operator]
        self._operators = self._multiply_implicit, self._make_jacobi_preconditioner()
        self._can_switch = True

    def solve(self, sums: Sequence[FloatArray], tolerance: FloatArray) -> EffectsSolution:
        """Solve for the weighted ``sums`` of each group.

        ``tolerance`` bounds each column's sum of squares that remains to be explained.
        """
        first_means = sums[self._first] * self._first_inverse
        if not self._others:
            return EffectsSolution([first_means], 0, True)
        residual = np.concatenate([sums[other] for other in self._others])
        residual -= self._sum_parts(lambda rows, part: first_means[rows])
        solution, n_iter, has_converged = np.zeros(residual.shape), 0, False
        if self._can_switch:
            n_iter, has_converged = _run_cg(*self._operators, solution, residual, tolerance, True)
            if not has_converged:
                self._operators, self._can_switch = self._make_explicit_operators(), False
        if not has_converged:
            more, has_converged = _run_cg(*self._operators, solution, residual, tolerance, False)
            n_iter += more

        def back_substitute(entry: tuple[slice, sparse.csr_array]) -> None:
            first_means[entry[0]] -= self._compute_first_means(*entry, solution)

        parallel_map(back_substitute, self._parts, self._n_threads)
        effects = np.split(solution, self._offsets[1:-1])
        effects.insert(self._first, first_means)
        return EffectsSolution(effects, n_iter, has_converged)

    def _compute_first_means(
        self, rows: slice, part: sparse.csr_array, effects: FloatArray
    ) -> FloatArray:
        """Return the mean of the other ``effects`` in a range of groups of the first."""
        sums = self._primitives.multiply_sparse(part, effects, False)
        return np.multiply(sums, self._first_inverse[rows], out=sums)

    def _sum_parts(self, get_table: Callable[[slice, sparse.csr_array], FloatArray]) -> FloatArray:
        """Return ``coupling.T @ table``, for a table that is given part by part."""
        first, *others = parallel_map(
            lambda entry: self._primitives.multiply_sparse(entry[1], get_table(*entry), True),
            self._parts,
            self._n_threads,
        )
        for product in others:
            first += product
        return first

    def _multiply_implicit(self, effects: FloatArray) -> FloatArray:
        product = self._diagonal[:, None] * effects
        for rows, columns, block in self._upper_blocks:
            product[rows] += self._primitives.multiply_sparse(block, effects[columns], False)
            product[columns] += self._primitives.multiply_sparse(block, effects[rows], True)
        product -= self._sum_parts(partial(self._compute_first_means, effects=effects))
        return product

    def _make_jacobi_preconditioner(self) -> Operator:
        coupling = self._coupling
        arrays = coupling.data**2, coupling.indices, coupling.indptr
        eliminated = sparse.csc_array(arrays, coupling.shape[::-1]) @ self._first_inverse[:, 0]
        diagonal = self._diagonal - eliminated
        # The first effect explains such a group entirely, so its effect stays 0.
        diagonal[diagonal < _MIN_DIAGONAL * self._diagonal] = 0.0
        inverse = _invert_positive(diagonal)[:, None]
        return lambda residual: residual * inverse

    def _make_explicit_operators(self) -> tuple[Operator, Operator]:
        """Return the product and the preconditioner, each unchanged if it would cost too much."""
        coupling, lengths = self._coupling, np.diff(self._coupling.indptr).astype(np.float64)
        if lengths @ lengths > _MAX_PRODUCTS_PER_ENTRY * coupling.nnz:
            return self._operators
        schur = sparse.diags_array(self._diagonal, format="csr")
        for rows, columns, block in self._upper_blocks:
            entries = block.tocoo()
            indices = entries.row + rows.start, entries.col + columns.start
            upper = sparse.csr_array((entries.data, indices), schur.shape)
            schur = schur + upper + upper.T
        scaled = sparse.diags_array(self._first_inverse[:, 0], format="csr") @ coupling
        schur = schur - coupling.T.tocsr() @ scaled
        ridge = np.where(self._diagonal > 0, _RIDGE * self._diagonal, 1.0)
        solve = _factorize_if_cheap(schur + sparse.diags_array(ridge, format="csr"))
        multiply_sparse = self._primitives.multiply_sparse
        return lambda effects: multiply_sparse(schur, effects, False), solve or self._operators[1]


def _invert_positive(values: FloatArray) -> FloatArray:
    return 1 / np.where(values > 0, values, np.inf)


def _factorize_if_cheap(matrix: sparse.csr_array) -> Operator | None:
    """Return a solver for a definite matrix, if a narrow envelope bounds the factors' fill-in."""
    # Groups that meet most others, such as years, would widen the envelope unless they are last.
    is_dense = np.diff(matrix.indptr) > 10 * np.sqrt(matrix.shape[0])
    order = np.flatnonzero(~is_dense)
    if len(order):
        order = order[csgraph.reverse_cuthill_mckee(matrix[order][:, order], symmetric_mode=True)]
    order = np.concatenate([order, np.flatnonzero(is_dense)])
    permuted, inverse_order = matrix[order][:, order], np.argsort(order)
    first_columns = np.minimum.reduceat(permuted.indices, permuted.indptr[:-1])
    column_counts = np.cumsum(np.bincount(first_columns, minlength=len(order)) - 1.0)
    if column_counts @ column_counts > _MAX_FACTORIZATION_ITER * matrix.nnz:
        return None
    options = {"SymmetricMode": True}
    factors = splu(permuted.tocsc(), "NATURAL", diag_pivot_thresh=0.0, options=options)
    return lambda residual: factors.solve(residual[order]).take(inverse_order, axis=0)


def _run_cg(
    multiply: Operator,
    precondition: Operator,
    solution: FloatArray,
    residual: FloatArray,
    tolerance: FloatArray,
    stops_if_slow: bool,
) -> tuple[int, bool]:
    """Update ``solution`` and ``residual`` by preconditioned conjugate gradients in each column.

    Return the number of iterations, and whether all columns have converged.
    """
    direction = precondition(residual)
    norms = initial_norms = _dot_columns(residual, direction)
    is_active = norms > tolerance
    for n_iter in range(MAX_ITER):
        raise_if_cancelled()
        if not is_active.any():
            return n_iter, True
        if stops_if_slow and n_iter >= _MIN_ITER_FOR_RATE:
            progress = n_iter / _MAX_IMPLICIT_ITER
            if np.any(is_active & (norms > initial_norms ** (1 - progress) * tolerance**progress)):
                return n_iter, False
        product = multiply(direction)
        step = norms * _invert_positive(_dot_columns(direction, product)) * is_active
        solution += step * direction
        residual -= np.multiply(product, step, out=product)
        preconditioned = precondition(residual)
        new_norms = np.abs(_dot_columns(residual, preconditioned))
        # On a singular system, a column that iterates beyond convergence diverges.
        is_active &= new_norms > tolerance
        direction *= new_norms * _invert_positive(norms) * is_active
        direction += preconditioned
        norms = new_norms
    return MAX_ITER, not is_active.any()


def _dot_columns(first: FloatArray, second: FloatArray) -> FloatArray:
    return np.einsum("ij,ij->j", first, second)
