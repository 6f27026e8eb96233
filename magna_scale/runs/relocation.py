"""Finding a checkpoint's data after its project has been copied or moved.

A checkpoint names its data by absolute paths, and also records where its run directory was.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from magna_scale.data.readers.tables.layout import Layout
from magna_scale.data.readers.tables.options import Tables
from magna_scale.data.store import MANIFEST
from magna_scale.errors import InputError

PATH_KEYS = "dataset", "feature_file", "store_dir", "root"


def moved_paths(data: dict[str, Any], was: str | None, now: Path) -> dict[str, str]:
    """New values for the ``data`` keys whose files have come along with a run directory from ``was`` to ``now``."""
    moved = {}
    for key in PATH_KEYS:
        named = Path(data.get(key) or "")
        if not named.is_absolute() or was == str(now):
            continue
        if key == "root" and named.exists():  # a copy that lacks the dataset would start a download
            continue
        candidates = [] if was is None else [Path(os.path.normpath(now / os.path.relpath(named, was)))]
        if key == "dataset":
            candidates += [] if named.exists() else _namesakes(named, now)
            candidates = [path.resolve() for path in candidates if _holds_a_graph(path, data)]
        if candidates and candidates[0].exists():
            moved[key] = str(candidates[0])
    return moved


def possible_copy(data: dict[str, Any], was: str | None, now: Path) -> Path | None:
    """A graph near the run that may be a copy of the dataset, where nothing recorded tells whether it is."""
    named = Path(data.get("dataset", ""))
    if not named.is_absolute() or was == str(now):
        return None
    return next((path for path in _namesakes(named, now) if _holds_a_graph(path, data)), None)


def _namesakes(named: Path, run: Path) -> list[Path]:
    """Paths in the folders above ``run`` that end as ``named`` does, up to the folder that holds ``named`` itself."""
    found = []
    for above in [run, *run.parents]:
        if named.is_relative_to(above):
            break
        found += [above.joinpath(*named.parts[-depth:]) for depth in range(1, len(named.parts))]
    return [path for path in found if path.resolve() != named]


def _holds_a_graph(folder: Path, data: dict[str, Any]) -> bool:
    with suppress(InputError, OSError):
        return (folder / MANIFEST).is_file() or bool(Layout(folder, Tables(**data.get("tables", {}))).files())
    return False
