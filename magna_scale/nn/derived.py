"""Inputs that follow from the edges: counts of a node's edges, and its position. Attention gives means, and no counts.

They are the last columns of x. A graph's batches have them, and a trained network adds them to an x that does not.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from magna_scale.errors import InputError
from magna_scale.ops.adjacency import Adjacency, check_indices
from magna_scale.ops.counting import Bins, log_counts

INTEGERS = ("relation_column", "first_bin", "knot_starts", "kept")
REMEDY = "take x and the edges from predictor.to_data(graph)"


class EdgeCounts:
    """A fitted way to count. Its state has the fields of ``Bins``, and:

    kept: The columns that varied in training.
    mean, std: By which those are standardised.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.state: dict[str, np.ndarray] = {
            name: np.array(values, np.int64 if name in INTEGERS else np.float32) for name, values in state.items()
        }
        self.bins = Bins(*(self.state[name] for name in Bins._fields))

    def __call__(
        self, rowptr: np.ndarray, col: np.ndarray, first: int, relations: np.ndarray | None, rows: np.ndarray | None
    ) -> np.ndarray:
        """A row for each node. The arguments are those of ``log_counts``, and ``rows`` are scaled."""
        counts = log_counts(self.bins, rowptr, col, first, relations, rows)
        return (counts[:, self.state["kept"]] - self.state["mean"]) / self.state["std"]


def with_derived(
    x: Tensor, graph: Adjacency, edge_type: Tensor | None, edge_attr: Tensor | None, tensors: Mapping[str, Tensor]
) -> Tensor:
    """``x`` with those columns. ``tensors`` are a scaler's, and ``edge_attr`` is scaled."""
    graph = graph.to("cpu")
    blocks = []
    state = {name.removeprefix("counts_"): each.numpy() for name, each in tensors.items() if name.startswith("counts_")}
    if state:
        blocks.append(torch.from_numpy(_counted(EdgeCounts(state), graph, edge_type, edge_attr)))
    if "positions" in tensors:
        if edges_checksum(graph.rowptr.numpy()) != tensors["positions_edges"].item():
            raise InputError(f"The network takes positions in the training graph, and these are other edges; {REMEDY}.")
        blocks.append(tensors["positions"].float())
    derived = torch.cat(blocks, dim=1).to(x.device, x.dtype)
    if x.layout == torch.strided:
        return torch.cat([x, derived], dim=1)
    return torch.cat([x.to_sparse_coo(), derived.to_sparse_coo()], dim=1).coalesce()


def edges_checksum(rowptr: np.ndarray) -> int:
    """Of each node's number of edges."""
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(rowptr, np.int64).data) >> 1


def _counted(counts: EdgeCounts, graph: Adjacency, edge_type: Tensor | None, edge_attr: Tensor | None) -> np.ndarray:
    assert graph.edge_id is not None
    order = np.lexsort((graph.col.numpy(), graph.dst().numpy()))
    given = graph.edge_id.numpy()[order]
    relations = rows = None
    if edge_type is not None and edge_type.shape == given.shape:  # the network itself refuses what does not fit
        check_indices("edge_type", edge_type, len(counts.bins.first_bin), "relation")
        relations = edge_type.long().cpu().numpy()[given]
    if edge_attr is not None and edge_attr.shape == (len(given), len(counts.bins.knot_starts) - 1):
        rows = edge_attr.detach().float().cpu().numpy()[given]
    return counts(graph.rowptr.numpy(), graph.col.numpy()[order], 0, relations, rows)
