"""What sets our parsers apart from jsonargparse's: short errors, recipes, and what a change of class keeps."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentParser, Namespace

from magna_scale.cli.config_file import check_config_file
from magna_scale.cli.given_keys import compose
from magna_scale.cli.key_errors import in_plain_words
from magna_scale.errors import InputError
from magna_scale.settings.recipes import find_config

# Naming another class for one of these keeps the arguments that it shares with the one before.
CLASS_KEYS = "model.network", "optimizer", "lr_scheduler", "data.sampler"
OPTIONS: dict[str, Any] = {"allow_abbrev": False}


class _DropFanOuts(argparse.Action):
    """``num_neighbors`` is not kept for another sampler: a config that names ClusterSampler without it means none.

    A hidden flag calls this before each config or data argument, and at the end. Marks tell the numbers that were
    kept from ones given anew.
    """

    FLAG, KEY = "--between_arguments", "init_args.num_neighbors"
    class_path = None

    class Kept(int):
        pass

    def __call__(self, parser: Any, namespace: Any, last: Any, flag: Any = None) -> None:
        sampler = namespace.get("data.sampler") or Namespace()
        changed, self.class_path = sampler.get("class_path") != self.class_path, sampler.get("class_path")
        if not isinstance(numbers := sampler.get(self.KEY), list):
            return
        if changed and any(isinstance(each, self.Kept) for each in numbers):
            sampler.pop(self.KEY)
        else:
            sampler[self.KEY] = [(int if last else self.Kept)(x) if isinstance(x, int) else x for x in numbers]


class Parser(ArgumentParser):
    configs: tuple[str, ...] = ()  # the text of each that it has read
    between: argparse.Action | None = None

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(in_plain_words(message)) from ex

    def parse_naming_files(self, args: list[str]) -> Namespace:
        """jsonargparse does not say which file a bad key is in, so on an error each is tried with what precedes it."""
        try:
            return self._parse_in_steps(args)
        except InputError as error:
            for index, arg in enumerate(args):
                file = arg.removeprefix("--config=")
                if file == arg or file.startswith("{") or not Path(file).is_file():
                    continue
                if self._complaint(args[: index + 1]) == str(error) != self._complaint(args[:index]):
                    raise InputError(f"{file}: {error}") from error
            raise

    def _parse_in_steps(self, args: list[str]) -> Namespace:
        flag = _DropFanOuts.FLAG
        if self.between is None:
            self.between = self.add_argument(
                flag, action=_DropFanOuts, default=argparse.SUPPRESS, help=argparse.SUPPRESS
            )
        steps = [each for arg in args for each in [f"{flag}="] * arg.startswith(("--config", "--data")) + [arg]]
        return self.parse_args([*steps, f"{flag}=last"])

    def _complaint(self, args: list[str]) -> str | None:
        try:
            self.parse_args([arg for arg in args if not arg.startswith("--print_config")])
        except InputError as error:
            return str(error)
        return None

    def parse_string(self, content: str, *args: Any, **kwargs: Any) -> Any:
        """Every config comes through here."""
        self.configs += (content,)
        root = compose(content)
        if root is not None and _keep_arguments(root, ""):
            content = yaml.serialize(root, allow_unicode=True)
        return super().parse_string(content, *args, **kwargs)


def expand(args: list[str]) -> Iterator[str]:
    """Resolve recipe names, and say what each flag that names a class keeps."""
    remaining = iter(args)
    for arg in remaining:
        flag, equals, value = arg.partition("=")
        if flag in ("--config", "-c"):
            path = find_config(value if equals else next(remaining, ""))
            if path.is_file():  # a pipe can be read only once
                check_config_file(path)
            yield f"--config={path}"
        elif flag == "--data.sampler":  # batch_size would be carried over, from nodes to parts
            yield f"{flag}:discard{equals}{value}"
        elif flag.startswith("--") and (key := flag[2:].removesuffix(".class_path")) in CLASS_KEYS:
            yield f"--{key}:keep{equals}{value}"
        else:
            yield arg


def as_flag(config: dict[str, Any]) -> str:
    return f"--config={json.dumps(config, ensure_ascii=False)}"


def _keep_arguments(node: yaml.Node, section: str) -> bool:
    """Add ``prior_init_args: keep`` where a class is named. The nodes are edited so that no value is read twice."""
    changed = False
    for index, (name, value) in enumerate(node.value if isinstance(node, yaml.MappingNode) else ()):
        key = f"{section}{name.value}"
        if key not in CLASS_KEYS:
            changed |= key in ("model", "data") and _keep_arguments(value, f"{key}.")
            continue
        if value.tag.endswith(":str") and not value.value.endswith((".yaml", ".yml", ".json")):
            node.value[index] = (
                name,
                (value := yaml.MappingNode("tag:yaml.org,2002:map", [(_text("class_path"), value)])),
            )
        names = {each.value for each, _ in value.value} if isinstance(value, yaml.MappingNode) else set()
        if "class_path" in names and "prior_init_args" not in names:
            value.value.append((_text("prior_init_args"), _text("keep")))
            changed = True
    return changed


def _text(value: str) -> yaml.Node:
    return yaml.ScalarNode("tag:yaml.org,2002:str", value)
