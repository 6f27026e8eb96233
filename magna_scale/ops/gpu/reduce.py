"""The maximum or the sum of edge values [E, H] over each row, in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from magna_scale.ops.gpu.rows import Rows, my_edges, skip_chunks

LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
BLOCK_E = 32


def head_block(heads: int) -> int:
    return min(triton.next_power_of_2(max(heads, 1)), 8)


def reduce_rows(
    rows: Rows,
    values: Tensor,
    *,
    maximum: bool = False,
    position: Tensor | None = None,
    shift: Tensor | None = None,
    factor: Tensor | None = None,
) -> Tensor:
    """[N, H]. An empty row's maximum is the lowest float.

    Edge e's value is ``values[position[e]]``, or ``exp(values[e] − shift[row])``, or ``values[e] factor[e]``,
    if that argument is given.
    """
    heads = values.size(1)
    block_h = head_block(heads)
    out = values.new_empty(rows.count, heads)
    shape = {"H": heads, "BLOCK_E": BLOCK_E, "BLOCK_H": block_h, "MAXIMUM": maximum, "num_warps": 1}
    return rows.launch(_reduce_kernel, triton.cdiv(heads, block_h), out, values, position, shift, factor, **shape)


@triton.jit
def _reduce_kernel(
    ptr: tl.tensor,
    owner: tl.tensor,
    partial: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    position: tl.tensor,
    shift: tl.tensor,
    factor: tl.tensor,
    H: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_H: tl.constexpr,
    MAXIMUM: tl.constexpr,
    CHUNK: tl.constexpr,
    BY_CHUNK: tl.constexpr,
) -> None:
    row, begin, count, first_chunk, chunks = my_edges(ptr, owner, CHUNK, BY_CHUNK)
    lane = tl.arange(0, BLOCK_E)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    total = tl.full((BLOCK_E, BLOCK_H), LOWEST if MAXIMUM else 0.0, tl.float32)
    done = 0
    while done < count:
        edge = skip_chunks(begin + done + lane, first_chunk, chunks, CHUNK)
        if position is not None:
            edge = tl.load(position + edge, mask=done + lane < count, other=0)
        slot = edge[:, None] * H + head[None, :]
        live = (done + lane < count)[:, None] & (head[None, :] < H)
        value = tl.load(values + slot, mask=live, other=float("-inf") if shift is not None else 0.0)
        if shift is not None:
            value = tl.exp(value - tl.load(shift + row * H + head, mask=head < H, other=0.0)[None, :])
        if factor is not None:
            value *= tl.load(factor + slot, mask=live, other=0.0)
        total = _join(total, value, live, MAXIMUM)
        done += BLOCK_E
    if not BY_CHUNK:
        done = 0
        while done < chunks:
            live = (done + lane < chunks)[:, None] & (head[None, :] < H)
            slot = (first_chunk + done + lane)[:, None] * H + head[None, :]
            total = _join(total, tl.load(partial + slot, mask=live, other=0.0), live, MAXIMUM)
            done += BLOCK_E
    result = tl.max(total, axis=0) if MAXIMUM else tl.sum(total, axis=0)
    place = partial + first_chunk * H if BY_CHUNK else out + row * H
    tl.store(place + head, result, mask=head < H)


@triton.jit
def _join(total: tl.tensor, value: tl.tensor, live: tl.tensor, MAXIMUM: tl.constexpr) -> tl.tensor:
    return tl.where(live, tl.maximum(total, value) if MAXIMUM else total + value, total)
