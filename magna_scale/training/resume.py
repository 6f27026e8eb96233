"""Where a run stands, and how Lightning is put back there.

Lightning's own loop counters hold for one number of ranks, and what they mean depends on the hook that saved
them. A ``TrainingPosition`` holds for any number. To resume, the counters are dropped, and set as if the run had
come this far with the present ranks. All reliance on the insides of Lightning's loops is in this file.
"""

import math
from typing import Any, NamedTuple

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import EarlyStopping
from pytorch_lightning.loops.evaluation_loop import RestartStage

from magna_scale.runs.checkpoint import KEY
from magna_scale.sampling.loader import BatchLoader
from magna_scale.training.schedule import skip_to, spans_the_run


class TrainingPosition(NamedTuple):
    epoch: int
    position: int  # the epoch's batches that have been trained on, over all ranks
    validating: bool  # whether the validation after the latest step is still to be done

    @property
    def epochs_begun(self) -> int:
        return self.epoch + (self.position > 0)

    @property
    def latest_epoch(self) -> int:
        """The epoch of the latest step."""
        return max(self.epochs_begun - 1, 0)


class Resume(Callback):
    def __init__(self) -> None:
        self._place: TrainingPosition | None = None
        self._global_step = 0

    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._place, self._global_step = TrainingPosition(**checkpoint[KEY]["place"]), checkpoint["global_step"]
        del checkpoint["loops"]
        if spans_the_run(module.make_scheduler):  # type: ignore[arg-type]
            checkpoint["lr_schedulers"] = []

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._place is not None:
            trainer.fit_loop.epoch_progress.increment_by(self._place.epoch)
            steps = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step
            steps.total.ready = steps.total.completed = self._global_step
            trainer.fit_loop.epoch_loop._batches_that_stepped = self._global_step

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        place, self._place = self._place, None
        if place is None:
            return
        loader, loop = trainer.train_dataloader, trainer.fit_loop.epoch_loop
        assert isinstance(loader, BatchLoader)
        loader.load_state_dict({"epoch": place.epoch, "position": place.position})
        per_epoch = int(trainer.num_training_batches)
        # With fewer ranks than before, the place can lie past limit_train_batches.
        done = min(len(loader) - loader.steps_from(place.position), per_epoch - (not place.validating))
        loop.batch_progress.total.increment_by(place.epoch * per_epoch + done)
        if spans_the_run(module.make_scheduler):  # type: ignore[arg-type]
            skip_to(trainer.lr_scheduler_configs[0].scheduler, _step_in_schedule(trainer, place.epoch, done))
        if not done:
            return

        loop.restarting = True
        loop.batch_progress.current.increment_by(done)
        loop.batch_progress.is_last_batch = done == per_epoch
        loop.update_restart_stage()
        loop.val_loop.restarting = False
        assert trainer.fit_loop._data_fetcher is not None
        if loop._should_check_val_fx(trainer.fit_loop._data_fetcher):
            loop._batches_that_stepped -= 1  # Lightning ends the latest step again, and counts it
            if place.validating:
                loop.val_loop._restart_stage = RestartStage.RESTARTED_MID_EVALUATION


def _step_in_schedule(trainer: Trainer, epoch: int, batches_done: int) -> int:
    """The step at which a schedule for the whole run has just as many steps left as this run has."""
    accumulate = trainer.accumulate_grad_batches
    per_epoch = math.ceil(trainer.num_training_batches / accumulate)
    left = []
    if trainer.max_epochs not in (None, -1):
        assert trainer.max_epochs is not None
        left.append((trainer.max_epochs - epoch) * per_epoch - math.ceil(batches_done / accumulate))
    if trainer.max_steps != -1:
        left.append(trainer.max_steps - trainer.global_step)
    return max(int(trainer.estimated_stepping_batches) - min(left), 0)


class ResumableEarlyStopping(EarlyStopping):
    """Keeps the patience that it was given now, and stays stopped if that is used up."""

    @property
    def state_key(self) -> str:
        return "early_stopping"

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({**state_dict, "patience": self.patience})

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.should_stop = self.wait_count >= self.patience
