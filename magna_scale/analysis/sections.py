"""What each section of the page shows, as plain values for its template."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics.functional.classification import multiclass_confusion_matrix

from magna_scale.analysis import plots
from magna_scale.analysis.attention import MultiHopAttention
from magna_scale.analysis.measures import after_diffusion
from magna_scale.analysis.statistics import Block
from magna_scale.data.graph import Graph

CURVES = "train_loss", "val_loss", "val_accuracy"


def training(metrics: Path, epoch: int) -> dict[str, str]:
    """A checkpoint alone is enough for the rest of the page, so a missing file is no error."""
    try:
        rows = list(csv.DictReader(metrics.read_text(encoding="utf-8-sig").splitlines()))
        logged = {name: [row for row in rows if row.get(name)] for name in CURVES}
        curves = {
            name: ([float(row["epoch"]) for row in found], [float(row[name]) for row in found])
            for name, found in logged.items()
        }
    except OSError as error:
        return {"problem": f"{metrics} cannot be read ({error.strerror})"}
    except (KeyError, ValueError, csv.Error):
        logged = {}
    if not any(logged.values()):
        return {"problem": f"{metrics} does not hold the comma-separated epochs, losses and accuracies that fit writes"}
    return {"plot": plots.training(curves, epoch)}


def classes(predicted: Tensor, labels: Tensor, names: list[Any]) -> Iterator[dict[str, Any]]:
    """A row for each class that occurs or is predicted. A share of nothing is None."""
    confusion = multiclass_confusion_matrix(predicted, labels, len(names))
    mistakes = confusion - confusion.diag().diag()
    counts = torch.stack([confusion.diag(), confusion.sum(1), confusion.sum(0), *mistakes.max(1)], dim=1)
    for name, (right, nodes, claimed, mistaken, other) in zip(names, counts.tolist(), strict=True):
        if nodes or claimed:
            yield {
                "name": name,
                "nodes": nodes,
                "precision": right / claimed if claimed else None,
                "recall": right / nodes if nodes else None,
                "f1": 2 * right / (nodes + claimed),
                "mistaken": mistaken,
                "other": names[other],
            }


def block(measured: Block) -> dict[str, Any]:
    discrepancies, values = np.concatenate(measured.discrepancies), np.stack(measured.eigenvalues)
    return {
        "plot": plots.block(discrepancies, values, measured.hops, measured.alpha),
        "quartiles": np.quantile(discrepancies, [0.25, 0.5, 0.75]).tolist() if len(discrepancies) else None,
        "before": abs(values).mean(),
        "after": abs(after_diffusion(values, measured.hops, measured.alpha)).mean(),
    }


def node_lists(found: MultiHopAttention, graph: Graph, top: int) -> Iterator[dict[str, Any]]:
    """For each block, the mean over its heads: its sum at each distance, and the nodes with the most of it."""
    ids = graph.store.ids()
    for weights in found.weights.mean(1):
        order = weights.argsort(descending=True, stable=True)[:top]
        columns = (each[order].tolist() for each in (found.nodes, found.distance, weights))
        yield {
            "by_distance": found.distance.bincount(weights).tolist(),
            "rows": [
                {"node": ids[node], "distance": distance, "weight": weight, "label": training_label(graph, node)}
                for node, distance, weight in zip(*columns, strict=True)
            ],
        }


def training_label(graph: Graph, node: int) -> str | int | None:
    return graph.task.classes[graph.store.labels[node]] if node in graph.store.splits["train"] else None
