"""The nodes' ids, labels and splits. They are kept in the DuckDB table ``nodes``, numbered by ``node``."""

import numpy as np

from magna_scale.data.readers.splitting import hashed_split
from magna_scale.data.readers.tables.doubts import class_doubts
from magna_scale.data.readers.tables.numbers import LIKE_A_GAP
from magna_scale.data.readers.tables.options import Tables
from magna_scale.data.readers.tables.table import EXPONENT, ROUNDED_REMEDY, Expression, Table, is_integer
from magna_scale.data.readers.tables.text import column_key
from magna_scale.data.source import SPLITS
from magna_scale.errors import listing

SIDES = {"train": 0, "training": 0, "valid": 1, "val": 1, "validation": 1, "test": 2, "testing": 2}


class Nodes:
    def __init__(self, table: Table, options: Tables, classes: list[str] | list[int] | None, notes: list[str]) -> None:
        """With a checkpoint's ``classes``, the table needs no labels."""
        self.table, self.options, self.notes = table, options, notes
        self.skipped = [text for name in options.unlabelled or () for text in _spellings(name)]
        self.id = table.require(options.id_column, "id_column")
        labelled = classes is None or column_key(options.label_column) in table.names
        self.label = table.require(options.label_column, "label_column") if labelled else None
        self.split = table.optional(options.split_column, Tables.split_column, "split_column")
        columns: dict[str, tuple[str, Expression]] = dict.fromkeys(["label", "split"], (self.id, _nothing))
        columns["id"] = self.id, table.ids(self.id)
        if self.label:
            columns["label"] = self.label, table.text(self.label, classes or (), mixed=True)
        if self.split:
            columns["split"] = self.split, table.text(self.split)
        table.rows(f"CREATE TABLE listed AS {table.select(columns)}")
        ((self.listed, unnamed),) = table.rows("SELECT count(*), min(rowid) FILTER (id IS NULL) FROM listed")
        if not self.listed:
            raise table.refusal(self.id, "has no rows", "List the nodes under the header")
        if unnamed is not None:
            raise table.refusal(self.id, f"is empty in row {unnamed + 1:,} below the header", "Give every node an id")
        firsts = "SELECT min(rowid) FROM listed GROUP BY id"
        self.rows = np.sort(table.arrays(f"SELECT * FROM ({firsts}) AS t(first)")["first"])  # those that are kept
        if len(self.rows) < self.listed:
            self._note_duplicates()
        table.rows(
            "CREATE TABLE nodes AS SELECT (row_number() OVER (ORDER BY rowid) - 1)::INTEGER AS node, * "
            f"FROM listed WHERE rowid IN ({firsts}) ORDER BY node"
        )

    def classes(self) -> list[str] | list[int]:
        assert self.label is not None
        table = self.table
        remedy = "Name a column of classes in data.tables.label_column"
        names = table.distinct("SELECT label FROM nodes WHERE label IS NOT NULL", self.label, remedy)
        if absent := [name for name in self.options.unlabelled or () if _spellings(name).isdisjoint(names)]:
            self.notes.append(f"Warning: data.tables.unlabelled names {absent[0]!r}, which is no node's label")
        names = [name for name in names if name not in self.skipped]
        doubtful = [name for name in names if name.casefold() in LIKE_A_GAP]
        if doubtful and self.options.unlabelled is None:
            raise table.refusal(
                self.label,
                f"holds {doubtful[0]!r}, which may be a class or a gap",
                f'Set data.tables.unlabelled to "[{doubtful[0]!r}]" if it means no label, or to [] if it is a class',
            )
        if len(names) < 2:
            raise table.refusal(self.label, f"holds {'only ' + repr(names[0]) if names else 'no label'}", remedy)
        ((labelled,),) = table.rows("SELECT count(label) FROM nodes")
        self.notes += [f"Warning: {doubt}" for doubt in class_doubts(names, labelled, self.options)]
        integers = table.types[self.label] != "VARCHAR" and all(map(is_integer, names))
        return list(map(int, names)) if integers else names

    def labels(self, classes: list[str] | list[int]) -> np.ndarray:
        """Class numbers, and −1 for a node without one."""
        names = list(map(str, classes))
        strange = self.table.rows(
            "SELECT label, count(*) FROM nodes WHERE NOT list_contains($1, label) GROUP BY label ORDER BY label",
            names + self.skipped,
        )
        if strange:
            self.notes.append(
                f"Warning: {sum(count for _, count in strange):,} nodes count as unlabelled, and are in no score, as "
                f"the checkpoint does not know their classes: {listing(name for name, _ in strange)}"
            )
        query = "SELECT coalesce(list_position($1, label), 0) - 1 AS number FROM nodes ORDER BY node"
        return self.table.arrays(query, names)["number"].astype(np.int64)

    def splits(self, labels: np.ndarray) -> dict[str, np.ndarray]:
        table, options, labelled = self.table, self.options, labels >= 0
        if self.split is None:
            sides, ids = np.full(len(labels), -1), table.arrays("SELECT id FROM nodes ORDER BY node")["id"]
            sides[labelled] = hashed_split(ids[labelled], options.split_seed, options.valid_share, options.test_share)
            self.notes.append(f"Split: by a hash of the id, with seed {options.split_seed}")
        else:
            name = "lower(trim(split))"
            query = f"SELECT split, id FROM nodes WHERE NOT list_contains($1, {name}) ORDER BY node LIMIT 1"
            for value, node in table.rows(query, [*SIDES, *LIKE_A_GAP]):
                raise table.refusal(
                    self.split,
                    f"holds {value!r}, for node {node!r}",
                    "Use train, valid, test or nothing there; or, for a hashed split, list the column in "
                    "data.tables.ignore_columns and set data.tables.split_column to null",
                )
            query = f"SELECT coalesce(list_position($1, {name}), 0) AS place FROM nodes ORDER BY node"
            sides = np.array([-1, *SIDES.values()])[table.arrays(query, list(SIDES))["place"]]
            self.notes.append(f"Split: by the column {table.names[self.split]}")
        for nodes, what in [(~labelled, "Unlabelled nodes"), (labelled & (sides < 0), "Labelled nodes with no split")]:
            if nodes.any():
                self.notes.append(f"{what}, which are neither trained on nor scored: {nodes.sum():,}")
        return {split: (labelled & (sides == side)).nonzero()[0] for side, split in enumerate(SPLITS)}

    def ids(self) -> np.ndarray:
        ids = self.table.arrays("SELECT id FROM nodes ORDER BY node")["id"]
        return ids.astype(np.int64) if self.table.types[self.id] != "VARCHAR" and all(map(is_integer, ids)) else ids

    def _note_duplicates(self) -> None:
        count = self.listed - len(self.rows)
        query = "SELECT id FROM listed WHERE regexp_full_match(id, $1) GROUP BY id HAVING count(*) > 1 "
        query += "ORDER BY min(rowid) LIMIT 1"
        for (name,) in self.table.rows(query, EXPONENT):
            raise self.table.refusal(self.id, f"repeats {name}, a long id that was rounded as a float", ROUNDED_REMEDY)
        if self.options.duplicate_ids is None:
            raise self.table.refusal(
                self.id,
                f"repeats an id in {count:,} rows, such as {self.table.rows(query, '(?s).*')[0][0]!r}",
                "Remove them, or set data.tables.duplicate_ids to first",
            )
        self.notes.append(f"Rows left out, as they repeat an id: {count:,}")


def _spellings(label: object) -> set[str]:
    """A setting's -1.0 may be -1 by the time that the labels are read."""
    return {str(label), str(label).removesuffix(".0")}


def _nothing(column: str, kind: str) -> str:
    return "NULL::VARCHAR"
