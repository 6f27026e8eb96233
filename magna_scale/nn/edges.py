"""A graph's edges as one argument."""

from typing import NamedTuple

from torch import Tensor

from magna_scale.ops.adjacency import Adjacency


class Edges(NamedTuple):
    """The edges as they were given. Their types and features follow the order of the given ``edge_index``."""

    adjacency: Adjacency
    edge_type: Tensor | None = None
    edge_attr: Tensor | None = None


class AttendedEdges(NamedTuple):
    """The edges that a convolution attends to, with any self-loops that it adds."""

    adjacency: Adjacency
    relation: Tensor | None = None  # [E], in the sorted order
    score: Tensor | None = None  # what the given edges' features add to each head's score, in their given order
    mask: Tensor | None = None  # [E], an explainer's, in the sorted order


def edge_keywords(edge_type: Tensor | None, edge_attr: Tensor | None) -> dict[str, Tensor]:
    """Those that a graph has, under PyG's names. A network for plain graphs need not take the others."""
    keywords = {"edge_type": edge_type, "edge_attr": edge_attr}
    return {name: value for name, value in keywords.items() if value is not None}
