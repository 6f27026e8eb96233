"""Scores out of the box: our defaults and ``tune`` beside plain networks, a linear model and boosted trees.

    python benchmarks/defaults/table.py DATA [--stand_in DIR] [--graphs NAME ...] [--methods NAME ...]

Each result is kept in --out, so a repeated command continues. It prints the table, and writes it to OUT/table.md.
"""

import argparse
import contextlib
import json
import shutil
import statistics
import time
from functools import partial
from pathlib import Path

import handmade
import numpy as np
import plain
import torch
from graphs import SPLITS, TITLES, Job, load, split
from sklearn import metrics
from torch import Tensor
from torch_geometric.data import Data

import magna_scale
from magna_scale import GraphDataModule, cli
from magna_scale.settings.keys import section_of

METHODS = *plain.LAYERS, *handmade.METHODS, "defaults", "tune"


def score(metric: str, data: Data, mask: Tensor, estimates: Tensor) -> float:
    """In percent, by scikit-learn. With several labels, it is the mean over those that the nodes have."""
    nodes = mask.nonzero()[:, 0]
    rows = estimates[nodes].numpy()
    labels = data.y[nodes].numpy()
    if metric == "accuracy":
        return 100 * metrics.accuracy_score(labels, rows.argmax(1))
    compute = getattr(metrics, f"{metric}_score")
    if labels.ndim == 1:
        return 100 * compute(labels, rows[:, -1])
    return 100 * statistics.fmean(compute(each, own) for each, own in zip(labels.T, rows.T, strict=True) if each.any())


def data_module(job: Job, stores: Path) -> GraphDataModule:
    keys = job.keys or {}
    tables = magna_scale.Tables(**section_of(keys, "data.tables"))
    options = {"task": keys.get("data.task"), "tables": tables, "store_dir": stores}
    if isinstance(job.graph, Path):
        return GraphDataModule(job.graph, **options)
    return GraphDataModule.from_data(job.graph, **options)


def as_data(job: Job, stores: Path) -> Data:
    """Tables as we read and scale them, so that all methods have the same columns and split."""
    if isinstance(job.graph, Data):
        return job.graph
    graph = data_module(job, stores).graph
    data = graph.to_data()
    listed = torch.from_numpy(graph.store.direction != 1)
    data.edge_index = data.edge_index[:, listed]
    data.x = graph.scaler.nodes(data.x) if graph.num_features else None
    data.edge_attr = None if data.edge_attr is None else graph.scaler.edges(data.edge_attr)[listed]
    return split(data, list(graph.store.splits.values()))


def fit(job: Job, run: Path, seed: int, config: Path | None) -> Tensor:
    """From nothing, so that its time covers the conversion and all of the training."""
    shutil.rmtree(run, ignore_errors=True)
    keys = {"seed_everything": seed, "data.store_dir": run.parent / "stores", "trainer.enable_progress_bar": False}
    shutil.rmtree(keys["data.store_dir"], ignore_errors=True)
    with run.with_suffix(".log").open("w") as log, contextlib.redirect_stdout(log):
        result = magna_scale.fit(job.graph, run, config, keys | (job.keys or {})).predict()
    estimates = result.predictions if result.probabilities is None else result.probabilities
    return torch.tensor(np.reshape(estimates, (len(estimates), -1)))


def search(job: Job, folder: Path, minutes: float) -> Path:
    best = folder / "search/best.yaml"
    if not best.exists():
        store = data_module(job, folder / "search-store").graph.store.path
        status = cli.main(["tune", f"--data.dataset={store}", f"--minutes={minutes}", f"--out={best.parent}"])
        if status:
            raise SystemExit(status)
    return best


def measure(graph: str, method: str, seed: int, options: argparse.Namespace) -> dict[str, float]:
    """The race has a seed of its own, so later seeds on the same split take what it chose for the first."""
    folder = options.out / graph
    job = load(graph, options.data, options.stand_in, options.out / "stores", seed)
    data = as_data(job, options.out / "stores")
    config = search(job, folder, options.minutes) if method == "tune" else None
    if method == "defaults" and seed and graph not in SPLITS:
        config = folder / "defaults-0/config.yaml"
    validate = partial(score, job.metric, data, data.val_mask)
    start = time.process_time()
    torch.manual_seed(seed)
    if method in plain.LAYERS:
        estimates = plain.train(method, data, validate)
    elif method in handmade.METHODS:
        estimates = handmade.train(method, data, validate)
    else:
        estimates = fit(job, folder / f"{method}-{seed}", seed, config)
    seconds = time.process_time() - start
    return {
        "validation": validate(estimates),
        "test": score(job.metric, data, data.test_mask, estimates),
        "seconds": seconds,
    }


def cell(files: list[Path], name: str, timed: bool) -> str:
    if not all(file.exists() for file in files):
        return ""
    results = [json.loads(file.read_text()) for file in files]
    scores = [result[name] for result in results]
    deviation = f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else ""
    seconds = f", {results[0]['seconds']:.0f} s" if timed else ""
    return f"{statistics.mean(scores):.1f}{deviation}{seconds}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the public graphs; see graphs.py")
    parser.add_argument("--stand_in", type=Path, help="the folder that holds the stand-in's ogbn_arxiv")
    parser.add_argument("--graphs", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS[:-1])
    parser.add_argument("--seeds", type=int, default=3, help="of each network")
    parser.add_argument("--minutes", type=float, default=30, help="of each search")
    parser.add_argument("--split", choices=["validation", "test"], default="test", help="the one that the table shows")
    parser.add_argument("--out", type=Path, default=Path("runs/defaults"))
    options = parser.parse_args()
    if "arxiv" in options.graphs and not (options.stand_in and (options.stand_in / "ogbn_arxiv").is_dir()):
        parser.error("give the folder that holds ogbn_arxiv as --stand_in, or name other --graphs")
    options.out = options.out.absolute()

    def files(graph: str, method: str) -> list[Path]:
        runs = SPLITS.get(graph, 1 if method in handmade.METHODS else options.seeds)
        return [options.out / graph / f"{method}-{seed}.json" for seed in range(runs)]

    for graph in options.graphs:
        (options.out / graph).mkdir(parents=True, exist_ok=True)
        for method in options.methods:
            for seed, file in enumerate(files(graph, method)):
                if not file.exists():
                    result = measure(graph, method, seed, options)
                    file.with_suffix(".tmp").write_text(json.dumps(result))
                    file.with_suffix(".tmp").replace(file)
                    line = f"{graph}/{file.stem}: validation {result['validation']:.2f}, {result['seconds']:.0f} s"
                    print(line, flush=True)

    rows = [["Graph", *METHODS], ["---"] * (len(METHODS) + 1)]
    for graph in options.graphs:
        rows.append([TITLES[graph], *(cell(files(graph, each), options.split, each == "defaults") for each in METHODS)])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    (options.out / "table.md").write_text(table, encoding="utf-8")
    print(f"\n{table}")


if __name__ == "__main__":
    main()
