"""From a folder to a table's files."""

import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from magna_scale.errors import InputError, listing

SUFFIXES = ".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet"
FEATURE_FILE = "features.npy"


def table_files(folder: Path, table: str) -> list[Path]:
    """One file, or the parts in a folder in the order of their names, less Spark's markers and checksums."""
    with _explaining_access():
        found = _entries(folder, [table + end for end in ("", *SUFFIXES)], f"{table} table")
        if not found:
            raise InputError(
                f"{folder} holds no {table} table. Save it there as {table}.csv, .tsv, .csv.gz, .tsv.gz or .parquet, "
                f"or as parts in a folder named {table}."
            )
        files = sorted(_beneath(found[0], {}))
        for path in files:
            if not path.name.lower().endswith(SUFFIXES):
                raise InputError(f"{path} does not end in {listing(SUFFIXES)}; rename it, or move it away.")
        if not (files := [path for path in files if path.stat().st_size]):
            raise InputError(f"{found[0]} is empty; save the {table} table there, with a header.")
        return files


def feature_file(folder: Path) -> Path | None:
    with _explaining_access():
        for path in _entries(folder, [FEATURE_FILE], "feature file"):
            path.stat()
            return path
    return None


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
