"""A PyG ``Data`` or ``HeteroData`` as a source."""

import hashlib
import logging
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from magna_scale.errors import InputError, listing
from magna_scale.graph.encoding import Encoding
from magna_scale.graph.scratch import Scratch
from magna_scale.graph.source import RawGraph
from magna_scale.readers.pyg_fields import convert, unused_fields
from magna_scale.readers.pyg_hetero import convert_typed, convert_typed_like
from magna_scale.readers.pyg_splits import split_fields
from magna_scale.readers.tables.options import DEFAULT_TABLES, HASH_KEYS, Tables

if TYPE_CHECKING:
    from torch_geometric.data import Data

log = logging.getLogger(__name__)

OBEYED_KEYS = *HASH_KEYS, "unlabelled"  # of data.tables


class DataSource:
    name = "graph"

    def __init__(
        self,
        data: "Data",
        task: str | None = None,
        edge_features: bool = True,
        sparse: bool = True,
        tables: Tables = DEFAULT_TABLES,
    ) -> None:
        _check_keys(data, tables)
        if _has_types(data):
            self.graph = convert_typed(data, task or "multiclass", edge_features, sparse, tables)
        else:
            self.graph = convert(data, task or "multiclass", edge_features, None if sparse else (), tables)
        self.graph.table_keys = tables.changes()
        unused = sorted({name for store in data.stores for name in unused_fields(store, edge_features)})
        if unused:
            log.warning("Fields of the Data that are not used: %s.", listing(unused))
            self.graph.notes.append(f"Fields not used: {listing(unused)}")

    def download(self) -> None:
        """There is nothing to fetch."""

    def signature(self) -> list[object]:
        graph = self.graph
        arrays: list = [
            graph.features,
            graph.labels,
            graph.edges,
            *graph.splits.values(),
            graph.edge_types,
            graph.offsets,
        ]
        arrays += [array for block in graph.sparse for array in (block.indptr, block.indices, block.data, block.shape)]
        given = [np.ascontiguousarray(array) for array in [*arrays, graph.edge_attr] if array is not None]
        hashes: list[object] = [[array.shape, hashlib.sha256(array.data).hexdigest()] for array in given]
        if graph.node_type is not None:
            hashes += [graph.node_types, graph.relations, np.bincount(graph.node_type).tolist()]
        if graph.table_keys:
            hashes.append(graph.table_keys)
        if graph.task != "multiclass":
            hashes.append(graph.task)
        return hashes

    def read(self, scratch: Scratch) -> RawGraph:
        return self.graph


def encoded_like(data: "Data", encoding: Encoding, tables: Tables, labelled: bool) -> RawGraph:
    """``data`` under a checkpoint's classes and relations. Without ``labelled``, its labels are not read."""
    if encoding.schema is not None:  # y then numbers the classes, which that key names
        tables = replace(tables, unlabelled=None)
    if _has_types(data):
        graph = convert_typed_like(data, encoding, tables, labelled)
    elif encoding.node_types:
        raise InputError("The checkpoint was trained on a graph with node types; pass a HeteroData, or its tables.")
    else:
        edge_features = encoding.edge_dim is not None
        widths = encoding.sparse_widths
        graph = convert(data, encoding.task_name, edge_features, widths, tables, labelled, 0, encoding.task.width)
    if graph.edge_types is not None and encoding.fitted and encoding.num_relations is None:
        raise InputError("The checkpoint was trained without edge types; leave edge_type out of the Data.")
    if graph.task == "multiclass" and graph.num_classes > (encoding.num_classes or graph.num_classes):
        raise InputError(
            f"The checkpoint knows {encoding.num_classes} classes, and graph has {graph.num_classes}; "
            "number y as the predictor's classes are."
        )
    schema = encoding.schema
    if schema is not None:
        graph.schema = schema
        graph.directed = graph.directed and tables.directed
        if tables.fill_gaps and graph.features.shape[1] == len(schema["means"]):
            fill = np.array(schema["means"]) * (tables.fill_gaps == "mean")
            fill -= 0 if graph.offsets is None else graph.offsets
            given = np.asarray(graph.features)
            graph.features = np.where(np.isnan(given), fill.astype(np.float32), given)
    if not encoding.use_features:
        graph.drop_features()
    graph.directed |= encoding.direction_as_relation  # even if every edge happens to be listed both ways
    return graph


def is_scaled(data: "Data") -> bool:
    """Whether ``GraphDataModule.to_data`` has marked its features as no longer raw."""
    return getattr(data, "scaled", False) is True


def check_not_scaled_twice(scaled: bool, trained: Encoding) -> None:
    if scaled and trained.scales:
        raise InputError(
            "This Data comes from to_data, which scaled it, and would be scaled again; pass the raw features."
        )


def _check_keys(data: "Data", tables: Tables) -> None:
    given_split = [name for store in getattr(data, "stores", []) for name in split_fields(store)]
    for key in tables.changes():
        if key not in OBEYED_KEYS:
            raise InputError(f"data.tables.{key} is for tables, and a Data takes only {listing(OBEYED_KEYS)}; drop it.")
        if key in HASH_KEYS and given_split:
            raise InputError(f"data.tables.{key} has no effect, since {given_split[0]} decides the split; drop either.")


def _has_types(data: object) -> bool:
    from torch_geometric.data import HeteroData

    return isinstance(data, HeteroData)
