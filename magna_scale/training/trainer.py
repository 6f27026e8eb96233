"""Building Lightning's Trainer for a command, without the defaults that lose work on a cluster."""

from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.environments import ClusterEnvironment
from pytorch_lightning.plugins.io import CheckpointIO
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from magna_scale.cli.config import Config
from magna_scale.errors import InputError
from magna_scale.runs.checkpoint import AtomicCheckpointIO
from magna_scale.training.allocation import fit_to_allocation


def build_trainer(config: Config) -> Trainer:
    """The configured Trainer, with only the loggers and callbacks that the user added."""
    given = dict(vars(config.config_init["trainer"]))
    environment = fit_to_allocation(given, training=config.command == "fit")
    plugins = _as_list(given["plugins"])
    for kind, ours in [(ClusterEnvironment, environment), (CheckpointIO, AtomicCheckpointIO())]:
        if not any(isinstance(plugin, kind) for plugin in plugins):
            plugins.append(ours)
    callbacks = _as_list(given["callbacks"])
    given.update(
        plugins=plugins,
        callbacks=callbacks,
        logger=_as_list(given["logger"]) or False,
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
    )
    try:
        trainer = config.instantiate_trainer(**given)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise InputError(f"The trainer's settings are refused: {error}") from error
    if not isinstance(trainer.strategy, DDPStrategy | SingleDeviceStrategy) or (
        getattr(trainer.strategy, "_start_method", "popen") != "popen"
    ):
        raise InputError(f"trainer.strategy {given['strategy']} is not supported; set it to auto or ddp.")
    # Lightning's SIGTERM handler broadcasts from inside the handler, and then exits with status 0.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    # Its vote on that signal before every step makes the host wait for the GPU. Ours goes over gloo.
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
    # Under SLURM it would also load any hpc_ckpt_* in the run directory when given no checkpoint.
    connector: Any = trainer._checkpoint_connector
    connector._select_ckpt_path = lambda _, path, **__: path
    return trainer


def _as_list(value: object) -> list:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
