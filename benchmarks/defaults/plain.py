"""What a PyG user would try first: two layers of 64, dropout 0.5, Adam at 0.01 for 200 epochs, on the whole graph."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv, SAGEConv
from torch_geometric.utils import to_torch_csr_tensor, to_undirected

EPOCHS, WIDTH = 200, 64


class NarrowSAGEConv(SAGEConv):
    """The same function, but it averages after the linear map, so that sparse features need not become dense."""

    def forward(self, x: Tensor, adjacency: Tensor) -> Tensor:
        projected = F.linear(x, self.lin_l.weight)
        return self.propagate(adjacency, x=(projected, projected)) + self.lin_l.bias + self.lin_r(x)


LAYERS = {"GCN": lambda *widths: GCNConv(*widths, cached=True), "GraphSAGE": NarrowSAGEConv}


def train(name: str, data: Data, validate: Callable[[Tensor], float]) -> Tensor:
    """Every node's probabilities, from the epoch that validates best. Without features, each node is its own column."""
    count = data.num_nodes
    x = torch.sparse.spdiags(torch.ones(count), torch.tensor([0]), (count, count)) if data.x is None else data.x
    if x.is_sparse or 5 * x.count_nonzero() < x.numel():
        x = x.to_sparse_csr()
    adjacency = to_torch_csr_tensor(to_undirected(data.edge_index), size=count)
    several = data.y.dim() == 2  # labels a node
    outputs, loss = (
        (data.y.size(1), F.binary_cross_entropy_with_logits) if several else (int(data.y.max()) + 1, F.cross_entropy)
    )
    first, second = layers = nn.ModuleList([LAYERS[name](x.size(1), WIDTH), LAYERS[name](WIDTH, outputs)])
    optimizer = torch.optim.Adam(layers.parameters(), lr=0.01)
    best, kept = -1.0, torch.empty(0)
    for _ in range(EPOCHS + 1):
        hidden = first(x, adjacency).relu()  # it has no dropout, so it serves validation and the next step alike
        with torch.no_grad():
            logits = second(hidden, adjacency)
            probabilities = logits.sigmoid() if several else logits.softmax(1)
        if (score := validate(probabilities)) > best:
            best, kept = score, probabilities
        optimizer.zero_grad()
        loss(second(F.dropout(hidden, 0.5), adjacency)[data.train_mask], data.y[data.train_mask]).backward()
        optimizer.step()
    return kept
