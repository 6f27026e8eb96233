"""The networks that the MAGNA paper compares with, built on PyG's layers.

PyG's own models of these names lack the input dropout that the papers use on citation graphs, and its GraphSAGE cannot
take ogbn-products in one pass.
"""

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn

from magna_scale.errors import check_choice, check_count, check_fraction
from magna_scale.nn.conv import check_width
from magna_scale.nn.dense import ROWS, Linear
from magna_scale.nn.model import constructor_arguments
from magna_scale.ops.adjacency import Adjacency
from magna_scale.ops.dropout import Dropout

__all__ = ["APPNP", "GAT", "GCN", "GraphSAGE", "JKNet"]


class GCN(nn.Module):
    """Graph convolutional network (Kipf and Welling, ICLR 2017).

    Args:
        in_channels: Number of input features.
        hidden_channels: Width between the layers.
        num_layers: Number of convolutions.
        out_channels: Number of outputs.
        dropout: Dropout on each layer's input.
    """

    def __init__(
        self, in_channels: int, hidden_channels: int, num_layers: int, out_channels: int, *, dropout: float = 0.5
    ) -> None:
        super().__init__()
        self.init_args = constructor_arguments(locals())
        self.dropout = _dropout(dropout)
        sizes = _sizes(in_channels, hidden_channels, num_layers, out_channels)
        self.convs = nn.ModuleList(_with_our_linear(pyg.GCNConv(*size)) for size in sizes)

    def receptive_hops(self) -> int:
        return len(self.convs) + 1  # the farthest nodes count with their degrees

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for index, conv in enumerate(self.convs):
            x = conv(self.dropout(x.relu() if index else x), edge_index)
        return x


class GAT(nn.Module):
    """Graph attention network (Veličković et al., ICLR 2018).

    Args:
        in_channels: Number of input features.
        hidden_channels: Width between the layers, counting all heads.
        num_layers: Number of attention layers.
        out_channels: Number of outputs.
        heads: Number of attention heads; it must divide hidden_channels.
        dropout: Dropout on each layer's input, and on the attention weights.
        residual: Add each hidden layer's input to its output, where they are equally wide.
        output_heads: Number of heads of the last layer, whose outputs are averaged.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int,
        *,
        heads: int = 8,
        dropout: float = 0.6,
        residual: bool = False,
        output_heads: int = 1,
    ) -> None:
        super().__init__()
        self.init_args = constructor_arguments(locals())
        check_width("hidden_channels", hidden_channels, heads)
        check_count("output_heads", output_heads)
        self.dropout = _dropout(dropout)
        self.residual = residual
        *hidden, last = _sizes(in_channels, hidden_channels, num_layers, out_channels)
        convs = [pyg.GATConv(inputs, outputs // heads, heads, dropout=dropout) for inputs, outputs in hidden]
        convs.append(pyg.GATConv(*last, output_heads, concat=False, dropout=dropout))
        self.convs = nn.ModuleList(map(_with_our_linear, convs))

    def receptive_hops(self) -> int:
        return len(self.convs)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for index, conv in enumerate(self.convs[:-1]):
            out = F.elu(conv(self.dropout(x), edge_index))
            x = x + out if self.residual and index else out
        return self.convs[-1](self.dropout(x), edge_index)


class APPNP(nn.Module):
    """A perceptron whose outputs spread by personalised PageRank (Gasteiger et al., ICLR 2019).

    Args:
        in_channels: Number of input features.
        hidden_channels: Width between the layers.
        num_layers: Number of linear layers.
        out_channels: Number of outputs.
        hops: Number of propagation steps.
        alpha: Share of a node's own output that each step restores.
        dropout: Dropout on each linear layer's input.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int,
        *,
        hops: int = 10,
        alpha: float = 0.1,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.init_args = constructor_arguments(locals())
        check_count("hops", hops, minimum=0)
        check_fraction("alpha", alpha)
        self.dropout = _dropout(dropout)
        self.propagation = pyg.APPNP(hops, alpha)
        sizes = _sizes(in_channels, hidden_channels, num_layers, out_channels)
        self.linears = nn.ModuleList(Linear(*size) for size in sizes)

    def receptive_hops(self) -> int:
        return self.propagation.K + 1  # the farthest nodes count with their degrees

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for index, linear in enumerate(self.linears):
            x = linear(self.dropout(x.relu() if index else x))
        return self.propagation(x, edge_index)


class JKNet(nn.Module):
    """Graph convolutions whose outputs all reach the classifier (Xu et al., ICML 2018).

    Args:
        in_channels: Number of input features.
        hidden_channels: Width of the convolutions.
        num_layers: Number of convolutions.
        out_channels: Number of outputs.
        mode: How their outputs are joined: cat or max.
        dropout: Dropout on each layer's input.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int,
        *,
        mode: str = "cat",
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.init_args = constructor_arguments(locals())
        check_choice("mode", mode, ("cat", "max"))
        self.dropout = _dropout(dropout)
        self.jump = pyg.JumpingKnowledge(mode)
        sizes = _sizes(in_channels, hidden_channels, num_layers, hidden_channels)
        self.convs = nn.ModuleList(_with_our_linear(pyg.GCNConv(*size)) for size in sizes)
        self.classifier = Linear(hidden_channels * (num_layers if mode == "cat" else 1), out_channels)

    def receptive_hops(self) -> int:
        return len(self.convs) + 1  # the farthest nodes count with their degrees

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        outputs = [x]
        for conv in self.convs:
            outputs.append(conv(self.dropout(outputs[-1]), edge_index).relu())
        return self.classifier(self.dropout(self.jump(outputs[1:])))


class GraphSAGE(nn.Module):
    """GraphSAGE with the mean of the neighbors (Hamilton et al., NeurIPS 2017), as in OGB's baselines.

    In eval mode it takes a chunk of destinations at a time, so that it holds no tensor of all edges × channels.

    Args:
        in_channels: Number of input features.
        hidden_channels: Width between the layers.
        num_layers: Number of convolutions.
        out_channels: Number of outputs.
        dropout: Dropout between the layers.
        batch_norm: Normalise between the layers.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int,
        *,
        dropout: float = 0.5,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        self.init_args = constructor_arguments(locals())
        self.dropout = _dropout(dropout)
        sizes = _sizes(in_channels, hidden_channels, num_layers, out_channels)
        self.convs = nn.ModuleList(pyg.SAGEConv(*size) for size in sizes)
        norm = pyg.BatchNorm if batch_norm else nn.Identity
        self.norms = nn.ModuleList(norm(hidden_channels, allow_single_element=True) for _ in sizes[1:])

    def receptive_hops(self) -> int:
        return len(self.convs)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = x.to_dense()
        chunks = [(slice(None), edge_index)] if self.training else _by_destination(edge_index, len(x))
        for index, conv in enumerate(self.convs):
            if index:
                x = self.dropout(self.norms[index - 1](x).relu_())
            x = torch.cat([conv((x, x[rows]), edges) for rows, edges in chunks])
        return x


def _by_destination(edge_index: Tensor, num_nodes: int) -> list[tuple[slice, Tensor]]:
    """Each chunk of nodes, and the edges into it, whose destinations count from the chunk's start."""
    graph = Adjacency(edge_index, num_nodes)
    edges = graph.edge_index()
    bounds = [*graph.rowptr[:-1:ROWS].tolist(), graph.num_edges]
    edges[1] %= ROWS
    return [(slice(i * ROWS, (i + 1) * ROWS), edges[:, bounds[i] : bounds[i + 1]]) for i in range(len(bounds) - 1)]


def _sizes(in_channels: int, hidden_channels: int, num_layers: int, out_channels: int) -> list[tuple[int, int]]:
    check_count("hidden_channels", hidden_channels)
    check_count("num_layers", num_layers)
    hidden = [hidden_channels] * (num_layers - 1)
    return list(zip([in_channels, *hidden], [*hidden, out_channels], strict=True))


def _dropout(chance: float) -> Dropout:
    check_fraction("dropout", chance)
    return Dropout(chance)


def _with_our_linear(conv: nn.Module) -> nn.Module:
    """The same layer with the same weights, made to take sparse features."""
    weight = conv.get_parameter("lin.weight")
    conv.lin = Linear(weight.size(1), weight.size(0), bias=False, device="meta")
    conv.lin.weight = weight
    return conv
