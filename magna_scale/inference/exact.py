"""Exact inference over a whole graph, in memory that does not grow with hops or blocks.

MAGNA goes block by block. Its dense parts treat each row alone, so they take one chunk of rows at a time,
and ranks share out the chunks. Its diffusion treats each head alone, so it takes one head at a time, and
ranks share out the heads. Chunks are the same for any number of ranks, and so is every sum's order.
A large graph's rows are ordered by community, so that most of those that a hop reads are in cache.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import TypeGuard

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from magna_scale.adjacency import Adjacency
from magna_scale.data.graph import Graph
from magna_scale.inference.budget import Budget, Sizes, allocator_for_rows
from magna_scale.inference.scratch import RowAllocator
from magna_scale.nn.block import MAGNABlock
from magna_scale.nn.conv import MAGNAConv
from magna_scale.nn.model import MAGNA

NO_LIMIT = Budget()
Observer = Callable[[MAGNAConv, Adjacency, Tensor], None]  # given a block's edges, and one head's weights [E] for them


class RowShare:
    """The consecutive chunks of rows that one rank holds."""

    def __init__(self, num_nodes: int, chunk_size: int, rank: int, world_size: int) -> None:
        num_chunks = -(-num_nodes // chunk_size)
        bounds = [min(num_chunks * r // world_size * chunk_size, num_nodes) for r in range(world_size + 1)]
        self.rank, self.world_size, self.num_nodes = rank, world_size, num_nodes
        self.sizes = [stop - start for start, stop in pairwise(bounds)]
        self.first, self.size = bounds[rank], self.sizes[rank]
        self.chunks = [slice(at, min(at + chunk_size, self.size)) for at in range(0, self.size, chunk_size)]

    def holds(self, rows: np.ndarray) -> np.ndarray:
        return (self.first <= rows) & (rows < self.first + self.size)


def choose_allocator(
    network: MAGNA, graph: Graph, wanted: int, chunk_size: int, budget: Budget, world_size: int
) -> RowAllocator:
    """Where the rows go. It is worked out for the largest share, so that all ranks come to the same answer."""
    num_nodes = graph.store.num_nodes
    rows = max(RowShare(num_nodes, chunk_size, 0, world_size).sizes)
    return allocator_for_rows(
        network, Sizes(num_nodes, len(graph.store.col), rows, min(wanted, rows), chunk_size), budget
    )


@torch.no_grad()
def exact_logits(
    network: nn.Module,
    graph: Graph,
    nodes: np.ndarray,
    chunk_size: int,
    *,
    budget: Budget = NO_LIMIT,
    rank: int = 0,
    world_size: int = 1,
    poll: Callable[[], None] = lambda: None,
    observe: Observer = lambda *_: None,
    embed: bool = False,
) -> tuple[np.ndarray, Tensor]:
    """This rank's share of the sorted ``nodes``, and their rows of one forward pass over the whole graph.

    The network must be in eval mode. All ranks call ``poll`` equally often, between pieces of work.
    Rows that do not fit on the network's device visit it a chunk or a head at a time.
    ``observe`` sees each of this rank's heads, with the nodes numbered by their places in ``graph.locality``.
    With ``embed``, each row of MAGNA's goes on with the last block's output.
    """
    share, like = RowShare(graph.store.num_nodes, chunk_size, rank, world_size), next(network.parameters())
    if not is_plain_magna(network):
        nodes = nodes[share.holds(nodes)]
        x = graph.features_on(like.device, np.arange(share.num_nodes)).to(like.dtype)
        edge_index, types = graph.edges_for(like.device, lambda: _plain_edges(graph, like.device))
        return nodes, network(x, edge_index, **types)[torch.from_numpy(nodes)]

    allocator = choose_allocator(network, graph, len(nodes), chunk_size, budget, world_size)
    node_at, row_of = graph.locality
    blocks = [block for block in network.blocks if isinstance(block, MAGNABlock)]
    conv = blocks[0].conv  # the edges are the same in every block
    use = like.device, conv.add_self_loops, conv.num_relations
    attended, relation = graph.edges_for(use, lambda: _attended_edges(conv, graph, like.device))
    heads, width = conv.heads, network.hidden_channels
    # For each head and row: C values, then the source score and the target score.
    x, packed = allocator.empty(share.size, width), allocator.empty(heads, share.size, width // heads + 2)

    def chunks() -> Iterator[slice]:
        for rows in share.chunks:
            yield rows
            allocator.release()

    def combined(block: MAGNABlock, rows: slice | Tensor) -> Tensor:
        return block.combine(x[rows].to(like.device), _unpack(packed[:, rows].to(like.device))[0].flatten(1))

    for previous, block in pairwise([None, *blocks]):
        assert block is not None
        for rows in chunks():
            if previous is None:
                part = network.encoder(graph.features_on(like.device, node_at[share.first :][rows]).to(like.dtype))
            else:
                part = combined(previous, rows)
            x[rows].copy_(part)
            projected = block.conv.project(block.norm(part.to(like.dtype)))
            for into, result in zip(_unpack(packed[:, rows]), projected, strict=True):
                into.copy_(result)
        for first in range(0, heads, world_size):
            poll()
            group = packed[first : first + world_size]
            group.copy_(_diffuse_heads(block.conv, group.to(like.device), first, attended, relation, share, observe))
            allocator.release()
        poll()
    del attended, relation

    # Only the wanted rows go through the last block's dense layers.
    nodes = nodes[share.holds(row_of[nodes])]
    places = torch.from_numpy(row_of[nodes] - share.first).long()
    places, order = places.sort()
    logits = torch.empty(len(nodes), network.out_channels + embed * width, dtype=like.dtype, device=allocator.device)
    for rows in chunks():
        wanted = slice(*np.searchsorted(places.numpy(), [rows.start, rows.stop]))
        hidden = combined(blocks[-1], places[wanted])
        out = network.classifier(hidden).to(logits)
        logits[order[wanted]] = torch.cat([out, hidden.to(logits)], dim=1) if embed else out
    return nodes, logits


def is_plain_magna(network: nn.Module) -> TypeGuard[MAGNA]:
    """Any other network, and a subclass with its own ``forward``, gets plain tensors and one pass."""
    return type(network).forward is MAGNA.forward


def _plain_edges(graph: Graph, device: torch.device) -> tuple[Tensor, dict[str, Tensor]]:
    edge_type = graph.edge_type()
    types = {} if edge_type is None else {"edge_type": edge_type.to(device)}
    return graph.adjacency(typed=False).edge_index().to(device), types


def _attended_edges(conv: MAGNAConv, graph: Graph, device: torch.device) -> tuple[Adjacency, Tensor | None]:
    attended, relation = conv.attended_edges(graph.adjacency(renumbered=True), graph.edge_type())
    attended.edge_id = None  # it has served to order the relations
    return attended.to(device), None if relation is None else relation.to(device)


def _unpack(packed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    by_row = packed.transpose(0, 1)
    return by_row[..., :-2], by_row[..., -2], by_row[..., -1]


def _diffuse_heads(
    conv: MAGNAConv,
    packed: Tensor,
    first: int,
    adjacency: Adjacency,
    relation: Tensor | None,
    share: RowShare,
    observe: Observer,
) -> Tensor:
    """Diffuse in place the heads that ``packed`` holds our rows of. Rank r takes head ``first + r``."""
    busy = share.rank < len(packed)
    ours = [share.size * (rank < len(packed)) for rank in range(share.world_size)]
    theirs = [size * busy for size in share.sizes]
    whole = packed
    if share.world_size > 1:
        whole = packed.new_empty(1, sum(theirs), packed.size(2))
        dist.all_to_all_single(whole[0], packed.flatten(0, 1), theirs, ours)
    if busy:
        value, src_score, dst_score = _unpack(whole)
        head = slice(first + share.rank, first + share.rank + 1)
        diffused, weight = conv.propagate(value, src_score, dst_score, adjacency, relation, head)
        value.copy_(diffused)
        observe(conv, adjacency, weight[0])
        del diffused, weight
    if share.world_size > 1:
        dist.all_to_all_single(packed.flatten(0, 1), whole[0], ours, theirs)
    return packed
