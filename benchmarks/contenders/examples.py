"""What the peers' own examples share: the store as tensors, and training until validation levels off."""

import argparse
import json
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

PATIENCE, GAIN = 3, 0.001  # training ends after this many epochs without this much more accuracy


class Example(NamedTuple):
    network: nn.Module
    optimizer: torch.optim.Optimizer
    epoch: Callable[[], Iterable[tuple[Tensor, Tensor]]]  # each batch's logits and labels
    whole_graph: Callable[[], Tensor]  # the logits of all nodes


class StoredGraph:
    """Features are standardised, as in our recipes."""

    def __init__(self, store: Path) -> None:
        manifest = json.loads((store / "manifest.json").read_text())
        arrays = {name: torch.from_numpy(np.load(store / f"{name}.npy")) for name in manifest["arrays"]}
        self.title, self.num_classes = manifest["name"] + " (stand-in)" * manifest["stand_in"], manifest["num_classes"]
        self.x, self.y = (arrays["features"] - arrays["feature_mean"]) / arrays["feature_std"], arrays["labels"]
        self.rowptr, self.col = arrays["rowptr"], arrays["col"].long()
        self.edge_index = torch.stack([self.col, torch.repeat_interleave(self.rowptr.diff())])
        self.train, self.valid, self.test = arrays["train"], arrays["valid"], arrays["test"]


def has_levelled(accuracies: list[float]) -> bool:
    return len(accuracies) > PATIENCE and max(accuracies[-PATIENCE:]) < max(accuracies[:-PATIENCE]) + GAIN


def train(examples: dict[str, Callable[[StoredGraph], Example]], description: str) -> None:
    """Validates on the whole graph after each epoch, and prints that as ``magna-scale fit`` does."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("network", choices=examples)
    parser.add_argument("store", type=Path, help="a folder that `magna-scale prepare` made")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse CSR tensor support")
    torch.manual_seed(args.seed)
    graph = StoredGraph(args.store)
    network, optimizer, epoch, whole_graph = examples[args.network](graph)

    valid, test, step = [], [], 0
    while not has_levelled(valid):
        network.train()
        for logits, labels in epoch():
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()
            step += 1
        network.eval()
        with torch.no_grad():
            right = (whole_graph().argmax(1) == graph.y).double()
        valid.append(right[graph.valid].mean().item())
        test.append(right[graph.test].mean().item())
        print(f"Step {step}: validation accuracy on {graph.title} {valid[-1]:.2%}", flush=True)
    best = int(np.argmax(valid))
    print(f"Best of {len(valid)} epochs: validation {valid[best]:.2%}, test {test[best]:.2%}")
