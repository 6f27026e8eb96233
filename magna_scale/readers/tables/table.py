"""One table, whatever its files, with its columns under the keys of their names."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from magna_scale.errors import InputError, listing
from magna_scale.graph.schema import MOST_NAMES
from magna_scale.graph.scratch import Scratch
from magna_scale.readers.tables.files import TableFiles
from magna_scale.readers.tables.options import Names, TableError
from magna_scale.readers.tables.scans import TEXT, Column, Scan, scans_of
from magna_scale.readers.tables.text import column_key

NAMELESS = re.compile(r"|unnamed: \d+|index level \d+")  # as pandas and R save their row numbers
FRACTION = re.compile(r"FLOAT|DOUBLE|DECIMAL\(.*\)")
POINT_ZERO = r"-?(0|[1-9][0-9]*)\.0"  # as pandas saves whole numbers beside a gap
INTEGER = r"0|-?[1-9][0-9]{0,17}"
EXPONENT = r"-?[0-9]([.,][0-9]+)?[eE][+][0-9]+"
EXACT_BELOW = {"FLOAT": 2**24, "DOUBLE": 2**53}  # from there on, a float stands for several whole numbers
ROUNDED_REMEDY = "Save the ids as integers or as text, from where they were still exact"
COPIES = "copies"  # the folder in scratch for those of text files
VECTOR_ROWS = 2048  # DuckDB hands over its results in these
RESULT_ROW_BYTES = 32

Expression = Callable[[str, str], str]  # from a column's name in SQL, and its type


class Table:
    def __init__(
        self,
        connection: duckdb.DuckDBPyConnection,
        files: TableFiles,
        folder: Path,
        scratch: Scratch,
        expected: dict[str, str],
        header: Names | None,
    ) -> None:
        """See ``scans_of``."""
        self.connection, self.folder, self.scratch = connection, folder, scratch
        self.path, self.files, self.listed = files
        with self.reading():
            scans = scans_of(connection, self.files, folder, scratch.folder / COPIES, expected, header)
            self.scans = [(scan, _by_key(scan)) for scan in scans]
        self.warnings: list[str] = []
        first, columns = self.scans[0]
        self.names = {key: column.name for key, column in columns.items()}
        self.types = {key: column.type for key, column in columns.items()}
        self.nameless = len(first.columns) - len(self.names)
        for scan, columns in self.scans:
            if differing := columns.keys() ^ self.names.keys():
                raise InputError(
                    f"{scan.path} and {first.path} differ in the column {min(differing)!r}; give all parts the same."
                )

    def require(self, name: object, setting: str, guess: str | None = None) -> str:
        """The key of a column that a setting names. ``guess`` is the key of one that may be meant."""
        if column_key(name) not in self.names:
            raise TableError(
                f"{self.path} has no column {name!r}. Set data.tables.{setting} to one of: "
                f"{listing(self.names.values())}.",
                **({} if guess is None else {setting: self.names[guess]}),
            )
        return column_key(name)

    def optional(self, name: str | None, default: str | None, setting: str) -> str | None:
        """Only a column of the default name may be absent."""
        return None if name is None or (name == default and name not in self.names) else self.require(name, setting)

    def select(self, columns: dict[str, tuple[str, Expression]]) -> str:
        """A query of all rows in order. ``columns`` maps each alias to a column's key, and what to make of it."""
        queries = []
        for scan, own in self.scans:
            chosen = [(alias, own[key], make) for alias, (key, make) in columns.items()]
            cells = ", ".join(f"{_cell(column.value, column.type)} AS c_{alias}" for alias, column, _ in chosen)
            values = ", ".join(f"{make(f'c_{alias}', column.type)} AS {alias}" for alias, column, make in chosen)
            queries.append(f"SELECT {values} FROM (SELECT {cells} FROM {scan.source})")
        return " UNION ALL ".join(queries)

    def blocks(
        self, keys: list[str], outputs: dict[str, Expression]
    ) -> Iterator[tuple[slice, list[int], dict[str, np.ndarray]]]:
        """Many columns alike: some rows, some places in ``keys``, and each output for those cells.

        The cells are stacked into one column, since DuckDB's planning grows faster than the number of expressions.
        """
        start = stop = 0
        for scan, own in self.scans:
            by_type: dict[str, list[int]] = {}
            for place, key in enumerate(keys):
                by_type.setdefault(own[key].type, []).append(place)
            for kind, places in by_type.items():
                stacked = f"SELECT unnest([{', '.join(own[keys[place]].value for place in places)}]) AS raw"
                cells = f"SELECT {_cell('raw', kind)} AS cell FROM ({stacked} FROM {scan.source})"
                values = ", ".join(f"{make('cell', kind)} AS {name}" for name, make in outputs.items())
                stop = start
                for arrays in self.stream(f"SELECT {values} FROM ({cells})", width=len(places)):
                    rows = slice(stop, stop := stop + len(next(iter(arrays.values()))) // len(places))
                    yield rows, places, {name: array.reshape(-1, len(places)) for name, array in arrays.items()}
            start = stop

    def ids(self, key: str, known: Iterable[object] = ()) -> Expression:
        """As ``text``. Ids that were floats must be small enough to have stayed exact."""

        def rounded(column: str, kind: str) -> str:
            limit = EXACT_BELOW.get("DOUBLE" if kind == TEXT and text is not as_text else kind)
            large = f"abs(TRY_CAST({column} AS DOUBLE)) >= {limit}" if limit else "false"
            return f"CASE WHEN {large} THEN {as_text(column, kind)} END"

        text = self.text(key, known)
        for (value,) in self.rows(f"FROM ({self.select({'cell': (key, rounded)})}) WHERE cell IS NOT NULL LIMIT 1"):
            raise self.refusal(key, f"holds {value} as a float, which rounds whole numbers so large", ROUNDED_REMEDY)
        return text

    def text(self, key: str, known: Iterable[object] = (), mixed: bool = False) -> Expression:
        """``as_text``, but 7.0 is 7 if all of the column is written so, and none of the ``known`` names is.

        With ``mixed``, the column may hold plain whole numbers too. The check stops at the first other value.
        """
        pattern = f"{POINT_ZERO}|-?[0-9]+" if mixed else POINT_ZERO
        other = f"FROM ({self.select({'cell': (key, as_text)})}) WHERE NOT regexp_full_match(cell, $1) LIMIT 1"
        if any(re.fullmatch(POINT_ZERO, str(name)) for name in known) or self.rows(other, pattern):
            return as_text
        return lambda column, kind: f"regexp_replace({as_text(column, kind)}, '[.]0$', '')"

    def name(self, key: str, known: Iterable[object] = (), mixed: bool = False) -> Expression:
        """For categories and relations, of which the empty one is one more."""
        text = self.text(key, known, mixed)
        return lambda column, kind: f"coalesce({text(column, kind)}, '')"

    def rows(self, query: str, *parameters: Any) -> list[tuple]:
        with self.reading():
            return self.connection.execute(query, parameters).fetchall()

    def stream(self, query: str, *parameters: Any, width: int = 1) -> Iterator[dict[str, np.ndarray]]:
        """The result's columns, in blocks of a multiple of ``width`` rows. Another query ends it."""
        vectors = max(self.scratch.block_rows(RESULT_ROW_BYTES), width) // VECTOR_ROWS + 1
        left: dict[str, np.ndarray] = {}
        with self.reading():
            result = self.connection.execute(query, parameters)
            while len(frame := result.fetch_df_chunk(vectors)):
                block = {name: frame[name].to_numpy() for name in frame}
                block |= {name: np.concatenate([rest, block[name]]) for name, rest in left.items() if len(rest)}
                end = len(next(iter(block.values()))) // width * width
                left = {name: column[end:] for name, column in block.items()}
                yield {name: column[:end] for name, column in block.items()}

    def column(self, query: str, dtype: type, *parameters: Any) -> np.ndarray:
        """The result's one column, in scratch if it is large."""
        return self.scratch.concatenate((block.popitem()[1] for block in self.stream(query, *parameters)), dtype)

    def cell(self, key: str, row: int) -> str:
        """For a message, with the empty text for an empty one."""
        query = self.select({"text": (key, as_text)})
        return self.rows(f"SELECT coalesce(text, '') FROM ({query}) LIMIT 1 OFFSET {row}")[0][0]

    def texts(self, key: str) -> Iterator[np.ndarray]:
        """A column's cells in blocks, with the empty text for an empty one."""
        query = f"SELECT coalesce(cell, '') AS cell FROM ({self.select({'cell': (key, as_text)})})"
        return (block["cell"] for block in self.stream(query))

    def distinct(self, query: str, key: str, remedy: str) -> list[str]:
        """The values of the query's one column, with whole numbers first and by their size."""
        names = [name for (name,) in self.rows(f"SELECT DISTINCT * FROM ({query}) LIMIT {MOST_NAMES + 1}")]
        if len(names) > MOST_NAMES:
            raise self.refusal(key, f"holds over {MOST_NAMES:,} different values, such as {names[0]!r}", remedy)
        names.sort(key=lambda name: (0, int(name), "") if is_integer(name) else (1, 0, name))
        spellings: dict[str, str] = {}
        for name in names:
            if (first := spellings.setdefault(loosely(name), name)) != name:
                self.warnings.append(
                    f"Warning: column {self.names[key]!r} of {self.path.name} holds both {first!a} and {name!a}, "
                    "which count as two values"
                )
                break
        return names

    def refusal(self, key: str, problem: str, remedy: str, **keys: Any) -> TableError:
        return TableError(f"{self.path}: column {self.names[key]!r} {problem}. {remedy}.", **keys)

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except duckdb.OutOfMemoryException as error:
            raise InputError(
                f"Reading {self.path} ran out of memory or of disk space. Raise data.memory_gb, or "
                "set data.store_dir to a larger disk."
            ) from error
        except (duckdb.InvalidInputException, duckdb.IOException, duckdb.ConversionException) as error:
            named = re.search(r"^\s*file = (.*)", str(error), re.MULTILINE)
            cause = re.split(r"\n\s*\n|Possible (?:fixes|Solution)", str(error).partition(": ")[2])[0]
            cause = ". ".join(line.strip(" .")[:160] for line in cause.splitlines()[:4])
            remedy = "Save it as UTF-8" if "unicode" in cause.lower() else "Correct the file, or save it again"
            if '\\"' in cause:
                remedy = 'Write a quotation mark within a cell as "", as Spark does with option("escape", \'"\')'
            where = named[1].replace(str(self.scratch.folder / COPIES), str(self.folder)) if named else self.path
            raise InputError(f"{where} cannot be read: {cause}. {remedy}.") from error


def as_text(column: str, kind: str) -> str:
    """For ids and names. In a Parquet column of floats, 7.0 is 7."""
    if FRACTION.fullmatch(kind):
        whole = f"CAST(TRY_CAST({column} AS HUGEINT) AS VARCHAR)"
        return f"CASE WHEN isnan({column}) THEN NULL WHEN {column} % 1 = 0 THEN {whole} ELSE {column}::VARCHAR END"
    return column if kind == TEXT else f"nullif(CAST({column} AS VARCHAR), '')"


def loosely(text: str) -> str:
    """The same for names that differ only in letter case, Unicode form, spaces or a full stop."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")


def is_integer(text: str) -> bool:
    """Only if it would be written back the same: 007 is text."""
    return re.fullmatch(INTEGER, text) is not None


def _cell(value: str, kind: str) -> str:
    return f"nullif(trim({value}), '')" if kind == TEXT else value


def _by_key(scan: Scan) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for column in scan.columns:
        key = column_key(column.name)
        if not NAMELESS.fullmatch(key) and columns.setdefault(key, column) is not column:
            raise InputError(f"{scan.path} has two columns named {column.name!r}; rename one.")
    return columns
