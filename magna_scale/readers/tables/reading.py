"""From a folder's tables to a reader's graph. Each type of node has a DuckDB schema, with its ``nodes`` in it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from magna_scale.errors import InputError, listing
from magna_scale.graph.convert import is_labelled
from magna_scale.graph.node_types import EdgeSet, NodeSet, joined
from magna_scale.graph.schema import EdgeSchema, Feature, Schema
from magna_scale.graph.scratch import Scratch
from magna_scale.graph.source import SPLITS, RawGraph, visible_nodes
from magna_scale.graph.statistics import known_means
from magna_scale.readers.tables.columns import describe, find_features, is_dense
from magna_scale.readers.tables.date_split import DateSplit
from magna_scale.readers.tables.doubts import file_doubts, folder_doubts, row_doubts
from magna_scale.readers.tables.edges import Edges
from magna_scale.readers.tables.features import Features
from magna_scale.readers.tables.files import TableFiles, by_number
from magna_scale.readers.tables.layout import Layout
from magna_scale.readers.tables.nodes import Nodes, stored_ids
from magna_scale.readers.tables.numbers import fill_gaps
from magna_scale.readers.tables.options import TableError, Tables
from magna_scale.readers.tables.sparse import SparseColumns
from magna_scale.readers.tables.table import Table
from magna_scale.readers.tables.targets import read_targets
from magna_scale.readers.tables.text import column_key


class TableReader:
    def __init__(
        self,
        connection: duckdb.DuckDBPyConnection,
        scratch: Scratch,
        layout: Layout,
        use_features: bool,
        given: Schema | None,
    ) -> None:
        """``given`` is a checkpoint's schema."""
        self.connection, self.scratch, self.layout = connection, scratch, layout
        self.use_features, self.given = use_features, given
        self.owners = {name: f"type_{place}" for place, name in enumerate(layout.node_types)}
        self.schema = Schema(classes=[], relations=None, features=[], means=[], offsets=[])
        self.notes: list[str] = []
        self._own_notes: list[str] = []  # of the table that is being read
        if given is not None and given.get("edge_types", {"": given}).keys() != layout.edge_types.keys():
            known = listing(given.get("edge_types", ())) or "none"
            raise InputError(f"The checkpoint's data.tables.edge_types are {known}; give the graph the same.")

    def read(self, task: str) -> RawGraph:
        layout, given, schema = self.layout, self.given, self.schema
        task, first = task if given is None else given.get("task", "multiclass"), next(iter(self.owners))
        nodes = {name: self._nodes(name, task if name == first else None) for name in self.owners}
        edges = {name: self._edges(name) for name in layout.edge_types}
        added = {name: self._add_unknown(name, nodes[name] is None, edges) for name in nodes}
        labelled, known = nodes[first], None if given is None else given["classes"]
        assert labelled is not None
        with self._about("node_types", first):
            if given is None:
                labelled.check_split_keys()
            names: Any = known
            classes, labels = (
                labelled.labels(known) if task == "multiclass" else read_targets(labelled, task, names, added[first])
            )
            dated = None if labelled.options.split_by_date is None else DateSplit(labelled, is_labelled(labels), given)
            splits = labelled.splits(labels, None if dated is None else dated.sides)
        schema["classes"] = classes
        if task != "multiclass":
            schema["task"] = task
        counts = {name: added[name] + (0 if each is None else each.kept) for name, each in nodes.items()}
        periods = {name: np.zeros(count, np.int8) for name, count in counts.items()}
        if dated is not None:
            schema["split_dates"], schema["split_day_first"] = dated.starts, dated.day_first
            for name, each in nodes.items():
                with self._about("node_types", name):
                    periods[name] = dated.periods(each, counts[name])
        period = np.concatenate([*periods.values()])
        visible = {name: each == 0 for name, each in periods.items()}
        visible[first] &= visible_nodes(counts[first], splits, None)
        train = {name: splits["train"] if name == first else each.nonzero()[0] for name, each in visible.items()}
        sets = {
            name: self._features(name, each, added[name], train[name], visible[name]) for name, each in nodes.items()
        }
        pairs = [self._edge_set(name, each, visible) for name, each in edges.items()]
        for name, each in nodes.items():
            if each is not None:
                self._doubt_rows(name, each, np.asarray(sets[name].dense), pairs)
        for name, table in ((name, each.table) for name, each in edges.items()):
            with self._about("edge_types", name):
                self._own_notes += [f"Warning: {doubt}" for doubt in folder_doubts(table)] + table.warnings
        graph = RawGraph(
            features=sets[first].dense,
            sparse=list(sets[first].sparse),
            offsets=sets[first].offsets,
            labels=labels,
            edges=pairs[0].edges,
            splits=splits,
            later=None if dated is None else np.flatnonzero(period > 0),
            latest=None if dated is None else np.flatnonzero(period > 1),
            unknown_classes=labelled.unknown_classes,
            num_classes=len(classes),
            directed=pairs[0].directed,
            origin=dict.fromkeys(["features", "labels", "edges", "edge_attr", *SPLITS], str(layout.folder)),
            edge_types=pairs[0].types,
            num_edge_types=len(pairs[0].relations),
            own=True,
            ids=self._ids(labelled.table, nodes, sets),
            schema=given or schema,
            task=task,
            edge_attr=pairs[0].edge_attr,
            notes=self.notes,
        )
        return joined(graph, sets, pairs, self.scratch) if first else graph

    @contextmanager
    def _about(self, section: str, name: str) -> Iterator[None]:
        """What is noted or refused inside concerns this type."""
        if section == "node_types":
            self.connection.execute(f"CREATE SCHEMA IF NOT EXISTS {self.owners[name]}; USE {self.owners[name]}")
        try:
            yield
        except TableError as error:
            if not name:
                raise
            message = f"{error} The keys of {name} go under data.tables.{section}.{name}."
            raise TableError(message, **({section: {name: error.keys}} if error.keys else {})) from error
        for note in self._own_notes:
            warning, text = (
                ("Warning: ", note.removeprefix("Warning: ")) if note.startswith("Warning: ") else ("", note)
            )
            self.notes.append(f"{warning}[{name}] {text}" if name else note)
        self._own_notes.clear()

    def _table(self, files: TableFiles, options: Tables, header: str, *settings: str) -> Table:
        columns: dict[str, Any] = {
            key: options.label_columns[0] if key == "label_column" else getattr(options, key) for key in settings
        }
        return Table(self.connection, files, self.layout.folder, self.scratch, columns, getattr(options, header))

    def _nodes(self, name: str, task: str | None) -> Nodes | None:
        """None for a type without a table."""
        options, files = self.layout.node_types[name], self.layout.node_files(name)
        with self._about("node_types", name):
            if files is None:
                self.connection.execute(
                    "CREATE TABLE nodes (node INTEGER, id VARCHAR); CREATE TABLE listed (id VARCHAR)"
                )
                self._own_notes.append("No table, and so no features")
                return None
            # Where the order of the rows means nothing, it stays that of the names, and so does the fingerprint.
            by_row = options.duplicate_ids or (self.use_features and self.layout.feature_files(name))
            if by_row and options.nodes is None:
                files = files._replace(parts=by_number(files.parts))
            table = self._table(files, options, "node_header", "id_column", *["label_column"] * bool(task))
            return Nodes(table, options, task, None if self.given is None else self.given["classes"], self._own_notes)

    def _edge_schema(self, name: str) -> EdgeSchema | None:
        return self.given["edge_types"][name] if name and self.given else self.given

    def _edges(self, name: str) -> Edges:
        source, target, options = self.layout.edge_types[name]
        with self._about("edge_types", name):
            table = self._table(self.layout.edge_files(name), options, "edge_header", "source_column", "target_column")
            return Edges(
                table, options, self._edge_schema(name), self._own_notes, self.owners[source], self.owners[target]
            )

    def _add_unknown(self, name: str, always: bool, edges: dict[str, Edges]) -> int:
        owner = self.owners[name]
        with self._about("node_types", name):
            ours = [each for each in edges.values() if owner in each.owners.values()]
            added = sum(each.add_unknown_nodes(owner) for each in ours if always or each.options.unknown_nodes == "add")
        if always and not added:
            raise InputError(
                f"The type {name} has no table, and no edge names a node of it; take it out, or add either."
            )
        return added

    def _features(self, name: str, nodes: Nodes | None, added: int, train: np.ndarray, visible: np.ndarray) -> NodeSet:
        """Statistics come from the nodes ``train``, and vocabularies from the ``visible`` [N] ones."""
        if nodes is None:
            if any(self._known(name, "features") + self._known(name, "sparse")):
                raise InputError(f"The checkpoint needs the features of the type {name}; add its table.")
            return NodeSet(np.empty((added, 0), np.float32))
        with self._about("node_types", name):
            files, options = self.layout.feature_files(name), nodes.options
            if self.given is not None:
                dense, sparse = self._known(name, "features"), self._known(name, "sparse")
            else:
                nodes.fit_on(visible)
                dense, sparse = find_features(nodes, files) if self.use_features else ([], [])
            for feature in dense + sparse:
                if feature["kind"] != "file" and column_key(feature["name"]) not in nodes.table.names:
                    raise InputError(
                        f"{nodes.table.path} has no column {feature['name']!r}, which the checkpoint needs; add it."
                    )
            parts = self._files_of(dense, [each for each in files if is_dense(each[0])])
            reader = Features(nodes, parts, train if self.given is None else None)
            matrix = reader.read(dense, added, self._known_offsets(dense))
            parts = self._files_of(sparse, [each for each in files if not is_dense(each[0])])
            columns = SparseColumns(nodes, added, train)
            blocks = tuple(columns.read(feature, parts.get(feature["name"], [])) for feature in sparse)
            describe(nodes, dense + sparse)

            offsets = np.zeros(matrix.shape[1]) if reader.offsets is None else reader.offsets.astype(np.float64)
            if self.given is None:
                means = (known_means(matrix, train) + offsets).tolist()
            else:
                means = self.given["means"][len(self.schema["means"]) :][: matrix.shape[1]]
            if options.fill_gaps is not None:
                filled = fill_gaps(
                    matrix, np.array(means if options.fill_gaps == "mean" else 0) - offsets, self.scratch
                )
                self._own_notes += [f"Gaps filled with {options.fill_gaps}: {filled:,}"] * (filled > 0)
            doubts = file_doubts(nodes.table, files * self.use_features, not name and not files)
            self._own_notes += [f"Warning: {doubt}" for doubt in doubts]
        for feature in (dense + sparse) * bool(name):
            feature["node_type"] = name
        self.schema["features"] += dense
        self.schema["means"] += means
        self.schema["offsets"] += offsets.tolist()
        if sparse:
            self.schema.setdefault("sparse", []).extend(sparse)
        return NodeSet(matrix, blocks, reader.offsets)

    def _known(self, name: str, kind: str) -> list[Feature]:
        given: Any = self.given or {}
        return [copy.copy(feature) for feature in given.get(kind, []) if feature.get("node_type", "") == name]

    def _known_offsets(self, dense: list[Feature]) -> np.ndarray | None:
        """A checkpoint's, for the type that is being read. An earlier one left them to each graph."""
        if self.given is None or "offsets" not in self.given:
            return None
        start = len(self.schema["offsets"])
        return np.array(self.given["offsets"][start : start + sum(feature["width"] for feature in dense)])

    def _files_of(self, features: list[Feature], files: list[list[Path]]) -> dict[str, list[Path]]:
        """By their order, since another graph's files may have other names."""
        names = [feature["name"] for feature in features if feature["kind"] == "file"]
        if len({*names}) < len(names):
            raise InputError(f"data.tables.features names {listing(names)}; give each file a name of its own.")
        for name in names[len(files) :]:
            raise InputError(
                f"{self.layout.folder / name} cannot be read, and the checkpoint needs its features. "
                "Save it there, or name its file in data.tables.features."
            )
        return dict(zip(names, files, strict=False))

    def _edge_set(self, name: str, edges: Edges, visible: dict[str, np.ndarray]) -> EdgeSet:
        (source, target, options), given = self.layout.edge_types[name], self._edge_schema(name)
        with self._about("edge_types", name):
            relations = edges.relations() if given is None else given["relations"]
            pairs, types, edge_attr = edges.read(relations, (visible[source], visible[target]))
        own: EdgeSchema = self.schema
        if name:
            own = self.schema.setdefault("edge_types", {})[name] = EdgeSchema(relations=None)
        own["relations"], names = relations, relations or []
        if edges.features:
            own["edge_columns"], own["edge_means"] = (
                [edges.table.names[key] for key in edges.features],
                edges.means or [],
            )
        names = [f"{name}:{each}" for each in names] or [name] if name else names
        return EdgeSet(source, target, pairs, names, types, edge_attr, options.directed)

    def _doubt_rows(self, name: str, nodes: Nodes, features: np.ndarray, sets: list[EdgeSet]) -> None:
        ends = [each.edges[:, end] for each in sets for end, kind in enumerate(each[:2]) if kind == name]
        with self._about("node_types", name):
            doubts = [*row_doubts(nodes.table, nodes.id, features, ends), *folder_doubts(nodes.table)]
            self._own_notes += [f"Warning: {doubt}" for doubt in doubts] + nodes.table.warnings

    def _ids(self, table: Table, nodes: dict[str, Nodes | None], sets: dict[str, NodeSet]) -> dict[str, np.ndarray]:
        parts, first = [], 0
        for name, owner in self.owners.items():
            parts.append(f"SELECT node + {first} AS node, id FROM {owner}.nodes")
            first += sets[name].dense.shape[0]
        as_text = any(each is not None and each.table.types[each.id] == "VARCHAR" for each in nodes.values())
        return stored_ids(table, f"({' UNION ALL '.join(parts)})", as_text)
