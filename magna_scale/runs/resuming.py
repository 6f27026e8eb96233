"""Whether a ``fit`` may continue from a checkpoint, and on which store."""

import logging
from pathlib import Path
from typing import Any

from magna_scale.data.datasets import find_store
from magna_scale.data.readers.tables.source import TableSource
from magna_scale.data.store import Store
from magna_scale.errors import InputError
from magna_scale.runs.checkpoint import KEY, TrainingPosition, read_checkpoint, read_encoding
from magna_scale.runs.data_settings import DataSettings
from magna_scale.runs.directory import RunDirectory
from magna_scale.runs.settings import Settings, differences

log = logging.getLogger(__name__)


def named_run(root_dir: str | Path | None, ckpt_path: Path | None) -> RunDirectory | None:
    """The directory that a command names, either itself or by its ``last.ckpt``."""
    if root_dir is not None:
        return RunDirectory(Path(root_dir).expanduser())
    if ckpt_path is not None and (run := RunDirectory.holding(ckpt_path)).last.resolve() == ckpt_path.resolve():
        return run
    return None


def keep_own_store(run: RunDirectory, data: DataSettings) -> None:
    """An unfinished run on tables continues on the store that it began with, even if the files have changed since."""
    if (
        not isinstance(data.source, TableSource)
        or run.read_status().get("finished") is not False
        or not run.last.exists()
    ):
        return
    last = read_checkpoint(run.last)
    saved = last[KEY]
    same_folder = last["global_step"] and saved["config"]["data"]["dataset"] == data.dataset
    if same_folder and (
        path := find_store(data.store_dir, data.source.name, saved["fingerprint"], read_encoding(last).schema)
    ):
        log.info("The run keeps its store, %s, whatever the tables now hold.", path)
        data.source = path


def starting_point(
    run: RunDirectory, given: Path | None, settings: Settings, store: Store, saves: bool
) -> tuple[Path | None, int]:
    """The checkpoint to load, and how many steps of the metrics to keep. Hold the run's lock."""
    run.read_status()
    start = given
    if not run.last.exists():
        run.check_nothing_to_lose()
    elif read_checkpoint(run.last)["global_step"] > 0:
        start = run.last
        if not saves:
            raise InputError(
                f"{run.path} holds a run, which trainer.fast_dev_run or trainer.enable_checkpointing false "
                "would leave out of step with its checkpoints. Choose another trainer.default_root_dir."
            )
    if start is None:
        return None, 0
    checkpoint = read_checkpoint(start)
    _check_same_experiment(start, checkpoint[KEY], settings, store)
    place, limit = TrainingPosition(**checkpoint[KEY]["place"]), settings["trainer"]["max_epochs"]
    if limit is not None and 0 <= limit < place.epochs_begun + (start != run.last and not place.position):
        raise InputError(f"{start} is already at or past trainer.max_epochs {limit}; raise that to train on.")
    log.info("Continuing from %s: epoch %d, batch %d.", start, place.epoch, place.position)
    return start, checkpoint["global_step"] - place.validating


def _check_same_experiment(path: Path, saved: dict[str, Any], settings: Settings, store: Store) -> None:
    if "place" not in saved:
        raise InputError(f"{path} was not written by `magna-scale fit`; continue it with the Trainer that wrote it.")
    changes = differences(saved["config"], settings)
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
