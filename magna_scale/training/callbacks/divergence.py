"""Ending a run before weights that give NaN can be saved as an epoch's result."""

import math
from typing import SupportsFloat

from pytorch_lightning import Callback, LightningModule, Trainer

from magna_scale.errors import InputError
from magna_scale.graph.extremes import extreme_feature
from magna_scale.training.node_model import NodeModel


class StopIfDiverged(Callback):
    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        assert isinstance(module, NodeModel)
        self._check(trainer, module.scores["loss"])

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._check(trainer, sum(parameter.detach().float().sum() for parameter in module.parameters()))

    @staticmethod
    def _check(trainer: Trainer, value: SupportsFloat) -> None:
        if not math.isfinite(value):
            raise InputError(
                extreme_feature(trainer.datamodule.graph)  # type: ignore[attr-defined]
                or f"Training diverged: by step {trainer.global_step} the network gives NaN or infinity. Start a new "
                "run with a lower optimizer.lr, a trainer.gradient_clip_val, or a wider trainer.precision."
            )
