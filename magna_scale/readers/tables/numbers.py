"""From cells to numbers, with a decimal point or a decimal comma. NaN marks a gap, and infinity a bad value."""

import re
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import partial

import numpy as np

from magna_scale.graph.scratch import Scratch
from magna_scale.graph.sql import literal
from magna_scale.readers.tables.options import Tables
from magna_scale.readers.tables.table import Expression, Table

LIKE_A_GAP = {"na", "n/a", "#n/a", "nan", "null", "<na>", "\\n"}
GAPS = ", ".join(map(literal, sorted({"", "[]", "none", *LIKE_A_GAP})))
NUMBER_TYPE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\)|BOOLEAN")
GROUPED = {  # a number with thousands marks, by its decimal mark
    ".": r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+([.][0-9]*)?",
    ",": r"[-+]?[1-9][0-9]{0,2}([.][0-9]{3})+(,[0-9]*)?",
}
SETTLE = "Set data.tables.decimal_comma or data.tables.decimal_point to true; the other mark then groups thousands"


class Mark(IntEnum):
    NONE = 0
    POINT = 1  # as in 0.5, where it cannot group thousands
    COMMA = 2
    DOUBTFUL_POINT = 3  # as in 1.234
    DOUBTFUL_COMMA = 4


class Numbers:
    """Unless a key names the decimal mark, each cell is read by its own, and all cells must then agree."""

    def __init__(self, table: Table, options: Tables, gaps: Sequence[str] = ()) -> None:
        """``gaps`` are further words for an empty cell."""
        self.table, self.gaps = table, gaps
        self.named = "," if options.decimal_comma else "." if options.decimal_point else None
        self.comma = options.decimal_comma
        self.doubt: tuple[int, int] | None = None  # the row and column of a cell whose mark may group thousands

    def read(self, keys: list[str], out: np.ndarray, columns: np.ndarray) -> None:
        """Into those ``columns`` of ``out``."""
        scratch = self.table.scratch
        marks, counts = scratch.zeros((len(out), len(keys)), np.uint8), np.zeros(len(Mark), np.int64)
        outputs: dict[str, Expression] = {"value": self._value}
        if not self.named:
            outputs["mark"] = _mark
        for rows, places, arrays in self.table.blocks(keys, outputs):
            out[rows, _compact(columns[places])] = arrays["value"]
            if "mark" in arrays and arrays["mark"].any():
                marks[rows, _compact(np.array(places))] = found = arrays["mark"] * np.isfinite(arrays["value"])
                counts += [np.count_nonzero(found == mark) for mark in Mark]
        if not counts[1:].any():
            return

        def cells(mark: Mark) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            """The rows and columns of ``out`` that have it."""
            step = scratch.block_rows(16 * len(keys))
            for start in range(0, len(marks) if counts[mark] else 0, step):
                at_rows, at_places = (marks[start : start + step] == mark).nonzero()
                if len(at_rows):
                    yield start + at_rows, columns[at_places]

        self.comma = bool(counts[Mark.COMMA])
        for mark in [Mark.POINT, Mark.DOUBTFUL_POINT] if self.comma else [Mark.DOUBTFUL_COMMA]:
            for at in cells(mark):
                out[at] = np.inf
        sure, doubtful = (Mark.COMMA, Mark.DOUBTFUL_COMMA) if self.comma else (Mark.POINT, Mark.DOUBTFUL_POINT)
        # Commas between the cells speak for a decimal point. Otherwise a few sure cells may be slips.
        by_commas = all(scan.delimiter in (",", None) for scan, _ in self.table.scans)
        suspect = self.comma if by_commas else counts[sure] <= max(3, counts[doubtful] / 100)
        if suspect and counts[sure] < counts[doubtful]:
            at_rows, at_columns = next(cells(doubtful))
            self.doubt = int(at_rows[0]), int(at_columns[0])

    def exact(self, keys: list[str], out: np.ndarray, columns: np.ndarray) -> None:
        """As ``read``, in float64."""
        for rows, places, arrays in self.table.blocks(keys, {"v": partial(as_number, mark=self.named, to="DOUBLE")}):
            out[rows, columns[places]] = arrays["v"]

    def _value(self, column: str, kind: str) -> str:
        value, gaps = as_number(column, kind, self.named), ", ".join(map(literal, self.gaps))
        return f"CASE WHEN {column}::VARCHAR IN ({gaps}) THEN 'nan'::FLOAT ELSE {value} END" if gaps else value


def as_number(column: str, kind: str, mark: str | None, to: str = "FLOAT") -> str:
    """``mark`` is the decimal mark, or None for either."""
    if NUMBER_TYPE.fullmatch(kind):
        return f"CASE WHEN {column} IS NULL THEN 'nan' ELSE coalesce(TRY_CAST({column} AS {to}), 'inf') END"
    text = f"{column}::VARCHAR"
    if mark is None:
        spellings = [text, f"replace({text}, ',', '.')"]
    else:
        ungrouped = f"replace({text}, '{'.' if mark == ',' else ','}', '')"
        spellings = [text, f"CASE WHEN regexp_full_match({text}, '{GROUPED[mark]}') THEN {ungrouped} END"]
        spellings = [f"translate({each}, ',.', '.!')" if mark == "," else each for each in spellings]
    return (
        f"coalesce({', '.join(f'TRY_CAST({each} AS {to})' for each in spellings)}, "
        f"CASE WHEN {is_gap(column)} THEN 'nan' "
        f"ELSE CASE lower({text}) WHEN 'true' THEN '1' WHEN 'false' THEN '0' WHEN 't' THEN '1' WHEN 'f' THEN '0' "
        f"ELSE 'inf' END END::{to})"
    )


def is_gap(column: str) -> str:
    return f"lower(coalesce({column}::VARCHAR, '')) IN ({GAPS})"


def _mark(column: str, kind: str) -> str:
    if NUMBER_TYPE.fullmatch(kind):
        return "0::UTINYINT"
    text = f"{column}::VARCHAR"
    doubtful = f"strlen({text}) <= 8 AND regexp_full_match({text}, '[-+]?[1-9][0-9]{{0,2}}[.,][0-9]{{3}}')"
    cases = [
        f"WHEN contains({text}, '{sign}') THEN CASE WHEN {text} LIKE '%{sign}___' AND {doubtful} "
        f"THEN {unsure} ELSE {sure} END"
        for sign, sure, unsure in [(".", Mark.POINT, Mark.DOUBTFUL_POINT), (",", Mark.COMMA, Mark.DOUBTFUL_COMMA)]
    ]
    return f"CASE {' '.join(cases)} ELSE 0 END::UTINYINT"


def _compact(columns: np.ndarray) -> np.ndarray | slice:
    """Rising places as a slice where they have no gap, which NumPy copies many times faster."""
    return slice(columns[0], columns[-1] + 1) if columns[-1] - columns[0] == len(columns) - 1 else columns


def as_list(column: str, kind: str) -> str:
    """NumPy prints an array without commas, and pandas saves it so."""
    if kind.endswith("]"):
        return column
    text = f"{column}::VARCHAR"
    spaced = rf"regexp_extract_all({text}, '[^\s\[\]]+')"
    return f"CASE WHEN {text} LIKE '[%]' AND {text} NOT LIKE '%,%' THEN {spaced} ELSE TRY_CAST({text} AS VARCHAR[]) END"


def fill_gaps(matrix: np.ndarray, values: np.ndarray, scratch: Scratch) -> int:
    """In place, with one value or one for each column. Returns how many there were."""
    filled = 0
    for block in scratch.split(matrix):
        if (gaps := np.isnan(block)).any():
            np.copyto(block, values, where=gaps)
            filled += int(gaps.sum())
    return filled
