"""From a graph's tables to a reader's graph."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from magna_scale.columns.cells import Cells, FitRows, as_text
from magna_scale.columns.column import Column
from magna_scale.errors import InputError, TableError, listing
from magna_scale.graph.convert import is_labelled
from magna_scale.graph.node_types import EdgeSet, NodeSet, joined
from magna_scale.graph.schema import EdgeSchema, Found, Schema, column_key, new_schema
from magna_scale.graph.source import SPLITS, RawGraph, visible_nodes
from magna_scale.readers.tables import features, splits
from magna_scale.readers.tables.edges import Edges
from magna_scale.readers.tables.feature_files import add_features
from magna_scale.readers.tables.identifying import find_ends, likely_ids, named_id
from magna_scale.readers.tables.labels import Labels
from magna_scale.readers.tables.layout import Layout
from magna_scale.readers.tables.loading import Loader
from magna_scale.readers.tables.nodes import Nodes, stored_ids
from magna_scale.readers.tables.options import ROLES
from magna_scale.readers.tables.table import Table

MOST_EDGE_NAMES = 32  # categories, tokens or terms of one column of the edges, whose features are dense


class TableReader:
    """It fits a schema on the tables, unless it is ``given`` a checkpoint's."""

    def __init__(
        self, loader: Loader, layout: Layout, given: Schema | None, task: str | None, use_features: bool
    ) -> None:
        self.loader = loader
        self.layout = layout
        self.given = given
        self.task_is_named = task is not None
        self.use_features = use_features
        self.schema = (
            new_schema(task or "multiclass", layout.options.match_case) if given is None else copy.deepcopy(given)
        )
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.nodes: dict[str, Nodes] = {}
        self.edges: dict[str, Edges] = {}
        if given is not None and given["edge_types"].keys() != layout.edge_types.keys():
            known = listing(filter(None, given["edge_types"])) or "none"
            raise InputError(f"The checkpoint's data.tables.edge_types are {known}; give the graph the same.")

    def read(self) -> RawGraph:
        self._open_tables()
        pairs = self._join_edges()
        first = next(iter(self.nodes))
        with self._about("node_types", first):
            graph, periods = self._labels_and_splits(self.nodes[first])
        visible = {name: period == 0 for name, period in periods.items()}
        visible[first] &= visible_nodes(len(visible[first]), graph.splits, None)
        sets = {name: self._node_set(name, visible[name], graph if name == first else None) for name in self.nodes}
        edge_sets = [self._edge_set(name, pairs[name], visible) for name in self.edges]
        graph.ids = stored_ids(list(self.nodes.values()), self.loader.scratch)
        self.schema["files"] = self.layout.guessed_files
        graph.schema = self.given or self.schema
        if first:
            return joined(graph, sets, edge_sets, self.loader.scratch)
        (edges,) = edge_sets
        return replace(
            graph,
            features=sets[first].dense,
            sparse=list(sets[first].sparse),
            offsets=sets[first].offsets,
            edges=edges.edges,
            directed=edges.directed,
            edge_types=edges.types,
            num_edge_types=len(edges.relations),
            edge_attr=edges.edge_attr,
            edge_offsets=edges.offsets,
        )

    def _open_tables(self) -> None:
        layout = self.layout
        tables: dict[str, Table | None] = {}
        named_ids: dict[str, pa.ChunkedArray | None] = {}
        for name, options in layout.node_types.items():
            with self._about("node_types", name):
                parts = layout.nodes(name)
                table = tables[name] = None if parts is None else Table(parts, "nodes", options, self.loader)
                named_ids[name] = None if table is None else likely_ids(table, self._kept(name) or Found())
        for name, (source, target, _) in layout.edge_types.items():
            with self._about("edge_types", name):
                ids = [each for each in map(named_ids.get, {source, target}) if each is not None]
                ids = ids if len(ids) == len({source, target}) else []
                self.edges[name] = self._open_edges(name, ids, tables)
        for name, table in tables.items():
            with self._about("node_types", name):
                ends = [edges.ends[end] for edges, end in self._ends_of(name)]
                nodes = self.nodes[name] = Nodes(table, self.loader, self._kept(name) or Found(), ends)
                if table is not None:
                    wanted = self.use_features and (self.given is None or self._states(name))
                    for parts in layout.features(name) if wanted else ():
                        add_features(nodes, parts)
                    for parts in (
                        layout.labels(name) if column_key(table.options.label_columns[0]) not in table.names else ()
                    ):
                        add_features(nodes, parts)
                    if self.given is None and name == next(iter(tables)):
                        table.require(table.options.label_columns[0], "label_column")
                    nodes.drop_duplicates()
        opened = [table for table in tables.values() if table is not None] + [
            each.table for each in self.edges.values()
        ]
        for table in opened if self.given is None else ():
            for role in (*ROLES, "ignore_columns"):
                for column in getattr(table.options, role):
                    if not any(column_key(column) in each.names for each in opened):
                        table.require(column, role)

    def _open_edges(self, name: str, ids: list[pa.ChunkedArray], tables: dict[str, Table | None]) -> Edges:
        """Where one table holds nodes and edges, each keeps its own rows. Without ids, it holds only edges."""
        source, target, options = self.layout.edge_types[name]
        table = Table(self.layout.edges(name), "edges", options, self.loader)
        header = pa.array(list(table.names.values())[:2])
        named = any(pa.types.is_string(each.type) and len(each.filter(pc.is_in(each, header))) > 1 for each in ids)
        if named and table.delimiter and not table.names.keys() & {column_key(options.source_column)}:  # it is an edge
            table = Table(table.parts, "edges", options, self.loader, numbered=True)
        nodes = tables[source]
        shared = nodes is not None and nodes.title == table.title and nodes.names == table.names
        kept = Found() if self.given is None else self.given["edge_types"][name]["found"]
        keys = find_ends(table, kept, (source, target), [] if shared else ids)
        if nodes is not None and shared:
            id_key = named_id(nodes, self._kept(source) or Found())
            if id_key is None:
                tables[source] = None
            else:
                is_node = np.asarray(nodes.columns[id_key].is_valid())
                is_edge = np.asarray(table.columns[keys[0]].is_valid()) & np.asarray(table.columns[keys[1]].is_valid())
                nodes.keep(is_node, {*keys} - {id_key})
                table.keep(is_edge, table.names.keys() - {*keys} if (is_node & is_edge).any() else set())
        return Edges(table, keys)

    def _join_edges(self) -> dict[str, np.ndarray]:
        for name, nodes in self.nodes.items():
            for edges, end in self._ends_of(name):
                edges.spell_like(end, nodes)
            for edges in dict.fromkeys(edges for edges, _ in self._ends_of(name)):
                if nodes.lists_only_some or edges.table.options.unknown_nodes == "add":
                    added = nodes.add_unknown([edges.ends[end] for each, end in self._ends_of(name) if each is edges])
                    edges.notes += [f"Nodes added, as edges name them: {added:,}"] if added else []
            if not len(nodes) and (self.given is None or name == next(iter(self.nodes))):
                raise InputError(f"The table of {name or 'nodes'} has no rows, and no edge names one; list them.")
        pairs = {}
        for name, (source, target, _) in self.layout.edge_types.items():
            with self._about("edge_types", name):
                pairs[name] = self.edges[name].pairs([self.nodes[source], self.nodes[target]])
        for name, nodes in self.nodes.items():
            types = self.layout.edge_types
            nodes.check_not_rounded(
                [pairs[each][:, end] for each in types for end in (0, 1) if types[each][end] == name]
            )
        return pairs

    def _labels_and_splits(self, nodes: Nodes) -> tuple[RawGraph, dict[str, np.ndarray]]:
        """A graph with only those, and for each type the place in ``SPLITS`` of its nodes' periods."""
        schema = self.schema
        table = nodes.table
        shape = (len(nodes),) if schema["task"] == "multiclass" else (len(nodes), len(schema["classes"]))
        values = np.full(shape, -1 if len(shape) == 1 else np.nan)
        sides = np.full(len(nodes), -1)
        periods = {name: np.zeros(len(each), np.int8) for name, each in self.nodes.items()}
        unknown = []
        if table is not None:
            labels = Labels(table, len(nodes), schema, self.given is None, self.task_is_named)
            values = labels.values
            unknown = labels.unknown
            kept = self._kept(next(iter(self.nodes)))
            keys = splits.split_keys(table, kept)
            nodes.roles |= {*labels.keys, *keys}
            nodes.notes += labels.notes
            if table.options.split_by_date is None:
                sides = splits.read_sides(nodes, keys, is_labelled(values), kept)
            else:
                splits.fit_split_dates(table, is_labelled(values), schema, self.given is None)
                nodes.notes.append(splits.describe_dates(table.options, schema))
                for name, each in reversed(self.nodes.items()):
                    times = splits.node_times(each.table, len(each), schema)
                    sides = np.where(np.isnan(times), -1, np.searchsorted(schema["split_dates"], times, "right"))
                    periods[name] = sides.clip(min=0)
        if unknown:
            self.warnings.append(
                f"the checkpoint cannot predict {listing(unknown)}, so each score counts that as a mistake wherever it "
                "is a node's label"
            )
        labelled = is_labelled(values)
        for mask, what in [(~labelled, "Unlabelled nodes"), (labelled & (sides < 0), "Labelled nodes with no split")]:
            if mask.any():
                nodes.notes.append(f"{what}, which are neither trained on nor scored: {mask.sum():,}")
        period = np.concatenate([*periods.values()]) if table is not None and table.options.split_by_date else None
        graph = RawGraph(
            features=np.empty((len(nodes), 0), np.float32),
            labels=values,
            edges=np.empty((0, 2), np.int32),
            splits={split: np.flatnonzero(labelled & (sides == side)) for side, split in enumerate(SPLITS)},
            later=None if period is None else np.flatnonzero(period > 0),
            latest=None if period is None else np.flatnonzero(period > 1),
            unknown_classes=unknown,
            num_classes=len(schema["classes"]),
            directed=True,
            origin=dict.fromkeys(["features", "labels", "edges", "edge_attr", *SPLITS], "The tables"),
            own=True,
            task=schema["task"],
            notes=self.notes,
            warnings=self.warnings,
        )
        return graph, periods

    def _node_set(self, name: str, visible: np.ndarray, labelled: RawGraph | None) -> NodeSet:
        """``labelled`` is the graph of this type's labels, if it has any."""
        nodes = self.nodes[name]
        table = nodes.table
        self.schema["found"][name] = nodes.found
        with self._about("node_types", name, nodes.notes):
            if table is None:
                if self._states(name):
                    raise InputError(f"The checkpoint needs the features of the {name or 'nodes'}; add their table.")
                nodes.notes.append("No table of nodes, and so no features")
                return NodeSet(np.empty((len(nodes), 0), np.float32))
            left_out: list[str] = []
            if self.given is not None:
                columns = features.kept_columns(table, self._states(name), nodes.files)
            else:
                columns, left_out = self._fit_node_columns(nodes, table, visible, labelled)
                for column in columns:
                    self.schema["sparse" if column.sparse else "features"].append(column.state() | {"node_type": name})
            dense, offsets = features.dense_features(table, [each for each in columns if not each.sparse], len(nodes))
            sparse = tuple(features.sparse_features(table, column) for column in columns if column.sparse)
            nodes.notes += features.describe("Node", columns, left_out)
            self.warnings += [] if self.given is None else table.conventions.unknown_values
        return NodeSet(dense, sparse, offsets.astype(np.float32) if offsets.any() else None)

    def _fit_node_columns(
        self, nodes: Nodes, table: Table, visible: np.ndarray, labelled: RawGraph | None
    ) -> tuple[list[Column], list[str]]:
        train = visible if labelled is None else np.isin(np.arange(len(nodes)), labelled.splits["train"])
        rows = FitRows(train[: len(table)], visible[: len(table)])
        labels = None
        if labelled is not None and train.any():
            labels = np.asarray(labelled.labels)[np.flatnonzero(rows.train_sample)]

        def objection(cells: Cells) -> str | None:
            if column_key(cells.name) in ("split", column_key(table.options.split_by_date)):
                return "it decides the split"
            return "a copy of the label" if labels is not None and features.copies_label(cells, labels, rows) else None

        keys = [key for key in table.keys if key not in nodes.roles and self.use_features]
        return features.fit_columns(table, keys, nodes.files, rows, objection)

    def _edge_set(self, name: str, pairs: np.ndarray, visible: dict[str, np.ndarray]) -> EdgeSet:
        source, target, _ = self.layout.edge_types[name]
        edges = self.edges[name]
        table = edges.table
        given = None if self.given is None else self.given["edge_types"][name]
        with self._about("edge_types", name, edges.notes):
            relations, types = edges.relations(given, self.schema["match_case"])
            left_out: list[str] = []
            if given is not None:
                columns = features.kept_columns(table, given["features"], [])
            else:
                columns, left_out = self._fit_edge_columns(
                    edges, visible[source][pairs[:, 0]] & visible[target][pairs[:, 1]]
                )
                states: Any = [column.state() for column in columns]
                self.schema["edge_types"][name] = EdgeSchema(relations=relations, features=states, found=edges.found)
            edge_attr, offsets = features.dense_features(table, columns, len(table))
            edges.notes += features.describe("Edge", columns, left_out)
        names = [f"{name}:{each}" for each in relations or ()] or [name] if name else relations or []
        if not columns:
            return EdgeSet(source, target, pairs, names, types, directed=edges.directed)
        return EdgeSet(
            source, target, pairs, names, types, edge_attr, edges.directed, offsets if offsets.any() else None
        )

    def _fit_edge_columns(self, edges: Edges, visible: np.ndarray) -> tuple[list[Column], list[str]]:
        table = edges.table
        named = [table.require(name, "edge_columns") for name in table.options.edge_columns or ()]
        keys = named or [key for key in table.keys if key not in edges.roles and table.options.edge_columns is not None]
        if not keys:
            return [], []
        table.conventions = table.conventions._replace(most_names=MOST_EDGE_NAMES)
        rows = FitRows(visible, visible)
        labels = [*map(column_key, next(iter(self.layout.node_types.values())).label_columns), "split"]

        def objection(cells: Cells) -> str | None:
            if not named and any(re.search(rf"\b{re.escape(label)}\b", column_key(cells.name)) for label in labels):
                return "named like the label or the split"
            sample = as_text(cells.values.filter(rows.train_sample).combine_chunks())
            return "constant" if not named and len(sample.unique()) == 1 else None

        return features.fit_columns(table, list(dict.fromkeys(keys)), [], rows, objection)

    def _ends_of(self, node_type: str) -> list[tuple[Edges, int]]:
        """The tables of edges that name nodes of a type, with 0 for their source and 1 for their target."""
        types = self.layout.edge_types
        return [(edges, end) for name, edges in self.edges.items() for end in (0, 1) if types[name][end] == node_type]

    def _kept(self, node_type: str) -> Found | None:
        return None if self.given is None else self.given["found"].get(node_type, Found())

    def _states(self, node_type: str) -> list:
        return [each for each in self.schema["features"] + self.schema["sparse"] if each["node_type"] == node_type]

    @contextmanager
    def _about(self, section: str, name: str, notes: list[str] | None = None) -> Iterator[None]:
        """What is refused inside concerns this type, and so do the ``notes``."""
        try:
            yield
        except TableError as error:
            if not name:
                raise
            message = f"{error} The keys of {name} go under data.tables.{section}.{name}."
            raise TableError(message, **({section: {name: error.keys}} if error.keys else {})) from error
        self.notes += [f"[{name}] {note}" if name else note for note in notes or ()]
