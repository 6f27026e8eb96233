"""One table, whatever it was read from, with its columns under the keys of their names."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from magna_scale.columns.cells import Cells, Conventions, as_text, matches, may_contain
from magna_scale.errors import InputError, TableError, listing
from magna_scale.graph.schema import column_key
from magna_scale.readers.tables.files import Parts
from magna_scale.readers.tables.headers import NAMELESS
from magna_scale.readers.tables.loading import Loader
from magna_scale.readers.tables.options import Tables

# Whole numbers that have lost no digit: 60.00, R's 1e+05, and the long form of numpy.savetxt.
WHOLE_AS_FLOAT = r"-?((0|[1-9][0-9]*)\.0+|[0-9](\.[0-9]{1,3}|\.[0-9]{15,})?e\+[0-9]{2})"
SHORTENED = r"-?[0-9][.,][0-9]+[eE]\+[0-9]+"  # as a spreadsheet writes a long id
ROUNDED_REMEDY = "Save the ids as integers or as text, from where they were still exact"
MARK_ROWS = 200


class Table:
    """A column without a name has the key "unnamed: N", and a name that comes again gets its place after it."""

    def __init__(self, parts: Parts, role: str, options: Tables, loader: Loader, numbered: bool = False) -> None:
        """With ``numbered``, the first row is data, and the columns get numbers for names."""
        self.parts = parts
        self.title = parts.title
        self.options = options
        self.loader = loader
        text_options = options.text_options(role)
        data, self.delimiter = loader.load(parts, role, text_options._replace(header=()) if numbered else text_options)
        self.names: dict[str, str] = {}
        for place, name in enumerate(data.column_names):
            name = f"Unnamed: {place}" if NAMELESS.fullmatch(column_key(name)) else name
            if column_key(name) in self.names and role != "edges":
                raise InputError(f"{self.title} has two columns named {name!r}; rename one.")
            name = f"{name} {place + 1}" if column_key(name) in self.names else name
            self.names[column_key(name)] = name
        self.columns = dict(zip(self.names, data.columns, strict=True))
        repeats = [self.equal_to(key, name) for key, name in list(self.names.items())[:3]]
        self.keep(~np.logical_and.reduce(repeats))  # a header comes again where files were joined

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    @property
    def keys(self) -> list[str]:
        """Of the columns that have a name."""
        return [key for key in self.names if not NAMELESS.fullmatch(key)]

    def require(self, name: object, setting: str) -> str:
        """The key of a column that a setting names."""
        if column_key(name) not in self.names:
            names = listing(self.names.values())
            raise TableError(f"{self.title} has no column {name!r}. Set data.tables.{setting} to one of: {names}.")
        return column_key(name)

    def cells(self, key: str) -> Cells:
        return Cells(self.names[key], self.columns[key], self.title, self.conventions)

    def add(self, name: str, values: pa.ChunkedArray) -> str:
        """A further column. Returns its key."""
        if column_key(name) in self.names:
            raise InputError(f"{self.title} and its features have two columns named {name!r}; rename one.")
        self.names[column_key(name)] = name
        self.columns[column_key(name)] = values
        return column_key(name)

    def keep(self, rows: np.ndarray, dropped: Iterable[str] = ()) -> None:
        """Leave out all but the rows of a mask, and the ``dropped`` columns."""
        for key in dropped:
            del self.names[key], self.columns[key]
        if not rows.all():
            data = pa.table(self.columns)
            step = self.loader.scratch.block_rows(data.nbytes // len(data))
            blocks = (data.slice(start, step).filter(rows[start : start + step]) for start in range(0, len(data), step))
            self.columns = dict(zip(self.columns, self.loader.spool(blocks).columns, strict=True))

    def equal_to(self, key: str, text: str) -> np.ndarray:
        if not pa.types.is_string(self.columns[key].type):
            return np.zeros(len(self), bool)
        return np.asarray(pc.equal(self.columns[key], text).fill_null(False))

    def ids(self, key: str, whole: bool | None = None) -> pa.ChunkedArray:
        """As text. Whole numbers such as 7.0 lose their fraction if ``whole``, which by default needs all to be so."""
        cells = self.cells(key)
        values = cells.values
        if cells.is_text and not may_contain(values, b".+"):
            return values
        if whole is None:
            whole = all(matches(texts.drop_null(), f"-?[0-9]+|{WHOLE_AS_FLOAT}").all() for texts in cells.texts())
        return self.loader.spool(pa.table([_id_texts(cells, block, whole)], ["id"]) for block in cells.blocks())["id"]

    @cached_property
    def conventions(self) -> Conventions:
        options = self.options
        scratch = self.loader.scratch
        return Conventions(
            unknown_values=[],
            named_mark="," if options.decimal_comma else "." if options.decimal_point else None,
            shown_mark=_shown_mark(self.columns.values()),
            delimiter=self.delimiter,
            day_first=options.day_first,
            fill_gaps=options.fill_gaps,
            match_case=options.match_case,
            text_encoder=options.text_encoder,
            store_dir=scratch.folder.parent if np.isfinite(scratch.memory) else None,
        )


def _id_texts(cells: Cells, block: pa.Array, whole: bool) -> pa.Array:
    texts = as_text(block)
    floats = np.asarray(texts.is_valid()) if pa.types.is_floating(block.type) else matches(texts, WHOLE_AS_FLOAT)
    numbers = pc.if_else(floats, texts, "0").cast(pa.float64()).to_numpy()
    exact_below = 2**24 if pa.types.is_float32(block.type) else 2**53
    rounded = (np.abs(numbers) >= exact_below) | (matches(texts, SHORTENED) & ~floats)
    if rounded.any():
        raise cells.refusal(f"holds {texts[rounded.argmax()]} as a float, which rounds long ids", ROUNDED_REMEDY)
    return pc.if_else(floats & (numbers % 1 == 0) & whole, as_text(pa.array(numbers)), texts)


def _shown_mark(columns: Iterable[pa.ChunkedArray]) -> str | None:
    """The one decimal mark that the top rows' numbers show."""
    tops = [chunk for column in columns if pa.types.is_string(column.type) for chunk in column[:MARK_ROWS].chunks]
    texts = pa.chunked_array(tops, pa.string())
    shown = [
        mark for mark in ".," if matches(texts, rf"-?([0-9]+[{mark}]([0-9]{{1,2}}|[0-9]{{4,}})|0[{mark}][0-9]+)").any()
    ]
    return shown[0] if len(shown) == 1 else None
