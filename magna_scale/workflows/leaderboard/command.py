"""The command ``leaderboard``: training and scoring each seed that needs it."""

import logging
import signal
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import torch

from magna_scale.errors import InputError, check_count
from magna_scale.formats.config_files import as_yaml
from magna_scale.formats.results import check_destination
from magna_scale.formats.run_directory import RunDirectory
from magna_scale.job.signals import STOP_SIGNALS, Interrupted, StopRequests
from magna_scale.readers.datasets import canonical_name
from magna_scale.settings.keys import Settings, is_within, section_of
from magna_scale.settings.layers import ConfigFile
from magna_scale.settings.resolve import Layers, resolve
from magna_scale.settings.roles import hyperparameters
from magna_scale.training.allocation import launched_ranks, names_one_device
from magna_scale.training.experiment import saves_checkpoints, training_parser
from magna_scale.training.fit import fit
from magna_scale.training.plan import plan_runs
from magna_scale.training.resuming import latest_checkpoint
from magna_scale.workflows import evaluate
from magna_scale.workflows.leaderboard.finished_run import SPLIT_COMMANDS, FinishedRun
from magna_scale.workflows.leaderboard.ranking import write_ranking
from magna_scale.workflows.leaderboard.report import USUAL_SEEDS, check_report_may_go_to, required_seeds, write_report

log = logging.getLogger(__name__)


def leaderboard(
    layers: Layers,
    *,
    out: str | None = None,
    seeds: int | None = None,
    collect: bool = False,
    rank: bool = False,
    external_data: str | None = None,
) -> None:
    """Train and score several seeds, and write the report for an OGB submission.

    Args:
        out: The folder for the runs, seed-0, seed-1 and so on, and for the report.
        seeds: How many seeds, from 0, in the place of seed_everything. null is as OGB asks.
        collect: Train nothing: report the runs that are in --out, as from slurm/seeds.sbatch.
        rank: Train and test nothing: rank the configs of all runs beneath --out on validation.
        external_data: For the report: the data that you used beyond the dataset's own.
    """
    if out is None:
        raise InputError("leaderboard needs a folder for its runs and its report; add --out DIR.")
    if collect and rank:
        raise InputError("--collect reports one config's seeds, and --rank compares configs; give one of them.")
    folder = Path(out).expanduser()
    if collect or rank:
        _check_recorded_runs(folder, layers, "--collect" if collect else "--rank")
    settings = resolve(training_parser(), layers)
    if rank:
        write_ranking(folder)
        return
    if seeds is None:
        seeds = USUAL_SEEDS if collect else required_seeds(canonical_name(settings["data.dataset"]))
    check_count("--seeds", seeds)
    check_report_may_go_to(folder)
    paths = {seed: folder / f"seed-{seed}" for seed in range(seeds)}
    others = sorted(path.name for path in {*folder.glob("seed-*")} - {*paths.values()} if path.is_dir())
    if others:
        log.info("Left out, as --seeds is %d: %s", seeds, ", ".join(others))
    if collect:
        paths = {seed: path for seed, path in paths.items() if path.exists()}
        if not paths:
            raise InputError(f"{folder} holds none of seed-0 to seed-{seeds - 1}; give --out the folder that does.")
        log.info("Collecting %d runs, with the settings that they recorded.", len(paths))
    else:
        _check_trainable(settings)
        _run_seeds(layers, paths)
    write_report(folder, [_finished(seed, path) for seed, path in paths.items()], external_data)


def _run_seeds(layers: Layers, paths: dict[int, Path]) -> None:
    check_destination(paths[0])
    checkpoints = (latest_checkpoint(RunDirectory(path)) for path in paths.values())
    begun_with = next((hyperparameters(each.layer(training=True)) for each in checkpoints if each and each.step), None)
    plan, settings = plan_runs(layers, begun_with, paths.values(), StopRequests())
    for line in plan.notes:
        log.info(line)
    finished = [seed for seed, path in paths.items() if RunDirectory(path).read_status().get("finished")]
    for seed in finished:  # before hours go into the others
        _finished(seed, paths[seed]).check_same(hyperparameters(settings), plan.graph.store.fingerprint, "this command")
    smoothing = section_of(settings, "correct_and_smooth")
    recorded_smoothing = smoothing if smoothing.pop("enabled") else None
    for seed, path in paths.items():
        log.info("Seed %d: %s", seed, "already trained" if seed in finished else "training")
        own = settings | {"seed_everything": seed}
        if seed not in finished:
            _call("fit", own | {"trainer.default_root_dir": str(path.absolute())}, None)
        run = _finished(seed, path)
        for command in SPLIT_COMMANDS.values():
            with suppress(InputError):
                if run.result(command)["correct_and_smooth"] == recorded_smoothing:
                    continue
            _call(command, own, str(run.directory.best.absolute()))


def _call(command: str, settings: Settings, ckpt_path: str | None) -> None:
    devices = settings["trainer.devices"]
    alone = torch.cuda.device_count() <= 1 if devices == "auto" else names_one_device(devices)
    try:
        if not alone:
            _call_with_ranks(command, settings | {"ckpt_path": ckpt_path})
        elif command == "fit":
            with closing(StopRequests()) as requests:
                fit([settings], requests)
        else:
            getattr(evaluate, command)([settings], ckpt_path=ckpt_path)
    except Interrupted:
        log.info("Stopped in seed %d. The same command continues from there.", settings["seed_everything"])
        raise


def _call_with_ranks(command: str, settings: Settings) -> None:
    """In a process of its own, since Lightning starts ranks by running the process's command again.

    A request to stop is passed on, so that the run saves first.
    """
    received: list[int] = []

    def relay(signum: int, _: object) -> None:
        received.append(signum)
        if signum != signal.SIGINT:  # the terminal sends Ctrl-C to both, and a second would not let it save
            child.send_signal(signum)

    with tempfile.NamedTemporaryFile("w", suffix=".yaml", encoding="utf-8") as file:
        file.write(as_yaml(settings))
        file.flush()
        child = subprocess.Popen([sys.executable, "-m", "magna_scale", command, "--config", file.name])
        previous = {signum: signal.signal(signum, relay) for signum in STOP_SIGNALS}
        try:
            status = child.wait()
        finally:
            for signum, handler in previous.items():
                signal.signal(signum, handler)
    stops = received or [signum for signum in STOP_SIGNALS if status in (128 + signum, -signum)]
    if stops:
        raise Interrupted(stops[-1])
    if status:
        raise InputError(
            f"{command} of seed {settings['seed_everything']} ended with status {status}. Put right what it printed, "
            "and run this again; finished seeds are kept."
        )


def _finished(seed: int, path: Path) -> FinishedRun:
    run = FinishedRun(path)
    if run.seed != seed:
        raise InputError(f"{path} was trained with seed {run.seed}. Move it away, and train seed {seed} there.")
    return run


def _check_recorded_runs(folder: Path, layers: Layers, flag: str) -> None:
    for key in (key for layer in layers if not isinstance(layer, ConfigFile) for key in layer):
        if is_within(key, "correct_and_smooth"):
            raise InputError(
                f"{flag} reports the scores that the runs recorded, so --{key} has no effect. "
                f"To score them again, give their config in place of {flag}."
            )
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}; give --out the one that holds the runs.")


def _check_trainable(settings: Settings) -> None:
    trainer = section_of(settings, "trainer")
    if settings["data.evaluation"] != "exact":
        raise InputError("A leaderboard takes no sampled scores; set data.evaluation to exact.")
    if trainer["default_root_dir"] is not None:
        raise InputError("Each seed's run directory goes in --out; leave trainer.default_root_dir out.")
    if not saves_checkpoints(settings) or 0 in (trainer["limit_val_batches"], trainer["limit_test_batches"]):
        raise InputError("Each seed is chosen on validation and then tested; leave both on, and checkpoints too.")
    if launched_ranks() > 1:
        raise InputError(
            "leaderboard is one process, which starts trainer.devices ranks itself. "
            "Start it as one task, or submit slurm/seeds.sbatch and then use --collect."
        )
