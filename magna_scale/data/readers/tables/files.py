"""From a folder to a table's files, and from each file to a query. DuckDB parses the rows."""

import csv
import glob
import gzip
import re
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from duckdb import DuckDBPyConnection

from magna_scale.data.sql import identifier, literal
from magna_scale.errors import InputError, listing
from magna_scale.files import writing

SUFFIXES = ".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet"
DELIMITERS = ",;\t|"
TITLE_LINES = 50  # how far down a header is looked for
LONGEST_LINE = 2_000_000  # DuckDB's own limit, in bytes


class Part(NamedTuple):
    path: Path
    query: str  # its columns are c0, c1 and so on; those of text files are trimmed, and NULL if empty
    names: list[str]
    types: list[str]  # DuckDB's, or TEXT for a text file's


def table_files(folder: Path, table: str) -> list[Path]:
    """One file, or the parts in a folder, less Spark's markers and checksums."""
    found = [path for path in folder.iterdir() if path.name.lower() in [table + end for end in ("", *SUFFIXES)]]
    if len(found) > 1:
        raise InputError(f"{folder} holds {listing(sorted(path.name for path in found))}; keep one {table} table.")
    if not found:
        raise InputError(
            f"{folder} holds no {table} table. Save it there as {table}.csv, .tsv, .csv.gz, .tsv.gz or .parquet, "
            f"or as parts in a folder named {table}."
        )
    files = found
    if found[0].is_dir():
        files = sorted(path for path in found[0].rglob("*") if path.is_file())
        files = [path for path in files if not any(name[0] in "._" for name in path.relative_to(folder).parts)]
    for path in files:
        if not path.name.lower().endswith(SUFFIXES):
            raise InputError(f"{path} does not end in {listing(SUFFIXES)}; rename it, or move it away.")
    if not any(path.stat().st_size for path in files):
        raise InputError(f"{found[0]} is empty; save the {table} table there, with a header.")
    return [path for path in files if path.stat().st_size]


def column_key(name: object) -> str:
    return re.sub(r"[\s_]+", " ", str(name)).strip().casefold()


def open_part(
    connection: DuckDBPyConnection, path: Path, folder: Path, anchor: str, setting: str, copies: Path | None
) -> Part:
    """``anchor`` names a column that the header must have, and ``setting`` the key that names it.

    With ``copies``, a text file is read from a copy in that folder, with one kind of line end and no line of spaces.
    """
    file = literal(glob.escape(str(path)))
    if path.suffix.lower() == ".parquet":
        scan = f"read_parquet({file}, hive_partitioning = false)"
        relation = connection.sql(f"FROM {scan}")
        names, types = relation.columns, list(map(str, relation.types))
        values = list(map(identifier, names))
    else:
        skip, delimiter, names = _header(path, anchor, setting)
        columns = ", ".join(f"v{index}: 'VARCHAR'" for index in range(len(names)))
        compression = "gzip" if path.suffix.lower() == ".gz" and copies is None else "none"
        if copies is not None:
            file = literal(glob.escape(str(_even_lines(path, copies / path.relative_to(folder)))))
        scan = (
            f"read_csv({file}, auto_detect = false, header = false, skip = {skip}, delim = {literal(delimiter)}, "
            f"""quote = '"', escape = '"', columns = {{{columns}}}, compression = '{compression}', """
            "hive_partitioning = false)"
        )
        types, values = ["TEXT"] * len(names), [f"nullif(trim(v{index}), '')" for index in range(len(names))]
        scan += f" WHERE coalesce({', '.join(values)}) IS NOT NULL"
    for name, equals, value in (each.partition("=") for each in path.relative_to(folder).parent.parts):
        if equals and column_key(unquote(name)) not in map(column_key, names):  # Spark's partitionBy
            names, types = [*names, unquote(name)], [*types, "TEXT"]
            values.append(f"nullif({literal(unquote(value))}, '__HIVE_DEFAULT_PARTITION__')")
    selected = ", ".join(f"{value} AS c{index}" for index, value in enumerate(values))
    return Part(path, f"SELECT {selected} FROM {scan}", names, types)


def _lines(path: Path) -> Iterator[str]:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            yield from iter(lambda: file.readline(LONGEST_LINE), "")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8, which Excel calls CSV UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({error}); save or copy it again.") from error


def _even_lines(path: Path, copy: Path) -> Path:
    with writing(copy, "Set TMPDIR to a folder with room for the tables."):
        copy.parent.mkdir(parents=True, exist_ok=True)
        with copy.open("w", encoding="utf-8") as out:
            out.writelines("\n" if line.isspace() else line for line in _lines(path))
    return copy


def _header(path: Path, anchor: str, setting: str) -> tuple[int, str, list[str]]:
    """The lines up to the header's end, its delimiter, and its names."""
    lines = list(islice(_lines(path), TITLE_LINES))
    widest: list[str] = []
    for number, line in enumerate(lines, 1):
        readings = [(_cells(line, delimiter), delimiter) for delimiter in DELIMITERS]
        for names, delimiter in sorted(readings, key=lambda reading: -len(reading[0])):
            if column_key(anchor) in map(column_key, names):
                return number, delimiter, [name.strip() for name in names]
            widest = max(widest, names, key=len)
    raise InputError(
        f"{path} has no header with a column {anchor!r}, only a row such as: {listing(widest)[:200]}. "
        f"Name its column in data.tables.{setting}, or add a header."
    )


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # a wide row, cut at the wrong delimiter, is one cell past the module's limit
        return []
