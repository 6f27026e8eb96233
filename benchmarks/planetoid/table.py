"""The MAGNA paper's table on Cora, CiteSeer and PubMed: our test accuracy beside the published one.

    python benchmarks/planetoid/table.py [--tables NAME ...] [--out DIR] [flags of fit]

It prints the table, and writes it to DIR/table.md.
"""

import argparse
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from runs import DATASETS, Runner, Setting, mean_and_deviation

Keys = dict[str, Any]


class Row(NamedTuple):
    name: str
    published: tuple[float, ...]  # Wang, Ying, Huang and Leskovec, IJCAI 2021
    recipe: str  # {} stands for the graph
    keys: Keys | None = None
    seeds: int = 3
    own: Mapping[str, Keys] = {}  # keys for one graph alone; "config" names another recipe
    datasets: Collection[str] = DATASETS

    def setting(self, dataset: str, most: int) -> Setting:
        keys = {"data.dataset": dataset, **(self.keys or {}), **self.own.get(dataset, {})}
        recipe = keys.pop("config", self.recipe.format(dataset))
        return Setting(f"planetoid/{recipe}", keys, range(min(self.seeds, most)))


def network(name: str) -> Keys:
    return {"model.network": f"networks.{name}"}


def layers(count: int) -> Keys:
    return {"model.network.num_layers": count}


NO_NORM, NO_FEED_FORWARD = {"model.network.layer_norm": False}, {"model.network.feed_forward": False}
ONE_HOP = {"model.network.hops": 1, "model.network.alpha": 0}
UNIFORM = {"model.network.attention_scale": 0}
TABLES = {
    "baselines": [
        Row("Chebyshev", (81.2, 69.8, 74.4), "gcn", network("Chebyshev"), own={"cora": {"model.network.order": 2}}),
        Row("DualGCN", (83.5, 72.6, 80.0), "gcn", network("DualGCN")),
        Row("LGCN", (83.3, 73.0, 79.5), "gcn", network("LGCN") | {"optimizer.lr": 0.1}, own={"cora": layers(2)}),
        Row("Diffusion-GCN", (83.6, 73.4, 79.6), "gcn", network("DiffusionGCN")),
        Row("Graph U-Net", (84.4, 73.2, 79.6), "gcn", network("GraphUNet") | {"optimizer.weight_decay": 0.001}),
        Row("GCN", (81.5, 70.3, 79.0), "gcn"),
        Row("JKNet", (81.1, 69.8, 78.1), "jknet"),
        Row("APPNP", (84.3, 71.1, 79.7), "appnp"),
        Row("GAT", (83.0, 72.5, 79.0), "gat", seeds=10, own={"pubmed": {"config": "gat-pubmed"}}),
    ],
    "paper": [
        Row("**MAGNA**, width 64", (85.4, 73.7, 81.4), "{}-paper", seeds=10),
        Row("No LayerNorm", (83.8, 71.1, 79.8), "{}-paper", NO_NORM),
        Row("No diffusion", (83.0, 71.6, 79.3), "{}-paper", ONE_HOP),
        Row("No feed-forward", (84.9, 72.2, 80.9), "{}-paper", NO_FEED_FORWARD),
        Row("Neither LayerNorm nor feed-forward", (84.3, 72.6, 79.6), "{}-paper", NO_NORM | NO_FEED_FORWARD),
    ],
    "large": [Row("MAGNA at the paper's size", (85.4,), "cora-large", datasets=["cora"])],
    "depth": [
        Row(f"{depth} blocks, scaled residuals", (), "cora-deep", layers(depth), 10, datasets=["cora"])
        for depth in (2, 24)
    ],
    "recipes": [
        Row("**Shallow MAGNA**", (85.4, 73.7, 81.4), "{}", seeds=10),
        Row("**Shallow MAGNA with a consistency loss**", (85.4, 73.7, 81.4), "{}-consistency", seeds=10),
    ],
    "controls": [
        Row("Uniform attention", (), "{}", UNIFORM, seeds=10),
        Row("Uniform attention, with a consistency loss", (), "{}-consistency", UNIFORM, 10, datasets=["pubmed"]),
        Row("One hop", (), "{}", ONE_HOP),
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--seeds", type=int, default=10, help="the most seeds that a row gets")
    runner = Runner(parser)
    datasets, most = runner.options.datasets, runner.options.seeds
    rows = [row for name in runner.options.tables for row in TABLES[name]]
    settings = {(row.name, name): row.setting(name, most) for name in datasets for row in rows if name in row.datasets}
    results = dict(zip(settings, runner.run(list(settings.values())), strict=True))

    lines = [["Model", "Seeds", *(title for name in datasets for title in (DATASETS[name], "Paper"))]]
    lines.append(["---"] * len(lines[0]))
    for row in rows:
        published = dict(zip(DATASETS, row.published, strict=False))
        lines.append([row.name, min(row.seeds, most)])
        for name in datasets:
            runs = results.get((row.name, name))
            ours = "{:.1f} ± {:.1f}".format(*mean_and_deviation(runs, "test")) if runs else ""
            lines[-1] += [ours, published.get(name, "")]
    table = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
    (runner.options.out / "table.md").write_text(table, encoding="utf-8")
    print(f"\n{table}")


if __name__ == "__main__":
    main()
