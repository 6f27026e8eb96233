"""From cells to points in time, as seconds since 1970 in UTC, and from those to features."""

import re
from typing import TYPE_CHECKING, Any

import numpy as np

from magna_scale.readers.tables.numbers import LIKE_A_GAP
from magna_scale.readers.tables.table import Table, as_text

if TYPE_CHECKING:
    from pandas import Series

WIDTH = 7  # features of a date
DAY, YEAR = 86_400, 31_556_952  # seconds
SPREADSHEET_1970 = 25_569  # days
TIME = r"(?P<time>[ T,]+[0-9]{1,2}:[0-9]{2}.*|)"
YEAR_LAST = r"^(?P<a>[0-9]{1,2})[-./] ?(?P<b>[0-9]{1,2})[-./] ?(?P<year>[0-9]{4})" + TIME + "$"
YEAR_FIRST = r"^(?P<year>[0-9]{4})[-/.年] ?(?P<month>[0-9]{1,2})(?:[-/.月] ?(?P<day>[0-9]{1,2}))?[日月.]?" + TIME + "$"
MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
WITH_MONTH_NAME = rf"(?i)(?=.*(?<![0-9+-])[0-9]{{4}}\b|.*[a-z]-[0-9]{{4}}\b).*{MONTH}.*"
# 24-01-15 may begin with its year, so only slashes and points go with a year of two digits.
SHORT_YEAR = rf"(?i)^([0-9]{{1,2}}[- ]?{MONTH}[- ]?|[0-9]{{1,2}}[./] ?[0-9]{{1,2}}[./] ?)([0-9]{{2}})($|[ T,].*)"
FIRST_SHORT_YEAR = 69  # of the 1900s, as in POSIX
# Hours east of UTC. CST, IST and BST are left out, since each is in wide use for several zones.
ZONES = {"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "CET": 1, "CEST": 2, "JST": 9}
ZONE_NAME = re.compile(r"(?P<time>:[0-9.]+(?: [-+][0-9]{4})?|[AP]M) (?!GMT)(?P<zone>[A-Z]{2,4}T)(?=$| [0-9]{4}$)")


def read_dates(
    table: Table, key: str, day_first: bool | None, earlier: bool | None = None
) -> tuple[np.ndarray, bool | None]:
    """Each row's time, with NaN for a gap, and whether the day came first. ``earlier`` is what it was in training."""
    day_first = _order(table, key, earlier) if day_first is None else day_first
    blocks = []
    for texts in table.texts(key):
        blocks.append(seconds := parse(texts, day_first))
        for text in texts[np.isinf(seconds)][:1]:
            if (found := ZONE_NAME.search(text)) and found["zone"] not in ZONES:
                problem = f"holds {text[:60]!r}, and the name {found['zone']} does not settle its time zone"
                raise table.refusal(key, problem, "Write the zone as an offset, such as -06:00")
            order = "" if day_first is None else f" with the {'day' if day_first else 'month'} first"
            raise table.refusal(
                key, f"holds {text[:60]!r}, which is no date{order}", "Write it as 2024-01-31, or leave it empty"
            )
    query = f"FROM ({table.select({'cell': (key, as_text)})}) WHERE regexp_matches(cell, $1) LIMIT 1"
    for (text,) in table.rows(query, SHORT_YEAR):
        warning = (
            f"Warning: column {table.names[key]!r} has years of two digits, which count as 1969 to 2068, so {text!r} "
            f"is {as_date(parse(np.array([text], object), day_first)[0])}. If that is wrong, write all four"
        )
        table.warnings += [warning] * (warning not in table.warnings)
    return np.concatenate(blocks), day_first


def _order(table: Table, key: str, earlier: bool | None) -> bool | None:
    cells = (
        f"SELECT cell, regexp_extract(cell, $1, ['a', 'b']) AS parts FROM ({table.select({'cell': (key, as_text)})})"
    )
    ((days, months, doubtful),) = table.rows(
        "SELECT min(cell) FILTER (a > 12), min(cell) FILTER (b > 12), min(cell) FILTER (a <> b) "
        f"FROM (SELECT cell, TRY_CAST(parts.a AS INT) AS a, TRY_CAST(parts.b AS INT) AS b FROM ({cells}))",
        r"^([0-9]{1,2})[-./] ?([0-9]{1,2})(?:[./] ?[0-9]{2}|-[0-9]{4})",
    )
    if days and months:
        raise table.refusal(
            key, f"has the day first in {days!r}, and the month in {months!r}", "Write them all one way"
        )
    if doubtful and not (days or months) and earlier is None:
        problem = f"holds {doubtful!r}, and no date shows whether the day or the month comes first"
        raise table.refusal(key, problem, "Set data.tables.day_first to true or false", day_first=True)
    return bool(days) if days or months else earlier


def parse(cells: np.ndarray, day_first: bool | None) -> np.ndarray:
    """NaN marks a gap, and infinity what is no date."""
    import pandas as pd

    places, distinct = pd.factorize(cells)
    texts = pd.Series(distinct, dtype=object).str.strip()
    seconds = np.full(len(texts), np.inf)
    seconds[texts.str.lower().isin({"", "none", "nat", *LIKE_A_GAP})] = np.nan
    for read in (_iso, _number, lambda left: _in_digits(_tidied(left), day_first), _with_month_name):
        if (left := np.isinf(seconds)).any():
            seconds[left] = read(texts[left]).reindex(texts.index[left]).fillna(np.inf)
    return seconds[places]


def _tidied(texts: "Series") -> "Series":
    """With whole years, and offsets for zones. pandas knows no names, and would take GMT+02:00 to lie west."""

    def as_offset(found: re.Match) -> str:
        return f"{found['time']} {ZONES[found['zone']]:+03}00" if found["zone"] in ZONES else found[0]

    def with_century(found: re.Match) -> str:
        return f"{found[1]}{19 if int(found[2]) >= FIRST_SHORT_YEAR else 20}{found[2]}{found[3]}"

    texts = texts.str.replace(r"(?:GMT|UTC) ?([-+][0-9:]+)( \(.*\))?$", r"\1", regex=True)
    texts = texts[~texts.str.contains(r":[0-9.]+(?: ?[AP]M)? ?[A-Z]{3,5}[-+][0-9]")]  # EST+1 may lie east or west
    return texts.str.replace(ZONE_NAME, as_offset, regex=True).str.replace(SHORT_YEAR, with_century, regex=True)


def _seconds(values: Any, layout: str | None = None) -> "Series":
    import pandas as pd

    times = pd.to_datetime(values, format=layout, utc=True, errors="coerce")
    return (times - pd.Timestamp(0, tz="UTC").as_unit("s")).dt.total_seconds()


def _iso(texts: "Series") -> "Series":
    return _seconds(texts[texts.str.match(r"[0-9]{4}-[0-9]{2}-[0-9]{2}|[0-9]{8}T")], "ISO8601")


def _number(texts: "Series") -> "Series":
    """By its digits: a year, a spreadsheet's day, 202401, 20240131 with or without a time, or Unix time."""
    import pandas as pd

    whole = texts.str.extract(r"^([0-9]+)(?:\.[0-9]+)?$")[0].dropna()
    digits, values = whole.str.len(), texts[whole.index].astype(float)
    dated, found = (values % 1 == 0) & whole.str.match("[12]"), [(values[digits == 5] - SPREADSHEET_1970) * DAY]
    for count in (4, 8, 10, 12, 14):
        times = _seconds(whole[dated & (digits == count)], "%Y%m%d%H%M%S"[: count - 2])
        if count not in (10, 12) or (times.notna().all() and whole[digits == count].str.match("19|20").all()):
            found.append(times)
    months = whole[dated & (digits == 6)]  # unless they could all be days, as 200105 could be in 2020
    if months.str.match("(19|20)..(0[1-9]|1[0-2])").all() and _seconds(months, "%y%m%d").isna().any():
        found.append(_seconds(months, "%Y%m"))
    found += [values[digits.isin([9 + zeros, 10 + zeros])] / 10**zeros for zeros in (0, 3, 6, 9)]
    seconds = pd.concat(found)
    return seconds[~seconds.index.duplicated()]


def _in_digits(texts: "Series", day_first: bool | None) -> "Series":
    """The parts are named here, since pandas would swap a day and a month that do not fit."""
    import pandas as pd

    names = {"a": "day", "b": "month"} if day_first else {"a": "month", "b": "day"}
    parts = pd.concat([texts.str.extract(YEAR_FIRST), texts.str.extract(YEAR_LAST).rename(columns=names)])
    parts = parts.dropna(subset="year").fillna({"day": "1"}).astype(str)
    days = _seconds(parts["year"] + "-" + parts["month"] + "-" + parts["day"], "%Y-%m-%d")
    return days + _seconds("1970-01-01 " + parts["time"].str.lstrip(" T,"), "mixed")


def _with_month_name(texts: "Series") -> "Series":
    texts = _tidied(texts)
    return _seconds(texts[texts.str.fullmatch(WITH_MONTH_NAME)], "mixed")


def date_features(seconds: np.ndarray, origin: float) -> np.ndarray:
    """Years since ``origin``; then the place in the year, in the week and in the day, each as a point on a circle."""
    times = np.nan_to_num(seconds).astype(np.int64).astype("datetime64[s]")
    year = times.astype("datetime64[Y]")
    turns = np.stack(
        [(times - year) / ((year + 1).astype(times.dtype) - year), seconds / DAY % 7 / 7, seconds / DAY % 1], 1
    )
    features = np.column_stack([(seconds - origin) / YEAR, *(f(2 * np.pi * turns).round(6) for f in (np.sin, np.cos))])
    features[np.isnan(seconds)] = np.nan
    return features


def as_date(seconds: float) -> str:
    return str(np.datetime64(int(seconds), "s")).removesuffix("T00:00:00")
