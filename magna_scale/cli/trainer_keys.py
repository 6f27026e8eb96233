"""For ``--help``: each argument of Lightning's Trainer, with its default and what it means here."""

from typing import Any

from magna_scale.cli.keys import DEFAULT_EPOCHS

_LIMIT = "A whole number of {} batches, or a share of them such as 0.1."

TRAINER_KEYS: dict[str, tuple[Any, str]] = {
    "default_root_dir": (None, "The run directory; a new one under runs/ if null."),
    "max_epochs": (None, f"Stop after this many epochs. null suits the graph, or is {DEFAULT_EPOCHS} in a recipe."),
    "max_steps": (-1, "Stop after this many optimiser steps, which lifts a null max_epochs; -1 sets no limit."),
    "max_time": (None, "Finish the run after this much training in all its jobs, as DD:HH:MM:SS."),
    "min_epochs": (None, "Do not stop early before this many epochs."),
    "min_steps": (None, "Do not stop early before this many steps."),
    "accelerator": ("auto", "cpu or cuda. auto takes GPUs if there are any."),
    "devices": ("auto", "How many GPUs or CPU processes to use on each node. srun and torchrun set it."),
    "num_nodes": (1, "How many machines take part. srun and torchrun set it."),
    "strategy": ("auto", "auto or ddp."),
    "precision": (None, "32-true, which null stands for, bf16-mixed, 16-mixed or 64-true."),
    "accumulate_grad_batches": (1, "Batches whose gradients make one step."),
    "gradient_clip_val": (None, "Clip the gradients to this size."),
    "gradient_clip_algorithm": (None, "Clip by norm, which null stands for, or by value."),
    "check_val_every_n_epoch": (1, "Epochs between validations; null goes by val_check_interval alone."),
    "val_check_interval": (None, "Validate after this many batches, or this share of an epoch."),
    "num_sanity_val_steps": (None, "Validation batches to try before training."),
    "limit_train_batches": (None, _LIMIT.format("training")),
    "limit_val_batches": (None, _LIMIT.format("validation") + " 0 turns validation off."),
    "limit_test_batches": (None, _LIMIT.format("test")),
    "limit_predict_batches": (None, _LIMIT.format("prediction")),
    "overfit_batches": (0.0, "Train and validate on only this many batches, or this share."),
    "fast_dev_run": (False, "Try one batch of each kind, or this many, and save nothing."),
    "logger": (None, "Further Lightning loggers, beside metrics.csv; false turns all logging off."),
    "log_every_n_steps": (None, "How often what a step logs is passed to the loggers."),
    "callbacks": (None, "Further Lightning callbacks. --trainer.callbacks+=CLASS adds one."),
    "plugins": (None, "Lightning plugins, such as a cluster environment."),
    "profiler": (None, "simple, advanced or pytorch reports where the time went."),
    "enable_checkpointing": (None, "false writes no best.ckpt and no last.ckpt."),
    "enable_progress_bar": (None, "false prints a line for each validation instead."),
    "enable_model_summary": (None, "List the layers before training."),
    "enable_autolog_hparams": (True, "Pass the hyperparameters to the loggers."),
    "deterministic": (None, "Have torch use only deterministic algorithms."),
    "benchmark": (None, "Let cuDNN time its algorithms and choose among them."),
    "detect_anomaly": (False, "Have autograd report the operation that gave NaN. It is slow."),
    "inference_mode": (True, "Evaluate under torch.inference_mode, and otherwise under torch.no_grad."),
    "sync_batchnorm": (False, "Share the statistics of batch normalisation among GPUs."),
    "use_distributed_sampler": (True, "No effect, since the loader shares out the batches itself."),
    "reload_dataloaders_every_n_epochs": (0, "Build the loaders again this often; 0 never does."),
    "barebones": (False, "Turn off all of Lightning's logging, bars and checks."),
    "model_registry": (None, "A name under which Lightning uploads checkpoints to its model registry."),
}
