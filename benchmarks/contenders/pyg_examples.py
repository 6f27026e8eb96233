"""GraphSAGE and GAT with PyG's layers and NeighborLoader. It needs pyg-lib, and not us. In benchmarks/:

    PYG/bin/python -m contenders.pyg_examples GraphSAGE STORE

GraphSAGE has the settings of OGB's baseline for ogbn-products, and GAT those of PyG's examples/ogbn_train.py.
Those run every layer on the whole batch. Here a layer computes only the rows that the next one needs, as in DGL.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GAT, GraphSAGE

from contenders.examples import Example, StoredGraph, train


def layer_by_layer(network: nn.Module, batch: Data) -> Tensor:
    """The logits of the batch's seeds."""
    x, nodes, edges = batch.x, [*accumulate(batch.num_sampled_nodes)], [*accumulate(batch.num_sampled_edges)]
    for hop, conv in zip(reversed(range(len(edges))), network.convs, strict=True):
        x = conv((x, x[: nodes[hop]]), batch.edge_index[:, : edges[hop]])
        x = network.dropout(x.relu_()) if hop else x
    return x


def example(graph: StoredGraph, network: nn.Module, fan_outs: list[int], whole_graph: Callable[[], Tensor]) -> Example:
    data = Data(x=graph.x, y=graph.y, edge_index=graph.edge_index)
    options = {"batch_size": 1024, "shuffle": True, "is_sorted": True, "num_workers": 1, "persistent_workers": True}
    loader = NeighborLoader(data, fan_outs, input_nodes=graph.train, **options)

    def epoch() -> Iterator[tuple[Tensor, Tensor]]:
        for batch in loader:
            yield layer_by_layer(network, batch), batch.y[: batch.batch_size]

    return Example(network, torch.optim.Adam(network.parameters(), 0.003), epoch, whole_graph)


def graphsage(graph: StoredGraph) -> Example:
    network = GraphSAGE(graph.x.size(1), 256, 3, graph.num_classes, dropout=0.5)
    matrix = torch.sparse_csr_tensor(graph.rowptr, graph.col, torch.ones(len(graph.col)), (len(graph.x),) * 2)
    return example(graph, network, [15, 10, 5], lambda: network(graph.x, matrix))


def gat(graph: StoredGraph) -> Example:
    network = GAT(graph.x.size(1), 256, 3, graph.num_classes, dropout=0.5, heads=2)
    loader = NeighborLoader(Data(x=graph.x, edge_index=graph.edge_index), [-1], batch_size=8192, is_sorted=True)
    return example(graph, network, [10, 10, 10], lambda: network.inference(loader))


if __name__ == "__main__":
    train({"GraphSAGE": graphsage, "GAT": gat}, __doc__)
