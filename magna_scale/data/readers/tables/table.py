"""One table, whatever its files, with its columns under the keys of their names."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb

from magna_scale.data.readers.tables.files import Part, column_key, open_part, table_files
from magna_scale.data.schema import MOST_NAMES
from magna_scale.errors import InputError, listing

NAMELESS = re.compile(r"|unnamed: \d+|index level \d+")  # as pandas and R save their row numbers
NUMBER = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\)|BOOLEAN")
FRACTION = re.compile(r"FLOAT|DOUBLE|DECIMAL\(.*\)")
POINT_ZERO = r"-?(0|[1-9][0-9]*)\.0"  # as pandas saves whole numbers beside a gap

Expression = Callable[[str, str], str]  # from a column's name in SQL, and its type


class UnevenLines(InputError):
    """Mixed line ends, or a line of spaces. DuckDB passes those only in a mode that also drops cells unseen."""


class Table:
    def __init__(
        self, connection: duckdb.DuckDBPyConnection, folder: Path, copies: Path | None, name: str, anchor: str, key: str
    ) -> None:
        """See ``open_part``."""
        self.connection, self.folder, self.copies, files = connection, folder, copies, table_files(folder, name)
        self.path, self.parts = folder / files[0].relative_to(folder).parts[0], []
        for file in files:
            with self.reading(file):
                self.parts.append(open_part(connection, file, folder, anchor, key, copies))
        self.warnings: list[str] = []
        self.places = [_places(part) for part in self.parts]
        first = self.parts[0]
        self.names = {key: first.names[place] for key, place in self.places[0].items()}
        self.types = {key: first.types[place] for key, place in self.places[0].items()}
        self.nameless = len(first.names) - len(self.names)
        for part, places in zip(self.parts, self.places, strict=True):
            if differing := places.keys() ^ self.names.keys():
                raise InputError(
                    f"{part.path} and {first.path} differ in the column {min(differing)!r}; give all parts the same."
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
        for part, places in zip(self.parts, self.places, strict=True):
            values = [
                f"{make(f'c{places[key]}', part.types[places[key]])} AS {alias}"
                for alias, (key, make) in columns.items()
            ]
            queries.append(f"SELECT {', '.join(values)} FROM ({part.query})")
        return " UNION ALL ".join(queries)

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
    def reading(self, file: Path | None = None) -> Iterator[None]:
        try:
            yield
        except duckdb.OutOfMemoryException as error:
            raise InputError(f"{self.path} does not fit in memory; prepare it on a larger machine.") from error
        except (duckdb.InvalidInputException, duckdb.IOException, duckdb.ConversionException) as error:
            named = re.search(r"^\s*file = (.*)", str(error), re.MULTILINE)
            cause = re.split(r"\n\s*\n|Possible (?:fixes|Solution)", str(error).partition(": ")[2])[0]
            cause = ". ".join(line.strip(" .")[:160] for line in cause.splitlines()[:4])
            remedy = "Save it as UTF-8" if "unicode" in cause.lower() else "Correct the file, or save it again"
            where = named[1].replace(str(self.copies or self.folder), str(self.folder)) if named else file or self.path
            uneven = re.search(r"state machine|Original Line:\s*\nExpected", str(error))
            raise (UnevenLines if uneven else InputError)(f"{where} cannot be read: {cause}. {remedy}.") from error


def as_text(column: str, kind: str) -> str:
    """For ids and names. In a Parquet column of floats, 7.0 is 7."""
    if FRACTION.fullmatch(kind):
        whole = f"CAST(TRY_CAST({column} AS HUGEINT) AS VARCHAR)"
        return f"CASE WHEN isnan({column}) THEN NULL WHEN {column} % 1 = 0 THEN {whole} ELSE {column}::VARCHAR END"
    return column if kind == "TEXT" else f"nullif(CAST({column} AS VARCHAR), '')"


def loosely(text: str) -> str:
    """The same for names that differ only in letter case, Unicode form, spaces or a full stop."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")


def is_integer(text: str) -> bool:
    """Only if it would be written back the same: 007 is text."""
    return re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) is not None


def _places(part: Part) -> dict[str, int]:
    places: dict[str, int] = {}
    for place, key in enumerate(map(column_key, part.names)):
        if not NAMELESS.fullmatch(key) and places.setdefault(key, place) != place:
            raise InputError(f"{part.path} has two columns named {part.names[place]!r}; rename one.")
    return places
