"""From a command's arguments to its own options, and to layers of settings: one for each file and each flag."""

import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from magna_scale.errors import InputError
from magna_scale.formats.checkpoint import Checkpoint
from magna_scale.formats.config_files import as_yaml, read_config
from magna_scale.settings.key_errors import HINT
from magna_scale.settings.keys import AUTO_KEYS, AUTO_KEYS_OF_MAGNA, MAGNA, Settings, is_within
from magna_scale.settings.layers import flattened, keys_set_by, take_keys
from magna_scale.settings.parser import SectionParser
from magna_scale.settings.resolve import Layers, resolve
from magna_scale.workflows.scoring import parser_for

CHOOSING_COMMANDS = ("fit", "tune", "leaderboard", "prepare")  # whose printed config may go on to train
PRINT_MODES = (True, "skip_null", "skip_unset", "skip_default")


def parse_arguments(command: Callable[..., Any], args: list[str]) -> tuple[list[Settings], dict[str, Any]]:
    """The command's options are its keyword-only arguments. A config file may hold them too."""
    layers: list[Settings] = []
    for key, value in _flags(args):
        if key.endswith(".help"):
            _print_class_help(key, value)
        layers.append(read_config(str(value)) if key == "config" else flattened({key: value}))
    parameters = inspect.signature(command).parameters
    names = [name for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY]
    parser = SectionParser()
    parser.add_function_arguments(command, skip={name for name in parameters if name not in names})
    options = vars(parser.parse_object(take_keys(layers, names)))
    printing = take_keys(layers, ["print_config"])
    if printing:
        _print_config(command.__name__, layers, options, printing["print_config"])
    return layers, options


def _flags(args: list[str]) -> Iterator[tuple[str, Any]]:
    """Each flag's key and text. A flag without a value is true."""
    remaining = ["--config" if arg == "-c" else arg for arg in args]
    while remaining:
        flag, equals, text = remaining.pop(0).partition("=")
        if not flag.startswith("--"):
            raise InputError(f"{flag}{equals}{text} follows no flag; write --KEY VALUE. {HINT}")
        if equals:
            yield flag[2:], text
        elif remaining and not remaining[0].startswith("--"):
            yield flag[2:], remaining.pop(0)
        else:
            yield flag[2:], True


def _print_class_help(key: str, class_name: Any) -> None:
    """jsonargparse lists the arguments of a class, and exits."""
    for section, parser in sorted(parser_for([], needs_trainer=True).sections.items(), reverse=True):
        if is_within(key, section):
            parser.parse_args([f"--{key}"] if class_name is True else [f"--{key}", class_name])


def _print_config(command: str, layers: Layers, options: dict[str, Any], mode: Any) -> NoReturn:
    """The keys that ``auto`` will choose stay out, so that the config does what the command does."""
    if mode not in PRINT_MODES:
        raise InputError(f"--print_config is {mode}; give it alone, or with skip_null or skip_default.")
    parser = parser_for(layers, needs_trainer=True)
    stored: Layers = []
    if command == "fit":
        from magna_scale.training.fit import earlier_work  # it imports Lightning

        stored = earlier_work(layers, options["ckpt_path"]).settings
    elif options.get("ckpt_path") is not None:
        stored = [Checkpoint.read(Path(options["ckpt_path"]).expanduser()).layer(training=False)]
    settings = resolve(parser, layers, stored)
    if settings["auto"] and not stored and command in CHOOSING_COMMANDS:
        left_open = _left_to_auto(settings, layers)
        settings = {key: value for key, value in settings.items() if key not in left_open}
        print(f"# Left out, for auto to choose from the graph: {', '.join(left_open)}", file=sys.stderr)
    skipped = {True: {}, "skip_default": resolve(parser, [])}.get(mode, dict.fromkeys(settings))
    settings = {key: value for key, value in settings.items() if key not in skipped or value != skipped[key]}
    print(as_yaml(settings | {name: value for name, value in options.items() if value is not None}), end="")
    raise SystemExit(0)


def _left_to_auto(settings: Settings, layers: Layers) -> list[str]:
    given = keys_set_by(layers)
    candidates = {*AUTO_KEYS, *(AUTO_KEYS_OF_MAGNA if settings["model.network"] == MAGNA else ())}
    if any(is_within(key, "data.sampler") for key in given):
        candidates.remove("data.sampler")
    else:
        candidates.update(key for key in settings if is_within(key, "data.sampler"))
    return [key for key in settings if key in candidates - given]
