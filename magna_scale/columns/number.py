"""Numbers and flags, as programs and spreadsheets write them."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from magna_scale.columns.cells import GAP_WORDS, Cells, FitRows, as_text, matches, may_contain, without
from magna_scale.columns.column import LARGEST, Curve, NumericColumn

FLAGS = dict.fromkeys(["true", "t", "yes", "y"], 1.0) | dict.fromkeys(["false", "f", "no", "n"], 0.0)
ENOUGH_CELLS = 30  # for a decimal comma to show itself
OTHER_MARK = {".": ",", ",": "."}
PLAIN = r"[-+]?([0-9]+[M]?[0-9]*|[M][0-9]+)([eE][-+]?[0-9]+)?|[-+]?(?i:inf|infinity)"  # M is the decimal mark
CURRENCY = r"\s*(?:[a-z]{0,2}[$£¥€₹₩₽]|usd|eur|gbp|chf)?\s*"
FORMATTED = re.compile(rf"([-+(]?){CURRENCY}([-(]?)([0-9.,'\u2019 _]*[0-9])(e[-+]?[0-9]+)?\s*(%?){CURRENCY}([-)]?)")
DIGITS = r"([0-9]*|[1-9][0-9]{0,2}([G'\u2019 _][0-9]{2,3})*[G'\u2019 _][0-9]{3})([M][0-9]+)?"  # G groups thousands
# A cell shows that M is its decimal mark, unless it is like 1.234.
SHOWS_MARK = r"[M]([0-9]{1,2}([^0-9.,]|$)|[0-9]{4}|[0-9]+[eE])|(^|[^0-9])0?[M][0-9]|[0-9 ][0-9]{3}[M]|[G][0-9]{3}[.,]"
DURATION = re.compile(r"(?:(-?[0-9]+) days?,? )?\+?([0-9]{1,3}):([0-5][0-9])(?::([0-5][0-9](?:\.[0-9]+)?))?")
UNITS_A_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
MULTIPLES = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9}
UNIT = r"[0-9](?P<unit> ?[A-Za-z°µ][A-Za-z/²³]{0,7})$"
SETTLE = "Set data.tables.decimal_comma or data.tables.decimal_point to true; the other mark then groups thousands"
REMEDY = "Correct it, or list the column in data.tables.category_columns or data.tables.ignore_columns"


@dataclass(kw_only=True)
class Number(NumericColumn):
    mark: str | None = None  # the decimal mark, if the training table had one
    unit: str = ""  # which follows every number

    kind = "number"

    @classmethod
    def fit(cls, cells: Cells, rows: FitRows) -> Self:
        unit = common_unit(cells.values.filter(rows.train_sample).combine_chunks())
        return cls(name=cells.name, width=1, mark=decimal_mark(cells), unit=unit).fitted(cells, rows)

    def numbers(self, cells: Cells) -> Iterator[np.ndarray]:
        if self.unit and cells.is_text:
            cells = replace(cells, values=without_unit(cells.values, self.unit))
        return (block[:, None] for block in read_numbers(cells, self.mark, REMEDY))

    def describe(self) -> str:
        return self.kind + (", with gaps" if self.marks_gaps else "")


class Flag(Number):
    kind = "flag"

    def numbers(self, cells: Cells) -> Iterator[np.ndarray]:
        return (block.clip(0, 1) for block in super().numbers(cells))

    def curves_of(self, train: np.ndarray) -> list[Curve]:
        return []


def common_unit(block: pa.Array) -> str:
    """The one word, such as kg, that follows all numbers, or nothing."""
    if not pa.types.is_string(block.type):
        return ""
    units = (
        pc.extract_regex(without(block[:: len(block) // 100 + 1], GAP_WORDS).drop_null(), UNIT).flatten()[0].unique()
    )
    unit = (units[0].as_py() or "").strip() if len(units) == 1 else ""
    return "" if unit in MULTIPLES else unit


def without_unit(texts: Any, unit: str) -> Any:
    return pc.replace_substring_regex(texts, f" ?{unit}$", "") if unit else texts


def read_numbers(cells: Cells, kept_mark: str | None, remedy: str) -> Iterator[np.ndarray]:
    """For each block, float64 with NaN for a gap. A cell that is no number is refused."""
    mark = decimal_mark(cells, kept_mark)
    wanted = "a number with a decimal comma" if mark == "," else "a number"
    for index, block in enumerate(cells.blocks()):
        numbers = parse_numbers(block, mark or ".")
        cells.check(np.isinf(numbers), index * cells.block_rows, wanted, remedy)
        yield numbers


def decimal_mark(cells: Cells, kept: str | None = None) -> str | None:
    """A key decides, then the column's own cells, the table's other columns, and last the training table."""
    conventions = cells.conventions
    if conventions.named_mark or not cells.is_text:
        return conventions.named_mark
    has_commas = may_contain(cells.values, b",")
    if not has_commas and conventions.shown_mark == ".":
        return "."
    shown = {mark: cells.first_match(_spelled(SHOWS_MARK, mark)) for mark in OTHER_MARK}
    if all(shown.values()):
        raise cells.refusal(f"holds both {shown['.']!r} and {shown[',']!r}", "Write all with the same decimal mark")
    doubtful = cells.first_match(r"(^|[^0-9.,])[1-9][0-9]{0,2}[.,][0-9]{3}([^0-9.,]|$)")
    mark = next(filter(shown.get, shown), None) or conventions.shown_mark or kept
    in_english = len(cells) >= ENOUGH_CELLS and conventions.delimiter == ","
    if mark is None and conventions.delimiter != ";" and (in_english or not has_commas or cells.first_match("[$£]")):
        mark = "."
    # Between commas, a cell such as "1,23" among thousands is more likely a slip than a sign of a decimal comma.
    slip = mark == "," != kept and conventions.delimiter == "," and not cells.first_match(r"(^|-)0,|,[0-9]{4}")
    if doubtful and (mark is None or slip):
        raise cells.refusal(f"holds {doubtful!r}, whose mark may be a decimal one or group thousands", SETTLE)
    return mark


def parse_numbers(block: pa.Array, mark: str) -> np.ndarray:
    """NaN marks a gap, and infinity what is no number."""
    if pa.types.is_time(block.type):
        block = pc.divide(block.cast(pa.int64()), UNITS_A_SECOND[block.type.unit])
    if mark == "." or not pa.types.is_string(block.type):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return _floats(block)
    texts = without(pc.utf8_trim_whitespace(as_text(block)), GAP_WORDS)
    plain = matches(texts, _spelled(PLAIN, mark))
    numbers = _floats(pc.if_else(plain, pc.replace_substring(texts, ",", "."), None))
    others = ~plain & np.asarray(texts.is_valid())
    distinct = texts.filter(others).dictionary_encode()
    numbers[others] = np.array([_formatted(text, mark) for text in distinct.dictionary.to_pylist()])[distinct.indices]
    return numbers


def _floats(block: pa.Array) -> np.ndarray:
    return block.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False).clip(-LARGEST, LARGEST)


def _formatted(text: str, mark: str) -> float:
    """Such as $1,234.50, (12), 7 %, 1.2K, yes, or 18:30 in seconds."""
    duration = DURATION.fullmatch(text)
    if duration:
        return float(np.dot([float(part) for part in duration.groups("0")], [86_400, 3600, 60, 1]))
    if text[-1:] in MULTIPLES and text[-2:-1].isdigit():
        return MULTIPLES[text[-1]] * _formatted(text[:-1], mark)
    text = unicodedata.normalize("NFKC", text).lower().replace("−", "-")
    text = re.sub(r"^([$£€]) *-+$", r"\g<1>0", text)  # as accounts write zero
    parts = FORMATTED.fullmatch(text)
    if parts is None or not re.fullmatch(_spelled(DIGITS, mark), parts[3]):
        return FLAGS.get(text, np.inf)
    before, inner, digits, exponent, percent, after = parts.groups("")
    number = float(re.sub(f"[^0-9{mark}]", "", digits).replace(",", ".") + exponent) / (100 if percent else 1)
    return -number if (before + inner + after).strip("+") else number


def _spelled(pattern: str, mark: str) -> str:
    return pattern.replace("[M", f"[{mark}").replace("[G", f"[{OTHER_MARK[mark]}")
