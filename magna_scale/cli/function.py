"""``magna_scale.fit``: the command of that name, for Python."""

import json
import os
import signal
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from pytorch_lightning.utilities.seed import isolate_rng

from magna_scale.cli.commands.fit import fit as run_fit
from magna_scale.cli.console import printing_messages
from magna_scale.cli.parsing import parse
from magna_scale.cli.trainer_config import TrainerConfig
from magna_scale.errors import InputError
from magna_scale.inference.predictor import Predictor, load
from magna_scale.job.cuda import tf32_products
from magna_scale.job.ranks import bounded_exit_on_failure
from magna_scale.job.signals import Interrupted, StopRequests
from magna_scale.training.allocation import launched_ranks

if TYPE_CHECKING:
    from torch_geometric.data import Data


def fit(
    graph: "str | os.PathLike | Data",
    run_dir: str | os.PathLike | None = None,
    config: str | os.PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Predictor:
    """Train as ``magna-scale fit`` does, and return the predictor of the best checkpoint, on the CPU.

    Args:
        graph: A folder of tables, a dataset's name, or a PyG ``Data`` with raw features.
        run_dir: The run directory. The same call continues its run. None makes a new one under ``runs/``.
        config: A YAML file or a recipe's name.
        overrides: Keys of a config with their values, such as ``{"trainer.max_epochs": 50}``. They win over ``config``.
    """
    # Lightning starts further ranks by running the whole program again, which nobody expects of a function.
    args = ["--trainer.devices=1"] * (launched_ranks() == 1)
    args += [] if config is None else [f"--config={os.fspath(config)}"]
    args += [_flag(key, value) for key, value in (overrides or {}).items()]
    args += [] if run_dir is None else [_flag("trainer.default_root_dir", run_dir)]
    try:
        with _keeping_random_state(), printing_messages(), closing(StopRequests()) as requests:
            dataset = graph if isinstance(graph, str | os.PathLike) else _stored(graph, args)
            parsed = parse("fit", [*args, _flag("data.dataset", dataset)])
            assert isinstance(parsed, TrainerConfig)
            if not parsed.saves_checkpoints:
                raise InputError(
                    "The predictor comes from a checkpoint; leave trainer.enable_checkpointing and fast_dev_run out."
                )
            with tf32_products(parsed.config.tf32), bounded_exit_on_failure():
                run = run_fit(parsed, requests)
    except Interrupted as stop:
        raise KeyboardInterrupt if stop.signal == signal.SIGINT else SystemExit(128 + stop.signal) from None
    return load(run.best if run.best.exists() else run.last)


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    """Lightning also notes its seed in the environment, from which each later Trainer would seed the process again."""
    before = {name: os.environ.get(name) for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")}
    try:
        with isolate_rng():
            yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _stored(graph: "Data", args: list[str]) -> os.PathLike:
    from torch_geometric.data import Data, HeteroData

    from magna_scale.readers.pyg import DataSource

    if not isinstance(graph, Data | HeteroData):
        raise InputError(f"graph is a {type(graph).__name__}; give a folder of tables, a dataset's name or a PyG Data.")
    data = TrainerConfig("fit", args).data
    return data.store_of(DataSource(graph, data.task, tables=data.tables)).path


def _flag(key: str, value: Any) -> str:
    def plain(item: Any) -> Any:
        if isinstance(item, np.generic | np.ndarray):
            return item.tolist()
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        raise InputError(f"{key} holds a {type(item).__name__}; give what a YAML file could, and a class by its name.")

    text = os.fspath(value) if isinstance(value, str | os.PathLike) else json.dumps(value, default=plain)
    return f"--{key}={text}"
