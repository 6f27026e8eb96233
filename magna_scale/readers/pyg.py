"""A PyG ``Data`` or ``HeteroData`` as a source."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from magna_scale.errors import InputError, listing
from magna_scale.graph.encoding import Encoding
from magna_scale.graph.schema import Schema
from magna_scale.graph.source import RawGraph
from magna_scale.readers.memory import MemorySource
from magna_scale.readers.pyg_fields import convert, unused_fields
from magna_scale.readers.pyg_hetero import convert_typed, convert_typed_like
from magna_scale.readers.pyg_splits import SPLIT_OF_FIELD, split_fields
from magna_scale.readers.tables.options import DEFAULT_TABLES, HASH_KEYS, Tables

if TYPE_CHECKING:
    from torch_geometric.data import Data

log = logging.getLogger(__name__)

OBEYED_KEYS = *HASH_KEYS, "unlabelled"  # of data.tables


class DataSource(MemorySource):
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
        graph.keeps_repeats = schema.get("keeps_repeats", False)
        graph.directed = graph.directed and tables.directed
        if not graph.node_types:
            graph.features = _with_gaps_filled(graph, schema, tables)
    if not encoding.use_features:
        graph.drop_features()
    graph.directed |= encoding.direction_as_relation  # even if every edge happens to be listed both ways
    return graph


def _with_gaps_filled(graph: RawGraph, schema: Schema, tables: Tables) -> np.ndarray:
    """NaN counts as a gap of the table's column. Such a graph need not have the features that mark the gaps."""
    features = np.array(graph.features)
    states = schema["features"]
    ends = np.cumsum([0, *(each["width"] for each in states)])
    marks = np.array([end - 1 for end, each in zip(ends[1:], states, strict=True) if each.get("marks_gaps")], int)
    places = marks - np.arange(len(marks))
    offsets = np.zeros(features.shape[1], np.float32) if graph.offsets is None else graph.offsets
    if len(marks) and features.shape[1] == ends[-1] - len(marks):
        features = np.insert(features, places, 0, axis=1)
        offsets = np.insert(offsets, places, 0)
        graph.offsets = offsets if offsets.any() else None
    for start, state in zip(ends, states if features.shape[1] == ends[-1] else (), strict=False):
        columns = slice(start, start + len(state.get("fill", ())))
        gaps = np.isnan(features[:, columns])
        fill = np.array(state.get("fill", ())) * (tables.fill_gaps != "zero") - offsets[columns]
        features[:, columns] = np.where(gaps, fill, features[:, columns])
        if state.get("marks_gaps"):
            features[gaps.any(axis=1), columns.stop] = 1
    return features


def _check_keys(data: "Data", tables: Tables) -> None:
    given_split = [name for store in getattr(data, "stores", []) for name in split_fields(store)]
    for key in tables.changes():
        if key not in OBEYED_KEYS:
            raise InputError(f"data.tables.{key} is for tables, and a Data takes only {listing(OBEYED_KEYS)}; drop it.")
        if key in HASH_KEYS and {*map(SPLIT_OF_FIELD.get, given_split)} not in (set(), {"train", "test"}):
            raise InputError(f"data.tables.{key} has no effect, since {given_split[0]} decides the split; drop either.")


def _has_types(data: object) -> bool:
    from torch_geometric.data import HeteroData

    return isinstance(data, HeteroData)
