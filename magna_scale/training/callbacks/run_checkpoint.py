"""When ``last.ckpt`` and ``best.ckpt`` are written, and how a run stops on a signal."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from magna_scale.formats.checkpoint import Checkpoint, RunState, TrainingPosition
from magna_scale.formats.run_directory import RunDirectory
from magna_scale.job.ranks import Ranks
from magna_scale.job.signals import STOP_SIGNALS, Interrupted, StopRequests
from magna_scale.sampling.loader import BatchLoader
from magna_scale.settings.keys import Settings
from magna_scale.tasks.scores import METRICS
from magna_scale.training.callbacks.stock import adopt_average, swaps_weights
from magna_scale.training.node_model import NodeModel

# An epoch of one step, or any on a GPU, can take less time than a save. Those are saved at most this often.
SHORT_EPOCH_SECONDS = 10


class RunCheckpoint(Callback):
    """Saves only where nothing is half done: before a step, during validation, and at the end.

    At each such point the ranks vote on whether a signal has come or the time is up, so all save together.
    It must come before early stopping, so that a validation that is repeated is not counted twice.
    """

    def __init__(
        self,
        run: RunDirectory,
        ranks: Ranks,
        requests: StopRequests,
        settings: Settings,
        enabled: bool,
        check_owner: Callable[[], None],
    ) -> None:
        self.run = run
        self.ranks = ranks
        self.requests = requests
        self.settings = settings
        self.enabled = enabled
        self.check_owner = check_owner
        self.best: dict[str, Any] = {}  # the epoch and scores of best.ckpt
        self.validated_step = 0
        self.position = TrainingPosition(0, 0, False)
        self._saved_at = time.monotonic()
        self._first_step = True
        self._trained: list[torch.Tensor] = []
        self._accumulating = False  # gradients are not saved, so a step must not be half accumulated

    @property
    def state_key(self) -> str:
        return "validation"

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "step": self.validated_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.ranks.run_on_rank_zero(self.run.best.exists):
            self.best = state_dict["best"]
            self.validated_step = state_dict["step"]

    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.position = Checkpoint.from_dict(checkpoint).position or self.position

    def run_state(self) -> RunState:
        return RunState(self.settings, self.position, self.ranks.size, self.run.path)

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.position = self._loader_position(trainer, validating=False)

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
        self.position = self.position._replace(validating=False)
        if self.position.batches > 0:
            self._checkpoint(trainer)
        elif self._first_step or (trainer.num_training_batches > 1 and module.device.type == "cpu"):
            self._checkpoint(trainer, seconds=0)
        else:
            self._checkpoint(trainer, SHORT_EPOCH_SECONDS)
        self._first_step = False

    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        self._accumulating = True

    def on_before_optimizer_step(self, *_: Any) -> None:
        self._accumulating = False

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.position = self._loader_position(trainer, validating=True)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.position = self._loader_position(trainer, validating=True)

    def on_validation_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if not trainer.sanity_checking and not swaps_weights(trainer):
            self._checkpoint(trainer)

    def on_exact_evaluation_step(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_validation_batch_start(trainer)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        assert isinstance(module, NodeModel)
        if trainer.sanity_checking:
            return
        self.validated_step = trainer.global_step
        if not self.best or _merit(module.scores, module.monitor) > _merit(self.best, module.monitor):
            self.best = {"epoch": self.position.latest_epoch, **module.scores}
            self.save(trainer, self.run.best)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        # Lightning counts an epoch as done even if max_steps or max_time cut it short.
        cut_short = self.position._replace(validating=False)
        self.position = TrainingPosition(trainer.current_epoch, 0, False) if trainer.is_last_batch else cut_short
        self._trained = [parameter.detach().clone() for parameter in module.parameters()]
        if swaps_weights(trainer):
            self.save(trainer, self.run.last)

    def after_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        """For after all other callbacks. Weights that one has replaced, as by an average, are validated anew."""
        trained = self._trained
        self._trained = []
        if not swaps_weights(trainer):
            adopt_average(trainer, module)
            if not all(map(torch.equal, trained, module.parameters())):
                self.validated_step = 0
            self.save(trainer, self.run.last)

    def _checkpoint(self, trainer: Trainer, seconds: float = math.inf) -> None:
        """Save if the latest save is ``seconds`` old, or ``checkpoint_minutes``, or if the run must stop."""
        if self._accumulating:
            return
        due = time.monotonic() - self._saved_at >= min(seconds, 60 * self.settings["checkpoint_minutes"])
        urgency, anywhere_due = self.ranks.all_reduce_max(self.requests.urgency, due)
        if urgency or anywhere_due:
            self.save(trainer, self.run.last)
            self._saved_at = time.monotonic()
        if urgency:
            raise Interrupted(STOP_SIGNALS[self.ranks.all_reduce_max(self.requests.urgency)[0] - 1])

    def save(self, trainer: Trainer, path: Path) -> None:
        if self.enabled:
            if trainer.is_global_zero:
                self.check_owner()
            trainer.save_checkpoint(path, weights_only=False)

    @staticmethod
    def _loader_position(trainer: Trainer, validating: bool) -> TrainingPosition:
        assert isinstance(trainer.train_dataloader, BatchLoader)
        state = trainer.train_dataloader.state_dict()
        return TrainingPosition(state["epoch"], state["position"], validating)


def _merit(scores: dict[str, Any], monitor: str) -> tuple[float, float]:
    """Among equal scores, the lower loss is better."""
    return METRICS[monitor].merit(scores[monitor]), -scores["loss"]
