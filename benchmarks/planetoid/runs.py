"""Many short runs of ``magna-scale``, one a core. Each result is kept in a file, and a kept one is not run again."""

import argparse
import contextlib
import hashlib
import io
import json
import multiprocessing
import os
import shlex
import signal
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from magna_scale import cli
from magna_scale.settings.recipes import find_config

DATASETS = {"cora": "Cora", "citeseer": "CiteSeer", "pubmed": "PubMed"}
Result = dict[str, float]  # validation, test, epochs and CPU seconds


class Setting(NamedTuple):
    recipe: str
    keys: dict[str, Any]
    seeds: range


class Runner:
    """Flags that a script does not know, such as ``--data.root``, go to every ``fit``."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        parser.allow_abbrev, parser.formatter_class = False, argparse.RawDescriptionHelpFormatter
        parser.add_argument("--out", type=Path, default=Path("runs/planetoid"), help="where results are kept")
        parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)), help="runs at a time")
        self.options, self.flags = parser.parse_known_args()
        os.environ["OMP_NUM_THREADS"] = "1"
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # dying at once would leave the workers waiting
        self.pool = ProcessPoolExecutor(self.options.workers, multiprocessing.get_context("spawn"))
        (self.options.out / "results").mkdir(parents=True, exist_ok=True)

    def run(self, settings: list[Setting]) -> list[list[Result]]:
        """For each setting, a result for each of its seeds."""
        jobs = [[self._job(setting, seed) for seed in setting.seeds] for setting in settings]
        missing = {file: flags for group in jobs for file, flags in group if not file.exists()}
        try:
            for line in self.pool.map(_train, missing, missing.values()):
                print(line, flush=True)
        except BaseException:
            self.pool.shutdown(cancel_futures=True)
            raise
        return [[json.loads(file.read_text()) for file, _ in group] for group in jobs]

    def _job(self, setting: Setting, seed: int) -> tuple[Path, list[str]]:
        keys = {**setting.keys, "seed_everything": seed}
        flags = [*(f"--{key}={value}" for key, value in sorted(keys.items())), *self.flags]
        identity = json.dumps([yaml.safe_load(find_config(setting.recipe).read_text()), flags], sort_keys=True)
        name = hashlib.sha256(identity.encode()).hexdigest()[:16]
        return self.options.out / "results" / f"{name}.json", [f"--config={setting.recipe}", *flags]


def mean_and_deviation(results: list[Result], split: str) -> tuple[float, float]:
    """In percent. The deviation is the unbiased one, and 0 for one seed."""
    scores = [100 * result[split] for result in results]
    return statistics.mean(scores), statistics.stdev(scores) if len(scores) > 1 else 0.0


def _train(file: Path, flags: list[str]) -> str:
    start, quiet = time.process_time(), ["--trainer.enable_progress_bar=false", "--trainer.devices=1"]
    with tempfile.TemporaryDirectory() as run:
        _command("fit", *flags, *quiet, f"--trainer.default_root_dir={run}")
        status = json.loads(Path(run, "run.json").read_text())
        result = {"validation": status["best"]["accuracy"], "epochs": status["epochs"]}
        _command("test", f"--ckpt_path={run}/checkpoints/best.ckpt", *quiet)
        result["test"] = json.loads(Path(run, "test.json").read_text())["accuracy"]
    result["seconds"] = time.process_time() - start
    file.with_suffix(".tmp").write_text(json.dumps({**result, "flags": flags}))
    file.with_suffix(".tmp").replace(file)
    return f"{result['validation']:.1%} in {result['epochs']} epochs, {result['seconds']:.0f} s: {shlex.join(flags)}"


def _command(*arguments: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if status := cli.main(list(arguments)):
            raise SystemExit(status)
