"""Where a run stands, and how Lightning is put back there.

Lightning's own loop counters hold for one number of ranks, and what they mean depends on the hook that saved
them. A ``TrainingPosition`` holds for any number. To resume, the counters are dropped, and set as if the run had
come this far with the present ranks.
"""

from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from magna_scale.formats.checkpoint import Checkpoint, TrainingPosition
from magna_scale.sampling.loader import BatchLoader
from magna_scale.training.lightning_internals import set_epoch_progress, set_run_progress
from magna_scale.training.lr_schedule import skip_to, spans_the_run, steps_left


class Resume(Callback):
    def __init__(self) -> None:
        self._position: TrainingPosition | None = None
        self._global_step = 0

    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._position = Checkpoint.from_dict(checkpoint).position
        self._global_step = checkpoint["global_step"]
        del checkpoint["loops"]
        if spans_the_run(module.make_scheduler):  # type: ignore[arg-type]
            checkpoint["lr_schedulers"] = []

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._position is not None:
            set_run_progress(trainer, self._position.epoch, self._global_step)

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        position = self._position
        self._position = None
        if position is None:
            return
        loader = trainer.train_dataloader
        assert isinstance(loader, BatchLoader)
        loader.load_state_dict({"epoch": position.epoch, "position": position.batches})
        per_epoch = int(trainer.num_training_batches)
        # With fewer ranks than before, the position can lie past limit_train_batches.
        done = min(len(loader) - loader.steps_from(position.batches), per_epoch - (not position.validating))
        # StochasticWeightAveraging removes the schedule once it has begun.
        if spans_the_run(module.make_scheduler) and trainer.lr_scheduler_configs:  # type: ignore[arg-type]
            # To the step at which a schedule for the whole run has just as many steps left as this run has.
            step = steps_left(trainer) - steps_left(trainer, position.epoch, done, trainer.global_step)
            skip_to(trainer.lr_scheduler_configs[0].scheduler, max(int(step), 0))
        set_epoch_progress(trainer, position.epoch, done, position.validating)
