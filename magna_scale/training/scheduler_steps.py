"""When Lightning steps a scheduler, and with what."""

import math
import sys
from collections.abc import Callable
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import GradientAccumulationScheduler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from magna_scale.errors import InputError
from magna_scale.tasks.scores import METRICS
from magna_scale.training.lr_schedule import WarmupCosineLR, run_length, spans_the_run

NEVER = sys.maxsize  # as a frequency


def scheduler_config(make: Callable[..., Any], optimizer: Optimizer, trainer: Trainer, monitor: str) -> dict[str, Any]:
    length = {"total_steps": run_length(steps_left(trainer))} if spans_the_run(make) else {}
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


def steps_left(trainer: Trainer, epoch: int = 0, batches_done: int = 0, step: int = 0) -> float:
    """The optimiser's steps from there to the run's end. Lightning's estimate takes the accumulation to be fixed."""
    left = math.inf if trainer.max_steps == -1 else trainer.max_steps - step
    if trainer.max_epochs is None or trainer.max_epochs == -1:
        return left
    estimate = trainer.estimated_stepping_batches  # it also loads the data, which counts the batches
    if not math.isfinite(batches := trainer.num_training_batches):
        return estimate
    sizes = {0: trainer.accumulate_grad_batches}  # by the epoch from which each holds
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, GradientAccumulationScheduler):
            sizes = callback.scheduling
    starts = sorted(sizes)
    total = -math.ceil(batches_done / sizes[max(start for start in starts if start <= epoch)])
    for start, stop in zip(starts, [*starts[1:], trainer.max_epochs], strict=True):
        total += len(range(max(start, epoch), min(stop, trainer.max_epochs))) * math.ceil(batches / sizes[start])
    return min(left, total)


def step_after_validation(trainer: Trainer) -> None:
    if trainer.state.fn == "fit" and not trainer.sanity_checking:
        for config in trainer.lr_scheduler_configs:
            if config.frequency == NEVER and isinstance(config.scheduler, ReduceLROnPlateau):
                config.scheduler.step(trainer.callback_metrics[str(config.monitor)])
