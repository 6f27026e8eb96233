"""A graph's edges, sorted by destination, and by source on demand."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from magna_scale.errors import InputError, check_count
from magna_scale.ops.native import csr
from magna_scale.ops.native.jit import opaque

ArrayLike = np.ndarray | Tensor

MAX_NODES = 2**31 - 1  # node ids are int32; edge offsets are int64


class BySource(NamedTuple):
    """The same edges sorted by source."""

    colptr: Tensor  # [N + 1], where each source's edges start
    row: Tensor  # [E], the destinations
    position: Tensor  # [E], each edge's place in the by-destination order


class Adjacency:
    """A checked, sorted copy of ``edge_index``. Build it once to reuse a graph across calls.

    Args:
        edge_index: Integers of shape [2, E]. Row 0 holds the sources, row 1 the destinations.
        num_nodes: N. Every index must be below it.
    """

    rowptr: Tensor  # [N + 1] int64, where each destination's edges start
    col: Tensor  # [E] int32, the sources
    edge_id: Tensor | None  # [E] int64, each edge's column in ``edge_index``; None if nobody needs it
    # Edge types that are known to be below a limit. Checking them again on a GPU would mean waiting for it.
    checked_types: tuple[Tensor, int] | None = None
    # How many edges are self-loops, if known. Counting them on a GPU would mean waiting too.
    num_loops: int | None = None
    # For a sampled subgraph: looks up its nodes' degrees in the whole graph. Most networks never ask.
    whole_degrees: Callable[[], Tensor] | None = None
    _degrees: Tensor | None = None

    @opaque
    @torch.inference_mode(False)  # what is built during evaluation may be reused for training
    def __init__(self, edge_index: Tensor, num_nodes: int) -> None:
        check_edges(edge_index, num_nodes)
        source, dst = edge_index.as_subclass(Tensor).to(torch.int32)
        rowptr, order = sort_by(dst, int(num_nodes))
        self._assign(rowptr, source[order], order)

    @classmethod
    @torch.inference_mode(False)
    def _from_csr(cls, rowptr: ArrayLike, col: ArrayLike, edge_id: ArrayLike | None) -> Adjacency:
        """Wrap arrays or tensors that are known to be valid, without a copy."""
        adjacency = cls.__new__(cls)
        order = None if edge_id is None else torch.as_tensor(edge_id)
        adjacency._assign(torch.as_tensor(rowptr), torch.as_tensor(col), order)
        return adjacency

    def _assign(self, rowptr: Tensor, col: Tensor, edge_id: Tensor | None) -> None:
        self.rowptr = rowptr
        self.col = col
        self.edge_id = edge_id
        self._dst: Tensor | None = None
        self._by_source: BySource | None = None
        self._looped: Adjacency | None = None

    @property
    def num_nodes(self) -> int:
        return len(self.rowptr) - 1

    @property
    def num_edges(self) -> int:
        return len(self.col)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Adjacency:
        """The same graph on ``device``."""
        if self.col.device == torch.device(device):
            return self
        return self._moved(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    @torch.inference_mode(False)
    def _moved(self, move: Callable[[Tensor], Tensor]) -> Adjacency:
        edge_id = None if self.edge_id is None else move(self.edge_id)
        moved = Adjacency._from_csr(move(self.rowptr), move(self.col), edge_id)
        moved.num_loops = csr.count_loops(self.rowptr.numpy(), self.col.numpy()) if self.col.is_cpu else self.num_loops
        moved.whole_degrees = self.whole_degrees
        return moved

    @torch.inference_mode(False)
    def dst(self) -> Tensor:
        """The destination of each sorted edge, [E] int32."""
        if self._dst is None:
            if self.col.is_cpu:  # in NumPy, so that a prefetching thread starts no pool of torch's
                nodes = np.arange(self.num_nodes, dtype=np.int32)
                self._dst = torch.from_numpy(np.repeat(nodes, np.diff(self.rowptr.numpy())))
            else:
                self._dst = _dst_on_device(self.rowptr, self.num_edges)
        return self._dst

    @opaque
    @torch.inference_mode(False)
    def degrees(self) -> Tensor:
        """One more than each node's number of edges from other nodes, [N]. A batch gives those of the whole graph."""
        if self._degrees is None:
            if self.whole_degrees is not None:
                self._degrees = self.whole_degrees().to(self.col.device)
            elif self.col.is_cpu:
                self._degrees = torch.from_numpy(csr.degrees(self.rowptr.numpy(), self.col.numpy()))
            else:
                proper = (self.col != self.dst()).int()
                self._degrees = proper.new_ones(self.num_nodes).index_add_(0, self.dst(), proper)
        return self._degrees

    def edge_index(self) -> Tensor:
        """The sorted edges, [2, E] int64."""
        if self.col.is_cpu:
            edges = np.empty((2, self.num_edges), np.int64)
            edges[0] = self.col.numpy()
            csr.fill_dst(self.rowptr.numpy(), edges[1])
            return torch.from_numpy(edges)
        return torch.stack([self.col, self.dst()]).long()

    @torch.inference_mode(False)
    def by_source(self) -> BySource:
        if self._by_source is None and self.col.is_cpu:
            arrays = (
                np.zeros(self.num_nodes + 2, np.int64),
                np.empty_like(self.col.numpy()),
                np.empty(self.num_edges, np.int64),
            )
            csr.transpose(self.rowptr.numpy(), self.col.numpy(), *arrays)
            self._by_source = BySource(*map(torch.from_numpy, (arrays[0][:-1], *arrays[1:])))
        if self._by_source is None:
            colptr, position = sort_by(self.col, self.num_nodes)
            self._by_source = BySource(colptr, self.dst().index_select(0, position), position)
        return self._by_source

    @torch.inference_mode(False)
    def with_self_loops(self) -> Adjacency:
        """The graph with exactly one loop a node, last among its edges. Node i's has the ``edge_id`` E + i."""
        if self._looped is None:
            self._looped = _looped_on_cpu(self) if self.col.is_cpu else _looped_on_device(self)
            self._looped.whole_degrees = self.whole_degrees
        return self._looped

    def __getstate__(self) -> dict[str, object]:
        """A copy of a batch takes its degrees along, and not the whole graph."""
        if self.whole_degrees is None:
            return vars(self)
        return {**vars(self), "whole_degrees": self.degrees().clone}

    def __repr__(self) -> str:
        return f"Adjacency(num_nodes={self.num_nodes}, num_edges={self.num_edges})"


@opaque
def as_adjacency(edge_index: Tensor | Adjacency, nodes: Tensor) -> Adjacency:
    """``edge_index`` as a graph over the rows of ``nodes``."""
    if (torch.jit.is_tracing() or torch.compiler.is_exporting()) and not isinstance(edge_index, Adjacency):
        raise InputError(
            "MAGNA cannot be traced for TorchScript, torch.export or ONNX: the trace would keep these edges, and "
            "ignore later ones. Use torch.compile, or save the state_dict."
        )
    adjacency = edge_index if isinstance(edge_index, Adjacency) else Adjacency(edge_index, len(nodes))
    if adjacency.num_nodes != len(nodes):
        raise InputError(
            f"The Adjacency has {adjacency.num_nodes} nodes but the input has {len(nodes)} rows; "
            f"build it with num_nodes={len(nodes)}."
        )
    if adjacency.col.device != nodes.device:
        raise InputError(
            f"The edges are on {adjacency.col.device} but the input is on {nodes.device}; move them to one device."
        )
    return adjacency


def check_indices(name: str, indices: Tensor, limit: int, noun: str) -> None:
    """Refuse anything but integers in [0, limit)."""
    if indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        raise InputError(f"{name} has dtype {indices.dtype}; pass integers, such as torch.long.")
    if indices.numel():
        low, high = (int(bound) for bound in torch.aminmax(indices))
        if low < 0 or high >= limit:
            raise InputError(
                f"{name} names {noun} {low if low < 0 else high}, but there are {limit} {noun}s; "
                f"number them from 0 to {limit - 1}."
            )


def check_edges(edge_index: Tensor, num_nodes: int) -> None:
    check_count("num_nodes", num_nodes, minimum=0)
    if num_nodes > MAX_NODES:
        raise InputError(f"num_nodes is {num_nodes}, above the limit of {MAX_NODES}; use a subgraph.")
    if not isinstance(edge_index, Tensor) or edge_index.layout != torch.strided:
        raise InputError("edge_index is not a dense tensor; pass one of shape [2, E], or an Adjacency.")
    if edge_index.dim() != 2 or len(edge_index) != 2:
        raise InputError(f"edge_index has shape {list(edge_index.shape)}; pass [2, E], sources first.")
    check_indices("edge_index", edge_index, num_nodes, "node")


def sort_by(keys: Tensor, num_groups: int) -> tuple[Tensor, Tensor]:
    """Where each group starts, and the positions of ``keys`` in stable sorted order. Both are int64."""
    if not keys.is_cpu:
        return _sort_on_device(keys, num_groups)
    starts, order = csr.group_by(keys.contiguous().numpy(), num_groups)
    return torch.from_numpy(starts), torch.from_numpy(order)


def _sort_on_device(keys: Tensor, num_groups: int) -> tuple[Tensor, Tensor]:
    in_order, order = keys.sort(stable=True)
    return torch.searchsorted(in_order, torch.arange(num_groups + 1, dtype=keys.dtype, device=keys.device)), order


def _dst_on_device(rowptr: Tensor, num_edges: int) -> Tensor:
    return torch.repeat_interleave(rowptr.diff().int(), output_size=num_edges).int()


def _looped_on_device(graph: Adjacency) -> Adjacency:
    """Each edge moves up by the old loops before it, and down by the new ones. An old loop lands on the new one."""
    dst = graph.dst().long()
    proper = graph.col != dst
    nodes = torch.arange(graph.num_nodes + 1, device=dst.device)
    before = F.pad(proper.cumsum(0), (1, 0))  # the proper edges before each
    rowptr = before[graph.rowptr] + nodes
    loops = rowptr[1:] - 1
    nodes = nodes[:-1]
    places = torch.where(proper, before[:-1] + dst, loops[dst])
    size = int(rowptr[-1]) if graph.num_loops is None else graph.num_edges - graph.num_loops + graph.num_nodes

    def spread(of_edges: Tensor, of_loops: Tensor) -> Tensor:
        return of_edges.new_empty(size).scatter_(0, places, of_edges).scatter_(0, loops, of_loops)

    edge_id = None if graph.edge_id is None else spread(graph.edge_id, nodes + graph.num_edges)
    return Adjacency._from_csr(rowptr, spread(graph.col, nodes.int()), edge_id)


def _looped_on_cpu(graph: Adjacency) -> Adjacency:
    tracked = graph.edge_id is not None
    given = np.empty(0, np.int64) if graph.edge_id is None else graph.edge_id.numpy()
    rowptr = np.zeros(graph.num_nodes + 1, np.int64)
    col = np.empty(graph.num_edges + graph.num_nodes, np.int32)
    edge_id = np.empty(len(col) * tracked, np.int64)
    csr.replace_loops(graph.rowptr.numpy(), graph.col.numpy(), given, rowptr, col, edge_id)
    return Adjacency._from_csr(rowptr, col[: rowptr[-1]], edge_id[: rowptr[-1]] if tracked else None)
