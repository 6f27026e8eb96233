"""Features that are mostly zeros, such as bags of words, as CSR tensors.

The first layer's dropout and product then touch only the other entries. On the CPU, SciPy does the product, because
torch's backward pass sorts the entries again on every call.
"""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

if TYPE_CHECKING:
    from scipy.sparse import csr_array

DENSEST = 1 / 8  # above this share of entries, the dense layer is about as quick


def if_sparse(x: Tensor, listed: Tensor) -> Tensor | None:
    """``x`` [N, F] as a CSR tensor with the entries that ``listed`` marks, if that is worth it."""
    from scipy.sparse import csr_array

    if np.count_nonzero(listed.numpy()) > DENSEST * x.numel():
        return None
    rows, columns = listed.numpy().nonzero()
    return as_tensor(csr_array((x.numpy()[rows, columns], (rows.astype(np.int32), columns.astype(np.int32))), x.shape))


def as_tensor(matrix: "csr_array") -> Tensor:
    rowptr, col, values = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    return _csr(rowptr, col, values, torch.Size(matrix.shape))


def as_matrix(x: Tensor) -> "csr_array":
    from scipy.sparse import csr_array

    return csr_array((x.values().numpy(), x.col_indices().numpy(), x.crow_indices().numpy()), x.shape)


def with_values(x: Tensor, values: Tensor) -> Tensor:
    return _csr(x.crow_indices(), x.col_indices(), values, x.shape)


def entry_rows(x: Tensor) -> Tensor:
    """The row of each entry."""
    rowptr = x.crow_indices()
    return (
        torch.searchsorted(rowptr, torch.arange(len(x.values()), dtype=rowptr.dtype, device=x.device), right=True) - 1
    )


def moved(x: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """``move(x)``, or for a CSR tensor that of each of its three arrays. Such a one keeps its attributes."""
    if not x.is_sparse_csr:
        return move(x)
    result = _csr(move(x.crow_indices()), move(x.col_indices()), move(x.values()), x.shape)
    vars(result).update(vars(x))
    return result


def sparse_product(x: Tensor, weight: Tensor) -> Tensor:
    """``x @ weight.T`` for a CSR tensor that needs no gradient."""
    if x.is_cpu and x.dtype == weight.dtype == torch.float32:
        return SparseProduct.apply(x, weight)
    options: dict[str, Any] = {"mode": "sum", "per_sample_weights": x.values(), "include_last_offset": True}
    return F.embedding_bag(x.col_indices(), weight.T.contiguous(), x.crow_indices(), **options)


class SparseProduct(torch.autograd.Function):
    """``x @ weight.T``, with a gradient for ``weight`` alone."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.matrix = as_matrix(x)
        return torch.from_numpy(ctx.matrix @ weight.detach().T.contiguous().numpy())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, torch.from_numpy(ctx.matrix.T @ grad.contiguous().numpy()).T.contiguous()


def _csr(rowptr: Tensor, col: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    return torch.sparse_csr_tensor(rowptr, col, values, shape, check_invariants=False)


with warnings.catch_warnings(action="ignore"):  # torch calls the layout a beta the first time, in whichever thread
    _csr(torch.zeros(1, dtype=torch.long), torch.zeros(0, dtype=torch.long), torch.zeros(0), torch.Size([0, 0]))
