"""The CPU benchmark: magna-scale and its peers on the same inputs and threads. Linux only.

    python benchmarks/cpu.py --root DATA --pyg PYG/bin/python --dgl DGL/bin/python

Each contender runs in a process of its own, and its results are checked against ours. A line gives the median time
and the range, the process's peak resident memory, and the time as a multiple of ours.
README.md has the method.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import cached_property
from pathlib import Path

import torch
import yaml
from contenders.harness import CHANNELS, HEADS, HOPS
from graphs import batch_edges

from magna_scale import MAGNA, GraphDataModule
from magna_scale.graph.partition import cached_parts, partition_path
from magna_scale.graph.store import Store
from magna_scale.settings.recipes import find_config

WORKS = ("operation", "step", "prepare", "neighbors", "clusters", "fit", "inference")
NETWORK = {"hidden_channels": HEADS * CHANNELS, "heads": HEADS, "hops": HOPS}
OURS, SPARSE, DGL, PYG = ("magna-scale", "ours"), ("torch.sparse", "plain"), ("DGL", "dgl"), ("PyG", "pyg")


class Benchmark:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder = args, folder
        self.store_dir = args.store_dir or folder / "stores"
        self.pythons = {"ours": sys.executable, "plain": sys.executable, "pyg": args.pyg, "dgl": args.dgl}

    def compare(self, title: str, contenders: list[tuple], inputs: dict | None = None, **job: object) -> None:
        """A contender is a label, a module of ``contenders``, and perhaps other work. The first is ours."""
        print(f"\n{title}", flush=True)
        job = {"threads": self.args.threads, "repeats": self.args.repeats, **job}
        job.update(inputs=self.folder / "inputs.pt", result=self.folder / "result.pt")
        torch.save(inputs, job["inputs"])
        environment = {**os.environ, "OMP_NUM_THREADS": str(job["threads"]), "DGLBACKEND": "pytorch"}
        ours = None
        for label, module, *work in contenders:
            if not (python := shutil.which(self.pythons[module] or "")):
                print(f"  {label:20}missing: name its Python with --{module}")
                continue
            described = json.dumps({**job, "work": work[0] if work else job["work"]}, default=str)
            command = [Path(python).absolute(), "-m", f"contenders.{module}", described]
            done = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{label} failed with status {done.returncode}:\n{done.stderr}")
            result = torch.load(job["result"], weights_only=True)
            ours = ours or result
            check_agreement(label, result, ours)
            print(f"  {label:20}{describe(result, ours)}", flush=True)

    def store(self, dataset: str) -> Store:
        return GraphDataModule(dataset, root=self.args.root, store_dir=self.store_dir).graph.store

    def arguments(self, recipe: str, store_dir: Path | None = None) -> list[str]:
        """Those of a command, with as many times fewer parts as the graphs are smaller."""
        sampler = settings(recipe, self.args.shrink)[0]
        folders = f"--data.root={self.args.root}", f"--data.store_dir={store_dir or self.store_dir}"
        return [f"--config={recipe}", *folders, *(f"--data.sampler.{key}={value}" for key, value in sampler.items())]

    @cached_property
    def products(self) -> dict:
        store, num_parts = self.store("ogbn-products"), settings("products/cluster", self.args.shrink)[0]["num_parts"]
        print(f"\n{store.summary()}")
        return {"store": store.path, "parts": parts_file(store, num_parts), "num_parts": num_parts}

    def batch(self, edges: int) -> tuple[str, dict]:
        nodes = 20_000 // self.args.shrink
        given = {"edge_index": batch_edges(nodes, edges // self.args.shrink), "x": torch.randn(nodes, 128)}
        return f"{nodes:,} nodes and {given['edge_index'].size(1):,} edges", given

    def operation(self) -> None:
        size, given = self.batch(280_000)
        given["value"], given["direction"] = torch.randn(2, len(given["x"]), HEADS, CHANNELS)
        given["src_score"], given["dst_score"] = torch.randn(2, len(given["x"]), HEADS)
        title = f"attention_diffusion, forward and backward, on {size}"
        self.compare(title, [OURS, DGL, PYG, SPARSE], given, work="operation")

    def step(self) -> None:
        network = {**NETWORK, "in_channels": 128, "num_layers": 2, "out_channels": 40, "share_weights": True}
        dense = "dense layers alone", "plain", "dense step"
        for edges, peers in [(280_000, [DGL, PYG, SPARSE, dense]), (990_000, [DGL, SPARSE])]:
            size, given = self.batch(edges)
            given.update(y=torch.randint(40, (len(given["x"]),)), weights=MAGNA(**network).state_dict())
            self.compare(f"Training step on {size}", [OURS, *peers], given, work="step", network=network)

    def prepare(self) -> None:
        fresh = self.folder / "stores"  # with --store-dir too, which may hold them already
        for title, recipe in [("Converting", "products/neighbor"), ("Partitioning", "products/cluster")]:
            self.compare(f"{title} ogbn-products", [OURS], work="prepare", arguments=self.arguments(recipe, fresh))
        self.compare("Reopening both", [OURS], work="reopen", root=self.args.root, **self.products)

    def neighbors(self) -> None:
        contenders = [OURS, ("GraphBolt", "dgl"), ("pyg-lib", "pyg")]
        for features in (False, True):
            title = f"Neighbor sampling on one thread, {'with features' if features else 'sampled edges only'}"
            self.compare(title, contenders, work="neighbors", features=features, threads=1, **self.products)

    def clusters(self) -> None:
        contenders = [OURS, ("ours, for training", "ours", "training clusters"), ("ClusterLoader", "pyg")]
        for fewer in (1, 10):  # a hundredth of the recipe's parts, and then of larger ones
            num_parts, batch_size = (max(self.products["num_parts"] // count, 1) for count in (fewer, 100 * fewer))
            job = {"store": self.products["store"], "num_parts": num_parts, "batch_size": batch_size}
            job["parts"] = parts_file(Store(job["store"]), num_parts)
            self.compare(f"Batches of {batch_size} of {num_parts:,} parts", contenders, work="clusters", **job)

    def fit(self) -> None:
        store = self.store("ogbn-arxiv")
        for recipe in (str(Path(__file__).with_name("arxiv-parts.yaml")), "arxiv/neighbor"):  # PyG has both samplers
            sampler, network = settings(recipe, self.args.shrink)
            network.update(in_channels=store.num_features, out_channels=store.num_classes)
            job = {"store": store.path, "sampler": sampler, "network": network, "arguments": self.arguments(recipe)}
            if "num_parts" in sampler:
                job.update(num_parts=sampler["num_parts"], parts=parts_file(store, sampler["num_parts"]))
            given = {"x": torch.randn(200, store.num_features), "edge_index": batch_edges(200, 2000)}
            given["weights"] = MAGNA(**network).state_dict()
            self.compare(f"A step of {Path(recipe).name} on {store.title}", [OURS, PYG], given, work="fit", **job)

    def inference(self) -> None:
        store = self.store("ogbn-products")
        for blocks, peers in [(1, [SPARSE]), (3, [])]:
            network = {**NETWORK, "in_channels": store.num_features, "out_channels": store.num_classes}
            network["num_layers"] = blocks
            job = {"work": "inference", "store": store.path, "network": network}
            title = f"Exact inference on {store.title}, blocks: {blocks}"
            self.compare(title, [OURS, *peers], {"weights": MAGNA(**network).state_dict()}, **job)


def settings(recipe: str, shrink: int) -> tuple[dict, dict]:
    """The arguments of a recipe's sampler and network."""
    config = yaml.safe_load(find_config(recipe).read_text())
    sampler = config["data"]["sampler"]["init_args"]
    if "num_parts" in sampler:
        sampler["num_parts"] = max(sampler["num_parts"] // shrink, sampler["batch_size"])
    return sampler, config["model"]["network"]["init_args"]


def parts_file(store: Store, num_parts: int) -> Path:
    cached_parts(store, num_parts)
    return partition_path(store, num_parts)


def check_agreement(label: str, result: dict, ours: dict) -> None:
    for index, tensor in enumerate(result["exact"]):
        expected = ours["exact"][index]
        if not (tensor - expected).norm() <= 2e-3 * expected.norm():
            sys.exit(
                f"Result {index} of {label} differs from ours by {(tensor - expected).norm() / expected.norm():.2g}."
            )
    torch.testing.assert_close(result["typical"], ours["typical"], rtol=0.1, atol=0)


def describe(result: dict, ours: dict) -> str:
    seconds = result["seconds"]
    median = statistics.median(seconds)
    spread = f"({min(seconds):.3f} to {max(seconds):.3f}, of {len(seconds)})" if len(seconds) > 1 else "(once)"
    ratio = median / statistics.median(ours["seconds"])
    facts = [f"{result['peak'] / 1e9:5.2f} GB", f"{ratio:5.2f}×", f"torch {result['torch']}", result["note"]]
    return f"{median:8.3f} s {spread:28}{'  '.join(facts)}".rstrip()


def main() -> None:
    def path(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--root", type=path, help="a folder with ogbn_arxiv and ogbn_products; nothing is downloaded")
    parser.add_argument("--pyg", help="the Python of an environment with torch-geometric and pyg-lib")
    parser.add_argument("--dgl", help="the Python of an environment with DGL")
    parser.add_argument("--only", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--store-dir", type=path, help="keep the stores here, for later runs")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5, help="timed runs after the warm-up; samplers get thrice that")
    parser.add_argument("--shrink", type=int, default=1, help="divide the batch's size and the part counts by this")
    args = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(args, Path(folder))
        for work in (work for work in WORKS if work in args.only):
            needed = {"operation": None, "step": None, "fit": "ogbn_arxiv"}.get(work, "ogbn_products")
            if needed and not (args.root and (args.root / needed / "raw").is_dir()):
                print(f"\n{work}: skipped, since --root names no folder that holds {needed}")
            else:
                getattr(benchmark, work)()


if __name__ == "__main__":
    main()
