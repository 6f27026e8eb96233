"""Learning-rate schedules that span a whole run, and when Lightning steps a scheduler."""

import inspect
import math
import sys
import warnings
from collections.abc import Callable
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import GradientAccumulationScheduler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from magna_scale.errors import InputError, check_count, check_fraction
from magna_scale.tasks.scores import METRICS

NEVER = sys.maxsize  # as a frequency


class WarmupCosineLR(LRScheduler):
    """Raises the learning rate linearly to the optimiser's, then lowers it along a cosine towards 0.

    Args:
        optimizer: The optimiser, whose learning rate is the peak.
        warmup: The share of all steps that the rise takes.
        total_steps: The length of the schedule. NodeModel sets it to the length of the run.
    """

    def __init__(self, optimizer: Optimizer, *, warmup: float = 0.1, total_steps: int | None = None) -> None:
        check_fraction("warmup", warmup)
        check_count("total_steps", total_steps)
        assert total_steps is not None
        self.warmup = warmup
        self.total_steps = total_steps
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        done = min((self.last_epoch + 0.5) / self.total_steps, 1)  # mid-step, so that no step has rate 0
        if done <= self.warmup:
            factor = done / self.warmup
        else:
            factor = (1 + math.cos(math.pi * (done - self.warmup) / (1 - self.warmup))) / 2
        return [factor * peak for peak in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        """Without the length, which a resumed run may change."""
        return {key: value for key, value in super().state_dict().items() if key != "total_steps"}


def spans_the_run(make_scheduler: Callable[..., Any] | None) -> bool:
    """Whether the scheduler takes ``total_steps``, as OneCycleLR does, and has been given no length."""
    if make_scheduler is None:
        return False
    parameters = inspect.signature(make_scheduler).parameters
    lengths = [parameters[name].default for name in ("total_steps", "epochs") if name in parameters]
    return "total_steps" in parameters and all(length in (None, inspect.Parameter.empty) for length in lengths)


def run_length(estimated_steps: float) -> int:
    if not 0 <= estimated_steps < math.inf:
        raise InputError(
            "The learning-rate schedule needs the run's length; set trainer.max_epochs or "
            "trainer.max_steps, or set lr_scheduler to null."
        )
    return max(int(estimated_steps), 1)


def skip_to(scheduler: LRScheduler, step: int) -> None:
    """Put a schedule that is a function of the step count at ``step``."""
    scheduler.last_epoch = step - 1
    with warnings.catch_warnings(action="ignore"):  # torch expects an optimiser step first
        scheduler.step()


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
    batches = trainer.num_training_batches
    if not math.isfinite(batches):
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
