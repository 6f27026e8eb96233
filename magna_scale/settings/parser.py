"""The jsonargparse parser, which checks merged settings against the classes, and builds the objects that they name."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from functools import cache
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentParser, Namespace
from torch import nn

import magna_scale
from magna_scale.errors import InputError
from magna_scale.nn.networks import SIZES
from magna_scale.settings.data import DataSettings
from magna_scale.settings.key_errors import in_plain_words
from magna_scale.settings.keys import Settings, needs_lightning
from magna_scale.settings.layers import flattened, nested
from magna_scale.settings.sections import EarlyStoppingSettings, ModelSettings, RunSettings, SmoothingSettings

SECTION_CLASSES: dict[str, type] = {
    "": RunSettings,
    "data": DataSettings,
    "model": ModelSettings,
    "early_stopping": EarlyStoppingSettings,
    "correct_and_smooth": SmoothingSettings,
}
NOT_DUMPED = "Unable to serialize"  # what jsonargparse writes in the place of an object


class Parser(ArgumentParser):
    """Without Lightning, whose import takes longer than scoring a small graph, it passes over the keys of training."""

    knows_lightning = False

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(in_plain_words(message)) from ex

    def add_sections(self) -> None:
        for name, module in magna_scale._MODULES.items():  # only an imported class can be chosen by its short name
            if self.knows_lightning or module.startswith(("nn.", "sampling.")):
                getattr(magna_scale, name)
        for section, kind in SECTION_CLASSES.items():
            self.add_class_arguments(kind, section or None, instantiate=False)
        self.add_subclass_arguments(nn.Module, "model.network", skip=set(SIZES), instantiate=False, fail_untyped=False)

    def parse_settings(self, settings: Settings, defaults: bool = True) -> Namespace:
        """Without ``defaults``, which resolved settings do not need, it is quicker."""
        known = {key: value for key, value in settings.items() if self.knows_lightning or not needs_lightning(key)}
        return self.parse_object(nested(known), defaults=defaults)

    def complete(self, settings: Settings) -> Settings:
        """Every key, with a plain value of its own type."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=f"(?s).*{NOT_DUMPED}")
            text = self.dump(_with_words(self.parse_settings(settings)), skip_unset=False, skip_validation=True)
        return flattened(_without_objects(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))))

    def build(self, config: Namespace) -> Namespace:
        """The config with an object wherever an argument names one, such as a sampler or a callback."""
        with explaining_refusals():
            return self.instantiate(config)


@cache
def scoring_parser() -> Parser:
    parser = Parser()
    parser.add_sections()
    parser.add_argument("--trainer.accelerator", type=str, default="auto")
    parser.add_argument("--trainer.devices", type=Any, default="auto")
    parser.add_argument("--trainer.enable_progress_bar", type=bool | None)
    return parser


def arguments_of(key: str, settings: Settings, built: Namespace) -> dict[str, Any]:
    """The arguments of the class that ``key`` names."""
    return {**vars(built[key].get("init_args", Namespace())), **settings.get(f"{key}.dict_kwargs", {})}


@contextmanager
def explaining_refusals() -> Iterator[None]:
    """Around constructors that take a user's values. Our own message is preferred to what jsonargparse wraps it in."""
    try:
        yield
    except (ValueError, TypeError, ImportError) as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, InputError):
            cause = cause.__cause__ or cause.__context__
        raise InputError(str(cause or in_plain_words(str(error)))) from error


def _with_words(value: Any) -> Any:
    """A default such as Timer's ``Interval.step`` stands for a word, but YAML cannot write it."""
    if isinstance(value, Namespace):
        return Namespace(**{key: _with_words(item) for key, item in vars(value).items()})
    if isinstance(value, Enum) and isinstance(value, str) and value.name == value.value:
        return value.name
    return list(map(_with_words, value)) if isinstance(value, list) else value


def _without_objects(value: Any) -> Any:
    """No config can name such an object, so it is a class's default, and applies again once its key is gone."""
    if isinstance(value, dict):
        return {key: _without_objects(item) for key, item in value.items() if not str(item).startswith(NOT_DUMPED)}
    return list(map(_without_objects, value)) if isinstance(value, list) else value
