"""``magna-scale fit``: claim a run directory, start or continue its run, and mark how it ended."""

import logging
import math
import signal
from typing import SupportsFloat

import yaml
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from magna_scale.cli.config import Config
from magna_scale.errors import InputError
from magna_scale.files import write_text
from magna_scale.native.memory import keep_freed_pages
from magna_scale.runs.directory import RunDirectory
from magna_scale.runs.lock import RunLock
from magna_scale.runs.ranks import Ranks
from magna_scale.runs.resuming import choose_directory, keep_own_store, open_run
from magna_scale.runs.signals import STOP_SIGNALS, Interrupted, StopRequests
from magna_scale.training.allocation import hardware, requeue
from magna_scale.training.classifier import NodeClassifier
from magna_scale.training.console_reporter import ConsoleReporter
from magna_scale.training.metrics_file import MetricsFile
from magna_scale.training.resume import ResumableEarlyStopping, Resume
from magna_scale.training.run_checkpoint import RunCheckpoint
from magna_scale.training.trainer import build_trainer

log = logging.getLogger(__name__)


def fit(config: Config, requests: StopRequests) -> None:
    trainer, data = build_trainer(config), config.datamodule
    keep_own_store(config)
    data.prepare_data()  # before the ranks connect: converting may take longer than they wait for each other
    keep_freed_pages()
    model, settings = config.build_model(), config.checkpoint_settings()
    ranks = Ranks(trainer)
    fingerprint = data.graph.store.fingerprint
    if ranks.all_reduce_max(ranks.run_on_rank_zero(lambda: fingerprint) != fingerprint)[0]:
        raise InputError("The data changed while the ranks were starting, or differs between machines; run this again.")
    run = ranks.run_on_rank_zero(lambda: choose_directory(config, settings))
    lock, metrics, reporter = RunLock(run.path), MetricsFile(run.metrics), ConsoleReporter(data, run)
    minutes, enabled = config.config.checkpoint_minutes, config.saves_checkpoints
    saving = RunCheckpoint(run, ranks, requests, settings, minutes=minutes, enabled=enabled, check_owner=lock.check)
    # The directory changes only once training does start, so a refused command leaves a finished run as it was.
    begin = LambdaCallback(on_train_start=lambda *_: ranks.run_on_rank_zero(lambda: _mark_begun(config, run)))
    _equip(trainer, config, run, [Resume(), StopIfDiverged(), begin, saving, reporter], metrics)

    ranks.run_on_rank_zero(lock.acquire)
    try:
        start = ranks.run_on_rank_zero(lambda: open_run(config, settings, run, metrics))
        requests.listen(*STOP_SIGNALS)
        trainer.fit(model, datamodule=data, ckpt_path=start, weights_only=True)
        if saving.validated_step != trainer.global_step and trainer.limit_val_batches:
            _validate_final_weights(trainer, model, config, metrics, saving)
        ranks.run_on_rank_zero(lambda: _mark_finished(trainer, config, run, saving))
        reporter.conclude(trainer, saving.place.epochs_begun, saving.best)
    except (MisconfigurationException, ValueError) as error:
        if isinstance(error, ValueError) and "val_check_interval" not in str(error):
            raise
        raise InputError(f"The trainer's settings are refused: {error}") from error
    except Interrupted as stop:
        lock.release()
        saved = f"It continues from {run.last}" if enabled else "Nothing is saved"
        log.info("\nStopped by %s at step %d. %s.", stop.signal.name, trainer.global_step, saved)
        if stop.signal == signal.SIGUSR1 and enabled:
            ranks.run_on_rank_zero(requeue)  # the others wait, or srun would end rank 0 along with them
        raise
    finally:
        lock.release()


def _equip(trainer: Trainer, config: Config, run: RunDirectory, ours: list[Callback], metrics: MetricsFile) -> None:
    """Add what needs the run directory, which is known only once the ranks have started."""
    trainer._default_root_dir = str(run.path)  # type: ignore[attr-defined]
    stopping = config.config.early_stopping
    if stopping.patience is not None:
        monitor = f"val_{config.config.model.monitor}"
        ours.append(ResumableEarlyStopping(monitor, mode="max", check_on_train_epoch_end=False, **stopping.as_dict()))
    trainer.callbacks[:0] = ours  # type: ignore[attr-defined]
    if config.config.trainer.logger is not False and not config.config.trainer.fast_dev_run:
        trainer.loggers = [*trainer.loggers, metrics]


def _validate_final_weights(
    trainer: Trainer, model: NodeClassifier, config: Config, metrics: MetricsFile, saving: RunCheckpoint
) -> None:
    """A run that ends between two validations gets one more, so that its last steps can count."""
    logged, trainer.loggers = metrics in trainer.loggers, []
    (scores,) = trainer.validate(model, datamodule=config.datamodule, verbose=False)
    if logged:
        metrics.log_metrics({**scores, "epoch": saving.place.latest_epoch}, trainer.global_step - 1)
    saving.save(trainer, saving.run.last)


def _mark_begun(config: Config, run: RunDirectory) -> None:
    run.write_status(finished=False)
    recorded = config.settings()
    recorded["trainer"]["default_root_dir"] = None  # so that the file also serves as a new run's config
    write_text(run.config, yaml.safe_dump(recorded, sort_keys=False))


def _mark_finished(trainer: Trainer, config: Config, run: RunDirectory, saving: RunCheckpoint) -> None:
    store = config.datamodule.graph.store
    data = {"dataset": store.name, "stand_in": store.stand_in, "fingerprint": store.fingerprint}
    machine = {"ranks": trainer.world_size, "hardware": hardware(trainer.strategy.root_device)}
    run.write_status(finished=True, **data, epochs=saving.place.epochs_begun, **machine, best=saving.best or None)


class StopIfDiverged(Callback):
    """Ends the run before weights that give NaN can be saved as an epoch's result."""

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        assert isinstance(module, NodeClassifier)
        self._check(trainer, module.scores["loss"])

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._check(trainer, sum(parameter.detach().float().sum() for parameter in module.parameters()))

    @staticmethod
    def _check(trainer: Trainer, value: SupportsFloat) -> None:
        if not math.isfinite(value):
            raise InputError(
                f"Training diverged: by step {trainer.global_step} the network gives NaN or infinity. Start a new "
                "run with a lower optimizer.lr, a trainer.gradient_clip_val, or a wider trainer.precision."
            )
