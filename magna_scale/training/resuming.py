"""Whether a ``fit`` may continue from a checkpoint, and on which graph."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from magna_scale.errors import InputError, listing
from magna_scale.formats.checkpoint import Checkpoint, DamagedCheckpoint, check_undamaged
from magna_scale.formats.run_directory import RunDirectory
from magna_scale.graph.graph import Graph
from magna_scale.graph.schema import Schema, column_key, edge_features
from magna_scale.graph.store import Store
from magna_scale.readers.datasets import find_store, stores_with
from magna_scale.readers.tables.source import TableSource
from magna_scale.settings.data import DataSettings
from magna_scale.settings.keys import Settings
from magna_scale.settings.open_graph import open_graph, read_graph, store_of
from magna_scale.settings.roles import differences

log = logging.getLogger(__name__)

LIGHTNING_WORDS = ("last", "best", "hpc")


def read_given(ckpt_path: str | None) -> Checkpoint | None:
    if ckpt_path is None:
        return None
    if ckpt_path in LIGHTNING_WORDS and not Path(ckpt_path).exists():
        raise InputError(
            f"--ckpt_path takes a file, and not Lightning's word {ckpt_path!r}. Leave it out: the same "
            "command, with the same trainer.default_root_dir, starts a run and resumes it by itself."
        )
    given = Checkpoint.read(Path(ckpt_path).expanduser())
    if given.position is None:
        raise InputError(
            f"{ckpt_path} was not written by `magna-scale fit`; continue it with the Trainer that wrote it."
        )
    return given


def named_run(root_dir: object, given: Checkpoint | None) -> RunDirectory | None:
    """The directory that a command names, either itself or by its ``last.ckpt``."""
    if root_dir not in (None, "null"):
        return RunDirectory(Path(str(root_dir)).expanduser())
    if given is None:
        return None
    run = RunDirectory.holding(given.path)
    return run if run.last.resolve() == given.path.resolve() else None


def latest_checkpoint(run: RunDirectory, given: Checkpoint | None = None) -> Checkpoint | None:
    """The run's last.ckpt, or its best.ckpt where that is lost."""
    chose_best = given is not None and given.path.resolve() == run.best.resolve()
    has_best = bool(run.read_status()) and run.best.exists()
    if run.last.exists():
        try:
            return Checkpoint.read(run.last)
        except DamagedCheckpoint as error:
            if not chose_best:
                remedy = "Start afresh in another trainer.default_root_dir"
                if has_best:
                    remedy = f"Delete it, and the same command continues from {run.best}"
                raise InputError(f"{run.last} is truncated or damaged. {remedy}.") from error
    return Checkpoint.read(run.best) if has_best and (given is None or chose_best) else None


def continued_graph(data: DataSettings, start: Checkpoint | None, given: Checkpoint | None) -> Graph:
    """On unchanged data, a run goes on with its first encoding, which a later release may fit otherwise."""
    if start is None:
        return open_graph(data)
    trained = start.encoding
    imposed = None if given is None else given.encoding
    graph = read_graph(data, imposed, _own_store(data, start))
    fresh = graph.encoding
    if (trained.fingerprint, trained.schema, trained.choices()) == (fresh.fingerprint, fresh.schema, fresh.choices()):
        return open_graph(data, trained, graph.store)
    return open_graph(data, imposed, graph.store)


def earlier_store(data: DataSettings, runs: Iterable[Path]) -> Store | None:
    """The store that an earlier reader made of these same files, for a search or a set of seeds that began with it."""
    fingerprint = next(filter(None, map(_fingerprint_of, runs)), None)
    source = data.source
    if fingerprint is None or not isinstance(source, TableSource):
        return None
    return next(filter(source.was_read_earlier_into, stores_with(Path(data.store_dir), fingerprint)), None)


def starting_point(
    run: RunDirectory, given: Checkpoint | None, settings: Settings, store: Store, saves: bool
) -> Checkpoint | None:
    """The checkpoint to load. Hold the run's lock."""
    own = latest_checkpoint(run, given)
    start = given
    if own is None:
        run.check_nothing_to_lose()
    elif own.step > 0:
        start = own
        _check_best(run)
        if not saves:
            raise InputError(
                f"{run.path} holds a run, which trainer.fast_dev_run or trainer.enable_checkpointing false "
                "would leave out of step with its checkpoints. Choose another trainer.default_root_dir."
            )
    if start is None:
        return None
    position = start.position
    if position is None:
        raise InputError(f"{start.path} was not written by `magna-scale fit`; choose another trainer.default_root_dir.")
    _check_same_experiment(start, settings, store)
    limit = settings["trainer.max_epochs"]
    needed_epochs = position.epochs_begun + (start is not own and not position.batches)  # a new run must train
    if limit is not None and 0 <= limit < needed_epochs:
        raise InputError(f"{start.path} is already at or past trainer.max_epochs {limit}; raise that to train on.")
    log.info("Continuing from %s: epoch %d, batch %d.", start.path, position.epoch, position.batches)
    return start


def _own_store(data: DataSettings, start: Checkpoint) -> Store | None:
    """An unfinished run on tables continues on the store that it began with, even if the files have changed since.

    A finished run does so only if an earlier reader made that store of these files, as today's may read them otherwise.
    """
    source = data.source
    status = RunDirectory.holding(start.path).read_status()
    schema = start.encoding.schema
    if not isinstance(source, TableSource) or not status or start.fingerprint is None:
        return None
    if Path(data.dataset) == Path(start.settings["data.dataset"]).absolute():
        store = find_store(Path(data.store_dir), start.fingerprint, schema)
        if store is not None and (not status["finished"] or source.was_read_earlier_into(store)):
            log.info("The run keeps its store, %s, whatever the tables now hold.", store.path)
            return store_of(data, store.path, start.encoding)
    if schema is not None and "keeps_repeats" not in schema:  # today's reader would read it otherwise
        with suppress(InputError):
            store = store_of(data, source, start.encoding)
            return store if store.fingerprint == start.fingerprint else None
    return None


def _fingerprint_of(path: Path) -> str | None:
    run = RunDirectory(path)
    with suppress(InputError):
        return run.read_status().get("fingerprint") or Checkpoint.read(run.last).fingerprint
    return None


def _check_best(run: RunDirectory) -> None:
    """A run must not end well while the checkpoint that it recommends cannot be loaded."""
    try:
        if run.best.exists():
            check_undamaged(run.best)
    except DamagedCheckpoint as error:
        raise InputError(
            f"{run.best} is truncated or damaged. Restore it; or delete it, and the same command chooses the best "
            "checkpoint from where the run now is."
        ) from error


def _check_same_experiment(start: Checkpoint, settings: Settings, store: Store) -> None:
    changes = [*_renamed(start.encoding.schema, store.schema), *differences(start.settings, settings)]
    if start.fingerprint != store.fingerprint:
        before = f"{start.settings['data.dataset']} with fingerprint {start.fingerprint!s:.8}"
        changes.insert(0, f"the data was {before} and is now {store.name} with {store.fingerprint:.8}")
    if changes:
        raise InputError(
            f"{start.path} belongs to another experiment: {'; '.join(changes)}. "
            "Restore what changed to continue it, or start afresh in another trainer.default_root_dir."
        )


def _renamed(before: Schema | None, after: Schema | None) -> Iterator[str]:
    """A fingerprint covers the numbers, and not what they stand for."""
    if before is None or after is None:
        return
    for (what, old), new in zip(_names(before).items(), _names(after).values(), strict=True):
        moved = {"lost": sorted({*old} - {*new}), "gained": sorted({*new} - {*old})}
        changes = [f"{verb} {listing(names, 5)}" for verb, names in moved.items() if names]
        if old != new:
            yield f"the {what} have {' and '.join(changes) or 'changed their order'}"


def _names(schema: Schema) -> dict[str, list[str]]:
    return {
        "classes": list(map(str, schema["classes"])),
        "edge features": [column_key(feature["name"]) for feature in edge_features(schema)],
        "relations": [name for each in schema["edge_types"].values() for name in each["relations"] or ()],
        "features": [column_key(feature["name"]) for feature in schema["features"]],
        "categories": [name for feature in schema["features"] for name in feature.get("categories", ())],
    }
