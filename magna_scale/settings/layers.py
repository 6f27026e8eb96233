"""Layers of settings as plain dictionaries: reading one, merging several, and writing the outcome as a config."""

import copy
import inspect
import json
import pkgutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser, get_loader

from magna_scale.errors import InputError
from magna_scale.settings.keys import CLASS_KEYS, SECTIONS, Settings, is_within
from magna_scale.settings.plain import plain

HOMES = ("magna_scale", "magna_scale.baselines", "torch.optim", "torch.optim.lr_scheduler")  # of short class names
CONFIG_SUFFIXES = (".yaml", ".yml", ".json")


class ConfigFile(Settings):
    """The layer that a file holds."""

    def __init__(self, path: Path) -> None:
        super().__init__(flattened(_read_mapping(path), folder=path.parent))
        self.path = path


def flattened(config: Mapping[str, Any], section: str = "", folder: Path = Path()) -> Settings:
    """A layer from keys that are nested, dotted or both. A section may also be YAML text, or a file in ``folder``."""
    layer: Settings = {}
    for name, value in config.items():
        key = _flag_name(f"{section}.{name}".lstrip("."))
        if key in (*SECTIONS, *CLASS_KEYS):
            names_a_file = isinstance(value, str) and value.endswith(CONFIG_SUFFIXES)
            value = _read_mapping(folder / Path(value).expanduser()) if names_a_file else _loaded(value)
            if isinstance(value, Mapping) or name == "init_args":
                layer |= flattened(value or {}, key, folder)
                continue
        if key in SECTIONS:
            raise InputError(f"{key} is {'empty' if value is None else value}; give it keys, or leave it out.")
        layer[key] = value
    return layer


def overrides_layer(overrides: Mapping[str, Any] | None) -> Settings:
    """The layer of a Python caller's keys, which are named as in flags."""
    layer = flattened(plain(dict(overrides or {})))
    for key, value in layer.items():
        try:
            json.dumps(value)
        except TypeError as error:
            kind = "list of objects" if isinstance(value, list) else type(value).__name__
            raise InputError(f"{key} holds a {kind}; give what a YAML file could, and a class by its name.") from error
    return layer


def nested(settings: Settings) -> dict[str, Any]:
    """The settings in the layout of a config file."""
    config: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        if key in CLASS_KEYS and value is not None:
            sections.append(name)
            name = "class_path"
        elif ".".join(sections) in CLASS_KEYS and name != "dict_kwargs":
            sections.append("init_args")
        mapping = config
        for section in sections:
            mapping = mapping.setdefault(section, {})
            if mapping is None:
                raise InputError(f"{key} is set, but {section} is null; leave one of them out.")
        mapping[name] = copy.deepcopy(value)  # the parser changes lists in place
    return config


def merged(layers: Iterable[Settings]) -> Settings:
    """Each key has the value of the last layer that sets it."""
    settings: Settings = {}
    for layer in layers:
        for key in CLASS_KEYS:
            if key in layer:
                _change_class(settings, key, layer[key])
        for key, value in layer.items():
            if key not in CLASS_KEYS:
                _set(settings, key, value)
    return settings


def whole_key(key: str) -> str:
    """The key whose value ``key`` changes, as trainer.logger for trainer.logger.save_dir or trainer.logger+."""
    sections = [section for section in (*SECTIONS, *CLASS_KEYS) if key.startswith(f"{section}.")]
    depth = max((section.count(".") + 2 for section in sections), default=None)
    return ".".join(key.split(".")[:depth]).removesuffix("+")


def keys_set_by(layers: Iterable[Settings]) -> set[str]:
    return {whole_key(key) for layer in layers for key in layer}


def take_keys(layers: Iterable[Settings], keys: Collection[str]) -> Settings:
    """Remove ``keys`` from the layers, and return the last value of each that was there."""
    return {key: layer.pop(key) for layer in layers for key in keys if key in layer}


def _set(settings: Settings, key: str, value: Any) -> None:
    whole = whole_key(key)
    if key == whole:
        settings[key] = value
    elif key == f"{whole}+":
        settings[whole] = _as_list(_value_or_default(settings, whole)) + _as_list(value)
    else:
        settings[whole] = _with_item(settings.get(whole), key.removeprefix(f"{whole}."), value)


def _value_or_default(settings: Settings, key: str) -> Any:
    owner, _, name = key.rpartition(".")
    kind = _find_class(settings.get(owner))
    parameter = None if kind is None else inspect.signature(kind).parameters.get(name)
    return settings.get(key, None if parameter is None or parameter.default is parameter.empty else parameter.default)


def _with_item(container: Any, name: str, value: Any) -> Any:
    """A copy of a class with one more argument, or of a dictionary with one more item. In a list, the last gets it."""
    container = _loaded(container) or {}
    if isinstance(container, list):
        return [*container[:-1], _with_item(container[-1], name, value)]
    if not isinstance(container, Mapping):
        container = {"class_path": container}
    first, _, rest = name.partition(".")
    if "class_path" in container and first not in ("class_path", "init_args", "dict_kwargs"):
        return _with_item(container, f"init_args.{name}", value)
    if first == "init_args":  # the parser gives these their types
        return {**container, first: {**container.get(first, {}), rest: value}}
    return {**container, first: _with_item(container.get(first), rest, value) if rest else _loaded(value)}


def _change_class(settings: Settings, key: str, name: Any) -> None:
    """Another class keeps the arguments that it shares. A sampler keeps none, as each means something else by them."""
    before = settings.get(key)
    if key in settings and _is_same_class(name, before):
        return
    settings[key] = name
    earlier = [argument for argument in settings if argument.startswith(f"{key}.")]
    shared: list[str] = []
    if earlier and name is not None and key != "data.sampler":
        kind = _find_class(name)
        # The parser will find a class that is not found here, or say that it cannot.
        shared = earlier if kind is None else ArgumentParser().add_class_arguments(kind, key, fail_untyped=False)
    for argument in set(earlier) - set(shared):
        del settings[argument]


def _is_same_class(name: Any, other: Any) -> bool:
    return name == other or (_find_class(name) is not None and _find_class(name) is _find_class(other))


def _find_class(name: Any) -> type | None:
    paths = [name] if "." in str(name) else [f"{home}.{name}" for home in HOMES]
    for path in paths:
        with suppress(ImportError, AttributeError, ValueError, TypeError):
            found = pkgutil.resolve_name(path)
            return found if isinstance(found, type) else None
    return None


def _flag_name(key: str) -> str:
    for owner in CLASS_KEYS:
        if is_within(key, f"{owner}.class_path", f"{owner}.init_args"):
            return key.replace(".class_path", "", 1).replace(".init_args", "", 1)
    return key


def _as_list(value: Any) -> list[Any]:
    value = _loaded(value)
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def _loaded(value: Any) -> Any:
    """What a flag's text stands for in YAML."""
    with suppress(yaml.YAMLError):
        return get_loader("yaml")(value) if isinstance(value, str) else value
    return value


def _read_mapping(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        _check_no_key_repeats(yaml.compose(text, yaml.SafeLoader), path)
        config = get_loader("yaml")(text)
    except (yaml.YAMLError, UnicodeError, OSError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as UTF-8 YAML: {' '.join(str(error).split())}. Correct it.") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} holds no keys; `magna-scale fit --print_config` prints a config to start from.")
    return config


def _check_no_key_repeats(node: yaml.Node | None, path: Path) -> None:
    """YAML would keep the last of the two without a word."""
    names = set()
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        place = f"{path}, line {key.start_mark.line + 1}: {key.value}"
        if str(key.value) in names:
            raise InputError(f"{place} appears twice; merge the two.")
        if key.value in SECTIONS and value.tag.endswith(":null"):
            raise InputError(f"{place} is empty; fill it or remove it.")
        names.add(str(key.value))
        _check_no_key_repeats(value, path)
