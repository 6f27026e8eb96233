"""How the steps of MAGNA's forward pass are carried out. ``MAGNA.run`` and ``Block.run`` say what they are.

Training takes all rows at once. Exact inference has a schedule of its own, which takes a chunk of rows or one head at a
time, and so does the analysis, which looks at the attention on the way.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar

from torch import Tensor, nn

from magna_scale.nn.conv import MAGNAConv
from magna_scale.nn.dense import in_chunks
from magna_scale.nn.edges import Edges

Rows = TypeVar("Rows")  # a row for each node, however the schedule holds them


class Schedule(Protocol[Rows]):
    def map_rows(self, function: Callable[..., Tensor], *inputs: Rows) -> Rows:
        """Apply a function that treats each row alone."""

    def convolve(self, conv: MAGNAConv, norm: nn.Module, x: Rows) -> tuple[Rows, Rows]:
        """``x``, to be used in its place from here on, and ``conv(norm(x))``."""

    def block(self, block: nn.Module, x: Rows, last: bool) -> Rows:
        """Run a block. After the last, only the wanted rows are needed."""

    def classify(self, classifier: nn.Module, x: Rows) -> Tensor:
        """The outputs of the wanted rows."""


class AllAtOnce:
    """Holds every row in one tensor, and calls the modules themselves, so that their hooks fire."""

    def __init__(self, edges: Edges, rows: int | None = None) -> None:
        """Only the first ``rows`` of the output are wanted, or all."""
        self.edges = edges
        self.rows = rows

    def map_rows(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return in_chunks(lambda *parts: (function(*parts),), *inputs)[0]

    def convolve(self, conv: MAGNAConv, norm: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        diffused = conv(norm(x), self.edges.adjacency, self.edges.edge_type, edge_attr=self.edges.edge_attr)
        return (x, diffused) if self.rows is None else (x[: self.rows], diffused[: self.rows])

    def block(self, block: nn.Module, x: Tensor, last: bool) -> Tensor:
        return block(x, self.edges, self.rows if last else None)

    def classify(self, classifier: nn.Module, x: Tensor) -> Tensor:
        return classifier(x)
