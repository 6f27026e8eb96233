"""A PyG ``Data`` object as a source."""

import hashlib
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from magna_scale.adjacency import check_edges, check_indices
from magna_scale.data.encoding import Encoding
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


def encoded_like(data: "Data", encoding: Encoding, tables: Tables, labelled: bool) -> RawGraph:
    """``data`` under a checkpoint's classes and relations. Without ``labelled``, its labels are not read."""
    graph = _convert(data, labelled, fewest_classes=0)
    if graph.edge_types is not None and encoding.fitted and encoding.num_relations is None:
        raise InputError("The checkpoint was trained without edge types; leave edge_type out of the Data.")
    if graph.num_classes > (encoding.num_classes or graph.num_classes):
        raise InputError(
            f"The checkpoint knows {encoding.num_classes} classes, and graph has {graph.num_classes}; "
            "number y as the predictor's classes are."
        )
    if (schema := encoding.schema) is not None:
        graph.schema, graph.directed = schema, graph.directed and tables.directed
        if tables.fill_gaps and graph.features.shape[1] == len(schema["means"]):
            fill = np.array(schema["means"], np.float32) * (tables.fill_gaps == "mean")
            graph.features = np.where(np.isnan(graph.features), fill, graph.features)
    if not encoding.use_features:
        graph.features = graph.features[:, :0]
    graph.directed |= encoding.direction_as_relation  # even if every edge happens to be listed both ways
    return graph


def _labels(y: Tensor, fewest_classes: int) -> Tensor:
    y = y.cpu().squeeze(-1) if y.dim() == 2 else y.cpu()
    if y.is_floating_point() and not y.nan_to_num(-1).frac().eq(0).all():
        raise InputError("y holds fractions; pass class numbers, and -1 for a node without a label.")
    y = (y.nan_to_num(-1) if y.is_floating_point() else y).long().clamp(min=-1)
    if (classes := int(y.numpy().max(initial=-1)) + 1) and not fewest_classes <= classes <= MOST_NAMES:
        raise InputError(
            f"The highest class in y is {classes - 1}; number 2 to {MOST_NAMES:,} classes from 0, or leave y out."
        )
    return y


def _convert(data: "Data", labelled: bool = True, fewest_classes: int = 2) -> RawGraph:
    from torch_geometric.data import Data
    from torch_geometric.utils import is_undirected

    if not isinstance(data, Data) or data.edge_index is None:
        raise InputError("The graph must be one PyG Data with an edge_index; for a HeteroData, use to_homogeneous().")
    for name in ("x", "y", "edge_index", "edge_type", *MASKS.values()):
        if not isinstance(value := data.get(name), Tensor | None) and (labelled or name != "y"):
            raise InputError(f"{name} is a {type(value).__name__}; pass a tensor, as from torch.as_tensor.")
    x = None if data.x is None else data.x.detach().cpu().to_dense().float()
    if data.y is not None and labelled:
        y = _labels(data.y, fewest_classes)
    else:
        y = torch.full([data.num_nodes or 0 if x is None else len(x)], -1)
    x = torch.empty(len(y), 0) if x is None else x
    if x.dim() != 2 or y.shape != (len(x),) or not len(x):
        raise InputError(f"x has shape {list(x.shape)} and y {list(y.shape)}; pass [N, F] and one class for each node.")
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
        splits=_splits(data, (y >= 0).numpy()),
        num_classes=int(y.max()) + 1,
        directed=not is_undirected(edges.long(), types, len(x)),
        origin={"features": "x", "labels": "y", "edges": "edge_index", **MASKS},
        edge_types=None if types is None else types.long().numpy(),
        num_edge_types=0 if types is None else int(types.numpy().max(initial=0)) + 1,
        own=True,
    )


def _splits(data: "Data", labelled: np.ndarray) -> dict[str, np.ndarray]:
    masks = _masks(data, len(labelled)) if labelled.any() else dict.fromkeys(SPLITS, labelled)
    return {split: (mask & labelled).nonzero()[0] for split, mask in masks.items()}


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
