"""A store's edges in blocks of consecutive destinations, without those that cannot reach a wanted node in time."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from magna_scale.graph.graph import Graph
from magna_scale.inference.exact.rows import RowShare
from magna_scale.nn.conv import MAGNAConv
from magna_scale.nn.scaling import scaled_edge_attr
from magna_scale.ops.adjacency import Adjacency, check_indices
from magna_scale.ops.native.jit import kernel
from magna_scale.ops.native.memory import aligned_empty

FAR = 255
CELLS_AT_ONCE = 2**21
EDGES_A_ROW = 8  # a block has at most one row for each so many edges that it may have


class EdgeBlock(NamedTuple):
    rows: Tensor | slice  # the n destinations, by their places in the rank's share
    adjacency: Adjacency  # n rows, whose sources are numbered as in the store
    relation: Tensor | None
    edges: slice  # of the store, among which ``adjacency.edge_id`` counts


class EdgeBlocks:
    """One rank's blocks. Each has up to ``size`` edges, unless one node has more."""

    def __init__(self, graph: Graph, share: RowShare, wanted: np.ndarray, hops: int, size: int) -> None:
        self.graph = graph
        self.store = graph.store
        self.first = share.first
        rowptr = self.store.rowptr
        end = share.first + share.size
        self.spans: list[slice] = []
        start = share.first
        while start < end:
            fitting = int(rowptr.searchsorted(rowptr[start] + size, "right")) - 1
            stop = min(max(fitting, start + 1), start + size // EDGES_A_ROW, end)
            self.spans.append(slice(start, stop))
            start = stop

        # Hops from each node to the nearest wanted one, or fewer. The search ends once it has met most of the edges.
        self.distance = np.full(self.store.num_nodes, FAR, np.uint8)
        self._work = [0]
        self.distance[wanted] = 0
        whole = len(self.store.col) + self.store.num_nodes
        level = 0
        while level < min(hops, FAR - 1) and 2 * self._work[-1] < whole:
            self._work.append(self._work[-1] + _reach(rowptr, self.store.col, self.distance, level))
            level += 1
        np.minimum(self.distance, level, out=self.distance)
        self._work = [*self._work[1:], whole]

    def work(self, hops_left: int) -> int:
        """About how many edges all ranks' blocks have."""
        return self._work[min(hops_left, len(self._work) - 1)]

    def block(self, span: slice, hops_left: int, conv: MAGNAConv, device: torch.device) -> EdgeBlock:
        """The edges that ``conv`` attends to, into those nodes that matter with ``hops_left`` further hops."""
        nodes = span.start + np.flatnonzero(self.distance[span] <= min(hops_left, FAR))
        edges = slice(*self.store.rowptr[[span.start, span.stop]])
        types = self.graph.edge_type(edges)
        rowptr = np.zeros(len(nodes) + 1, np.int64)
        col = aligned_empty([edges.stop - edges.start + len(nodes)], np.int32)
        position = np.empty(0 if types is None and conv.edge_dim is None else len(col), np.int64)
        _copy_edges(self.store.rowptr, self.store.col, nodes, conv.add_self_loops, edges, rowptr, col, position)
        relation = None
        if types is not None and conv.num_relations is not None:
            check_indices("edge_type", types, conv.num_relations, "relation")
            with_loop = np.append(types.numpy(), conv.num_relations)
            relation = torch.from_numpy(with_loop[position[: rowptr[-1]]]).to(device)
        rows: Tensor | slice = torch.from_numpy(nodes - self.first)
        if len(nodes) == span.stop - span.start:
            rows = slice(span.start - self.first, span.stop - self.first)
        rowptr_there, col_there = (torch.from_numpy(array).to(device) for array in (rowptr, col[: rowptr[-1]]))
        edge_id = None if conv.edge_dim is None else torch.from_numpy(position[: rowptr[-1]]).to(device)
        return EdgeBlock(rows, Adjacency._from_csr(rowptr_there, col_there, edge_id), relation, edges)


def edge_scores(network: nn.Module, conv: MAGNAConv, graph: Graph, edges: slice, head: slice) -> Tensor | None:
    """What their features add to one head's scores of the store's ``edges``, [E, 1]. They are read in pieces."""
    if conv.edge_dim is None:
        return None
    scores = conv.att_src.new_empty(edges.stop - edges.start, 1)
    step = max(CELLS_AT_ONCE // conv.edge_dim, 1)
    for start in range(edges.start, edges.stop, step):
        rows = graph.edge_attr(slice(start, min(start + step, edges.stop)))
        assert rows is not None
        scores[start - edges.start :][:step] = conv.edge_scores(scaled_edge_attr(network, rows.to(scores.device)), head)
    return scores


@kernel()
def _reach(rowptr: np.ndarray, col: np.ndarray, distance: np.ndarray, level: int) -> int:
    """Mark the sources of the nodes at ``level``, and count those nodes and their edges."""
    work = 0
    for node in range(len(distance)):
        if distance[node] == level:
            work += 1 + rowptr[node + 1] - rowptr[node]
            for edge in range(np.uint64(rowptr[node]), np.uint64(rowptr[node + 1])):
                source = np.uint32(col[edge])
                distance[source] = min(distance[source], level + 1)
    return work


@kernel()
def _copy_edges(
    rowptr: np.ndarray,
    col: np.ndarray,
    nodes: np.ndarray,
    looped: bool,
    within: slice,
    new_rowptr: np.ndarray,
    new_col: np.ndarray,
    position: np.ndarray,
) -> None:
    """The edges into ``nodes``; if ``looped``, with one loop each, last, as in ``Adjacency.with_self_loops``.

    ``position``, unless empty, gets each edge's place in ``within``, and the place after those for a new loop.
    """
    count = 0
    for row, node in enumerate(nodes):
        dropped = node if looped else -1
        for edge in range(np.uint64(rowptr[node]), np.uint64(rowptr[node + 1])):
            new_col[np.uint64(count)] = col[edge]
            if len(position):
                position[np.uint64(count)] = np.int64(edge) - within.start
            count += col[edge] != dropped
        if looped:
            new_col[count] = node
            if len(position):
                position[count] = within.stop - within.start
            count += 1
        new_rowptr[row + 1] = count
