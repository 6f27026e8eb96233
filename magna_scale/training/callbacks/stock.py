"""What ``fit`` must know of Lightning's own callbacks, so that each works or is refused before training."""

import logging
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer, callbacks
from pytorch_lightning.callbacks.early_stopping import EarlyStoppingReason
from torch.nn.modules.batchnorm import _BatchNorm

from magna_scale.errors import InputError, listing
from magna_scale.tasks.scores import METRICS
from magna_scale.tasks.task import Task

log = logging.getLogger(__name__)

REFUSED = {
    callbacks.LearningRateFinder: "it trains outside the run's record. Try some values of optimizer.lr instead",
    callbacks.BatchSizeFinder: "it trains outside the run's record. Set data.sampler.batch_size instead",
    callbacks.BackboneFinetuning: "the network has no backbone. Leave it out",
    callbacks.ModelPruning: "a resumed run would lose its masks. Prune with a Trainer of your own",
    callbacks.ThroughputMonitor: "it needs a function that no config can give. Use trainer.profiler instead",
}


class RunEarlyStopping(callbacks.EarlyStopping):
    """The one that the ``early_stopping`` keys describe."""

    @property
    def state_key(self) -> str:
        return "early_stopping"


class ResumeCallbacks(Callback):
    """Early stopping keeps the patience that it was given now, and stays stopped if that is used up."""

    def __init__(self) -> None:
        self._stopped = False

    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        states = checkpoint["callbacks"]
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, callbacks.SpikeDetection):  # it cannot load the state that it saves
                states.pop(callback.state_key, None)
            state = states.get(callback.state_key)
            if isinstance(callback, callbacks.EarlyStopping) and state:
                if callback.patience > state["patience"]:
                    state["stopping_reason"] = EarlyStoppingReason.NOT_STOPPED.value
                state["patience"] = callback.patience
                self._stopped |= _has_stopped(state, held_back=bool(trainer.min_epochs or trainer.min_steps))

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.should_stop = self._stopped


def _has_stopped(state: dict[str, Any], held_back: bool) -> bool:
    """A stop that a least length has ``held_back`` stands, even if the score has improved since."""
    reason = EarlyStoppingReason(state["stopping_reason"])
    if reason is EarlyStoppingReason.PATIENCE_EXHAUSTED and not held_back:
        reason = EarlyStoppingReason.NOT_STOPPED
    return reason is not EarlyStoppingReason.NOT_STOPPED or state["wait_count"] >= max(state["patience"], 1)


def check_callbacks(trainer: Trainer, model: LightningModule, task: Task) -> None:
    given: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    for callback in given:
        name = type(callback).__name__
        for kind, reason in REFUSED.items():
            if type(callback) is kind:
                raise InputError(f"fit does not take the callback {name}, since {reason}.")
        if isinstance(callback, callbacks.StochasticWeightAveraging):
            if not (trainer.max_epochs or 0) > 0:
                raise InputError(f"{name} counts epochs; set trainer.max_epochs.")
            if any(isinstance(module, _BatchNorm) for module in model.modules()):
                raise InputError(f"With batch norm, {name} adds an epoch past the run's end; use WeightAveraging.")
        if isinstance(callback, callbacks.EarlyStopping | callbacks.ModelCheckpoint) and callback.monitor:
            _check_monitor(callback, _logged(trainer, task), given)


def swaps_weights(trainer: Trainer) -> bool:
    """WeightAveraging puts its average into the model while validating, and into checkpoints by itself."""
    return any(isinstance(each, callbacks.WeightAveraging) for each in trainer.callbacks)  # type: ignore[attr-defined]


def has_own_averaging(trainer: Trainer) -> bool:
    kinds = callbacks.WeightAveraging, callbacks.StochasticWeightAveraging
    return any(isinstance(each, kinds) for each in trainer.callbacks)  # type: ignore[attr-defined]


def adopt_average(trainer: Trainer, module: LightningModule) -> None:
    """StochasticWeightAveraging does this itself only in a run that reaches trainer.max_epochs."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, callbacks.StochasticWeightAveraging):
            state = callback.state_dict()
            if state["latest_update_epoch"] >= 0:
                module.load_state_dict(state["average_model_state"])
            else:
                log.warning("the run ended before StochasticWeightAveraging began; lower its swa_epoch_start.")


def _logged(trainer: Trainer, task: Task) -> list[str]:
    scores = ["loss", *task.reported] if trainer.limit_val_batches else []
    return ["train_loss", *(f"val_{name}" for name in scores)]


def _check_monitor(
    callback: callbacks.EarlyStopping | callbacks.ModelCheckpoint, logged: list[str], given: list[Callback]
) -> None:
    name = type(callback).__name__
    monitor = str(callback.monitor)
    mode = callback.mode
    counter = monitor in ("epoch", "step") and isinstance(callback, callbacks.ModelCheckpoint)
    rate = monitor.startswith("lr-") and any(isinstance(each, callbacks.LearningRateMonitor) for each in given)
    stock_only = all(type(each).__module__.startswith(("pytorch_lightning.", "magna_scale.")) for each in given)
    if stock_only and not (monitor in logged or counter or rate):
        raise InputError(f"{name} monitors {monitor!r}, which is not logged; choose from {listing(logged)}.")
    metric = METRICS.get(monitor.removeprefix("val_"))
    better = metric.mode if metric else "min"
    if monitor in logged and mode != better:
        raise InputError(f"{name} has mode {mode}, which prefers a worse {monitor}; set its mode to {better}.")
