"""The LightningCLI behind every command: its keys, where their values come from, and what is built of them."""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, get_type_hints

import torch
import yaml
from jsonargparse import Namespace
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI, LRSchedulerTypeTuple

import magna_scale
from magna_scale.cli.config_file import check_config_file
from magna_scale.cli.key_errors import HINT, in_plain_words
from magna_scale.cli.keys import (
    COMMAND_KEYS,
    DEFAULT_EPOCHS,
    DEFAULTS,
    FROM_DATA,
    MACHINE_DATA_KEYS,
    MODEL_KEYS,
    SMOOTHING_KEYS,
    TRAINING_KEYS,
)
from magna_scale.cli.recipes import find_config
from magna_scale.data.readers.tables.source import TableSource
from magna_scale.errors import InputError, check_count
from magna_scale.inference.propagation import CorrectAndSmooth
from magna_scale.runs.checkpoint import KEY, import_class, read_checkpoint
from magna_scale.runs.networks import accepted_sizes, checked_network, materialize
from magna_scale.training.classifier import NodeClassifier
from magna_scale.training.datamodule import GraphDataModule
from magna_scale.training.schedule import spans_the_run

# What `fit --ckpt_path` does not restore of the trainer: where it ran.
PLACEMENT = ("accelerator", "strategy", "devices", "num_nodes", "plugins", "default_root_dir")


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(in_plain_words(message)) from ex


class Config(LightningCLI):
    """Parses one command's arguments. The data is not touched until the command asks for it."""

    datamodule: GraphDataModule

    def __init__(self, command: str, args: list[str]) -> None:
        self.command = command
        self.ckpt_path: Path | None = None
        self.checkpoint: dict[str, Any] = {}
        for name in magna_scale.__all__:  # only an imported class can be chosen by its short name
            getattr(magna_scale, name)
        super().__init__(
            NodeClassifier,
            GraphDataModule,
            save_config_callback=None,
            parser_class=Parser,
            parser_kwargs={"prog": f"magna-scale {command}", "allow_abbrev": False},
            args=args,
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(GraphDataModule, "data")
        by_class = partial(parser.add_subclass_arguments, instantiate=False, fail_untyped=False)
        by_class(torch.nn.Module, "model.network", skip=set(FROM_DATA))
        by_class(torch.optim.Optimizer, "optimizer", skip={"params"})
        by_class(LRSchedulerTypeTuple, "lr_scheduler", skip={"optimizer"})
        for name, default in MODEL_KEYS.items():
            parser.add_argument(f"--model.{name}", type=get_type_hints(NodeClassifier.__init__)[name], default=default)
        for key in [*TRAINING_KEYS, *SMOOTHING_KEYS, *COMMAND_KEYS[self.command]]:
            switch: dict[str, Any] = {"nargs": "?", "const": True} if key.type is bool else {}
            parser.add_argument(f"--{key.name}", type=key.type, default=key.default, **switch)
        # Lightning's own annotation of these can put float first, which reads "1 batch" as "all batches".
        limits = [f"limit_{stage}_batches" for stage in ("train", "val", "test", "predict")]
        options: dict[str, Any] = {"instantiate": False, "fail_untyped": False, "sub_configs": True}
        parser.add_class_arguments(self.trainer_class, "trainer", skip={*limits}, **options)
        for name in limits:
            parser.add_argument(f"--trainer.{name}", type=int | float | None)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """Later sources win: the defaults, the checkpoint, then config files and flags in their order."""
        args = list(_expand(args))
        self._smoothing_flags = [arg.partition("=")[0] for arg in args if arg.startswith("--correct_and_smooth.")]

        def parse(ckpt_path: str | None) -> Namespace:
            layers = [DEFAULTS]
            if ckpt_path is not None:
                self.ckpt_path = Path(ckpt_path).expanduser()
                self.checkpoint = read_checkpoint(self.ckpt_path)
                layers.append(_restorable(self.checkpoint[KEY]["config"], self.command))
            return parser.parse_args([*(f"--config={json.dumps(layer)}" for layer in layers), *args])

        scout = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        scout.add_argument("--ckpt_path", nargs="?")
        flag = scout.parse_known_args(args)[0].ckpt_path
        self.config = parse(flag)
        if self.config.get("ckpt_path") != flag:  # a config file named it
            self.config = parse(self.config.get("ckpt_path"))
        if self.config.trainer.max_epochs is None and self.config.trainer.max_steps == -1:
            self.config.trainer.max_epochs = DEFAULT_EPOCHS

    def _parse_ckpt_path(self) -> None:
        """Lightning lets the checkpoint override the flags, so ``parse_arguments`` does this instead."""

    def _set_seed(self) -> None:
        seed = self.config["seed_everything"]
        if not 0 <= seed < 2**32:
            raise InputError(f"seed_everything is {seed}; set it to a number from 0 to {2**32 - 1}.")
        super()._set_seed()

    def instantiate_classes(self) -> None:
        """Build what is cheap, and try the rest on dummy sizes, so that a mistake shows before any download."""
        self._check_values()
        self.smoothing = self._smoothing()
        try:
            self.config_init = self.parser.instantiate(self.config)
            self.datamodule = self.config_init["data"]
            self.datamodule.adopt_schema(self.checkpoint.get("GraphDataModule", {}))
            with torch.random.fork_rng(devices=[]):
                model = self._model(self._accepted({"in_channels": 2, "out_channels": 2}))
            optimizer = model.make_optimizer(model.parameters())
            if model.make_scheduler is not None:
                length = {"total_steps": 100} if spans_the_run(model.make_scheduler) else {}
                model.make_scheduler(optimizer, **length)
        except (ValueError, TypeError) as error:
            raise _cause(error) from error

    @property
    def saves_checkpoints(self) -> bool:
        return self.config.trainer.enable_checkpointing is not False and not self.config.trainer.fast_dev_run

    def build_model(self) -> NodeClassifier:
        sizes, data = self._sizes(), self.datamodule
        try:
            model = self._model(sizes)
        except TypeError as error:  # all other arguments have been tried already
            keys = ["data.direction_as_relation to false"] if data.direction_as_relation else []
            if data.graph.store.num_edge_types and isinstance(data.source, TableSource):
                keys.append("data.tables.type_column to null")
            elif data.graph.store.num_edge_types:  # a finished store, which no key changes
                keys.append("data.dataset to a graph without edge types")
            name = self.config["model.network"].class_path
            raise InputError(f"{name} takes no relations; set {' and '.join(keys)}, or use MAGNA.") from error
        materialize(model.network, data.num_features, relations="num_relations" in sizes)
        return model

    def settings(self) -> dict[str, Any]:
        """What every command accepts, as plain values, with paths that hold in any working directory."""
        settings = yaml.safe_load(self.parser.dump(self.config, skip_unset=False))
        for key in COMMAND_KEYS[self.command]:
            del settings[key.name]
        resolved = self.datamodule.settings()
        settings["data"].update({key: resolved[key] for key in ("dataset", "root", "store_dir", "standardize")})
        return settings

    def checkpoint_settings(self) -> dict[str, Any]:
        """The settings, with what builds the network without the data, and less what holds for one machine."""
        settings = self.settings()
        init_args = settings["model"]["network"].setdefault("init_args", {})
        init_args.update(self._sizes())
        init_args.pop("backend", None)
        for name in MACHINE_DATA_KEYS:
            del settings["data"][name]
        return settings

    def smoothing_settings(self) -> dict[str, Any] | None:
        return None if self.smoothing is None else asdict(self.smoothing)

    def _sizes(self) -> dict[str, int]:
        sizes = {name: getattr(self.datamodule, attribute) for name, attribute in FROM_DATA.items()}
        return self._accepted({name: size for name, size in sizes.items() if size is not None})

    def _accepted(self, sizes: dict[str, int]) -> dict[str, int]:
        return accepted_sizes(self.config["model.network"].class_path, sizes)

    def _model(self, sizes: dict[str, int]) -> NodeClassifier:
        return NodeClassifier(
            checked_network(self.config["model.network"].class_path, self._arguments("model.network") | sizes),
            optimizer=self._factory("optimizer"),
            lr_scheduler=self._factory("lr_scheduler"),
            **{name: self.config.model[name] for name in MODEL_KEYS},
        )

    def _smoothing(self) -> CorrectAndSmooth | None:
        settings = self.config.correct_and_smooth.as_dict()
        enabled = settings.pop("enabled")
        method = CorrectAndSmooth(**settings)
        if self.config.get("collect") and self._smoothing_flags:
            raise InputError(
                f"--collect reports the scores that the runs recorded, so {self._smoothing_flags[0]} has no effect. "
                "To score them again, give their config in place of --collect."
            )
        if not enabled and self._smoothing_flags and "--correct_and_smooth.enabled" not in self._smoothing_flags:
            raise InputError(
                f"{self._smoothing_flags[0]} has no effect while Correct & Smooth is off; "
                "add --correct_and_smooth.enabled true."
            )
        if enabled and self.config.data.evaluation == "sampled" and self.command not in ("prepare", "fit"):
            raise InputError(
                "Correct & Smooth needs exact evaluation; set data.evaluation to exact, "
                "or correct_and_smooth.enabled to false."
            )
        return method if enabled else None

    def _factory(self, section: str) -> Callable[..., Any] | None:
        choice = self.config[section]
        return None if choice is None else partial(import_class(choice.class_path), **self._arguments(section))

    def _arguments(self, section: str) -> dict[str, Any]:
        return {
            **self.config_init[section].as_dict().get("init_args", {}),
            **self.config[section].get("dict_kwargs", {}),
        }

    def _check_values(self) -> None:
        config = self.config
        for section in ("model.network", "optimizer", "data.sampler", "early_stopping", "correct_and_smooth"):
            if config[section] is None:
                raise InputError(f"{section} is null; leave the key out for its default.")
        for key in ("early_stopping.patience", "trainer.accumulate_grad_batches", "trainer.check_val_every_n_epoch"):
            if config[key] is not None:
                check_count(key, config[key])
        stage = {"fit": "train", "validate": "val"}.get(self.command, self.command)
        for key in (f"trainer.limit_{stage}_batches", "trainer.max_epochs", "trainer.max_steps"):
            if config.get(key) == 0:
                raise InputError(f"{key} is 0, which leaves nothing to do; raise it, or leave it out.")
        if not config.checkpoint_minutes >= 0:
            raise InputError(f"checkpoint_minutes is {config.checkpoint_minutes}; set it to 0 or more.")


def _expand(args: list[str]) -> Iterator[str]:
    """Resolve recipe names, and let a sampler that a flag names start from its own defaults."""
    remaining = iter(args)
    for arg in remaining:
        flag, equals, value = arg.partition("=")
        if flag in ("--config", "-c"):
            path = find_config(value if equals else next(remaining, ""))
            if path.is_file():  # a pipe can be read only once
                check_config_file(path)
            yield f"--config={path}"
        elif flag == "--data.sampler":  # jsonargparse would carry batch_size over, from nodes to parts
            yield f"{flag}:discard{equals}{value}"
        else:
            yield arg


def _restorable(saved: dict[str, Any], command: str) -> dict[str, Any]:
    """The part of a checkpoint's config that applies to a new command, perhaps on another machine."""
    config = json.loads(json.dumps(saved))
    for name in FROM_DATA:
        config.get("model", {}).get("network", {}).get("init_args", {}).pop(name, None)
    for name in ("root", "store_dir"):
        if name in config.get("data", {}) and not Path(config["data"][name]).exists():
            del config["data"][name]
    if command != "fit":
        return {section: config[section] for section in ("model", "data", "correct_and_smooth") if section in config}
    config["trainer"] = {key: value for key, value in config.get("trainer", {}).items() if key not in PLACEMENT}
    return config


def _cause(error: BaseException) -> InputError:
    """jsonargparse wraps what a constructor raises. Our own message is the shorter and the clearer."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, InputError):
        cause = cause.__cause__ or cause.__context__
    return InputError(str(cause or f"{error}. {HINT}"))
