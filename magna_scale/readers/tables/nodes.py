"""The nodes' ids, labels and splits. They are kept in the DuckDB table ``nodes``, numbered by ``node``."""

import re

import numpy as np

from magna_scale.errors import InputError, listing
from magna_scale.graph.convert import is_labelled
from magna_scale.graph.source import SPLITS
from magna_scale.graph.sql import literal
from magna_scale.readers.splitting import hashed_split
from magna_scale.readers.tables.dates import read_dates
from magna_scale.readers.tables.doubts import class_doubts
from magna_scale.readers.tables.numbers import LIKE_A_GAP
from magna_scale.readers.tables.options import HASH_KEYS, Tables
from magna_scale.readers.tables.table import EXPONENT, INTEGER, ROUNDED_REMEDY, Expression, Table, is_integer
from magna_scale.readers.tables.text import column_key

FIRSTS = "SELECT min(rowid) FROM listed GROUP BY id"
IDS = "SELECT id FROM nodes ORDER BY node"
LIKE_A_LABEL = re.compile(r"\b(label|class|target|type|category|y)\b")
SIDES = {"train": 0, "training": 0, "valid": 1, "val": 1, "validation": 1, "test": 2, "testing": 2}


class Nodes:
    def __init__(
        self, table: Table, options: Tables, task: str | None, classes: list[str] | list[int] | None, notes: list[str]
    ) -> None:
        """With a checkpoint's ``classes``, the table needs no labels. Without a ``task``, it has none."""
        self.table, self.options, self.notes = table, options, notes
        self.visible: np.ndarray | None = None  # unless a checkpoint has the vocabularies
        self.unknown_classes: list[str] = []  # which are numbered after a checkpoint's
        self.skipped = [text for name in options.unlabelled or () for text in _spellings(name)]
        self.id, self.labelled = table.require(options.id_column, "id_column"), task is not None
        if task == "multiclass" and len(options.label_columns) > 1:
            raise InputError(
                "data.tables.label_column names several columns; set data.task to multilabel or regression."
            )
        named = [name for name in options.label_columns if classes is None or column_key(name) in table.names]
        others = [key for key in table.names if key not in (self.id, options.split_column)]
        guess = [*others, *filter(LIKE_A_LABEL.search, others)][-1] if others and len(named) == 1 else None
        self.targets = list(dict.fromkeys(table.require(name, "label_column", guess) for name in named if task))
        self.label = self.targets[0] if len(self.targets) == 1 else None
        self.split = table.optional(options.split_column, Tables.split_column, "split_column")
        present = column_key(options.split_by_date) in self.table.names
        dated = options.split_by_date is not None and (present or (task is not None and classes is None))
        self.date = table.require(options.split_by_date, "split_by_date") if dated else None
        self.roles = {self.id, *self.targets, self.split}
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
        ((self.kept,),) = table.rows("SELECT count(DISTINCT id) FROM listed")
        if self.kept == self.listed:
            table.rows("CREATE TABLE nodes AS SELECT rowid::INTEGER AS node, * FROM listed")
        else:
            self._note_duplicates()
            number = "(row_number() OVER (ORDER BY rowid) - 1)::INTEGER AS node"
            table.rows(f"CREATE TABLE nodes AS SELECT {number}, * FROM listed WHERE rowid IN ({FIRSTS}) ORDER BY node")

    def firsts(self) -> np.ndarray:
        """The row of each kept node."""
        return self.table.column(f"{FIRSTS} ORDER BY 1", np.int64)

    def kept_of(self, matrix: np.ndarray, added: int) -> np.ndarray:
        """From a row for each listed node and each added one, those of the added ones and the first of each id."""
        if self.kept == self.listed:
            return matrix
        scratch, firsts = self.table.scratch, self.firsts()
        kept, step = (
            np.append(firsts, np.arange(self.listed, self.listed + added)),
            scratch.block_rows(matrix[0].nbytes),
        )
        rows = (matrix[kept[start : start + step]] for start in range(0, len(kept), step))
        return scratch.concatenate(rows, matrix.dtype, matrix.shape[1:])

    def _classes(self) -> list[str] | list[int]:
        assert self.label is not None
        table = self.table
        remedy = "Name a column of classes in data.tables.label_column"
        otherwise = f"{remedy}, or set data.task to regression or multilabel"
        names = table.distinct("SELECT label FROM nodes WHERE label IS NOT NULL", self.label, otherwise)
        if absent := [name for name in self.options.unlabelled or () if _spellings(name).isdisjoint(names)]:
            self.notes.append(f"Warning: data.tables.unlabelled names {absent[0]!r}, which is no node's label")
        names = [name for name in names if name not in self.skipped]
        doubtful = [name for name in names if name.casefold() in LIKE_A_GAP]
        if doubtful and self.options.unlabelled is None:
            raise table.refusal(
                self.label,
                f"holds {doubtful[0]!r}, which may be a class or a gap",
                f'Set data.tables.unlabelled to "[{doubtful[0]!r}]" if it means no label, or to [] if it is a class',
                unlabelled=doubtful,
            )
        if len(names) < 2:
            raise table.refusal(self.label, f"holds {'only ' + repr(names[0]) if names else 'no label'}", remedy)
        ((labelled,),) = table.rows("SELECT count(label) FROM nodes")
        self.notes += [f"Warning: {doubt}" for doubt in class_doubts(names, labelled, self.options)]
        integers = table.types[self.label] != "VARCHAR" and all(map(is_integer, names))
        return list(map(int, names)) if integers else names

    def labels(self, known: list[str] | list[int] | None) -> tuple[list[str] | list[int], np.ndarray]:
        """The classes, unless a checkpoint has them ``known``; and each node's number of one, or −1."""
        classes = self._classes() if known is None else known
        names = list(map(str, classes))
        if known is not None and self.label is not None:
            self.note_unknown_classes("SELECT label AS name FROM nodes", names + self.skipped)
        names += self.unknown_classes
        query = "SELECT coalesce(list_position($1, label), 0) - 1 AS number FROM nodes ORDER BY node"
        labels = self.table.column(query, np.int16, names)
        counts = np.sum([np.bincount(b + 1, minlength=len(names) + 1)[1:] for b in self.table.scratch.split(labels)], 0)
        self.notes.append(f"Classes: {listing((f'{name} ({n:,})' for name, n in zip(names, counts, strict=True)), 50)}")
        return classes, labels

    def note_unknown_classes(self, query: str, known: list[str]) -> None:
        """Find those that ``query`` gives as ``name``, and that a checkpoint lacks."""
        assert self.label is not None
        unknown = f"SELECT name FROM ({query}) WHERE name NOT IN ({', '.join(map(literal, known))})"
        self.unknown_classes = self.table.distinct(unknown, self.label, "Correct the labels, or leave the column out")
        if self.unknown_classes:
            self.notes.append(
                f"Warning: the checkpoint cannot predict {listing(self.unknown_classes)}, so each score counts that "
                "as a mistake wherever it is a node's label"
            )

    def rows_of(self, nodes: np.ndarray) -> np.ndarray:
        """The table's rows for those of ``nodes`` that have one."""
        listed = nodes[nodes < self.kept]
        return listed if self.kept == self.listed else self.firsts()[listed]

    def fit_on(self, visible: np.ndarray) -> None:
        """From now on, vocabularies come from these nodes alone, [N] bool."""
        self.visible = visible
        self.table.connection.register("visible_places", {"place": self.rows_of(visible.nonzero()[0])})
        self.table.rows("CREATE TABLE visible AS FROM visible_places")
        self.table.connection.unregister("visible_places")

    def note_unknown_values(self, text: str) -> None:
        """On the training graph it is usual that some values occur only among the held-out nodes."""
        self.notes.append(f"Warning: {text}" if self.visible is None else text)

    def check_split_keys(self) -> None:
        """Refuse a key of the hashed split that something else overrules."""
        options = self.options
        keys: tuple[str, ...]
        if options.split_dates:
            decider, keys = "data.tables.split_dates", HASH_KEYS
        elif options.split_by_date is not None:
            decider, keys = "data.tables.split_by_date", ("split_seed",)
        elif self.split is not None:
            decider, keys = f"the column {self.table.names[self.split]!r}", HASH_KEYS
        else:
            return
        for key in keys:
            if key in options.changes():
                raise InputError(f"data.tables.{key} has no effect, since {decider} decides the split; drop either.")

    def splits(self, labels: np.ndarray, by_date: np.ndarray | None) -> dict[str, np.ndarray]:
        """``by_date`` has each node's place in ``SPLITS``, if a date decides that."""
        table, options = self.table, self.options
        labelled = np.concatenate([*map(is_labelled, table.scratch.split(labels))])
        if by_date is not None:
            sides = by_date
        elif self.split is None:
            shares, blocks = (options.valid_share, options.test_share), table.stream(IDS)
            sides = table.scratch.concatenate(
                (hashed_split(b["id"], options.split_seed, *shares) for b in blocks), np.int8
            )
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
                    ignore_columns=[*options.ignore_columns, table.names[self.split]],
                    split_column=None,
                )
            query = f"SELECT coalesce(list_position($1, {name}), 0) AS place FROM nodes ORDER BY node"
            sides = np.array([-1, *SIDES.values()], np.int8)[table.column(query, np.int8, list(SIDES))]
            self.notes.append(f"Split: by the column {table.names[self.split]}")
        for nodes, what in [(~labelled, "Unlabelled nodes"), (labelled & (sides < 0), "Labelled nodes with no split")]:
            if nodes.any():
                self.notes.append(f"{what}, which are neither trained on nor scored: {nodes.sum():,}")
        return {split: (labelled & (sides == side)).nonzero()[0] for side, split in enumerate(SPLITS)}

    def seconds(self, count: int, earlier: bool | None) -> tuple[np.ndarray, bool | None]:
        """As ``read_dates``, of the column that splits, for the kept nodes and those added up to ``count``."""
        seconds, day_first = np.full(count, np.nan), earlier
        if self.date is not None:
            listed, day_first = read_dates(self.table, self.date, self.options.day_first, earlier)
            seconds[: self.kept] = listed[self.firsts()]
        return seconds, day_first

    def _note_duplicates(self) -> None:
        count = self.listed - self.kept
        query = "SELECT id FROM listed WHERE regexp_full_match(id, $1) GROUP BY id HAVING count(*) > 1 "
        query += "ORDER BY min(rowid) LIMIT 1"
        for (name,) in self.table.rows(query, EXPONENT):
            raise self.table.refusal(self.id, f"repeats {name}, a long id that was rounded as a float", ROUNDED_REMEDY)
        if self.options.duplicate_ids is None:
            raise self.table.refusal(
                self.id,
                f"repeats an id in {count:,} rows, such as {self.table.rows(query, '(?s).*')[0][0]!r}",
                "Remove them, or set data.tables.duplicate_ids to first",
                duplicate_ids="first",
            )
        self.notes.append(f"Rows left out, as they repeat an id: {count:,}")


def numbered(query: str) -> str:
    """A query of the table's rows, with each one's ``place``."""
    return f"SELECT row_number() OVER () - 1 AS place, * FROM ({query})"


def only_visible(query: str) -> str:
    """Of a query with a ``place``, the rows that ``Nodes.fit_on`` was given."""
    return f"FROM ({query}) SEMI JOIN visible USING (place)"


def stored_ids(table: Table, nodes: str, as_text: bool) -> dict[str, np.ndarray]:
    """The ids of the DuckDB table ``nodes``, as the store keeps them. Whole numbers stay so, unless ``as_text``."""
    if not as_text and not table.rows(f"SELECT id FROM {nodes} WHERE NOT regexp_full_match(id, $1) LIMIT 1", INTEGER):
        return {"ids": table.column(f"SELECT id::BIGINT FROM {nodes} ORDER BY node", np.int64)}
    blocks = table.stream(f"SELECT id FROM {nodes} ORDER BY node")
    text = table.scratch.concatenate((np.frombuffer("".join(b["id"]).encode(), np.uint8) for b in blocks), np.uint8)
    sizes = table.column(f"SELECT strlen(id) FROM {nodes} ORDER BY node", np.int64)
    starts = table.scratch.zeros((len(sizes) + 1,), np.int64)
    np.cumsum(sizes, out=starts[1:])
    return {"id_text": text, "id_starts": starts}


def _spellings(label: object) -> set[str]:
    """A setting's -1.0 may be -1 by the time that the labels are read."""
    return {str(label), str(label).removesuffix(".0")}


def _nothing(column: str, kind: str) -> str:
    return "NULL::VARCHAR"
