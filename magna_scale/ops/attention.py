"""The attention-diffusion operation: its checks, its edge dropout and the choice of backend."""

import math
from numbers import Real

import torch
from torch import Tensor

from magna_scale.errors import InputError, check_choice, check_count, check_fraction
from magna_scale.ops.adjacency import Adjacency, as_adjacency
from magna_scale.ops.backends import BACKENDS, choose
from magna_scale.ops.dropout import survivors
from magna_scale.ops.native.jit import opaque


def attention_diffusion(
    value: Tensor,
    src_score: Tensor,
    dst_score: Tensor,
    edge_index: Tensor | Adjacency,
    *,
    hops: int = 6,
    alpha: float = 0.15,
    negative_slope: float = 0.2,
    edge_score: Tensor | None = None,
    top_k: int | None = None,
    edge_dropout: float = 0.0,
    backend: str = "auto",
) -> Tensor:
    """Diffuse ``value`` for K hops along softmax attention, head by head.

    An edge j → i scores ``LeakyReLU(src_score[j] + dst_score[i] + edge_score)``, A is the softmax of
    the scores into each node, and each hop is ``Z ← (1 − alpha) A Z + alpha value``. Edges count as
    given and none is added, so a node with no incoming edge gets ``alpha * value``.

    Args:
        value: [N, H, C].
        src_score: [N, H].
        dst_score: [N, H].
        edge_index: [2, E] with the sources in row 0, or an ``Adjacency``.
        hops: K.
        alpha: The share of ``value`` that each hop restores.
        negative_slope: The LeakyReLU's slope below zero.
        edge_score: [E, H], in the order of ``edge_index``.
        top_k: Keep this many of the best edges into each node, per head. The earlier edge wins a tie.
        edge_dropout: The chance of dropping an edge for a head, before top-k and the softmax.
            Self-loops are never dropped. Pass 0 when evaluating.
        backend: ``numba`` (CPU), ``triton`` (CUDA), ``reference`` (plain PyTorch), or ``auto`` for the fastest.

    Returns:
        [N, H, C], in the dtype of ``value``. Half-precision inputs are summed in float32.
    """
    check_options(hops, alpha, negative_slope, top_k, edge_dropout, backend)
    if value.dim() != 3 or not value.is_floating_point():
        raise InputError(f"value is {value.dtype} of shape {list(value.shape)}; pass floats of [N, H, C].")
    adjacency = as_adjacency(edge_index, value)
    num_nodes, heads, _ = value.shape
    _check_score("src_score", src_score, [num_nodes, heads], value.device)
    _check_score("dst_score", dst_score, [num_nodes, heads], value.device)
    if edge_score is not None:
        _check_score("edge_score", edge_score, [adjacency.num_edges, heads], value.device)
        assert adjacency.edge_id is not None
    dtype = _summing_dtype(value)
    weight = edge_softmax(
        src_score.to(dtype),
        dst_score,
        adjacency,
        table=edge_score,
        table_row=None if edge_score is None else adjacency.edge_id,
        negative_slope=negative_slope,
        top_k=top_k,
        edge_dropout=edge_dropout,
        backend=backend,
    )
    return diffuse(value, weight, adjacency, hops=hops, alpha=alpha, backend=backend)


@opaque
def edge_softmax(
    src_score: Tensor,
    dst_score: Tensor,
    adjacency: Adjacency,
    *,
    table: Tensor | None,
    table_row: Tensor | None,
    negative_slope: float,
    top_k: int | None,
    edge_dropout: float,
    backend: str,
) -> Tensor:
    """Attention weights [H, E] in the adjacency's order. Edge e's own term is ``table[table_row[e]]``."""
    dtype = _summing_dtype(src_score)
    keep = _surviving_edges(adjacency, src_score.size(1), edge_dropout) if edge_dropout > 0 else None
    return choose(backend, src_score.device, dtype).edge_softmax(
        src_score.to(dtype),
        dst_score.to(dtype),
        None if table is None else table.to(dtype),
        table_row,
        keep,
        adjacency,
        float(negative_slope),
        min(int(top_k or 0), adjacency.num_edges),
    )


@opaque
def diffuse(value: Tensor, weight: Tensor, adjacency: Adjacency, *, hops: int, alpha: float, backend: str) -> Tensor:
    """K hops of ``value`` [N, H, C] along ``weight`` [H, E]."""
    weight = weight.to(_summing_dtype(value))
    return choose(backend, value.device, weight.dtype).diffuse(value, weight, adjacency, int(hops), float(alpha))


def check_options(
    hops: int, alpha: float, negative_slope: float, top_k: int | None, edge_dropout: float, backend: str
) -> None:
    check_count("hops", hops, minimum=0)
    check_fraction("alpha", alpha)
    if not isinstance(negative_slope, Real) or not math.isfinite(negative_slope):
        raise InputError(f"negative_slope is {negative_slope!r}; set it to a finite number, such as 0.2.")
    if top_k is not None:
        check_count("top_k", top_k)
    check_fraction("edge_dropout", edge_dropout)
    check_choice("backend", backend, BACKENDS)


def _check_score(name: str, score: Tensor, shape: list[int], device: torch.device) -> None:
    if list(score.shape) != shape or score.device != device:
        raise InputError(
            f"{name} has shape {list(score.shape)} on {score.device}; to match value and the edges, "
            f"pass {shape} on {device}."
        )


def _summing_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _surviving_edges(adjacency: Adjacency, heads: int, edge_dropout: float) -> Tensor:
    """[H, E] bool. Drawn here, so that one seed drops the same edges on every backend."""
    drawn = survivors((heads, adjacency.num_edges), edge_dropout, adjacency.col.device)
    return drawn | (adjacency.col == adjacency.dst())
