"""The edges, from ids to node numbers. They stream past the ``nodes`` table, so their text is never held."""

from collections.abc import Iterator

import numpy as np

from magna_scale.errors import InputError, listing
from magna_scale.graph.schema import EdgeSchema
from magna_scale.graph.statistics import known_means
from magna_scale.progress import progress_bar
from magna_scale.readers.tables.numbers import LIKE_A_GAP, SETTLE, Numbers, fill_gaps
from magna_scale.readers.tables.options import Tables
from magna_scale.readers.tables.scans import TEXT
from magna_scale.readers.tables.table import EXPONENT, ROUNDED_REMEDY, Expression, Table

# Whole numbers that have lost no digit: 60.00, R's 1e+05, and the long form of numpy.savetxt.
WHOLE_AS_FLOAT = r"-?((0|[1-9][0-9]{0,14})\.0+|[0-9](\.[0-9]{1,3}|\.[0-9]{15,})?e\+(0[0-9]|1[0-4]))"


class Edges:
    def __init__(
        self, table: Table, options: Tables, schema: EdgeSchema | None, notes: list[str], source: str, target: str
    ) -> None:
        """``schema`` is a checkpoint's. The DuckDB schemas ``source`` and ``target`` have the nodes of the two ends."""
        self.owners = {"source": source, "target": target}
        self.nodes = {end: f"{owner}.nodes" for end, owner in self.owners.items()}
        relations = None if schema is None else schema["relations"]
        names = options.edge_columns if schema is None else schema.get("edge_columns", [])
        self.features = list(dict.fromkeys(table.require(name, "edge_columns") for name in names))
        self.table, self.options, self.notes = table, options, notes
        self.means = None if schema is None else schema.get("edge_means")  # of the features, for filling gaps
        first, keys = table.require(options.source_column, "source_column"), list(table.names)
        following = next(iter(keys[keys.index(first) + 1 :]), None)
        self.ends = {"source": first, "target": table.require(options.target_column, "target_column", following)}
        self.type = table.optional(options.type_column, Tables.type_column, "type_column")
        query = "SELECT any_value(id) FROM {} WHERE regexp_full_match(id, $1) GROUP BY id LIKE '%.0'"
        self.float_ids = {  # a sample
            end: [name for (name,) in table.rows(query.format(nodes), WHOLE_AS_FLOAT)]
            for end, nodes in self.nodes.items()
        }
        columns = {end: (key, self._end(key, self.float_ids[end])) for end, key in self.ends.items()}
        if self.type:
            columns["type"] = self.type, table.name(self.type, relations or ())
        self.query = table.select(columns)
        if options.unknown_nodes is not None:
            self._refuse_shortened()

    def relations(self) -> list[str] | None:
        if self.type is None:
            return None
        remedy = "Set data.tables.type_column to a column of relations, or to null"
        return self.table.distinct(f"SELECT type FROM ({self.query})", self.type, remedy) or None

    def add_unknown_nodes(self, owner: str) -> int:
        """To the nodes in that DuckDB schema."""
        ours = ", ".join(end for end in self.ends if self.owners[end] == owner)
        ends, nodes = f"SELECT unnest([{ours}]) AS id FROM ({self.query})", f"{owner}.nodes"
        ((added,),) = self.table.rows(
            f"INSERT INTO {nodes} (node, id) "
            f"SELECT (SELECT count(*) - 1 FROM {nodes}) + row_number() OVER (ORDER BY id), id "
            f"FROM (SELECT DISTINCT id FROM ({ends}) ANTI JOIN {nodes} USING (id) WHERE id IS NOT NULL)"
        )
        if added:
            self.notes.append(f"Nodes added, as edges name them: {added:,}")
            query = (
                f"SELECT id FROM {nodes} ANTI JOIN {owner}.listed USING (id) WHERE list_contains($1, lower(id)) LIMIT 1"
            )
            headers = [self.table.names[key].lower() for key in self.ends.values()]
            for (name,) in self.table.rows(query, [*headers, *LIKE_A_GAP]):
                self.notes.append(f"Warning: {name!r} is added as a node; if it is a header or a gap, remove its rows")
        return added

    def read(
        self, relations: list[str] | None, visible: tuple[np.ndarray, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
        """[E, 2] node numbers, each edge's place in ``relations``, and its features.

        ``visible`` marks the nodes that are not held out, in the types of the two ends.
        """
        table, typed = self.table, relations is not None
        if relations is not None and self.type is None:
            raise InputError(
                f"{table.path} has no column of edge types, and the checkpoint was trained with {listing(relations)}. "
                "Add one, or name it in data.tables.type_column."
            )
        ((count,),) = table.rows(f"SELECT count(*) FROM ({self.query})")
        # A join does not keep the order of the rows, so with features each brings its number.
        features = self._features(count) if self.features else None
        rows = self.query if features is None else f"SELECT row_number() OVER () - 1 AS place, * FROM ({self.query})"
        query = (
            "SELECT coalesce(s.node, -1) AS source, coalesce(t.node, -1) AS target"
            + ", (coalesce(list_position($1, type), 0) - 1)::INTEGER AS type" * typed
            + ", place" * (features is not None)
            + f" FROM ({rows}) AS e LEFT JOIN {self.nodes['source']} AS s ON source = s.id"
            + f" LEFT JOIN {self.nodes['target']} AS t ON target = t.id"
        )
        lowest, unknown = np.zeros(2 + typed, np.int32), 0  # of each column; the rows that are left out

        def known_rows() -> Iterator[np.ndarray]:
            nonlocal unknown
            with progress_bar(f"Reading {table.path.name}", count, " rows") as bar:
                for block in table.stream(query, *[relations] * typed):
                    places, columns = block.pop("place", None), np.stack(list(block.values()))
                    np.minimum(lowest, columns.min(axis=1), out=lowest)
                    known = columns[:2].min(axis=0) >= 0
                    unknown += int(np.count_nonzero(~known))
                    bar.update(len(known))
                    if features is not None:
                        columns = np.concatenate([columns, features[places].view(np.int32).T])
                    yield columns.T if known.all() else columns.T[known]

        edges = table.scratch.concatenate(known_rows(), np.int32, (len(lowest) + len(self.features),))
        if typed and lowest[2] < 0:
            assert self.type is not None
            assert relations is not None
            query = f"SELECT type FROM ({self.query}) WHERE NOT list_contains($1, type) LIMIT 1"
            problem = f"holds {table.rows(query, relations)[0][0]!r}, and the checkpoint knows {listing(relations)}"
            raise table.refusal(self.type, problem, "Remove those edges, or train on this graph")
        if unknown:
            if self.options.unknown_nodes != "drop" or not len(edges):
                raise self._unknown("source" if lowest[0] < 0 else "target", unknown)
            self.notes.append(f"Edges left out, as they name unknown nodes: {unknown:,}")
        self._describe(len(edges), relations)
        features = edges[:, len(lowest) :].view(np.float32) if self.features else None
        if features is not None:
            self._fill_gaps(features, visible[0][edges[:, 0]] & visible[1][edges[:, 1]])
        return edges[:, :2], edges[:, 2] if typed else None, features

    def _features(self, count: int) -> np.ndarray:
        """For each row of the table."""
        table, numbers, keys = self.table, Numbers(self.table, self.options), self.features
        matrix, first = table.scratch.zeros((count, len(keys)), np.float32), 0
        numbers.read(keys, matrix, np.arange(len(keys)))
        for block in table.scratch.split(matrix):
            for row, place in np.argwhere(np.isinf(block) if self.options.fill_gaps else ~np.isfinite(block))[:1]:
                text = table.cell(keys[place], first + row)
                problem, remedy = "has a gap", "Fill the gaps, or set data.tables.fill_gaps to zero or mean"
                fix: dict[str, str] = {} if np.isinf(block[row, place]) else {"fill_gaps": "mean"}
                if not fix:
                    problem, remedy = f"holds {text[:60]!r}, which is not a finite number,", "Correct it"
                raise table.refusal(
                    keys[place], f"{problem} in row {first + row + 1:,} below the header", remedy, **fix
                )
            first += len(block)
        if numbers.doubt is not None:
            name = table.names[keys[numbers.doubt[1]]]
            self.notes.append(f"Warning: the mark in column {name!r} may group thousands. {SETTLE}")
        return matrix

    def _fill_gaps(self, features: np.ndarray, visible: np.ndarray) -> None:
        """The means are those of the ``visible`` [E] edges."""
        self.means = self.means or known_means(features, visible.nonzero()[0]).tolist()
        if self.options.fill_gaps is not None:
            values = np.array(self.means if self.options.fill_gaps == "mean" else 0)
            gaps = fill_gaps(features, values, self.table.scratch)
            if gaps:
                self.notes.append(f"Gaps in the edges filled with {self.options.fill_gaps}: {gaps:,}")

    def _end(self, key: str, float_ids: list[str]) -> Expression:
        """Unless the nodes are named so too, a whole number that is written as a float names its node."""
        text = self.table.ids(key, float_ids)

        def plain(column: str, kind: str) -> str:
            if float_ids or kind != TEXT:
                return text(column, kind)
            spelled = f"(contains({column}, '.') OR contains({column}, '+'))"
            spelled += f" AND regexp_full_match({column}, '{WHOLE_AS_FLOAT}') AND TRY_CAST({column} AS DOUBLE) % 1 = 0"
            return f"CASE WHEN {spelled} THEN {column}::DOUBLE::BIGINT::VARCHAR ELSE {text(column, kind)} END"

        return plain

    def _refuse_shortened(self) -> None:
        """Spreadsheets and pandas write a long id as 1.23457E+11, which names no node to drop or to add.

        Nor does 100000, where the nodes have 1e+05.
        """
        for end, key in self.ends.items():
            nodes = self.nodes[end]
            query = f"SELECT {end} AS id FROM ({self.query}) WHERE regexp_full_match({end}, $1)"
            for (name,) in self.table.rows(f"FROM ({query}) ANTI JOIN {nodes} USING (id) LIMIT 1", EXPONENT):
                raise self.table.refusal(key, f"holds {name}, a long id that was rounded as a float", ROUNDED_REMEDY)
            if self.float_ids[end]:
                unknown = f"SELECT {end} AS name FROM ({self.query}) AS e ANTI JOIN {nodes} ON e.{end} = id"
                equal = "TRY_CAST(name AS DOUBLE) = TRY_CAST(id AS DOUBLE)"
                query = f"SELECT name, id FROM ({unknown}) JOIN {nodes} ON {equal}"
                for name, twin in self.table.rows(f"{query} WHERE regexp_full_match(id, $1) LIMIT 1", WHOLE_AS_FLOAT):
                    problem = f"holds {name}, which the nodes table writes as {twin}"
                    raise self.table.refusal(key, problem, "Save the ids of both tables as integers")

    def _unknown(self, end: str, count: int) -> InputError:
        self._refuse_shortened()
        nodes = self.nodes[end]
        ((name,),) = self.table.rows(f"SELECT {end} FROM ({self.query}) AS e ANTI JOIN {nodes} ON e.{end} = id LIMIT 1")
        problem = "is empty in a row" if name is None else f"names {name!r}, which the nodes table lacks"
        query = f"SELECT id FROM {nodes} WHERE lower(nfc_normalize(id)) = lower(nfc_normalize($1::VARCHAR)) LIMIT 1"
        for (twin,) in self.table.rows(query, name):
            problem += f"; it has {twin!a}, which differs from {name!a} in letter case or Unicode form"
        remedy = f"Correct that, or set data.tables.unknown_nodes to drop{' or add' * (name is not None)}"
        if self.options.unknown_nodes == "drop":
            remedy = "That is every edge, so write the ids as the nodes table does"
        keys = {} if self.options.unknown_nodes == "drop" else {"unknown_nodes": "drop"}
        return self.table.refusal(self.ends[end], f"{problem} (edges with an unknown end: {count:,})", remedy, **keys)

    def _describe(self, count: int, relations: list[str] | None) -> None:
        kind = "directed" if self.options.directed else "undirected"
        repeats = "kept as parallel edges" if self.features else "merged"
        self.notes.append(f"Edge rows, read as {kind} and with repeats {repeats}: {count:,}")
        if self.features:
            self.notes.append(f"Edge features: {listing(self.table.names[key] for key in self.features)}")
        if relations is not None:
            self.notes.append(f"Relations: {listing(name or '(empty)' for name in relations)}")
        used = [*self.ends.values(), self.type if relations else None, *self.features]
        if unused := [name for key, name in self.table.names.items() if key not in used]:
            self.notes.append(f"Edge columns not used: {listing(unused)}")
