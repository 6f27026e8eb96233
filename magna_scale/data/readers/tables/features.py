"""The nodes' features as one float32 matrix. Until it is checked, NaN marks a gap and infinity a bad value."""

import re
from itertools import accumulate
from pathlib import Path

import numpy as np

from magna_scale.data.offsets import subtract_offsets
from magna_scale.data.readers.tables.doubts import HUGE, feature_doubts
from magna_scale.data.readers.tables.files import FEATURE_FILE, feature_file, numbered_in_sequence
from magna_scale.data.readers.tables.nodes import Nodes
from magna_scale.data.readers.tables.numbers import GROUPED, NUMBER_TYPE, SETTLE, Numbers, as_number, is_gap
from magna_scale.data.readers.tables.table import as_text
from magna_scale.data.readers.tables.text import column_key
from magna_scale.data.schema import Feature
from magna_scale.errors import InputError, listing


class Features:
    def __init__(self, nodes: Nodes, folder: Path) -> None:
        self.nodes, self.table, self.options = nodes, nodes.table, nodes.options
        self.file, self.numbers = feature_file(folder) or folder / FEATURE_FILE, Numbers(nodes.table, nodes.options)
        self.offsets: np.ndarray | None = None  # which ``read`` has subtracted

    def find(self) -> list[Feature]:
        """Every column that has no other role, in the table's order, and then the file."""
        table, options = self.table, self.options
        categories = {table.require(name, "category_columns") for name in options.category_columns}
        taken = {table.require(name, "ignore_columns") for name in options.ignore_columns} | self._roles()
        keys, found = [key for key in table.names if key not in taken], []
        lists = self._list_columns([key for key in keys if key not in categories])
        for key in keys:
            feature = Feature(name=table.names[key], kind="number", width=1, categories=[])
            if key in categories:
                query = table.select({"name": (key, table.name(key, mixed=True))})
                names = table.distinct(query, key, "List it in data.tables.ignore_columns")
                feature.update({"kind": "category", "width": len(names), "categories": names})
            elif key in lists:
                query = f"SELECT len(items) FROM ({table.select({'items': (key, _as_list)})}) WHERE len(items) LIMIT 1"
                for (width,) in table.rows(query):
                    feature.update({"kind": "list", "width": width})
            found.append(feature)
        if self.file.exists():
            found.append(Feature(name=FEATURE_FILE, kind="file", width=self._load().shape[1], categories=[]))
        return found

    def read(self, features: list[Feature], added: int) -> np.ndarray:
        """A row for each kept node, and then for each added one, with NaN in the gaps."""
        table, listed = self.table, self.nodes.listed
        for feature in features:
            if feature["kind"] != "file" and column_key(feature["name"]) not in table.names:
                raise InputError(f"{table.path} has no column {feature['name']!r}, which the checkpoint needs; add it.")
        starts = np.array([*accumulate((feature["width"] for feature in features), initial=0)])
        matrix = np.zeros((listed + added, starts[-1]), np.float32)
        blocks = [(feature, matrix[:, starts[i] : starts[i + 1]]) for i, feature in enumerate(features)]
        plain = [index for index, feature in enumerate(features) if feature["kind"] == "number"]
        self.numbers.read([column_key(features[index]["name"]) for index in plain], matrix[:listed], starts[plain])
        for feature, block in blocks:
            if fill := {"list": self._list, "category": self._category, "file": self._file}.get(feature["kind"]):
                fill(feature, block[:listed])
            block[listed:] = 0 if feature["kind"] == "category" else np.nan
        if not -HUGE < matrix.min(initial=0) <= matrix.max(initial=0) < HUGE:
            for feature, block in blocks:
                self._check(feature, block)
        self.offsets = subtract_offsets(matrix[:listed], lambda columns: self._exact(features, starts, columns))
        self._describe(features)
        self._warn(blocks, starts)
        kept = self.nodes.rows
        return matrix if len(kept) == listed else matrix[np.concatenate([kept, np.arange(listed, listed + added)])]

    def _list_columns(self, keys: list[str]) -> set[str]:
        """Those whose first cell that is no gap is a list. The search goes past the top rows only if it must."""
        lists = set()
        for scan, columns in self.table.scans:
            unknown = [key for key in keys if not NUMBER_TYPE.fullmatch(columns[key].type)]
            for limit in ("LIMIT 100", ""):
                if not unknown:
                    break
                cells = ", ".join(f"{columns[key].value}::VARCHAR" for key in unknown)
                rows = f"SELECT [{cells}] AS cells FROM {scan.source} {limit}"
                stacked = f"SELECT unnest(range({len(unknown)})) AS place, trim(unnest(cells)) AS cell FROM ({rows})"
                query = f"SELECT place, bool_or(cell LIKE '[%') FROM ({stacked}) WHERE NOT {is_gap('cell')} GROUP BY 1"
                seen = {unknown[place]: is_list for place, is_list in self.table.rows(query)}
                lists |= {key for key, is_list in seen.items() if is_list}
                unknown, keys = ([key for key in each if key not in seen] for each in (unknown, keys))
        return lists

    def _exact(self, features: list[Feature], starts: np.ndarray, columns: np.ndarray) -> np.ndarray:
        owners, out = starts.searchsorted(columns, "right") - 1, np.empty((self.nodes.listed, len(columns)))
        plain = np.array([features[owner]["kind"] == "number" for owner in owners])
        out[:, plain] = self.numbers.exact([column_key(features[owner]["name"]) for owner in owners[plain]], len(out))
        for owner in np.unique(owners[~plain]):
            feature, within = features[owner], columns[owners == owner] - starts[owner]
            if feature["kind"] == "category":
                out[:, owners == owner] = 0
            else:
                whole = self._load() if feature["kind"] == "file" else self._items(feature, "DOUBLE")
                out[:, owners == owner] = whole[:, within]
        return out

    def _warn(self, blocks: list[tuple[Feature, np.ndarray]], starts: np.ndarray) -> None:
        table, listed = self.table, self.nodes.listed
        doubts: list[str] = []
        for (feature, block), start in zip(blocks, starts, strict=False):
            if len(doubts) == 5:
                break
            offset = 0 if self.offsets is None else self.offsets[start : start + 1].sum()
            doubts += feature_doubts(feature, block[:listed], offset)
        if self.numbers.doubt is not None:
            row, column = self.numbers.doubt
            feature = blocks[starts.searchsorted(column, "right") - 1][0]
            doubts.append(
                f"{self._cell(feature, row)!r} in column {feature['name']!r} is read as a fraction, but its mark may "
                f"group thousands. {SETTLE}"
            )
        if blocks and blocks[-1][0]["kind"] == "file" and not numbered_in_sequence(table.files):
            order = listing((path.relative_to(table.path) for path in table.files), 3)
            doubts.append(
                f"the rows of {self.file.name} are taken to follow the parts of {table.path.name} in the order "
                f"{order}, which their names leave in doubt. If they do not, save the nodes as one file"
            )
        self.nodes.notes += [f"Warning: {doubt}" for doubt in doubts]

    def _list(self, feature: Feature, block: np.ndarray) -> None:
        block[:] = self._items(feature, "FLOAT")

    def _items(self, feature: Feature, to: str) -> np.ndarray:
        width = feature["width"]

        def items(column: str, kind: str) -> str:
            values, element = _as_list(column, kind), kind.rpartition("[")[0] or "VARCHAR"
            return (
                f"CASE WHEN len({values}) = {width} "
                f"THEN list_transform({values}, lambda v: {as_number('v', element, '.', to)}) "
                f"ELSE repeat([CASE WHEN {is_gap(column)} THEN 'nan' ELSE 'inf' END::{to}], {width}) END"
            )

        query = self.table.select({"items": (column_key(feature["name"]), items)})
        return self.table.arrays(f"SELECT unnest(items) AS item FROM ({query})")["item"].reshape(-1, width)

    def _category(self, feature: Feature, block: np.ndarray) -> None:
        key = column_key(feature["name"])
        query = self.table.select({"name": (key, self.table.name(key, feature["categories"], mixed=True))})
        query = f"SELECT coalesce(list_position($1, name), 0) - 1 AS place FROM ({query})"
        places = self.table.arrays(query, feature["categories"])["place"]
        block[places >= 0, places[places >= 0]] = 1
        if (new := (places < 0).nonzero()[0]).size:
            self.nodes.notes.append(
                f"Warning: {len(new):,} nodes count as of no {feature['name']}, as the checkpoint does not know "
                f"theirs, such as {self._cell(feature, new[0])!r}"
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
            text = self._cell(feature, bad[0])
            wanted = f"a list of {feature['width']} numbers" if feature["kind"] == "list" else "a finite number"
            remedy = "Correct it, or list the column in data.tables.category_columns or data.tables.ignore_columns"
            if self.numbers.comma:
                wanted += " with a decimal comma"
            if self.numbers.named is None and any(re.fullmatch(pattern, text) for pattern in GROUPED.values()):
                wanted, remedy = f"{wanted} beyond doubt", SETTLE
            raise InputError(f"{where} holds {text[:60]!r} for {self._node(bad[0])}, which is not {wanted}. {remedy}.")
        if len(gaps) and self.options.fill_gaps is None:
            raise InputError(
                f"{where} has a gap for {self._node(gaps[0])} (nodes with one: {len(gaps):,}). "
                "Fill them, or set data.tables.fill_gaps to zero or mean."
            )
        for row, column in np.argwhere(np.abs(block) >= HUGE)[:1]:
            self.nodes.notes.append(
                f"Warning: {'' if feature['kind'] == 'file' else 'column '}{feature['name']!r} holds "
                f"{block[row, column]:.3g} for {self._node(row)}. If that stands for a gap, leave the cell empty"
            )

    def _cell(self, feature: Feature, row: int) -> str:
        query = self.table.select({"text": (column_key(feature["name"]), as_text)})
        return self.table.rows(f"SELECT coalesce(text, '') FROM ({query}) LIMIT 1 OFFSET {row}")[0][0]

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
