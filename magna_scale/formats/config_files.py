"""Reading a user's config or a recipe, and writing and reading the configs that commands leave behind."""

import os
from contextlib import suppress
from pathlib import Path

import yaml

from magna_scale import migrate
from magna_scale.errors import InputError
from magna_scale.formats.checkpoint import Checkpoint
from magna_scale.formats.relocation import moved_paths
from magna_scale.formats.run_directory import RunDirectory
from magna_scale.settings.keys import Settings
from magna_scale.settings.layers import ConfigFile, nested
from magna_scale.settings.recipes import find_config

# Each with the file beside it that tells it from a user's config of that name.
WRITTEN_CONFIGS = {"config.yaml": "run.json", "best.yaml": "study.journal", "report.yaml": "report.json"}


def read_config(name: str | os.PathLike) -> ConfigFile:
    """The layer of a file or a recipe. One that a command wrote names the data that has come along with it."""
    layer = ConfigFile(find_config(os.fspath(name)))
    if layer.get("trainer.default_root_dir", "") is None:  # as commands write it, to leave it open
        del layer["trainer.default_root_dir"]
    companion = WRITTEN_CONFIGS.get(layer.path.name)
    if companion is not None and layer.path.with_name(companion).exists():
        migrate.written_config(layer)
        last = RunDirectory(layer.path.parent).last
        with suppress(InputError, TypeError):  # the parser, or fit, will say what is wrong
            run_dir = Checkpoint.read_as_written(last).run_dir if last.exists() else None
            layer.update(moved_paths(layer, run_dir, Path(layer.path)))
    return layer


def as_yaml(settings: Settings) -> str:
    return yaml.safe_dump(nested(settings), sort_keys=False)
