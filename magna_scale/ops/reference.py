"""The plain-PyTorch backend. It runs on any device, and is the specification for the others."""

import torch
import torch.nn.functional as F
from torch import Tensor

from magna_scale.ops.adjacency import Adjacency


def edge_softmax(
    src_score: Tensor,
    dst_score: Tensor,
    table: Tensor | None,
    table_row: Tensor | None,
    keep: Tensor | None,
    adjacency: Adjacency,
    negative_slope: float,
    top_k: int,
) -> Tensor:
    """Weights [H, E]. ``keep`` [H, E] marks the edges that take part, and a ``top_k`` of 0 keeps all."""
    dst = adjacency.dst().long()
    score = src_score.index_select(0, adjacency.col) + dst_score.index_select(0, dst)
    if table is not None and table_row is not None:
        score = score + table.index_select(0, table_row)
    score = F.leaky_relu(score, negative_slope)
    if keep is not None:
        score = score.masked_fill(~keep.T, -torch.inf)
    if top_k:
        score = score.masked_fill(rank_by_score(score.detach(), dst, adjacency.rowptr) >= top_k, -torch.inf)

    # A node with no edge left has the lowest float as its maximum, and so weights of 0 ÷ 1.
    highest = torch.full_like(dst_score, torch.finfo(score.dtype).min)
    highest.scatter_reduce_(0, dst[:, None].expand_as(score), score.detach(), "amax")
    weight = (score - highest.index_select(0, dst)).exp()
    total = torch.zeros_like(dst_score).index_add(0, dst, weight)
    return (weight / total.masked_fill(total == 0, 1).index_select(0, dst)).T


def rank_by_score(score: Tensor, dst: Tensor, rowptr: Tensor) -> Tensor:
    """Each edge's place among the edges into its destination, best first, [E, H]."""
    by_score = score.argsort(dim=0, descending=True, stable=True)
    order = by_score.gather(0, dst[by_score].argsort(dim=0, stable=True))
    place = torch.arange(len(dst), device=dst.device) - rowptr[dst]
    return torch.empty_like(order).scatter_(0, order, place[:, None].expand_as(order))


def diffuse(value: Tensor, weight: Tensor, adjacency: Adjacency, hops: int, alpha: float) -> Tensor:
    """K hops of ``value`` [N, H, C] along ``weight`` [H, E]."""
    if value.numel() == 0 or hops == 0:
        return value + weight[:0].sum().to(value.dtype)  # DDP waits for a gradient of every parameter, even one of 0
    source = adjacency.col.long()
    heads = []
    for start, head_weight in zip(value.to(weight.dtype).unbind(1), weight.contiguous(), strict=True):
        state = start
        for _ in range(hops):
            state = _hop(state, start, head_weight, source, adjacency.rowptr, alpha)
        heads.append(state)
    return torch.stack(heads, dim=1).to(value.dtype)


def hop(state: Tensor, start: Tensor, weight: Tensor, adjacency: Adjacency, alpha: float) -> Tensor:
    """One hop of one head into some rows, without gradients.

    ``adjacency`` has those n rows, and sources that index ``state`` [N, C]. ``start`` is [n, C], and ``weight`` [E].
    C is a multiple of 8.
    """
    return _hop(state, start, weight.contiguous(), adjacency.col.long(), adjacency.rowptr, alpha)


def _hop(state: Tensor, start: Tensor, weight: Tensor, source: Tensor, rowptr: Tensor, alpha: float) -> Tensor:
    # A weighted embedding bag is the product A Z, with gradients for both and no [E, C] tensor.
    gathered = F.embedding_bag(source, state, rowptr[:-1], mode="sum", per_sample_weights=weight)
    return (1 - alpha) * gathered + alpha * start
