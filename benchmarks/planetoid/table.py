"""The MAGNA paper's table on Cora, CiteSeer and PubMed: our test accuracy beside the published one.

    python benchmarks/planetoid/table.py [--out DIR] [flags of fit]

It prints the table, and writes it to DIR/table.md.
"""

import argparse
from typing import Any, NamedTuple

from runs import DATASETS, Runner, Setting, mean_and_deviation


class Row(NamedTuple):
    name: str
    published: tuple[float, ...] = ()  # Wang, Ying, Huang and Leskovec, IJCAI 2021
    recipe: str | None = None
    seeds: int = 3
    keys: dict[str, Any] | None = None
    ablation: bool = False

    def setting(self, dataset: str, most: int) -> Setting:
        name = self.recipe.format(dataset)
        recipe = OWN_RECIPES.get((name, dataset), name)
        keys = {"data.dataset": dataset, **(self.keys or {})}
        return Setting(f"planetoid/{recipe}", keys, range(min(self.seeds, most)))


NO_NORM, NO_FEED_FORWARD = {"model.network.layer_norm": False}, {"model.network.feed_forward": False}
NO_DIFFUSION = {"model.network.hops": 1, "model.network.alpha": 0}
CONSISTENCY = {"model.consistency_weight": 1, "model.consistency_temperature": 0.3}  # not tuned
OWN_RECIPES = {("gat", "pubmed"): "gat-pubmed"}
ROWS = [
    Row("Chebyshev", (81.2, 69.8, 74.4)),
    Row("DualGCN", (83.5, 72.6, 80.0)),
    Row("LGCN", (83.3, 73.0, 79.5)),
    Row("Diffusion-GCN", (83.6, 73.4, 79.6)),
    Row("Graph U-Net", (84.4, 73.2, 79.6)),
    Row("GCN", (81.5, 70.3, 79.0), "gcn"),
    Row("JKNet", (81.1, 69.8, 78.1), "jknet"),
    Row("APPNP", (84.3, 71.1, 79.7), "appnp"),
    Row("GAT", (83.0, 72.5, 79.0), "gat", seeds=10),
    Row("MAGNA, no LayerNorm", (83.8, 71.1, 79.8), "{}", keys=NO_NORM, ablation=True),
    Row("MAGNA, no diffusion", (83.0, 71.6, 79.3), "{}", keys=NO_DIFFUSION, ablation=True),
    Row("MAGNA, no feed-forward", (84.9, 72.2, 80.9), "{}", keys=NO_FEED_FORWARD, ablation=True),
    Row(
        "MAGNA, neither LayerNorm nor feed-forward",
        (84.3, 72.6, 79.6),
        "{}",
        keys=NO_NORM | NO_FEED_FORWARD,
        ablation=True,
    ),
    Row("**MAGNA**", (85.4, 73.7, 81.4), "{}", seeds=10),
    Row("MAGNA with a consistency loss", (), "{}-consistency", seeds=10),
    Row("APPNP with a consistency loss", (), "appnp", keys=CONSISTENCY),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--ablate", nargs="*", choices=DATASETS, default=["cora"], help="the graphs with ablations")
    parser.add_argument("--seeds", type=int, default=10, help="the most seeds that a row gets")
    runner = Runner(parser)
    datasets, most = runner.options.datasets, runner.options.seeds
    settings = {
        (row.name, dataset): row.setting(dataset, most)
        for dataset in datasets
        for row in ROWS
        if row.recipe and (not row.ablation or dataset in runner.options.ablate)
    }
    results = dict(zip(settings, runner.run(list(settings.values()), test=True), strict=True))

    lines = [["Model", "Seeds", *(title for name in datasets for title in (DATASETS[name], "Paper"))]]
    lines.append(["---"] * len(lines[0]))
    for row in ROWS:
        published = dict(zip(DATASETS, row.published, strict=False))
        lines.append([row.name, min(row.seeds, most) if row.recipe else ""])
        for name in datasets:
            runs = results.get((row.name, name))
            ours = "{:.1f} ± {:.1f}".format(*mean_and_deviation(runs, "test")) if runs else ""
            lines[-1] += [ours, published.get(name, "")]
    table = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
    (runner.options.out / "table.md").write_text(table, encoding="utf-8")
    print(f"\n{table}")


if __name__ == "__main__":
    main()
