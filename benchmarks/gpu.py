"""The GPU benchmark, on generated graphs: no download, and no accuracy.

    python benchmarks/gpu.py [--precision bf16-mixed]

The operation and a training step are timed in float32 against two peers, after checking that all three agree. Then
come an epoch and exact inference at the sizes of ogbn-arxiv and ogbn-products.
"""

import argparse
import copy
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from contenders.harness import ALPHA, CHANNELS, HEADS, HOPS
from contenders.sparse import GatherScatter, SparseProducts
from graphs import batch_edges, heavy_tailed_edges
from pytorch_lightning import Callback, Trainer
from torch import Tensor

from magna_scale import MAGNA, Adjacency, GraphDataModule, NeighborSampler, NodeClassifier, attention_diffusion
from magna_scale.graph.scratch import Scratch
from magna_scale.graph.source import SPLITS, RawGraph

# Nodes, edges in the file, features, classes, training nodes, and targets in a batch.
SIZES = {
    "arxiv": (169_343, 1_166_243, 128, 40, 90_941, 4096),
    "products": (2_449_029, 61_859_140, 100, 47, 196_615, 1024),
}


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def watch_memory(device: torch.device) -> Callable[[], str]:
    """A function that states the peak that torch has allocated since, beyond what it held."""
    if device.type != "cuda":
        return lambda: "memory not measured"
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return lambda: f"{(torch.cuda.max_memory_allocated() - before) / 1e9:.2f} GB"


def compare(title: str, works: dict[str, Callable[[], list[Tensor]]], device: torch.device) -> None:
    print(f"\n{title}: median and range of 20, after 3 warm-ups")
    expected, ours = None, None
    for name, work in works.items():
        result = work()
        expected = expected or result
        torch.testing.assert_close(result, expected, rtol=2e-3, atol=2e-3)
        peak, times = watch_memory(device), []
        for _ in range(23):
            start = clock(device)
            work()
            times.append(1e3 * (clock(device) - start))
        median, spread = statistics.median(times[3:]), f"{min(times[3:]):.2f} to {max(times[3:]):.2f}"
        ours = ours or median
        print(f"  {name:34}{median:9.2f} ms ({spread}), {median / ours:.1f}× ours, {peak()}")


def operation_and_step(device: torch.device, shrink: int) -> None:
    nodes = 20_000 // shrink
    edge_index = batch_edges(nodes, 280_000 // shrink).to(device)
    adjacency = Adjacency(edge_index, nodes)
    peers = [peer(edge_index, nodes, HEADS) for peer in (GatherScatter, SparseProducts)]
    shapes = (nodes, HEADS, CHANNELS), (nodes, HEADS), (nodes, HEADS)
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    direction = torch.randn_like(leaves[0])

    def operation(function: Callable[..., Tensor]) -> list[Tensor]:
        out = function(*leaves, hops=HOPS, alpha=ALPHA)
        return [out.detach(), *torch.autograd.grad(out, leaves, direction)]

    functions = {"magna-scale": partial(attention_diffusion, edge_index=adjacency), **{p.name: p for p in peers}}
    title = f"Operation, forward and backward, on {nodes:,} nodes and {adjacency.num_edges:,} edges"
    compare(title, {name: partial(operation, function) for name, function in functions.items()}, device)

    x, y = torch.randn(nodes, 128, device=device), torch.randint(40, (nodes,), device=device)
    template = MAGNA(128, HEADS * CHANNELS, 2, 40, share_weights=True, add_self_loops=False).to(device)

    def stepper(peer: GatherScatter | None) -> Callable[[], list[Tensor]]:
        network = copy.deepcopy(template)
        optimizer = torch.optim.AdamW(network.parameters(), 1e-4)
        for block in network.blocks if peer else []:
            block.conv.propagate = lambda value, src, dst, *_: (peer(value, src, dst, HOPS, ALPHA), None)

        def step() -> list[Tensor]:
            optimizer.zero_grad()
            logits = network(x, adjacency)
            torch.nn.functional.cross_entropy(logits, y).backward()
            optimizer.step()
            return [logits.detach(), *(parameter.grad for parameter in network.parameters())]

        return step

    steps = {"magna-scale": stepper(None), **{peer.name: stepper(peer) for peer in peers}}
    compare("Training step of 2 blocks of width 256 on that graph", steps, device)


class Generated:
    """A source of one of SIZES, with random features and labels."""

    def __init__(self, name: str, shrink: int) -> None:
        self.name, self.shrink = name, shrink

    def download(self) -> None:
        pass

    def signature(self) -> list[object]:
        return [self.shrink]

    def read(self, scratch: Scratch) -> RawGraph:
        nodes, edges, features, classes, train, _ = SIZES[self.name]
        nodes, edges, train = nodes // self.shrink, edges // self.shrink, train // self.shrink
        random = np.random.default_rng(0)
        return RawGraph(
            features=random.standard_normal((nodes, features), np.float32),
            labels=random.integers(classes, size=nodes),
            edges=heavy_tailed_edges(nodes, edges),
            splits=dict(zip(SPLITS, np.split(random.permutation(nodes), [train, train * 6 // 5]), strict=True)),
            num_classes=classes,
            directed=False,
            origin={},
            stand_in=True,
        )


class EpochTimer(Callback):
    """Times the latest epoch. All that the host does between two steps counts as waiting for a batch."""

    def on_train_epoch_start(self, trainer: Trainer, module: NodeClassifier) -> None:
        self.start = self.idle_since = clock(module.device)
        self.waited = 0.0

    def on_train_batch_start(self, *_: object) -> None:
        self.waited += time.perf_counter() - self.idle_since

    def on_train_batch_end(self, *_: object) -> None:
        self.idle_since = time.perf_counter()

    def on_train_epoch_end(self, trainer: Trainer, module: NodeClassifier) -> None:
        self.seconds = clock(module.device) - self.start


def epoch_and_inference(name: str, device: torch.device, shrink: int, precision: str, folder: Path) -> None:
    data = GraphDataModule(store_dir=folder, sampler=NeighborSampler([5, 3], SIZES[name][-1]))
    data.source = Generated(name, shrink)
    print(f"\n{data.graph.store.summary()}; 3 blocks of width 256, K = 6, {precision}")
    model, timer = NodeClassifier(MAGNA(data.num_features, 256, 3, data.num_classes, dropout=0.1)), EpochTimer()
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = Trainer(
        accelerator=device.type,
        devices=1,
        precision=precision,
        max_epochs=2,
        limit_val_batches=0,
        callbacks=[timer],
        **quiet,
    )
    peak = watch_memory(device)
    trainer.fit(model, data)
    waiting = f"{timer.waited / timer.seconds:.0%} of it waiting for batches"
    print(f"  second epoch of {data.sampler}: {timer.seconds:.2f} s, {waiting}, {peak()}")
    peak = watch_memory(device)
    for _ in range(2):  # the first compiles the kernels for a single head
        start = clock(device)
        trainer.test(model, data, verbose=False)
    print(f"  exact inference: {clock(device) - start:.2f} s, {peak()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--precision", default="32-true", help="the trainer's, for the epoch and inference")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--shrink", type=int, default=1, help="divide every graph's size by this")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no CUDA device")
    warnings.filterwarnings("ignore", r".*(LeafSpec|Sparse CSR tensor support)")
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    device = torch.device(args.device)
    print(f"{torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU'}, torch {torch.__version__}")
    torch.manual_seed(0)
    operation_and_step(device, args.shrink)
    for name in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            epoch_and_inference(name, device, args.shrink, args.precision, Path(folder))


if __name__ == "__main__":
    main()
