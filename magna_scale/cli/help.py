"""``--help``. It reads our classes' docstrings from their source, because importing them takes seconds."""

import ast
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import docstring_parser

from magna_scale import _MODULES
from magna_scale.cli.keys import (
    COMMAND_KEYS,
    COMMANDS,
    DEFAULTS,
    SMOOTHING_KEYS,
    TRAINING_KEYS,
)
from magna_scale.cli.trainer_keys import TRAINER_KEYS
from magna_scale.readers.tables.options import Tables
from magna_scale.settings.recipes import recipes

WIDTH = 100
MODULES = {**_MODULES, "DataSettings": "settings.data"}
Entry = tuple[str, str]  # a flag with its default, and what it means


def overview() -> str:
    commands = "\n".join(f"  {name:<13}{text}" for name, text in COMMANDS.items())
    return (
        "usage: magna-scale COMMAND [--config FILE_OR_RECIPE] [--KEY VALUE ...]\n\n"
        f"Train MAGNA, the multi-hop attention graph neural network, on large graphs.\n\n{commands}\n\n"
        "`magna-scale fit` alone trains on a generated demo graph.\n"
        "`magna-scale COMMAND --help` explains every key."
    )


def command_help(command: str) -> str:
    own_keys = [(_flag(key.name, key.default), key.help) for key in COMMAND_KEYS[command]]
    network, optimizer = DEFAULTS["model"]["network"], DEFAULTS["optimizer"]
    samplers = [
        entry
        for name, module in _MODULES.items()
        if module.startswith("sampling.")
        for entry in _arguments(name, "data.sampler", note=f"{name}: ")
    ]
    sections = {
        "Command": [
            ("--config FILE_OR_RECIPE", f"A YAML file of these keys, or one of: {', '.join(recipes())}."),
            *own_keys,
            (
                "--print_config",
                "Print the settings as YAML, and stop. Later flags and files win over earlier.",
            ),
            (
                _flag("seed_everything", DEFAULTS["seed_everything"]),
                "Seeds the weights, batches and dropout.",
            ),
        ],
        "Data": [*_arguments("DataSettings", "data", {"sampler": "NeighborSampler"}, ("tables",)), *samplers],
        "Your own tables": [
            (_flag(f"data.tables.{key.arg_name}", asdict(Tables())[key.arg_name]), key.description or "")
            for key in docstring_parser.parse(Tables.__doc__ or "").params
        ],
        "Model": [
            (
                _flag("model.network", network["class_path"]),
                "The network's class. Its feature, class and relation counts come from the data. "
                "--model.network.help CLASS lists another class's arguments.",
            ),
            *_arguments(
                "MAGNA", "model.network", network["init_args"], skip=("in_channels", "out_channels", "num_relations")
            ),
            *_arguments("NodeModel", "model", skip=("network", "optimizer", "lr_scheduler")),
        ],
        "Training": [
            (
                _flag("optimizer", optimizer["class_path"]),
                "Any torch optimiser. --optimizer.help CLASS lists its keys.",
            ),
            (
                _flag("optimizer.lr", optimizer["init_args"]["lr"]),
                "The learning rate, or its peak under a schedule.",
            ),
            (
                _flag("lr_scheduler", DEFAULTS["lr_scheduler"]["class_path"]),
                "Any torch scheduler, or null. One that takes total_steps is fitted to the run and steps each "
                "batch. --lr_scheduler.help CLASS lists its keys.",
            ),
            *_arguments("WarmupCosineLR", "lr_scheduler", skip=("optimizer",)),
            *((_flag(key.name, key.default), key.help) for key in TRAINING_KEYS),
        ],
        "Correct & Smooth": [(_flag(key.name, key.default), key.help) for key in SMOOTHING_KEYS],
        "Trainer (Lightning's keys)": [
            (_flag(f"trainer.{name}", DEFAULTS["trainer"].get(name, default)), text)
            for name, (default, text) in TRAINER_KEYS.items()
        ],
    }
    parts = [f"usage: magna-scale {command} [--config FILE_OR_RECIPE] [--KEY VALUE ...]", COMMANDS[command]]
    for title, entries in sections.items():
        parts.append("\n".join([f"{title}:", *(f"  {flag}\n{_paragraph(text)}" for flag, text in entries)]))
    return "\n\n".join(parts)


def _arguments(
    name: str, prefix: str, defaults: dict[str, Any] | None = None, skip: tuple[str, ...] = (), note: str = ""
) -> Iterator[Entry]:
    file = Path(__file__).parent.parent.joinpath(*MODULES[name].split(".")).with_suffix(".py")
    for argument, default, text in _documented(file, name):
        if argument not in skip:
            yield _flag(f"{prefix}.{argument}", (defaults or {}).get(argument, default)), note + text


def _documented(file: Path, name: str) -> Iterator[tuple[str, Any, str]]:
    """The name, default and description of each argument of a class's constructor."""
    module = ast.parse(file.read_text(encoding="utf-8"))
    kind = next(node for node in module.body if isinstance(node, ast.ClassDef) and node.name == name)
    init = next((node for node in kind.body if isinstance(node, ast.FunctionDef) and node.name == "__init__"), None)
    if init is None:
        return
    defaults = [
        *zip(reversed(init.args.args), reversed(init.args.defaults), strict=False),
        *zip(init.args.kwonlyargs, init.args.kw_defaults, strict=True),
    ]
    values = {
        argument.arg: ast.literal_eval(value)
        for argument, value in defaults
        if value and not isinstance(value, ast.Name)
    }
    docstring = ast.get_docstring(init) or ast.get_docstring(kind) or ""
    for parameter in docstring_parser.parse(docstring, docstring_parser.DocstringStyle.GOOGLE).params:
        yield (
            parameter.arg_name,
            values.get(parameter.arg_name),
            " ".join((parameter.description or "").split()),
        )


def _flag(key: str, default: Any) -> str:
    if default is None or isinstance(default, bool):
        default = {None: "null", True: "true", False: "false"}[default]
    return f"--{key} (default: {list(default) if isinstance(default, tuple) else default})"


def _paragraph(text: str) -> str:
    return textwrap.fill(text, WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 6)
