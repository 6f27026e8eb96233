"""Categories, of which a cell has one, and tokens, of which it lists any number. Each is a feature of 0 or 1."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from magna_scale.columns.cells import NULL_WORDS, Cells, FitRows, as_text, matches, without
from magna_scale.columns.column import Column
from magna_scale.columns.names import Names, count_names, in_order

MOST_VALUES = 1_000_000  # each has a row of weights in the network
MOST_DENSE = 1000
ALWAYS_DENSE = 64
MOST_DENSE_CELLS = 2**26
# NumPy leaves the commas out. R writes c("a", "b"), Python {'a'} or set(), and PostgreSQL {a,b}.
BRACKETED = r"""(?s:\[.*\]|\{.*\}|c?\((?:['"].*|[^()]*)\)|set\(\)|character\(0\))"""
ANY_SEPARATOR = r"[\s;|,]+"
QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")


@dataclass(kw_only=True)
class Category(Column):
    """An empty cell is one more value. One that training did not know gives no feature."""

    categories: list[str]
    match_case: bool = False

    kind = "category"

    @classmethod
    def fit(cls, cells: Cells, rows: FitRows) -> Self:
        column = cls(name=cells.name, width=0, categories=[], match_case=cells.conventions.match_case)
        column.categories = in_order(column._vocabulary(cells, rows))
        column.width = len(column.categories)
        large = column.width > ALWAYS_DENSE and column.width * len(cells) > MOST_DENSE_CELLS
        column.sparse = large or column.width > MOST_DENSE
        return column

    def entries(self, block: pa.Array) -> tuple[np.ndarray, pa.Array]:
        """Each value in a block, after its row."""
        return np.arange(len(block)), without(as_text(block), [] if self.match_case else NULL_WORDS).fill_null("")

    def transform(self, cells: Cells) -> Iterator[csr_array]:
        names = Names(self.categories, self.match_case)
        unknown = 0
        for block in cells.blocks():
            rows, values = self.entries(block)
            columns = names.numbers(values)
            known = columns >= 0
            if not known.all():
                unknown += int(np.count_nonzero(~known))
                example = values[known.argmin()].as_py()
            yield csr_array((known[known], (rows[known], columns[known])), (len(block), self.width))
        if unknown:
            cells.conventions.unknown_values.append(
                f"{unknown:,} values of {self.name} count for nothing, as training does not know them, "
                f"such as {example!r}"
            )

    def describe(self) -> str:
        return f"{self.kind}, {self.width:,} values"

    def _vocabulary(self, cells: Cells, rows: FitRows) -> list[str]:
        counts = count_names(
            (self.entries(block)[1] for block in cells.blocks(rows.visible)), self.match_case, MOST_VALUES
        )
        if len(counts) > MOST_VALUES and not cells.conventions.most_names:
            remedy = "Leave out the rarest, or list the column in data.tables.ignore_columns"
            raise cells.refusal(f"holds over {MOST_VALUES:,} different values", remedy)
        return [name for name, _ in counts.most_common(cells.conventions.most_names)]


@dataclass(kw_only=True)
class Tokens(Category):
    separators: str = ","  # a regular expression, for lists without brackets. Empty if training had no text

    kind = "tokens"

    @classmethod
    def fit(cls, cells: Cells, rows: FitRows) -> Self:
        column = cls(name=cells.name, width=0, categories=[], match_case=cells.conventions.match_case, sparse=True)
        column.separators = separators_of(cells, ANY_SEPARATOR) if cells.is_text else ""
        column.categories = sorted(column._vocabulary(cells, rows))
        column.width = len(column.categories)
        if column.categories == ["0", "1"]:
            problem = "holds only the tokens 0 and 1, as if its lists were rows of a matrix"
            raise cells.refusal(problem, "List the places of the ones, or take it out of data.tables.token_columns")
        return column

    def transform(self, cells: Cells) -> Iterator[csr_array]:
        self.separators = self.separators or separators_of(cells, ",")
        return super().transform(cells)

    def entries(self, block: pa.Array) -> tuple[np.ndarray, pa.Array]:
        return list_entries(block, self.separators or ",")


def separators_of(cells: Cells, otherwise: str) -> str:
    """For lists without brackets: ; or | if any cell has one, or else a comma."""
    return next(filter(cells.first_match, ["[;|]", ","] if cells.is_text else []), otherwise)


def list_entries(block: pa.Array, separators: str) -> tuple[np.ndarray, pa.Array]:
    """Each item of a block's lists, after its row."""
    if not pa.types.is_nested(block.type):
        texts = without(as_text(block), [*NULL_WORDS, "none"])
        if matches(texts, BRACKETED).any():
            block = pa.array([_items(text or "", separators) for text in texts.to_pylist()], pa.list_(pa.string()))
        else:
            block = pc.split_pattern_regex(texts, separators)
    items = pc.replace_substring_regex(pc.utf8_trim_whitespace(as_text(block.flatten())), r"^(-?[0-9]+)\.0*$", r"\1")
    filled = np.asarray(pc.not_equal(items, "").fill_null(False))
    return list_rows(block)[filled], items.filter(filled)


def list_rows(lists: pa.Array) -> np.ndarray:
    """The row of each item."""
    return np.arange(len(lists)).repeat(pc.list_value_length(lists).fill_null(0))


def _items(text: str, separators: str) -> list[str]:
    if not re.fullmatch(BRACKETED, text):
        return re.split(separators, text)
    if text.startswith('["'):
        with suppress(ValueError):
            return [str(item) for item in json.loads(text) if item is not None]
    inner = "" if text in ("set()", "character(0)") else text.removeprefix("c")[1:-1]
    if QUOTED.match(inner.lstrip()):
        return [single or double for single, double in QUOTED.findall(inner)]
    if re.fullmatch(r"(?i)([-+0-9.e\s]|true|false|nan)+", inner):
        return inner.split()
    return [item.strip().strip('"') for item in re.split("," if "," in inner else "[;|]", inner)]
