"""Where a result came from, and what casts doubt on it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from magna_scale.data.graph import Graph
from magna_scale.data.readers.tables.files import table_files
from magna_scale.data.store import MANIFEST
from magna_scale.errors import InputError
from magna_scale.runs.checkpoint import KEY
from magna_scale.runs.data_settings import DataSettings
from magna_scale.runs.directory import RunDirectory

SPLIT_KEYS = "split_column", "split_seed", "valid_share", "test_share", "split_by_date"


def data_warnings(graph: Graph) -> Iterator[str]:
    store = graph.store
    if graph.label_input and not len(store.splits["train"]):
        yield f"the checkpoint takes training labels as input, and {store.title} has none"
    yield from (note.removeprefix("Warning: ") for note in store.notes if note.startswith("Warning: "))


def copied_dataset(dataset: str, run: Path) -> Path | None:
    """A checkpoint names its data by an absolute path, which still leads to the old place once a project is copied."""
    named, here = Path(dataset), run.resolve()
    for above in [here, *here.parents] if named.is_absolute() else []:
        if named.is_relative_to(above):
            break
        for depth in range(1, len(named.parts)):
            twin = above.joinpath(*named.parts[-depth:])
            with suppress(InputError, OSError):
                if twin.resolve() != named and ((twin / MANIFEST).is_file() or table_files(twin, "nodes")):
                    return twin
    return None


def copy_warnings(dataset: str, run: Path) -> Iterator[str]:
    if twin := copied_dataset(dataset, run):
        yield f"the checkpoint reads {dataset}, where it was trained; to read {twin}, name that as the dataset"


def checkpoint_warnings(
    checkpoint: dict[str, Any], data: DataSettings, run: RunDirectory, scoring: bool
) -> Iterator[str]:
    saved, store = checkpoint[KEY], data.graph.store
    if saved.get("fingerprint", store.fingerprint) != store.fingerprint and (scoring or store.schema is None):
        yield f"the checkpoint was trained on other data than this copy of {store.title}"
    tables = saved["config"].get("data", {}).get("tables", {})
    for key in SPLIT_KEYS if scoring and store.schema else ():
        if tables.get(key, now := getattr(data.tables, key)) != now:
            yield f"data.tables.{key} was {tables[key]} in training, so nodes that were trained on may be scored"
    if saved["config"].get("data", {}).get("dataset") == data.dataset:
        yield from copy_warnings(data.dataset, run.path)
    yield from data_warnings(data.graph)
    if run.read_status().get("finished") is False:
        yield f"the run in {run.path} has not finished"
