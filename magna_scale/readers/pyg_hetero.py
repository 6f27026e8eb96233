"""From a PyG ``HeteroData`` to one graph with typed edges."""

from collections.abc import Iterator
from itertools import repeat
from typing import TYPE_CHECKING

import numpy as np
import torch

from magna_scale.errors import InputError, listing
from magna_scale.graph.encoding import Encoding
from magna_scale.graph.node_types import EdgeSet, NodeSet, joined
from magna_scale.graph.scratch import Scratch
from magna_scale.graph.source import RawGraph
from magna_scale.ops.adjacency import check_indices
from magna_scale.readers.pyg_fields import convert, edge_features_of, plain
from magna_scale.readers.pyg_splits import looks_like_a_split, split_fields
from magna_scale.readers.tables.options import Tables

if TYPE_CHECKING:
    from torch_geometric.data import HeteroData


def convert_typed(data: "HeteroData", task: str, edge_features: bool, sparse: bool, tables: Tables) -> RawGraph:
    labelled = [name for name in data.node_types if "y" in data[name]]
    labelled = [name for name in labelled if split_fields(data[name])] or labelled
    if len(labelled) != 1:
        raise InputError(f"The HeteroData has y on {listing(labelled) or 'no node type'}; give it to exactly one type.")
    names = [*labelled, *sorted({*data.node_types} - {*labelled})]
    parts = {name: _nodes(data, name, name in labelled, task, None if sparse else (), tables) for name in names}
    return _joined(parts, sorted(_edge_sets(data, parts, edge_features), key=lambda each: each.relations))


def convert_typed_like(data: "HeteroData", encoding: Encoding, tables: Tables, labelled: bool) -> RawGraph:
    names = [each["name"] for each in encoding.node_types]
    if {*names} != {*data.node_types}:
        raise InputError(
            f"The HeteroData has the node types {listing(data.node_types)}, and the checkpoint knows "
            f"{listing(names) or 'none'}. Pass a graph with the types that it was trained on."
        )
    parts = {}
    for each in encoding.node_types:
        name = each["name"]
        options = {"fewest_classes": 0, "width": encoding.task.width, "may_be_empty": name != names[0]}
        parts[name] = _nodes(
            data, name, labelled and name == names[0], encoding.task_name, each["sparse_widths"], tables, **options
        )
    sets = {  # of no edges, unless the graph has some
        name: EdgeSet(names[0], names[0], np.empty((0, 2), int), [name], edge_attr=np.empty((0, width), np.float32))
        for name, width in zip(encoding.relations, encoding.relation_widths or repeat(0), strict=False)
    }
    for edges in _edge_sets(data, parts, encoding.edge_dim is not None):
        (whole,) = edges.relations
        relation = whole.removeprefix(f"{edges.source}__").removesuffix(f"__{edges.target}")  # as tables name it
        name = whole if whole in sets else relation
        if name not in sets or len(sets[name].edges):
            raise InputError(
                f"The HeteroData has edges of the type {whole}, and the checkpoint knows {listing(sets)}. "
                "Remove those edges, or train on this graph."
            )
        sets[name] = edges._replace(relations=[name])
    return _joined(parts, list(sets.values()))


def _nodes(
    data: "HeteroData",
    name: str,
    labelled: bool,
    task: str,
    sparse_widths: list[int] | tuple[()] | None,
    tables: Tables,
    **options: int,
) -> RawGraph:
    from torch_geometric.data import Data

    store = data[name]
    if not store.num_nodes and not (options.get("may_be_empty") and ("x" in store or "num_nodes" in store)):
        raise InputError(f"The HeteroData has no node of the type {name}; give it an x, or set its num_nodes.")
    fields = {"x": store.get("x")}
    if labelled:
        fields["y"] = store.get("y")
        for owner in (data._global_store, store):
            fields |= {key: value for key, value in owner.items() if looks_like_a_split(key)}
    alone = Data(edge_index=torch.empty(2, 0, dtype=torch.long), num_nodes=store.num_nodes, **fields)
    try:
        return convert(alone, task, False, sparse_widths, tables, **options)  # type: ignore[arg-type]
    except InputError as error:
        raise InputError(f"In the node type {name}: {error}") from error


def _edge_sets(data: "HeteroData", parts: dict[str, RawGraph], edge_features: bool) -> Iterator[EdgeSet]:
    for (source, relation, target), store in data.edge_items():
        title = f"The edge_index of {(source, relation, target)}"
        edges = plain("edge_index", store.edge_index) if "edge_index" in store else None
        if edges is None or edges.shape[:-1] != (2,):
            raise InputError(f"{title} is missing, or has another shape than [2, E]; pass one.")
        for ends, name in zip(edges, (source, target), strict=True):
            if name not in parts:
                raise InputError(f"{title} names the node type {name}; give that type an x, or set its num_nodes.")
            check_indices(title, ends, parts[name].features.shape[0], f"{name} node")
        edge_attr, offsets = edge_features_of(store) if edge_features else (None, None)
        names = [f"{source}__{relation}__{target}"]
        yield EdgeSet(source, target, edges.long().numpy().T, names, edge_attr=edge_attr, offsets=offsets)


def _joined(parts: dict[str, RawGraph], edges: list[EdgeSet]) -> RawGraph:
    if not edges:
        raise InputError("The HeteroData has no edges; give it an edge_index for each edge type.")
    nodes = {name: NodeSet(each.features, tuple(each.sparse), each.offsets) for name, each in parts.items()}
    return joined(next(iter(parts.values())), nodes, edges, Scratch())
