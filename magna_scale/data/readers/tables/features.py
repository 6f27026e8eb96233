"""The nodes' features as one float32 matrix. Until it is checked, NaN marks a gap and infinity a bad value."""

import re
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from magna_scale.data.readers.tables.files import column_key
from magna_scale.data.readers.tables.nodes import LIKE_NO_LABEL, Nodes
from magna_scale.data.readers.tables.table import NUMBER, as_text
from magna_scale.data.schema import Feature
from magna_scale.data.sql import literal
from magna_scale.errors import InputError, listing

FILE = "features.npy"
GAPS = ", ".join(map(literal, sorted({"", "none", *LIKE_NO_LABEL})))
COMMA_NUMBER = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
BOOKKEEPING = re.compile(r"index|level 0|(train|val|valid|validation|test) mask")
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class Features:
    def __init__(self, nodes: Nodes, folder: Path) -> None:
        self.nodes, self.table, self.options, self.file = nodes, nodes.table, nodes.options, folder / FILE
        self.comma = self.options.decimal_comma

    def find(self) -> list[Feature]:
        """Every column that has no other role, in the table's order, and then the file."""
        table, options = self.table, self.options
        categories = {table.require(name, "category_columns") for name in options.category_columns}
        taken = {table.require(name, "ignore_columns") for name in options.ignore_columns} | self._roles()
        keys = [key for key in table.names if key not in taken]
        top = table.select({f"f{index}": (key, as_text) for index, key in enumerate([self.nodes.id, *keys])})
        sample, found = table.rows(f"SELECT any_value(COLUMNS(*)) FROM (FROM ({top}) LIMIT 1000)")[0][1:], []
        for key, value in zip(keys, sample, strict=True):
            feature = Feature(name=table.names[key], kind="number", width=1, categories=[])
            if key in categories:
                query = table.select({"name": (key, table.name(key, mixed=True))})
                names = table.distinct(query, key, "List it in data.tables.ignore_columns")
                feature.update({"kind": "category", "width": len(names), "categories": names})
            elif table.types[key].endswith("]") or (value or "").startswith("["):
                query = f"SELECT len(items) FROM ({table.select({'items': (key, _as_list)})}) WHERE len(items) LIMIT 1"
                for (width,) in table.rows(query):
                    feature.update({"kind": "list", "width": width})
            if BOOKKEEPING.fullmatch(key):
                self.nodes.notes.append(
                    f"Warning: column {feature['name']!r} counts as a feature; if it is none, list it in "
                    "data.tables.ignore_columns"
                )
            found.append(feature)
        if self.file.exists():
            found.append(Feature(name=FILE, kind="file", width=self._load().shape[1], categories=[]))
        return found

    def read(self, features: list[Feature], added: int) -> np.ndarray:
        """A row for each kept node, and then for each added one, with NaN in the gaps."""
        table, listed = self.table, self.nodes.listed
        for feature in features:
            if feature["kind"] != "file" and column_key(feature["name"]) not in table.names:
                raise InputError(f"{table.path} has no column {feature['name']!r}, which the checkpoint needs; add it.")
        starts = list(accumulate((feature["width"] for feature in features), initial=0))
        matrix = np.zeros((listed + added, starts[-1]), np.float32)
        blocks = [(feature, matrix[:, starts[i] : starts[i + 1]]) for i, feature in enumerate(features)]
        self._numbers([(feature, block[:listed]) for feature, block in blocks if feature["kind"] == "number"])
        for feature, block in blocks:
            if fill := {"list": self._list, "category": self._category, "file": self._file}.get(feature["kind"]):
                fill(feature, block[:listed])
            block[listed:] = 0 if feature["kind"] == "category" else np.nan
        if not np.isfinite(matrix.sum(dtype=np.float64)):
            for feature, block in blocks:
                self._check(feature, block)
        self._describe(features)
        kept = self.nodes.rows
        return matrix if len(kept) == listed else matrix[np.concatenate([kept, np.arange(listed, listed + added)])]

    def _numbers(self, blocks: list[tuple[Feature, np.ndarray]]) -> None:
        if not blocks:
            return
        number = partial(_as_number, comma=self.comma)
        query = self.table.select({f"f{i}": (column_key(each["name"]), number) for i, (each, _) in enumerate(blocks)})
        arrays, doubtful = self.table.arrays(query), []
        for index, (feature, block) in enumerate(blocks):
            block[:, 0] = values = arrays.pop(f"f{index}")
            if np.isinf(values).any():
                doubtful.append((feature, np.isinf(values).nonzero()[0][:1000]))
        for feature, rows in doubtful[:20] if not self.comma else []:
            if any(
                COMMA_NUMBER.fullmatch(text) and not THOUSANDS.fullmatch(text) for text in self._cells(feature, rows)
            ):
                self.comma = True
                self._numbers(blocks)
                return

    def _list(self, feature: Feature, block: np.ndarray) -> None:
        width = feature["width"]

        def items(column: str, kind: str) -> str:
            values, element = _as_list(column, kind), kind.rpartition("[")[0] or "VARCHAR"
            return (
                f"CASE WHEN len({values}) = {width} "
                f"THEN list_transform({values}, lambda v: {_as_number('v', element)}) "
                f"ELSE repeat([CASE WHEN {column} IS NULL THEN 'nan' ELSE 'inf' END::FLOAT], {width}) END"
            )

        query = self.table.select({"items": (column_key(feature["name"]), items)})
        block[:] = self.table.arrays(f"SELECT unnest(items) AS item FROM ({query})")["item"].reshape(block.shape)

    def _category(self, feature: Feature, block: np.ndarray) -> None:
        key = column_key(feature["name"])
        query = self.table.select({"name": (key, self.table.name(key, feature["categories"], mixed=True))})
        query = f"SELECT coalesce(list_position($1, name), 0) - 1 AS place FROM ({query})"
        places = self.table.arrays(query, feature["categories"])["place"]
        block[places >= 0, places[places >= 0]] = 1
        if (new := (places < 0).nonzero()[0]).size:
            self.nodes.notes.append(
                f"Warning: {len(new):,} nodes count as of no {feature['name']}, as the checkpoint does not know "
                f"theirs, such as {self._cells(feature, new[:1])[0]!r}"
            )

    def _file(self, feature: Feature, block: np.ndarray) -> None:
        array = self._load()
        if array.shape != block.shape:
            raise InputError(
                f"{self.file} has shape {list(array.shape)}; save {block.shape[1]} features for each of the "
                f"{len(block):,} rows of {self.table.path}, in their order."
            )
        with np.errstate(over="ignore"):
            block[:] = array

    def _load(self) -> np.ndarray:
        remedy = "Save one array of numbers, nodes × features, with numpy.save."
        try:
            array = np.lib.format.open_memmap(self.file, "r")
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{self.file} cannot be read ({error}). {remedy}") from error
        if array.ndim != 2 or array.dtype.kind not in "biuf":
            raise InputError(f"{self.file} holds {array.dtype} of shape {list(array.shape)}. {remedy}")
        return array

    def _check(self, feature: Feature, block: np.ndarray) -> None:
        bad, gaps = (test(block).any(axis=1).nonzero()[0] for test in (np.isinf, np.isnan))
        where = self.file if feature["kind"] == "file" else f"{self.table.path}: column {feature['name']!r}"
        if len(bad) and feature["kind"] == "file":
            raise InputError(f"{where} is infinite or too large for {self._node(bad[0])}. Correct it.")
        if len(bad):
            (text,) = self._cells(feature, bad[:1])
            wanted = f"a list of {feature['width']} numbers" if feature["kind"] == "list" else "a finite number"
            remedy = "Correct it, or list the column in data.tables.category_columns or data.tables.ignore_columns"
            if self.comma:
                wanted += " with a decimal comma and no thousands marks"
            elif THOUSANDS.fullmatch(text):
                remedy = "Set data.tables.decimal_comma to true if that is a fraction, or remove the thousands marks"
            raise InputError(f"{where} holds {text[:60]!r} for {self._node(bad[0])}, which is not {wanted}. {remedy}.")
        if len(gaps) and self.options.fill_gaps is None:
            raise InputError(
                f"{where} has a gap for {self._node(gaps[0])} (nodes with one: {len(gaps):,}). "
                "Fill them, or set data.tables.fill_gaps to zero or mean."
            )

    def _cells(self, feature: Feature, rows: np.ndarray) -> list[str]:
        query = self.table.select({"text": (column_key(feature["name"]), as_text)})
        query = f"SELECT coalesce(text, '') AS text FROM ({query}) LIMIT {rows[-1] + 1}"
        return list(self.table.arrays(query)["text"][rows])

    def _node(self, row: int) -> str:
        if row >= self.nodes.listed:
            return "the nodes that only edges name"
        return f"node {self.table.rows('SELECT id FROM listed WHERE rowid = $1', int(row))[0][0]!r}"

    def _roles(self) -> set[str | None]:
        return {self.nodes.id, self.nodes.label, self.nodes.split}

    def _describe(self, features: list[Feature]) -> None:
        units = {"category": "categories", "list": "numbers", "file": "numbers"}
        names = [
            f"{f['name']} ({f['width']:,} {units[f['kind']]})" if f["kind"] in units else f["name"] for f in features
        ]
        self.nodes.notes.append(f"Features: {listing(names) or 'none, so the training labels are the input'}")
        used = self._roles() | {column_key(feature["name"]) for feature in features}
        unused = [name for key, name in self.table.names.items() if key not in used]
        if unused := unused + ["one without a name"] * self.table.nameless:
            self.nodes.notes.append(f"Node columns not used: {listing(unused)}")


def _as_list(column: str, kind: str) -> str:
    """NumPy prints an array without commas, and pandas saves it so."""
    if kind.endswith("]"):
        return column
    text = f"{column}::VARCHAR"
    spaced = rf"regexp_extract_all({text}, '[^\s\[\]]+')"
    return f"CASE WHEN {text} LIKE '[%]' AND {text} NOT LIKE '%,%' THEN {spaced} ELSE TRY_CAST({text} AS VARCHAR[]) END"


def _as_number(column: str, kind: str, comma: bool = False) -> str:
    if NUMBER.fullmatch(kind):
        return f"CASE WHEN {column} IS NULL THEN 'nan' ELSE coalesce(TRY_CAST({column} AS FLOAT), 'inf') END"
    text = f"{column}::VARCHAR"
    number = f"translate({text}, ',.', '.!')" if comma else text
    return (
        f"coalesce(TRY_CAST({number} AS FLOAT), CASE WHEN lower(coalesce({text}, '')) IN ({GAPS}) THEN 'nan' "
        f"ELSE CASE lower({text}) WHEN 'true' THEN '1' WHEN 'false' THEN '0' ELSE 'inf' END END::FLOAT)"
    )
