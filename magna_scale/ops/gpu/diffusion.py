"""K-hop diffusion in Triton, forward and backward.

States are node-major, so an edge reads one contiguous row for many heads, and weights are edge-major, [E, H].
Only H and C are compiled in, so a new batch size compiles nothing. Offsets are 64-bit.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from magna_scale.ops.adjacency import Adjacency
from magna_scale.ops.gpu.rows import Rows, my_edges, skip_chunks

TILE = 2048  # edges × heads × channels that a program holds in registers
ROW_WIDTH = 256  # heads × channels that a program takes, unless one head is wider


class Diffusion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, weight: Tensor, adjacency: Adjacency, hops: int, alpha: float) -> Tensor:
        rows = Rows(adjacency.rowptr, adjacency.num_edges)
        weight = weight.T.contiguous()
        start = state = value.to(torch.float32).contiguous()
        kept = []
        for _ in range(hops):
            if any(ctx.needs_input_grad):
                kept.append(state)
            state = _hop(rows, adjacency.col, weight, None, state, start, alpha)
        ctx.save_for_backward(weight, *kept)
        ctx.settings = adjacency, alpha
        return state.to(value.dtype, copy=hops == 0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *states = ctx.saved_tensors
        adjacency, alpha = ctx.settings
        colptr, row, position = adjacency.by_source()
        rows = Rows(colptr, adjacency.num_edges)
        weight = weight.index_select(0, position)
        flowing = grad.to(torch.float32).contiguous()
        restarts = torch.zeros_like(flowing)
        sorted_grad = torch.zeros_like(weight)
        for state in reversed(states):
            restarts.add_(flowing, alpha=alpha)
            flowing = _hop(rows, row, weight, sorted_grad, flowing, state, alpha)
        grad_weight = torch.empty_like(weight).index_copy_(0, position, sorted_grad)
        return restarts.add_(flowing).to(grad.dtype), grad_weight.T, None, None, None


def hop_into_rows(state: Tensor, start: Tensor, weight: Tensor, adjacency: Adjacency, alpha: float) -> Tensor:
    rows = Rows(adjacency.rowptr, adjacency.num_edges)
    return _hop(rows, adjacency.col, weight.contiguous()[:, None], None, state[:, None], start[:, None], alpha)[:, 0]


def _hop(
    rows: Rows, other: Tensor, weight: Tensor, grad_weight: Tensor | None, gathered: Tensor, own: Tensor, alpha: float
) -> Tensor:
    _, heads, channels = own.shape
    block_c = triton.next_power_of_2(max(channels, 1))
    block_h = min(triton.next_power_of_2(max(heads, 1)), max(ROW_WIDTH // block_c, 1))
    block_e = min(max(TILE // (block_h * block_c), 2), 16)
    warps = min(max(block_e * block_h * block_c // 512, 1), 16)
    arguments = other, weight, grad_weight, gathered, own, alpha
    shape = {"H": heads, "C": channels, "BLOCK_E": block_e, "BLOCK_H": block_h, "BLOCK_C": block_c}
    out = torch.empty_like(own)
    return rows.launch(_hop_kernel, triton.cdiv(heads, block_h), out, *arguments, **shape, num_warps=warps)


@triton.jit
def _hop_kernel(
    ptr: tl.tensor,
    owner: tl.tensor,
    partial: tl.tensor,
    out: tl.tensor,
    other: tl.tensor,
    weight: tl.tensor,
    grad_weight: tl.tensor,
    gathered: tl.tensor,
    own: tl.tensor,
    alpha: tl.tensor,
    H: tl.constexpr,
    C: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_C: tl.constexpr,
    CHUNK: tl.constexpr,
    BY_CHUNK: tl.constexpr,
) -> None:
    """``out[i] = (1 − alpha) Σ weight[e] gathered[other[e]]`` over the edges e of row i.

    Forward, ``grad_weight`` is None and ``alpha own[i]`` is added. Backward, rows are sources, ``gathered`` is the
    gradient and ``own`` the hop's input, and each edge's gradient gains ``(1 − alpha) gathered[other[e]] · own[i]``.
    """
    row, begin, count, first_chunk, chunks = my_edges(ptr, owner, CHUNK, BY_CHUNK)
    lane = tl.arange(0, BLOCK_E)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    channel = tl.arange(0, BLOCK_C)
    cell = head[:, None] * C + channel[None, :]
    real = (head[:, None] < H) & (channel[None, :] < C)
    mine = tl.load(own + row * (H * C) + cell, mask=real, other=0.0)

    total = tl.zeros((BLOCK_E, BLOCK_H, BLOCK_C), tl.float32)
    done = 0
    while done < count:
        live = done + lane < count
        edge = skip_chunks(begin + done + lane, first_chunk, chunks, CHUNK)
        node = tl.load(other + edge, mask=live, other=0).to(tl.int64)
        slot = edge[:, None] * H + head[None, :]
        live_slot = live[:, None] & (head[None, :] < H)
        tile = tl.load(
            gathered + node[:, None, None] * (H * C) + cell[None, :, :],
            mask=live[:, None, None] & real[None, :, :],
            other=0.0,
        )
        total += tl.load(weight + slot, mask=live_slot, other=0.0)[:, :, None] * tile
        if grad_weight is not None:
            # One program has each slot, so the order is fixed. The atomic only saves waiting for a load.
            gain = (1 - alpha) * tl.sum(tile * mine[None, :, :], axis=2)
            tl.atomic_add(grad_weight + slot, gain, mask=live_slot, sem="relaxed")
        done += BLOCK_E

    if BY_CHUNK:
        tl.store(partial + first_chunk * (H * C) + cell, tl.sum(total, axis=0), mask=real)
    else:
        done = 0
        while done < chunks:
            total += tl.load(
                partial + (first_chunk + done + lane)[:, None, None] * (H * C) + cell[None, :, :],
                mask=(done + lane < chunks)[:, None, None] & real[None, :, :],
                other=0.0,
            )
            done += BLOCK_E
        result = (1 - alpha) * tl.sum(total, axis=0)
        if grad_weight is None:
            result += alpha * mine
        tl.store(out + row * (H * C) + cell, result, mask=real)
