"""``X @ coefficients`` and ``X.T @ scores`` for one chunk of rows, in any storage format."""

from mltrainers.kernels.compiler.struct import overload_by_struct_type
from mltrainers.kernels.dense import DenseMatrix
from mltrainers.kernels.linear import matmul_dense, matmul_sparse
from mltrainers.kernels.linear.matrices import CSCMatrix, CSRMatrix
from mltrainers.kernels.linear.workspace import MultiOutputWorkspace, SingleOutputWorkspace

#: ``compute_scores(X, workspace, start, n_rows)`` sets ``workspace.scores`` to
#: ``X[start : start + n_rows] @ workspace.coefficients``, without the intercepts.
compute_scores = overload_by_struct_type(
    {
        (DenseMatrix, SingleOutputWorkspace): matmul_dense.compute_single_scores,
        (DenseMatrix, MultiOutputWorkspace): matmul_dense.compute_multi_scores,
        (CSRMatrix, SingleOutputWorkspace): matmul_sparse.compute_csr_single_scores,
        (CSRMatrix, MultiOutputWorkspace): matmul_sparse.compute_csr_multi_scores,
        (CSCMatrix, SingleOutputWorkspace): matmul_sparse.compute_csc_single_scores,
        (CSCMatrix, MultiOutputWorkspace): matmul_sparse.compute_csc_multi_scores,
    }
)

#: ``add_gradient(X, workspace, start, n_rows, out)`` adds
#: ``X[start : start + n_rows].T @ workspace.scores`` to ``out``, which has shape
#: ``(round_up(n_features, WIDE_LANES), workspace.stride)``. Its padding rows are overwritten.
add_gradient = overload_by_struct_type(
    {
        (DenseMatrix, SingleOutputWorkspace): matmul_dense.add_single_gradient,
        (DenseMatrix, MultiOutputWorkspace): matmul_dense.add_multi_gradient,
        (CSRMatrix, SingleOutputWorkspace): matmul_sparse.add_csr_single_gradient,
        (CSRMatrix, MultiOutputWorkspace): matmul_sparse.add_csr_multi_gradient,
    }
)
