"""Whether a checkpoint may be scored on a graph, and what its user should know of both."""

from collections.abc import Iterator
from typing import Any

from magna_scale.errors import InputError
from magna_scale.formats.checkpoint import KEY, read_encoding
from magna_scale.formats.run_directory import RunDirectory
from magna_scale.graph.graph import Graph
from magna_scale.graph.seen import SeenNodes, check_unseen, seen_nodes
from magna_scale.graph.store import Store
from magna_scale.readers.datasets import find_store
from magna_scale.readers.tables.options import HASH_KEYS, Tables
from magna_scale.settings.data import DataSettings

SPLIT_KEYS = "split_column", *HASH_KEYS, "split_by_date", "split_dates"


def check_split_is_new(checkpoint: dict[str, Any], data: DataSettings, split: str) -> None:
    """Refuse to score nodes whose labels the checkpoint has seen."""
    saved = checkpoint[KEY]
    for seen in _inferred_seen_nodes(checkpoint, data) if saved["seen"] is None else saved["seen"]:
        check_unseen(seen, data.graph, split)


def _inferred_seen_nodes(checkpoint: dict[str, Any], data: DataSettings) -> list[SeenNodes]:
    """For a checkpoint that does not list them. Its store does, and failing that its keys tell of some splits."""
    saved, fingerprint = checkpoint[KEY], data.graph.store.fingerprint
    if saved.get("fingerprint", fingerprint) == fingerprint:
        return []
    path = find_store(data.store_dir, saved["fingerprint"], read_encoding(checkpoint).schema)
    if path is not None:
        return [seen_nodes(Store(path))]
    trained = Tables(**saved["config"].get("data", {}).get("tables", {}))
    for key in SPLIT_KEYS:
        if key in data.tables.changes(trained):
            raise InputError(
                f"data.tables.{key} was {getattr(trained, key)} in training, so nodes that the checkpoint was trained "
                "on may be scored. Restore it, or train again with this split."
            )
    by_column = any("Split: by the column" in note for note in data.graph.store.notes)
    if by_column and saved["config"]["data"]["dataset"] == data.dataset:
        raise InputError(
            f"{data.dataset} has changed since training, and neither the checkpoint nor a store in {data.store_dir} "
            "tells which nodes it was trained on. Train again; or, if no node has changed its split, copy the tables "
            "to another folder and name that in data.dataset."
        )
    return []


def data_warnings(graph: Graph) -> Iterator[str]:
    return (note.removeprefix("Warning: ") for note in graph.store.notes if note.startswith("Warning: "))


def checkpoint_warnings(
    checkpoint: dict[str, Any], data: DataSettings, run: RunDirectory, scoring: bool
) -> Iterator[str]:
    saved, store = checkpoint[KEY], data.graph.store
    if saved.get("fingerprint", store.fingerprint) != store.fingerprint and (scoring or store.schema is None):
        yield f"the checkpoint was trained on other data than this copy of {store.title}"
    yield from data_warnings(data.graph)
    if run.read_status().get("finished") is False:
        yield f"the run in {run.path} has not finished"
