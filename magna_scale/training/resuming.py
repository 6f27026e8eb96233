"""Whether a ``fit`` may continue from a checkpoint, and on which store."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from magna_scale.errors import InputError, listing
from magna_scale.formats.checkpoint import (
    KEY,
    DamagedCheckpoint,
    TrainingPosition,
    check_undamaged,
    read_checkpoint,
    read_encoding,
)
from magna_scale.formats.run_directory import RunDirectory
from magna_scale.graph.encoding import CHOICES
from magna_scale.graph.schema import Schema
from magna_scale.graph.store import Store
from magna_scale.readers.datasets import find_store, stores_with
from magna_scale.readers.tables.options import HASH_KEYS, Tables
from magna_scale.readers.tables.source import TableSource
from magna_scale.readers.tables.text import column_key
from magna_scale.settings.data import DataSettings
from magna_scale.settings.roles import Settings, differences

log = logging.getLogger(__name__)


def named_run(root_dir: str | Path | None, ckpt_path: Path | None) -> RunDirectory | None:
    """The directory that a command names, either itself or by its ``last.ckpt``."""
    if root_dir is not None:
        return RunDirectory(Path(root_dir).expanduser())
    if ckpt_path is not None and (run := RunDirectory.holding(ckpt_path)).last.resolve() == ckpt_path.resolve():
        return run
    return None


def has_trained(run: RunDirectory) -> bool:
    if run.read_status().get("finished"):
        return True
    return (latest := _latest(run, None)[1]) is not None and latest["global_step"] > 0


def keep_own_store(run: RunDirectory, given: Path | None, data: DataSettings) -> None:
    """A run on tables continues on the store that it began with, even if the files have changed since.

    A finished run does so only if an earlier reader made that store of these files, as today's may read them otherwise.
    """
    if not isinstance(data.source, TableSource) or not (status := run.read_status()):
        return
    if (checkpoint := _latest(run, given)[1]) is None or not checkpoint["global_step"]:
        return
    saved = checkpoint[KEY]
    same_folder = Path(data.dataset) == Path(saved["config"]["data"]["dataset"]).absolute()
    schema = read_encoding(checkpoint).schema
    path = find_store(data.store_dir, saved["fingerprint"], schema) if same_folder else None
    if path and (not status["finished"] or data.source.was_read_earlier_into(Store(path))):
        log.info("The run keeps its store, %s, whatever the tables now hold.", path)
        data.source = path
    elif schema is not None and "offsets" not in schema:
        data.source = _read_as_before(data, data.source, schema, saved["fingerprint"]) or data.source


def _read_as_before(data: DataSettings, source: TableSource, schema: Schema, fingerprint: str) -> Path | None:
    """The store of unchanged tables under a schema from before format 4, which was fitted on held-out nodes too."""
    with suppress(InputError):
        store = data.store_of(source, schema)
        unrefused = {key: getattr(Tables, key) for key in HASH_KEYS}
        plain_split = replace(source.options, **unrefused)
        fresh = data.store_of(replace(source, options=plain_split)).schema
        if store.fingerprint == fingerprint and fresh and _columns(fresh) == _columns(schema):
            return store.path
    return None


def _columns(schema: Schema) -> set[str]:
    return {feature["name"] for feature in schema["features"] + schema.get("sparse", [])}


def keep_earlier_store(runs: Iterable[Path], data: DataSettings) -> dict[str, str]:
    """A search or a set of seeds goes on with the store that an earlier reader made of the same files.

    Returns the ``data`` keys that its further runs need for that.
    """
    source = data.source
    fingerprint = next(filter(None, map(_fingerprint_of, runs)), None)
    if fingerprint is None or not isinstance(source, TableSource):
        return {}
    for store in stores_with(data.store_dir, fingerprint):
        if source.was_read_earlier_into(store):
            data.source = store.path
            return {"dataset": str(store.path)}
    return {}


def _fingerprint_of(path: Path) -> str | None:
    run = RunDirectory(path)
    with suppress(InputError):
        return run.read_status().get("fingerprint") or read_checkpoint(run.last)[KEY]["fingerprint"]
    return None


def keep_own_encoding(run: RunDirectory, given: Path | None, data: DataSettings) -> None:
    """A run on the same data goes on with the encoding that it began with, which a later release may fit otherwise."""
    checkpoint = _latest(run, given)[1]
    if checkpoint is None or not checkpoint["global_step"]:
        return
    trained, fresh = read_encoding(checkpoint), data.graph.encoding
    if all(getattr(trained, name) == getattr(fresh, name) for name in ("fingerprint", "schema", *CHOICES)):
        data.trained_encoding = trained


def starting_point(
    run: RunDirectory, given: Path | None, settings: Settings, store: Store, saves: bool
) -> tuple[Path | None, int]:
    """The checkpoint to load, and how many steps of the metrics to keep. Hold the run's lock."""
    start, (own, latest) = given, _latest(run, given)
    if latest is None:
        run.check_nothing_to_lose()
    elif latest["global_step"] > 0:
        start = own
        _check_best(run)
        if not saves:
            raise InputError(
                f"{run.path} holds a run, which trainer.fast_dev_run or trainer.enable_checkpointing false "
                "would leave out of step with its checkpoints. Choose another trainer.default_root_dir."
            )
    if start is None:
        return None, 0
    checkpoint = read_checkpoint(start)
    _check_same_experiment(start, checkpoint, settings, store)
    place, limit = TrainingPosition(**checkpoint[KEY]["place"]), settings["trainer"]["max_epochs"]
    if limit is not None and 0 <= limit < place.epochs_begun + (start != own and not place.position):
        raise InputError(f"{start} is already at or past trainer.max_epochs {limit}; raise that to train on.")
    log.info("Continuing from %s: epoch %d, batch %d.", start, place.epoch, place.position)
    return start, checkpoint["global_step"]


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


def _latest(run: RunDirectory, given: Path | None) -> tuple[Path, dict[str, Any] | None]:
    """The run's last.ckpt, or its best.ckpt where that is lost."""
    chose_best = given is not None and given.resolve() == run.best.resolve()
    has_best = bool(run.read_status()) and run.best.exists()
    if run.last.exists():
        try:
            return run.last, read_checkpoint(run.last)
        except DamagedCheckpoint as error:
            if not chose_best:
                remedy = f"Delete it, and the same command continues from {run.best}"
                raise InputError(
                    f"{run.last} is truncated or damaged. "
                    f"{remedy if has_best else 'Start afresh in another trainer.default_root_dir'}."
                ) from error
    if has_best and (given is None or chose_best):
        return run.best, read_checkpoint(run.best)
    return run.last, None


def _renamed(before: Schema | None, after: Schema | None) -> Iterator[str]:
    """A fingerprint covers the numbers, and not what they stand for."""
    if before is None or after is None:
        return
    for (what, old), new in zip(_names(before).items(), _names(after).values(), strict=True):
        gone, come = (listing(sorted({*one} - {*other}), 5) for one, other in [(old, new), (new, old)])
        changes = [f"lost {gone}"] * bool(gone) + [f"gained {come}"] * bool(come)
        if old != new:
            yield f"the {what} have {' and '.join(changes) or 'changed their order'}"


def _names(schema: Schema) -> dict[str, list[str]]:
    return {
        "classes": list(map(str, schema["classes"])),
        "edge features": list(map(column_key, schema.get("edge_columns", []))),
        "relations": schema["relations"] or [],
        "features": [column_key(feature["name"]) for feature in schema["features"]],
        "categories": [name for feature in schema["features"] for name in feature["categories"]],
    }


def _check_same_experiment(path: Path, checkpoint: dict[str, Any], settings: Settings, store: Store) -> None:
    saved = checkpoint[KEY]
    if "place" not in saved:
        raise InputError(f"{path} was not written by `magna-scale fit`; continue it with the Trainer that wrote it.")
    changes = [*_renamed(read_encoding(checkpoint).schema, store.schema), *differences(saved["config"], settings)]
    if saved["fingerprint"] != store.fingerprint:
        changes.insert(
            0,
            f"the data was {saved['config']['data']['dataset']} with fingerprint {saved['fingerprint'][:8]} "
            f"and is now {store.name} with {store.fingerprint[:8]}",
        )
    if changes:
        raise InputError(
            f"{path} belongs to another experiment: {'; '.join(changes)}. "
            "Restore what changed to continue it, or start afresh in another trainer.default_root_dir."
        )
