"""One MAGNA block: attention diffusion and a feed-forward layer, each normalised and with a residual."""

import torch.nn.functional as F
from torch import Tensor, nn

from magna_scale.adjacency import Adjacency
from magna_scale.nn.conv import MAGNAConv
from magna_scale.nn.dense import Linear
from magna_scale.nn.schedule import AllAtOnce, Rows, Schedule
from magna_scale.ops.dropout import Dropout


class MAGNABlock(nn.Module):
    """Wraps a convolution whose input and output are equally wide. The options are ``MAGNA``'s."""

    def __init__(
        self, conv: MAGNAConv, *, dropout: float, layer_norm: bool, feed_forward: bool, expansion: int
    ) -> None:
        super().__init__()
        channels = conv.out_channels
        norm = nn.LayerNorm if layer_norm else nn.Identity
        self.norm = norm(channels)
        self.conv = conv
        self.lin_out = Linear(channels, channels)
        self.dropout = Dropout(dropout)
        self.feed_forward = None
        if feed_forward:
            self.feed_forward = nn.Sequential(
                norm(channels),
                Linear(channels, expansion * channels),
                nn.ReLU(inplace=True),
                Linear(expansion * channels, channels),
            )

    def forward(self, x: Tensor, adjacency: Adjacency, edge_type: Tensor | None, rows: int | None = None) -> Tensor:
        """All rows of the output, or the first ``rows``."""
        return self.run(x, AllAtOnce(adjacency, edge_type, rows))

    def run(self, x: Rows, schedule: Schedule[Rows]) -> Rows:
        x, diffused = schedule.convolve(self.conv, self.norm, x)
        return schedule.map_rows(self.combine, x, diffused)

    def combine(self, x: Tensor, diffused: Tensor) -> Tensor:
        """Everything after the convolution, which treats each row alone."""
        x = x + self.dropout(self.lin_out(diffused))
        if self.feed_forward is None:
            return F.elu(x)
        return x + self.dropout(self.feed_forward(x))
