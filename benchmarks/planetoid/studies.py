"""How MAGNA's test accuracy depends on depth, on K and on α, and one K-hop block against K one-hop blocks.

    python benchmarks/planetoid/studies.py {depth,hops,alpha,reach} [--out DIR] [flags of fit]

It prints the figures, and plots them in DIR/STUDY.svg. Everything that a study does not set is as in the recipe.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure
from runs import Runner, Setting, mean_and_deviation


class Line(NamedTuple):
    name: str
    arguments: Callable[[Any], dict[str, Any]]  # of the network
    recipe: str | None = None  # None is MAGNA's


class Study(NamedTuple):
    axis: str
    values: list[float]
    lines: list[Line]
    scale: str = "log"


STUDIES = {
    "depth": Study(
        "Blocks or layers",
        [2, 6, 12, 24],
        [
            Line("MAGNA, scaled residuals", lambda depth: {"num_layers": depth}, "planetoid/cora-deep"),
            Line("MAGNA", lambda depth: {"num_layers": depth}),
            Line("GAT", lambda depth: {"num_layers": depth}, "planetoid/gat"),
            Line("GAT with residuals", lambda depth: {"num_layers": depth, "residual": True}, "planetoid/gat"),
        ],
    ),
    "hops": Study("Hops, K", [1, 2, 3, 4, 6, 10, 20], [Line("MAGNA", lambda hops: {"hops": hops})]),
    "alpha": Study("α", [0, 0.05, 0.1, 0.25, 0.4, 0.6, 0.8], [Line("MAGNA", lambda alpha: {"alpha": alpha})], "linear"),
    "reach": Study(
        "Receptive field, K",
        [1, 2, 3, 6, 10],
        [
            Line("One block of K hops", lambda reach: {"num_layers": 1, "hops": reach}),
            Line("K blocks of one hop", lambda reach: {"num_layers": reach, "hops": 1, "alpha": 0}),
        ],
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--config", default="planetoid/cora-paper", help="MAGNA's recipe")
    parser.add_argument("--seeds", type=int, default=3)
    runner = Runner(parser)
    options, study = runner.options, STUDIES[runner.options.study]
    figure = Figure((6, 3.2), layout="constrained")
    axes = figure.subplots()
    for line, style in zip(study.lines, ["o-", "s--", "^:", "v-."], strict=False):
        keys = [{f"model.network.{name}": each for name, each in line.arguments(x).items()} for x in study.values]
        recipe = line.recipe or options.config
        settings = [Setting(recipe, {"data.dataset": "cora", **each}, range(options.seeds)) for each in keys]
        scores = [mean_and_deviation(results, "test") for results in runner.run(settings)]
        for value, (mean, deviation) in zip(study.values, scores, strict=True):
            print(f"{line.name}, {value}: {mean:.1f} ± {deviation:.1f}")
        axes.errorbar(study.values, *zip(*scores, strict=True), fmt=style, capsize=3, markersize=4, label=line.name)
    axes.set(xlabel=study.axis, ylabel="Test accuracy, %", xscale=study.scale)
    axes.set_xticks(study.values, map(str, study.values))
    axes.minorticks_off()
    axes.grid(axis="y", color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with rc_context({"svg.hashsalt": options.study, "svg.fonttype": "none"}):
        figure.savefig(options.out / f"{options.study}.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
