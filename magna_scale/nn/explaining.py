"""What PyG's explainers look for in a network: a ``MessagePassing`` module for each hop, to hand their masks to.

MAGNAConv is no such module, and imports this file only once something else has imported PyG, which takes seconds.
"""

from collections import OrderedDict

from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

from magna_scale.errors import InputError
from magna_scale.ops.adjacency import Adjacency


class Hop(MessagePassing):
    """It computes nothing, so it skips PyG's constructor, which generates code."""

    explain: bool | None = None  # in the place of PyG's property
    flow = "source_to_target"
    aggr_module = None

    def __init__(self) -> None:
        nn.Module.__init__(self)
        self._edge_mask: Tensor | None = None
        self._apply_sigmoid = True
        self._message_forward_hooks: OrderedDict = OrderedDict()

    def __setattr__(self, name: str, value: object) -> None:
        if name == "explain_message":
            raise InputError("MAGNA makes no message for each edge, which this explainer needs; use GNNExplainer.")
        super().__setattr__(name, value)

    def forward(self, out: Tensor) -> Tensor:
        """PGExplainer takes a layer's output from a hook on this."""
        return out

    def mask(self, graph: Adjacency, attended: Adjacency) -> Tensor | None:
        """The explainer's mask of ``graph``'s edges, in the order of ``attended``, whose added self-loops get 1."""
        mask = self._edge_mask
        if not self.explain or mask is None:
            return None
        if mask.shape != (graph.num_edges,) or attended.edge_id is None:
            raise InputError(
                f"The edge mask has shape {list(mask.shape)}, and MAGNA's layer has {graph.num_edges} edges; "
                "give it the edge_index that the explainer has."
            )
        mask = mask.sigmoid() if self._apply_sigmoid else mask
        return nn.functional.pad(mask, (0, graph.num_nodes), value=1.0)[attended.edge_id]

    def show_attention(self, weight: Tensor, graph: Adjacency, attended: Adjacency) -> None:
        """To AttentionExplainer's hooks, as [E, H] in the order of the given edges."""
        for hook in self._message_forward_hooks.values():
            alpha = weight.new_zeros(graph.num_edges + graph.num_nodes, len(weight))
            alpha[attended.edge_id] = weight.T
            hook(self, ({"alpha": alpha[: graph.num_edges]},), None)
