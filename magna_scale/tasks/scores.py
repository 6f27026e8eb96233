"""The scores of a split, from the tallies of its batches."""

from collections.abc import Mapping

import torch

from magna_scale.tasks.multiclass import Multiclass
from magna_scale.tasks.task import Metric, Scores, Tally

METRICS: Mapping[str, Metric] = {**Multiclass.metrics}  # of every kind of task


def joined(tallies: list[Tally]) -> Tally:
    """On the CPU. Until here no batch has waited for its GPU."""
    whole = {name: torch.cat([tally[name] for tally in tallies]).detach().cpu() for name in tallies[0]}
    return {**whole, "loss": sum(whole["loss"].split(1), torch.zeros(1))}


def scores_of(tally: Tally, metrics: Mapping[str, Metric]) -> Scores:
    """The number of nodes, their mean loss, and each metric that is defined on them."""
    nodes = len(tally["targets"])
    values = {name: metric.compute(tally) for name, metric in metrics.items()}
    defined = {name: value for name, value in values.items() if value is not None}
    return {**defined, "nodes": nodes, "loss": float(tally["loss"]) / max(nodes, 1)}
