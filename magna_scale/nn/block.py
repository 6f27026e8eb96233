"""MAGNA's blocks: the paper's, a shallow one for graphs with few labels, and a linear one."""

from abc import ABC, abstractmethod

import torch.nn.functional as F
from torch import Tensor, nn

from magna_scale.nn.conv import MAGNAConv
from magna_scale.nn.dense import Linear
from magna_scale.nn.edges import Edges
from magna_scale.nn.schedule import AllAtOnce, Rows, Schedule
from magna_scale.ops.dropout import Dropout


class Block(nn.Module, ABC):
    """Wraps a convolution whose input and output are equally wide."""

    norm: nn.Module
    conv: MAGNAConv

    def forward(self, x: Tensor, edges: Edges, rows: int | None = None) -> Tensor:
        """All rows of the output, or the first ``rows``."""
        return self.run(x, AllAtOnce(edges, rows))

    def run(self, x: Rows, schedule: Schedule[Rows]) -> Rows:
        x, diffused = schedule.convolve(self.conv, self.norm, x)
        return schedule.map_rows(self.combine, x, diffused)

    @abstractmethod
    def combine(self, x: Tensor, diffused: Tensor) -> Tensor:
        """Everything after the convolution, which treats each row alone."""


class MAGNABlock(Block):
    """Attention diffusion and a feed-forward layer, each normalised and with a residual. The options are ``MAGNA``'s.

    Both branches are multiplied by ``scale`` before they are added.
    """

    def __init__(
        self,
        conv: MAGNAConv,
        *,
        dropout: float,
        layer_norm: bool,
        feed_forward: bool,
        expansion: int,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        channels = conv.out_channels
        norm = nn.LayerNorm if layer_norm else nn.Identity
        self.norm = norm(channels)
        self.conv = conv
        self.lin_out = Linear(channels, channels)
        self.dropout = Dropout(dropout)
        self.scale = scale
        self.feed_forward = None
        if feed_forward:
            self.feed_forward = nn.Sequential(
                norm(channels),
                Linear(channels, expansion * channels),
                nn.ReLU(inplace=True),
                Linear(expansion * channels, channels),
            )

    def combine(self, x: Tensor, diffused: Tensor) -> Tensor:
        x = x.add(self.dropout(self.lin_out(diffused)), alpha=self.scale)
        if self.feed_forward is None:
            return F.elu(x)
        return x.add(self.dropout(self.feed_forward(x)), alpha=self.scale)


class ShallowBlock(Block):
    """Attention diffusion of the input as it is, and an ELU. It learns nothing but its attention.

    The result replaces the share ``scale`` of the input.
    """

    def __init__(self, conv: MAGNAConv, *, dropout: float, scale: float) -> None:
        super().__init__()
        conv.lin_value = nn.Identity()
        self.norm = nn.Identity()
        self.conv = conv
        self.dropout = Dropout(dropout)
        self.scale = scale

    def combine(self, x: Tensor, diffused: Tensor) -> Tensor:
        out = F.elu(diffused)
        return self.dropout(out if self.scale == 1 else x.lerp(out, self.scale))


class LinearBlock(Block):
    """Adds the diffusion of a linear map of the input."""

    def __init__(self, conv: MAGNAConv) -> None:
        super().__init__()
        self.norm = nn.Identity()
        self.conv = conv

    def combine(self, x: Tensor, diffused: Tensor) -> Tensor:
        return x + diffused
