"""A PyG ``Data`` object as a source."""

import hashlib
from typing import TYPE_CHECKING

import numpy as np
import torch

from magna_scale.adjacency import check_edges, check_indices
from magna_scale.data.readers.splitting import hashed_split
from magna_scale.data.readers.tables.options import Tables
from magna_scale.data.schema import MOST_NAMES
from magna_scale.data.source import SPLITS, RawGraph
from magna_scale.errors import InputError

if TYPE_CHECKING:
    from torch_geometric.data import Data

MASKS = dict(zip(SPLITS, ("train_mask", "val_mask", "test_mask"), strict=True))


class DataSource:
    name = "graph"

    def __init__(self, data: "Data") -> None:
        self.graph = _convert(data)

    def download(self) -> None:
        """There is nothing to fetch."""

    def signature(self) -> list[object]:
        graph = self.graph
        arrays = [graph.features, graph.labels, graph.edges, *graph.splits.values(), graph.edge_types]
        return [[a.shape, hashlib.sha256(np.ascontiguousarray(a).data).hexdigest()] for a in arrays if a is not None]

    def read(self) -> RawGraph:
        return self.graph


def _convert(data: "Data") -> RawGraph:
    from torch_geometric.data import Data
    from torch_geometric.utils import is_undirected

    if not isinstance(data, Data) or data.y is None or data.edge_index is None:
        raise InputError("from_data takes one PyG Data with y and edge_index; for a HeteroData, use to_homogeneous().")
    x, y = data.x, data.y.cpu().squeeze(-1) if data.y.dim() == 2 else data.y.cpu()
    x = torch.empty(len(y), 0) if x is None else x.detach().cpu().to_dense().float()
    if x.dim() != 2 or y.shape != (len(x),):
        raise InputError(f"x has shape {list(x.shape)} and y {list(y.shape)}; pass [N, F] and one class for each node.")
    if y.is_floating_point() and not y.nan_to_num(-1).frac().eq(0).all():
        raise InputError("y holds fractions; pass class numbers, and -1 for a node without a label.")
    y = (y.nan_to_num(-1) if y.is_floating_point() else y).long().clamp(min=-1)
    if not 1 <= y.max() < MOST_NAMES:
        raise InputError(f"The highest class in y is {int(y.max())}; number 2 to {MOST_NAMES:,} classes from 0.")
    edges, types = data.edge_index.cpu(), data.get("edge_type")
    check_edges(edges, len(x))
    if types is not None:
        if types.shape != (edges.size(1),):
            raise InputError(f"edge_type has shape {list(types.shape)}; pass one type for each edge.")
        check_indices("edge_type", types := types.cpu(), MOST_NAMES, "relation")
    return RawGraph(
        features=x.numpy(),
        labels=y.numpy(),
        edges=edges.long().numpy().T,
        splits={split: (mask & (y >= 0).numpy()).nonzero()[0] for split, mask in _masks(data, len(x)).items()},
        num_classes=int(y.max()) + 1,
        directed=not is_undirected(edges.long(), types, len(x)),
        origin={"features": "x", "labels": "y", "edges": "edge_index", **MASKS},
        edge_types=None if types is None else types.long().numpy(),
        num_edge_types=0 if types is None else int(types.numpy().max(initial=0)) + 1,
        own=True,
    )


def _masks(data: "Data", num_nodes: int) -> dict[str, np.ndarray]:
    if not any(name in data for name in MASKS.values()):
        sides = hashed_split(range(num_nodes), Tables.split_seed, Tables.valid_share, Tables.test_share)
        return {split: sides == side for side, split in enumerate(SPLITS)}
    masks = {}
    for split, name in MASKS.items():
        mask = data.get(name, torch.zeros(num_nodes, dtype=torch.bool))
        if mask.dtype != torch.bool or mask.shape != (num_nodes,):
            raise InputError(
                f"{name} is {mask.dtype} of shape {list(mask.shape)}; pass one boolean for each node, "
                "such as one column of several splits."
            )
        masks[split] = mask.cpu().numpy()
    return masks
