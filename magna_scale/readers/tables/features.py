"""The nodes' dense features as one float32 matrix. Until it is checked, NaN marks a gap and infinity a bad value."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from magna_scale.errors import InputError
from magna_scale.graph.offsets import subtract_offsets
from magna_scale.graph.schema import Feature
from magna_scale.readers.feature_file import open_matrix
from magna_scale.readers.tables.columns import likely_role
from magna_scale.readers.tables.dates import as_date, date_features, read_dates
from magna_scale.readers.tables.doubts import HUGE, feature_doubts
from magna_scale.readers.tables.nodes import Nodes
from magna_scale.readers.tables.numbers import GROUPED, SETTLE, Numbers, as_list, as_number, is_gap
from magna_scale.readers.tables.options import TableError
from magna_scale.readers.tables.sentence_encoder import SentenceEncoder
from magna_scale.readers.tables.text import column_key

MOST_PROBLEMS = 20  # in one message


class Features:
    def __init__(self, nodes: Nodes, files: dict[str, list[Path]], train: np.ndarray | None) -> None:
        """``files`` has the parts of each feature that is a file, by its name. Without ``train``, all nodes count."""
        self.training_rows = np.arange(nodes.listed) if train is None else nodes.rows_of(train)
        self.nodes, self.table, self.options = nodes, nodes.table, nodes.options
        self.files, self.numbers = files, Numbers(nodes.table, nodes.options)
        self.offsets: np.ndarray | None = None  # which ``read`` has subtracted
        self._encoder: SentenceEncoder | None = None

    def read(self, features: list[Feature], added: int, offsets: np.ndarray | None) -> np.ndarray:
        """A row for each kept node and then each added one, with NaN in the gaps. ``offsets`` are a checkpoint's."""
        table, listed = self.table, self.nodes.listed
        for feature in features:
            if feature["kind"] == "embedding":
                self._load_encoder(feature)
        starts = np.array([*accumulate((feature["width"] for feature in features), initial=0)])
        matrix = table.scratch.zeros((listed + added, starts[-1]), np.float32)
        blocks = [(feature, matrix[:, starts[i] : starts[i + 1]]) for i, feature in enumerate(features)]
        plain = [index for index, feature in enumerate(features) if feature["kind"] == "number"]
        self.numbers.read([column_key(features[index]["name"]) for index in plain], matrix[:listed], starts[plain])
        fills = {"list": self._list, "category": self._category, "file": self._file, "date": self._date}
        for feature, block in blocks:
            if fill := fills.get(feature["kind"]):
                fill(feature, block[:listed])
            block[listed:] = 0 if feature["kind"] in ("category", "embedding") else np.nan
        if not -HUGE < matrix.min(initial=0) <= matrix.max(initial=0) < HUGE:
            problems = [problem for feature, block in blocks for problem in self._problems(feature, block)]
            if problems:
                raise self._together(problems)
        for feature, block in blocks:  # last, as it is slow
            if feature["kind"] == "embedding" and self._encoder is not None:
                self._encoder.encode(
                    table.texts(column_key(feature["name"])), block[:listed], f"Encoding {feature['name']}"
                )
        exact = partial(self._exact, features, starts)
        self.offsets = subtract_offsets(matrix[:listed], exact, self.training_rows, offsets)
        self._warn(blocks, starts)
        return self.nodes.kept_of(matrix, added)

    def _load_encoder(self, feature: Feature) -> None:
        """A checkpoint names its own, but a folder may have moved since."""
        name = self.options.text_encoder
        name = name if Path(name).expanduser().is_dir() else feature.get("encoder", name)
        self._encoder = encoder = self._encoder or SentenceEncoder(name, self.table.scratch.folder.parent)
        if feature.setdefault("encoder_digest", encoder.digest) != encoder.digest:
            raise InputError(
                f"{encoder.name} has other weights than the model that encoded the training text. "
                "Set data.tables.text_encoder to a folder with that model."
            )
        feature["width"] = encoder.width
        feature.setdefault("encoder", encoder.name)

    def _date(self, feature: Feature, block: np.ndarray) -> None:
        seconds = self._seconds(feature)
        block[:] = date_features(seconds, feature["origin"])
        if np.isfinite(seconds).any():
            first, last = as_date(np.nanmin(seconds)), as_date(np.nanmax(seconds))
            self.nodes.notes.append(f"Dates in {feature['name']}: from {first} to {last}")

    def _seconds(self, feature: Feature) -> np.ndarray:
        key = column_key(feature["name"])
        seconds, day_first = read_dates(self.table, key, self.options.day_first, feature.get("day_first"))
        known = seconds[self.training_rows]
        known = known[~np.isnan(known)]
        feature.setdefault("day_first", day_first)
        feature.setdefault("origin", float(known.min()) if len(known) else 0)  # near 0, float16 tells most dates apart
        return seconds

    def _exact(self, features: list[Feature], starts: np.ndarray, columns: np.ndarray) -> np.ndarray:
        owners = starts.searchsorted(columns, "right") - 1
        out = self.table.scratch.zeros((self.nodes.listed, len(columns)), np.float64)
        plain = np.array([features[owner]["kind"] == "number" for owner in owners])
        self.numbers.exact([column_key(features[owner]["name"]) for owner in owners[plain]], out, plain.nonzero()[0])
        read = {
            "file": self._load,
            "list": self._items,
            "date": lambda each: date_features(self._seconds(each), each["origin"]),
        }
        for owner in np.unique(owners[~plain]):
            if (feature := features[owner])["kind"] in read:
                whole = read[feature["kind"]](feature)
                for place in (owners == owner).nonzero()[0]:
                    out[:, place] = whole[:, columns[place] - starts[owner]]
        return out

    def _warn(self, blocks: list[tuple[Feature, np.ndarray]], starts: np.ndarray) -> None:
        listed = self.nodes.listed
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
        self.nodes.notes += [f"Warning: {doubt}" for doubt in doubts]

    def _list(self, feature: Feature, block: np.ndarray) -> None:
        block[:] = self._items(feature, "FLOAT")

    def _items(self, feature: Feature, to: str = "DOUBLE") -> np.ndarray:
        width = feature["width"]

        def items(column: str, kind: str) -> str:
            values, element = as_list(column, kind), kind.rpartition("[")[0] or "VARCHAR"
            return (
                f"CASE WHEN len({values}) = {width} "
                f"THEN list_transform({values}, lambda v: {as_number('v', element, '.', to)}) "
                f"ELSE repeat([CASE WHEN {is_gap(column)} THEN 'nan' ELSE 'inf' END::{to}], {width}) END"
            )

        query = self.table.select({"items": (column_key(feature["name"]), items)})
        dtype = np.float32 if to == "FLOAT" else np.float64
        return self.table.column(f"SELECT unnest(items) FROM ({query})", dtype).reshape(-1, width)

    def _category(self, feature: Feature, block: np.ndarray) -> None:
        key = column_key(feature["name"])
        query = self.table.select({"name": (key, self.table.name(key, feature["categories"], mixed=True))})
        query = f"SELECT coalesce(list_position($1, name), 0) - 1 AS place FROM ({query})"
        places = self.table.column(query, np.int16, feature["categories"])
        block[places >= 0, places[places >= 0]] = 1
        if (new := (places < 0).nonzero()[0]).size:
            self.nodes.note_unknown_values(
                f"{len(new):,} nodes count as of no {feature['name']}, as training does not know "
                f"theirs, such as {self._cell(feature, new[0])!r}"
            )

    def _file(self, feature: Feature, block: np.ndarray) -> None:
        files, stop = self.files[feature["name"]], 0
        parts = list(map(open_matrix, files))
        for file, part in zip(files, parts, strict=True):
            if (sum(map(len, parts)), part.shape[1]) != block.shape:
                raise InputError(
                    f"{file} has shape {list(part.shape)}; save {block.shape[1]} features for each of the "
                    f"{len(block):,} rows of {self.table.path}, in their order."
                )
            with np.errstate(over="ignore"):
                block[stop : (stop := stop + len(part))] = part

    def _load(self, feature: Feature) -> np.ndarray:
        parts = list(map(open_matrix, self.files[feature["name"]]))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _together(self, problems: list[TableError]) -> TableError:
        keys: dict[str, Any] = {}
        for key, value in (pair for problem in problems for pair in problem.keys.items()):
            keys[key] = [*keys.get(key, getattr(self.options, key)), *value] if isinstance(value, list) else value
        lines = list(map(str, problems[:MOST_PROBLEMS]))
        lines += [f"{len(problems) - MOST_PROBLEMS:,} more columns have a problem."] * (len(problems) > MOST_PROBLEMS)
        return TableError("\n".join(lines), **keys)

    def _problems(self, feature: Feature, block: np.ndarray) -> Iterator[TableError]:
        def rows_with(test: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
            return np.concatenate([test(rows).any(axis=1) for rows in self.table.scratch.split(block)]).nonzero()[0]

        bad, gaps = rows_with(np.isinf), rows_with(np.isnan)
        name = feature["name"]
        where = self.files[name][0] if feature["kind"] == "file" else f"{self.table.path}: column {name!r}"
        if len(bad) and feature["kind"] == "file":
            yield TableError(f"{where} is infinite or too large for {self._node(bad[0])}. Correct it.")
        elif len(bad):
            text, role = self._cell(feature, bad[0]), likely_role(self.table, column_key(name))
            wanted = f"a list of {feature['width']} numbers" if feature["kind"] == "list" else "a finite number"
            kind = "category_columns" if role == "ignore_columns" else role
            remedy = f"Correct it, or list the column in data.tables.{kind} or data.tables.ignore_columns"
            if self.numbers.comma:
                wanted += " with a decimal comma"
            if self.numbers.named is None and any(re.fullmatch(pattern, text) for pattern in GROUPED.values()):
                wanted, remedy = f"{wanted} beyond doubt", SETTLE
            message = f"{where} holds {text[:60]!r} for {self._node(bad[0])}, which is not {wanted}. {remedy}."
            yield TableError(message, **{role: [name]})
        elif len(gaps) and self.options.fill_gaps is None:
            yield TableError(
                f"{where} has a gap for {self._node(gaps[0])} (nodes with one: {len(gaps):,}). "
                "Fill them, or set data.tables.fill_gaps to zero or mean.",
                fill_gaps="mean",
            )
        for row in rows_with(lambda rows: np.abs(rows) >= HUGE)[:1]:
            column = (np.abs(block[row]) >= HUGE).argmax()
            self.nodes.notes.append(
                f"Warning: {'' if feature['kind'] == 'file' else 'column '}{feature['name']!r} holds "
                f"{block[row, column]:.3g} for {self._node(row)}. If that stands for a gap, leave the cell empty"
            )

    def _cell(self, feature: Feature, row: int) -> str:
        return self.table.cell(column_key(feature["name"]), row)

    def _node(self, row: int) -> str:
        if row >= self.nodes.listed:
            return "the nodes that only edges name"
        return f"node {self.table.rows('SELECT id FROM listed WHERE rowid = $1', int(row))[0][0]!r}"
