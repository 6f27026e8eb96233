"""The table's networks that are not in the package. Each takes a whole small graph on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.transforms import GDC
from torch_geometric.utils import (
    add_remaining_self_loops,
    degree,
    dropout_edge,
    to_scipy_sparse_matrix,
    to_torch_csr_tensor,
)

from magna_scale.nn.dense import Linear
from magna_scale.ops.dropout import Dropout
from magna_scale.ops.sparse import SparseProduct


class Chebyshev(nn.Module):
    """Defferrard et al., NeurIPS 2016, as Kipf and Welling ran it: two layers of polynomials of ``order``."""

    def __init__(self, in_channels: int, out_channels: int, order: int = 3) -> None:
        super().__init__()
        self.first, self.second = pyg.ChebConv(in_channels, 16, order + 1), pyg.ChebConv(16, out_channels, order + 1)
        self.dropout = Dropout(0.5)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        hidden = projected_first(self.first, self.dropout(x), edge_index)
        return self.second(self.dropout(hidden.relu()), edge_index)


class GraphUNet(nn.Module):
    """Gao and Ji, ICML 2019: pools down to 2,000, 1,000, 500 and 200 nodes and back, without activations."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.unet = pyg.GraphUNet(in_channels, 32, out_channels, 4, [2000, 1000, 500, 200], act=nn.Identity())
        self.dropout = Dropout(0.92)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        kept = dropout_edge(edge_index, 0.2, force_undirected=True, training=self.training)[0]
        return pooled_densely(self.unet, self.dropout(x), kept)


class DiffusionGCN(nn.Module):
    """Gasteiger et al., NeurIPS 2019: a GCN on each node's largest personalised PageRank scores, 128 on average."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first, self.second, self.dropout = Linear(in_channels, 64), Linear(64, out_channels), Dropout(0.5)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        matrix = pagerank(edge_index, len(x))
        return times(matrix, self.second(self.dropout(times(matrix, self.first(x)).relu())))


class DualGCN(nn.Module):
    """Zhuang and Ma, WWW 2018: one GCN must give the same answers on the edges and on mutual information."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first, self.second = Linear(in_channels, 32, bias=False), Linear(32, out_channels, bias=False)
        self.dropout, self.steps = Dropout(0.1), 0

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        projected, matrices = self.first(x), (build(edge_index, len(x)) for build in (symmetric, mutual_information))
        local, wide = (times(each, self.second(self.dropout(times(each, projected).relu()))) for each in matrices)
        if not self.training:
            return local
        weight = 15 * torch.tensor(-5 * max(1 - self.steps / 120, 0) ** 2).exp()
        self.steps += 1
        return WithLoss.apply(local, weight * (local.softmax(1) - wide.softmax(1)).square().sum(1).mean())


class LGCN(nn.Module):
    """Gao, Wang and Ji, KDD 2018: convolves each channel's 8 largest values among a node's neighbors."""

    def __init__(self, in_channels: int, out_channels: int, num_layers: int = 1) -> None:
        super().__init__()
        *widths, last = range(32, 32 + 8 * num_layers + 1, 8)
        self.first, self.last, self.dropout = Linear(in_channels, 32), Linear(last, out_channels), Dropout(0.84)
        self.layers = nn.ModuleList(
            nn.Sequential(
                self.dropout,
                nn.Conv1d(width, (width + 8) // 2, 5),
                self.dropout,
                nn.Conv1d((width + 8) // 2, 8, 5, bias=False),
                nn.Flatten(),
                nn.BatchNorm1d(8, track_running_stats=False),
            )
            for width in widths
        )

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        matrix = symmetric(edge_index, len(x))
        x = times(matrix, self.first(self.dropout(x)))
        for layer in self.layers:
            x = torch.cat([x, layer(torch.cat([x[:, :, None], largest(matrix, x, 8)], dim=2))], dim=1)
        return times(matrix, self.last(self.dropout(x)))


class WithLoss(torch.autograd.Function):
    """Passes the logits on, and adds a loss to whichever is taken of them."""

    @staticmethod
    def forward(ctx, logits: Tensor, loss: Tensor) -> Tensor:
        return logits.clone()

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones(())


def per_graph(build: Callable[[Tensor, int], tuple[Tensor, Tensor]]) -> Callable[[Tensor, int], Tensor]:
    """Makes edges and weights a CSR matrix, once for each numbering of a graph."""
    matrices = {}

    @torch.inference_mode(False)
    def matrix(edge_index: Tensor, num_nodes: int) -> Tensor:
        if (key := edge_index.numpy().tobytes()) not in matrices:
            edges, weight = build(edge_index.clone(), num_nodes)
            matrices[key] = to_torch_csr_tensor(edges.flip(0), weight, num_nodes)
        return matrices[key]

    return matrix


@per_graph
def laplacian(edge_index: Tensor, num_nodes: int) -> tuple[Tensor, Tensor]:
    """Shifted, so that its spectrum lies from −1 to 1."""
    edges, weight = gcn_norm(edge_index, None, num_nodes, add_self_loops=False)
    return edges, -weight


@per_graph
def symmetric(edge_index: Tensor, num_nodes: int) -> tuple[Tensor, Tensor]:
    return gcn_norm(edge_index, None, num_nodes)


@per_graph
def pagerank(edge_index: Tensor, num_nodes: int) -> tuple[Tensor, Tensor]:
    diffusion, sparsity = {"method": "ppr", "alpha": 0.05, "eps": 1e-4}, {"method": "threshold", "avg_degree": 128}
    graph = GDC(1, "sym", "col", diffusion, sparsity, exact=False)(Data(edge_index=edge_index, num_nodes=num_nodes))
    return graph.edge_index, graph.edge_attr


@per_graph
def mutual_information(edge_index: Tensor, num_nodes: int) -> tuple[Tensor, Tensor]:
    """The positive pointwise mutual information of walks of one step, from their expected counts."""
    source, target = edges = add_remaining_self_loops(edge_index, num_nodes=num_nodes)[0]
    chance = 1 / degree(source, num_nodes)
    counts = chance[source] + chance[target] * (source != target)
    totals = torch.zeros(num_nodes).index_add(0, source, counts)
    information = (counts * counts.sum() / (totals[source] * totals[target])).log().relu()
    return gcn_norm(edges, information, num_nodes, add_self_loops=False)


def times(matrix: Tensor, x: Tensor) -> Tensor:
    return SparseProduct.apply(matrix, x.T)


def projected_first(conv: pyg.ChebConv, x: Tensor, edge_index: Tensor) -> Tensor:
    """``conv(x, edge_index)`` by Clenshaw's recurrence, which propagates the outputs and not thousands of features."""
    matrix, (constant, *terms) = laplacian(edge_index, len(x)), [linear(x) for linear in conv.lins]
    latest = previous = torch.zeros_like(constant)
    for term in reversed(terms):
        latest, previous = term + 2 * times(matrix, latest) - previous, latest
    return constant + times(matrix, latest) - previous + conv.bias


def pooled_densely(unet: pyg.GraphUNet, x: Tensor, edge_index: Tensor) -> Tensor:
    """``unet(x, edge_index)`` with dense matrices below the top, since each pooling squares the graph and fills it."""

    def convolve(conv: pyg.GCNConv, x: Tensor, matrix: Tensor) -> Tensor:
        scale = (matrix.sum(1, keepdim=True) + 2).rsqrt()
        scaled = scale * conv.lin(x)
        return scale * (matrix @ scaled + 2 * scaled) + conv.bias

    def below(x: Tensor, looped: Any, level: int) -> Tensor:
        chosen = unet.pools[level].select(x)
        rows = looped[chosen.node_index.numpy()]
        matrix = (rows @ rows.T if level else torch.from_numpy((rows @ rows.T).toarray())).fill_diagonal_(0)
        pooled = convolve(unet.down_convs[level + 1], x[chosen.node_index] * chosen.weight[:, None], matrix)
        if level + 1 < unet.depth:
            pooled = below(pooled, matrix + torch.eye(len(matrix)), level + 1)
            pooled = convolve(unet.up_convs[-level - 2], pooled, matrix)
        return x.index_add(0, chosen.node_index, pooled)

    ones = torch.ones(edge_index.size(1))
    looped = to_scipy_sparse_matrix(add_remaining_self_loops(edge_index, num_nodes=len(x))[0], num_nodes=len(x)).tocsr()
    return unet.up_convs[-1](below(unet.down_convs[0](x, edge_index, ones), looped, 0), edge_index, ones)


def largest(matrix: Tensor, x: Tensor, count: int) -> Tensor:
    """[N, C, count]: each channel's largest weighted values among a node's neighbors, or zeros."""
    rowptr, values = matrix.crow_indices(), (matrix.values() * x.index_select(0, matrix.col_indices()).T).relu()
    by_target = torch.repeat_interleave(rowptr.diff()) - values.detach().double() / (values.detach().max() + 1)
    order, places = torch.from_numpy(by_target.contiguous().numpy().argsort()), rowptr[:-1, None] + torch.arange(count)
    found = values.gather(1, order[:, places.flatten().clamp(max=rowptr[-1] - 1)])
    return (found.unflatten(1, places.shape) * (places < rowptr[1:, None])).transpose(0, 1)
