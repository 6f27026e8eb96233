"""Keeping a command's output from replacing an input, or a file that magna-scale needs."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from magna_scale.errors import InputError
from magna_scale.files import same_file
from magna_scale.formats.run_directory import RunDirectory
from magna_scale.readers.tables.layout import Layout

SCORE_FILES = "validate.json", "test.json"  # a report takes each for the scores of that split


def check_spares_inputs(output: Path, tables: Iterable[Layout], files: Iterable[Path], remedy: str) -> None:
    for layout in tables:
        if layout.holds(output):
            raise InputError(f"{output} would replace or join a table of {layout.folder}; {remedy}.")
    for file in files:
        if same_file(output, file):
            raise InputError(f"{output} would replace {file}, which this command reads; {remedy}.")


def check_spares_records(output: Path, run: RunDirectory, usual_name: str) -> None:
    """``run`` is the one that is scored, and ``usual_name`` what this kind of result is called in a run directory."""
    for each in (run, RunDirectory(output.parent), RunDirectory(output.resolve().parent)):
        other_scores = [each.path / name for name in SCORE_FILES if name != usual_name]
        if each.status.exists() and any(same_file(output, file) for file in [*each.own_files, *other_scores]):
            raise InputError(f"{output} is one of the files of the run in {each.path}; name another in --out.")
    if is_record(output):
        raise InputError(f"{output} belongs to a store, a search or a report; name another file in --out.")


def check_folder_is_free(folder: Path, outputs: Iterable[str]) -> None:
    """For a folder that a command has not written to before, where files named as its ``outputs`` are the user's."""
    for name in outputs:
        if (folder / name).exists():
            raise InputError(f"{folder / name} would be replaced. Move it away, or give another --out.")


def is_record(path: Path) -> bool:
    """Whether it is a JSON file of ours other than a result. All have a version, and results name a checkpoint."""
    if path.suffix.lower() == ".json":
        with suppress(OSError, ValueError):
            content = json.loads(path.read_bytes())
            return isinstance(content, dict) and "format_version" in content and "checkpoint" not in content
    return False
