"""One table, whatever its files, with its columns under the keys of their names."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from magna_scale.data.readers.tables.scans import TEXT, Column, Scan, scans_of
from magna_scale.data.readers.tables.text import column_key
from magna_scale.data.schema import MOST_NAMES
from magna_scale.errors import InputError, listing

NAMELESS = re.compile(r"|unnamed: \d+|index level \d+")  # as pandas and R save their row numbers
FRACTION = re.compile(r"FLOAT|DOUBLE|DECIMAL\(.*\)")
POINT_ZERO = r"-?(0|[1-9][0-9]*)\.0"  # as pandas saves whole numbers beside a gap
EXPONENT = r"-?[0-9]([.,][0-9]+)?[eE][+][0-9]+"
EXACT_BELOW = {"FLOAT": 2**24, "DOUBLE": 2**53}  # from there on, a float stands for several whole numbers
ROUNDED_REMEDY = "Save the ids as integers or as text, from where they were still exact"

Expression = Callable[[str, str], str]  # from a column's name in SQL, and its type


class Table:
    def __init__(
        self,
        connection: duckdb.DuckDBPyConnection,
        files: list[Path],
        folder: Path,
        scratch: Path,
        expected: dict[str, str],
    ) -> None:
        """See ``scans_of``."""
        self.connection, self.files, self.folder, self.scratch = connection, files, folder, scratch
        self.path = folder / files[0].relative_to(folder).parts[0]
        with self.reading():
            self.scans = [(scan, _by_key(scan)) for scan in scans_of(connection, files, folder, scratch, expected)]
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

    def require(self, name: object, setting: str) -> str:
        """The key of a column that a setting names."""
        if column_key(name) not in self.names:
            raise InputError(
                f"{self.path} has no column {name!r}. Set data.tables.{setting} to one of: "
                f"{listing(self.names.values())}."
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
                arrays = self.arrays(f"SELECT {values} FROM ({cells})")
                arrays = {name: array.reshape(-1, len(places)) for name, array in arrays.items()}
                stop = start + len(next(iter(arrays.values())))
                yield slice(start, stop), places, arrays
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

    def arrays(self, query: str, *parameters: Any) -> dict[str, Any]:
        with self.reading():
            return self.connection.execute(query, parameters).fetchnumpy()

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

    def refusal(self, key: str, problem: str, remedy: str) -> InputError:
        return InputError(f"{self.path}: column {self.names[key]!r} {problem}. {remedy}.")

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except duckdb.OutOfMemoryException as error:
            raise InputError(f"{self.path} does not fit in memory; prepare it on a larger machine.") from error
        except (duckdb.InvalidInputException, duckdb.IOException, duckdb.ConversionException) as error:
            named = re.search(r"^\s*file = (.*)", str(error), re.MULTILINE)
            cause = re.split(r"\n\s*\n|Possible (?:fixes|Solution)", str(error).partition(": ")[2])[0]
            cause = ". ".join(line.strip(" .")[:160] for line in cause.splitlines()[:4])
            remedy = "Save it as UTF-8" if "unicode" in cause.lower() else "Correct the file, or save it again"
            if '\\"' in cause:
                remedy = 'Write a quotation mark within a cell as "", as Spark does with option("escape", \'"\')'
            where = named[1].replace(str(self.scratch), str(self.folder)) if named else self.path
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
    return re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) is not None


def _cell(value: str, kind: str) -> str:
    return f"nullif(trim({value}), '')" if kind == TEXT else value


def _by_key(scan: Scan) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for column in scan.columns:
        key = column_key(column.name)
        if not NAMELESS.fullmatch(key) and columns.setdefault(key, column) is not column:
            raise InputError(f"{scan.path} has two columns named {column.name!r}; rename one.")
    return columns
