"""The layers that treat each row alone, arranged for the CPU. Elsewhere they are plain PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from magna_scale.ops.sparse import sparse_product

ROWS = 4096
SMALL_INPUT = 2**20  # up to this many numbers, chunks cost more than they save
SMALL_WEIGHT = 2**13  # and so does a convolution

# On AMD's processors, torch's matrix product (MKL) leaves AVX-512 unused, and its convolution (oneDNN) does not.
WIDE_VECTORS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def in_chunks(function: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
    """``function(*tensors)``, a chunk of rows at a time: its temporaries then stay in cache, and reuse their pages."""
    first = tensors[0]
    dense = first.is_cpu and first.layout == torch.strided
    if not dense or first.numel() <= SMALL_INPUT or torch.compiler.is_compiling():
        return function(*tensors)
    results = map(function, *(tensor.split(ROWS) for tensor in tensors))
    return tuple(torch.cat(parts) for parts in zip(*results, strict=True))


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        """Only whole chunks become convolutions, because oneDNN compiles and keeps a kernel for each shape."""
        x = x if x.layout == torch.strided else x.to_sparse_csr()
        if x.is_sparse_csr and not x.requires_grad:
            out = sparse_product(x, self.weight)
            return out if self.bias is None else out + self.bias
        chunk = x.is_cpu and not x.is_sparse_csr and x.dtype == torch.float32 and x.shape[:-1] == (ROWS,)
        if not (WIDE_VECTORS and chunk and self.weight.numel() > SMALL_WEIGHT):
            return super().forward(x)
        image = x.reshape(1, ROWS, 1, -1).permute(0, 3, 1, 2)
        return F.conv2d(image, self.weight[:, :, None, None], self.bias).permute(0, 2, 3, 1).reshape(ROWS, -1)


def tanh_times(x: Tensor, matrix: Tensor) -> Tensor:
    """``tanh(x) @ matrix``. On the CPU, 2 sigmoid(2 x) − 1 is quicker, but half precision would round it badly."""
    if not x.is_cpu or x.dtype != torch.float32:
        return x.tanh() @ matrix
    # The gradient of a narrow matrix is several times quicker in the layout of a linear layer's weight.
    return F.linear(x.mul(2).sigmoid_(), 2 * matrix.T.contiguous(), -matrix.sum(0))
