"""A running average of the weights. It validates as a run that ended there with a falling rate would."""

from collections.abc import Iterable
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

SHARE_OF_STEPS = 8  # the average reaches back about an eighth of the steps so far


class Average:
    def __init__(self, parameters: Iterable[Tensor], decay: float) -> None:
        self.parameters = list(parameters)
        self.decay = decay
        self.is_swapped = False  # whether the parameters hold the average
        self._others = [parameter.detach().clone() for parameter in self.parameters]

    @property
    def averaged(self) -> list[Tensor]:
        return [each.data for each in self.parameters] if self.is_swapped else self._others

    @property
    def trained(self) -> list[Tensor]:
        return self._others if self.is_swapped else [each.data for each in self.parameters]

    def update(self, steps: int) -> None:
        for averaged, trained in zip(self.averaged, self.trained, strict=True):
            averaged.lerp_(trained, 1 - min(self.decay, (steps - 1) / (steps + SHARE_OF_STEPS)))

    def swap(self) -> None:
        """In place, so that the optimiser and DDP keep their tensors."""
        for parameter, other in zip(self.parameters, self._others, strict=True):
            kept = parameter.data.clone()
            parameter.data.copy_(other)
            other.copy_(kept)
        self.is_swapped = not self.is_swapped


class RunAveraging(Callback):
    """Validation and a checkpoint's weights have the average. The trained weights are this callback's state."""

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self._average: Average | None = None
        self._loaded: list[Tensor] = []
        self._steps = 0

    @property
    def state_key(self) -> str:
        return "weight_averaging"

    def state_dict(self) -> dict[str, Any]:
        return {} if self._average is None else {"trained": self._average.trained}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict["trained"]

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._average is not None:
            averaged = dict(zip(map(id, self._average.parameters), self._average.averaged, strict=True))
            for name, parameter in module.named_parameters(remove_duplicate=False):
                checkpoint["state_dict"][name] = averaged[id(parameter)]

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._average = Average(module.parameters(), self.decay)
        with torch.no_grad():
            for parameter, trained in zip(module.parameters(), self._loaded, strict=False):
                parameter.copy_(trained)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._steps = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._average is not None and trainer.global_step > self._steps:
            self._average.update(trainer.global_step)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._average is not None:
            self._average.swap()

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_validation_start(trainer, module)
