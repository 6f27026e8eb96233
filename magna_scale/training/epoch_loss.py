"""The training loss of an epoch over all ranks, without making any step wait for it."""

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer
from torch import Tensor


def all_reduce_sum(value: Tensor, trainer: Trainer) -> Tensor:
    """Lightning's own ``reduce`` starts with a barrier, at which the host waits for its GPU."""
    if trainer.world_size > 1 and dist.is_initialized():
        dist.all_reduce(value)
        return value
    return trainer.strategy.reduce(value, reduce_op="sum")


class EpochLoss:
    """Steps stay on their device until ``totals`` is called, which all ranks must do together."""

    def __init__(self, epoch: int = 0, total: float = 0.0, count: float = 0.0) -> None:
        self.epoch = epoch
        self._totals = torch.tensor([total, count])
        self._steps: list[Tensor] = []

    def add(self, loss: Tensor, count: Tensor) -> None:
        """This rank's summed loss of a step, and its number of labels."""
        self._steps.append(torch.stack([loss, count]))

    def totals(self, trainer: Trainer) -> list[float]:
        """The sum and the count. Steps are added one by one, so the sum does not depend on when it was asked for."""
        if self._steps:
            steps = torch.stack(self._steps)
            self._steps = []
            for step in all_reduce_sum(steps, trainer).cpu():
                self._totals = self._totals + step
        return self._totals.tolist()
