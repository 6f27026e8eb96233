"""Giving a command the settings that follow from its graph, or those that its folder began with."""

import json
import textwrap
from pathlib import Path

from magna_scale.cli.trainer_config import TrainerConfig
from magna_scale.errors import InputError
from magna_scale.files import write_text
from magna_scale.settings.auto import Keys, choose

FILE = "chosen.json"
FORMAT_VERSION = 1


def follow_the_graph(config: TrainerConfig, begun: Path | None) -> tuple[Keys, list[str]]:
    """Returns the keys to keep, and lines that explain them.

    ``begun`` is the folder of earlier work that the command continues. If it has no choices, it was begun without any.
    """
    if not config.follows_the_graph:
        _settle_monitor(config)
        return {}, []
    if begun is None:
        choices = choose(config.data, config.config.trainer.max_epochs, config.given.__contains__)
        keys = {key: value for choice in choices for key, value in choice.keys.items()}
        lines = [_line(f"Chosen for {choice.reason}", choice.keys) for choice in choices]
    else:
        keys = _read(begun / FILE)
        lines = [f"The settings that were chosen from the graph stay as in {begun / FILE}."] * bool(keys)
    config.adopt({key: value for key, value in keys.items() if key not in config.given})
    _settle_monitor(config)
    return keys, lines


def _settle_monitor(config: TrainerConfig) -> None:
    """So that the run's files name the score that is in fact monitored."""
    if (monitor := config.data.graph.task.own_monitor(config.config.model.monitor)) != config.config.model.monitor:
        config.config.model.monitor = monitor
        vars(config).pop("_dumped", None)


def keep_choices(folder: Path, keys: Keys) -> None:
    if keys:
        write_text(folder / FILE, json.dumps({"format_version": FORMAT_VERSION, "keys": keys}, indent=2) + "\n")


def _read(path: Path) -> Keys:
    if not path.exists():
        return {}
    try:
        kept = json.loads(path.read_text(encoding="utf-8"))
        version, keys = kept["format_version"], kept["keys"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged; continue the run with its config.yaml as --config.") from error
    if version > FORMAT_VERSION:
        raise InputError(f"{path} was written by a later release. Upgrade magna-scale.")
    return keys


def _line(title: str, keys: Keys) -> str:
    """Each section's name stands once."""
    words, previous = [], None
    for key, value in keys.items():
        section, _, name = key.removesuffix(".class_path").rpartition(".")
        text = value.rpartition(".")[2] if isinstance(value, str) else json.dumps(value)
        words.append(f"{'' if section == previous else section}.{name}={text}".lstrip("."))
        previous = section
    return textwrap.fill(f"{title}: {', '.join(words)}", 120, subsequent_indent="    ")
