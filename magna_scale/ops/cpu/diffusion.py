"""K-hop diffusion on the CPU, forward and backward.

Heads are taken one at a time, or narrow ones as many as fill a vector, so that their states stay in cache.
Every thread takes a share of the rows. The backward pass recomputes the K states, which leaves only the
inputs alive between the two passes.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from magna_scale.adjacency import Adjacency
from magna_scale.native.memory import aligned_empty, transposed
from magna_scale.ops.cpu import simd
from magna_scale.ops.cpu.hops import hop, hop_backward, sort_weights, unsort_gradient
from magna_scale.ops.cpu.threads import row_shares

LANES = (32, 16, 8)  # a head is padded to the narrowest vector, then covered by the widest that fit


class HeadBuffers:
    """RowAllocator for ``count`` states of ``heads`` heads side by side, and the tiles that cover their channels."""

    def __init__(self, count: int, heads: int, value: Tensor, weight: Tensor) -> None:
        num_nodes, _, channels = value.shape
        width = heads * padded_width(channels)
        self.heads, self.arrays = heads, aligned_empty((count, num_nodes, width), weight.numpy().dtype)
        whole = torch.from_numpy(self.arrays).unflatten(2, (heads, padded_width(channels)))
        whole[..., channels:] = 0
        self.states = list(whole[..., :channels])  # the same memory, [N, heads, C]
        self.tiles: list[tuple[int, np.ndarray]] = []
        covered = 0
        for lanes in LANES:
            while covered + lanes <= width:
                self.tiles.append((covered, simd.tile(heads, lanes)))
                covered += lanes

    def hop(self, edges: tuple[np.ndarray, ...], alpha: float, state: int, out: int) -> None:
        for tile in self.tiles:
            hop(*edges, alpha, self.arrays[0], self.arrays[state], self.arrays[out], *tile)

    def hop_backward(self, edges: tuple[np.ndarray, ...], alpha: float, state: int) -> None:
        for tile in self.tiles:
            hop_backward(*edges, alpha, self.arrays[state + 1], self.arrays[state], self.arrays[-1], *tile)


def padded_width(channels: int) -> int:
    return -(-channels // LANES[-1]) * LANES[-1]


def head_groups(count: int, value: Tensor, weight: Tensor) -> Iterator[tuple[slice, HeadBuffers]]:
    """The heads in turn, with buffers whose first state holds their values."""
    together = max(LANES[0] // max(padded_width(value.size(2)), 1), 1)
    first, buffers = 0, None
    while first < value.size(1):
        size = together if first + together <= value.size(1) else 1
        if buffers is None or buffers.heads != size:
            buffers = HeadBuffers(count, size, value, weight)
        heads = slice(first, first + size)
        buffers.states[0].copy_(value[:, heads])
        yield heads, buffers
        first += size


class Diffusion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, weight: Tensor, adjacency: Adjacency, hops: int, alpha: float) -> Tensor:
        ctx.save_for_backward(value, weight)
        ctx.settings = adjacency, hops, alpha
        rowptr, col, weight = adjacency.rowptr.numpy(), adjacency.col.numpy(), weight.detach()
        out = value.new_empty(value.shape)
        with row_shares(rowptr) as shares:
            for heads, buffers in head_groups(min(hops + 1, 3), value, weight):
                edges, latest = (shares, rowptr, col, transposed(weight[heads])), 0
                for index in range(hops):
                    previous, latest = latest, 1 + index % 2
                    buffers.hop(edges, alpha, previous, latest)
                out[:, heads].copy_(buffers.states[latest])
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        value, weight = ctx.saved_tensors
        adjacency, hops, alpha = ctx.settings
        rowptr, col, weight = adjacency.rowptr.numpy(), adjacency.col.numpy(), weight.detach()
        colptr, row, position = (tensor.numpy() for tensor in adjacency.by_source())
        grad_value, grad_weight = value.new_empty(value.shape), weight.new_empty(weight.shape)
        with row_shares(rowptr) as target_shares, row_shares(colptr) as source_shares:
            for heads, buffers in head_groups(hops + 2, value, weight):
                weights = transposed(weight[heads])
                for index in range(hops - 1):
                    buffers.hop((target_shares, rowptr, col, weights), alpha, index, index + 1)

                # Each state in turn becomes its own gradient, and the last sums what the restarts owe the first.
                buffers.states[hops].copy_(grad[:, heads])
                buffers.states[-1].zero_()
                sorted_weight, sorted_grad = np.empty((2, *weights.shape), weights.dtype)
                sort_weights(position, weights, sorted_weight, sorted_grad)
                for index in reversed(range(hops)):
                    buffers.hop_backward((source_shares, colptr, row, sorted_weight, sorted_grad), alpha, index)
                unsort_gradient(position, sorted_grad, grad_weight[heads].numpy())
                torch.add(buffers.states[0], buffers.states[-1], out=grad_value[:, heads])
        return grad_value, grad_weight, None, None, None
