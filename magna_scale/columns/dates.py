"""From cells to points in time, as seconds since 1970 in UTC."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypedDict

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from magna_scale.columns.cells import GAP_WORDS, Cells, as_text, matches, without

DAY = 86_400  # seconds
CLOCK = r"(?P<time>[ T,]+[0-9]{1,2}:[0-9]{2}.*|)"
YEAR_LAST = r"^(?P<a>[0-9]{1,2})[-./] ?(?P<b>[0-9]{1,2})[-./] ?(?P<year>[0-9]{4})" + CLOCK + "$"
YEAR_FIRST = r"^(?P<year>[0-9]{4})[-/.年] ?(?P<month>[0-9]{1,2})(?:[-/.月] ?(?P<day>[0-9]{1,2}))?[日月.]?" + CLOCK + "$"
DAY_AND_MONTH = r"^(?P<a>[0-9]{1,2})[-./] ?(?P<b>[0-9]{1,2})(?:[./] ?[0-9]{2}|-[0-9]{4})"
MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
WITH_MONTH_NAME = rf"(?i)(?=.*(?<![0-9+-])[0-9]{{4}}\b|.*[a-z]-[0-9]{{4}}\b).*\b[0-9]*{MONTH}.*"
# 24-01-15 may begin with its year, so only slashes and points go with a year of two digits.
SHORT_YEAR = rf"(?i)^(?P<a>\d\d?[- ]?{MONTH}[- ]?|\d\d?[./] ?\d\d?[./] ?)(?P<year>\d\d)(?P<b>$|[ T,].*)"
COUNT = r"-?[0-9]+(\.[0-9]+)?(e\+[0-9]+)?"
DIGIT_FORMATS = {"%Y": 4, "%Y%m": 6, "%Y%m%d": 8, "%Y%m%d%H": 10, "%Y%m%d%H%M": 12, "%Y%m%d%H%M%S": 14}
# For each unit of a count: its seconds, the count at 1970, and the largest typical count.
UNITS = {
    "days": (DAY, 25_569, 1e5),
    "s": (1, 0, 3e10),
    "ms": (1e-3, 0, 3e13),
    "us": (1e-6, 0, 3e16),
    "ns": (1e-9, 0, 3e19),
}
# Hours east of UTC. CST, IST and BST are left out, since each is in wide use for several zones.
ZONES = {"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "CET": 1, "CEST": 2, "JST": 9}
ZONE_NAME = re.compile(r"(?P<time>:[0-9.]+(?: [-+][0-9]{4})?|[AP]M) (?!GMT)(?P<zone>[A-Z]{2,4}T)(?=$| [0-9]{4}$)")
REMEDY = "Write it as 2024-01-31, with any zone as an offset such as -06:00, or leave it empty"


class DateFormat(TypedDict):
    """What a date alone cannot tell. None is for a kind of date that has not occurred."""

    day_first: bool | None
    count: str | None  # one of DIGIT_FORMATS or UNITS, for dates that are numbers
    first_year: int | None  # of the century that years of two digits lie in


NO_FORMAT = DateFormat(day_first=None, count=None, first_year=None)


def date_format(cells: Cells, kept: DateFormat = NO_FORMAT) -> DateFormat:
    """What training has ``kept`` holds, unless these cells cannot be read so."""
    if all(_plain_times(block) is not None for block in cells.blocks()):
        return kept
    named = cells.conventions.day_first
    day_first = _day_first(cells, kept["day_first"]) if named is None else named
    first_year = kept["first_year"] or _first_year(cells)
    return DateFormat(day_first=day_first, count=_count_format(cells, kept["count"]), first_year=first_year)


def read_dates(cells: Cells, layout: DateFormat) -> Iterator[np.ndarray]:
    """For each block, the times with NaN for a gap. A cell that is no date is refused."""
    order = {None: "", True: " with the day first", False: " with the month first"}[layout["day_first"]]
    for index, block in enumerate(cells.blocks()):
        seconds = parse_dates(block, layout)
        cells.check(np.isinf(seconds), index * cells.block_rows, f"a date{order}", REMEDY)
        yield seconds


def parse_dates(block: pa.Array, layout: DateFormat) -> np.ndarray:
    """NaN marks a gap, and infinity what is no date."""
    times = _plain_times(block)
    if times is not None:
        return times.cast(pa.int64()).to_numpy(zero_copy_only=False) / 1e6
    distinct = without(pc.utf8_trim_whitespace(as_text(block)), ["", *GAP_WORDS]).dictionary_encode()
    texts = pd.Series(distinct.dictionary.to_pylist(), dtype=object)
    seconds = np.full(len(texts), np.inf)
    for read in (_iso, _counted, _in_digits, _with_month_name):
        left = np.isinf(seconds)
        if left.any():
            seconds[left] = read(texts[left], layout).reindex(texts.index[left]).fillna(np.inf)
    return np.append(seconds, np.nan)[distinct.indices.fill_null(-1)]


def as_date(seconds: float) -> str:
    return str(np.datetime64(int(seconds), "s")).removesuffix("T00:00:00")


def _plain_times(block: pa.Array) -> pa.Array | None:
    """The times of a block that is typed so, or written as 2024-01-31 without a zone."""
    if pa.types.is_temporal(block.type) or pa.types.is_string(block.type):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return block.cast(pa.timestamp("us"), safe=False)
    return None


def _day_first(cells: Cells, kept: bool | None) -> bool | None:
    examples: dict[str, str] = {}
    for texts in map(pc.unique, cells.texts()):
        parts = pc.extract_regex(texts, DAY_AND_MONTH).flatten()
        first, second = (np.asarray(part.cast(pa.int8()).fill_null(0)) for part in parts)
        for sign, shown in {"day": first > 12, "month": second > 12, "either": first != second}.items():
            if shown.any():
                examples.setdefault(sign, texts[shown.argmax()].as_py())
    if "day" in examples and "month" in examples:
        problem = f"has the day first in {examples['day']!r}, and the month in {examples['month']!r}"
        raise cells.refusal(problem, "Write them all one way")
    if [*examples] == ["either"] and kept is None:
        problem = f"holds {examples['either']!r}, and no date shows whether the day or the month comes first"
        raise cells.refusal(problem, "Set data.tables.day_first to true or false")
    return "day" in examples if examples.keys() - {"either"} else kept


def _first_year(cells: Cells) -> int | None:
    """The years lie together, and begin between 1930 and 2029. The century starts in the middle of their gap."""
    found = (pc.extract_regex(texts.unique(), SHORT_YEAR).flatten()[1].drop_null().unique() for texts in cells.texts())
    years = np.unique(np.concatenate([np.asarray(each.cast(pa.int64())) for each in found]))
    if not len(years):
        return None
    gaps = np.diff(years, prepend=years[-1] - 100)
    if gaps.max() < 15:
        raise cells.refusal("has years of two digits, which leave the century in doubt", "Write all four digits")
    return int(1930 + (years[gaps.argmax()] - 30) % 100 - (gaps.max() - 1) // 2)


def _count_format(cells: Cells, kept: str | None) -> str | None:
    step = len(cells) // 1000 + 1
    found = [text for block in cells.texts() for text in block.filter(matches(block, COUNT))[::step].to_pylist()]
    if not found:
        return kept
    texts = pd.Series(found, dtype=object)
    years = {name: 1970 + _counted(texts, NO_FORMAT | {"count": name}) / DAY / 365.25 for name in DIGIT_FORMATS}
    fitting = [name for name, each in years.items() if each.count() > 0.9 * len(texts) and 1000 < each.median() < 2100]
    if fitting == ["%Y%m"] != [kept] and _seconds(texts, "%y%m%d").notna().all():
        raise cells.refusal(f"holds {found[0]!r}, which may be a month or a day", REMEDY)
    size = texts.astype(float).abs().median()
    units = [name for name, (_, _, largest) in UNITS.items() if size < largest]
    if kept in fitting or (kept in units and fitting != ["%Y%m%d"]):
        return kept
    if fitting and (DIGIT_FORMATS[fitting[0]] < 10 or years[fitting[0]].min() > 1900):
        return fitting[0]
    return next(iter(units), None) if size >= 1e4 else None


def _seconds(values: Any, layout: str) -> pd.Series:
    times = pd.to_datetime(values, format=layout, utc=True, errors="coerce")
    return (times - pd.Timestamp(0, tz="UTC").as_unit("s")).dt.total_seconds()


def _iso(texts: pd.Series, layout: DateFormat) -> pd.Series:
    return _seconds(texts[texts.str.match(r"[0-9]{4}-[0-9]{2}-[0-9]{2}|[0-9]{8}T")], "ISO8601")


def _counted(texts: pd.Series, layout: DateFormat) -> pd.Series:
    count = layout["count"] or ""
    if count in UNITS:
        seconds, origin, _ = UNITS[count]
        return (texts[texts.str.fullmatch(COUNT)].astype(float) - origin) * seconds
    digits = texts[texts.str.fullmatch(rf"[0-9]{{{DIGIT_FORMATS.get(count, 0)}}}(\.0*)?")]
    return _seconds(digits.str.replace(r"\.0*", "", regex=True), count or "%Y")


def _in_digits(texts: pd.Series, layout: DateFormat) -> pd.Series:
    """The parts are named here, since pandas would swap a day and a month that do not fit."""
    texts = _tidied(texts[~texts.str.fullmatch(COUNT)], layout)
    names = {"a": "day", "b": "month"} if layout["day_first"] else {"a": "month", "b": "day"}
    parts = pd.concat([texts.str.extract(YEAR_FIRST), texts.str.extract(YEAR_LAST).rename(columns=names)])
    parts = parts.dropna(subset="year").fillna({"day": "1"}).astype(str)
    days = _seconds(parts["year"] + "-" + parts["month"] + "-" + parts["day"], "%Y-%m-%d")
    return days + _seconds("1970-01-01 " + parts["time"].str.lstrip(" T,"), "mixed")


def _with_month_name(texts: pd.Series, layout: DateFormat) -> pd.Series:
    texts = _tidied(texts, layout)
    return _seconds(texts[texts.str.fullmatch(WITH_MONTH_NAME)], "mixed")


def _tidied(texts: pd.Series, layout: DateFormat) -> pd.Series:
    """With whole years, and offsets for zones. pandas knows no names, and would take GMT+02:00 to lie west."""
    first_year = layout["first_year"] or 2000

    def as_offset(found: re.Match) -> str:
        return f"{found['time']} {ZONES[found['zone']]:+03}00" if found["zone"] in ZONES else found[0]

    def with_century(found: re.Match) -> str:
        return f"{found['a']}{first_year + (int(found['year']) - first_year) % 100}{found['b']}"

    texts = texts.str.replace(r"(?:GMT|UTC) ?([-+][0-9:]+)( \(.*\))?$", r"\1", regex=True)
    texts = texts.str.replace(r"(?<=/[0-9]{4}):(?=[0-9]{2}:)", " ", regex=True)  # as web servers log it
    texts = texts[~texts.str.contains(r":[0-9.]+(?: ?[AP]M)? ?[A-Z]{3,5}[-+][0-9]")]  # EST+1 may lie east or west
    return texts.str.replace(ZONE_NAME, as_offset, regex=True).str.replace(SHORT_YEAR, with_century, regex=True)
