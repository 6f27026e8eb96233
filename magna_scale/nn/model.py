"""The MAGNA network."""

from typing import Any

from torch import Tensor, nn

from magna_scale.errors import check_count, check_fraction
from magna_scale.nn.block import LinearBlock, MAGNABlock, ShallowBlock
from magna_scale.nn.conv import MAGNAConv, check_features, check_width
from magna_scale.nn.dense import Linear
from magna_scale.nn.edges import Edges
from magna_scale.nn.scaling import restore_scaler
from magna_scale.nn.schedule import AllAtOnce, Rows, Schedule
from magna_scale.ops.adjacency import Adjacency, as_adjacency
from magna_scale.ops.dropout import Dropout, NodeDropout


class MAGNA(nn.Module):
    """Multi-hop attention graph neural network (Wang, Ying, Huang and Leskovec, IJCAI 2021).

    A linear layer, ``num_layers`` blocks of attention diffusion and feed-forward, and a linear layer.

    Args:
        in_channels: Number of input features.
        hidden_channels: Width of the blocks, counting all heads.
        num_layers: Number of blocks.
        out_channels: Number of outputs, such as classes.
        dropout: Dropout on the first layer's output and on each residual branch.
        input_dropout: Dropout on the input features.
        node_dropout: Chance of zeroing a node's whole row of the first layer's output while training.
        shallow: Reduce each block to its diffusion and an ELU, which suits graphs with few labels. Dropout then acts
            before the last layer alone, later blocks are always scaled, and the next four options have no effect.
        linear: Make it a linear model on each node's own inputs and their diffusion: no attention is learnt, and a
            block only adds its diffusion. shallow and the next four options have no effect.
        scale_residuals: Divide the residual branches of block n by n², so that many blocks train as two do.
        layer_norm: Normalise before the attention and before the feed-forward layer.
        feed_forward: End each block with a feed-forward layer; if false, with an ELU.
        expansion: Width of the feed-forward layer, as a multiple of hidden_channels.
        heads: Number of attention heads; it must divide hidden_channels.
        hops: Number of diffusion hops in a block, K. One hop with alpha 0 is plain one-hop attention.
        alpha: Share of a node's own value that each hop restores, from 0 to 1.
        negative_slope: Slope of the LeakyReLU on the attention scores.
        num_relations: Number of edge types, if edges have types. Added self-loops get one more.
        edge_dim: Number of features of an edge, if edges have features.
        share_weights: Use one projection for the source scores, the destination scores and the values.
        top_k: Attend only to this many of the best edges into each node, per head.
        edge_dropout: Chance of dropping an edge for a head while training. Self-loops always stay.
        add_self_loops: Give every node exactly one self-loop, in place of any that it has.
        attention_scale: Multiplies the attention scores. Below 1, attention is learnt more slowly and overfits less;
            0 gives a plain mean.
        degree_normalization: Divide the values by the root of their node's degree before diffusing, and multiply
            the result by it. With uniform attention, that diffuses along GCN's symmetric matrix.
        backend: auto, numba (CPU), triton (CUDA) or reference. They agree up to rounding.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int,
        *,
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        node_dropout: float = 0.0,
        shallow: bool = False,
        linear: bool = False,
        scale_residuals: bool = False,
        layer_norm: bool = True,
        feed_forward: bool = True,
        expansion: int = 2,
        heads: int = 8,
        hops: int = 6,
        alpha: float = 0.15,
        negative_slope: float = 0.2,
        num_relations: int | None = None,
        edge_dim: int | None = None,
        share_weights: bool = False,
        top_k: int | None = None,
        edge_dropout: float = 0.0,
        add_self_loops: bool = True,
        attention_scale: float = 1.0,
        degree_normalization: bool = False,
        backend: str = "auto",
    ) -> None:
        # What a checkpoint needs to build this network again. The backend is the machine's business.
        init_args = constructor_arguments(locals(), "backend")
        super().__init__()
        self.init_args = init_args
        self.backend = backend
        for name in ("in_channels", "num_layers", "out_channels", "expansion"):
            check_count(name, init_args[name])
        check_width("hidden_channels", hidden_channels, heads)
        for name in ("dropout", "input_dropout", "node_dropout"):
            check_fraction(name, init_args[name])
        self.in_channels = in_channels
        self.hidden_channels = hidden_channels
        self.out_channels = out_channels

        self.encoder = nn.Sequential(
            Dropout(input_dropout),
            Linear(in_channels, hidden_channels, bias=not shallow),  # node dropout would make noise of a bias
            Dropout(0 if shallow else dropout),
            NodeDropout(node_dropout),
        )
        self.blocks = nn.ModuleList()
        for depth in range(1, num_layers + 1):
            conv = MAGNAConv(
                hidden_channels,
                hidden_channels,
                heads=heads,
                hops=hops,
                alpha=alpha,
                negative_slope=negative_slope,
                num_relations=num_relations,
                edge_dim=edge_dim,
                share_weights=share_weights,
                top_k=top_k,
                edge_dropout=edge_dropout,
                add_self_loops=add_self_loops,
                attention_scale=0.0 if linear else attention_scale,
                degree_normalization=degree_normalization,
                backend=backend,
            )
            scale = depth**-2 if shallow or scale_residuals else 1  # their sum is below 1.65 at any depth
            if linear:
                self.blocks.append(LinearBlock(conv))
            elif shallow:
                self.blocks.append(ShallowBlock(conv, dropout=dropout if depth == num_layers else 0, scale=scale))
            else:
                parts = {"layer_norm": layer_norm, "feed_forward": feed_forward}
                self.blocks.append(MAGNABlock(conv, dropout=dropout, expansion=expansion, scale=scale, **parts))
        self.classifier = Linear(hidden_channels, out_channels)

    def reset_parameters(self) -> None:
        _reset_children(self)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        """A trained network's state brings its scaler along."""
        restore_scaler(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor | Adjacency,
        edge_type: Tensor | None = None,
        *,
        edge_attr: Tensor | None = None,
        num_targets: int | None = None,
    ) -> Tensor:
        """Map ``x`` [N, in_channels] to [N, out_channels]. ``edge_type`` [E] and ``edge_attr`` follow ``edge_index``.

        With ``num_targets``, only that many first rows are returned, which saves most of the last block's work.
        """
        check_features(x, self.in_channels)
        if num_targets is not None:
            check_count("num_targets", num_targets, minimum=0)
        return self.run(x, AllAtOnce(Edges(as_adjacency(edge_index, x), edge_type, edge_attr), num_targets))

    def run(self, x: Rows, schedule: Schedule[Rows]) -> Tensor:
        """The forward pass after any scaling, for training, exact inference and analysis alike."""
        x = schedule.map_rows(self.encoder, x)
        for block in self.blocks:
            x = schedule.block(block, x, last=block is self.blocks[-1])
        return schedule.classify(self.classifier, x)

    def receptive_hops(self) -> int:
        """From how far away a node's output can be changed."""
        convs = [module for module in self.modules() if isinstance(module, MAGNAConv)]
        # With degree normalisation, the farthest nodes count with their degrees.
        return sum(conv.hops for conv in convs) + any(conv.degree_normalization for conv in convs)


def constructor_arguments(variables: dict[str, Any], *left_out: str) -> dict[str, Any]:
    """From the ``locals()`` at a constructor's start."""
    return {name: value for name, value in variables.items() if name not in ("self", "__class__", *left_out)}


def _reset_children(module: nn.Module) -> None:
    for child in module.children():
        if isinstance(child, nn.Linear | nn.LayerNorm | MAGNAConv):
            child.reset_parameters()
        else:
            _reset_children(child)
