"""Features that are mostly zeros, such as bags of words, as CSR tensors on the CPU.

The first layer's dropout and product then touch only the other entries. SciPy does the product, because torch's
backward pass sorts the entries again on every call.
"""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

DENSEST = 1 / 8  # above this share of entries, the dense layer is about as quick


def if_sparse(x: Tensor) -> Tensor | None:
    """``x`` [N, F] as a CSR tensor, if that is worth it."""
    from scipy.sparse import csr_array

    if np.count_nonzero(x.numpy()) > DENSEST * x.numel():
        return None
    matrix = csr_array(x.numpy())
    with warnings.catch_warnings(action="ignore"):  # torch calls the layout a beta, the first time
        rowptr, col, values = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
        return _csr(rowptr, col, values, x.shape)


def with_values(x: Tensor, values: Tensor) -> Tensor:
    return _csr(x.crow_indices(), x.col_indices(), values, x.shape)


class SparseProduct(torch.autograd.Function):
    """``x @ weight.T``, with a gradient for ``weight`` alone."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        from scipy.sparse import csr_array

        ctx.matrix = csr_array((x.values().numpy(), x.col_indices().numpy(), x.crow_indices().numpy()), x.shape)
        return torch.from_numpy(ctx.matrix @ weight.detach().T.contiguous().numpy())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, torch.from_numpy(ctx.matrix.T @ grad.contiguous().numpy()).T.contiguous()


def _csr(rowptr: Tensor, col: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    return torch.sparse_csr_tensor(rowptr, col, values, shape, check_invariants=False)
