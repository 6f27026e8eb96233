"""From a text file as people save it to its header, and to plain rows for DuckDB.

DuckDB's own ways past a title or mixed line ends, ``skip`` and ``strict_mode = false``, can drop rows and cells
without an error. So it reads a copy, in which each line keeps its number and all that is no row of data is blank.
"""

import csv
import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

from magna_scale.errors import InputError, listing
from magna_scale.files import writing

DELIMITERS = ",;\t|"
TITLE_LINES = 50  # how far down a header is looked for
LONGEST_LINE = 2_000_000  # DuckDB's own limit, in bytes
BLOCK = 1 << 22  # characters


class Header(NamedTuple):
    names: tuple[str, ...]
    delimiter: str


def column_key(name: object) -> str:
    return re.sub(r"[\s_]+", " ", str(name)).strip().casefold()


def copy_rows(path: Path, copy: Path, expected: dict[str, str]) -> Header:
    """``expected`` maps settings to the columns that they name. The header must have the first."""
    pieces = _pieces(path)
    top = list(islice(pieces, TITLE_LINES))
    header, end = _find_header(path, top, expected)
    empty_row = re.compile(rf'\n(?:[ \t{header.delimiter}]|" *")++(?=\n|\Z)')
    remedy = "Set data.store_dir to a folder with room for the tables, unpacked."
    with writing(copy, remedy), copy.open("w", encoding="utf-8", newline="") as out:
        out.write("\n" * end)
        for piece in chain(["".join([*top[end:], next(pieces, "")])], pieces):
            if header.delimiter == "\t" and '"' in piece:
                _refuse_stray_quotes(path, "\n" + piece, len(header.names))
            out.write(empty_row.sub("\n", "\n" + piece)[1:])
    return header


def _refuse_stray_quotes(path: Path, text: str, columns: int) -> None:
    """Many programs write TSV without quoting. Two quotation marks would make one cell of the rows between."""
    for cell in re.findall(r'[\t\n]("(?:[^"]++|"")*+")', text):
        if columns > 1 and "\n" in cell and cell.count("\t") == cell.count("\n") * (columns - 1):
            raise InputError(
                f"{path} has a cell that opens a quotation, {cell.splitlines()[0][:60]!r}, which only a later row "
                "closes. Remove that quotation mark, or save the table with quoting."
            )


def _pieces(path: Path) -> Iterator[str]:
    """The first lines one by one, and then blocks of whole lines."""
    opener: Callable[..., TextIO] = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield from islice(iter(lambda: file.readline(LONGEST_LINE), ""), TITLE_LINES)
            yield from iter(lambda: file.read(BLOCK) + file.readline(LONGEST_LINE), "")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8, which Excel calls CSV UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({error}); save or copy it again.") from error


def _find_header(path: Path, lines: list[str], expected: dict[str, str]) -> tuple[Header, int]:
    """The first record that has most of the expected columns, and the number of lines up to its end."""
    (setting, anchor), keys = next(iter(expected.items())), set(map(column_key, expected.values()))
    best, most = None, 0
    widest: tuple[str, ...] = ()
    above: set[tuple[int, int]] = set()  # below a header that lacks only the first column, a cell such as ID is data
    for start in range(len(lines)):
        for header, length in sorted(_readings(lines[start:]), key=lambda each: -len(each[0].names)):
            found, widest = keys.intersection(map(column_key, header.names)), max(widest, header.names, key=len)
            shape = len(found), len(header.names)
            if column_key(anchor) not in found:
                above.add(shape)
            elif len(found) > most and shape not in above:
                best, most = (header, start + length), len(found)
        if most == len(keys):
            break
    if best is None:
        raise InputError(
            f"{path} has no header with a column {anchor!r}, only a row such as: {listing(widest)[:200]}. "
            f"Name its column in data.tables.{setting}, or add a header."
        )
    return best


def _readings(lines: list[str]) -> Iterator[tuple[Header, int]]:
    """The first record under each delimiter, and how many lines it takes."""
    for delimiter in DELIMITERS:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):  # a wide row, cut at the wrong delimiter, is one cell past the module's limit
            names = tuple(" ".join(name.strip().splitlines()) for name in next(reader))
            yield Header(names, delimiter), reader.line_num
