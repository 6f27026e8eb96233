"""The time from a command's start to a validation accuracy on ogbn-arxiv, for our runs and the peers' own examples.

    python benchmarks/time_to_accuracy.py --root DIR --pyg PYG/bin/python --dgl DGL/bin/python
    python benchmarks/time_to_accuracy.py --root DIR --runs 'arxiv/cluster --trainer.max_epochs 4' --seeds 1

Each run is a new process, and the contenders take turns. First, untimed, ours take one step, which converts and
partitions the graph and compiles the kernels, and the peers import their libraries. The table gives medians over the
seeds, and their range.
"""

import argparse
import os
import re
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from magna_scale import GraphDataModule

HERE = Path(__file__).resolve().parent
NETWORKS = ("GraphSAGE", "GAT")
VALIDATION = re.compile(r"Step \d+: validation accuracy .* ([\d.]+)%")


class Run(NamedTuple):
    validations: list[tuple[float, float]]  # the seconds, and the accuracy in percent
    seconds: float
    peak: int  # the resident bytes of the largest process
    stopped: bool  # by the time limit

    def seconds_to(self, accuracy: float) -> float | None:
        return next((seconds for seconds, reached in self.validations if reached >= accuracy), None)

    @property
    def best(self) -> float | None:
        return max((accuracy for _, accuracy in self.validations), default=None)


class Contender(NamedTuple):
    label: str
    command: Callable[[int], list]  # of a seed
    folder: Path
    seeds: int


def watch(command: list, folder: Path, limit: float) -> Run:
    start, validations = time.monotonic(), []
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        timer = threading.Timer(limit, os.kill, [process.pid, signal.SIGTERM])
        timer.daemon = True
        timer.start()
        for line in process.stdout:
            if (found := VALIDATION.match(line)) and (seconds := time.monotonic() - start) <= limit:
                validations.append((seconds, float(found[1])))
                print(f"{seconds:6.0f} s  {line}", end="", file=sys.stderr, flush=True)
        timer.cancel()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - start
    if status and seconds < limit:
        sys.exit(f"{shlex.join(map(str, command))} failed with status {os.waitstatus_to_exitcode(status)}.")
    return Run(validations, min(seconds, limit), 1024 * usage.ru_maxrss, seconds >= limit)


def ours(label: str, flags: str, checkout: Path, args: argparse.Namespace, scratch: Path) -> Contender:
    """Python takes the package from the folder that it starts in."""
    recipe, *overrides = shlex.split(flags)
    recipe = Path(recipe).absolute() if Path(recipe).is_file() else recipe
    stores = args.store_dir if checkout == HERE.parent else scratch / "stores"  # another version has another format
    given = [
        f"--config={recipe}",
        "--data.dataset=ogbn-arxiv",
        f"--data.root={args.root}",
        f"--data.store_dir={stores}",
    ]
    given += overrides

    def command(seed: int) -> list:
        run = f"--trainer.default_root_dir={tempfile.mkdtemp(dir=scratch)}", "--trainer.enable_progress_bar=false"
        return [sys.executable, "-m", "magna_scale", "fit", *given, f"--seed_everything={seed}", *run]

    subprocess.run([*command(0), "--trainer.max_steps=1"], cwd=checkout, stdout=sys.stderr, check=True)
    return Contender(label, command, checkout, args.seeds)


def peer(library: str, network: str, python: Path, store: Path, seeds: int) -> Contender:
    command = [python, "-m", f"contenders.{library.lower()}_examples", network, store]
    subprocess.run([*command, "--help"], cwd=HERE, stdout=subprocess.DEVNULL, check=True)
    return Contender(f"{network} in {library}", lambda seed: [*command, f"--seed={seed}"], HERE, seeds)


def cell(values: list[float | None], unit: str, digits: int = 0) -> str:
    known = [value for value in values if value is not None]
    if not known:
        return "Not reached"
    spread = f" ({min(known):.{digits}f}–{max(known):.{digits}f})" * (len(known) > 1)
    missing = f", in {len(known)} of {len(values)} runs" * (len(known) < len(values))
    return f"{statistics.median(known):.{digits}f}{unit}{spread}{missing}"


def row(label: str, runs: list[Run], accuracy: float) -> str:
    cells = [
        label,
        cell([run.seconds_to(accuracy) for run in runs], " s"),
        cell([run.best for run in runs], "", 2),
        cell([None if run.best is None else run.seconds_to(run.best) for run in runs], " s"),
        cell([run.seconds for run in runs], " s") + ", stopped" * any(run.stopped for run in runs),
        f"{max(run.peak for run in runs) / 1e9:.1f} GB",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    def path(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--root", type=path, required=True, help="the folder that holds ogbn_arxiv")
    parser.add_argument("--runs", nargs="+", default=["arxiv/cluster", "arxiv/neighbor"], help="configs, with flags")
    parser.add_argument("--other", nargs=2, metavar=("CHECKOUT", "RUN"), help="a run of another version of ours")
    parser.add_argument("--pyg", type=path, help="the Python of an environment with torch-geometric and pyg-lib")
    parser.add_argument("--dgl", type=path, help="the Python of an environment with DGL")
    parser.add_argument("--store-dir", type=path, default=path("stores"))
    parser.add_argument("--accuracy", type=float, default=84.7, help="in percent")
    parser.add_argument("--minutes", type=float, default=10, help="a run is stopped after this long")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seeds", type=int, default=1)
    args = parser.parse_args()
    if not (args.root / "ogbn_arxiv").is_dir():
        parser.error(f"{args.root} holds no ogbn_arxiv, and nothing is downloaded here")
    with tempfile.TemporaryDirectory() as scratch:
        contenders = [ours(f"`{flags}`", flags, HERE.parent, args, Path(scratch)) for flags in args.runs]
        if args.other:
            checkout, flags = path(args.other[0]), args.other[1]
            contenders.append(ours(f"`{flags}` in {checkout.name}", flags, checkout, args, Path(scratch)))
        store = GraphDataModule("ogbn-arxiv", root=args.root, store_dir=args.store_dir).graph.store
        for library, python in [("PyG", args.pyg), ("DGL", args.dgl)]:
            if python:
                contenders += [peer(library, network, python, store.path, args.peer_seeds) for network in NETWORKS]
        runs: dict[str, list[Run]] = {contender.label: [] for contender in contenders}
        for seed in range(max(args.seeds, args.peer_seeds)):
            for label, command, folder, seeds in contenders:
                if seed < seeds:
                    print(f"{label}, seed {seed}", file=sys.stderr, flush=True)
                    runs[label].append(watch(command(seed), folder, 60 * args.minutes))
    print(f"On {store.title}:\n")
    print(f"| Run | Time to {args.accuracy}% | Best validation | Time to its best | Whole run | Peak resident |")
    print("|---" * 6 + "|")
    print("\n".join(row(label, its_runs, args.accuracy) for label, its_runs in runs.items()))


if __name__ == "__main__":
    main()
