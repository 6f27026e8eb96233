"""When Lightning steps a scheduler, and with what."""

import sys
from collections.abc import Callable
from typing import Any

from pytorch_lightning import Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from magna_scale.errors import InputError
from magna_scale.tasks.scores import METRICS
from magna_scale.training.schedule import WarmupCosineLR, run_length, spans_the_run

NEVER = sys.maxsize  # as a frequency


def scheduler_config(make: Callable[..., Any], optimizer: Optimizer, trainer: Trainer, monitor: str) -> dict[str, Any]:
    length = {"total_steps": run_length(trainer.estimated_stepping_batches)} if spans_the_run(make) else {}
    scheduler = make(optimizer, **length)
    each_step = bool(length) or isinstance(scheduler, WarmupCosineLR | OneCycleLR | CyclicLR)
    config = {"scheduler": scheduler, "interval": "step" if each_step else "epoch"}
    if isinstance(scheduler, ReduceLROnPlateau):
        same_way = scheduler.mode == METRICS[monitor].mode
        config["monitor"] = watched = getattr(scheduler, "monitor", f"val_{monitor}" if same_way else "val_loss")
        config["frequency"] = trainer.check_val_every_n_epoch or 1
        if watched.startswith("val_") and not trainer.limit_val_batches:
            raise InputError(f"ReduceLROnPlateau watches {watched}, and trainer.limit_val_batches is 0; raise that.")
        # Lightning leaves val_check_interval unset where it is a time.
        by_epochs = trainer.check_val_every_n_epoch and hasattr(trainer, "val_check_interval")
        if watched.startswith("val_") and not by_epochs:  # an epoch may then end without a new score
            config["frequency"] = NEVER
    return config


def step_after_validation(trainer: Trainer) -> None:
    if trainer.state.fn == "fit" and not trainer.sanity_checking:
        for config in trainer.lr_scheduler_configs:
            if config.frequency == NEVER and isinstance(config.scheduler, ReduceLROnPlateau):
                config.scheduler.step(trainer.callback_metrics[str(config.monitor)])
