"""What an edge's own features add to its attention score."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from magna_scale.errors import InputError, check_count

CHANNELS = 8  # for each head
CPU_EDGES = 2**14
GPU_EDGES = 2**20  # that go through the layer at once


class EdgeScores(nn.Module):
    """v · tanh(W e + b) for each head. Edges go through in chunks, which the backward pass computes again."""

    def __init__(self, edge_dim: int, heads: int) -> None:
        super().__init__()
        check_count("edge_dim", edge_dim)
        self.edge_dim = edge_dim
        self.heads = heads
        self.lin = nn.Linear(edge_dim, heads * CHANNELS)
        self.att = nn.Parameter(torch.empty(heads, CHANNELS))
        self.loop = nn.Parameter(torch.empty(1, heads))  # the score of an added self-loop, which has no features
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.lin.reset_parameters()
        nn.init.xavier_uniform_(self.att)
        nn.init.zeros_(self.loop)

    def forward(self, edge_attr: Tensor, heads: slice = slice(None)) -> Tensor:
        """From [E, edge_dim] to [E, heads]."""
        weight, bias = (each.unflatten(0, (self.heads, -1))[heads].flatten(0, 1) for each in self.lin.parameters())
        parameters = weight, bias, torch.block_diag(*self.att[heads, None])
        chunks = edge_attr.to(weight.dtype).split(CPU_EDGES if edge_attr.is_cpu else GPU_EDGES)
        if len(chunks) == 1 or not torch.is_grad_enabled():
            return torch.cat([_scores(chunk, *parameters) for chunk in chunks])
        recomputed = partial(checkpoint, _scores, use_reentrant=False, preserve_rng_state=False)
        return torch.cat([recomputed(chunk, *parameters) for chunk in chunks])


def _scores(edges: Tensor, weight: Tensor, bias: Tensor, att: Tensor) -> Tensor:
    return nn.functional.linear(nn.functional.linear(edges, weight, bias).tanh(), att)


def check_edge_attr(edge_attr: Tensor | None, edge_dim: int | None, edges: Tensor) -> Tensor | None:
    """As [E, edge_dim]. ``edges`` has an entry for each."""
    if edge_dim is None:
        if edge_attr is not None:
            raise InputError("edge_attr was given, but edge_dim is None; set it to the number of edge features.")
        return None
    rows = edge_attr[:, None] if edge_attr is not None and edge_attr.dim() == 1 else edge_attr
    if rows is None or rows.shape != (len(edges), edge_dim):
        raise InputError(
            f"edge_dim is {edge_dim}, so every edge needs that many features; use a graph that has them, "
            f"or pass an edge_attr of shape [{len(edges)}, {edge_dim}]."
        )
    if rows.device != edges.device:
        raise InputError(f"edge_attr is on {rows.device}; move it to {edges.device}, with the edges.")
    return rows
