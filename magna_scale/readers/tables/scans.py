"""From a table's files to DuckDB's calls. Neighboring parts with the same columns are read by one call."""

import glob
import json
from collections.abc import Callable, Hashable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from duckdb import DuckDBPyConnection

from magna_scale.graph.sql import literal
from magna_scale.readers.tables.options import Names
from magna_scale.readers.tables.text import Header, column_key, copy_rows

TEXT = "TEXT"  # the type of a text file's columns, where Parquet has VARCHAR


class Column(NamedTuple):
    name: str
    type: str  # DuckDB's, or TEXT
    value: str  # in SQL


class Scan(NamedTuple):
    path: Path  # the first of its files
    source: str  # what follows FROM
    columns: list[Column]
    delimiter: str | None


def scans_of(
    connection: DuckDBPyConnection,
    files: list[Path],
    folder: Path,
    scratch: Path,
    expected: dict[str, str],
    names: Names | None,
) -> Iterator[Scan]:
    """Text files are copied into ``scratch``. See ``copy_rows`` for ``expected`` and ``names``."""
    copies = {path: scratch / path.relative_to(folder) for path in files if path.suffix.lower() != ".parquet"}
    layouts: dict[Path, Hashable] = {path: copy_rows(path, copy, expected, names) for path, copy in copies.items()}
    if parquet := [path for path in files if path not in copies]:
        query = (
            "SELECT file_name, md5(list((name, type, converted_type, logical_type) ORDER BY column_id)::VARCHAR) "
            f"FROM parquet_schema({_listed(parquet)}) GROUP BY file_name"
        )
        layouts |= {Path(name): layout for name, layout in connection.execute(query).fetchall()}
    levels = {path: _partition_values(path.relative_to(folder)) for path in files}
    for (layout, _), group in groupby(files, lambda path: (layouts[path], list(levels[path]))):
        parts = list(group)
        if isinstance(layout, Header):
            scan = _text_scan(parts[0], [copies[path] for path in parts], layout)
        else:
            scan = _parquet_scan(connection, parts, set(map(column_key, expected.values())))
        own = {column_key(column.name) for column in scan.columns}
        for name in levels[parts[0]]:
            if column_key(name) not in own:
                value = _by_file([levels[path][name] for path in parts], literal)
                scan.columns.append(Column(name, TEXT, f"nullif({value}, '__HIVE_DEFAULT_PARTITION__')"))
        yield scan


def _text_scan(path: Path, copies: list[Path], header: Header) -> Scan:
    columns = [Column(name, TEXT, f"v{index}") for index, name in enumerate(header.names)]
    types = ", ".join(f"{column.value}: 'VARCHAR'" for column in columns)
    source = (
        f"read_csv({_listed(copies)}, auto_detect = false, header = false, delim = {literal(header.delimiter)}, "
        f"""quote = '"', escape = '"', columns = {{{types}}}, compression = 'none', hive_partitioning = false)"""
    )
    # With one column, DuckDB takes a blank line for a row.
    return Scan(path, source + " WHERE v0 IS NOT NULL" * (len(columns) == 1), columns, header.delimiter)


def _parquet_scan(connection: DuckDBPyConnection, parts: list[Path], expected: set[str]) -> Scan:
    call = f"read_parquet({_listed(parts)}, hive_partitioning = false)"
    relation = connection.sql(f"FROM {call}")
    described = zip(relation.columns, relation.types, strict=True)
    columns = [Column(name, str(kind), f"v{index}") for index, (name, kind) in enumerate(described)]
    source = f"{call} AS t({', '.join(column.value for column in columns)})"
    if missing := expected.difference(map(column_key, relation.columns)):
        columns += _range_index(connection, parts, missing)
    return Scan(parts[0], source, columns, None)


def _range_index(connection: DuckDBPyConnection, parts: list[Path], wanted: set[str]) -> list[Column]:
    """pandas saves an index of evenly spaced integers as a note of its start and step, and not as a column."""
    query = f"SELECT file_name, decode(value) FROM parquet_kv_metadata({_listed(parts)}) WHERE key = 'pandas'"
    ranges = {
        Path(name): index
        for name, note in connection.execute(query).fetchall()
        for index in json.loads(note).get("index_columns", ())
        if isinstance(index, dict) and index["kind"] == "range" and column_key(index["name"]) in wanted
    }
    if len(ranges) < len(parts):
        return []
    start, step = (_by_file([int(ranges[path][field]) for path in parts], str) for field in ("start", "step"))
    return [Column(ranges[parts[0]]["name"], "BIGINT", f"({start} + {step} * file_row_number)")]


def _partition_values(path: Path) -> dict[str, str]:
    """Spark's partitionBy writes a column as folders named NAME=VALUE."""
    levels = (name.partition("=") for name in path.parent.parts)
    return {unquote(name): unquote(value) for name, equals, value in levels if equals}


def _by_file(values: list, in_sql: Callable[..., str]) -> str:
    return f"[{', '.join(map(in_sql, values))}][file_index::BIGINT + 1]"


def _listed(files: list[Path]) -> str:
    return f"[{', '.join(literal(glob.escape(str(path))) for path in files)}]"
