"""The edges, from ids to node numbers. They stream past the ``nodes`` table, so their text is never held."""

import numpy as np

from magna_scale.data.readers.tables.numbers import LIKE_A_GAP
from magna_scale.data.readers.tables.options import Tables
from magna_scale.data.readers.tables.scans import TEXT
from magna_scale.data.readers.tables.table import EXPONENT, ROUNDED_REMEDY, Expression, Table
from magna_scale.errors import InputError, listing

# Whole numbers that have lost no digit: 60.00, R's 1e+05, and the long form of numpy.savetxt.
WHOLE_AS_FLOAT = r"-?((0|[1-9][0-9]{0,14})\.0+|[0-9](\.[0-9]{1,3}|\.[0-9]{15,})?e\+(0[0-9]|1[0-4]))"


class Edges:
    def __init__(self, table: Table, options: Tables, relations: list[str] | None, notes: list[str]) -> None:
        """``relations`` are a checkpoint's."""
        self.table, self.options, self.notes = table, options, notes
        self.ends = {
            "source": table.require(options.source_column, "source_column"),
            "target": table.require(options.target_column, "target_column"),
        }
        self.type = table.optional(options.type_column, Tables.type_column, "type_column")
        query = "SELECT any_value(id) FROM nodes WHERE regexp_full_match(id, $1) GROUP BY id LIKE '%.0'"
        self.float_ids = [name for (name,) in table.rows(query, WHOLE_AS_FLOAT)]  # a sample
        columns = {end: (key, self._end(key)) for end, key in self.ends.items()}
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

    def add_unknown_nodes(self) -> int:
        ends = f"SELECT unnest([source, target]) AS id FROM ({self.query})"
        ((added,),) = self.table.rows(
            "INSERT INTO nodes (node, id) SELECT (SELECT max(node) FROM nodes) + row_number() OVER (ORDER BY id), id "
            f"FROM (SELECT DISTINCT id FROM ({ends}) ANTI JOIN nodes USING (id) WHERE id IS NOT NULL)"
        )
        if added:
            self.notes.append(f"Nodes added, as edges name them: {added:,}")
            query = "SELECT id FROM nodes ANTI JOIN listed USING (id) WHERE list_contains($1, lower(id)) LIMIT 1"
            headers = [self.table.names[key].lower() for key in self.ends.values()]
            for (name,) in self.table.rows(query, [*headers, *LIKE_A_GAP]):
                self.notes.append(f"Warning: {name!r} is added as a node; if it is a header or a gap, remove its rows")
        return added

    def read(self, relations: list[str] | None) -> tuple[np.ndarray, np.ndarray | None]:
        """[E, 2] node numbers, and each edge's place in ``relations``."""
        table, typed = self.table, relations is not None
        if relations is not None and self.type is None:
            raise InputError(
                f"{table.path} has no column of edge types, and the checkpoint was trained with {listing(relations)}. "
                "Add one, or name it in data.tables.type_column."
            )
        arrays = table.arrays(
            "SELECT coalesce(s.node, -1) AS source, coalesce(t.node, -1) AS target"
            + ", (coalesce(list_position($1, type), 0) - 1)::SMALLINT AS type" * typed
            + f" FROM ({self.query}) AS e LEFT JOIN nodes AS s ON source = s.id LEFT JOIN nodes AS t ON target = t.id",
            *[relations] * typed,
        )
        types, edges = arrays.pop("type", None), np.stack([arrays.pop("source"), arrays.pop("target")])
        if types is not None and (types < 0).any():
            assert self.type is not None
            assert relations is not None
            query = f"SELECT type FROM ({self.query}) WHERE NOT list_contains($1, type) LIMIT 1"
            problem = f"holds {table.rows(query, relations)[0][0]!r}, and the checkpoint knows {listing(relations)}"
            raise table.refusal(self.type, problem, "Remove those edges, or train on this graph")
        if edges.min(initial=0) < 0:
            known = edges.min(axis=0) >= 0
            if self.options.unknown_nodes != "drop" or not known.any():
                raise self._unknown("source" if edges[0].min() < 0 else "target", known)
            self.notes.append(f"Edges left out, as they name unknown nodes: {(~known).sum():,}")
            edges, types = edges[:, known], None if types is None else types[known]
        self._describe(edges.shape[1], relations)
        return edges.T, types

    def _end(self, key: str) -> Expression:
        """Unless the nodes are named so too, a whole number that is written as a float names its node."""
        text = self.table.ids(key, self.float_ids)

        def plain(column: str, kind: str) -> str:
            if self.float_ids or kind != TEXT:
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
            query = f"SELECT {end} AS id FROM ({self.query}) WHERE regexp_full_match({end}, $1)"
            for (name,) in self.table.rows(f"FROM ({query}) ANTI JOIN nodes USING (id) LIMIT 1", EXPONENT):
                raise self.table.refusal(key, f"holds {name}, a long id that was rounded as a float", ROUNDED_REMEDY)
            if self.float_ids:
                unknown = f"SELECT {end} AS name FROM ({self.query}) AS e ANTI JOIN nodes ON e.{end} = id"
                equal = "TRY_CAST(name AS DOUBLE) = TRY_CAST(id AS DOUBLE)"
                query = f"SELECT name, id FROM ({unknown}) JOIN nodes ON {equal}"
                for name, twin in self.table.rows(f"{query} WHERE regexp_full_match(id, $1) LIMIT 1", WHOLE_AS_FLOAT):
                    problem = f"holds {name}, which the nodes table writes as {twin}"
                    raise self.table.refusal(key, problem, "Save the ids of both tables as integers")

    def _unknown(self, end: str, known: np.ndarray) -> InputError:
        self._refuse_shortened()
        ((name,),) = self.table.rows(f"SELECT {end} FROM ({self.query}) AS e ANTI JOIN nodes ON e.{end} = id LIMIT 1")
        problem = "is empty in a row" if name is None else f"names {name!r}, which the nodes table lacks"
        query = "SELECT id FROM nodes WHERE lower(nfc_normalize(id)) = lower(nfc_normalize($1::VARCHAR)) LIMIT 1"
        for (twin,) in self.table.rows(query, name):
            problem += f"; it has {twin!a}, which differs from {name!a} in letter case or Unicode form"
        remedy = f"Correct that, or set data.tables.unknown_nodes to drop{' or add' * (name is not None)}"
        if self.options.unknown_nodes == "drop":
            remedy = "That is every edge, so write the ids as the nodes table does"
        return self.table.refusal(self.ends[end], f"{problem} (edges with an unknown end: {(~known).sum():,})", remedy)

    def _describe(self, count: int, relations: list[str] | None) -> None:
        kind = "directed" if self.options.directed else "undirected"
        self.notes.append(f"Edge rows, read as {kind} and with repeats merged: {count:,}")
        if relations is not None:
            self.notes.append(f"Relations: {listing(name or '(empty)' for name in relations)}")
        used = [*self.ends.values(), self.type if relations else None]
        if unused := [name for key, name in self.table.names.items() if key not in used]:
            self.notes.append(f"Edge columns not used: {listing(unused)}")
