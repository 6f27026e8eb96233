"""Accuracy out of the box: our defaults, ``tune``, and plain GCN and GraphSAGE, on the same splits and with times.

    python benchmarks/defaults/table.py DATA [--stand_in DIR] [--graphs NAME ...] [--methods NAME ...]

Each result is kept in --out, so a repeated command continues. It prints the table, and writes it to OUT/table.md.
"""

import argparse
import contextlib
import io
import json
import shutil
import statistics
import time
from functools import cache, partial
from pathlib import Path

import plain
import torch
from graphs import TITLES, load
from torch import Tensor
from torch_geometric.data import Data
from torchmetrics.functional.classification import binary_auroc

import magna_scale
from magna_scale import cli
from magna_scale.readers.datasets import open_store
from magna_scale.readers.pyg import DataSource

METHODS = "GCN", "GraphSAGE", "defaults", "tune"


def score(data: Data, mask: Tensor, probabilities: Tensor) -> float:
    """In percent: ROC-AUC for two classes, and otherwise accuracy."""
    rows, labels = probabilities[mask], data.y[mask]
    return 100 * float(
        binary_auroc(rows[:, 1], labels) if rows.size(1) == 2 else (rows.argmax(1) == labels).double().mean()
    )


def fit(data: Data, run: Path, seed: int, config: Path | None = None) -> Tensor:
    """From nothing, so that its time covers the conversion and all of the training."""
    shutil.rmtree(run, ignore_errors=True)
    keys = {"seed_everything": seed, "data.store_dir": run.parent / "stores", "trainer.enable_progress_bar": False}
    shutil.rmtree(keys["data.store_dir"], ignore_errors=True)
    with contextlib.redirect_stdout(io.StringIO()):
        return torch.tensor(magna_scale.fit(data, run, config, keys).predict().probabilities)


def search(data: Data, folder: Path, minutes: float) -> Path:
    best = folder / "search/best.yaml"
    if not best.exists():
        store = open_store(DataSource(data), folder / "search-store", True, True).path
        if status := cli.main(["tune", f"--data.dataset={store}", f"--minutes={minutes}", f"--out={best.parent}"]):
            raise SystemExit(status)
    return best


def measure(data: Data, method: str, seed: int, folder: Path, minutes: float) -> dict[str, float]:
    config = search(data, folder, minutes) if method == "tune" else None
    validate, start = partial(score, data, data.val_mask), time.perf_counter()
    torch.manual_seed(seed)
    run = folder / f"{method}-{seed}"
    probabilities = plain.train(method, data, validate) if method in plain.LAYERS else fit(data, run, seed, config)
    seconds = time.perf_counter() - start
    return {
        "validation": validate(probabilities),
        "test": score(data, data.test_mask, probabilities),
        "seconds": seconds,
    }


def cell(files: list[Path], split: str) -> str:
    if not all(file.exists() for file in files):
        return ""
    results = [json.loads(file.read_text()) for file in files]
    scores, seconds = ([result[key] for result in results] for key in (split, "seconds"))
    deviation = f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else ""
    return f"{statistics.mean(scores):.1f}{deviation}, {statistics.mean(seconds):.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the public graphs; see graphs.py")
    parser.add_argument("--stand_in", type=Path, help="the folder that holds the stand-in's ogbn_arxiv")
    parser.add_argument("--graphs", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS[:3])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=30, help="of each search")
    parser.add_argument("--split", choices=["validation", "test"], default="test", help="the one that the table shows")
    parser.add_argument("--out", type=Path, default=Path("runs/defaults"))
    options = parser.parse_args()
    if "arxiv" in options.graphs and not (options.stand_in and (options.stand_in / "ogbn_arxiv").is_dir()):
        parser.error("give the folder that holds ogbn_arxiv as --stand_in, or name other --graphs")
    out = options.out.absolute()

    def files(graph: str, method: str) -> list[Path]:
        return [out / graph / f"{method}-{seed}.json" for seed in range(options.seeds)]

    for graph in options.graphs:
        data = cache(partial(load, graph, options.data, options.stand_in, out / "stores"))
        (out / graph).mkdir(parents=True, exist_ok=True)
        for method in options.methods:
            for seed, file in enumerate(files(graph, method)):
                if not file.exists():
                    result = measure(data(), method, seed, out / graph, options.minutes)
                    file.with_suffix(".tmp").write_text(json.dumps(result))
                    file.with_suffix(".tmp").replace(file)
                    print(
                        f"{graph}/{file.stem}: validation {result['validation']:.2f}, {result['seconds']:.0f} s",
                        flush=True,
                    )

    rows = [["Graph", *METHODS], ["---"] * (len(METHODS) + 1)]
    rows += [
        [TITLES[graph], *(cell(files(graph, each), options.split) for each in METHODS)] for graph in options.graphs
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    (out / "table.md").write_text(table, encoding="utf-8")
    print(f"\n{table}")


if __name__ == "__main__":
    main()
