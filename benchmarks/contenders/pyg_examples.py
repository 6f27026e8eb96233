"""GraphSAGE and GAT with PyG's layers and NeighborLoader. It needs pyg-lib, and not us. In benchmarks/:

    PYG/bin/python -m contenders.pyg_examples GraphSAGE STORE

GraphSAGE has the settings of OGB's baseline for ogbn-products, and GAT those of PyG's examples/ogbn_train.py.
Each layer computes only the rows that the next one needs, which PyG offers as a speed-up.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GAT, GraphSAGE

from contenders.examples import Example, StoredGraph, train


def example(graph: StoredGraph, network: nn.Module, fan_outs: list[int], all_edges: Tensor) -> Example:
    data = Data(x=graph.x, y=graph.y, edge_index=graph.edge_index)
    options = {"batch_size": 1024, "shuffle": True, "is_sorted": True, "num_workers": 1, "persistent_workers": True}
    loader = NeighborLoader(data, fan_outs, input_nodes=graph.train, **options)

    def epoch() -> Iterator[tuple[Tensor, Tensor]]:
        for batch in loader:
            hops = {f"num_sampled_{kind}_per_hop": batch[f"num_sampled_{kind}"] for kind in ("nodes", "edges")}
            yield network(batch.x, batch.edge_index, **hops)[: batch.batch_size], batch.y[: batch.batch_size]

    return Example(network, torch.optim.Adam(network.parameters(), 0.003), epoch, lambda: network(graph.x, all_edges))


def graphsage(graph: StoredGraph) -> Example:
    matrix = torch.sparse_csr_tensor(graph.rowptr, graph.col, torch.ones(len(graph.col)), (len(graph.x),) * 2)
    return example(graph, GraphSAGE(graph.x.size(1), 256, 3, graph.num_classes, dropout=0.5), [15, 10, 5], matrix)


def gat(graph: StoredGraph) -> Example:
    network = GAT(graph.x.size(1), 256, 3, graph.num_classes, dropout=0.5, heads=2)
    return example(graph, network, [10, 10, 10], graph.edge_index)


if __name__ == "__main__":
    train({"GraphSAGE": graphsage, "GAT": gat}, __doc__)
