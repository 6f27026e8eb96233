"""What a PyG user would try first: two layers of 64, dropout 0.5, Adam at 0.01 for 200 epochs, on the whole graph."""

import math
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


def is_numeric(data: Data) -> bool:
    return data.y.dim() == 1 and data.y.is_floating_point()


def train(name: str, data: Data, validate: Callable[[Tensor], float]) -> Tensor:
    """Every node's estimates, from the epoch that validates best. Without features, each node is its own column."""
    count = data.num_nodes
    x = torch.sparse.spdiags(torch.ones(count), torch.tensor([0]), (count, count)) if data.x is None else data.x
    if x.layout != torch.strided or 5 * x.count_nonzero() < x.numel():
        x = x.to_sparse_csr()
    adjacency = to_torch_csr_tensor(to_undirected(data.edge_index), size=count)
    numeric = is_numeric(data)
    several = data.y.dim() == 2  # labels a node
    outputs = data.y.size(1) if several else 1 if numeric else int(data.y.max()) + 1
    loss = F.mse_loss if numeric else F.binary_cross_entropy_with_logits if several else F.cross_entropy
    labels = data.y[data.train_mask]
    if numeric:
        mean = labels.mean()
        std = labels.std()
        labels = (labels[:, None] - mean) / std
    first, second = layers = nn.ModuleList([LAYERS[name](x.size(1), WIDTH), LAYERS[name](WIDTH, outputs)])
    optimizer = torch.optim.Adam(layers.parameters(), lr=0.01)
    best, kept = -math.inf, torch.empty(0)
    for _ in range(EPOCHS + 1):
        hidden = first(x, adjacency).relu()  # it has no dropout, so it serves validation and the next step alike
        with torch.no_grad():
            logits = second(hidden, adjacency)
            probabilities = logits * std + mean if numeric else logits.sigmoid() if several else logits.softmax(1)
        if (score := validate(probabilities)) > best:
            best, kept = score, probabilities
        optimizer.zero_grad()
        loss(second(F.dropout(hidden, 0.5), adjacency)[data.train_mask], labels).backward()
        optimizer.step()
    return kept
