"""The defaults on numeric targets and on several labels.

    python benchmarks/defaults/targets.py DATA {income,education,unemployment,election,humloc}... [--split validate]

DATA holds us_county/nodes_2012.csv and edges.csv, and humloc/features.csv, labels.csv, edge_list.csv and split.npz.
"""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np
import plain
import torch
from torch_geometric.data import Data
from torchmetrics.functional.classification import multilabel_average_precision

import magna_scale
from magna_scale.cli import main as magna_scale_command

QUIET = {"trainer.enable_progress_bar": False}


def scores(graph: Path | Data, overrides: dict[str, object], split: str, metric: str) -> list[float]:
    """Without Correct & Smooth, and with it."""
    found = []
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        magna_scale.fit(graph, run_dir=f"{folder}/run", overrides=QUIET | overrides | {"data.store_dir": folder})
        for enabled in ("false", "true"):
            flags = f"--ckpt_path={folder}/run/checkpoints/best.ckpt", f"--correct_and_smooth.enabled={enabled}"
            assert magna_scale_command([split, *flags]) == 0
            found.append(json.loads(Path(folder, "run", f"{split}.json").read_text())[metric])
    return found


def counties(data: Path, target: str, split: str, seeds: int) -> None:
    """Each seed has another 60/20/20 split. The votes would give the election away."""
    tables = {"label_column": target, "ignore_columns": ["dem", "gop"], "directed": False}
    keys = {f"data.tables.{key}": value for key, value in tables.items()} | {"data.task": "regression"}
    runs = [scores(data / "us_county", keys | {"data.tables.split_seed": seed}, split, "r2") for seed in range(seeds)]
    show(f"{target}, R²", runs)


def humloc(data: Path, split: str, seeds: int) -> None:
    x, y = (
        torch.tensor(np.loadtxt(data / f"humloc/{name}.csv", delimiter=",")).float() for name in ("features", "labels")
    )
    edges = torch.tensor(np.loadtxt(data / "humloc/edge_list.csv", delimiter=",", skiprows=1))
    graph = Data(x, edges[:, :2].T.long(), y=y)
    for name, nodes in np.load(data / "humloc/split.npz").items():
        graph[f"{name}_mask"] = torch.isin(torch.arange(len(x)), torch.tensor(nodes))

    def precision(probabilities: torch.Tensor, mask: torch.Tensor = graph.val_mask) -> float:
        each = multilabel_average_precision(probabilities[mask], y[mask].long(), y.size(1), average=None)
        return float(each[y[mask].sum(0) > 0].mean())

    runs = []
    for seed in range(seeds):
        torch.manual_seed(seed)
        runs.append(
            [precision(plain.train("GCN", graph, precision), graph[{"test": "test_mask"}.get(split, "val_mask")])]
        )
    show("HumLoc, average precision, GCN", runs)
    for title, edge_attr in [("without edge features", None), ("with them", edges[:, 2:].float())]:
        graph.edge_attr = edge_attr
        keys = [{"data.task": "multilabel", "seed_everything": seed} for seed in range(seeds)]
        show(f"HumLoc, average precision, {title}", [scores(graph, each, split, "average_precision") for each in keys])


def show(title: str, runs: list[list[float]]) -> None:
    cells = (f"{statistics.fmean(each):.3f} ± {statistics.stdev(each):.3f}" for each in zip(*runs, strict=True))
    print(f"{title}: {'; with Correct & Smooth '.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--split", choices=["validate", "test"], default="test")
    parser.add_argument("--seeds", type=int, help="10 for the counties, and 5 for HumLoc")
    args = parser.parse_args()
    for name in args.names:
        if name == "humloc":
            humloc(args.data, args.split, args.seeds or 5)
        else:
            counties(args.data, name, args.split, args.seeds or 10)


if __name__ == "__main__":
    main()
