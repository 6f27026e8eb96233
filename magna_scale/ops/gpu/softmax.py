"""Edge softmax in Triton, forward and backward: kernels over the edges, between reductions over the rows.

Top-k and the grouping of edges by relation are sorts, which torch does well and which no hub slows.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from magna_scale.ops.adjacency import Adjacency, sort_by
from magna_scale.ops.gpu.reduce import head_block, reduce_rows
from magna_scale.ops.gpu.rows import Rows, launch
from magna_scale.ops.reference import rank_by_score

BLOCK_E = 128


class EdgeSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        src_score: Tensor,
        dst_score: Tensor,
        table: Tensor | None,
        table_row: Tensor | None,
        keep: Tensor | None,
        adjacency: Adjacency,
        negative_slope: float,
        top_k: int,
    ) -> Tensor:
        terms = [None if term is None else term.contiguous() for term in (src_score, dst_score, table, table_row)]
        dst = adjacency.dst()
        rows = Rows(adjacency.rowptr, adjacency.num_edges)
        weight = src_score.new_empty(adjacency.num_edges, src_score.size(1))
        _over_edges(_score_kernel, weight, adjacency.col, dst, *terms, keep, negative_slope)
        if top_k:
            weight.masked_fill_(rank_by_score(weight, dst, adjacency.rowptr) >= top_k, -torch.inf)
        highest = reduce_rows(rows, weight, maximum=True)
        _over_edges(_normalise_kernel, weight, dst, highest, reduce_rows(rows, weight, shift=highest))
        ctx.save_for_backward(weight, *terms)
        ctx.settings = adjacency, rows, negative_slope
        return weight.T

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *terms = ctx.saved_tensors
        adjacency, rows, slope = ctx.settings
        grad = grad.T.contiguous()
        mean = reduce_rows(rows, weight, factor=grad)
        grad_score = torch.empty_like(weight)
        edges = adjacency.col, adjacency.dst()
        _over_edges(_gradient_kernel, grad_score, *edges, *terms, weight, grad, mean, slope)

        def sum_by(ptr: Tensor, position: Tensor) -> Tensor:
            return reduce_rows(Rows(ptr, len(position)), grad_score, position=position)

        colptr, _, position = adjacency.by_source()
        table, table_row = terms[2:]
        grad_table = sum_by(*sort_by(table_row, len(table))) if ctx.needs_input_grad[2] else None
        return sum_by(colptr, position), reduce_rows(rows, grad_score), grad_table, None, None, None, None, None


def _over_edges(kernel: Any, out: Tensor, *args: Any) -> None:
    num_edges, heads = out.shape
    block_h = head_block(heads)
    grid = triton.cdiv(num_edges, BLOCK_E), triton.cdiv(heads, block_h)
    launch(kernel, grid, out, *args, num_edges, H=heads, BLOCK_E=BLOCK_E, BLOCK_H=block_h)


# Triton would otherwise compile again when the number of edges is 1, or a multiple of 16.
edge_kernel = triton.jit(do_not_specialize=["num_edges"])


@triton.jit
def _my_slots(num_edges: tl.tensor, H: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_H: tl.constexpr) -> tuple:
    """This program's edges as a column, its heads as a row, and which of their pairs exist."""
    edge = (tl.program_id(0).to(tl.int64) * BLOCK_E + tl.arange(0, BLOCK_E))[:, None]
    head = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[None, :]
    return edge, head, (edge < num_edges) & (head < H)


@triton.jit
def _look_up(
    table: tl.tensor, index: tl.tensor, edge: tl.tensor, head: tl.tensor, num_edges: tl.tensor, H: tl.constexpr
) -> tl.tensor:
    """``table[index[edge], head]``."""
    row = tl.load(index + edge, mask=edge < num_edges, other=0).to(tl.int64)
    return tl.load(table + row * H + head, mask=(edge < num_edges) & (head < H), other=0.0)


@triton.jit
def _raw_score(
    source: tl.tensor,
    dst: tl.tensor,
    src_score: tl.tensor,
    dst_score: tl.tensor,
    table: tl.tensor,
    table_row: tl.tensor,
    edge: tl.tensor,
    head: tl.tensor,
    num_edges: tl.tensor,
    H: tl.constexpr,
) -> tl.tensor:
    score = _look_up(src_score, source, edge, head, num_edges, H) + _look_up(dst_score, dst, edge, head, num_edges, H)
    if table is not None:
        score += _look_up(table, table_row, edge, head, num_edges, H)
    return score


@edge_kernel
def _score_kernel(
    out: tl.tensor,
    source: tl.tensor,
    dst: tl.tensor,
    src_score: tl.tensor,
    dst_score: tl.tensor,
    table: tl.tensor,
    table_row: tl.tensor,
    keep: tl.tensor,
    slope: tl.tensor,
    num_edges: tl.tensor,
    H: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    edge, head, live = _my_slots(num_edges, H, BLOCK_E, BLOCK_H)
    score = _raw_score(source, dst, src_score, dst_score, table, table_row, edge, head, num_edges, H)
    score = tl.where(score > 0, score, slope * score)
    if keep is not None:
        kept = tl.load(keep + head.to(tl.int64) * num_edges + edge, mask=live, other=0)
        score = tl.where(kept != 0, score, float("-inf"))
    tl.store(out + edge * H + head, score, mask=live)


@edge_kernel
def _normalise_kernel(
    score: tl.tensor,
    dst: tl.tensor,
    highest: tl.tensor,
    total: tl.tensor,
    num_edges: tl.tensor,
    H: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    edge, head, live = _my_slots(num_edges, H, BLOCK_E, BLOCK_H)
    own = tl.load(score + edge * H + head, mask=live, other=0.0)
    weight = tl.exp(own - _look_up(highest, dst, edge, head, num_edges, H))
    divisor = _look_up(total, dst, edge, head, num_edges, H)
    tl.store(score + edge * H + head, weight / tl.where(divisor == 0, 1.0, divisor), mask=live)


@edge_kernel
def _gradient_kernel(
    out: tl.tensor,
    source: tl.tensor,
    dst: tl.tensor,
    src_score: tl.tensor,
    dst_score: tl.tensor,
    table: tl.tensor,
    table_row: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    mean: tl.tensor,
    slope: tl.tensor,
    num_edges: tl.tensor,
    H: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """The gradient of the scores before the LeakyReLU. ``mean`` is each row's weighted mean of ``grad``."""
    edge, head, live = _my_slots(num_edges, H, BLOCK_E, BLOCK_H)
    slot = edge * H + head
    change = tl.load(grad + slot, mask=live, other=0.0) - _look_up(mean, dst, edge, head, num_edges, H)
    change *= tl.load(weight + slot, mask=live, other=0.0)
    score = _raw_score(source, dst, src_score, dst_score, table, table_row, edge, head, num_edges, H)
    tl.store(out + slot, tl.where(score > 0, change, slope * change), mask=live)
