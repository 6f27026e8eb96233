"""Vectors of one length, such as embeddings, and rows of a sparse matrix."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from magna_scale.columns.category import list_rows
from magna_scale.columns.cells import GAP_WORDS, Cells, FitRows, as_text, without
from magna_scale.columns.column import Column, Curve, NumericColumn
from magna_scale.columns.number import parse_numbers


class Vector(NumericColumn):
    kind = "vector"

    @classmethod
    def fit(cls, cells: Cells, rows: FitRows) -> Self:
        lengths = (pc.max(pc.list_value_length(as_lists(block))).as_py() for block in cells.blocks(rows.visible))
        length = next(filter(None, lengths), 0)
        return cls(name=cells.name, width=length, fill=[0] * length, standardized=True).fitted(cells, rows)

    def numbers(self, cells: Cells) -> Iterator[np.ndarray]:
        length = len(self.fill)
        wanted = f"a list of {length} numbers"
        remedy = "Correct it, or list the column in data.tables.token_columns or data.tables.ignore_columns"
        for index, block in enumerate(map(as_lists, cells.blocks())):
            lengths = np.asarray(pc.list_value_length(block).fill_null(0))
            cells.check((lengths != 0) & (lengths != length), index * cells.block_rows, wanted, remedy)
            numbers = np.full((len(block), length), np.nan)
            numbers[lengths > 0] = parse_numbers(block.flatten(), ".").reshape(-1, length)
            cells.check(np.isinf(numbers).any(axis=1), index * cells.block_rows, wanted, remedy)
            yield numbers

    def curves_of(self, train: np.ndarray) -> list[Curve]:
        return []

    def describe(self) -> str:
        return f"vector, {len(self.fill):,} numbers" + (", with gaps" if self.marks_gaps else "")


@dataclass(kw_only=True)
class SparseVector(Column):
    """A cell lists the ``column`` and ``value`` of a row's entries. The type of those has the width as metadata."""

    kind = "sparse vector"

    @classmethod
    def fit(cls, cells: Cells, rows: FitRows) -> Self:
        return cls(name=cells.name, width=_width(cells), sparse=True)

    def transform(self, cells: Cells) -> Iterator[csr_array]:
        if _width(cells) != self.width:
            raise cells.refusal(f"has {_width(cells):,} features", f"Save the {self.width:,} that training had")
        for block in cells.blocks():
            columns, values = map(np.asarray, block.flatten().flatten())
            yield csr_array((values, (list_rows(block), columns)), (len(block), self.width))

    def describe(self) -> str:
        return f"{self.kind}, {self.width:,} numbers"


def sparse_cells(matrix: csr_array) -> pa.Array:
    """Its rows as the cells of a ``SparseVector``. They share its arrays."""
    column = pa.field("column", pa.from_numpy_dtype(matrix.indices.dtype), metadata={"width": str(matrix.shape[1])})
    values = pa.array(matrix.data)
    entries = pa.StructArray.from_arrays([matrix.indices, values], fields=[column, pa.field("value", values.type)])
    return pa.LargeListArray.from_arrays(matrix.indptr.astype(np.int64), entries)


def as_lists(block: pa.Array) -> pa.Array:
    """Text may have any brackets, and commas, semicolons, bars or spaces between its numbers."""
    if pa.types.is_nested(block.type):
        return block
    inner = pc.utf8_trim(without(as_text(block), GAP_WORDS), "[](){}c \n")
    return pc.split_pattern_regex(without(inner, [""]), r"\s*[,;|]\s*|\s+")


def _width(cells: Cells) -> int:
    return int(cells.values.type.value_type.field("column").metadata[b"width"])
