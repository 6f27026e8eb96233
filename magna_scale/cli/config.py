"""A command's keys, where their values come from, and what is built of them.

Importing Lightning takes twice as long as scoring a small graph. So this file has all that does without it, and
``TrainerConfig`` adds the keys of training for the commands that need a Trainer.
"""

import argparse
import copy
import logging
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import yaml
from jsonargparse import ArgumentParser, Namespace
from torch import nn

import magna_scale
from magna_scale.cli.given_keys import GivenKeys
from magna_scale.cli.key_errors import HINT, missing_package
from magna_scale.cli.keys import COMMAND_KEYS, DEFAULTS, SMOOTHING_KEYS, TRAINING_KEYS
from magna_scale.cli.parser import OPTIONS, Parser, as_flag, expand
from magna_scale.errors import InputError
from magna_scale.formats.checkpoint import KEY, dataset_doubt, read_checkpoint, read_encoding, recorded_run_dir
from magna_scale.formats.overwriting import check_spares_inputs
from magna_scale.formats.relocation import moved_paths
from magna_scale.formats.run_directory import RunDirectory
from magna_scale.inference.smoothing import CorrectAndSmooth
from magna_scale.job.cuda import only_cpu
from magna_scale.migrate import ADDED_KEYS
from magna_scale.nn.networks import FROM_DATA, accepted_sizes, checked_network, materialize, takes_edge_features
from magna_scale.readers.tables.layout import Layout
from magna_scale.readers.tables.options import Tables
from magna_scale.readers.tables.source import TableSource
from magna_scale.settings.data import DataSettings
from magna_scale.settings.roles import Settings, portable, restorable

log = logging.getLogger(__name__)

# The keys of a Trainer that can say that none is needed.
PLAIN_TRAINER_KEYS = {
    "accelerator": (str, "auto"),
    "devices": (Any, "auto"),
    "enable_progress_bar": (bool | None, None),
}
NOT_DUMPED = "Unable to serialize"  # what jsonargparse writes in the place of an object
# Each with the file beside it that tells it from a user's config of that name.
WRITTEN_CONFIGS = {"config.yaml": "run.json", "best.yaml": "study.journal", "report.yaml": "report.json"}
LIGHTNING_WORDS = "last", "best", "hpc"


class Config:
    """Parses one command's arguments. The data is not touched until the command asks for it."""

    sections: tuple[str, ...] = "data", "model"  # those of the defaults that it takes
    base: Settings | None = None  # it wins over the defaults, and all else over it

    def __init__(self, command: str, args: list[str]) -> None:
        self.command = command
        for name, module in magna_scale._MODULES.items():  # only an imported class can be chosen by its short name
            if module.startswith(("nn.", "sampling.")):
                getattr(magna_scale, name)
        self.parser: Any = Parser(prog=f"magna-scale {command}", **OPTIONS)
        self.parser.add_argument("--config", action="config")
        self.parser.add_class_arguments(DataSettings, "data", fail_untyped=False, sub_configs=True)
        self.add_common_arguments(self.parser)
        for name, value in ADDED_KEYS["model"].items():  # no flag changes these, so they come from the checkpoint alone
            self.parser.add_argument(f"--model.{name}", type=Any, default=value)
        for name, (kind, default) in PLAIN_TRAINER_KEYS.items():
            self.parser.add_argument(f"--trainer.{name}", type=kind, default=default)
        self.parse_arguments(self.parser, args)
        torch.manual_seed(DEFAULTS["seed_everything"])
        self.instantiate_classes()

    def add_common_arguments(self, parser: ArgumentParser) -> None:
        parser.add_subclass_arguments(
            nn.Module, "model.network", skip=set(FROM_DATA), instantiate=False, fail_untyped=False
        )
        for key in [*TRAINING_KEYS, *SMOOTHING_KEYS, *COMMAND_KEYS[self.command]]:
            switch: dict[str, Any] = {"nargs": "?", "const": True} if key.type is bool else {}
            parser.add_argument(f"--{key.name}", type=key.type, default=key.default, **switch)

    def parse_arguments(self, parser: Any, args: Any) -> None:
        """Later sources win: the defaults, the base, the checkpoint, then config files and flags in their order."""
        args = list(_with_moved_paths(expand(args)))
        self._smoothing_flags = [arg.partition("=")[0] for arg in args if arg.startswith("--correct_and_smooth.")]
        self.ckpt_path: Path | None = None
        self.checkpoint: dict[str, Any] = {}

        def parse_with(ckpt_path: str | None) -> Namespace:
            layers = [{section: DEFAULTS[section] for section in self.sections}, *([self.base] if self.base else [])]
            if ckpt_path is not None:
                self.ckpt_path = Path(ckpt_path).expanduser()
                if self.command == "fit" and ckpt_path in LIGHTNING_WORDS and not self.ckpt_path.exists():
                    raise InputError(
                        f"--ckpt_path takes a file, and not Lightning's word {ckpt_path!r}. Leave it out: the same "
                        "command, with the same trainer.default_root_dir, starts a run and resumes it by itself."
                    )
                self.checkpoint = read_checkpoint(self.ckpt_path)
                layers.append(self._restored())
            self._arguments, self._layers = args, list(map(as_flag, layers))
            return parser.parse_naming_files([*self._layers, *args])

        scout = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        scout.add_argument("--ckpt_path", nargs="?")
        flag = scout.parse_known_args(args)[0].ckpt_path
        self.config = parse_with(flag)
        if self.config.get("ckpt_path") != flag:  # a config file named it
            self.config = parse_with(self.config.get("ckpt_path"))
        doubt = self.ckpt_path and dataset_doubt(self.checkpoint, self.ckpt_path)
        if doubt and "data.dataset" not in self.given:
            raise InputError(f"{doubt}. Name one of them in --data.dataset.")

    def instantiate_classes(self) -> None:
        """Build what is cheap, and try the rest on dummy sizes, so that a mistake shows before any download."""
        self.check_values()
        self.smoothing = self._smoothing()
        try:
            self.config_init = self.parser.instantiate(self.config)
            self.data: DataSettings = self.config_init["data"]
            with torch.random.fork_rng(devices=[]):
                self.try_out(self._network(self.dummy_sizes()))
        except (ValueError, TypeError, ImportError) as error:
            raise _cause(error) from error
        if self.checkpoint:  # the config has the checkpoint's choices, as the flags have changed them
            choices = self.data.choices() if "data" in self.checkpoint[KEY]["config"] else {}
            choices.pop("standardize", None)
            self.data.trained_encoding = replace(read_encoding(self.checkpoint), **choices)
            self.data.check_table_keys(Tables(**self.checkpoint[KEY]["config"].get("data", {}).get("tables", {})))

    def check_values(self) -> None:
        for section in ("model.network", "optimizer", "data.sampler", "early_stopping", "correct_and_smooth"):
            if section in self.config and self.config[section] is None:
                raise InputError(f"{section} is null; leave the key out for its default.")

    def dummy_sizes(self) -> dict[str, int]:
        """For the network's arguments that only the graph can give."""
        return self._accepted({"in_channels": 2, "out_channels": 2})

    def try_out(self, network: nn.Module) -> None:
        """Build whatever else the command builds around a network."""

    def scores_in_one_cpu_process(self) -> bool:
        trainer, tasks = self.config.trainer, int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
        alone = tasks == 1 and "TORCHELASTIC_RUN_ID" not in os.environ and str(trainer.devices) in ("auto", "1")
        on_cpu = trainer.accelerator == "cpu" or (trainer.accelerator == "auto" and only_cpu())
        return alone and on_cpu and self.data.evaluation == "exact"

    def build_trainer(self) -> Any:
        """None, unless this config has the keys of one."""

    def model_arguments(self) -> dict[str, Any]:
        """Those of NodeModel, after its network."""
        return {}

    def build_network(self) -> nn.Module:
        sizes, data = self._sizes(), self.data
        try:
            network = self._network(sizes)
        except TypeError as error:  # all other arguments have been tried already
            keys = ["data.direction_as_relation to false"] if data.direction_as_relation else []
            if data.graph.store.num_edge_types and isinstance(data.source, TableSource) and not data.tables.node_types:
                keys.append("data.tables.type_column to null")
            elif data.graph.store.num_edge_types:  # no key changes a finished store, or what node types bring
                keys.append("data.dataset to a graph without edge types")
            name = self.config["model.network"].class_path
            raise InputError(f"{name} takes no relations; set {' and '.join(keys)}, or use MAGNA.") from error
        if data.edge_dim and not takes_edge_features(network):
            log.warning("Warning: %s takes no edge features, so they are not used.", type(network).__name__)
        materialize(network, data.num_features, relations="num_relations" in sizes)
        return network

    def settings(self) -> Settings:
        """What every command accepts, as plain values, with paths that hold in any working directory."""
        settings = copy.deepcopy(self._dumped)
        for key in COMMAND_KEYS[self.command]:
            del settings[key.name]
        resolved = self.data.settings()
        kept = "dataset", "root", "store_dir", "standardize", "inductive"
        settings["data"].update({key: resolved[key] for key in kept})
        return settings

    def checkpoint_settings(self) -> Settings:
        """The settings, with what builds the network without the data, and less what holds for one machine."""
        settings = portable(self.settings())
        settings["model"]["network"].setdefault("init_args", {}).update(self._sizes())
        return settings

    def check_spares_inputs(self, output: Path, remedy: str) -> None:
        """Refuse an output that would replace what this command reads, or the tables of its checkpoint."""
        graphs = [(self.data.dataset, self.data.tables)]
        files: list[Any] = [_config_file(arg) for arg in self._arguments]
        files += [self.ckpt_path, self.data.feature_file, self.config.get("space")]
        if self.checkpoint:
            trained = self.checkpoint[KEY]["config"].get("data", {})
            graphs.append((trained.get("dataset", ""), Tables(**trained.get("tables", {}))))
        tables = [Layout(Path(dataset), keys) for dataset, keys in graphs if Path(dataset).is_absolute()]
        beside = Layout(output.absolute().parent, self.data.tables)  # the folder may hold another graph
        with suppress(InputError, OSError):
            if beside.files():
                tables.append(beside)
        check_spares_inputs(output, tables, [Path(file).expanduser() for file in files if file], remedy)

    def smoothing_settings(self) -> dict[str, Any] | None:
        return None if self.smoothing is None else asdict(self.smoothing)

    def class_arguments(self, section: str) -> dict[str, Any]:
        given = self.config_init[section].as_dict().get("init_args", {})
        return {**given, **self.config[section].get("dict_kwargs", {})}

    @cached_property
    def given(self) -> GivenKeys:
        files = [text for text in self.parser.configs if f"--config={text}" not in self._layers]
        return GivenKeys(self._arguments, files)

    @cached_property
    def _dumped(self) -> Settings:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=f"(?s).*{NOT_DUMPED}")
            text = self.parser.dump(_with_words(self.config), skip_unset=False, skip_validation=True)  # parsing did it
        return _without_objects(yaml.safe_load(text))

    def _restored(self) -> Settings:
        config = restorable(self.checkpoint[KEY]["config"])
        for name in FROM_DATA:
            config.get("model", {}).get("network", {}).get("init_args", {}).pop(name, None)
        kept = config if self.command == "fit" else ("model", "data", "correct_and_smooth")
        return {section: config[section] for section in kept if section in config}

    def _sizes(self) -> dict[str, int]:
        sizes = {
            name: getattr(self.data, attribute) for name, attribute in (FROM_DATA | {"edge_dim": "edge_dim"}).items()
        }
        return self._accepted({name: size for name, size in sizes.items() if size is not None})

    def _accepted(self, sizes: dict[str, int]) -> dict[str, int]:
        return accepted_sizes(self.config["model.network"].class_path, sizes)

    def _network(self, sizes: dict[str, int]) -> nn.Module:
        return checked_network(self.config["model.network"].class_path, self.class_arguments("model.network") | sizes)

    def _unused_smoothing_key(self) -> str | None:
        """One that a config file has changed, without saying whether the method is on."""
        restored = self._restored().get("correct_and_smooth", {}) if self.checkpoint else {}
        decided = self.base is not None or "correct_and_smooth.enabled" in self.given
        for key in [] if decided else SMOOTHING_KEYS:
            if self.config[key.name] not in (key.default, restored.get(key.name.partition(".")[2], key.default)):
                return key.name
        return None

    def _smoothing(self) -> CorrectAndSmooth | None:
        method = CorrectAndSmooth.from_settings(self.config.correct_and_smooth.as_dict())
        for flag in ("collect", "rank"):
            if self.config.get(flag) and self._smoothing_flags:
                raise InputError(
                    f"--{flag} reports the scores that the runs recorded, so {self._smoothing_flags[0]} has no effect. "
                    f"To score them again, give their config in place of --{flag}."
                )
        if not method and self._smoothing_flags and "--correct_and_smooth.enabled" not in self._smoothing_flags:
            raise InputError(
                f"{self._smoothing_flags[0]} has no effect while Correct & Smooth is off; "
                "add --correct_and_smooth.enabled true."
            )
        if not method and (key := self._unused_smoothing_key()):
            raise InputError(f"{key} has no effect while Correct & Smooth is off; set correct_and_smooth.enabled.")
        if method and self.config.data.evaluation == "sampled" and self.command not in ("prepare", "fit", "tune"):
            raise InputError(
                "Correct & Smooth needs exact evaluation; set data.evaluation to exact, "
                "or correct_and_smooth.enabled to false."
            )
        return method


def _config_file(arg: str) -> Path | None:
    """The file that an argument names as a config."""
    flag, _, value = arg.partition("=")
    return Path(value) if flag == "--config" and not value.startswith("{") else None


def _with_moved_paths(args: Iterable[str]) -> Iterator[str]:
    """After a config that a command wrote, flags for the data that has been copied or moved along with it."""
    for arg in args:
        yield arg
        file = _config_file(arg)
        if file is None or file.name not in WRITTEN_CONFIGS:
            continue
        run = RunDirectory(file.parent)
        if not (run.path / WRITTEN_CONFIGS[file.name]).exists():
            continue
        with suppress(InputError, KeyError, TypeError):  # the parser, or fit, will say what is wrong
            data = yaml.safe_load(file.read_text(encoding="utf-8"))["data"]
            recorded = recorded_run_dir(run.last) if run.last.exists() else None
            for key, path in moved_paths(data, recorded, file).items():
                yield f"--data.{key}={path}"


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
        kept = {key: item for key, item in value.items() if not (isinstance(item, str) and item.startswith(NOT_DUMPED))}
        return {key: _without_objects(item) for key, item in kept.items()}
    return list(map(_without_objects, value)) if isinstance(value, list) else value


def _cause(error: BaseException) -> InputError:
    """jsonargparse wraps what a constructor raises. Our own message is the shorter and the clearer."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, InputError):
        cause = cause.__cause__ or cause.__context__
    return InputError(str(cause or missing_package(str(error)) or f"{error}. {HINT}"))
