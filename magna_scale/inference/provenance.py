"""Whether a checkpoint may be scored on a graph, and what its user should know of both."""

from collections.abc import Iterator
from pathlib import Path

from magna_scale.errors import InputError
from magna_scale.formats.checkpoint import Checkpoint
from magna_scale.formats.run_directory import RunDirectory
from magna_scale.graph.graph import Graph
from magna_scale.graph.seen import SeenNodes, check_unseen, seen_nodes
from magna_scale.readers.datasets import find_store
from magna_scale.readers.tables.options import HASH_KEYS
from magna_scale.settings.data import DataSettings, tables_of

SPLIT_KEYS = ("split_column", *HASH_KEYS, "split_by_date", "split_dates")


def check_split_is_new(checkpoint: Checkpoint, data: DataSettings, graph: Graph, split: str) -> None:
    """Refuse to score nodes whose labels the checkpoint has seen."""
    for seen in _inferred_seen_nodes(checkpoint, data, graph) if checkpoint.seen is None else checkpoint.seen:
        check_unseen(seen, graph, split)


def is_other_graph(checkpoint: Checkpoint, graph: Graph) -> bool:
    return checkpoint.fingerprint not in (None, graph.store.fingerprint)


def checkpoint_warnings(checkpoint: Checkpoint, graph: Graph, scoring: bool) -> Iterator[str]:
    if is_other_graph(checkpoint, graph) and (scoring or graph.store.schema is None):
        yield f"the checkpoint was trained on other data than this copy of {graph.store.title}"
    yield from graph.store.warnings
    run = RunDirectory.holding(checkpoint.path)
    if run.read_status().get("finished") is False:
        yield f"the run in {run.path} has not finished"


def _inferred_seen_nodes(checkpoint: Checkpoint, data: DataSettings, graph: Graph) -> list[SeenNodes]:
    """For a checkpoint that does not list them. Its store does, and failing that its keys tell of some splits."""
    if checkpoint.fingerprint is None or not is_other_graph(checkpoint, graph):
        return []
    store = find_store(Path(data.store_dir), checkpoint.fingerprint, checkpoint.encoding.schema)
    if store is not None:
        return [seen_nodes(store)]
    trained = tables_of(checkpoint.settings)
    for key in SPLIT_KEYS:
        if key in data.tables.changes(trained):
            raise InputError(
                f"data.tables.{key} was {getattr(trained, key)} in training, so nodes that the checkpoint was trained "
                "on may be scored. Restore it, or train again with this split."
            )
    by_column = any("Split: by the column" in note for note in graph.store.notes)
    if by_column and checkpoint.settings["data.dataset"] == data.dataset:
        raise InputError(
            f"{data.dataset} has changed since training, and neither the checkpoint nor a store in {data.store_dir} "
            "tells which nodes it was trained on. Train again; or, if no node has changed its split, copy the tables "
            "to another folder and name that in data.dataset."
        )
    return []
