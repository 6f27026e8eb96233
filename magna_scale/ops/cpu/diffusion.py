"""K-hop diffusion on the CPU, forward and backward.

A group is one head, or as many narrow ones as fill a vector. Groups are taken one or two at a time, so that their
states stay in cache. The backward pass recomputes the K states, which leaves only the inputs alive between the passes.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from magna_scale.ops.adjacency import Adjacency
from magna_scale.ops.cpu import simd
from magna_scale.ops.cpu.hops import hop, hop_backward, sort_weights, unsort_gradient
from magna_scale.ops.cpu.threads import row_shares
from magna_scale.ops.native.memory import aligned_empty, empty_tensor

LANES = (32, 16, 8)  # a head is padded to the narrowest vector, then covered by the widest that fit


class HeadBuffers:
    """``count`` states for each of ``groups`` groups of ``heads`` heads, and the tiles that cover their channels."""

    def __init__(self, count: int, groups: int, heads: int, value: Tensor, weight: Tensor) -> None:
        num_nodes, _, channels = value.shape
        width = heads * padded_width(channels)
        self.shape = groups, heads
        # Not one block, which is more likely to be too large for the allocator to reuse.
        self.arrays = [aligned_empty((groups, num_nodes, width), weight.numpy().dtype) for _ in range(count)]
        self.states: list[Tensor] = []  # the same memory, as [N, groups, heads, C]
        for array in self.arrays:
            whole = torch.from_numpy(array).unflatten(2, (heads, padded_width(channels)))
            whole[..., channels:] = 0
            self.states.append(whole[..., :channels].transpose(0, 1))
        self.tiles = _tiles(heads, width)

    def grouped(self, tensor: Tensor, first: int, dim: int) -> Tensor:
        """The heads from ``first`` on that these buffers take, with their dimension split into groups."""
        return tensor.narrow(dim, first, self.shape[0] * self.shape[1]).unflatten(dim, self.shape)

    def shares(self, bounds: np.ndarray) -> np.ndarray:
        """With two groups, half of the threads take each."""
        return bounds[:: self.shape[0]].copy()

    def hop(self, edges: tuple[np.ndarray, ...], alpha: float, state: int, out: int) -> None:
        for tile in self.tiles:
            hop(*edges, alpha, self.arrays[0], self.arrays[state], self.arrays[out], *tile)

    def hop_backward(self, edges: tuple[np.ndarray, ...], alpha: float, state: int) -> None:
        for tile in self.tiles:
            hop_backward(*edges, alpha, self.arrays[state + 1], self.arrays[state], self.arrays[-1], *tile)


def padded_width(channels: int) -> int:
    return -(-channels // LANES[-1]) * LANES[-1]


def _tiles(heads: int, width: int) -> list[tuple[int, np.ndarray]]:
    """The first channel and the shape of each tile."""
    tiles = []
    covered = 0
    for lanes in LANES:
        while covered + lanes <= width:
            tiles.append((covered, simd.tile(heads, lanes)))
            covered += lanes
    return tiles


def hop_into_rows(state: Tensor, start: Tensor, weight: Tensor, adjacency: Adjacency, alpha: float) -> Tensor:
    out = torch.empty_like(start)
    rowptr = adjacency.rowptr.numpy()
    states = [each.numpy()[None] for each in (start, state, out)]
    with row_shares(rowptr) as shares:
        for tile in _tiles(1, state.size(1)):
            hop(shares, rowptr, adjacency.col.numpy(), weight.numpy()[None, None], alpha, *states, *tile)
    return out


def head_groups(count: int, value: Tensor, weight: Tensor, threads: int) -> Iterator[tuple[int, HeadBuffers]]:
    """The first head of each turn, and buffers whose first state holds that turn's values.

    Reading what a distant core has just written is slow, and threads that work on different groups never do.
    """
    together = max(LANES[0] // max(padded_width(value.size(2)), 1), 1)
    first = 0
    buffers = None
    while (left := value.size(1) - first) > 0:
        heads = together if together <= left else 1
        groups = 2 if threads % 2 == 0 and 2 * heads <= left else 1
        if buffers is None or buffers.shape != (groups, heads):
            buffers = HeadBuffers(count, groups, heads, value, weight)
        buffers.states[0].copy_(buffers.grouped(value, first, 1))
        yield first, buffers
        first += groups * heads


class Diffusion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, weight: Tensor, adjacency: Adjacency, hops: int, alpha: float) -> Tensor:
        ctx.save_for_backward(value, weight)
        ctx.settings = adjacency, hops, alpha
        rowptr = adjacency.rowptr.numpy()
        col = adjacency.col.numpy()
        weight = weight.detach().contiguous()
        out = empty_tensor(value.shape, value.dtype)
        with row_shares(rowptr) as shares:
            for first, buffers in head_groups(min(hops + 1, 3), value, weight, len(shares) - 1):
                weights = buffers.grouped(weight, first, 0).numpy()
                edges = (buffers.shares(shares), rowptr, col, weights)
                latest = 0
                for index in range(hops):
                    previous = latest
                    latest = 1 + index % 2
                    buffers.hop(edges, alpha, previous, latest)
                buffers.grouped(out, first, 1).copy_(buffers.states[latest])
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        value, weight = ctx.saved_tensors
        adjacency, hops, alpha = ctx.settings
        rowptr = adjacency.rowptr.numpy()
        col = adjacency.col.numpy()
        weight = weight.detach().contiguous()
        colptr, row, position = (tensor.numpy() for tensor in adjacency.by_source())
        grad_value, grad_weight = (empty_tensor(each.shape, each.dtype) for each in (value, weight))
        with row_shares(rowptr) as dst_shares, row_shares(colptr) as src_shares:
            for first, buffers in head_groups(hops + 2, value, weight, len(dst_shares) - 1):
                weights = buffers.grouped(weight, first, 0).numpy()
                for index in range(hops - 1):
                    buffers.hop((buffers.shares(dst_shares), rowptr, col, weights), alpha, index, index + 1)

                # Each state in turn becomes its own gradient, and the last sums what the restarts owe the first.
                buffers.states[hops].copy_(buffers.grouped(grad, first, 1))
                buffers.states[-1].zero_()
                shares = buffers.shares(src_shares)
                sorted_weight = np.empty_like(weights)
                sorted_grad = weight.new_zeros(weights.swapaxes(1, 2).shape).numpy()
                sort_weights(colptr[shares], position, weights, sorted_weight)
                for index in reversed(range(hops)):
                    buffers.hop_backward((shares, colptr, row, sorted_weight, sorted_grad), alpha, index)
                unsort_gradient(colptr[shares], position, sorted_grad, buffers.grouped(grad_weight, first, 0).numpy())
                torch.add(buffers.states[0], buffers.states[-1], out=buffers.grouped(grad_value, first, 1))
        return grad_value, grad_weight, None, None, None
