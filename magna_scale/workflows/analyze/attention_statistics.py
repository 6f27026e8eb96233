"""Takes every measure of each head while exact inference holds it, so that one head's attention is in memory."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from magna_scale.nn.conv import MAGNAConv
from magna_scale.ops.adjacency import Adjacency
from magna_scale.workflows.analyze.attention import DiffusionRows, as_matrix
from magna_scale.workflows.analyze.measures import discrepancy, eigenvalues, spectrum_nodes


@dataclass
class Block:
    """An array for each head."""

    hops: int
    alpha: float
    discrepancies: list[np.ndarray] = field(default_factory=list)
    eigenvalues: list[np.ndarray] = field(default_factory=list)


class AttentionStatistics:
    def __init__(self, node: int | None) -> None:
        self.rows = None if node is None else DiffusionRows(node)
        self.blocks: dict[MAGNAConv, Block] = {}
        self.subgraph = np.empty(0, np.int64)

    def __call__(self, conv: MAGNAConv, adjacency: Adjacency, weight: Tensor) -> None:
        if not weight.isfinite().all():
            raise FloatingPointError
        attention = as_matrix(adjacency, weight)
        if not self.blocks:
            self.subgraph = spectrum_nodes(attention)
        block = self.blocks.setdefault(conv, Block(conv.hops, conv.alpha))
        block.discrepancies.append(discrepancy(attention))
        block.eigenvalues.append(eigenvalues(attention, self.subgraph))
        if self.rows is not None:
            self.rows.add(conv, adjacency, attention)
