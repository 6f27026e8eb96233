"""How the steps of MAGNA's forward pass are carried out. ``MAGNA.run`` and ``Block.run`` say what they are.

Training takes all rows at once. Exact inference has a schedule of its own, which takes a chunk of rows or one head at a
time, and so does the analysis, which looks at the attention on the way.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar

from torch import Tensor, nn

from magna_scale.nn.conv import MAGNAConv, given
from magna_scale.nn.dense import in_chunks
from magna_scale.ops.adjacency import Adjacency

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

    def __init__(
        self,
        adjacency: Adjacency,
        edge_type: Tensor | None,
        num_targets: int | None = None,
        edge_attr: Tensor | None = None,
    ) -> None:
        self.extras = given(edge_attr=edge_attr)
        self.adjacency, self.edge_type, self.num_targets = adjacency, edge_type, num_targets

    def map_rows(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return in_chunks(lambda *parts: (function(*parts),), *inputs)[0]

    def convolve(self, conv: MAGNAConv, norm: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        diffused = conv(norm(x), self.adjacency, self.edge_type, **self.extras)
        return (x, diffused) if self.num_targets is None else (x[: self.num_targets], diffused[: self.num_targets])

    def block(self, block: nn.Module, x: Tensor, last: bool) -> Tensor:
        return block(x, self.adjacency, self.edge_type, self.num_targets if last else None, **self.extras)

    def classify(self, classifier: nn.Module, x: Tensor) -> Tensor:
        return classifier(x)
