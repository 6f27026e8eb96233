"""One column of a table, as each kind of column receives it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from magna_scale.errors import TableError

NULL_WORDS = ["na", "n/a", "#n/a", "nan", "nat", "null", "<na>", "\\n"]  # as programs write an empty cell
GAP_WORDS = [*NULL_WORDS, "none", "[]", "?", "-", "--", "—", ".", "n.a.", "unknown", "missing", "#value!", "#div/0!"]
GAP_WORDS += ["0000-00-00", "0000-00-00 00:00:00"]
SAMPLE_ROWS = 2**15


class Conventions(NamedTuple):
    """What the user's keys, and the table as a whole, say about its cells."""

    unknown_values: list[str]  # a line for each column with values that training did not know
    named_mark: str | None = None  # the decimal mark that a key names
    shown_mark: str | None = None  # the one that the table's numbers show
    delimiter: str | None = None
    day_first: bool | None = None
    fill_gaps: str | None = None
    match_case: bool = False
    text_encoder: str = "hashed"
    store_dir: Path | None = None  # where encoded text is kept
    most_names: int | None = None  # with a number, a column keeps only its commonest values, and is dense


class FitRows:
    """The rows that a column may be fitted on, as masks. ``visible`` ones are for training, or have no label."""

    def __init__(self, train: np.ndarray, visible: np.ndarray) -> None:
        visible = visible if visible.any() else ~visible
        train = train if train.any() else visible
        self.train = pa.array(train)
        self.visible = pa.array(visible)
        self.train_sample = _thinned(train)
        self.visible_sample = _thinned(visible)

    def of(self, values: pa.ChunkedArray) -> "FitRows":
        """For one column. If it is empty in training, it describes the nodes without a label, and is fitted on them."""
        if values.filter(self.train_sample).null_count < np.count_nonzero(self.train_sample):
            return self
        visible = np.asarray(self.visible)
        return FitRows(visible, visible)


@dataclass
class Cells:
    name: str
    values: pa.ChunkedArray
    table: str  # for messages
    conventions: Conventions
    block_rows: int = 2**16

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_text(self) -> bool:
        return pa.types.is_string(self.values.type)

    def where(self, mask: pa.Array) -> Self:
        return replace(self, values=self.values.filter(mask))

    def blocks(self, mask: pa.Array | None = None) -> Iterator[pa.Array]:
        """At least one block. With a ``mask``, they hold only its rows."""
        for start in range(0, max(len(self), 1), self.block_rows):
            block = self.values.slice(start, self.block_rows).combine_chunks()
            yield block if mask is None else block.filter(mask.slice(start, self.block_rows))

    def texts(self, mask: pa.Array | None = None) -> Iterator[pa.Array]:
        return map(as_text, self.blocks(mask))

    def first_match(self, pattern: str) -> str | None:
        for block in self.texts():
            found = block.filter(pc.match_substring_regex(block, pattern))
            if len(found):
                return found[0].as_py()
        return None

    def refusal(self, problem: str, remedy: str, **keys: Any) -> TableError:
        return TableError(f"{self.table}: column {self.name!r} {problem}. {remedy}.", **keys)

    def check(self, bad: np.ndarray, first_row: int, wanted: str, remedy: str) -> None:
        """Refuse the first ``bad`` cell of a block."""
        if bad.any():
            text = str(self.values[first_row + int(bad.argmax())].as_py())
            raise self.refusal(f"holds {text[:60]!r}, which is not {wanted}", remedy)


def as_text(block: pa.Array) -> pa.Array:
    """Null for an empty cell. In a column of floats, 7.0 is 7."""
    if pa.types.is_floating(block.type) or pa.types.is_decimal(block.type):
        numbers = block.cast(pa.float64())
        whole = pc.and_(pc.equal(pc.floor(numbers), numbers), pc.less(pc.abs(numbers), 2.0**63))
        digits = numbers.cast(pa.int64(), safe=False).cast(pa.string())
        return pc.if_else(pc.is_nan(numbers), None, pc.if_else(whole, digits, block.cast(pa.string())))
    if pa.types.is_nested(block.type) or pa.types.is_binary(block.type):
        return pa.array([None if cell is None else str(cell) for cell in block.to_pylist()], pa.string())
    return block.cast(pa.string())


def without(texts: pa.Array, words: list[str]) -> pa.Array:
    """Null in the place of these words, in any letter case."""
    return pc.if_else(pc.is_in(pc.utf8_lower(texts), pa.array(words, pa.string())), None, texts)


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    """Which cells the pattern matches as a whole."""
    return np.asarray(pc.match_substring_regex(texts, f"^(?:{pattern})$").fill_null(False))


def may_contain(texts: pa.ChunkedArray, signs: bytes) -> bool:
    """A quick look at the bytes. False means that no cell has any of these."""
    for chunk in texts.chunks:
        _, offsets, data = chunk.buffers()
        bounds = np.frombuffer(offsets, np.int32)[[chunk.offset, chunk.offset + len(chunk)]] if len(chunk) else (0, 0)
        content = b"" if data is None else data[bounds[0] : bounds[1]].to_pybytes()
        if any(sign in content for sign in signs):
            return True
    return False


def _thinned(mask: np.ndarray) -> pa.Array:
    rows = np.flatnonzero(mask)
    sample = np.zeros_like(mask)
    sample[np.random.default_rng(0).choice(rows, min(len(rows), SAMPLE_ROWS), replace=False)] = True
    return pa.array(sample)
