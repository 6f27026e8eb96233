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
from typing import Any, NamedTuple, TextIO

from magna_scale.errors import InputError, listing
from magna_scale.files import writing
from magna_scale.readers.tables.files import SUFFIXES
from magna_scale.readers.tables.options import Names, TableError

DELIMITERS = ",;\t|"
TITLE_LINES = 50  # how far down a header is looked for
LONGEST_LINE = 2_000_000  # DuckDB's own limit, in bytes
SPACES = " "  # as a delimiter, any run of spaces and tabs
BLOCK = 1 << 22  # characters
HEADER_KEYS = {"id_column": "node_header", "source_column": "edge_header"}
TABS = "\t+"  # likewise, but a row that has a tab keeps its spaces
COMMENT = re.compile(r'^#(?: .*)?$|((?<![^\s,;|])"(?:[^"]++|"")*+")', re.MULTILINE)  # or a quoted cell, which stays
LIKE_A_NAME = re.compile(r"(?i)(source|src|from|target|dst|to|id|node|label|class|user)[\w ]{0,6}")
WORD = re.compile(r'"[^"]*"|[^ \t]+')


class Header(NamedTuple):
    names: tuple[str, ...]
    delimiter: str


def column_key(name: object) -> str:
    return re.sub(r"[\s_]+", " ", str(name)).strip().casefold()


def copy_rows(path: Path, copy: Path, expected: dict[str, str], names: Names | None = None) -> Header:
    """``expected`` maps settings to the columns that they name. The header must have the first.

    ``names`` stand in for a header. Such a file, or one that is no .csv or .tsv, may have comments, and spaces
    between its cells.
    """
    pieces, plain = _pieces(path), names is not None or not path.name.lower().endswith(SUFFIXES)
    text = "".join(islice(pieces, TITLE_LINES + 1))
    if plain:
        text = _without_comments(text)
        pieces = (COMMENT.sub(r"\1", piece) if "#" in piece else piece for piece in pieces)
    *top, rest = text.split("\n", TITLE_LINES)
    top = [line + "\n" for line in top] + [rest]
    if names is None:
        header, end = _find_header(path, top[:TITLE_LINES], expected, DELIMITERS + SPACES * plain)
    else:
        header, end = _given_header(path, text, tuple(map(str, names)))
    spaced, keeps_spaces = header.delimiter in (SPACES, TABS), header.delimiter == TABS
    header = header._replace(delimiter="\t") if spaced else header
    empty_row = re.compile(rf'\n(?:[ \t{header.delimiter}]|" *")++(?=\n|\Z)')
    remedy = "Set data.store_dir to a folder with room for the tables, unpacked."
    with writing(copy, remedy), copy.open("w", encoding="utf-8", newline="") as out:
        out.write("\n" * end)
        for piece in chain(["".join(text.split("\n", end)[end:])], pieces):
            piece = _with_tabs(piece, len(header.names), keeps_spaces) if spaced else piece
            if header.delimiter == "\t" and '"' in piece:
                _refuse_stray_quotes(path, "\n" + piece, len(header.names))
            out.write(empty_row.sub("\n", "\n" + piece)[1:])
    return header


def _without_comments(text: str) -> str:
    """At the top, a comment may also begin with % or lack its space, unless rows begin so too, as hashtags do.

    A spreadsheet's error, such as #REF!, is no comment.
    """
    top = re.match(r"(\s*(?!#N/A|#[A-Z/0]+[!?])[#%].*)*", text := COMMENT.sub(r"\1", text))
    assert top is not None
    rest = text[top.end() :]
    return "\n" * top[0].count("\n") + rest if rest.strip() and not re.search(r"(?<!\w)[#%]\w", rest) else text


def _with_tabs(text: str, columns: int, keeps_spaces: bool) -> str:
    def joined(row: str) -> str:
        if not keeps_spaces or "\t" not in row:
            return "\t".join(WORD.findall(row))
        return row if row.count("\t") == columns - 1 else "\t".join(filter(None, row.split("\t")))

    if "\t" not in text and '"' not in text:
        return re.sub(" +", "\t", re.sub("(?m)^ +| +$", "", text))
    if not re.search(r"(?m) |\t\t|^\t|\t$", text):
        return text
    return "\n".join(map(joined, text.split("\n")))


def _given_header(path: Path, text: str, names: tuple[str, ...]) -> tuple[Header, int]:
    """With the delimiter under which most rows have as many cells, and the lines to skip if one repeats the names."""
    rows = text.lstrip("\n").split("\n", TITLE_LINES)[:TITLE_LINES]
    readings = [header for header, _ in _readings([row + "\n" for row in rows], "\t" + DELIMITERS + SPACES)]

    def fitting_rows(first: Header) -> int:
        return sum(len(each.names) == len(names) for row in rows for each, _ in _readings([row], first.delimiter))

    if fitting := [each for each in readings if len(each.names) == len(names)]:
        found = max(fitting, key=lambda each: (each.delimiter != SPACES, fitting_rows(each)))
        repeats = [*map(column_key, found.names)] == [*map(column_key, names)]
        end = repeats * (len(text) - len(text.lstrip("\n")) + 1)
        return Header(names, TABS if found.delimiter == "\t" else found.delimiter), end
    if not text.strip():
        return Header(names, ","), 0
    raise InputError(
        f"{path} begins with the row {rows[0][:100]!r}, which has {max(len(each.names) for each in readings)} cells, "
        f"and its columns are named {listing(names)}. Give a name to each in data.tables.node_header or edge_header."
    )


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


def _find_header(path: Path, lines: list[str], expected: dict[str, str], delimiters: str) -> tuple[Header, int]:
    """The first record that has most of the expected columns, and the number of lines up to its end."""
    (setting, anchor), keys = next(iter(expected.items())), set(map(column_key, expected.values()))
    best, most = None, 0
    widest: tuple[str, ...] = ()
    above: set[tuple[int, int]] = set()  # below a header that lacks only the first column, a cell such as ID is data
    for start in range(len(lines)):
        for header, length in sorted(_readings(lines[start:], delimiters), key=lambda each: -len(each[0].names)):
            found, widest = keys.intersection(map(column_key, header.names)), max(widest, header.names, key=len)
            shape = len(found), len(header.names)
            if column_key(anchor) not in found:
                above.add(shape)
            elif len(found) > most and shape not in above:
                best, most = (header, start + length), len(found)
        if most == len(keys):
            break
    if best is None:
        key = HEADER_KEYS[setting]
        raise TableError(
            f"{path} has no header with a column {anchor!r}, only a row such as: {listing(widest)[:200]}. "
            f"Name its column in data.tables.{setting}, or add a header, or name all columns in data.tables.{key}.",
            **_guess_header(path, lines, setting),
        )
    return best


def _guess_header(path: Path, lines: list[str], setting: str) -> dict[str, Any]:
    """The first column is the wanted one. A first row that has a number, or a cell that comes again, is no header."""
    rows = [line for line in _without_comments("".join(lines)).split("\n") if line.strip()]
    readings = [[each.names for each, _ in _readings([row], DELIMITERS + SPACES)] for row in rows]
    if not readings or any(len(each) <= len(DELIMITERS) for each in readings):
        return {}
    place = next((place for place, cells in enumerate(readings[-1]) if len(cells) > 1), 0)
    first, *others = [each[place] for each in readings if len(each[place]) == len(readings[-1][place])]
    named = path.name.lower().endswith(SUFFIXES) or any(map(LIKE_A_NAME.fullmatch, first))
    if named and not any(
        cell and (re.fullmatch(r"[-+0-9.e]*[0-9]", cell) or any(cell in row for row in others)) for cell in first
    ):
        return {setting: next(filter(None, first), "")}
    names = [f"column {number + 1}" for number in range(len(first))]
    if setting == "id_column":
        return {"node_header": ["id", *names[1:-1], "label"][: len(first)]}
    return {"edge_header": ["source", "target", *names[2:]]}


def _readings(lines: list[str], delimiters: str) -> Iterator[tuple[Header, int]]:
    """The first record under each delimiter, and how many lines it takes."""
    for delimiter in delimiters:
        if delimiter == SPACES:
            yield Header(tuple(word.strip('"') for word in WORD.findall(lines[0].strip())), SPACES), 1
            continue
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):  # a wide row, cut at the wrong delimiter, is one cell past the module's limit
            names = tuple(" ".join(name.strip().splitlines()) for name in next(reader))
            yield Header(names, delimiter), reader.line_num
