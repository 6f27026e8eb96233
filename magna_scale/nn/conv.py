"""Multi-head attention diffusion as a graph convolution."""

import math
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from magna_scale.errors import InputError, check_count
from magna_scale.nn.dense import Linear, in_chunks, tanh_times
from magna_scale.nn.edge_scores import EdgeScores, check_edge_attr
from magna_scale.nn.edges import AttendedEdges, Edges
from magna_scale.ops.adjacency import Adjacency, as_adjacency, check_indices
from magna_scale.ops.attention import check_options, diffuse, edge_softmax
from magna_scale.ops.native.jit import opaque


class MAGNAConv(nn.Module):
    """Scores each edge, and diffuses the projected features for K hops along the scores' softmax.

    The output is the heads side by side. ``MAGNA`` adds the normalisation, the output projection, the
    feed-forward layer and the residuals.

    Args:
        in_channels: Width of the input.
        out_channels: Width of the output, counting all heads.
        heads: Number of attention heads; it must divide the width.
        hops: Number of diffusion hops, K. One hop with alpha 0 is plain one-hop attention.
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
        out_channels: int,
        *,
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
        super().__init__()
        check_count("in_channels", in_channels)
        check_width("out_channels", out_channels, heads)
        check_options(hops, alpha, negative_slope, top_k, edge_dropout, backend)
        if not 0 <= attention_scale < math.inf:
            raise InputError(f"attention_scale is {attention_scale}; set it to 0 or more.")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.heads = heads
        self.hops = hops
        self.alpha = alpha
        self.negative_slope = negative_slope
        self.num_relations = num_relations
        self.share_weights = share_weights
        self.top_k = top_k
        self.edge_dropout = edge_dropout
        self.attention_scale = attention_scale
        self.add_self_loops = add_self_loops
        self.degree_normalization = degree_normalization
        self.backend = backend

        def projection() -> nn.Linear:
            return Linear(in_channels, out_channels, bias=False)

        def head_vectors(*leading: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(*leading, heads, out_channels // heads))

        self.lin_value: nn.Module = projection()
        self.lin_src = None if share_weights else projection()
        self.lin_dst = None if share_weights else projection()
        self.att_src = head_vectors()
        self.att_dst = head_vectors()
        self.att_relation: nn.Parameter | None = None
        self.relation: nn.Parameter | None = None  # W_r r for each relation, learnt directly
        if num_relations is not None:
            check_count("num_relations", num_relations)
            self.att_relation = head_vectors()
            self.relation = head_vectors(num_relations + int(add_self_loops))
        self.edge_dim = edge_dim
        if edge_dim is not None:
            self.edge_scores = EdgeScores(edge_dim, heads)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            if not name.startswith("edge_scores."):
                nn.init.xavier_uniform_(parameter.flatten(1))
        if self.edge_dim is not None:
            self.edge_scores.reset_parameters()

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor | Adjacency,
        edge_type: Tensor | None = None,
        return_attention_weights: bool = False,
        *,
        edge_attr: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, tuple[Tensor, Tensor]]:
        """Map ``x`` [N, in_channels] to [N, out_channels].

        ``edge_type`` [E] and ``edge_attr`` [E, edge_dim] follow ``edge_index``. With ``return_attention_weights`` the
        result is ``out, (edge_index, weights)``: the one-hop attention [E', H] of the edges in their
        given order, followed by any added self-loops.
        """
        check_features(x, self.in_channels)
        graph = as_adjacency(edge_index, x)
        attended = self.attend(Edges(graph, edge_type, edge_attr))
        adjacency = attended.adjacency
        hop: Any = self._modules.get("hop_0")
        if hop is not None:
            attended = attended._replace(mask=hop.mask(graph, adjacency))
        value, src_score, dst_score = in_chunks(self.project, x)
        out, weight = self.propagate(value, src_score, dst_score, attended)
        out = out.flatten(1)
        if hop is not None:
            hop.show_attention(weight, graph, adjacency)
            out = hop(out)
        if not return_attention_weights:
            return out
        assert adjacency.edge_id is not None
        order = adjacency.edge_id.argsort()
        return out, (adjacency.edge_index()[:, order], weight.T[order])

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """As in torch. Once PyG is loaded, the layer has a child for each hop, through which its explainers work."""
        if self.hops and "hop_0" not in self._modules and "torch_geometric.explain" in sys.modules:
            from magna_scale.nn.explaining import Hop

            self._modules.update({f"hop_{index}": Hop().train(self.training) for index in range(self.hops)})
        return super().named_modules(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        """Without those children, so that a pickle is the same with PyG and without."""
        children = {name: child for name, child in self._modules.items() if not name.startswith("hop_")}
        return {**super().__getstate__(), "_modules": children}

    def attend(self, edges: Edges) -> AttendedEdges:
        """The edges to attend to, with their relations and the scores of their features."""
        adjacency, relation = self.with_relations(edges.adjacency, edges.edge_type)
        features = check_edge_attr(edges.edge_attr, self.edge_dim, edges.adjacency.col)
        return AttendedEdges(adjacency, relation, None if features is None else self.edge_scores(features))

    @opaque
    def with_relations(self, graph: Adjacency, edge_type: Tensor | None) -> tuple[Adjacency, Tensor | None]:
        """The edges with any added self-loops, and the relation of each in their sorted order."""
        adjacency = graph.with_self_loops() if self.add_self_loops else graph
        if self.num_relations is None:
            if edge_type is not None:
                raise InputError("edge_type was given, but num_relations is None; set it to the number of types.")
            return adjacency, None
        if edge_type is None or edge_type.shape != (graph.num_edges,):
            raise InputError(
                f"num_relations is {self.num_relations}, so every edge needs a type; "
                f"pass an edge_type of shape [{graph.num_edges}]."
            )
        if edge_type.device != graph.col.device:
            raise InputError(f"edge_type is on {edge_type.device}; move it to {graph.col.device}, with the edges.")
        checked, limit = graph.checked_types or (None, 0)
        if checked is not edge_type or limit > self.num_relations:
            check_indices("edge_type", edge_type, self.num_relations, "relation")
        loops = edge_type.new_full((graph.num_nodes,), self.num_relations, dtype=torch.long)
        return adjacency, torch.cat([edge_type.long(), loops])[adjacency.edge_id]

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The part that treats each row alone: values [N, H, C], source and destination scores [N, H]."""
        value = self.lin_value(x)
        if self.lin_src is None or self.lin_dst is None:
            both = torch.cat([self._per_head(self.att_src), self._per_head(self.att_dst)], dim=1)
            src_score, dst_score = tanh_times(value, both).split(self.heads, dim=1)
        else:
            src_score = tanh_times(self.lin_src(x), self._per_head(self.att_src))
            dst_score = tanh_times(self.lin_dst(x), self._per_head(self.att_dst))
        return value.unflatten(1, (self.heads, -1)), src_score, dst_score

    def propagate(
        self, value: Tensor, src_score: Tensor, dst_score: Tensor, edges: AttendedEdges, heads: slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """The part that treats each head alone, for ``heads``: diffused values, and weights [H, E]."""
        adjacency = edges.adjacency
        weight = self.edge_weights(src_score, dst_score, edges, heads)
        if edges.mask is not None:
            weight = _masked(weight, edges.mask.to(weight.dtype), adjacency, self.add_self_loops)
        hops = partial(
            diffuse, weight=weight, adjacency=adjacency, hops=self.hops, alpha=self.alpha, backend=self.backend
        )
        if not self.degree_normalization:
            return hops(value), weight
        root = adjacency.degrees().to(weight.dtype).sqrt().to(value.dtype)[:, None, None]
        return hops(value / root) * root, weight

    def edge_weights(self, src_score: Tensor, dst_score: Tensor, edges: AttendedEdges, heads: slice) -> Tensor:
        """The one-hop attention [H, E] of ``heads``, which are the ones that ``edges.score`` has."""
        adjacency, relation, edge_score, _ = edges
        table = None
        table_row = relation
        if self.relation is not None and self.att_relation is not None:
            table = (self.relation.tanh() * self.att_relation).sum(-1)[:, heads] * self.attention_scale
        if edge_score is not None:
            assert adjacency.edge_id is not None
            own = torch.cat([edge_score, self.edge_scores.loop[:, heads]]).mul_(self.attention_scale)
            table_row = adjacency.edge_id.clamp(max=len(edge_score))  # added loops come after the given edges
            if table is not None and relation is not None:
                own = own.index_select(0, table_row) + table.index_select(0, relation)
                table_row = torch.arange(len(own), device=own.device)
            table = own
        return edge_softmax(
            src_score,
            dst_score,
            adjacency,
            table=table,
            table_row=table_row,
            negative_slope=self.negative_slope,
            top_k=self.top_k,
            edge_dropout=self.edge_dropout if self.training else 0.0,
            backend=self.backend,
        )

    def _per_head(self, vectors: Tensor) -> Tensor:
        """[H, C], scaled, as a block-diagonal [H C, H]: one product scores all heads with no [N, H, C] copy."""
        identity = torch.eye(self.heads, dtype=vectors.dtype, device=vectors.device) * self.attention_scale
        return (vectors[:, :, None] * identity[:, None, :]).flatten(0, 1)

    def __repr__(self) -> str:
        return (
            f"MAGNAConv({self.in_channels}, {self.out_channels}, "
            f"heads={self.heads}, hops={self.hops}, alpha={self.alpha})"
        )


def _masked(weight: Tensor, mask: Tensor, adjacency: Adjacency, looped: bool) -> Tensor:
    """``weight`` [H, E] times ``mask`` [E], summing to one again, so that a mask of 0 is an edge removed."""
    dst = adjacency.dst().long()
    weight = weight * mask
    totals = weight.new_zeros(len(weight), adjacency.num_nodes).index_add(1, dst, weight)
    weight = weight / totals.masked_fill(totals == 0, 1)[:, dst]
    if looped:
        return weight
    # Otherwise a node's only edge would weigh 1 under any mask but 0.
    return weight * mask.new_zeros(adjacency.num_nodes).scatter_reduce(0, dst, mask, "amax")[dst]


def check_width(name: str, width: int, heads: int) -> None:
    check_count(name, width)
    check_count("heads", heads)
    if width % heads:
        raise InputError(
            f"{name} is {width}, which {heads} heads do not divide; "
            f"set it to a multiple of {heads}, such as {width - width % heads + heads}."
        )


def check_features(x: Tensor, in_channels: int) -> None:
    if isinstance(x, tuple):
        raise InputError(
            "x is a pair of tensors, as between two node types, and MAGNA takes no bipartite graph, since it "
            "diffuses over several hops. Join the types with HeteroData.to_homogeneous(), and pass its edge_type."
        )
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise InputError("x is not a tensor of floats; convert it, as with torch.as_tensor(x).float().")
    if x.dim() != 2 or x.size(1) != in_channels:
        raise InputError(f"x has shape {list(x.shape)}; pass [N, {in_channels}], or change in_channels.")
