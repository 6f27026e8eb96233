"""Every use of a part of Lightning that is not public. It is why pyproject.toml admits one minor version of it."""

import multiprocessing
from datetime import timedelta
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.loops.evaluation_loop import RestartStage


def leave_signals_to_us(trainer: Trainer) -> None:
    """Lightning's SIGTERM handler broadcasts from inside the handler, and then exits with status 0."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    # Its vote on that signal before every step makes the host wait for the GPU. Ours goes over gloo.
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def load_only_named_checkpoints(trainer: Trainer) -> None:
    """Under SLURM, Lightning would load any hpc_ckpt_* in the run directory when given no checkpoint."""
    connector: Any = trainer._checkpoint_connector
    connector._select_ckpt_path = lambda _, path, **__: path


def timeout_of(trainer: Trainer) -> timedelta | None:
    """How long the strategy's ranks wait for each other."""
    return getattr(trainer.strategy, "_timeout", None)


def trainer_checkpoint(module: LightningModule) -> Path | None:
    """The checkpoint that the module's Trainer is loading, if it has a Trainer."""
    path = None if module._trainer is None else module._trainer.ckpt_path
    return None if path is None else Path(path)


def is_handing_back(module: LightningModule) -> bool:
    """Whether this is a spawned rank whose ``fit`` has ended, and whose weights now go to the parent."""
    trainer = module._trainer
    if trainer is None or not trainer.state.finished or multiprocessing.parent_process() is None:
        return False
    return hasattr(trainer.strategy.launcher, "get_extra_results")


def load_training_data_again(trainer: Trainer) -> None:
    """Lightning restores a loader's state only as it first sets the loader up, which counting the steps does early."""
    trainer.fit_loop._combined_loader = None


def set_run_progress(trainer: Trainer, epochs: int, steps: int) -> None:
    trainer.fit_loop.epoch_progress.increment_by(epochs)
    counter = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step
    counter.total.ready = counter.total.completed = steps
    trainer.fit_loop.epoch_loop._batches_that_stepped = steps


def set_epoch_progress(trainer: Trainer, epoch: int, batches_done: int, validation_owed: bool) -> None:
    loop = trainer.fit_loop.epoch_loop
    per_epoch = int(trainer.num_training_batches)
    loop.batch_progress.total.increment_by(epoch * per_epoch + batches_done)
    if not batches_done:
        return
    loop.restarting = True
    loop.batch_progress.current.increment_by(batches_done)
    loop.batch_progress.is_last_batch = batches_done == per_epoch
    loop.update_restart_stage()
    loop.val_loop.restarting = False
    assert trainer.fit_loop._data_fetcher is not None
    if loop._should_check_val_fx(trainer.fit_loop._data_fetcher):
        loop._batches_that_stepped -= 1  # Lightning ends the latest step again, and counts it
        if validation_owed:
            loop.val_loop._restart_stage = RestartStage.RESTARTED_MID_EVALUATION
