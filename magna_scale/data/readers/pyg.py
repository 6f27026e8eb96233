"""A PyG ``Data`` object as a source."""

import hashlib
import logging
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from magna_scale.adjacency import check_edges, check_indices
from magna_scale.data.encoding import Encoding
from magna_scale.data.offsets import subtract_offsets
from magna_scale.data.readers.splitting import hashed_split
from magna_scale.data.readers.tables.options import Tables
from magna_scale.data.schema import MOST_NAMES
from magna_scale.data.source import SPLITS, RawGraph, split_warnings
from magna_scale.errors import InputError, listing

if TYPE_CHECKING:
    from torch_geometric.data import Data

MASKS = dict(zip(SPLITS, ("train_mask", "val_mask", "test_mask"), strict=True))
FIELDS = "x", "y", "edge_index", "edge_type", *MASKS.values()

log = logging.getLogger(__name__)


class DataSource:
    name = "graph"

    def __init__(self, data: "Data") -> None:
        self.graph = _convert(data)
        if unused := _unused_fields(data):
            log.warning("Warning: fields of the Data that are not used: %s.", listing(unused))
            self.graph.notes.append(f"Fields not used: {listing(unused)}")
        for note in split_warnings(self.graph.labels, self.graph.splits["train"], range(self.graph.num_classes)):
            log.warning("%s.", note)

    def download(self) -> None:
        """There is nothing to fetch."""

    def signature(self) -> list[object]:
        graph = self.graph
        arrays = [graph.features, graph.labels, graph.edges, *graph.splits.values(), graph.edge_types, graph.offsets]
        return [[a.shape, hashlib.sha256(np.ascontiguousarray(a).data).hexdigest()] for a in arrays if a is not None]

    def read(self, scratch: Path) -> RawGraph:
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
            fill = np.array(schema["means"]) * (tables.fill_gaps == "mean")
            fill -= 0 if graph.offsets is None else graph.offsets
            graph.features = np.where(np.isnan(graph.features), fill.astype(np.float32), graph.features)
    if not encoding.use_features:
        graph.features, graph.offsets = graph.features[:, :0], None
    graph.directed |= encoding.direction_as_relation  # even if every edge happens to be listed both ways
    return graph


def _labels(y: Tensor, fewest_classes: int) -> Tensor:
    y = y.squeeze(-1) if y.dim() == 2 else y
    if y.is_floating_point() and not y.nan_to_num(-1).frac().eq(0).all():
        raise InputError("y holds fractions; pass class numbers, and -1 for a node without a label.")
    y = (y.nan_to_num(-1) if y.is_floating_point() else y).long().clamp(min=-1)
    if (classes := int(y.numpy().max(initial=-1)) + 1) and not fewest_classes <= classes <= MOST_NAMES:
        raise InputError(
            f"The highest class in y is {classes - 1}; number 2 to {MOST_NAMES:,} classes from 0, or leave y out."
        )
    if fewest_classes and len(used := y[y >= 0].unique()) == 1:
        raise InputError(
            f"y holds only one class, {int(used)}, since a negative y is no label. Number the classes from 0, "
            "as with (y > 0).long() for labels of -1 and +1."
        )
    return y


def _plain(name: str, value: object) -> Tensor:
    """Dense, on the CPU, and of a type that NumPy and all of torch's functions take."""
    if not isinstance(value, Tensor):
        raise InputError(f"{name} is a {type(value).__name__}; pass a tensor, as from torch.as_tensor.")
    if value.is_complex() or value.is_quantized or value.is_nested or value.is_meta:
        raise InputError(f"{name} is no plain tensor of real numbers; convert it to one.")
    if name == "edge_index" and value.layout != torch.strided:
        raise InputError("edge_index is a sparse matrix; convert it with torch_geometric.utils.to_edge_index.")
    tensor: Tensor = getattr(value, "as_tensor", lambda: value)().detach().cpu().to_dense()  # EdgeIndex has that
    if tensor.is_floating_point():
        return tensor if tensor.dtype == torch.float64 else tensor.float()
    return tensor.long() if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) else tensor


def _unused_fields(data: "Data") -> list[str]:
    return sorted(name for name, value in data.to_dict().items() if name not in FIELDS and hasattr(value, "shape"))


def _convert(data: "Data", labelled: bool = True, fewest_classes: int = 2) -> RawGraph:
    from torch_geometric.data import Data
    from torch_geometric.utils import is_undirected

    if not isinstance(data, Data) or data.edge_index is None:
        raise InputError("The graph must be one PyG Data with an edge_index; for a HeteroData, use to_homogeneous().")
    wanted = [name for name in FIELDS if data.get(name) is not None and (labelled or name != "y")]
    fields = {name: _plain(name, data[name]) for name in wanted}
    if "y" in fields:
        y = _labels(fields["y"], fewest_classes)
    else:
        y = torch.full([len(fields["x"]) if "x" in fields else data.num_nodes or 0], -1)
    x = fields.get("x", torch.empty(len(y), 0))
    if x.dim() != 2 or y.shape != (len(x),) or not len(x):
        raise InputError(f"x has shape {list(x.shape)} and y {list(y.shape)}; pass [N, F] and one class for each node.")
    features, offsets = x.float().numpy(), None
    if x.dtype != torch.float32:
        offsets = subtract_offsets(features, lambda columns: x[:, columns].double().numpy())
    edges, types = fields["edge_index"], fields.get("edge_type")
    check_edges(edges, len(x))
    if types is not None:
        if types.shape != (edges.size(1),):
            raise InputError(f"edge_type has shape {list(types.shape)}; pass one type for each edge.")
        check_indices("edge_type", types, MOST_NAMES, "relation")
    return RawGraph(
        features=features,
        offsets=offsets,
        labels=y.numpy(),
        edges=edges.long().numpy().T,
        splits=_splits(fields, (y >= 0).numpy()),
        num_classes=int(y.max()) + 1,
        directed=not is_undirected(edges.long(), types, len(x)),
        origin={"features": "x", "labels": "y", "edges": "edge_index", **MASKS},
        edge_types=None if types is None else types.long().numpy(),
        num_edge_types=0 if types is None else int(types.numpy().max(initial=0)) + 1,
        own=True,
    )


def _splits(fields: dict[str, Tensor], labelled: np.ndarray) -> dict[str, np.ndarray]:
    masks = _masks(fields, len(labelled)) if labelled.any() else dict.fromkeys(SPLITS, labelled)
    return {split: (mask & labelled).nonzero()[0] for split, mask in masks.items()}


def _masks(fields: dict[str, Tensor], num_nodes: int) -> dict[str, np.ndarray]:
    if not any(name in fields for name in MASKS.values()):
        sides = hashed_split(range(num_nodes), Tables.split_seed, Tables.valid_share, Tables.test_share)
        return {split: sides == side for side, split in enumerate(SPLITS)}
    masks = {}
    for split, name in MASKS.items():
        mask = fields.get(name, torch.zeros(num_nodes, dtype=torch.bool))
        if mask.dtype not in (torch.bool, torch.uint8) or mask.shape != (num_nodes,):
            raise InputError(
                f"{name} is {mask.dtype} of shape {list(mask.shape)}; pass one boolean for each node, "
                "such as one column of several splits."
            )
        masks[split] = mask.bool().numpy()
    return masks
