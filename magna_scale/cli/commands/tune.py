"""``magna-scale tune``: each trial is a ``fit`` in this process, so that none pays for start-up."""

import json
import logging
import math
import shlex
import shutil
from functools import partial
from pathlib import Path

import optuna
import torch
import yaml
from pytorch_lightning import Callback, LightningModule, Trainer
from tqdm import tqdm

from magna_scale import migrate
from magna_scale.cli.choosing import follow_the_graph, keep_choices
from magna_scale.cli.commands.fit import fit
from magna_scale.cli.console import only_errors
from magna_scale.cli.keys import DEFAULT_TRIALS
from magna_scale.cli.trainer_config import TrainerConfig
from magna_scale.errors import InputError, check_count
from magna_scale.files import write_text
from magna_scale.formats.overwriting import check_folder_is_free
from magna_scale.formats.run_directory import RunDirectory
from magna_scale.job.signals import Interrupted, StopRequests
from magna_scale.settings.roles import Settings, differences, flat_settings, hyperparameters, is_compared, portable
from magna_scale.tasks.scores import METRICS
from magna_scale.training.allocation import launched_ranks
from magna_scale.training.callbacks.run_checkpoint import RunCheckpoint
from magna_scale.training.resuming import keep_earlier_store
from magna_scale.workflows.tune.report import changes, outcome, write_report
from magna_scale.workflows.tune.space import Space
from magna_scale.workflows.tune.study import ENDED, Budget, Study, Watch

log = logging.getLogger(__name__)

OUTPUTS = "best.yaml", "report.md", "trials.svg", "chosen.json"


def tune(config: TrainerConfig, requests: StopRequests) -> None:
    budget = _budget(config)
    _check_tunable(config)
    out = Path(config.config.out).expanduser()
    if not (out / "study.journal").exists():
        check_folder_is_free(out, OUTPUTS)
    earlier_store = keep_earlier_store(out.glob("trials/*/seed-*"), config.data)
    chosen, reasons = follow_the_graph(config, out if (out / "trials").exists() else None)
    options, settings = config.config, config.settings()
    flat = {key: json.loads(value) for key, value in flat_settings(settings, lambda _: True)}
    space = Space.built_in(flat) if options.space is None else Space.read(Path(options.space).expanduser(), flat)
    config.data.prepare_data()
    store = config.data.graph.store
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    metric = METRICS[options.model.monitor]
    of_trials = settings | {"data": settings["data"] | earlier_store}
    study = Study(out, space, metric, options.seeds, budget, partial(_train, of_trials, requests))
    _check_same_study(study, settings, store.fingerprint)
    keep_choices(out, chosen)
    log.info("\n".join([store.summary(), *reasons]))
    log.info("Searching %d keys for validation %s.", len(space.distributions), metric.title)
    try:
        _explore(study, shown=options.trainer.enable_progress_bar is not False)
        log.info("Training the best few again, with fresh seeds.")
        finalists = study.confirm()
    except Interrupted as stop:
        log.info("Stopped by %s. The same command continues the search.", stop.signal.name)
        raise
    if finalists is None:
        log.info("Other workers are still busy, and the last of them writes the result.")
        return
    best = _config(settings, finalists[0].trial.user_attrs["flags"])
    write_text(out / "best.yaml", yaml.safe_dump(portable(best.settings()), sort_keys=False))
    log.info("\n%s\n\nWrote %s.", write_report(study, finalists, store.title), out / "report.md")
    log.info("Next: magna-scale fit --config %s", shlex.quote(str(out / "best.yaml")))


class Watcher(Callback):
    def __init__(self, watch: Watch, monitor: str) -> None:
        self.watch, self.monitor = watch, monitor

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if best := next(each.best for each in callbacks if isinstance(each, RunCheckpoint)):
            self.watch(max(trainer.global_step / trainer.estimated_stepping_batches, 0), best[self.monitor])


def _train(
    settings: Settings, requests: StopRequests, path: Path, flags: dict[str, str], seed: int, watch: Watch
) -> float:
    """A run that has ended keeps its settings and scores, and gives up its checkpoints."""
    run, monitor = RunDirectory(path), settings["model"]["monitor"]
    if not run.read_status().get("finished"):
        own = {"seed_everything": seed, "trainer.default_root_dir": path, "trainer.enable_progress_bar": "false"}
        own |= {"trainer.devices": 1} if str(settings["trainer"]["devices"]) == "auto" else {}
        try:
            with only_errors():
                fit(_config(settings, flags | own), requests, Watcher(watch, monitor))
        except optuna.TrialPruned:
            shutil.rmtree(run.last.parent, ignore_errors=True)
            raise
        except torch.OutOfMemoryError as error:
            raise InputError("The GPU ran out of memory; choose a smaller network or batch.") from error
    shutil.rmtree(run.last.parent, ignore_errors=True)
    return run.read_status()["best"][monitor]


def _config(settings: Settings, flags: dict) -> TrainerConfig:
    """Sorted, a class comes before its arguments."""
    return TrainerConfig("fit", [f"--{key}={value}" for key, value in sorted(flags.items())], base=settings)


def _explore(study: Study, shown: bool) -> None:
    def done() -> int:
        shares = len(study.trials(*ENDED)) / study.budget.trials, study.minutes() / study.budget.minutes
        return min(round(100 * max(shares)), 100)

    layout = "Searching: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(total=100, initial=done(), bar_format=layout, disable=not shown, smoothing=0) as bar:
        for trial in study.explore():
            log.info("Trial %d: %s. Changes: %s.", trial.number, outcome(trial).rstrip("."), changes(trial))
            bar.set_postfix_str("".join(f"best {best.value:.4f}" for best in study.ranked()[:1]))
            bar.update(done() - bar.n)
        bar.update(100 - bar.n)


def _budget(config: TrainerConfig) -> Budget:
    trials, minutes = config.config.trials, config.config.minutes
    if trials is not None:
        check_count("--trials", trials)
    if minutes is not None and not minutes > 0:
        raise InputError(f"--minutes is {minutes}; set it above 0.")
    return Budget(trials or (math.inf if minutes else DEFAULT_TRIALS), minutes or math.inf)


def _check_tunable(config: TrainerConfig) -> None:
    options, trainer = config.config, config.config.trainer
    check_count("--seeds", options.seeds)
    if options.out is None or trainer.default_root_dir is not None:
        raise InputError("tune keeps its trials in one folder; give --out DIR, and no trainer.default_root_dir.")
    if not config.saves_checkpoints or trainer.limit_val_batches == 0:
        raise InputError("A trial is scored on validation, and resumes from a checkpoint; leave both on.")
    devices = trainer.devices
    if launched_ranks() > 1 or not (str(devices) in ("auto", "1") or (isinstance(devices, list) and len(devices) == 1)):
        raise InputError(
            "A trial runs on one device. To use several, start tune once for each, with the same --out, "
            "as slurm/tune.sbatch does."
        )


def _check_same_study(study: Study, settings: Settings, fingerprint: str) -> None:
    facts = {"data": fingerprint, "space": study.space.describe(), "seeds": study.seeds}
    known = study.begun_with({"settings": hyperparameters(settings), **facts})
    found = differences(hyperparameters(migrate.config(known["settings"])), hyperparameters(settings), is_compared)
    if found := found or [f"it differs in its {name}" for name, value in facts.items() if known[name] != value]:
        raise InputError(
            f"{study.out} holds another search: {'; '.join(found)}. Restore that to continue it, or give another --out."
        )
