"""The LightningCLI: a config with every key, and the Trainer, optimiser and LightningModule that it builds."""

import logging
import sys
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any

from pytorch_lightning.cli import LightningArgumentParser, LightningCLI, LRSchedulerTypeTuple
from torch import nn
from torch.optim import Optimizer

import magna_scale
from magna_scale.cli.config import Config
from magna_scale.cli.keys import DEFAULT_EPOCHS, DEFAULTS, TRAINING_COMMANDS
from magna_scale.cli.parser import OPTIONS, Parser, expand
from magna_scale.errors import InputError, check_count
from magna_scale.settings.auto import HEADS
from magna_scale.settings.roles import Settings
from magna_scale.training.datamodule import GraphDataModule
from magna_scale.training.lr_schedule import spans_the_run
from magna_scale.training.node_model import NodeModel, model_options
from magna_scale.training.trainer import RunTrainer, build_trainer

BEFORE_THE_GRAPH = (
    "# These are the settings before any is chosen from the graph, and as a --config they would stay so. "
    "A run's config.yaml has the chosen ones."
)


class LightningParser(Parser, LightningArgumentParser):
    pass


class TrainerConfig(Config, LightningCLI):
    sections = tuple(DEFAULTS)
    data: GraphDataModule

    def __init__(self, command: str, args: list[str], base: Settings | None = None) -> None:
        self.command, self.base = command, base
        for name in ("pytorch_lightning", "lightning_fabric"):  # their banners and tips
            logging.getLogger(name).setLevel(logging.WARNING)
        logging.getLogger("pytorch_lightning.profilers").setLevel(logging.INFO)  # a report that was asked for
        for name in magna_scale.__all__:  # only an imported class can be chosen by its short name
            getattr(magna_scale, name)
        LightningCLI.__init__(
            self,
            NodeModel,
            GraphDataModule,
            save_config_callback=None,
            parser_class=LightningParser,
            parser_kwargs={"prog": f"magna-scale {command}", **OPTIONS},
            args=args,
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(GraphDataModule, "data")
        self.add_common_arguments(parser)
        for name, parameter in model_options().items():
            parser.add_argument(f"--model.{name}", type=parameter.annotation, default=parameter.default)
        options: dict[str, Any] = {"instantiate": False, "fail_untyped": False}
        parser.add_subclass_arguments(Optimizer, "optimizer", skip={"params"}, **options)
        parser.add_subclass_arguments(LRSchedulerTypeTuple, "lr_scheduler", skip={"optimizer"}, **options)
        # Lightning's own annotation of these can put float first, which reads "1 batch" as "all batches".
        limits = [f"limit_{stage}_batches" for stage in ("train", "val", "test", "predict")]
        parser.add_class_arguments(self.trainer_class, "trainer", skip={*limits}, sub_configs=True, **options)
        for name in limits:
            parser.add_argument(f"--trainer.{name}", type=int | float | None)

    def parse_arguments(self, parser: Any, args: Any) -> None:
        try:
            super().parse_arguments(parser, args)
        except SystemExit:
            if "print_config" in self.given and self.follows_the_graph:
                print(BEFORE_THE_GRAPH, file=sys.stderr)
            raise
        if self.config.trainer.max_epochs is None and self.config.trainer.max_steps == -1:
            self.config.trainer.max_epochs = DEFAULT_EPOCHS
        if not 0 <= (seed := self.config.seed_everything) < 2**32:
            raise InputError(f"seed_everything is {seed}; set it to a number from 0 to {2**32 - 1}.")

    @property
    def follows_the_graph(self) -> bool:
        return self.command in TRAINING_COMMANDS and not (self.checkpoint or self.base or self.given.make_a_recipe)

    def adopt(self, keys: dict[str, Any]) -> None:
        """Set further keys, as flags at the end would."""
        source = self.data.source  # a run may have put its own store there
        flags = expand([f"--{key.removesuffix('.class_path')}={value}" for key, value in keys.items()])
        self.config = self.parser.parse_args(list(flags), namespace=self.config)
        vars(self).pop("_dumped", None)
        self.instantiate_classes()
        self.data.source = source

    def check_values(self) -> None:
        super().check_values()
        config = self.config
        for key in ("early_stopping.patience", "trainer.accumulate_grad_batches", "trainer.check_val_every_n_epoch"):
            if config[key] is not None:
                check_count(key, config[key])
        stage = {"fit": "train", "tune": "train", "validate": "val"}.get(self.command, self.command)
        for key in (f"trainer.limit_{stage}_batches", "trainer.max_epochs", "trainer.max_steps"):
            if config.get(key) == 0:
                raise InputError(f"{key} is 0, which leaves nothing to do; raise it, or leave it out.")
        if not config.checkpoint_minutes >= 0:
            raise InputError(f"checkpoint_minutes is {config.checkpoint_minutes}; set it to 0 or more.")

    def dummy_sizes(self) -> dict[str, int]:
        chosen = self.follows_the_graph and "model.network.heads" not in self.given
        return super().dummy_sizes() | ({"heads": HEADS} if chosen else {})

    def try_out(self, network: nn.Module) -> None:
        model = NodeModel(network, **self.model_arguments())
        optimizer = model.make_optimizer(model.parameters())
        if model.make_scheduler is not None:
            model.make_scheduler(optimizer, **({"total_steps": 100} if spans_the_run(model.make_scheduler) else {}))

    @property
    def saves_checkpoints(self) -> bool:
        return self.config.trainer.enable_checkpointing is not False and not self.config.trainer.fast_dev_run

    def build_trainer(self) -> RunTrainer:
        return build_trainer(vars(self.config_init["trainer"]), training=self.command == "fit")

    def model_arguments(self) -> dict[str, Any]:
        factories = {section: self._factory(section) for section in ("optimizer", "lr_scheduler")}
        return factories | {name: self.config.model[name] for name in model_options()}

    def _factory(self, section: str) -> Callable[..., Any] | None:
        choice = self.config[section]
        return None if choice is None else partial(resolve_name(choice.class_path), **self.class_arguments(section))
