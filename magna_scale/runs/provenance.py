"""What the commands that read a checkpoint share: its weights, its run, and where a result goes and came from."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from magna_scale.cli.config import Config
from magna_scale.data.readers.tables.source import TableSource
from magna_scale.errors import InputError
from magna_scale.runs.checkpoint import KEY
from magna_scale.runs.directory import RunDirectory, differences
from magna_scale.training.classifier import NodeClassifier

SPLIT_KEYS = "split_column", "split_seed", "valid_share", "test_share"


def run_of(config: Config) -> RunDirectory:
    if config.ckpt_path is None:
        raise InputError(f"{config.command} needs a checkpoint; add --ckpt_path RUN/checkpoints/best.ckpt.")
    return RunDirectory.holding(config.ckpt_path)


def restore(config: Config, model: NodeClassifier) -> None:
    """Loading here, and not through the trainer, keeps the training run's callbacks out of it."""
    if "GraphDataModule" in config.checkpoint:  # first, as other data is the likelier cause of another shape
        config.datamodule.load_state_dict(config.checkpoint["GraphDataModule"])
    model.on_load_checkpoint(config.checkpoint)
    model.load_state_dict(config.checkpoint["state_dict"])


def checkpoint_warnings(config: Config, run: RunDirectory) -> Iterator[str]:
    data, saved = config.datamodule, config.checkpoint[KEY]
    store, scoring = data.graph.store, config.command != "predict"
    if saved.get("fingerprint", store.fingerprint) != store.fingerprint and (scoring or store.schema is None):
        yield f"the checkpoint was trained on other data than this copy of {store.title}"
    tables = saved["config"].get("data", {}).get("tables", {})
    for key in SPLIT_KEYS if scoring and store.schema else ():
        if tables.get(key, now := getattr(data.tables, key)) != now:
            yield f"data.tables.{key} was {tables[key]} in training, so nodes that were trained on may be scored"
    if data.graph.label_input and not len(store.splits["train"]):
        yield f"the checkpoint takes training labels as input, and {store.title} has none"
    yield from (note.removeprefix("Warning: ") for note in store.notes if note.startswith("Warning: "))
    if run.read_status().get("finished") is False:
        yield f"the run in {run.path} has not finished"


def origin_of(config: Config, model: NodeClassifier) -> dict[str, Any]:
    assert config.ckpt_path is not None
    store = config.datamodule.graph.store
    return {
        "dataset": store.name,
        "stand_in": store.stand_in,
        "fingerprint": store.fingerprint,
        "evaluation": config.datamodule.evaluation,
        "correct_and_smooth": config.smoothing_settings(),
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "checkpoint": str(config.ckpt_path.absolute()),
        "epoch": config.checkpoint["epoch"],
        "step": config.checkpoint["global_step"],
        "overrides": differences(config.checkpoint[KEY]["config"], config.checkpoint_settings(), ("model", "data")),
    }


def destination_of(config: Config, run: RunDirectory, name: str, *suffixes: str) -> Path:
    """``name`` is the default file, and ``suffixes`` are the other formats."""
    default = Path(name)
    out = config.config["out"]
    if out is None:
        return run.path / default
    path = Path(out).expanduser()
    if path.is_dir() or out.endswith("/") or not path.suffix:
        path /= default
    for dataset in (config.datamodule.dataset, config.checkpoint[KEY]["config"].get("data", {}).get("dataset", "")):
        if Path(dataset).is_absolute() and TableSource(Path(dataset), config.datamodule.tables).holds(path):
            raise InputError(f"--out is {out}, which would replace or join a table of {dataset}; name another file.")
    if path.suffix.lower() not in (suffixes := (default.suffix, *suffixes)):
        raise InputError(
            f"--out is {out}, but {config.command} writes {' or '.join(suffixes)}; name such a file, or a folder."
        )
    return path
