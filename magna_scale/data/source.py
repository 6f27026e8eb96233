"""What a reader offers, and the checks that every graph passes before it is stored."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from magna_scale.data.schema import Schema
from magna_scale.errors import InputError

SPLITS = ("train", "valid", "test")


@dataclass
class RawGraph:
    features: np.ndarray  # [N, F] float32
    labels: np.ndarray  # [N] integers
    edges: np.ndarray  # [E, 2] integers: source, target
    splits: dict[str, np.ndarray]  # the nodes of each of SPLITS
    num_classes: int
    directed: bool
    origin: dict[str, str]  # for messages: where "features", "labels", "edges" and each split came from
    stand_in: bool = False  # generated in the place of a real dataset
    edge_types: np.ndarray | None = None  # [E] integers below num_edge_types
    num_edge_types: int = 0
    own: bool = False  # a user's graph, in which a label may be −1 and a split may be empty
    ids: np.ndarray | None = None  # [N] int64, or str objects
    schema: Schema | None = None
    notes: list[str] = field(default_factory=list)  # what the reader understood, for the user
    offsets: np.ndarray | None = None  # [F] float32, which have been subtracted from the features
    reader_version: int = 1


class Source(Protocol):
    @property
    def name(self) -> str:
        """What its stores and runs are named after."""

    def download(self) -> None:
        """Fetch the files, unless they are there."""

    def signature(self) -> list[object]:
        """Plain values that change whenever the graph may have, found without reading it."""

    def read(self, scratch: Path) -> RawGraph:
        """``scratch`` is an empty folder beside the store, which is removed afterwards."""


def file_signature(files: list[Path]) -> list[object]:
    return [[file.name, file.stat().st_size, file.stat().st_mtime_ns] for file in files]


def split_warnings(labels: np.ndarray, train: np.ndarray, classes: Sequence[object]) -> list[str]:
    if len(taught := np.unique(labels[train])) != 1:
        return []
    return [f"Warning: the training split holds only one class, {classes[taught[0]]!r}; put nodes of each class in it"]


def check_graph(graph: RawGraph) -> None:
    """Refuse a graph that contradicts itself, naming the file and an example."""

    def refuse(part: str, problem: str) -> InputError:
        return InputError(
            f"{graph.origin[part]}: {problem}. Correct {'it' if graph.own else 'the file, or fetch it again'}."
        )

    def check_range(part: str, noun: str, values: np.ndarray, limit: int) -> None:
        if values.size and (values.min() < 0 or values.max() >= limit):
            at = np.unravel_index(((values < 0) | (values >= limit)).argmax(), values.shape)
            raise refuse(part, f"row {at[0] + 1} names {noun} {values[at]}, outside 0 to {limit - 1}")

    num_nodes = len(graph.features)
    broken = ~np.isfinite(graph.features.sum(axis=1, dtype=np.float64))
    if broken.any():
        row = broken.argmax()
        column = np.isfinite(graph.features[row]).argmin()
        value = "NaN" if np.isnan(graph.features[row, column]) else "infinite"
        raise refuse("features", f"the feature in row {row + 1}, column {column + 1} is {value}")
    check_range("edges", "node", graph.edges, num_nodes)
    labels = graph.labels.clip(min=0) if graph.own else graph.labels
    check_range("labels", "class", labels, max(graph.num_classes, 1))
    memberships = np.zeros(num_nodes, np.int64)
    for split in SPLITS:
        nodes = graph.splits[split]
        if not (len(nodes) or graph.own):
            raise refuse(split, f"the {split} split is empty")
        check_range(split, "node", nodes, num_nodes)
        memberships += np.bincount(nodes, minlength=num_nodes)
        if memberships.max() > 1:
            raise refuse(split, f"node {memberships.argmax()} is listed twice, here or in an earlier split")
