"""GraphSAGE and GAT with DGL's layers and NeighborSampler. It needs DGL, and not us. In benchmarks/:

    DGL/bin/python -m contenders.dgl_examples GraphSAGE STORE

The settings are those of DGL's examples for ogbn-products, in examples/pytorch: graphsage/node_classification.py
and ogb/ogbn-products/gat.
"""

from collections.abc import Iterator
from itertools import pairwise

import dgl
import torch
from dgl.dataloading import DataLoader, NeighborSampler
from dgl.nn import GATConv, SAGEConv
from torch import Tensor, nn

from contenders.examples import Example, StoredGraph, train


class GraphSAGE(nn.Module):
    def __init__(self, inputs: int, classes: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(SAGEConv(*widths, "mean") for widths in pairwise([inputs, 256, 256, classes]))

    def forward(self, blocks: list[dgl.DGLGraph], x: Tensor) -> Tensor:
        for layer, block in zip(self.layers[:-1], blocks, strict=False):
            x = nn.functional.dropout(layer(block, x).relu(), 0.5, self.training)
        return self.layers[-1](blocks[-1], x)


class GAT(nn.Module):
    def __init__(self, inputs: int, classes: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(GATConv(*widths, 4) for widths in [(inputs, 128), (512, 128), (512, classes)])

    def forward(self, blocks: list[dgl.DGLGraph], x: Tensor) -> Tensor:
        for layer, block in zip(self.layers[:-1], blocks, strict=False):
            x = layer(block, x).relu().flatten(1)
        return self.layers[-1](blocks[-1], x).mean(1)


def example(
    graph: StoredGraph, network: nn.Module, fan_outs: list[int], batch_size: int, weight_decay: float, loops: bool
) -> Example:
    """DGL lists fan-outs from the input layer on, so the seeds draw the last."""
    dgl.seed(torch.initial_seed())
    edges = dgl.graph(tuple(graph.edge_index), num_nodes=len(graph.x))
    edges = edges.remove_self_loop().add_self_loop() if loops else edges
    edges.create_formats_()
    loader = DataLoader(edges, graph.train, NeighborSampler(fan_outs), batch_size=batch_size, shuffle=True)

    def epoch() -> Iterator[tuple[Tensor, Tensor]]:
        for inputs, targets, blocks in loader:
            yield network(blocks, graph.x.index_select(0, inputs)), graph.y[targets]

    optimizer = torch.optim.Adam(network.parameters(), 0.001, weight_decay=weight_decay)
    return Example(network, optimizer, epoch, lambda: network([edges] * 3, graph.x))


def graphsage(graph: StoredGraph) -> Example:
    return example(graph, GraphSAGE(graph.x.size(1), graph.num_classes), [15, 10, 5], 1024, 5e-4, loops=False)


def gat(graph: StoredGraph) -> Example:
    return example(graph, GAT(graph.x.size(1), graph.num_classes), [10, 10, 10], 512, 0, loops=True)


if __name__ == "__main__":
    train({"GraphSAGE": graphsage, "GAT": gat}, __doc__)
