"""Result files. Each records where it came from. See docs/reference/formats.md."""

import json
import tempfile
from pathlib import Path
from typing import Any

from magna_scale.files import write_text, writing

FORMAT_VERSION = 1
REMEDY = "Send the result to a writable place with --out."


def check_destination(path: Path) -> None:
    """Fail before the evaluation, and not after it."""
    with writing(path, REMEDY):
        tempfile.TemporaryFile(dir=path.parent).close()


def write_scores(path: Path, scores: dict[str, float], origin: dict[str, Any]) -> None:
    write_text(path, json.dumps({**scores, **origin, "format_version": FORMAT_VERSION}, indent=2) + "\n")


def origin_file(table: Path) -> Path:
    """Where a CSV file's origin is recorded."""
    return table.with_name(f"{table.name}.json")
