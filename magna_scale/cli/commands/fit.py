"""``magna-scale fit``: claim a run directory, start or continue its run, and mark how it ended."""

import json
import logging
import signal
from functools import partial
from pathlib import Path

import yaml
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from magna_scale.cli.choosing import follow_the_graph, keep_choices
from magna_scale.cli.console import only_errors
from magna_scale.cli.trainer_config import TrainerConfig
from magna_scale.errors import InputError
from magna_scale.files import write_text
from magna_scale.formats.run_directory import RunDirectory
from magna_scale.job import slurm
from magna_scale.job.lock import RunLock
from magna_scale.job.signals import STOP_SIGNALS, Interrupted, StopRequests
from magna_scale.ops.native.memory import keep_freed_pages
from magna_scale.settings.auto import Keys
from magna_scale.settings.roles import Settings, flat_settings, is_hyperparameter
from magna_scale.tasks.scores import METRICS
from magna_scale.training.allocation import hardware
from magna_scale.training.callbacks.console_reporter import ConsoleReporter
from magna_scale.training.callbacks.divergence import StopIfDiverged
from magna_scale.training.callbacks.resume import Resume
from magna_scale.training.callbacks.run_checkpoint import RunCheckpoint
from magna_scale.training.callbacks.stock import ResumeCallbacks, RunEarlyStopping, check_callbacks
from magna_scale.training.classifier import NodeClassifier
from magna_scale.training.launch import launch_ranks
from magna_scale.training.metrics_file import MetricsFile
from magna_scale.training.node_model import NodeModel
from magna_scale.training.resuming import has_trained, keep_own_encoding, keep_own_store, named_run, starting_point
from magna_scale.training.trainer import RunTrainer

log = logging.getLogger(__name__)

LATE_REFUSALS = "val_check_interval", "Early stopping conditioned on"  # which Lightning raises as plain errors


def fit(config: TrainerConfig, requests: StopRequests, *callbacks: Callback) -> RunDirectory:
    trainer, data = config.build_trainer(), config.data  # a mistake in its keys shows before any conversion
    named = named_run(config.config.trainer.default_root_dir, config.ckpt_path)
    for output in [] if named is None else [named.metrics, named.status]:
        config.check_spares_inputs(output, "choose another trainer.default_root_dir")
    if source_run := named or (config.ckpt_path and RunDirectory.holding(config.ckpt_path)):
        keep_own_store(source_run, config.ckpt_path, data)
    chosen, reasons = follow_the_graph(config, _begun(config, named))
    if config.follows_the_graph:
        with only_errors():  # it has given its warnings
            trainer, data = config.build_trainer(), config.data
    if source_run:
        keep_own_encoding(source_run, config.ckpt_path, data)
    data.prepare_data()  # before the ranks connect: converting may take longer than they wait for each other
    keep_freed_pages()
    module = NodeClassifier if data.graph.task.name == "multiclass" else NodeModel
    model, settings = module(config.build_network(), **config.model_arguments()), config.checkpoint_settings()
    check_callbacks(trainer, model, data.graph.task)
    ranks = launch_ranks(trainer)
    fingerprint = data.graph.store.fingerprint
    if ranks.all_reduce_max(ranks.run_on_rank_zero(lambda: fingerprint) != fingerprint)[0]:
        raise InputError("The data changed while the ranks were starting, or differs between machines; run this again.")
    run = ranks.run_on_rank_zero(lambda: named or RunDirectory.new(data.graph.store.name, settings))
    lock, metrics, reporter = RunLock(run.path), MetricsFile(run.metrics), ConsoleReporter(data, run, reasons)
    minutes, enabled = config.config.checkpoint_minutes, config.saves_checkpoints
    saving = RunCheckpoint(run, ranks, requests, settings, minutes=minutes, enabled=enabled, check_owner=lock.check)
    # The directory changes only once training does start, so a refused command leaves a finished run as it was.
    begin = LambdaCallback(
        on_fit_start=lambda *_: _log_settings(trainer, settings),
        on_train_start=lambda *_: ranks.run_on_rank_zero(lambda: _mark_begun(config, run, chosen)),
    )
    ours = [Resume(), ResumeCallbacks(), StopIfDiverged(), begin, saving, reporter, *callbacks]
    _equip(trainer, config, run, ours, metrics)
    trainer.callbacks.append(LambdaCallback(on_train_end=saving.after_train_end))  # type: ignore[attr-defined]

    ranks.run_on_rank_zero(lock.acquire)
    try:
        start = ranks.run_on_rank_zero(lambda: _open(config, settings, run, metrics))
        requests.listen(*STOP_SIGNALS)
        trainer.fit(model, datamodule=data, ckpt_path=start, weights_only=True)
        if saving.validated_step != trainer.global_step and trainer.limit_val_batches:
            _validate_final_weights(trainer, model, config, metrics, saving)
        ranks.run_on_rank_zero(lambda: _mark_finished(trainer, config, run, saving))
        reporter.conclude(trainer, saving.place.epochs_begun, saving.best)
    except (MisconfigurationException, ValueError, RuntimeError) as error:
        if not isinstance(error, MisconfigurationException) and not any(text in str(error) for text in LATE_REFUSALS):
            raise
        raise InputError(f"The trainer's settings are refused: {error}") from error
    except Interrupted as stop:
        lock.release()
        saved = f"It continues from {run.last}" if enabled else "Nothing is saved"
        log.info("\nStopped by %s at step %d. %s.", stop.signal.name, trainer.global_step, saved)
        if stop.signal != signal.SIGINT and enabled:
            requeue = partial(slurm.requeue, only_if_preempted=stop.signal == signal.SIGTERM)
            ranks.run_on_rank_zero(requeue)  # the others wait, or srun would end rank 0 along with them
        raise
    finally:
        lock.release()
    return run


def _begun(config: TrainerConfig, named: RunDirectory | None) -> Path | None:
    return named.path if named and config.follows_the_graph and has_trained(named) else None


def _open(config: TrainerConfig, settings: Settings, run: RunDirectory, metrics: MetricsFile) -> Path | None:
    start, steps = starting_point(run, config.ckpt_path, settings, config.data.graph.store, config.saves_checkpoints)
    metrics.keep_before(steps)
    run.remove_leftovers()
    return start


def _equip(
    trainer: RunTrainer, config: TrainerConfig, run: RunDirectory, ours: list[Callback], metrics: MetricsFile
) -> None:
    """Add what needs the run directory, which is known only once the ranks have started."""
    trainer.run_dir = run.path
    stopping = config.config.early_stopping
    if stopping.patience is not None:
        monitor = config.config.model.monitor
        options = {"mode": METRICS[monitor].mode, "check_on_train_epoch_end": False, **stopping.as_dict()}
        ours.append(RunEarlyStopping(f"val_{monitor}", **options))
    trainer.callbacks[:0] = ours  # type: ignore[attr-defined]
    if config.config.trainer.logger is not False and not config.config.trainer.fast_dev_run:
        trainer.loggers = [*trainer.loggers, metrics]


def _validate_final_weights(
    trainer: Trainer, model: NodeModel, config: TrainerConfig, metrics: MetricsFile, saving: RunCheckpoint
) -> None:
    """A run that ends between two validations gets one more, so that its last steps can count."""
    logged, trainer.loggers = metrics in trainer.loggers, []
    config.data._ends_fit = True
    (scores,) = trainer.validate(model, datamodule=config.data, verbose=False)
    if logged:
        metrics.log_metrics({**scores, "epoch": saving.place.latest_epoch}, trainer.global_step - 1)
    saving.save(trainer, saving.run.last)


def _mark_begun(config: TrainerConfig, run: RunDirectory, chosen: Keys) -> None:
    keep_choices(run.path, chosen)
    run.write_status(finished=False)
    recorded = config.settings()
    recorded["trainer"]["default_root_dir"] = None  # so that the file also serves as a new run's config
    write_text(run.config, yaml.safe_dump(recorded, sort_keys=False))


def _log_settings(trainer: Trainer, settings: Settings) -> None:
    """Before training starts, when Lightning has TensorBoard's logger write hparams.yaml once and for all."""
    for logger in trainer.loggers if trainer.enable_autolog_hparams else []:
        logger.log_hyperparams({key: json.loads(value) for key, value in flat_settings(settings, is_hyperparameter)})


def _mark_finished(trainer: Trainer, config: TrainerConfig, run: RunDirectory, saving: RunCheckpoint) -> None:
    store = config.data.graph.store
    data = {"dataset": store.name, "stand_in": store.stand_in, "fingerprint": store.fingerprint}
    machine = {"ranks": trainer.world_size, "hardware": hardware(trainer.strategy.root_device)}
    run.write_status(finished=True, **data, epochs=saving.place.epochs_begun, **machine, best=saving.best or None)
