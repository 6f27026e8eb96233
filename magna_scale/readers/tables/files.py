"""From a folder to a table's files."""

import glob
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from magna_scale.errors import InputError, listing
from magna_scale.readers.tables.options import Patterns, TableError

SUFFIXES = ".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet"
FEATURE_FILE = "features.npy"
FEATURE_SUFFIXES = ".npy", ".npz", ".json"
LIKE_A_TABLE = (*SUFFIXES, ".txt", ".txt.gz", ".edges", ".edgelist")
LIKE_ITS_NAME = {"edges": "edge|link|relation", "nodes": "node|vert|label|target"}


class TableFiles(NamedTuple):
    path: Path  # the file, or the folder of its parts
    parts: list[Path]
    listed: bool = False  # whether the user has named each part, and so their order


def table_files(folder: Path, table: str, patterns: Patterns = None, key: str | None = None) -> TableFiles:
    """What the ``patterns`` of the setting ``key`` name, or else the file or folder that is named after the table.

    Parts come in the order of the patterns, and then of their names, less Spark's markers and checksums.
    """
    key = key or table
    with _explaining_access():
        if patterns is None:
            groups = [_entries(folder, default_names(table), f"{table} table")]
        else:
            groups = [_matches(folder, pattern, key) for pattern in each_pattern(patterns)]
        found = [path for group in groups for path in group]
        if not found:
            raise TableError(
                f"{folder} holds no {table} table. Save it there as {table}.csv, .tsv, .csv.gz, .tsv.gz or .parquet, "
                f"or as parts in a folder named {table}, or name its file in data.tables.{key}.",
                **_guess(folder, table),
            )
        groups = [sorted(path for each in group for path in _beneath(each, {})) for group in groups]
        files = groups[0] if patterns is None else [*{path: None for group in groups for path in by_number(group)}]
        for path in files if patterns is None else ():
            if not path.name.lower().endswith(SUFFIXES):
                raise InputError(f"{path} does not end in {listing(SUFFIXES)}; rename it, or move it away.")
        if not (files := [path for path in files if path.stat().st_size]):
            raise InputError(f"{found[0]} is empty; save the {table} table there, with a header.")
        return TableFiles(found[0], files, listed=all(len(group) == 1 for group in groups))


def default_names(table: str) -> list[str]:
    return [table.lower() + end for end in ("", *SUFFIXES)]


def has_table(folder: Path, table: str) -> bool:
    with _explaining_access():
        return bool(_entries(folder, default_names(table), f"{table} table"))


def feature_files(folder: Path, patterns: Patterns) -> list[list[Path]]:
    """For each pattern, the parts whose rows follow one another."""
    with _explaining_access():
        if patterns is None:
            found = [[path] for path in _entries(folder, [FEATURE_FILE], "feature file")]
        else:
            found = [by_number(_matches(folder, pattern, "features")) for pattern in each_pattern(patterns)]
        for parts in found:
            if not numbered_in_sequence(parts) and parts[0].suffix.lower() != ".json":
                raise InputError(
                    f"data.tables.features names {listing(path.name for path in parts)} as parts, and their names do "
                    "not tell the order of the rows. Number them, as in part-1 and part-2, or save them as one file."
                )
            for path in parts:
                path.stat()
                if path.suffix.lower() not in FEATURE_SUFFIXES or path.suffix.lower() != parts[0].suffix.lower():
                    raise InputError(
                        f"data.tables.features names {path}. Let each of its entries name files of one of the kinds "
                        f"{listing(FEATURE_SUFFIXES)}; other features are columns of the nodes."
                    )
        return found


def each_pattern(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns or ())


def visible_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name[0] not in "._" and path.is_file())


def _matches(folder: Path, pattern: str, key: str) -> list[Path]:
    if Path(pattern).is_absolute() or ".." in Path(pattern).parts or not Path(pattern).parts:
        raise InputError(f"data.tables.{key} is {pattern!r}; name a file within {folder}, which may be a link.")
    if os.path.lexists(folder / pattern):  # a name such as edges[1].csv is no pattern
        return [folder / pattern]
    if not (found := sorted(folder / name for name in glob.glob(pattern, root_dir=folder, recursive=True))):  # noqa: PTH207
        names = listing(path.name for path in visible_files(folder)) or "no file"
        raise InputError(f"data.tables.{key} is {pattern!r}, and {folder} has nothing of that name. It holds {names}.")
    return [path for path in found if not path.name.startswith("_")]


def _guess(folder: Path, table: str) -> dict[str, str]:
    """The one file whose name suggests this table, or else the one whose name does not suggest the other."""
    if table not in LIKE_ITS_NAME:
        return {}
    names = [path.name for path in visible_files(folder) if path.name.lower().endswith(LIKE_A_TABLE)]
    names = [name for name in names if not re.match("readme|licen[cs]e", name.lower())]
    own, other = (
        [name for name in names if re.search(LIKE_ITS_NAME[each], name.lower())]
        for each in sorted(LIKE_ITS_NAME, key=table.__ne__)
    )
    found = [name for name in own or names if name not in other]
    return {table: found[0]} if len(found) == 1 else {}


def by_number(files: list[Path]) -> list[Path]:
    """part.2 before part.10. Names of one length are padded already, and may be hexadecimal."""
    if len({len(str(path)) for path in files}) == 1:
        return files

    def key(name: str) -> list[str | int]:
        return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]+)", name))]

    return sorted(files, key=lambda path: list(map(key, path.parts)))


def numbered_in_sequence(files: list[Path]) -> bool:
    """Whether the names tell the order of the rows: one number varies. Folders such as year=2020 regroup them."""
    patterns = {(path.parent, re.sub(r"[0-9]+", "0", path.name)) for path in files}
    numbers = zip(*(re.findall(r"[0-9]+", path.name) for path in files), strict=True)
    return len(patterns) == 1 and sum(len(set(each)) > 1 for each in numbers) <= 1


def _entries(folder: Path, names: list[str], what: str) -> list[Path]:
    found = [path for path in folder.iterdir() if path.name.lower() in names]
    if len(found) > 1:
        raise InputError(f"{folder} holds {listing(sorted(path.name for path in found))}; keep one {what}.")
    return found


def _beneath(path: Path, seen: dict[Path, Path]) -> Iterator[Path]:
    """Links are followed. Unlike ``rglob``, this passes over nothing that it cannot read."""
    if not stat.S_ISDIR(path.stat().st_mode):
        yield path
        return
    if (first := seen.setdefault(path.resolve(), path)) != path:
        raise InputError(f"{first} and {path} are the same folder, through a link; remove one.")
    for entry in path.iterdir():
        if entry.name[0] not in "._":
            yield from _beneath(entry, seen)


@contextmanager
def _explaining_access() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        path = Path(error.filename)
        if not isinstance(error, PermissionError) and path.is_symlink():
            raise InputError(
                f"{path} is a link to {path.readlink()}, which cannot be opened ({error.strerror}). "
                "Restore that, or remove the link."
            ) from error
        raise InputError(
            f"{path} cannot be read ({error.strerror}). Get permission to read it and the folders above it."
        ) from error
