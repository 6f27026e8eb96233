"""One node's row of the diffusion matrix, from K sparse products and no dense matrix."""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from torch import Tensor, nn

from magna_scale.errors import InputError, check_count
from magna_scale.nn.conv import MAGNAConv, check_features
from magna_scale.nn.edges import Edges
from magna_scale.nn.model import MAGNA
from magna_scale.nn.networks import evaluating
from magna_scale.nn.scaling import scaled_edge_attr, scaled_x, scaler_of
from magna_scale.nn.schedule import AllAtOnce
from magna_scale.ops.adjacency import Adjacency, as_adjacency


class MultiHopAttention(NamedTuple):
    """The M nodes within K hops of a node, those with the most attention first."""

    nodes: Tensor  # [M]
    distance: Tensor  # [M], in hops
    weights: Tensor  # [blocks, H, M]


@torch.no_grad()
def multi_hop_attention(
    model: MAGNA,
    x: Tensor,
    edge_index: Tensor | Adjacency,
    edge_type: Tensor | None = None,
    *,
    node: int,
    edge_attr: Tensor | None = None,
) -> MultiHopAttention:
    """How much of each node's value reaches ``node``, in every block and head, without dropout.

    Returns CPU tensors: ``nodes`` [M], those within K hops, by falling mean attention; their ``distance`` [M] in hops;
    and ``weights`` [blocks, H, M], the rows of the diffusion matrices.
    """
    if not isinstance(model, MAGNA):
        raise InputError(f"model is a {type(model).__name__}; pass a MAGNA, such as a NodeClassifier's network.")
    scaler = scaler_of(model)
    given = {"x": x} if scaler is None else scaler.completed(x, edge_index, edge_type, edge_attr)
    edge_type = given.get("edge_type", edge_type)
    x = scaled_x(model, given["x"])
    edge_attr = None if edge_attr is None else scaled_edge_attr(model, edge_attr)
    check_features(x, model.in_channels)
    check_node(node, len(x))
    rows = DiffusionRows(int(node))
    with evaluating(model):
        model.run(x, _Observed(Edges(as_adjacency(edge_index, x), edge_type, edge_attr), rows))
    return rows.result()


class _Observed(AllAtOnce):
    def __init__(self, edges: Edges, observed: "DiffusionRows") -> None:
        super().__init__(edges)
        self.observed = observed

    def block(self, block: Any, x: Tensor, last: bool) -> Tensor:
        return block.run(x, self)

    def convolve(self, conv: MAGNAConv, norm: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        attended = conv.attend(self.edges)
        diffused, weights = conv.propagate(*conv.project(norm(x)), attended)
        for weight in weights:
            self.observed.add(conv, attended.adjacency, as_matrix(attended.adjacency, weight))
        return x, diffused.flatten(1)


class DiffusionRows:
    """Collects one node's rows, a head at a time."""

    def __init__(self, node: int) -> None:
        self.node = node
        self.nodes = self.distance = np.empty(0, np.int64)
        self.blocks: dict[MAGNAConv, list[np.ndarray]] = {}

    def add(self, conv: MAGNAConv, adjacency: Adjacency, attention: csr_array) -> None:
        if not self.blocks:
            edges = csr_array((np.ones(attention.nnz), attention.indices, attention.indptr), attention.shape)
            distance = dijkstra(edges, indices=self.node, limit=conv.hops)
            (self.nodes,) = np.isfinite(distance).nonzero()
            self.distance = distance[self.nodes].astype(np.int64)
        # The diffusion matrix is a polynomial in A, so its recurrence may multiply by A from the right.
        row = np.zeros(attention.shape[0], attention.dtype)
        row[self.node] = 1
        for _ in range(conv.hops):
            row = (1 - conv.alpha) * (row @ attention)
            row[self.node] += conv.alpha
        if conv.degree_normalization:
            degrees = adjacency.degrees().cpu().numpy()
            row *= np.sqrt(degrees[self.node] / degrees)
        self.blocks.setdefault(conv, []).append(row[self.nodes])

    def result(self) -> MultiHopAttention:
        weights = np.array(list(self.blocks.values()))
        order = np.argsort(-weights.mean(axis=(0, 1)), kind="stable")
        return MultiHopAttention(*(torch.tensor(each[..., order]) for each in (self.nodes, self.distance, weights)))


def as_matrix(adjacency: Adjacency, weight: Tensor) -> csr_array:
    """One head's attention A, with a row for each destination."""
    weight = weight.to("cpu", torch.promote_types(weight.dtype, torch.float32))
    size = adjacency.num_nodes
    rowptr = adjacency.rowptr.cpu()
    if adjacency.num_edges < 2**31:  # SciPy would otherwise widen a copy of the sources
        rowptr = rowptr.int()
    return csr_array((weight.numpy(), adjacency.col.cpu().numpy(), rowptr.numpy()), (size, size))


def check_node(node: int, num_nodes: int) -> None:
    check_count("node", node, minimum=0)
    if node >= num_nodes:
        raise InputError(f"node is {node}, but the graph has {num_nodes:,} nodes; name one from 0 to {num_nodes - 1}.")
