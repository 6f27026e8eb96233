"""The kernels of one hop, forward and backward, on one tile of channels. Weights are [E, heads of the tile]."""

import numpy as np
from numba import prange

from magna_scale.native.jit import kernel
from magna_scale.ops.cpu import simd

LOOKAHEAD = 16  # edges between asking for a row and reading it


@kernel(parallel=True)
def hop(
    shares: np.ndarray,
    rowptr: np.ndarray,
    col: np.ndarray,
    weight: np.ndarray,
    alpha: float,
    start: np.ndarray,
    state: np.ndarray,
    out: np.ndarray,
    channel: int,
    tile: np.ndarray,
) -> None:
    """``out = (1 − alpha) A state + alpha start``."""
    for share in prange(len(shares) - 1):
        final = len(col) - 1
        for node in range(shares[share], shares[share + 1]):
            total = simd.zeros(state, tile)
            for edge in range(rowptr[node], rowptr[node + 1]):
                simd.prefetch(state, col[np.uint64(min(edge + LOOKAHEAD, final))], channel, tile)
                at = np.uint64(edge)  # unsigned, so that numba does not test for an index from the end
                total = simd.add_weighted(weight, at, simd.load(state, col[at], channel, tile), total)
            restart = simd.scale(alpha, simd.load(start, node, channel, tile))
            simd.store(out, node, channel, simd.add(simd.scale(1 - alpha, total), restart))


@kernel(parallel=True)
def hop_backward(
    shares: np.ndarray,
    colptr: np.ndarray,
    row: np.ndarray,
    weight: np.ndarray,
    grad_weight: np.ndarray,
    alpha: float,
    grad: np.ndarray,
    state: np.ndarray,
    restarts: np.ndarray,
    channel: int,
    tile: np.ndarray,
) -> None:
    """From ``grad``, the gradient of a hop's output, to those of its weights and of ``state``, its input.

    The first is added to ``grad_weight``, the second replaces ``state``, and ``alpha grad`` is added to ``restarts``.
    Edges come sorted by source, so a thread writes only to its own rows and edges.
    """
    for share in prange(len(shares) - 1):
        final = len(row) - 1
        for node in range(shares[share], shares[share + 1]):
            sent, total = simd.scale(1 - alpha, simd.load(state, node, channel, tile)), simd.zeros(state, tile)
            for edge in range(colptr[node], colptr[node + 1]):
                simd.prefetch(grad, row[np.uint64(min(edge + LOOKAHEAD, final))], channel, tile)
                at = np.uint64(edge)
                received = simd.load(grad, row[at], channel, tile)
                total = simd.add_weighted(weight, at, received, total)
                simd.add_dots(grad_weight, at, received, sent)
            simd.store(state, node, channel, simd.scale(1 - alpha, total))
            restart = simd.scale(alpha, simd.load(grad, node, channel, tile))
            simd.store(restarts, node, channel, simd.add(simd.load(restarts, node, channel, tile), restart))


@kernel(parallel=True)
def sort_weights(position: np.ndarray, weight: np.ndarray, out: np.ndarray, grad: np.ndarray) -> None:
    """``out = weight[position]``, and ``grad = 0``."""
    for edge in prange(len(position)):
        for head in range(weight.shape[1]):
            out[edge, head] = weight[np.uint64(position[edge]), head]
            grad[edge, head] = 0


@kernel(parallel=True)
def unsort_gradient(position: np.ndarray, grad: np.ndarray, out: np.ndarray) -> None:
    """``out[:, position] = gradᵀ``."""
    for edge in prange(len(position)):
        for head in range(grad.shape[1]):
            out[head, np.uint64(position[edge])] = grad[edge, head]
