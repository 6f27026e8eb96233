"""Which run directory a ``fit`` command uses, and from which checkpoint it starts."""

import logging
from pathlib import Path
from typing import Any

from magna_scale.cli.config import Config
from magna_scale.data.datasets import find_store
from magna_scale.data.readers.tables.source import TableSource
from magna_scale.errors import InputError
from magna_scale.runs.checkpoint import KEY, read_checkpoint
from magna_scale.runs.directory import RunDirectory, differences
from magna_scale.training.metrics_file import MetricsFile
from magna_scale.training.resume import TrainingPosition

log = logging.getLogger(__name__)


def keep_own_store(config: Config) -> None:
    """An unfinished run on tables continues on the store that it began with, even if the files have changed since."""
    data, given = config.datamodule, config.config.trainer.default_root_dir
    if not isinstance(data.source, TableSource) or (given is None and config.ckpt_path is None):
        return
    run = (
        RunDirectory.holding(config.ckpt_path)
        if given is None and config.ckpt_path
        else RunDirectory(Path(given).expanduser())
    )
    if run.read_status().get("finished") is not False or not run.last.exists():
        return
    last = read_checkpoint(run.last)
    saved = last[KEY]
    if last["global_step"] and saved["config"]["data"]["dataset"] == data.dataset:
        schema = last["GraphDataModule"].get("schema")
        if path := find_store(data.store_dir, data.source.name, saved["fingerprint"], schema):
            log.info("The run keeps its store, %s, whatever the tables now hold.", path)
            data.source = path


def choose_directory(config: Config, settings: dict[str, Any]) -> RunDirectory:
    if (given := config.config.trainer.default_root_dir) is not None:
        return RunDirectory(Path(given).expanduser())
    if config.ckpt_path is not None:
        run = RunDirectory.holding(config.ckpt_path)
        if run.last.resolve() == config.ckpt_path.resolve():
            return run
    return RunDirectory.new(config.datamodule.graph.store.name, settings)


def open_run(config: Config, settings: dict[str, Any], run: RunDirectory, metrics: MetricsFile) -> Path | None:
    """Check that this command may use the directory, and name the checkpoint to load. Hold the run's lock."""
    run.read_status()
    start, checkpoint = config.ckpt_path, config.checkpoint
    if not run.last.exists():
        run.check_nothing_to_lose()
    elif (last := read_checkpoint(run.last))["global_step"] > 0:
        start, checkpoint = run.last, last
        if not config.saves_checkpoints:
            raise InputError(
                f"{run.path} holds a run, which trainer.fast_dev_run or trainer.enable_checkpointing false "
                "would leave out of step with its checkpoints. Choose another trainer.default_root_dir."
            )
    steps_kept = 0
    if start is not None:
        _check_same_experiment(start, checkpoint[KEY], settings, config)
        place = TrainingPosition(**checkpoint[KEY]["place"])
        limit = config.config.trainer.max_epochs
        if limit is not None and 0 <= limit < place.epochs_begun + (start != run.last and not place.position):
            raise InputError(f"{start} is already at or past trainer.max_epochs {limit}; raise that to train on.")
        log.info("Continuing from %s: epoch %d, batch %d.", start, place.epoch, place.position)
        steps_kept = checkpoint["global_step"] - place.validating
    metrics.keep_before(steps_kept)
    run.remove_leftovers()
    return start


def _check_same_experiment(path: Path, saved: dict[str, Any], settings: dict[str, Any], config: Config) -> None:
    if "place" not in saved:
        raise InputError(f"{path} was not written by `magna-scale fit`; continue it with the Trainer that wrote it.")
    changes = differences(saved["config"], settings)
    store = config.datamodule.graph.store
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
