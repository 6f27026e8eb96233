"""Dropout masks. On the CPU torch draws one number at a time, which can cost more than the diffusion."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from magna_scale.ops.native.jit import opaque
from magna_scale.ops.sparse import with_values

LEVELS = 2**16  # on the CPU, the chance of dropping is rounded to a multiple of 1 ÷ LEVELS


@opaque
def survivors(shape: Sequence[int], p: float, device: torch.device) -> Tensor:
    """Booleans that are false with chance ``p``. They follow torch's seed."""
    if device.type != "cpu":
        return torch.rand(shape, dtype=torch.float32, device=device) >= p
    count = math.prod(shape)
    seed = int(torch.randint(2**62, (), device=device))
    draws = np.random.SFC64(seed).random_raw(-(-count // 4)).view(np.uint16)[:count]
    return torch.from_numpy(draws >= round(p * LEVELS)).view(*shape)


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        if x.layout != torch.strided:
            if not (self.training and self.p):
                return x
            x = x.to_sparse_csr()
            return with_values(x, self.forward(x.values()))
        if not (self.training and x.is_cpu and 0 < self.p < 1):
            return super().forward(x)
        # As bytes, because torch converts those to floats much faster than it does booleans.
        return x * survivors(x.shape, self.p, x.device).view(torch.uint8).to(x.dtype).div_(1 - self.p)


class NodeDropout(Dropout):
    """Drops whole rows, as GRAND does (Feng et al., NeurIPS 2020)."""

    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x.new_ones(len(x), 1)) if self.training and self.p else x
