"""Exact inference over a whole graph, in memory that does not grow with hops or blocks.

MAGNA goes block by block. Its dense parts treat each row alone, so they take one chunk of rows at a time,
and ranks share out the chunks. Its diffusion treats each head alone, so it takes one head at a time, and
ranks share out the heads. Chunks are the same for any number of ranks, and so is every sum's order.
A large graph's rows are ordered by community, so that most of those that a hop reads are in cache.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, TypeGuard

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from magna_scale.adjacency import Adjacency
from magna_scale.data.graph import Graph
from magna_scale.inference.budget import Budget, Sizes, allocator_for_rows
from magna_scale.inference.scratch import RowAllocator
from magna_scale.nn.conv import MAGNAConv
from magna_scale.nn.model import MAGNA

NO_LIMIT = Budget()
Observer = Callable[[MAGNAConv, Adjacency, Tensor], None]  # given a block's edges, and one head's weights [E] for them
LazyRows = Callable[[Any], Tensor]  # computes the rows at a slice, or at a tensor of places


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
    nodes, ours = nodes[share.holds(row_of[nodes])], node_at[share.first :]
    wanted = torch.from_numpy(row_of[nodes] - share.first).long()
    schedule = InChunksAndHeads(network, graph, share, allocator, wanted, poll, observe, embed)
    return nodes, network.run(lambda rows: graph.features_on(like.device, ours[rows]).to(like.dtype), schedule)


class InChunksAndHeads:
    """MAGNA's schedule for a whole graph. Rows are recipes, so each chunk goes from one diffusion to the next at once.

    Only two arrays exist: a block's input, and its heads before and after diffusion. Each block overwrites both.
    """

    def __init__(
        self,
        network: MAGNA,
        graph: Graph,
        share: RowShare,
        allocator: RowAllocator,
        wanted: Tensor,
        poll: Callable[[], None],
        observe: Observer,
        embed: bool,
    ) -> None:
        self.share, self.allocator, self.wanted = share, allocator, wanted
        self.poll, self.observe, self.like = poll, observe, network.classifier.weight
        conv, device = next(each for each in network.modules() if isinstance(each, MAGNAConv)), self.like.device
        use = device, conv.add_self_loops, conv.num_relations  # the edges are the same in every block
        self.edges = graph.edges_for(use, lambda: _attended_edges(conv, graph, device))
        width = network.hidden_channels
        self.output_width, self.embed = network.out_channels + embed * width, embed
        self.x = allocator.empty(share.size, width)
        # For each head and row: C values, then the source score and the target score.
        self.packed = allocator.empty(conv.heads, share.size, width // conv.heads + 2)

    def map_rows(self, function: Callable[..., Tensor], *inputs: LazyRows) -> LazyRows:
        return lambda rows: function(*(each(rows) for each in inputs))

    def block(self, block: Any, x: LazyRows, last: bool) -> LazyRows:
        return block.run(x, self)

    def convolve(self, conv: MAGNAConv, norm: nn.Module, x: LazyRows) -> tuple[LazyRows, LazyRows]:
        device, ranks = self.like.device, self.share.world_size
        for rows in self._chunks():
            self.x[rows].copy_(part := x(rows))
            projected = conv.project(norm(part.to(self.like.dtype)))
            for into, result in zip(_unpack(self.packed[:, rows]), projected, strict=True):
                into.copy_(result)
        for first in range(0, conv.heads, ranks):
            self.poll()
            group = self.packed[first : first + ranks]
            group.copy_(_diffuse_heads(conv, group.to(device), first, *self.edges, self.share, self.observe))
            self.allocator.release()
        self.poll()
        return lambda rows: self.x[rows].to(device), lambda rows: _unpack(self.packed[:, rows].to(device))[0].flatten(1)

    def classify(self, classifier: nn.Module, x: LazyRows) -> Tensor:
        """Only the wanted rows go through the last block's dense layers."""
        del self.edges
        places, order = self.wanted.sort()
        outputs = torch.empty(len(places), self.output_width, dtype=self.like.dtype, device=self.allocator.device)
        for rows in self._chunks():
            wanted = slice(*np.searchsorted(places.numpy(), [rows.start, rows.stop]))
            out = classifier(hidden := x(places[wanted])).to(outputs)
            outputs[order[wanted]] = torch.cat([out, hidden.to(outputs)], dim=1) if self.embed else out
        return outputs

    def _chunks(self) -> Iterator[slice]:
        for rows in self.share.chunks:
            yield rows
            self.allocator.release()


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
