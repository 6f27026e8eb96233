"""The search behind the Planetoid recipes. It scores no test node.

    python benchmarks/planetoid/search.py [--out DIR] [flags of fit]

For each graph it tries random settings and the earlier graphs' winners, then for some rounds changes the best so far,
each trial with a seed of its own. The best few run again with fresh seeds, which alone decide. Then the same is done
with a consistency loss, starting from the winner. It prints the winners, and writes them to DIR/search.json.
"""

import argparse
import json
import random
from typing import Any, NamedTuple

from runs import DATASETS, Runner, Setting, mean_and_deviation

Keys = dict[str, Any]
PLAIN = {
    "data.normalize_rows": [False, True],
    "model.network.num_layers": [1, 2],
    "model.network.heads": [2, 4, 8],
    "model.network.hops": [3, 4, 6, 10],
    "model.network.alpha": [0.05, 0.1, 0.15, 0.25],
    "model.network.share_weights": [False, True],
    "model.network.input_dropout": [0.3, 0.5, 0.7, 0.8, 0.9],
    "model.network.dropout": [0.1, 0.3, 0.5, 0.7, 0.8],
    "model.network.edge_dropout": [0.1, 0.3, 0.5, 0.7],
    "optimizer.lr": [0.001, 0.002, 0.005, 0.01],
    "optimizer.weight_decay": [0.0005, 0.002, 0.005, 0.01, 0.02, 0.05],
}
CONSISTENCY = {"model.consistency_weight": [0.3, 0.5, 1.0, 2.0], "model.consistency_temperature": [0.2, 0.3, 0.5]}
FIXED = {"model.network.hidden_channels": 64, "early_stopping.patience": 50, "trainer.max_epochs": 300}
FIRST_SEED = 100  # the table's seeds are 0 to 9


class Effort(NamedTuple):
    rounds: tuple[int, ...]  # the trials of each
    finalists: int = 3
    seeds: int = 2


EFFORT = {  # without and with the consistency loss
    "cora": (Effort((32, 16, 16, 16), 4, 3), Effort((8, 8))),
    "citeseer": (Effort((16, 16, 16), 4, 3), Effort((8, 8))),
    "pubmed": (Effort((6, 6), 2), Effort((3,), 1, 1)),
}


def search(runner: Runner, dataset: str, space: dict[str, list], first: list[Keys], effort: Effort) -> dict[str, Any]:
    draw, tried, seconds = random.Random(f"{dataset} {len(space)}"), [], []

    def ranked(candidates: list[Keys], seeds: list[range]) -> list[tuple[float, Keys]]:
        settings = [
            Setting(f"planetoid/{dataset}", FIXED | keys, each) for keys, each in zip(candidates, seeds, strict=False)
        ]
        groups = runner.run(settings, test=False)
        seconds.extend(result["seconds"] for group in groups for result in group)
        return [
            (mean_and_deviation(group, "validation")[0], keys) for group, keys in zip(groups, candidates, strict=True)
        ]

    def best(count: int) -> list[Keys]:
        return [keys for _, keys in sorted(tried, key=lambda trial: -trial[0])[:count]]

    def changed(keys: Keys) -> Keys:
        """Three keys move to a neighboring value."""
        moves = {}
        for name in draw.sample(list(space), 3):
            at = space[name].index(keys[name])
            moves[name] = draw.choice(space[name][max(at - 1, 0) : at] + space[name][at + 1 : at + 2])
        return keys | moves

    for size in effort.rounds:
        candidates = [changed(draw.choice(best(3))) for _ in range(size)] if tried else first[:size]
        seeds = range(FIRST_SEED + len(tried), FIRST_SEED + len(tried) + size)
        tried += ranked(candidates, [range(seed, seed + 1) for seed in seeds])
    fresh = [range(FIRST_SEED - effort.seeds, FIRST_SEED)] * effort.finalists
    score, keys = max(ranked(best(effort.finalists), fresh), key=lambda trial: trial[0])
    return {"validation": score, "trials": len(tried), "minutes": sum(seconds) / 60, "keys": keys}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=list(DATASETS))
    runner, winners = Runner(parser), {}
    for dataset in runner.options.datasets:
        draw, (plain, consistent) = random.Random(dataset), EFFORT[dataset]

        def drawn(space: dict[str, list], draw: random.Random = draw) -> list[Keys]:
            return [{name: draw.choice(values) for name, values in space.items()} for _ in range(100)]

        earlier = [winners[name]["keys"] for name in DATASETS if name in winners]
        winners[dataset] = search(runner, dataset, PLAIN, earlier + drawn(PLAIN), plain)
        first = [winners[dataset]["keys"] | keys for keys in drawn(CONSISTENCY)]
        winners[f"{dataset}-consistency"] = search(runner, dataset, PLAIN | CONSISTENCY, first, consistent)
        (runner.options.out / "search.json").write_text(json.dumps(winners, indent=2) + "\n")
    print(json.dumps(winners, indent=2))


if __name__ == "__main__":
    main()
