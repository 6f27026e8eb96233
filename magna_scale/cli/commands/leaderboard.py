"""``magna-scale leaderboard``: training and scoring each seed that needs it.

Each command gets a process of its own, because Lightning starts ranks by running the process's command again.
"""

import logging
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import yaml

from magna_scale.cli.choosing import follow_the_graph, keep_choices
from magna_scale.cli.trainer_config import TrainerConfig
from magna_scale.errors import InputError, check_count
from magna_scale.formats.results import check_destination
from magna_scale.formats.run_directory import RunDirectory
from magna_scale.job.signals import STOP_SIGNALS, Interrupted
from magna_scale.settings.roles import hyperparameters
from magna_scale.training.allocation import launched_ranks
from magna_scale.training.resuming import has_trained, keep_earlier_store
from magna_scale.workflows.leaderboard.ranking import write_ranking
from magna_scale.workflows.leaderboard.report import USUAL_SEEDS, check_report_may_go_to, required_seeds, write_report
from magna_scale.workflows.leaderboard.runs import SPLIT_COMMANDS, FinishedRun

log = logging.getLogger(__name__)


def leaderboard(config: TrainerConfig) -> None:
    options = config.config
    if options.out is None:
        raise InputError("leaderboard needs a folder for its runs and its report; add --out DIR.")
    if options.collect and options.rank:
        raise InputError("--collect reports one config's seeds, and --rank compares configs; give one of them.")
    seeds = options.seeds
    if seeds is None:
        seeds = USUAL_SEEDS if options.collect else required_seeds(config.data.dataset)
    check_count("--seeds", seeds)
    out = Path(options.out).expanduser()
    if (options.collect or options.rank) and not out.is_dir():
        raise InputError(f"There is no folder {out}; give --out the one that holds the runs.")
    if options.rank:
        write_ranking(out)
        return
    check_report_may_go_to(out)
    paths = {seed: out / f"seed-{seed}" for seed in range(seeds)}
    if others := sorted(path.name for path in {*out.glob("seed-*")} - {*paths.values()} if path.is_dir()):
        log.info("Left out, as --seeds is %d: %s", seeds, ", ".join(others))
    if options.collect:
        paths = {seed: path for seed, path in paths.items() if path.exists()}
        if not paths:
            raise InputError(f"{out} holds none of seed-0 to seed-{seeds - 1}; give --out the folder that does.")
        log.info("Collecting %d runs, with the settings that they recorded.", len(paths))
    else:
        _run_seeds(config, paths)
    write_report(out, [_finished(seed, path) for seed, path in paths.items()], options.external_data)


def _run_seeds(config: TrainerConfig, paths: dict[int, Path]) -> None:
    _check_trainable(config)
    check_destination(paths[0])
    earlier_store = keep_earlier_store(paths.values(), config.data)
    begun = (path for path in paths.values() if has_trained(RunDirectory(path)))
    chosen, reasons = follow_the_graph(config, next(begun, None))
    for line in reasons:
        log.info(line)
    settings, store = config.settings(), config.data.graph.store
    settings["data"] |= earlier_store
    finished = {seed for seed, path in paths.items() if RunDirectory(path).read_status().get("finished")}
    for seed in sorted(finished):  # before hours go into the others
        _finished(seed, paths[seed]).check_same(hyperparameters(settings), store.fingerprint, "this command")
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", encoding="utf-8") as file:
        yaml.safe_dump(settings, file)
        file.flush()
        for seed, path in paths.items():
            log.info("Seed %d: %s", seed, "already trained" if seed in finished else "training")
            flags = f"--config={file.name}", f"--seed_everything={seed}"
            if seed not in finished:
                keep_choices(path, chosen)
                _call(seed, "fit", *flags, f"--trainer.default_root_dir={path.absolute()}")
            run = _finished(seed, path)
            for command in SPLIT_COMMANDS.values():
                with suppress(InputError):
                    if run.result(command)["correct_and_smooth"] == config.smoothing_settings():
                        continue
                _call(seed, command, *flags, f"--ckpt_path={run.directory.best.absolute()}")


def _finished(seed: int, path: Path) -> FinishedRun:
    run = FinishedRun(path)
    if run.seed != seed:
        raise InputError(f"{path} was trained with seed {run.seed}. Move it away, and train seed {seed} there.")
    return run


def _check_trainable(config: TrainerConfig) -> None:
    trainer = config.config.trainer
    if config.config.data.evaluation != "exact":
        raise InputError("A leaderboard takes no sampled scores; set data.evaluation to exact.")
    if trainer.default_root_dir is not None:
        raise InputError("Each seed's run directory goes in --out; leave trainer.default_root_dir out.")
    if not config.saves_checkpoints or 0 in (trainer.limit_val_batches, trainer.limit_test_batches):
        raise InputError("Each seed is chosen on validation and then tested; leave both on, and checkpoints too.")
    if launched_ranks() > 1:
        raise InputError(
            "leaderboard is one process, which starts trainer.devices ranks itself. "
            "Start it as one task, or submit slurm/seeds.sbatch and then use --collect."
        )


def _call(seed: int, command: str, *flags: str) -> None:
    """Run a command to its end. A request to stop is passed on, so that the run saves first."""
    received: list[int] = []
    with subprocess.Popen([sys.executable, "-m", "magna_scale", command, *flags]) as child:

        def relay(signum: int, _: object) -> None:
            received.append(signum)
            if signum != signal.SIGINT:  # the terminal sends Ctrl-C to both, and a second would not let it save
                child.send_signal(signum)

        previous = {signum: signal.signal(signum, relay) for signum in STOP_SIGNALS}
        try:
            status = child.wait()
        finally:
            for signum, handler in previous.items():
                signal.signal(signum, handler)
    if stops := received or [signum for signum in STOP_SIGNALS if status in (128 + signum, -signum)]:
        log.info("Stopped in seed %d. The same command continues from there.", seed)
        raise Interrupted(stops[-1])
    if status:
        raise InputError(
            f"{command} of seed {seed} ended with status {status}. Put right what it printed, and run this again; "
            "finished seeds are kept."
        )
