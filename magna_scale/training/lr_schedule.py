"""Learning-rate schedules that span a whole run."""

import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from magna_scale.errors import InputError, check_count, check_fraction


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
        self.warmup, self.total_steps = warmup, total_steps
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
