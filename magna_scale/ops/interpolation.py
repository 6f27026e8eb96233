"""Mapping values through piecewise linear curves, which are level beyond their first and last knots."""

import numpy as np
import torch
from torch import Tensor

from magna_scale.ops.native.jit import kernel

KNOTS = 32  # of each curve. A shorter one repeats its last


def interpolate(values: Tensor, curve: Tensor, knots: Tensor, levels: Tensor) -> Tensor:
    """``curve`` has, for each place of the last dimension, a row of ``knots`` and ``levels``, or −1 for no change.

    ``values`` may be overwritten.
    """
    if not values.is_cpu or values.requires_grad:
        return interpolate_reference(values, curve, knots, levels)
    values = values.contiguous()
    _interpolate(torch.atleast_2d(values).numpy(), curve.numpy(), knots.to(values.dtype).numpy(), levels.numpy())
    return values


def interpolate_reference(values: Tensor, curve: Tensor, knots: Tensor, levels: Tensor) -> Tensor:
    knots = knots.flatten().to(values.dtype)
    levels = levels.flatten()
    below = (curve.clamp(min=0) * KNOTS).expand_as(values)
    for step in (16, 8, 4, 2, 1):
        below = below + step * (knots[below + step] <= values)
    above = below + (below % KNOTS < KNOTS - 1)
    span = knots[above] - knots[below]
    share = ((values - knots[below]) / span.masked_fill(span == 0, 1)).clamp(0, 1)
    return torch.where(curve < 0, values, levels[below] + share * (levels[above] - levels[below]))


@kernel()
def _interpolate(values: np.ndarray, curves: np.ndarray, knots: np.ndarray, levels: np.ndarray) -> None:
    for row in range(len(values)):
        for column in range(len(curves)):
            curve = curves[column]
            if curve < 0:
                continue
            value = values[row, column]
            below = 0
            for step in (16, 8, 4, 2, 1):
                below += step * (knots[curve, below + step] <= value)
            above = min(below + 1, KNOTS - 1)
            span = knots[curve, above] - knots[curve, below]
            share = min(max((value - knots[curve, below]) / span, 0), 1) if span else 0
            values[row, column] = levels[curve, below] + share * (levels[curve, above] - levels[curve, below])
